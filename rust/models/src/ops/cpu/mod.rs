//! Operations on our SIMD kernels, as nodes of MLX's graph, with activations in float32.

mod adapted_experts;
mod attention;
mod block_sparse;
mod compressed;
mod conv;
mod diffusion;
mod elementwise;
mod hyper;
mod latent;
mod linear;
mod moe;
mod pack;
mod recurrent;
mod state;

use std::sync::Arc;

use exo_checkpoint::CacheStorage;
use exo_kernels::Cpu;
use mlx_rs::{Array, Dtype};

use self::adapted_experts::CpuAdaptedExperts;
use self::attention::{CpuAttention, CpuBidirectionalAttention};
use self::block_sparse::CpuBlockSparseAttention;
use self::compressed::CpuCompressedAttention;
use self::conv::{CpuChannelMoments, CpuConv, CpuOneHeadAttention};
use self::diffusion::{CpuJointAttention, CpuModulation};
use self::elementwise::{CpuActivation, CpuLayerNorm, CpuRmsNorm, CpuSoftCap};
use self::hyper::CpuHyperConnection;
use self::latent::CpuLatentAttention;
use self::linear::{CpuEmbedding, CpuLinear, CpuMlp, PackedPerHead};
use self::moe::{CpuExperts, CpuRouter};
use self::pack::Packer;
use self::recurrent::CpuRecurrent;
use super::factory::Ops;
use super::spec::*;
use crate::error::Result;
use crate::load::{ExpertsShard, LinearShard, LinearWeights, Matrix, MlpParts, Tensors};

pub(super) struct CpuOps(Packer);

impl CpuOps {
    pub(super) fn new(cpu: Arc<Cpu>, rounds_weights: bool) -> Self {
        Self(Packer::new(cpu, rounds_weights))
    }
}

impl Ops for CpuOps {
    fn dtype(&self, _: Dtype) -> Dtype {
        Dtype::Float32
    }

    fn cache_storage(&self, _: Dtype) -> CacheStorage {
        CacheStorage::Paged
    }

    fn takes_nested(&self) -> bool {
        true
    }

    fn linear(&self, tensors: &Tensors, weights: LinearWeights) -> Result<Box<dyn LinearOp>> {
        Ok(Box::new(CpuLinear::new(&self.0, tensors, weights)?))
    }

    fn embedding(&self, tensors: &Tensors, table: Matrix) -> Result<Box<dyn EmbeddingOp>> {
        Ok(Box::new(CpuEmbedding { cpu: self.0.cpu(), table: self.0.matrix(tensors, table)? }))
    }

    fn per_head_linear(&self, shard: &PerHeadShard) -> Result<Box<dyn UnaryOp>> {
        Ok(Box::new(PackedPerHead::new(&self.0, shard)?))
    }

    fn rms_norm(&self, _: &Tensors, weight: &[f32], eps: f32) -> Result<Box<dyn UnaryOp>> {
        Ok(Box::new(CpuRmsNorm { cpu: self.0.cpu(), weight: weight.into(), eps }))
    }

    fn layer_norm(
        &self,
        _: &Tensors,
        [weight, bias]: [&[f32]; 2],
        eps: f32,
    ) -> Result<Box<dyn UnaryOp>> {
        let (weight, bias) = (weight.into(), bias.into());
        Ok(Box::new(CpuLayerNorm { cpu: self.0.cpu(), weight, bias, eps }))
    }

    fn soft_cap(&self, _: &Tensors, cap: f32) -> Result<Box<dyn UnaryOp>> {
        Ok(Box::new(CpuSoftCap { cpu: self.0.cpu(), cap }))
    }

    fn activation(&self, _: &Tensors, kind: Activation) -> Box<dyn ActivationOp> {
        Box::new(CpuActivation { cpu: self.0.cpu(), kind })
    }

    fn mlp(
        &self,
        _: &Tensors,
        shards: &MlpParts<LinearShard>,
        activation: Activation,
    ) -> Result<Box<dyn MlpOp>> {
        Ok(Box::new(CpuMlp::new(&self.0, shards, activation)?))
    }

    fn router(&self, tensors: &Tensors, spec: RouterSpec) -> Result<Box<dyn RouterOp>> {
        Ok(Box::new(CpuRouter::new(&self.0, tensors, spec)?))
    }

    fn experts(
        &self,
        tensors: &Tensors,
        shards: &MlpParts<ExpertsShard>,
        activation: Activation,
    ) -> Result<Box<dyn ExpertsOp>> {
        if shards.any(ExpertsShard::is_adapted) {
            return Ok(Box::new(CpuAdaptedExperts::new(&self.0, tensors, shards, activation)?));
        }
        Ok(Box::new(CpuExperts::new(&self.0, shards, activation)?))
    }

    fn attention(&self, tensors: &Tensors, spec: AttentionSpec) -> Result<Box<dyn AttentionOp>> {
        Ok(Box::new(CpuAttention::new(self.0.cpu(), tensors, spec)?))
    }

    fn block_sparse_attention(
        &self,
        tensors: &Tensors,
        spec: BlockSparseSpec,
    ) -> Result<Box<dyn BlockSparseAttentionOp>> {
        Ok(Box::new(CpuBlockSparseAttention::new(self.0.cpu(), tensors, spec)?))
    }

    fn bidirectional_attention(
        &self,
        shape: AttentionShape,
        stored: Dtype,
    ) -> Box<dyn BidirectionalAttentionOp> {
        // The kernel has no window.
        if shape.window.is_some() {
            return Box::new(super::mlx::MlxBidirectionalAttention { shape, bias: None });
        }
        Box::new(CpuBidirectionalAttention {
            cpu: self.0.cpu(),
            shape,
            stored: pack::float(stored),
        })
    }

    fn joint_attention(
        &self,
        _: &Tensors,
        shape: AttentionShape,
        stored: Dtype,
    ) -> Box<dyn JointAttentionOp> {
        Box::new(CpuJointAttention { cpu: self.0.cpu(), shape, stored: pack::float(stored) })
    }

    fn modulation(&self, _: &Tensors, eps: f32) -> Box<dyn ModulationOp> {
        Box::new(CpuModulation { cpu: self.0.cpu(), eps })
    }

    fn latent_attention(
        &self,
        tensors: &Tensors,
        spec: LatentSpec,
    ) -> Result<Box<dyn LatentAttentionOp>> {
        Ok(Box::new(CpuLatentAttention::new(&self.0, tensors, spec)?))
    }

    fn compressed_attention(
        &self,
        tensors: &Tensors,
        spec: CompressedSpec,
    ) -> Result<Box<dyn CompressedAttentionOp>> {
        Ok(Box::new(CpuCompressedAttention::new(self.0.cpu(), tensors, spec)?))
    }

    fn recurrent(&self, tensors: &Tensors, spec: RecurrentSpec) -> Box<dyn RecurrentOp> {
        Box::new(CpuRecurrent::new(self.0.cpu(), tensors, spec))
    }

    fn conv(&self, tensors: &Tensors, spec: ConvSpec) -> Result<Box<dyn ConvOp>> {
        Ok(Box::new(CpuConv::new(&self.0, tensors, spec)?))
    }

    fn channel_moments(&self) -> Box<dyn UnaryOp> {
        Box::new(CpuChannelMoments(self.0.cpu()))
    }

    fn one_head_attention(&self, width: usize, stored: Dtype) -> Box<dyn OneHeadAttentionOp> {
        let (shape, rounds) = (AttentionShape::new(1, width), stored != Dtype::Float32);
        Box::new(CpuOneHeadAttention { cpu: self.0.cpu(), shape, rounds })
    }

    fn hyper_connection(
        &self,
        tensors: &Tensors,
        shape: HyperShape,
        matrix: Array,
        bias: &[f32],
    ) -> Result<Box<dyn HyperConnectionOp>> {
        let weights = LinearWeights { matrix: Matrix::Dense(matrix), bias: None };
        let projection = CpuLinear::new(&self.0, tensors, weights)?;
        Ok(Box::new(CpuHyperConnection { shape, projection, bias: bias.into() }))
    }
}
