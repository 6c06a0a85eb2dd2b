//! MPNet: RoBERTa's layers, with a learned bias for the distance between two tokens.

use serde::Deserialize;

use super::bert;
use super::stack::Stack;
use crate::family::{Family, MpnetConfig};
use crate::keys::{Keys, Result, Size};

/// Positions count from after the padding token's id, whatever `pad_token_id` is.
const FIRST_POSITION: usize = 2;
/// Of the biases for every head and every two positions. The published models have 3 million.
const MAX_BIASES: usize = 1 << 26;

#[derive(Deserialize)]
struct Config {
    num_attention_heads: Size,
    max_position_embeddings: Size,
    relative_attention_num_buckets: Option<Size>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let stack = bert::stack(keys, num_layers, FIRST_POSITION)?;
    if config.relative_attention_num_buckets.is_some_and(|it| it.get() != MpnetConfig::BUCKETS) {
        return Err(format!("relative_attention_num_buckets must be {}", MpnetConfig::BUCKETS));
    }
    let most = (MAX_BIASES / config.num_attention_heads.get()).isqrt();
    let max_position_embeddings =
        config.max_position_embeddings.at_most("max_position_embeddings", most)?;
    let mpnet = MpnetConfig { max_position_embeddings, first_position: FIRST_POSITION };
    Ok(Stack { family: Family::Mpnet(mpnet), ..stack })
}
