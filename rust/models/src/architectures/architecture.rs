//! What a model needs of its architecture.

use std::rc::Rc;

use exo_checkpoint::ModelConfig;
use mlx_rs::Array;

use super::readout::Readout;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, HyperConnection, Linear, Norms, RmsNorm, Weights};
use crate::load::StoredMatrix;
use crate::ops::{AttentionOp, UnaryOp};

/// Loads whichever parts a rank needs. The two ends default to Llama's names.
pub(crate) trait Architecture {
    fn config(&self) -> &ModelConfig;

    /// `weights` is the checkpoint's root, as it is for the other parts.
    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>>;

    fn norms(&self) -> Norms {
        Norms { hidden_size: self.config().hidden_size, eps: self.config().norm_eps, offset: 0.0 }
    }

    /// What an embedding model has in place of a head.
    fn final_norm(&self, weights: &Weights) -> Result<Option<FinalNorm>> {
        Ok(Some(self.norms().load(&weights.text().at(self.config().wiring.final_norm))?.into()))
    }

    /// A reranker's head for sequence classification, which has one label.
    fn classifier(&self, weights: &Weights) -> Result<Vec<Readout>> {
        let score = first_matrix(weights, &["score", "language_model.score"]);
        Ok(vec![Readout::Linear(Linear::replicated(&score, [1, self.config().hidden_size])?)])
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let config = self.config();
        Embedding::load(&weights.text().at("embed_tokens"), config.vocab_size, config.hidden_size)
    }

    fn head_norm(&self, weights: &Weights) -> Result<RmsNorm> {
        self.norms().load(&weights.text().at("norm"))
    }

    /// `embedding` is given where this rank already has it.
    fn head(&self, weights: &Weights, embedding: Option<&Rc<Embedding>>) -> Result<Head> {
        let config = self.config();
        let norm = self.head_norm(weights)?;
        let own = first_matrix(weights, &["lm_head", "language_model.lm_head"]);
        let is_tied = config.tie_word_embeddings.unwrap_or(!StoredMatrix::exists(&own));
        let tied = match embedding {
            _ if !is_tied => None,
            Some(embedding) => Some(Rc::clone(embedding)),
            None => Some(Rc::new(self.embedding(weights)?)),
        };
        let lm_head = match &tied {
            Some(embedding) => {
                embedding.tied().adapted(&own, [config.vocab_size, config.hidden_size])?
            }
            None => Linear::replicated(&own, [config.vocab_size, config.hidden_size])?,
        };
        let soft_cap = config.final_logit_softcapping.map(|cap| weights.ops.soft_cap(weights, cap));
        Ok(Head { norm: norm.into(), lm_head, tied, soft_cap: soft_cap.transpose()? })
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

    /// What transformers would give this layer, where [`Self::forward`] is given `hidden`.
    fn input_state(&self, hidden: &Array, _step: &Step) -> Result<Array> {
        Ok(hidden.clone())
    }

    /// For a draft head that reads this layer's cache.
    fn shared_attention(&self) -> Option<Rc<dyn AttentionOp>> {
        None
    }
}

/// From the last layer's result to `[rows, hidden_size]`.
pub(crate) struct FinalNorm {
    /// Merges DeepSeek V4's streams first.
    pub(super) hc_head: Option<HyperConnection>,
    pub(super) norm: RmsNorm,
}

impl From<RmsNorm> for FinalNorm {
    fn from(norm: RmsNorm) -> Self {
        Self { hc_head: None, norm }
    }
}

impl FinalNorm {
    pub(crate) fn forward(&self, hidden: &Array) -> Result<Array> {
        match &self.hc_head {
            Some(hc_head) => self.norm.forward(&hc_head.collapse(hidden)?),
            None => self.norm.forward(hidden),
        }
    }
}

pub(crate) struct Head {
    pub(crate) norm: FinalNorm,
    pub(super) lm_head: Linear,
    /// The embedding whose weights `lm_head` has, if it is tied.
    pub(crate) tied: Option<Rc<Embedding>>,
    soft_cap: Option<Box<dyn UnaryOp>>,
}

impl Head {
    pub(super) fn new(norm: FinalNorm, lm_head: Linear) -> Self {
        Self { norm, lm_head, tied: None, soft_cap: None }
    }

    /// From the last layer's result to `[rows, vocab_size]`.
    pub(crate) fn forward(&self, hidden: &Array) -> Result<Array> {
        let logits = self.lm_head.forward(&self.norm.forward(hidden)?)?;
        match &self.soft_cap {
            Some(soft_cap) => soft_cap.forward(&logits),
            None => Ok(logits),
        }
    }
}
