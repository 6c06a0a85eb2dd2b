//! Tokenizes the inputs of a request for embeddings, or the pairs of one for reranking.

use std::path::Path;

use exo_models::{EmbeddingSettings, ModelInfo};
use exo_text::{EmbeddingText, PairText};
use exo_types::ModelTask;
use exo_types::generation::{EmbedInput, GenerationError, Prompt};
use exo_types::runner::RequestId;

use crate::error::Result;
use crate::output::EventSink;
use crate::service::{Preprocessor, Request, check_tokens};

/// One request, tokenized.
pub(crate) struct Batch {
    pub(super) id: RequestId,
    pub(super) inputs: Inputs,
    /// How many of their results the client already has.
    pub(super) num_done: usize,
    pub(super) sink: EventSink,
}

pub(crate) struct Inputs {
    pub(super) tokens: Vec<Vec<u32>>,
    /// Where each pair's tokens of the second type start. Empty for lone texts.
    pub(super) second_texts: Vec<usize>,
    pub(super) output: Output,
}

/// What the client gets for each input.
#[derive(Clone, Copy)]
pub(super) enum Output {
    UnitVector { dimensions: usize },
    Probability,
    Logit,
}

/// The tokenizer of one kind of model, which takes one kind of prompt.
pub(crate) trait InputText: Sized + Send + Sync + 'static {
    const TASK: ModelTask;

    fn load(folder: &Path, settings: &EmbeddingSettings) -> Result<Self>;

    fn inputs(&self, prompt: &Prompt, limits: &Limits) -> Result<Inputs, GenerationError>;
}

pub(crate) struct Limits {
    vocab_size: usize,
    /// Of a whole vector.
    dimensions: usize,
    /// Inputs are truncated to this alone, so that a result does not depend on the memory.
    model_limit: usize,
}

pub(crate) struct InputPreprocessor<T> {
    text: T,
    limits: Limits,
    /// Of one input, with the memory that there was at the start.
    context_length: usize,
}

impl<T> InputPreprocessor<T> {
    pub(super) fn new(
        text: T,
        info: &ModelInfo,
        model_limit: usize,
        context_length: usize,
    ) -> Self {
        let limits = Limits {
            vocab_size: info.vocab_size,
            dimensions: info.embeds.map_or(info.hidden_size, |it| it.dimensions(info.hidden_size)),
            model_limit,
        };
        Self { text, limits, context_length }
    }
}

impl<T: InputText> Preprocessor for InputPreprocessor<T> {
    type Command = Batch;

    fn context_length(&self) -> usize {
        self.context_length
    }

    fn prepare(
        &self,
        Request { id, body, sink, .. }: Request<'_>,
    ) -> Result<Batch, GenerationError> {
        let inputs = self.text.inputs(&body.prompt, &self.limits)?;
        check_tokens("input", inputs.tokens.iter().flatten(), self.limits.vocab_size)?;
        Ok(Batch { id, inputs, num_done: body.resume.len(), sink })
    }
}

impl InputText for EmbeddingText {
    const TASK: ModelTask = ModelTask::TextEmbedding;

    fn load(folder: &Path, settings: &EmbeddingSettings) -> Result<Self> {
        Ok(Self::load(folder, settings.lowercase)?)
    }

    fn inputs(&self, prompt: &Prompt, limits: &Limits) -> Result<Inputs, GenerationError> {
        let Prompt::Embed(embed) = prompt else { return Err(prompt.not_for("this", Self::TASK)) };
        let width = limits.dimensions;
        let dimensions = embed.dimensions.map_or(width, |count| count as usize);
        if !(1..=width).contains(&dimensions) {
            let message = format!("dimensions must be between 1 and {width}, not {dimensions}");
            return Err(GenerationError::invalid("dimensions", message));
        }
        let mut tokens = Vec::new();
        for (index, input) in embed.inputs.iter().enumerate() {
            let name = format!("input {index}");
            tokens.push(self.tokens(&name, input, limits.model_limit, embed.truncate)?);
            if let (EmbedInput::Tokens(given), true) = (input, embed.require_special_tokens) {
                self.check_own_tokens(&name, given)?;
            }
        }
        Ok(Inputs { tokens, second_texts: Vec::new(), output: Output::UnitVector { dimensions } })
    }
}

impl InputText for PairText {
    const TASK: ModelTask = ModelTask::TextRanking;

    fn load(folder: &Path, settings: &EmbeddingSettings) -> Result<Self> {
        Ok(Self::load(folder, settings)?)
    }

    fn inputs(&self, prompt: &Prompt, limits: &Limits) -> Result<Inputs, GenerationError> {
        let Prompt::Rerank(rerank) = prompt else { return Err(prompt.not_for("this", Self::TASK)) };
        let pairs = self.pairs(rerank, limits.model_limit)?.into_iter();
        let (tokens, second_texts) = pairs.map(|pair| (pair.tokens, pair.second_text)).unzip();
        let output = if rerank.raw_scores { Output::Logit } else { Output::Probability };
        Ok(Inputs { tokens, second_texts, output })
    }
}
