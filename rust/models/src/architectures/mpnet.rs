//! MPNet: an encoder with learned positions, whose layers share a bias for each distance.

use std::cell::OnceCell;

use exo_checkpoint::{ModelConfig, MpnetConfig};
use mlx_rs::Array;

use super::bert::{self, AttentionNames};
use super::encoder::{self, EncoderEmbeddings, EncoderLayer, Variant};
use crate::error::Result;
use crate::layers::Weights;
use crate::mlx::ffi;

const NAMES: AttentionNames =
    AttentionNames { qkv: ["attn.q", "attn.k", "attn.v"], output: "attn.o", norm: "LayerNorm" };

pub(super) struct Mpnet {
    mpnet: MpnetConfig,
    bias: OnceCell<Array>,
}

impl Mpnet {
    pub(super) fn new(mpnet: MpnetConfig) -> Self {
        Self { mpnet, bias: OnceCell::new() }
    }

    /// `[1, heads, queries, keys]`, for texts of up to `length` tokens.
    fn bias(&self, model: &Weights, heads: usize, length: usize) -> Result<Array> {
        if let Some(bias) = self.bias.get() {
            return Ok(bias.clone());
        }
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

impl Variant for Mpnet {
    const PREFIXES: &[&str] = &["mpnet"];

    fn embeddings(&self, model: &Weights, config: &ModelConfig) -> Result<EncoderEmbeddings> {
        let MpnetConfig { max_position_embeddings: rows, first_position } = self.mpnet;
        let positions = encoder::table(model, config, "position_embeddings", rows)?;
        Ok(EncoderEmbeddings {
            positions: Some((positions, first_position)),
            token_types: None,
            norm: encoder::layer_norm(&model.at("embeddings.LayerNorm"), config)?,
        })
    }

    fn layer(&self, model: &Weights, config: &ModelConfig, index: usize) -> Result<EncoderLayer> {
        let (attention, _) = encoder::sublayers(config, index);
        let bias = self.bias(model, attention.num_heads, config.context_length)?;
        let op = model.ops.biased_attention((&attention).into(), bias);
        bert::layer(model, config, index, &NAMES, op)
    }
}
