//! Latent attention, with the whole batch as one node. Queries always meet the latents themselves,
//! so that a row's result is the same in a prompt and in a reply.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use exo_checkpoint::IndexerSharing;
use exo_kernels::{Cpu, LatentPages, Rotation, Visible};
use mlx_rs::{Array, Dtype};

use super::attention::rotation;
use super::linear::PackedPerHead;
use super::pack::Packer;
use super::state::{BatchStates, KernelState, SharedState};
use crate::cache::{Cache, CacheCodec, CacheSpan, RecordReader, RecordWriter, StateKey, Step};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::fields::LATENTS;
use crate::ops::spec::{
    INDEXER_NORM_EPSILON, LatentAttentionOp, LatentInputs, LatentShape, LatentSpec, Rope,
};

/// Rows that attend together. Each needs scratch of several latents for every head.
const BLOCK_ROWS: usize = 32;

pub(super) struct CpuLatentAttention {
    layer: Arc<LatentLayer>,
    rope: Option<Rc<Rope>>,
    indexer_rope: Option<Rc<Rope>>,
    cache: StateKey<SharedState<LatentState>>,
}

struct LatentLayer {
    cpu: Arc<Cpu>,
    shape: LatentShape,
    kv_norm: Vec<f32>,
    indexer_norm: Option<[Vec<f32>; 2]>,
    embed_q: PackedPerHead,
    unembed_out: PackedPerHead,
}

#[derive(Clone, Default)]
struct LatentState {
    tokens: LatentPages,
    indexer_keys: LatentPages,
}

impl KernelState for LatentState {
    fn keep_first(&mut self, tokens: usize) -> Result<()> {
        self.tokens.truncate(tokens);
        self.indexer_keys.truncate(tokens);
        Ok(())
    }
}

impl CpuLatentAttention {
    pub(super) fn new(packer: &Packer, tensors: &Tensors, spec: LatentSpec) -> Result<Self> {
        let shape = spec.shape;
        let indexer_norm = match &spec.indexer_norm {
            Some([weight, bias]) => Some([ffi::to_floats(weight)?, ffi::to_floats(bias)?]),
            None => None,
        };
        let layer = LatentLayer {
            cpu: packer.cpu(),
            shape,
            kv_norm: ffi::to_floats(&spec.kv_norm)?,
            indexer_norm,
            embed_q: PackedPerHead::new(packer, &spec.embed_q)?,
            unembed_out: PackedPerHead::new(packer, &spec.unembed_out)?,
        };
        let exports = tensors.is_first_rank();
        let codec = |cache| PagedLatentCodec { cpu: packer.cpu(), shape, exports, cache };
        let cache = tensors.declare_state(&shape.costs(size_of::<u16>(), LatentPages::PAGE), codec);
        Ok(Self { layer: Arc::new(layer), rope: spec.rope, indexer_rope: spec.indexer_rope, cache })
    }
}

impl LatentAttentionOp for CpuLatentAttention {
    fn forward(&self, inputs: &LatentInputs, step: &mut Step) -> Result<Array> {
        let layer = Arc::clone(&self.layer);
        let states = BatchStates::new(step, &self.cache);
        let [table, indexer_table] =
            [&self.rope, &self.indexer_rope].map(|rope| rope.as_ref().map(|it| it.table(step)));
        let LatentInputs { queries, compressed_kv, indexer_keys, indexer_inputs } = inputs;
        let optional = indexer_keys.iter().chain(indexer_inputs.iter().flatten());
        let LatentShape { heads, v_head_dim, indexer, indexer_sharing, .. } = layer.shape;
        let is_reusing = matches!(indexer_sharing, IndexerSharing::Reuses { .. });
        let reused = step.shared_top_k.as_ref().filter(|_| is_reusing);
        let arrays: Vec<_> =
            [queries, compressed_kv].into_iter().chain(optional).chain(reused).collect();
        let reused_top_k = reused.map(|chosen| ffi::matrix_shape(chosen)[1]);
        let is_sharing = indexer_sharing == IndexerSharing::Shares && indexer_inputs.is_some();
        let shared_top_k = indexer.filter(|_| is_sharing).map(|indexer| indexer.top_k);
        let width = heads * v_head_dim;
        let widths = [width].into_iter().chain(shared_top_k);
        let shapes: Vec<_> = widths.map(|width| [step.rows(), width]).collect();
        let mut outputs = ffi::kernel(&arrays, &shapes, move |inputs, outputs| {
            let pass = LatentPass {
                layer: &layer,
                inputs,
                rotation: table.as_ref().map(rotation),
                indexer_rotation: indexer_table.as_ref().map(rotation),
            };
            let mut sequences = states.lock();
            let mut seen = Vec::new();
            for (rows, pages) in &mut sequences {
                let before = pages.tokens.tokens();
                for row in rows.clone() {
                    pass.append(row, pages);
                }
                let pages: &LatentState = pages;
                seen.extend((1..=rows.len()).map(|count| (pages, before + count)));
            }
            for (first, seen) in (0..).step_by(BLOCK_ROWS).zip(seen.chunks(BLOCK_ROWS)) {
                let rows = first..first + seen.len();
                let of_rows = |width: usize| rows.start * width..rows.end * width;
                let chosen = match reused_top_k {
                    Some(top_k) => Some(unpack_positions(&inputs[2][of_rows(top_k)], top_k, seen)),
                    None => pass.top_k_tokens(rows.clone(), seen),
                };
                if let Some((top_k, chosen)) = shared_top_k.zip(chosen.as_deref()) {
                    pack_positions(chosen, top_k, &mut outputs[1][of_rows(top_k)]);
                }
                pass.attend(rows.clone(), seen, chosen, &mut outputs[0][of_rows(width)]);
            }
        })?;
        if is_sharing {
            step.shared_top_k = outputs.pop();
        }
        Ok(outputs.remove(0))
    }
}

/// Writes rows of [`Step::shared_top_k`].
fn pack_positions(chosen: &[Vec<u32>], top_k: usize, packed: &mut [f32]) {
    packed.fill(0.0);
    for (positions, row) in chosen.iter().zip(packed.chunks_exact_mut(top_k)) {
        for (&position, bits) in positions.iter().zip(row) {
            *bits = f32::from_bits(position);
        }
    }
}

/// The inverse of [`pack_positions`]. `seen` is as for [`LatentPass::attend`].
fn unpack_positions(packed: &[f32], top_k: usize, seen: &[(&LatentState, usize)]) -> Vec<Vec<u32>> {
    let rows = packed.chunks_exact(top_k).zip(seen);
    rows.map(|(row, (_, count))| row.iter().take(*count).map(|it| it.to_bits()).collect()).collect()
}

struct LatentPass<'a> {
    layer: &'a LatentLayer,
    /// The fields of [`LatentInputs`] that are set, in order, and then any choice that is reused.
    inputs: &'a [&'a [f32]],
    rotation: Option<Rotation<'a>>,
    indexer_rotation: Option<Rotation<'a>>,
}

impl LatentPass<'_> {
    fn append(&self, row: usize, pages: &mut LatentState) {
        let LatentLayer { cpu, shape, kv_norm, indexer_norm, .. } = self.layer;
        let mut token = vec![0.0; shape.kv_width()];
        let given = &self.inputs[1][row * token.len()..][..token.len()];
        let (latent, k_pe) = token.split_at_mut(shape.kv_lora_rank);
        cpu.rms_norm(&given[..latent.len()], kv_norm, shape.epsilon, latent);
        Rotation::copy(self.rotation, row, &given[latent.len()..], k_pe);
        cpu.append_latent(&mut pages.tokens, &token);

        let Some([weight, bias]) = indexer_norm else { return };
        let given = &self.inputs[2][row * weight.len()..][..weight.len()];
        let mean = given.iter().sum::<f32>() / given.len() as f32;
        let mut key: Vec<_> = given.iter().map(|value| value - mean).collect();
        let mut normal = vec![0.0; key.len()];
        cpu.rms_norm(&key, weight, INDEXER_NORM_EPSILON, &mut normal);
        normal.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        Rotation::copy(self.indexer_rotation, row, &normal, &mut key);
        cpu.append_latent(&mut pages.indexer_keys, &key);
    }

    /// The positions that each row keeps, unless all rows keep all of theirs.
    fn top_k_tokens(
        &self,
        rows: Range<usize>,
        seen: &[(&LatentState, usize)],
    ) -> Option<Vec<Vec<u32>>> {
        let indexer = self.layer.shape.indexer?;
        let &[_, _, _, given, weights] = self.inputs else { return None };
        let heads = rows.start * indexer.heads..rows.end * indexer.heads;
        let mut queries = vec![0.0; heads.len() * indexer.head_dim];
        for (head, query) in heads.clone().zip(queries.chunks_exact_mut(indexer.head_dim)) {
            let given = &given[head * indexer.head_dim..][..indexer.head_dim];
            Rotation::copy(self.indexer_rotation, head / indexer.heads, given, query);
        }
        let keys: Vec<_> =
            seen.iter().map(|(pages, count)| Visible::First(&pages.indexer_keys, *count)).collect();
        Some(self.layer.cpu.choose_tokens(&indexer, &queries, &weights[heads], &keys))
    }

    /// `seen` has each row's pages, and how many of their tokens come no later than it.
    fn attend(
        &self,
        rows: Range<usize>,
        seen: &[(&LatentState, usize)],
        chosen: Option<Vec<Vec<u32>>>,
        output: &mut [f32],
    ) {
        let LatentLayer { cpu, shape, embed_q, unembed_out, .. } = self.layer;
        let LatentShape { heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, scale, .. } =
            *shape;
        let count = heads * rows.len();
        // Both are `[head][row][dimension]`.
        let mut q_nope = Vec::with_capacity(count * qk_nope_head_dim);
        let mut q_pe = vec![0.0; count * qk_rope_head_dim];
        for (at, q_pe) in q_pe.chunks_exact_mut(qk_rope_head_dim).enumerate() {
            let (head, row) = (at / rows.len(), rows.start + at % rows.len());
            let query = &self.inputs[0][(row * heads + head) * shape.qk_head_dim()..];
            q_nope.extend_from_slice(&query[..qk_nope_head_dim]);
            Rotation::copy(self.rotation, row, &query[qk_nope_head_dim..shape.qk_head_dim()], q_pe);
        }
        let visible = seen.iter().enumerate().map(|(row, (pages, count))| match &chosen {
            Some(chosen) => Visible::Chosen(&pages.tokens, &chosen[row]),
            None => Visible::First(&pages.tokens, *count),
        });
        let attention =
            exo_kernels::LatentAttention { heads, kv_lora_rank, qk_rope_head_dim, scale };
        let queries = embed_q.multiply(&q_nope);
        let mut latents = vec![0.0; count * kv_lora_rank];
        let visible: Vec<_> = visible.collect();
        cpu.attend_latents(&attention, [&queries, &q_pe], &visible, &mut latents);
        unembed_out.multiply_into_rows(&latents, output);
    }
}

struct PagedLatentCodec {
    cpu: Arc<Cpu>,
    shape: LatentShape,
    /// Every rank holds the whole cache, and one exports it.
    exports: bool,
    cache: StateKey<SharedState<LatentState>>,
}

impl CacheCodec for PagedLatentCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if !self.exports || span.tokens.is_empty() {
            return Ok(());
        }
        let pages = cache.state(&self.cache).lock();
        let mut rows = Vec::new();
        for position in span.tokens.clone() {
            rows.extend(pages.tokens.read(position, self.shape.kv_width()));
            if let Some(indexer) = self.shape.indexer {
                rows.extend(pages.indexer_keys.read(position, indexer.head_dim));
            }
        }
        out.write(LATENTS, 0, &rows, Dtype::Float16);
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        if span.tokens.is_empty() {
            return Ok(());
        }
        let width = self.shape.cached_width();
        let rows = from.read(LATENTS, 0, span.tokens.len() * width)?;
        let mut pages = cache.state(&self.cache).lock();
        for row in rows.chunks(width) {
            let (token, indexer_key) = row.split_at(self.shape.kv_width());
            self.cpu.append_latent(&mut pages.tokens, token);
            if self.shape.indexer.is_some() {
                self.cpu.append_latent(&mut pages.indexer_keys, indexer_key);
            }
        }
        Ok(())
    }
}
