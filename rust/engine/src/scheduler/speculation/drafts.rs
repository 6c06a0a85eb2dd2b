//! The tokens that one reply is expected to go on with.

use exo_text::TokenSet;
use exo_types::runner::RequestId;

use super::acceptance::{Acceptance, Draft, Kind};
use super::prompt_lookup::PromptLookup;

/// The matchers of the constrained replies, whose next masks are ready.
pub(crate) trait Grammars {
    /// The tokens allowed after the reply and then `drafts`, and the likely one if the text is
    /// forced. It is unset if the grammar does not allow the drafts, or if the mask is late.
    fn mask_after(&mut self, id: RequestId, drafts: &[u32]) -> Option<(&TokenSet, Option<u32>)>;

    /// Whether masks come quickly enough to be worth computing for drafts.
    fn is_quick(&self, id: RequestId) -> bool;
}

#[derive(Default)]
pub(in crate::scheduler) struct Drafts {
    /// They follow the reply's last token.
    queue: Vec<Draft>,
    /// How many of them are in runs in flight.
    num_sent: usize,
    /// Set when the grammar has cut the queue, so that the same token is not drafted again.
    is_closed: bool,
    lookup: Option<PromptLookup>,
    acceptance: Acceptance,
    /// The steps left in which the draft model, or the head, drafts only to be measured.
    pub(super) model_trials: usize,
    pub(super) head_trials: usize,
    /// Whether the draft model was the latest source.
    pub(super) uses_model: bool,
    /// Whether its logits have not been finite.
    pub(super) has_model_failed: bool,
}

impl Drafts {
    pub(in crate::scheduler) fn num_sent(&self) -> usize {
        self.num_sent
    }

    pub(super) fn queue(&self) -> &[Draft] {
        &self.queue
    }

    pub(super) fn unsent(&self) -> &[Draft] {
        &self.queue[self.num_sent..]
    }

    pub(in crate::scheduler) fn tokens(&self) -> Vec<u32> {
        self.queue.iter().map(|draft| draft.token).collect()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn chance(&self, instance: &Acceptance, kind: Kind) -> f64 {
        self.acceptance.chance(instance, kind)
    }

    /// What prompt lookup would add to the queue, if it agrees with all of it.
    pub(super) fn looked_up(&self, tokens: &[u32], count: usize) -> Vec<Draft> {
        let Some(lookup) = &self.lookup else { return Vec::new() };
        let mut proposed = lookup.propose(tokens);
        let mut queued = self.queue.iter();
        let agrees = queued.all(|draft| proposed.next().is_some_and(|it| it.token == draft.token));
        if agrees { proposed.take(count).collect() } else { Vec::new() }
    }

    pub(super) fn extend(&mut self, drafts: impl IntoIterator<Item = Draft>) {
        self.queue.extend(drafts);
    }

    /// Fresh drafts take the place of those that were left over.
    pub(super) fn replace_unsent(&mut self, drafts: impl IntoIterator<Item = Draft>) {
        self.queue.truncate(self.num_sent);
        self.queue.extend(drafts);
    }

    /// Drops the drafts that the grammar does not allow, and adds those that it forces, up to a
    /// queue of `max_length`. Every draft that is left has the mask after it.
    pub(super) fn follow_grammar(
        &mut self,
        grammars: &mut dyn Grammars,
        id: RequestId,
        max_length: usize,
    ) {
        for length in self.num_sent.. {
            let Some((_, forced)) = grammars.mask_after(id, &self.tokens()[..length]) else {
                self.queue.truncate(length.saturating_sub(1).max(self.num_sent));
                self.is_closed = true;
                return;
            };
            if length == self.queue.len() {
                let has_room = length < max_length && !self.is_closed;
                let Some(token) = forced.filter(|_| has_room) else { return };
                self.queue.push(Draft { token, kind: Kind::Forced });
            }
        }
    }

    /// Gives the next `count` drafts, for a run.
    pub(in crate::scheduler) fn send(&mut self, count: usize) -> Vec<u32> {
        let tokens = self.unsent()[..count].iter().map(|draft| draft.token).collect();
        self.num_sent += count;
        tokens
    }

    pub(in crate::scheduler) fn clear(&mut self) {
        self.queue.clear();
        self.num_sent = 0;
    }

    /// Judges the predictions of the last of `tokens`, which has just been sampled.
    pub(super) fn advance(&mut self, tokens: &[u32], instance: &mut Acceptance) {
        let (&token, earlier) = tokens.split_last().expect("a token has been added");
        let lookup = self.lookup.get_or_insert_with(|| PromptLookup::new(earlier));
        // The lookup is judged even when it is not used, so it starts again where it would pay.
        let looked_up = lookup.propose(earlier).next();
        lookup.advance(tokens);
        let queued = self.queue.first().copied();
        let other = queued.filter(|draft| !matches!(draft.kind, Kind::Lookup(_)));
        for draft in looked_up.into_iter().chain(other) {
            self.acceptance.record(instance, draft.kind, draft.token == token);
        }
        self.is_closed = false;
        if queued.is_some_and(|draft| draft.token == token) {
            self.queue.remove(0);
            self.num_sent = self.num_sent.saturating_sub(1);
        } else {
            self.clear();
        }
    }

    /// Whether the next token is in a run in flight, and is not this one.
    pub(in crate::scheduler) fn is_refuted_by(&self, token: u32) -> bool {
        self.num_sent > 0 && self.queue[0].token != token
    }
}
