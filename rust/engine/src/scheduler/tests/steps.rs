//! What is in flight, and what is drafted.

use std::time::Duration;

use super::fake_model::reply;
use super::harness::{Harness, job, limits, plain_reply, prompt};
use crate::protocol::{Entry, InputTokens};
use crate::scheduler::{Job, Limits};

fn timed(limits: Limits) -> Harness {
    let mut harness = Harness::new(limits);
    harness.tick = Duration::from_millis(10);
    harness
}

fn speculating(id: u64, prompt: &[u32], count: usize) -> Job {
    Job { speculate: true, ..job(id, prompt, count) }
}

fn entries(harness: &Harness) -> impl Iterator<Item = &Entry> {
    harness.plans.iter().flat_map(|plan| &plan.entries)
}

#[test]
fn a_pipeline_has_a_chunk_in_flight_for_each_stage_and_one_more() {
    let mut harness = Harness::new(Limits { pipeline_stages: 2, ..limits(10_000, None) });
    harness.scheduler.submit(job(1, &prompt(100, 200), 1));
    let schedule = || harness.scheduler.schedule(harness.now, &mut harness.grammars);
    assert_eq!(std::iter::from_fn(schedule).count(), 3);
}

#[test]
fn lookahead_queues_each_step_before_the_last_token_is_read() {
    // A pipeline first has each prompt's token back.
    for (pipeline_stages, num_streams, num_known) in [(1, 1, 1), (1, 4, 1), (2, 1, 2), (2, 4, 2)] {
        let mut harness =
            Harness::new(Limits { lookahead: true, pipeline_stages, ..limits(1000, None) });
        harness.run((0..num_streams).map(|id| job(id, &prompt(100 * id as u32, 4), 20)));
        let pending = entries(&harness).filter(|entry| entry.input == InputTokens::Pending);
        assert_eq!(pending.count() as u64, num_streams * (20 - num_known), "{pipeline_stages}");
    }
}

#[test]
fn speculation_saves_steps_on_repetitive_text() {
    let mut harness = Harness::new(limits(1000, None));
    harness.run([Job { speculate: true, ..job(1, &prompt(0, 9), 400) }]);
    assert!(harness.plans.len() < 250, "{} steps", harness.plans.len());
    let stats = harness.scheduler.stats();
    let steps = harness.plans.iter().filter(|plan| !plan.entries.is_empty()).count() as u64;
    assert_eq!(steps + stats.accepted_tokens, 400);
    assert_eq!(9 + (steps - 1) + stats.draft_tokens, harness.rows() as u64);
    assert!((1..steps).contains(&stats.drafts));
}

#[test]
fn every_source_saves_steps_for_any_cache_batch_and_grammar() {
    for (has_draft_model, has_draft_head) in [(false, false), (true, false), (false, true)] {
        for (rewind, num_streams, is_constrained) in
            [(None, 1, true), (Some(0), 1, false), (None, 3, false), (Some(0), 3, true)]
        {
            let mut limits = Limits { has_draft_model, ..limits(10_000, rewind) };
            limits.capacities[0].has_draft_head = has_draft_head;
            let mut harness = timed(limits);
            let prompts = (0..num_streams).map(|id| (id, prompt(100 * id as u32, 9)));
            harness.grammars.tokens.extend(prompts.clone());
            let job = |(id, prompt): (u64, Vec<u32>)| Job {
                is_constrained,
                ..speculating(id, &prompt, 200)
            };
            harness.run(prompts.clone().map(job));
            for (id, prompt) in prompts {
                assert_eq!(harness.replies[&id], reply(&prompt, 200, is_constrained));
            }
            let steps = harness.plans.len();
            assert!(steps < 150, "{has_draft_model} {has_draft_head} {num_streams}: {steps} steps");
        }
    }
}

#[test]
fn a_fixed_number_of_drafts_is_sent_whatever_it_costs() {
    for (has_draft_head, lookahead, pipeline_stages) in
        [(false, false, 1), (false, true, 1), (true, false, 1), (true, true, 1), (false, true, 3)]
    {
        let (has_draft_model, base) = (!has_draft_head, limits(10_000, None));
        let mut limits =
            Limits { draft_tokens: Some(3), has_draft_model, lookahead, pipeline_stages, ..base };
        limits.capacities[0].has_draft_head = has_draft_head;
        let mut harness = Harness::new(limits);
        harness.run([speculating(1, &prompt(100, 9), 200)]);
        assert_eq!(harness.replies[&1], plain_reply(&prompt(100, 9), 200));
        let entries = harness.plans.iter().flat_map(|plan| &plan.entries);
        let counts = entries.filter_map(|entry| Some(entry.sample.as_ref()?.num_draft_tokens));
        let counts: Vec<_> = counts.collect();
        assert_eq!(counts.iter().max(), Some(&3));
        let num_full = counts.iter().filter(|&&count| count == 3).count();
        assert!(2 * num_full > counts.len(), "{has_draft_head} {lookahead}: {counts:?}");
        assert_eq!(harness.scheduler.stats().overlapped_runs > 0, pipeline_stages > 1);
    }
}

#[test]
fn a_reply_survives_the_loss_of_its_ranks_with_runs_in_flight() {
    let limits = Limits { pipeline_stages: 3, has_draft_model: true, ..limits(10_000, Some(0)) };
    let mut harness = timed(limits);
    harness.scheduler.submit(speculating(1, &prompt(100, 9), 400));
    for _ in 0..4 {
        while harness.scheduler.stats().void_runs == 0 || harness.scheduler.in_flight.len() < 3 {
            assert!(harness.turn());
        }
        harness.lose_ranks();
    }
    harness.run([]);
    assert_eq!(harness.replies[&1], plain_reply(&prompt(100, 9), 400));
}

#[test]
fn the_draft_model_reads_a_prompt_after_its_first_token_and_only_once() {
    let mut harness = timed(Limits { has_draft_model: true, ..limits(10_000, None) });
    harness.run([speculating(1, &prompt(100, 300), 1)]);
    assert_eq!(harness.draft_rows, 0);
    harness.run([speculating(2, &prompt(100, 300), 60)]);
    assert!(harness.draft_rows > 300);
    harness.draft_rows = 0;
    harness.run([speculating(3, &prompt(100, 310), 60)]);
    assert!((10..200).contains(&harness.draft_rows), "{} rows", harness.draft_rows);
}

#[test]
fn a_sequence_that_awaits_its_mask_holds_up_no_other() {
    for (lookahead, pipeline_stages) in [(false, 1), (true, 1), (false, 2)] {
        let mut harness = Harness::new(Limits { lookahead, pipeline_stages, ..limits(1000, None) });
        harness.scheduler.submit(job(1, &prompt(0, 5), 30));
        harness.scheduler.submit(job(2, &prompt(3, 5), 30));
        while harness.replies.get(&1).is_none_or(|reply| reply.len() < 3) {
            harness.turn();
        }
        harness.scheduler.set_awaiting_mask(vec![1]);
        while harness.turn() {}
        // Steps that were in flight still give their tokens.
        assert!(harness.replies[&1].len() <= 5);
        assert_eq!(harness.replies[&2], plain_reply(&prompt(3, 5), 30));

        harness.scheduler.set_awaiting_mask(Vec::new());
        while harness.turn() {}
        assert_eq!(harness.replies[&1], plain_reply(&prompt(0, 5), 30));
    }
}
