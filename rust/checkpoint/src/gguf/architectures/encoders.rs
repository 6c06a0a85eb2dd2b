//! BERT and Nomic's BERT.

use exo_gguf::Half;
use serde_json::{Value, json};

use super::{Architecture, Names, row};
use crate::gguf::config::merged;
use crate::gguf::metadata::Section;
use crate::keys::Result;

pub(super) const BERT: Architecture = Architecture {
    layers: "encoder.layer",
    names: BERT_NAMES,
    reads: &["attention.causal", "pooling_type"],
    ..row("bert", bert, Half::F16)
};
pub(super) const NOMIC_BERT: Architecture = Architecture {
    name: "nomic-bert",
    config: nomic_bert,
    layers: "encoder.layers",
    names: NOMIC_NAMES,
    ..BERT
};

const BERT_NAMES: Names = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("token_types", "embeddings.token_type_embeddings"),
    ("position_embd", "embeddings.position_embeddings"),
    ("token_embd_norm", "embeddings.LayerNorm"),
    ("attn_q", "attention.self.query"),
    ("attn_k", "attention.self.key"),
    ("attn_v", "attention.self.value"),
    ("attn_output", "attention.output.dense"),
    ("attn_output_norm", "attention.output.LayerNorm"),
    ("ffn_up", "intermediate.dense"),
    ("ffn_down", "output.dense"),
    ("layer_output_norm", "output.LayerNorm"),
];

const NOMIC_NAMES: Names = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("token_types", "embeddings.token_type_embeddings"),
    ("token_embd_norm", "emb_ln"),
    ("attn_qkv", "attn.Wqkv"),
    ("attn_output", "attn.out_proj"),
    ("attn_output_norm", "norm1"),
    ("ffn_up", "mlp.fc11"),
    ("ffn_gate", "mlp.fc12"),
    ("ffn_down", "mlp.fc2"),
    ("layer_output_norm", "norm2"),
];

fn encoder(keys: Section, config: Value, model_type: &str) -> Result<Value> {
    keys.require("attention.causal", 0.0)?;
    let tokenizer = Section { prefix: "tokenizer.ggml", ..keys };
    let own = json!({
        "model_type": model_type,
        "layer_norm_eps": config["rms_norm_eps"],
        "type_vocab_size": tokenizer.optional_size("token_type_count")?,
    });
    Ok(merged(config, own))
}

fn bert(keys: Section, config: Value) -> Result<Value> {
    encoder(keys, config, "bert")
}

fn nomic_bert(keys: Section, config: Value) -> Result<Value> {
    keys.require("moe_every_n_layers", 0.0)?;
    encoder(keys, config, "nomic_bert")
}
