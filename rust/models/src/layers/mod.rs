//! The layers that architectures share. Each chooses its back end once, when it loads.

mod activation;
mod angles;
mod attention;
mod blocks;
mod compressed;
mod embedding;
mod expert_layout;
mod experts;
mod feed_forward;
mod heads;
pub(crate) mod hyper;
mod kv;
mod latent;
mod linear;
mod matrix;
mod mlp;
mod mutual;
mod norm;
mod per_head;
mod portable_kv;
mod qk_norm;
pub(crate) mod recurrent;
mod rope;
mod router;
mod sdpa;
mod self_attention;
pub(crate) mod shaders;
mod soft_cap;
mod stored;

pub(crate) use activation::Activation;
pub(crate) use angles::Angles;
pub(crate) use attention::{Attention, AttentionShape};
pub(crate) use compressed::{CompressedAttention, CompressedShape};
pub(crate) use embedding::Embedding;
pub(crate) use exo_kernels::{Gate, Routing, Score};
pub(crate) use experts::Experts;
pub(crate) use feed_forward::{FeedForward, deepseek_router};
pub(crate) use heads::Heads;
pub(crate) use hyper::{Connection, Streams};
pub(crate) use latent::{LatentPlan, read_indexer};
pub(crate) use linear::{Linear, Split};
pub(crate) use mlp::{Mlp, MlpShape};
pub(crate) use mutual::MutualAttention;
pub(crate) use norm::{LayerNorm, RmsNorm};
pub(crate) use qk_norm::QkNorm;
pub(crate) use recurrent::RecurrentPlan;
pub(crate) use rope::Rope;
pub(crate) use router::Router;
pub(crate) use self_attention::{AttentionOptions, OutputGate, SelfAttention};
pub(crate) use soft_cap::SoftCap;
pub(crate) use stored::Stored;

/// A layer's first half, through which tokens see earlier ones.
pub(crate) trait Mixer {
    /// The output for `input`, plus `residual`.
    fn forward_onto(
        &self,
        input: &mlx_rs::Array,
        residual: Option<&mlx_rs::Array>,
        step: &mut crate::Step,
    ) -> crate::Result<mlx_rs::Array>;
}
