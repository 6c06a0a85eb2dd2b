//! Computes a reply's masks on a thread of its own, so that a costly one delays only that reply.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use exo_types::generation::{ErrorKind, GenerationError};
use llguidance::api::TopLevelGrammar;
use llguidance::{CancellationHandle, Matcher, ParserFactory};

use super::answer_check::AnswerCheck;
use super::budget::Reservation;
use super::masks::{Mask, Masks, Request, TokenSet};
use crate::sandbox::GRAMMAR_LIMITS;

/// Nearly every mask takes less than this, and a step that waits for it stays one batch.
pub const MASK_GRACE: Duration = Duration::from_millis(5);
/// llguidance's limits on a mask's work end it far sooner. This is for what they do not count.
const MASK_DEADLINE: Duration = Duration::from_secs(30);

/// What a reply is held to.
pub(super) struct Constraint {
    pub grammar: TopLevelGrammar,
    pub check: Option<AnswerCheck>,
    /// The part of the request that asked for it, and what an error calls it.
    pub field: &'static str,
    pub noun: &'static str,
}

/// Follows one reply. Like a `Reply`, it is a function of the tokens pushed.
pub struct GrammarMatcher {
    requests: Sender<Request>,
    masks: Receiver<Result<Mask, String>>,
    next: NextMask,
    /// The tokens of the latest draft, and the mask after each. Of all these masks and `next`, only
    /// the last can be computing or have failed.
    draft: VecDeque<(u32, NextMask)>,
    /// Masks that are still to come, for drafts that have been dropped.
    num_unwanted: usize,
    cancellation: Option<CancellationHandle>,
    stop_tokens: Arc<[u32]>,
    noun: &'static str,
    _memory: Reservation,
}

enum NextMask {
    Computing {
        since: Instant,
    },
    /// Or the cause of its failure.
    Ready(Result<Mask, String>),
}

impl NextMask {
    fn computing() -> Self {
        Self::Computing { since: Instant::now() }
    }

    fn get(&self) -> Option<&Mask> {
        match self {
            Self::Ready(Ok(mask)) => Some(mask),
            _ => None,
        }
    }
}

impl GrammarMatcher {
    /// Waits for the first mask after `resume`, since some faults show only then. The grammar must
    /// have compiled in the sandbox, whose stack is as large as this thread's.
    pub(super) fn start(
        factory: Arc<ParserFactory>,
        Constraint { grammar, check, field, noun }: Constraint,
        memory: Reservation,
        resume: &[u32],
        stop_tokens: Arc<[u32]>,
    ) -> Result<Self, GenerationError> {
        let resume: Vec<u32> =
            resume.iter().copied().filter(|token| !stop_tokens.contains(token)).collect();
        let (requests, requested) = mpsc::channel();
        let (computed, masks) = mpsc::channel();
        let (compiled, handle) = mpsc::channel();
        let stops = stop_tokens.clone();
        let work = move || {
            let parser = factory.create_parser(grammar);
            let matcher = Matcher::new(parser).into_cancellable();
            compiled.send(matcher.cancellation_handle()).ok();
            let mut masks = Masks::new(matcher, check, stops);
            // Both channels close when the reply ends.
            computed.send(masks.after(&resume)).ok();
            for mask in requested.iter().filter_map(|request| masks.answer(request)) {
                computed.send(mask).ok();
            }
        };
        let stack_bytes = GRAMMAR_LIMITS.stack_bytes();
        let thread = thread::Builder::new().name("exo-grammar".into()).stack_size(stack_bytes);
        thread.spawn(work).map_err(|error| {
            let message = format!("cannot start a thread for the reply's grammar: {error}");
            GenerationError::new(ErrorKind::Overloaded, message)
        })?;

        let cancellation = handle.recv().ok().flatten();
        let mut matcher = Self {
            requests,
            masks,
            next: NextMask::computing(),
            draft: VecDeque::new(),
            num_unwanted: 0,
            cancellation,
            stop_tokens,
            noun,
            _memory: memory,
        };
        if let Err(cause) = matcher.mask() {
            let message = format!("the {noun} cannot be enforced: {cause}");
            return Err(GenerationError::invalid(field, message));
        }
        Ok(matcher)
    }

    /// The tokens that keep the reply valid. Stop tokens are among them once it is complete.
    /// Blocks unless [`Self::is_ready`].
    pub fn allowed(&mut self) -> Result<TokenSet, GenerationError> {
        Ok(self.checked_mask()?.allowed.clone())
    }

    /// As [`Self::allowed`], but only for its error.
    pub fn check(&mut self) -> Result<(), GenerationError> {
        self.checked_mask().map(drop)
    }

    /// Takes one of the allowed tokens, and starts on the next mask unless a draft has it.
    pub fn push(&mut self, token: u32) -> Result<(), GenerationError> {
        if self.stop_tokens.contains(&token) {
            return Ok(());
        }
        if !contains(&self.checked_mask()?.allowed, token) {
            return Err(lost(self.noun, "a token was sampled that it does not allow"));
        }
        // If the thread has gone, waiting for a mask says so.
        if self.draft.front().is_some_and(|(first, mask)| *first == token && mask.get().is_some()) {
            self.next = self.draft.pop_front().expect("it was just there").1;
            self.requests.send(Request::Accept).ok();
        } else {
            self.truncate_draft(0);
            self.next = NextMask::computing();
            self.requests.send(Request::Push(token)).ok();
        }
        Ok(())
    }

    /// The mask after the reply and then `drafts`. It is unset if the grammar does not allow them,
    /// or if a mask has failed or has taken more than `patience`. The reply is unaffected.
    pub fn mask_after(&mut self, drafts: &[u32], patience: Duration) -> Option<&Mask> {
        for (length, &token) in drafts.iter().enumerate() {
            if self.draft.get(length).is_none_or(|(known, _)| *known != token) {
                let is_allowed = contains(&self.mask_at(length).get()?.allowed, token);
                if !is_allowed || self.stop_tokens.contains(&token) {
                    return None;
                }
                self.truncate_draft(length);
                self.draft.push_back((token, NextMask::computing()));
                self.requests.send(Request::Draft { length, token }).ok();
            }
            if let NextMask::Computing { since } = *self.mask_at(length + 1) {
                self.wait(patience.saturating_sub(since.elapsed()));
            }
        }
        self.mask_at(drafts.len()).get()
    }

    /// Whether the latest mask took so little time that a step can wait for those of a draft.
    pub fn is_quick(&self) -> bool {
        self.next.get().is_some_and(|mask| mask.took < MASK_GRACE)
    }

    fn mask_at(&self, num_drafts: usize) -> &NextMask {
        num_drafts.checked_sub(1).map_or(&self.next, |index| &self.draft[index].1)
    }

    fn truncate_draft(&mut self, length: usize) {
        let dropped = self.draft.drain(length..);
        self.num_unwanted +=
            dropped.filter(|(_, mask)| matches!(mask, NextMask::Computing { .. })).count();
    }

    /// Whether the next mask has been computed. Just after a push, this waits a moment for it.
    pub fn is_ready(&mut self) -> bool {
        if let NextMask::Computing { since } = self.next {
            self.wait(MASK_GRACE.saturating_sub(since.elapsed()));
        }
        matches!(self.next, NextMask::Ready(_))
    }

    /// Blocks until the mask that is being computed is ready, or for `limit`.
    pub fn wait(&mut self, limit: Duration) {
        let last = self.draft.back_mut().map_or(&mut self.next, |(_, mask)| mask);
        let NextMask::Computing { since } = *last else { return };
        let deadline = Instant::now() + limit;
        *last = NextMask::Ready(loop {
            match self.masks.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(_) if self.num_unwanted > 0 => self.num_unwanted -= 1,
                Ok(mask) => break mask,
                Err(RecvTimeoutError::Timeout) if since.elapsed() < MASK_DEADLINE => return,
                Err(RecvTimeoutError::Timeout) => {
                    self.num_unwanted += 1;
                    let seconds = MASK_DEADLINE.as_secs();
                    break Err(format!("a mask takes more than the limit of {seconds} s"));
                }
                Err(RecvTimeoutError::Disconnected) => break Err("its matcher panicked".into()),
            }
        });
    }

    fn mask(&mut self) -> &Result<Mask, String> {
        while matches!(self.next, NextMask::Computing { .. }) {
            self.wait(MASK_DEADLINE);
        }
        let NextMask::Ready(mask) = &self.next else { unreachable!("the loop waits for it") };
        mask
    }

    fn checked_mask(&mut self) -> Result<&Mask, GenerationError> {
        let noun = self.noun;
        self.mask().as_ref().map_err(|cause| lost(noun, cause))
    }
}

impl Drop for GrammarMatcher {
    fn drop(&mut self) {
        if let Some(cancellation) = &self.cancellation {
            cancellation.cancel();
        }
    }
}

fn contains(set: &TokenSet, token: u32) -> bool {
    set.get(token as usize / 32).is_some_and(|word| word & (1 << (token % 32)) != 0)
}

fn lost(noun: &str, cause: &str) -> GenerationError {
    let message = format!("the reply could not be held to its {noun}: {cause}");
    GenerationError::new(ErrorKind::InvalidRequest, message)
}
