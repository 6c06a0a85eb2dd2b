//! Turns what the scheduler reports about one request into the events that its client gets.

use std::iter::repeat_n;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_text::{Delta, GrammarMatcher, Prepared, Reply, TextModel};
use exo_types::generation::{
    ErrorKind, Finish, FinishReason, GenerationError, GenerationEvent, GenerationRequest, Logprob,
    Stats, Token, TokenLogprobs, ToolCall, Usage,
};

use super::echo::Echo;
use crate::executor::peak_bytes;
use crate::output::EventSink;
use crate::protocol::Sample;
use crate::scheduler::{Demand, Job, SequenceEvent};

pub(super) enum MaskState {
    Ready,
    Late,
}

/// Its methods break when the request is over.
pub(crate) struct ReplyStream {
    text: Arc<TextModel>,
    parser: Reply,
    grammar: Option<GrammarMatcher>,
    stop_tokens: Vec<u32>,
    echo: Option<Echo>,
    sink: EventSink,
    usage: Usage,
    admitted: Option<Instant>,
    /// When this runner sampled its first token, and the reply's length then.
    first_token: Option<(Instant, u32)>,
}

impl ReplyStream {
    pub(super) fn new(
        text: Arc<TextModel>,
        request: &GenerationRequest,
        prompt: &Prepared,
        grammar: Option<GrammarMatcher>,
        sink: EventSink,
    ) -> Self {
        let mut parser = Reply::new(prompt, &request.stop, request.has_raw_output());
        parser.set_min_tokens(request.min_tokens);
        // A client that has some of the reply has had all of the prompt.
        let echoes =
            (request.echo || request.prompt_logprobs.is_some()) && request.resume.is_empty();
        Self {
            echo: echoes.then(|| Echo::new(&text, &prompt.tokens)),
            stop_tokens: prompt.stop_tokens().to_vec(),
            text,
            parser,
            grammar,
            sink,
            usage: Usage::default(),
            admitted: None,
            first_token: None,
        }
    }

    /// Announces the reply, and replays in silence what the client already has of it.
    pub(super) fn start(&mut self, job: &Job) -> ControlFlow<()> {
        self.usage.prompt_tokens = job.prompt_length as u32;
        (self.sink)(GenerationEvent::Started { prompt_tokens: self.usage.prompt_tokens })?;
        // Nothing comes before the first token, so it has no score.
        let num_unscored = if job.scoring.is_some() { 1 } else { job.prompt_length };
        self.echo(repeat_n(None, num_unscored))?;
        for position in job.prompt_length..job.tokens.len() {
            let is_last = position + 1 >= job.max_length;
            if let (_, Some(finish)) = self.detokenize(job.tokens[position], is_last) {
                return self.end(GenerationEvent::Finished(finish));
            }
        }
        ControlFlow::Continue(())
    }

    pub(super) fn on_event(&mut self, event: SequenceEvent) -> ControlFlow<()> {
        let total_tokens = self.usage.prompt_tokens;
        match event {
            SequenceEvent::Admitted { num_cached_tokens } => {
                // After a preemption it is admitted again, and only the first time counts.
                if self.admitted.is_none() {
                    self.admitted = Some(Instant::now());
                    self.usage.cached_tokens = total_tokens.min(num_cached_tokens as u32);
                }
                ControlFlow::Continue(())
            }
            SequenceEvent::Prefilled { .. } if self.usage.completion_tokens > 0 => {
                ControlFlow::Continue(())
            }
            SequenceEvent::Prefilled { num_computed } => {
                let processed_tokens = num_computed as u32;
                (self.sink)(GenerationEvent::PrefillProgress { processed_tokens, total_tokens })
            }
            SequenceEvent::Scored(scores) => {
                let logprobs: Vec<_> = scores.iter().map(|score| self.logprobs(score)).collect();
                self.echo(logprobs.into_iter())
            }
            SequenceEvent::EndedWithoutReply => {
                self.first_token = Some((Instant::now(), 0));
                let finish = self.finish(FinishReason::Length, None, Vec::new());
                self.end(GenerationEvent::Finished(finish))
            }
            SequenceEvent::Sampled { sample, is_last } => self.on_sample(&sample, is_last),
            SequenceEvent::NonFiniteLogits => {
                let message = "the model's output is not a number; its weights may be corrupt or \
                               overflow their type";
                let error = GenerationError::new(ErrorKind::Internal, message);
                self.end(GenerationEvent::Failed(error))
            }
            SequenceEvent::OutOfMemory(demand) => {
                self.end(GenerationEvent::Failed(out_of_memory(demand)))
            }
        }
    }

    /// A reply that is not constrained is always ready. One whose mask has failed ends here.
    pub(super) fn mask_state(&mut self) -> ControlFlow<(), MaskState> {
        let Some(grammar) = &mut self.grammar else {
            return ControlFlow::Continue(MaskState::Ready);
        };
        if !grammar.is_ready() {
            return ControlFlow::Continue(MaskState::Late);
        }
        match grammar.check() {
            Ok(()) => ControlFlow::Continue(MaskState::Ready),
            Err(error) => self.end(GenerationEvent::Failed(error)),
        }
    }

    pub(super) fn grammar_mut(&mut self) -> Option<&mut GrammarMatcher> {
        self.grammar.as_mut()
    }

    pub(super) fn has_quick_masks(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarMatcher::is_quick)
    }

    pub(super) fn fail(&mut self, error: GenerationError) {
        let _over: ControlFlow<()> = self.end(GenerationEvent::Failed(error));
    }

    fn end<T>(&mut self, last_event: GenerationEvent) -> ControlFlow<(), T> {
        (self.sink)(last_event)?;
        ControlFlow::Break(())
    }

    fn echo(&mut self, logprobs: impl Iterator<Item = Option<TokenLogprobs>>) -> ControlFlow<()> {
        match &mut self.echo {
            Some(echo) => echo.events(logprobs).try_for_each(&mut self.sink),
            None => ControlFlow::Continue(()),
        }
    }

    fn on_sample(&mut self, sample: &Sample, is_last: bool) -> ControlFlow<()> {
        if let Some(grammar) = &mut self.grammar
            && let Err(error) = grammar.push(sample.token)
        {
            return self.end(GenerationEvent::Failed(error));
        }
        self.first_token.get_or_insert((Instant::now(), self.usage.completion_tokens + 1));
        let (token, finish) = self.detokenize(sample.token, is_last);
        let logprobs = self.logprobs(sample);
        (self.sink)(GenerationEvent::Token(Token { logprobs, ..token }))?;
        match finish {
            Some(finish) => self.end(GenerationEvent::Finished(finish)),
            None => ControlFlow::Continue(()),
        }
    }

    fn logprobs(&self, sample: &Sample) -> Option<TokenLogprobs> {
        let describe = |&(id, logprob): &(u32, f32)| {
            let bytes = self.text.token_bytes(id);
            let token = String::from_utf8_lossy(bytes).into_owned();
            Logprob { id, token, bytes: bytes.to_vec(), logprob }
        };
        let (chosen, top) = sample.logprobs.split_first()?;
        let top = top.iter().map(describe).collect();
        Some(TokenLogprobs { chosen: describe(chosen), top, rank: sample.rank })
    }

    /// The token with the text that it releases, and the reply's ending if it has reached one.
    fn detokenize(&mut self, id: u32, is_last: bool) -> (Token, Option<Finish>) {
        self.usage.completion_tokens += 1;
        let Delta { text, reasoning, tool_calls, stop_sequence } = self.parser.push(id);
        let mut token = Token { id, text, reasoning, logprobs: None, tool_calls };
        let has_stopped = stop_sequence.is_some() || self.stop_tokens.contains(&id);
        if !has_stopped && !is_last {
            return (token, None);
        }
        let tail = self.parser.finish();
        token.text += &tail.text;
        token.reasoning += &tail.reasoning;
        token.tool_calls.extend(tail.call_deltas);
        let reason = if !has_stopped || tail.has_incomplete_call {
            FinishReason::Length
        } else if tail.tool_calls.is_empty() {
            FinishReason::Stop
        } else {
            FinishReason::ToolCalls
        };
        (token, Some(self.finish(reason, stop_sequence, tail.tool_calls)))
    }

    fn finish(
        &self,
        reason: FinishReason,
        stop_sequence: Option<String>,
        tool_calls: Vec<ToolCall>,
    ) -> Finish {
        let usage = Usage { reasoning_tokens: self.parser.reasoning_tokens(), ..self.usage };
        Finish { reason, stop_sequence, tool_calls, usage, stats: self.stats() }
    }

    fn stats(&self) -> Stats {
        let mut stats = Stats { peak_memory_bytes: peak_bytes(), ..Stats::default() };
        if let (Some(admitted), Some((first_token, length))) = (self.admitted, self.first_token) {
            let rate =
                |tokens: u32, time: Duration| f64::from(tokens) / time.as_secs_f64().max(1e-9);
            let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = self.usage;
            stats.prompt_tps = rate(prompt_tokens - cached_tokens, first_token - admitted);
            stats.generation_tps = rate(completion_tokens - length, first_token.elapsed());
        }
        stats
    }
}

pub(super) fn out_of_memory(Demand { length, image_bytes }: Demand) -> GenerationError {
    let mut needs = format!("a cache of {length} tokens");
    if image_bytes > 0 {
        needs += &format!(" and {} MiB to encode its images", image_bytes.div_ceil(1 << 20));
    }
    let message = format!(
        "not enough memory: this request needs {needs}, which is more than the model now has; \
         stop another model or program on its nodes, or make the request smaller"
    );
    GenerationError::new(ErrorKind::Unavailable, message)
}
