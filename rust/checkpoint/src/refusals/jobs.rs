//! Models that were trained for work that is not done here. Their layers would load, and give
//! text or vectors that mean nothing.

use serde_json::Value;

use crate::keys::Result;

/// How the class in `architectures` ends, and what such a model is for. A sequence classifier may
/// be a reranker, which [`crate::EmbeddingSettings`] decides.
const JOBS: [(&str, &str); 7] = [
    ("ForTokenClassification", "labels tokens"),
    ("ForQuestionAnswering", "finds an answer's place in a text"),
    ("ForMultipleChoice", "chooses among answers"),
    ("ForImageClassification", "classifies images"),
    ("RewardModel", "scores replies"),
    ("DraftModel", "drafts tokens for another model"),
    ("Eagle3", "drafts tokens for another model"),
];

/// `files` are the names in the model's folder or repository.
pub fn check_job<'a>(config: &Value, files: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let Some((_, job)) = JOBS.into_iter().find(|(ending, _)| class.ends_with(ending)) else {
        return Ok(());
    };
    // sentence-transformers may keep the class of the model that its training began with.
    let is_pooled = |name: &str| name == "modules.json" || name.starts_with("1_Pooling");
    if files.into_iter().any(is_pooled) {
        return Ok(());
    }
    Err(format!(
        "config.json says that it is a {class:.100}, which {job}; such models are not supported"
    ))
}
