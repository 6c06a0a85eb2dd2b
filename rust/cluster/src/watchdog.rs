//! Decides when a runner process is frozen or stuck.

use std::time::Duration;

use exo_types::runner::{Heartbeat, Phase};

use crate::timing::Time;

/// Covers starting an interpreter and loading MLX from a cold disk.
const FIRST_WORD_LIMIT: Duration = Duration::from_secs(60);
const HEARTBEAT_LIMIT: Duration = Duration::from_secs(4);
const CONNECT_LIMIT: Duration = Duration::from_secs(60);
/// A rank that has loaded waits for the slowest one, so this covers a whole load.
const LOAD_LIMIT: Duration = Duration::from_secs(600);
/// How many reloads' worth of time a load may take on top: slow disks are far below the estimate.
const LOAD_GRACES: u32 = 20;
const STEP_FLOOR: Duration = Duration::from_secs(30);
const STEP_CEILING: Duration = Duration::from_secs(900);
/// The slowest step so far may have had one token, and the next a whole prefill chunk.
const STEP_GROWTH: u32 = 500;
/// The margin over the slowest step that holds even past the ceiling.
const STEP_MARGIN: u32 = 4;

pub(crate) struct Watchdog {
    grace: Duration,
    heard: Time,
    progressed: Time,
    phase: Option<Phase>,
    heartbeat: Option<Heartbeat>,
}

impl Watchdog {
    pub fn new(now: Time, grace: Duration) -> Self {
        Self { grace, heard: now, progressed: now, phase: None, heartbeat: None }
    }

    pub fn phase(&mut self, now: Time, phase: Phase) {
        (self.heard, self.progressed, self.phase) = (now, now, Some(phase));
    }

    pub fn heartbeat(&mut self, now: Time, heartbeat: Heartbeat) {
        (self.heard, self.heartbeat) = (now, Some(heartbeat));
    }

    /// Time during which this node was not listening does not count against the runner.
    pub fn forgive(&mut self, now: Time) {
        (self.heard, self.progressed) = (now, now);
    }

    /// Why the runner must be stopped, if it must.
    pub fn verdict(&self, now: Time) -> Option<String> {
        let silent = now.saturating_sub(self.heard);
        let has_spoken = self.phase.is_some() || self.heartbeat.is_some();
        if silent > self.grace + if has_spoken { HEARTBEAT_LIMIT } else { FIRST_WORD_LIMIT } {
            return Some(format!("the runner was frozen for {} s", silent.as_secs()));
        }
        let waited = now.saturating_sub(self.progressed);
        let (waited, limit, task) = match self.phase {
            Some(Phase::Connecting) => (waited, CONNECT_LIMIT, "connecting to the other ranks"),
            Some(Phase::Ready) => {
                let heartbeat = self.heartbeat?;
                let slowest = Duration::from_millis(heartbeat.slowest_step_ms);
                let limit = (STEP_FLOOR + slowest.saturating_mul(STEP_GROWTH))
                    .min(STEP_CEILING)
                    .max(slowest.saturating_mul(STEP_MARGIN));
                (Duration::from_millis(heartbeat.stalled_ms), limit, "generating")
            }
            _ => (waited, LOAD_LIMIT + self.grace * LOAD_GRACES, "loading"),
        };
        (waited > limit.saturating_add(self.grace))
            .then(|| format!("the runner made no progress for {} s while {task}", waited.as_secs()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Duration::from_secs(seconds)
    }

    fn beat(stalled_s: u64, slowest_step_ms: u64) -> Heartbeat {
        Heartbeat { stalled_ms: stalled_s * 1000, slowest_step_ms }
    }

    #[test]
    fn a_slow_start_is_allowed_but_later_silence_is_not() {
        let mut watchdog = Watchdog::new(at(0), at(0));
        assert_eq!(watchdog.verdict(at(50)), None);
        watchdog.heartbeat(at(50), beat(0, 0));
        assert_eq!(watchdog.verdict(at(54)), None);
        assert_eq!(watchdog.verdict(at(55)).unwrap(), "the runner was frozen for 5 s");
        watchdog.forgive(at(55));
        assert_eq!(watchdog.verdict(at(56)), None);
    }

    #[test]
    fn the_step_deadline_scales_with_the_slowest_step() {
        let mut watchdog = Watchdog::new(at(0), at(0));
        watchdog.phase(at(0), Phase::Ready);
        for (stalled_s, slowest_ms, stuck) in
            [(34, 10, false), (36, 10, true), (500, 1000, false), (1000, 300_000, false)]
        {
            watchdog.heartbeat(at(1), beat(stalled_s, slowest_ms));
            assert_eq!(watchdog.verdict(at(1)).is_some(), stuck, "{stalled_s} s, {slowest_ms} ms");
        }
    }

    #[test]
    fn heartbeats_do_not_excuse_a_ring_that_never_forms() {
        let mut watchdog = Watchdog::new(at(0), at(0));
        watchdog.phase(at(0), Phase::Connecting);
        watchdog.heartbeat(at(61), beat(0, 0));
        assert!(watchdog.verdict(at(61)).unwrap().contains("connecting"));
    }
}
