//! How long our kernels have run. Tensor ranks wait for each other inside a step, so this is the
//! only way to tell a slow rank from one that is kept waiting.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

static IS_ON: AtomicBool = AtomicBool::new(false);
static NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// Zeroes the clock, and switches it on or off.
pub fn reset(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
    NANOSECONDS.store(0, Relaxed);
}

/// Unset if no kernel has run since the reset, as on a GPU.
pub fn read() -> Option<Duration> {
    Some(Duration::from_nanos(NANOSECONDS.load(Relaxed))).filter(|time| !time.is_zero())
}

pub(crate) struct Timing(Instant);

pub(crate) fn start() -> Option<Timing> {
    IS_ON.load(Relaxed).then(|| Timing(Instant::now()))
}

impl Drop for Timing {
    fn drop(&mut self) {
        NANOSECONDS.fetch_add(self.0.elapsed().as_nanos() as u64, Relaxed);
    }
}

pub(crate) struct Pause(Instant);

/// For a kernel that waits for other ranks. The time until the result is dropped does not count.
pub(crate) fn pause() -> Option<Pause> {
    IS_ON.load(Relaxed).then(|| Pause(Instant::now()))
}

impl Drop for Pause {
    fn drop(&mut self) {
        // It may wrap, until the kernel's whole time is added.
        NANOSECONDS.fetch_sub(self.0.elapsed().as_nanos() as u64, Relaxed);
    }
}
