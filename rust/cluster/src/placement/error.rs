//! Why a model cannot be placed, in words that say what to change.

use exo_types::{InstanceMeta, Memory, NodeId, NodeNames, Sharding, State};

use super::diffusion;
use super::links::note_on_failed;
use super::model::{Model, Share};
use super::pool::{Exclusion, MAX_MEMBERS, Member, Pool};
use super::search::Search;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct PlacementError {
    pub refusal: Refusal,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The request, card or instance contradicts itself or the state.
    Invalid,
    /// The model cannot be run or split like that on any cluster.
    Unsupported,
    /// Too few nodes are present, have reported, or have a suitable back end.
    Nodes,
    /// The nodes are not connected as the transport needs.
    Network,
    Memory,
}

impl Refusal {
    pub(crate) fn because(self, message: impl Into<String>) -> PlacementError {
        PlacementError { refusal: self, message: message.into() }
    }
}

impl PlacementError {
    pub(crate) fn add_sentence(&mut self, sentence: &str) {
        self.message += &format!(" {}.", sentence.trim_end_matches('.'));
    }

    /// Whether the same request would fail whatever nodes join or memory is freed.
    pub fn is_permanent(&self) -> bool {
        matches!(self.refusal, Refusal::Invalid | Refusal::Unsupported)
    }
}

/// The first obstacle to a placement on `fewest` nodes or more, given that there is none.
pub(super) fn explain(search: &Search<'_>, fewest: usize) -> PlacementError {
    let &Search { model, pool, sharding, .. } = search;
    let fewest = fewest.max(search.required_count());
    let usable = pool.members.len();
    let sizes = || (fewest..=usable).filter(|&size| model.can_split(sharding, size));
    let most_parts = match sharding {
        Sharding::Pipeline => model.bounds.len() - 1,
        Sharding::Tensor => model.card.hidden_size as usize,
    };
    let can_ever_split =
        (fewest..=most_parts.min(MAX_MEMBERS)).any(|size| model.can_split(sharding, size));
    let (refusal, obstacle) = if pool.backends.is_empty() {
        let meta = pool.meta;
        (Refusal::Unsupported, format!("its card lists no backend that {meta:?} can use"))
    } else if usable < fewest {
        let obstacle = format!("it needs {} and the cluster has {usable} usable", nodes(fewest));
        (Refusal::Nodes, obstacle)
    } else if sizes().next().is_none() {
        let refusal = if can_ever_split { Refusal::Nodes } else { Refusal::Unsupported };
        (refusal, format!("it cannot be split over {}: {}", nodes(fewest), parts(model, sharding)))
    } else {
        match sizes().rev().find(|&size| search.has_ring(size)) {
            None => (Refusal::Network, format!("no {} {}", nodes(fewest), connected(pool))),
            Some(largest) => (Refusal::Memory, shortage(search, largest)),
        }
    };
    let members = pool.members.iter().map(|member| describe_member(pool, member));
    let others = pool.excluded.iter().map(|&(node, why)| describe_excluded(pool, node, why));
    let lines: Vec<String> = members.chain(others).collect();
    let listing = if lines.is_empty() { "none".to_owned() } else { lines.join("; ") };
    refusal.because(format!("Cannot place {}: {obstacle}. Nodes: {listing}.", model.card.model_id))
}

/// For a node that was asked for by name and is not in the pool.
pub(super) fn unusable(pool: &Pool<'_>, node: &NodeId) -> PlacementError {
    Refusal::Nodes.because(match pool.excluded.iter().find(|(other, _)| *other == node) {
        Some(&(_, why)) => format!("Node {}.", describe_excluded(pool, node, why)),
        None => format!("Node {node} is not in the cluster."),
    })
}

fn shortage(search: &Search<'_>, largest_ring: usize) -> String {
    let &Search { model, pool, sharding, .. } = search;
    let total = Memory::from(pool.members.iter().map(|member| member.budget).sum::<u64>());
    let sums = sums(model, &model.whole());
    let limit = if !model.can_split(sharding, largest_ring + 1) {
        format!(", but {}", parts(model, sharding))
    } else if largest_ring == 1 && pool.members.len() > 1 {
        format!(", but no 2 nodes {}", connected(pool))
    } else if largest_ring < pool.members.len() {
        format!(", but at most {} {}", nodes(largest_ring), connected(pool))
    } else if total.in_bytes >= model.need(&model.whole(), model.least_context()) {
        match model.image {
            Some(_) => {
                ", but no division into whole blocks fits every node. Each needs scratch of \
                        its own, and a CPU twice as much"
                    .to_owned()
            }
            None => ", but no division into whole layers or heads fits every node".to_owned(),
        }
    } else {
        String::new()
    };
    format!("not enough memory. It needs {sums}; {total} is available in all{limit}")
}

pub(super) fn sums(model: &Model, share: &Share) -> String {
    if let Some((stage, image)) = model.stage(share) {
        return diffusion::sums(model, image, stage);
    }
    let context = model.least_context();
    let weights = Memory::from(model.weights(share));
    if context == 0 {
        return format!("{weights} for weights alone");
    }
    let cache = Memory::from(model.cache(share, context));
    let scratch = Memory::from(model.scratch(context));
    let total = Memory::from(model.need(share, context));
    format!(
        "{total} ({weights} weights + {cache} KV cache for {context} tokens + {scratch} scratch)"
    )
}

pub(super) fn parts(model: &Model, sharding: Sharding) -> String {
    let layers = model.card.n_layers;
    let stages = model.bounds.len() - 1;
    match (sharding, model.profile.tensor_units) {
        (Sharding::Pipeline, _) => {
            format!("a pipeline can spread its {layers} layers over at most {}", nodes(stages))
        }
        (Sharding::Tensor, 1) if model.card.profile.is_none() => {
            format!("the node count must divide its hidden size, {}", model.card.hidden_size)
        }
        (Sharding::Tensor, heads) => format!("each tensor rank needs one of its {heads} KV heads"),
    }
}

pub(super) fn connected(pool: &Pool<'_>) -> String {
    let unaddressed = pool.members.iter().flat_map(|member| {
        let ports = pool.state.unaddressed_rdma_ports(member.id);
        ports.into_iter().map(|port| format!("{port} of {}", label(pool.state, member.id)))
    });
    let how: String = match (pool.meta, unaddressed.collect::<Vec<_>>().join(", ")) {
        (InstanceMeta::MlxRing, _) => "are connected both ways in a ring".into(),
        (InstanceMeta::MlxJaccl, ports) if ports.is_empty() => {
            "are connected all-to-all by both RDMA and IPv4".into()
        }
        (InstanceMeta::MlxJaccl, ports) => format!(
            "are connected all-to-all by RDMA, which needs an IPv4 address on {ports} (`exo \
             doctor` there says how)"
        ),
    };
    how + &note_on_failed(pool.state)
}

fn nodes(count: usize) -> String {
    format!("{count} node{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn label(state: &State, node: &NodeId) -> String {
    NodeNames::in_state(state).of(node)
}

pub(super) fn describe_member(pool: &Pool<'_>, member: &Member<'_>) -> String {
    let text =
        format!("{} has {} available", label(pool.state, member.id), Memory::from(member.budget));
    match member.free - member.budget {
        0 => text,
        held => {
            let (free, held) = (Memory::from(member.free), Memory::from(held));
            format!("{text} ({free} less {held} for other instances)")
        }
    }
}

fn describe_excluded(pool: &Pool<'_>, node: &NodeId, why: Exclusion) -> String {
    let label = label(pool.state, node);
    let has_none = pool.state.node_backends.get(node).is_none_or(Vec::is_empty);
    match why {
        Exclusion::NoReport => format!("{label} has not reported its memory yet"),
        Exclusion::NoBackend if has_none => {
            format!("{label} has no backend (`uv sync --extra mlx` installs one)")
        }
        Exclusion::NoBackend => format!("{label} has no backend among {:?}", pool.backends),
        Exclusion::RdmaOff => format!("{label} does not have RDMA enabled (see `rdma_ctl`)"),
        Exclusion::Files => format!("{label} is left out"),
        Exclusion::TooManyNodes => format!("{label} is not among the {MAX_MEMBERS} largest"),
    }
}
