use std::cell::Cell;

use serde::de::value::{BorrowedStrDeserializer, SeqDeserializer};
use serde::de::{
    DeserializeSeed, EnumAccess, Error as _, IntoDeserializer, MapAccess, VariantAccess, Visitor,
};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Map, Result, Value};

use super::camel::camel_case;

type Names = &'static [&'static str];

/// Reads parsed JSON, looking for each field of a struct under both of its names.
#[derive(Clone, Copy)]
pub(super) struct Lenient<'a>(pub &'a Value);

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::Array(items) => {
                SeqDeserializer::new(items.iter().map(Lenient)).deserialize_any(visitor)
            }
            Value::Object(map) => {
                let entries = map.iter().map(|(key, value)| (key.as_str(), Entry::Value(value)));
                visitor.visit_map(Entries { entries, current: None })
            }
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_map(Entries { entries: present(object(self.0)?, fields), current: None })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V>(self, _: &'static str, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        visitor.visit_newtype_struct(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Error> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn object(value: &Value) -> Result<&Map<String, Value>> {
    value.as_object().ok_or_else(|| Error::custom("expected an object"))
}

fn present(map: &Map<String, Value>, fields: Names) -> impl Iterator<Item = (&str, Entry<'_>)> {
    fields.iter().filter_map(|&field| {
        let value = map.get(field).or_else(|| map.get(camel_case(field)))?;
        Some((field, Entry::Value(value)))
    })
}

enum Entry<'a> {
    Value(&'a Value),
    /// The `kind` of a union, whose fields lie beside the common ones.
    Kind(Variant<'a>),
}

struct Entries<'a, I> {
    entries: I,
    current: Option<(&'a str, Entry<'a>)>,
}

impl<'de, I: Iterator<Item = (&'de str, Entry<'de>)>> MapAccess<'de> for Entries<'de, I> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.current = self.entries.next();
        let key = self.current.as_ref().map(|&(key, _)| BorrowedStrDeserializer::new(key));
        key.map(|key| seed.deserialize(key)).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        match self.current.take() {
            Some((key, Entry::Value(value))) => seed
                .deserialize(Lenient(value))
                .map_err(|error| Error::custom(format_args!("{key}: {error}"))),
            Some((_, Entry::Kind(variant))) => seed.deserialize(variant),
            None => Err(Error::custom("a value was read before its key")),
        }
    }
}

/// Reads a union. Without its wrapper, it is the first variant that uses most of the keys.
pub(crate) fn deserialize_union<'de, D: Deserializer<'de>, T>(
    input: D,
    read: impl Fn(Variant<'_>) -> Result<T>,
) -> std::result::Result<T, D::Error> {
    let value = Value::deserialize(input)?;
    object(&value).and_then(|map| read_union(map, read)).map_err(D::Error::custom)
}

fn read_union<T>(map: &Map<String, Value>, read: impl Fn(Variant<'_>) -> Result<T>) -> Result<T> {
    let notes = Notes::default();
    if let Some((tag, body)) = map.iter().next()
        && map.len() == 1
        && tag.starts_with(char::is_uppercase)
    {
        return read(Variant { tag, body: object(body)?, notes: &notes, own_fields: false });
    }
    let attempt = |tag| {
        notes.keys_used.set(0);
        let result = read(Variant { tag, body: map, notes: &notes, own_fields: false });
        (notes.keys_used.get(), result)
    };
    // No variant has this tag: the attempt only learns their names, or fails on a common field.
    let (_, mut best) = attempt("");
    let mut best_score = None;
    for tag in notes.variants.get() {
        let (keys_used, result) = attempt(tag);
        let score = Some((keys_used, result.is_ok()));
        if score > best_score && (keys_used > 0 || map.is_empty()) {
            (best_score, best) = (score, result);
        }
    }
    best
}

#[derive(Default)]
struct Notes {
    variants: Cell<Names>,
    keys_used: Cell<usize>,
}

/// The fields of a union, read as the variant `tag`.
#[derive(Clone, Copy)]
pub(crate) struct Variant<'a> {
    tag: &'a str,
    body: &'a Map<String, Value>,
    notes: &'a Notes,
    /// Whether the variant has been chosen, so that a struct is its content and has no `kind`.
    own_fields: bool,
}

impl<'de> Deserializer<'de> for Variant<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        Err(Error::custom("a union is made of an enum and named fields"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        let given = || present(self.body, fields).filter(|&(field, _)| field != "kind");
        self.notes.keys_used.update(|count| count + given().count());
        let kind = (!self.own_fields).then_some(("kind", Entry::Kind(self)));
        visitor.visit_map(Entries { entries: given().chain(kind), current: None })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.notes.variants.set(variants);
        visitor.visit_enum(Self { own_fields: true, ..self })
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map identifier ignored_any
    }
}

impl<'de> EnumAccess<'de> for Variant<'de> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self)> {
        seed.deserialize(BorrowedStrDeserializer::new(self.tag)).map(|tag| (tag, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_any(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}
