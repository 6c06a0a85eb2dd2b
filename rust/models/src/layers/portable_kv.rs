//! Attention's cache on its way between instances: each key head's rotated keys, and its values.

use std::ops::Range;

use exo_kernels::Sequence;
use mlx_rs::{Array, Dtype};

use super::AttentionShape;
use super::attention::Kv;
use super::kv::ArrayKv;
use crate::portable::{Incoming, Outgoing, Portable};
use crate::{Cache, CacheSpan, Result};

const KEYS: u32 = 0;
const VALUES: u32 = 1;
/// MLX's own 8-bit form follows them, as the codes, scales and biases of each, since quantising a
/// second time would round differently. Codes travel as the bits of floats.
const QUANTISED: Range<u32> = 2..8;

pub(super) struct PortableKv {
    pub(super) shape: AttentionShape,
    /// This rank's, among the key heads of all ranks.
    pub(super) heads: Range<usize>,
    pub(super) cache: Kv,
    pub(super) compact: Option<usize>,
    pub(super) dtype: Dtype,
}

impl PortableKv {
    /// Unset unless the other instance has the same 8-bit form.
    fn quantised(&self, from: &Incoming, group: usize, tokens: usize) -> Option<[Array; 6]> {
        let widths = [self.shape.key_width, self.shape.value_width];
        let parts = widths.map(|it| {
            [(it / 4, None), (it / group, Some(self.dtype)), (it / group, Some(self.dtype))]
        });
        let buffers = QUANTISED.zip(parts.as_flattened()).map(|(list, &(width, dtype))| {
            let heads = self.heads.clone().map(|head| from.read(list, head, tokens * width));
            let values = heads.collect::<Result<Vec<_>>>()?.concat();
            let buffer = ArrayKv::buffer(
                &values,
                self.heads.len(),
                tokens,
                dtype.unwrap_or(Dtype::Float32),
            )?;
            Ok(if dtype.is_none() { buffer.view_dtype(Dtype::Uint32)? } else { buffer })
        });
        buffers.collect::<Result<Vec<_>>>().ok()?.try_into().ok()
    }
}

impl Portable for PortableKv {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut Outgoing) -> Result<()> {
        let tokens = span.within(self.shape.window);
        if tokens.is_empty() {
            return Ok(());
        }
        match &self.cache {
            Kv::Paged(_, key) => {
                let pages = cache.state(key).0.lock();
                // A byte times its scale has more bits than a half.
                let precision =
                    if self.compact.is_some() { Dtype::Float32 } else { Dtype::Float16 };
                for (own, head) in self.heads.clone().enumerate() {
                    let [keys, values] = pages.read(&self.shape.for_kernels(), own, tokens.clone());
                    out.write(KEYS, head, &keys, precision);
                    out.write(VALUES, head, &values, precision);
                }
            }
            Kv::Arrays(key) => {
                let (stored, mut buffers) = (cache.state(key), Vec::new());
                if let Some(group) = self.compact {
                    buffers.extend(stored.visible_compact(group, tokens.start)?);
                    for part in stored.visible::<6>(tokens.start)? {
                        let is_codes = part.dtype() == Dtype::Uint32;
                        buffers.push(if is_codes {
                            part.view_dtype(Dtype::Float32)?
                        } else {
                            part
                        });
                    }
                } else {
                    buffers.extend(stored.visible::<2>(tokens.start)?);
                }
                for (list, buffer) in (KEYS..).zip(buffers) {
                    for (head, rows) in
                        self.heads.clone().zip(ArrayKv::by_head(&buffer, tokens.len())?)
                    {
                        out.write(list, head, &rows, buffer.dtype());
                    }
                }
            }
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &Incoming) -> Result<()> {
        let AttentionShape { kv_heads, key_width, value_width, window, .. } = self.shape;
        let tokens = span.within(window);
        if tokens.is_empty() {
            return Ok(());
        }
        let read = |list, width: usize| -> Result<Vec<_>> {
            self.heads.clone().map(|head| from.read(list, head, tokens.len() * width)).collect()
        };
        let lists = [read(KEYS, key_width)?, read(VALUES, value_width)?];
        let kept = window.map_or(0, |window| span.total.saturating_sub(window));
        match &self.cache {
            Kv::Paged(cpu, key) => {
                let pages = &mut *cache.state(key).0.lock();
                if self.compact.is_some() {
                    pages.make_compact();
                }
                if pages.tokens() != tokens.start {
                    pages.restart_at(tokens.start, kv_heads);
                }
                pages.forget_before(kept);
                let [keys, values] = lists.map(|heads| by_token(&heads, tokens.len()));
                let sequence = Sequence { rows: 0..tokens.len(), pages };
                // Without rotation, which the keys have already had.
                cpu.append(&self.shape.for_kernels(), &keys, &values, &mut [sequence]);
                Ok(())
            }
            Kv::Arrays(key) => {
                let [keys, values] = lists.map(|heads| {
                    ArrayKv::buffer(&heads.concat(), kv_heads, tokens.len(), self.dtype)
                });
                let (buffers, new) = (cache.state(key), [keys?, values?]);
                buffers.skip_to(tokens.start);
                match self.compact.map(|group| (group, self.quantised(from, group, tokens.len()))) {
                    Some((_, Some(parts))) => drop(buffers.append(parts, tokens.start, kept)?),
                    Some((group, None)) => {
                        drop(buffers.append_compact(new, group, tokens.start, kept)?)
                    }
                    None => drop(buffers.append(new, tokens.start, kept)?),
                }
                buffers.evaluate()
            }
        }
    }
}

/// From `[head][token][dimension]` to `[token][head][dimension]`.
fn by_token(heads: &[Vec<f32>], tokens: usize) -> Vec<f32> {
    let width = heads[0].len() / tokens;
    let mut rows = Vec::with_capacity(heads.len() * tokens * width);
    for token in 0..tokens {
        heads.iter().for_each(|head| rows.extend_from_slice(&head[token * width..][..width]));
    }
    rows
}
