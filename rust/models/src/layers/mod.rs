//! The layers that architectures share. Each chooses its back end once, when it loads.

mod attention;
mod embedding;
mod kv;
mod linear;
mod matrix;
mod mlp;
mod norm;
mod rope;
mod self_attention;

pub(crate) use attention::{Attention, AttentionShape};
pub(crate) use embedding::Embedding;
pub(crate) use linear::{Linear, Split};
pub(crate) use mlp::Mlp;
pub(crate) use norm::RmsNorm;
pub(crate) use rope::Rope;
pub(crate) use self_attention::SelfAttention;
