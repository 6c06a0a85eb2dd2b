use exo_types::json::from_value;
use exo_types::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

mod effects;

fn fold(state: &mut State, kinds: impl IntoIterator<Item = EventKind>) {
    for kind in kinds {
        apply(state, &Event { event_id: "event".into(), kind });
    }
}

fn info(node: &str, info: NodeInfo) -> EventKind {
    EventKind::NodeGatheredInfo { node_id: node.into(), when: Timestamp::default(), info }
}

fn bridge(node: &str, enabled: bool) -> EventKind {
    let status = ThunderboltBridge { enabled, exists: true, service_name: None };
    info(node, NodeInfo::ThunderboltBridgeInfo { status })
}

fn cable(source: &str, sink: &str) -> Connection {
    let edge = Edge::Rdma { source_rdma_iface: "en2".into(), sink_rdma_iface: "en3".into() };
    Connection { source: source.into(), sink: sink.into(), edge }
}

fn created(id: &str, runner: &str) -> EventKind {
    let card = Arc::new(ModelCard::new("a/b".parse().unwrap(), 100, 2, 8));
    let shard_assignments = ShardAssignments {
        model_id: card.model_id.clone(),
        runner_to_shard: [(runner.into(), Shard::whole(card))].into(),
        node_to_runner: [("node".into(), runner.into())].into(),
    };
    let kind = InstanceKind::Ring { hosts_by_node: [].into(), ephemeral_port: 61_000 };
    let instance = Instance { instance_id: id.into(), shard_assignments, kind };
    EventKind::InstanceCreated { instance: instance.into() }
}

/// Two linked instances; the first has a ready runner, a worker task and a request.
fn busy() -> State {
    let task = |id: &str, kind| {
        let (task_id, task_status) = (TaskId::from(id), TaskStatus::Running);
        let task = Task { task_id: task_id.clone(), task_status, instance_id: "a".into(), kind };
        EventKind::TaskCreated { task_id, task }
    };
    let request = GenerationTask::new("c".into(), TaskParams::for_model(&"a/b".parse().unwrap()));
    let link = InstanceLink {
        link_id: "link".into(),
        prefill_instances: vec!["a".into()],
        decode_instances: vec!["b".into()],
    };
    let runner_status = RunnerStatus::Ready { prefill_server_port: Some(1) };
    let events = [
        created("a", "a0"),
        created("b", "b0"),
        EventKind::InstanceLinkCreated { link },
        EventKind::RunnerStatusUpdated { runner_id: "a0".into(), runner_status },
        task("load", TaskKind::LoadModel),
        task("chat", TaskKind::TextGeneration(request)),
    ];
    let mut state = State::default();
    fold(&mut state, events);
    state
}

#[test]
fn a_placement_takes_its_runners_and_worker_tasks_with_it() {
    let waiting = WaitingInstance { model_id: "a/b".parse().unwrap(), reason: "no room".into() };
    let endings = [
        (EventKind::InstanceDeleted { instance_id: "a".into(), was_idle: false }, 0),
        (EventKind::InstanceWaiting { instance_id: "a".into(), waiting }, 1),
        (created("a", "a1"), 1),
    ];
    for (ending, links) in endings {
        let mut state = busy();
        fold(&mut state, [ending]);
        assert!(state.runners.is_empty() && state.prefill_server_ports.is_empty());
        assert_eq!(state.tasks.keys().map(TaskId::as_str).collect::<Vec<_>>(), ["chat"]);
        assert_eq!(state.instance_links.len(), links);
        fold(&mut state, [created("a", "a2")]);
        assert!(state.waiting_instances.is_empty());
    }
}

#[test]
fn repeating_a_placement_changes_nothing() {
    let mut state = busy();
    fold(&mut state, [created("a", "a0")]);
    state.last_event_applied_idx -= 1;
    assert_eq!(state, busy());
}

#[test]
fn an_event_out_of_order_is_refused() {
    let mut state = State::default();
    let event = Event { event_id: "event".into(), kind: created("a", "a0") };
    let outcome = apply_indexed(&mut state, &IndexedEvent { idx: 1, event });
    assert_eq!(outcome, Err(OutOfOrder { expected: 0, actual: 1 }));
    assert_eq!(state, State::default());
}

#[test]
fn bridge_loops_follow_the_cables() {
    let mut state = State::default();
    fold(&mut state, ["a", "b", "c"].map(|node| bridge(node, true)));
    let cables = [cable("a", "b"), cable("b", "c"), cable("c", "a")];
    fold(&mut state, cables.map(|conn| EventKind::TopologyEdgeCreated { conn }));
    assert_eq!(state.thunderbolt_bridge_cycles, [["a", "b", "c"].map(NodeId::from)]);
    fold(&mut state, [EventKind::TopologyEdgeDeleted { conn: cable("b", "c") }]);
    assert!(state.thunderbolt_bridge_cycles.is_empty());
}

#[test]
fn a_mesh_of_bridges_reports_a_bounded_number_of_loops() {
    let nodes: Vec<String> = (0..24).map(|node| node.to_string()).collect();
    let mut state = State::default();
    let cables = nodes.iter().flat_map(|a| nodes.iter().map(move |b| cable(a, b)));
    fold(&mut state, cables.map(|conn| EventKind::TopologyEdgeCreated { conn }));
    fold(&mut state, nodes.iter().map(|node| bridge(node, true)));
    assert_eq!(state.thunderbolt_bridge_cycles.len(), 64);
}

fn any_node_event() -> impl Strategy<Value = EventKind> {
    let node = || prop::sample::select(&["a", "b", "c", "d"][..]);
    (0..8, node(), node(), any::<bool>()).prop_map(|(kind, a, b, enabled)| match kind {
        0 | 1 => bridge(a, enabled || kind == 0),
        2 => EventKind::TopologyEdgeCreated { conn: cable(a, b) },
        3 => EventKind::TopologyEdgeDeleted { conn: cable(a, b) },
        4 => info(a, NodeInfo::RdmaCtlStatus(RdmaCtl { enabled })),
        5 => {
            let port = json!([{"rdma_interface": "en2", "domain_uuid": a}]);
            info(a, NodeInfo::MacThunderboltIdentifiers { idents: from_value(&port).unwrap() })
        }
        6 => {
            let conn = ThunderboltConnection { source_uuid: a.into(), sink_uuid: b.into() };
            info(a, NodeInfo::MacThunderboltConnections { conns: vec![conn] })
        }
        _ if enabled => EventKind::NodeTimedOut { node_id: a.into() },
        _ => info(a, NodeInfo::MiscData { friendly_name: b.into() }),
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..<_>::default() })]

    #[test]
    fn nothing_goes_stale_or_leaks(events in prop::collection::vec(any_node_event(), 0..80)) {
        let mut state = State::default();
        for event in events {
            fold(&mut state, [event]);
            let mut fresh = state.clone();
            bridges::recompute(&mut fresh);
            prop_assert_eq!(&fresh, &state);
        }
        let nodes = state.topology.nodes.clone();
        fold(&mut state, nodes.into_iter().map(|node_id| EventKind::NodeTimedOut { node_id }));
        prop_assert_eq!(State { last_event_applied_idx: -1, ..state }, State::default());
    }
}
