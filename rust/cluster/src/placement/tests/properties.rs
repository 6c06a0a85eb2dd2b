use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn any_cluster(most: usize) -> impl Strategy<Value = State> {
    let machines = vec((200 * MIB..4 * GIB, 10 * GIB..400 * GIB), 1..=most);
    (machines, vec(prop::bool::weighted(0.7), most * most)).prop_map(|(machines, links)| {
        let mut state = nodes(machines.iter().map(|&(memory, _)| memory));
        for (index, &(_, speed)) in machines.iter().enumerate() {
            compute(&mut state, index).bytes_per_second = Some(speed);
        }
        let linked = pairs(machines.len()).zip(links).filter(|&(_, is_linked)| is_linked);
        linked.for_each(|((a, b), _)| link(&mut state, a, b, socket(0)));
        state
    })
}

fn any_profile() -> impl Strategy<Value = ModelProfile> {
    (vec((MIB..GIB, any::<bool>()), 1..9), 1..7_u32).prop_map(|(layers, tensor_units)| {
        let layer = |&(bytes, _): &(u64, bool)| LayerProfile { bytes, ..profile().layers[0] };
        ModelProfile {
            cuts: Some((1..layers.len()).filter(|&cut| layers[cut].1).collect()),
            layers: layers.iter().map(layer).collect(),
            tensor_units,
            ..profile()
        }
    })
}

/// Gives the model a head of this size, and every other node a draft model of that size.
fn add_drafters(state: &mut State, profile: &mut ModelProfile, bytes: [Option<u64>; 2]) {
    let layer = |bytes| LayerProfile { bytes, active_bytes: bytes, ..profile.layers[0] };
    let head = bytes[0].map(|it| DraftHeadProfile { layer: layer(it), ..Default::default() });
    (profile.draft_head, profile.vocab_size) = (head, 1000);
    let draft = |bytes| DraftModelProfile { vocab_size: 1000, bytes, ..Default::default() };
    for index in (0..state.topology.nodes.len()).step_by(2) {
        compute(state, index).draft_model = bytes[1].map(draft);
    }
}

fn any_drafters() -> impl Strategy<Value = [Option<u64>; 2]> {
    prop::array::uniform2(prop::option::weighted(0.3, MIB..GIB))
}

/// The order of ranks makes no difference to whether this fits.
fn even_profile() -> impl Strategy<Value = ModelProfile> {
    (200 * MIB..2 * GIB, 1..9_usize).prop_map(|(bytes, count)| ModelProfile {
        layers: vec![LayerProfile { bytes, ..profile().layers[0] }; count],
        cuts: Some((1..count).collect()),
        ..profile()
    })
}

/// Tries every ring and every set of cuts, with sums of its own.
fn pipeline_exists(
    state: &State,
    profile: &ModelProfile,
    fewest: usize,
    ring: &[&NodeId],
    from: usize,
) -> bool {
    let linked = |a, b| a == b || !state.topology.edges(a, b).is_empty();
    let end = profile.layers.len();
    if from == end {
        return ring.len() >= fewest && linked(ring[0], ring[ring.len() - 1]);
    }
    let unused = state.topology.nodes.iter().filter(|node| !ring.contains(node));
    unused.filter(|node| ring.last().is_none_or(|last| linked(last, node))).any(|node| {
        let ends = profile.cuts.iter().flatten().copied().chain([end]);
        ends.filter(|&to| to > from).any(|to| {
            let layers = profile.layers[from..to].iter();
            let need = layers.map(|layer| layer.bytes + 256 * 4096).sum::<u64>() + 64 * MIB;
            need <= state.node_memory[node].ram_available.in_bytes
                && pipeline_exists(state, profile, fewest, &[ring, &[node]].concat(), to)
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..<_>::default() })]

    #[test]
    fn a_pipeline_is_found_exactly_when_one_exists(
        (mut state, mut profile) in
            prop_oneof![(any_cluster(4), any_profile()), (any_cluster(6), even_profile())],
        fewest in 1..4_usize,
        drafters in any_drafters(),
    ) {
        let exists = pipeline_exists(&state, &profile, fewest, &[], 0);
        add_drafters(&mut state, &mut profile, drafters);
        let found = Placer::new(&state).place(&request(profile, fewest));
        prop_assert_eq!(found.is_ok(), exists, "{:?}", found);
    }

    #[test]
    fn placements_fit_validate_repeat_and_never_share_a_port(
        mut state in any_cluster(6), mut profile in any_profile(), fewest in 1..4_usize,
        drafters in any_drafters(), is_tensor: bool,
    ) {
        add_drafters(&mut state, &mut profile, drafters);
        let mut request = request(profile, fewest);
        request.command.sharding = if is_tensor { Sharding::Tensor } else { Sharding::Pipeline };
        let mut ports = BTreeSet::new();
        for seed in 0..3 {
            request.instance_id = InstanceId::from_random(seed.into());
            request.seed = seed;
            let Ok(placement) = Placer::new(&state).place(&request) else { break };
            prop_assert_eq!(&place(&state, &request), &placement);
            let instance = placement.instance;
            prop_assert!(instance.ranks().len() >= fewest && placement.context_tokens >= 256);
            prop_assert_eq!(&Placer::new(&state).validate(instance.clone(), 0)?, &instance);
            for port in wiring::listening_ports(&instance) {
                prop_assert!((44_000..48_534).contains(&port));
                prop_assert!(ports.insert(port) && ports.insert(port + 1));
            }
            create(&mut state, &instance);
        }
        for (node, memory) in &state.node_memory {
            let held = state.instances.values().filter_map(|instance| needs(instance).remove(node));
            prop_assert!(held.sum::<u64>() <= memory.ram_available.in_bytes);
        }
    }
}
