//! Grouped-query attention with its projections, split between ranks by head.

use std::rc::Rc;

use exo_checkpoint::{AttentionConfig, OutputGate, QueryScaling};
use mlx_rs::{Array, Dtype};

use super::block_sparse::BlockSparse;
use super::heads::Heads;
use super::linear::{Linear, Split};
use super::mixer::Mixer;
use super::norm::Norms;
use super::qk_norm::QkNorm;
use super::query_scaling::scaled;
use super::weights::Weights;
use crate::cache::Step;
use crate::error::Result;
use crate::load::Slice;
use crate::ops::{
    Activation, ActivationOp, AttentionOp, AttentionShape, AttentionSpec, BidirectionalAttentionOp,
    Rope,
};

pub(crate) struct SelfAttention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    qk_norm: Option<QkNorm>,
    value_scale: Option<Array>,
    query_scaling: Option<QueryScaling>,
    attention: Attention,
    gate: Option<(Linear, Box<dyn ActivationOp>)>,
    o_proj: Linear,
}

enum Attention {
    Dense(Box<dyn AttentionOp>),
    BlockSparse(Box<BlockSparse>),
}

impl SelfAttention {
    pub(crate) fn load(weights: &Weights, norms: Norms, config: &AttentionConfig) -> Result<Self> {
        Self::with_op(weights, norms, config, |spec| weights.ops.attention(weights, spec))
    }

    /// For a decoder that has been retrained as an encoder.
    pub(crate) fn bidirectional(
        weights: &Weights,
        norms: Norms,
        config: &AttentionConfig,
    ) -> Result<Self> {
        Self::with_op(weights, norms, config, |AttentionSpec { shape, rope, .. }| {
            // The weights may be quantised, so this assumes the finest type.
            let op = weights.ops.bidirectional_attention(shape, Dtype::Float32);
            Ok(Box::new(WholeTexts { op, rope }))
        })
    }

    fn with_op(
        weights: &Weights,
        norms: Norms,
        config: &AttentionConfig,
        make_op: impl FnOnce(AttentionSpec) -> Result<Box<dyn AttentionOp>>,
    ) -> Result<Self> {
        assert!(
            !config.k_eq_v && config.kv_source_layer.is_none(),
            "only Gemma's attention has these"
        );
        let shape @ AttentionShape { head_dim, v_head_dim, .. } = config.into();
        let (hidden_size, bias) = (norms.hidden_size, config.qkv_bias);
        let heads @ [q_heads, kv_heads] = &Heads::shard_grouped(weights, shape)?;
        let project = |name, heads: &Heads, head_dim| {
            heads.column_parallel(&weights.at(name), hidden_size, head_dim, bias)
        };
        let half_of_q_proj = |half: usize| {
            let starts = q_heads.part.clone().map(|head| (2 * head + half) * head_dim);
            let split = Split::Gathered(starts.map(|start| start..start + head_dim).collect());
            let whole = [2 * shape.heads * head_dim, hidden_size];
            Linear::load(&weights.at("q_proj"), whole, bias, split)
        };
        let (query_rows, key_rows) = (shape.heads * head_dim, shape.kv_heads * head_dim);
        // `first_row` is where it starts if the three are one matrix.
        let project_qkv = |name, heads: &Heads, head_dim, first_row: usize| {
            let Some(fused) = config.names.qkv else { return project(name, heads, head_dim) };
            let rows = heads.columns(head_dim);
            let split = Split::ColumnParallel(first_row + rows.start..first_row + rows.end);
            let whole = [query_rows + key_rows + shape.kv_heads * v_head_dim, hidden_size];
            Linear::load(&weights.at(fused), whole, bias, split)
        };
        let (q_proj, gate) = match config.output_gate {
            None => (project_qkv("q_proj", q_heads, head_dim, 0)?, None),
            Some(OutputGate::InQuery) => (half_of_q_proj(0)?, Some(half_of_q_proj(1)?)),
            Some(OutputGate::PerHead) => {
                (project("q_proj", q_heads, head_dim)?, Some(project("g_proj", q_heads, 1)?))
            }
        };
        let sinks =
            if weights.has("attention_sink_bias") { "attention_sink_bias" } else { "sinks" };
        let read_sinks =
            || weights.floats(sinks, &[shape.heads], Some(&Slice::new(0, q_heads.part.clone())));
        let spec = AttentionSpec {
            shape: AttentionShape { heads: q_heads.count(), kv_heads: kv_heads.count(), ..shape },
            kv_heads: kv_heads.part.clone(),
            rope: config.rope.map(|rope| weights.rope(rope)).transpose()?,
            sinks: config.sinks.then(read_sinks).transpose()?,
            bidirectional_images: config.bidirectional_images,
        };
        let load_norm =
            |kind| QkNorm::load(weights, kind, config.names.norms, norms, heads, head_dim);
        let scalar = |value| weights.like_activations(&Array::from_f32(value));
        let sigmoid = || weights.ops.activation(weights, Activation::SigmoidGate);
        Ok(Self {
            q_proj,
            k_proj: project_qkv("k_proj", kv_heads, head_dim, query_rows)?,
            v_proj: project_qkv("v_proj", kv_heads, v_head_dim, query_rows + key_rows)?,
            qk_norm: config.qk_norm.map(load_norm).transpose()?,
            query_scaling: config.query_scaling,
            value_scale: config.value_scale.map(scalar).transpose()?,
            attention: match config.block_indexer {
                None => Attention::Dense(make_op(spec)?),
                Some(indexer) => {
                    let sparse = BlockSparse::load(weights, norms, kv_heads, spec, indexer)?;
                    Attention::BlockSparse(Box::new(sparse))
                }
            },
            gate: gate.map(|gate| (gate, sigmoid())),
            o_proj: q_heads.row_parallel(
                &weights.at(config.names.output),
                hidden_size,
                v_head_dim,
                config.output_bias,
            )?,
        })
    }

    /// `[rows, heads * v_head_dim]`.
    fn attend(
        &self,
        input: &Array,
        [queries, keys, values]: [Array; 3],
        step: &mut Step,
    ) -> Result<Array> {
        let [queries, keys] = match &self.qk_norm {
            Some(norm) => norm.forward(&queries, &keys)?,
            None => [queries, keys],
        };
        let values = match &self.value_scale {
            Some(scale) => values.multiply(scale)?,
            None => values,
        };
        let queries = scaled(queries, self.query_scaling, step)?;
        match &self.attention {
            Attention::Dense(op) => op.forward(&queries, Some([&keys, &values]), step),
            Attention::BlockSparse(it) => it.forward(input, [&queries, &keys, &values], step),
        }
    }
}

/// Bidirectional attention in the place of the causal one. It keeps no cache.
struct WholeTexts {
    op: Box<dyn BidirectionalAttentionOp>,
    rope: Option<Rc<Rope>>,
}

impl AttentionOp for WholeTexts {
    fn forward(&self, queries: &Array, new: Option<[&Array; 2]>, step: &mut Step) -> Result<Array> {
        let [keys, values] = new.expect("an encoder's layer has its own keys and values");
        self.op.forward_step([queries, keys, values], step, self.rope.as_deref())
    }
}

impl Mixer for SelfAttention {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let Self { q_proj, k_proj, v_proj, .. } = self;
        let attended = match &self.gate {
            None => {
                self.attend(input, Linear::forward_all([q_proj, k_proj, v_proj], input)?, step)?
            }
            Some((gate, sigmoid)) => {
                let [qkv @ .., gates] = Linear::forward_all([q_proj, k_proj, v_proj, gate], input)?;
                sigmoid.forward(&gates, &self.attend(input, qkv, step)?)?
            }
        };
        self.o_proj.forward_onto(&attended, residual)
    }
}
