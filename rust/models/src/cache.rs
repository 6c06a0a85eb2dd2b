//! What a model remembers of a sequence. The caller owns it and lends it for each step.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use exo_vision::Layout;
use mlx_rs::Array;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::portable::Portables;

/// One layer's memory of one sequence.
pub(crate) trait State: Any {
    /// A copy that shares what it can until either side is written.
    fn fork(&self) -> Box<dyn State>;
    /// Forgets all but the first `tokens` tokens, within the `rewind` that the layer declared.
    fn truncate(&mut self, tokens: usize) -> crate::Result<()>;
}

/// A state that one of our kernels writes. Its clones share what they can, as forks do.
pub(crate) trait KernelState: Clone + Default + Send + 'static {
    /// As [`State::truncate`].
    fn keep_first(&mut self, tokens: usize) -> crate::Result<()>;
}

/// Shared with the graph node that writes it during evaluation.
#[derive(Default)]
pub(crate) struct Shared<T>(Arc<Mutex<T>>);

impl<T: KernelState> State for Shared<T> {
    fn fork(&self) -> Box<dyn State> {
        Box::new(Self(Arc::new(Mutex::new(self.0.lock().clone()))))
    }

    fn truncate(&mut self, tokens: usize) -> crate::Result<()> {
        self.0.lock().keep_first(tokens)
    }
}

impl<T> Shared<T> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock()
    }
}

/// One layer's state for each sequence of a step, in a form that a graph node can own.
pub(crate) struct Lent<T>(Vec<(Range<usize>, Arc<Mutex<T>>)>);

impl<T> Lent<T> {
    /// Each sequence's rows and state.
    pub(crate) fn lock(&self) -> Vec<(Range<usize>, MutexGuard<'_, T>)> {
        self.0.iter().map(|(rows, state)| (rows.clone(), state.lock())).collect()
    }
}

/// Where a layer finds its [`State`] in any [`Cache`].
pub(crate) struct StateKey<T>(usize, PhantomData<T>);

/// For layers that share a state.
impl<T> Clone for StateKey<T> {
    fn clone(&self) -> Self {
        Self(self.0, PhantomData)
    }
}

/// What the caches of some layers take and allow, which is all that a scheduler needs to know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheCosts {
    /// Of the layers that keep every token.
    pub bytes_per_token: u64,
    /// Of those that keep only the latest `window` tokens.
    pub windowed_bytes_per_token: u64,
    pub window: usize,
    /// Of recurrent layers, whatever the length.
    pub fixed_bytes: u64,
    /// A cache grows by this many tokens at a time.
    pub block: usize,
    /// How many tokens can be taken back from a cache's greatest length; unset means all.
    pub rewind: Option<usize>,
}

impl CacheCosts {
    pub fn bytes(&self, tokens: usize) -> u64 {
        let tokens = tokens.next_multiple_of(self.block.max(1));
        let windowed = self.windowed_bytes_per_token * tokens.min(self.window) as u64;
        self.bytes_per_token * tokens as u64 + windowed + self.fixed_bytes
    }

    pub fn add(&mut self, other: &Self) {
        self.bytes_per_token += other.bytes_per_token;
        self.windowed_bytes_per_token += other.windowed_bytes_per_token;
        self.window = self.window.max(other.window);
        self.fixed_bytes += other.fixed_bytes;
        self.block = self.block.max(other.block);
        self.rewind = self.rewind.into_iter().chain(other.rewind).min();
    }
}

/// The states that a model's layers have declared while loading.
#[derive(Default)]
pub(crate) struct CachePlan {
    states: usize,
    pub(crate) costs: CacheCosts,
    pub(crate) portables: Portables,
}

impl CachePlan {
    pub(crate) fn declare<T>(&mut self, costs: &CacheCosts) -> StateKey<T> {
        self.costs.add(costs);
        self.states += 1;
        StateKey(self.states - 1, PhantomData)
    }

    pub(crate) fn into_portables(self) -> Portables {
        assert_eq!(self.portables.0.len(), self.states, "every state must be portable");
        self.portables
    }
}

/// One sequence's states on this rank.
///
/// Our kernels write to them during evaluation, so on that back end a step must be evaluated
/// before any of its caches is forked or truncated.
#[derive(Default)]
pub struct Cache {
    tokens: usize,
    states: Vec<Option<Box<dyn State>>>,
}

impl Cache {
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    #[must_use]
    pub fn fork(&self) -> Self {
        let states = self.states.iter().map(|state| state.as_ref().map(|state| state.fork()));
        Self { tokens: self.tokens, states: states.collect() }
    }

    /// Keeps the first `tokens` tokens, within [`CacheCosts::rewind`].
    pub fn truncate(&mut self, tokens: usize) -> crate::Result<()> {
        if tokens >= self.tokens {
            return Ok(());
        }
        self.tokens = tokens;
        self.states.iter_mut().flatten().try_for_each(|state| state.truncate(tokens))
    }

    pub(crate) fn extend_to(&mut self, tokens: usize) {
        self.tokens = tokens;
    }

    pub(crate) fn state<T: State + Default>(&mut self, key: &StateKey<T>) -> &mut T {
        let states = &mut self.states;
        if states.len() <= key.0 {
            states.resize_with(key.0 + 1, || None);
        }
        let state: &mut dyn Any =
            states[key.0].get_or_insert_with(|| Box::new(T::default())).as_mut();
        state.downcast_mut().expect("a cache is used with one model only")
    }
}

/// The sequences that one forward pass continues.
pub struct Step<'a> {
    /// `[rows]` of `u32`, which every rank has.
    pub(crate) tokens: Array,
    /// What a layer leaves for the later ones of its rank, beside the hidden state.
    pub(crate) carried: Option<Array>,
    pub(crate) segments: Vec<Segment<'a>>,
}

/// One sequence's rows in a step.
pub(crate) struct Segment<'a> {
    pub(crate) rows: Range<usize>,
    /// Of the first row, in its sequence.
    pub(crate) position: usize,
    pub(crate) layout: Layout,
    cache: &'a mut Cache,
}

impl<'a> Step<'a> {
    /// `tokens` is `[rows]` of `u32`, each within the vocabulary.
    pub fn new(tokens: Array) -> Self {
        Self { tokens, carried: None, segments: Vec::new() }
    }

    /// Gives the next `count` rows to the sequence that `cache` remembers.
    pub fn push(&mut self, cache: &'a mut Cache, count: usize) {
        self.push_with_images(cache, count, Layout::default());
    }

    /// For a sequence that has images, in these rows or before them.
    pub fn push_with_images(&mut self, cache: &'a mut Cache, count: usize, layout: Layout) {
        let (start, position) = (self.rows(), cache.tokens);
        cache.tokens += count;
        self.segments.push(Segment { rows: start..start + count, position, layout, cache });
    }

    pub(crate) fn has_images(&self) -> bool {
        self.segments.iter().any(|segment| !segment.layout.spans.is_empty())
    }

    pub fn rows(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.rows.end)
    }

    pub(crate) fn lend<T: KernelState>(&mut self, key: &StateKey<Shared<T>>) -> Lent<T> {
        let lend =
            |segment: &mut Segment| (segment.rows.clone(), Arc::clone(&segment.state(key).0));
        Lent(self.segments.iter_mut().map(lend).collect())
    }

    /// Joins the rows that `each` computes for one sequence at a time.
    pub(crate) fn by_sequence(
        &mut self,
        each: impl FnMut(&mut Segment<'a>) -> crate::Result<Array>,
    ) -> crate::Result<Array> {
        let outputs = self.segments.iter_mut().map(each).collect::<crate::Result<Vec<_>>>()?;
        Ok(mlx_rs::ops::concatenate(&outputs, 0)?)
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> + Clone {
        self.segments.iter().flat_map(Segment::positions)
    }
}

impl Segment<'_> {
    pub(crate) fn positions(&self) -> Range<usize> {
        self.position..self.position + self.rows.len()
    }

    /// For each row, how many later ones belong to the same image.
    pub(crate) fn ahead(&self) -> impl Iterator<Item = usize> {
        self.positions().map(|at| self.layout.ahead(at).min(self.positions().end - 1 - at))
    }

    pub(crate) fn state<T: State + Default>(&mut self, key: &StateKey<T>) -> &mut T {
        self.cache.state(key)
    }
}
