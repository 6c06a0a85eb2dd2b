//! How much room the cluster has, and where an intent fits in it.
//!
//! A node's room is what is available now plus what its runners hold. Each instance then takes
//! its whole reservation from that, so the sums are right while it loads, after it has loaded,
//! and on the supposition that it is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_types::{
    Instance, InstanceId, InstanceMeta, Memory, ModelCard, NodeId, PlaceInstance, Sharding, State,
};

use crate::intent::Intent;
use crate::placement::{self, Placement, PlacementError, Placer, Preview, Request};
use crate::replica::Replica;
use crate::telemetry::Telemetry;

/// What a runner's process takes before it holds any of the model.
const RUNNER_OVERHEAD_BYTES: u64 = 128 << 20;

/// What to place.
#[derive(Clone, Copy)]
pub enum PlacementGoal<'a> {
    /// The intent to the letter.
    Exact(&'a Intent),
    /// The intent, or else the nearest thing that runs the model.
    Nearest(&'a Intent),
    /// The caller's own placement.
    Layout(&'a Instance),
}

pub struct Capacity {
    state: State,
    on_demand: BTreeSet<InstanceId>,
}

impl Capacity {
    /// Only the nodes whose telemetry is given can be used.
    pub(crate) fn new<'a>(
        replica: &Replica,
        telemetry: impl Iterator<Item = (&'a NodeId, &'a Telemetry)>,
    ) -> Self {
        let mut state = replica.state.clone();
        for (node, telemetry) in telemetry.filter(|(node, _)| replica.state.topology.contains(node))
        {
            let mut room = telemetry.clone();
            room.memory.ram_available = sum(room.memory.ram_available, room.held);
            room.compute.gpu_available =
                room.compute.gpu_available.map(|it| sum(it, room.gpu_held));
            room.lay_over(node, &mut state);
        }
        for node in &replica.state.topology.nodes {
            if !state.node_memory.contains_key(node) {
                state.topology.remove_node(node);
            }
        }
        let on_demand = replica.intents.iter().filter(|(_, intent)| intent.on_demand);
        Self { state, on_demand: on_demand.map(|(id, _)| id.clone()).collect() }
    }

    /// Where the goal would go if the instances in `gone` were. One that is being placed again
    /// never stands in its own way.
    pub(crate) fn place_without(
        &self,
        goal: PlacementGoal<'_>,
        gone: &[InstanceId],
        seed: u64,
    ) -> Result<Instance, PlacementError> {
        let own = match goal {
            PlacementGoal::Exact(intent) | PlacementGoal::Nearest(intent) => &intent.instance_id,
            PlacementGoal::Layout(instance) => &instance.instance_id,
        };
        let mut state = self.state.clone();
        state.instances.retain(|id, _| !gone.contains(id));
        let placer = Placer::with_reserved(&state, reserved(&state, Some(own)));
        let place = |request: Request| placer.place(&request).map(|placed| placed.instance);
        match goal {
            PlacementGoal::Layout(instance) => placer.validate(instance.clone(), seed),
            PlacementGoal::Exact(intent) => place(request(intent, seed)),
            PlacementGoal::Nearest(intent) => place(request(intent, seed)).or_else(|_| {
                let anywhere = Request {
                    required_nodes: BTreeSet::new(),
                    relax_min_nodes: true,
                    ..request(intent, seed)
                };
                let mut ring_pipeline = anywhere.clone();
                ring_pipeline.command.sharding = Sharding::Pipeline;
                ring_pipeline.command.instance_meta = InstanceMeta::MlxRing;
                place(anywhere).or_else(|error| place(ring_pipeline).map_err(|_| error))
            }),
        }
    }

    /// What the master would choose, counting on models loaded on demand to give way.
    pub fn place(&self, goal: PlacementGoal<'_>, seed: u64) -> Result<Instance, PlacementError> {
        let evictable: Vec<_> = self.on_demand.iter().cloned().collect();
        self.place_without(goal, &[], seed).or_else(|_| self.place_without(goal, &evictable, seed))
    }

    /// Counts on models loaded on demand to give way.
    pub fn previews(
        &self,
        card: &Arc<ModelCard>,
        on: &BTreeSet<NodeId>,
        seed: u64,
    ) -> Vec<Preview> {
        let state = self.without_on_demand();
        Placer::with_reserved(&state, reserved(&state, None)).previews(card, on, seed)
    }

    /// Where each intent would go if it were the next one, on the same terms as `previews`.
    pub fn each_alone(&self, intents: &[Intent]) -> Vec<Result<Placement, PlacementError>> {
        let state = self.without_on_demand();
        let placer = Placer::with_reserved(&state, reserved(&state, None));
        intents.iter().map(|intent| placer.place(&request(intent, 0))).collect()
    }

    fn without_on_demand(&self) -> State {
        let mut state = self.state.clone();
        state.instances.retain(|id, _| !self.on_demand.contains(id));
        state
    }

    /// What a rank may use: its reservation, and half of what is spare on its node, which leaves
    /// room for long contexts without shutting out the next model.
    pub fn budget(&self, instance: &Instance, node: &NodeId) -> Option<u64> {
        let own = *placement::needs(instance).get(node)?;
        let compute = self.state.node_compute.get(node).copied().unwrap_or_default();
        let ram = self.state.node_memory.get(node).map(|memory| memory.ram_available);
        let room = compute.gpu_available.or(ram).unwrap_or_default();
        let room = compute.working_set.map_or(room, |limit| room.min(limit));
        let reserved = reserved(&self.state, None).get(node).copied().unwrap_or(0);
        let spare = room.in_bytes.saturating_sub(reserved).saturating_sub(RUNNER_OVERHEAD_BYTES);
        Some(own.saturating_add(spare / 2))
    }
}

fn reserved(state: &State, except: Option<&InstanceId>) -> BTreeMap<NodeId, u64> {
    let given_up =
        |instance: &Instance| crate::failure(state, instance).is_some_and(|it| it.permanent);
    let live = state.instances.iter().filter(|(id, it)| Some(*id) != except && !given_up(it));
    let mut reserved = BTreeMap::new();
    for (node, bytes) in live.flat_map(|(_, instance)| placement::needs(instance)) {
        let total: &mut u64 = reserved.entry(node).or_default();
        *total = total.saturating_add(bytes);
    }
    reserved
}

fn sum(first: Memory, second: Memory) -> Memory {
    first.in_bytes.saturating_add(second.in_bytes).into()
}

fn request(intent: &Intent, seed: u64) -> Request {
    let Intent { card, sharding, instance_meta, min_nodes, instance_id, nodes, .. } =
        intent.clone();
    let command = PlaceInstance { model_card: card, sharding, instance_meta, min_nodes };
    Request {
        required_nodes: nodes.into_iter().collect(),
        ..Request::new(command, instance_id, seed)
    }
}
