//! Times one rank's part in a step.

use std::sync::OnceLock;
use std::time::Instant;

use exo_models::kernel_clock;

use crate::protocol::StepTiming;

/// Microseconds on this process's clock, which no other rank shares.
pub(super) fn micros(moment: Instant) -> i64 {
    static START: OnceLock<Instant> = OnceLock::new();
    let start = *START.get_or_init(|| moment);
    let since = |late: Instant, early| late.saturating_duration_since(early).as_micros() as i64;
    since(moment, start) - since(start, moment)
}

pub(crate) struct Stopwatch {
    arrived: Instant,
    began: Instant,
}

impl Stopwatch {
    pub(crate) fn start(arrived: Instant, times_kernels: bool) -> Self {
        kernel_clock::reset(times_kernels);
        Self { arrived, began: Instant::now() }
    }

    /// Of a rank that only passes the step on, now.
    pub(crate) fn passed_on(arrived: Instant) -> StepTiming {
        let now = micros(Instant::now());
        StepTiming { arrived: micros(arrived), began: now, done: now, busy: None }
    }

    pub(crate) fn stop(self) -> StepTiming {
        StepTiming {
            arrived: micros(self.arrived),
            began: micros(self.began),
            done: micros(Instant::now()),
            busy: kernel_clock::read().map(|time| time.as_micros() as i64),
        }
    }
}
