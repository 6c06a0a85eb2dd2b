//! Moves a model to another revision on every node that has it.
//!
//! Each of them first builds the revision beside its own. Only when all have is the choice stored,
//! and from then on every node switches, whatever becomes of the one that was asked.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::timing::{COMMAND_DEADLINE, TICK};
use exo_cluster::{Intent, Machine};
use exo_hub::Revision;
use exo_types::{InstanceId, ModelCard, ModelId, ModelProfile, NodeId};
use futures::future::{join_all, try_join_all};
use serde::Serialize;

use super::{DownloadOrders, Order};
use crate::error::{NodeError, Result};
use crate::revisions::{Choice, Effects};

/// A node's own waits for the Hub and for peers end far sooner, unless data keeps arriving.
const STAGE_LIMIT: Duration = Duration::from_secs(7 * 24 * 3600);
/// A switch may wait for its node to read or delete a large model.
const SWITCH_LIMIT: Duration = Duration::from_secs(3600);
const DEFAULT_BRANCH: &str = "main";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Upgraded {
    pub model_id: ModelId,
    /// The commit.
    pub revision: String,
    pub pin: Option<String>,
    /// Those whose files have changed.
    pub nodes: Vec<UpgradedNode>,
    /// Those that load again.
    pub instances: Vec<InstanceId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct UpgradedNode {
    pub node_id: NodeId,
    /// Where the user's files are that the new revision has displaced.
    pub set_aside: Vec<String>,
}

impl DownloadOrders {
    /// To the newest commit of `pin`, which later upgrades follow too, or else of the last pin.
    /// Dropping the future before the files have arrived changes nothing, and keeps them.
    pub async fn upgrade(self: &Arc<Self>, name: &str, pin: Option<String>) -> Result<Upgraded> {
        let members = self.members().await;
        let model = self.identify(name).await?;
        let pin = match pin {
            Some(pin) => Some(checked_pin(&model, pin)?).filter(|pin| pin != DEFAULT_BRANCH),
            None => self.revisions.choice(&model).and_then(|choice| choice.pin),
        };
        let copies = self.copies_on(&members, &model).await?;
        if let Some(copy) = copies.first().filter(|_| copies.iter().all(|it| it.local.linked)) {
            let path = &copy.local.path;
            let message = format!("{model} is a link to {path}, which exo does not change");
            return Err(NodeError::Invalid(message));
        }
        let looked_up = self.catalog.hub.look_up_revision(&model, pin.as_deref()).await;
        let (revision, card) = looked_up.map_err(|error| match &pin {
            Some(pin) => NodeError::from(error).prefixed(&format!("at revision {pin}")),
            None => error.into(),
        })?;

        let holders: BTreeSet<NodeId> = copies.into_iter().map(|copy| copy.node_id).collect();
        let staging: Vec<_> =
            holders.iter().map(|it| self.stage_on(it, &model, &revision)).collect();
        let (mut nodes, mut keeps_vocabulary) = (Vec::new(), true);
        for (node, effects) in holders.iter().zip(try_join_all(staging).await?) {
            let Some(effects) = effects else { continue };
            keeps_vocabulary &= effects.keeps_vocabulary;
            nodes.push(UpgradedNode { node_id: node.clone(), set_aside: effects.set_aside });
        }

        let profile = ModelProfile::clone(&card.profile_or_estimate());
        let exact = self.catalog.with_profile_from(card.clone(), async { Ok(profile) }).await;
        let changed = nodes.iter().map(|node| self.instances_using(&model, Some(&node.node_id)));
        let instances = changed.flatten().collect::<BTreeSet<_>>().into_iter().collect();
        let commit = revision.commit().to_owned();
        let upgraded =
            Upgraded { model_id: model, revision: commit, pin: pin.clone(), nodes, instances };
        let card = Arc::new(ModelCard { profile: None, ..card });
        let choice = Choice { card, revision, pin, keeps_vocabulary };
        let (orders, has_changed) = (self.clone(), !upgraded.nodes.is_empty());
        let commit = async move { orders.commit(choice, exact, holders, has_changed).await };
        self.tasks.run_detached(commit).await?;
        Ok(upgraded)
    }

    /// The bytes of the new revision that the nodes have, and need, in all.
    pub async fn upgrade_progress(&self, name: &str) -> (u64, u64) {
        let Ok(model) = self.identify(name).await else { return (0, 0) };
        let members = self.cluster.read(Machine::members);
        let ask = |node| self.ask::<(u64, u64)>(node, Order::Progress(model.clone()), 4 * TICK);
        let answers = join_all(members.iter().map(ask).collect::<Vec<_>>()).await;
        answers.into_iter().flatten().fold((0, 0), |sum, (done, total)| {
            (sum.0.saturating_add(done), sum.1.saturating_add(total))
        })
    }

    /// Unset if the node has nothing to change.
    async fn stage_on(
        &self,
        node: &NodeId,
        model: &ModelId,
        revision: &Revision,
    ) -> Result<Option<Effects>> {
        let staged = self.ask(node, Order::Stage(model.clone(), revision.clone()), STAGE_LIMIT);
        // A frozen node closes no stream.
        let left = self.cluster.wait_for(STAGE_LIMIT, |machine| !machine.members().contains(node));
        let outcome: Result<Option<Effects>> = tokio::select! {
            outcome = staged => outcome,
            _ = left => Err(NodeError::Unavailable("it has left the cluster".into())),
        };
        let name = self.cluster.name(node);
        let context = format!("{model} stays as it is, since node {name} cannot upgrade it");
        outcome.map_err(|error| error.prefixed(&context))
    }

    /// `exact` is the choice's card as placement takes it.
    async fn commit(
        &self,
        choice: Choice,
        exact: Arc<ModelCard>,
        holders: BTreeSet<NodeId>,
        has_changed: bool,
    ) -> Result<()> {
        let model = &choice.card.model_id;
        let known = self.revisions.choice(model);
        if known.is_none_or(|known| known.revision != choice.revision || known.pin != choice.pin) {
            self.revisions.choose(model, Some(&choice)).await?;
        }
        // Before the switch, so that no rank loads the new files by the old figures.
        let intents: Vec<Arc<Intent>> = self.cluster.read(|machine| {
            let intents = machine.replica().intents.values();
            intents.filter(|intent| intent.card.model_id == *model).cloned().collect()
        });
        for intent in intents {
            // A card may lack figures that could not be had in time, which is worth no reload.
            if intent.card.n_layers != exact.n_layers
                || has_changed && figures(&intent.card) != figures(&exact)
            {
                self.instances.replace_card(&intent, &exact).await?;
            }
        }
        self.catalog.refresh_custom(&choice.card).await?;

        let commit = choice.revision.commit();
        let switch = |node| async move {
            let order = Order::Switch(model.clone(), commit.to_owned());
            self.ask::<()>(node, order, SWITCH_LIMIT).await.map_err(|error| {
                let name = self.cluster.name(node);
                error.prefixed(&format!("node {name} has yet to switch, and will try again"))
            })
        };
        join_all(holders.iter().map(switch).collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// The order can overtake the stored choice.
    pub(super) async fn switch_here(&self, model: &ModelId, commit: &str) -> Result<()> {
        let is_chosen =
            || self.revisions.choice(model).is_some_and(|it| it.revision.commit() == commit);
        let arrival = async {
            while !is_chosen() {
                tokio::time::sleep(TICK / 50).await;
            }
        };
        if tokio::time::timeout(COMMAND_DEADLINE, arrival).await.is_err() {
            return Err(NodeError::Unavailable("it knows of another choice of revision".into()));
        }
        self.revisions.switch(model).await
    }

    /// With the last download of a model goes its pin.
    pub(super) async fn forget_if_deleted(&self, model: &ModelId) -> Result<()> {
        if self.revisions.choice(model).is_none() {
            return Ok(());
        }
        let copies = self.copies_on(&self.members().await, model).await;
        if copies.is_ok_and(|copies| copies.iter().all(|copy| copy.local.read_only)) {
            self.revisions.choose(model, None).await?;
        }
        Ok(())
    }
}

/// What placement and routing take from a model's files.
fn figures(card: &ModelCard) -> impl PartialEq {
    (&card.profile, card.model_context(), &card.tasks, &card.vision, &card.adapter_base)
}

fn checked_pin(model: &ModelId, pin: String) -> Result<String> {
    let message = if model.revision().is_some() {
        format!("{model} names its revision, and is a model of its own; pin {}", model.repo())
    } else if ModelId::new(&pin).is_err() || pin.contains(['/', '@', ':']) {
        format!("{pin:?} is not a revision: give a branch, a tag or a commit, with no slash")
    } else {
        return Ok(pin);
    };
    Err(NodeError::InvalidParam { param: "revision".into(), message })
}
