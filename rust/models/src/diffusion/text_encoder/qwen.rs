//! Qwen2.5-VL's decoder and Qwen3, read for their states.
//!
//! A language model's attention will not do: it cannot hide padding, and on our kernels it keeps
//! keys in float16.

use std::rc::Rc;

use exo_checkpoint::diffusion::TokenizedPrompt;
use exo_checkpoint::{
    AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, ModelConfig,
};
use exo_vision::{Layout, Span};
use mlx_rs::{Array, ops};

use super::layer::{Layer, Norm, Pass, TokenTable, causal_mask, evaluated, feed_forward, rms_norm};
use super::tower::Features;
use crate::error::Result;
use crate::layers::{Linear, Mlp, Split, Weights};
use crate::mlx::ffi;
use crate::ops::{AttentionShape, Ops, Rope};

/// Which states are the result.
pub(super) enum Readout<'a> {
    FinalNorm,
    /// Those after so many layers, side by side.
    After(&'a [usize]),
}

pub(super) struct Qwen {
    pub(super) tokens: TokenTable,
    layers: Vec<Layer>,
    shape: AttentionShape,
    rope: Rc<Rope>,
    output_layers: Vec<usize>,
    final_norm: Option<Norm>,
}

impl Qwen {
    pub(super) fn load(root: &Weights, config: &ModelConfig, readout: Readout) -> Result<Self> {
        let ModelConfig { hidden_size, vocab_size, norm_eps, .. } = *config;
        let (model, count) = (root.at("model"), config.layers.len());
        let (output_layers, final_norm) = match readout {
            Readout::FinalNorm => {
                (vec![count], Some(rms_norm(&model.at("norm"), hidden_size, norm_eps)?))
            }
            Readout::After(layers) => (layers.to_vec(), None),
        };
        let (attention, _) = sublayers(config, 0);
        let layers = (0..count).map(|index| layer(&model.at("layers").at(index), config, index));
        Ok(Self {
            tokens: TokenTable::load(&model.at("embed_tokens"), vocab_size, hidden_size)?,
            layers: layers.collect::<Result<_>>()?,
            shape: attention.into(),
            rope: root.rope(attention.rope.expect("Qwen's attention rotates"))?,
            output_layers,
            final_norm,
        })
    }

    pub(super) fn start(
        &self,
        ops: &dyn Ops,
        prompt: &TokenizedPrompt,
        pictures: &[Features],
    ) -> Result<Pass> {
        let count = prompt.ids.len();
        assert!(prompt.dropped < count, "the tokenizer keeps a token");
        let layout = Layout { spans: spans(prompt, pictures), saved: 0 };
        let mut hidden = self.tokens.forward(&prompt.ids)?;
        for (span, picture) in layout.spans.iter().zip(pictures) {
            let features = picture.tokens.as_dtype(hidden.dtype())?;
            hidden = ffi::overwrite(&hidden, 0, span.start, &features)?;
        }
        let coordinates: Vec<_> = (0..count).map(|token| layout.coordinates(token)).collect();
        let rope = self.rope.table_in_sections(&coordinates);
        let mask = causal_mask(count, prompt.unpadded, hidden.dtype())?;
        Ok(Pass::new(hidden, ops.biased_attention(self.shape, mask), Some(rope)))
    }

    /// The last call gives the states of all but the first `dropped` tokens.
    pub(super) fn advance(&self, pass: &mut Pass, dropped: usize) -> Result<Option<Array>> {
        pass.advance(&self.layers, None)?;
        if self.output_layers.contains(&pass.layers_done) {
            let [count, _] = ffi::matrix_shape(&pass.hidden);
            pass.kept.push(ffi::narrow(&pass.hidden, 0, dropped..count)?);
        }
        if pass.layers_done < self.layers.len() {
            return Ok(None);
        }
        let mut states = ops::concatenate(&pass.kept, 1)?;
        if let Some(norm) = &self.final_norm {
            states = norm(&states)?;
        }
        evaluated(states).map(Some)
    }
}

/// Where each picture's tokens are.
fn spans(prompt: &TokenizedPrompt, pictures: &[Features]) -> Vec<Span> {
    let is_image = |id: &u32| Some(*id) == prompt.image_token;
    let (mut spans, mut start) = (Vec::new(), 0);
    let mut grids = pictures.iter().map(|picture| picture.grid);
    for run in prompt.ids.chunk_by(|left, right| is_image(left) == is_image(right)) {
        if is_image(&run[0]) {
            let grid = grids.next().filter(|grid| grid.tokens() == run.len());
            let grid = grid.expect("the prompt was tokenized with these pictures' grids");
            spans.push(Span { start, rows: grid.rows, columns: grid.columns });
        }
        start += run.len();
    }
    assert_eq!(spans.len(), pictures.len(), "the prompt has a place for every picture");
    spans
}

fn sublayers(config: &ModelConfig, index: usize) -> (&AttentionConfig, MlpConfig) {
    match &config.layers[index] {
        LayerConfig {
            mixer: Some(MixerConfig::Attention(attention)),
            feed_forward: Some(FeedForwardConfig::Dense(mlp)),
        } => (attention, *mlp),
        _ => unreachable!("Qwen2's and Qwen3's layers attend, and are dense"),
    }
}

fn layer(weights: &Weights, config: &ModelConfig, index: usize) -> Result<Layer> {
    let ModelConfig { hidden_size, norm_eps, .. } = *config;
    let (attention, mlp) = sublayers(config, index);
    let AttentionConfig { num_heads, num_kv_heads, head_dim, qkv_bias, .. } = *attention;
    let self_attn = weights.at("self_attn");
    let linear =
        |name, shape, bias| Linear::load(&self_attn.at(name), shape, bias, Split::Replicated);
    let project = |name, heads: usize| linear(name, [heads * head_dim, hidden_size], qkv_bias);
    let head_norm = |name| rms_norm(&self_attn.at(name), head_dim, norm_eps);
    Ok(Layer {
        attention_norm: rms_norm(&weights.at("input_layernorm"), hidden_size, norm_eps)?,
        qkv_proj: [
            project("q_proj", num_heads)?,
            project("k_proj", num_kv_heads)?,
            project("v_proj", num_kv_heads)?,
        ],
        qk_norm: match attention.qk_norm {
            Some(_) => Some([head_norm("q_norm")?, head_norm("k_norm")?]),
            None => None,
        },
        o_proj: linear("o_proj", [hidden_size, num_heads * head_dim], attention.output_bias)?,
        mlp_norm: rms_norm(&weights.at("post_attention_layernorm"), hidden_size, norm_eps)?,
        mlp: feed_forward(Mlp::load(&weights.at("mlp"), hidden_size, mlp)?),
    })
}
