//! Keeps this node's copies at the revisions that the cluster has chosen.
//!
//! A choice is in the replicated storage, so a node that was away learns of it when it is back.

mod ranks;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_cluster::Input;
use exo_cluster::timing::TICK;
use exo_hub::{Hub, Revision, Staged, blocking};
use exo_net::Net;
use exo_types::{ModelCard, ModelId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use self::ranks::Ranks;
use crate::cluster::Cluster;
use crate::downloads::Downloads;
use crate::error::{NodeError, Result};
use crate::store::Store;
use crate::tasks::Tasks;

const FOLLOW_PERIOD: Duration = Duration::from_secs(2);
/// Each try may read the whole model, so the pause doubles up to the second.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// What the last upgrade of a model settled on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Choice {
    pub card: Arc<ModelCard>,
    pub revision: Revision,
    /// The branch, tag or commit that later upgrades follow, if not the id's own.
    pub pin: Option<String>,
    /// Whether every node's token ids mean what they did before the upgrade.
    pub keeps_vocabulary: bool,
}

/// What a switch to a staged revision will do on its node.
#[derive(Serialize, Deserialize)]
pub(crate) struct Effects {
    /// Where the user's files will be that it displaces.
    pub set_aside: Vec<String>,
    pub keeps_vocabulary: bool,
}

pub(crate) struct Revisions {
    cluster: Arc<Cluster>,
    store: Arc<Store>,
    net: Net,
    hub: Hub,
    downloads: Downloads,
    tasks: Tasks,
    /// As the storage last had them.
    choices: Mutex<BTreeMap<ModelId, Choice>>,
    upgrades: Mutex<HashMap<ModelId, Arc<Upgrade>>>,
    ranks: Ranks,
}

/// Of one model.
#[derive(Default)]
struct Upgrade {
    /// Locked while a revision is staged or switched to.
    staged: tokio::sync::Mutex<Option<Staged>>,
    cancel: CancellationToken,
}

impl Revisions {
    pub fn start(
        cluster: Arc<Cluster>,
        store: Arc<Store>,
        net: Net,
        hub: Hub,
        downloads: Downloads,
        tasks: Tasks,
    ) -> Result<Arc<Self>> {
        let (choices, upgrades, ranks) = Default::default();
        let revisions =
            Arc::new(Self { cluster, store, net, hub, downloads, tasks, choices, upgrades, ranks });
        let mut changes = revisions.net.storage().changes();
        revisions.reload();
        let reader = revisions.clone();
        revisions.tasks.spawn(async move {
            while changes.changed().await.is_ok() {
                reader.reload();
            }
        });
        revisions.tasks.spawn(revisions.clone().follow());
        revisions.serve_ranks()?;
        Ok(revisions)
    }

    pub fn choice(&self, model: &ModelId) -> Option<Choice> {
        self.choices.lock().get(model).cloned()
    }

    pub fn chosen_commit(&self, model: &ModelId) -> Option<String> {
        self.choices.lock().get(model).map(|choice| choice.revision.commit().to_owned())
    }

    /// For the whole cluster. With `None`, new downloads take the newest revision again.
    pub async fn choose(&self, model: &ModelId, choice: Option<&Choice>) -> Result<()> {
        self.store.put_revision(model, choice).await?;
        self.reload();
        Ok(())
    }

    /// Readies a revision beside the one in use. Unset if there is nothing to change.
    pub async fn stage(&self, model: &ModelId, revision: &Revision) -> Result<Option<Effects>> {
        let upgrade = self.upgrade(model);
        let mut staged = upgrade.staged.lock().await;
        *staged = None;
        *staged = self.build(&upgrade, model, revision).await?;
        Ok(staged.as_ref().map(|staged| Effects {
            set_aside: staged.set_aside().iter().map(|it| it.to_string_lossy().into()).collect(),
            keeps_vocabulary: staged.keeps_vocabulary(),
        }))
    }

    /// Puts the chosen revision in use, and has the runners that use another load again.
    pub async fn switch(self: &Arc<Self>, model: &ModelId) -> Result<()> {
        let (revisions, model) = (self.clone(), model.clone());
        self.tasks.run_detached(async move { revisions.switch_to_choice(&model).await }).await
    }

    /// Stops any upgrade of a model that is about to be deleted.
    pub async fn abandon(&self, model: &ModelId) {
        let upgrade = self.upgrades.lock().remove(model);
        if let Some(upgrade) = upgrade {
            upgrade.cancel.cancel();
            *upgrade.staged.lock().await = None;
        }
    }

    fn reload(&self) {
        let mut choices = self.choices.lock();
        let stored = self.store.revisions::<Choice>().into_iter();
        *choices = stored.map(|choice| (choice.card.model_id.clone(), choice)).collect();
        let revisions = choices.iter().map(|(model, it)| (model.clone(), it.revision.clone()));
        self.hub.set_chosen(revisions.collect());
    }

    fn upgrade(&self, model: &ModelId) -> Arc<Upgrade> {
        let mut upgrades = self.upgrades.lock();
        upgrades.retain(|_, upgrade| {
            Arc::strong_count(upgrade) > 1 || upgrade.staged.try_lock().is_ok_and(|it| it.is_some())
        });
        upgrades.entry(model.clone()).or_default().clone()
    }

    async fn build(
        &self,
        upgrade: &Upgrade,
        model: &ModelId,
        revision: &Revision,
    ) -> Result<Option<Staged>> {
        if !self.downloads.is_enabled() {
            return match self.hub.revision_here(model).await {
                Some(own) if own.is_same(revision) => Ok(None),
                _ => Err(NodeError::Invalid("it runs with --no-downloads".into())),
            };
        }
        let staged = upgrade.cancel.run_until_cancelled(self.hub.stage(model, revision)).await;
        Ok(staged.ok_or_else(|| NodeError::Unavailable(format!("{model} is being deleted")))??)
    }

    async fn switch_to_choice(&self, model: &ModelId) -> Result<()> {
        let upgrade = self.upgrade(model);
        let mut staged = upgrade.staged.lock().await;
        // The choice may change while a revision is built.
        while let Some(Choice { card, revision, .. }) = self.choice(model) {
            let ready = staged.take_if(|staged| staged.revision().is_same(&revision));
            if ready.is_none() && self.is_behind(model).await {
                self.cluster.settle().await;
                *staged = None;
                *staged = self.build(&upgrade, model, &revision).await?;
                if staged.is_some() {
                    continue;
                }
            }
            if let Some(ready) = ready {
                ready.switch().await?;
                tracing::info!("{model} is now at revision {:.12}", revision.commit());
            }
            self.restart_outdated(model).await;
            self.downloads.replace_card(card).await;
            self.cluster.input(Input::FilesArrived(model.clone()));
            if staged.is_none() {
                let (hub, id) = (self.hub.clone(), model.clone());
                if let Err(error) = blocking(move || hub.folders().end_upgrade(&id)).await {
                    tracing::warn!("the old files of {model} remain: {error}");
                }
            }
            break;
        }
        Ok(())
    }

    /// Never for a folder that exo did not download, which only a user's command replaces.
    async fn is_behind(&self, model: &ModelId) -> bool {
        let Some(choice) = self.choice(model) else { return false };
        self.hub.revision_here(model).await.is_some_and(|own| !own.is_same(&choice.revision))
    }

    /// Catches up with the upgrades that this node has missed.
    async fn follow(self: Arc<Self>) {
        // When to try again, and after what pause.
        let mut retries: HashMap<ModelId, (Instant, Duration)> = HashMap::new();
        loop {
            tokio::time::sleep(FOLLOW_PERIOD).await;
            let models: Vec<ModelId> = self.choices.lock().keys().cloned().collect();
            retries.retain(|model, _| models.contains(model));
            for model in models {
                if !self.is_behind(&model).await {
                    retries.remove(&model);
                    // A node that shares the folder may have switched it.
                    self.restart_outdated(&model).await;
                } else if retries.get(&model).is_none_or(|(due, _)| Instant::now() >= *due) {
                    // The choice can arrive just ahead of the peers that have its files.
                    tokio::time::sleep(TICK).await;
                    let Err(error) = self.switch(&model).await else { continue };
                    tracing::warn!("this node has an outdated revision of {model}: {error}");
                    let last = retries.get(&model).map(|(_, pause)| *pause);
                    let pause = last.map_or(FIRST_RETRY, |last| LONGEST_RETRY.min(2 * last));
                    retries.insert(model, (Instant::now() + pause, pause));
                }
            }
        }
    }
}
