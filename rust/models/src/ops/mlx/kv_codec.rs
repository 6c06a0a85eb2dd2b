//! Keys and values on their way between instances.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use super::kv_cache::ArrayKv;
use crate::cache::{Cache, CacheCodec, CacheSpan, RecordReader, RecordWriter, StateKey};
use crate::error::Result;
use crate::ops::spec::AttentionShape;
use crate::ops::spec::fields::{KEYS, QUANTIZED_KV, VALUES};

pub(super) struct ArrayKvCodec {
    pub(super) shape: AttentionShape,
    /// This rank's, among the KV heads of all ranks.
    pub(super) kv_heads: Range<usize>,
    pub(super) cache: StateKey<ArrayKv>,
    pub(super) kv_group_size: Option<usize>,
    pub(super) dtype: Dtype,
}

impl ArrayKvCodec {
    /// `[1, kv_heads, tokens, width]`.
    fn read(
        &self,
        from: &RecordReader,
        field: u32,
        [tokens, width]: [usize; 2],
        dtype: Dtype,
    ) -> Result<Array> {
        let mut values = Vec::new();
        for head in self.kv_heads.clone() {
            values.extend(from.read(field, head, tokens * width)?);
        }
        ArrayKv::buffer(&values, self.kv_heads.len(), tokens, dtype)
    }

    /// The codes, scales and biases of the keys, then those of the values. Fails unless the other
    /// instance has the same 8-bit form.
    fn read_8bit(&self, from: &RecordReader, group: usize, tokens: usize) -> Result<[Array; 6]> {
        let mut parts = Vec::new();
        let widths = [self.shape.head_dim, self.shape.v_head_dim];
        for (first, width) in QUANTIZED_KV.step_by(3).zip(widths) {
            let codes = self.read(from, first, [tokens, width / 4], Dtype::Float32)?;
            parts.push(codes.view_dtype(Dtype::Uint32)?);
            for field in [first + 1, first + 2] {
                parts.push(self.read(from, field, [tokens, width / group], self.dtype)?);
            }
        }
        Ok(parts.try_into().expect("three parts each for keys and values"))
    }
}

impl CacheCodec for ArrayKvCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        let tokens = span.within(self.shape.window);
        if tokens.is_empty() {
            return Ok(());
        }
        let kv = cache.state(&self.cache);
        let mut buffers = Vec::new();
        if let Some(group) = self.kv_group_size {
            buffers.extend(kv.visible_8bit(group, tokens.start)?);
            for part in kv.visible::<6>(tokens.start)? {
                let is_codes = part.dtype() == Dtype::Uint32;
                buffers.push(if is_codes { part.view_dtype(Dtype::Float32)? } else { part });
            }
        } else {
            buffers.extend(kv.visible::<2>(tokens.start)?);
        }
        for (field, buffer) in (KEYS..).zip(buffers) {
            let heads = ArrayKv::by_head(&buffer, tokens.len())?;
            for (head, rows) in self.kv_heads.clone().zip(heads) {
                out.write(field, head, &rows, buffer.dtype());
            }
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        let AttentionShape { head_dim, v_head_dim, window, .. } = self.shape;
        let tokens = span.within(window);
        if tokens.is_empty() {
            return Ok(());
        }
        let new = [
            self.read(from, KEYS, [tokens.len(), head_dim], self.dtype)?,
            self.read(from, VALUES, [tokens.len(), v_head_dim], self.dtype)?,
        ];
        let kept = window.map_or(0, |window| span.total.saturating_sub(window));
        let kv = cache.state(&self.cache);
        kv.skip_to(tokens.start);
        match self.kv_group_size {
            None => drop(kv.append(new, tokens.start, kept)?),
            Some(group) => match self.read_8bit(from, group, tokens.len()) {
                Ok(parts) => drop(kv.append(parts, tokens.start, kept)?),
                Err(_) => drop(kv.append_8bit(new, group, tokens.start, kept)?),
            },
        }
        kv.evaluate()
    }
}
