//! Lays out the ranks' timings on one clock.
//!
//! The ranks' clocks differ by more than a link's delay, so one hop cannot be timed directly. Round
//! the whole ring the differences cancel, so the sum of all hops is exact. A hop is shown as its
//! excess over that link's fastest hop, plus an equal share of the sum of the fastest hops.

use exo_types::trace::{Category, Span};

use crate::protocol::StepTiming;

/// Steps times ranks that one trace records, which keeps it to a few megabytes.
pub(super) const MAX_TIMINGS: usize = 8192;

/// Two clocks drift apart by less than this, so an old fastest hop says less about the present.
const DRIFT: f64 = 100e-6;

/// Slices of the same work that are nearer than this count as one.
const MIN_GAP_US: i64 = 1000;

pub(super) struct Step {
    pub(super) name: String,
    pub(super) category: Category,
    /// By rank.
    pub(super) timings: Vec<StepTiming>,
    /// When rank 0 had the output.
    pub(super) returned: i64,
}

impl Step {
    /// From `rank` to the next, plus the difference between their clocks.
    fn hop(&self, rank: usize) -> f64 {
        let arrived = self.timings.get(rank + 1).map_or(self.returned, |next| next.arrived);
        (arrived - self.timings[rank].done) as f64
    }
}

/// Work that rank 0 does alone, between steps.
pub(super) struct Slice {
    pub(super) name: &'static str,
    pub(super) category: Category,
    pub(super) from: i64,
    pub(super) to: i64,
}

/// Times are on rank 0's clock.
pub(super) struct Timeline {
    start: i64,
    /// What rank 0 did other than steps, each up to a time.
    marks: Vec<(String, Category, i64)>,
    slices: Vec<Slice>,
    steps: Vec<Step>,
    left_out: (usize, i64),
}

/// The spans of one rank or link, none overlapping the one before.
struct Lane {
    rank: usize,
    on_link: bool,
    start: i64,
    end: i64,
    spans: Vec<Span>,
}

impl Lane {
    /// A gap on a rank is a wait: for other ranks, or for other requests' steps.
    fn add(&mut self, name: &str, category: Category, from: i64, to: i64) {
        if from > self.end && !self.on_link {
            self.add("waiting", Category::Waiting, self.end, from);
        }
        let from = from.max(self.end);
        if to > from {
            let (start_us, duration_us) = ((from - self.start) as u64, (to - from) as u64);
            let Self { rank, on_link, .. } = *self;
            self.spans.push(Span {
                name: name.into(),
                category,
                rank,
                on_link,
                start_us,
                duration_us,
            });
            self.end = to;
        }
    }
}

impl Timeline {
    pub(super) fn new(start: i64) -> Self {
        Self {
            start,
            marks: Vec::new(),
            slices: Vec::new(),
            steps: Vec::new(),
            left_out: (0, start),
        }
    }

    /// Names the time since the last mark.
    pub(super) fn mark(&mut self, name: String, category: Category, until: i64) {
        self.marks.push((name, category, until));
    }

    pub(super) fn push_slice(&mut self, slice: Slice) {
        let has_room = self.slices.len() < MAX_TIMINGS;
        match self.slices.last_mut() {
            Some(last) if last.name == slice.name && slice.from - last.to < MIN_GAP_US => {
                last.to = slice.to;
            }
            _ if has_room => self.slices.push(slice),
            _ => {}
        }
    }

    pub(super) fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    pub(super) fn leave_out(&mut self, steps: usize, until: i64) {
        self.left_out = (steps, until);
    }

    /// For each step, the least that the hop from `rank` could have been then.
    fn fastest_hops(&self, rank: usize) -> Vec<f64> {
        let mut fastest_hops: Vec<_> = self.steps.iter().map(|step| step.hop(rank)).collect();
        let later = (1..fastest_hops.len()).map(|at| (at - 1, at));
        for (known, at) in later.clone().chain(later.rev().map(|(before, at)| (at, before))) {
            let apart = self.steps[known].returned.abs_diff(self.steps[at].returned);
            fastest_hops[at] = fastest_hops[at].min(fastest_hops[known] + DRIFT * apart as f64);
        }
        fastest_hops
    }

    pub(super) fn spans(&self, ranks: usize, is_pipeline: bool) -> Vec<Span> {
        let start = self.start;
        let lane = |rank, on_link| Lane { rank, on_link, start, end: start, spans: Vec::new() };
        let mut lanes: Vec<_> =
            (0..ranks).map(|rank| [lane(rank, false), lane(rank, true)]).collect();
        for (name, category, until) in &self.marks {
            lanes[0][0].add(name, *category, start, *until);
        }
        let fastest_hops: Vec<_> =
            (0..ranks).filter(|_| is_pipeline).map(|rank| self.fastest_hops(rank)).collect();
        let mut slices = self.slices.iter().peekable();
        let mut add_slices_until = |lane: &mut Lane, time: i64| {
            while let Some(slice) = slices.next_if(|slice| slice.from < time) {
                lane.add(slice.name, slice.category, slice.from, slice.to);
            }
        };
        for (index, step) in self.steps.iter().enumerate() {
            add_slices_until(&mut lanes[0][0], step.timings[0].began);
            let transfer = match step.category {
                Category::Compute => Category::Comms,
                _ => Category::Transfer,
            };
            let shared = fastest_hops.iter().map(|fastest_hops| fastest_hops[index]).sum::<f64>()
                / ranks as f64;
            let mut now = step.timings[0].began;
            for (rank, ([own, link], timing)) in lanes.iter_mut().zip(&step.timings).enumerate() {
                if is_pipeline {
                    let began = now + if rank == 0 { 0 } else { timing.began - timing.arrived };
                    let done = began + timing.done - timing.began;
                    now = done
                        + (step.hop(rank) - fastest_hops[rank][index] + shared).max(0.0) as i64;
                    // A rank that only passed it on may have been in the middle of another.
                    if done > began {
                        own.add(&step.name, step.category, began, done);
                    }
                    link.add(&format!("to rank {}", (rank + 1) % ranks), transfer, done, now);
                } else {
                    // On a GPU a step is only queued at first, and may overlap the one before.
                    let began = now.max(own.end);
                    let done =
                        timing.busy.map_or(step.returned, |busy| step.returned.min(began + busy));
                    own.add(&step.name, step.category, began, done);
                    own.add("summing with the other ranks", Category::Waiting, done, step.returned);
                }
            }
        }
        add_slices_until(&mut lanes[0][0], i64::MAX);
        if let ((steps @ 1.., until), Some(last)) = (self.left_out, self.steps.last()) {
            let name = format!("{steps} later steps, not recorded");
            lanes[0][0].add(&name, Category::Waiting, last.returned, until);
        }
        lanes.into_iter().flatten().flat_map(|lane| lane.spans).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LATENCY: i64 = 300;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_slow_rank_and_the_slow_link_are_found_whatever_the_clocks_say(
            offsets in prop::array::uniform2(-(1i64 << 40)..1 << 40),
            drift in -50e-6..50e-6f64,
            slow_rank in 0..3usize,
            slow_link in 0..3usize,
        ) {
            let on_clock = |rank: usize, time: i64| match rank {
                0 => time,
                _ => time + offsets[rank - 1] + (time as f64 * drift) as i64,
            };
            let (mut timeline, mut now) = (Timeline::new(0), 0);
            for rows in [64, 64, 64, 1, 1, 1, 1] {
                let timings = (0..3).map(|rank| {
                    let arrived = on_clock(rank, now);
                    now += if rank == slow_rank { 9000 } else { 3000 };
                    let done = on_clock(rank, now);
                    now += LATENCY + if rank == slow_link && rows > 1 { 20_000 } else { 0 };
                    StepTiming { arrived, began: arrived, done, busy: None }
                });
                let timings = timings.collect();
                timeline.push(Step { name: String::new(), category: Category::Prefill, timings, returned: now });
            }
            let spans = timeline.spans(3, true);
            for rank in 0..3 {
                let total = |category| -> i64 {
                    let own = spans.iter().filter(|it| it.rank == rank && it.category == category);
                    own.map(|span| span.duration_us as i64).sum()
                };
                let computing = 7 * if rank == slow_rank { 9000 } else { 3000 };
                let travelling = 7 * LATENCY + if rank == slow_link { 60_000 } else { 0 };
                prop_assert!((total(Category::Prefill) - computing).abs() < 100);
                prop_assert!((total(Category::Transfer) - travelling).abs() < 100);
            }
            let follows = |pair: &[Span]| {
                (pair[0].rank, pair[0].on_link) != (pair[1].rank, pair[1].on_link)
                    || pair[0].start_us + pair[0].duration_us <= pair[1].start_us
            };
            prop_assert!(spans.windows(2).all(follows));
        }
    }
}
