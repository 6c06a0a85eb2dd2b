//! Nomic's BERT: an encoder with RoPE and a gated MLP, under its publisher's names.

use exo_checkpoint::ModelConfig;

use super::encoder::{self, EncoderEmbeddings, EncoderLayer, Variant};
use crate::error::Result;
use crate::layers::{Linear, Mlp, Split, Weights};

pub(super) struct NomicBert {
    pub(super) type_vocab_size: usize,
}

impl Variant for NomicBert {
    const PREFIXES: &[&str] = &["bert", "nomic_bert"];

    fn embeddings(&self, model: &Weights, config: &ModelConfig) -> Result<EncoderEmbeddings> {
        let count = self.type_vocab_size;
        let token_types = encoder::table(model, config, "token_type_embeddings", count)?;
        Ok(EncoderEmbeddings {
            positions: None,
            token_types: Some((token_types, count)),
            norm: encoder::layer_norm(&model.at("emb_ln"), config)?,
        })
    }

    fn layer(&self, model: &Weights, config: &ModelConfig, index: usize) -> Result<EncoderLayer> {
        let (attention, mlp) = encoder::sublayers(config, index);
        let layer = model.at("encoder.layers").at(index);
        let (hidden_size, bias) = (config.hidden_size, attention.qkv_bias);
        let queries = attention.num_heads * attention.head_dim;
        let keys = attention.num_kv_heads * attention.head_dim;
        let project = |first: usize, count: usize| {
            let (whole, rows) = ([queries + 2 * keys, hidden_size], first..first + count);
            Linear::load(&layer.at("attn.Wqkv"), whole, bias, Split::ColumnParallel(rows))
        };
        let output = layer.at("attn.out_proj");
        let norm = |name| encoder::layer_norm(&layer.at(name), config);
        Ok(EncoderLayer {
            embeddings: None,
            qkv_proj: [
                project(0, queries)?,
                project(queries, keys)?,
                project(queries + keys, keys)?,
            ],
            rope: attention.rope.map(|rope| model.rope(rope)).transpose()?,
            attention: model
                .ops
                .bidirectional_attention((&attention).into(), layer.float_type("norm1.weight")?),
            o_proj: Linear::load(&output, [hidden_size, queries], bias, Split::Replicated)?,
            attention_norm: norm("norm1")?,
            mlp: Mlp::named(&layer.at("mlp"), ["fc12", "fc11", "fc2"], hidden_size, mlp)?,
            mlp_norm: norm("norm2")?,
        })
    }
}
