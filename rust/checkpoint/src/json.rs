//! JSON as Python writes it, and `config.json` in particular.

use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::architectures;
use crate::error::CheckpointError;
use crate::gguf::Gguf;
use crate::text_file::read_required;

/// Python's words for the floats that JSON lacks, and what stands in for them.
const NON_FINITE: [(&[u8], &[u8]); 2] =
    [(b"NaN", b"null"), (b"Infinity", b"1.7976931348623157e308")];

/// Reads a folder's `config.json`, or what a GGUF model has in its place; see [`parse_config`].
pub fn read_config(dir: impl AsRef<Path>) -> Result<Value, CheckpointError> {
    if let Some(gguf) = Gguf::open(dir.as_ref())? {
        return Ok(gguf.layout.config);
    }
    let path = dir.as_ref().join("config.json");
    parse_config(read_required(&path)?.as_bytes()).map_err(CheckpointError::broken(&path))
}

/// Reads any JSON file of a model; see [`parse_json`].
pub fn read_json(path: impl AsRef<Path>) -> Result<Value, CheckpointError> {
    let path = path.as_ref();
    parse_json(read_required(path)?.as_bytes()).map_err(CheckpointError::broken(path))
}

/// Parses a config into an object in which the non-null values of `text_config` replace the
/// top-level ones. The `model_type` that is replaced stays available as `outer_model_type`.
pub fn parse_config(text: &[u8]) -> Result<Value, String> {
    let Value::Object(mut config) = parse_json(text)? else {
        return Err("it is not a JSON object".into());
    };
    if let Some(Value::Object(text_config)) = config.get("text_config").cloned() {
        if let Some(outer) = config.get("model_type").cloned() {
            config.insert("outer_model_type".into(), outer);
        }
        config.extend(text_config.into_iter().filter(|(_, value)| !value.is_null()));
    }
    architectures::complete(&mut config);
    Ok(Value::Object(config))
}

/// Parses JSON that may start with a byte-order mark. `NaN` becomes null, and `Infinity` and
/// `-Infinity` the largest finite `f64`s, which are infinite again as `f32`.
pub fn parse_json(text: &[u8]) -> Result<Value, String> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    serde_json::from_slice(text)
        .or_else(|_| serde_json::from_slice(&replace_non_finite(text)))
        .map_err(|error| format!("it is not valid JSON: {error}"))
}

/// As [`parse_json`], but a large file that is sound takes no memory.
pub(crate) fn check_syntax(text: &str) -> Result<(), String> {
    match serde_json::from_str::<IgnoredAny>(text) {
        Ok(_) => Ok(()),
        Err(_) => parse_json(text.as_bytes()).map(drop),
    }
}

fn replace_non_finite(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len());
    let mut in_string = false;
    while let Some(&byte) = text.first() {
        if !in_string
            && let Some((word, number)) = NON_FINITE.iter().find(|(word, _)| text.starts_with(word))
        {
            plain.extend_from_slice(number);
            text = &text[word.len()..];
            continue;
        }
        in_string ^= byte == b'"';
        let (taken, rest) = text.split_at(if byte == b'\\' { text.len().min(2) } else { 1 });
        plain.extend_from_slice(taken);
        text = rest;
    }
    plain
}
