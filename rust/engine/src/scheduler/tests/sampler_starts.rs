//! What the plans tell the rank that samples.

use std::collections::BTreeSet;

use exo_types::sampling::Sampling;

use super::harness::{Harness, job, limits, plain_reply, prompt};
use crate::protocol::{InputTokens, SamplerParams};
use crate::scheduler::{Job, Limits};

/// Its penalties look at the whole sequence.
fn penalized(job: Job) -> Job {
    let mut sampler = SamplerParams::new(&Sampling {
        repetition_penalty: Some(1.1),
        repetition_context_size: Some(0),
        frequency_penalty: Some(0.5),
        ..Sampling::default()
    });
    sampler.top_logprobs = Some(5);
    Job { sampler, ..job }
}

#[test]
fn a_penalized_reply_runs_ahead_in_plans_that_do_not_grow() {
    for lookahead in [false, true] {
        let mut harness = Harness::new(Limits { lookahead, ..limits(10_000, None) });
        harness.run([penalized(job(0, &prompt(0, 110), 800))]);
        let is_decode = |position| position > 111;
        let plans = harness.plans.iter();
        let plans: Vec<_> =
            plans.filter(|plan| plan.entries.iter().any(|it| is_decode(it.position))).collect();
        let sizes = plans.iter().map(|plan| serde_json::to_vec(plan).unwrap().len());
        assert_eq!(sizes.collect::<BTreeSet<_>>().len(), 1);
        let is_pending = |input: &InputTokens| (*input == InputTokens::Pending) == lookahead;
        assert!(plans.iter().all(|plan| is_pending(&plan.entries[0].input)));
    }
}

#[test]
fn each_slot_is_told_its_history_once_after_forks_and_preemptions() {
    let mut harness = Harness::new(limits(260, None));
    let shared = prompt(0, 40);
    harness.run((0..4).map(|id| penalized(job(id, &shared, 60))));
    let whole = [shared.clone(), plain_reply(&shared, 60)].concat();
    let mut started = BTreeSet::new();
    let mut num_resumed = 0;
    for entry in harness.plans.iter().flat_map(|plan| &plan.entries) {
        if let Some(start) = &entry.start {
            assert!(started.insert(entry.slot), "slot {} began twice", entry.slot);
            assert_eq!((start.prompt_length, &start.history[..]), (40, &whole[..entry.position]));
            num_resumed += usize::from(entry.position > shared.len());
        }
        assert!(entry.sample.is_none() || started.contains(&entry.slot));
    }
    assert!(num_resumed > 0);
}
