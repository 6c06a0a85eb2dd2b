//! Bounds the memory of a model's grammars together. A reply keeps its own while it waits, too.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use exo_types::generation::{ErrorKind, GenerationError};

use crate::sandbox::GRAMMAR_LIMITS;

const BUDGET_MIB: usize = 512;

#[derive(Default)]
pub struct Budget {
    used_mib: Arc<AtomicUsize>,
}

/// Given back when it is dropped.
pub struct Reservation {
    used_mib: Arc<AtomicUsize>,
    mib: usize,
}

impl Budget {
    /// For a grammar whose worker had grown by `growth_mib`. Ordinary ones are never refused.
    pub fn reserve(&self, growth_mib: usize) -> Result<Reservation, GenerationError> {
        // That much may be left from the worker's earlier jobs.
        let mib = if growth_mib > GRAMMAR_LIMITS.retained_mib { growth_mib } else { 0 };
        let add = |used: usize| Some(used + mib).filter(|&total| total <= BUDGET_MIB);
        if self.used_mib.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
            let message = format!(
                "the schemas of this model's open requests would take more than the limit of \
                 {BUDGET_MIB} MiB; try again later"
            );
            return Err(GenerationError::new(ErrorKind::Overloaded, message));
        }
        Ok(Reservation { used_mib: self.used_mib.clone(), mib })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.used_mib.fetch_sub(self.mib, Ordering::Relaxed);
    }
}
