//! The attention of DeepSeek V4 and V4.1, with its projections. Ranks divide the groups of the
//! output projection, and each keeps the whole cache.

use exo_checkpoint::CompressedConfig;
use mlx_rs::{Array, ops};

use super::heads::Heads;
use super::latent_attention::indexer_of;
use super::linear::Linear;
use super::norm::{Norms, RmsNorm};
use super::rope;
use super::weights::Weights;
use crate::cache::Step;
use crate::error::{Error, Result};
use crate::load::{Slice, StoredMatrix};
use crate::ops::{
    CompressedAttentionOp, CompressedInputs, CompressedShape, CompressedSpec, Compressor, Indexer,
    PerHeadShard, SharedPoolSpec, UnaryOp,
};

pub(crate) struct CompressedAttention {
    shape: CompressedShape,
    wq_a: NormedLinear,
    wq_b: Linear,
    /// V4.1 has none.
    head_norm: Option<RmsNorm>,
    wkv: NormedLinear,
    /// For each compressor, the projections onto values and onto their scores, if any.
    compressor_projections: Vec<Projections>,
    /// Onto the indexer's queries, and onto the weights of its heads.
    indexer: Option<[Linear; 2]>,
    attention: Box<dyn CompressedAttentionOp>,
    wo_a: Box<dyn UnaryOp>,
    wo_b: Linear,
}

type Projections = (Linear, Option<Linear>);

struct NormedLinear(Linear, RmsNorm);

impl NormedLinear {
    fn forward(&self, input: &Array) -> Result<Array> {
        self.1.forward(&self.0.forward(input)?)
    }
}

impl CompressedAttention {
    pub(crate) fn load(weights: &Weights, norms: Norms, config: &CompressedConfig) -> Result<Self> {
        let CompressedConfig { num_heads, head_dim, q_lora_rank, o_groups, o_lora_rank, .. } =
            *config;
        let Norms { hidden_size, eps: epsilon, .. } = norms;
        assert!(num_heads.is_multiple_of(o_groups));
        if let Some(source) = config.pool_sharing.and_then(|sharing| sharing.source_layer)
            && !weights.loader.layers.contains(&source)
        {
            let fault = format!("the layers that read layer {source}'s pool must be on its rank");
            return Err(Error::Split(fault));
        }
        let heads_per_group = num_heads / o_groups;
        let groups = Heads::shard(weights, o_groups, "groups of attention heads")?;
        let heads = Heads { all: num_heads, part: groups.columns(heads_per_group) };
        let shape = CompressedShape {
            heads: heads.count(),
            head_dim,
            window: config.sliding_window,
            ratio: config.compress_ratio,
            indexer: config.indexer.map(indexer_of),
            freqs: rope::freqs(&config.rope)?,
            epsilon,
            sharing: config.pool_sharing,
        };

        let replicated = |name, shape| Linear::replicated(&weights.at(name), shape);
        let indexer = match shape.indexer {
            Some(Indexer { heads, head_dim, .. }) => Some([
                replicated("indexer.wq_b", [heads * head_dim, q_lora_rank])?,
                replicated("indexer.weights_proj", [heads, hidden_size])?,
            ]),
            None => None,
        };
        let normed = |name, norm, outputs| -> Result<_> {
            let norm = RmsNorm::load(&weights.at(norm), outputs, epsilon)?;
            Ok(NormedLinear(replicated(name, [outputs, hidden_size])?, norm))
        };
        let own_heads = Slice::new(0, heads.part.clone());
        let sinks = weights.floats("attn_sink", &[heads.all], Some(&own_heads))?;
        let (compressor_projections, attention, head_norm) = if shape.sharing.is_some() {
            let (projections, make_entries) =
                load_shared_compressor(weights, norms, &shape)?.unzip();
            let spec = SharedPoolSpec { shape: shape.clone(), make_entries, sinks };
            (Vec::from_iter(projections), weights.ops.shared_pool_attention(weights, spec)?, None)
        } else {
            let (projections, compressors) = load_compressors(weights, hidden_size, &shape)?;
            let spec = CompressedSpec { shape: shape.clone(), compressors, sinks };
            let head_norm = RmsNorm::unweighted(weights, head_dim, epsilon)?;
            (projections, weights.ops.compressed_attention(weights, spec)?, Some(head_norm))
        };
        let wo_a =
            find_groups(&weights.at("wo_a"), &groups, [o_lora_rank, heads_per_group * head_dim])?;
        Ok(Self {
            shape,
            wq_a: normed("wq_a", "q_norm", q_lora_rank)?,
            wkv: normed("wkv", "kv_norm", head_dim)?,
            wq_b: heads.column_parallel(&weights.at("wq_b"), q_lora_rank, head_dim, false)?,
            head_norm,
            compressor_projections,
            indexer,
            attention,
            wo_a: weights.ops.per_head_linear(&wo_a)?,
            wo_b: groups.row_parallel(&weights.at("wo_b"), hidden_size, o_lora_rank, false)?,
        })
    }

    pub(crate) fn forward(&self, input: &Array, step: &mut Step) -> Result<Array> {
        let q_latent = self.wq_a.forward(input)?;
        let mut recent = vec![self.wkv.forward(input)?];
        for projections in &self.compressor_projections {
            match projections {
                (wkv, Some(wgate)) => recent.extend(Linear::forward_all([wkv, wgate], input)?),
                (wkv, None) => recent.push(wkv.forward(input)?),
            }
        }
        let entries = self.shape.entries(step.positions().max().map_or(0, |last| last + 1));
        let needs_top_k = self.shape.indexer.is_some_and(|indexer| entries > indexer.top_k);
        // The indexer's positive factors are left out, since they change no ranking.
        let indexer_inputs = match &self.indexer {
            Some([wq_b, weights_proj]) if needs_top_k => {
                Some([wq_b.forward(&q_latent)?, weights_proj.forward(input)?])
            }
            _ => None,
        };
        let mut queries = self.wq_b.forward(&q_latent)?;
        if let Some(norm) = &self.head_norm {
            queries = norm.forward(&queries)?;
        }
        let attended =
            self.attention.forward(&CompressedInputs { queries, recent, indexer_inputs }, step)?;
        self.wo_b.forward(&self.wo_a.forward(&attended)?)
    }
}

type Compressors = (Vec<Projections>, Vec<Compressor<Array>>);

/// That of the pool's entries, if the layer has a pool, and then that of the indexer's keys.
fn load_compressors(
    weights: &Weights,
    hidden_size: usize,
    shape: &CompressedShape,
) -> Result<Compressors> {
    let (mut projections, mut compressors) = Compressors::default();
    let Some(ratio) = shape.ratio else { return Ok((projections, compressors)) };
    let indexer = shape.indexer.map(|indexer| ("indexer.compressor", indexer.head_dim));
    let mut column = shape.head_dim;
    for (name, width) in [("compressor", shape.head_dim)].into_iter().chain(indexer) {
        let weights = weights.at(name);
        let outputs = shape.runs() * width;
        let project = |name| Linear::replicated(&weights.at(name), [outputs, hidden_size]);
        projections.push((project("wkv")?, Some(project("wgate")?)));
        compressors.push(Compressor {
            width,
            columns: column..column + outputs,
            bias: weights.floats("ape", &[ratio, outputs], None)?,
            norm: weights.floats("norm.weight", &[width], None)?,
        });
        column += 2 * outputs;
    }
    Ok((projections, compressors))
}

/// See [`SharedPoolSpec::make_entries`].
struct EntryAndKey {
    norm: RmsNorm,
    wk: NormedLinear,
}

impl UnaryOp for EntryAndKey {
    fn forward(&self, means: &Array) -> Result<Array> {
        let entries = self.norm.forward(means)?;
        Ok(ops::concatenate(&[&entries, &self.wk.forward(&entries)?], 1)?)
    }
}

/// If the layer has a pool of its own.
fn load_shared_compressor(
    weights: &Weights,
    Norms { hidden_size, eps, .. }: Norms,
    shape: &CompressedShape,
) -> Result<Option<(Projections, Box<dyn UnaryOp>)>> {
    let Some((ratio, indexer)) = shape.own_ratio().zip(shape.indexer) else { return Ok(None) };
    let (compressor, width) = (weights.at("compressor"), shape.head_dim);
    let project = |name| Linear::replicated(&compressor.at(name), [width, hidden_size]);
    let projections = (project("wkv")?, (ratio > 1).then(|| project("wgate")).transpose()?);
    let wk = NormedLinear(
        Linear::replicated(&weights.at("indexer.wk"), [indexer.head_dim, width])?,
        RmsNorm::load(&weights.at("indexer.k_norm"), indexer.head_dim, eps)?,
    );
    let norm = RmsNorm::load(&compressor.at("norm"), width, eps)?;
    Ok(Some((projections, Box::new(EntryAndKey { norm, wk }))))
}

/// `shape` is that of one group's matrix.
fn find_groups<'a>(
    weights: &Weights<'a>,
    groups: &Heads,
    shape @ [outputs, inputs]: [usize; 2],
) -> Result<PerHeadShard<'a>> {
    // MLX's conversions give the groups an axis of their own.
    let all = if weights.info("weight").is_ok_and(|info| info.shape.len() == 3) {
        StoredMatrix::find_stack(weights, groups.all, shape)?
    } else {
        let joined = StoredMatrix::find(weights, [groups.all * outputs, inputs])?;
        (0..groups.all).map(|group| joined.rows(group * outputs, 1, outputs)).collect()
    };
    Ok(PerHeadShard { heads: all[groups.part.clone()].to_vec(), transposed: false })
}
