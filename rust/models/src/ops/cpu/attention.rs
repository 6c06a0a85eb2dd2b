//! Grouped-query attention over paged keys and values. The whole batch is one node.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use exo_kernels::{Attention, BlockIndexer, ChosenBlocks, Cpu, Float, KvPages, Rotation, Sequence};
use mlx_rs::{Array, Dtype};

use super::pack::shared_floats;
use super::state::{BatchStates, KernelState, SharedState};
use crate::cache::{
    Cache, CacheCodec, CacheSpan, RecordReader, RecordWriter, Segment, StateKey, Step,
};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::fields::{KEYS, SCALES, VALUES};
use crate::ops::spec::{
    AttentionOp, AttentionShape, AttentionSpec, BidirectionalAttentionOp, Rope, RopeTable,
};

/// Tokens in a page.
const PAGE: usize = 64;

impl KernelState for KvPages {
    fn keep_first(&mut self, tokens: usize) -> Result<()> {
        self.truncate(tokens);
        Ok(())
    }
}

/// Causal, with no rotation or sinks.
pub(super) fn plain_attention(shape: AttentionShape) -> Attention<'static> {
    let AttentionShape { heads, kv_heads, head_dim, v_head_dim, scale, window, is_chunked } = shape;
    Attention {
        heads,
        kv_heads,
        head_dim,
        v_head_dim,
        scale,
        window,
        is_chunked,
        blocks: None,
        lookahead: None,
        sinks: None,
        rotation: None,
    }
}

pub(super) fn rotation(table: &RopeTable) -> Rotation<'_> {
    Rotation { pairs: table.pairs, interleaved: table.interleaved, table: &table.values }
}

/// Gives the layer pages in every cache. `kv_heads` are this rank's, among those of all ranks.
pub(super) fn declare_pages(
    cpu: &Arc<Cpu>,
    tensors: &Tensors,
    shape: AttentionShape,
    kv_heads: Range<usize>,
    kv_8bit: bool,
) -> StateKey<SharedState<KvPages>> {
    // The ninth bit covers the scales.
    let costs = shape.costs(if kv_8bit { 9 } else { 16 }, PAGE);
    let codec = |cache| PagedKvCodec { cpu: Arc::clone(cpu), shape, kv_heads, kv_8bit, cache };
    tensors.declare_state(&costs, codec)
}

pub(super) struct CpuAttention {
    cpu: Arc<Cpu>,
    shape: AttentionShape,
    rope: Option<Rc<Rope>>,
    sinks: Option<Arc<[f32]>>,
    bidirectional_images: bool,
    kv_8bit: bool,
    cache: StateKey<SharedState<KvPages>>,
}

impl CpuAttention {
    pub(super) fn new(cpu: Arc<Cpu>, tensors: &Tensors, spec: AttentionSpec) -> Result<Self> {
        let AttentionSpec { shape, kv_heads, rope, sinks, bidirectional_images } = spec;
        let kv_8bit = tensors.loader.kv_8bit && shape.kv_group_size().is_some();
        let cache = declare_pages(&cpu, tensors, shape, kv_heads, kv_8bit);
        let sinks = shared_floats(sinks.as_ref())?;
        Ok(Self { cpu, shape, rope, sinks, bidirectional_images, kv_8bit, cache })
    }

    /// As [`AttentionOp::forward`], within the blocks that an indexer has `chosen`, if it has.
    pub(super) fn attend(
        &self,
        queries: &Array,
        new: Option<[&Array; 2]>,
        chosen: Option<(BlockIndexer, &Array)>,
        step: &mut Step,
    ) -> Result<Array> {
        let (indexer, chosen) = chosen.unzip();
        let (cpu, shape, sinks) = (Arc::clone(&self.cpu), self.shape, self.sinks.clone());
        let table = self.rope.as_ref().map(|rope| rope.table(step));
        let lookahead: Option<Vec<_>> = (self.bidirectional_images && step.has_images())
            .then(|| step.segments.iter().flat_map(Segment::lookahead).collect());
        let states = BatchStates::new(step, &self.cache);
        if self.kv_8bit {
            for (_, mut pages) in states.lock() {
                pages.use_8bit();
            }
        }
        let inputs = [queries].into_iter().chain(new.into_iter().flatten()).chain(chosen);
        let inputs: Vec<_> = inputs.collect();
        let output_shape = [step.rows(), shape.heads * shape.v_head_dim];
        ffi::single_kernel(&inputs, output_shape, move |inputs, output| {
            let (kv_heads, blocks) = (shape.kv_heads, inputs[inputs.len() - 1]);
            let attention = Attention {
                blocks: indexer.map(|indexer| ChosenBlocks { indexer, kv_heads, blocks }),
                lookahead: lookahead.as_deref(),
                sinks: sinks.as_deref(),
                rotation: table.as_ref().map(rotation),
                ..plain_attention(shape)
            };
            let mut locked = states.lock();
            let mut sequences: Vec<_> = locked
                .iter_mut()
                .map(|(rows, pages)| Sequence { rows: rows.clone(), pages })
                .collect();
            if let [_, keys, values, ..] = inputs {
                if shape.window.is_some() {
                    for Sequence { pages, .. } in &mut sequences {
                        pages.forget_before(shape.first_kept(pages.tokens()));
                    }
                }
                cpu.append(&attention, keys, values, &mut sequences);
            }
            cpu.attend(&attention, inputs[0], &sequences, output);
        })
    }
}

impl AttentionOp for CpuAttention {
    fn forward(&self, queries: &Array, new: Option<[&Array; 2]>, step: &mut Step) -> Result<Array> {
        self.attend(queries, new, None, step)
    }
}

pub(super) struct CpuBidirectionalAttention {
    pub(super) cpu: Arc<Cpu>,
    pub(super) shape: AttentionShape,
    pub(super) stored: Float,
}

impl BidirectionalAttentionOp for CpuBidirectionalAttention {
    fn forward(
        &self,
        inputs: [&Array; 3],
        sequences: &[Range<usize>],
        rope: Option<&RopeTable>,
    ) -> Result<Array> {
        let (cpu, shape, stored) = (Arc::clone(&self.cpu), self.shape, self.stored);
        let (sequences, table) = (sequences.to_vec(), rope.cloned());
        let output_shape = [ffi::matrix_shape(inputs[0])[0], shape.heads * shape.v_head_dim];
        ffi::single_kernel(&inputs, output_shape, move |inputs, output| {
            let rotation = table.as_ref().map(rotation);
            let attention = &Attention { window: None, rotation, ..plain_attention(shape) };
            let inputs = [inputs[0], inputs[1], inputs[2]];
            cpu.attend_bidirectionally(attention, stored, inputs, &sequences, output);
        })
    }
}

struct PagedKvCodec {
    cpu: Arc<Cpu>,
    shape: AttentionShape,
    /// This rank's, among the KV heads of all ranks.
    kv_heads: Range<usize>,
    kv_8bit: bool,
    cache: StateKey<SharedState<KvPages>>,
}

impl PagedKvCodec {
    /// Whether 8-bit values go as bytes and scales, which only our kernels read.
    fn is_scaled(&self, span: &CacheSpan) -> bool {
        self.kv_8bit && !span.part.is_all()
    }

    /// `[token][head][dimension]`.
    fn read(
        &self,
        from: &RecordReader,
        span: &CacheSpan,
        field: u32,
        width: usize,
    ) -> Result<Vec<f32>> {
        let tokens = span.within(self.shape.window).len();
        let mut heads = Vec::new();
        for head in self.kv_heads.clone() {
            if self.is_scaled(span) {
                let mut values = from.read_int8(field, head, tokens * width)?;
                let scales = from.read(SCALES + field, head, tokens)?;
                rescale(&mut values, &scales, |byte, scale| byte * scale);
                heads.push(values);
            } else {
                heads.push(from.read(field, head, tokens * width)?);
            }
        }
        let mut rows = Vec::with_capacity(heads.len() * tokens * width);
        for token in 0..tokens {
            for head in &heads {
                rows.extend_from_slice(&head[token * width..][..width]);
            }
        }
        Ok(rows)
    }
}

/// `values` has a row for each of `scales`.
fn rescale(values: &mut [f32], scales: &[f32], apply: impl Fn(f32, f32) -> f32) {
    let width = values.len() / scales.len();
    for (row, &scale) in values.chunks_mut(width).zip(scales) {
        for value in row {
            *value = apply(*value, scale);
        }
    }
}

impl CacheCodec for PagedKvCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        let tokens = span.within(self.shape.window);
        if tokens.is_empty() {
            return Ok(());
        }
        let pages = cache.state(&self.cache).lock();
        let shape = plain_attention(self.shape);
        // A byte times its scale has more bits than a half.
        let precision = if self.kv_8bit { Dtype::Float32 } else { Dtype::Float16 };
        for (own, head) in self.kv_heads.clone().enumerate() {
            let fields = [KEYS, VALUES].into_iter().zip(pages.read(&shape, own, tokens.clone()));
            // Index keys have no values.
            let fields = fields.filter(|(_, values)| !values.is_empty());
            if !self.is_scaled(span) {
                fields.for_each(|(field, values)| out.write(field, head, &values, precision));
                continue;
            }
            let scales = pages.read_scales(&shape, own, tokens.clone());
            for ((field, mut values), scales) in fields.zip(scales) {
                rescale(&mut values, &scales, |value, scale| value / scale);
                out.write(field, head, &values, Dtype::Int8);
                out.write(SCALES + field, head, &scales, Dtype::Bfloat16);
            }
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        let AttentionShape { kv_heads, head_dim, v_head_dim, window, .. } = self.shape;
        let tokens = span.within(window);
        if tokens.is_empty() {
            return Ok(());
        }
        let keys = self.read(from, span, KEYS, head_dim)?;
        let values = match v_head_dim {
            0 => Vec::new(),
            width => self.read(from, span, VALUES, width)?,
        };
        let pages = &mut *cache.state(&self.cache).lock();
        if self.kv_8bit {
            pages.use_8bit();
        }
        if pages.tokens() != tokens.start {
            pages.restart_at(tokens.start, kv_heads);
        }
        pages.forget_before(window.map_or(0, |window| span.total.saturating_sub(window)));
        let sequence = Sequence { rows: 0..tokens.len(), pages };
        // Without rotation, which the keys have already had.
        self.cpu.append(&plain_attention(self.shape), &keys, &values, &mut [sequence]);
        Ok(())
    }
}
