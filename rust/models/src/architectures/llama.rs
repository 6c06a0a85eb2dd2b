//! Llama, and the many models that share its layout, such as SmolLM2.

use std::rc::Rc;

use mlx_rs::Array;

use super::{Architecture, Block};
use crate::layers::{AttentionShape, Mlp, RmsNorm, Rope, SelfAttention};
use crate::weights::Weights;
use crate::{Error, Result, Step};

struct Llama {
    width: usize,
    inner: usize,
    epsilon: f32,
    attention: AttentionShape,
    attention_bias: bool,
    mlp_bias: bool,
    /// Which layers have the attention window; empty means none.
    layer_types: Vec<String>,
    rope: Rc<Rope>,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    let activation: String = config.or("hidden_act", "silu".into())?;
    if activation != "silu" {
        return Err(Error::Config(format!("hidden_act {activation:?} is not supported")));
    }
    let (width, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
    let head_width = config.optional_size("head_dim")?.unwrap_or(width / heads);
    Ok(Box::new(Llama {
        width,
        inner: config.size("intermediate_size")?,
        epsilon: config.get("rms_norm_eps")?,
        attention: AttentionShape {
            heads,
            kv_heads: config.optional_size("num_key_value_heads")?.unwrap_or(heads),
            key_width: head_width,
            value_width: head_width,
            scale: (head_width as f32).sqrt().recip(),
            window: config.optional_size("sliding_window")?,
        },
        attention_bias: config.or("attention_bias", false)?,
        mlp_bias: config.or("mlp_bias", false)?,
        layer_types: config.or("layer_types", Vec::new())?,
        rope: Rc::new(Rope::new(config, head_width, config.or("rope_traditional", false)?)?),
    }))
}

impl Architecture for Llama {
    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let weights = weights.at("model.layers").at(index);
        let slides = self.layer_types.get(index).is_some_and(|kind| kind == "sliding_attention");
        let shape =
            AttentionShape { window: self.attention.window.filter(|_| slides), ..self.attention };
        let norm = |name| RmsNorm::load(&weights.at(name), self.width, self.epsilon);
        Ok(Box::new(Layer {
            attention_norm: norm("input_layernorm")?,
            attention: SelfAttention::load(
                &weights.at("self_attn"),
                self.width,
                shape,
                self.attention_bias,
                Some(Rc::clone(&self.rope)),
            )?,
            mlp_norm: norm("post_attention_layernorm")?,
            mlp: Mlp::load(&weights.at("mlp"), self.width, self.inner, self.mlp_bias)?,
        }))
    }
}

struct Layer {
    attention_norm: RmsNorm,
    attention: SelfAttention,
    mlp_norm: RmsNorm,
    mlp: Mlp,
}

impl Block for Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let hidden = self.attention.forward_onto(
            &self.attention_norm.forward(hidden)?,
            Some(hidden),
            step,
        )?;
        self.mlp.forward_onto(&self.mlp_norm.forward(&hidden)?, Some(&hidden))
    }
}
