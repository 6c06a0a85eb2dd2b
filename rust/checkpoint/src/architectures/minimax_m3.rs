//! MiniMax M3: an indexer chooses the blocks of keys that each KV head attends to. It has gpt-oss's
//! activation and Gemma's norms.
//!
//! The publisher's config nests the indexer's keys and flags layers with numbers. transformers
//! saves them under other names.

use serde::Deserialize;
use serde_json::Value;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, SizeIfUsed, require};
use crate::layers::rope::RopeKeys;
use crate::layers::{
    Activation, AttentionConfig, BlockIndexerConfig, FeedForwardConfig, LayerConfig, MixerConfig,
    MlpConfig, MoeConfig, MoeLayout, QkNorm, RouterConfig, ScoringFunc,
};
use crate::wiring::Wiring;

/// The most keys that a query may choose, for each of which a step makes an index.
const MAX_CHOSEN_KEYS: usize = 1 << 20;

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    swiglu_alpha: Option<f32>,
    swiglu_limit: Option<f32>,
    rms_norm_eps: Option<f32>,
    use_gemma_norm: Option<bool>,
    qk_norm_type: Option<String>,
    use_qk_norm: Option<bool>,
    rotary_dim: Option<Size>,
    attention_output_gate: Option<bool>,

    layer_types: PerLayer<String>,
    index_n_heads: SizeIfUsed,
    index_head_dim: SizeIfUsed,
    index_block_size: SizeIfUsed,
    index_topk_blocks: SizeIfUsed,
    index_local_blocks: SizeIfUsed,

    mlp_layer_types: PerLayer<String>,
    moe_layer_freq: PerLayer<u8>,
    dense_intermediate_size: SizeIfUsed,
    /// Of an expert.
    intermediate_size: Size,
    shared_intermediate_size: Option<Size>,
    num_local_experts: Size,
    num_experts_per_tok: Size,
    scoring_func: Option<String>,
    use_routing_bias: Option<bool>,
    routed_scaling_factor: Option<f32>,
}

/// `sparse_attention_config`.
#[derive(Deserialize)]
struct SparseKeys {
    use_sparse_attention: Option<bool>,
    sparse_attention_freq: PerLayer<u8>,
    sparse_num_index_heads: SizeIfUsed,
    sparse_index_dim: SizeIfUsed,
    sparse_block_size: SizeIfUsed,
    sparse_topk_blocks: SizeIfUsed,
    sparse_local_block: SizeIfUsed,
    sparse_init_block: Option<usize>,
    sparse_score_type: Option<String>,
    sparse_disable_index_value: PerLayer<u8>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let sparse: SparseKeys =
        keys.section("sparse_attention_config").unwrap_or(Keys(&Value::Null)).read()?;
    // transformers saves `silu` in its place, and means the same.
    require("hidden_act", &config.hidden_act.clone().filter(|it| it != "silu"), "swigluoai")?;
    require("scoring_func", &config.scoring_func, "sigmoid")?;
    require("qk_norm_type", &config.qk_norm_type, "per_head")?;
    if config.attention_output_gate == Some(true) {
        return Err("attention_output_gate true is not supported".into());
    }
    if config.use_routing_bias == Some(false) {
        return Err("use_routing_bias false is not supported".into());
    }
    let heads = AttentionConfig::read(keys)?;
    let rotated_share = config.rotary_dim.map_or(0.5, |it| it.get() as f64 / heads.head_dim as f64);
    let dense = AttentionConfig {
        rope: Some(
            RopeKeys::read(keys)?.or_theta(5e6).partial_rope(heads.head_dim, rotated_share)?,
        ),
        qk_norm: config.use_qk_norm.unwrap_or(true).then_some(QkNorm::PerHead),
        ..heads
    };
    let norm_eps = config.rms_norm_eps.unwrap_or(1e-6);
    let stack = Stack::new(Family::Decoder, norm_eps, num_layers, |layer| {
        let has_indexer = config.has_indexer(&sparse, layer)?;
        let block_indexer =
            has_indexer.then(|| config.indexer(&sparse, &dense, layer)).transpose()?;
        let attention = AttentionConfig { block_indexer, ..dense };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), config.feed_forward(layer)?))
    })?;
    let wiring = Wiring {
        mlp: &["mlp", "block_sparse_moe"],
        norm_offset: if config.use_gemma_norm.unwrap_or(true) { 1.0 } else { 0.0 },
        ..Wiring::LLAMA
    };
    Ok(Stack { wiring, ..stack })
}

impl Config {
    fn has_indexer(&self, sparse: &SparseKeys, layer: usize) -> Result<bool> {
        match self.layer_types.get("layer_types", layer)?.map(String::as_str) {
            Some("minimax_m3_sparse") => Ok(true),
            Some("full_attention") => Ok(false),
            Some(kind) => Err(format!("layer_types: {kind:?} is not supported")),
            None => {
                let flag = sparse.sparse_attention_freq.get("sparse_attention_freq", layer)?;
                Ok(sparse.use_sparse_attention != Some(false) && flag.is_some_and(|&it| it != 0))
            }
        }
    }

    fn indexer(
        &self,
        sparse: &SparseKeys,
        attention: &AttentionConfig,
        layer: usize,
    ) -> Result<BlockIndexerConfig> {
        require("sparse_score_type", &sparse.sparse_score_type, "max")?;
        if let Some(blocks @ 1..) = sparse.sparse_init_block {
            return Err(format!("sparse_init_block must be 0, not {blocks}"));
        }
        if sparse.sparse_disable_index_value.get("sparse_disable_index_value", layer)? == Some(&0) {
            return Err("sparse_disable_index_value: an indexer's values are not supported".into());
        }
        let SparseKeys { sparse_index_dim, sparse_block_size, sparse_topk_blocks, .. } = sparse;
        let heads = &sparse.sparse_num_index_heads;
        let heads = heads.or("sparse_num_index_heads", &self.index_n_heads, "index_n_heads")?;
        let head_dim =
            sparse_index_dim.or("sparse_index_dim", &self.index_head_dim, "index_head_dim")?;
        let block_size = sparse_block_size.or(
            "sparse_block_size",
            &self.index_block_size,
            "index_block_size",
        )?;
        let top_k = sparse_topk_blocks.or(
            "sparse_topk_blocks",
            &self.index_topk_blocks,
            "index_topk_blocks",
        )?;
        let local_blocks = sparse.sparse_local_block.optional("sparse_local_block")?;
        let local_blocks =
            local_blocks.or(self.index_local_blocks.optional("index_local_blocks")?).unwrap_or(1);
        let rotated = attention.rope.map_or(0, |rope| rope.dims);
        if heads != attention.num_kv_heads {
            return Err(format!(
                "sparse_num_index_heads must equal num_key_value_heads, not {heads}"
            ));
        }
        if head_dim < rotated {
            return Err(format!("sparse_index_dim must be at least the {rotated} that rotate"));
        }
        if !(local_blocks..=MAX_CHOSEN_KEYS / block_size).contains(&top_k) {
            return Err(format!(
                "sparse_topk_blocks must be at least sparse_local_block, and cover at most \
                 {MAX_CHOSEN_KEYS} tokens"
            ));
        }
        Ok(BlockIndexerConfig { head_dim, block_size, top_k, local_blocks })
    }

    fn feed_forward(&self, layer: usize) -> Result<FeedForwardConfig> {
        let activation = Activation::ShiftedSwiGlu {
            alpha: self.swiglu_alpha.unwrap_or(1.702),
            limit: self.swiglu_limit.unwrap_or(7.0),
        };
        let mlp = |size| MlpConfig { activation, ..MlpConfig::new(size) };
        let is_sparse = match self.mlp_layer_types.get("mlp_layer_types", layer)? {
            Some(kind) => kind == "sparse",
            None => self.moe_layer_freq.get("moe_layer_freq", layer)? != Some(&0),
        };
        if !is_sparse {
            let size = self.dense_intermediate_size.get("dense_intermediate_size")?;
            return Ok(FeedForwardConfig::Dense(mlp(size)));
        }
        let (num_experts, top_k) = (self.num_local_experts.get(), self.num_experts_per_tok.get());
        let shared_size = self.shared_intermediate_size.unwrap_or(self.intermediate_size);
        Ok(FeedForwardConfig::Moe(MoeConfig {
            layout: MoeLayout::MiniMax,
            router: RouterConfig {
                routed_scaling_factor: self.routed_scaling_factor.unwrap_or(2.0),
                ..RouterConfig::new(num_experts, top_k, ScoringFunc::Sigmoid)
            },
            expert: mlp(self.intermediate_size.get()),
            shared_expert: Some(mlp(shared_size.get())),
        }))
    }
}
