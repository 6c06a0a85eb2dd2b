//! The states that a model's layers keep for one sequence.

use std::any::Any;
use std::marker::PhantomData;

use crate::error::Result;

/// One layer's state for one sequence, such as its keys and values.
pub(crate) trait State: Any {
    /// A copy that shares what it can until either side is written.
    fn fork(&self) -> Box<dyn State>;
    /// Drops all but the first `tokens` tokens, as [`Cache::truncate`] allows.
    fn truncate(&mut self, tokens: usize) -> Result<()>;
}

/// Where a layer finds its [`State`] in any [`Cache`].
pub(crate) struct StateKey<T> {
    index: usize,
    state: PhantomData<T>,
}

impl<T> StateKey<T> {
    pub(super) fn new(index: usize) -> Self {
        Self { index, state: PhantomData }
    }
}

/// One sequence's states on this rank.
///
/// Our kernels write to them during evaluation, so on that back end a step must be evaluated
/// before any of its caches is forked or truncated.
#[derive(Default)]
pub struct Cache {
    tokens: usize,
    /// Unset if every token is settled as it comes.
    settled: Option<usize>,
    states: Vec<Option<Box<dyn State>>>,
}

impl Cache {
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    #[must_use]
    pub fn fork(&self) -> Self {
        let states = self.states.iter().map(|state| state.as_ref().map(|state| state.fork()));
        Self { tokens: self.tokens, settled: self.settled, states: states.collect() }
    }

    /// Promises that the cache will not be truncated below `length`, which may count the next
    /// step's tokens. That step may leave up to [`crate::CacheCosts::max_unsettled`] tokens past it.
    ///
    /// Call this before every step, or never: then each token is settled as it comes.
    pub fn settle(&mut self, length: usize) {
        self.settled = Some(length);
    }

    pub(super) fn unsettled(&self) -> usize {
        self.settled.map_or(0, |settled| self.tokens.saturating_sub(settled))
    }

    /// Keeps the first `tokens` tokens. Those dropped must be unsettled, or within
    /// [`crate::CacheCosts::rewind`].
    pub fn truncate(&mut self, tokens: usize) -> Result<()> {
        if tokens >= self.tokens {
            return Ok(());
        }
        self.tokens = tokens;
        for state in self.states.iter_mut().flatten() {
            state.truncate(tokens)?;
        }
        Ok(())
    }

    pub(super) fn extend_to(&mut self, tokens: usize) {
        self.tokens = tokens;
    }

    pub(crate) fn state<T: State + Default>(&mut self, key: &StateKey<T>) -> &mut T {
        if self.states.len() <= key.index {
            self.states.resize_with(key.index + 1, || None);
        }
        let state: &mut dyn Any =
            self.states[key.index].get_or_insert_with(|| Box::new(T::default())).as_mut();
        state.downcast_mut().expect("a cache is used with one model only")
    }
}
