//! Block-sparse attention. Until a query has more blocks than it may choose, it is plain attention.
//! After that each query gathers a copy of its blocks, so only the indexer reads the whole context.

use std::rc::Rc;

use exo_checkpoint::BlockIndexerConfig;
use mlx_rs::{Array, Dtype, ops};

use super::attention::MlxAttention;
use super::blocks::{block_size, in_blocks, masked};
use super::products::{map_parts, size};
use crate::cache::{
    ArrayKv, Cache, CacheCodec, CacheSpan, Group, ListKey, ListShape, RecordReader, RecordWriter,
    Rows, Step,
};
use crate::error::Result;
use crate::load::{Matrix, Tensors};
use crate::mlx::ffi::{self, dim, narrow};
use crate::ops::spec::fields::KEYS;
use crate::ops::spec::{AttentionShape, BlockSparseAttentionOp, BlockSparseSpec, Rope};

/// The axis of rows in `[sequences, heads, rows, _]`.
const ROWS: usize = 2;

pub(crate) struct MlxBlockSparseAttention {
    attention: MlxAttention,
    shape: AttentionShape,
    indexer: BlockIndexerConfig,
    rope: Option<Rc<Rope>>,
    index_keys: ListKey,
}

impl MlxBlockSparseAttention {
    pub(crate) fn new(tensors: &Tensors, spec: BlockSparseSpec) -> Result<Self> {
        let (dtype, index_keys) = (tensors.dtype(), tensors.declare_list(ListShape::Full));
        let costs = spec.index_shape().costs(8 * ffi::size_of(dtype), ArrayKv::BLOCK);
        let BlockSparseSpec { attention, indexer } = spec;
        let codec = IndexKeyCodec { width: indexer.head_dim, dtype, cache: index_keys.clone() };
        tensors.at(BlockSparseSpec::INDEX_KEYS).declare_codec(&costs, codec);
        let (shape, rope) = (attention.shape, attention.rope.clone());
        let attention = MlxAttention::new(tensors, attention)?;
        Ok(Self { attention, shape, indexer, rope, index_keys })
    }

    fn rotated(&self, input: &Array, rows: &Rows, heads: usize) -> Result<Array> {
        let heads = rows.split_heads(input, heads)?;
        match &self.rope {
            Some(rope) => rope.apply(&heads, rows),
            None => Ok(heads),
        }
    }

    fn group(
        &self,
        [queries, keys, values]: [&Array; 3],
        [index_queries, index_keys]: [&Array; 2],
        group: &Group,
        step: &Step,
    ) -> Result<Array> {
        let AttentionShape { kv_heads, head_dim, v_head_dim, .. } = self.shape;
        let BlockIndexerConfig { block_size: block_tokens, top_k, .. } = self.indexer;
        group.append(&self.index_keys, &[self.rotated(index_keys, &group.tokens, 1)?])?;
        let index_keys = group.read(&self.index_keys, &(0..group.width))?.remove(0);
        let (queries, kv) = self.attention.operands(queries, Some([keys, values]), group, step)?;
        let (sequences, end) = (group.sequences(), group.end());
        if end <= top_k * block_tokens {
            // Unread, the index keys would stay a graph that grows with every step.
            let queries = ffi::depending(&queries, [&index_keys])?;
            return self.attention.attend((queries, kv), group, step);
        }

        // A query's own block is never scored, so the last one is left out, and the rest are whole.
        let scored = (end - 1) / block_tokens * block_tokens;
        let candidates = narrow(&index_keys, ROWS, 0..scored)?.as_dtype(Dtype::Float32)?;
        let index_queries = self.rotated(index_queries, &group.queries, kv_heads)?;
        let index_queries = group.by_sequence(&index_queries)?.swap_axes(1, 2)?;
        let index_queries = index_queries.as_dtype(Dtype::Float32)?;
        let queries = ffi::depending(&group.by_sequence(&queries)?, [&index_keys])?;
        let positions = positions(group)?;
        let gathered = top_k * block_tokens * (head_dim + v_head_dim);
        let block_rows = block_size(sequences * kv_heads * end.max(gathered), group.width);
        let output = in_blocks(&queries, 1, block_rows, |queries, rows| {
            let index_queries = narrow(&index_queries, ROWS, rows.clone())?;
            let positions = narrow(&positions, ROWS, rows)?;
            // These wait for the block before too, or MLX would gather for many at once.
            let index_queries = ffi::depending(&index_queries, [&queries])?;
            let chosen = self.choose(&index_queries, &candidates, &positions)?;
            self.attend(&queries, &kv, &chosen, &positions)
        })?;
        Ok(output.reshape(&[dim(sequences * group.width), -1])?)
    }

    /// `[sequences, kv_heads, rows, top_k * block_size]`: the positions in each query's blocks. One
    /// that has too few blocks takes later ones as well.
    fn choose(&self, queries: &Array, keys: &Array, positions: &Array) -> Result<Array> {
        let BlockIndexerConfig { head_dim, block_size, top_k, local_blocks } = self.indexer;
        let [sequences, heads, rows] = [0, 1, ROWS].map(|axis| queries.dim(axis as i32));
        // All heads go in one product, which reads a key once.
        let folded = queries.reshape(&[sequences, 1, -1, dim(head_dim)])?;
        let products = folded.matmul(keys.swap_axes(2, 3)?)?;
        let scores = products.reshape(&[sequences, heads, rows, -1, dim(block_size)])?;
        let last = ops::zeros_dtype(&[sequences, heads, rows, 1], Dtype::Float32)?;
        let scores = ops::concatenate(&[scores.max_axis(4, false)?, last], 3)?;

        let (blocks, size) = (scores.dim(3) as usize, Array::from_int(dim(block_size)));
        let distance = positions.floor_divide(&size)?.subtract(count_to(blocks)?)?;
        let is_local = distance.lt(Array::from_int(dim(local_blocks)))?;
        let scores = ops::select(is_local, Array::from_f32(f32::INFINITY), scores)?;
        let scores = masked(scores, &distance.ge(Array::from_int(0))?)?;
        let order = ops::argpartition_axis(scores, dim(blocks - top_k), 3)?;
        let best = narrow(&order, 3, blocks - top_k..blocks)?.as_dtype(Dtype::Int32)?;
        let tokens = best.multiply(size)?.expand_dims(4)?.add(count_to(block_size)?)?;
        Ok(tokens.reshape(&[sequences, heads, rows, -1])?)
    }

    /// Takes and gives `[sequences, rows, heads, _]`. Each query and KV head goes through attention
    /// as a sequence of its own, which has only the `chosen` keys.
    fn attend(
        &self,
        queries: &Array,
        kv: &[Matrix; 2],
        chosen: &Array,
        positions: &Array,
    ) -> Result<Array> {
        let [sequences, kv_heads, rows, count] = [0, 1, 2, 3].map(|axis| chosen.dim(axis));
        let (all, heads) = (sequences * kv_heads * rows, queries.dim(2));
        let mask = chosen.le(positions)?.reshape(&[all, 1, 1, count])?;
        let last = Array::from_int(dim(size(&kv[0], ROWS) - 1));
        let columns = ops::minimum(chosen, last)?.reshape(&[sequences, kv_heads, -1, 1])?;
        let gather = |part: &Array| -> Result<Array> {
            Ok(part.take_along_axis(&columns, dim(ROWS))?.reshape(&[all, 1, count, -1])?)
        };
        let (keys, values) = (map_parts(&kv[0], gather)?, map_parts(&kv[1], gather)?);
        let queries = queries.reshape(&[sequences, rows, kv_heads, -1])?.swap_axes(1, 2)?;
        let queries = queries.reshape(&[all, heads / kv_heads, 1, -1])?;
        let causal = self.attention.causal(&queries);
        let output = causal.attend_masked(&queries, [&keys, &values], &mask)?;
        let output = output.reshape(&[sequences, kv_heads, rows, -1])?.swap_axes(1, 2)?;
        Ok(output.reshape(&[sequences, rows, heads, -1])?)
    }
}

impl BlockSparseAttentionOp for MlxBlockSparseAttention {
    fn forward(&self, inputs: [&Array; 3], index: [&Array; 2], step: &mut Step) -> Result<Array> {
        step.by_group(&self.index_keys, |group, step| self.group(inputs, index, group, step))
    }
}

fn count_to(end: usize) -> Result<Array> {
    Ok(ops::arange::<_, i32>(0, dim(end), None)?)
}

/// `[sequences, 1, width, 1]`: of each query.
fn positions(group: &Group) -> Result<Array> {
    let offsets = &group.queries.offsets;
    let positions = match group.segment {
        Some(_) => offsets.add(count_to(group.width)?)?,
        None => offsets.clone(),
    };
    Ok(positions.reshape(&ffi::dims([group.sequences(), 1, group.width, 1]))?)
}

/// As one head of keys, which every rank has.
struct IndexKeyCodec {
    width: usize,
    dtype: Dtype,
    cache: ListKey,
}

impl CacheCodec for IndexKeyCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if !span.tokens.is_empty() {
            out.write_array(KEYS, 0..1, self.cache.export(cache, &span.tokens)?.remove(0));
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        if span.tokens.is_empty() {
            return Ok(());
        }
        let rows = from.read_array(KEYS, 0..1, [span.tokens.len(), self.width], self.dtype)?;
        self.cache.import(cache, &[rows], [span.tokens.start, span.total], from)
    }
}
