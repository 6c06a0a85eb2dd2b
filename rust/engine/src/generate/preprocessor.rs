//! Renders and tokenizes a prompt, and makes a job of it.

use std::iter::repeat;
use std::sync::Arc;
use std::time::Instant;

use exo_models::EncodingCosts;
use exo_text::{Prepared, TextModel};
use exo_types::generation::{
    ErrorKind, Finish, FinishReason, GenerationError, GenerationEvent, GenerationRequest,
    MAX_COUNTED_TOKENS, Stats, Usage,
};
use exo_types::prefill::Ask;
use exo_types::runner::RequestId;
use parking_lot::Mutex;

use super::command::{Command, Submission};
use super::context_length::ContextLength;
use super::echo::Echo;
use super::reply_stream::{ReplyStream, out_of_memory};
use super::snapshot_points::{is_spelled_as_marker, snapshot_points};
use crate::kv_transfer::KvTransfer;
use crate::output::Outbox;
use crate::protocol::SamplerParams;
use crate::scheduler::{Demand, Job, Link, Scoring};
use crate::service::{Preprocessor, Request, check_tokens};
use crate::trace::Recording;

/// The longest prompt that is given back without being run, unless the context is longer. Its events
/// all exist at once, at about 200 bytes a token.
const MAX_ECHOED_TOKENS: usize = 1 << 18;

pub(crate) struct PromptPreprocessor {
    pub(super) text: Arc<TextModel>,
    pub(super) vocab_size: usize,
    /// The leader changes it.
    pub(super) context_length: Arc<Mutex<ContextLength>>,
    /// The model's own context.
    pub(super) model_limit: usize,
    /// This instance's, with any amount of memory.
    pub(super) context_limit: usize,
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
        check_tokens("stop_token_ids", &body.stop_token_ids, self.vocab_size)?;
        let context = *self.context_length.lock();
        let context_length = context.settled(Instant::now());
        let prompt = self.tokenize(body, context.current, context_length)?;
        check_tokens("prompt", &prompt.tokens, self.vocab_size)?;
        let grammar = self.text.grammar_matcher(body, &prompt)?;
        let is_constrained = grammar.is_some();
        let reply = ReplyStream::new(Arc::clone(&self.text), body, &prompt, grammar, sink);
        let sampler = self.sampler(body, &prompt);
        // A client that has some of the reply has had the scores.
        let top_logprobs = body.prompt_logprobs.filter(|_| body.resume.is_empty());
        let scoring =
            top_logprobs.map(|count| Scoring { top_logprobs: count as usize, num_scored: 0 });

        // The other instance is sent tokens alone and returns a cache alone, so it can neither
        // prefill images nor score.
        let link = link.filter(|_| prompt.images.views.is_empty() && scoring.is_none());
        let trace = recording.as_ref().map(Recording::name);
        let transfer = link.map(|outbox| KvTransfer::importing(id, outbox, trace));

        let prompt_length = prompt.tokens.len();
        let wanted_length = body.max_tokens.map_or(usize::MAX, |it| prompt_length + it as usize);
        // A reply that resumes where there is less memory must not pass for one that is complete.
        let length = prompt_length + body.resume.len();
        if length > context_length && context_length < wanted_length.min(self.model_limit) {
            if length > self.context_limit {
                let limit = self.context_limit;
                let message = format!(
                    "the reply has {length} tokens with its prompt, \
                     and the instance that would continue it takes {limit}."
                );
                return Err(GenerationError::new(ErrorKind::ContextLengthExceeded, message));
            }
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
            sampler,
            is_constrained,
            had_late_mask: false,
            use_prefix_cache: body.use_prefix_cache,
            speculate: body.speculate && self.speculation,
            link: match transfer {
                Some(_) => Link::MayImport { min_tokens: self.min_linked_tokens },
                None => Link::None,
            },
            scoring,
            was_preempted: false,
            waits_as_long: false,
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
        let reply_room = usize::from(body.max_tokens != Some(0));
        let within =
            |context: usize| self.text.prepare_request(body, context.saturating_sub(reply_room));
        match within(current) {
            Err(refusal)
                if refusal.kind == ErrorKind::ContextLengthExceeded && settled > current =>
            {
                within(settled).map_err(|_| refusal)
            }
            result => result,
        }
    }

    /// The whole answer to a `count_only` request, whose prompt may be longer than the context.
    pub(crate) fn count_tokens(
        &self,
        body: &GenerationRequest,
    ) -> Result<Vec<GenerationEvent>, GenerationError> {
        body.validate()?;
        let limit =
            if body.echo { MAX_ECHOED_TOKENS.max(self.model_limit) } else { MAX_COUNTED_TOKENS };
        let tokens = self.text.prepare_request(body, limit)?.tokens;
        let prompt_tokens = tokens.len() as u32;
        let mut events = vec![GenerationEvent::Started { prompt_tokens }];
        if body.echo {
            events.extend(Echo::new(&self.text, &tokens).events(repeat(None)));
        }
        events.push(GenerationEvent::Finished(Finish {
            reason: FinishReason::Stop,
            stop_sequence: None,
            tool_calls: Vec::new(),
            usage: Usage { prompt_tokens, ..Usage::default() },
            stats: Stats::default(),
        }));
        Ok(events)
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

    fn sampler(&self, body: &GenerationRequest, prompt: &Prepared) -> SamplerParams {
        let sampling = body.sampling.clone().or_defaults(self.text.sampling_defaults());
        let mut sampler = SamplerParams::new(&sampling);
        sampler.top_logprobs = body.top_logprobs.map(|count| count as usize);
        let stop_tokens = prompt.stop_tokens().iter().copied();
        let stop_tokens = stop_tokens.filter(|&token| (token as usize) < self.vocab_size);
        if body.ignores_eos() {
            // As in vLLM, the tokens that the request names still end it.
            for token in stop_tokens.clone().filter(|token| !body.stop_token_ids.contains(token)) {
                sampler.ban(token);
            }
        }
        if body.min_tokens > 0 {
            sampler.min_tokens = body.min_tokens as usize;
            sampler.early_bans = stop_tokens.collect();
        }
        sampler
    }

    fn snapshot_points(&self, prompt: &[u32]) -> Vec<usize> {
        let is_marker = |token| is_spelled_as_marker(self.text.token_bytes(token));
        snapshot_points(prompt, self.text.stop_tokens(), is_marker)
    }
}
