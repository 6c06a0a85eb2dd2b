//! DeepSeek V3 and the models built like it: latent attention, with experts after a few dense
//! layers. They are Kimi K2 and GLM-4.7-Flash and, with an indexer, DeepSeek V3.2 and GLM-5.

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::config::Config;
use crate::layers::{FeedForward, LatentPlan};
use crate::weights::Weights;
use crate::{Error, Result};

/// Of the latents' norms, whatever `rms_norm_eps` says.
const LATENT_EPSILON: f32 = 1e-6;

struct DeepseekV3 {
    norms: Norms,
    attention: LatentPlan,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    with_attention(config, 1e-6, LatentPlan::new(config, LATENT_EPSILON)?)
}

pub(super) fn build_v32(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    with_attention(
        config,
        1e-6,
        LatentPlan::new(config, LATENT_EPSILON)?.with_indexer(config, false)?,
    )
}

pub(super) fn build_glm_lite(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    with_attention(config, 1e-5, LatentPlan::new(config, config.or("rms_norm_eps", 1e-5)?)?)
}

pub(super) fn build_glm_dsa(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    let kinds = config.or("indexer_types", Vec::<String>::new())?;
    if kinds.iter().any(|kind| kind != "full") || config.or("index_topk_freq", 1)? > 1 {
        return Err(Error::Config("layers that share an indexer are not supported".into()));
    }
    with_attention(
        config,
        1e-5,
        LatentPlan::new(config, LATENT_EPSILON)?.with_indexer(config, true)?,
    )
}

/// `epsilon` is the default for `rms_norm_eps`.
fn with_attention(
    config: Config,
    epsilon: f32,
    attention: LatentPlan,
) -> Result<Box<dyn Architecture>> {
    config.require("hidden_act", "silu")?;
    Ok(Box::new(DeepseekV3 { norms: Norms::new(config, epsilon)?, attention }))
}

impl Architecture for DeepseekV3 {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let weights = weights.layer(index);
        let attention = self.attention.load(&weights.at("self_attn"), self.norms.width)?;
        decoder::layer(
            &weights,
            self.norms,
            attention,
            FeedForward::deepseek(&weights.at("mlp"), index)?,
        )
    }
}
