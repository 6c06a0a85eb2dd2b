//! exo's JSON conventions: two key styles, and unions written as `{"Variant": {fields}}`.
//!
//! Only the names of struct fields change style. Serde tells those apart from the keys of maps,
//! so ids, file names and users' data pass through untouched. For the same reason the types here
//! avoid `flatten` and `untagged`, which turn fields into map keys.

mod camel;
mod lenient;
mod union;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use camel::Camel;
pub(crate) use lenient::deserialize_union;
pub(crate) use union::{Splice, union};

/// The form of `/state`, and of instances, cards and links in ordinary replies.
pub fn to_camel<T: Serialize + ?Sized>(value: &T) -> serde_json::Result<String> {
    serde_json::to_string(&Camel(value))
}

/// Reads either key style. Unknown fields are ignored; an error names the path to its cause.
pub fn from_str<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    from_value(&serde_json::from_str(text)?)
}

/// As [`from_str`], for JSON that is already parsed.
pub fn from_value<T: DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    T::deserialize(lenient::Lenient(value))
}
