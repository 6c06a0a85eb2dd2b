//! The parts that layers are made of, with every default filled in, and the groups of config keys
//! that several architectures share. Counts of heads are those of all ranks together.

pub(crate) mod attention;
mod engram;
pub(crate) mod feed_forward;
pub(crate) mod latent;
pub(crate) mod recurrent;
pub(crate) mod rope;
mod short_conv;

pub use attention::{
    AttentionConfig, AttentionNames, BlockIndexerConfig, OutputGate, QkNorm, QueryScaling,
};
pub use engram::EngramConfig;
pub use feed_forward::{
    Activation, FeedForwardConfig, MlpConfig, MoeConfig, MoeLayout, MoePaths, RouterConfig,
    ScoringFunc,
};
pub use latent::{CandidateBlocks, PoolSharing};
pub use latent::{CompressedConfig, IndexerConfig, IndexerSharing, LatentConfig, LatentIndexer};
pub use recurrent::{RecurrentConfig, RecurrentRule};
pub use rope::{LongRopeScaling, RopeConfig, RopeScaling, YarnScaling};
pub use short_conv::ShortConvConfig;

/// The unit at which a pipeline is cut. Only Nemotron-H has layers that lack one of the two parts.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerConfig {
    pub mixer: Option<MixerConfig>,
    pub feed_forward: Option<FeedForwardConfig>,
}

impl LayerConfig {
    pub(crate) fn new(mixer: MixerConfig, feed_forward: FeedForwardConfig) -> Self {
        Self { mixer: Some(mixer), feed_forward: Some(feed_forward) }
    }

    /// The earlier layer whose cache or indexer this one uses.
    pub(crate) fn source_layer(&self) -> Option<usize> {
        match self.mixer? {
            MixerConfig::Attention(attention) => attention.kv_source_layer,
            MixerConfig::Latent(LatentConfig {
                indexer_sharing: IndexerSharing::Reuses { source_layer },
                ..
            }) => Some(source_layer),
            MixerConfig::Compressed(compressed) => compressed.pool_sharing?.source_layer,
            _ => None,
        }
    }
}

/// The part of a layer in which a token reads other tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "configs are `Copy`, and a layer has only one")]
pub enum MixerConfig {
    Attention(AttentionConfig),
    /// An encoder's attention, which has no cache.
    Bidirectional(AttentionConfig),
    Latent(LatentConfig),
    Compressed(CompressedConfig),
    Recurrent(RecurrentConfig),
    ShortConv(ShortConvConfig),
}
