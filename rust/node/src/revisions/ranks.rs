//! Sees to it that the ranks of an instance run one revision, and that none stays on an old one.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_cluster::{Input, RunnerEvent};
use exo_hub::Revision;
use exo_types::{Instance, ModelCard, ModelId, NodeId, RunnerId, RunnerStatus};
use futures::future::join_all;

use super::Revisions;
use crate::error::Result;
use crate::peer::{Interruption, decode, encode};

const SERVICE: &str = "runner-revisions";
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// This node's runners that have their files. It is locked while a revision is read and noted, so
/// that a switch cannot come between the two unseen.
pub(super) type Ranks = tokio::sync::Mutex<HashMap<RunnerId, BTreeMap<ModelId, InUse>>>;

/// Of a model or an adapter.
pub(super) enum InUse {
    /// Going by the folder's manifest.
    Downloaded(Revision),
    /// The folder has none, but its files have this revision's hashes.
    Matched(Revision),
    Unknown,
}

impl InUse {
    fn revision(&self) -> Option<&Revision> {
        match self {
            Self::Downloaded(revision) | Self::Matched(revision) => Some(revision),
            Self::Unknown => None,
        }
    }
}

impl Revisions {
    /// Before a launch. After a failure the old revision runs, if the other ranks have it too.
    pub async fn catch_up(self: &Arc<Self>, card: &ModelCard) {
        for model in [&card.model_id, card.weights_id()] {
            // A folder that is not a download is never behind, but may be about to be replaced.
            let is_replaced = self.choice(model).is_some()
                && self.hub.upgrade_progress(model).is_some()
                && self.hub.revision_here(model).await.is_none();
            if (is_replaced || self.is_behind(model).await)
                && let Err(error) = self.switch(model).await
            {
                tracing::warn!("this node has an outdated revision of {model}: {error}");
            }
        }
    }

    /// Notes that the runner will load `model` from `dir`.
    pub async fn enlist(
        &self,
        runner: &RunnerId,
        model: &ModelId,
        dir: &Path,
        is_split: bool,
    ) -> Result<(), RunnerStatus> {
        let mut unlabelled = InUse::Unknown;
        if let Some(choice) = self.choice(model).filter(|_| is_split)
            && self.hub.revision_here(model).await.is_none()
        {
            if let Some(file) = choice.revision.first_difference(dir).await {
                let message = format!(
                    "{file} in {} is not that of the cluster's revision of {model}; {}",
                    dir.display(),
                    remedy(model)
                );
                return Err(RunnerStatus::failed(message, false));
            }
            unlabelled = InUse::Matched(choice.revision);
        }
        let mut ranks = self.ranks.lock().await;
        let in_use = self.hub.revision_here(model).await.map_or(unlabelled, InUse::Downloaded);
        ranks.entry(runner.clone()).or_default().insert(model.clone(), in_use);
        Ok(())
    }

    pub async fn dismiss(&self, runner: &RunnerId) {
        self.ranks.lock().await.remove(runner);
    }

    /// Once every rank is enlisted. A failure is not permanent, since a node may be catching up.
    pub async fn check_ranks(
        &self,
        runner: &RunnerId,
        instance: &Instance,
    ) -> Result<(), RunnerStatus> {
        let own = self.revisions_of(runner).await;
        if own.is_empty() {
            return Ok(());
        }
        let others = instance.ranks().into_iter().filter(|rank| rank.runner != runner);
        let checks: Vec<_> = others.map(|it| self.compare(&own, it.node, it.runner)).collect();
        let verdict: Result<(), String> = join_all(checks).await.into_iter().collect();
        verdict.map_err(|message| RunnerStatus::failed(message, false))
    }

    async fn compare(
        &self,
        own: &BTreeMap<ModelId, Revision>,
        node: &NodeId,
        runner: &RunnerId,
    ) -> Result<(), String> {
        let name = self.cluster.name(node);
        let ask = async {
            decode(&self.net.request(node.as_str(), SERVICE, encode(runner), ANSWER_LIMIT).await?)
        };
        let theirs: BTreeMap<ModelId, Revision> = ask.await.map_err(|cause: Interruption| {
            format!("node {name} does not say which revision it has: {cause}")
        })?;
        for (model, ours) in own {
            if let Some(other) = theirs.get(model).filter(|other| !other.is_same(ours)) {
                return Err(format!(
                    "node {} has revision {:.12} of {model}, and node {name} has {:.12}; {}",
                    self.cluster.name(&self.cluster.id),
                    ours.commit(),
                    other.commit(),
                    remedy(model)
                ));
            }
        }
        Ok(())
    }

    /// The master then places their instances again, and the replies in flight go on there.
    pub(super) async fn restart_outdated(&self, model: &ModelId) {
        let mut ranks = self.ranks.lock().await;
        if !ranks.values().any(|models| models.contains_key(model)) {
            return;
        }
        let Some(current) = self.hub.revision_here(model).await else { return };
        ranks.retain(|runner, models| {
            let is_current = |it: &InUse| it.revision().is_some_and(|it| it.is_same(&current));
            let stays = models.get(model).is_none_or(is_current);
            if !stays {
                let message = format!("{model} has another revision now, and loads again");
                let failure = RunnerEvent::Failed(RunnerStatus::failed(message, false));
                self.cluster.input(Input::Runner(runner.clone(), failure));
            }
            stays
        });
    }

    pub(super) fn serve_ranks(self: &Arc<Self>) -> Result<()> {
        let revisions = self.clone();
        self.tasks.spawn(self.net.listen(SERVICE)?.answer(move |_, message: Bytes| {
            let revisions = revisions.clone();
            async move {
                match decode(&message) {
                    Ok(runner) => encode(&revisions.revisions_of(&runner).await),
                    Err(_) => Bytes::new(),
                }
            }
        }));
        Ok(())
    }

    /// Those that are known.
    async fn revisions_of(&self, runner: &RunnerId) -> BTreeMap<ModelId, Revision> {
        let ranks = self.ranks.lock().await;
        let models = ranks.get(runner).into_iter().flatten();
        models.filter_map(|(model, it)| Some((model.clone(), it.revision()?.clone()))).collect()
    }
}

fn remedy(model: &ModelId) -> String {
    format!("`exo pull {model} --upgrade` makes them agree")
}
