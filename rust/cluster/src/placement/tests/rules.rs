use exo_types::runner::Split;

use super::*;

#[test]
fn a_model_that_fits_one_fast_node_is_split_only_when_asked() {
    let state = mesh(&[16, 16]);
    assert_eq!(outcome(&state, &request(profile(), 1)), "n0:0..32");
    assert_eq!(outcome(&state, &tensor(InstanceMeta::MlxRing, 1)), "n0:0..32");
    assert_eq!(outcome(&state, &request(profile(), 2)), "n0:0..16 n1:16..32");
}

#[test]
fn two_fast_nodes_beat_one_slow_one() {
    let mut state = mesh(&[64, 6, 6]);
    state.node_backends.insert(node(0), vec![Backend::MlxCpu]);
    assert_eq!(outcome(&state, &request(profile(), 1)), "n1:0..16 n2:16..32");
}

#[test]
fn a_clearly_faster_rank_fills_up_first() {
    let mut state = mesh(&[8, 8]);
    compute(&mut state, 0).bytes_per_second = Some(100 * GIB);
    compute(&mut state, 1).bytes_per_second = Some(120 * GIB);
    assert_eq!(outcome(&state, &request(profile(), 1)), "n0:0..16 n1:16..32");
    compute(&mut state, 1).bytes_per_second = Some(400 * GIB);
    assert_eq!(outcome(&state, &request(profile(), 1)), "n0:0..4 n1:4..32");
}

#[test]
fn predictions_follow_from_the_sums() {
    let mut state = mesh(&[10]);
    compute(&mut state, 0).bytes_per_second = Some(80 * GIB);
    let placement = place(&state, &request(profile(), 1));
    assert!((1.0 / placement.tokens_per_second - 0.1 - 32.0 * 60e-6).abs() < 1e-12);
    // 2 GiB are left, less 128 MiB of scratch, at 128 KiB a token.
    assert_eq!(placement.context_tokens, 15_360);
    assert_eq!(placement.memory_by_node, [(node(0), 9 * GIB + 128 * MIB)].into());

    let mut sparse = profile();
    for layer in &mut sparse.layers {
        (layer.active_bytes, layer.window) = (layer.bytes / 4, Some(1024));
    }
    let placement = place(&state, &request(sparse, 1));
    assert!((1.0 / placement.tokens_per_second - 0.025 - 32.0 * 60e-6).abs() < 1e-12);
    assert_eq!(placement.context_tokens, 131_072);
}

#[test]
fn a_refusal_shows_the_sums_for_each_node() {
    let mut state = mesh(&[8, 64]);
    state.node_backends.remove(&node(1));
    assert_eq!(
        outcome(&state, &request(profile(), 1)),
        "Memory: Cannot place test/model: not enough memory. It needs 8.1 GiB (8.0 GiB weights + \
         32.0 MiB KV cache for 256 tokens + 64.0 MiB scratch); 8.0 GiB is available in all. \
         Nodes: n0 has 8.0 GiB available; n1 has no backend (`uv sync --extra mlx` installs one)."
    );
}

#[test]
fn a_refusal_names_the_first_obstacle() {
    let uncut = ModelProfile { cuts: Some(vec![]), ..profile() };
    let unsplit = PlaceInstance {
        model_card: card(ModelProfile { tensor_units: 0, ..profile() }),
        ..tensor(InstanceMeta::MlxRing, 1).command
    };
    let stranger = Request { required_nodes: [node(5)].into(), ..request(profile(), 1) };
    let cases = [
        (mesh(&[]), request(profile(), 1), "Nodes", "has 0 usable"),
        (mesh(&[16]), request(profile(), 0), "Invalid", "min_nodes"),
        (mesh(&[16]), request(profile(), 2), "Nodes", "needs 2 nodes"),
        (mesh(&[16]), stranger, "Nodes", "n5 is not in the cluster"),
        (mesh(&[16]), Request::new(unsplit, "i".into(), 0), "Unsupported", "tensor"),
        (mesh(&[16, 16]), request(uncut, 2), "Unsupported", "at most 1 node"),
        (mesh(&[16, 16]), tensor(InstanceMeta::MlxJaccl, 2), "Nodes", "RDMA"),
        (nodes([6 * GIB; 2]), request(profile(), 1), "Memory", "no 2 nodes are connected"),
        (nodes([6 * GIB; 2]), request(profile(), 2), "Network", "no 2 nodes are connected"),
    ];
    for (state, request, refusal, cause) in cases {
        let text = outcome(&state, &request);
        assert!(text.starts_with(refusal) && text.contains(cause), "{text}");
    }
}

#[test]
fn the_budget_is_the_back_ends_own() {
    let mut state = mesh(&[64]);
    let fits = |state: &State| Placer::new(state).place(&request(profile(), 1)).is_ok();
    compute(&mut state, 0).working_set = Some((6 * GIB).into());
    assert!(!fits(&state));
    state.node_backends.insert(node(0), vec![Backend::MlxCpu, Backend::MlxCuda]);
    compute(&mut state, 0).gpu_available = Some((6 * GIB).into());
    assert!(!fits(&state));
    state.node_backends.insert(node(0), vec![Backend::MlxCpu]);
    assert!(fits(&state));
}

#[test]
fn an_instance_holds_its_memory_until_it_has_loaded() {
    let mut state = mesh(&[12]);
    let first = place(&state, &request(profile(), 1)).instance;
    create(&mut state, &first);
    let second = Request { instance_id: "second".into(), ..request(profile(), 1) };
    assert!(outcome(&state, &second).contains("2.9 GiB available (12.0 GiB less 9.1 GiB"));
    assert!(Placer::with_reserved(&state, [].into()).place(&second).is_ok());
    // Its own replacement does not compete with it, but avoids its ports.
    assert_ne!(place(&state, &request(profile(), 1)).instance.kind, first.kind);

    state.runners.insert(first.runners().next().unwrap().clone(), RunnerStatus::Running);
    assert_eq!(outcome(&state, &second), "n0:0..32");
    compute(&mut state, 0).working_set = Some((12 * GIB).into());
    assert!(outcome(&state, &second).starts_with("Memory"));
}

#[test]
fn relaxing_keeps_the_id_and_as_many_nodes_as_there_are() {
    let relaxed = Request { relax_min_nodes: true, ..request(profile(), 3) };
    assert_eq!(outcome(&mesh(&[16, 16]), &relaxed), "n0:0..16 n1:16..32");
    assert_eq!(place(&mesh(&[16]), &relaxed).instance.instance_id, relaxed.instance_id);
    assert!(outcome(&mesh(&[4]), &relaxed).starts_with("Memory"));
}

#[test]
fn a_download_outweighs_memory_but_not_a_far_faster_node() {
    let mut state = mesh(&[64, 10]);
    let download = Download {
        node_id: node(1),
        shard_metadata: Shard::whole(card(profile())),
        model_directory: String::new(),
        kind: DownloadKind::Completed { total: GIB.into(), read_only: false },
    };
    crate::reducer::apply_download(&mut state, download.into());
    assert_eq!(outcome(&state, &request(profile(), 1)), "n1:0..32");
    state.node_backends.insert(node(1), vec![Backend::MlxCpu]);
    assert_eq!(outcome(&state, &request(profile(), 1)), "n0:0..32");
}

#[test]
fn layers_are_cut_only_where_that_is_legal() {
    let cut = ModelProfile { cuts: Some(vec![4, 12]), ..profile() };
    assert_eq!(outcome(&mesh(&[7, 7]), &request(cut.clone(), 1)), "n0:0..12 n1:12..32");
    assert_eq!(outcome(&mesh(&[7, 4]), &request(cut, 1)), "n1:0..12 n0:12..32");
}

#[test]
fn a_tied_embedding_counts_at_both_ends_of_a_pipeline() {
    let tied = ModelProfile { embedding_bytes: GIB, head_bytes: GIB, tied_bytes: GIB, ..profile() };
    let previews = Placer::new(&mesh(&[16, 16])).previews(&card(tied), &[].into(), 0);
    let weights = |index: usize| previews[index].memory_delta_by_node.clone().unwrap();
    assert_eq!(weights(0), [(node(0), 9 * GIB)].into());
    assert_eq!(weights(1), [(node(0), 5 * GIB), (node(1), 5 * GIB)].into());
}

#[test]
fn tensor_shares_are_whole_heads_and_uneven_if_need_be() {
    let split = |memory| {
        let placement = place(&mesh(memory), &tensor(InstanceMeta::MlxRing, 2));
        placement.instance.ranks()[0].shard.split()
    };
    assert_eq!(split(&[16, 16]), Split::Tensor { shares: vec![1, 1] });
    assert_eq!(split(&[16, 3]), Split::Tensor { shares: vec![6, 2] });
}

/// Gives every node an Ethernet address on network 0, and a Thunderbolt one on network 1.
fn type_interfaces(state: &mut State) {
    for index in 0..state.topology.nodes.len() {
        let interface = |(network, interface_type)| NetworkInterface {
            name: "en".into(),
            ip_address: ip(network, index).to_string(),
            interface_type,
        };
        let types = [(0, InterfaceType::Ethernet), (1, InterfaceType::Thunderbolt)];
        let interfaces = types.map(interface).into();
        state.node_network.insert(node(index), NodeNetwork { interfaces });
    }
}

#[test]
fn a_measurement_overrides_the_type_of_a_link() {
    let mut state = mesh(&[6, 6]);
    link(&mut state, 0, 1, socket(1));
    type_interfaces(&mut state);
    let dialled = |state: &State| {
        place(state, &request(profile(), 2)).instance.hosts_by_node()[&node(0)][1].ip
    };
    assert_eq!(dialled(&state), ip(1, 1));
    let bytes_per_second = Some(MIB);
    let slow = LinkMeasurement { sink: node(1), ip: ip(1, 1), round_trip_us: 90, bytes_per_second };
    state.node_links.insert(node(0), vec![slow]);
    assert_eq!(dialled(&state), ip(0, 1));
}

#[test]
fn a_ring_follows_the_fast_cables() {
    let mut state = mesh(&[3; 4]);
    for (a, b) in [(0, 2), (2, 1), (1, 3), (3, 0)] {
        link(&mut state, a, b, socket(1));
    }
    type_interfaces(&mut state);
    let instance = place(&state, &request(profile(), 4)).instance;
    assert_eq!(outcome(&state, &request(profile(), 4)), "n0:0..8 n2:8..16 n1:16..24 n3:24..32");
    let hosts = &instance.hosts_by_node()[&node(0)];
    let ips: Vec<_> = hosts.iter().map(|host| host.ip.to_string()).collect();
    assert_eq!(ips, ["0.0.0.0", "10.0.1.2", "198.51.100.1", "10.0.1.3"]);
}

#[test]
fn only_a_pipeline_runs_over_ipv6() {
    let mut state = nodes([6 * GIB; 2]);
    link(&mut state, 0, 1, |sink| Edge::socket(format!("[fe80::{sink}]:1").parse().unwrap()));
    assert!(outcome(&state, &request(profile(), 2)).starts_with("Network"));
    link(&mut state, 0, 1, |sink| Edge::socket(format!("[fd00::{sink}]:1").parse().unwrap()));
    let ring = place(&state, &request(profile(), 2)).instance.ring(&node(0), None).unwrap();
    let ips: Vec<_> = ring.hosts.iter().map(|host| host.ip().to_string()).collect();
    assert_eq!(ips, ["::", "fd00::1"]);
    assert!(outcome(&state, &tensor(InstanceMeta::MlxRing, 2)).starts_with("Network"));
}

#[test]
fn jaccl_needs_a_full_mesh_and_coordinates_over_ethernet() {
    let mut state = with_rdma(mesh(&[3; 4]));
    link(&mut state, 0, 1, socket(1));
    type_interfaces(&mut state);
    let request = tensor(InstanceMeta::MlxJaccl, 1);
    let jaccl = place(&state, &request).instance.ring(&node(1), None).unwrap().jaccl.unwrap();
    let device = |sink| (sink != 1).then(|| format!("rdma_en{sink}"));
    assert_eq!(jaccl.devices[1], [0, 1, 2, 3].map(device));
    assert!(jaccl.coordinator.starts_with("10.0.0.0:"), "{}", jaccl.coordinator);

    state.topology.retain_edges(|a, b, edge| !(edge.is_rdma() && [a, b] == [&node(0), &node(2)]));
    assert!(outcome(&state, &request).contains("at most 3 nodes are connected all-to-all"));
}

#[test]
fn jaccl_needs_an_ipv4_address_at_both_ends_of_each_cable() {
    let mut state = with_rdma(mesh(&[6; 2]));
    let request = tensor(InstanceMeta::MlxJaccl, 2);
    let address = |state: &mut State, index: usize, ip: &str| {
        let (name, ip_address) = (format!("en{}", 1 - index), ip.into());
        let interface =
            NetworkInterface { name, ip_address, interface_type: InterfaceType::Unknown };
        state.node_network.entry(node(index)).or_default().interfaces.push(interface);
    };
    for index in 0..2 {
        let port = ThunderboltInterface {
            rdma_interface: format!("rdma_en{}", 1 - index),
            domain_uuid: index.to_string(),
            link_speed: String::new(),
        };
        state.node_thunderbolt.insert(node(index), NodeThunderbolt { interfaces: vec![port] });
    }
    address(&mut state, 0, "169.254.7.1");
    address(&mut state, 1, "fe80::1");
    let refusal = outcome(&state, &request);
    assert!(refusal.contains("needs an IPv4 address on en0 of n1 ("), "{refusal}");
    address(&mut state, 1, "169.254.7.2");
    assert_eq!(place(&state, &request).instance.meta(), InstanceMeta::MlxJaccl);
}

#[test]
fn each_rank_listens_outside_its_own_systems_ephemeral_ports() {
    let mut state = mesh(&[6; 2]);
    state.node_backends.insert(node(1), vec![Backend::MlxCpu]);
    let instance = place(&state, &request(profile(), 2)).instance;
    for rank in instance.ranks() {
        let port = instance.hosts_by_node()[rank.node][rank.shard.device_rank].port;
        let ephemeral = if *rank.node == node(0) { 49_152..=65_535 } else { 32_768..=60_999 };
        assert!(!ephemeral.contains(&port) && !ephemeral.contains(&(port + 1)), "{port}");
    }
}

#[test]
fn large_meshes_and_rings_are_placed() {
    let layers = vec![profile().layers[0]; 128];
    let big = request(ModelProfile { layers, ..profile() }, 64);
    assert_eq!(place(&mesh(&[1; 64]), &big).instance.ranks().len(), 64);
    let mut ring = nodes([GIB; 64]);
    (0..64).for_each(|index| link(&mut ring, index, (index + 1) % 64, socket(0)));
    assert_eq!(place(&ring, &big).instance.ranks().len(), 64);
    assert_eq!(outcome(&mesh(&[16; 130]), &request(profile(), 1)), "n0:0..32");
}

#[test]
fn previews_have_each_node_count_and_one_error_at_most() {
    let previews = Placer::new(&mesh(&[16, 16])).previews(&card(profile()), &[].into(), 0);
    let counts = previews.iter().map(|preview| Some(preview.instance.as_ref()?.ranks().len()));
    assert_eq!(counts.collect::<Vec<_>>(), [Some(1), Some(2), None].repeat(2));
    assert!(previews[1].context_tokens > previews[0].context_tokens);
    assert!(previews[1].tokens_per_second < previews[0].tokens_per_second);
    let json = serde_json::to_value(&previews[0]).unwrap();
    assert_eq!(json["instance_meta"], "MlxRing");
    assert!(json["instance"]["MlxRingInstance"]["shardAssignments"].is_object());
    assert!(Placer::new(&mesh(&[])).previews(&card(profile()), &[].into(), 0).is_empty());
}

#[test]
fn a_node_that_is_not_measured_is_taken_to_be_like_its_peers() {
    for speed in [GIB, 100 * GIB, 800 * GIB] {
        let mut state = mesh(&[16, 16]);
        compute(&mut state, 0).bytes_per_second = Some(speed);
        assert_eq!(outcome(&state, &request(profile(), 2)), "n0:0..16 n1:16..32");
    }
    let mut state = mesh(&[16, 16, 16]);
    compute(&mut state, 1).bytes_per_second = Some(10 * GIB);
    compute(&mut state, 2).bytes_per_second = Some(50 * GIB);
    assert_eq!(outcome(&state, &request(profile(), 1)), "n2:0..32");
}

#[test]
fn equal_machines_get_equal_shares_despite_a_noisy_measurement() {
    let split = |chips: [&str; 2], slower: u64| {
        let mut state = mesh(&[16, 16]);
        for (index, speed) in [slower, 26].into_iter().enumerate() {
            let identity = NodeIdentity { chip_id: chips[index].into(), ..Default::default() };
            state.node_identities.insert(node(index), identity);
            compute(&mut state, index).bytes_per_second = Some(speed * GIB);
        }
        outcome(&state, &request(profile(), 2))
    };
    assert_eq!(split(["EPYC", "EPYC"], 13), "n0:0..16 n1:16..32");
    assert_eq!(split(["EPYC", "EPYC"], 6), "n0:0..1 n1:1..32");
    assert_eq!(split(["Xeon", "EPYC"], 13), "n0:0..10 n1:10..32");
    assert_eq!(split(["Unknown", "Unknown"], 13), "n0:0..10 n1:10..32");
}

#[test]
fn a_node_that_is_not_measured_yet_is_taken_for_its_twin() {
    let layers = |returned: Option<u64>| {
        let mut state = mesh(&[16, 16, 16]);
        let nodes = [("Atom", Some(5)), ("EPYC", Some(50)), ("EPYC", returned)];
        for (index, (chip, speed)) in nodes.into_iter().enumerate() {
            let identity = NodeIdentity { chip_id: chip.into(), ..Default::default() };
            state.node_identities.insert(node(index), identity);
            compute(&mut state, index).bytes_per_second = speed.map(|speed| speed * GIB);
        }
        outcome(&state, &request(profile(), 3))
    };
    assert_eq!(layers(None), layers(Some(50)));
    assert_ne!(layers(None), layers(Some(5)));
}

#[test]
fn a_small_disk_takes_a_small_share_of_a_pipeline_and_none_of_a_tensor_split() {
    let state = mesh(&[16, 16]);
    let placer = Placer::new(&state).within([(node(0), Limit::Disk(GIB))].into());
    let layers = |request: &Request| {
        let instance = placer.place(request).ok()?.instance;
        Some(instance.rank_on(&node(0)).map_or(0, |rank| rank.shard.layers().len()))
    };
    assert_eq!(layers(&request(profile(), 1)), Some(0));
    assert_eq!(layers(&request(profile(), 2)), Some(4));
    assert_eq!(layers(&tensor(InstanceMeta::MlxRing, 2)), None);
}
