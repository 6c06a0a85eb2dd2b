//! DeepSeek V4: compressed attention and experts, each inside a hyper-connection. The first
//! layers find a token's experts in a table.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::{Family, HyperConnectionConfig};
use crate::keys::{Keys, PerLayer, Result, Size, missing, require};
use crate::layers::rope::RopeKeys;
use crate::layers::{
    Activation, CompressedConfig, FeedForwardConfig, IndexerConfig, LayerConfig, MixerConfig,
    MlpConfig, MoeConfig, MoeLayout, RouterConfig, ScoringFunc,
};

/// Layers that pool runs of this many tokens have an indexer.
const INDEXED_RATIO: usize = 4;
/// A GPU thread holds a square of this size.
const MAX_HC_MULT: usize = 16;
/// Each iteration is in every step's graph.
const MAX_SINKHORN_ITERS: usize = 100;

/// The keys that V4.1 has too.
#[derive(Deserialize)]
pub(super) struct Config {
    hidden_act: Option<String>,
    scoring_func: Option<String>,
    pub(super) rms_norm_eps: Option<f32>,
    hc_mult: Size,
    hc_sinkhorn_iters: Size,
    hc_eps: Option<f32>,

    num_attention_heads: Size,
    head_dim: Size,
    qk_rope_head_dim: Size,
    q_lora_rank: Size,
    o_groups: Size,
    o_lora_rank: Size,
    sliding_window: Size,
    /// 0 for a layer without a pool.
    compress_ratios: PerLayer<u16>,
    rope_theta: Option<f64>,
    compress_rope_theta: Option<f64>,

    n_routed_experts: Size,
    num_experts_per_tok: Size,
    moe_intermediate_size: Size,
    routed_scaling_factor: f32,
    num_hash_layers: Option<usize>,
    swiglu_limit: Option<f32>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config = Config::read(keys)?;
    let family = Family::DeepseekV4(config.hyper_connections()?);
    let describe = |compress_ratio, hashed| {
        let is_indexed = compress_ratio == Some(INDEXED_RATIO);
        let indexer = is_indexed.then(|| IndexerConfig::read(keys)).transpose()?;
        Ok(config.layer(config.attention(keys, compress_ratio, indexer)?, hashed))
    };
    let stack = Stack::new(family, config.rms_norm_eps.unwrap_or(1e-6), num_layers, |layer| {
        describe(config.compress_ratio(layer)?, layer < config.num_hash_layers.unwrap_or(3))
    })?;
    Ok(Stack { draft_layer: describe(None, false).ok(), ..stack })
}

impl Config {
    pub(super) fn read(keys: Keys) -> Result<Self> {
        let config: Self = keys.read()?;
        require("hidden_act", &config.hidden_act, "silu")?;
        require("scoring_func", &config.scoring_func, "sqrtsoftplus")?;
        if !config.num_attention_heads.get().is_multiple_of(config.o_groups.get()) {
            return Err("num_attention_heads must be a multiple of o_groups".into());
        }
        Ok(config)
    }

    pub(super) fn hyper_connections(&self) -> Result<HyperConnectionConfig> {
        let iterations = self.hc_sinkhorn_iters;
        Ok(HyperConnectionConfig {
            hc_mult: self.hc_mult.at_most("hc_mult", MAX_HC_MULT)?,
            hc_sinkhorn_iters: iterations.at_most("hc_sinkhorn_iters", MAX_SINKHORN_ITERS)?,
            hc_eps: self.hc_eps.unwrap_or(1e-6),
        })
    }

    pub(super) fn compress_ratio(&self, layer: usize) -> Result<Option<usize>> {
        match self.compress_ratios.get("compress_ratios", layer)? {
            None => Err(missing("compress_ratios")),
            Some(0) => Ok(None),
            Some(&ratio) => Ok(Some(usize::from(ratio))),
        }
    }

    pub(super) fn layer(&self, attention: CompressedConfig, hashed: bool) -> LayerConfig {
        let experts = FeedForwardConfig::Moe(self.moe(hashed));
        LayerConfig::new(MixerConfig::Compressed(attention), experts)
    }

    pub(super) fn attention(
        &self,
        keys: Keys,
        compress_ratio: Option<usize>,
        indexer: Option<IndexerConfig>,
    ) -> Result<CompressedConfig> {
        let head_dim = self.head_dim.get();
        let rope_dims = self.qk_rope_head_dim.get();
        let can_rotate = |dim: usize| dim >= rope_dims && dim.is_multiple_of(2);
        if !can_rotate(head_dim) || indexer.is_some_and(|indexer| !can_rotate(indexer.head_dim)) {
            let fault = "head_dim and index_head_dim must be even, and at least qk_rope_head_dim";
            return Err(fault.into());
        }
        // Only layers with a pool see far, so only theirs are scaled.
        let mut rope = RopeKeys::default();
        if compress_ratio.is_some() {
            let theta = self.compress_rope_theta.ok_or_else(|| missing("compress_rope_theta"))?;
            rope.top_level.rope_theta = Some(theta);
            rope.rope_scaling = keys.section("rope_scaling");
        } else {
            rope.top_level.rope_theta = self.rope_theta;
        }
        Ok(CompressedConfig {
            num_heads: self.num_attention_heads.get(),
            head_dim,
            q_lora_rank: self.q_lora_rank.get(),
            o_groups: self.o_groups.get(),
            o_lora_rank: self.o_lora_rank.get(),
            sliding_window: self.sliding_window.get(),
            compress_ratio,
            indexer,
            rope: rope.rope(rope_dims, true)?,
            pool_sharing: None,
            engram: None,
        })
    }

    fn moe(&self, hashed: bool) -> MoeConfig {
        let mut expert = MlpConfig::new(self.moe_intermediate_size.get());
        let limit = self.swiglu_limit.unwrap_or(10.0);
        if limit > 0.0 {
            expert.activation = Activation::ClampedSwiGlu { limit };
        }
        let num_experts = self.n_routed_experts.get();
        let top_k = self.num_experts_per_tok.get();
        MoeConfig {
            layout: MoeLayout::DeepseekV4 { hashed },
            router: RouterConfig {
                routed_scaling_factor: self.routed_scaling_factor,
                ..RouterConfig::new(num_experts, top_k, ScoringFunc::SqrtSoftplus)
            },
            expert,
            shared_expert: Some(expert),
        }
    }
}
