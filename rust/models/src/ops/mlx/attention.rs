//! Grouped-query attention, one sequence at a time, so that nothing is padded and each keeps a
//! cache of its own.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype, fast, ops};

use super::blocks::{block_size, by_head, by_row, in_blocks};
use super::kv_cache::ArrayKv;
use super::kv_codec::ArrayKvCodec;
use super::sdpa::{Causal, score_budget};
use crate::cache::{Segment, StateKey, Step};
use crate::error::Result;
use crate::load::Tensors;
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
    cache: StateKey<ArrayKv>,
}

impl MlxAttention {
    pub(crate) fn new(tensors: &Tensors, spec: AttentionSpec) -> Result<Self> {
        let AttentionSpec { shape, kv_heads, rope, sinks, bidirectional_images } = spec;
        let dtype = tensors.dtype();
        let kv_group_size = shape.kv_group_size().filter(|_| tensors.loader.kv_8bit);
        let float_bits: usize = if dtype == Dtype::Float32 { 32 } else { 16 };
        // A group has a scale and a bias.
        let bits = kv_group_size.map_or(float_bits, |group| 8 + (2 * float_bits).div_ceil(group));
        let codec = |cache| ArrayKvCodec { shape, kv_heads, cache, kv_group_size, dtype };
        Ok(Self {
            shape,
            rope,
            sinks: sinks.map(|sinks| tensors.like_activations(&sinks)).transpose()?,
            bidirectional_images,
            device: tensors.device(),
            kv_group_size,
            cache: tensors.declare_state(&shape.costs(bits, ArrayKv::BLOCK), codec),
        })
    }

    fn rotate(&self, heads: Array, table: Option<&RopeTable>, segment: &Segment) -> Result<Array> {
        match (&self.rope, table) {
            (_, Some(table)) if segment.has_images() => table.apply(&heads, segment.rows.start),
            (Some(rope), _) => rope.apply(&heads, rope.coordinates(segment, segment.position)[0]),
            (None, _) => Ok(heads),
        }
    }

    fn sequence(
        &self,
        queries: &Array,
        new: Option<[&Array; 2]>,
        table: Option<&RopeTable>,
        segment: &mut Segment,
    ) -> Result<Array> {
        let AttentionShape { heads, kv_heads, scale, window, .. } = self.shape;
        let count = segment.rows.len();
        // To `[1, heads, count, head_dim]`.
        let split_heads = |input: &Array, heads: usize| -> Result<Array> {
            let rows = ffi::narrow(input, 0, segment.rows.clone())?;
            // One token needs no transposition, which spares a decode step four nodes a layer.
            if count == 1 {
                return Ok(rows.reshape(&[1, ffi::dim(heads), 1, -1])?);
            }
            Ok(rows.reshape(&[1, ffi::dim(count), ffi::dim(heads), -1])?.swap_axes(1, 2)?)
        };
        let queries = self.rotate(split_heads(queries, heads)?, table, segment)?;
        let new = match new {
            Some([keys, values]) => {
                let keys = self.rotate(split_heads(keys, kv_heads)?, table, segment)?;
                Some([keys, split_heads(values, kv_heads)?])
            }
            None => None,
        };

        let first = self.shape.first_visible(segment.position);
        let kept = self.shape.first_kept(segment.position);
        let cache = segment.state(&self.cache);
        let [keys, values] = match (new, self.kv_group_size) {
            (Some(new), Some(group)) => cache.append_8bit(new, group, first, kept)?,
            (Some(new), None) => cache.append(new, first, kept)?,
            (None, Some(group)) => cache.visible_8bit(group, first)?,
            (None, None) => cache.visible(first)?,
        };

        let lookahead: Option<Vec<_>> = (self.bidirectional_images && segment.has_images())
            .then(|| segment.lookahead().collect());
        let causal = Causal {
            device: self.device,
            scale,
            window,
            sinks: self.sinks.as_ref(),
            lookahead: lookahead.as_deref(),
            max_scores: score_budget(&queries),
        };
        by_row(&causal.attend(&queries, &keys, &values)?)
    }
}

impl AttentionOp for MlxAttention {
    fn forward(&self, queries: &Array, new: Option<[&Array; 2]>, step: &mut Step) -> Result<Array> {
        let table = match &self.rope {
            Some(rope) if rope.needs_table(step) => Some(rope.table(step)),
            _ => None,
        };
        step.by_sequence(|segment| self.sequence(queries, new, table.as_ref(), segment))
    }
}

pub(crate) struct MlxBidirectionalAttention(pub(crate) AttentionShape);

impl MlxBidirectionalAttention {
    fn sequence(
        &self,
        [queries, keys, values]: [&Array; 3],
        rows: &Range<usize>,
        rope: Option<&RopeTable>,
    ) -> Result<Array> {
        let AttentionShape { heads, kv_heads, scale, .. } = self.0;
        let split_heads = |input, heads| by_head(&ffi::narrow(input, 0, rows.clone())?, heads);
        let rotate = |heads: Array| match rope {
            Some(table) => table.apply(&heads, rows.start),
            None => Ok(heads),
        };
        let queries = rotate(split_heads(queries, heads)?)?;
        let keys = rotate(split_heads(keys, kv_heads)?)?;
        let values = split_heads(values, kv_heads)?;
        let size = block_size(heads * rows.len(), rows.len());
        by_row(&in_blocks(&queries, 2, size, |queries, _| {
            Ok(fast::scaled_dot_product_attention(queries, &keys, &values, scale, None, None)?)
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
