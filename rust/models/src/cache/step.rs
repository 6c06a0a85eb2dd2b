//! The batch of one forward pass.

use std::ops::Range;

use exo_vision::Layout;
use mlx_rs::Array;

use super::kv::Groups;
use super::state::{Cache, State, StateKey};

/// The sequences that one forward pass continues.
pub struct Step<'a> {
    /// `[rows]` of `u32`, which every rank has.
    pub(crate) tokens: Array,
    /// `[rows, layers * width]`: Gemma's inputs for each layer, from this rank's first on.
    pub(crate) per_layer_inputs: Option<Array>,
    /// `[rows, top_k]` of `u32` in the bits of floats: on our kernels, the positions that the last
    /// shared indexer chose, if it left any out. A row with fewer tokens fills only its start.
    pub(crate) shared_top_k: Option<Array>,
    /// For each row, which text of a pair it is in. Unset, all are in the first.
    pub(crate) token_types: Option<Vec<u32>>,
    pub(crate) segments: Vec<Segment<'a>>,
    /// See [`Self::push_reading`].
    pub(super) is_reading: bool,
    /// Made by the first layer that asks for them.
    pub(super) groups: Option<Groups>,
}

/// One sequence's rows in a step.
pub(crate) struct Segment<'a> {
    pub(crate) rows: Range<usize>,
    /// Of the first row, in its sequence.
    pub(crate) position: usize,
    pub(crate) layout: Layout,
    pub(super) cache: &'a mut Cache,
}

impl<'a> Step<'a> {
    /// `tokens` is `[rows]` of `u32`, each within the vocabulary.
    pub fn new(tokens: Array) -> Self {
        Self {
            tokens,
            per_layer_inputs: None,
            shared_top_k: None,
            token_types: None,
            segments: Vec::new(),
            is_reading: false,
            groups: None,
        }
    }

    /// For a cross-encoder: 0 for each row of a query, and 1 for each of a document.
    pub fn set_token_types(&mut self, types: Vec<u32>) {
        assert_eq!(types.len(), self.tokens.size(), "a type for each row");
        self.token_types = types.contains(&1).then_some(types);
    }

    /// Gives the next `count` rows to the sequence that owns `cache`.
    pub fn push(&mut self, cache: &'a mut Cache, count: usize) {
        self.push_with_images(cache, count, Layout::default());
    }

    /// For a sequence that has images, in these rows or before them.
    pub fn push_with_images(&mut self, cache: &'a mut Cache, count: usize, layout: Layout) {
        let rows = self.rows()..self.rows() + count;
        let position = cache.tokens();
        cache.extend_to(position + count);
        self.segments.push(Segment { rows, position, layout, cache });
    }

    /// Gives the next row the position of a token that `cache` holds, for layers that only read
    /// it. A step has only such rows, or none.
    pub fn push_reading(&mut self, cache: &'a mut Cache, position: usize) {
        assert!(position < cache.tokens(), "the cache has no token at {position}");
        self.is_reading = true;
        let rows = self.rows()..self.rows() + 1;
        self.segments.push(Segment { rows, position, layout: Layout::default(), cache });
    }

    pub(crate) fn has_images(&self) -> bool {
        self.segments.iter().any(Segment::has_images)
    }

    pub fn rows(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.rows.end)
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> + Clone {
        self.segments.iter().flat_map(Segment::positions)
    }
}

impl Segment<'_> {
    pub(crate) fn positions(&self) -> Range<usize> {
        self.position..self.position + self.rows.len()
    }

    /// How many of the sequence's last tokens may be taken back after this step.
    pub(crate) fn unsettled(&self) -> usize {
        self.cache.unsettled()
    }

    pub(crate) fn has_images(&self) -> bool {
        !self.layout.spans.is_empty()
    }

    /// For each row, how many later ones belong to the same image.
    pub(crate) fn lookahead(&self) -> impl Iterator<Item = usize> {
        self.positions().map(|at| self.layout.ahead(at).min(self.positions().end - 1 - at))
    }

    pub(crate) fn state<T: State + Default>(&mut self, key: &StateKey<T>) -> &mut T {
        self.cache.state(key)
    }
}
