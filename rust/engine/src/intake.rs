//! Checks, renders and tokenizes a request. That can take a second, so it never runs on the
//! thread that owns MLX.

use std::sync::Arc;

use exo_text::{EmbeddingText, Reply, TextModel};
use exo_types::generation::{
    Finish, FinishReason, GenerationError, GenerationEvent, GenerationRequest, Prompt, Stats, Usage,
};
use exo_types::prefill::Ask;
use exo_types::runner::RequestId;

use crate::embedder::Batch;
use crate::leader::{Input, Request};
use crate::replier::{Replier, Sink};
use crate::sampling::{BANNED, Sampler};
use crate::scheduler::{Job, Link};

/// The longest prompt that is counted, which bounds the tokenizer's time and memory.
const MAX_COUNTED: usize = 1 << 22;

/// How a model reads text, which depends on what it makes of it.
pub(crate) enum Reader {
    Generating(Arc<TextModel>),
    Embedding(Box<EmbeddingText>),
}

pub(crate) struct Intake {
    pub(crate) reader: Reader,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    /// Prompt and reply together.
    pub(crate) context: usize,
    pub(crate) speculation: bool,
    pub(crate) least_linked_tokens: usize,
}

impl Intake {
    pub(crate) fn prepare(
        &self,
        id: RequestId,
        request: &GenerationRequest,
        sink: Sink,
    ) -> Result<Input, GenerationError> {
        request.validate()?;
        Ok(match &self.reader {
            Reader::Generating(text) => {
                let (job, replier) = self.job(text, id, request, sink)?;
                Input::Admit(Box::new(Request {
                    job,
                    replier: Some(replier),
                    tunnel: None,
                    recording: None,
                }))
            }
            Reader::Embedding(text) => Input::Embed(Box::new(self.batch(text, id, request, sink)?)),
        })
    }

    /// The whole reply to a request that is `count_only`.
    pub(crate) fn count(&self, request: &GenerationRequest) -> Vec<GenerationEvent> {
        let prepared = self.text().and_then(|text| text.prepare(&request.prompt, MAX_COUNTED));
        let prompt_tokens = match prepared {
            Ok(prepared) => prepared.tokens.len() as u32,
            Err(error) => return vec![GenerationEvent::Failed(error)],
        };
        let finish = Finish {
            reason: FinishReason::Stop,
            stop_sequence: None,
            tool_calls: Vec::new(),
            usage: Usage { prompt_tokens, ..Usage::default() },
            stats: Stats::default(),
        };
        vec![GenerationEvent::Started { prompt_tokens }, GenerationEvent::Finished(finish)]
    }

    /// Unset if this instance cannot compute what a linked one asks for.
    pub(crate) fn export(&self, id: RequestId, ask: Ask) -> Option<Job> {
        let Ask { tokens, from, use_prefix_cache, .. } = ask;
        let length = tokens.len();
        self.text().and(self.check_tokens("prompt", &tokens)).ok()?;
        (from < length && length < self.context).then(|| Job {
            use_prefix_cache,
            link: Link::Exporting,
            ..Job::plain(id, tokens, length + 1)
        })
    }

    pub(crate) fn text(&self) -> Result<&TextModel, GenerationError> {
        match &self.reader {
            Reader::Generating(text) => Ok(text),
            Reader::Embedding(_) => Err(only_embeds()),
        }
    }

    fn batch(
        &self,
        text: &EmbeddingText,
        id: RequestId,
        request: &GenerationRequest,
        sink: Sink,
    ) -> Result<Batch, GenerationError> {
        let Prompt::Embed(embed) = &request.prompt else { return Err(only_embeds()) };
        let width = self.hidden_size;
        let dimensions = embed.dimensions.map_or(width, |count| count as usize);
        if !(1..=width).contains(&dimensions) {
            let message = format!("dimensions must be between 1 and {width}, not {dimensions}");
            return Err(GenerationError::invalid("dimensions", message));
        }
        let inputs = embed.inputs.iter().enumerate().map(|(index, input)| {
            text.tokens(&format!("input {index}"), input, self.context, embed.truncate)
        });
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        self.check_tokens("input", inputs.iter().flatten())?;
        Ok(Batch { id, inputs, done: request.resume.len(), dimensions, sink })
    }

    fn job(
        &self,
        text: &Arc<TextModel>,
        id: RequestId,
        request: &GenerationRequest,
        sink: Sink,
    ) -> Result<(Job, Replier), GenerationError> {
        self.check_tokens("logit_bias", request.sampling.logit_bias.keys())?;
        self.check_tokens("resume", &request.resume)?;
        // The reply needs room for one token at least.
        let prepared = text.prepare(&request.prompt, self.context - 1)?;
        self.check_tokens("prompt", &prepared.tokens)?;
        let reply = Reply::new(&prepared, &request.stop, request.bench);
        let guide = text.guide(request, &prepared)?;

        let mut sampler = Sampler::new(&request.sampling);
        sampler.top_logprobs = request.top_logprobs.map(|count| count as usize);
        sampler.allowed = guide.as_ref().map(|_| Vec::new());
        let stops = text.stop_tokens();
        if request.bench {
            sampler.biases.retain(|(token, _)| !stops.contains(token));
            sampler.biases.extend(
                stops
                    .iter()
                    .filter(|&&token| (token as usize) < self.vocab_size)
                    .map(|&token| (token, BANNED)),
            );
        }
        let prompt_length = prepared.tokens.len();
        // The system prompt ends at the first stop token, and the history at the last.
        let mut message_ends =
            (1..prompt_length).filter(|&end| stops.contains(&prepared.tokens[end - 1]));
        let job = Job {
            id,
            boundaries: message_ends.next().into_iter().chain(message_ends.next_back()).collect(),
            tokens: [&prepared.tokens[..], &request.resume].concat(),
            images: prepared.images,
            prompt_length,
            max_length: request
                .max_tokens
                .map_or(self.context, |count| self.context.min(prompt_length + count as usize)),
            sampler,
            use_prefix_cache: request.use_prefix_cache,
            // A guess would need the allowed tokens after it, before it is known to be right.
            speculate: request.speculate && self.speculation && guide.is_none(),
            link: Link::None,
        };
        Ok((job, Replier::new(Arc::clone(text), reply, guide, sink)))
    }

    pub(crate) fn check_tokens<'a>(
        &self,
        field: &str,
        tokens: impl IntoIterator<Item = &'a u32>,
    ) -> Result<(), GenerationError> {
        match tokens.into_iter().find(|&&token| token as usize >= self.vocab_size) {
            Some(token) => Err(GenerationError::invalid(
                field,
                format!("{field} has token {token}, but the model has {} tokens", self.vocab_size),
            )),
            None => Ok(()),
        }
    }
}

fn only_embeds() -> GenerationError {
    GenerationError::invalid("model", "this is an embedding model, which does not generate text")
}
