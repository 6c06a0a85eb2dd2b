//! Placing, previewing, finding and deleting instances.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::placement::Preview;
use exo_cluster::timing::{COMMAND_DEADLINE, DISCOVERY_WAIT};
use exo_cluster::{Capacity, Command, Input, Intent, Machine, PlacementGoal};
use exo_types::{
    CommandId, Instance, InstanceId, InstanceLink, InstanceMeta, KeepAlive, ModelCard, ModelId,
    NodeId, Sharding,
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::catalog::Catalog;
use crate::cluster::{Cluster, new_command_id, wall_clock};
use crate::error::{NodeError, Result};
use crate::estimates::Estimate;
use crate::renewal::Renewals;
use crate::status::{InstanceListing, instance_listings};
use crate::store::Store;
use crate::target::{Availability, Target, availability, is_on_demand, task_count};
use crate::tasks::{Tasks, blocking};

/// The body of `POST /place_instance`.
#[derive(Clone, Debug, Deserialize)]
pub struct PlaceRequest {
    pub model_id: String,
    #[serde(default)]
    pub sharding: Sharding,
    #[serde(default)]
    pub instance_meta: InstanceMeta,
    #[serde(default = "one_node")]
    pub min_nodes: usize,
    pub context_length: Option<u32>,
}

fn one_node() -> usize {
    1
}

#[derive(Clone, Debug, Serialize)]
pub struct Placed {
    pub command_id: CommandId,
    pub instance_id: InstanceId,
    pub model_card: ModelCard,
}

/// A new intent to run the model as a pipeline on as few nodes as suit it.
pub(crate) fn intent_for(card: Arc<ModelCard>) -> Intent {
    Intent {
        command_id: new_command_id(),
        instance_id: InstanceId::from_random(rand::random()),
        card,
        sharding: Sharding::Pipeline,
        instance_meta: InstanceMeta::MlxRing,
        min_nodes: 1,
        nodes: Vec::new(),
        on_demand: false,
        keep_alive: None,
    }
}

pub struct Instances {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) store: Arc<Store>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) renewals: Arc<Renewals>,
    pub(crate) tasks: Tasks,
}

impl Instances {
    /// Returns once the instance is on this node's disk and in its state. Its nodes then download
    /// and load the model.
    pub async fn place(self: &Arc<Self>, request: PlaceRequest) -> Result<Placed> {
        let intent = self.intent(request).await?;
        self.tasks.run_detached(self.clone().commit(intent, None)).await
    }

    /// Creates an instance that the caller has laid out, usually from a preview. A `context_length`
    /// replaces the preview's.
    pub async fn create(
        self: &Arc<Self>,
        mut instance: Instance,
        context_length: Option<u32>,
    ) -> Result<Placed> {
        for shard in instance.shard_assignments.runner_to_shard.values_mut() {
            let card = shard.model_card.clone().with_context_limit(context_length);
            shard.model_card = card.map_err(NodeError::Invalid)?;
        }
        let Some(card) = instance.card().cloned() else {
            return Err(NodeError::Invalid("the instance has no shards".into()));
        };
        let intent = Intent {
            instance_id: instance.instance_id.clone(),
            sharding: instance.sharding(),
            instance_meta: instance.meta(),
            min_nodes: instance.nodes().count(),
            nodes: instance.nodes().cloned().collect(),
            ..intent_for(card)
        };
        self.tasks.run_detached(self.clone().commit(intent, Some(Arc::new(instance)))).await
    }

    /// The instance that `place` would create.
    pub async fn preview(&self, request: PlaceRequest) -> Result<Instance> {
        let intent = Arc::new(self.intent(request).await?);
        loop {
            let capacity = self.capacity().await;
            let intent = intent.clone();
            let discovery_left = DISCOVERY_WAIT.checked_sub(self.cluster.uptime());
            let placed =
                blocking(move || capacity.place(PlacementGoal::Exact(&intent), rand::random()));
            match (placed.await?, discovery_left) {
                (Ok(instance), _) => return Ok(instance),
                // A node that has just started may yet find peers.
                (Err(error), Some(wait)) if !error.is_permanent() => tokio::time::sleep(wait).await,
                (Err(error), _) => return Err(NodeError::Placement(error.to_string())),
            }
        }
    }

    /// Every way to place the model that uses all of `node_ids`.
    pub async fn previews(
        &self,
        model: &str,
        node_ids: Vec<NodeId>,
        context_length: Option<u32>,
    ) -> Result<Vec<Preview>> {
        let card = self.card_to_place(model, context_length).await?;
        let capacity = self.capacity().await;
        let nodes = node_ids.into_iter().collect();
        blocking(move || capacity.previews(&card, &nodes, rand::random())).await
    }

    /// One for each known model. They go by the cards alone, since reading a hundred checkpoints'
    /// headers from the Hub would take minutes.
    pub async fn estimates(&self) -> Result<Vec<Estimate>> {
        // A node that has just started would count only its own memory and models.
        self.cluster.settle().await;
        let cards = self.catalog.all().await?;
        let capacity = self.capacity().await;
        blocking(move || {
            let intents: Vec<_> = cards.into_iter().map(|card| intent_for(card.into())).collect();
            let placements = intents.iter().zip(capacity.each_alone(&intents));
            placements
                .map(|(intent, placed)| Estimate::new(intent.card.model_id.clone(), placed))
                .collect()
        })
        .await
    }

    pub fn get(&self, id: &InstanceId) -> Result<Instance> {
        self.cluster.read(|machine| {
            let state = &machine.replica().state;
            match (state.instances.get(id), state.waiting_instances.get(id)) {
                (Some(instance), _) => Ok(Instance::clone(instance)),
                (None, Some(waiting)) => Err(NodeError::NotFound(format!(
                    "instance {id} has no placement now: {}",
                    waiting.reason
                ))),
                (None, None) => Err(no_instance(id)),
            }
        })
    }

    /// The placed instances, then those that wait.
    pub fn list(&self) -> Vec<InstanceListing> {
        self.cluster.read(|machine| instance_listings(machine.replica(), wall_clock()))
    }

    /// The card of each model that has a placed instance.
    pub fn placed_models(&self) -> Vec<Arc<ModelCard>> {
        self.cluster.read(|machine| {
            let cards = machine.replica().state.instances.values().filter_map(|it| it.card());
            let by_id: BTreeMap<_, _> = cards.map(|card| (&card.model_id, card)).collect();
            by_id.into_values().cloned().collect()
        })
    }

    /// Waits until the model has a placed instance, ready or not. Unset if `limit` passes first.
    pub async fn wait_until_placed(
        &self,
        model: &str,
        limit: Duration,
    ) -> Result<Option<Instance>> {
        let began = Instant::now();
        loop {
            let version = self.cluster.version();
            match self.catalog.resolve(model).await {
                Ok(card) => {
                    if let Some(instance) = self.placed(&card.model_id).first() {
                        return Ok(Some(Instance::clone(instance)));
                    }
                }
                // Its card may come with the instance.
                Err(NodeError::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
            let Some(left) = limit.checked_sub(began.elapsed()) else { return Ok(None) };
            let Ok(changed) = timeout(left, self.cluster.changed(version)).await else {
                return Ok(None);
            };
            changed?;
        }
    }

    /// Deletes an instance for good, whether it runs, waits or has failed.
    pub async fn delete(self: &Arc<Self>, id: InstanceId) -> Result<CommandId> {
        let instances = self.clone();
        self.tasks.run_detached(async move { instances.remove(&id).await }).await?;
        Ok(new_command_id())
    }

    /// Deletes the model's placed instances, and returns their ids. If it is `graceful`, one that
    /// was loaded on demand expires instead, once it has finished its replies.
    pub async fn unload(self: &Arc<Self>, model: &str, graceful: bool) -> Result<Vec<InstanceId>> {
        let card = self.catalog.resolve(model).await?;
        let mut deleted = Vec::new();
        for instance in self.placed(&card.model_id) {
            let id = &instance.instance_id;
            let found = self.cluster.read(|machine| {
                availability(machine, id).filter(|_| graceful && is_on_demand(machine, id))
            });
            let result = match found {
                Some(Availability::Ready(target)) => self.expire(&target).await,
                _ => self.delete(id.clone()).await.map(drop),
            };
            // It may have gone by itself meanwhile.
            if !matches!(result, Err(NodeError::NotFound(_))) {
                result?;
            }
            deleted.push(id.clone());
        }
        Ok(deleted)
    }

    /// Returns once the instance is gone, or is seen to have a reply to finish.
    async fn expire(&self, target: &Target) -> Result<()> {
        let id = &target.instance.instance_id;
        let renewed = self.renewals.renew(target, Some(KeepAlive::For(Duration::ZERO))).await;
        let is_settled = |machine: &Machine| {
            !machine.replica().intents.contains_key(id)
                || (renewed.is_ok() && task_count(machine, target) > 0)
        };
        self.cluster.wait_for(COMMAND_DEADLINE, is_settled).await;
        match &renewed {
            Err(cause) if !self.cluster.read(is_settled) => {
                Err(NodeError::Unavailable(format!("cannot unload instance {id}: {cause}")))
            }
            _ => Ok(()),
        }
    }

    /// Places the instance again by another card, with its own id and context. One that was loaded on
    /// demand goes, and the next request loads it.
    pub(crate) async fn replace_card(&self, intent: &Intent, card: &ModelCard) -> Result<()> {
        // The master takes this up once the instance's id is free.
        if !intent.on_demand {
            let card =
                Arc::new(ModelCard { context_limit: intent.card.context_limit, ..card.clone() });
            let successor = Intent { command_id: new_command_id(), card, ..intent.clone() };
            self.store.put_intent(&successor).await?;
        }
        self.store.delete_intent(&intent.command_id).await?;
        self.store.reload();
        let is_gone = |machine: &Machine| {
            machine.replica().intents.values().all(|it| it.command_id != intent.command_id)
        };
        self.cluster.wait_for(COMMAND_DEADLINE, is_gone).await;
        Ok(())
    }

    fn placed(&self, model: &ModelId) -> Vec<Arc<Instance>> {
        self.cluster.read(|machine| {
            let instances = machine.replica().state.instances.values();
            instances.filter(|instance| instance.model_id() == model).cloned().collect()
        })
    }

    async fn intent(&self, request: PlaceRequest) -> Result<Intent> {
        let PlaceRequest { model_id, sharding, instance_meta, min_nodes, context_length } = request;
        if min_nodes == 0 {
            return Err(NodeError::Invalid("min_nodes must be at least 1".into()));
        }
        let intent = intent_for(self.card_to_place(&model_id, context_length).await?);
        Ok(Intent { sharding, instance_meta, min_nodes, ..intent })
    }

    async fn card_to_place(
        &self,
        name: &str,
        context_length: Option<u32>,
    ) -> Result<Arc<ModelCard>> {
        match self.catalog.look_up(name).await {
            Ok(card) => {
                let card = self.catalog.with_profile(card).await;
                card.with_context_limit(context_length).map_err(NodeError::Invalid)
            }
            // exo's clients expect a 400 for a model that has no card.
            Err(NodeError::NotFound(reason)) => Err(NodeError::Placement(reason)),
            Err(error) => Err(error),
        }
    }

    async fn capacity(&self) -> Capacity {
        self.cluster.wait_for(COMMAND_DEADLINE, Machine::is_informed).await;
        self.cluster.read(Machine::capacity)
    }

    /// Has the master place the intent, then stores it; if that fails, withdraws it.
    async fn commit(
        self: Arc<Self>,
        intent: Intent,
        layout: Option<Arc<Instance>>,
    ) -> Result<Placed> {
        let intent = Arc::new(intent);
        let command_id = intent.command_id.clone();
        let command = Command { intent: intent.clone(), layout, replaces: None };
        let instance_id = self.cluster.command(command).await??;
        if let Err(error) = self.store.put_intent(&intent).await {
            self.cluster.input(Input::Withdraw(command_id));
            return Err(error);
        }
        Ok(Placed { command_id, instance_id, model_card: ModelCard::clone(&intent.card) })
    }

    /// Deletes the instance's intents, then the links that it leaves with an empty side.
    async fn remove(&self, id: &InstanceId) -> Result<()> {
        let commands: BTreeSet<_> = self.cluster.read(|machine| {
            let stored = machine.stored();
            let intents = machine.replica().intents.values().chain(stored.intents.values());
            intents
                .filter(|intent| intent.instance_id == *id)
                .map(|intent| intent.command_id.clone())
                .filter(|command| !stored.deleted.contains(command))
                .collect()
        });
        if commands.is_empty() {
            return Err(no_instance(id));
        }
        for command in &commands {
            self.store.delete_intent(command).await?;
        }
        self.store.reload();
        // The deletion is safe either way; waiting only lets the caller see it in the state.
        let is_gone = |machine: &Machine| !machine.replica().intents.contains_key(id);
        self.cluster.wait_for(COMMAND_DEADLINE, is_gone).await;

        let is_orphan = |link: &&InstanceLink| {
            link.prefill_instances.iter().eq([id]) || link.decode_instances.iter().eq([id])
        };
        let orphans: Vec<_> = self.cluster.read(|machine| {
            let links = machine.stored().links.values();
            links.filter(is_orphan).map(|link| link.link_id.clone()).collect()
        });
        for link in orphans {
            self.store.delete_link(&link).await?;
        }
        Ok(())
    }
}

fn no_instance(id: &InstanceId) -> NodeError {
    NodeError::NotFound(format!("there is no instance {id:.100}"))
}
