//! Grouped-query attention with its projections, split between ranks by head.

use std::rc::Rc;

use exo_kernels::Gate;
use mlx_rs::Array;

use super::qk_norm::QkNorms;
use super::{Activation, Attention, AttentionShape, Heads, Linear, Mixer, QkNorm, Rope, Split};
use crate::weights::{Slice, Weights};
use crate::{Result, Step};

/// Where the logits come from whose sigmoid multiplies the heads' output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OutputGate {
    /// One for each value, after each head's query in `q_proj`.
    InQuery,
    /// One for each head, from `g_proj`.
    PerHead,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct AttentionOptions {
    /// Of the queries, keys and values.
    pub(crate) bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) norm: Option<QkNorm>,
    pub(crate) gate: Option<OutputGate>,
    /// Whether each head has a logit that takes part in the softmax but has no value.
    pub(crate) sinks: bool,
}

pub(crate) struct SelfAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    norms: Option<QkNorms>,
    attention: Attention,
    gate: Option<(Linear, Activation)>,
    output: Linear,
}

impl SelfAttention {
    /// `shape` counts the heads of all ranks.
    pub(crate) fn with(
        weights: &Weights,
        width: usize,
        shape: AttentionShape,
        rope: Option<Rc<Rope>>,
        options: AttentionOptions,
    ) -> Result<Self> {
        let AttentionShape { key_width, value_width, .. } = shape;
        let AttentionOptions { bias, output_bias, .. } = options;
        let heads @ [queries, keys] = &Heads::divide(weights, shape)?;
        let spread =
            |heads: &Heads, name, per_head| heads.spread(&weights.at(name), width, per_head, bias);
        let half_of_query = |half: usize| {
            let starts = queries.part.clone().map(|head| (2 * head + half) * key_width);
            let rows = Split::Rows(starts.map(|start| start..start + key_width).collect());
            Linear::load(&weights.at("q_proj"), [2 * shape.heads * key_width, width], bias, rows)
        };
        let (query, gate) = match options.gate {
            None => (spread(queries, "q_proj", key_width)?, None),
            Some(OutputGate::InQuery) => (half_of_query(0)?, Some(half_of_query(1)?)),
            Some(OutputGate::PerHead) => {
                (spread(queries, "q_proj", key_width)?, Some(spread(queries, "g_proj", 1)?))
            }
        };
        let own = AttentionShape { heads: queries.count(), kv_heads: keys.count(), ..shape };
        let mut attention = Attention::new(weights, own, rope).portable(weights, keys);
        if options.sinks {
            let slice = Slice::new(0, queries.columns(1));
            let sinks = weights.floats("sinks", &[shape.heads], Some(&slice))?;
            attention = attention.with_sinks(weights, &sinks)?;
        }
        Ok(Self {
            query,
            key: spread(keys, "k_proj", key_width)?,
            value: spread(keys, "v_proj", value_width)?,
            norms: options
                .norm
                .map(|kind| QkNorms::load(weights, kind, heads, key_width))
                .transpose()?,
            attention,
            gate: gate.map(|gate| (gate, Activation::new(weights, Gate::Sigmoid))),
            output: queries.join(&weights.at("o_proj"), width, value_width, output_bias)?,
        })
    }

    fn attend(
        &self,
        [mut queries, mut keys, values]: [Array; 3],
        step: &mut Step,
    ) -> Result<Array> {
        if let Some(norms) = &self.norms {
            [queries, keys] = norms.forward([&queries, &keys])?;
        }
        self.attention.forward([&queries, &keys, &values], step)
    }
}

impl Mixer for SelfAttention {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let Self { query, key, value, .. } = self;
        let attended = match &self.gate {
            None => self.attend(Linear::forward_all([query, key, value], input)?, step)?,
            Some((gate, sigmoid)) => {
                let [projected @ .., gates] =
                    Linear::forward_all([query, key, value, gate], input)?;
                sigmoid.apply(&gates, &self.attend(projected, step)?)?
            }
        };
        self.output.forward_onto(&attended, residual)
    }
}
