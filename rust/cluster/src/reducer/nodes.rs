//! What nodes report about themselves, and their departure.

use exo_types::{
    Connection, Edge, NodeId, NodeInfo, NodeNetwork, NodeThunderbolt, State, ThunderboltConnection,
    ThunderboltInterface,
};

use super::bridges;

/// Records one report, and what follows from it for RDMA edges and bridge loops. It changes
/// neither the index nor `last_seen`, so it also lays telemetry over a state being read.
pub fn apply_info(state: &mut State, node: &NodeId, info: &NodeInfo) {
    let id = node.clone();
    match info {
        NodeInfo::MemoryUsage(memory) => {
            state.node_memory.insert(id, *memory);
        }
        NodeInfo::MacmonMetrics { system_profile, memory } => {
            state.node_system.insert(id.clone(), *system_profile);
            state.node_memory.insert(id, *memory);
        }
        NodeInfo::MacThunderboltIdentifiers { idents } => {
            state.node_thunderbolt.insert(id, NodeThunderbolt { interfaces: idents.clone() });
        }
        NodeInfo::MacThunderboltConnections { conns } => replace_rdma_edges(state, node, conns),
        NodeInfo::NodeNetworkInterfaces { ifaces } => {
            if state.node_network.get(node).is_none_or(|old| old.interfaces != *ifaces) {
                state.node_network.insert(id, NodeNetwork { interfaces: ifaces.clone() });
                bridges::node_changed(state, node);
            }
        }
        NodeInfo::ThunderboltBridgeInfo { status } => {
            let old = state.node_thunderbolt_bridge.insert(id, status.clone());
            let was_enabled = old.is_some_and(|old| old.enabled);
            if was_enabled != status.enabled {
                bridges::recompute(state);
            }
        }
        NodeInfo::RdmaCtlStatus(status) => {
            state.node_rdma_ctl.insert(id, *status);
            if !status.enabled {
                drop_rdma_edges(state, node);
            }
        }
        NodeInfo::NodeDiskUsage { disk_usage } => {
            state.node_disk.insert(id, *disk_usage);
        }
        NodeInfo::MiscData { friendly_name } => {
            state.node_identities.entry(id).or_default().friendly_name.clone_from(friendly_name);
        }
        NodeInfo::StaticNodeInformation { model, chip, os_version, os_build_version } => {
            let identity = state.node_identities.entry(id).or_default();
            identity.model_id.clone_from(model);
            identity.chip_id.clone_from(chip);
            identity.os_version.clone_from(os_version);
            identity.os_build_version.clone_from(os_build_version);
        }
        NodeInfo::NodeBackends { backends } => {
            state.node_backends.insert(id, backends.clone());
        }
        NodeInfo::NodeCompute(compute) => {
            state.node_compute.insert(id, *compute);
        }
        NodeInfo::NodeLinks { links } => {
            state.node_links.insert(id, links.clone());
        }
        NodeInfo::NodeConfig => {}
    }
}

/// The node's back ends stay, because an event log has them only once, and the node may return.
pub(super) fn remove(state: &mut State, node: &NodeId) {
    state.topology.remove_node(node);
    state.downloads.remove(node);
    state.last_seen.remove(node);
    state.node_identities.remove(node);
    state.node_memory.remove(node);
    state.node_disk.remove(node);
    state.node_system.remove(node);
    state.node_network.remove(node);
    state.node_thunderbolt.remove(node);
    state.node_rdma_ctl.remove(node);
    state.node_compute.remove(node);
    state.node_links.remove(node);
    for links in state.node_links.values_mut() {
        links.retain(|link| link.sink != *node);
    }
    if state.node_thunderbolt_bridge.remove(node).is_some_and(|bridge| bridge.enabled) {
        bridges::recompute(state);
    }
}

fn rdma_edges(state: &State, source: &NodeId, sink: &NodeId) -> impl Iterator<Item = Connection> {
    let edges = state.topology.edges(source, sink).iter().filter(|edge| edge.is_rdma());
    edges.map(|edge| Connection { source: source.clone(), sink: sink.clone(), edge: edge.clone() })
}

fn outgoing_rdma_edges(state: &State, node: &NodeId) -> Vec<Connection> {
    let sinks = state.topology.connections.get(node).into_iter().flatten();
    let sinks = sinks.filter(|(_, edges)| edges.iter().any(Edge::is_rdma));
    sinks.flat_map(|(sink, _)| rdma_edges(state, node, sink)).collect()
}

fn drop_rdma_edges(state: &mut State, node: &NodeId) {
    let mut old = outgoing_rdma_edges(state, node);
    let sources = state.topology.connections.keys();
    old.extend(sources.flat_map(|source| rdma_edges(state, source, node)));
    swap_edges(state, node, &old, &[]);
}

fn replace_rdma_edges(state: &mut State, node: &NodeId, cables: &[ThunderboltConnection]) {
    let edge = |cable: &ThunderboltConnection| {
        let (_, source_port) = find_domain(state, &cable.source_uuid)?;
        let (sink, sink_port) = find_domain(state, &cable.sink_uuid)?;
        if !state.has_rdma(node) || !state.has_rdma(sink) {
            return None;
        }
        Some(Connection {
            source: node.clone(),
            sink: sink.clone(),
            edge: Edge::Rdma {
                source_rdma_iface: source_port.rdma_interface.clone(),
                sink_rdma_iface: sink_port.rdma_interface.clone(),
            },
        })
    };
    let new: Vec<_> = cables.iter().filter_map(edge).collect();
    let old = outgoing_rdma_edges(state, node);
    swap_edges(state, node, &old, &new);
}

fn swap_edges(state: &mut State, node: &NodeId, old: &[Connection], new: &[Connection]) {
    let mut changed = false;
    for connection in old.iter().filter(|connection| !new.contains(connection)) {
        changed |= state.topology.remove_edge(connection);
    }
    for connection in new {
        changed |= state.topology.add_edge(connection);
    }
    if changed {
        bridges::node_changed(state, node);
    }
}

fn find_domain<'a>(state: &'a State, uuid: &str) -> Option<(&'a NodeId, &'a ThunderboltInterface)> {
    state.node_thunderbolt.iter().find_map(|(node, thunderbolt)| {
        thunderbolt.interfaces.iter().find(|port| port.domain_uuid == uuid).map(|port| (node, port))
    })
}
