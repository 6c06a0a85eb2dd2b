//! What each operation is given at load, and what it computes in a step.
//!
//! Activations are `[rows, width]` unless a comment says otherwise. Counts of heads are this
//! rank's; operations know nothing of sums over ranks.

mod attention;
mod compressed;
mod conv;
mod dense;
mod diffusion;
mod hyper;
mod latent;
mod moe;
mod recurrent;
mod rope;
mod short_conv;

pub(crate) use attention::{
    AttentionOp, AttentionShape, AttentionSpec, BidirectionalAttentionOp, BlockSparseAttentionOp,
    BlockSparseSpec,
};
pub(crate) use compressed::{
    CompressedAttentionOp, CompressedInputs, CompressedShape, CompressedSpec, Compressor,
    SharedPoolSpec,
};
pub(crate) use conv::{ConvOp, ConvSpec, InputNorm, MapRows, OneHeadAttentionOp};
pub(crate) use dense::{ActivationOp, EmbeddingOp, LinearOp, MlpOp, PerHeadShard, UnaryOp};
pub(crate) use diffusion::{JointAttentionOp, ModulationOp, Piece, SequenceRope};
// These only describe, so both back ends take them.
pub(crate) use exo_kernels::{
    Activation, ConvKind, Indexer, RecurrentInputs, RecurrentParams, RecurrentShape, Routing, Rule,
    ScoringFunc,
};
pub(crate) use hyper::{HyperConnectionOp, HyperShape, Sinkhorn};
pub(crate) use latent::{
    INDEXER_NORM_EPSILON, LatentAttentionOp, LatentInputs, LatentShape, LatentSpec,
};
pub(crate) use moe::{ExpertsOp, RouterOp, RouterSpec, TopK};
pub(crate) use recurrent::{
    RecurrentOp, RecurrentSpec, check_unsettled, recurrent_state_shapes, unsettled_at,
};
pub(crate) use rope::{Rope, RopeTable};
pub(crate) use short_conv::{ShortConvOp, ShortConvSpec};

/// What each kind of cache calls the fields of its records. Linked instances must agree on them.
pub(crate) mod fields {
    /// After rotation.
    pub(crate) const KEYS: u32 = 0;
    pub(crate) const VALUES: u32 = 1;
    /// MLX's own 8-bit form follows them, as the codes, scales and biases of each, since quantising
    /// a second time would round differently.
    pub(crate) const QUANTIZED_KV: std::ops::Range<u32> = 2..8;
    /// Where our kernels give `KEYS` and `VALUES` as bytes, the scales of each are this many on.
    pub(crate) const SCALES: u32 = 8;

    /// For each token its latent, its positional key, then the indexer's key.
    pub(crate) const LATENTS: u32 = 0;

    pub(crate) const RECENT: u32 = 0;
    pub(crate) const POOL: u32 = 1;

    /// A recurrent state goes group by group with a transfer's last span, since it replaces the
    /// earlier state rather than adding to it.
    pub(crate) const CONV_STATE: u32 = 0;
    pub(crate) const SSM_STATE: u32 = 1;
}
