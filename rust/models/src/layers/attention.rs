//! Causal attention from projected queries, keys and values: rotation, cache and softmax.

use std::rc::Rc;
use std::sync::Arc;

use exo_kernels::{Cpu, Rotation, Sequence};
use mlx_rs::fast::{self, ScaledDotProductAttentionMask as Mask};
use mlx_rs::{Array, ops};

use super::Rope;
use super::kv::{ArrayKv, PagedKv};
use crate::cache::{CacheCosts, Segment, StateKey};
use crate::weights::Weights;
use crate::{Backend, Result, Step, ffi};

/// Tokens that a sliding cache keeps beyond its window, so that it can be cut back by as many.
const REWIND: usize = 256;

/// The most tokens that one step adds to a sequence, which a sliding cache holds on top.
const LONGEST_CHUNK: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct AttentionShape {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) key_width: usize,
    pub(crate) value_width: usize,
    pub(crate) scale: f32,
    /// How many tokens a query sees, its own included.
    pub(crate) window: Option<usize>,
}

pub(crate) struct Attention {
    shape: AttentionShape,
    rope: Option<Rc<Rope>>,
    cache: Kv,
    /// Set when keys and values are cached in 8 bits: how many share a scale on MLX's operations.
    compact: Option<usize>,
}

enum Kv {
    Paged(Arc<Cpu>, StateKey<PagedKv>),
    Arrays(StateKey<ArrayKv>),
}

impl AttentionShape {
    /// The first position that the query at `position` sees.
    fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    fn first_kept(&self, position: usize) -> usize {
        self.first_visible(position.saturating_sub(REWIND))
    }

    fn costs(&self, value_bits: usize, block: usize) -> CacheCosts {
        let bytes = (self.kv_heads * (self.key_width + self.value_width) * value_bits / 8) as u64;
        match self.window {
            None => CacheCosts { bytes_per_token: bytes, block, ..Default::default() },
            Some(window) => CacheCosts {
                windowed_bytes_per_token: bytes,
                window: window + REWIND + LONGEST_CHUNK + block,
                rewind: Some(REWIND),
                block,
                ..Default::default()
            },
        }
    }
}

impl Attention {
    /// `shape` counts this rank's heads.
    pub(crate) fn new(weights: &Weights, shape: AttentionShape, rope: Option<Rc<Rope>>) -> Self {
        let divides = |group: &usize| {
            shape.key_width.is_multiple_of(*group) && shape.value_width.is_multiple_of(*group)
        };
        let compact = [64, 32].into_iter().find(divides).filter(|_| weights.loader.compact_kv);
        let cache = match weights.backend() {
            Backend::Kernels(cpu) => {
                let bits = if compact.is_some() { 9 } else { 16 };
                Kv::Paged(
                    Arc::clone(cpu),
                    weights.declare_state(&shape.costs(bits, PagedKv::BLOCK)),
                )
            }
            Backend::Mlx { .. } => {
                let wide: usize =
                    if weights.loader.dtype == mlx_rs::Dtype::Float32 { 32 } else { 16 };
                let bits = compact.map_or(wide, |group| 8 + (2 * wide).div_ceil(group));
                Kv::Arrays(weights.declare_state(&shape.costs(bits, ArrayKv::BLOCK)))
            }
        };
        Self { shape, rope, cache, compact }
    }

    /// Takes `[queries, keys, values]`, and returns `[rows, heads * value_width]`.
    pub(crate) fn forward(&self, inputs: [&Array; 3], step: &mut Step) -> Result<Array> {
        match &self.cache {
            Kv::Paged(cpu, key) => self.with_kernels(Arc::clone(cpu), key, inputs, step),
            Kv::Arrays(key) => {
                let outputs =
                    step.segments.iter_mut().map(|segment| self.with_mlx(key, inputs, segment));
                Ok(ops::concatenate(&outputs.collect::<Result<Vec<_>>>()?, 0)?)
            }
        }
    }

    fn with_kernels(
        &self,
        cpu: Arc<Cpu>,
        key: &StateKey<PagedKv>,
        inputs: [&Array; 3],
        step: &mut Step,
    ) -> Result<Array> {
        let shape @ AttentionShape { heads, kv_heads, key_width, value_width, scale, window } =
            self.shape;
        let rope =
            self.rope.as_ref().map(|rope| (rope.pairs(), rope.interleaved, rope.table(step)));
        let caches = step
            .segments
            .iter_mut()
            .map(|segment| (segment.rows.clone(), Arc::clone(&segment.state(key).0)));
        let caches: Vec<_> = caches.collect();
        if self.compact.is_some() {
            caches.iter().for_each(|(_, pages)| pages.lock().make_compact());
        }
        ffi::single_kernel(&inputs, [step.rows(), heads * value_width], move |inputs, output| {
            let rotation = rope.as_ref().map(|(pairs, interleaved, table)| Rotation {
                pairs: *pairs,
                interleaved: *interleaved,
                table,
            });
            let attention = exo_kernels::Attention {
                heads,
                kv_heads,
                key_width,
                value_width,
                scale,
                window,
                sinks: None,
                rotation,
            };
            let mut locked: Vec<_> =
                caches.iter().map(|(rows, pages)| (rows.clone(), pages.lock())).collect();
            let mut sequences: Vec<_> = locked
                .iter_mut()
                .map(|(rows, pages)| Sequence { rows: rows.clone(), pages })
                .collect();
            cpu.append(&attention, inputs[1], inputs[2], &mut sequences);
            cpu.attend(&attention, inputs[0], &sequences, output);
            for Sequence { pages, .. } in sequences.into_iter().filter(|_| window.is_some()) {
                pages.forget_before(shape.first_kept(pages.tokens()));
            }
        })
    }

    /// One sequence at a time, so that nothing is padded and each keeps a cache of its own.
    fn with_mlx(
        &self,
        key: &StateKey<ArrayKv>,
        inputs: [&Array; 3],
        segment: &mut Segment,
    ) -> Result<Array> {
        let AttentionShape { heads, kv_heads, scale, window, .. } = self.shape;
        let (position, count) = (segment.position, segment.rows.len());
        let by_head = |input: &Array, heads: usize| -> Result<Array> {
            let rows = ffi::narrow(input, 0, segment.rows.clone())?;
            // One token needs no transposition, which spares a decode step four nodes a layer.
            if count == 1 {
                return Ok(rows.reshape(&[1, ffi::dim(heads), 1, -1])?);
            }
            Ok(rows.reshape(&[1, ffi::dim(count), ffi::dim(heads), -1])?.swap_axes(1, 2)?)
        };
        let rotate = |heads: Array| {
            self.rope.as_ref().map_or(Ok(heads.clone()), |rope| rope.apply(&heads, position))
        };
        let queries = rotate(by_head(inputs[0], heads)?)?;
        let new = [rotate(by_head(inputs[1], kv_heads)?)?, by_head(inputs[2], kv_heads)?];
        let first = self.shape.first_visible(position);
        let (cache, kept) = (segment.state(key), self.shape.first_kept(position));
        let [keys, values] = match self.compact {
            Some(group) => cache.append_compact(new, group, first, kept)?,
            None => cache.append(new, first, kept)?,
        };

        let band = window
            .filter(|&window| position + count - first > window)
            .map(|window| band(first, position, count, window));
        let band = band.transpose()?;
        let mask = band.as_ref().map(Mask::Array).or((count > 1).then_some(Mask::Causal));
        let output = fast::scaled_dot_product_attention(queries, keys, values, scale, mask, None)?;
        let output = if count == 1 { output } else { output.swap_axes(1, 2)? };
        Ok(output.reshape(&[ffi::dim(count), -1])?)
    }
}

/// `[count, keys]`: whether each query sees each key from position `first` on.
fn band(first: usize, position: usize, count: usize, window: usize) -> Result<Array> {
    let range =
        |start: usize| ops::arange::<_, i32>(ffi::dim(start), ffi::dim(position + count), None);
    let distance = range(position)?.expand_dims(1)?.subtract(range(first)?)?;
    Ok(distance
        .ge(Array::from_int(0))?
        .logical_and(distance.lt(Array::from_int(ffi::dim(window)))?)?)
}
