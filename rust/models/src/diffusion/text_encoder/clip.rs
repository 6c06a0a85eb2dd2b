//! CLIP's text model, which sums a prompt up in one vector.

use exo_checkpoint::diffusion::ClipConfig;
use mlx_rs::Array;

use super::layer::{FeedForward, Layer, Norm, Pass, TokenTable, causal_mask, evaluated};
use crate::error::Result;
use crate::layers::{LayerNorm, Linear, Split, Weights};
use crate::mlx::ffi;
use crate::ops::{Activation, AttentionShape, Ops};

/// Quick GELU is `x * sigmoid(QUICK_GELU_SLOPE * x)`.
const QUICK_GELU_SLOPE: f32 = 1.702;

pub(super) struct Clip {
    pub(super) tokens: TokenTable,
    positions: TokenTable,
    layers: Vec<Layer>,
    final_norm: Norm,
    config: ClipConfig,
}

impl Clip {
    pub(super) fn load(root: &Weights, config: &ClipConfig) -> Result<Self> {
        let model = root.at("text_model");
        let table = |name, rows| {
            TokenTable::load(&model.at("embeddings").at(name), rows, config.hidden_size)
        };
        let layers = model.at("encoder.layers");
        let layers = (0..config.num_layers).map(|index| layer(&layers.at(index), config));
        Ok(Self {
            tokens: table("token_embedding", config.vocab_size)?,
            positions: table("position_embedding", config.max_positions)?,
            layers: layers.collect::<Result<_>>()?,
            final_norm: layer_norm(&model.at("final_layer_norm"), config)?,
            config: *config,
        })
    }

    /// The vector is the state at the first end token, which has the highest id. Attention is
    /// causal, so the tokens after it are left out.
    pub(super) fn start(&self, ops: &dyn Ops, ids: &[u32]) -> Result<Pass> {
        let ClipConfig { hidden_size, num_heads, max_positions, .. } = self.config;
        assert!(ids.len() <= max_positions);
        let highest = ids.iter().max();
        let count = 1 + ids.iter().position(|id| Some(id) == highest).expect("CLIP has tokens");
        let hidden = self.tokens.forward(&ids[..count])?.add(self.positions.first(count)?)?;
        let mask = causal_mask(count, count, hidden.dtype())?;
        let shape = AttentionShape::new(num_heads, hidden_size / num_heads);
        Ok(Pass::new(hidden, ops.biased_attention(shape, mask), None))
    }

    /// The last call gives `[1, hidden_size]`.
    pub(super) fn advance(&self, pass: &mut Pass) -> Result<Option<Array>> {
        pass.advance(&self.layers, None)?;
        if pass.layers_done < self.layers.len() {
            return Ok(None);
        }
        let [count, _] = ffi::matrix_shape(&pass.hidden);
        let last = ffi::narrow(&pass.hidden, 0, count - 1..count)?;
        evaluated((self.final_norm)(&last)?).map(Some)
    }
}

fn layer_norm(weights: &Weights, config: &ClipConfig) -> Result<Norm> {
    let norm = LayerNorm::load(weights, config.hidden_size, config.norm_eps)?;
    Ok(Box::new(move |input| norm.forward(input)))
}

fn layer(weights: &Weights, config: &ClipConfig) -> Result<Layer> {
    let shape = [config.hidden_size; 2];
    let project =
        |name| Linear::load(&weights.at("self_attn").at(name), shape, true, Split::Replicated);
    Ok(Layer {
        attention_norm: layer_norm(&weights.at("layer_norm1"), config)?,
        qkv_proj: [project("q_proj")?, project("k_proj")?, project("v_proj")?],
        qk_norm: None,
        o_proj: project("out_proj")?,
        mlp_norm: layer_norm(&weights.at("layer_norm2"), config)?,
        mlp: mlp(&weights.at("mlp"), config)?,
    })
}

fn mlp(weights: &Weights, config: &ClipConfig) -> Result<FeedForward> {
    let ClipConfig { hidden_size, intermediate_size, .. } = *config;
    let linear = |name, shape| Linear::load(&weights.at(name), shape, true, Split::Replicated);
    let fc1 = linear("fc1", [intermediate_size, hidden_size])?;
    let fc2 = linear("fc2", [hidden_size, intermediate_size])?;
    let sigmoid = weights.ops.activation(weights, Activation::SigmoidGate);
    Ok(Box::new(move |input, residual| {
        let up = fc1.forward(input)?;
        let gate = up.multiply(Array::from_f32(QUICK_GELU_SLOPE))?.as_dtype(up.dtype())?;
        fc2.forward_onto(&sigmoid.forward(&gate, &up)?, Some(residual))
    }))
}
