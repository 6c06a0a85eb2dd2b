//! Every operation in MLX's own terms, in the checkpoint's own type.

mod attention;
mod block_sparse;
mod blocks;
mod compressed;
mod elementwise;
mod experts;
mod fusion;
mod hyper;
mod kv_codec;
mod latent;
mod linear;
mod metal_kernels;
mod per_head;
mod products;
mod recurrence;
mod recurrent;
mod rope;
mod router;
mod sdpa;
mod short_conv;
mod sinkhorn;

pub(super) use attention::{MlxAttention, MlxBidirectionalAttention};
pub(super) use block_sparse::MlxBlockSparseAttention;
pub(crate) use blocks::MAX_BLOCK_SCORES;
pub(super) use compressed::MlxCompressedAttention;
pub(super) use elementwise::{MlxActivation, MlxLayerNorm, MlxRmsNorm, MlxSoftCap};
pub(super) use experts::MlxExperts;
pub(super) use hyper::MlxHyperConnection;
pub(super) use latent::MlxLatentAttention;
pub(super) use linear::{MlxEmbedding, MlxLinear, MlxMlp};
pub use metal_kernels::MetalKernel;
pub(crate) use metal_kernels::MetalKernels;
pub(super) use per_head::StackedPerHead;
pub(super) use recurrent::MlxRecurrent;
pub(super) use router::MlxRouter;
pub(super) use short_conv::MlxShortConv;
