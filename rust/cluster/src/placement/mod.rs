//! Chooses the nodes for a model and each one's share of it. `docs/placement.md` has the rules.
//!
//! A pure function of the state, the request and the request's seed.

mod balance;
mod diffusion;
mod drafters;
mod error;
mod links;
mod model;
mod plan;
mod pool;
mod search;
mod speed;
mod validate;
mod wiring;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_types::{
    Instance, InstanceId, InstanceMeta, ModelCard, ModelId, NodeId, PlaceInstance, RunnerStatus,
    Shard, ShardAssignments, Sharding, State,
};
use serde::Serialize;

use balance::balanced;
pub use drafters::draft_model_profile;
pub(crate) use error::label;
pub use error::{PlacementError, Refusal};
use model::{Model, ROOMY_CONTEXT};
use plan::Plan;
use pool::Pool;
use search::Search;
use wiring::Draws;

#[derive(Clone, Debug)]
pub struct Request {
    pub command: PlaceInstance,
    pub required_nodes: BTreeSet<NodeId>,
    /// May be that of an instance in the state, whose placement this one is to replace.
    pub instance_id: InstanceId,
    /// Decides runner ids and ports, so it should differ between calls.
    pub seed: u64,
    /// If `min_nodes` cannot be met, settle for the most nodes that work.
    pub relax_min_nodes: bool,
}

impl Request {
    pub fn new(command: PlaceInstance, instance_id: InstanceId, seed: u64) -> Self {
        let required_nodes = BTreeSet::new();
        Self { command, required_nodes, instance_id, seed, relax_min_nodes: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub instance: Instance,
    /// Predicted for one reply at a time, with any drafter. 0 for an image model, as is the next.
    pub tokens_per_second: f64,
    /// The longest conversation for which every rank has room now.
    pub context_tokens: u32,
    /// Predicted for an image model's steps, at the default size and quality.
    pub seconds_per_image: Option<f64>,
    /// Bytes, as [`needs`] gives them.
    pub memory_by_node: BTreeMap<NodeId, u64>,
}

impl Placement {
    /// Tokens a second and the longest context, unless the model makes images.
    pub fn text_figures(&self) -> (Option<f64>, Option<u32>) {
        let is_of_text = self.instance.card().is_some_and(|card| !card.makes_images());
        is_of_text.then_some((self.tokens_per_second, self.context_tokens)).unzip()
    }
}

/// An entry of `/instance/previews`: a placement, or the reason for having none.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Preview {
    pub model_id: ModelId,
    pub sharding: Sharding,
    pub instance_meta: InstanceMeta,
    #[serde(serialize_with = "serialize_camel")]
    pub instance: Option<Instance>,
    /// Bytes of weights.
    pub memory_delta_by_node: Option<BTreeMap<NodeId, u64>>,
    pub error: Option<String>,
    pub tokens_per_second: Option<f64>,
    pub context_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_per_image: Option<f64>,
}

fn serialize_camel<S: serde::Serializer>(
    instance: &Option<Instance>,
    out: S,
) -> Result<S::Ok, S::Error> {
    exo_types::json::Camel(instance).serialize(out)
}

/// The bytes that each node sets aside for an instance: weights, scratch and cache.
pub fn needs(instance: &Instance) -> BTreeMap<NodeId, u64> {
    instance.ranks().iter().map(|rank| (rank.node.clone(), need(rank.shard))).collect()
}

fn need(shard: &Shard) -> u64 {
    let estimate = || {
        let model = Model::new(&shard.model_card).ok()?;
        Some(model.need(&model.share_of(shard)?, model.context_up_to(ROOMY_CONTEXT)))
    };
    let reserved = shard.reserved_memory.map(|memory| memory.in_bytes);
    reserved.or_else(estimate).unwrap_or(shard.model_card.storage_size.in_bytes)
}

/// What keeps a model off a node, apart from memory and links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Excluded,
    /// The node can store this many bytes of the model, which is less than all.
    Disk(u64),
}

/// Places models on one state of the cluster.
pub struct Placer<'a> {
    state: &'a State,
    /// Unset means the needs of the instances that have yet to load.
    reserved: Option<BTreeMap<NodeId, u64>>,
    limits: BTreeMap<NodeId, Limit>,
}

impl<'a> Placer<'a> {
    /// Sets aside the memory that instances will take and that the nodes still report as free.
    pub fn new(state: &'a State) -> Self {
        Self { state, reserved: None, limits: BTreeMap::new() }
    }

    /// Sets aside these bytes instead, for a caller that knows what each runner holds.
    pub fn with_reserved(state: &'a State, reserved: BTreeMap<NodeId, u64>) -> Self {
        Self { state, reserved: Some(reserved), limits: BTreeMap::new() }
    }

    /// The same placer, for a model that has these limits.
    pub(crate) fn within(&self, limits: BTreeMap<NodeId, Limit>) -> Self {
        Self { state: self.state, reserved: self.reserved.clone(), limits }
    }

    pub fn place(&self, request: &Request) -> Result<Placement, PlacementError> {
        let PlaceInstance { model_card, sharding, instance_meta, min_nodes } = &request.command;
        if *min_nodes == 0 {
            return Err(Refusal::Invalid.because("min_nodes must be at least 1"));
        }
        let model = Model::new(model_card)?;
        model.check_split(*sharding, *instance_meta)?;
        let pool = Pool::new(self, &model, *instance_meta, Some(&request.instance_id));
        let search = Search::new(&model, &pool, *sharding, &request.required_nodes)?;
        let mut plan = search.best_from(*min_nodes);
        let mut fewest = *min_nodes;
        if plan.is_none() && request.relax_min_nodes {
            fewest = 1;
            let sizes = 1..=(min_nodes - 1).min(pool.members.len());
            plan = sizes.rev().find_map(|size| search.best_of_size(size));
        }
        let plan = balanced(&model, &pool, plan.ok_or_else(|| error::explain(&search, fewest))?);
        self.build(&search, &plan, request.instance_id.clone(), &mut Draws::new(request.seed))
    }

    /// For each sharding and transport, the best placement at each node count that has one, and
    /// the reason why there is none on more nodes.
    pub fn previews(
        &self,
        card: &Arc<ModelCard>,
        required_nodes: &BTreeSet<NodeId>,
        seed: u64,
    ) -> Vec<Preview> {
        let mut previews = Vec::new();
        if self.state.topology.nodes.is_empty() {
            return previews;
        }
        let mut draws = Draws::new(seed);
        for sharding in [Sharding::Pipeline, Sharding::Tensor] {
            for instance_meta in [InstanceMeta::MlxRing, InstanceMeta::MlxJaccl] {
                let blank = Preview {
                    model_id: card.model_id.clone(),
                    sharding,
                    instance_meta,
                    instance: None,
                    memory_delta_by_node: None,
                    error: None,
                    tokens_per_second: None,
                    context_tokens: None,
                    seconds_per_image: None,
                };
                let outcome = self.preview(card, required_nodes, &blank, &mut draws, &mut previews);
                if let Err(error) = outcome {
                    previews.push(Preview { error: Some(error.to_string()), ..blank });
                }
            }
        }
        previews
    }

    fn preview(
        &self,
        card: &Arc<ModelCard>,
        required_nodes: &BTreeSet<NodeId>,
        blank: &Preview,
        draws: &mut Draws,
        previews: &mut Vec<Preview>,
    ) -> Result<(), PlacementError> {
        let model = Model::new(card)?;
        model.check_split(blank.sharding, blank.instance_meta)?;
        let pool = Pool::new(self, &model, blank.instance_meta, None);
        let search = Search::new(&model, &pool, blank.sharding, required_nodes)?;
        let mut largest = 0;
        for plan in (1..=pool.members.len()).filter_map(|size| search.best_of_size(size)) {
            let plan = balanced(&model, &pool, plan);
            largest = plan.ranks.len();
            let id = InstanceId::from_random(draws.wide());
            let placement = self.build(&search, &plan, id, draws)?;
            let weights = plan.ranks.iter().zip(&plan.shares);
            let weights = weights.map(|(&i, share)| (pool.id(i).clone(), model.weights(share)));
            let (tokens_per_second, context_tokens) = placement.text_figures();
            previews.push(Preview {
                instance: Some(placement.instance),
                memory_delta_by_node: Some(weights.collect()),
                tokens_per_second,
                context_tokens,
                seconds_per_image: placement.seconds_per_image,
                ..blank.clone()
            });
        }
        if largest < self.state.topology.nodes.len() {
            return Err(error::explain(&search, largest + 1));
        }
        Ok(())
    }

    fn build(
        &self,
        Search { model, pool, .. }: &Search<'_>,
        plan: &Plan,
        instance_id: InstanceId,
        draws: &mut Draws,
    ) -> Result<Placement, PlacementError> {
        let context_tokens = plan.context(model, pool);
        let mut assignments = ShardAssignments {
            model_id: model.card.model_id.clone(),
            runner_to_shard: BTreeMap::new(),
            node_to_runner: BTreeMap::new(),
        };
        for (rank, &member) in plan.ranks.iter().enumerate() {
            let runner = exo_types::RunnerId::from_random(draws.wide());
            let mut shard = model.shard(&plan.shares, rank);
            shard.reserved_memory = Some(plan.reservation(model, rank, context_tokens));
            assignments.node_to_runner.insert(pool.id(member).clone(), runner.clone());
            assignments.runner_to_shard.insert(runner, shard);
        }
        let kind = wiring::wire(pool, &plan.ranks, draws)?;
        let instance = Instance { instance_id, shard_assignments: assignments, kind };
        // Without a profile, the steps and even the width may be unknown.
        let knows_steps = model.image.is_some_and(|image| image.steps > 0);
        let context_tokens = context_tokens.min(model.card.context_limit.unwrap_or(u32::MAX));
        Ok(Placement {
            tokens_per_second: if model.image.is_some() { 0.0 } else { plan.speed },
            context_tokens: if model.image.is_some() { 0 } else { context_tokens },
            seconds_per_image: knows_steps.then(|| 1.0 / plan.speed),
            memory_by_node: needs(&instance),
            instance,
        })
    }

    /// What the instances on a node, other than `replaced`, will take in all, and how much of
    /// that the node still reports as free.
    fn commitments(&self, node: &NodeId, replaced: Option<&InstanceId>) -> (u64, u64) {
        let others = self.state.instances.values();
        let others = others.filter(|instance| Some(&instance.instance_id) != replaced);
        let (mut total, mut pending) = (0_u64, 0_u64);
        for rank in others.filter_map(|instance| instance.rank_on(node)) {
            let bytes = need(rank.shard);
            let still_to_load = match self.state.runners.get(rank.runner) {
                Some(RunnerStatus::Failed { permanent: true, .. }) => continue,
                Some(&RunnerStatus::Loading { layers_loaded, total_layers }) => {
                    let layer_bytes = bytes / total_layers.max(1) as u64;
                    bytes - layer_bytes * layers_loaded.min(total_layers) as u64
                }
                Some(RunnerStatus::Loaded | RunnerStatus::WarmingUp) => 0,
                Some(status) if status.is_serving() => 0,
                _ => bytes,
            };
            total = total.saturating_add(bytes);
            pending = pending.saturating_add(still_to_load);
        }
        let given = self.reserved.as_ref().map(|bytes| bytes.get(node).copied().unwrap_or(0));
        (total.max(given.unwrap_or(0)), given.unwrap_or(pending))
    }
}

#[cfg(test)]
mod tests;
