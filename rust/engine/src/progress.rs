//! How the MLX thread shows the heartbeat that it is getting somewhere.

use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_types::runner::Heartbeat;
use parking_lot::Mutex;

#[derive(Default)]
struct Times {
    /// When work became pending or last advanced.
    busy_since: Option<Instant>,
    slowest_step: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct ProgressMeter(Arc<Mutex<Times>>);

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

    fn end_step(&self, busy_since: Option<Instant>) {
        let mut times = self.0.lock();
        if let Some(began) = std::mem::replace(&mut times.busy_since, busy_since) {
            times.slowest_step = times.slowest_step.max(began.elapsed());
        }
    }

    pub(crate) fn heartbeat(&self) -> Heartbeat {
        let times = self.0.lock();
        let stalled = times.busy_since.map_or(Duration::ZERO, |since| since.elapsed());
        Heartbeat {
            stalled_ms: stalled.as_millis() as u64,
            slowest_step_ms: times.slowest_step.as_millis() as u64,
        }
    }
}
