//! Nomic's BERT: an encoder with RoPE and a gated MLP, under its publisher's names.

use exo_checkpoint::ModelConfig;

use super::architecture::{Architecture, Block, FinalNorm};
use super::encoder::{self, EncoderEmbeddings, EncoderLayer};
use crate::error::Result;
use crate::layers::{Embedding, Linear, Mlp, Split, Weights};

const PREFIXES: &[&str] = &["bert", "nomic_bert"];

pub(super) struct NomicBert<'a> {
    pub(super) config: &'a ModelConfig,
    pub(super) type_vocab_size: usize,
}

impl NomicBert<'_> {
    fn embeddings(&self, model: &Weights) -> Result<EncoderEmbeddings> {
        let count = self.type_vocab_size;
        let token_types = encoder::table(model, self.config, "token_type_embeddings", count)?;
        Ok(EncoderEmbeddings {
            positions: None,
            token_types: Some((token_types, count)),
            norm: encoder::layer_norm(&model.at("emb_ln"), self.config)?,
        })
    }
}

impl Architecture for NomicBert<'_> {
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

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (attention, mlp) = encoder::sublayers(self.config, index);
        let model = encoder::base_model(weights, PREFIXES);
        let layer = model.at("encoder.layers").at(index);
        let (hidden_size, bias) = (self.config.hidden_size, attention.qkv_bias);
        let queries = attention.num_heads * attention.head_dim;
        let keys = attention.num_kv_heads * attention.head_dim;
        let project = |first: usize, count: usize| {
            let (whole, rows) = ([queries + 2 * keys, hidden_size], first..first + count);
            Linear::load(&layer.at("attn.Wqkv"), whole, bias, Split::ColumnParallel(rows))
        };
        let output = layer.at("attn.out_proj");
        let norm = |name| encoder::layer_norm(&layer.at(name), self.config);
        Ok(Box::new(EncoderLayer {
            embeddings: (index == 0).then(|| self.embeddings(&model)).transpose()?,
            qkv_proj: [
                project(0, queries)?,
                project(queries, keys)?,
                project(queries + keys, keys)?,
            ],
            rope: attention.rope.map(|rope| weights.rope(rope)).transpose()?,
            attention: weights
                .ops
                .bidirectional_attention((&attention).into(), layer.float_type("norm1.weight")?),
            o_proj: Linear::load(&output, [hidden_size, queries], bias, Split::Replicated)?,
            attention_norm: norm("norm1")?,
            mlp: Mlp::named(&layer.at("mlp"), ["fc12", "fc11", "fc2"], hidden_size, mlp)?,
            mlp_norm: norm("norm2")?,
        }))
    }
}
