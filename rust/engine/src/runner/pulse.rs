//! How the MLX thread shows the heartbeat that it is getting somewhere.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
struct Times {
    /// When work became pending or last advanced.
    busy_since: Option<Instant>,
    slowest: Duration,
}

/// Does nothing where no node is watching.
#[derive(Clone)]
pub(crate) struct Pulse(Option<Arc<Mutex<Times>>>);

impl Pulse {
    pub(crate) fn watched() -> Self {
        Self(Some(Arc::default()))
    }

    pub(crate) fn unwatched() -> Self {
        Self(None)
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.0.is_some()
    }

    /// Work is pending.
    pub(crate) fn expect(&self) {
        if let Some(times) = &self.0 {
            times.lock().busy_since.get_or_insert_with(Instant::now);
        }
    }

    /// A step has ended, and more work may be pending.
    pub(crate) fn progress(&self) {
        self.restart(Some(Instant::now()));
    }

    /// Nothing is pending.
    pub(crate) fn rest(&self) {
        self.restart(None);
    }

    fn restart(&self, since: Option<Instant>) {
        if let Some(times) = &self.0 {
            let times = &mut *times.lock();
            let ended = std::mem::replace(&mut times.busy_since, since);
            times.slowest =
                times.slowest.max(ended.map_or(Duration::ZERO, |since| since.elapsed()));
        }
    }

    /// How long the pending work has not advanced, and the slowest step so far.
    pub(super) fn read(&self) -> (Duration, Duration) {
        let Some(times) = &self.0 else { return Default::default() };
        let times = times.lock();
        (times.busy_since.map_or(Duration::ZERO, |since| since.elapsed()), times.slowest)
    }
}
