//! The sentences that stay on show in `/v1/cluster`: what is wrong, where, and what to do.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::Display;
use std::sync::Arc;

use exo_cluster::{Replica, failure};
use exo_types::{Instance, InterfaceType, NodeId, NodeNames, State};
use parking_lot::Mutex;
use serde::Serialize;

use crate::cluster::Cluster;

const MAX_WARNINGS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Warning {
    pub kind: WarningKind,
    /// The node's id, the peer's address or the instance's id, for the kinds that concern one.
    pub subject: Option<String>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    /// A node has another namespace, cluster key or protocol.
    RefusedPeer,
    /// A bootstrap peer does not answer.
    UnreachablePeer,
    /// A node sends messages of another version.
    UnreadablePeer,
    DuplicateNodeId,
    Network,
    Storage,
    InstanceWaiting,
    InstanceFailed,
    /// An instance serves on fewer than its `min_nodes`, although enough nodes are present.
    InstanceBelowMinNodes,
    /// A worker has no usable MLX.
    NoBackend,
    /// Thunderbolt Bridge forms a loop.
    BridgeLoop,
    InstanceOnWifi,
    /// A rank cannot reach another.
    FailedLink,
}

impl Warning {
    pub(crate) fn new(kind: WarningKind, message: impl Into<String>) -> Self {
        Self { kind, subject: None, message: message.into() }
    }

    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }
}

/// The latest one-off warnings, each logged once.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<VecDeque<Warning>>);

impl Warnings {
    pub fn add(&self, warning: Warning) {
        let mut warnings = self.0.lock();
        if warnings.contains(&warning) {
            return;
        }
        if warnings.len() == MAX_WARNINGS {
            warnings.pop_front();
        }
        warnings.push_back(warning.clone());
        drop(warnings);
        tracing::warn!("{}", warning.message);
    }

    pub fn remove(&self, warning: &Warning) {
        self.0.lock().retain(|other| other != warning);
    }

    /// These, then whatever is wrong in the state now.
    pub fn with_those_of(&self, state: &State, names: &NodeNames) -> Vec<Warning> {
        let mut all: Vec<_> = self.0.lock().iter().cloned().collect();
        for (id, waiting) in &state.waiting_instances {
            let message =
                format!("instance {id} of {} is waiting: {}", waiting.model_id, waiting.reason);
            all.push(Warning::new(WarningKind::InstanceWaiting, message).about(id));
        }
        for (id, instance) in &state.instances {
            if let Some(failure) = failure(state, instance) {
                let model = instance.model_id();
                let message = format!("instance {id} of {model} has failed: {}", failure.message);
                all.push(Warning::new(WarningKind::InstanceFailed, message).about(id));
            }
        }
        all.extend(hazards(state, names));
        all
    }
}

pub(crate) fn below_min_nodes(replica: &Replica) -> impl Iterator<Item = Warning> {
    replica.handovers.iter().filter_map(|(id, handover)| {
        let (instance, intent) = (replica.state.instances.get(id)?, replica.intents.get(id)?);
        let obstacle = handover.obstacle.as_ref().filter(|_| replica.state.is_serving(instance))?;
        let message = format!(
            "instance {id} of {} runs on {} of the {} nodes that it should have: {obstacle}",
            instance.model_id(),
            instance.nodes().count(),
            intent.min_nodes
        );
        Some(Warning::new(WarningKind::InstanceBelowMinNodes, message).about(id))
    })
}

/// Logs each hazard as it appears. No single event announces one, so the journal cannot.
pub(crate) async fn log_hazards(cluster: Arc<Cluster>) {
    let mut logged = Vec::new();
    loop {
        let version = cluster.version();
        let current = cluster.read(|machine| hazards(&machine.replica().state, machine.names()));
        for hazard in current.iter().filter(|hazard| !logged.contains(*hazard)) {
            tracing::warn!("{}", hazard.message);
        }
        logged = current;
        if cluster.changed(version).await.is_err() {
            return;
        }
    }
}

/// What is amiss with the machines and their wiring.
fn hazards(state: &State, names: &NodeNames) -> Vec<Warning> {
    let without_backend =
        state.topology.nodes.iter().filter_map(|node| no_backend(state, names, node));
    let wireless = state.instances.values().filter_map(|instance| on_wifi(state, names, instance));
    let failed_links = crate::link_checks::warnings(state, names);
    without_backend.chain(bridge_loop(state, names)).chain(wireless).chain(failed_links).collect()
}

fn no_backend(state: &State, names: &NodeNames, node: &NodeId) -> Option<Warning> {
    if !state.node_backends.get(node)?.is_empty() {
        return None;
    }
    let message = format!(
        "{} has no usable MLX, so it runs no models; run `uv sync --extra mlx` there and restart \
         exo, or start it with --no-worker",
        names.of(node)
    );
    Some(Warning::new(WarningKind::NoBackend, message).about(node))
}

/// One warning for all the loops, since a mesh has dozens through the same few Macs.
fn bridge_loop(state: &State, names: &NodeNames) -> Option<Warning> {
    let looped: BTreeSet<_> = state.thunderbolt_bridge_cycles.iter().flatten().collect();
    if looped.is_empty() {
        return None;
    }
    let message = format!(
        "Thunderbolt Bridge forms a loop through {}, which can flood the network; turn it off on \
         those Macs, in System Settings under Network",
        names.list(looped)
    );
    Some(Warning::new(WarningKind::BridgeLoop, message))
}

fn on_wifi(state: &State, names: &NodeNames, instance: &Instance) -> Option<Warning> {
    let is_dialled_on_wifi = |node: &NodeId, rank: usize| {
        let others = instance.hosts_by_node().iter().filter(|(viewer, _)| *viewer != node);
        let dialled: Vec<_> = others.filter_map(|(_, hosts)| Some(hosts.get(rank)?.ip)).collect();
        let interfaces = state.node_network.get(node).into_iter().flat_map(|it| &it.interfaces);
        let mut wireless = interfaces.filter(|it| it.interface_type == InterfaceType::Wifi);
        wireless.any(|interface| interface.ip().is_some_and(|ip| dialled.contains(&ip)))
    };
    let mut ranks = instance.ranks();
    ranks.retain(|rank| is_dialled_on_wifi(rank.node, rank.shard.device_rank));
    if ranks.is_empty() {
        return None;
    }
    let message = format!(
        "instance {} of {} reaches {} over Wi-Fi, which slows every token; connect its nodes by \
         Ethernet or Thunderbolt, then stop the model and place it again",
        instance.instance_id,
        instance.model_id(),
        names.list(ranks.iter().map(|rank| rank.node))
    );
    Some(Warning::new(WarningKind::InstanceOnWifi, message).about(&instance.instance_id))
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use exo_cluster::placement::{Placer, Request};
    use exo_types::*;

    use super::*;

    const NAMES: [&str; 2] = ["Laptop", "Studio"];

    fn node(index: usize) -> NodeId {
        format!("{index}").repeat(32).into()
    }

    fn pair() -> State {
        let mut state = State::default();
        for (index, name) in NAMES.into_iter().enumerate() {
            let identity = NodeIdentity { friendly_name: name.into(), ..Default::default() };
            let memory = MemoryUsage { ram_available: (8 << 30).into(), ..Default::default() };
            state.topology.add_node(&node(index));
            state.node_identities.insert(node(index), identity);
            state.node_memory.insert(node(index), memory);
            state.node_backends.insert(node(index), vec![Backend::MlxCpu]);
        }
        state
    }

    fn connect(state: &mut State, subnet: u8, kinds: [InterfaceType; 2]) {
        for (index, interface_type) in kinds.into_iter().enumerate() {
            let address = SocketAddr::from(([10, 0, subnet, index as u8], 52414));
            let (name, ip_address) = (format!("en{subnet}"), address.ip().to_string());
            let interfaces = &mut state.node_network.entry(node(index)).or_default().interfaces;
            interfaces.push(NetworkInterface { name, ip_address, interface_type });
            let (source, sink) = (node(1 - index), node(index));
            state.topology.add_edge(&Connection { source, sink, edge: Edge::socket(address) });
        }
    }

    fn placed(state: &State, min_nodes: usize) -> Vec<String> {
        let card = ModelCard::new("test/model".parse().unwrap(), 1 << 30, 8, 512);
        let command = PlaceInstance { min_nodes, ..PlaceInstance::new(Arc::new(card)) };
        let placement = Placer::new(state).place(&Request::new(command, "i".into(), 1)).unwrap();
        let mut state = state.clone();
        state.instances.insert("i".into(), Arc::new(placement.instance));
        messages(Warnings::default().with_those_of(&state, &NodeNames::in_state(&state)))
    }

    fn hazards(state: &State) -> Vec<Warning> {
        super::hazards(state, &NodeNames::in_state(state))
    }

    fn messages(warnings: Vec<Warning>) -> Vec<String> {
        warnings.into_iter().map(|warning| warning.message).collect()
    }

    #[test]
    fn wifi_counts_only_where_ranks_use_it() {
        let mut state = pair();
        connect(&mut state, 0, [InterfaceType::Wifi, InterfaceType::Ethernet]);
        assert_eq!(
            placed(&state, 2),
            ["instance i of test/model reaches Laptop over Wi-Fi, which slows every \
              token; connect its nodes by Ethernet or Thunderbolt, then stop the model and place \
              it again"]
        );
        assert!(placed(&state, 1).is_empty());
        connect(&mut state, 1, [InterfaceType::Thunderbolt; 2]);
        assert!(placed(&state, 2).is_empty());
    }

    #[test]
    fn all_bridge_loops_make_one_warning() {
        let mut state = pair();
        state.thunderbolt_bridge_cycles = vec![vec![node(0), node(1)], (0..3).map(node).collect()];
        assert_eq!(
            messages(hazards(&state)),
            ["Thunderbolt Bridge forms a loop through Laptop, Studio and \
              22222222, which can flood the network; turn it off on those Macs, in System \
              Settings under Network"]
        );
    }

    #[test]
    fn a_node_without_mlx_is_named() {
        let mut state = pair();
        state.node_backends.insert(node(1), Vec::new());
        let [warning] = &hazards(&state)[..] else { panic!("{:?}", hazards(&state)) };
        assert!(warning.message.starts_with("Studio has no usable MLX"), "{warning:?}");
        assert_eq!(warning.kind, WarningKind::NoBackend);
        assert_eq!(warning.subject, Some(node(1).to_string()));
        state.topology.remove_node(&node(1));
        assert!(hazards(&state).is_empty());
    }
}
