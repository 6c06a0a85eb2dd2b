//! Turns what the scheduler reports about one request into the events that its client gets.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use exo_text::{Guide, Reply, TextModel, TokenSet};
use exo_types::generation::{
    ErrorKind, Finish, FinishReason, GenerationError, GenerationEvent, Logprob, Stats, Token,
    TokenLogprobs, Usage,
};

use crate::memory::peak_bytes;
use crate::plan::Sample;
use crate::scheduler::{Job, Notice};

/// Takes a request's events, and breaks when nobody listens any more.
pub(crate) type Sink = Box<dyn FnMut(GenerationEvent) -> ControlFlow<()> + Send>;

/// Its methods break when the request is over.
pub(crate) struct Replier {
    text: Arc<TextModel>,
    reply: Reply,
    guide: Option<Guide>,
    sink: Sink,
    usage: Usage,
    admitted: Option<Instant>,
    /// When this runner drew its first token, and the reply's length then.
    first_token: Option<(Instant, u32)>,
}

impl Replier {
    pub(crate) fn new(
        text: Arc<TextModel>,
        reply: Reply,
        guide: Option<Guide>,
        sink: Sink,
    ) -> Self {
        Self {
            text,
            reply,
            guide,
            sink,
            usage: Usage::default(),
            admitted: None,
            first_token: None,
        }
    }

    /// Announces the reply, and replays in silence what the client already has of it.
    pub(crate) fn start(&mut self, job: &Job) -> ControlFlow<()> {
        self.usage.prompt_tokens = job.prompt_length as u32;
        (self.sink)(GenerationEvent::Started { prompt_tokens: self.usage.prompt_tokens })?;
        for (length, &token) in (1..).zip(&job.tokens).skip(job.prompt_length) {
            if let (_, Some(finish)) = self.read(token, length >= job.max_length) {
                return self.end(GenerationEvent::Finished(finish));
            }
        }
        ControlFlow::Continue(())
    }

    pub(crate) fn tell(&mut self, notice: Notice) -> ControlFlow<()> {
        let total_tokens = self.usage.prompt_tokens;
        match notice {
            // A sequence that was set aside is admitted again; only the first time counts.
            Notice::Admitted { .. } if self.admitted.is_some() => ControlFlow::Continue(()),
            Notice::Admitted { cached } => {
                self.admitted = Some(Instant::now());
                self.usage.cached_tokens = total_tokens.min(cached as u32);
                ControlFlow::Continue(())
            }
            Notice::Prefilled { .. } if self.usage.completion_tokens > 0 => {
                ControlFlow::Continue(())
            }
            Notice::Prefilled { tokens } => (self.sink)(GenerationEvent::PrefillProgress {
                processed_tokens: tokens as u32,
                total_tokens,
            }),
            Notice::Drawn { sample, last } => self.drawn(&sample, last),
            Notice::Broken => {
                let message = "the model's output is not a number; its weights may be corrupt or overflow their type";
                self.end(GenerationEvent::Failed(GenerationError::new(
                    ErrorKind::Internal,
                    message,
                )))
            }
        }
    }

    /// The tokens that a constrained reply may go on with.
    pub(crate) fn allowed(&mut self) -> ControlFlow<(), Option<TokenSet>> {
        match self.guide.as_mut().map(Guide::allowed).transpose() {
            Ok(allowed) => ControlFlow::Continue(allowed),
            Err(error) => self.end(GenerationEvent::Failed(error)).map_continue(|()| None),
        }
    }

    pub(crate) fn fail(mut self, error: GenerationError) {
        let _over = self.end(GenerationEvent::Failed(error));
    }

    fn end(&mut self, event: GenerationEvent) -> ControlFlow<()> {
        (self.sink)(event)?;
        ControlFlow::Break(())
    }

    fn drawn(&mut self, sample: &Sample, last: bool) -> ControlFlow<()> {
        if let Some(Err(error)) = self.guide.as_mut().map(|guide| guide.push(sample.token)) {
            return self.end(GenerationEvent::Failed(error));
        }
        self.first_token.get_or_insert((Instant::now(), self.usage.completion_tokens + 1));
        let (mut token, finish) = self.read(sample.token, last);
        let mut logprobs = sample.logprobs.iter().map(|&(token, logprob)| {
            let bytes = self.text.token_bytes(token);
            Logprob {
                token: String::from_utf8_lossy(bytes).into_owned(),
                bytes: bytes.to_vec(),
                logprob,
            }
        });
        token.logprobs =
            logprobs.next().map(|chosen| TokenLogprobs { chosen, top: logprobs.collect() });
        (self.sink)(GenerationEvent::Token(token))?;
        finish
            .map_or(ControlFlow::Continue(()), |finish| self.end(GenerationEvent::Finished(finish)))
    }

    fn read(&mut self, id: u32, last: bool) -> (Token, Option<Finish>) {
        self.usage.completion_tokens += 1;
        let piece = self.reply.push(id);
        let mut token = Token { id, text: piece.text, reasoning: piece.reasoning, logprobs: None };
        let stopped = piece.stop_sequence.is_some() || self.text.stop_tokens().contains(&id);
        if !stopped && !last {
            return (token, None);
        }
        let tail = self.reply.finish();
        token.text += &tail.text;
        token.reasoning += &tail.reasoning;
        let reason = match (stopped, tail.tool_calls.is_empty()) {
            (false, _) => FinishReason::Length,
            (true, true) => FinishReason::Stop,
            (true, false) => FinishReason::ToolCalls,
        };
        let usage = Usage { reasoning_tokens: self.reply.reasoning_tokens(), ..self.usage };
        (
            token,
            Some(Finish {
                reason,
                stop_sequence: piece.stop_sequence,
                tool_calls: tail.tool_calls,
                usage,
                stats: self.stats(),
            }),
        )
    }

    fn stats(&self) -> Stats {
        let mut stats = Stats { peak_memory_bytes: peak_bytes(), ..Stats::default() };
        if let (Some(admitted), Some((first, length))) = (self.admitted, self.first_token) {
            let rate = |tokens: u32, seconds: f64| f64::from(tokens) / seconds.max(1e-9);
            stats.prompt_tps = rate(
                self.usage.prompt_tokens - self.usage.cached_tokens,
                (first - admitted).as_secs_f64(),
            );
            stats.generation_tps =
                rate(self.usage.completion_tokens - length, first.elapsed().as_secs_f64());
        }
        stats
    }
}
