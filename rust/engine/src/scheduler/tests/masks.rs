//! Constrained replies and lookahead.

use super::fake_model::reply;
use super::harness::{Harness, job, limits, plain_reply, prompt};
use crate::protocol::{Entry, InputTokens};
use crate::scheduler::{Job, Limits};

const LENGTH: usize = 200;

/// A constrained reply in slot 1, beside a free one in slot 2. The caches cannot be truncated.
fn run(late_mask_period: usize) -> Harness {
    let mut harness = Harness::new(Limits { lookahead: true, ..limits(10_000, Some(0)) });
    harness.late_mask_period = late_mask_period;
    let (first, second) = (prompt(0, 5), prompt(3, 5));
    harness.grammars.tokens.insert(1, first.clone());
    harness.run([Job { is_constrained: true, ..job(1, &first, LENGTH) }, job(2, &second, LENGTH)]);
    assert_eq!(harness.replies[&1], reply(&first, LENGTH, true));
    assert_eq!(harness.replies[&2], plain_reply(&second, LENGTH));
    harness
}

fn num_steps_ahead(harness: &Harness, is_counted: impl Fn(&Entry) -> bool) -> usize {
    let entries = harness.plans.iter().flat_map(|plan| &plan.entries);
    entries.filter(|entry| entry.input == InputTokens::Pending && is_counted(entry)).count()
}

#[test]
fn a_constrained_reply_runs_ahead_and_its_slow_masks_stop_no_other() {
    let harness = run(usize::MAX);
    // One mask in ten is slow.
    let constrained = num_steps_ahead(&harness, |entry| entry.slot == 1);
    assert!((LENGTH * 8 / 10..LENGTH - 5).contains(&constrained), "{constrained}");
    assert!(num_steps_ahead(&harness, |entry| entry.slot == 2) >= LENGTH - 2);
    assert_eq!(harness.scheduler.stats().preemptions, 0);
}

#[test]
fn a_mask_that_comes_too_late_costs_its_reply_one_preemption() {
    let harness = run(10);
    assert_eq!(harness.scheduler.stats().preemptions, 1);
    assert_eq!(num_steps_ahead(&harness, |entry| entry.slot > 2), 0);
    assert!(num_steps_ahead(&harness, |entry| entry.slot == 2) >= LENGTH - 5);
}

#[test]
fn a_reply_that_ends_before_its_queued_step_is_sampled_leaves_a_sound_cache() {
    let mut num_unmasked = 0;
    for (length, rewind) in (1..20).flat_map(|length| [(length, None), (length, Some(0))]) {
        let mut harness = Harness::new(Limits { lookahead: true, ..limits(10_000, rewind) });
        harness.late_mask_period = usize::MAX;
        let (first, second) = (prompt(0, 5), prompt(3, 5));
        harness.grammars.tokens.insert(1, first.clone());
        harness.stops.insert(1, length);
        harness.run([Job { is_constrained: true, ..job(1, &first, 30) }, job(2, &second, 30)]);
        assert_eq!(harness.replies[&1], reply(&first, length, true));
        assert_eq!(harness.replies[&2], plain_reply(&second, 30));
        num_unmasked += num_steps_ahead(&harness, |entry| {
            entry.slot == 1 && entry.sample.as_ref().is_some_and(|it| it.masks.is_empty())
        });

        let next_turn = [first, harness.replies[&1].clone(), vec![7]].concat();
        harness.run([job(3, &next_turn, 10)]);
        assert_eq!(harness.replies[&3], plain_reply(&next_turn, 10));
        assert!(harness.cached[&3] >= next_turn.len() - 2, "{length} {rewind:?}");
        assert_eq!(harness.scheduler.stats().preemptions, 0);
    }
    assert!(num_unmasked > 0, "no reply ended with a step queued");
}
