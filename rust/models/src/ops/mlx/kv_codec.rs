//! Keys and values on their way between instances, or to and from the disk.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use super::products::{dequantize, quantize};
use crate::cache::{Cache, CacheCodec, CacheSpan, ListKey, RecordReader, RecordWriter};
use crate::error::Result;
use crate::ops::spec::AttentionShape;
use crate::ops::spec::fields::{KEYS, QUANTIZED_KV, VALUES};

pub(super) struct ArrayKvCodec {
    pub(super) shape: AttentionShape,
    /// This rank's, among the KV heads of all ranks.
    pub(super) kv_heads: Range<usize>,
    pub(super) cache: ListKey,
    pub(super) kv_group_size: Option<usize>,
    pub(super) dtype: Dtype,
}

impl ArrayKvCodec {
    /// The keys and the values, each `[1, kv_heads, tokens, width]`.
    fn read(&self, from: &RecordReader, tokens: usize) -> Result<[Array; 2]> {
        let read = |field, width| {
            from.read_array(field, self.kv_heads.clone(), [tokens, width], self.dtype)
        };
        Ok([read(KEYS, self.shape.head_dim)?, read(VALUES, self.shape.v_head_dim)?])
    }

    /// The codes, scales and biases of the keys, then those of the values. Fails unless the other
    /// instance has the same 8-bit form.
    fn read_8bit(&self, from: &RecordReader, group: usize, tokens: usize) -> Result<Vec<Array>> {
        let read = |field, width, dtype| {
            from.read_array(field, self.kv_heads.clone(), [tokens, width], dtype)
        };
        let mut parts = Vec::new();
        let widths = [self.shape.head_dim, self.shape.v_head_dim];
        for (first, width) in QUANTIZED_KV.step_by(3).zip(widths) {
            parts.push(read(first, width / 4, Dtype::Uint32)?);
            for field in [first + 1, first + 2] {
                parts.push(read(field, width / group, self.dtype)?);
            }
        }
        Ok(parts)
    }
}

impl CacheCodec for ArrayKvCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        let tokens = span.within(self.shape.window);
        if tokens.is_empty() {
            return Ok(());
        }
        let parts = self.cache.export(cache, &tokens)?;
        let mut fields = Vec::new();
        if let Some(group) = self.kv_group_size {
            if span.part.is_all() {
                fields.extend((KEYS..).zip(dequantize(&parts, group)?));
            }
            fields.extend(QUANTIZED_KV.zip(parts));
        } else {
            fields.extend((KEYS..).zip(parts));
        }
        for (field, rows) in fields {
            out.write_array(field, self.kv_heads.clone(), rows);
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        let tokens = span.within(self.shape.window);
        if tokens.is_empty() {
            return Ok(());
        }
        let parts = match self.kv_group_size {
            None => self.read(from, tokens.len())?.into(),
            Some(group) => match self.read_8bit(from, group, tokens.len()) {
                Ok(parts) => parts,
                Err(_) => quantize(&self.read(from, tokens.len())?, group)?,
            },
        };
        self.cache.import(cache, &parts, [tokens.start, span.total], from)
    }
}
