//! What the engine needs to know of a loaded model.

use exo_checkpoint::{CacheCosts, EmbeddingSettings};
use mlx_rs::Dtype;

#[derive(Clone, Debug)]
pub struct ModelInfo {
    pub architecture: String,
    pub layers: usize,
    pub hidden_size: usize,
    pub vocab_size: usize,
    pub context_length: usize,
    /// How many experts a layer has for each one that a token chooses. Unset if it has none.
    pub expert_sparsity: Option<usize>,
    /// Of this rank's weights.
    pub weight_bytes: u64,
    /// Of this rank's layers.
    pub cache: CacheCosts,
    /// Of the activations.
    pub dtype: Dtype,
    /// Set for a model that makes vectors or scores rather than text. It has no head.
    pub embeds: Option<EmbeddingSettings>,
    /// Whether tokens see later ones, so that a sequence must go through in one step.
    pub is_encoder: bool,
    /// Whether a step's tokens must be known by the time that its graph is built.
    pub hashes_tokens: bool,
}
