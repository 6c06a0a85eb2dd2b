//! DeepSeek V4.1: V4's layers, but few of them make a pool or run an indexer, and the layers after
//! those use theirs. Some add Engram's embeddings to their input.

use serde::Deserialize;

use super::deepseek_v4;
use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size};
use crate::layers::{CandidateBlocks, CompressedConfig, EngramConfig, IndexerConfig, PoolSharing};

#[derive(Deserialize)]
struct Config {
    kv_source_layer_ids: Vec<usize>,
    index_source_layer_ids: Vec<usize>,
    /// Negative if there is none.
    candidate_source_layer_id: Option<i64>,
}

#[derive(Deserialize)]
struct CandidateKeys {
    candidate_topk_blocks: Size,
    candidate_block_size: Size,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let (base, config) = (deepseek_v4::Config::read(keys)?, keys.read::<Config>()?);
    let engrams = EngramConfig::read_all(keys)?;
    let family = Family::DeepseekV41(base.hyper_connections()?);
    // The last layer that made a pool, and its ratio.
    let mut pool = None;
    Stack::new(family, base.rms_norm_eps.unwrap_or(1e-20), num_layers, |layer| {
        let ratio = base.compress_ratio(layer)?;
        let makes_pool = config.kv_source_layer_ids.contains(&layer);
        let has_indexer = config.index_source_layer_ids.contains(&layer);
        if (makes_pool && !has_indexer) || (has_indexer && ratio.is_none()) {
            return Err(format!(
                "layer {layer}: one of kv_source_layer_ids must be in index_source_layer_ids too, \
                 and one of those must have a ratio in compress_ratios"
            ));
        }
        if makes_pool {
            pool = Some((layer, ratio));
        }
        let mut sharing = PoolSharing::default();
        let indexer = has_indexer.then(|| IndexerConfig::read(keys)).transpose()?;
        if ratio.is_some() {
            let Some((source, _)) = pool.filter(|&(_, of_pool)| of_pool == ratio) else {
                return Err(format!(
                    "layer {layer} must follow one of kv_source_layer_ids that has its ratio in \
                     compress_ratios"
                ));
            };
            sharing.source_layer = (!makes_pool).then_some(source);
            if let Some(indexer) = indexer {
                sharing.candidates = config.candidates(keys, [source, layer], indexer)?;
            }
        }
        let attention = CompressedConfig {
            pool_sharing: Some(sharing),
            engram: engrams.iter().copied().find(|engram| engram.layer == layer),
            ..base.attention(keys, ratio, indexer)?
        };
        Ok(base.layer(attention, false))
    })
}

impl Config {
    /// For the indexer of `layer`, which scores the pool of `pool_layer`.
    fn candidates(
        &self,
        keys: Keys,
        [pool_layer, layer]: [usize; 2],
        indexer: IndexerConfig,
    ) -> Result<Option<CandidateBlocks>> {
        let source = self.candidate_source_layer_id.and_then(|id| usize::try_from(id).ok());
        let Some(source) = source.filter(|&source| source <= layer) else { return Ok(None) };
        if source < pool_layer || !self.index_source_layer_ids.contains(&source) {
            return Err(format!(
                "candidate_source_layer_id must have an indexer, on the pool that layer {layer} reads"
            ));
        }
        let keys: CandidateKeys = keys.read()?;
        let (count, size) = (keys.candidate_topk_blocks.get(), keys.candidate_block_size.get());
        // The newest block may have only one entry.
        if (count - 1) * size + 1 < indexer.top_k {
            return Err("candidate_topk_blocks must hold at least index_topk entries".into());
        }
        Ok(Some(CandidateBlocks { count, size, is_source: source == layer }))
    }
}
