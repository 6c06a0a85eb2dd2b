//! Typed access to `config.json`, with errors that name the key.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

/// No real size comes near this. It keeps the product of two sizes far from overflow.
const LARGEST_SIZE: usize = 1 << 28;

#[derive(Clone, Copy)]
pub(crate) struct Config<'a>(pub(crate) &'a Value);

impl<'a> Config<'a> {
    /// `None` if the key is absent or null.
    pub(crate) fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value
            .map(T::deserialize)
            .transpose()
            .map_err(|error| Error::Config(format!("{key}: {error}")))
    }

    pub(crate) fn get<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| missing(key))
    }

    pub(crate) fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A count or width, which must be positive.
    pub(crate) fn optional_size(self, key: &str) -> Result<Option<usize>> {
        match self.optional(key)? {
            Some(size) if !(1..=LARGEST_SIZE).contains(&size) => Err(Error::Config(format!(
                "{key} must be between 1 and {LARGEST_SIZE}, not {size}"
            ))),
            size => Ok(size),
        }
    }

    pub(crate) fn size(self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| missing(key))
    }

    /// The first of `keys` that is set, or else the first.
    pub(crate) fn first_of<const N: usize>(self, keys: [&str; N]) -> &str {
        keys.into_iter().find(|key| !self.0[key].is_null()).unwrap_or(keys[0])
    }

    /// A setting that is either a list with an entry for each layer or one value for all.
    pub(crate) fn of_layer<T: DeserializeOwned>(
        self,
        key: &str,
        layer: usize,
    ) -> Result<Option<T>> {
        let Some(list) = self.0[key].as_array() else { return self.optional(key) };
        let short = || Error::Config(format!("{key} has no entry for layer {layer}"));
        let entry = (!list.is_empty()).then(|| list.get(layer).ok_or_else(short)).transpose()?;
        entry
            .map(T::deserialize)
            .transpose()
            .map_err(|error| Error::Config(format!("{key}: {error}")))
    }

    /// Refuses any other value of a setting of which we implement one.
    pub(crate) fn require(self, key: &str, supported: &str) -> Result<()> {
        match self.optional::<String>(key)? {
            Some(other) if other != supported => {
                Err(Error::Config(format!("{key} {other:?} is not supported")))
            }
            _ => Ok(()),
        }
    }

    /// The object under `key`, if there is one.
    pub(crate) fn section(self, key: &str) -> Option<Config<'a>> {
        self.0.get(key).filter(|value| value.is_object()).map(Config)
    }
}

fn missing(key: &str) -> Error {
    Error::Config(format!("{key} is missing"))
}
