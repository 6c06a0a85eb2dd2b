//! One layer's output, in bands that are written and freed from the top down.

use std::collections::VecDeque;
use std::ops::Range;

use mlx_rs::Array;

use crate::ops::MapRows;

#[derive(Clone)]
pub(super) struct FeatureMap {
    width: usize,
    /// So far.
    height: usize,
    /// Some rows, and their `[pixels, channels]`.
    bands: VecDeque<(Range<usize>, Array)>,
}

impl FeatureMap {
    pub(super) fn new(width: usize) -> Self {
        Self { width, height: 0, bands: VecDeque::new() }
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    pub(super) fn height(&self) -> usize {
        self.height
    }

    pub(super) fn bands(&self) -> impl Iterator<Item = &Array> {
        self.bands.iter().map(|(_, band)| band)
    }

    pub(super) fn push(&mut self, band: Array) {
        let rows = self.height..self.height + band.dim(0) as usize / self.width;
        self.height = rows.end;
        self.bands.push_back((rows, band));
    }

    /// With so many more above and below, which are padding beyond the map's edges.
    pub(super) fn rows(&self, rows: Range<usize>, [above, below]: [usize; 2]) -> MapRows {
        let (start, end) = (rows.start.saturating_sub(above), self.height.min(rows.end + below));
        let bands = || self.bands.iter().filter(|(held, _)| held.start < end && start < held.end);
        let first = bands().next().map(|(held, _)| held.start).filter(|&first| first <= start);
        let first = first.expect("rows are not read once they are freed");
        MapRows {
            bands: bands().map(|(_, band)| band.clone()).collect(),
            rows: start - first..end - first,
            width: self.width,
            padding: [above - (rows.start - start), below - (end - rows.end)],
        }
    }

    pub(super) fn free_above(&mut self, row: usize) {
        self.bands.retain(|(rows, _)| rows.end > row);
    }
}
