//! Finds loops of Thunderbolt bridges, in which broadcast packets circle for ever.

use exo_types::{Connection, Edge, InterfaceType, NodeId, State};

/// A mesh has factorially many loops, and the first few are warning enough.
const MAX_CYCLES: usize = 64;
/// For the search from one node.
const MAX_STEPS: usize = 4096;

pub(super) fn edge_changed(state: &mut State, Connection { source, sink, edge }: &Connection) {
    if is_bridging(state, source) && is_bridging(state, sink) && is_thunderbolt(state, sink, edge) {
        recompute(state);
    }
}

pub(super) fn node_changed(state: &mut State, node: &NodeId) {
    if is_bridging(state, node) {
        recompute(state);
    }
}

pub(super) fn recompute(state: &mut State) {
    let nodes = state.node_thunderbolt_bridge.keys();
    let nodes: Vec<&NodeId> = nodes.filter(|node| is_bridging(state, node)).collect();
    // For each node, the indices of the nodes that it is cabled to.
    let mut graph = vec![Vec::new(); nodes.len()];
    for (source, successors) in nodes.iter().zip(&mut graph) {
        for (index, sink) in nodes.iter().enumerate() {
            let edges = state.topology.edges(source, sink);
            if edges.iter().any(|edge| is_thunderbolt(state, sink, edge)) {
                successors.push(index);
            }
        }
    }
    let mut cycles = Vec::new();
    for start in 0..nodes.len() {
        let mut steps_left = MAX_STEPS;
        find_cycles(&graph, &mut vec![start], &mut steps_left, &mut cycles);
    }
    let name = |cycle: Vec<usize>| cycle.into_iter().map(|index| nodes[index].clone()).collect();
    state.thunderbolt_bridge_cycles = cycles.into_iter().map(name).collect();
}

/// Depth-first search for the cycles that begin with `path`. Each is found once, from its lowest
/// node.
fn find_cycles(
    graph: &[Vec<usize>],
    path: &mut Vec<usize>,
    steps_left: &mut usize,
    cycles: &mut Vec<Vec<usize>>,
) {
    let start = path[0];
    let last = path[path.len() - 1];
    for &next in &graph[last] {
        if *steps_left == 0 || cycles.len() == MAX_CYCLES {
            return;
        }
        *steps_left -= 1;
        if next == start && path.len() > 1 {
            cycles.push(path.clone());
        } else if next > start && !path.contains(&next) {
            path.push(next);
            find_cycles(graph, path, steps_left, cycles);
            path.pop();
        }
    }
}

fn is_bridging(state: &State, node: &NodeId) -> bool {
    state.node_thunderbolt_bridge.get(node).is_some_and(|bridge| bridge.enabled)
}

fn is_thunderbolt(state: &State, sink: &NodeId, edge: &Edge) -> bool {
    let mut interfaces = state.node_network.get(sink).into_iter().flat_map(|net| &net.interfaces);
    edge.is_rdma()
        || interfaces.any(|interface| {
            interface.interface_type == InterfaceType::Thunderbolt && interface.ip() == edge.ip()
        })
}
