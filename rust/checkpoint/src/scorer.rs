//! How a reranker scores a query and a document, which it reads as one text.

use serde::Deserialize;
use serde_json::Value;

use crate::architectures::is_encoder;
use crate::keys::{Keys, Result};

pub(crate) const LOGIT_SCORE: &str = "1_LogitScore/config.json";

/// The encoders whose heads for sequence classification are known.
const CROSS_ENCODERS: [&str; 4] = ["bert", "mpnet", "roberta", "xlm-roberta"];

/// Where the logit of a pair's relevance comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scorer {
    /// The one label of a head for sequence classification.
    Classifier,
    /// A language model's logit for `yes` as the next token, less that for `no`.
    NextToken { yes: u32, no: Option<u32> },
}

#[derive(Deserialize)]
struct LogitScoreKeys {
    true_token_id: u32,
    false_token_id: Option<u32>,
}

/// The model's class, if it was saved for sequence classification.
pub(crate) fn classifier_class(config: &Value) -> Option<&str> {
    config["architectures"][0].as_str().filter(|it| it.ends_with("ForSequenceClassification"))
}

impl Scorer {
    /// Unset unless the model was saved for sequence classification.
    pub(crate) fn of_classifier(config: &Value) -> Result<Option<Self>> {
        let Some(class) = classifier_class(config) else { return Ok(None) };
        if is_encoder(config) && !CROSS_ENCODERS.iter().any(|name| config["model_type"] == *name) {
            return Err(format!("it is a classifier ({class:.100}) that is not supported"));
        }
        let named = config["id2label"].as_object().map(|labels| labels.len() as u64);
        // transformers leaves its default out of a config.
        match named.or(config["num_labels"].as_u64()).unwrap_or(2) {
            1 => Ok(Some(Self::Classifier)),
            labels => Err(format!(
                "it is a classifier ({class:.100}) with {labels} labels, and only one with a \
                 single label runs, as a reranker"
            )),
        }
    }

    /// `file` is [`LOGIT_SCORE`], or null.
    pub(crate) fn of_logit_score(config: &Value, file: &Value) -> Result<Self> {
        if file.is_null() {
            return Err(format!(
                "{LOGIT_SCORE} is missing; copy it from the publisher's repository"
            ));
        }
        if is_encoder(config) {
            return Err(format!("{LOGIT_SCORE} needs a model that predicts the next token"));
        }
        let LogitScoreKeys { true_token_id: yes, false_token_id: no } =
            Keys(file).read().map_err(|reason| format!("{LOGIT_SCORE}: {reason}"))?;
        let (highest, vocab_size) = (yes.max(no.unwrap_or(0)), config["vocab_size"].as_u64());
        if let Some(size) = vocab_size.filter(|&size| u64::from(highest) >= size) {
            return Err(format!("{LOGIT_SCORE} has token {highest}, but the model has {size}"));
        }
        Ok(Self::NextToken { yes, no })
    }
}
