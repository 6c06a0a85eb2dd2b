//! Compressed attention over a pool that several layers share, as they do their indexers' choices.

use std::ops::Range;

use exo_checkpoint::CandidateBlocks;
use mlx_rs::{Array, Dtype, ops};

use super::blocks::{block_size, in_blocks, masked, take_keys};
use super::compressed::{BLOCK_ROWS, MlxCompressedAttention};
use crate::cache::{Group, Keys, ListKey, SharedPool, Step, index_array};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi::{depending, dim, dims, narrow};
use crate::ops::spec::{
    CompressedAttentionOp, CompressedInputs, CompressedSpec, Indexer, SharedPoolSpec, UnaryOp,
};

/// In place of an entry, for a query that sees fewer than it may choose.
const NO_ENTRY: i32 = -1;

pub(crate) struct MlxSharedPoolAttention {
    /// Has the lists, and no compressors.
    base: MlxCompressedAttention,
    make_entries: Option<Box<dyn UnaryOp>>,
    candidates: Option<CandidateBlocks>,
    dtype: Dtype,
}

impl CompressedAttentionOp for MlxSharedPoolAttention {
    fn forward(&self, inputs: &CompressedInputs, step: &mut Step) -> Result<Array> {
        step.by_group(&self.base.lists.recent, |group, _| self.group(inputs, group))
    }
}

impl MlxSharedPoolAttention {
    pub(crate) fn new(tensors: &Tensors, spec: SharedPoolSpec) -> Result<Self> {
        let SharedPoolSpec { shape, make_entries, sinks } = spec;
        let candidates = shape.sharing.and_then(|sharing| sharing.candidates);
        let spec = CompressedSpec { shape, compressors: Vec::new(), sinks };
        let base = MlxCompressedAttention::new(tensors, spec)?;
        Ok(Self { base, make_entries, candidates, dtype: tensors.dtype() })
    }

    fn group(&self, inputs: &CompressedInputs, group: &Group) -> Result<Array> {
        let (base, shape) = (&self.base, &self.base.shape);
        self.append(inputs, group)?;
        if let Some((indexer, operands)) = shape.indexer.zip(inputs.indexer_inputs.as_ref())
            && shape.entries(group.end()) > indexer.top_k
        {
            self.choose(indexer, operands, group)?;
        }
        let pool = shape.ratio.and_then(|_| group.shared_pool.borrow().clone());
        // Nothing normalises the queries, so their scores are too large for half precision.
        let queries = base.rotated(0, &inputs.queries, shape.heads, group)?;
        let queries = queries.as_dtype(Dtype::Float32)?.multiply(Array::from_f32(shape.scale()))?;
        let size = BLOCK_ROWS.div_ceil(group.sequences());
        let output = in_blocks(&queries, 1, size, |queries, block| {
            let mut keys = Vec::from_iter(group.keys(&base.lists.recent, &block)?);
            if let Some(pool) = &pool {
                keys.extend(self.entries(pool, group, block, &queries)?);
            }
            for Keys { vectors, .. } in &mut keys {
                *vectors = narrow(vectors, 3, 0..shape.head_dim)?.as_dtype(Dtype::Float32)?;
            }
            base.attend(&queries, &keys)
        })?;
        Ok(base.turned_back(&output, group)?.as_dtype(self.dtype)?)
    }

    /// Adds the step's rows of `recent`. A layer with a pool adds the entries that they complete,
    /// and offers it to the layers after it.
    fn append(&self, inputs: &CompressedInputs, group: &Group) -> Result<()> {
        // Conversions may keep a compressor's weights in float32.
        let recent = inputs.recent.iter().map(|part| part.as_dtype(self.dtype));
        let recent = recent.collect::<Result<Vec<_>, _>>()?;
        self.base.append(&recent, group, |ratio, entries| self.compress(group, ratio, entries))?;
        if let Some(list) = self.base.lists.pool.clone() {
            group.shared_pool.replace(Some(SharedPool { list, chosen: None, candidates: None }));
        }
        Ok(())
    }

    /// `[entries, 1, 1, width]` for these sequences and numbers.
    fn compress(&self, group: &Group, ratio: usize, entries: &[(usize, usize)]) -> Result<Array> {
        let (shape, count) = (&self.base.shape, entries.len());
        let width = shape.head_dim;
        let tokens = entries.iter().flat_map(|&(sequence, entry)| {
            (entry * ratio..(entry + 1) * ratio).map(move |at| (sequence, at))
        });
        let rows = group.gather(&self.base.lists.recent, tokens)?;
        let mut means = narrow(&rows, 1, width..2 * width)?;
        if ratio > 1 {
            let by_run = |columns: Array| -> Result<Array> {
                Ok(columns.as_dtype(Dtype::Float32)?.reshape(&dims([count, ratio, width]))?)
            };
            let scores = by_run(narrow(&rows, 1, 2 * width..3 * width)?)?;
            let terms = by_run(means)?.multiply(ops::softmax_axis(scores, 1, None)?)?;
            means = terms.sum_axis(1, false)?.as_dtype(self.dtype)?;
        }
        let make_entries = self.make_entries.as_ref().expect("the layer has a pool");
        let made = make_entries.forward(&means)?.reshape(&[dim(count), 1, 1, -1])?;
        let offsets = index_array(entries.iter().map(|&(_, entry)| entry));
        let rotate = |kind, columns| {
            self.base.rotate(kind, &narrow(&made, 3, columns)?, &offsets, ratio as f32)
        };
        let parts = [rotate(0, 0..width)?, rotate(1, width..shape.entry_width())?];
        Ok(ops::concatenate(&parts, -1)?.as_dtype(self.dtype)?)
    }

    /// Runs the indexer, for a group in which some query sees more entries than it may attend to.
    fn choose(
        &self,
        indexer: Indexer,
        [queries, weights]: &[Array; 2],
        group: &Group,
    ) -> Result<()> {
        let mut pool = group.shared_pool.borrow_mut();
        let pool = pool.as_mut().expect("this layer or an earlier one has a pool");
        let entries = all_entries(&pool.list, group)?;
        let count = entries.dim(2) as usize;
        let index_keys = narrow(&entries, 3, self.base.shape.head_dim..entries.dim(3) as usize)?;
        let index_keys = index_keys.swap_axes(2, 3)?;
        let queries = self.base.rotated(1, queries, indexer.heads, group)?;
        let by_query = dims([group.sequences(), group.width, 1, indexer.heads]);
        let weights = group.queries.take(weights)?.reshape(&by_query)?;
        let ends = group.visible_ends(&pool.list)?;
        let candidates = self.candidates.filter(|blocks| count > blocks.count * blocks.size);

        let size = block_size(group.sequences() * indexer.heads * count, BLOCK_ROWS);
        let chosen = in_blocks(&queries, 1, size, |queries, block| {
            let of_block = |array: &Array| narrow(array, 1, block.clone());
            let ends = of_block(&ends)?;
            let products = queries.matmul(&index_keys)?.as_dtype(Dtype::Float32)?;
            let products = ops::maximum(products, Array::from_f32(0.0))?;
            let scores = masked(of_block(&weights)?.matmul(products)?, &up_to(count)?.lt(&ends)?)?;
            let seen = |entries: Array| -> Result<Array> {
                Ok(ops::select(entries.lt(&ends)?, &entries, Array::from_int(NO_ENTRY))?)
            };
            match candidates {
                None => seen(best(&scores, indexer.top_k)?),
                Some(blocks) if blocks.is_source => {
                    let own = seen(best(&scores, indexer.top_k)?)?;
                    Ok(ops::concatenate(&[own, best_blocks(&scores, &ends, blocks)?], 3)?)
                }
                Some(blocks) => {
                    let given = pool.candidates.as_ref().expect("an earlier indexer chose blocks");
                    seen(best_within(&scores, &of_block(given)?, blocks.size, indexer.top_k)?)
                }
            }
        })?;
        if let Some(blocks) = candidates.filter(|blocks| blocks.is_source) {
            let after_entries = indexer.top_k..indexer.top_k + blocks.count;
            pool.candidates = Some(narrow(&chosen, 3, after_entries)?);
        }
        let chosen = narrow(&chosen, 3, 0..indexer.top_k)?;
        let first = Array::from_int(0);
        pool.chosen = Some([ops::maximum(&chosen, &first)?, chosen.ge(&first)?]);
        Ok(())
    }

    /// What the rows `block` of each sequence see of the pool, if anything.
    fn entries(
        &self,
        pool: &SharedPool,
        group: &Group,
        block: Range<usize>,
        queries: &Array,
    ) -> Result<Option<Keys>> {
        let Some([chosen, mask]) = &pool.chosen else { return group.keys(&pool.list, &block) };
        let all = Keys { vectors: all_entries(&pool.list, group)?, mask: None };
        // The queries wait for the block before, or MLX could gather for many blocks at once.
        let chosen = depending(&narrow(chosen, 1, block.clone())?, [queries])?;
        let taken = take_keys(all, &chosen, self.base.shape.head_dim)?;
        Ok(Some(Keys { mask: Some(narrow(mask, 1, block)?), ..taken }))
    }
}

/// `[sequences, 1, entries, width]`.
fn all_entries(list: &ListKey, group: &Group) -> Result<Array> {
    Ok(group.read(list, &(0..group.width))?.remove(0))
}

fn up_to(count: usize) -> Result<Array> {
    Ok(ops::arange::<_, i32>(0, dim(count), None)?)
}

/// Where the highest `count` of `[sequences, rows, 1, scores]` are, in any order, as `i32`.
fn best(scores: &Array, count: usize) -> Result<Array> {
    let all = scores.dim(3) as usize;
    let order = ops::argpartition_axis(scores, dim(all - count), 3)?;
    Ok(narrow(&order, 3, all - count..all)?.as_dtype(Dtype::Int32)?)
}

/// From `[sequences, rows, 1, entries]` to `[sequences, rows, blocks, size]`.
fn by_block(scores: &Array, size: usize) -> Result<Array> {
    let [sequences, rows, count] = [0, 1, 3].map(|axis| scores.dim(axis));
    let missing = dim((count as usize).next_multiple_of(size)) - count;
    let mut parts = vec![scores.clone()];
    if missing > 0 {
        let never = Array::from_f32(f32::NEG_INFINITY);
        parts.push(ops::broadcast_to(&never, &[sequences, rows, 1, missing])?);
    }
    Ok(ops::concatenate(&parts, 3)?.reshape(&[sequences, rows, -1, dim(size)])?)
}

/// `[sequences, rows, 1, blocks.count]`: the blocks with the best entries. A query's newest block,
/// in which its entries end, is always among them.
fn best_blocks(scores: &Array, ends: &Array, blocks: CandidateBlocks) -> Result<Array> {
    let highest = by_block(scores, blocks.size)?.max_axis(3, false)?.expand_dims(2)?;
    let size = Array::from_int(dim(blocks.size));
    let starts = up_to(highest.dim(3) as usize)?.multiply(&size)?;
    let is_newest = starts.lt(ends)?.logical_and(starts.add(&size)?.ge(ends)?)?;
    best(&ops::select(is_newest, Array::from_f32(f32::INFINITY), highest)?, blocks.count)
}

/// As [`best`], among the entries of each query's `blocks`. One that sees too few of those also
/// gets some that it does not see, or that lie past the last.
fn best_within(scores: &Array, blocks: &Array, size: usize, count: usize) -> Result<Array> {
    let (blocks, flat) = (blocks.swap_axes(2, 3)?, [scores.dim(0), scores.dim(1), 1, -1]);
    let offered = by_block(scores, size)?.take_along_axis(&blocks, 2)?.reshape(&flat)?;
    let entries = blocks.multiply(Array::from_int(dim(size)))?.add(up_to(size)?)?.reshape(&flat)?;
    Ok(entries.take_along_axis(best(&offered, count)?, 3)?)
}
