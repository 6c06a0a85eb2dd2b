//! Builds the two parts of a layer from their configs, under the names that publishers give them.

use exo_checkpoint::{
    Checkpoint, FeedForwardConfig, MixerConfig, ModelConfig, MoeConfig, MoeLayout,
};

use crate::error::Result;
use crate::layers::{
    Experts, FeedForward, LatentAttention, Mixer, Mlp, Moe, Norms, Recurrent, RmsNorm, Router,
    RouterOptions, SelfAttention, SharedExpert, ShortConv, Weights,
};

/// `weights` is the mixer's own prefix.
pub(super) fn mixer(
    weights: &Weights,
    norms: Norms,
    config: &MixerConfig,
) -> Result<Box<dyn Mixer>> {
    Ok(match config {
        MixerConfig::Attention(config) => Box::new(SelfAttention::load(weights, norms, config)?),
        MixerConfig::Latent(config) => {
            Box::new(LatentAttention::load(weights, norms.hidden_size, config)?)
        }
        MixerConfig::Recurrent(config) => Recurrent::load(weights, norms, config)?,
        MixerConfig::ShortConv(config) => {
            Box::new(ShortConv::load(weights, norms.hidden_size, config)?)
        }
        MixerConfig::Bidirectional(config) => {
            Box::new(SelfAttention::bidirectional(weights, norms, config)?)
        }
        MixerConfig::Compressed(_) => {
            unreachable!("its own family loads {config:?}")
        }
    })
}

/// It is under `name` in `layer`, unless its [`MoeLayout`] has a place of its own.
pub(super) fn feed_forward(
    layer: &Weights,
    name: &str,
    model: &ModelConfig,
    config: &FeedForwardConfig,
) -> Result<FeedForward> {
    Ok(match config {
        FeedForwardConfig::Dense(config) => {
            FeedForward::Dense(Mlp::load(&layer.at(name), model.hidden_size, *config)?)
        }
        FeedForwardConfig::Moe(config) => {
            FeedForward::Moe(Box::new(moe(layer, name, model, config)?))
        }
    })
}

/// Whether Step 3.5's tensors have the publisher's names, and its norm weights, which are less one.
pub(super) fn is_step_as_published(checkpoint: &Checkpoint) -> bool {
    checkpoint.names().any(|name| name.contains(".moe."))
}

/// Where the tensors of a mixture are.
struct MoeNames<'a> {
    experts: Weights<'a>,
    router: Weights<'a>,
    router_options: RouterOptions,
    shared_expert: Weights<'a>,
}

impl<'a> MoeNames<'a> {
    fn new(layer: &Weights<'a>, name: &str, layout: MoeLayout) -> Self {
        let block = match layout {
            MoeLayout::Kimi { .. } if layer.at(name).has("gate.weight") => layer.at(name),
            MoeLayout::MiniMax | MoeLayout::Kimi { .. } => layer.at("block_sparse_moe"),
            _ => layer.at(name),
        };
        let mut names = Self {
            experts: block.clone(),
            router: block.at("gate"),
            router_options: RouterOptions::default(),
            shared_expert: block.at("shared_experts"),
        };
        let options = &mut names.router_options;
        match layout {
            MoeLayout::Qwen => names.shared_expert = block.at("shared_expert"),
            MoeLayout::DeepseekV4 { hashed: true } => {}
            MoeLayout::DeepseekV4 { hashed: false } if block.has("gate.bias") => {
                options.correction_bias = Some(block.path("gate.bias"));
            }
            MoeLayout::Deepseek
            | MoeLayout::DeepseekV4 { hashed: false }
            | MoeLayout::Latent { .. } => {
                options.correction_bias = Some(block.path("gate.e_score_correction_bias"));
            }
            MoeLayout::GptOss => {
                names.router = block.at("router");
                options.requires_bias = true;
            }
            MoeLayout::Llama4 => {
                names.router = block.at("router");
                names.shared_expert = block.at("shared_expert");
            }
            MoeLayout::Kimi { .. } if block.has("gate.e_score_correction_bias") => {
                options.correction_bias = Some(block.path("gate.e_score_correction_bias"));
                options.float32_logits = true;
            }
            MoeLayout::MiniMax | MoeLayout::Kimi { .. } => {
                options.correction_bias = Some(block.path("e_score_correction_bias"));
                options.float32_logits = true;
            }
            MoeLayout::Step => {
                let [experts, router, shared] = if is_step_as_published(&layer.loader.checkpoint) {
                    ["moe", "moe", "share_expert"]
                } else {
                    ["mlp", "mlp.gate", "mlp.share_expert"]
                };
                names.experts = layer.at(experts);
                names.router = layer.at(router).at("gate");
                names.shared_expert = layer.at(shared);
                options.correction_bias = Some(layer.at(router).path("router_bias"));
                options.float32_logits = true;
            }
            MoeLayout::At(paths) => {
                names.experts = layer.at(paths.experts);
                names.router = layer.at(paths.router);
                if let Some(shared_expert) = paths.shared_expert {
                    names.shared_expert = layer.at(shared_expert);
                }
                options.correction_bias = paths.correction_bias.map(|name| layer.path(name));
            }
            MoeLayout::Gemma => {
                names.experts = layer.clone();
                names.router = layer.at("router.proj");
                options.expert_scales = Some(layer.path("router.per_expert_scale"));
            }
        }
        names
    }
}

/// As [`feed_forward`].
pub(super) fn moe(
    layer: &Weights,
    name: &str,
    model: &ModelConfig,
    config: &MoeConfig,
) -> Result<Moe> {
    let hidden_size = model.hidden_size;
    let names = MoeNames::new(layer, name, config.layout);
    let mut router = Router::load(&names.router, hidden_size, config.router, names.router_options)?;
    if config.layout == (MoeLayout::DeepseekV4 { hashed: true }) {
        router = router.with_hash_table(&names.router, "tid2eid", model.vocab_size)?;
    }
    let mut experts = Experts::load(&names.experts, hidden_size, config)?;
    if let MoeLayout::Kimi { latent_size: Some(size), has_latent_norm: true } = config.layout {
        let norm = RmsNorm::load(&names.experts.at("routed_expert_norm"), size, model.norm_eps)?;
        experts = experts.with_latent_norm(norm);
    }
    if let Some(shared) = config.shared_expert.filter(|_| !experts.has_shared()) {
        let mut shared = SharedExpert::load(&names.shared_expert, hidden_size, shared)?;
        if config.layout == MoeLayout::Qwen {
            shared = shared.with_gate(&names.experts.at("shared_expert_gate"), hidden_size)?;
        }
        experts = experts.with_shared(shared);
    }
    Ok(Moe { router, experts })
}
