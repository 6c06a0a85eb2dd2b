//! The cluster as `/state` shows it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Backend, DiskUsage, Download, Edge, FailedLink, Instance, InstanceId, InstanceLink, LinkId,
    LinkMeasurement, MemoryUsage, ModelCard, ModelId, NodeCompute, NodeId, NodeIdentity,
    NodeNetwork, NodeThunderbolt, RdmaCtl, RunnerId, RunnerStatus, SystemProfile, Task, TaskId,
    ThunderboltBridge, Timestamp, Topology, WaitingInstance,
};

/// Clones share the large values. Our additions come last, and are not written while empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub instances: BTreeMap<InstanceId, Arc<Instance>>,
    pub runners: BTreeMap<RunnerId, RunnerStatus>,
    /// At most one entry for each model.
    pub downloads: BTreeMap<NodeId, Vec<Arc<Download>>>,
    pub tasks: BTreeMap<TaskId, Task>,
    pub last_seen: BTreeMap<NodeId, Timestamp>,
    pub topology: Topology,
    /// -1 before the first event.
    pub last_event_applied_idx: i64,
    pub node_identities: BTreeMap<NodeId, NodeIdentity>,
    pub node_memory: BTreeMap<NodeId, MemoryUsage>,
    pub node_disk: BTreeMap<NodeId, DiskUsage>,
    pub node_system: BTreeMap<NodeId, SystemProfile>,
    pub node_network: BTreeMap<NodeId, NodeNetwork>,
    pub node_thunderbolt: BTreeMap<NodeId, NodeThunderbolt>,
    pub node_thunderbolt_bridge: BTreeMap<NodeId, ThunderboltBridge>,
    pub node_rdma_ctl: BTreeMap<NodeId, RdmaCtl>,
    pub node_backends: BTreeMap<NodeId, Vec<Backend>>,
    /// Loops of nodes whose Thunderbolt bridges are on, which flood the network.
    pub thunderbolt_bridge_cycles: Vec<Vec<NodeId>>,
    pub instance_links: BTreeMap<LinkId, InstanceLink>,
    pub prefill_server_ports: BTreeMap<RunnerId, u16>,
    pub custom_model_cards: BTreeMap<ModelId, Arc<ModelCard>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_compute: BTreeMap<NodeId, NodeCompute>,
    /// By the node that measured them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_links: BTreeMap<NodeId, Vec<LinkMeasurement>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub waiting_instances: BTreeMap<InstanceId, WaitingInstance>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed_links: Vec<FailedLink>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            instances: BTreeMap::new(),
            runners: BTreeMap::new(),
            downloads: BTreeMap::new(),
            tasks: BTreeMap::new(),
            last_seen: BTreeMap::new(),
            topology: Topology::default(),
            last_event_applied_idx: -1,
            node_identities: BTreeMap::new(),
            node_memory: BTreeMap::new(),
            node_disk: BTreeMap::new(),
            node_system: BTreeMap::new(),
            node_network: BTreeMap::new(),
            node_thunderbolt: BTreeMap::new(),
            node_thunderbolt_bridge: BTreeMap::new(),
            node_rdma_ctl: BTreeMap::new(),
            node_backends: BTreeMap::new(),
            thunderbolt_bridge_cycles: Vec::new(),
            instance_links: BTreeMap::new(),
            prefill_server_ports: BTreeMap::new(),
            custom_model_cards: BTreeMap::new(),
            node_compute: BTreeMap::new(),
            node_links: BTreeMap::new(),
            waiting_instances: BTreeMap::new(),
            failed_links: Vec::new(),
        }
    }
}

impl State {
    pub fn download(&self, node: &NodeId, model: &ModelId) -> Option<&Arc<Download>> {
        self.downloads.get(node)?.iter().find(|download| download.model_id() == model)
    }

    /// Whether every rank of the instance takes requests.
    pub fn is_serving(&self, instance: &Instance) -> bool {
        let serves = |runner| self.runners.get(runner).is_some_and(RunnerStatus::is_serving);
        instance.runners().all(serves)
    }

    pub fn has_rdma(&self, node: &NodeId) -> bool {
        self.node_rdma_ctl.get(node).is_some_and(|status| status.enabled)
    }

    /// Whether the node reports this Thunderbolt port, such as `rdma_en2`, and no IPv4 address on
    /// its `en2`. JACCL names a port by that address, and cannot start without one.
    pub fn lacks_ipv4(&self, node: &NodeId, rdma_interface: &str) -> bool {
        let mut ports = self.node_thunderbolt.get(node).into_iter().flat_map(|it| &it.interfaces);
        let mut addresses = self.node_network.get(node).into_iter().flat_map(|it| &it.interfaces);
        let device = rdma_interface.strip_prefix("rdma_");
        ports.any(|port| port.rdma_interface == rdma_interface)
            && !addresses.any(|address| {
                Some(address.name.as_str()) == device && address.ip().is_some_and(|ip| ip.is_ipv4())
            })
    }

    /// The node's network devices that have an RDMA cable and [lack an address](Self::lacks_ipv4).
    pub fn unaddressed_rdma_ports(&self, node: &NodeId) -> BTreeSet<&str> {
        let edges =
            self.topology.connections.get(node).into_iter().flat_map(|sinks| sinks.values());
        let ports = edges.flatten().filter_map(|edge| match edge {
            Edge::Rdma { source_rdma_iface, .. } => Some(source_rdma_iface.as_str()),
            Edge::Socket { .. } => None,
        });
        let unaddressed = ports.filter(|port| self.lacks_ipv4(node, port));
        unaddressed.map(|port| port.trim_start_matches("rdma_")).collect()
    }
}
