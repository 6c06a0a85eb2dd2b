//! Prompts with images.

use std::collections::BTreeMap;

use exo_types::runner::RequestId;
use exo_vision::{ImageSpan, Images, Span};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::harness::{Harness, feature, job, limits, plain_reply, prompt};
use crate::scheduler::{Job, Limits};

/// Text, then an image, for each of `parts`. Those of kind 0 are only tokens like an image's.
fn job_with_images(id: RequestId, parts: &[(u32, u8)], indivisible: bool) -> (Job, Vec<u32>) {
    let (mut tokens, mut seen, mut views) = (Vec::new(), Vec::new(), Vec::new());
    for &(text, kind) in parts {
        tokens.extend(prompt(100, text));
        seen.extend(prompt(100, text));
        let span = Span { start: tokens.len(), rows: 5, columns: if kind == 3 { 8 } else { 4 } };
        let image = ImageSpan { span, digest: [kind; 32], view: 0 };
        tokens.resize(span.end(), 7);
        seen.resize(span.end(), if kind == 0 { 7 } else { feature(&image) });
        views.extend((kind > 0).then_some(image));
    }
    tokens.push(1);
    seen.push(1);
    let images = Images { views, indivisible, ..Images::default() };
    (Job { images, speculate: true, ..job(id, &tokens, 40) }, plain_reply(&seen, 40))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_reply_sees_another_prompts_images(
        prompts in prop::collection::vec((prop::collection::vec((prop_oneof![Just(0u32), Just(18)], 0..4u8), 1..4), 0..9usize), 1..7),
        rewind in prop_oneof![Just(None), Just(Some(0)), Just(Some(12))],
        bytes in 230..900u64,
        pipeline_stages in 1..3usize,
        indivisible: bool,
    ) {
        let mut harness = Harness::new(Limits { pipeline_stages, ..limits(bytes, rewind) });
        let mut expected = BTreeMap::new();
        for (id, (parts, turns)) in (0..).zip(prompts) {
            let (job, reply) = job_with_images(id, &parts, indivisible);
            expected.insert(id, reply);
            harness.scheduler.submit(job);
            (0..turns).for_each(|_| _ = harness.turn());
        }
        harness.run([]);
        prop_assert_eq!(&harness.replies, &expected);
        for entry in harness.plans.iter().flat_map(|plan| &plan.entries).filter(|_| indivisible) {
            let edges = [entry.position, entry.position + entry.rows()];
            prop_assert!(!entry.images.spans.iter().any(|span| edges.iter().any(|&at| span.straddles(at))));
        }
    }
}

#[test]
fn an_image_whose_tokens_are_cached_is_not_encoded() {
    let mut harness = Harness::new(limits(1000, None));
    for (id, second) in [(0, 2), (1, 3)] {
        harness.run([job_with_images(id, &[(5, 1), (5, second)], false).0]);
    }
    assert_eq!(Vec::from_iter(harness.encoded.iter().map(|(_, image)| image.digest[0])), [1, 2, 3]);
    assert_eq!(harness.cached[&1], 30);
}

#[test]
fn encoding_images_takes_memory_until_the_prefill_has_passed_them() {
    let mut harness = Harness::new(limits(300, None));
    for (id, image_bytes) in [(0, 200), (1, 290), (2, 200)] {
        let (job, _) = job_with_images(id, &[(5, 1 + id as u8)], false);
        harness.scheduler.submit(Job { image_bytes, speculate: false, ..job });
    }
    while !harness.replies.contains_key(&0) {
        assert!(harness.turn() && harness.scheduler.running.len() == 1);
    }
    harness.turn();
    assert_eq!(harness.scheduler.running.len(), 2);
    harness.run([]);
    assert_eq!(Vec::from_iter(harness.failed.into_keys()), [1]);
}
