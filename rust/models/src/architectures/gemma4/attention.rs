//! Gemma 4's attention, whose keys may double as values or come from an earlier layer.

use std::rc::Rc;

use mlx_rs::Array;

use crate::layers::{Attention, AttentionShape, Heads, Linear, RmsNorm, Rope};
use crate::weights::Weights;
use crate::{Result, Step};

/// What all sliding layers have in common, or all full ones.
pub(super) struct Kind {
    /// Counts the heads of all ranks.
    pub(super) shape: AttentionShape,
    pub(super) rope: Rc<Rope>,
    pub(super) keys_are_values: bool,
    pub(super) mutual_images: bool,
}

pub(super) struct GemmaAttention {
    query: Linear,
    query_norm: RmsNorm,
    /// Unset where the cache is an earlier layer's.
    own: Option<KeysAndValues>,
    pub(super) attention: Rc<Attention>,
    output: Linear,
}

struct KeysAndValues {
    key: Linear,
    key_norm: RmsNorm,
    value: Option<Linear>,
    value_norm: RmsNorm,
}

impl GemmaAttention {
    pub(super) fn load(
        weights: &Weights,
        width: usize,
        epsilon: f32,
        kind: &Kind,
        shared: Option<Rc<Attention>>,
    ) -> Result<Self> {
        let ([queries, keys], key_width) =
            (Heads::divide(weights, kind.shape)?, kind.shape.key_width);
        let project =
            |name, heads: &Heads| heads.spread(&weights.at(name), width, key_width, false);
        let norm = |name| RmsNorm::load(&weights.at(name), key_width, epsilon);
        let own = || -> Result<_> {
            Ok(KeysAndValues {
                key: project("k_proj", &keys)?,
                key_norm: norm("k_norm")?,
                value: (!kind.keys_are_values).then(|| project("v_proj", &keys)).transpose()?,
                value_norm: RmsNorm::new(weights, &vec![1.0; key_width], epsilon)?,
            })
        };
        let shape = AttentionShape { heads: queries.count(), kv_heads: keys.count(), ..kind.shape };
        Ok(Self {
            query: project("q_proj", &queries)?,
            query_norm: norm("q_norm")?,
            own: shared.is_none().then(own).transpose()?,
            attention: shared.unwrap_or_else(|| {
                let attention = Attention::new(weights, shape, Some(Rc::clone(&kind.rope)));
                Rc::new(attention.portable(weights, &keys).with_mutual_images(kind.mutual_images))
            }),
            output: queries.join(&weights.at("o_proj"), width, key_width, false)?,
        })
    }

    pub(super) fn forward(&self, input: &Array, step: &mut Step) -> Result<Array> {
        let Some(own) = &self.own else {
            let queries = self.query_norm.forward(&self.query.forward(input)?)?;
            return self.output.forward(&self.attention.reread(&queries, step)?);
        };
        let [queries, keys, values] = match &own.value {
            Some(value) => Linear::forward_all([&self.query, &own.key, value], input)?,
            None => {
                let [queries, keys] = Linear::forward_all([&self.query, &own.key], input)?;
                [queries, keys.clone(), keys]
            }
        };
        let normalised = [
            &self.query_norm.forward(&queries)?,
            &own.key_norm.forward(&keys)?,
            &own.value_norm.forward(&values)?,
        ];
        self.output.forward(&self.attention.forward(normalised, step)?)
    }
}
