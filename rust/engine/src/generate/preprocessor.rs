//! Renders and tokenizes a prompt, and makes a job of it.

use std::sync::Arc;
use std::time::Instant;

use exo_models::EncodingCosts;
use exo_text::{Prepared, Reply, TextModel};
use exo_types::generation::{ErrorKind, GenerationError, GenerationRequest, MAX_COUNTED_TOKENS};
use exo_types::prefill::Ask;
use exo_types::runner::RequestId;
use parking_lot::Mutex;

use super::command::{Command, Submission};
use super::context_length::ContextLength;
use super::reply_stream::{ReplyStream, out_of_memory};
use crate::kv_transfer::KvTransfer;
use crate::output::Outbox;
use crate::protocol::SamplerParams;
use crate::scheduler::{Demand, Job, Link};
use crate::service::{Preprocessor, Request, check_tokens};
use crate::trace::Recording;

pub(crate) struct PromptPreprocessor {
    pub(super) text: Arc<TextModel>,
    pub(super) vocab_size: usize,
    /// The leader changes it.
    pub(super) context_length: Arc<Mutex<ContextLength>>,
    /// The context with any amount of memory.
    pub(super) model_limit: usize,
    pub(super) encoding_costs: Option<EncodingCosts>,
    pub(super) speculation: bool,
    pub(super) min_linked_tokens: usize,
}

impl Preprocessor for PromptPreprocessor {
    type Command = Command;

    fn context_length(&self) -> usize {
        self.context_length.lock().current
    }

    fn prepare(&self, request: Request<'_>) -> Result<Command, GenerationError> {
        let Request { id, body, sink, link, recording } = request;
        check_tokens("logit_bias", body.sampling.logit_bias.keys(), self.vocab_size)?;
        check_tokens("resume", &body.resume, self.vocab_size)?;
        let context = *self.context_length.lock();
        let context_length = context.settled(Instant::now());
        let prompt = self.tokenize(body, context.current, context_length)?;
        check_tokens("prompt", &prompt.tokens, self.vocab_size)?;
        let parser = Reply::new(&prompt, &body.stop, body.has_raw_output());
        let grammar = self.text.grammar_matcher(body, &prompt)?;
        let is_constrained = grammar.is_some();
        let reply = ReplyStream::new(Arc::clone(&self.text), parser, grammar, sink);

        // The other instance is sent tokens alone, so it cannot prefill images.
        let link = link.filter(|_| prompt.images.views.is_empty());
        let trace = recording.as_ref().map(Recording::name);
        let transfer = link.map(|outbox| KvTransfer::importing(id, outbox, trace));

        let prompt_length = prompt.tokens.len();
        let wanted_length = body.max_tokens.map_or(usize::MAX, |it| prompt_length + it as usize);
        // A reply that resumes where there is less memory must not pass for one that is complete.
        let length = prompt_length + body.resume.len();
        if length > context_length && context_length < wanted_length.min(self.model_limit) {
            return Err(out_of_memory(Demand { length, image_bytes: 0 }));
        }
        let views = &prompt.images.views;
        let image_bytes = self.encoding_costs.map_or(0, |costs| costs.peak_bytes(views));
        let job = Job {
            id,
            snapshot_points: self.snapshot_points(&prompt.tokens),
            tokens: [&prompt.tokens[..], &body.resume].concat(),
            images: prompt.images,
            image_bytes,
            prompt_length,
            max_length: wanted_length.min(context_length),
            sampler: self.sampler(body, is_constrained),
            use_prefix_cache: body.use_prefix_cache,
            // A draft token would need the mask after it, before it is known to be right.
            speculate: body.speculate && self.speculation && !is_constrained,
            link: match transfer {
                Some(_) => Link::MayImport { min_tokens: self.min_linked_tokens },
                None => Link::None,
            },
        };
        Ok(Command::Submit(Box::new(Submission { job, reply: Some(reply), transfer, recording })))
    }
}

impl PromptPreprocessor {
    pub(crate) fn text(&self) -> &TextModel {
        &self.text
    }

    /// Clients shorten their history when told that it is too long. So a prompt that fits the
    /// `settled` context is let through, for the leader to refuse if memory is still short.
    fn tokenize(
        &self,
        body: &GenerationRequest,
        current: usize,
        settled: usize,
    ) -> Result<Prepared, GenerationError> {
        // The reply needs room for one token at least.
        let within = |context: usize| self.text.prepare(&body.prompt, context.saturating_sub(1));
        match within(current) {
            Err(refusal)
                if refusal.kind == ErrorKind::ContextLengthExceeded && settled > current =>
            {
                within(settled).map_err(|_| refusal)
            }
            result => result,
        }
    }

    /// The prompt may be longer than the context.
    pub(crate) fn count_tokens(&self, body: &GenerationRequest) -> Result<usize, GenerationError> {
        body.validate()?;
        Ok(self.text.prepare(&body.prompt, MAX_COUNTED_TOKENS)?.tokens.len())
    }

    /// For a prompt that a linked instance asks this one to prefill.
    pub(crate) fn prepare_export(
        &self,
        id: RequestId,
        ask: Ask,
        outbox: Outbox,
    ) -> Result<Command, GenerationError> {
        let Ask { tokens, from, use_prefix_cache, trace } = ask;
        check_tokens("prompt", &tokens, self.vocab_size)?;
        let length = tokens.len();
        let context = self.context_length();
        if from >= length || length >= context {
            let message =
                format!("tokens {from} to {length} are not within a context of {context}");
            return Err(GenerationError::invalid("prompt", message));
        }
        Ok(Command::Submit(Box::new(Submission {
            job: Job { use_prefix_cache, link: Link::Export, ..Job::plain(id, tokens, length + 1) },
            reply: None,
            recording: trace.map(|name| Recording::new(name, outbox.clone())),
            transfer: Some(KvTransfer::exporting(id, outbox, from)),
        })))
    }

    fn sampler(&self, body: &GenerationRequest, is_constrained: bool) -> SamplerParams {
        let mut sampler = SamplerParams::new(&body.sampling);
        sampler.top_logprobs = body.top_logprobs.map(|count| count as usize);
        sampler.allowed_tokens = is_constrained.then(Vec::new);
        if body.ignores_eos() {
            for &token in self.text.stop_tokens() {
                if (token as usize) < self.vocab_size {
                    sampler.ban(token);
                }
            }
        }
        sampler
    }

    /// The system prompt ends at the first stop token, and the history at the last.
    fn snapshot_points(&self, prompt: &[u32]) -> Vec<usize> {
        let stop_tokens = self.text.stop_tokens();
        let mut message_ends =
            (1..prompt.len()).filter(|&end| stop_tokens.contains(&prompt[end - 1]));
        [message_ends.next(), message_ends.next_back()].into_iter().flatten().collect()
    }
}
