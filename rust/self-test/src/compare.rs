//! How far a result is from its reference.

use crate::{Error, Result};

/// The worst row so far. A row's error is the root mean square of its differences, as a share of
/// that of the reference's row.
pub(crate) struct Comparison {
    limit: f32,
    worst: f32,
}

impl Comparison {
    pub(crate) fn new(limit: f32) -> Self {
        Self { limit, worst: 0.0 }
    }

    /// Fails at the first row past the limit. `phase` says what made the rows.
    pub(crate) fn add(
        &mut self,
        phase: &str,
        found: &[f32],
        expected: &[f32],
        width: usize,
    ) -> Result<()> {
        if found.len() != expected.len() || found.is_empty() {
            let (found, expected) = (found.len(), expected.len());
            return Err(Error::Mismatch(format!("{phase} gave {found} values, not {expected}")));
        }
        for (found, expected) in found.chunks(width).zip(expected.chunks(width)) {
            let differences: f32 = found.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
            let error = (differences / expected.iter().map(|it| it * it).sum::<f32>()).sqrt();
            if error.is_nan() || error > self.limit {
                return Err(Error::Mismatch(format!(
                    "{phase} is off by {error:.1e} from float32 on the CPU; the limit is {:.1e}",
                    self.limit
                )));
            }
            self.worst = self.worst.max(error);
        }
        Ok(())
    }

    pub(crate) fn summary(&self) -> String {
        format!("off by at most {:.1e}; the limit is {:.1e}", self.worst, self.limit)
    }
}
