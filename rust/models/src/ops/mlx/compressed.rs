//! Compressed attention.

use std::ops::Range;

use mlx_rs::{Array, Dtype, fast, ops};

use super::blocks::{block_size, in_blocks, masked, scores, top_k_keys};
use crate::cache::{
    ArrayKv, Cache, CacheCodec, CacheSpan, Group, Keys, ListKey, ListShape, MAX_PREFILL_CHUNK,
    RecordReader, RecordWriter, Step, index_array,
};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi::{self, dim, dims, narrow};
use crate::ops::spec::fields::{POOL, RECENT};
use crate::ops::spec::{
    CompressedAttentionOp, CompressedInputs, CompressedShape, CompressedSpec, Compressor,
};

/// A long prompt attends in blocks of at most this many rows, as each sees only its own window.
pub(super) const BLOCK_ROWS: usize = 128;

/// The last axis of `[entries, runs, tokens, width]`, and of queries and keys.
const WIDTH: usize = 3;

pub(crate) struct MlxCompressedAttention {
    pub(super) shape: CompressedShape,
    compressors: Vec<Compressor<Array>>,
    /// For a head and then for an indexer's head, infinite for the pairs that do not rotate.
    freqs: Vec<Array>,
    /// `[heads, 1]`.
    sinks: Array,
    scale: Array,
    pub(super) lists: Lists,
}

/// Each is one buffer, so that every step evaluates all of it and leaves no graph behind.
#[derive(Clone)]
pub(super) struct Lists {
    pub(super) recent: ListKey,
    /// An entry, then the indexer's key for it.
    pub(super) pool: Option<ListKey>,
}

impl CompressedAttentionOp for MlxCompressedAttention {
    fn forward(&self, inputs: &CompressedInputs, step: &mut Step) -> Result<Array> {
        step.by_group(&self.lists.recent, |group, _| self.group(inputs, group))
    }
}

impl MlxCompressedAttention {
    pub(crate) fn new(tensors: &Tensors, spec: CompressedSpec) -> Result<Self> {
        let CompressedSpec { shape, mut compressors, sinks } = spec;
        for compressor in &mut compressors {
            compressor.bias = compressor.bias.as_dtype(Dtype::Float32)?;
            ffi::evaluate([&compressor.bias])?;
        }
        let widths =
            [shape.head_dim].into_iter().chain(shape.indexer.map(|indexer| indexer.head_dim));
        let freqs = widths.map(|width| {
            let still = vec![f32::INFINITY; width / 2 - shape.freqs.len()];
            Array::from_slice(&[&still[..], &shape.freqs].concat(), &[dim(width / 2)])
        });
        let freqs = freqs.collect();
        let sinks = tensors.like_activations(&sinks.reshape(&[-1, 1])?)?;
        let (dtype, exports) = (tensors.dtype(), tensors.is_first_rank());
        let costs = shape.costs(ffi::size_of(dtype), ArrayKv::BLOCK, MAX_PREFILL_CHUNK);
        let window = ListShape::Window { size: shape.window, reach: shape.reach() };
        let lists = Lists {
            recent: tensors.declare_list(window),
            pool: shape.own_ratio().map(|ratio| tensors.declare_list(ListShape::Pooled { ratio })),
        };
        let codec =
            ArrayCompressedCodec { shape: shape.clone(), dtype, exports, lists: lists.clone() };
        tensors.declare_codec(&costs, codec);
        let scale = tensors.like_activations(&Array::from_f32(shape.scale()))?;
        Ok(Self { shape, compressors, freqs, sinks, scale, lists })
    }

    /// Rotates as for positions that are `stride` times those that `offsets` begin.
    pub(super) fn rotate(
        &self,
        kind: usize,
        heads: &Array,
        offsets: &Array,
        stride: f32,
    ) -> Result<Array> {
        let freqs = Some(&self.freqs[kind]);
        Ok(fast::rope_dynamic(heads, heads.dim(3), true, None, stride, offsets, freqs)?)
    }

    /// From the step's rows to the group's rotated `[sequences, width, heads, _]`.
    pub(super) fn rotated(
        &self,
        kind: usize,
        input: &Array,
        heads: usize,
        group: &Group,
    ) -> Result<Array> {
        let heads = group.queries.split_heads(input, heads)?;
        group.by_sequence(&self.rotate(kind, &heads, &group.queries.offsets, 1.0)?)
    }

    /// The inverse, for the output. The values were rotated as keys, and turning back leaves only
    /// their relative positions.
    pub(super) fn turned_back(&self, output: &Array, group: &Group) -> Result<Array> {
        let rows = &group.queries;
        rows.join_heads(&self.rotate(0, &group.by_query(output)?, &rows.offsets, -1.0)?)
    }

    fn group(&self, inputs: &CompressedInputs, group: &Group) -> Result<Array> {
        self.append(&inputs.recent, group, |ratio, entries| self.compress(group, ratio, entries))?;
        let (shape, rows) = (&self.shape, &group.queries);
        let rotated = |kind, input, heads| self.rotated(kind, input, heads, group);
        let queries = rotated(0, &inputs.queries, shape.heads)?.multiply(&self.scale)?;
        let num_entries = shape.entries(group.end());
        let indexer_inputs = match (shape.indexer, &inputs.indexer_inputs) {
            (Some(indexer), Some([queries, weights])) if num_entries > indexer.top_k => {
                let by_query = dims([group.sequences(), group.width, 1, indexer.heads]);
                Some([rotated(1, queries, indexer.heads)?, rows.take(weights)?.reshape(&by_query)?])
            }
            _ => None,
        };
        let heads = shape.heads.max(shape.indexer.map_or(0, |indexer| indexer.heads));
        let most_rows = BLOCK_ROWS.div_ceil(group.sequences());
        let size = block_size(group.sequences() * heads * num_entries, most_rows);
        let output = in_blocks(&queries, 1, size, |queries, block| {
            let mut keys = Vec::from_iter(group.keys(&self.lists.recent, &block)?);
            keys.extend(self.entries(indexer_inputs.as_ref(), group, block)?);
            self.attend(&queries, &keys)
        })?;
        self.turned_back(&output, group)
    }

    /// Adds the step's rows of `recent`, and the entries that they complete. `compress` makes
    /// those, as [`Self::compress`] does.
    pub(super) fn append(
        &self,
        recent: &[Array],
        group: &Group,
        compress: impl FnOnce(usize, &[(usize, usize)]) -> Result<Array>,
    ) -> Result<()> {
        let rows = &group.tokens;
        let parts = recent.iter().map(|part| rows.split_heads(part, 1));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        parts[0] = self.rotate(0, &parts[0], &rows.offsets, 1.0)?;
        group.append(&self.lists.recent, &[ops::concatenate(&parts, -1)?])?;

        let Some((pool, ratio)) = self.lists.pool.as_ref().zip(self.shape.ratio) else {
            return Ok(());
        };
        let completed: Vec<_> = group.appended(pool).collect();
        if completed.is_empty() {
            return group.append(pool, &[]);
        }
        let mut entries = compress(ratio, &completed)?;
        if group.segment.is_some() {
            entries = entries.reshape(&[1, 1, dim(completed.len()), -1])?;
        }
        group.append(pool, &[entries])
    }

    /// `[entries, 1, 1, width]` for these sequences and numbers, computed in float32.
    fn compress(&self, group: &Group, ratio: usize, entries: &[(usize, usize)]) -> Result<Array> {
        let (runs, count) = (self.shape.runs(), dim(entries.len()));
        // The first entry has no run before it, so it takes its own twice and masks one.
        let tokens = entries.iter().flat_map(|&(sequence, entry)| {
            let runs = (0..runs).rev().map(move |back| entry.saturating_sub(back));
            runs.flat_map(move |run| run * ratio..(run + 1) * ratio).map(move |at| (sequence, at))
        });
        let stored = group.gather(&self.lists.recent, tokens)?;
        let rows = stored.as_dtype(Dtype::Float32)?.reshape(&[count, dim(runs), dim(ratio), -1])?;
        let mut real = None;
        if runs == 2 && entries.iter().any(|&(_, entry)| entry == 0) {
            let of_entry = |entry| (0..2 * ratio).map(move |token| entry > 0 || token >= ratio);
            let values: Vec<_> = entries.iter().flat_map(|&(_, entry)| of_entry(entry)).collect();
            real = Some(Array::from_slice(&values, &[count, 1, dim(2 * ratio), 1]));
        }
        let offsets = index_array(entries.iter().map(|&(_, entry)| entry));

        let mut parts = Vec::new();
        for (kind, Compressor { width, columns, bias, norm }) in self.compressors.iter().enumerate()
        {
            // Puts the first half of the run before beside the second half of the entry's own.
            let join_runs = |projected: Array| -> Result<Array> {
                let half = |run: usize| {
                    let tokens = narrow(&projected, 1, run..run + 1)?;
                    narrow(&tokens, WIDTH, run * width..(run + 1) * width)
                };
                Ok(ops::concatenate(&(0..runs).map(half).collect::<Result<Vec<_>>>()?, 2)?)
            };
            let values = join_runs(narrow(&rows, WIDTH, columns.clone())?)?;
            let scores = narrow(&rows, WIDTH, columns.end..columns.end + columns.len())?;
            let mut scores = join_runs(scores.add(bias)?)?;
            if let Some(real) = &real {
                scores = masked(scores, real)?;
            }
            let means = values.multiply(ops::softmax_axis(scores, 2, None)?)?.sum_axis(2, true)?;
            let pooled = fast::rms_norm(means, Some(norm), self.shape.epsilon)?;
            parts.push(self.rotate(kind, &pooled, &offsets, ratio as f32)?);
        }
        Ok(ops::concatenate(&parts, -1)?.as_dtype(stored.dtype())?)
    }

    /// What the rows `block` of each sequence see of the pool, if anything.
    fn entries(
        &self,
        indexer_inputs: Option<&[Array; 2]>,
        group: &Group,
        block: Range<usize>,
    ) -> Result<Option<Keys>> {
        let Some(pool) = &self.lists.pool else { return Ok(None) };
        let Some(keys) = group.keys(pool, &block)? else { return Ok(None) };
        if let Some((indexer, [queries, weights])) = self.shape.indexer.zip(indexer_inputs)
            && keys.vectors.dim(2) as usize > indexer.top_k
        {
            let operands = [&narrow(queries, 1, block.clone())?, &narrow(weights, 1, block)?];
            return top_k_keys(indexer.top_k, operands, keys, self.shape.head_dim).map(Some);
        }
        Ok(Some(keys))
    }

    /// Takes and gives `[sequences, rows, heads, width]`. The keys are the values too, and one
    /// softmax spans all of them and the sinks.
    pub(super) fn attend(&self, queries: &Array, keys: &[Keys]) -> Result<Array> {
        let mut all = keys.iter().map(|keys| scores(queries, keys)).collect::<Result<Vec<_>>>()?;
        let by_query = [queries.dim(0), queries.dim(1), queries.dim(2), 1];
        all.push(ops::broadcast_to(&self.sinks, &by_query)?);
        let weights = ops::softmax_axis(ops::concatenate(&all, 3)?, 3, true)?;
        let mut start = 0;
        let mut mix = |Keys { vectors, .. }: &Keys| -> Result<Array> {
            let own = start..start + vectors.dim(2) as usize;
            start = own.end;
            let values = narrow(vectors, WIDTH, 0..self.shape.head_dim)?;
            Ok(narrow(&weights, 3, own)?.matmul(values)?)
        };
        let window = mix(&keys[0])?;
        keys[1..].iter().try_fold(window, |sum, keys| Ok(sum.add(mix(keys)?)?))
    }
}

struct ArrayCompressedCodec {
    shape: CompressedShape,
    dtype: Dtype,
    /// Every rank holds the whole cache, and one exports it.
    exports: bool,
    lists: Lists,
}

impl ArrayCompressedCodec {
    /// The field, the list and the rows of each part of `span` that has any.
    fn parts(&self, span: &CacheSpan) -> impl Iterator<Item = (u32, &ListKey, Range<usize>)> {
        let [recent_rows, pool_rows] = self.shape.transferred_rows(span);
        let pool = self.lists.pool.as_ref().map(|pool| (POOL, pool, pool_rows));
        let parts = [(RECENT, &self.lists.recent, recent_rows)].into_iter().chain(pool);
        parts.filter(|(_, _, rows)| !rows.is_empty())
    }
}

impl CacheCodec for ArrayCompressedCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if self.exports {
            for (field, list, rows) in self.parts(span) {
                out.write_array(field, 0..1, list.export(cache, &rows)?.remove(0));
            }
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        for (field, list, rows) in self.parts(span) {
            let (width, total) = match field {
                RECENT => (self.shape.recent_width(), span.total),
                _ => (self.shape.entry_width(), self.shape.entries(span.total)),
            };
            let new = from.read_array(field, 0..1, [rows.len(), width], self.dtype)?;
            list.import(cache, &[new], [rows.start, total], from)?;
        }
        Ok(())
    }
}
