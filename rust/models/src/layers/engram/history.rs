//! The latest tokens of a sequence, as part of its cache, for the n-grams of those that follow.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use crate::cache::{
    Cache, CacheCodec, CacheCosts, CacheSpan, REWIND_TOKENS, RecordReader, RecordWriter, Segment,
    State, StateKey,
};
use crate::error::{Error, Result};
use crate::load::Tensors;
use crate::mlx::ffi::{self, dim};
use crate::ops::fields::RECENT;

#[derive(Clone, Default)]
struct RecentTokens {
    /// The position of the first.
    start: usize,
    tokens: Vec<u32>,
}

impl RecentTokens {
    fn get(&self, positions: Range<usize>) -> Result<&[u32]> {
        let first = positions.start.checked_sub(self.start);
        let held = first.and_then(|first| self.tokens.get(first..first + positions.len()));
        held.ok_or_else(|| Error::Transfer(format!("it does not have the tokens {positions:?}")))
    }

    /// What it has is forgotten unless that ends at `position`.
    fn append(&mut self, position: usize, new: &[u32], most: usize) {
        if self.start + self.tokens.len() != position {
            *self = Self { start: position, tokens: Vec::new() };
        }
        let all = [&self.tokens, new].concat();
        let dropped = all.len().saturating_sub(most);
        *self = Self { start: self.start + dropped, tokens: all[dropped..].to_vec() };
    }
}

impl State for RecentTokens {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        self.start = self.start.min(tokens);
        self.tokens.truncate(tokens - self.start);
        Ok(())
    }
}

pub(super) struct History {
    key: StateKey<RecentTokens>,
    /// The longest n-gram.
    reach: usize,
    /// What comes before a sequence.
    padding: u32,
}

impl History {
    pub(super) fn declare(tensors: &Tensors, reach: usize, padding: u32) -> Self {
        let exports = tensors.is_first_rank();
        let codec = |key| HistoryCodec { key, reach, exports };
        Self { key: tensors.declare_state(&CacheCosts::of_tokens(reach), codec), reach, padding }
    }

    /// Keeps the segment's tokens, and gives them behind the `reach - 1` that came before.
    pub(super) fn extend(&self, segment: &mut Segment, new: &[u32]) -> Result<Vec<u32>> {
        let position = segment.position;
        let recent = segment.state(&self.key);
        let earlier = recent.get(position.saturating_sub(self.reach - 1)..position)?;
        let text = [&vec![self.padding; self.reach - 1 - earlier.len()], earlier, new].concat();
        recent.append(position, new, self.reach + REWIND_TOKENS);
        Ok(text)
    }
}

struct HistoryCodec {
    key: StateKey<RecentTokens>,
    reach: usize,
    /// Every rank holds the tokens, and one exports them.
    exports: bool,
}

impl CacheCodec for HistoryCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        let positions = span.within(Some(self.reach));
        if self.exports && !positions.is_empty() {
            let tokens = cache.state(&self.key).get(positions)?;
            out.write_array(RECENT, 0..1, Array::from_slice(tokens, &[dim(tokens.len())]));
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        let positions = span.within(Some(self.reach));
        if !positions.is_empty() {
            let tokens = from.read_array(RECENT, 0..1, [positions.len(), 1], Dtype::Uint32)?;
            let tokens = ffi::with_bytes(&tokens, |bytes| bytemuck::cast_slice(bytes).to_vec())?;
            cache.state(&self.key).append(positions.start, &tokens, self.reach + REWIND_TOKENS);
        }
        Ok(())
    }
}
