//! How the next token is drawn: what a request asks for, and what a model card suggests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::generation::error::{GenerationError, within};
use crate::generation::lenient;

/// Most entries that `logit_bias` may have.
pub const MAX_LOGIT_BIASES: usize = 1024;

/// A request's sampling settings. An unset field takes the card's value, then the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    /// 0 keeps every token, as does any value past the vocabulary.
    #[serde(deserialize_with = "lenient::count_or_all")]
    pub top_k: Option<u32>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    /// How many recent tokens the repetition penalty looks at; 0 means all.
    #[serde(deserialize_with = "lenient::count_or_all")]
    pub repetition_context_size: Option<u32>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    /// The node fills this in before dispatch, so that a reply can resume on another runner.
    #[serde(deserialize_with = "lenient::seed")]
    pub seed: Option<u64>,
    pub logit_bias: BTreeMap<u32, f64>,
}

impl Sampling {
    /// Refuses values outside their range, naming the field.
    pub fn validate(&self) -> Result<(), GenerationError> {
        within("temperature", self.temperature, 0.0..=2.0)?;
        within("top_p", self.top_p, 0.0..=1.0)?;
        within("min_p", self.min_p, 0.0..=1.0)?;
        within("repetition_penalty", self.repetition_penalty, 0.01..=10.0)?;
        within("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        if self.logit_bias.len() > MAX_LOGIT_BIASES {
            let count = self.logit_bias.len();
            let message =
                format!("logit_bias has {count} entries; the limit is {MAX_LOGIT_BIASES}");
            return Err(GenerationError::invalid("logit_bias", message));
        }
        for &bias in self.logit_bias.values() {
            within("logit_bias", Some(bias), -100.0..=100.0)?;
        }
        Ok(())
    }

    /// Fills the unset fields from one of a card's tables.
    #[must_use]
    pub fn or_defaults(self, table: &SamplingTable) -> Self {
        Self {
            temperature: self.temperature.or(table.temperature),
            top_p: self.top_p.or(table.top_p),
            top_k: self.top_k.or(table.top_k),
            min_p: self.min_p.or(table.min_p),
            repetition_penalty: self.repetition_penalty.or(table.repetition_penalty),
            presence_penalty: self.presence_penalty.or(table.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(table.frequency_penalty),
            ..self
        }
    }
}

/// One table of a card's suggested settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SamplingTable {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<u32>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
}
