//! Grouped-query attention.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype, fast, ops};

use super::blocks::{block_size, by_head, by_row, column, in_blocks};
use super::kv_codec::ArrayKvCodec;
use super::products;
use super::sdpa::{Causal, score_budget};
use crate::cache::{ArrayKv, Group, ListKey, ListShape, Rows, Step};
use crate::error::Result;
use crate::load::{Matrix, Tensors};
use crate::mlx::{Device, ffi};
use crate::ops::spec::{
    AttentionOp, AttentionShape, AttentionSpec, BidirectionalAttentionOp, Rope, RopeTable,
};

pub(crate) struct MlxAttention {
    shape: AttentionShape,
    rope: Option<Rc<Rope>>,
    sinks: Option<Array>,
    bidirectional_images: bool,
    device: Device,
    /// Set when keys and values are cached in 8 bits.
    kv_group_size: Option<usize>,
    cache: ListKey,
}

impl MlxAttention {
    pub(crate) fn new(tensors: &Tensors, spec: AttentionSpec) -> Result<Self> {
        let AttentionSpec { shape, kv_heads, rope, sinks, bidirectional_images } = spec;
        let dtype = tensors.dtype();
        let kv_group_size = shape.kv_group_size().filter(|_| tensors.loader.kv_8bit);
        let float_bits: usize = if dtype == Dtype::Float32 { 32 } else { 16 };
        // A group has a scale and a bias.
        let bits = kv_group_size.map_or(float_bits, |group| 8 + (2 * float_bits).div_ceil(group));
        let cache = tensors.declare_list(match shape.chunk() {
            Some(size) => ListShape::Chunked { size },
            None => ListShape::of_window(shape.window),
        });
        let codec = ArrayKvCodec { shape, kv_heads, cache: cache.clone(), kv_group_size, dtype };
        tensors.declare_codec(&shape.costs(bits, ArrayKv::BLOCK), codec);
        Ok(Self {
            shape,
            rope,
            sinks: sinks.map(|sinks| tensors.like_activations(&sinks)).transpose()?,
            bidirectional_images,
            device: tensors.device(),
            kv_group_size,
            cache,
        })
    }

    /// Appends `new` to the cache. Returns the group's queries, split into heads and rotated, and
    /// the keys and values that any of them sees.
    pub(super) fn operands(
        &self,
        queries: &Array,
        new: Option<[&Array; 2]>,
        group: &Group,
        step: &Step,
    ) -> Result<(Array, [Matrix; 2])> {
        let AttentionShape { heads, kv_heads, .. } = self.shape;
        // Only a sequence that is alone has an image among its rows.
        let with_images = group.segment.map(|at| &step.segments[at]).filter(|it| it.has_images());
        let rotated = |input: &Array, rows: &Rows, heads: usize| {
            let heads = rows.split_heads(input, heads)?;
            match (&self.rope, with_images) {
                (Some(rope), Some(segment)) if rope.is_multimodal() => {
                    rope.table(step).apply(&heads, segment.rows.start)
                }
                (Some(rope), _) => rope.apply(&heads, rows),
                (None, _) => Ok(heads),
            }
        };
        let queries = rotated(queries, &group.queries, heads)?;
        if let Some([keys, values]) = new {
            let keys = rotated(keys, &group.tokens, kv_heads)?;
            let new = [keys, group.tokens.split_heads(values, kv_heads)?];
            match self.kv_group_size {
                Some(size) => group.append(&self.cache, &products::quantize(&new, size)?)?,
                None => group.append(&self.cache, &new)?,
            }
        }
        let cached = group.read(&self.cache, &(0..group.width))?;
        Ok((queries, products::keys_and_values(cached, self.kv_group_size)))
    }

    /// For a step with these `queries`.
    pub(super) fn causal(&self, queries: &Array) -> Causal<'_> {
        Causal {
            device: self.device,
            scale: self.shape.scale,
            window: self.shape.window,
            sinks: self.sinks.as_ref(),
            lookahead: None,
            max_scores: score_budget(queries),
            bands: None,
        }
    }

    /// Takes what [`Self::operands`] gave, and returns `[sequences * width, heads * v_head_dim]`.
    pub(super) fn attend(
        &self,
        (queries, [keys, values]): (Array, [Matrix; 2]),
        group: &Group,
        step: &Step,
    ) -> Result<Array> {
        let alone = group.segment.map(|at| &step.segments[at]);
        let looking_ahead = alone.filter(|it| self.bidirectional_images && it.has_images());
        let lookahead: Option<Vec<_>> = looking_ahead.map(|it| it.lookahead().collect());
        let causal = Causal {
            lookahead: lookahead.as_deref(),
            bands: Some(&group.bands),
            ..self.causal(&queries)
        };
        if let Some(segment) = alone {
            let kv = [&keys, &values];
            return by_row(&match self.shape.chunk() {
                Some(size) => {
                    causal.attend_in_chunks(&queries, kv, segment.position % size, size)?
                }
                None => causal.attend(&queries, kv)?,
            });
        }
        let mask = group.mask_by_head(&self.cache, self.shape.heads)?;
        // With one row each, the queries are `[sequences, heads, 1, head_dim]` as they are.
        let queries = if group.width == 1 {
            queries
        } else {
            group.by_sequence(&queries)?.swap_axes(1, 2)?
        };
        by_row(&causal.attend_masked(&queries, [&keys, &values], &mask)?)
    }
}

impl AttentionOp for MlxAttention {
    fn forward(&self, queries: &Array, new: Option<[&Array; 2]>, step: &mut Step) -> Result<Array> {
        step.by_group(&self.cache, |group, step| {
            self.attend(self.operands(queries, new, group, step)?, group, step)
        })
    }
}

pub(crate) struct MlxBidirectionalAttention {
    pub(crate) shape: AttentionShape,
    /// See [`crate::ops::Ops::biased_attention`].
    pub(crate) bias: Option<Array>,
}

impl MlxBidirectionalAttention {
    /// For some queries of a sequence. No model has both a bias and a window.
    fn mask(&self, queries: Range<usize>, length: usize) -> Result<Option<Array>> {
        if let Some(bias) = &self.bias {
            let part = ffi::narrow(&ffi::narrow(bias, 2, queries)?, 3, 0..length)?;
            // A fused kernel may need its mask's rows aligned.
            return Ok(Some(part.contiguous()?));
        }
        let Some(window) = self.shape.window.filter(|&window| window < length) else {
            return Ok(None);
        };
        let distance = column(queries).subtract(column(0..length).transpose()?)?.abs()?;
        Ok(Some(distance.lt(Array::from_int(ffi::dim(window)))?))
    }

    fn sequence(
        &self,
        [queries, keys, values]: [&Array; 3],
        rows: &Range<usize>,
        rope: Option<&RopeTable>,
    ) -> Result<Array> {
        let AttentionShape { heads, kv_heads, scale, .. } = self.shape;
        let split_heads = |input, heads| by_head(&ffi::narrow(input, 0, rows.clone())?, heads);
        let rotate = |heads: Array| match rope {
            Some(table) => table.apply(&heads, rows.start),
            None => Ok(heads),
        };
        let queries = rotate(split_heads(queries, heads)?)?;
        let keys = rotate(split_heads(keys, kv_heads)?)?;
        let values = split_heads(values, kv_heads)?;
        let size = block_size(heads * rows.len(), rows.len());
        by_row(&in_blocks(&queries, 2, size, |queries, block| {
            let mask = self.mask(block, rows.len())?;
            let mask = mask.as_ref().map(fast::ScaledDotProductAttentionMask::Array);
            Ok(fast::scaled_dot_product_attention(queries, &keys, &values, scale, mask, None)?)
        })?)
    }
}

impl BidirectionalAttentionOp for MlxBidirectionalAttention {
    fn forward(
        &self,
        inputs: [&Array; 3],
        sequences: &[Range<usize>],
        rope: Option<&RopeTable>,
    ) -> Result<Array> {
        let outputs = sequences.iter().map(|rows| self.sequence(inputs, rows, rope));
        Ok(ops::concatenate(&outputs.collect::<Result<Vec<_>>>()?, 0)?)
    }
}
