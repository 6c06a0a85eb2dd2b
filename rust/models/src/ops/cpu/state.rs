//! Caches that a kernel writes on MLX's thread, while the graph is evaluated.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::cache::{State, StateKey, Step};
use crate::error::Result;

/// Its clones share what they can, as forks do.
pub(super) trait KernelState: Clone + Default + Send + 'static {
    /// As [`State::truncate`].
    fn keep_first(&mut self, tokens: usize) -> Result<()>;
}

/// Held by a cache and by the graph node that writes it.
#[derive(Default)]
pub(super) struct SharedState<T>(Arc<Mutex<T>>);

impl<T> SharedState<T> {
    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock()
    }
}

impl<T: KernelState> State for SharedState<T> {
    fn fork(&self) -> Box<dyn State> {
        Box::new(Self(Arc::new(Mutex::new(self.lock().clone()))))
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        self.lock().keep_first(tokens)
    }
}

/// One layer's state for each sequence of a step, in a form that a graph node can own.
pub(super) struct BatchStates<T>(Vec<(Range<usize>, Arc<Mutex<T>>)>);

impl<T: KernelState> BatchStates<T> {
    pub(super) fn new(step: &mut Step, key: &StateKey<SharedState<T>>) -> Self {
        let segments = step.segments.iter_mut();
        let states = segments.map(|it| (it.rows.clone(), Arc::clone(&it.state(key).0)));
        Self(states.collect())
    }

    /// Each sequence's rows and state.
    pub(super) fn lock(&self) -> Vec<(Range<usize>, MutexGuard<'_, T>)> {
        self.0.iter().map(|(rows, state)| (rows.clone(), state.lock())).collect()
    }
}
