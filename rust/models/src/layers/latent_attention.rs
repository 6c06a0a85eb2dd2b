//! DeepSeek's multi-head latent attention with its projections, split between ranks by head.
//! Every rank keeps the whole cache.

use std::ops::Range;

use exo_checkpoint::{IndexerConfig, IndexerSharing, LatentConfig, QueryScaling};
use mlx_rs::{Array, ops};

use super::adapted;
use super::heads::Heads;
use super::linear::{Linear, Split};
use super::mixer::Mixer;
use super::norm::RmsNorm;
use super::query_scaling::scaled;
use super::weights::Weights;
use crate::cache::Step;
use crate::error::{Error, Result};
use crate::load::{Loader, Slice, StoredMatrix, Tensors};
use crate::ops::{
    Activation, ActivationOp, Indexer, LatentAttentionOp, LatentInputs, LatentShape, LatentSpec,
    PerHeadShard,
};

pub(crate) struct LatentAttention {
    /// `q_proj`, or `q_a_proj` onto the queries' latent.
    q_proj: Linear,
    q_from_latent: Option<QueryLora>,
    query_scaling: Option<QueryScaling>,
    kv_a_proj: Linear,
    attention: Box<dyn LatentAttentionOp>,
    /// `g_proj`, and the sigmoid through which it gates the heads' results.
    output_gate: Option<(Linear, Box<dyn ActivationOp>)>,
    o_proj: Linear,
}

struct QueryLora {
    q_a_layernorm: RmsNorm,
    q_b_proj: Linear,
    indexer: Option<IndexerProjections>,
}

struct IndexerProjections {
    wk: Linear,
    wq_b: Linear,
    weights_proj: Linear,
    top_k: usize,
}

impl LatentAttention {
    pub(crate) fn load(
        weights: &Weights,
        hidden_size: usize,
        config: &LatentConfig,
    ) -> Result<Self> {
        let LatentConfig { q_lora_rank, attention_bias: bias, .. } = *config;
        if let IndexerSharing::Reuses { source_layer } = config.indexer_sharing
            && source_layer < weights.loader.layers.start
        {
            let fault =
                format!("the layers that share layer {source_layer}'s indexer must be on its rank");
            return Err(Error::Split(fault));
        }
        let shape = LatentShape {
            heads: config.num_heads,
            kv_lora_rank: config.kv_lora_rank,
            qk_nope_head_dim: config.qk_nope_head_dim,
            qk_rope_head_dim: config.qk_rope_head_dim,
            v_head_dim: config.v_head_dim,
            scale: config.scale,
            epsilon: config.norm_eps,
            indexer: config.indexer.map(|indexer| indexer_of(indexer.config)),
            indexer_sharing: config.indexer_sharing,
        };
        assert!(shape.indexer.is_none() || q_lora_rank.is_some(), "an indexer reads the q latent");
        let heads = Heads::shard(weights, shape.heads, "attention heads")?;
        let from_hidden = |name, outputs| {
            Linear::load(&weights.at(name), [outputs, hidden_size], bias, Split::Replicated)
        };
        let onto_queries = |name, inputs| {
            heads.column_parallel(&weights.at(name), inputs, shape.qk_head_dim(), false)
        };
        let (q_proj, q_from_latent) = match q_lora_rank {
            None => (onto_queries("q_proj", hidden_size)?, None),
            Some(rank) => {
                let load_indexer = |indexer| {
                    IndexerProjections::load(&weights.at("indexer"), indexer, hidden_size, rank)
                };
                let q_a_proj = from_hidden("q_a_proj", rank)?;
                let lora = QueryLora {
                    q_a_layernorm: RmsNorm::load(
                        &weights.at("q_a_layernorm"),
                        rank,
                        shape.epsilon,
                    )?,
                    q_b_proj: onto_queries("q_b_proj", rank)?,
                    indexer: shape.indexer.map(load_indexer).transpose()?,
                };
                (q_a_proj, Some(lora))
            }
        };
        let indexer_norm = match shape.indexer {
            Some(Indexer { head_dim, .. }) => {
                let read = |name| weights.at("indexer.k_norm").floats(name, &[head_dim], None);
                Some([read("weight")?, read("bias")?])
            }
            None => None,
        };
        let stored = find_head_matrices(weights, shape, &heads)?;
        let merged = merge_head_matrices(weights, shape, &heads, &stored)?;
        let [embed_q, unembed_out] = match &merged {
            Some(merged) => {
                let both = merged.root().at(weights.path("kv_b_proj"));
                split_by_head(&both, shape, heads.count(), 0..heads.count())?
            }
            None => stored,
        };
        let spec = LatentSpec {
            shape: LatentShape { heads: heads.count(), ..shape },
            kv_norm: weights.floats("kv_a_layernorm.weight", &[shape.kv_lora_rank], None)?,
            indexer_norm,
            rope: config.rope.map(|rope| weights.rope(rope)).transpose()?,
            indexer_rope: config.indexer.map(|indexer| weights.rope(indexer.rope)).transpose()?,
            embed_q,
            unembed_out,
        };
        let load_gate = || -> Result<_> {
            let g_proj = heads.column_parallel(
                &weights.at("g_proj"),
                hidden_size,
                shape.v_head_dim,
                false,
            )?;
            Ok((g_proj, weights.ops.activation(weights, Activation::SigmoidGate)))
        };
        Ok(Self {
            output_gate: config.output_gate.then(load_gate).transpose()?,
            q_proj,
            q_from_latent,
            query_scaling: config.query_scaling,
            kv_a_proj: from_hidden("kv_a_proj_with_mqa", shape.kv_width())?,
            attention: weights.ops.latent_attention(weights, spec)?,
            o_proj: heads.row_parallel(
                &weights.at("o_proj"),
                hidden_size,
                shape.v_head_dim,
                bias,
            )?,
        })
    }
}

impl IndexerProjections {
    fn load(
        weights: &Weights,
        indexer: Indexer,
        hidden_size: usize,
        q_lora_rank: usize,
    ) -> Result<Self> {
        let Indexer { heads, head_dim, top_k } = indexer;
        Ok(Self {
            wk: Linear::replicated(&weights.at("wk"), [head_dim, hidden_size])?,
            wq_b: Linear::replicated(&weights.at("wq_b"), [heads * head_dim, q_lora_rank])?,
            weights_proj: Linear::replicated(&weights.at("weights_proj"), [heads, hidden_size])?,
            top_k,
        })
    }
}

pub(super) fn indexer_of(config: IndexerConfig) -> Indexer {
    Indexer { heads: config.num_heads, head_dim: config.head_dim, top_k: config.top_k }
}

/// [`LatentSpec::embed_q`] and [`LatentSpec::unembed_out`].
fn find_head_matrices<'a>(
    weights: &Weights<'a>,
    shape: LatentShape,
    heads: &Heads,
) -> Result<[PerHeadShard<'a>; 2]> {
    let LatentShape { kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } = shape;
    // MLX's newer conversions have just these two.
    if StoredMatrix::exists(&weights.at("embed_q")) {
        let stack = |name, shape| -> Result<_> {
            let all = StoredMatrix::find_stack(&weights.at(name), heads.all, shape)?;
            Ok(PerHeadShard { heads: all[heads.part.clone()].to_vec(), transposed: false })
        };
        return Ok([
            stack("embed_q", [kv_lora_rank, qk_nope_head_dim])?,
            stack("unembed_out", [v_head_dim, kv_lora_rank])?,
        ]);
    }
    split_by_head(&weights.at("kv_b_proj"), shape, heads.all, heads.part.clone())
}

/// The `part` of `all` heads in the publisher's one matrix from the latent, which has each head's
/// key and then its value.
fn split_by_head<'a>(
    kv_b_proj: &Tensors<'a>,
    shape: LatentShape,
    all: usize,
    part: Range<usize>,
) -> Result<[PerHeadShard<'a>; 2]> {
    let LatentShape { kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } = shape;
    let stride = qk_nope_head_dim + v_head_dim;
    let both = StoredMatrix::find(kv_b_proj, [all * stride, kv_lora_rank])?;
    let rows = |first: usize, count| {
        part.clone().map(|head| both.rows(head * stride + first, 1, count)).collect()
    };
    Ok([
        PerHeadShard { heads: rows(0, qk_nope_head_dim), transposed: true },
        PerHeadShard { heads: rows(qk_nope_head_dim, v_head_dim), transposed: false },
    ])
}

/// This rank's rows of `kv_b_proj` with an adapter's update, if it has one. Attention absorbs that
/// matrix into its queries and its output, which leaves no place to add an update.
fn merge_head_matrices(
    weights: &Weights,
    shape: LatentShape,
    heads: &Heads,
    [embed_q, unembed_out]: &[PerHeadShard; 2],
) -> Result<Option<Loader>> {
    let (weights, stride) = (weights.at("kv_b_proj"), shape.qk_nope_head_dim + shape.v_head_dim);
    let Some(update) = weights.update([heads.all * stride, shape.kv_lora_rank])? else {
        return Ok(None);
    };
    let mut rows = Vec::new();
    for (keys, values) in embed_q.heads.iter().zip(&unembed_out.heads) {
        let keys = keys.to_floats(None)?;
        rows.push(if embed_q.transposed { keys } else { keys.transpose()? });
        rows.push(values.to_floats(None)?);
    }
    let own = Slice::new(0, heads.columns(stride));
    let merged = update.merge(&ops::concatenate(&rows, 0)?, Some(&own))?;
    adapted::in_memory(&weights, &merged).map(Some)
}

impl Mixer for LatentAttention {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let [queries, compressed_kv] = Linear::forward_all([&self.q_proj, &self.kv_a_proj], input)?;
        let mut inputs =
            LatentInputs { queries, compressed_kv, indexer_keys: None, indexer_inputs: None };
        if let Some(QueryLora { q_a_layernorm, q_b_proj, indexer }) = &self.q_from_latent {
            let q_latent = q_a_layernorm.forward(&inputs.queries)?;
            inputs.queries = q_b_proj.forward(&q_latent)?;
            if let Some(IndexerProjections { wk, wq_b, weights_proj, top_k }) = indexer {
                inputs.indexer_keys = Some(wk.forward(input)?);
                // The indexer's positive factors are left out, since they change no ranking.
                if step.positions().any(|position| position >= *top_k) {
                    inputs.indexer_inputs =
                        Some([wq_b.forward(&q_latent)?, weights_proj.forward(input)?]);
                }
            }
        }
        inputs.queries = scaled(inputs.queries, self.query_scaling, step)?;
        let mut output = self.attention.forward(&inputs, step)?;
        if let Some((g_proj, sigmoid)) = &self.output_gate {
            output = sigmoid.forward(&g_proj.forward(input)?, &output)?;
        }
        self.o_proj.forward_onto(&output, residual)
    }
}
