//! Instances: one model spread over ranks, each of which is a runner on a node.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::json::union;
use crate::runner::{Jaccl, Phase, Ring, Split};
use crate::{InstanceId, LinkId, Memory, ModelCard, ModelId, NodeId, RunnerId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharding {
    #[default]
    Pipeline,
    Tensor,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstanceMeta {
    #[default]
    MlxRing,
    MlxJaccl,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Instance {
    pub instance_id: InstanceId,
    pub shard_assignments: ShardAssignments,
    #[serde(skip_serializing)]
    pub kind: InstanceKind,
}
union!(struct Instance);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum InstanceKind {
    #[serde(rename = "MlxRingInstance")]
    Ring {
        /// Each node's view of the ranks, as in [`Ring::hosts`].
        hosts_by_node: BTreeMap<NodeId, Vec<Host>>,
        /// Rank 0's port.
        ephemeral_port: u16,
    },
    #[serde(rename = "MlxJacclInstance")]
    Jaccl {
        jaccl_devices: Vec<Vec<Option<String>>>,
        /// `ip:port` of rank 0, as each node reaches it.
        jaccl_coordinators: BTreeMap<NodeId, String>,
        /// For the ranks' own links, which carry plans and tokens.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        hosts_by_node: BTreeMap<NodeId, Vec<Host>>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardAssignments {
    pub model_id: ModelId,
    pub runner_to_shard: BTreeMap<RunnerId, Shard>,
    pub node_to_runner: BTreeMap<NodeId, RunnerId>,
}

/// One rank of an instance.
#[derive(Clone, Copy, Debug)]
pub struct Rank<'a> {
    pub node: &'a NodeId,
    pub runner: &'a RunnerId,
    pub shard: &'a Shard,
}

impl Instance {
    pub fn model_id(&self) -> &ModelId {
        &self.shard_assignments.model_id
    }

    /// Unset only for an invalid instance, which has no shards.
    pub fn card(&self) -> Option<&Arc<ModelCard>> {
        self.shard_assignments.runner_to_shard.values().next().map(|shard| &shard.model_card)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeId> {
        self.shard_assignments.node_to_runner.keys()
    }

    pub fn runners(&self) -> impl Iterator<Item = &RunnerId> {
        self.shard_assignments.runner_to_shard.keys()
    }

    pub fn rank_on(&self, node: &NodeId) -> Option<Rank<'_>> {
        let (node, runner) = self.shard_assignments.node_to_runner.get_key_value(node)?;
        Some(Rank { node, runner, shard: self.shard_assignments.runner_to_shard.get(runner)? })
    }

    /// In rank order.
    pub fn ranks(&self) -> Vec<Rank<'_>> {
        let mut ranks: Vec<_> = self.nodes().filter_map(|node| self.rank_on(node)).collect();
        ranks.sort_by_key(|rank| rank.shard.device_rank);
        ranks
    }

    pub fn meta(&self) -> InstanceMeta {
        match self.kind {
            InstanceKind::Ring { .. } => InstanceMeta::MlxRing,
            InstanceKind::Jaccl { .. } => InstanceMeta::MlxJaccl,
        }
    }

    pub fn sharding(&self) -> Sharding {
        let mut shards = self.shard_assignments.runner_to_shard.values();
        let is_tensor = shards.any(|shard| matches!(shard.kind, ShardKind::Tensor { .. }));
        if is_tensor { Sharding::Tensor } else { Sharding::Pipeline }
    }

    pub fn hosts_by_node(&self) -> &BTreeMap<NodeId, Vec<Host>> {
        let (InstanceKind::Ring { hosts_by_node, .. } | InstanceKind::Jaccl { hosts_by_node, .. }) =
            &self.kind;
        hosts_by_node
    }

    /// Where the rank on `node` meets the others; unset for a lone rank.
    pub fn ring(&self, node: &NodeId, cluster_key: Option<String>) -> Option<Ring> {
        let hosts = self.hosts_by_node().get(node).filter(|hosts| hosts.len() > 1)?;
        let jaccl = match &self.kind {
            InstanceKind::Ring { .. } => None,
            InstanceKind::Jaccl { jaccl_devices, jaccl_coordinators, .. } => Some(Jaccl {
                devices: jaccl_devices.clone(),
                coordinator: jaccl_coordinators.get(node)?.clone(),
            }),
        };
        Some(Ring { hosts: hosts.iter().map(|&host| host.into()).collect(), cluster_key, jaccl })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub ip: IpAddr,
    pub port: u16,
}

impl Host {
    /// Stands for a rank that is not a neighbour. The address is reserved for documentation.
    pub const PLACEHOLDER: Self = Self { ip: IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), port: 0 };
}

impl From<Host> for SocketAddr {
    fn from(host: Host) -> Self {
        Self::new(host.ip, host.port)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Shard {
    pub model_card: Arc<ModelCard>,
    pub device_rank: usize,
    pub world_size: usize,
    /// exo's fault injection: written as off, and ignored on input.
    #[serde(skip_deserializing)]
    immediate_exception: bool,
    #[serde(skip_deserializing)]
    should_timeout: (),
    pub start_layer: usize,
    /// Exclusive.
    pub end_layer: usize,
    pub n_layers: usize,
    /// What placement set aside on the node for weights, cache and scratch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_memory: Option<Memory>,
    #[serde(skip_serializing)]
    pub kind: ShardKind,
}
union!(struct Shard);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShardKind {
    #[serde(rename = "PipelineShardMetadata")]
    Pipeline,
    #[serde(rename = "TensorShardMetadata")]
    Tensor {
        /// Every rank's number of the profile's tensor units. Unset means equal shares.
        #[serde(skip_serializing_if = "Option::is_none")]
        tensor_shares: Option<Vec<u32>>,
    },
    /// One of the two pipelines of an image model with classifier-free guidance.
    #[serde(rename = "CfgShardMetadata")]
    Cfg {
        cfg_rank: usize,
        #[serde(default = "two_pipelines")]
        cfg_world_size: usize,
        pipeline_rank: usize,
        pipeline_world_size: usize,
    },
}

fn two_pipelines() -> usize {
    2
}

impl Shard {
    pub fn new(
        model_card: Arc<ModelCard>,
        device_rank: usize,
        world_size: usize,
        layers: Range<usize>,
        kind: ShardKind,
    ) -> Self {
        Self {
            n_layers: model_card.n_layers,
            model_card,
            device_rank,
            world_size,
            immediate_exception: false,
            should_timeout: (),
            start_layer: layers.start,
            end_layer: layers.end,
            reserved_memory: None,
            kind,
        }
    }

    /// The whole model on one rank.
    pub fn whole(model_card: Arc<ModelCard>) -> Self {
        let layers = 0..model_card.n_layers;
        Self::new(model_card, 0, 1, layers, ShardKind::Pipeline)
    }

    pub fn layers(&self) -> Range<usize> {
        self.start_layer..self.end_layer
    }

    /// This shard as its runner is told it.
    pub fn split(&self) -> Split {
        match &self.kind {
            ShardKind::Tensor { tensor_shares } => Split::Tensor {
                shares: tensor_shares.clone().unwrap_or_else(|| vec![1; self.world_size]),
            },
            ShardKind::Pipeline => Split::Pipeline { layers: self.layers() },
            ShardKind::Cfg { .. } => Split::Cfg { layers: self.layers() },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub enum RunnerStatus {
    #[serde(rename = "RunnerIdle")]
    Idle,
    #[serde(rename = "RunnerConnecting")]
    Connecting,
    #[serde(rename = "RunnerConnected")]
    Connected,
    #[serde(rename = "RunnerLoading")]
    Loading {
        #[serde(default)]
        layers_loaded: usize,
        #[serde(default)]
        total_layers: usize,
    },
    #[serde(rename = "RunnerLoaded")]
    Loaded,
    #[serde(rename = "RunnerWarmingUp")]
    WarmingUp,
    #[serde(rename = "RunnerReady")]
    Ready { prefill_server_port: Option<u16> },
    #[serde(rename = "RunnerRunning")]
    Running,
    #[serde(rename = "RunnerShuttingDown")]
    ShuttingDown,
    #[serde(rename = "RunnerShutdown")]
    Shutdown,
    #[serde(rename = "RunnerFailed")]
    Failed {
        error_message: Option<String>,
        #[serde(default)]
        diagnostics: Vec<Diagnostic>,
        /// The failure would recur, so the runner is not started again.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        permanent: bool,
    },
}
union!(enum RunnerStatus);

impl RunnerStatus {
    pub fn failed(message: impl Into<String>, permanent: bool) -> Self {
        Self::Failed { error_message: Some(message.into()), diagnostics: Vec::new(), permanent }
    }

    /// Whether the runner takes requests.
    pub fn is_serving(&self) -> bool {
        matches!(self, Self::Ready { .. } | Self::Running)
    }
}

impl From<Phase> for RunnerStatus {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Connecting => Self::Connecting,
            Phase::Connected => Self::Connected,
            Phase::Loading { layers_loaded, total_layers } => {
                Self::Loading { layers_loaded, total_layers }
            }
            Phase::Loaded => Self::Loaded,
            Phase::WarmingUp => Self::WarmingUp,
            Phase::Ready => Self::Ready { prefill_server_port: None },
        }
    }
}

/// A known cause of a runner's death.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Diagnostic {
    pub message: String,
    /// The last lines of its standard error.
    #[serde(default)]
    pub evidence: Vec<String>,
    #[serde(skip_serializing)]
    pub kind: DiagnosticKind,
}
union!(struct Diagnostic);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiagnosticKind {
    #[serde(rename = "RunnerMetalGpuTimeout")]
    MetalGpuTimeout,
    #[serde(rename = "RunnerRingTransportError")]
    RingTransportError,
    #[serde(rename = "RunnerRingSocketReceivingError")]
    RingSocketReceivingError { error_number: i32, error_name: String, error_description: String },
}

/// Pairs instances that prefill with instances that decode.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceLink {
    pub link_id: LinkId,
    pub prefill_instances: Vec<InstanceId>,
    pub decode_instances: Vec<InstanceId>,
}

/// An instance that is wanted but has no placement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingInstance {
    pub model_id: ModelId,
    pub reason: String,
}
