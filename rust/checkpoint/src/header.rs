//! The safetensors header: an eight-byte length, then JSON that describes each tensor.
//!
//! The `safetensors` crate is not used: its reader needs the whole file where we often have only
//! the header, and its errors for a wrong size or type do not name the tensor.

use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value};

/// The length of the field that gives the header's length.
pub const PREFIX_BYTES: u64 = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum Dtype {
    #[serde(rename = "BOOL")]
    Bool,
    U8,
    I8,
    #[serde(rename = "F8_E4M3")]
    F8E4M3,
    #[serde(rename = "F8_E5M2")]
    F8E5M2,
    #[serde(rename = "F8_E8M0")]
    F8E8M0,
    U16,
    I16,
    F16,
    BF16,
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
    C64,
}

impl Dtype {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::C64 => 8,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeaderEntry {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub bytes: Range<u64>,
}

#[derive(Deserialize)]
struct RawEntry {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// The length of the JSON that follows the first [`PREFIX_BYTES`] of a file of `file_size` bytes.
pub fn header_length(prefix: &[u8], file_size: u64) -> Result<u64, String> {
    let Some(prefix) = prefix.first_chunk() else {
        return Err(format!("it is only {file_size} bytes long"));
    };
    if prefix == b"version " {
        return Err(
            "it is a git-lfs pointer, not the weights; run `git lfs pull` in its folder".into()
        );
    }
    match u64::from_le_bytes(*prefix) {
        length if length > MAX_HEADER_BYTES => Err("it is not a safetensors file".into()),
        length if PREFIX_BYTES + length > file_size => {
            Err(format!("it is truncated: {file_size} bytes cannot hold a header of {length}"))
        }
        length => Ok(length),
    }
}

/// Parses the JSON of a header, and checks that every tensor has its own bytes within the file.
pub fn parse_header(json: &[u8], file_size: u64) -> Result<Vec<HeaderEntry>, String> {
    let fields: Map<String, Value> = serde_json::from_slice(json)
        .map_err(|error| format!("its header is not a JSON object: {error}"))?;
    let data_start = PREFIX_BYTES + json.len() as u64;
    let mut entries = fields
        .into_iter()
        .filter(|(name, _)| name != "__metadata__")
        .map(|(name, value)| parse_entry(name, value, data_start))
        .collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(|entry| (entry.bytes.start, entry.bytes.end));
    if let Some(pair) = entries.windows(2).find(|pair| pair[0].bytes.end > pair[1].bytes.start) {
        return Err(format!("tensors {} and {} overlap", pair[0].name, pair[1].name));
    }
    match entries.last() {
        Some(HeaderEntry { name, bytes, .. }) if bytes.end > file_size => Err(format!(
            "it is truncated: tensor {name} ends at byte {}, and the file at {file_size}",
            bytes.end
        )),
        _ => Ok(entries),
    }
}

fn parse_entry(name: String, value: Value, data_start: u64) -> Result<HeaderEntry, String> {
    let RawEntry { dtype, shape, data_offsets: (begin, end) } =
        serde_json::from_value(value).map_err(|error| format!("tensor {name}: {error}"))?;
    let size =
        shape.iter().try_fold(dtype.size() as u64, |size, &extent| size.checked_mul(extent as u64));
    match (size, data_start.checked_add(end)) {
        (Some(size), Some(file_end)) if end.checked_sub(begin) == Some(size) => {
            Ok(HeaderEntry { name, dtype, shape, bytes: data_start + begin..file_end })
        }
        _ => Err(format!(
            "tensor {name}: offsets {begin}..{end} do not fit {dtype} of shape {shape:?}"
        )),
    }
}
