//! DeepSeek V4's attention. One vector is both key and value for all heads. A query sees those
//! of a short window of tokens, and a pool in which one entry sums up each run of older tokens.
//!
//! A cache has two lists. `recent` has a row for each of the latest tokens: its vector, then what
//! it offers to each [`Pooling`]. The pool grows by an entry whenever a run is complete.

mod output;
mod portable;
mod with_kernels;
mod with_mlx;

use std::ops::Range;

use mlx_rs::Array;

use self::output::GroupedOutput;
use self::with_kernels::OnKernels;
use self::with_mlx::OnMlx;
use super::attention::{LONGEST_CHUNK, REWIND};
use super::{Heads, Linear, RmsNorm, Split};
use crate::weights::{Slice, Weights};
use crate::{Backend, CacheCosts, Error, Result, Step};

#[derive(Clone)]
pub(crate) struct CompressedShape {
    pub(crate) heads: usize,
    pub(crate) head_width: usize,
    pub(crate) window: usize,
    /// Tokens in a run; unset in a layer without a pool.
    pub(crate) ratio: Option<usize>,
    /// With an indexer, a query sees only the best entries, and each covers the run before too.
    pub(crate) indexer: Option<exo_kernels::Indexer>,
    /// Of the interleaved pairs at the end of a head, which are the ones that rotate.
    pub(crate) periods: Vec<f32>,
    pub(crate) epsilon: f32,
}

pub(crate) struct CompressedAttention {
    shape: CompressedShape,
    /// Onto the queries' latent, and onto the token's own vector, each with its norm.
    narrowing: [(Linear, RmsNorm); 2],
    query: (Linear, RmsNorm),
    /// For each pooling, the projections onto values and onto their scores.
    offers: Vec<[Linear; 2]>,
    /// Onto the indexer's queries, and onto the weights of its heads.
    indexer: Option<[Linear; 2]>,
    core: Core,
    output: GroupedOutput,
}

enum Core {
    Kernels(OnKernels),
    Mlx(Box<OnMlx>),
}

/// Makes an entry, or the indexer's key for it: each dimension is a softmax over the tokens.
struct Pooling<T> {
    width: usize,
    /// Of the values in a row of `recent`, which as many scores follow.
    columns: Range<usize>,
    /// `[ratio, columns]`, added to the scores by a token's place in its run.
    bias: T,
    norm: T,
}

/// A step's projections.
struct Inputs {
    queries: Array,
    /// The parts of the new rows of `recent`.
    recent: Vec<Array>,
    /// The indexer's queries and weights, if any row has more entries than it may see.
    index: Option<[Array; 2]>,
}

impl CompressedShape {
    /// How many runs an entry covers. With two, each half of a token's offer is for one of them.
    fn runs(&self) -> usize {
        1 + usize::from(self.indexer.is_some())
    }

    /// In the pool after so many tokens.
    fn entries(&self, tokens: usize) -> usize {
        self.ratio.map_or(0, |ratio| tokens / ratio)
    }

    fn first_visible(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }

    /// The most rows of `recent` that a token needs, its own included.
    fn reach(&self) -> usize {
        self.window.max(self.runs() * self.ratio.unwrap_or(0))
    }

    fn first_kept(&self, position: usize) -> usize {
        position.saturating_sub(REWIND + self.reach())
    }

    fn scale(&self) -> f32 {
        (self.head_width as f32).sqrt().recip()
    }

    /// Of an entry with the indexer's key for it.
    fn entry_width(&self) -> usize {
        self.head_width + self.indexer.map_or(0, |indexer| indexer.width)
    }

    fn recent_width(&self) -> usize {
        self.head_width + self.ratio.map_or(0, |_| 2 * self.runs() * self.entry_width())
    }

    /// `chunk_is_kept` says whether `recent` may hold all of a step's tokens after it.
    fn costs(&self, value_bytes: usize, block: usize, chunk_is_kept: bool) -> CacheCosts {
        let entry_bytes = self.entry_width() * value_bytes;
        CacheCosts {
            bytes_per_token: self.ratio.map_or(0, |ratio| entry_bytes.div_ceil(ratio)) as u64,
            windowed_bytes_per_token: (self.recent_width() * value_bytes) as u64,
            window: self.reach() + REWIND + block + if chunk_is_kept { LONGEST_CHUNK } else { 0 },
            // The pool grows by a block of entries, not of tokens.
            fixed_bytes: self.ratio.map_or(0, |_| block * entry_bytes) as u64,
            block,
            rewind: Some(REWIND),
        }
    }
}

impl CompressedAttention {
    /// `shape` counts the heads of all ranks. These divide the groups of the output projection,
    /// and each keeps the whole cache.
    pub(crate) fn load(weights: &Weights, width: usize, shape: CompressedShape) -> Result<Self> {
        let config = weights.config();
        let (latent_width, groups) = (config.size("q_lora_rank")?, config.size("o_groups")?);
        if !shape.heads.is_multiple_of(groups) {
            return Err(Error::Config("num_attention_heads must be a multiple of o_groups".into()));
        }
        let groups =
            Heads { all: groups, part: weights.part(groups, "groups of attention heads")? };
        let heads = Heads { all: shape.heads, part: groups.columns(shape.heads / groups.all) };
        let linear = |weights: Weights, shape| Linear::load(&weights, shape, false, Split::Whole);
        let (mut offers, mut poolings, mut column) = (Vec::new(), Vec::new(), shape.head_width);
        if let Some(ratio) = shape.ratio {
            let keys = shape.indexer.map(|indexer| ("indexer.compressor", indexer.width));
            for (name, entry) in [("compressor", shape.head_width)].into_iter().chain(keys) {
                let (weights, offered) = (weights.at(name), shape.runs() * entry);
                let project = |name| linear(weights.at(name), [offered, width]);
                offers.push([project("wkv")?, project("wgate")?]);
                poolings.push(Pooling {
                    width: entry,
                    columns: column..column + offered,
                    bias: weights.floats("ape", &[ratio, offered], None)?,
                    norm: weights.floats("norm.weight", &[entry], None)?,
                });
                column += 2 * offered;
            }
        }
        let indexer = shape.indexer.map(|indexer| -> Result<_> {
            Ok([
                linear(weights.at("indexer.wq_b"), [indexer.heads * indexer.width, latent_width])?,
                linear(weights.at("indexer.weights_proj"), [indexer.heads, width])?,
            ])
        });
        let narrowing = |name, norm, outputs| -> Result<_> {
            let norm = RmsNorm::load(&weights.at(norm), outputs, shape.epsilon)?;
            Ok((linear(weights.at(name), [outputs, width])?, norm))
        };
        let narrowing = [
            narrowing("wq_a", "q_norm", latent_width)?,
            narrowing("wkv", "kv_norm", shape.head_width)?,
        ];
        let sinks =
            weights.floats("attn_sink", &[heads.all], Some(&Slice::new(0, heads.columns(1))))?;
        let group_width = heads.all / groups.all * shape.head_width;
        let shape = CompressedShape { heads: heads.count(), ..shape };
        Ok(Self {
            narrowing,
            query: (
                heads.spread(&weights.at("wq_b"), latent_width, shape.head_width, false)?,
                RmsNorm::new(weights, &vec![1.0; shape.head_width], shape.epsilon)?,
            ),
            offers,
            indexer: indexer.transpose()?,
            core: match weights.backend() {
                Backend::Kernels(cpu) => {
                    Core::Kernels(OnKernels::new(weights, cpu, shape.clone(), &poolings, &sinks)?)
                }
                Backend::Mlx { .. } => {
                    Core::Mlx(Box::new(OnMlx::new(weights, shape.clone(), poolings, &sinks)?))
                }
            },
            output: GroupedOutput::load(weights, &groups, group_width, width)?,
            shape,
        })
    }

    pub(crate) fn forward(&self, input: &Array, step: &mut Step) -> Result<Array> {
        let normalized =
            |(linear, norm): &(Linear, RmsNorm), input| norm.forward(&linear.forward(input)?);
        let latent = &normalized(&self.narrowing[0], input)?;
        let mut recent = vec![normalized(&self.narrowing[1], input)?];
        for offer in &self.offers {
            recent.extend(Linear::forward_all(offer.each_ref(), input)?);
        }
        let entries = self.shape.entries(step.positions().max().map_or(0, |last| last + 1));
        let contested = self.shape.indexer.is_some_and(|indexer| entries > indexer.keep);
        // The indexer's positive factors are left out, since they change no ranking.
        let index = match &self.indexer {
            Some([queries, weights]) if contested => {
                Some([queries.forward(latent)?, weights.forward(input)?])
            }
            _ => None,
        };
        let inputs = Inputs { queries: normalized(&self.query, latent)?, recent, index };
        self.output.forward(&match &self.core {
            Core::Kernels(core) => core.forward(&inputs, step)?,
            Core::Mlx(core) => core.forward(&inputs, step)?,
        })
    }
}
