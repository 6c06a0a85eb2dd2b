//! One file for each architecture, and the table that finds them by `model_type`.

mod bert;
mod decoder;
mod deepseek_v3;
mod deepseek_v4;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod llama;
mod minimax_m2;
mod nemotron_h;
mod qwen;
mod qwen3_next;
mod step3p5;

use exo_hub::checkpoint::architecture;
use mlx_rs::Array;
use serde_json::Value;

use self::decoder::Norms;
use crate::layers::{Embedding, Linear, RmsNorm, SoftCap, Split, Stored};
use crate::weights::Weights;
use crate::{Error, Result, Step};

/// Used when `config.json` states no context length.
const DEFAULT_CONTEXT: usize = 4096;

type Build = fn(&Weights) -> Result<Box<dyn Architecture>>;

/// One for each of [`exo_hub::checkpoint::ARCHITECTURES`].
const BUILDERS: &[(&str, Build)] = &[
    ("bert", bert::build),
    ("deepseek_v3", deepseek_v3::build),
    ("deepseek_v32", deepseek_v3::build_v32),
    ("deepseek_v4", deepseek_v4::build),
    ("gemma4", gemma4::build),
    ("glm4_moe", glm4_moe::build),
    ("glm4_moe_lite", deepseek_v3::build_glm_lite),
    ("glm_moe_dsa", deepseek_v3::build_glm_dsa),
    ("gpt_oss", gpt_oss::build),
    ("kimi_k2", deepseek_v3::build),
    ("kimi_k25", deepseek_v3::build),
    ("llama", llama::build),
    ("minimax_m2", minimax_m2::build),
    ("mistral", llama::build_mistral),
    ("nemotron_h", nemotron_h::build),
    ("qwen2", qwen::build_2),
    ("qwen3", qwen::build_3),
    ("qwen3_5", qwen3_next::build),
    ("qwen3_5_moe", qwen3_next::build),
    ("qwen3_moe", qwen::build_3),
    ("qwen3_next", qwen3_next::build),
    ("qwen3_vl", qwen::build_3),
    ("roberta", bert::build_roberta),
    ("step3p5", step3p5::build),
    ("xlm-roberta", bert::build_roberta),
];

pub(crate) fn find(config: &Value) -> Result<(&'static str, Build)> {
    let name = architecture(config).map_err(Error::Config)?;
    Ok(*BUILDERS.iter().find(|(known, _)| *known == name).expect("every name has a builder"))
}

/// A model's parsed configuration, which loads whichever parts a rank needs. The two ends
/// default to Llama's names.
pub(crate) trait Architecture {
    fn norms(&self) -> Norms;

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>>;

    fn context_length(&self, weights: &Weights) -> Result<usize> {
        Ok(weights.config().optional_size("max_position_embeddings")?.unwrap_or(DEFAULT_CONTEXT))
    }

    /// What an embedding model has in place of a head.
    fn final_norm(&self, weights: &Weights) -> Result<Option<RmsNorm>> {
        self.norms().load(&weights.text().at("norm")).map(Some)
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let vocabulary = weights.config().size("vocab_size")?;
        Embedding::load(&weights.text().at("embed_tokens"), vocabulary, self.norms().width)
    }

    /// `embedding` is given where this rank already has it.
    fn head(&self, weights: &Weights, embedding: Option<&Embedding>) -> Result<Head> {
        let (config, norms) = (weights.config(), self.norms());
        let norm = norms.load(&weights.text().at("norm"))?;
        let places = ["lm_head", "language_model.lm_head"].map(|name| weights.at(name));
        let own = places.iter().find(|place| Stored::exists(place));
        let shape = [config.size("vocab_size")?, norms.width];
        let projection = match (config.or("tie_word_embeddings", own.is_none())?, embedding) {
            (false, _) => Linear::load(own.unwrap_or(&places[0]), shape, false, Split::Whole)?,
            (true, Some(embedding)) => embedding.tied(),
            (true, None) => self.embedding(weights)?.tied(),
        };
        let cap = config.optional("final_logit_softcapping")?.map(|cap| SoftCap::new(weights, cap));
        Ok(Head { cap: cap.transpose()?, ..Head::new(norm, projection) })
    }
}

/// One layer of a model: the unit at which a pipeline is cut.
pub(crate) trait Block {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array>;
}

pub(crate) struct Head {
    norm: RmsNorm,
    projection: Linear,
    cap: Option<SoftCap>,
}

impl Head {
    fn new(norm: RmsNorm, projection: Linear) -> Self {
        Self { norm, projection, cap: None }
    }

    pub(crate) fn forward(&self, hidden: &Array) -> Result<Array> {
        let logits = self.projection.forward(&self.norm.forward(hidden)?)?;
        self.cap.iter().try_fold(logits, |logits, cap| cap.forward(&logits))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hub_lets_in_exactly_what_can_be_built() {
        let names: Vec<_> = super::BUILDERS.iter().map(|(name, _)| *name).collect();
        assert_eq!(names, exo_hub::checkpoint::ARCHITECTURES);
    }
}
