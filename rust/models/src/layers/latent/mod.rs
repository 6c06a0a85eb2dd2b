//! DeepSeek's latent attention, split between ranks by head.
//!
//! A token is cached as one short latent, from which each head's key and value follow by a
//! matrix, and one positional key that all heads share. With an indexer it has a small key for
//! that too, and a query sees only the tokens that the indexer rates best. Every rank keeps the
//! whole cache.

mod portable;
mod with_kernels;
mod with_mlx;

use std::rc::Rc;

use exo_kernels::Indexer;
use mlx_rs::Array;

use self::with_kernels::OnKernels;
use self::with_mlx::OnMlx;
use super::per_head::StoredPerHead;
use super::{Heads, Linear, Mixer, RmsNorm, Rope, Split, Stored};
use crate::config::Config;
use crate::weights::Weights;
use crate::{Backend, CacheCosts, Error, Result, Step};

/// Of the norm of the indexer's keys.
const INDEX_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    latent_width: usize,
    /// Of the part of a head's key that follows from the latent.
    key_width: usize,
    positional_width: usize,
    value_width: usize,
    scale: f32,
    /// Of the latents' norms.
    epsilon: f32,
    indexer: Option<Indexer>,
}

impl Shape {
    fn query_width(&self) -> usize {
        self.key_width + self.positional_width
    }

    /// Of a cached token, without the indexer's key.
    fn token_width(&self) -> usize {
        self.latent_width + self.positional_width
    }

    fn costs(&self, value_bytes: usize, block: usize) -> CacheCosts {
        let values = self.token_width() + self.indexer.map_or(0, |indexer| indexer.width);
        CacheCosts { bytes_per_token: (values * value_bytes) as u64, block, ..Default::default() }
    }
}

/// What all of a model's latent attention layers share.
pub(crate) struct LatentPlan {
    /// With the heads of all ranks.
    shape: Shape,
    /// Queries pass through a latent of their own if this is set.
    query_rank: Option<usize>,
    rope: Rc<Rope>,
    /// The same as `rope` if there is no indexer.
    index_rope: Rc<Rope>,
}

impl LatentPlan {
    pub(crate) fn new(config: Config, epsilon: f32) -> Result<Self> {
        let (key_width, positional_width) =
            (config.size("qk_nope_head_dim")?, config.size("qk_rope_head_dim")?);
        let interleaved = config.or("rope_interleave", true)?;
        let rope = Rc::new(Rope::new(config, positional_width, interleaved)?);
        let shape = Shape {
            heads: config.size("num_attention_heads")?,
            latent_width: config.size("kv_lora_rank")?,
            key_width,
            positional_width,
            value_width: config.size("v_head_dim")?,
            scale: sharpening(config)?.powi(2) / ((key_width + positional_width) as f32).sqrt(),
            epsilon,
            indexer: None,
        };
        let query_rank = config.optional_size("q_lora_rank")?;
        Ok(Self { shape, query_rank, index_rope: Rc::clone(&rope), rope })
    }

    /// `interleaved` says how the indexer's dimensions pair up, if `config` does not.
    pub(crate) fn with_indexer(self, config: Config, interleaved: bool) -> Result<Self> {
        let (indexer, rotated) = (read_indexer(config)?, self.shape.positional_width);
        if indexer.width < rotated {
            return Err(Error::Config("index_head_dim must be at least qk_rope_head_dim".into()));
        }
        let interleaved = config.or("indexer_rope_interleave", interleaved)?;
        Ok(Self {
            shape: Shape { indexer: Some(indexer), ..self.shape },
            query_rank: Some(config.size("q_lora_rank")?),
            index_rope: Rc::new(Rope::new(config, rotated, interleaved)?),
            rope: self.rope,
        })
    }

    pub(crate) fn load(&self, weights: &Weights, width: usize) -> Result<LatentAttention> {
        let (whole, bias) = (self.shape, weights.config().or("attention_bias", false)?);
        let heads = Heads { all: whole.heads, part: weights.part(whole.heads, "attention heads")? };
        let unsplit =
            |name, shape, bias| Linear::load(&weights.at(name), shape, bias, Split::Whole);
        let queries =
            |name, inputs| heads.spread(&weights.at(name), inputs, whole.query_width(), false);
        let (query, query_from_latent) = match self.query_rank {
            None => (queries("q_proj", width)?, None),
            Some(rank) => {
                let norm = RmsNorm::load(&weights.at("q_a_layernorm"), rank, whole.epsilon)?;
                (
                    unsplit("q_a_proj", [rank, width], bias)?,
                    Some((norm, queries("q_b_proj", rank)?)),
                )
            }
        };
        let (mut indexer, mut index_norm) = (None, None);
        if let Some((Indexer { heads, width: key, keep }, rank)) =
            whole.indexer.zip(self.query_rank)
        {
            indexer = Some(IndexProjections {
                key: unsplit("indexer.wk", [key, width], false)?,
                query: unsplit("indexer.wq_b", [heads * key, rank], false)?,
                weight: unsplit("indexer.weights_proj", [heads, width], false)?,
                keep,
            });
            let vector = |name| weights.at("indexer.k_norm").floats(name, &[key], None);
            index_norm = Some([vector("weight")?, vector("bias")?]);
        }
        let parts = Parts {
            shape: Shape { heads: heads.count(), ..whole },
            norm: weights.floats("kv_a_layernorm.weight", &[whole.latent_width], None)?,
            index_norm,
            ropes: [Rc::clone(&self.rope), Rc::clone(&self.index_rope)],
        };
        let matrices = self.head_matrices(weights, &heads)?;
        Ok(LatentAttention {
            query,
            query_from_latent,
            token: unsplit("kv_a_proj_with_mqa", [whole.token_width(), width], bias)?,
            indexer,
            core: match weights.backend() {
                Backend::Kernels(cpu) => {
                    Core::Kernels(OnKernels::new(weights, cpu, parts, &matrices)?)
                }
                Backend::Mlx { .. } => Core::Mlx(Box::new(OnMlx::new(weights, parts, &matrices)?)),
            },
            output: heads.join(&weights.at("o_proj"), width, whole.value_width, bias)?,
        })
    }

    /// The first turns a head's query into one that meets the latents as it would meet the keys.
    /// The second turns a latent into a head's value.
    fn head_matrices<'a>(
        &self,
        weights: &Weights<'a>,
        heads: &Heads,
    ) -> Result<[StoredPerHead<'a>; 2]> {
        let Shape { latent_width, key_width, value_width, .. } = self.shape;
        // MLX's newer conversions have just these two.
        if Stored::exists(&weights.at("embed_q")) {
            let stack = |name, shape| -> Result<_> {
                let all = Stored::find_stack(&weights.at(name), heads.all, shape)?;
                Ok(StoredPerHead { heads: all[heads.part.clone()].to_vec(), transposed: false })
            };
            return Ok([
                stack("embed_q", [latent_width, key_width])?,
                stack("unembed_out", [value_width, latent_width])?,
            ]);
        }
        // The publisher has one matrix from the latent, with each head's key and then its value.
        let stride = key_width + value_width;
        let both = Stored::find(&weights.at("kv_b_proj"), [heads.all * stride, latent_width])?;
        let section = |first: usize, count, transposed| {
            let heads = heads.part.clone().map(|head| both.rows(head * stride + first, 1, count));
            StoredPerHead { heads: heads.collect(), transposed }
        };
        Ok([section(0, key_width, true), section(key_width, value_width, false)])
    }
}

pub(crate) fn read_indexer(config: Config) -> Result<Indexer> {
    Ok(Indexer {
        heads: config.size("index_n_heads")?,
        width: config.size("index_head_dim")?,
        keep: config.size("index_topk")?,
    })
}

/// What YaRN multiplies whole queries and keys by, rather than their rotated part.
fn sharpening(config: Config) -> Result<f32> {
    let Some(scaling) = config.section("rope_scaling").or(config.section("rope_parameters")) else {
        return Ok(1.0);
    };
    let (weight, factor): (f32, f32) =
        (scaling.or("mscale_all_dim", 0.0)?, scaling.or("factor", 1.0)?);
    Ok(1.0 + 0.1 * weight * factor.max(1.0).ln())
}

/// What a back end takes over of one layer.
struct Parts {
    /// With this rank's heads.
    shape: Shape,
    norm: Array,
    /// The weight and the bias.
    index_norm: Option<[Array; 2]>,
    /// For the positional keys, and for the indexer's.
    ropes: [Rc<Rope>; 2],
}

/// A step's projections, neither normalised nor rotated.
struct Inputs {
    queries: Array,
    tokens: Array,
    index_keys: Option<Array>,
    /// The indexer's queries and the weights of its heads, if any row has tokens to leave out.
    contest: Option<[Array; 2]>,
}

struct IndexProjections {
    key: Linear,
    query: Linear,
    weight: Linear,
    keep: usize,
}

enum Core {
    Kernels(OnKernels),
    Mlx(Box<OnMlx>),
}

pub(crate) struct LatentAttention {
    /// Onto the queries, or onto their latent.
    query: Linear,
    query_from_latent: Option<(RmsNorm, Linear)>,
    token: Linear,
    indexer: Option<IndexProjections>,
    core: Core,
    output: Linear,
}

impl Mixer for LatentAttention {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let [queries, tokens] = Linear::forward_all([&self.query, &self.token], input)?;
        let mut inputs = Inputs { queries, tokens, index_keys: None, contest: None };
        if let Some((norm, query)) = &self.query_from_latent {
            let latent = norm.forward(&inputs.queries)?;
            inputs.queries = query.forward(&latent)?;
            if let Some(IndexProjections { key, query, weight, keep }) = &self.indexer {
                inputs.index_keys = Some(key.forward(input)?);
                // The indexer's positive factors are left out, since they change no ranking.
                if step.positions().any(|position| position >= *keep) {
                    inputs.contest = Some([query.forward(&latent)?, weight.forward(input)?]);
                }
            }
        }
        let attended = match &self.core {
            Core::Kernels(core) => core.forward(&inputs, step)?,
            Core::Mlx(core) => core.forward(&inputs, step)?,
        };
        self.output.forward_onto(&attended, residual)
    }
}
