//! Image models.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

/// A transformer of 12 GiB: 8 joint blocks of 768 MiB, and 16 single ones of half that. Each keeps
/// 64 MiB of keys and values. Rank 0 adds 5 GiB, and 2 GiB of scratch where others have 1.
fn image_request(uses_cfg: bool, min_nodes: usize) -> Request {
    let block = |index| LayerProfile {
        bytes: if index < 8 { 768 * MIB } else { 384 * MIB },
        ..LayerProfile::default()
    };
    let image = ImageProfile {
        text_encoder_bytes: 4 * GIB,
        vae_bytes: GIB,
        tokens: 4608,
        steps: 25,
        sync_steps: 4,
        state_bytes: 32 * MIB,
        kept_kv_bytes: 64 * MIB,
        block_scratch_bytes: 960 * MIB,
        ends_scratch_bytes: 2 * GIB,
        is_float32: false,
    };
    let layers = (0..24).map(block).collect();
    let profile = ModelProfile { layers, image: Some(image), ..ModelProfile::default() };
    let mut request = request(profile, min_nodes);
    let card = Arc::make_mut(&mut request.command.model_card);
    (card.tasks, card.uses_cfg) = (vec![ModelTask::TextToImage], uses_cfg);
    request
}

fn gibibytes(placement: &Placement) -> Vec<f64> {
    let ranks = placement.instance.ranks();
    ranks.iter().map(|rank| placement.memory_by_node[rank.node] as f64 / GIB as f64).collect()
}

fn is_halved(instance: &Instance) -> bool {
    matches!(instance.ranks()[0].shard.kind, ShardKind::Cfg { .. })
}

fn shard(instance: &mut Instance, rank: usize) -> &mut Shard {
    let mut shards = instance.shard_assignments.runner_to_shard.values_mut();
    shards.find(|shard| shard.device_rank == rank).unwrap()
}

#[test]
fn one_node_keeps_no_keys_and_a_cpu_has_wider_activations() {
    let mut state = mesh(&[64, 64]);
    assert_eq!(gibibytes(&place(&state, &image_request(true, 1))), [19.0]);
    state.node_backends.values_mut().for_each(|backends| *backends = vec![Backend::MlxCpu]);
    assert_eq!(gibibytes(&place(&state, &image_request(true, 1))), [21.0]);
}

#[test]
fn only_a_gpu_halves_a_float32_transformer() {
    let (mut state, mut request) = (mesh(&[64]), image_request(false, 1));
    let profile = Arc::make_mut(&mut request.command.model_card).profile.as_mut().unwrap();
    Arc::make_mut(profile).image.as_mut().unwrap().is_float32 = true;
    assert_eq!(gibibytes(&place(&state, &request)), [13.0]);
    state.node_backends.values_mut().for_each(|backends| *backends = vec![Backend::MlxCpu]);
    assert_eq!(gibibytes(&place(&state, &request)), [21.0]);
}

#[test]
fn blocks_are_divided_by_arithmetic_as_far_as_memory_allows() {
    let request = image_request(false, 2);
    assert_eq!(outcome(&mesh(&[64, 16]), &request), "n0:0..12 n1:12..24");
    assert_eq!(gibibytes(&place(&mesh(&[64, 16]), &request)), [15.25, 6.25]);
    assert_eq!(outcome(&mesh(&[64, 4]), &request), "n0:0..18 n1:18..24");
    assert_eq!(outcome(&mesh(&[12, 12]), &image_request(false, 1)), "n0:0..6 n1:6..24");

    let mut state = mesh(&[64, 64]);
    compute(&mut state, 0).bytes_per_second = Some(100_000_000_000);
    compute(&mut state, 1).bytes_per_second = Some(300_000_000_000);
    assert_eq!(outcome(&state, &request), "n0:0..6 n1:6..24");
}

#[test]
fn a_pipeline_with_no_room_to_patch_is_the_last_resort() {
    let request = image_request(false, 1);
    let exact = place(&mesh(&[11, 10]), &request);
    assert_eq!(gibibytes(&exact), [10.75, 9.25]);
    assert_eq!(
        Placer::new(&mesh(&[11, 10])).validate(exact.instance.clone(), 0),
        Ok(exact.instance)
    );
    assert_eq!(place(&mesh(&[11, 10, 10]), &request).instance.ranks().len(), 3);
    let alone = place(&mesh(&[64]), &request);
    assert!(exact.seconds_per_image > alone.seconds_per_image);
}

#[test]
fn guidance_takes_two_halves_if_the_count_is_even_and_both_fit() {
    let two = place(&mesh(&[13, 19]), &image_request(true, 2));
    assert!(is_halved(&two.instance));
    assert_eq!(gibibytes(&two), [19.0, 13.0]);
    let four = outcome(&mesh(&[64, 32, 16, 4]), &image_request(true, 4));
    assert_eq!(four, "n0:0..12 n1:12..24 n2:0..18 n3:18..24");

    let one_pipeline = |memory: &[u64], uses_cfg| {
        let placed = place(&mesh(memory), &image_request(uses_cfg, memory.len()));
        assert!(!is_halved(&placed.instance));
        gibibytes(&placed)
    };
    // Both prompts' keys are kept.
    assert_eq!(one_pipeline(&[64, 12], true), [16.0, 7.0]);
    assert_eq!(one_pipeline(&[64, 64, 64], true).len(), 3);
    assert_eq!(one_pipeline(&[64, 64], false).len(), 2);
}

#[test]
fn previews_give_the_time_of_a_picture_and_refusals_their_sums() {
    let state = with_rdma(mesh(&[64, 64]));
    let card = image_request(true, 1).command.model_card;
    let previews = Placer::new(&state).previews(&card, &BTreeSet::new(), 0);
    let [one, two, refused @ ..] = &previews[..] else { panic!("{previews:?}") };
    assert_eq!((one.tokens_per_second, one.context_tokens), (None, None));
    assert!((one.seconds_per_image.unwrap() / two.seconds_per_image.unwrap() - 2.0).abs() < 1e-9);
    let weights = two.memory_delta_by_node.as_ref().unwrap();
    assert_eq!(Vec::from_iter(weights.values().copied()), [17 * GIB, 12 * GIB]);
    let causes = ["does not use RDMA", "tensor parallelism", "tensor parallelism"];
    assert_eq!(refused.len(), causes.len());
    for (preview, cause) in refused.iter().zip(causes) {
        assert!(preview.error.as_ref().unwrap().contains(cause), "{preview:?}");
    }

    let message = outcome(&mesh(&[7, 7, 7]), &image_request(false, 1));
    let sums = "It needs 19.0 GiB (5.0 GiB text encoders and VAE, on one node + 12.0 GiB \
                transformer + 2.0 GiB scratch); 21.0 GiB is available in all, but no division";
    assert!(message.starts_with("Memory") && message.contains(sums), "{message}");
}

#[test]
fn a_card_without_a_profile_goes_by_its_components() {
    let mut request = image_request(false, 2);
    let card = Arc::make_mut(&mut request.command.model_card);
    let encoder = Component {
        component_name: "text_encoder".into(),
        component_path: "text_encoder/".into(),
        storage_size: (2 * GIB).into(),
        n_layers: None,
        can_shard: false,
        safetensors_index_filename: None,
    };
    (card.profile, card.hidden_size, card.components) = (None, 1, Some(vec![encoder]));
    let placed = place(&mesh(&[8, 8]), &request);
    assert_eq!((gibibytes(&placed), placed.seconds_per_image), (vec![5.0, 3.0], None));
}

#[test]
fn a_mirrored_second_half_is_put_in_ring_order() {
    let state = mesh(&[64, 32, 16, 4]);
    let ours = place(&state, &image_request(true, 4)).instance;
    let mut mirrored = ours.clone();
    for shard in mirrored.shard_assignments.runner_to_shard.values_mut() {
        shard.device_rank = [0, 1, 3, 2][shard.device_rank];
    }
    let checked = Placer::new(&state).validate(mirrored, 0).unwrap();
    assert_eq!(checked.shard_assignments, ours.shard_assignments);
    assert_eq!(checked.ring(&node(1), None).unwrap().hosts[2].ip(), ip(0, 2));
}

#[test]
fn faulty_halves_are_refused_with_the_cause() {
    let state = mesh(&[64, 32, 16, 4]);
    let good = place(&state, &image_request(true, 4)).instance;
    let refusal = |spoil: fn(&mut Instance)| {
        let mut instance = good.clone();
        spoil(&mut instance);
        Placer::new(&state).validate(instance, 0).unwrap_err().to_string()
    };
    let without_cfg = |instance: &mut Instance| {
        (0..4)
            .for_each(|rank| Arc::make_mut(&mut shard(instance, rank).model_card).uses_cfg = false);
    };
    let refusals = [
        (refusal(without_cfg), "needs an image model with uses_cfg"),
        (refusal(|i| shard(i, 3).kind = ShardKind::Pipeline), "kind of split"),
        (refusal(|i| shard(i, 1).kind = shard(i, 0).kind.clone()), "stage 1 of 2 in half 0"),
        (refusal(|i| shard(i, 1).end_layer = 23), "first half holds layer 23"),
        (refusal(|i| shard(i, 2).start_layer = 1), "rank 2 must start at layer 0"),
        (refusal(|i| shard(i, 3).end_layer = 25), "not a legal one"),
        (
            refusal(|i| (shard(i, 2).end_layer, shard(i, 3).start_layer) = (12, 12)),
            "n3 has 4.0 GiB",
        ),
    ];
    for (message, cause) in refusals {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn whatever_is_placed_fits_and_is_valid() {
    let mut random = StdRng::seed_from_u64(1);
    let mut num_placed = 0;
    for _ in 0..200 {
        let memory = Vec::from_iter((0..random.gen_range(1..7)).map(|_| random.gen_range(2..24)));
        let mut state = mesh(&memory);
        for index in 0..memory.len() {
            compute(&mut state, index).bytes_per_second = Some(random.gen_range(50..800) << 30);
            if random.gen_bool(0.3) {
                state.node_backends.insert(node(index), vec![Backend::MlxCpu]);
            }
        }
        let request = image_request(random.r#gen(), random.gen_range(1..=memory.len()));
        let Ok(placed) = Placer::new(&state).place(&request) else { continue };
        for (node, bytes) in &placed.memory_by_node {
            assert!(*bytes <= state.node_memory[node].ram_available.in_bytes, "{memory:?}");
        }
        assert_eq!(Placer::new(&state).validate(placed.instance.clone(), 0), Ok(placed.instance));
        num_placed += 1;
    }
    assert!(num_placed > 100, "{num_placed}");
}
