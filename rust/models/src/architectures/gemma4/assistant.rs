//! Gemma 4's assistant: a head that has no cache. For every draft token it reads the model's, from
//! the position of the model's last token.

use std::rc::Rc;

use exo_checkpoint::{AssistantConfig, AssistantLayer, AttentionConfig, ModelConfig};
use mlx_rs::{Array, ops};

use super::attention::GemmaAttention;
use super::centroids::CentroidFilter;
use super::{GemmaLayer, embed_scale};
use crate::architectures::architecture::{Block, Head};
use crate::architectures::draft_layer::{DraftLayer, Prediction};
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, Linear, Norms, RmsNorm, Weights};
use crate::load::StoredMatrix;
use crate::mlx::ffi::dim;
use crate::ops::AttentionOp;

pub(crate) struct Assistant {
    embed_scale: Array,
    pre_projection: Linear,
    layers: Vec<GemmaLayer>,
    norm: RmsNorm,
    post_projection: Linear,
    output: Output,
}

enum Output {
    Whole(Linear),
    Filtered(CentroidFilter),
}

impl Assistant {
    /// `attention_of` gives the attention of one of the model's layers.
    pub(crate) fn load(
        weights: &Weights,
        config: &AssistantConfig,
        model: &ModelConfig,
        attention_of: impl Fn(usize) -> Rc<dyn AttentionOp>,
    ) -> Result<Self> {
        let (width, model_width) = (config.hidden_size, model.hidden_size);
        let norms = Norms { hidden_size: width, eps: config.norm_eps, offset: 0.0 };
        let mut layers = Vec::new();
        for (index, own) in config.layers.iter().enumerate() {
            let layer = weights.at("model.layers").at(index);
            let source = FewerHeads::around(attention_of(own.source_layer), own);
            let heads = AttentionConfig { num_heads: own.num_heads, ..own.source };
            let attention =
                GemmaAttention::load(&layer.at("self_attn"), norms, &heads, Some(source))?;
            layers.push(GemmaLayer::load(&layer, norms, attention, own.mlp)?);
        }
        let is_tied = !StoredMatrix::exists(&weights.at("lm_head"));
        let table = weights.at(if is_tied { "model.embed_tokens" } else { "lm_head" });
        let table = Embedding::load(&table, model.vocab_size, width)?;
        let output = match config.centroids {
            Some(centroids) => {
                let (weights, shape) = (weights.at("masked_embedding"), [model.vocab_size, width]);
                Output::Filtered(CentroidFilter::load(&weights, centroids, table, shape)?)
            }
            None => Output::Whole(table.tied()),
        };
        let project = |name, shape| Linear::replicated(&weights.at(name), shape);
        Ok(Self {
            embed_scale: embed_scale(weights, model_width)?,
            pre_projection: project("pre_projection", [width, 2 * model_width])?,
            layers,
            norm: norms.load(&weights.at("model.norm"))?,
            post_projection: project("post_projection", [model_width, width])?,
            output,
        })
    }
}

impl DraftLayer for Assistant {
    fn attend(&self, embedded: &Array, states: &Array, step: &mut Step) -> Result<Array> {
        let both = ops::concatenate(&[&embedded.multiply(&self.embed_scale)?, states], 1)?;
        let mut hidden = self.pre_projection.forward(&both)?;
        for layer in &self.layers {
            hidden = layer.forward(&hidden, step)?;
        }
        Ok(hidden)
    }

    fn predict(&self, attended: &Array, _: &Head, _: &Step) -> Result<Prediction> {
        let normed = self.norm.forward(attended)?;
        let logits = match &self.output {
            Output::Whole(lm_head) => lm_head.forward(&normed)?,
            Output::Filtered(filter) => filter.logits(&normed)?,
        };
        Ok(Prediction { logits, states: self.post_projection.forward(&normed)? })
    }
}

/// Lets fewer query heads use the model's attention, by repeating some for each KV head.
struct FewerHeads {
    source: Rc<dyn AttentionOp>,
    head_dim: i32,
    /// For each of the source's heads, one of ours.
    spread: Array,
    /// For each of ours, one of the source's.
    pick: Array,
}

impl FewerHeads {
    fn around(source: Rc<dyn AttentionOp>, layer: &AssistantLayer) -> Rc<dyn AttentionOp> {
        let AttentionConfig { num_heads, num_kv_heads, head_dim, .. } = layer.source;
        if layer.num_heads == num_heads {
            return source;
        }
        let [ours, theirs] = [layer.num_heads, num_heads].map(|heads| heads / num_kv_heads);
        // From heads in groups of `from` to those in groups of `to`.
        let regroup = |from: usize, to: usize| {
            let head = |index: usize| (index / to * from + (index % to).min(from - 1)) as u32;
            let heads: Vec<_> = (0..num_kv_heads * to).map(head).collect();
            Array::from_slice(&heads, &[dim(heads.len())])
        };
        let (spread, pick) = (regroup(ours, theirs), regroup(theirs, ours));
        Rc::new(Self { source, head_dim: dim(head_dim), spread, pick })
    }

    fn take(&self, input: &Array, heads: &Array) -> Result<Array> {
        let rows = input.dim(0);
        Ok(input.reshape(&[rows, -1, self.head_dim])?.take_axis(heads, 1)?.reshape(&[rows, -1])?)
    }
}

impl AttentionOp for FewerHeads {
    fn forward(&self, queries: &Array, new: Option<[&Array; 2]>, step: &mut Step) -> Result<Array> {
        let attended = self.source.forward(&self.take(queries, &self.spread)?, new, step)?;
        self.take(&attended, &self.pick)
    }
}
