//! Qwen3-Next, and the text parts of Qwen3.5 and 3.6: gated delta layers, with gated attention
//! in every few, each followed by a dense or a sparse feed-forward layer.

use std::rc::Rc;

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::config::Config;
use crate::layers::{
    AttentionOptions, AttentionShape, FeedForward, OutputGate, QkNorm, RecurrentPlan, Rope,
    SelfAttention,
};
use crate::weights::Weights;
use crate::{Error, Result};

struct Qwen3Next {
    norms: Norms,
    attention: AttentionShape,
    options: AttentionOptions,
    rope: Rc<Rope>,
    delta: RecurrentPlan,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("hidden_act", "silu")?;
    config.require("output_gate_type", "swish")?;
    let offset = if is_converted(weights) { 0.0 } else { 1.0 };
    let norms @ Norms { epsilon, .. } = Norms { offset, ..Norms::new(config, 1e-6)? };
    let (attention, bias) =
        (AttentionShape::from_config(config)?, config.or("attention_bias", false)?);
    Ok(Box::new(Qwen3Next {
        norms,
        attention,
        options: AttentionOptions {
            bias,
            output_bias: bias,
            norm: Some(QkNorm::PerHead { epsilon, offset }),
            gate: Some(OutputGate::InQuery),
            ..Default::default()
        },
        rope: Rc::new(Rope::partial(config, attention.key_width, 0.25)?),
        delta: RecurrentPlan::delta(weights, epsilon)?,
    }))
}

/// The publisher stores each norm's weight less one. Converting for MLX adds the one, and
/// transposes the convolutions; a rank whose files have none of those goes by MLX's names.
fn is_converted(weights: &Weights) -> bool {
    let checkpoint = &weights.loader.checkpoint;
    let is_mlx = |name: &str| name.starts_with("language_model.") || name.contains(".switch_mlp.");
    match checkpoint.tensors().find(|(name, _)| name.ends_with("linear_attn.conv1d.weight")) {
        Some((_, filter)) => filter.shape.last() == Some(&1),
        None => checkpoint.names().any(is_mlx),
    }
}

fn attends(config: Config, index: usize) -> Result<bool> {
    let interval = config.optional_size("full_attention_interval")?.unwrap_or(4);
    match config.of_layer::<String>("layer_types", index)?.as_deref() {
        None => Ok((index + 1).is_multiple_of(interval)),
        Some("full_attention") => Ok(true),
        Some("linear_attention") => Ok(false),
        Some(kind) => Err(Error::Config(format!("layer_types: {kind:?} is not supported"))),
    }
}

impl Architecture for Qwen3Next {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (weights, width) = (weights.layer(index), self.norms.width);
        let feed_forward = || FeedForward::qwen(&weights.at("mlp"), index);
        if !attends(weights.config(), index)? {
            let delta = self.delta.load(&weights.at("linear_attn"), width)?;
            return decoder::layer(&weights, self.norms, delta, feed_forward()?);
        }
        let rope = Some(Rc::clone(&self.rope));
        let attention = SelfAttention::with(
            &weights.at("self_attn"),
            width,
            self.attention,
            rope,
            self.options,
        )?;
        decoder::layer(&weights, self.norms, attention, feed_forward()?)
    }
}
