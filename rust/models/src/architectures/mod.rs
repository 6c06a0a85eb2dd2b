//! One file for each architecture, and the table that finds them by `model_type`.

mod llama;

use mlx_rs::Array;

use crate::layers::{Embedding, Linear, RmsNorm, Split};
use crate::weights::Weights;
use crate::{Error, Result, Step};

type Build = fn(&Weights) -> Result<Box<dyn Architecture>>;

const ARCHITECTURES: &[(&str, Build)] = &[("llama", llama::build)];

pub fn known_architectures() -> impl Iterator<Item = &'static str> {
    ARCHITECTURES.iter().map(|(name, _)| *name)
}

pub(crate) fn find(model_type: &str) -> Result<Build> {
    let found = ARCHITECTURES.iter().find(|(name, _)| *name == model_type);
    found.map(|(_, build)| *build).ok_or_else(|| {
        let known = known_architectures().collect::<Vec<_>>().join(", ");
        Error::Config(format!("model_type {model_type:?} is not supported; these are: {known}"))
    })
}

/// A model's parsed configuration, which loads whichever parts a rank needs. The two ends
/// default to Llama's names.
pub(crate) trait Architecture {
    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>>;

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let config = weights.config();
        Embedding::load(
            &weights.at("model.embed_tokens"),
            config.size("vocab_size")?,
            config.size("hidden_size")?,
        )
    }

    /// `embedding` is given where this rank already has it.
    fn head(&self, weights: &Weights, embedding: Option<&Embedding>) -> Result<Head> {
        let config = weights.config();
        let shape @ [_, width] = [config.size("vocab_size")?, config.size("hidden_size")?];
        let norm = RmsNorm::load(&weights.at("model.norm"), width, config.get("rms_norm_eps")?)?;
        let projection =
            match (config.or("tie_word_embeddings", !weights.has("lm_head.weight"))?, embedding) {
                (false, _) => Linear::load(&weights.at("lm_head"), shape, false, Split::Whole)?,
                (true, Some(embedding)) => embedding.tied(),
                (true, None) => self.embedding(weights)?.tied(),
            };
        Ok(Head { norm, projection })
    }
}

/// One layer of a model: the unit at which a pipeline is cut.
pub(crate) trait Block {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array>;
}

pub(crate) struct Head {
    norm: RmsNorm,
    projection: Linear,
}

impl Head {
    pub(crate) fn forward(&self, hidden: &Array) -> Result<Array> {
        self.projection.forward(&self.norm.forward(hidden)?)
    }
}
