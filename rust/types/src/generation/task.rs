//! Which kind of model a prompt is for, and what another kind says to it.

use super::{GenerationError, Prompt};
use crate::ModelTask;

impl Prompt {
    pub fn task(&self) -> ModelTask {
        match self {
            Self::Embed(_) => ModelTask::TextEmbedding,
            Self::Rerank(_) => ModelTask::TextRanking,
            Self::Image(image) => image.task(),
            Self::Chat(_) | Self::Text(_) | Self::Tokens(_) | Self::Infill { .. } => {
                ModelTask::TextGeneration
            }
        }
    }

    /// The refusal of a `model` that was made for another task.
    pub fn not_for(&self, model: &str, made_for: ModelTask) -> GenerationError {
        made_for.refusal(model, self.task())
    }
}

impl ModelTask {
    /// Completes "this is …".
    pub const fn model_kind(self) -> &'static str {
        match self {
            Self::TextGeneration => "a language model",
            Self::TextEmbedding => "an embedding model",
            Self::TextRanking => "a reranker",
            Self::TextToImage | Self::ImageToImage => "an image model",
        }
    }

    /// What a `model` for this task says when it is `asked` for another.
    pub fn refusal(self, model: &str, asked: Self) -> GenerationError {
        let (fault, remedy) = match asked {
            Self::TextGeneration => ("does not generate text", "; use a chat model"),
            Self::TextEmbedding => (
                "is not an embedding model",
                "; use one such as sentence-transformers/all-MiniLM-L6-v2",
            ),
            Self::TextRanking => {
                ("is not a reranker", "; use one such as cross-encoder/ms-marco-MiniLM-L6-v2")
            }
            Self::TextToImage => ("does not make images from text alone", ""),
            Self::ImageToImage => ("does not edit images", ""),
        };
        let own_use = match self {
            Self::TextEmbedding => ", for /v1/embeddings or Model.embed",
            Self::TextRanking => ", for /v1/rerank or Model.rerank",
            Self::TextToImage => ", for /v1/images/generations",
            Self::ImageToImage => ", for /v1/images/edits",
            Self::TextGeneration => "",
        };
        let kind = self.model_kind();
        GenerationError::invalid("model", format!("{model} {fault}{remedy}. It is {kind}{own_use}"))
    }
}
