//! LFM2 and 2.5: short convolutions, with attention in a few layers. Dense, or with experts.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, SizeIfUsed};
use crate::layers::rope::RopeKeys;
use crate::layers::{
    AttentionConfig, AttentionNames, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig,
    MoeConfig, MoeLayout, MoePaths, QkNorm, RouterConfig, ScoringFunc, ShortConvConfig,
};
use crate::wiring::Wiring;

const WIRING: Wiring = Wiring {
    input_norms: ["operator_norm", "ffn_norm"],
    final_norm: "embedding_norm",
    recurrent: "conv",
    mlp: &["feed_forward"],
    ..Wiring::LLAMA
};
const NAMES: AttentionNames =
    AttentionNames { qkv: None, output: "out_proj", norms: ["q_layernorm", "k_layernorm"] };
const PATHS: MoePaths = MoePaths {
    experts: "feed_forward",
    router: "feed_forward.gate",
    correction_bias: Some("feed_forward.expert_bias"),
    shared_expert: None,
};
const UNBIASED_PATHS: MoePaths = MoePaths { correction_bias: None, ..PATHS };

#[derive(Deserialize)]
struct Config {
    hidden_size: Size,
    norm_eps: Option<f32>,
    layer_types: PerLayer<String>,
    /// Where there is no `layer_types`. Without either, every layer has attention.
    full_attn_idxs: Option<Vec<usize>>,
    #[serde(rename = "conv_L_cache")]
    conv_kernel: Size,
    #[serde(default)]
    conv_bias: bool,
}

#[derive(Deserialize)]
struct DenseKeys {
    block_ff_dim: SizeIfUsed,
    /// Another spelling of `block_ff_dim`.
    intermediate_size: SizeIfUsed,
    /// Whether that size is of an MLP without a gate, and ours is to have as many weights.
    block_auto_adjust_ff_dim: Option<bool>,
    block_ffn_dim_multiplier: Option<f64>,
    block_multiple_of: Option<Size>,
}

#[derive(Deserialize)]
struct SparseKeys {
    intermediate_size: Size,
    num_dense_layers: Option<usize>,
    moe_intermediate_size: Size,
    num_experts: Option<Size>,
    num_experts_per_tok: Size,
    use_expert_bias: Option<bool>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: Option<f32>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let dense: DenseKeys = keys.read()?;
    let mut size =
        dense.block_ff_dim.or("block_ff_dim", &dense.intermediate_size, "intermediate_size")?;
    if dense.block_auto_adjust_ff_dim.unwrap_or(true) {
        let scaled = (2 * size / 3) as f64 * dense.block_ffn_dim_multiplier.unwrap_or(1.0);
        let scaled = Size::new("block_ff_dim", scaled as usize)?.get();
        size = scaled.next_multiple_of(dense.block_multiple_of.map_or(256, Size::get));
    }
    stack(keys, num_layers, |_| FeedForwardConfig::Dense(MlpConfig::new(size)))
}

pub(super) fn parse_moe(keys: Keys, num_layers: usize) -> Result<Stack> {
    let sparse: SparseKeys = keys.read()?;
    let num_experts = sparse.num_experts.map_or(32, Size::get);
    let has_bias = sparse.use_expert_bias.unwrap_or(true);
    let moe = FeedForwardConfig::Moe(MoeConfig {
        layout: MoeLayout::At(if has_bias { &PATHS } else { &UNBIASED_PATHS }),
        router: RouterConfig {
            norm_topk_prob: sparse.norm_topk_prob.unwrap_or(true),
            routed_scaling_factor: sparse.routed_scaling_factor.unwrap_or(1.0),
            ..RouterConfig::new(num_experts, sparse.num_experts_per_tok.get(), ScoringFunc::Sigmoid)
        },
        expert: MlpConfig::new(sparse.moe_intermediate_size.get()),
        shared_expert: None,
    });
    let dense = FeedForwardConfig::Dense(MlpConfig::new(sparse.intermediate_size.get()));
    let first_sparse = sparse.num_dense_layers.unwrap_or(2);
    stack(keys, num_layers, |layer| if layer < first_sparse { dense } else { moe })
}

fn stack(
    keys: Keys,
    num_layers: usize,
    feed_forward: impl Fn(usize) -> FeedForwardConfig,
) -> Result<Stack> {
    let config: Config = keys.read()?;
    let heads = AttentionConfig::read(keys)?;
    let attention = MixerConfig::Attention(AttentionConfig {
        rope: Some(RopeKeys::read(keys)?.or_theta(1e6).rope(heads.head_dim, false)?),
        qk_norm: Some(QkNorm::PerHead),
        names: &NAMES,
        ..heads
    });
    // With a group for each KV head, ranks divide both kinds of layer at the same columns.
    let conv = MixerConfig::ShortConv(ShortConvConfig::new(
        config.hidden_size.get(),
        heads.num_kv_heads,
        ("conv_L_cache", config.conv_kernel),
        config.conv_bias,
    )?);
    let stack =
        Stack::new(Family::Decoder, config.norm_eps.unwrap_or(1e-5), num_layers, |layer| {
            let attends = match config.layer_types.get("layer_types", layer)?.map(String::as_str) {
                Some("full_attention") => true,
                Some("conv") => false,
                Some(kind) => return Err(format!("layer_types: {kind:?} is not supported")),
                None => config.full_attn_idxs.as_ref().is_none_or(|listed| listed.contains(&layer)),
            };
            Ok(LayerConfig::new(if attends { attention } else { conv }, feed_forward(layer)))
        })?;
    Ok(Stack { wiring: WIRING, ..stack })
}
