//! Latent attention.
//!
//! Many queries share the cost of expanding every token's keys and values. A few absorb the same
//! matrices instead, and meet the latents themselves.

use std::ops::Range;
use std::rc::Rc;

use exo_checkpoint::IndexerSharing;
use mlx_rs::{Array, Dtype, fast, ops};

use super::blocks::{block_size, by_row, in_blocks, scores, take_keys, top_k_indices};
use super::per_head::StackedPerHead;
use super::sdpa::{Causal, score_budget};
use crate::cache::{
    ArrayKv, Cache, CacheCodec, CacheSpan, Group, Keys, ListKey, ListShape, RecordReader,
    RecordWriter, Rows, SharedTopK, Step,
};
use crate::error::Result;
use crate::load::{Matrix, Tensors};
use crate::mlx::Device;
use crate::mlx::ffi::{self, dim, narrow};
use crate::ops::spec::fields::LATENTS;
use crate::ops::spec::{
    INDEXER_NORM_EPSILON, LatentAttentionOp, LatentInputs, LatentShape, LatentSpec, Rope,
};

/// The most rows in a block. Under an indexer each gathers a copy of its tokens.
const BLOCK_ROWS: usize = 64;
/// The most heads whose keys and values are made at once.
const BLOCK_HEADS: usize = 32;

/// The axes of `[1, heads, tokens, width]`.
const HEADS: usize = 1;
const TOKENS: usize = 2;
const WIDTH: usize = 3;

pub(crate) struct MlxLatentAttention {
    shape: LatentShape,
    scale: Array,
    kv_norm: Array,
    indexer_norm: Option<[Array; 2]>,
    rope: Option<Rc<Rope>>,
    indexer_rope: Option<Rc<Rope>>,
    embed_q: StackedPerHead,
    unembed_out: StackedPerHead,
    device: Device,
    /// One buffer holds the indexer's keys too, so they are evaluated while nothing reads them.
    cache: ListKey,
}

impl LatentAttentionOp for MlxLatentAttention {
    fn forward(&self, inputs: &LatentInputs, step: &mut Step) -> Result<Array> {
        step.by_group(&self.cache, |group, _| self.group(inputs, group))
    }
}

fn rotate(rope: &Option<Rc<Rope>>, heads: Array, rows: &Rows) -> Result<Array> {
    match rope {
        Some(rope) => rope.apply(&heads, rows),
        None => Ok(heads),
    }
}

impl MlxLatentAttention {
    pub(crate) fn new(tensors: &Tensors, spec: LatentSpec) -> Result<Self> {
        let (shape, dtype) = (spec.shape, tensors.dtype());
        let indexer_norm = match &spec.indexer_norm {
            Some([weight, bias]) => {
                Some([tensors.like_activations(weight)?, tensors.like_activations(bias)?])
            }
            None => None,
        };
        let (width, exports) = (shape.cached_width(), tensors.is_first_rank());
        let cache = tensors.declare_list(ListShape::Full);
        let codec = ArrayLatentCodec { width, dtype, exports, cache: cache.clone() };
        tensors.declare_codec(&shape.costs(ffi::size_of(dtype), ArrayKv::BLOCK), codec);
        Ok(Self {
            shape,
            scale: tensors.like_activations(&Array::from_f32(shape.scale))?,
            kv_norm: tensors.like_activations(&spec.kv_norm)?,
            indexer_norm,
            rope: spec.rope,
            indexer_rope: spec.indexer_rope,
            embed_q: StackedPerHead::new(&spec.embed_q)?,
            unembed_out: StackedPerHead::new(&spec.unembed_out)?,
            device: tensors.device(),
            cache,
        })
    }

    fn append(&self, inputs: &LatentInputs, group: &Group) -> Result<()> {
        let (Self { shape, kv_norm, indexer_norm, rope, indexer_rope, .. }, rows) =
            (self, &group.tokens);
        let [latent, k_pe] =
            split(&rows.split_heads(&inputs.compressed_kv, 1)?, shape.kv_lora_rank)?;
        let mut token =
            vec![fast::rms_norm(latent, Some(kv_norm), shape.epsilon)?, rotate(rope, k_pe, rows)?];
        if let Some((keys, [weight, bias])) =
            inputs.indexer_keys.as_ref().zip(indexer_norm.as_ref())
        {
            let keys = rows.split_heads(keys, 1)?;
            let keys = fast::layer_norm(keys, weight, bias, INDEXER_NORM_EPSILON)?;
            token.push(rotate(indexer_rope, keys, rows)?);
        }
        group.append(&self.cache, &[ops::concatenate(&token, -1)?])
    }

    fn group(&self, inputs: &LatentInputs, group: &Group) -> Result<Array> {
        self.append(inputs, group)?;
        let (shape, rows, end) = (&self.shape, &group.queries, group.end());
        let [sequences, width] = ffi::dims([group.sequences(), group.width]);
        let queries = rows.split_heads(&inputs.queries, shape.heads)?;
        let [q_nope, q_pe] = split(&queries, shape.qk_nope_head_dim)?;
        let q_pe = rotate(&self.rope, q_pe, rows)?;
        let indexer_inputs = match (shape.indexer, &inputs.indexer_inputs) {
            (Some(indexer), Some([queries, weights])) if end > indexer.top_k => {
                let queries = rows.split_heads(queries, indexer.heads)?;
                let queries = group.by_sequence(&rotate(&self.indexer_rope, queries, rows)?)?;
                Some([queries, rows.take(weights)?.reshape(&[sequences, width, 1, -1])?])
            }
            _ => None,
        };
        let reused = match shape.indexer_sharing {
            IndexerSharing::Reuses { .. } => group.shared_top_k.borrow().clone(),
            _ => None,
        };
        let is_sparse = indexer_inputs.is_some() || reused.is_some();
        if group.segment.is_some() && !is_sparse && is_expanding_cheaper(shape, group.width, end) {
            let queries = ops::concatenate(&[q_nope, q_pe], -1)?;
            let cached = group.read(&self.cache, &(0..group.width))?;
            return by_row(&self.attend_to_keys(&queries, &cached[0])?);
        }
        // A head's matrix meets the rows of all sequences at once.
        let absorbed = rows.swap_rows(&self.embed_q.project(&rows.swap_rows(&q_nope)?)?)?;
        let queries = ops::concatenate(&[absorbed, q_pe], -1)?.multiply(&self.scale)?;
        let heads = shape.heads.max(shape.indexer.map_or(0, |indexer| indexer.heads));
        let most_rows = BLOCK_ROWS.div_ceil(group.sequences());
        let block_rows = match &reused {
            Some(reused) => reused.block_rows,
            None => block_size(group.sequences() * heads * end, most_rows),
        };
        let mut by_block = Vec::new();
        let latents = in_blocks(&group.by_sequence(&queries)?, 1, block_rows, |queries, block| {
            let keys = group.keys(&self.cache, &block)?.expect("a query sees its own token");
            let chosen = match &reused {
                Some(reused) => reused.by_block[block.start / block_rows].clone(),
                None => self.choose(indexer_inputs.as_ref(), &keys, block)?,
            };
            by_block.push(chosen.clone());
            self.attend_to_latents(&queries, keys, chosen)
        })?;
        if is_sparse && shape.indexer_sharing == IndexerSharing::Shares {
            group.shared_top_k.replace(Some(SharedTopK { block_rows, by_block }));
        }
        let latents = latents.reshape(&[1, sequences * width, dim(shape.heads), -1])?;
        by_row(&self.unembed_out.project(&latents.swap_axes(1, 2)?)?)
    }

    /// `[1, heads, rows, v_head_dim]`, for queries that are the last of the `cached` tokens.
    fn attend_to_keys(&self, queries: &Array, cached: &Array) -> Result<Array> {
        let Self { shape, embed_q, unembed_out, .. } = self;
        let latents = narrow(cached, WIDTH, 0..shape.kv_lora_rank)?;
        let k_pe = narrow(cached, WIDTH, shape.kv_lora_rank..shape.kv_width())?;
        let (count, end) = (queries.shape()[TOKENS] as usize, cached.shape()[TOKENS] as usize);
        let causal = Causal {
            device: self.device,
            scale: shape.scale,
            window: None,
            sinks: None,
            lookahead: None,
            max_scores: score_budget(queries),
            bands: None,
        };
        in_blocks(queries, HEADS, block_size(count * end, BLOCK_HEADS), |queries, heads| {
            let shared = ffi::dims([1, heads.len(), end, shape.qk_rope_head_dim]);
            let keys = embed_q.of_heads(heads.clone())?.transposed().project(&latents)?;
            let keys = ops::concatenate(&[keys, ops::broadcast_to(&k_pe, &shared)?], -1)?;
            let values = unembed_out.of_heads(heads)?.project(&latents)?;
            causal.attend(&queries, [&Matrix::Dense(keys), &Matrix::Dense(values)])
        })
    }

    /// Which of `keys` the rows `block` of each sequence keep, unless they keep all.
    fn choose(
        &self,
        indexer_inputs: Option<&[Array; 2]>,
        keys: &Keys,
        block: Range<usize>,
    ) -> Result<Option<Array>> {
        let shape = &self.shape;
        let indexer = shape.indexer.filter(|it| keys.vectors.shape()[TOKENS] as usize > it.top_k);
        let Some((indexer, [queries, weights])) = indexer.zip(indexer_inputs) else {
            return Ok(None);
        };
        let operands = [&narrow(queries, 1, block.clone())?, &narrow(weights, 1, block)?];
        let chosen = top_k_indices(indexer.top_k, operands, keys, shape.kv_width())?;
        // As a view, it would keep the order of all keys in memory for the later layers.
        let is_kept = shape.indexer_sharing == IndexerSharing::Shares;
        Ok(Some(if is_kept { chosen.contiguous()? } else { chosen }))
    }

    /// `[sequences, rows, heads, kv_lora_rank]`.
    fn attend_to_latents(
        &self,
        queries: &Array,
        keys: Keys,
        chosen: Option<Array>,
    ) -> Result<Array> {
        let shape = &self.shape;
        let keys = match chosen {
            Some(chosen) => take_keys(keys, &chosen, shape.kv_width())?,
            None => keys,
        };
        let weights = ops::softmax_axis(scores(queries, &keys)?, -1, true)?;
        Ok(weights.matmul(narrow(&keys.vectors, WIDTH, 0..shape.kv_lora_rank)?)?)
    }
}

/// Compares the multiplications of a head either way, for `rows` queries on `tokens` tokens.
fn is_expanding_cheaper(shape: &LatentShape, rows: usize, tokens: usize) -> bool {
    let (widths, latent) = (shape.qk_nope_head_dim + shape.v_head_dim, shape.kv_lora_rank);
    tokens * widths * (latent + rows) < rows * latent * (widths + 2 * tokens)
}

fn split(heads: &Array, at: usize) -> Result<[Array; 2]> {
    let mut parts = heads.split_at_indices(&[dim(at)], -1)?;
    Ok([parts.remove(0), parts.remove(0)])
}

struct ArrayLatentCodec {
    width: usize,
    dtype: Dtype,
    /// Every rank holds the whole cache, and one exports it.
    exports: bool,
    cache: ListKey,
}

impl CacheCodec for ArrayLatentCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if self.exports && !span.tokens.is_empty() {
            out.write_array(LATENTS, 0..1, self.cache.export(cache, &span.tokens)?.remove(0));
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        if span.tokens.is_empty() {
            return Ok(());
        }
        let rows = from.read_array(LATENTS, 0..1, [span.tokens.len(), self.width], self.dtype)?;
        self.cache.import(cache, &[rows], [span.tokens.start, span.total], from)
    }
}
