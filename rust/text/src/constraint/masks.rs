//! The thread that computes one reply's masks, after its tokens and along a draft.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::answer_check::AnswerCheck;
use super::library;

/// For all the masks of a reply, since the lexer keeps every expression that it derives.
const MAX_LEXER_FUEL: u64 = 50_000_000;
/// For those of its drafts. Past this it has no more drafts, so that they cannot end it.
const MAX_DRAFT_FUEL: u64 = MAX_LEXER_FUEL / 10;
/// A forced text begins with no more tokens than this.
const MAX_FORCED_CHOICES: usize = 32;

/// Token `id` is in the set if bit `id % 32` of word `id / 32` is set.
pub type TokenSet = Vec<u32>;

pub struct Mask {
    /// Stop tokens are among them once the reply is complete.
    pub allowed: TokenSet,
    /// Set if all of those begin one text: the longest, which a model is likeliest to write.
    pub forced: Option<u32>,
    pub(super) took: Duration,
}

/// Each but [`Self::Accept`] is answered with a mask, or the cause of its failure.
pub(super) enum Request {
    /// The reply goes on with this token, and the draft is dropped.
    Push(u32),
    /// The draft keeps its first `length` tokens, and goes on with this one.
    Draft { length: usize, token: u32 },
    /// The reply goes on with the draft's first token.
    Accept,
}

/// A draft works on copies, since a matcher never recovers from an error, and not every grammar
/// can be rolled back.
#[derive(Clone)]
struct State {
    matcher: Matcher,
    tokens: Vec<u32>,
    lexer_fuel: u64,
}

pub(super) struct Masks {
    reply: State,
    /// After each token of the draft.
    drafts: VecDeque<State>,
    draft_fuel: u64,
    check: Option<AnswerCheck>,
    stops: Arc<[u32]>,
}

impl Masks {
    pub(super) fn new(matcher: Matcher, check: Option<AnswerCheck>, stops: Arc<[u32]>) -> Self {
        let reply = State { matcher, tokens: Vec::new(), lexer_fuel: 0 };
        Self { reply, drafts: VecDeque::new(), draft_fuel: 0, check, stops }
    }

    pub(super) fn after(&mut self, tokens: &[u32]) -> Result<Mask, String> {
        self.drafts.clear();
        self.reply.advance(tokens, self.check.as_ref(), &self.stops)
    }

    pub(super) fn answer(&mut self, request: Request) -> Option<Result<Mask, String>> {
        match request {
            Request::Push(token) => Some(self.after(&[token])),
            Request::Draft { length, token } => Some(self.draft(length, token)),
            Request::Accept => {
                let state = self.drafts.pop_front().expect("its mask has been computed");
                // Only the original matcher can be cancelled. An error would show in its next mask.
                self.reply.matcher.consume_token(state.tokens[state.tokens.len() - 1]).ok();
                (self.reply.tokens, self.reply.lexer_fuel) = (state.tokens, state.lexer_fuel);
                None
            }
        }
    }

    fn draft(&mut self, length: usize, token: u32) -> Result<Mask, String> {
        self.drafts.truncate(length);
        if self.draft_fuel > MAX_DRAFT_FUEL {
            return Err("its drafts have taken their share of work".into());
        }
        let mut state = self.drafts.back().unwrap_or(&self.reply).clone();
        let fuel_before = state.lexer_fuel;
        let mask = state.advance(&[token], self.check.as_ref(), &self.stops);
        self.draft_fuel += state.lexer_fuel - fuel_before;
        self.drafts.push_back(state);
        mask
    }
}

impl State {
    fn advance(
        &mut self,
        tokens: &[u32],
        check: Option<&AnswerCheck>,
        stops: &[u32],
    ) -> Result<Mask, String> {
        let began = Instant::now();
        for &token in tokens {
            self.matcher.consume_token(token).map_err(cause)?;
        }
        self.tokens.extend(tokens);
        let mut mask = self.matcher.compute_mask_or_eos().map_err(cause)?;
        self.lexer_fuel += self.matcher.last_step_stats().map_err(cause)?.lexer_cost;
        if self.lexer_fuel > MAX_LEXER_FUEL {
            return Err("its patterns take more than the limit of work for one reply".into());
        }
        if let Some(check) = check
            && stops.iter().any(|&stop| mask.is_allowed(stop))
            && let Err(violation) = check.run(&self.tokens)
        {
            // A number may yet go on to one that fits.
            stops.iter().for_each(|&stop| mask.disallow_token(stop));
            if mask.is_zero() {
                return Err(violation);
            }
        }
        let forced = self.forced_token(&mask).filter(|token| !stops.contains(token));
        Ok(Mask { allowed: mask.as_slice().to_vec(), forced, took: began.elapsed() })
    }

    fn forced_token(&self, mask: &SimpleVob) -> Option<u32> {
        if mask.num_set() > MAX_FORCED_CHOICES {
            return None;
        }
        let vocabulary = self.matcher.tok_env().ok()?;
        let bytes = |token| vocabulary.tok_trie().token(token);
        let mut tokens = Vec::new();
        mask.iter_set_entries(|token| tokens.push(token as u32));
        let longest = tokens.iter().copied().max_by_key(|&token| bytes(token).len())?;
        tokens.iter().all(|&token| bytes(longest).starts_with(bytes(token))).then_some(longest)
    }
}

fn cause(error: impl ToString) -> String {
    library::cause(&error.to_string())
}
