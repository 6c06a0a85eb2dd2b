//! Where images lie in a sequence of tokens.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Digest, Picture, Size};

/// The tokens of one view, row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Span {
    /// `grid` is in tokens.
    pub fn new(start: usize, grid: Size) -> Self {
        Self { start, rows: grid.height, columns: grid.width }
    }

    pub fn end(self) -> usize {
        self.start + self.rows * self.columns
    }

    /// Whether a cut after `length` tokens would divide it.
    pub fn straddles(self, length: usize) -> bool {
        self.start < length && length < self.end()
    }

    /// Its positions that are among `positions`.
    pub fn within(self, positions: &Range<usize>) -> Range<usize> {
        self.start.max(positions.start)..self.end().min(positions.end)
    }

    /// With multimodal positions, a view advances the count only by its longer side.
    fn saving(self) -> usize {
        self.rows * self.columns - self.rows.max(self.columns)
    }
}

/// A span, and which view of which file fills it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSpan {
    pub span: Span,
    pub digest: Digest,
    pub view: usize,
}

/// The images of one prompt.
#[derive(Clone, Debug, Default)]
pub struct Images {
    /// In the prompt's order.
    pub views: Vec<ImageSpan>,
    pub pictures: Vec<Picture>,
    /// Whether a span's tokens see each other, so that it must go through the model in one step.
    pub indivisible: bool,
}

/// What a model must know of a sequence's images to compute some of its positions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Those that the positions touch.
    pub spans: Vec<Span>,
    /// How far earlier spans have set multimodal positions back.
    pub saved: usize,
}

impl Images {
    pub fn layout(&self, positions: Range<usize>) -> Layout {
        let spans = self.views.iter().map(|image| image.span);
        let earlier = spans.clone().filter(|span| span.end() <= positions.start);
        Layout {
            spans: spans.filter(|span| !span.within(&positions).is_empty()).collect(),
            saved: earlier.map(Span::saving).sum(),
        }
    }
}

impl Layout {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    /// A token's multimodal position: its time, row and column, which are equal for text.
    pub fn coordinates(&self, position: usize) -> [usize; 3] {
        let mut saved = self.saved;
        for span in self.spans.iter().take_while(|span| span.start <= position) {
            if position < span.end() {
                let origin = span.start - saved;
                let offset = position - span.start;
                return [origin, origin + offset / span.columns, origin + offset % span.columns];
            }
            saved += span.saving();
        }
        [position - saved; 3]
    }

    /// How many later tokens belong to the same span as this one.
    pub fn ahead(&self, position: usize) -> usize {
        let span = self.spans.iter().find(|span| (span.start..span.end()).contains(&position));
        span.map_or(0, |span| span.end() - 1 - position)
    }
}
