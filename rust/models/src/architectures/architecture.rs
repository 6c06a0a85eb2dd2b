//! What a model needs of its architecture.

use exo_checkpoint::ModelConfig;
use mlx_rs::Array;

use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, Linear, Norms, RmsNorm, Weights};
use crate::load::StoredMatrix;
use crate::ops::UnaryOp;

/// Loads whichever parts a rank needs. The two ends default to Llama's names.
pub(crate) trait Architecture {
    fn config(&self) -> &ModelConfig;

    /// `weights` is the checkpoint's root, as it is for the other parts.
    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>>;

    fn norms(&self) -> Norms {
        Norms { hidden_size: self.config().hidden_size, eps: self.config().norm_eps, offset: 0.0 }
    }

    /// What an embedding model has in place of a head.
    fn final_norm(&self, weights: &Weights) -> Result<Option<RmsNorm>> {
        self.norms().load(&weights.text().at("norm")).map(Some)
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let config = self.config();
        Embedding::load(&weights.text().at("embed_tokens"), config.vocab_size, config.hidden_size)
    }

    /// `embedding` is given where this rank already has it.
    fn head(&self, weights: &Weights, embedding: Option<&Embedding>) -> Result<Head> {
        let config = self.config();
        let norm = self.norms().load(&weights.text().at("norm"))?;
        let own = first_matrix(weights, &["lm_head", "language_model.lm_head"]);
        let is_tied = config.tie_word_embeddings.unwrap_or(!StoredMatrix::exists(&own));
        let lm_head = match embedding {
            _ if !is_tied => Linear::replicated(&own, [config.vocab_size, config.hidden_size])?,
            Some(embedding) => embedding.tied(),
            None => self.embedding(weights)?.tied(),
        };
        let soft_cap = config.final_logit_softcapping.map(|cap| weights.ops.soft_cap(weights, cap));
        Ok(Head { norm, lm_head, soft_cap: soft_cap.transpose()? })
    }
}

/// The first of `names` that holds a matrix, or else the first, for the error to name.
pub(super) fn first_matrix<'a>(weights: &Weights<'a>, names: &[&str]) -> Weights<'a> {
    let mut places = names.iter().map(|name| weights.at(name));
    places.find(|place| StoredMatrix::exists(place)).unwrap_or_else(|| weights.at(names[0]))
}

/// One layer of a model: the unit at which a pipeline is cut.
pub(crate) trait Block {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array>;
}

pub(crate) struct Head {
    norm: RmsNorm,
    lm_head: Linear,
    soft_cap: Option<Box<dyn UnaryOp>>,
}

impl Head {
    pub(super) fn new(norm: RmsNorm, lm_head: Linear) -> Self {
        Self { norm, lm_head, soft_cap: None }
    }

    /// From `[rows, hidden_size]` to `[rows, vocab_size]`.
    pub(crate) fn forward(&self, hidden: &Array) -> Result<Array> {
        let logits = self.lm_head.forward(&self.norm.forward(hidden)?)?;
        match &self.soft_cap {
            Some(soft_cap) => soft_cap.forward(&logits),
            None => Ok(logits),
        }
    }
}
