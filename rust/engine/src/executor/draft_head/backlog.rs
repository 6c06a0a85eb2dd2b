//! Which of a sequence's rows the head's cache holds, and which it has yet to be given.
//!
//! The head's row at a position is the model's state there, with the token at the next position.

use std::collections::VecDeque;

/// `S` is a state.
#[derive(Clone)]
pub(super) struct Backlog<S> {
    /// Of the model's latest positions, from `first_row` on.
    rows: VecDeque<Row<S>>,
    first_row: usize,
    /// The cache holds the positions from `first_cached` to `computed`, and may hold void rows after
    /// them. It lacks the start of a sequence that came from the disk or a linked instance.
    first_cached: usize,
    computed: usize,
    /// Where the rows end whose next token is known and not rejected.
    known: usize,
    /// The sequence will not be cut back past this, except for a fork.
    settled: usize,
}

#[derive(Clone)]
struct Row<S> {
    state: S,
    next_token: Option<u32>,
}

impl<S> Default for Backlog<S> {
    fn default() -> Self {
        Self::starting_at(0)
    }
}

impl<S> Backlog<S> {
    fn starting_at(position: usize) -> Self {
        Self {
            rows: VecDeque::new(),
            first_row: position,
            first_cached: position,
            computed: position,
            known: position,
            settled: position,
        }
    }

    fn end(&self) -> usize {
        self.first_row + self.rows.len()
    }

    /// If the state before `length` is gone, its row stays in the cache with the token that once
    /// followed it. One such row costs a few drafts at most.
    pub(super) fn truncate(&mut self, length: usize) {
        self.rows.truncate(length.saturating_sub(self.first_row));
        for position in [
            &mut self.first_row,
            &mut self.first_cached,
            &mut self.computed,
            &mut self.known,
            &mut self.settled,
        ] {
            *position = length.min(*position);
        }
    }

    /// Replaces all from `position` on with these tokens, and the states that the model gave them.
    pub(super) fn extend(
        &mut self,
        position: usize,
        rows: impl IntoIterator<Item = (u32, S)>,
        settled: usize,
    ) {
        if position > self.end() {
            *self = Self::starting_at(position);
        }
        self.truncate(position);
        for (token, state) in rows {
            self.set_token(self.end(), token);
            self.rows.push_back(Row { state, next_token: None });
        }
        self.settled = settled;
    }

    /// Says which token is at `position`. Rows from there on are not given to the head.
    pub(super) fn set_token(&mut self, position: usize, token: u32) {
        self.known = position;
        let before = position.checked_sub(self.first_row + 1);
        if let Some(row) = before.and_then(|index| self.rows.get_mut(index))
            && row.next_token.replace(token) != Some(token)
        {
            self.computed = self.computed.min(position - 1);
            self.first_cached = self.first_cached.min(self.computed);
        }
    }

    /// How many rows of the cache are valid.
    pub(super) fn num_cached(&self) -> usize {
        self.computed - self.first_cached
    }

    /// For a cache that has been emptied.
    pub(super) fn forget_cached(&mut self) {
        self.first_cached = self.computed;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.computed >= self.known
    }

    /// The rows that follow the cache's, which the caller must now add to it.
    pub(super) fn take(&mut self) -> Vec<(S, u32)>
    where
        S: Clone,
    {
        let waiting = self.rows.range(self.computed - self.first_row..self.known - self.first_row);
        let token = |row: &Row<S>| row.next_token.expect("it is before the known end");
        let taken = waiting.map(|row| (row.state.clone(), token(row))).collect();
        self.computed = self.known;
        // A row is computed again if the token after it changes.
        let first_kept = self.computed.min(self.settled).saturating_sub(1).max(self.first_row);
        self.rows.drain(..first_kept - self.first_row);
        self.first_row = first_kept;
        taken
    }

    pub(super) fn states_mut(&mut self) -> impl Iterator<Item = &mut S> {
        self.rows.iter_mut().map(|row| &mut row.state)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The tokens up to and including the one that the state is of.
    type State = Vec<u32>;

    #[derive(Clone, Default)]
    struct Sequence {
        tokens: Vec<u32>,
        settled: usize,
        backlog: Backlog<State>,
        cache: Vec<(State, u32)>,
    }

    impl Sequence {
        fn step(&mut self, position: usize, tokens: &[u32], settled: usize) {
            self.tokens.truncate(position);
            self.tokens.extend(tokens);
            self.settled = settled;
            let rows = (position..self.tokens.len())
                .map(|at| (self.tokens[at], self.tokens[..=at].to_vec()));
            self.backlog.extend(position, rows, settled);
        }

        fn catch_up(&mut self) {
            self.cache.truncate(self.backlog.num_cached());
            assert_eq!(self.cache.len(), self.backlog.num_cached());
            self.cache.extend(self.backlog.take());
        }
    }

    /// The head's rows from position `first` on.
    fn rows_of(tokens: &[u32], first: usize) -> Vec<(State, u32)> {
        (first + 1..tokens.len()).map(|next| (tokens[..next].to_vec(), tokens[next])).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// Chunks, runs, runs behind runs and void ones, with the head catching up at any time.
        #[test]
        fn the_cache_holds_the_sequence_after_any_steps(steps in prop::collection::vec(
            (prop::collection::vec(0..3_u32, 1..5), 0..6_usize, 0..6_usize, 0..5_usize, 0..4_u32, any::<bool>()),
            1..30,
        )) {
            let mut sequence = Sequence::default();
            for (tokens, rewound, unsettled, rejected, sampled, has_void_run) in steps {
                let position = sequence.tokens.len().saturating_sub(rewound).max(sequence.settled);
                let end = position + tokens.len();
                sequence.step(position, &tokens, end.saturating_sub(unsettled).max(sequence.settled));
                // 3 stands for a step after which the head is not run.
                if sampled < 3 {
                    let at = end.saturating_sub(rejected).max(position + 1).max(sequence.settled);
                    sequence.backlog.set_token(at, sampled);
                    sequence.catch_up();
                    let expected = [&sequence.tokens[..at], &[sampled]].concat();
                    prop_assert_eq!(&sequence.cache, &rows_of(&expected, 0));
                    prop_assert!(sequence.backlog.rows.len() <= end - sequence.settled + 1);
                    if has_void_run {
                        sequence.step(end, &[9, 9], sequence.settled);
                        sequence.catch_up();
                    }
                    sequence.tokens.truncate(at);
                }
            }
        }
    }

    #[test]
    fn a_fork_keeps_the_rows_before_it() {
        let mut sequence = Sequence::default();
        sequence.step(0, &[1, 2, 3, 4, 5], 5);
        let mut before_catching_up = sequence.clone();
        sequence.catch_up();
        for fork in [&mut before_catching_up, &mut sequence] {
            fork.backlog.truncate(2);
            fork.step(2, &[7, 8], 4);
            fork.catch_up();
        }
        let mut expected = rows_of(&[1, 2, 7, 8], 0);
        assert_eq!(before_catching_up.cache, expected);
        // The state that goes with the first new token was gone.
        expected[1].1 = 3;
        assert_eq!(sequence.cache, expected);
    }

    #[test]
    fn an_emptied_cache_starts_at_a_row_whose_token_changes() {
        let mut sequence = Sequence::default();
        sequence.step(0, &[1, 2, 3], 2);
        sequence.catch_up();
        sequence.backlog.forget_cached();
        sequence.step(2, &[7, 8], 4);
        sequence.catch_up();
        assert_eq!(sequence.cache, rows_of(&[1, 2, 7, 8], 1));
    }

    #[test]
    fn the_cache_starts_anew_after_tokens_that_the_model_imported() {
        let mut sequence = Sequence::default();
        sequence.step(0, &[1, 2], 2);
        sequence.catch_up();
        sequence.tokens.extend([3, 4]);
        sequence.step(4, &[5, 6, 7], 7);
        sequence.catch_up();
        assert_eq!(sequence.cache, rows_of(&[1, 2, 3, 4, 5, 6, 7], 4));

        sequence.backlog.truncate(3);
        sequence.step(3, &[8, 9], 5);
        sequence.catch_up();
        assert_eq!(sequence.cache, rows_of(&[1, 2, 3, 8, 9], 3));
    }
}
