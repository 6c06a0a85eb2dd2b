//! How much room the cluster has, and where an intent fits in it.
//!
//! A node's room is what is available now plus what its runners hold. Each instance then takes
//! its whole reservation from that, so the sums are right while it loads, after it has loaded,
//! and on the supposition that it is gone.

mod remedies;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_types::runner::PROCESS_BYTES;
use exo_types::{
    Instance, InstanceId, InstanceMeta, Memory, ModelCard, NodeId, NodeNames, PlaceInstance,
    RunnerId, Sharding, State,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::files::{Candidates, Files, NodeAccess};
use crate::intent::Intent;
use crate::placement::{self, Placement, PlacementError, Placer, Preview, Request};
use crate::replica::Replica;
use crate::telemetry::Telemetry;

/// What to place.
#[derive(Clone, Copy)]
pub enum PlacementGoal<'a> {
    /// The intent to the letter.
    Exact(&'a Intent),
    /// The intent, or else the nearest thing that runs the model.
    Nearest(&'a Intent),
    /// The caller's own placement.
    Layout(&'a Instance),
    /// These nodes and shares with new runners, in place of the instance's present ones.
    Again(&'a Instance),
}

impl<'a> PlacementGoal<'a> {
    pub(crate) fn instance_id(self) -> &'a InstanceId {
        match self {
            Self::Exact(intent) | Self::Nearest(intent) => &intent.instance_id,
            Self::Layout(instance) | Self::Again(instance) => &instance.instance_id,
        }
    }

    /// Unset for a layout that has no shards.
    fn card(self) -> Option<&'a Arc<ModelCard>> {
        match self {
            Self::Exact(intent) | Self::Nearest(intent) => Some(&intent.card),
            Self::Layout(instance) | Self::Again(instance) => instance.card(),
        }
    }
}

pub struct Capacity {
    state: State,
    on_demand: BTreeSet<InstanceId>,
    access: BTreeMap<NodeId, NodeAccess>,
    departed: Vec<(NodeId, String)>,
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
            // A new rank's process takes some of the room before it holds any of the model.
            let room = |available: Memory, held: Memory| {
                let bytes = available.in_bytes.saturating_add(held.in_bytes);
                Memory::from(bytes.saturating_sub(PROCESS_BYTES))
            };
            let mut figures = telemetry.clone();
            let Telemetry { memory, compute, held, gpu_held, .. } = &mut figures;
            memory.ram_available = room(memory.ram_available, *held);
            compute.gpu_available = compute.gpu_available.map(|it| room(it, *gpu_held));
            compute.working_set = compute.working_set.map(|it| room(it, Memory::default()));
            figures.lay_over(node, &mut state);
        }
        for node in &replica.state.topology.nodes {
            if !state.node_memory.contains_key(node) {
                state.topology.remove_node(node);
            }
        }
        let on_demand = replica.intents.iter().filter(|(_, intent)| intent.on_demand);
        Self {
            state,
            on_demand: on_demand.map(|(id, _)| id.clone()).collect(),
            access: replica.access.clone(),
            departed: replica.departed.clone(),
        }
    }

    /// For refusals. The state alone knows neither the nodes that run no model nor those that left.
    pub(crate) fn with_names(mut self, names: &NodeNames) -> Self {
        names.lay_over(&mut self.state);
        for (node, name) in &mut self.departed {
            if let Some(shown) = names.get(node) {
                *name = shown.into();
            }
        }
        self
    }

    pub(crate) fn without_nodes(mut self, nodes: &BTreeSet<NodeId>) -> Self {
        for node in nodes {
            self.state.topology.remove_node(node);
        }
        self
    }

    fn files<'a>(&'a self, card: &'a ModelCard) -> Files<'a> {
        Files { state: &self.state, access: &self.access, card }
    }

    /// The nodes to search. Those that have failed to start the model are among them only if
    /// nothing else would do, even once the on-demand instances had given way.
    pub(crate) fn candidates_for(&self, goal: PlacementGoal<'_>) -> Candidates {
        let (PlacementGoal::Exact(intent) | PlacementGoal::Nearest(intent)) = goal else {
            return Candidates::All;
        };
        let files = self.files(&intent.card);
        if files.have_no_source() && self.departed.is_empty() {
            // No choice is better than another, and the download's error says what is missing. If
            // a node has left, it is more likely that the files went with it.
            Candidates::All
        } else if files.has_any_failed() && !self.fits_without_on_demand(goal, Candidates::Unfailed)
        {
            Candidates::Possible
        } else {
            Candidates::Unfailed
        }
    }

    /// Where the goal would go if the instances in `gone` were. One that is being placed again
    /// never stands in its own way.
    pub(crate) fn place_without(
        &self,
        goal: PlacementGoal<'_>,
        candidates: Candidates,
        gone: &[InstanceId],
        seed: u64,
    ) -> Result<Instance, PlacementError> {
        let own = goal.instance_id();
        let mut state = Cow::Borrowed(&self.state);
        for id in gone {
            state.to_mut().instances.remove(id);
        }
        if matches!(goal, PlacementGoal::Again(_)) {
            state.to_mut().instances.remove(own);
        }
        let placer = Placer::with_reserved(&state, reserved(&state, Some(own)));
        match goal {
            PlacementGoal::Layout(instance) => placer.validate(instance.clone(), seed),
            PlacementGoal::Again(instance) => {
                placer.validate(with_new_runners(instance, seed), seed)
            }
            PlacementGoal::Exact(intent) => {
                self.place_among(&placer, &request(intent, seed), candidates)
            }
            PlacementGoal::Nearest(intent) => self.place_nearest(&placer, intent, candidates, seed),
        }
    }

    fn place_nearest(
        &self,
        placer: &Placer<'_>,
        intent: &Intent,
        candidates: Candidates,
        seed: u64,
    ) -> Result<Instance, PlacementError> {
        let exact = request(intent, seed);
        let anywhere =
            Request { required_nodes: BTreeSet::new(), relax_min_nodes: true, ..exact.clone() };
        let mut ring_pipeline = anywhere.clone();
        ring_pipeline.command.sharding = Sharding::Pipeline;
        ring_pipeline.command.instance_meta = InstanceMeta::MlxRing;
        let place = |request| self.place_among(placer, request, candidates);
        let instance = place(&exact)
            .or_else(|_| place(&anywhere))
            .or_else(|error| place(&ring_pipeline).map_err(|_| error))?;

        // Rather than be down for a download, it runs on the few nodes that have the files, and a
        // handover then spreads it out.
        let files = self.files(&intent.card);
        if intent.min_nodes > 1
            && instance.nodes().any(|node| files.must_download(node))
            && let Ok(interim) = self.place_among(placer, &anywhere, Candidates::Holders)
            && interim.nodes().count() < intent.min_nodes
        {
            return Ok(interim);
        }
        Ok(instance)
    }

    /// Tries the candidates that are sure to get the files before all of them.
    fn place_among(
        &self,
        placer: &Placer<'_>,
        request: &Request,
        candidates: Candidates,
    ) -> Result<Instance, PlacementError> {
        let files = self.files(&request.command.model_card);
        let limits = files.limits(candidates);
        if candidates == Candidates::Unfailed {
            let narrower = files.limits(Candidates::Fetchers);
            if narrower != limits
                && let Ok(placed) = placer.within(narrower).place(request)
            {
                return Ok(placed.instance);
            }
        }
        placer.within(limits).place(request).map(|placed| placed.instance)
    }

    pub(crate) fn fits_without_on_demand(
        &self,
        goal: PlacementGoal<'_>,
        candidates: Candidates,
    ) -> bool {
        let evictable: Vec<_> = self.on_demand.iter().cloned().collect();
        self.place_without(goal, candidates, &evictable, 0).is_ok()
    }

    /// What the master would choose, counting on models loaded on demand to give way.
    pub fn place(&self, goal: PlacementGoal<'_>, seed: u64) -> Result<Instance, PlacementError> {
        let candidates = self.candidates_for(goal);
        let evictable: Vec<_> = self.on_demand.iter().cloned().collect();
        self.place_without(goal, candidates, &[], seed)
            .or_else(|_| self.place_without(goal, candidates, &evictable, seed))
            .map_err(|error| self.explain(goal, candidates, error))
    }

    /// Counts on models loaded on demand to give way. A choice whose nodes cannot get the files is
    /// shown only for want of another, since a client may yet bring the files or free the disk.
    pub fn previews(
        &self,
        card: &Arc<ModelCard>,
        on: &BTreeSet<NodeId>,
        seed: u64,
    ) -> Vec<Preview> {
        let state = self.without_on_demand();
        let placer = Placer::with_reserved(&state, reserved(&state, None));
        let mut previews = placer.previews(card, on, seed);
        let limits = self.files(card).limits(Candidates::Unfailed);
        if limits.is_empty() {
            return previews;
        }
        let kind = |preview: &Preview| {
            let node_count = preview.instance.as_ref()?.nodes().count();
            Some((preview.sharding, preview.instance_meta, node_count))
        };
        // Another seed, so that no two previews have the same ids.
        for able in placer.within(limits).previews(card, on, !seed) {
            let same = previews.iter_mut().find(|it| kind(it).is_some() && kind(it) == kind(&able));
            if let Some(same) = same {
                *same = able;
            }
        }
        previews
    }

    /// Where each intent would go if it were the next one, by memory and links alone.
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
}

fn reserved(state: &State, except: Option<&InstanceId>) -> BTreeMap<NodeId, u64> {
    let given_up =
        |instance: &Instance| crate::failure(state, instance).is_some_and(|it| it.permanent);
    let live = state.instances.iter().filter(|(id, it)| Some(*id) != except && !given_up(it));
    let mut reserved = BTreeMap::new();
    for (node, bytes) in live.flat_map(|(_, instance)| placement::needs(instance)) {
        let total: &mut u64 = reserved.entry(node).or_default();
        *total = total.saturating_add(bytes).saturating_add(PROCESS_BYTES);
    }
    reserved
}

fn with_new_runners(layout: &Instance, seed: u64) -> Instance {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut instance = layout.clone();
    let assignments = &mut instance.shard_assignments;
    assignments.runner_to_shard.clear();
    for rank in layout.ranks() {
        let runner = RunnerId::from_random(rng.r#gen());
        assignments.node_to_runner.insert(rank.node.clone(), runner.clone());
        assignments.runner_to_shard.insert(runner, rank.shard.clone());
    }
    instance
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
