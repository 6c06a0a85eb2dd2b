//! Checks an instance that a user wrote, or took from a preview that may have gone stale.

use std::mem::discriminant;
use std::net::SocketAddr;

use exo_types::{Instance, InstanceKind, InstanceMeta, NodeId, Rank, ShardKind, Sharding};

use super::label;
use super::links::{Sink, rdma_interfaces};
use super::model::{Model, Share};
use super::plan::Plan;
use super::pool::Pool;
use super::wiring::{self, Draws, are_neighbours};
use super::{PlacementError, Placer, Refusal, diffusion, error};

/// Lower ports need privileges.
const LOWEST_PORT: u16 = 1024;

fn invalid<T>(reason: impl std::fmt::Display) -> Result<T, PlacementError> {
    Err(Refusal::Invalid.because(format!("Invalid instance: {reason}.")))
}

impl Placer<'_> {
    /// Returns the instance ready to create, with its memory reserved. Its nodes, shares and ids
    /// are kept or refused. If its ports cannot be used, it is wired anew from `seed`.
    pub fn validate(&self, mut instance: Instance, seed: u64) -> Result<Instance, PlacementError> {
        let Some(card) = instance.card() else { return invalid("it has no shards") };
        let model = Model::new(card)?;
        let sharding = instance.sharding();
        model.check_split(sharding, instance.meta())?;
        self.check_ids(&instance)?;
        let has_new_order = unmirror(&mut instance);
        let ranks = instance.ranks();
        let shares = check_shards(&model, &instance, &ranks)?;

        let pool = Pool::new(self, &model, instance.meta(), None);
        let member = |rank: &Rank<'_>| {
            pool.index_of(rank.node).ok_or_else(|| error::unusable(&pool, rank.node))
        };
        let members = ranks.iter().map(member).collect::<Result<Vec<_>, _>>()?;
        let plan = Plan::with_shares(&model, &pool, &members, shares);
        check_memory(&model, &pool, &plan)?;
        check_links(&pool, &plan.ranks, sharding)?;
        let nodes: Vec<&NodeId> = ranks.iter().map(|rank| rank.node).collect();
        if nodes.len() > 1 && !has_new_order {
            check_addresses(&pool, &instance, &nodes)?;
        }
        if has_new_order || !self.can_use_ports(&instance, &nodes) {
            instance.kind = wiring::wire(&pool, &plan.ranks, &mut Draws::new(seed))?;
        }

        let context = plan.context(&model, &pool);
        for shard in instance.shard_assignments.runner_to_shard.values_mut() {
            shard.reserved_memory = Some(plan.reservation(&model, shard.device_rank, context));
        }
        Ok(instance)
    }

    fn check_ids(&self, instance: &Instance) -> Result<(), PlacementError> {
        let id = &instance.instance_id;
        if self.state.instances.contains_key(id) || self.state.waiting_instances.contains_key(id) {
            return invalid(format_args!("instance {id} already exists"));
        }
        let mut in_use = self.state.instances.values().flat_map(|other| other.runners());
        match in_use.find(|id| instance.shard_assignments.runner_to_shard.contains_key(*id)) {
            Some(runner) => invalid(format_args!("runner {runner} belongs to another instance")),
            None => Ok(()),
        }
    }

    /// Whether each rank has a free pair of ports, on which all that dial it agree.
    fn can_use_ports(&self, instance: &Instance, nodes: &[&NodeId]) -> bool {
        let ports = wiring::listening_ports(instance);
        let count = nodes.len();
        let is_jaccl = instance.meta() == InstanceMeta::MlxJaccl;
        if ports.len() != count + usize::from(is_jaccl) || (is_jaccl && count == 1) {
            return false;
        }
        let mut taken = wiring::taken_ports(self.state);
        let are_free = ports.iter().all(|&port| {
            (LOWEST_PORT..u16::MAX).contains(&port) && taken.insert(port) && taken.insert(port + 1)
        });
        let agrees = |(viewer, &node): (usize, &&NodeId)| {
            let hosts = &instance.hosts_by_node()[node];
            let mut dialled = (0..count).filter(|&rank| are_neighbours(viewer, rank, count));
            hosts.len() == count
                && dialled.all(|rank| hosts[rank].port == ports[rank])
                && coordinator(instance, node).is_none_or(|own| own.port() == ports[count])
        };
        are_free && nodes.iter().enumerate().all(agrees)
    }
}

/// exo 0.3 runs the second pipeline of a CFG split against the ring, and ours runs along it. Every
/// node keeps its blocks. True if the ranks were renumbered.
fn unmirror(instance: &mut Instance) -> bool {
    let mut has_changed = false;
    for shard in instance.shard_assignments.runner_to_shard.values_mut() {
        let (rank, half) = (shard.device_rank, shard.world_size / 2);
        if let ShardKind::Cfg { cfg_rank: 1, pipeline_rank, .. } = shard.kind
            && pipeline_rank < half
            && rank == shard.world_size - 1 - pipeline_rank
        {
            shard.device_rank = half + pipeline_rank;
            has_changed |= shard.device_rank != rank;
        }
    }
    has_changed
}

/// Returns each rank's share, if together they make up the model exactly once, or once in each
/// half of a CFG split.
fn check_shards(
    model: &Model,
    instance: &Instance,
    ranks: &[Rank<'_>],
) -> Result<Vec<Share>, PlacementError> {
    let count = ranks.len();
    if count != instance.nodes().count() || count != instance.runners().count() {
        return invalid("each node needs one runner, and each runner one shard");
    }
    if *instance.model_id() != model.card.model_id {
        return invalid("its model id is not that of its card");
    }
    let sharding = instance.sharding();
    let is_halved = matches!(ranks[0].shard.kind, ShardKind::Cfg { .. });
    if is_halved && (model.image.is_none() || !diffusion::can_halve(model, count)) {
        return invalid("a CFG split needs an image model with uses_cfg, and an even node count");
    }
    let mut shares = Vec::new();
    let mut next_layer = 0;
    for (index, Rank { shard, .. }) in ranks.iter().enumerate() {
        if shard.model_card != model.card || shard.n_layers != model.card.n_layers {
            return invalid("its shards disagree about the model");
        }
        if shard.device_rank != index || shard.world_size != count {
            return invalid(format_args!("its shards must be ranks 0 to {} of {count}", count - 1));
        }
        let (kind, first) = (&shard.kind, &ranks[0].shard.kind);
        if discriminant(kind) != discriminant(first) || !is_halved && kind != first {
            return invalid("its shards disagree about the kind of split or the shares");
        }
        if is_halved && *kind != diffusion::cfg_kind(index, count) {
            let (half, size) = (index / (count / 2), count / 2);
            let stage = index % size;
            return invalid(format_args!(
                "rank {index} must be stage {stage} of {size} in half {half} of 2"
            ));
        }
        if is_halved && index == count / 2 {
            if next_layer != model.card.n_layers {
                return invalid(format_args!("no rank of the first half holds layer {next_layer}"));
            }
            next_layer = 0;
        }
        let Some(share) = model.share_of(shard) else {
            let parts = error::parts(model, sharding);
            return invalid(format_args!("the share of rank {index} is not a legal one ({parts})"));
        };
        if sharding == Sharding::Pipeline && shard.start_layer != next_layer {
            return invalid(format_args!("rank {index} must start at layer {next_layer}"));
        }
        next_layer = shard.end_layer;
        shares.push(share);
    }
    if next_layer != model.card.n_layers {
        return invalid(format_args!("no rank holds layer {next_layer}"));
    }
    Ok(shares)
}

fn check_memory(model: &Model, pool: &Pool<'_>, plan: &Plan) -> Result<(), PlacementError> {
    let ranks = plan.ranks.iter().map(|&member| &pool.members[member]).zip(&plan.shares);
    let short: Vec<String> = ranks
        .filter(|(member, share)| model.need(share, model.least_context()) > member.budget)
        .map(|(member, share)| {
            let has = error::describe_member(pool, member);
            let needs = error::sums(model, share);
            format!("{has} and needs {needs}")
        })
        .collect();
    if short.is_empty() {
        return Ok(());
    }
    let id = &model.card.model_id;
    let short = short.join("; ");
    Err(Refusal::Memory.because(format!("Cannot place {id}: not enough memory. Node {short}.")))
}

fn check_links(pool: &Pool<'_>, ranks: &[usize], sharding: Sharding) -> Result<(), PlacementError> {
    let count = ranks.len();
    for (a, b) in (0..count).flat_map(|a| (0..a).map(move |b| (a, b))) {
        let must_link = pool.meta == InstanceMeta::MlxJaccl || are_neighbours(a, b, count);
        if must_link && !pool.are_linked(ranks[a], ranks[b], sharding) {
            let (a, b) = (pool.id(ranks[a]), pool.id(ranks[b]));
            let connected = error::connected(pool);
            let message = format!("Nodes {b} and {a} are not linked; ranks must be nodes that");
            return Err(Refusal::Network.because(format!("{message} {connected}.")));
        }
    }
    Ok(())
}

fn coordinator(instance: &Instance, node: &NodeId) -> Option<SocketAddr> {
    let InstanceKind::Jaccl { jaccl_coordinators, .. } = &instance.kind else { return None };
    jaccl_coordinators.get(node)?.parse().ok()
}

/// A runner is only ever sent to an address at which its node has reached that very peer.
fn check_addresses(
    pool: &Pool<'_>,
    instance: &Instance,
    nodes: &[&NodeId],
) -> Result<(), PlacementError> {
    let count = nodes.len();
    let needs_ipv4 = instance.sharding() == Sharding::Tensor;
    for (rank, &sink) in nodes.iter().enumerate() {
        let target = Sink::new(pool.state, sink);
        for (viewer, &source) in nodes.iter().enumerate() {
            let leads_there = |address: SocketAddr| {
                let ip = address.ip();
                let is_known = || target.routes(source).any(|route| route.ip == ip);
                (ip.is_ipv4() || !needs_ipv4)
                    && if viewer == rank { ip.is_unspecified() } else { is_known() }
            };
            let host = instance.hosts_by_node().get(source).and_then(|hosts| hosts.get(rank));
            if let Some(&host) = host
                && (viewer == rank || are_neighbours(viewer, rank, count))
                && !leads_there(host.into())
            {
                let (source, sink) = (label(pool.state, source), label(pool.state, sink));
                return invalid(format_args!("node {source} has no way to {sink} at {}", host.ip));
            }
            let InstanceKind::Jaccl { jaccl_devices, .. } = &instance.kind else { continue };
            if rank == 0 && !coordinator(instance, source).is_some_and(leads_there) {
                let source = label(pool.state, source);
                return invalid(format_args!("the coordinator of node {source} is not rank 0"));
            }
            let row = jaccl_devices.get(viewer).filter(|row| row.len() == count);
            let is_right = row.is_some_and(|row| match &row[rank] {
                Some(device) => rdma_interfaces(pool.state, source, sink).any(|own| own == device),
                None => viewer == rank,
            });
            if !is_right || jaccl_devices.len() != count {
                return invalid(format_args!(
                    "JACCL device [{viewer}][{rank}] is wrong or missing"
                ));
            }
        }
    }
    Ok(())
}
