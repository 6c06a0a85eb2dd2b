//! Which rows a list has, and which of them a query sees.

use std::ops::Range;

use exo_checkpoint::REWIND_TOKENS;

use super::MAX_BATCHED_ROWS;

/// A batch is read in multiples of this many columns, so that steps repeat their shapes.
pub(super) const COLUMN_ALIGNMENT: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ListShape {
    #[default]
    Full,
    /// A query sees `size` tokens, its own included, and the layer needs the last `reach`.
    Window { size: usize, reach: usize },
    /// A query sees its own chunk of `size` tokens. The list keeps what such a window would.
    Chunked { size: usize },
    /// One row for each complete run of `ratio` tokens.
    Pooled { ratio: usize },
}

impl ListShape {
    pub(crate) fn of_window(window: Option<usize>) -> Self {
        window.map_or(Self::Full, |size| Self::Window { size, reach: size })
    }

    /// How many rows have been appended after so many tokens.
    pub(super) fn length(self, tokens: usize) -> usize {
        match self {
            Self::Pooled { ratio } => tokens / ratio,
            _ => tokens,
        }
    }

    /// The rows that the tokens at `positions` append.
    pub(super) fn appended(self, positions: &Range<usize>) -> Range<usize> {
        self.length(positions.start)..self.length(positions.end)
    }

    /// The rows that the query at `position` sees.
    pub(super) fn visible(self, position: usize) -> Range<usize> {
        let end = self.length(position + 1);
        match self {
            Self::Window { size, .. } => end.saturating_sub(size)..end,
            Self::Chunked { size } => position / size * size..end,
            _ => 0..end,
        }
    }

    /// The first row that a list of `length` rows must keep.
    pub(super) fn first_kept(self, length: usize) -> usize {
        match self {
            Self::Window { reach, .. } | Self::Chunked { size: reach } => {
                length.saturating_sub(REWIND_TOKENS + reach)
            }
            _ => 0,
        }
    }

    /// Of a batch for sequences of up to `capacity` tokens. Under a window they form a ring.
    pub(super) fn columns(self, capacity: usize) -> usize {
        // A step's later rows then never overwrite what its first one sees.
        const { assert!(MAX_BATCHED_ROWS <= REWIND_TOKENS) };
        match self {
            Self::Full => capacity,
            Self::Window { reach, .. } | Self::Chunked { size: reach } => {
                capacity.min((reach + REWIND_TOKENS).next_multiple_of(COLUMN_ALIGNMENT))
            }
            Self::Pooled { ratio } => capacity.div_ceil(ratio),
        }
    }
}

/// Where a ring of `columns` keeps `rows`, which fit in it: in at most two ranges, none empty.
pub(super) fn in_ring(rows: &Range<usize>, columns: usize) -> impl Iterator<Item = Range<usize>> {
    debug_assert!(rows.len() <= columns);
    let start = rows.start % columns;
    let end = start + rows.len();
    let ranges = [start..end.min(columns), 0..end.saturating_sub(columns)];
    ranges.into_iter().filter(|range| !range.is_empty())
}
