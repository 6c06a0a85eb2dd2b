//! Grouped-query attention with its four projections, split between ranks by key head.

use std::rc::Rc;

use mlx_rs::Array;

use super::{Attention, AttentionShape, Linear, Rope, Split};
use crate::weights::Weights;
use crate::{Error, Result, Step};

pub(crate) struct SelfAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    attention: Attention,
    output: Linear,
}

impl SelfAttention {
    /// `shape` counts the heads of all ranks.
    pub(crate) fn load(
        weights: &Weights,
        width: usize,
        shape: AttentionShape,
        bias: bool,
        rope: Option<Rc<Rope>>,
    ) -> Result<Self> {
        let AttentionShape { heads, kv_heads, key_width, value_width, .. } = shape;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Config(format!(
                "{heads} attention heads cannot share {kv_heads} key heads"
            )));
        }
        let (part, group) = (weights.part(kv_heads, "key heads")?, heads / kv_heads);
        let columns = |per_head: usize| part.start * per_head..part.end * per_head;
        let project = |name, per_head| {
            Linear::load(
                &weights.at(name),
                [kv_heads * per_head, width],
                bias,
                Split::Outputs(columns(per_head)),
            )
        };
        Ok(Self {
            query: project("q_proj", group * key_width)?,
            key: project("k_proj", key_width)?,
            value: project("v_proj", value_width)?,
            attention: Attention::new(
                weights,
                AttentionShape { heads: part.len() * group, kv_heads: part.len(), ..shape },
                rope,
            ),
            output: Linear::load(
                &weights.at("o_proj"),
                [width, heads * value_width],
                bias,
                Split::Inputs(columns(group * value_width)),
            )?,
        })
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let projected = Linear::forward_all([&self.query, &self.key, &self.value], input)?;
        self.output.forward_onto(&self.attention.forward(projected.each_ref(), step)?, residual)
    }
}
