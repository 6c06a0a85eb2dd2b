//! Gemma 4's attention, whose keys may double as values or come from an earlier layer.

use std::rc::Rc;

use exo_checkpoint::AttentionConfig;
use mlx_rs::Array;

use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Heads, Linear, Norms, RmsNorm, Weights};
use crate::ops::{AttentionOp, AttentionShape, AttentionSpec};

pub(super) struct GemmaAttention {
    q_proj: Linear,
    q_norm: RmsNorm,
    /// Unset where the cache is an earlier layer's.
    kv: Option<KvProjections>,
    pub(super) attention: Rc<dyn AttentionOp>,
    o_proj: Linear,
}

struct KvProjections {
    k_proj: Linear,
    k_norm: RmsNorm,
    /// Unset where `k_proj` gives the values too.
    v_proj: Option<Linear>,
    v_norm: RmsNorm,
}

impl GemmaAttention {
    /// `kv_source` is the attention of the layer whose cache this one reads, if it has none itself.
    pub(super) fn load(
        weights: &Weights,
        Norms { hidden_size, eps, .. }: Norms,
        config: &AttentionConfig,
        kv_source: Option<Rc<dyn AttentionOp>>,
    ) -> Result<Self> {
        let shape @ AttentionShape { head_dim, .. } = config.into();
        let [q_heads, kv_heads] = Heads::shard_grouped(weights, shape)?;
        let project = |name, heads: &Heads| {
            heads.column_parallel(&weights.at(name), hidden_size, head_dim, false)
        };
        let norm = |name| RmsNorm::load(&weights.at(name), head_dim, eps);
        let q_proj = project("q_proj", &q_heads)?;
        let (kv, attention) = match kv_source {
            Some(attention) => (None, attention),
            None => {
                let kv = KvProjections {
                    k_proj: project("k_proj", &kv_heads)?,
                    k_norm: norm("k_norm")?,
                    v_proj: (!config.k_eq_v).then(|| project("v_proj", &kv_heads)).transpose()?,
                    v_norm: RmsNorm::unweighted(weights, head_dim, eps)?,
                };
                let spec = AttentionSpec {
                    shape: AttentionShape {
                        heads: q_heads.count(),
                        kv_heads: kv_heads.count(),
                        ..shape
                    },
                    kv_heads: kv_heads.part,
                    rope: config.rope.map(|rope| weights.rope(rope)).transpose()?,
                    sinks: None,
                    bidirectional_images: config.bidirectional_images,
                };
                (Some(kv), weights.ops.attention(weights, spec)?.into())
            }
        };
        Ok(Self {
            q_proj,
            q_norm: norm("q_norm")?,
            kv,
            attention,
            o_proj: q_heads.row_parallel(&weights.at("o_proj"), hidden_size, head_dim, false)?,
        })
    }

    pub(super) fn forward(&self, input: &Array, step: &mut Step) -> Result<Array> {
        let Some(kv) = &self.kv else {
            let queries = self.q_norm.forward(&self.q_proj.forward(input)?)?;
            return self.o_proj.forward(&self.attention.forward(&queries, None, step)?);
        };
        let [queries, keys, values] = match &kv.v_proj {
            Some(v_proj) => Linear::forward_all([&self.q_proj, &kv.k_proj, v_proj], input)?,
            None => {
                let [queries, keys] = Linear::forward_all([&self.q_proj, &kv.k_proj], input)?;
                [queries, keys.clone(), keys]
            }
        };
        let queries = self.q_norm.forward(&queries)?;
        let keys = kv.k_norm.forward(&keys)?;
        let values = kv.v_norm.forward(&values)?;
        self.o_proj.forward(&self.attention.forward(&queries, Some([&keys, &values]), step)?)
    }
}
