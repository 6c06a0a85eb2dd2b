//! Makes each operation as a model loads.

use exo_checkpoint::CacheStorage;
use mlx_rs::{Array, Dtype};

use super::mlx::{self, MetalKernels};
use super::spec::*;
use crate::error::Result;
use crate::load::{ExpertsShard, LinearShard, LinearWeights, Matrix, MlpParts, Tensors};
use crate::mlx::ffi;

/// Every default is the MLX operation, which runs on any device. Operations meet only through
/// arrays, so a back end may override any of them and leave the rest.
///
/// `tensors` is the prefix of the layer that asks. It names the layer in errors and in transfers.
pub(crate) trait Ops {
    /// Of the activations, for a checkpoint whose floats have the type `stored`.
    fn dtype(&self, stored: Dtype) -> Dtype {
        stored
    }

    /// Under which the config gives this back end's cache costs. The operations must declare the
    /// same, so one that keeps arrays on a CPU needs an array's costs there.
    fn cache_storage(&self, dtype: Dtype) -> CacheStorage {
        CacheStorage::Arrays { value_bytes: ffi::size_of(dtype) }
    }

    /// Whether projections and embeddings take GGUF's K-quants as their file has them.
    fn takes_nested(&self) -> bool {
        false
    }

    fn metal_kernels(&self) -> Option<&MetalKernels> {
        None
    }

    fn linear(&self, tensors: &Tensors, weights: LinearWeights) -> Result<Box<dyn LinearOp>> {
        Ok(Box::new(mlx::MlxLinear::new(tensors, weights)?))
    }

    fn embedding(&self, tensors: &Tensors, table: Matrix) -> Result<Box<dyn EmbeddingOp>> {
        Ok(Box::new(mlx::MlxEmbedding::new(tensors, table)))
    }

    /// From `[rows, heads * inputs]` to `[rows, heads * outputs]`.
    fn per_head_linear(&self, shard: &PerHeadShard) -> Result<Box<dyn UnaryOp>> {
        Ok(Box::new(mlx::StackedPerHead::new(shard)?))
    }

    /// A row that is wider than `weight` is normalised in runs, such as head by head.
    fn rms_norm(&self, tensors: &Tensors, weight: &[f32], eps: f32) -> Result<Box<dyn UnaryOp>> {
        Ok(Box::new(mlx::MlxRmsNorm::new(tensors, weight, eps)?))
    }

    fn layer_norm(
        &self,
        tensors: &Tensors,
        weight_and_bias: [&[f32]; 2],
        eps: f32,
    ) -> Result<Box<dyn UnaryOp>> {
        Ok(Box::new(mlx::MlxLayerNorm::new(tensors, weight_and_bias, eps)?))
    }

    /// `cap * tanh(input / cap)`.
    fn soft_cap(&self, tensors: &Tensors, cap: f32) -> Result<Box<dyn UnaryOp>> {
        Ok(Box::new(mlx::MlxSoftCap::new(tensors, cap)?))
    }

    fn activation(&self, tensors: &Tensors, kind: Activation) -> Box<dyn ActivationOp> {
        Box::new(mlx::MlxActivation::new(tensors, kind))
    }

    fn mlp(
        &self,
        tensors: &Tensors,
        shards: &MlpParts<LinearShard>,
        activation: Activation,
    ) -> Result<Box<dyn MlpOp>> {
        Ok(Box::new(mlx::MlxMlp::new(tensors, shards, activation)?))
    }

    fn router(&self, tensors: &Tensors, spec: RouterSpec) -> Result<Box<dyn RouterOp>> {
        Ok(Box::new(mlx::MlxRouter::new(tensors, spec)?))
    }

    fn experts(
        &self,
        tensors: &Tensors,
        shards: &MlpParts<ExpertsShard>,
        activation: Activation,
    ) -> Result<Box<dyn ExpertsOp>> {
        Ok(Box::new(mlx::MlxExperts::new(tensors, shards, activation)?))
    }

    fn attention(&self, tensors: &Tensors, spec: AttentionSpec) -> Result<Box<dyn AttentionOp>> {
        Ok(Box::new(mlx::MlxAttention::new(tensors, spec)?))
    }

    fn block_sparse_attention(
        &self,
        tensors: &Tensors,
        spec: BlockSparseSpec,
    ) -> Result<Box<dyn BlockSparseAttentionOp>> {
        Ok(Box::new(mlx::MlxBlockSparseAttention::new(tensors, spec)?))
    }

    /// The layer's weights have the type `_stored`, so they were trained to bear that rounding.
    fn bidirectional_attention(
        &self,
        shape: AttentionShape,
        _stored: Dtype,
    ) -> Box<dyn BidirectionalAttentionOp> {
        Box::new(mlx::MlxBidirectionalAttention { shape, bias: None })
    }

    /// Bidirectional attention that adds `bias` to its scores. That is `[1, heads or 1, queries,
    /// keys]` for the longest sequence, in the type of the activations.
    fn biased_attention(
        &self,
        shape: AttentionShape,
        bias: Array,
    ) -> Box<dyn BidirectionalAttentionOp> {
        Box::new(mlx::MlxBidirectionalAttention { shape, bias: Some(bias) })
    }

    /// `_stored` is as for [`Self::bidirectional_attention`].
    fn joint_attention(
        &self,
        tensors: &Tensors,
        shape: AttentionShape,
        _stored: Dtype,
    ) -> Box<dyn JointAttentionOp> {
        Box::new(mlx::MlxJointAttention { device: tensors.device(), shape })
    }

    fn modulation(&self, tensors: &Tensors, eps: f32) -> Box<dyn ModulationOp> {
        Box::new(mlx::MlxModulation { device: tensors.device(), eps })
    }

    fn latent_attention(
        &self,
        tensors: &Tensors,
        spec: LatentSpec,
    ) -> Result<Box<dyn LatentAttentionOp>> {
        Ok(Box::new(mlx::MlxLatentAttention::new(tensors, spec)?))
    }

    fn compressed_attention(
        &self,
        tensors: &Tensors,
        spec: CompressedSpec,
    ) -> Result<Box<dyn CompressedAttentionOp>> {
        Ok(Box::new(mlx::MlxCompressedAttention::new(tensors, spec)?))
    }

    fn shared_pool_attention(
        &self,
        tensors: &Tensors,
        spec: SharedPoolSpec,
    ) -> Result<Box<dyn CompressedAttentionOp>> {
        Ok(Box::new(mlx::MlxSharedPoolAttention::new(tensors, spec)?))
    }

    fn recurrent(&self, tensors: &Tensors, spec: RecurrentSpec) -> Box<dyn RecurrentOp> {
        Box::new(mlx::MlxRecurrent::new(tensors, spec, self.metal_kernels()))
    }

    fn short_conv(&self, tensors: &Tensors, spec: ShortConvSpec) -> Box<dyn ShortConvOp> {
        Box::new(mlx::MlxShortConv::new(tensors, spec))
    }

    fn conv(&self, tensors: &Tensors, spec: ConvSpec) -> Result<Box<dyn ConvOp>> {
        Ok(Box::new(mlx::MlxConv::new(tensors, spec)?))
    }

    /// From `[pixels, channels]` to a row of means and a row of variances, in float32.
    fn channel_moments(&self) -> Box<dyn UnaryOp> {
        Box::new(mlx::MlxChannelMoments)
    }

    /// The layer's weights have the type `_stored`, so they were trained to bear that rounding.
    fn one_head_attention(&self, width: usize, _stored: Dtype) -> Box<dyn OneHeadAttentionOp> {
        Box::new(mlx::MlxOneHeadAttention { scale: AttentionShape::new(1, width).scale })
    }

    /// `matrix` is `[logits, streams * hidden_size]`, and `bias` has a value for each logit.
    fn hyper_connection(
        &self,
        tensors: &Tensors,
        shape: HyperShape,
        matrix: Array,
        bias: &[f32],
    ) -> Result<Box<dyn HyperConnectionOp>> {
        let metal = self.metal_kernels();
        Ok(Box::new(mlx::MlxHyperConnection::new(tensors, shape, matrix, bias, metal)?))
    }
}

/// Nothing but the defaults.
#[derive(Default)]
pub(super) struct MlxOps {
    /// Set on a Metal device.
    pub(super) metal: Option<MetalKernels>,
}

impl Ops for MlxOps {
    fn metal_kernels(&self) -> Option<&MetalKernels> {
        self.metal.as_ref()
    }
}
