//! Engram: a table of embeddings for the n-grams that end at a token, found by hashing.

use serde::Deserialize;

use crate::keys::{Keys, Result, Size};

/// These keep the search for primes short.
const MAX_TABLES: usize = 8;
const MAX_NGRAM_SIZE: usize = 8;
const MAX_HEADS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EngramConfig {
    /// The layer's number, which seeds its hashes.
    pub layer: usize,
    /// N-grams have from two tokens to this many.
    pub max_ngram_size: usize,
    /// How many hashes each n-gram has.
    pub num_heads: usize,
    pub head_dim: usize,
    /// The rows of the table.
    pub num_embeddings: usize,
    /// How many tokens are left once those that normalise alike count as one.
    pub compressed_vocab_size: usize,
    /// Stands for the tokens before the first.
    pub pad_token_id: usize,
    least_modulus: usize,
}

#[derive(Deserialize)]
struct LayerKeys {
    #[serde(default)]
    engram_layer_ids: Vec<usize>,
}

#[derive(Deserialize)]
struct TableKeys {
    vocab_size: Size,
    engram_num_embeddings: Vec<u32>,
    engram_max_ngram_size: Size,
    engram_vocab_size: Size,
    engram_n_heads: Size,
    engram_head_dim: Size,
    engram_compressed_vocab_size: Size,
    #[serde(alias = "engram_pad_id")]
    engram_pad_token_id: usize,
}

impl EngramConfig {
    /// One for each layer that has a table.
    pub(crate) fn read_all(keys: Keys) -> Result<Vec<Self>> {
        let layers = keys.read::<LayerKeys>()?.engram_layer_ids;
        if layers.is_empty() {
            return Ok(Vec::new());
        }
        let keys: TableKeys = keys.read()?;
        if layers.len() > MAX_TABLES || layers.len() != keys.engram_num_embeddings.len() {
            return Err(format!(
                "engram_layer_ids and engram_num_embeddings must have the same length, of at most \
                 {MAX_TABLES}"
            ));
        }
        let max_ngram_size =
            keys.engram_max_ngram_size.at_most("engram_max_ngram_size", MAX_NGRAM_SIZE)?;
        if max_ngram_size < 2 {
            return Err("engram_max_ngram_size must be at least 2".into());
        }
        if keys.engram_pad_token_id >= keys.vocab_size.get() {
            return Err("engram_pad_token_id must be less than vocab_size".into());
        }
        let (mut tables, mut least_modulus) = (Vec::new(), keys.engram_vocab_size.get());
        for (layer, &rows) in layers.into_iter().zip(&keys.engram_num_embeddings) {
            let table = Self {
                layer,
                max_ngram_size,
                num_heads: keys.engram_n_heads.at_most("engram_n_heads", MAX_HEADS)?,
                head_dim: keys.engram_head_dim.get(),
                num_embeddings: rows as usize,
                compressed_vocab_size: keys.engram_compressed_vocab_size.get(),
                pad_token_id: keys.engram_pad_token_id,
                least_modulus,
            };
            let moduli = table.moduli();
            let needed: usize = moduli.iter().sum();
            if needed > table.num_embeddings {
                return Err(format!(
                    "engram_num_embeddings gives layer {layer} {rows} rows, and its hashes need \
                     {needed}"
                ));
            }
            // No two hashes of a model have the same modulus.
            least_modulus = moduli[moduli.len() - 1] + 1;
            tables.push(table);
        }
        Ok(tables)
    }

    /// How many rows a token reads.
    pub fn num_hashes(&self) -> usize {
        (self.max_ngram_size - 1) * self.num_heads
    }

    /// By the n-gram's size and then by head: consecutive primes. Each hash has that many rows of
    /// the table, after those of the hash before.
    pub fn moduli(&self) -> Vec<usize> {
        let is_prime =
            |number: &usize| (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
        (self.least_modulus.max(2)..).filter(is_prime).take(self.num_hashes()).collect()
    }
}
