//! What each kind of event does. Clients fold `/events` themselves, so this is a contract.

use super::*;

/// Checks that the event changes the state as `change` does, advances the index, and no more.
#[track_caller]
fn check(state: &mut State, kind: EventKind, change: impl FnOnce(&mut State)) {
    let mut expected = state.clone();
    expected.last_event_applied_idx += 1;
    change(&mut expected);
    let event = Event { event_id: "event".into(), kind };
    apply_indexed(state, &IndexedEvent { idx: expected.last_event_applied_idx, event }).unwrap();
    assert_eq!(*state, expected);
}

fn no_change(_: &mut State) {}

fn id(node: &str) -> NodeId {
    node.into()
}

fn card(model: &str, bytes: u64) -> Arc<ModelCard> {
    Arc::new(ModelCard::new(model.parse().unwrap(), bytes, 2, 8))
}

fn download(node: &str, model: &str, kind: DownloadKind) -> Arc<Download> {
    Arc::new(Download {
        node_id: node.into(),
        shard_metadata: Shard::whole(card(model, 100)),
        model_directory: String::new(),
        kind,
    })
}

fn pending() -> DownloadKind {
    DownloadKind::Pending { downloaded: 0.into(), total: 100.into() }
}

fn socket(source: &str, sink: &str, address: &str) -> Connection {
    let edge = Edge::socket(address.parse().unwrap());
    Connection { source: source.into(), sink: sink.into(), edge }
}

fn connected(conn: Connection) -> EventKind {
    EventKind::TopologyEdgeCreated { conn }
}

fn memory(available: u64) -> MemoryUsage {
    MemoryUsage { ram_available: available.into(), ..MemoryUsage::default() }
}

/// The node's one Thunderbolt port, whose domain is named after the node.
fn port(node: &str) -> ThunderboltInterface {
    ThunderboltInterface {
        rdma_interface: format!("rdma_{node}"),
        domain_uuid: node.to_owned(),
        link_speed: String::new(),
    }
}

fn interface(ip: &str, interface_type: InterfaceType) -> NetworkInterface {
    NetworkInterface { name: "en2".into(), ip_address: ip.into(), interface_type }
}

fn rdma(node: &str, enabled: bool) -> EventKind {
    info(node, NodeInfo::RdmaCtlStatus(RdmaCtl { enabled }))
}

fn cabled(source: &str, sinks: &[&str]) -> EventKind {
    let conn = |sink: &&str| ThunderboltConnection {
        source_uuid: source.into(),
        sink_uuid: (*sink).into(),
    };
    info(source, NodeInfo::MacThunderboltConnections { conns: sinks.iter().map(conn).collect() })
}

/// Every edge, as `SOURCE>SINK` and then its address or its two RDMA interfaces.
fn edges(state: &State) -> Vec<String> {
    let mut lines = Vec::new();
    for (source, sinks) in &state.topology.connections {
        for (sink, edges) in sinks {
            lines.extend(edges.iter().map(|edge| match edge {
                Edge::Socket { sink_multiaddr } => format!("{source}>{sink} {}", sink_multiaddr.0),
                Edge::Rdma { source_rdma_iface, sink_rdma_iface } => {
                    format!("{source}>{sink} {source_rdma_iface} {sink_rdma_iface}")
                }
            }));
        }
    }
    lines
}

#[test]
fn events_without_effect_and_unknown_ids_only_advance_the_index() {
    let unknown = || TaskId::from("unknown");
    let mut state = busy();
    for kind in [
        EventKind::TestEvent,
        EventKind::TaskAcknowledged { task_id: "chat".into() },
        EventKind::ChunkGenerated { command_id: "c".into(), chunk: json!({"text": "hi"}) },
        EventKind::InputChunkReceived { command_id: "c".into(), chunk: json!({}) },
        EventKind::TracesCollected { task_id: "chat".into(), rank: 0, traces: vec![json!({})] },
        EventKind::TracesMerged { task_id: "chat".into(), traces: vec![json!({})] },
        EventKind::TaskDeleted { task_id: unknown() },
        EventKind::TaskStatusUpdated { task_id: unknown(), task_status: TaskStatus::Failed },
        EventKind::TaskFailed {
            task_id: unknown(),
            error_type: "type".into(),
            error_message: "message".into(),
        },
        EventKind::InstanceDeleted { instance_id: "unknown".into(), was_idle: false },
        EventKind::InstanceLinkDeleted { link_id: "unknown".into() },
        EventKind::CustomModelCardDeleted { model_id: "no/such".parse().unwrap() },
        EventKind::NodeTimedOut { node_id: id("unknown") },
        EventKind::NodeDownloadRemoved { node_id: id("unknown"), model_id: "a/b".parse().unwrap() },
        EventKind::TopologyEdgeDeleted { conn: cable("x", "y") },
    ] {
        check(&mut state, kind, no_change);
    }
}

#[test]
fn a_tasks_error_lasts_only_while_its_status_is_failed() {
    fn chat(state: &mut State) -> &mut Task {
        state.tasks.get_mut(&TaskId::from("chat")).unwrap()
    }
    let failed = |task: &str| EventKind::TaskFailed {
        task_id: task.into(),
        error_type: "type".into(),
        error_message: "message".into(),
    };
    let status = |task_status| EventKind::TaskStatusUpdated { task_id: "chat".into(), task_status };
    let mut state = busy();
    // A worker task has no error fields.
    check(&mut state, failed("load"), no_change);
    for other in [
        TaskStatus::Pending,
        TaskStatus::Running,
        TaskStatus::Complete,
        TaskStatus::TimedOut,
        TaskStatus::Cancelled,
    ] {
        let without_error = chat(&mut state).kind.clone();
        check(&mut state, failed("chat"), |state| {
            let generation = chat(state).kind.generation_mut().unwrap();
            generation.error_type = Some("type".into());
            generation.error_message = Some("message".into());
        });
        check(&mut state, status(TaskStatus::Failed), |state| {
            chat(state).task_status = TaskStatus::Failed;
        });
        check(&mut state, status(other), |state| {
            chat(state).task_status = other;
            chat(state).kind = without_error;
        });
    }
    check(&mut state, EventKind::TaskDeleted { task_id: "chat".into() }, |state| {
        state.tasks.remove(&TaskId::from("chat")).unwrap();
    });
}

#[test]
fn a_runner_keeps_its_last_status_and_its_port_until_it_shuts_down() {
    let update =
        |runner_status| EventKind::RunnerStatusUpdated { runner_id: "r".into(), runner_status };
    let mut state = State::default();
    let with_port = RunnerStatus::Ready { prefill_server_port: Some(7) };
    check(&mut state, update(with_port.clone()), |state| {
        state.runners.insert("r".into(), with_port);
        state.prefill_server_ports.insert("r".into(), 7);
    });
    for status in [
        RunnerStatus::Idle,
        RunnerStatus::Connecting,
        RunnerStatus::Connected,
        RunnerStatus::Loading { layers_loaded: 1, total_layers: 2 },
        RunnerStatus::Loaded,
        RunnerStatus::WarmingUp,
        RunnerStatus::Ready { prefill_server_port: None },
        RunnerStatus::Running,
        RunnerStatus::failed("crashed", false),
        RunnerStatus::ShuttingDown,
    ] {
        check(&mut state, update(status.clone()), |state| {
            state.runners.insert("r".into(), status);
        });
    }
    check(&mut state, update(RunnerStatus::Shutdown), |state| {
        state.runners.clear();
        state.prefill_server_ports.clear();
    });
}

#[test]
fn a_link_is_replaced_by_id_and_loses_its_deleted_instances() {
    let link = |decode: &[&str]| InstanceLink {
        link_id: "link".into(),
        prefill_instances: vec!["a".into()],
        decode_instances: decode.iter().map(|&instance| instance.into()).collect(),
    };
    let mut state = busy();
    check(&mut state, EventKind::InstanceLinkCreated { link: link(&["b", "c"]) }, |state| {
        state.instance_links = [("link".into(), link(&["b", "c"]))].into();
    });
    check(
        &mut state,
        EventKind::InstanceDeleted { instance_id: "b".into(), was_idle: false },
        |state| {
            state.instances.remove(&InstanceId::from("b")).unwrap();
            state.instance_links = [("link".into(), link(&["c"]))].into();
        },
    );
    for ending in [
        EventKind::InstanceDeleted { instance_id: "c".into(), was_idle: false },
        EventKind::InstanceLinkDeleted { link_id: "link".into() },
    ] {
        check(&mut state.clone(), ending, |state| state.instance_links.clear());
    }
}

#[test]
fn a_custom_card_is_replaced_and_deleted_by_model_id() {
    let mut state = State::default();
    for model_card in [card("a/b", 1), card("a/c", 2), card("a/b", 3)] {
        let added = EventKind::CustomModelCardAdded { model_card: model_card.clone() };
        check(&mut state, added, |state| {
            state.custom_model_cards.insert(model_card.model_id.clone(), model_card);
        });
    }
    let deleted = EventKind::CustomModelCardDeleted { model_id: "a/c".parse().unwrap() };
    check(&mut state, deleted, |state| {
        state.custom_model_cards = [("a/b".parse().unwrap(), card("a/b", 3))].into();
    });
}

#[test]
fn a_download_replaces_the_nodes_entry_for_its_model_in_place() {
    let progress = |download_progress| EventKind::NodeDownloadProgress { download_progress };
    let second = download("a", "m/second", pending());
    let mut state = State::default();
    let downloads = [download("a", "m/first", pending()), download("b", "m/first", pending())];
    fold(&mut state, downloads.map(progress));
    fold(&mut state, [progress(second.clone())]);
    for kind in [
        DownloadKind::Ongoing { download_progress: DownloadProgress::default() },
        DownloadKind::Failed { error_message: "no room".into() },
        DownloadKind::Completed { total: 100.into(), read_only: false },
    ] {
        let first = download("a", "m/first", kind);
        check(&mut state, progress(first.clone()), |state| {
            state.downloads.insert(id("a"), vec![first, second.clone()]);
        });
    }
    let model_id = "m/first".parse().unwrap();
    check(&mut state, EventKind::NodeDownloadRemoved { node_id: id("a"), model_id }, |state| {
        state.downloads.insert(id("a"), vec![second]);
    });
}

/// Gives node `a` one report of every kind that has a table, checking the effect of each.
fn report_everything(state: &mut State) {
    let when = Timestamp::from_unix_micros(7);
    let first = EventKind::NodeGatheredInfo { node_id: id("a"), when, info: NodeInfo::NodeConfig };
    check(state, first, |state| {
        state.topology.nodes.push(id("a"));
        state.last_seen.insert(id("a"), when);
    });
    check(state, info("a", NodeInfo::MemoryUsage(memory(1))), |state| {
        state.last_seen.insert(id("a"), Timestamp::default());
        state.node_memory.insert(id("a"), memory(1));
    });
    let system_profile = SystemProfile { temp: 40.0, ..SystemProfile::default() };
    let metrics = NodeInfo::MacmonMetrics { system_profile, memory: memory(2) };
    check(state, info("a", metrics), |state| {
        state.node_system.insert(id("a"), system_profile);
        state.node_memory.insert(id("a"), memory(2));
    });
    let disk_usage = DiskUsage { total: 9.into(), available: 3.into() };
    check(state, info("a", NodeInfo::NodeDiskUsage { disk_usage }), |state| {
        state.node_disk.insert(id("a"), disk_usage);
    });
    let ports = NodeInfo::MacThunderboltIdentifiers { idents: vec![port("a")] };
    check(state, info("a", ports), |state| {
        state.node_thunderbolt.insert(id("a"), NodeThunderbolt { interfaces: vec![port("a")] });
    });
    let interfaces = vec![interface("10.0.0.1", InterfaceType::Wifi)];
    let network = NodeInfo::NodeNetworkInterfaces { ifaces: interfaces.clone() };
    check(state, info("a", network), |state| {
        state.node_network.insert(id("a"), NodeNetwork { interfaces });
    });
    check(state, bridge("a", true), |state| {
        let status = ThunderboltBridge { enabled: true, exists: true, service_name: None };
        state.node_thunderbolt_bridge.insert(id("a"), status);
    });
    check(state, rdma("a", true), |state| {
        state.node_rdma_ctl.insert(id("a"), RdmaCtl { enabled: true });
    });
    let backends = NodeInfo::NodeBackends { backends: vec![Backend::MlxCpu] };
    check(state, info("a", backends), |state| {
        state.node_backends.insert(id("a"), vec![Backend::MlxCpu]);
    });
    let compute = NodeCompute { bytes_per_second: Some(5), ..NodeCompute::default() };
    check(state, info("a", NodeInfo::NodeCompute(compute)), |state| {
        state.node_compute.insert(id("a"), compute);
    });
    check(state, info("a", NodeInfo::NodeLinks { links: vec![measured("b")] }), |state| {
        state.node_links.insert(id("a"), vec![measured("b")]);
    });

    // Two kinds of report fill in one identity, and neither erases the other's part.
    let name = |name: &str| info("a", NodeInfo::MiscData { friendly_name: name.into() });
    check(state, name("old"), |state| {
        let identity = NodeIdentity { friendly_name: "old".into(), ..NodeIdentity::default() };
        state.node_identities.insert(id("a"), identity);
    });
    let hardware = NodeInfo::StaticNodeInformation {
        model: "model".into(),
        chip: "chip".into(),
        os_version: "version".into(),
        os_build_version: "build".into(),
    };
    let identity = |name: &str| NodeIdentity {
        model_id: "model".into(),
        chip_id: "chip".into(),
        friendly_name: name.into(),
        os_version: "version".into(),
        os_build_version: "build".into(),
    };
    check(state, info("a", hardware), |state| {
        state.node_identities.insert(id("a"), identity("old"));
    });
    check(state, name("new"), |state| {
        state.node_identities.insert(id("a"), identity("new"));
    });
}

fn measured(sink: &str) -> LinkMeasurement {
    let ip = "10.0.0.9".parse().unwrap();
    LinkMeasurement { sink: id(sink), ip, round_trip_us: 100, bytes_per_second: None }
}

#[test]
fn each_report_fills_its_table_and_a_timeout_leaves_only_the_back_ends() {
    let mut state = State::default();
    fold(&mut state, [info("b", NodeInfo::NodeLinks { links: vec![measured("c")] })]);
    let before = state.clone();

    // The second pass is a node that returns.
    for _ in 0..2 {
        report_everything(&mut state);
        let events = [
            connected(socket("a", "b", "10.0.0.2:1")),
            connected(socket("b", "a", "10.0.0.1:1")),
            info("b", NodeInfo::NodeLinks { links: vec![measured("a"), measured("c")] }),
            EventKind::NodeDownloadProgress { download_progress: download("a", "m/m", pending()) },
        ];
        fold(&mut state, events);
        check(&mut state, EventKind::NodeTimedOut { node_id: id("a") }, |state| {
            *state = State {
                last_event_applied_idx: state.last_event_applied_idx,
                node_backends: [(id("a"), vec![Backend::MlxCpu])].into(),
                ..before.clone()
            };
        });
    }
}

#[test]
fn an_edge_is_added_once_with_its_ends_and_deleted_in_one_direction() {
    let there = socket("a", "b", "[fd00::2]:1");
    let back = socket("b", "a", "10.0.0.1:1");
    let mut state = State::default();
    fold(&mut state, [there.clone(), back.clone(), there.clone()].map(connected));
    assert_eq!(edges(&state), ["a>b [fd00::2]:1", "b>a 10.0.0.1:1"]);
    fold(&mut state, [EventKind::TopologyEdgeDeleted { conn: there }]);
    assert_eq!(edges(&state), ["b>a 10.0.0.1:1"]);
    fold(&mut state, [EventKind::TopologyEdgeDeleted { conn: back }]);
    assert_eq!(state.topology, Topology { nodes: vec![id("a"), id("b")], connections: [].into() });
}

#[test]
fn a_cable_is_an_rdma_edge_while_both_ends_are_known_and_enabled() {
    let mut state = State::default();
    for (node, enabled) in [("a", true), ("b", true), ("c", true), ("off", false)] {
        let ports = NodeInfo::MacThunderboltIdentifiers { idents: vec![port(node)] };
        fold(&mut state, [info(node, ports), rdma(node, enabled)]);
    }
    fold(&mut state, [connected(socket("a", "b", "10.0.0.2:1"))]);
    fold(&mut state, [cabled("a", &["b", "off", "unknown"]), cabled("off", &["a"])]);
    fold(&mut state, [cabled("b", &["a", "c"])]);
    assert_eq!(
        edges(&state),
        ["a>b 10.0.0.2:1", "a>b rdma_a rdma_b", "b>a rdma_b rdma_a", "b>c rdma_b rdma_c"]
    );

    // A report replaces the node's outgoing RDMA edges, and no others.
    fold(&mut state, [cabled("a", &["c"])]);
    assert_eq!(
        edges(&state),
        ["a>b 10.0.0.2:1", "a>c rdma_a rdma_c", "b>a rdma_b rdma_a", "b>c rdma_b rdma_c"]
    );

    fold(&mut state, [rdma("a", false)]);
    assert_eq!(edges(&state), ["a>b 10.0.0.2:1", "b>c rdma_b rdma_c"]);
}

#[test]
fn a_bridge_loop_over_sockets_needs_every_node_bridging_on_thunderbolt() {
    let network = |node, ip, kind| {
        info(node, NodeInfo::NodeNetworkInterfaces { ifaces: vec![interface(ip, kind)] })
    };
    let mut looped = State::default();
    for (source, sink, ip) in
        [("a", "b", "10.0.0.2"), ("b", "c", "10.0.0.3"), ("c", "a", "10.0.0.1")]
    {
        let events = [
            network(sink, ip, InterfaceType::Thunderbolt),
            connected(socket(source, sink, &format!("{ip}:1"))),
            bridge(source, true),
        ];
        fold(&mut looped, events);
    }
    assert_eq!(looped.thunderbolt_bridge_cycles, [["a", "b", "c"].map(NodeId::from)]);
    for ending in [
        bridge("b", false),
        network("b", "10.0.0.2", InterfaceType::Ethernet),
        EventKind::NodeTimedOut { node_id: id("b") },
    ] {
        let mut state = looped.clone();
        fold(&mut state, [ending.clone()]);
        assert!(state.thunderbolt_bridge_cycles.is_empty(), "{ending:?}");
    }
}
