//! Which nodes are chosen, for cards without a profile, as exo's are. Whatever is placed must
//! also pass validation unchanged.

use super::*;

/// 8 GiB in 32 layers, with 8 KV heads.
fn plain_card() -> ModelCard {
    ModelCard { profile: None, num_key_value_heads: Some(8), ..ModelCard::clone(&card(profile())) }
}

fn pipeline(card: ModelCard, min_nodes: usize) -> Request {
    let command = PlaceInstance { min_nodes, ..PlaceInstance::new(Arc::new(card)) };
    Request::new(command, "new".into(), 0)
}

fn tensor_split(card: ModelCard, min_nodes: usize) -> Request {
    let mut request = pipeline(card, min_nodes);
    request.command.sharding = Sharding::Tensor;
    request
}

fn linked(gibibytes: &[u64], links: &[(usize, usize)]) -> State {
    let mut state = nodes(gibibytes.iter().map(|size| size * GIB));
    for &(a, b) in links {
        link(&mut state, a, b, socket(0));
    }
    state
}

/// The chosen nodes in order of their names, or the kind of refusal.
fn chosen(state: &State, request: &Request) -> String {
    let instance = match Placer::new(state).place(request) {
        Ok(placement) => placement.instance,
        Err(error) => return format!("{:?}", error.refusal),
    };
    assert_eq!(Placer::new(state).validate(instance.clone(), 0).as_ref(), Ok(&instance));
    instance.nodes().map(NodeId::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn one_node_is_the_largest_or_else_a_leaf() {
    let request = pipeline(plain_card(), 1);
    assert_eq!(chosen(&mesh(&[10, 20, 12]), &request), "n1");
    let star = linked(&[30, 10, 12], &[(0, 1), (0, 2)]);
    assert_eq!(chosen(&star, &request), "n2");
}

#[test]
fn a_card_without_a_profile_needs_room_only_for_its_weights() {
    let request = pipeline(plain_card(), 1);
    assert_eq!(chosen(&nodes([8 * GIB]), &request), "n0");
    assert_eq!(chosen(&nodes([8 * GIB - 1]), &request), "Memory");
}

#[test]
fn a_pair_in_a_line_includes_an_end() {
    let line = linked(&[5, 7, 7, 6], &[(0, 1), (1, 2), (2, 3)]);
    assert_eq!(chosen(&line, &pipeline(plain_card(), 2)), "n2 n3");
}

#[test]
fn ranks_need_a_ring_with_links_both_ways() {
    let request = pipeline(plain_card(), 1);
    let ring = linked(&[3; 4], &[(0, 1), (1, 2), (2, 3), (3, 0)]);
    assert_eq!(chosen(&ring, &request), "n0 n1 n2 n3");
    assert_eq!(chosen(&linked(&[3; 4], &[(0, 1), (2, 3)]), &request), "Memory");

    let mut one_way = nodes([4 * GIB; 3]);
    for source in 0..3 {
        let sink = (source + 1) % 3;
        let edge = socket(0)(sink);
        one_way.topology.add_edge(&Connection { source: node(source), sink: node(sink), edge });
    }
    assert_eq!(chosen(&one_way, &pipeline(plain_card(), 3)), "Network");
}

#[test]
fn each_rank_gets_at_least_one_whole_layer() {
    let mut lopsided = nodes([64 * GIB, 300 * MIB]);
    link(&mut lopsided, 0, 1, socket(0));
    assert_eq!(outcome(&lopsided, &pipeline(plain_card(), 2)), "n0:0..31 n1:31..32");

    let two_layers = || ModelCard { n_layers: 2, ..plain_card() };
    assert_eq!(chosen(&mesh(&[16; 3]), &pipeline(two_layers(), 3)), "Unsupported");
    assert_eq!(chosen(&mesh(&[6, 3]), &pipeline(two_layers(), 1)), "Memory");
}

#[test]
fn gemma_4_is_not_cut_until_its_config_is_known() {
    let gemma = ModelCard { base_model: "Gemma 4 E4B".into(), ..plain_card() };
    assert_eq!(chosen(&mesh(&[16, 16]), &pipeline(gemma, 2)), "Unsupported");
}

#[test]
fn required_nodes_are_used_though_others_are_larger() {
    let state = mesh(&[64, 10, 6]);
    let requiring = |indices: &[usize]| Request {
        required_nodes: indices.iter().copied().map(node).collect(),
        ..pipeline(plain_card(), 1)
    };
    assert_eq!(chosen(&state, &requiring(&[1])), "n1");
    assert_eq!(chosen(&state, &requiring(&[1, 2])), "n1 n2");
}

#[test]
fn only_nodes_with_one_of_the_cards_backends_count() {
    let mut state = mesh(&[64, 5, 5]);
    state.node_backends.insert(node(0), vec![Backend::MlxCuda]);
    let metal_only = ModelCard { backends: vec![Backend::MlxMetal], ..plain_card() };
    assert_eq!(chosen(&state, &pipeline(metal_only, 1)), "n1 n2");
    assert_eq!(chosen(&state, &pipeline(plain_card(), 3)), "n0 n1 n2");
    state.node_backends.clear();
    assert_eq!(chosen(&state, &pipeline(plain_card(), 1)), "Nodes");
}

#[test]
fn tensor_ranks_divide_kv_heads_or_share_a_single_one() {
    let heads = |count| ModelCard { num_key_value_heads: Some(count), ..plain_card() };
    assert_eq!(chosen(&mesh(&[16; 3]), &tensor_split(heads(8), 3)), "n0 n1 n2");
    assert_eq!(chosen(&mesh(&[16; 3]), &tensor_split(heads(2), 3)), "Unsupported");
    // With one head the shares are equal, and three ranks cannot divide the hidden size.
    assert_eq!(chosen(&mesh(&[16; 4]), &tensor_split(heads(1), 3)), "n0 n1 n2 n3");
    assert_eq!(chosen(&mesh(&[16, 3]), &tensor_split(heads(1), 2)), "Memory");

    let alone = place(&mesh(&[16]), &tensor_split(heads(8), 1));
    assert_eq!(alone.instance.sharding(), Sharding::Pipeline);
}

#[test]
fn jaccl_needs_rdma_enabled_and_sockets_too() {
    let mut request = tensor_split(plain_card(), 2);
    request.command.instance_meta = InstanceMeta::MlxJaccl;
    let mut state = with_rdma(mesh(&[6, 6]));
    assert_eq!(chosen(&state, &request), "n0 n1");
    assert_eq!(chosen(&with_rdma(nodes([6 * GIB; 2])), &request), "Network");
    state.node_rdma_ctl.insert(node(1), RdmaCtl { enabled: false });
    assert_eq!(chosen(&state, &request), "Nodes");
}

#[test]
fn the_pair_with_the_download_wins() {
    let mut state = mesh(&[7, 7, 6, 6]);
    let request = pipeline(plain_card(), 2);
    assert_eq!(chosen(&state, &request), "n0 n1");
    for index in [2, 3] {
        let download = Download {
            node_id: node(index),
            shard_metadata: Shard::whole(Arc::new(plain_card())),
            model_directory: String::new(),
            kind: DownloadKind::Completed { total: (8 * GIB).into(), read_only: false },
        };
        crate::reducer::apply_download(&mut state, download.into());
    }
    assert_eq!(chosen(&state, &request), "n2 n3");
}

#[test]
fn a_card_without_a_task_is_refused() {
    let idle = ModelCard { tasks: Vec::new(), ..plain_card() };
    assert_eq!(chosen(&mesh(&[16, 16]), &pipeline(idle, 2)), "Unsupported");
}
