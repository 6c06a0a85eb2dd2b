//! Predicted speeds, drafters, and the balance of measured pipelines.

use super::*;

const VOCABULARY: u32 = 131_072;
/// With the hidden size of 4,096, four bits a weight. It takes as long to read as one layer.
const HEAD_BYTES: u64 = 256 * MIB;

fn with_head() -> ModelProfile {
    let (embedding_bytes, head_bytes) = (HEAD_BYTES, HEAD_BYTES);
    ModelProfile { embedding_bytes, head_bytes, vocab_size: VOCABULARY, ..profile() }
}

/// One more layer, which runs the output head too.
fn with_draft_head(reads_layer: Option<usize>) -> ModelProfile {
    let layer = LayerProfile { active_bytes: 2 * HEAD_BYTES, ..profile().layers[0] };
    let head = DraftHeadProfile { layer, embedding_bytes: HEAD_BYTES, reads_layer };
    ModelProfile { draft_head: Some(head), ..with_head() }
}

/// As large as two of the model's layers.
fn draft_model() -> DraftModelProfile {
    let bytes = 512 * MIB;
    DraftModelProfile {
        vocab_size: VOCABULARY,
        layers: 8,
        bytes,
        active_bytes: bytes,
        kv_bytes_per_token: 0,
    }
}

/// Each node's GiB of memory, and the GiB that it reads in a second.
fn measured(machines: &[(u64, u64)]) -> State {
    let mut state = mesh(&machines.iter().map(|&(memory, _)| memory).collect::<Vec<_>>());
    for (index, &(_, speed)) in machines.iter().enumerate() {
        compute(&mut state, index).bytes_per_second = Some(speed * GIB);
    }
    set_round_trips(&mut state, 200);
    state
}

fn set_round_trips(state: &mut State, round_trip_us: u64) {
    let count = state.topology.nodes.len();
    let bytes_per_second = Some(GIB);
    let to =
        |it| LinkMeasurement { sink: node(it), ip: ip(0, it), round_trip_us, bytes_per_second };
    state.node_links = (0..count).map(|it| (node(it), (0..count).map(to).collect())).collect();
}

fn over_all(state: &State, profile: ModelProfile) -> String {
    outcome(state, &request(profile, state.topology.nodes.len()))
}

fn speed(state: &State, profile: ModelProfile) -> f64 {
    place(state, &request(profile, state.topology.nodes.len())).tokens_per_second
}

fn assert_near(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 1e-9, "{found} is not {expected}");
}

#[test]
fn equally_fast_nodes_get_equal_stages_whatever_their_memory() {
    assert_eq!(over_all(&measured(&[(96, 100), (24, 100)]), profile()), "n0:0..16 n1:16..32");
    assert_eq!(
        over_all(&measured(&[(96, 100), (96, 100), (24, 100), (16, 100)]), profile()),
        "n0:0..8 n1:8..16 n2:16..24 n3:24..32"
    );
    // Until they are measured, memory decides.
    assert_eq!(over_all(&mesh(&[96, 24]), profile()), "n0:0..26 n1:26..32");
}

#[test]
fn balancing_leaves_half_the_context_and_fits_the_disk() {
    let request = request(profile(), 2);
    let state = measured(&[(16, 100), (6, 100)]);
    let by_memory = place(&mesh(&[16, 6]), &request).context_tokens;
    assert_eq!(outcome(&mesh(&[16, 6]), &request), "n0:0..23 n1:23..32");
    assert_eq!(outcome(&state, &request), "n0:0..19 n1:19..32");
    assert!(place(&state, &request).context_tokens >= by_memory / 2);

    let placer = Placer::new(&state).within([(node(1), Limit::Disk(10 * 256 * MIB))].into());
    assert_eq!(placer.place(&request).unwrap().instance.ranks()[1].shard.layers(), 22..32);
}

#[test]
fn a_large_output_head_takes_the_place_of_layers() {
    let state = measured(&[(32, 100), (32, 100)]);
    assert_eq!(over_all(&state, with_head()), "n0:0..16 n1:16..32");
    // A batch is then slowest on the last rank, but a prompt on the first.
    let (embedding_bytes, head_bytes) = (8 * HEAD_BYTES, 8 * HEAD_BYTES);
    let large = ModelProfile { embedding_bytes, head_bytes, ..profile() };
    assert_eq!(over_all(&state, large), "n0:0..17 n1:17..32");
}

#[test]
fn a_faster_node_takes_more_and_a_far_faster_one_all_but_a_layer() {
    let split = |speed| over_all(&measured(&[(32, 100), (32, speed)]), profile());
    for noisy in [85, 100, 119] {
        assert_eq!(split(noisy), "n0:0..16 n1:16..32");
    }
    assert_eq!(split(140), "n0:0..13 n1:13..32");
    assert_eq!(split(170), "n0:0..11 n1:11..32");
    assert_eq!(split(300), "n0:0..1 n1:1..32");
}

#[test]
fn the_output_head_goes_to_the_faster_node() {
    let large = ModelProfile { head_bytes: 4 * HEAD_BYTES, ..profile() };
    assert_eq!(over_all(&measured(&[(64, 400), (32, 50)]), large), "n1:0..1 n0:1..32");
}

#[test]
fn arithmetic_counts_where_nodes_read_alike() {
    let mut state = measured(&[(32, 100), (32, 100)]);
    state.node_backends.values_mut().for_each(|backends| *backends = vec![Backend::MlxCpu]);
    compute(&mut state, 0).multiply_adds_per_second = Some(600 * GIB);
    compute(&mut state, 1).multiply_adds_per_second = Some(200 * GIB);
    assert_eq!(over_all(&state, profile()), "n0:0..24 n1:24..32");
}

#[test]
fn a_macs_cpu_does_not_stand_for_any_gpus_arithmetic() {
    let mut state = measured(&[(32, 100), (32, 100)]);
    let expected = speed(&state, with_draft_head(None));
    compute(&mut state, 0).multiply_adds_per_second = Some(100 * GIB);
    assert_near(speed(&state, with_draft_head(None)), expected);
}

#[test]
fn machines_of_one_kind_on_unlike_threads_keep_their_own_figures() {
    let split = |threads: [usize; 2]| {
        let mut state = measured(&[(32, 100), (32, 170)]);
        for (index, threads) in threads.into_iter().enumerate() {
            let identity = NodeIdentity { chip_id: "EPYC".into(), ..Default::default() };
            state.node_identities.insert(node(index), identity);
            compute(&mut state, index).threads = Some(threads);
        }
        over_all(&state, profile())
    };
    assert_eq!(split([8, 8]), "n0:0..16 n1:16..32");
    assert_eq!(split([4, 8]), "n0:0..11 n1:11..32");
}

#[test]
fn a_draft_model_is_counted_only_where_it_would_run() {
    let with = |memory, draft: DraftModelProfile| {
        let mut state = measured(&[(memory, 64)]);
        compute(&mut state, 0).draft_model = Some(draft);
        state
    };
    let plain = speed(&measured(&[(32, 64)]), with_head());
    let layer = 1.0 / 256.0;
    assert_near(1.0 / plain, 33.0 * layer + 32.0 * 60e-6);
    // Two drafts are best. On a Mac, a further row of four-bit weights costs a fifth of the first.
    let run = 2.0 * (2.0 * layer + 8.0 * 60e-6) + 1.0 / plain + 2.0 * 33.0 * layer / 5.0;
    assert_near(speed(&with(32, draft_model()), with_head()), (1.0 + 0.65 + 0.65 * 0.65) / run);
    let reserved = |state: &State| place(state, &request(with_head(), 1)).memory_by_node[&node(0)];
    assert_eq!(reserved(&with(32, draft_model())), reserved(&measured(&[(32, 64)])) + GIB);

    let mut switched_off = with(32, draft_model());
    compute(&mut switched_off, 0).no_speculation = true;
    let unused = [
        switched_off,
        with(10, draft_model()),
        with(32, DraftModelProfile { vocab_size: 1000, ..draft_model() }),
        with(32, DraftModelProfile { active_bytes: 6 * GIB, ..draft_model() }),
        with(32, DraftModelProfile { bytes: 8 * GIB + 2 * HEAD_BYTES, ..draft_model() }),
    ];
    for state in unused {
        assert_near(speed(&state, with_head()), plain);
    }
}

#[test]
fn a_draft_models_cache_is_reserved_and_shortens_the_context() {
    let mut state = measured(&[(32, 64)]);
    let plain = place(&state, &request(with_head(), 1));
    // As much as the model's own.
    let draft = DraftModelProfile { kv_bytes_per_token: 128 << 10, ..draft_model() };
    compute(&mut state, 0).draft_model = Some(draft);
    let drafted = place(&state, &request(with_head(), 1));
    let added = drafted.memory_by_node[&node(0)] - plain.memory_by_node[&node(0)];
    assert_eq!(added, draft.bytes + GIB);
    // Both models' weights and the scratch leave 23,424 MiB, at four tokens to the MiB.
    assert_eq!(drafted.context_tokens, 23_424 * 4);
}

#[test]
fn runs_in_flight_make_a_drafted_pipeline_faster_than_one_node() {
    let mut pair = measured(&[(32, 64), (32, 64)]);
    let mut lone = measured(&[(32, 64)]);
    assert!(speed(&pair, with_head()) < speed(&lone, with_head()));
    compute(&mut pair, 1).draft_model = Some(draft_model());
    compute(&mut lone, 0).draft_model = Some(draft_model());
    assert!(speed(&pair, with_head()) > 1.1 * speed(&lone, with_head()));
    // The node with the draft model comes first. Fewer layers there would cost prompts more.
    assert_eq!(over_all(&pair, with_head()), "n1:0..16 n0:16..32");

    // Over slow links, it hides most trips: at best, all but one in 1 / (1 - 0.65).
    set_round_trips(&mut pair, 20_000_000);
    let drafted = speed(&pair, with_head());
    compute(&mut pair, 1).draft_model = None;
    let gain = drafted / speed(&pair, with_head());
    assert!((2.7..1.0 / 0.35).contains(&gain), "{gain}");
}

#[test]
fn drafts_gain_less_on_experts() {
    let gain = |stored_per_active: u64| {
        let mut profile = with_draft_head(None);
        for layer in &mut profile.layers {
            layer.bytes = layer.active_bytes * stored_per_active;
        }
        let state = measured(&[(200, 64)]);
        speed(&state, profile.clone()) / speed(&state, ModelProfile { draft_head: None, ..profile })
    };
    assert!(gain(1) > 1.4, "{}", gain(1));
    assert_near(gain(16), 1.0);
}

#[test]
fn a_draft_head_gets_room_on_the_last_rank_but_never_causes_a_refusal() {
    let reserved = |state: &State, profile, min_nodes| {
        let placement = place(state, &request(profile, min_nodes));
        assert_eq!(
            Placer::new(state).validate(placement.instance.clone(), 0).unwrap(),
            placement.instance
        );
        placement.memory_by_node.values().sum::<u64>()
    };
    let added = |state: &State, min_nodes| {
        reserved(state, with_draft_head(None), min_nodes) - reserved(state, with_head(), min_nodes)
    };
    // Its weights and its cache, and on a later rank the embedding too.
    assert_eq!(added(&measured(&[(32, 64)]), 1), 288 * MIB);
    assert_eq!(added(&measured(&[(32, 64), (32, 64)]), 2), 288 * MIB + HEAD_BYTES);
    assert_eq!(added(&measured(&[(8, 64), (3, 64)]), 2), 288 * MIB + HEAD_BYTES);

    let mut tight = measured(&[(32, 64)]);
    tight.node_memory.get_mut(&node(0)).unwrap().ram_available = (9 * GIB + 900 * MIB).into();
    assert_eq!(added(&tight, 1), 0);
    assert_near(speed(&tight, with_draft_head(None)), speed(&tight, with_head()));
}

#[test]
fn a_draft_model_that_cannot_fit_does_not_cost_the_head_its_room() {
    let mut state = mesh(&[8, 3]);
    assert_eq!(over_all(&state, with_head()), "n0:0..24 n1:24..32");
    compute(&mut state, 0).draft_model =
        Some(DraftModelProfile { bytes: 4 * GIB, ..draft_model() });
    assert_eq!(over_all(&state, with_draft_head(None)), "n0:0..25 n1:25..32");
}

#[test]
fn an_embedding_model_has_no_drafter() {
    let mut request = request(with_head(), 1);
    Arc::make_mut(&mut request.command.model_card).tasks = vec![ModelTask::TextEmbedding];
    let mut state = measured(&[(32, 64)]);
    let plain = place(&state, &request);
    compute(&mut state, 0).draft_model = Some(draft_model());
    assert_eq!(place(&state, &request), plain);
}

#[test]
fn a_head_that_reads_a_layers_cache_stays_on_that_layers_rank() {
    let state = measured(&[(32, 64), (32, 64)]);
    assert_eq!(over_all(&state, with_draft_head(Some(12))), "n0:0..12 n1:12..32");

    let tensor_speed = |profile| {
        let mut request = request(profile, 2);
        request.command.sharding = Sharding::Tensor;
        place(&state, &request).tokens_per_second
    };
    assert_near(tensor_speed(with_draft_head(Some(12))), tensor_speed(with_head()));
    assert!(tensor_speed(with_draft_head(None)) > tensor_speed(with_head()));
}

#[test]
fn a_draft_models_profile_counts_a_tied_embedding_once() {
    let tied = ModelProfile { tied_bytes: HEAD_BYTES, ..with_head() };
    let bytes = 8 * GIB + HEAD_BYTES;
    let expected = DraftModelProfile {
        layers: 32,
        bytes,
        active_bytes: bytes,
        kv_bytes_per_token: 32 * 4096,
        ..draft_model()
    };
    assert_eq!(draft_model_profile(&card(tied)), expected);
}
