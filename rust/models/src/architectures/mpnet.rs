//! MPNet: an encoder with learned positions, whose layers share a bias for each distance.

use std::cell::OnceCell;

use exo_checkpoint::{ModelConfig, MpnetConfig};
use mlx_rs::Array;

use super::architecture::{Architecture, Block, FinalNorm};
use super::encoder::{self, EncoderEmbeddings, EncoderLayer};
use super::readout::Readout;
use crate::error::Result;
use crate::layers::{Embedding, Linear, Mlp, Split, Weights};
use crate::mlx::ffi;

const PREFIXES: &[&str] = &["mpnet"];

pub(super) struct Mpnet<'a> {
    config: &'a ModelConfig,
    mpnet: MpnetConfig,
    bias: OnceCell<Array>,
}

impl<'a> Mpnet<'a> {
    pub(super) fn new(config: &'a ModelConfig, mpnet: MpnetConfig) -> Self {
        Self { config, mpnet, bias: OnceCell::new() }
    }

    fn embeddings(&self, model: &Weights) -> Result<EncoderEmbeddings> {
        let MpnetConfig { max_position_embeddings: rows, first_position } = self.mpnet;
        let positions = encoder::table(model, self.config, "position_embeddings", rows)?;
        Ok(EncoderEmbeddings {
            positions: Some((positions, first_position)),
            token_types: None,
            norm: encoder::layer_norm(&model.at("embeddings.LayerNorm"), self.config)?,
        })
    }

    /// `[1, heads, queries, keys]`, for the longest text.
    fn bias(&self, model: &Weights, heads: usize) -> Result<Array> {
        if let Some(bias) = self.bias.get() {
            return Ok(bias.clone());
        }
        let length = self.config.context_length;
        let buckets: Vec<u32> =
            (0..length * length).map(|at| bucket(at / length, at % length)).collect();
        let buckets = Array::from_slice(&buckets, &ffi::dims([length, length]));
        let name = "encoder.relative_attention_bias.weight";
        let by_head = model.floats(name, &[MpnetConfig::BUCKETS, heads], None)?.transpose()?;
        let bias = model.like_activations(&by_head.take_axis(buckets, 1)?.expand_dims(0)?)?;
        model.count_bytes(bias.size() * ffi::size_of(bias.dtype()));
        Ok(self.bias.get_or_init(|| bias).clone())
    }
}

/// T5's buckets. Half are for later keys. In each half, a distance under 8 has its own, and the
/// rest each cover a factor of √2.
fn bucket(query: usize, key: usize) -> u32 {
    const HALF: u32 = MpnetConfig::BUCKETS as u32 / 2;
    const EXACT: u32 = HALF / 2;
    let distance = query.abs_diff(key) as u32;
    let within_half = if distance < EXACT {
        distance
    } else {
        (EXACT + (distance.pow(2) / EXACT.pow(2)).ilog2()).min(HALF - 1)
    };
    within_half + if key > query { HALF } else { 0 }
}

impl Architecture for Mpnet<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let model = encoder::base_model(weights, PREFIXES);
        encoder::table(&model, self.config, "word_embeddings", self.config.vocab_size)
    }

    fn final_norm(&self, _: &Weights) -> Result<Option<FinalNorm>> {
        Ok(None)
    }

    fn classifier(&self, weights: &Weights) -> Result<Vec<Readout>> {
        let parts = [weights.at("classifier.dense"), weights.at("classifier.out_proj")];
        encoder::classifier(parts, self.config.hidden_size)
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (attention, mlp) = encoder::sublayers(self.config, index);
        let model = encoder::base_model(weights, PREFIXES);
        let layer = model.at("encoder.layer").at(index);
        let hidden_size = self.config.hidden_size;
        let all_heads = attention.num_heads * attention.head_dim;
        let linear = |name, shape| {
            Linear::load(&layer.at("attention.attn").at(name), shape, true, Split::Replicated)
        };
        let project = |name| linear(name, [all_heads, hidden_size]);
        let norm = |name| encoder::layer_norm(&layer.at(name), self.config);
        let bias = self.bias(&model, attention.num_heads)?;
        Ok(Box::new(EncoderLayer {
            embeddings: (index == 0).then(|| self.embeddings(&model)).transpose()?,
            qkv_proj: [project("q")?, project("k")?, project("v")?],
            rope: None,
            attention: weights.ops.biased_attention((&attention).into(), bias),
            o_proj: linear("o", [hidden_size, all_heads])?,
            attention_norm: norm("attention.LayerNorm")?,
            mlp: Mlp::ungated(&layer, ["intermediate.dense", "output.dense"], hidden_size, mlp)?,
            mlp_norm: norm("output.LayerNorm")?,
        }))
    }
}
