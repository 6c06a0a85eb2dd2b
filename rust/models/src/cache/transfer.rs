//! Part of a sequence's cache, in a form that is the same for every back end and every split.
//!
//! It is a run of records, so the ranks of one side join theirs by putting them end to end, and
//! each rank of the other side picks out its own. A record holds the rows that one head of one
//! layer has in one of its fields, such as its keys:
//!
//! | Part | Bytes, little-endian |
//! |---|---|
//! | Field, head, precision, length of the layer's name, length of the values | 4 each |
//! | The name, then the values as `[row][dimension]` | |

use std::collections::HashMap;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use mlx_rs::Dtype;
use serde::{Deserialize, Serialize};

use super::state::Cache;
use crate::error::{Error, Result};

/// Some tokens of a transfer, which brings a cache to `total` tokens in consecutive spans.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSpan {
    pub tokens: Range<usize>,
    pub total: usize,
}

impl CacheSpan {
    pub(crate) fn is_last(&self) -> bool {
        self.tokens.end == self.total
    }

    /// Those of its tokens that a window still needs when the transfer is over.
    pub(crate) fn within(&self, window: Option<usize>) -> Range<usize> {
        let first = window.map_or(0, |window| self.total.saturating_sub(window));
        first.clamp(self.tokens.start, self.tokens.end)..self.tokens.end
    }
}

/// How one layer's state leaves a cache and enters one.
pub(crate) trait CacheCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()>;
    /// The cache has everything before the span. After an error it can only be truncated.
    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()>;
}

/// This rank's layers that have a state, by the names of their weights.
#[derive(Default)]
pub(crate) struct CacheCodecs(pub(super) Vec<(String, Box<dyn CacheCodec>)>);

impl CacheCodecs {
    pub(crate) fn export(
        &self,
        cache: &mut Cache,
        span: &CacheSpan,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        for (name, codec) in &self.0 {
            codec.export(cache, span, &mut RecordWriter { name, bytes })?;
        }
        Ok(())
    }

    pub(crate) fn import(&self, cache: &mut Cache, span: &CacheSpan, bytes: &[u8]) -> Result<()> {
        // First, so that truncating after an error reaches the layers that came before it.
        cache.extend_to(span.tokens.end);
        let records = &index(bytes).ok_or_else(|| Error::Transfer("it is cut short".into()))?;
        for (name, codec) in &self.0 {
            codec.import(cache, span, &RecordReader { name, records })?;
        }
        Ok(())
    }
}

/// By a layer's name, a field and a head: the precision and the values.
type Records<'a> = HashMap<(&'a [u8], u32, u32), (u32, &'a [u8])>;

const FLOAT32: u32 = 0;
const FLOAT16: u32 = 1;
const BFLOAT16: u32 = 2;

fn index(mut bytes: &[u8]) -> Option<Records<'_>> {
    let mut records = Records::new();
    while !bytes.is_empty() {
        let header: [u32; 5] = bytemuck::pod_read_unaligned(bytes.split_off(..20)?);
        let [field, head, precision, name, values] = header;
        let name = bytes.split_off(..name as usize)?;
        records.insert((name, field, head), (precision, bytes.split_off(..values as usize)?));
    }
    Some(records)
}

pub(crate) struct RecordWriter<'a> {
    name: &'a str,
    bytes: &'a mut Vec<u8>,
}

impl RecordWriter<'_> {
    /// `precision` is what the values were stored in, so that they lose nothing.
    pub(crate) fn write(&mut self, field: u32, head: usize, values: &[f32], precision: Dtype) {
        let mut record = |precision, values: &[u8]| {
            let header =
                [field, head as u32, precision, self.name.len() as u32, values.len() as u32];
            for part in [bytemuck::bytes_of(&header), self.name.as_bytes(), values] {
                self.bytes.extend_from_slice(part);
            }
        };
        match precision {
            Dtype::Float16 => record(FLOAT16, bytemuck::cast_slice(&narrowed::<f16>(values))),
            Dtype::Bfloat16 => record(BFLOAT16, bytemuck::cast_slice(&narrowed::<bf16>(values))),
            _ => record(FLOAT32, bytemuck::cast_slice(values)),
        }
    }
}

fn narrowed<T: bytemuck::Pod>(values: &[f32]) -> Vec<T>
where
    [T]: HalfFloatSliceExt,
{
    let mut halves = vec![T::zeroed(); values.len()];
    halves.convert_from_f32_slice(values);
    halves
}

/// Records are not aligned, so this copies.
fn typed<T: bytemuck::Pod>(bytes: &[u8], count: usize) -> Option<Vec<T>> {
    (bytes.len() == count * size_of::<T>()).then(|| {
        let mut values = vec![T::zeroed(); count];
        bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
        values
    })
}

pub(crate) struct RecordReader<'a> {
    name: &'a str,
    records: &'a Records<'a>,
}

impl RecordReader<'_> {
    /// Exactly `count` values.
    pub(crate) fn read(&self, field: u32, head: usize, count: usize) -> Result<Vec<f32>> {
        let values = match self.records.get(&(self.name.as_bytes(), field, head as u32)) {
            Some((FLOAT32, bytes)) => typed(bytes, count),
            Some((FLOAT16, bytes)) => typed::<f16>(bytes, count).map(|it| it.to_f32_vec()),
            Some((BFLOAT16, bytes)) => typed::<bf16>(bytes, count).map(|it| it.to_f32_vec()),
            _ => None,
        };
        let name = self.name;
        values.ok_or_else(|| {
            Error::Transfer(format!("head {head} of {name} is missing or misshapen"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_whole_and_no_damage_gives_other_than_an_error_or_the_right_count() {
        let (values, mut bytes) = ([0.5, -2.0, 1024.0], Vec::new());
        let precisions = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];
        for (head, precision) in precisions.into_iter().enumerate() {
            RecordWriter { name: "odd", bytes: &mut bytes }.write(7, head, &values, precision);
        }
        let read = |bytes: &[u8], head, count| {
            RecordReader { name: "odd", records: &index(bytes)? }.read(7, head, count).ok()
        };
        for head in 0..3 {
            assert_eq!(read(&bytes, head, 3).unwrap(), values);
            assert_eq!(read(&bytes, head, 4), None);
        }
        for at in 0..bytes.len() {
            assert_eq!(read(&bytes[..at], 2, 3), None);
            for bit in 0..8 {
                let mut damaged = bytes.clone();
                damaged[at] ^= 1 << bit;
                assert!(read(&damaged, 1, 3).is_none_or(|values| values.len() == 3));
            }
        }
    }

    #[test]
    fn a_window_takes_only_the_end_of_a_transfer() {
        let within = |tokens, window| CacheSpan { tokens, total: 100 }.within(window);
        assert_eq!(within(10..50, None), 10..50);
        assert!(within(10..50, Some(20)).is_empty());
        assert_eq!(within(50..90, Some(20)), 80..90);
        assert_eq!(within(90..100, Some(20)), 90..100);
    }
}
