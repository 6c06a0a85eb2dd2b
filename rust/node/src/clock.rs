//! A monotonic clock that runs on while the machine sleeps. `std::time::Instant` stops, so by it a
//! laptop that wakes would not know that it had been away.

use std::time::Duration;

#[cfg(target_os = "macos")]
const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;
#[cfg(not(target_os = "macos"))]
const CLOCK: libc::clockid_t = libc::CLOCK_BOOTTIME;

pub(crate) fn since_boot() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`, which outlives it.
    let status = unsafe { libc::clock_gettime(CLOCK, &raw mut time) };
    assert_eq!(status, 0, "every supported system has this clock");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
