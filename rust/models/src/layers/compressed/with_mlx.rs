//! The layer on MLX's operations, one sequence at a time.

use std::ops::Range;

use mlx_rs::{Array, Dtype, fast, ops};

use super::portable::{self, Stored};
use super::{CompressedShape, Inputs, Pooling};
use crate::cache::{Segment, State, StateKey};
use crate::ffi::{self, dim, dims, narrow};
use crate::layers::blocks::{
    block_size, by_head, by_row, choose_keys, column, in_blocks, indices, masked, rows_first,
};
use crate::layers::kv::ArrayKv;
use crate::weights::Weights;
use crate::{Result, Step};

/// A long prompt attends in blocks of at most this many rows, as each sees only its own window.
const BLOCK_ROWS: usize = 128;

/// The last axis of `[1, runs, tokens, width]`.
const WIDTH: usize = 3;

pub(super) struct OnMlx {
    shape: CompressedShape,
    poolings: Vec<Pooling<Array>>,
    /// For a head and then for an indexer's head, with endless ones for the pairs that stay still.
    periods: Vec<Array>,
    /// `[heads, 1]`.
    sinks: Array,
    cache: StateKey<Buffers>,
}

/// Each list is one buffer, so that every step evaluates all of it and leaves no graph behind.
#[derive(Clone, Default)]
pub(super) struct Buffers {
    pub(super) recent: ArrayKv,
    /// An entry, then the indexer's key for it.
    pub(super) pool: ArrayKv,
    pub(super) ratio: Option<usize>,
}

impl State for Buffers {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        self.recent.truncate(tokens)?;
        self.pool.truncate(self.ratio.map_or(0, |ratio| tokens / ratio))
    }
}

/// What one sequence's queries may see, as `[tokens or entries, width]`.
struct Seen {
    recent: Array,
    /// The position of the first of `recent`.
    first: usize,
    pool: Option<Array>,
}

impl Seen {
    fn recent(&self, positions: Range<usize>) -> Result<Array> {
        narrow(&self.recent, 0, positions.start - self.first..positions.end - self.first)
    }
}

impl OnMlx {
    pub(super) fn new(
        weights: &Weights,
        shape: CompressedShape,
        mut poolings: Vec<Pooling<Array>>,
        sinks: &Array,
    ) -> Result<Self> {
        for pooling in &mut poolings {
            pooling.bias = pooling.bias.as_dtype(Dtype::Float32)?;
            ffi::evaluate([&pooling.bias])?;
        }
        let widths =
            [shape.head_width].into_iter().chain(shape.indexer.map(|indexer| indexer.width));
        let periods = widths.map(|width| {
            let still = vec![f32::INFINITY; width / 2 - shape.periods.len()];
            Array::from_slice(&[&still[..], &shape.periods].concat(), &[dim(width / 2)])
        });
        let sinks = weights.like_activations(&sinks.reshape(&[-1, 1])?)?;
        let cache = weights.declare_state(&shape.costs(sinks.item_size(), ArrayKv::BLOCK, true));
        portable::declare(weights, &shape, Stored::Buffers(sinks.dtype(), cache.clone()));
        Ok(Self { cache, periods: periods.collect(), shape, poolings, sinks })
    }

    pub(super) fn forward(&self, inputs: &Inputs, step: &mut Step) -> Result<Array> {
        step.by_sequence(|segment| self.sequence(inputs, segment))
    }

    /// Token `n` of `heads` is rotated as position `stride * (first + n)`.
    fn rotate(&self, kind: usize, heads: &Array, first: usize, stride: f32) -> Result<Array> {
        let periods = Some(&self.periods[kind]);
        Ok(fast::rope(heads, heads.dim(3), true, None, stride, dim(first), periods)?)
    }

    fn sequence(&self, inputs: &Inputs, segment: &mut Segment) -> Result<Array> {
        let (shape, rows, first) = (&self.shape, segment.rows.clone(), segment.position);
        let own = |input: &Array| narrow(input, 0, rows.clone());
        let rotated =
            |kind, input, heads| self.rotate(kind, &by_head(&own(input)?, heads)?, first, 1.0);
        let mut parts = vec![rotated(0, &inputs.recent[0], 1)?];
        for offer in &inputs.recent[1..] {
            parts.push(by_head(&own(offer)?, 1)?);
        }
        let seen =
            self.remember(segment.state(&self.cache), ops::concatenate(&parts, -1)?, first)?;

        let queries = rows_first(&rotated(0, &inputs.queries, shape.heads)?)?;
        let queries =
            queries.multiply(Array::from_f32(shape.scale()).as_dtype(queries.dtype())?)?;
        let index = match (shape.indexer, &inputs.index) {
            (Some(indexer), Some([queries, weights])) => {
                Some([rows_first(&rotated(1, queries, indexer.heads)?)?, own(weights)?])
            }
            _ => None,
        };
        let heads = shape.heads.max(shape.indexer.map_or(0, |indexer| indexer.heads));
        let size = block_size(heads * shape.entries(first + rows.len()), BLOCK_ROWS);
        let output = in_blocks(&queries, 0, size, |queries, block| {
            let positions = first + block.start..first + block.end;
            let mut keys = vec![self.window(&seen, positions.clone())?];
            keys.extend(self.entries(&seen, index.as_ref(), block, positions)?);
            self.attend(&queries, &keys)
        })?;
        // The values were rotated as keys. Turning back leaves only their relative positions.
        by_row(&self.rotate(0, &output.swap_axes(0, 1)?.expand_dims(0)?, first, -1.0)?)
    }

    /// Adds the rows of `recent` that start at `position`, and the entries that they complete.
    fn remember(&self, buffers: &mut Buffers, new: Array, position: usize) -> Result<Seen> {
        let (shape, end) = (&self.shape, position + new.dim(2) as usize);
        let first = position.saturating_sub(shape.reach());
        let [recent] = buffers.recent.append([new], first, shape.first_kept(position))?;
        let mut seen = Seen { recent: recent.squeeze_axes(&[0, 1])?, first, pool: None };
        buffers.ratio = shape.ratio;
        let completed = shape.entries(position)..shape.entries(end);
        let Some(ratio) = shape.ratio.filter(|_| completed.end > 0) else { return Ok(seen) };
        let [pool] = if completed.is_empty() {
            buffers.pool.visible(0)?
        } else {
            buffers.pool.append([self.pool(&seen, ratio, completed)?], 0, 0)?
        };
        seen.pool = Some(pool.squeeze_axes(&[0, 1])?);
        Ok(seen)
    }

    /// `[1, 1, entries, width]`, computed in float32.
    fn pool(&self, seen: &Seen, ratio: usize, entries: Range<usize>) -> Result<Array> {
        let overlaps = self.shape.runs() == 2;
        let runs = entries.start.saturating_sub(usize::from(overlaps))..entries.end;
        let rows = seen.recent(runs.start * ratio..runs.end * ratio)?.as_dtype(Dtype::Float32)?;
        let rows = rows.reshape(&[1, dim(runs.len()), dim(ratio), -1])?;
        let mut parts = Vec::new();
        for (kind, Pooling { width, columns, bias, norm }) in self.poolings.iter().enumerate() {
            // Puts the first half of the run before beside the second half of each run.
            let gather = |offers: Array, missing: f32| -> Result<Array> {
                if !overlaps {
                    return Ok(offers);
                }
                let mut before = narrow(&narrow(&offers, 1, 0..runs.len() - 1)?, WIDTH, 0..*width)?;
                if entries.start == 0 {
                    let none = Array::from_f32(missing);
                    let none = ops::broadcast_to(none, &dims([1, 1, ratio, *width]))?;
                    before = ops::concatenate(&[none, before], 1)?;
                }
                let own = narrow(&offers, 1, runs.len() - entries.len()..runs.len())?;
                Ok(ops::concatenate(&[before, narrow(&own, WIDTH, *width..2 * width)?], 2)?)
            };
            let values = gather(narrow(&rows, WIDTH, columns.clone())?, 0.0)?;
            let scores = narrow(&rows, WIDTH, columns.end..columns.end + columns.len())?;
            let weights =
                ops::softmax_axis(gather(scores.add(bias)?, f32::NEG_INFINITY)?, 2, None)?;
            let means = values.multiply(weights)?.sum_axis(2, false)?.expand_dims(0)?;
            let pooled = fast::rms_norm(means, Some(norm), self.shape.epsilon)?;
            parts.push(self.rotate(kind, &pooled, entries.start, ratio as f32)?);
        }
        Ok(ops::concatenate(&parts, -1)?.as_dtype(seen.recent.dtype())?)
    }

    fn window(&self, seen: &Seen, positions: Range<usize>) -> Result<Keys> {
        let first = self.shape.first_visible(positions.start);
        let vectors = narrow(&seen.recent(first..positions.end)?, 1, 0..self.shape.head_width)?;
        if positions.len() == 1 {
            return Ok(Keys { vectors, mask: None });
        }
        let all = indices(positions.end - first)?;
        let starts = column(positions.clone().map(|at| self.shape.first_visible(at) - first));
        let ends = column(positions.map(|at| at + 1 - first));
        Ok(Keys { vectors, mask: Some(all.ge(starts)?.logical_and(all.lt(ends)?)?) })
    }

    /// `block` finds the rows at `positions` in `index`.
    fn entries(
        &self,
        seen: &Seen,
        index: Option<&[Array; 2]>,
        block: Range<usize>,
        positions: Range<usize>,
    ) -> Result<Option<Keys>> {
        let (shape, count) = (&self.shape, self.shape.entries(positions.end));
        let Some(pool) = seen.pool.as_ref().filter(|_| count > 0) else { return Ok(None) };
        let (pool, width) = (narrow(pool, 0, 0..count)?, shape.head_width);
        let limits = (block.len() > 1).then(|| column(positions.map(|at| shape.entries(at + 1))));
        let (entries, numbers) = match (shape.indexer, index) {
            (Some(indexer), Some([queries, weights])) if count > indexer.keep => {
                let keys = narrow(&pool, 1, width..width + indexer.width)?;
                let rated =
                    [&narrow(queries, 0, block.clone())?, &narrow(weights, 0, block)?, &keys];
                let chosen = choose_keys(indexer.keep, rated, limits.as_ref())?;
                (pool.take_axis(&chosen, 0)?, chosen)
            }
            _ => (pool, indices(count)?),
        };
        let vectors = narrow(&entries, entries.ndim() - 1, 0..width)?;
        Ok(Some(Keys { vectors, mask: limits.map(|limits| numbers.lt(limits)).transpose()? }))
    }

    /// Takes and gives `[rows, heads, width]`. One softmax spans all of `keys` and the sinks.
    fn attend(&self, queries: &Array, keys: &[Keys]) -> Result<Array> {
        let mut scores = Vec::new();
        for Keys { vectors, mask } in keys {
            let products = queries.matmul(vectors.swap_axes(-1, -2)?)?;
            scores.push(match mask {
                Some(mask) => masked(products, &mask.expand_dims(1)?)?,
                None => products,
            });
        }
        scores.push(ops::broadcast_to(&self.sinks, &[queries.dim(0), queries.dim(1), 1])?);
        let weights = ops::softmax_axis(ops::concatenate(&scores, 2)?, 2, true)?;
        let mut start = 0;
        let mut mix = |Keys { vectors, .. }: &Keys| -> Result<Array> {
            let own = start..start + vectors.dim(-2) as usize;
            start = own.end;
            Ok(narrow(&weights, 2, own)?.matmul(vectors)?)
        };
        let window = mix(&keys[0])?;
        keys[1..].iter().try_fold(window, |sum, keys| Ok(sum.add(mix(keys)?)?))
    }
}

/// Vectors that are both keys and values.
struct Keys {
    /// `[keys, width]`, or `[rows, keys, width]` where each row has its own.
    vectors: Array,
    /// `[rows, keys]`. A single row sees all that it is given.
    mask: Option<Array>,
}
