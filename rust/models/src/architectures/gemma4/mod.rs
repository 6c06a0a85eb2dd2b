//! Gemma 4: sliding and full layers of different shapes, with a norm on each side of everything.

mod assistant;
mod attention;
mod centroids;
mod per_layer;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use exo_checkpoint::{
    AttentionConfig, FeedForwardConfig, Gemma4Config, LayerConfig, MixerConfig, MlpConfig,
    ModelConfig, MoeConfig,
};
use mlx_rs::Array;

pub(crate) use self::assistant::Assistant;
use self::attention::GemmaAttention;
use self::per_layer::PerLayerInput;
use super::architecture::{Architecture, Block};
use super::sublayers;
use crate::cache::Step;
use crate::error::{Error, Result};
use crate::layers::{Mlp, Moe, Norms, RmsNorm, Weights};
use crate::mlx::ffi;
use crate::ops::AttentionOp;

pub(super) struct Gemma<'a> {
    config: &'a ModelConfig,
    gemma: Gemma4Config,
    /// Of the layers loaded so far, by index, for later ones that read their caches.
    attentions: RefCell<HashMap<usize, Rc<dyn AttentionOp>>>,
}

impl<'a> Gemma<'a> {
    pub(super) fn new(config: &'a ModelConfig, gemma: Gemma4Config) -> Self {
        Self { config, gemma, attentions: RefCell::default() }
    }

    fn attention(
        &self,
        layer: &Weights,
        index: usize,
        config: &AttentionConfig,
    ) -> Result<GemmaAttention> {
        let mut attentions = self.attentions.borrow_mut();
        let on_this_rank = |source| {
            let fault = format!("layer {index} reads the cache of a layer on an earlier rank");
            attentions.get(&source).cloned().ok_or(Error::Split(fault))
        };
        let kv_source = config.kv_source_layer.map(on_this_rank).transpose()?;
        let loaded = GemmaAttention::load(&layer.at("self_attn"), self.norms(), config, kv_source)?;
        attentions.insert(index, Rc::clone(&loaded.attention));
        Ok(loaded)
    }

    fn moe(&self, layer: &Weights, config: &MoeConfig) -> Result<GemmaMoe> {
        let hidden_size = self.config.hidden_size;
        let norm = |name| self.norms().load(&layer.at(name));
        let mut scales = ffi::to_floats(&layer.floats("router.scale", &[hidden_size], None)?)?;
        for scale in &mut scales {
            *scale /= (hidden_size as f32).sqrt();
        }
        Ok(GemmaMoe {
            dense_norm: norm("post_feedforward_layernorm_1")?,
            router_norm: RmsNorm::new(layer, &scales, self.config.norm_eps)?,
            pre_norm: norm("pre_feedforward_layernorm_2")?,
            post_norm: norm("post_feedforward_layernorm_2")?,
            moe: sublayers::moe(layer, "mlp", self.config, config)?,
        })
    }
}

impl Architecture for Gemma<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let LayerConfig {
            mixer: Some(MixerConfig::Attention(attention)),
            feed_forward: Some(FeedForwardConfig::Dense(mlp)),
        } = &self.config.layers[index]
        else {
            unreachable!("a layer of Gemma has attention and an MLP")
        };
        let layer = &weights.layer(index);
        let hidden_size = self.config.hidden_size;
        let per_layer_size = self.gemma.hidden_size_per_layer_input;
        let per_layer = || PerLayerInput::load(&weights.text(), self.config, per_layer_size, index);
        let attention = self.attention(layer, index, attention)?;
        Ok(Box::new(GemmaLayer {
            embed_scale: (index == 0).then(|| embed_scale(layer, hidden_size)).transpose()?,
            moe: self.gemma.moe.map(|moe| self.moe(layer, &moe)).transpose()?,
            per_layer: (per_layer_size > 0).then(per_layer).transpose()?,
            ..GemmaLayer::load(layer, self.norms(), attention, *mlp)?
        }))
    }
}

fn embed_scale(weights: &Weights, hidden_size: usize) -> Result<Array> {
    weights.like_activations(&Array::from_f32((hidden_size as f32).sqrt()))
}

struct GemmaLayer {
    /// Only in layer 0.
    embed_scale: Option<Array>,
    input_layernorm: RmsNorm,
    attention: GemmaAttention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    moe: Option<GemmaMoe>,
    post_feedforward_layernorm: RmsNorm,
    per_layer: Option<PerLayerInput>,
    layer_scalar: Array,
}

impl GemmaLayer {
    /// With none of the optional parts.
    fn load(
        layer: &Weights,
        norms: Norms,
        attention: GemmaAttention,
        mlp: MlpConfig,
    ) -> Result<Self> {
        let norm = |name| norms.load(&layer.at(name));
        Ok(Self {
            embed_scale: None,
            input_layernorm: norm("input_layernorm")?,
            attention,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            pre_feedforward_layernorm: norm("pre_feedforward_layernorm")?,
            mlp: Mlp::load(&layer.at("mlp"), norms.hidden_size, mlp)?,
            moe: None,
            post_feedforward_layernorm: norm("post_feedforward_layernorm")?,
            per_layer: None,
            layer_scalar: layer.like_activations(&layer.floats("layer_scalar", &[1], None)?)?,
        })
    }
}

impl Block for GemmaLayer {
    fn shared_attention(&self) -> Option<Rc<dyn AttentionOp>> {
        Some(Rc::clone(&self.attention.attention))
    }

    fn input_state(&self, hidden: &Array, _: &Step) -> Result<Array> {
        match &self.embed_scale {
            Some(scale) => Ok(hidden.multiply(scale)?),
            None => Ok(hidden.clone()),
        }
    }

    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let mut hidden = self.input_state(hidden, step)?;
        if let Some(per_layer) = &self.per_layer {
            hidden = per_layer.enter(hidden, step)?;
        }
        let attended = self.attention.forward(&self.input_layernorm.forward(&hidden)?, step)?;
        let hidden = hidden.add(self.post_attention_layernorm.forward(&attended)?)?;

        let normed = self.pre_feedforward_layernorm.forward(&hidden)?;
        let mut output = self.mlp.forward_onto(&normed, None)?;
        if let Some(moe) = &self.moe {
            output = moe.forward(&hidden, &output, step)?;
        }
        let hidden = hidden.add(self.post_feedforward_layernorm.forward(&output)?)?;

        let Some(per_layer) = &self.per_layer else {
            return Ok(hidden.multiply(&self.layer_scalar)?);
        };
        let hidden = hidden.add(per_layer.forward(&hidden, step)?)?;
        per_layer.leave(hidden.multiply(&self.layer_scalar)?, step)
    }
}

/// Experts beside the dense MLP.
struct GemmaMoe {
    dense_norm: RmsNorm,
    router_norm: RmsNorm,
    pre_norm: RmsNorm,
    moe: Moe,
    post_norm: RmsNorm,
}

impl GemmaMoe {
    fn forward(&self, hidden: &Array, dense: &Array, step: &Step) -> Result<Array> {
        let top_k = self.moe.router.forward(&self.router_norm.forward(hidden)?, &step.tokens)?;
        let sparse =
            self.moe.experts.forward_onto(&self.pre_norm.forward(hidden)?, &top_k, None)?;
        Ok(self.dense_norm.forward(dense)?.add(self.post_norm.forward(&sparse)?)?)
    }
}
