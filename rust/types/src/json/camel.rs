use std::cell::RefCell;
use std::collections::HashMap;

use serde::ser::{self, Serialize, Serializer};

/// Serializes its content with camelCase field names, at every depth.
pub struct Camel<T>(pub T);

impl<T: Serialize> Serialize for Camel<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Renaming(serializer))
    }
}

/// Serde wants static names, so each is converted once and kept. The program's fields bound them.
pub(super) fn camel_case(field: &'static str) -> &'static str {
    thread_local! {
        static NAMES: RefCell<HashMap<&'static str, &'static str>> = RefCell::default();
    }
    if !field.contains('_') {
        return field;
    }
    NAMES.with_borrow_mut(|names| *names.entry(field).or_insert_with(|| intern(field)))
}

/// Shared between threads, so that short-lived ones leak nothing.
fn intern(field: &'static str) -> &'static str {
    use std::collections::BTreeMap;
    use std::sync::{Mutex, PoisonError};

    static NAMES: Mutex<BTreeMap<&'static str, &'static str>> = Mutex::new(BTreeMap::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.entry(field).or_insert_with(|| {
        let mut words = field.split('_');
        let mut name = words.next().unwrap_or_default().to_owned();
        for mut letters in words.map(str::chars) {
            name.extend(letters.next().map(|first| first.to_ascii_uppercase()));
            name.extend(letters);
        }
        name.leak()
    })
}

struct Renaming<S>(S);

type Name = &'static str;

macro_rules! forward {
    (scalars $($method:ident($($arg:ident: $type:ty),*))*) => {$(
        fn $method(self $(, $arg: $type)*) -> Result<S::Ok, S::Error> {
            self.0.$method($($arg),*)
        }
    )*};
    (wrappers $($method:ident($($arg:ident: $type:ty),*))*) => {$(
        fn $method<T>(self, $($arg: $type,)* value: &T) -> Result<S::Ok, S::Error>
        where
            T: Serialize + ?Sized,
        {
            self.0.$method($($arg,)* &Camel(value))
        }
    )*};
    (compounds $($method:ident($($arg:ident: $type:ty),*) $Compound:ident)*) => {$(
        type $Compound = Renaming<S::$Compound>;

        fn $method(self, $($arg: $type),*) -> Result<Self::$Compound, S::Error> {
            self.0.$method($($arg),*).map(Renaming)
        }
    )*};
}

impl<S: Serializer> Serializer for Renaming<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    forward! { scalars
        serialize_bool(v: bool) serialize_char(v: char) serialize_f32(v: f32) serialize_f64(v: f64)
        serialize_i8(v: i8) serialize_i16(v: i16) serialize_i32(v: i32) serialize_i64(v: i64)
        serialize_u8(v: u8) serialize_u16(v: u16) serialize_u32(v: u32) serialize_u64(v: u64)
        serialize_str(v: &str) serialize_bytes(v: &[u8]) serialize_none() serialize_unit()
        serialize_unit_struct(name: Name) serialize_unit_variant(name: Name, i: u32, tag: Name)
    }
    forward! { wrappers
        serialize_some()
        serialize_newtype_struct(name: Name)
        serialize_newtype_variant(name: Name, i: u32, tag: Name)
    }
    forward! { compounds
        serialize_seq(len: Option<usize>) SerializeSeq
        serialize_tuple(len: usize) SerializeTuple
        serialize_tuple_struct(name: Name, len: usize) SerializeTupleStruct
        serialize_tuple_variant(name: Name, i: u32, tag: Name, len: usize) SerializeTupleVariant
        serialize_map(len: Option<usize>) SerializeMap
        serialize_struct(name: Name, len: usize) SerializeStruct
        serialize_struct_variant(name: Name, i: u32, tag: Name, len: usize) SerializeStructVariant
    }
}

macro_rules! compound {
    ($($Compound:ident: $($method:ident($($key:ident)?))+;)*) => {$(
        impl<S: ser::$Compound> ser::$Compound for Renaming<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T>(&mut self, $($key: Name,)? value: &T) -> Result<(), S::Error>
            where
                T: Serialize + ?Sized,
            {
                self.0.$method($(camel_case($key),)? &Camel(value))
            })+

            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )*};
}

compound! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key() serialize_value();
    SerializeStruct: serialize_field(key);
    SerializeStructVariant: serialize_field(key);
}
