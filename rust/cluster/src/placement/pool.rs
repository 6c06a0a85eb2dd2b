//! The nodes that could run a model: their budgets, their speeds and the routes between them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use exo_types::{
    Backend, DraftModelProfile, InstanceId, InstanceMeta, NodeCompute, NodeId, NodeIdentity,
    Sharding, State,
};

use super::links::{Route, Sink, rdma_interfaces};
use super::model::Model;
use super::speed::Rates;
use super::{Limit, Placer};

/// Of a larger cluster, the nodes with most memory are considered.
pub(super) const MAX_MEMBERS: usize = u128::BITS as usize;
/// Keeps the sum of all budgets within 64 bits.
const MAX_BUDGET: u64 = 1 << 56;
/// Other work on a machine can slow its measurement by this factor, so machines of one model and
/// chip, on as many threads, share the best figure within it.
const MEASUREMENT_NOISE: u64 = 3;

pub(super) struct Member<'a> {
    pub id: &'a NodeId,
    pub backend: Backend,
    /// What the node reports as free, and the part of it that a new instance may take.
    pub free: u64,
    pub budget: u64,
    /// The most of the model that its disk can store, if that is less than all.
    pub disk_bytes: Option<u64>,
    pub rates: Rates,
    /// Otherwise its rates are assumed.
    pub is_measured: bool,
    pub speculates: bool,
    pub draft_model: Option<DraftModelProfile>,
    /// The part of the model that is on its disk.
    pub downloaded: f64,
    /// Whether it reaches at most one other node.
    pub is_leaf: bool,
}

impl Member<'_> {
    pub fn can_store(&self, bytes: u64) -> bool {
        self.disk_bytes.is_none_or(|room| bytes <= room)
    }
}

/// Why a node of the cluster is no member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exclusion {
    NoReport,
    NoBackend,
    RdmaOff,
    /// The caller leaves it out, and says why.
    Files,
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
            match pool.admit(node, model, placer, replaced) {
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
        placer: &Placer<'_>,
        replaced: Option<&InstanceId>,
    ) -> Result<Member<'a>, Exclusion> {
        let state = self.state;
        let ram = state.node_memory.get(id).ok_or(Exclusion::NoReport)?.ram_available;
        let backend = self.backend_of(id).ok_or(Exclusion::NoBackend)?;
        if self.meta == InstanceMeta::MlxJaccl && !state.has_rdma(id) {
            return Err(Exclusion::RdmaOff);
        }
        let disk_bytes = match placer.limits.get(id) {
            Some(Limit::Excluded) => return Err(Exclusion::Files),
            Some(&Limit::Disk(bytes)) => Some(bytes),
            None => None,
        };
        let (committed, pending) = placer.commitments(id, replaced);
        let compute = state.node_compute.get(id).copied().unwrap_or_default();
        let gpu = compute.gpu_available.filter(|_| backend == Backend::MlxCuda);
        let mut free = gpu.unwrap_or(ram).in_bytes;
        let mut budget = free.saturating_sub(pending).min(MAX_BUDGET);
        if let Some(working_set) = compute.working_set.filter(|_| backend == Backend::MlxMetal) {
            free = free.min(working_set.in_bytes);
            budget = budget.min(working_set.in_bytes.saturating_sub(committed));
        }
        // An adapter is small beside its base.
        let download = state.download(id, model.card.weights_id());
        Ok(Member {
            id,
            backend,
            free,
            budget,
            disk_bytes,
            rates: self.rates_of(id, backend),
            is_measured: compute.bytes_per_second.is_some_and(|speed| speed > 0),
            speculates: !compute.no_speculation,
            draft_model: compute.draft_model,
            downloaded: download.map_or(0.0, |download| download.fraction()),
            is_leaf: state.topology.connections.get(id).is_none_or(|sinks| sinks.len() <= 1),
        })
    }

    fn backend_of(&self, node: &NodeId) -> Option<Backend> {
        let own = self.state.node_backends.get(node)?;
        self.backends.iter().copied().find(|backend| own.contains(backend))
    }

    fn rates_of(&self, node: &NodeId, backend: Backend) -> Rates {
        let bytes = self.figure_of(node, backend, |compute| compute.bytes_per_second);
        let bytes = bytes.unwrap_or(assumed_speed(backend));
        let multiply_adds = self.figure_of(node, backend, |it| it.multiply_adds_per_second);
        // A Mac whose chip is not in the table times its CPU, which says nothing of any GPU.
        let multiply_adds = multiply_adds.filter(|_| backend == Backend::MlxCpu);
        let multiply_adds = multiply_adds.unwrap_or(bytes * multiply_adds_per_byte(backend));
        Rates { bytes, multiply_adds }
    }

    /// A node that has not been measured is taken to be like its twins, or else like the slowest
    /// with its back end. A typical figure beside measured ones would set equal machines apart.
    fn figure_of(
        &self,
        node: &NodeId,
        backend: Backend,
        figure: fn(&NodeCompute) -> Option<u64>,
    ) -> Option<f64> {
        let state = self.state;
        let measured = |node: &NodeId| figure(state.node_compute.get(node)?).filter(|&it| it > 0);
        let alike = state.topology.nodes.iter().filter(|it| self.backend_of(it) == Some(backend));
        let twins = alike.clone().filter(|other| are_twins(state, node, other));
        let own = measured(node)
            .or_else(|| twins.clone().filter_map(measured).min())
            .or_else(|| alike.filter_map(measured).min())?;
        let plausible = |&speed: &u64| speed / MEASUREMENT_NOISE <= own;
        Some(twins.filter_map(measured).filter(plausible).fold(own, u64::max) as f64)
    }

    pub fn select(&self, members: &[usize]) -> Vec<&Member<'a>> {
        members.iter().map(|&member| &self.members[member]).collect()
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

fn are_twins(state: &State, a: &NodeId, b: &NodeId) -> bool {
    let hardware = |node| {
        let identity = state.node_identities.get(node)?;
        let is_known = identity.chip_id != NodeIdentity::default().chip_id;
        is_known.then_some((&identity.model_id, &identity.chip_id))
    };
    // A node says how many it has only once it is measured.
    let threads = |node| state.node_compute.get(node).and_then(|compute| compute.threads);
    let threads_differ = threads(a).zip(threads(b)).is_some_and(|(a, b)| a != b);
    hardware(a).is_some() && hardware(a) == hardware(b) && !threads_differ
}

/// Typical memory bandwidths, for a back end that no node has measured.
fn assumed_speed(backend: Backend) -> f64 {
    match backend {
        Backend::MlxCuda | Backend::Vllm => 400e9,
        Backend::MlxMetal => 200e9,
        Backend::MlxCpu => 20e9,
    }
}

/// A typical ratio of arithmetic to memory bandwidth, since nodes measure no GPU's arithmetic.
fn multiply_adds_per_byte(backend: Backend) -> f64 {
    match backend {
        Backend::MlxCuda | Backend::Vllm => 50.0,
        Backend::MlxMetal => 10.0,
        Backend::MlxCpu => 5.0,
    }
}
