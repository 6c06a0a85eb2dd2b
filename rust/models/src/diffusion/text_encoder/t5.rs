//! T5 v1.1's encoder. Padding is attended to like any token, as it was when FLUX.1 was trained.

use exo_checkpoint::diffusion::T5Config;
use exo_checkpoint::{Activation, MlpConfig};
use mlx_rs::Array;

use super::layer::{Layer, Norm, Pass, TokenTable, evaluated, feed_forward, rms_norm};
use crate::error::Result;
use crate::layers::{Linear, Mlp, Weights};
use crate::mlx::ffi;
use crate::ops::{AttentionShape, Ops};

pub(super) struct T5 {
    pub(super) tokens: TokenTable,
    /// `[buckets, heads]`. The first layer's serves them all.
    position_bias: TokenTable,
    layers: Vec<Layer>,
    final_norm: Norm,
    config: T5Config,
}

impl T5 {
    pub(super) fn load(root: &Weights, config: &T5Config) -> Result<Self> {
        let T5Config { hidden_size, num_buckets, num_heads, norm_eps, .. } = *config;
        let blocks = root.at("encoder.block");
        let position_bias = blocks.at("0.layer.0.SelfAttention.relative_attention_bias");
        let layers = (0..config.num_layers).map(|index| layer(&blocks.at(index), config));
        Ok(Self {
            tokens: TokenTable::load(&root.at("shared"), config.vocab_size, hidden_size)?,
            position_bias: TokenTable::load(&position_bias, num_buckets, num_heads)?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: rms_norm(&root.at("encoder.final_layer_norm"), hidden_size, norm_eps)?,
            config: *config,
        })
    }

    pub(super) fn start(&self, ops: &dyn Ops, ids: &[u32]) -> Result<Pass> {
        let heads = AttentionShape::new(self.config.num_heads, self.config.head_dim);
        let shape = AttentionShape { scale: 1.0, ..heads };
        let attention = ops.biased_attention(shape, self.bias(ids.len())?);
        Ok(Pass::new(self.tokens.forward(ids)?, attention, None))
    }

    /// `[1, heads, queries, keys]`.
    fn bias(&self, tokens: usize) -> Result<Array> {
        let config = &self.config;
        let by_distance: Vec<_> = (0..tokens).map(|distance| bucket(config, distance)).collect();
        let mut buckets = Vec::with_capacity(tokens * tokens);
        for query in 0..tokens {
            buckets.extend((0..tokens).map(|key| {
                let direction = if key > query { config.num_buckets / 2 } else { 0 };
                (direction + by_distance[query.abs_diff(key)]) as u32
            }));
        }
        let buckets = Array::from_slice(&buckets, &ffi::dims([tokens, tokens]));
        let by_head = self.position_bias.first(config.num_buckets)?.transpose()?;
        evaluated(by_head.take_axis(buckets, 1)?.expand_dims(0)?.contiguous()?)
    }

    pub(super) fn advance(&self, pass: &mut Pass) -> Result<Option<Array>> {
        pass.advance(&self.layers, None)?;
        if pass.layers_done < self.layers.len() {
            return Ok(None);
        }
        evaluated((self.final_norm)(&pass.hidden)?).map(Some)
    }
}

/// Among those of one direction. Half of them hold one distance each, and the rest grow
/// geometrically up to `max_distance`.
fn bucket(config: &T5Config, distance: usize) -> usize {
    let count = config.num_buckets / 2;
    let exact = count / 2;
    if distance < exact {
        return distance;
    }
    // In base 2, so that a power of two falls exactly on its bucket's edge.
    let octaves = |distance: usize| (distance as f64 / exact as f64).log2();
    let share = octaves(distance) / octaves(config.max_distance);
    (exact + (share * (count - exact) as f64) as usize).min(count - 1)
}

fn layer(block: &Weights, config: &T5Config) -> Result<Layer> {
    let T5Config { hidden_size, intermediate_size, norm_eps, .. } = *config;
    let all_heads = config.num_heads * config.head_dim;
    let [first, second] = [0, 1].map(|index| block.at("layer").at(index));
    let linear = |name, shape| Linear::replicated(&first.at("SelfAttention").at(name), shape);
    let project = |name| linear(name, [all_heads, hidden_size]);
    let mlp = MlpConfig { intermediate_size, bias: false, activation: Activation::GeGlu };
    let names = ["wi_0", "wi_1", "wo"];
    Ok(Layer {
        attention_norm: rms_norm(&first.at("layer_norm"), hidden_size, norm_eps)?,
        qkv_proj: [project("q")?, project("k")?, project("v")?],
        qk_norm: None,
        o_proj: linear("o", [hidden_size, all_heads])?,
        mlp_norm: rms_norm(&second.at("layer_norm"), hidden_size, norm_eps)?,
        mlp: feed_forward(Mlp::named(&second.at("DenseReluDense"), names, hidden_size, mlp)?),
    })
}
