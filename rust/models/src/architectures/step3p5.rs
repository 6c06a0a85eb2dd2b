//! Step 3.5: sliding layers with more heads than the full ones, a gate on each head, and
//! rotation and activation limits that are set layer by layer.

use std::cell::RefCell;
use std::rc::Rc;

use serde_json::{Value, json};

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::config::Config;
use crate::layers::{
    AttentionOptions, AttentionShape, Experts, FeedForward, Gate, Mlp, MlpShape, OutputGate,
    QkNorm, Rope, Router, Routing, Score, SelfAttention,
};
use crate::weights::Weights;
use crate::{Error, Result};

struct Step3p5 {
    norms: Norms,
    /// Whether the tensors have the publisher's names, and its norm weights, which are less one.
    as_published: bool,
    /// Unset means all but the first.
    sparse_layers: Option<Vec<usize>>,
    /// Those made so far, by their settings.
    ropes: RefCell<Vec<(Value, Rc<Rope>)>>,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("moe_router_activation", "sigmoid")?;
    let as_published = weights.loader.checkpoint.names().any(|name| name.contains(".moe."));
    let offset = if as_published { 1.0 } else { 0.0 };
    Ok(Box::new(Step3p5 {
        norms: Norms { offset, ..Norms::new(config, 1e-5)? },
        as_published,
        sparse_layers: sparse_layers(config)?,
        ropes: RefCell::default(),
    }))
}

/// A list, or its numbers in one string.
fn sparse_layers(config: Config) -> Result<Option<Vec<usize>>> {
    const KEY: &str = "moe_layers_enum";
    let Some(text) = config.0[KEY].as_str() else { return config.optional(KEY) };
    let numbers = text.split(',').map(|number| number.trim().parse()).collect::<Result<_, _>>();
    numbers.map(Some).map_err(|error| Error::Config(format!("{KEY}: {error}")))
}

impl Step3p5 {
    fn rope(&self, config: Config, index: usize, slides: bool, width: usize) -> Result<Rc<Rope>> {
        let kind = if slides { "sliding_attention" } else { "full_attention" };
        let scaled_kinds: Vec<String> = config.or("yarn_only_types", Vec::new())?;
        let is_scaled = scaled_kinds.is_empty() || scaled_kinds.iter().any(|scaled| scaled == kind);
        let settings = json!({
            "rope_theta": config.of_layer::<f64>("rope_theta", index)?,
            "partial_rotary_factor": config.of_layer::<f64>("partial_rotary_factors", index)?,
            "rope_scaling": is_scaled.then_some(&config.0[config.first_of(["rope_scaling", "rope_parameters"])]),
        });
        let ropes = &mut *self.ropes.borrow_mut();
        if let Some((_, rope)) = ropes.iter().find(|(known, _)| *known == settings) {
            return Ok(Rc::clone(rope));
        }
        let rope = Rc::new(Rope::partial(Config(&settings), width, 1.0)?);
        ropes.push((settings, Rc::clone(&rope)));
        Ok(rope)
    }

    fn attention(&self, weights: &Weights, index: usize) -> Result<SelfAttention> {
        let (config, Norms { width, epsilon, offset }) = (weights.config(), self.norms);
        let slides = decoder::slides(config, index)?.unwrap_or(index.is_multiple_of(2));
        let counts = config.section("attention_other_setting").filter(|_| slides).unwrap_or(config);
        let (heads, kv_heads) =
            (counts.size("num_attention_heads")?, counts.size("num_attention_groups")?);
        let shape = AttentionShape::new(heads, kv_heads, config.size("head_dim")?)
            .sliding(config, slides)?;
        let options = AttentionOptions {
            norm: Some(QkNorm::PerHead { epsilon, offset }),
            gate: config.or("use_head_wise_attn_gate", true)?.then_some(OutputGate::PerHead),
            ..Default::default()
        };
        let rope = self.rope(config, index, slides, shape.key_width)?;
        SelfAttention::with(weights, width, shape, Some(rope), options)
    }

    fn feed_forward(&self, layer: &Weights, index: usize) -> Result<FeedForward> {
        let (config, width) = (layer.config(), self.norms.width);
        let shape = |inner, limits| -> Result<_> {
            let limit = config
                .of_layer::<Option<f32>>(limits, index)?
                .flatten()
                .filter(|limit| *limit > 0.0);
            let gate = limit.map_or(Gate::Silu, |limit| Gate::CappedSilu { limit });
            Ok(MlpShape { gate, ..MlpShape::new(width, config.size(inner)?) })
        };
        if !self.sparse_layers.as_ref().map_or(index > 0, |layers| layers.contains(&index)) {
            return FeedForward::dense(
                &layer.at("mlp"),
                shape("intermediate_size", "swiglu_limits_shared")?,
            );
        }
        let [routed, router, shared] = match self.as_published {
            true => ["moe", "moe", "share_expert"],
            false => ["mlp", "mlp.gate", "mlp.share_expert"],
        }
        .map(|name| layer.at(name));
        let routing = Routing {
            normalize: config.or("norm_expert_weight", true)?,
            scale: config.or("moe_router_scaling_factor", 3.0)?,
            ..Routing::new(
                config.size("moe_num_experts")?,
                config.size("moe_top_k")?,
                Score::Sigmoid,
            )
        };
        let router = Router::load(&router.at("gate"), width, routing)?
            .with_correction(&router, "router_bias")?
            .in_float32();
        let shared_inner = config.first_of(["share_expert_dim", "share_expert_dims"]);
        let shared = Mlp::with(&shared, shape(shared_inner, "swiglu_limits_shared")?)?;
        let experts = Experts::load(
            &routed,
            routing.experts,
            shape("moe_intermediate_size", "swiglu_limits")?,
        )?;
        Ok(FeedForward::sparse(router, experts.with_shared(shared, None)))
    }
}

impl Architecture for Step3p5 {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let weights = weights.layer(index);
        let attention = self.attention(&weights.at("self_attn"), index)?;
        decoder::layer(&weights, self.norms, attention, self.feed_forward(&weights, index)?)
    }
}
