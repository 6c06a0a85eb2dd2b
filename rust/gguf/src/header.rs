//! The start of a file: typed metadata, and where each tensor is.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::tensor_type::TensorType;

pub const MAGIC: &[u8; 4] = b"GGUF";
/// The largest vocabularies make a header of 16 MB.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_LIST_ITEMS: u64 = 1 << 21;
const MAX_NAME_BYTES: usize = 256;
const MAX_AXES: u32 = 4;
const DEFAULT_ALIGNMENT: i64 = 32;
/// The numbers of the two types of metadata that have no fixed size.
const TEXT: u32 = 8;
const LIST: u32 = 9;

/// Each is a phrase that follows the name of the file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    /// The file goes on, and so does its header.
    #[error("its header is longer than {} MiB", MAX_HEADER_BYTES >> 20)]
    Incomplete,
    #[error("{0}")]
    Broken(String),
    #[error("{0}")]
    Unsupported(String),
}

use HeaderError::{Broken, Incomplete, Unsupported};

type Result<T> = std::result::Result<T, HeaderError>;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    List(List),
}

/// Kept as it is in the file, since most readers of a header want none of its vocabulary.
#[derive(Clone, Debug, PartialEq)]
pub struct List {
    item_type: u32,
    pub count: usize,
    bytes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub name: String,
    pub kind: TensorType,
    /// Row-major, which reverses the file's order. The last axis has whole blocks, and none is 0.
    pub shape: Vec<usize>,
    /// From the start of the file, and within it.
    pub bytes: Range<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    pub metadata: BTreeMap<String, Value>,
    pub tensors: Vec<Tensor>,
}

/// A header does not state its length. These are the prefixes to try in turn, for as long as
/// [`Header::parse`] finds them [`HeaderError::Incomplete`].
pub fn prefix_lengths(file_size: u64) -> impl Iterator<Item = u64> {
    [256, 16, 4, 1].into_iter().map(move |share| file_size.min(MAX_HEADER_BYTES / share))
}

impl Header {
    /// `prefix` is the start of a file of `file_size` bytes.
    pub fn parse(prefix: &[u8], file_size: u64) -> Result<Self> {
        check_magic(prefix)?;
        let mut cursor = Cursor { bytes: prefix, position: MAGIC.len(), file_size };
        match cursor.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 1..=3) => {
                return Err(Unsupported("big-endian GGUF files are not supported".into()));
            }
            version => return Err(Unsupported(format!("GGUF version {version} is not supported"))),
        }
        let tensor_count = cursor.count("tensors", MAX_ENTRIES)?;
        let mut metadata = BTreeMap::new();
        for _ in 0..cursor.count("keys", MAX_ENTRIES)? {
            let key = cursor.name()?;
            let value_type = cursor.u32()?;
            if metadata.insert(key.clone(), cursor.value(value_type)?).is_some() {
                return Err(Broken(format!("it has the key {key} twice")));
            }
        }
        let mut tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<Vec<_>>>()?;
        let alignment = match metadata.get("general.alignment") {
            None => DEFAULT_ALIGNMENT,
            Some(&Value::Integer(given)) if given > 0 && given.count_ones() == 1 => given,
            Some(_) => return Err(Broken("general.alignment is not a power of two".into())),
        };
        let data_start = (cursor.position as u64).next_multiple_of(alignment as u64);
        place(&mut tensors, data_start, file_size)?;
        Ok(Self { metadata, tensors })
    }
}

fn check_magic(prefix: &[u8]) -> Result<()> {
    let reason = match prefix {
        _ if prefix.starts_with(MAGIC) => return Ok(()),
        [] => "it is empty",
        _ if prefix.starts_with(b"version ") => {
            "it is a git-lfs pointer, not the weights; run `git lfs pull` in its folder"
        }
        _ => "it is not a GGUF file",
    };
    Err(Broken(reason.into()))
}

/// Makes the ranges count from the start of the file, and checks that each tensor has its own.
fn place(tensors: &mut [Tensor], data_start: u64, file_size: u64) -> Result<()> {
    tensors.sort_by_key(|tensor| tensor.bytes.start);
    if let Some(pair) = tensors.windows(2).find(|pair| pair[0].bytes.end > pair[1].bytes.start) {
        return Err(Broken(format!("tensors {} and {} overlap", pair[0].name, pair[1].name)));
    }
    for Tensor { name, bytes, .. } in tensors {
        *bytes = bytes.start.saturating_add(data_start)..bytes.end.saturating_add(data_start);
        if bytes.end > file_size {
            return Err(Broken(format!(
                "it is truncated: tensor {name} ends at byte {}, and the file at {file_size}",
                bytes.end
            )));
        }
    }
    Ok(())
}

impl Value {
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Integer(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            Self::Bool(flag) => Some(u8::from(flag).into()),
            Self::Text(_) | Self::List(_) => None,
        }
    }
}

impl List {
    /// Unset for a list of anything else.
    pub fn texts(&self) -> Option<Vec<Cow<'_, str>>> {
        let mut cursor = self.cursor();
        let text = |_| cursor.text().ok().map(String::from_utf8_lossy);
        (self.item_type == TEXT).then(|| (0..self.count).map(text).collect())?
    }

    /// Unset for a list of texts.
    pub fn numbers(&self) -> Option<Vec<f64>> {
        let mut cursor = self.cursor();
        (0..self.count).map(|_| cursor.value(self.item_type).ok()?.number()).collect()
    }

    fn cursor(&self) -> Cursor<'_> {
        Cursor { bytes: &self.bytes, position: 0, file_size: self.bytes.len() as u64 }
    }
}

struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
    file_size: u64,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, length: u64) -> Result<&'a [u8]> {
        let end = length.saturating_add(self.position as u64);
        if end > self.file_size {
            let size = self.file_size;
            return Err(Broken(format!("it is truncated: {size} bytes cannot hold its header")));
        }
        let taken = self.bytes.get(self.position..end as usize).ok_or(Incomplete)?;
        self.position = end as usize;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("as many bytes as were asked for"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<usize> {
        match self.u64()? {
            count if count > most => Err(Broken(format!("it claims to have {count} {what}"))),
            count => Ok(count as usize),
        }
    }

    fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    /// Of a key or a tensor, and fit to be shown.
    fn name(&mut self) -> Result<String> {
        let start = self.position;
        let is_name =
            |name: &&str| name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control);
        let name = str::from_utf8(self.text()?).ok().filter(is_name);
        name.map(str::to_owned).ok_or_else(|| Broken(format!("byte {start} starts no name")))
    }

    fn value(&mut self, value_type: u32) -> Result<Value> {
        Ok(match value_type {
            0 => Value::Integer(u8::from_le_bytes(self.array()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.array()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.array()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.array()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.array()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.array()?).into()),
            7 => Value::Bool(self.array()? != [0]),
            TEXT => Value::Text(String::from_utf8_lossy(self.text()?).into_owned()),
            LIST => Value::List(self.list()?),
            10 => Value::Integer(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Integer(i64::from_le_bytes(self.array()?)),
            12 => Value::Float(f64::from_le_bytes(self.array()?)),
            _ => return Err(Broken(format!("its metadata has a value of type {value_type}"))),
        })
    }

    fn list(&mut self) -> Result<List> {
        let item_type = self.u32()?;
        let count = self.count("items in a list", MAX_LIST_ITEMS)?;
        let start = self.position;
        for _ in 0..count {
            match item_type {
                LIST => return Err(Unsupported("lists of lists are not supported".into())),
                TEXT => self.text().map(drop)?,
                _ => self.value(item_type).map(drop)?,
            }
        }
        Ok(List { item_type, count, bytes: self.bytes[start..self.position].to_vec() })
    }

    /// Its `bytes` count from the start of the data.
    fn tensor(&mut self) -> Result<Tensor> {
        let name = self.name()?;
        let axes = self.u32()?;
        if !(1..=MAX_AXES).contains(&axes) {
            return Err(Broken(format!("tensor {name} has {axes} axes")));
        }
        let mut shape = (0..axes).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        let columns = shape[0];
        shape.reverse();
        let kind = TensorType::from_number(self.u32()?)
            .map_err(|reason| Unsupported(format!("tensor {name} {reason}")))?;
        let start = self.u64()?;
        let block = kind.block_weights() as u64;
        let weights = shape.iter().try_fold(1u64, |all, &extent| all.checked_mul(extent));
        let end = weights
            .filter(|&weights| weights > 0 && columns.is_multiple_of(block))
            .and_then(|weights| (weights / block).checked_mul(kind.block_bytes() as u64))
            .and_then(|size| start.checked_add(size))
            .ok_or_else(|| {
                Broken(format!("tensor {name} cannot be {kind:?} of shape {shape:?}"))
            })?;
        let shape = shape.into_iter().map(|extent| extent as usize).collect();
        Ok(Tensor { name, kind, shape, bytes: start..end })
    }
}
