//! The layer on MLX's operations, one sequence at a time.
//!
//! Many queries share the cost of making every token's keys and values. A few go the other way
//! through the same matrices, and meet the latents themselves.

use std::ops::Range;

use mlx_rs::{Array, fast, ops};

use super::portable::{self, Stored};
use super::{INDEX_EPSILON, Inputs, Parts, Shape};
use crate::cache::{Segment, StateKey};
use crate::ffi::{self, dim, narrow};
use crate::layers::blocks::{
    block_size, by_head, by_row, choose_keys, column, in_blocks, indices, masked, rows_first,
};
use crate::layers::kv::ArrayKv;
use crate::layers::per_head::{PerHead, StoredPerHead};
use crate::layers::sdpa::{Causal, score_budget};
use crate::weights::Weights;
use crate::{Device, Result, Step};

/// The most rows in a block. Under an indexer each gathers a copy of its tokens.
const BLOCK_ROWS: usize = 64;
/// The most heads whose keys and values are made at once.
const BLOCK_HEADS: usize = 32;

/// The axes of `[1, heads, tokens, width]`.
const HEADS: usize = 1;
const TOKENS: usize = 2;
const WIDTH: usize = 3;

pub(super) struct OnMlx {
    parts: Parts,
    device: Device,
    keys: PerHead,
    values: PerHead,
    /// One buffer holds the indexer's keys too, so that they are evaluated while nothing reads them.
    cache: StateKey<ArrayKv>,
}

impl OnMlx {
    pub(super) fn new(
        weights: &Weights,
        mut parts: Parts,
        [keys, values]: &[StoredPerHead; 2],
    ) -> Result<Self> {
        for vector in parts.index_norm.iter_mut().flatten().chain([&mut parts.norm]) {
            *vector = weights.like_activations(vector)?;
        }
        let costs = parts.shape.costs(parts.norm.item_size(), ArrayKv::BLOCK);
        let cache = weights.declare_state(&costs);
        portable::declare(weights, parts.shape, Stored::Buffer(parts.norm.dtype(), cache.clone()));
        let device = weights.backend().device();
        Ok(Self { cache, parts, device, keys: keys.stack()?, values: values.stack()? })
    }

    pub(super) fn forward(&self, inputs: &Inputs, step: &mut Step) -> Result<Array> {
        step.by_sequence(|segment| self.sequence(inputs, segment))
    }

    fn sequence(&self, inputs: &Inputs, segment: &mut Segment) -> Result<Array> {
        let Parts { shape, norm, index_norm, ropes: [rope, index_rope], .. } = &self.parts;
        let (rows, position) = (segment.rows.clone(), segment.position);
        let (count, end) = (rows.len(), position + rows.len());
        let own = |input: &Array, heads| by_head(&narrow(input, 0, rows.clone())?, heads);

        let [latent, positional] = split(&own(&inputs.tokens, 1)?, shape.latent_width)?;
        let mut token = vec![
            fast::rms_norm(latent, Some(norm), shape.epsilon)?,
            rope.apply(&positional, position)?,
        ];
        if let Some((keys, [weight, bias])) = inputs.index_keys.as_ref().zip(index_norm.as_ref()) {
            let keys = fast::layer_norm(own(keys, 1)?, weight, bias, INDEX_EPSILON)?;
            token.push(index_rope.apply(&keys, position)?);
        }
        let [cached] = segment.state(&self.cache).append([ops::concatenate(&token, -1)?], 0, 0)?;

        let [plain, positional] = split(&own(&inputs.queries, shape.heads)?, shape.key_width)?;
        let positional = rope.apply(&positional, position)?;
        let contest = match (shape.indexer, &inputs.contest) {
            (Some(indexer), Some([queries, weights])) if end > indexer.keep => {
                let queries = index_rope.apply(&own(queries, indexer.heads)?, position)?;
                Some([rows_first(&queries)?, narrow(weights, 0, rows.clone())?])
            }
            _ => None,
        };
        if contest.is_none() && making_keys_pays(shape, count, end) {
            let queries = ops::concatenate(&[plain, positional], -1)?;
            return by_row(&self.attend_to_keys(&queries, &cached)?);
        }
        let queries = ops::concatenate(&[self.keys.forward(&plain)?, positional], -1)?;
        let queries = queries.multiply(Array::from_f32(shape.scale).as_dtype(queries.dtype())?)?;
        let cached = cached.squeeze_axes(&[0, 1])?;
        let heads = shape.heads.max(shape.indexer.map_or(0, |indexer| indexer.heads));
        let size = block_size(heads * end, BLOCK_ROWS);
        let latents = in_blocks(&rows_first(&queries)?, 0, size, |queries, block| {
            self.attend_to_latents(&queries, &cached, contest.as_ref(), position, block)
        })?;
        by_row(&self.values.forward(&latents.swap_axes(0, 1)?.expand_dims(0)?)?)
    }

    /// `[1, heads, rows, value_width]`, for queries that are the last of the `cached` tokens.
    fn attend_to_keys(&self, queries: &Array, cached: &Array) -> Result<Array> {
        let Self { parts: Parts { shape, .. }, keys, values, .. } = self;
        let latents = narrow(cached, WIDTH, 0..shape.latent_width)?;
        let positional = narrow(cached, WIDTH, shape.latent_width..shape.token_width())?;
        let (count, end) = (queries.shape()[TOKENS] as usize, cached.shape()[TOKENS] as usize);
        let causal = Causal {
            device: self.device,
            scale: shape.scale,
            window: None,
            sinks: None,
            ahead: None,
            max_scores: score_budget(queries),
        };
        in_blocks(queries, HEADS, block_size(count * end, BLOCK_HEADS), |queries, heads| {
            let shared = ffi::dims([1, heads.len(), end, shape.positional_width]);
            let keys = keys.of_heads(heads.clone())?.transposed().forward(&latents)?;
            let keys = ops::concatenate(&[keys, ops::broadcast_to(&positional, &shared)?], -1)?;
            let values = values.of_heads(heads)?.forward(&latents)?;
            causal.attend(&queries, &keys, &values)
        })
    }

    /// `[rows, heads, latent_width]` for the rows `block` of those that start at `position`.
    /// All of a row's heads go in one product, which reads each token once.
    fn attend_to_latents(
        &self,
        queries: &Array,
        cached: &Array,
        contest: Option<&[Array; 2]>,
        position: usize,
        block: Range<usize>,
    ) -> Result<Array> {
        let (shape, end) = (&self.parts.shape, position + block.end);
        let cached = narrow(cached, 0, 0..end)?;
        // A single row sees all that it is given.
        let limits = (block.len() > 1).then(|| column(block.clone().map(|row| position + row + 1)));
        let (tokens, positions) = match (shape.indexer, contest) {
            (Some(indexer), Some([queries, weights])) if end > indexer.keep => {
                let keys = narrow(&cached, 1, shape.token_width()..cached.dim(1) as usize)?;
                let rated =
                    [&narrow(queries, 0, block.clone())?, &narrow(weights, 0, block)?, &keys];
                let chosen = choose_keys(indexer.keep, rated, limits.as_ref())?;
                (cached.take_axis(&chosen, 0)?, chosen)
            }
            _ => (cached, indices(end)?),
        };
        let leading = |width| narrow(&tokens, tokens.ndim() - 1, 0..width);
        let mut scores = queries.matmul(leading(shape.token_width())?.swap_axes(-1, -2)?)?;
        if let Some(limits) = limits {
            scores = masked(scores, &positions.lt(limits)?.expand_dims(1)?)?;
        }
        Ok(ops::softmax_axis(scores, -1, true)?.matmul(leading(shape.latent_width)?)?)
    }
}

/// Compares the multiplications of a head either way, for `rows` queries on `tokens` tokens.
fn making_keys_pays(shape: &Shape, rows: usize, tokens: usize) -> bool {
    let (widths, latent) = (shape.key_width + shape.value_width, shape.latent_width);
    tokens * widths * (latent + rows) < rows * latent * (widths + 2 * tokens)
}

fn split(heads: &Array, at: usize) -> Result<[Array; 2]> {
    let mut parts = heads.split_at_indices(&[dim(at)], -1)?;
    Ok([parts.remove(0), parts.remove(0)])
}
