//! Reads a GGUF file's keys, with errors that name the key.

use std::collections::BTreeMap;

use exo_gguf::{List, Value};

use crate::keys::{MAX_SIZE, Result, missing};
use crate::model::MAX_LAYERS;

/// The keys that start with one prefix, such as an architecture's name.
#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    pub(super) all: &'a BTreeMap<String, Value>,
    pub(super) prefix: &'a str,
}

impl<'a> Section<'a> {
    pub(super) fn name(self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    pub(super) fn has(self, key: &str) -> bool {
        self.all.contains_key(&self.name(key))
    }

    fn read<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let name = self.name(key);
        let Some(value) = self.all.get(&name) else { return Ok(None) };
        convert(value).map(Some).ok_or_else(|| format!("{name} must be {expected}"))
    }

    pub(super) fn required<T>(self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| missing(&self.name(key)))
    }

    pub(super) fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "a string", |value| match value {
            Value::Text(text) => Some(text.as_str()),
            _ => None,
        })
    }

    pub(super) fn list(self, key: &str) -> Result<Option<&'a List>> {
        self.read(key, "a list", |value| match value {
            Value::List(list) => Some(list),
            _ => None,
        })
    }

    pub(super) fn numbers(self, key: &str) -> Result<Option<Vec<f64>>> {
        self.read(key, "a list of numbers", |value| match value {
            Value::List(list) => list.numbers(),
            _ => None,
        })
    }

    pub(super) fn number(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number", |value| value.number().filter(|number| number.is_finite()))
    }

    pub(super) fn flag(self, key: &str) -> Result<Option<bool>> {
        Ok(self.number(key)?.map(|number| number != 0.0))
    }

    /// Unset for 0 too, which converters write for what a model lacks.
    pub(super) fn optional_size(self, key: &str) -> Result<Option<usize>> {
        let size =
            self.read(key, "a count, and the same for every layer", |value| match *value {
                Value::Integer(size) => usize::try_from(size).ok().filter(|size| *size <= MAX_SIZE),
                _ => None,
            })?;
        Ok(size.filter(|size| *size > 0))
    }

    pub(super) fn size(self, key: &str) -> Result<usize> {
        self.required(key, self.optional_size(key)?)
    }

    pub(super) fn is_list(self, key: &str) -> bool {
        matches!(self.all.get(&self.name(key)), Some(Value::List(_)))
    }

    /// From a list of counts or flags, or from one count for all layers.
    pub(super) fn per_layer(self, key: &str) -> Result<Vec<usize>> {
        let layers = self.size("block_count")?.min(MAX_LAYERS);
        if !self.is_list(key) {
            return Ok(vec![self.size(key)?; layers]);
        }
        let is_count = |it: &f64| it.fract() == 0.0 && (0.0..=MAX_SIZE as f64).contains(it);
        let listed = self.numbers(key)?.filter(|it| it.len() == layers && it.iter().all(is_count));
        let fault = || format!("{} must have a count for each layer", self.name(key));
        Ok(listed.ok_or_else(fault)?.into_iter().map(|count| count as usize).collect())
    }

    /// As [`Self::optional_size`], or that of the first layer that has one.
    pub(super) fn first_size(self, key: &str) -> Result<Option<usize>> {
        if !self.is_list(key) {
            return self.optional_size(key);
        }
        Ok(self.per_layer(key)?.into_iter().find(|size| *size > 0))
    }

    /// Refuses any other value of a setting of which one is implemented.
    pub(super) fn require(self, key: &str, supported: f64) -> Result<()> {
        match self.number(key)? {
            Some(other) if other != supported => {
                Err(format!("{} is {other}, and only {supported} is supported", self.name(key)))
            }
            _ => Ok(()),
        }
    }
}
