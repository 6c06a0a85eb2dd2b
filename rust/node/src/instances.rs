//! Placing, previewing, linking and deleting instances.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_cluster::placement::Preview;
use exo_cluster::timing::{COMMAND_DEADLINE, DISCOVERY_WAIT};
use exo_cluster::{Capacity, Command, Input, Intent, Machine, Wish};
use exo_types::{
    CommandId, Instance, InstanceId, InstanceLink, InstanceMeta, LinkId, ModelCard, NodeId,
    Sharding,
};
use serde::{Deserialize, Serialize};

use crate::driver::{Driver, blocking, new_command_id};
use crate::error::{NodeError, Result};
use crate::node::Node;
use crate::store;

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
        serial: new_command_id(),
        instance_id: InstanceId::from_random(rand::random()),
        card,
        sharding: Sharding::Pipeline,
        instance_meta: InstanceMeta::MlxRing,
        min_nodes: 1,
        nodes: Vec::new(),
        on_demand: false,
    }
}

impl Node {
    /// Returns once the instance is on this node's disk and in its state. Its nodes then download
    /// and load the model.
    pub async fn place(&self, request: PlaceRequest) -> Result<Placed> {
        self.create(self.intent(request).await?, None).await
    }

    /// The instance that `place` would create.
    pub async fn placement(&self, request: PlaceRequest) -> Result<Instance> {
        let intent = Arc::new(self.intent(request).await?);
        loop {
            let (capacity, intent) = (self.capacity().await, intent.clone());
            let may_find_peers = DISCOVERY_WAIT.checked_sub(self.driver.uptime());
            let placed = blocking(move || capacity.place(Wish::Exact(&intent), rand::random()));
            match (placed.await?, may_find_peers) {
                (Err(error), Some(wait)) if !error.is_permanent() => tokio::time::sleep(wait).await,
                (placed, _) => return placed.map_err(|it| NodeError::Placement(it.to_string())),
            }
        }
    }

    /// Every way to place the model that uses all of `node_ids`.
    pub async fn previews(&self, model: &str, node_ids: Vec<NodeId>) -> Result<Vec<Preview>> {
        let (card, capacity) = (self.card_to_place(model).await?, self.capacity().await);
        let nodes = node_ids.into_iter().collect();
        blocking(move || capacity.previews(&card, &nodes, rand::random())).await
    }

    /// Creates an instance that the caller has laid out, usually from a preview.
    pub async fn create_instance(&self, instance: Instance) -> Result<Placed> {
        let card = instance.card().cloned();
        let card = card.ok_or_else(|| NodeError::Invalid("the instance has no shards".into()))?;
        let intent = Intent {
            instance_id: instance.instance_id.clone(),
            sharding: instance.sharding(),
            instance_meta: instance.meta(),
            min_nodes: instance.nodes().count(),
            nodes: instance.nodes().cloned().collect(),
            ..intent_for(card)
        };
        self.create(intent, Some(Arc::new(instance))).await
    }

    pub fn instance(&self, id: &InstanceId) -> Result<Instance> {
        self.driver.read(|machine| {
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

    /// Deletes an instance for good, whether it runs, waits or has failed.
    pub async fn delete_instance(&self, id: &InstanceId) -> Result<CommandId> {
        let (driver, id) = (self.driver.clone(), id.clone());
        self.driver.see_through(async move { driver.delete_instance(&id).await }).await
    }

    /// None unless disaggregation is on.
    pub fn instance_links(&self) -> Vec<InstanceLink> {
        let links = self.driver.read(|machine| machine.replica().state.instance_links.clone());
        links.into_values().filter(|_| self.config().disaggregation).collect()
    }

    /// Creates a link, or replaces the one with this id.
    pub async fn set_instance_link(
        &self,
        id: Option<LinkId>,
        prefill: Vec<InstanceId>,
        decode: Vec<InstanceId>,
    ) -> Result<CommandId> {
        self.require_links(id.as_ref())?;
        let link = InstanceLink {
            link_id: id.unwrap_or_else(|| LinkId::from_random(rand::random())),
            prefill_instances: without_repeats(prefill),
            decode_instances: without_repeats(decode),
        };
        self.driver.read(|machine| check_link(machine, &link))?;
        self.driver.store.put_link(&link).await?;
        self.driver.await_link(&link.link_id, Some(&link)).await
    }

    pub async fn delete_instance_link(&self, id: &LinkId) -> Result<CommandId> {
        self.require_links(Some(id))?;
        self.driver.store.delete_link(id).await?;
        self.driver.await_link(id, None).await
    }

    fn require_links(&self, existing: Option<&LinkId>) -> Result<()> {
        let is_known = |id| self.driver.read(|machine| machine.stored().links.contains_key(id));
        if !self.config().disaggregation {
            Err(NodeError::NotFound("instance links need ENABLE_DISAGGREGATION=true".into()))
        } else if let Some(id) = existing.filter(|id| !is_known(*id)) {
            Err(NodeError::NotFound(format!("there is no link {id:.100}")))
        } else {
            Ok(())
        }
    }

    async fn intent(&self, request: PlaceRequest) -> Result<Intent> {
        let PlaceRequest { model_id, sharding, instance_meta, min_nodes } = request;
        if min_nodes == 0 {
            return Err(NodeError::Invalid("min_nodes must be at least 1".into()));
        }
        let intent = intent_for(self.card_to_place(&model_id).await?);
        Ok(Intent { sharding, instance_meta, min_nodes, ..intent })
    }

    async fn card_to_place(&self, name: &str) -> Result<Arc<ModelCard>> {
        match self.driver.look_up(name).await {
            Ok(card) => Ok(self.driver.with_profile(card).await),
            // exo's clients expect a 400 for a model that has no card.
            Err(NodeError::NotFound(reason)) => Err(NodeError::Placement(reason)),
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn capacity(&self) -> Capacity {
        self.driver.wait_for(COMMAND_DEADLINE, Machine::is_informed).await;
        self.driver.read(Machine::capacity)
    }

    async fn create(&self, intent: Intent, layout: Option<Arc<Instance>>) -> Result<Placed> {
        let (driver, intent) = (self.driver.clone(), Arc::new(intent));
        let create = async move {
            let command = Command { intent: intent.clone(), layout, replaces: None };
            let instance_id = driver.command(command).await??;
            if let Err(error) = driver.store.put_intent(&intent).await {
                driver.input(Input::Withdraw(intent.serial.clone()));
                return Err(error);
            }
            let (command_id, model_card) = (intent.serial.clone(), (*intent.card).clone());
            Ok(Placed { command_id, instance_id, model_card })
        };
        self.driver.see_through(create).await
    }
}

impl Driver {
    async fn delete_instance(self: &Arc<Self>, id: &InstanceId) -> Result<CommandId> {
        let serials: BTreeSet<_> = self.read(|machine| {
            let stored = machine.stored();
            let intents = machine.replica().intents.values().chain(stored.intents.values());
            let serials = intents.filter(|it| it.instance_id == *id).map(|it| it.serial.clone());
            serials.filter(|serial| !stored.deleted.contains(serial)).collect()
        });
        if serials.is_empty() {
            return Err(no_instance(id));
        }
        for serial in &serials {
            self.store.delete_intent(serial).await?;
        }
        store::reload(self);
        // The deletion is safe either way; waiting only lets the caller see it in the state.
        self.wait_for(COMMAND_DEADLINE, |machine| !machine.replica().intents.contains_key(id))
            .await;
        let orphans: Vec<_> = self.read(|machine| {
            let links = machine.stored().links.values();
            let is_orphan = |link: &&InstanceLink| {
                [&link.prefill_instances, &link.decode_instances]
                    .iter()
                    .any(|side| side.iter().eq([id]))
            };
            links.filter(is_orphan).map(|link| link.link_id.clone()).collect()
        });
        for link in orphans {
            self.store.delete_link(&link).await?;
        }
        Ok(new_command_id())
    }

    async fn await_link(
        self: &Arc<Self>,
        id: &LinkId,
        link: Option<&InstanceLink>,
    ) -> Result<CommandId> {
        store::reload(self);
        let is_shown = |machine: &Machine| machine.replica().state.instance_links.get(id) == link;
        self.wait_for(COMMAND_DEADLINE, is_shown).await;
        Ok(new_command_id())
    }
}

fn no_instance(id: &InstanceId) -> NodeError {
    NodeError::NotFound(format!("there is no instance {id:.100}"))
}

fn without_repeats(mut ids: Vec<InstanceId>) -> Vec<InstanceId> {
    let mut seen = BTreeSet::new();
    ids.retain(|id| seen.insert(id.clone()));
    ids
}

fn check_link(machine: &Machine, link: &InstanceLink) -> Result<()> {
    let (prefill, decode) = (&link.prefill_instances, &link.decode_instances);
    let mut models = BTreeSet::new();
    for id in prefill.iter().chain(decode) {
        let intent = machine.replica().intents.get(id);
        let intent = intent.ok_or_else(|| NodeError::Invalid(no_instance(id).to_string()))?;
        models.insert(&intent.card.model_id);
    }
    let problem = if prefill.is_empty() || decode.is_empty() {
        "a link needs at least one prefill and one decode instance"
    } else if prefill.iter().any(|id| decode.contains(id)) {
        "an instance cannot be on both sides of a link"
    } else if models.len() > 1 {
        "the instances of a link must run the same model"
    } else {
        return Ok(());
    };
    Err(NodeError::Invalid(problem.into()))
}
