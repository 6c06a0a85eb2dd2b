//! The latest measurements of one quantity, on a machine that may be disturbed.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Recent<const COUNT: usize> {
    /// Newest first.
    values: VecDeque<f64>,
    median: Option<f64>,
}

impl<const COUNT: usize> Recent<COUNT> {
    pub(super) fn push(&mut self, value: f64) {
        self.values.push_front(value);
        self.values.truncate(COUNT);
        self.median = median(self.values.iter().copied().collect());
    }

    pub(super) fn len(&self) -> usize {
        self.values.len()
    }

    pub(super) fn median(&self) -> Option<f64> {
        self.median
    }

    pub(super) fn min(&self) -> Option<f64> {
        self.values.iter().copied().reduce(f64::min)
    }

    /// Without the oldest, which may be the first and have included a compilation.
    pub(super) fn warm_mean(&self) -> Option<f64> {
        let count = self.values.len().checked_sub(1).filter(|&count| count > 0)?;
        Some(self.values.iter().take(count).sum::<f64>() / count as f64)
    }
}

/// The lower one of an even number, since a disturbance only ever adds time.
pub(super) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied()
}
