//! The layers that architectures share: which tensors each has, how ranks split them, and how its
//! operations fit together. They are given typed configs, and never know which back end computes.

mod adapted;
mod attention_residual;
mod block_sparse;
mod compressed_attention;
mod embedding;
mod engram;
mod experts;
mod feed_forward;
mod heads;
mod hyper_connection;
mod kimi_delta;
mod latent_attention;
mod linear;
mod mixer;
mod mlp;
mod norm;
mod qk_norm;
mod query_scaling;
mod recurrent;
mod rope;
mod router;
mod self_attention;
mod short_conv;
mod taps;
mod weights;

pub(crate) use attention_residual::AttentionResidual;
pub(crate) use compressed_attention::CompressedAttention;
pub(crate) use embedding::Embedding;
pub(crate) use engram::Engram;
pub(crate) use experts::{Experts, SharedExpert};
pub(crate) use feed_forward::{FeedForward, Moe};
pub(crate) use heads::Heads;
pub(crate) use hyper_connection::HyperConnection;
pub(crate) use latent_attention::LatentAttention;
pub(crate) use linear::{Linear, Split};
pub(crate) use mixer::Mixer;
pub(crate) use mlp::Mlp;
pub(crate) use norm::{LayerNorm, Norms, RmsNorm};
pub(crate) use recurrent::Recurrent;
pub(crate) use router::{Router, RouterOptions};
pub(crate) use self_attention::SelfAttention;
pub(crate) use short_conv::ShortConv;
pub(crate) use weights::{LoadContext, Weights};
