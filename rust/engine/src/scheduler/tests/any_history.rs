//! Requests, cancellations, transfers, changes of memory and losses of ranks, in any order and at
//! any speed, with every source of drafts.

use std::time::Duration;

use exo_types::runner::RequestId;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fake_model::reply;
use super::harness::{Harness, job, limits, plain_scores, prompt, scored};
use crate::scheduler::{Job, Limits, Link};

#[derive(Clone, Debug)]
enum Action {
    /// A prompt that starts like the others of its family.
    Submit {
        family: u32,
        shared: u32,
        own: Vec<u32>,
        count: usize,
        flags: [bool; 4],
        link: Link,
    },
    Transfer {
        id: RequestId,
        count: usize,
        is_damaged: bool,
    },
    Cancel(RequestId),
    Resize(u64),
    LoseRanks,
    UnloadDraftModel,
    /// This many, of this many milliseconds each.
    Turns(usize, u64),
}

fn action() -> impl Strategy<Value = Action> {
    let count = prop_oneof![1 => Just(0), 6 => 1..50usize];
    let parts =
        (0..2u32, 0..70u32, prop::collection::vec(0..9u32, 1..12), count, any::<[bool; 4]>());
    let link = prop_oneof![4 => Just(Link::None), 2 => Just(Link::MayImport { min_tokens: 8 }), 1 => Just(Link::Export)];
    prop_oneof![
        4 => (parts, link).prop_map(|((family, shared, own, count, flags), link)| Action::Submit { family, shared, own, count, flags, link }),
        4 => (0..6u64, 1..30usize, prop::bool::weighted(0.3)).prop_map(|(id, count, is_damaged)| Action::Transfer { id, count, is_damaged }),
        1 => (0..12u64).prop_map(Action::Cancel),
        1 => prop_oneof![0..132u64, 132..500u64].prop_map(Action::Resize),
        1 => prop_oneof![3 => Just(Action::LoseRanks), 1 => Just(Action::UnloadDraftModel)],
        4 => (1..25usize, prop_oneof![0..20u64, 0..2000u64]).prop_map(|(count, tick)| Action::Turns(count, tick)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_reply_and_score_is_the_plain_one_within_memory_and_no_cache_leaks(
        actions in prop::collection::vec(action(), 1..40),
        bytes in prop_oneof![Just(132u64), 132..500u64, Just(1 << 20)],
        rewind in prop_oneof![Just(None), Just(Some(0)), Just(Some(5))],
        pipeline_stages in prop_oneof![Just(1), Just(3)],
        [lookahead, has_draft_model, has_draft_head, skips_void_runs] in any::<[bool; 4]>(),
        draft_tokens in prop::option::weighted(0.3, 1..8usize),
    ) {
        let mut limits = Limits { pipeline_stages, lookahead, has_draft_model, draft_tokens, ..limits(bytes, rewind) };
        limits.capacities[0].has_draft_head = has_draft_head;
        let mut harness = Harness::new(limits);
        harness.verdicts.take_if(|_| !skips_void_runs);
        let (mut expected, mut cancelled) = (Vec::new(), Vec::new());
        let (mut expected_scores, mut without_reply) = (Vec::new(), Vec::new());
        let (mut max_lengths, mut fewest_bytes) = (Vec::new(), bytes);
        for action in actions {
            match action {
                Action::Submit { family, shared, own, count, flags: [use_prefix_cache, speculate, is_constrained, is_scored], link } => {
                    let (count, is_scored) = if link == Link::Export { (count.max(1), false) } else { (count, is_scored) };
                    let tokens = [prompt(100 * family, shared), own].concat();
                    harness.grammars.tokens.insert(expected.len() as u64, tokens.clone());
                    let snapshot_points = vec![shared as usize];
                    let job = Job { use_prefix_cache, speculate, is_constrained, snapshot_points, link, ..job(expected.len() as u64, &tokens, count) };
                    harness.scheduler.submit(if is_scored { scored(job) } else { job });
                    expected_scores.push(if is_scored { plain_scores(&tokens) } else { Vec::new() });
                    without_reply.push(count == 0);
                    max_lengths.push(tokens.len() + count);
                    expected.push(reply(&tokens, if link == Link::Export { 0 } else { count }, is_constrained));
                }
                Action::Cancel(id) if (id as usize) < expected.len() => {
                    harness.scheduler.finish(id);
                    cancelled.push(id);
                }
                Action::Cancel(_) => {}
                Action::Resize(bytes) => {
                    fewest_bytes = fewest_bytes.min(bytes);
                    harness.resize(bytes);
                }
                Action::LoseRanks => harness.lose_ranks(),
                Action::UnloadDraftModel => {
                    harness.scheduler.set_limits(Limits { has_draft_model: false, ..harness.scheduler.limits().clone() });
                    harness.draft_caches.clear();
                }
                Action::Transfer { id, count, is_damaged } => _ = harness.transfer(id, count, is_damaged),
                Action::Turns(count, tick) => {
                    harness.tick = Duration::from_millis(tick);
                    (0..count).for_each(|_| _ = harness.turn());
                }
            }
        }
        harness.run_linked(expected.len() as u64);
        for (id, expected) in (0..).zip(expected) {
            let reply = harness.replies.remove(&id).unwrap_or_default();
            let has_failed = harness.failed.contains_key(&id);
            prop_assert!(!has_failed || max_lengths[id as usize].next_multiple_of(4) as u64 > fewest_bytes, "request {id} fitted");
            let was_cut = has_failed || cancelled.contains(&id);
            prop_assert!(reply == expected || was_cut && expected.starts_with(&reply), "request {id}");
            let (scores, expected) = (harness.scores.remove(&id).unwrap_or_default(), &expected_scores[id as usize]);
            prop_assert!(scores == *expected || was_cut && expected.starts_with(&scores), "scores of {id}");
            let endings = harness.ended.iter().filter(|&&ended| ended == id).count();
            prop_assert!(endings == usize::from(without_reply[id as usize]) || was_cut && endings == 0, "ending of {id}");
        }
        let mut cached: Vec<_> = harness.scheduler.prefix_cache.iter().map(|prefix| prefix.slot).collect();
        cached.sort_unstable();
        prop_assert!(harness.draft_caches.keys().all(|slot| cached.contains(slot)));
        prop_assert_eq!(harness.caches.into_keys().collect::<Vec<_>>(), cached);
    }
}
