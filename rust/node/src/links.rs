//! The links between instances that prefill and instances that decode.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_cluster::Machine;
use exo_cluster::timing::COMMAND_DEADLINE;
use exo_types::{CommandId, InstanceId, InstanceLink, LinkId};

use crate::cluster::{Cluster, new_command_id};
use crate::error::{NodeError, Result};
use crate::store::Store;

pub struct Links {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) store: Arc<Store>,
    /// Whether disaggregation is on.
    pub(crate) enabled: bool,
}

impl Links {
    /// None unless disaggregation is on.
    pub fn list(&self) -> Vec<InstanceLink> {
        if !self.enabled {
            return Vec::new();
        }
        self.cluster
            .read(|machine| machine.replica().state.instance_links.values().cloned().collect())
    }

    /// Creates a link, or replaces the one with this id.
    pub async fn set(
        &self,
        id: Option<LinkId>,
        prefill: Vec<InstanceId>,
        decode: Vec<InstanceId>,
    ) -> Result<CommandId> {
        self.require_enabled()?;
        if let Some(id) = &id {
            self.require_known(id)?;
        }
        let link = InstanceLink {
            link_id: id.unwrap_or_else(|| LinkId::from_random(rand::random())),
            prefill_instances: without_repeats(prefill),
            decode_instances: without_repeats(decode),
        };
        self.cluster.read(|machine| check(machine, &link))?;
        self.store.put_link(&link).await?;
        self.await_in_state(&link.link_id, Some(&link)).await;
        Ok(new_command_id())
    }

    pub async fn delete(&self, id: &LinkId) -> Result<CommandId> {
        self.require_enabled()?;
        self.require_known(id)?;
        self.store.delete_link(id).await?;
        self.await_in_state(id, None).await;
        Ok(new_command_id())
    }

    fn require_enabled(&self) -> Result<()> {
        if self.enabled {
            return Ok(());
        }
        Err(NodeError::NotFound("instance links need ENABLE_DISAGGREGATION=true".into()))
    }

    fn require_known(&self, id: &LinkId) -> Result<()> {
        if self.cluster.read(|machine| machine.stored().links.contains_key(id)) {
            return Ok(());
        }
        Err(NodeError::NotFound(format!("there is no link {id:.100}")))
    }

    /// The change is safe either way; waiting only lets the caller read it back from the state.
    async fn await_in_state(&self, id: &LinkId, link: Option<&InstanceLink>) {
        self.store.reload();
        let is_shown = |machine: &Machine| machine.replica().state.instance_links.get(id) == link;
        self.cluster.wait_for(COMMAND_DEADLINE, is_shown).await;
    }
}

fn without_repeats(mut ids: Vec<InstanceId>) -> Vec<InstanceId> {
    let mut seen = BTreeSet::new();
    ids.retain(|id| seen.insert(id.clone()));
    ids
}

fn check(machine: &Machine, link: &InstanceLink) -> Result<()> {
    let (prefill, decode) = (&link.prefill_instances, &link.decode_instances);
    let mut models = BTreeSet::new();
    for id in prefill.iter().chain(decode) {
        let Some(intent) = machine.replica().intents.get(id) else {
            return Err(NodeError::Invalid(format!("there is no instance {id:.100}")));
        };
        if intent.card.makes_images() {
            let model = &intent.card.model_id;
            return Err(NodeError::Invalid(format!(
                "{model} is an image model, and has no prefill"
            )));
        }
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
