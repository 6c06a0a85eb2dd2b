use serde::ser::{
    Error, Impossible, Serialize, SerializeStruct, SerializeStructVariant, Serializer,
};

/// Gives a type exo's union form, `{"Variant": {fields}}`, with the wrapper optional on input.
///
/// The type derives serde's traits with `remote = "Self"`. It is an enum, or a struct of the
/// common fields plus an enum named `kind` that is marked `skip_serializing`.
macro_rules! union {
    (struct $Type:ident) => {
        impl serde::Serialize for $Type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let mut out = $crate::json::Splice::new(serializer);
                serde::Serialize::serialize(&self.kind, &mut out)?;
                out.record();
                $Type::serialize(self, &mut out)?;
                serde::Serialize::serialize(&self.kind, &mut out)?;
                out.finish()
            }
        }
        $crate::json::union!(input $Type);
    };
    (enum $Type:ident) => {
        impl serde::Serialize for $Type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let mut out = $crate::json::Splice::new(serializer);
                out.record();
                $Type::serialize(self, &mut out)?;
                out.finish()
            }
        }
        $crate::json::union!(input $Type);
    };
    (input $Type:ident) => {
        impl<'de> serde::Deserialize<'de> for $Type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $crate::json::deserialize_union(input, |variant| $Type::deserialize(variant))
            }
        }
    };
}
pub(crate) use union;

/// Gathers the fields of several values into one variant, named by the first enum that it sees.
pub(crate) struct Splice<S: Serializer> {
    unopened: Option<S>,
    variant: Option<S::SerializeStructVariant>,
    recording: bool,
}

type Name = &'static str;

impl<S: Serializer> Splice<S> {
    pub(crate) fn new(serializer: S) -> Self {
        Self { unopened: Some(serializer), variant: None, recording: false }
    }

    /// Fields are dropped until this is called, so that a first pass can supply only the name.
    pub(crate) fn record(&mut self) {
        self.recording = true;
    }

    pub(crate) fn finish(self) -> Result<S::Ok, S::Error> {
        self.variant.map_or_else(not_a_union, SerializeStructVariant::end)
    }

    fn open(&mut self, name: Name, index: u32, tag: Name) -> Result<(), S::Error> {
        if let Some(serializer) = self.unopened.take() {
            // JSON needs no field count, but takes zero to mean that the object is complete.
            self.variant = Some(serializer.serialize_struct_variant(name, index, tag, 1)?);
        }
        Ok(())
    }
}

fn not_a_union<T, E: Error>() -> Result<T, E> {
    Err(E::custom("a union is made of an enum and named fields"))
}

macro_rules! refuse {
    ($($method:ident($($type:ty),*) $(-> $Compound:ident)?)*) => {$(
        refuse!(@one $method($($type),*) $($Compound)?);
    )*};
    (@one $method:ident($($type:ty),*)) => {
        fn $method(self $(, _: $type)*) -> Result<(), S::Error> {
            not_a_union()
        }
    };
    (@one $method:ident($($type:ty),*) $Compound:ident) => {
        type $Compound = Impossible<(), S::Error>;

        fn $method(self $(, _: $type)*) -> Result<Self::$Compound, S::Error> {
            not_a_union()
        }
    };
}

impl<S: Serializer> Serializer for &mut Splice<S> {
    type Ok = ();
    type Error = S::Error;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_struct(self, _: Name, _: usize) -> Result<Self, S::Error> {
        Ok(self)
    }

    fn serialize_unit_variant(self, name: Name, index: u32, tag: Name) -> Result<(), S::Error> {
        self.open(name, index, tag)
    }

    fn serialize_struct_variant(
        self,
        name: Name,
        index: u32,
        tag: Name,
        _: usize,
    ) -> Result<Self, S::Error> {
        self.open(name, index, tag).map(|()| self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        index: u32,
        tag: Name,
        fields: &T,
    ) -> Result<(), S::Error> {
        self.open(name, index, tag)?;
        fields.serialize(self)
    }

    fn serialize_newtype_struct<T>(self, _: Name, fields: &T) -> Result<(), S::Error>
    where
        T: Serialize + ?Sized,
    {
        fields.serialize(self)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, fields: &T) -> Result<(), S::Error> {
        fields.serialize(self)
    }

    refuse! {
        serialize_bool(bool) serialize_char(char) serialize_f32(f32) serialize_f64(f64)
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_str(&str) serialize_bytes(&[u8]) serialize_none() serialize_unit()
        serialize_unit_struct(Name)
        serialize_seq(Option<usize>) -> SerializeSeq
        serialize_tuple(usize) -> SerializeTuple
        serialize_tuple_struct(Name, usize) -> SerializeTupleStruct
        serialize_tuple_variant(Name, u32, Name, usize) -> SerializeTupleVariant
        serialize_map(Option<usize>) -> SerializeMap
    }
}

macro_rules! fields {
    ($($Compound:ident)*) => {$(
        impl<S: Serializer> $Compound for &mut Splice<S> {
            type Ok = ();
            type Error = S::Error;

            fn serialize_field<T>(&mut self, key: Name, value: &T) -> Result<(), S::Error>
            where
                T: Serialize + ?Sized,
            {
                match &mut self.variant {
                    Some(variant) if self.recording => variant.serialize_field(key, value),
                    Some(_) => Ok(()),
                    None => not_a_union(),
                }
            }

            fn end(self) -> Result<(), S::Error> {
                Ok(())
            }
        }
    )*};
}

fields!(SerializeStruct SerializeStructVariant);
