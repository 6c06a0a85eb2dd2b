//! The nodes that could run a model: their budgets, their speeds and the routes between them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use exo_types::{Backend, InstanceId, InstanceMeta, NodeId, Sharding, State};

use super::Placer;
use super::links::{Route, Sink, rdma_interfaces};
use super::model::Model;

/// Of a larger cluster, the nodes with most memory are considered.
pub(super) const MAX_MEMBERS: usize = u128::BITS as usize;
/// Keeps the sum of all budgets within 64 bits.
const MAX_BUDGET: u64 = 1 << 56;

pub(super) struct Member<'a> {
    pub id: &'a NodeId,
    /// What the node reports as free, and the part of it that a new instance may take.
    pub free: u64,
    pub budget: u64,
    /// Bytes of weights a second.
    pub speed: f64,
    /// The part of the model that is on its disk.
    pub downloaded: f64,
    /// Whether it reaches at most one other node.
    pub is_leaf: bool,
}

/// Why a node of the cluster is no member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exclusion {
    NoReport,
    NoBackend,
    RdmaOff,
    TooManyNodes,
}

pub(super) struct Pool<'a> {
    pub state: &'a State,
    pub meta: InstanceMeta,
    /// Those that both the card and the transport allow, best first.
    pub backends: Vec<Backend>,
    /// By budget, largest first.
    pub members: Vec<Member<'a>>,
    pub excluded: Vec<(&'a NodeId, Exclusion)>,
    /// By sink, then source.
    routes: Vec<Vec<Option<Route>>>,
}

impl<'a> Pool<'a> {
    pub fn new(
        placer: &Placer<'a>,
        model: &Model,
        meta: InstanceMeta,
        replaced: Option<&InstanceId>,
    ) -> Self {
        let mut backends = match meta {
            InstanceMeta::MlxRing => vec![Backend::MlxMetal, Backend::MlxCuda, Backend::MlxCpu],
            InstanceMeta::MlxJaccl => vec![Backend::MlxMetal],
        };
        backends.retain(|backend| model.card.backends.contains(backend));
        let state = placer.state;
        let mut pool = Self {
            state,
            meta,
            backends,
            members: Vec::new(),
            excluded: Vec::new(),
            routes: Vec::new(),
        };
        for node in state.topology.nodes.iter().collect::<BTreeSet<_>>() {
            match pool.admit(node, model, placer.commitments(node, replaced)) {
                Ok(member) => pool.members.push(member),
                Err(exclusion) => pool.excluded.push((node, exclusion)),
            }
        }
        pool.members.sort_by_key(|member| Reverse(member.budget));
        let surplus = pool.members.split_off(pool.members.len().min(MAX_MEMBERS));
        pool.excluded.extend(surplus.iter().map(|member| (member.id, Exclusion::TooManyNodes)));
        let routes_to = |sink: &Member<'_>| {
            let sink = Sink::new(state, sink.id);
            pool.members.iter().map(|source| sink.best_route(source.id)).collect()
        };
        pool.routes = pool.members.iter().map(routes_to).collect();
        pool
    }

    fn admit(
        &self,
        id: &'a NodeId,
        model: &Model,
        (committed, pending): (u64, u64),
    ) -> Result<Member<'a>, Exclusion> {
        let state = self.state;
        let ram = state.node_memory.get(id).ok_or(Exclusion::NoReport)?.ram_available;
        let own = state.node_backends.get(id).map_or(&[][..], Vec::as_slice);
        let backend = self.backends.iter().find(|backend| own.contains(backend));
        let backend = *backend.ok_or(Exclusion::NoBackend)?;
        if self.meta == InstanceMeta::MlxJaccl && !state.has_rdma(id) {
            return Err(Exclusion::RdmaOff);
        }
        let compute = state.node_compute.get(id).copied().unwrap_or_default();
        let gpu = compute.gpu_available.filter(|_| backend == Backend::MlxCuda);
        let mut free = gpu.unwrap_or(ram).in_bytes;
        let mut budget = free.saturating_sub(pending).min(MAX_BUDGET);
        if let Some(working_set) = compute.working_set.filter(|_| backend == Backend::MlxMetal) {
            free = free.min(working_set.in_bytes);
            budget = budget.min(working_set.in_bytes.saturating_sub(committed));
        }
        let measured = compute.bytes_per_second.filter(|&speed| speed > 0);
        let download = state.download(id, &model.card.model_id);
        Ok(Member {
            id,
            free,
            budget,
            speed: measured.map_or_else(|| assumed_speed(backend), |speed| speed as f64),
            downloaded: download.map_or(0.0, |download| download.fraction()),
            is_leaf: state.topology.connections.get(id).is_none_or(|sinks| sinks.len() <= 1),
        })
    }

    pub fn id(&self, member: usize) -> &'a NodeId {
        self.members[member].id
    }

    pub fn index_of(&self, node: &NodeId) -> Option<usize> {
        self.members.iter().position(|member| member.id == node)
    }

    pub fn route(&self, source: usize, sink: usize) -> Option<Route> {
        self.routes[sink][source]
    }

    /// Whether two members can be neighbours, which takes a route each way.
    pub fn are_linked(&self, a: usize, b: usize, sharding: Sharding) -> bool {
        let is_jaccl = self.meta == InstanceMeta::MlxJaccl;
        // MLX's own sockets are IPv4 only.
        let needs_ipv4 = is_jaccl || sharding == Sharding::Tensor;
        let reaches = |source, sink| {
            let has_rdma =
                || rdma_interfaces(self.state, self.id(source), self.id(sink)).next().is_some();
            self.route(source, sink).is_some_and(|route| route.ip.is_ipv4() || !needs_ipv4)
                && (!is_jaccl || has_rdma())
        };
        a != b && reaches(a, b) && reaches(b, a)
    }
}

/// Typical memory bandwidths, for a node that has not measured its own.
fn assumed_speed(backend: Backend) -> f64 {
    match backend {
        Backend::MlxCuda | Backend::Vllm => 400e9,
        Backend::MlxMetal => 200e9,
        Backend::MlxCpu => 20e9,
    }
}
