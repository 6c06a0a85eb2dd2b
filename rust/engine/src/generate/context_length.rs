//! The longest sequence that the ranks' budgets allow, which changes while the model runs.

use std::time::{Duration, Instant};

/// Memory that another program takes for less than this has not changed the model's context.
const SETTLING_TIME: Duration = Duration::from_secs(60);

/// Of prompt and reply together.
#[derive(Clone, Copy)]
pub(super) struct ContextLength {
    pub(super) current: usize,
    /// What it was before it shrank, and when that was.
    earlier: Option<(usize, Instant)>,
}

impl ContextLength {
    pub(super) fn new(current: usize) -> Self {
        Self { current, earlier: None }
    }

    pub(super) fn set(&mut self, length: usize, now: Instant) {
        if length < self.current {
            self.earlier = Some((self.settled(now), now));
        }
        self.current = length;
    }

    /// What it may well be again in a moment. A request within this is not the client's fault, and
    /// its reply is not cut off before this.
    pub(super) fn settled(&self, now: Instant) -> usize {
        match self.earlier {
            Some((length, shrank)) if now < shrank + SETTLING_TIME => length.max(self.current),
            _ => self.current,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shorter_context_settles_after_a_minute_and_a_longer_one_at_once() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut context = ContextLength::new(900);
        context.set(500, at(0));
        context.set(300, at(10));
        assert_eq!([at(11), at(69), at(70)].map(|now| context.settled(now)), [900, 900, 300]);
        context.set(200, at(80));
        assert_eq!(context.settled(at(81)), 300);
        context.set(950, at(82));
        assert_eq!(context.settled(at(82)), 950);
    }
}
