//! Gemma 4: sliding and full layers of different shapes, with a norm on each side of everything.

mod attention;
mod per_layer;

use std::cell::RefCell;
use std::rc::Rc;

use mlx_rs::Array;
use serde_json::{Value, json};

use self::attention::{GemmaAttention, Kind};
use self::per_layer::PerLayerInput;
use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::config::Config;
use crate::layers::{
    Attention, AttentionShape, Experts, Gate, Mlp, MlpShape, RmsNorm, Rope, Router, Routing, Score,
};
use crate::weights::Weights;
use crate::{Error, Result, Step, ffi};

struct Gemma {
    norms: Norms,
    inner: usize,
    /// For each layer. As a number, it indexes `kinds` and `latest`.
    is_full: Vec<bool>,
    kinds: [Kind; 2],
    /// From here on, a layer reads the cache of the last earlier one of its kind.
    first_sharing: usize,
    /// Of the layers loaded so far.
    latest: RefCell<[Option<Rc<Attention>>; 2]>,
    sharing_doubles_inner: bool,
    per_layer_width: usize,
    /// With the experts' inner width.
    experts: Option<(Routing, usize)>,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("hidden_activation", "gelu_pytorch_tanh")?;
    if config.0["use_bidirectional_attention"] == "all" {
        return Err(Error::Config("use_bidirectional_attention \"all\" is not supported".into()));
    }
    let is_full = full_layers(config)?;
    let first_sharing = is_full.len().saturating_sub(config.or("num_kv_shared_layers", 0)?);
    let (owners, sharers) = is_full.split_at(first_sharing);
    if !sharers.iter().all(|kind| owners.contains(kind)) {
        return Err(Error::Config("num_kv_shared_layers leaves a layer no cache to share".into()));
    }
    let experts = || -> Result<_> {
        let (count, chosen) = (config.size("num_experts")?, config.size("top_k_experts")?);
        let inner =
            config.size(config.first_of(["moe_intermediate_size", "expert_intermediate_size"]))?;
        Ok((Routing::new(count, chosen, Score::Softmax), inner))
    };
    Ok(Box::new(Gemma {
        norms: Norms::new(config, 1e-6)?,
        inner: config.size("intermediate_size")?,
        is_full,
        kinds: [kind(config, false)?, kind(config, true)?],
        first_sharing,
        latest: RefCell::default(),
        sharing_doubles_inner: config.or("use_double_wide_mlp", false)?,
        per_layer_width: config.or::<u16>("hidden_size_per_layer_input", 256)?.into(),
        experts: config.or("enable_moe_block", false)?.then(experts).transpose()?,
    }))
}

fn full_layers(config: Config) -> Result<Vec<bool>> {
    let missing = || Error::Config("layer_types is missing".into());
    let is_full = |index| Ok(!decoder::slides(config, index)?.ok_or_else(missing)?);
    (0..config.size("num_hidden_layers")?).map(is_full).collect()
}

fn kind(config: Config, is_full: bool) -> Result<Kind> {
    let keys_are_values = is_full && config.or("attention_k_eq_v", false)?;
    let mut kv_heads =
        config.optional_size("num_global_key_value_heads")?.filter(|_| keys_are_values);
    let (name, width, rope) = if is_full {
        // Newer files give the full layers' sizes here, once for each of them.
        let listed = config.0["per_layer_config"].as_object().and_then(|all| all.values().next());
        let listed = Config(listed.unwrap_or(&Value::Null));
        kv_heads = listed.optional_size("num_key_value_heads")?.or(kv_heads);
        let width = listed.optional_size("head_dim")?.or(config.optional_size("global_head_dim")?);
        let rope =
            json!({"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25});
        ("full_attention", width.unwrap_or(512), rope)
    } else {
        ("sliding_attention", config.size("head_dim")?, json!({}))
    };
    let given: Option<&Value> = config.0["rope_parameters"].get(name);
    let rope = json!({"rope_parameters": given.unwrap_or(&rope)});
    Ok(Kind {
        shape: AttentionShape {
            heads: config.size("num_attention_heads")?,
            kv_heads: kv_heads.unwrap_or(config.size("num_key_value_heads")?),
            key_width: width,
            value_width: width,
            scale: 1.0,
            window: (!is_full).then(|| config.size("sliding_window")).transpose()?,
        },
        rope: Rc::new(Rope::new(Config(&rope), width, false)?),
        keys_are_values,
        mutual_images: !is_full && config.0["use_bidirectional_attention"] == "vision",
    })
}

fn constant(weights: &Weights, value: f32) -> Result<Array> {
    weights.like_activations(&Array::from_f32(value))
}

impl Gemma {
    fn attention(&self, weights: &Weights, index: usize) -> Result<GemmaAttention> {
        let kind = usize::from(self.is_full[index]);
        let latest = &mut self.latest.borrow_mut()[kind];
        let apart =
            || Error::Split(format!("layer {index} reads the cache of a layer on an earlier rank"));
        let shared = (index >= self.first_sharing).then(|| latest.clone().ok_or_else(apart));
        let (weights, kind) = (weights.at("self_attn"), &self.kinds[kind]);
        let loaded = GemmaAttention::load(
            &weights,
            self.norms.width,
            self.norms.epsilon,
            kind,
            shared.transpose()?,
        )?;
        *latest = Some(Rc::clone(&loaded.attention));
        Ok(loaded)
    }

    fn mixture(&self, weights: &Weights, routing: Routing, inner: usize) -> Result<Mixture> {
        let (width, router) = (self.norms.width, weights.at("router"));
        let norm = |name| self.norms.load(&weights.at(name));
        let mut scales = ffi::to_floats(&router.floats("scale", &[width], None)?)?;
        scales.iter_mut().for_each(|scale| *scale /= (width as f32).sqrt());
        Ok(Mixture {
            dense_norm: norm("post_feedforward_layernorm_1")?,
            router_norm: RmsNorm::new(weights, &scales, self.norms.epsilon)?,
            router: Router::load(&router.at("proj"), width, routing)?
                .with_expert_scales(&router, "per_expert_scale")?,
            norms: [norm("pre_feedforward_layernorm_2")?, norm("post_feedforward_layernorm_2")?],
            experts: Experts::load(weights, routing.experts, self.mlp_shape(inner))?,
        })
    }

    fn mlp_shape(&self, inner: usize) -> MlpShape {
        MlpShape { gate: Gate::Gelu, ..MlpShape::new(self.norms.width, inner) }
    }
}

impl Architecture for Gemma {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let model = weights.text();
        let weights = &model.layer(index);
        let norm = |name| self.norms.load(&weights.at(name));
        let doubled = self.sharing_doubles_inner && index >= self.first_sharing;
        let inner = if doubled { 2 * self.inner } else { self.inner };
        let mixture = self.experts.map(|(routing, inner)| self.mixture(weights, routing, inner));
        Ok(Box::new(Layer {
            embedding_scale: (index == 0)
                .then(|| constant(weights, (self.norms.width as f32).sqrt()))
                .transpose()?,
            attention_norms: [norm("input_layernorm")?, norm("post_attention_layernorm")?],
            attention: self.attention(weights, index)?,
            mlp_norms: [norm("pre_feedforward_layernorm")?, norm("post_feedforward_layernorm")?],
            mlp: Mlp::with(&weights.at("mlp"), self.mlp_shape(inner))?,
            mixture: mixture.transpose()?,
            per_layer: (self.per_layer_width > 0)
                .then(|| PerLayerInput::load(self, &model, index))
                .transpose()?,
            scale: weights.like_activations(&weights.floats("layer_scalar", &[1], None)?)?,
        }))
    }
}

struct Layer {
    embedding_scale: Option<Array>,
    /// Before and after, as in each such pair.
    attention_norms: [RmsNorm; 2],
    attention: GemmaAttention,
    mlp_norms: [RmsNorm; 2],
    mlp: Mlp,
    mixture: Option<Mixture>,
    per_layer: Option<PerLayerInput>,
    scale: Array,
}

/// Experts beside the dense layer.
struct Mixture {
    dense_norm: RmsNorm,
    router_norm: RmsNorm,
    router: Router,
    norms: [RmsNorm; 2],
    experts: Experts,
}

impl Block for Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let mut hidden = match &self.embedding_scale {
            Some(scale) => hidden.multiply(scale)?,
            None => hidden.clone(),
        };
        if let Some(per_layer) = &self.per_layer {
            hidden = per_layer.enter(hidden, step)?;
        }
        let [before, after] = &self.attention_norms;
        let attended = self.attention.forward(&before.forward(&hidden)?, step)?;
        let hidden = hidden.add(after.forward(&attended)?)?;

        let [before, after] = &self.mlp_norms;
        let mut output = self.mlp.forward_onto(&before.forward(&hidden)?, None)?;
        if let Some(mixture) = &self.mixture {
            output = mixture.forward(&hidden, &output)?;
        }
        let hidden = hidden.add(after.forward(&output)?)?;

        let Some(per_layer) = &self.per_layer else { return Ok(hidden.multiply(&self.scale)?) };
        per_layer.leave(hidden.add(per_layer.forward(&hidden, step)?)?.multiply(&self.scale)?, step)
    }
}

impl Mixture {
    fn forward(&self, hidden: &Array, dense: &Array) -> Result<Array> {
        let [before, after] = &self.norms;
        let choices = self.router.choose(&self.router_norm.forward(hidden)?)?;
        let sparse = self.experts.forward_onto(&before.forward(hidden)?, &choices, None)?;
        Ok(self.dense_norm.forward(dense)?.add(after.forward(&sparse)?)?)
    }
}
