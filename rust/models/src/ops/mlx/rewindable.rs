//! What a recurrence or a convolution keeps of a sequence, whose last tokens can be taken back.

use std::ops::Range;

use crate::cache::{Segment, State};
use crate::error::{Error, Result};
use crate::ops::spec::unsettled_at;

#[derive(Clone)]
pub(super) struct Rewindable<T> {
    /// Unset before the first token. It may still hold the inputs of tokens that were taken back.
    kept: Option<T>,
    /// The positions of the tokens that can be taken back, which are the last.
    unsettled: Range<usize>,
}

impl<T> Default for Rewindable<T> {
    fn default() -> Self {
        Self { kept: None, unsettled: 0..0 }
    }
}

impl<T> Rewindable<T> {
    pub(super) fn settled(kept: T, tokens: usize) -> Self {
        Self { kept: Some(kept), unsettled: tokens..tokens }
    }

    /// Once `segment` has been computed, with so many tokens left `unsettled`.
    pub(super) fn after(segment: &Segment, kept: T, unsettled: usize) -> Self {
        let end = segment.positions().end;
        Self { kept: Some(kept), unsettled: end - unsettled..end }
    }

    /// What is kept, and how many of its unsettled tokens are among the sequence's first `tokens`.
    pub(super) fn at(self, tokens: usize) -> Result<(Option<T>, usize)> {
        Ok((self.kept, unsettled_at(self.unsettled, tokens)?))
    }

    /// As [`Self::at`], for a transfer.
    pub(super) fn to_export(&self, tokens: usize) -> Result<(&T, usize)> {
        let kept = self.kept.as_ref().ok_or_else(|| Error::Transfer("it has no tokens".into()))?;
        Ok((kept, unsettled_at(self.unsettled.clone(), tokens)?))
    }
}

impl<T: Clone + 'static> State for Rewindable<T> {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        if tokens == 0 {
            *self = Self::default();
        }
        self.unsettled.end = self.unsettled.start + unsettled_at(self.unsettled.clone(), tokens)?;
        Ok(())
    }
}
