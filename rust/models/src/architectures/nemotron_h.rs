//! Nemotron-H: each layer is Mamba-2, attention without positions, or a feed-forward layer alone.

use mlx_rs::Array;

use super::decoder::Norms;
use super::{Architecture, Block, Head};
use crate::config::Config;
use crate::layers::{
    AttentionOptions, AttentionShape, Embedding, Experts, FeedForward, Gate, Linear, Mixer, Mlp,
    MlpShape, RecurrentPlan, RmsNorm, SelfAttention, Split, deepseek_router,
};
use crate::weights::Weights;
use crate::{Error, Result, Step};

struct NemotronH {
    norms: Norms,
    kinds: Vec<String>,
    mamba: RecurrentPlan,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("mlp_hidden_act", "relu2")?;
    config.require("mamba_hidden_act", "silu")?;
    if config.optional_size("moe_latent_size")?.is_some() {
        return Err(Error::Config("moe_latent_size is not supported".into()));
    }
    let norms = Norms::new(config, config.or("layer_norm_epsilon", 1e-5)?)?;
    let (kinds, mamba) = (layer_kinds(config)?, RecurrentPlan::mamba(weights, norms.epsilon)?);
    Ok(Box::new(NemotronH { norms, kinds, mamba }))
}

/// A letter for each layer, or in newer files a word.
fn layer_kinds(config: Config) -> Result<Vec<String>> {
    const LETTERS: &str = "hybrid_override_pattern";
    let key = config.first_of([LETTERS, "layers_block_type", "layer_types"]);
    let kinds: Vec<String> = match key {
        LETTERS => config.get::<String>(key)?.chars().map(String::from).collect(),
        _ => config.get(key)?,
    };
    let (listed, layers) = (kinds.len(), config.size("num_hidden_layers")?);
    if listed != layers {
        return Err(Error::Config(format!("{key} must list {layers} layers, not {listed}")));
    }
    Ok(kinds)
}

impl NemotronH {
    fn mlp_shape(&self, config: Config, key: &str) -> Result<MlpShape> {
        let (inner, bias) = (config.size(key)?, config.or("mlp_bias", false)?);
        Ok(MlpShape { width: self.norms.width, inner, bias, gate: Gate::ReluSquared })
    }

    fn attention(&self, weights: &Weights) -> Result<SelfAttention> {
        let (config, width) = (weights.config(), self.norms.width);
        let bias = config.or("attention_bias", false)?;
        let options = AttentionOptions { bias, output_bias: bias, ..Default::default() };
        SelfAttention::with(weights, width, AttentionShape::from_config(config)?, None, options)
    }

    fn sparse(&self, weights: &Weights) -> Result<FeedForward> {
        let (config, router) = (weights.config(), deepseek_router(weights)?);
        let shape = MlpShape { bias: false, ..self.mlp_shape(config, "moe_intermediate_size")? };
        let mut experts = Experts::load(weights, config.size("n_routed_experts")?, shape)?;
        if config.or("n_shared_experts", 0usize)? > 0 {
            let shape = self.mlp_shape(config, "moe_shared_expert_intermediate_size")?;
            experts = experts.with_shared(Mlp::with(&weights.at("shared_experts"), shape)?, None);
        }
        Ok(FeedForward::sparse(router, experts))
    }
}

impl Architecture for NemotronH {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (config, layer) = (weights.config(), weights.layer(index));
        let weights = &layer.at("mixer");
        let body = match self.kinds[index].as_str() {
            "M" | "mamba" | "linear_attention" => {
                Body::Mixer(Box::new(self.mamba.load(weights, self.norms.width)?))
            }
            "*" | "attention" | "full_attention" => Body::Mixer(Box::new(self.attention(weights)?)),
            "-" | "mlp" => {
                let shape = self.mlp_shape(config, "intermediate_size")?;
                Body::FeedForward(FeedForward::dense(weights, shape)?)
            }
            "E" | "moe" => Body::FeedForward(self.sparse(weights)?),
            kind => {
                return Err(Error::Config(format!(
                    "layer {index} is of an unknown kind, {kind:?}"
                )));
            }
        };
        Ok(Box::new(Layer { norm: self.norms.load(&layer.at("norm"))?, body }))
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let vocabulary = weights.config().size("vocab_size")?;
        Embedding::load(&weights.text().at("embeddings"), vocabulary, self.norms.width)
    }

    fn head(&self, weights: &Weights, _: Option<&Embedding>) -> Result<Head> {
        let shape = [weights.config().size("vocab_size")?, self.norms.width];
        let projection = Linear::load(&weights.at("lm_head"), shape, false, Split::Whole)?;
        Ok(Head::new(self.norms.load(&weights.text().at("norm_f"))?, projection))
    }
}

enum Body {
    Mixer(Box<dyn Mixer>),
    FeedForward(FeedForward),
}

struct Layer {
    norm: RmsNorm,
    body: Body,
}

impl Block for Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let input = &self.norm.forward(hidden)?;
        match &self.body {
            Body::Mixer(mixer) => mixer.forward_onto(input, Some(hidden), step),
            Body::FeedForward(feed_forward) => feed_forward.forward_onto(input, Some(hidden)),
        }
    }
}
