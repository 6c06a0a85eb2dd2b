//! How the MLX thread shows the heartbeat that it is getting somewhere.

use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_types::runner::{Heartbeat, SchedulerStats};
use parking_lot::Mutex;

#[derive(Default)]
struct Progress {
    /// When work became pending or last advanced.
    busy_since: Option<Instant>,
    slowest_step: Duration,
    stats: Option<SchedulerStats>,
}

#[derive(Clone, Default)]
pub(crate) struct ProgressMeter(Arc<Mutex<Progress>>);

impl ProgressMeter {
    /// Work is pending.
    pub(crate) fn begin_work(&self) {
        self.0.lock().busy_since.get_or_insert_with(Instant::now);
    }

    /// A step has ended, and more work may be pending.
    pub(crate) fn advance(&self) {
        self.end_step(Some(Instant::now()));
    }

    /// Nothing is pending.
    pub(crate) fn idle(&self) {
        self.end_step(None);
    }

    /// A step of about this length is coming, though none so far may have been as long.
    pub(crate) fn expect(&self, step: Duration) {
        let mut progress = self.0.lock();
        progress.slowest_step = progress.slowest_step.max(step);
    }

    /// They go to the node with the next heartbeat.
    pub(crate) fn set_stats(&self, stats: SchedulerStats) {
        self.0.lock().stats = Some(stats);
    }

    fn end_step(&self, busy_since: Option<Instant>) {
        let mut progress = self.0.lock();
        if let Some(began) = std::mem::replace(&mut progress.busy_since, busy_since) {
            progress.slowest_step = progress.slowest_step.max(began.elapsed());
        }
    }

    pub(crate) fn heartbeat(&self) -> Heartbeat {
        let progress = self.0.lock();
        let stalled = progress.busy_since.map_or(Duration::ZERO, |since| since.elapsed());
        Heartbeat {
            stalled_ms: stalled.as_millis() as u64,
            slowest_step_ms: progress.slowest_step.as_millis() as u64,
            scheduler: progress.stats,
        }
    }
}
