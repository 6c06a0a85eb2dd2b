//! Sees to it that the ranks of an instance run one revision, and that none stays on an old one.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_cluster::{Input, RunnerEvent};
use exo_hub::{Need, Revision, blocking};
use exo_types::{Instance, ModelCard, ModelId, NodeId, RunnerId, RunnerStatus};
use futures::future::join_all;

use super::{Choice, Revisions};
use crate::error::Result;
use crate::peer::{Interruption, decode, encode};

const SERVICE: &str = "runner-revisions";
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// This node's runners that have their files. It is locked while a revision is read and noted, so
/// that a switch cannot come between the two unseen.
pub(super) type Ranks = tokio::sync::Mutex<HashMap<RunnerId, BTreeMap<ModelId, InUse>>>;

/// Of a model or an adapter.
pub(super) struct InUse {
    dir: PathBuf,
    /// Going by the folder's manifest, or else by its hashes.
    revision: Option<Revision>,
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
        let matched = if is_split { self.vet_share(model, dir).await? } else { None };
        let mut ranks = self.ranks.lock().await;
        let revision = Revision::of_folder(dir).await.or(matched);
        let in_use = InUse { dir: dir.to_owned(), revision };
        ranks.entry(runner.clone()).or_default().insert(model.clone(), in_use);
        Ok(())
    }

    /// Refuses a rank's folder that is not a download, and is known to differ from its peers'. Gives
    /// the revision that it was found to have.
    async fn vet_share(
        &self,
        model: &ModelId,
        dir: &Path,
    ) -> Result<Option<Revision>, RunnerStatus> {
        let (hub, id) = (self.hub.clone(), model.clone());
        if let Some(path) = blocking(move || hub.folders().outdated_link(&id)).await {
            let message = format!(
                "the files at {} have changed since they became {model}, and other nodes may have \
                 the old ones; `exo run` that path again",
                path.display()
            );
            return Err(RunnerStatus::failed(message, true));
        }
        let Some(Choice { revision, .. }) = self.choice(model) else { return Ok(None) };
        if Revision::of_folder(dir).await.is_some() {
            return Ok(None);
        }
        if let Some(file) = revision.conflict_in(dir).await {
            let message = format!(
                "{file} in {} is not that of the cluster's revision of {model}; {}",
                dir.display(),
                remedy(model)
            );
            return Err(RunnerStatus::failed(message, false));
        }
        Ok(Some(revision))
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
            if let Some(other) = theirs.get(model)
                && let Some(file) = ours.conflict_with(other)
            {
                return Err(format!(
                    "node {} has revision {:.12} of {model}, and node {name} has {:.12}, with \
                     another {file}; {}",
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
        let ranks = self.ranks.lock().await;
        for (runner, models) in ranks.iter() {
            let Some(in_use) = models.get(model) else { continue };
            if self.is_outdated(model, in_use).await {
                self.cluster.input(Input::Runner(runner.clone(), RunnerEvent::Outdated));
            }
        }
    }

    /// Whether its folder has been swapped, or a download has taken its place.
    async fn is_outdated(&self, model: &ModelId, in_use: &InUse) -> bool {
        if let Some(now) = Revision::of_folder(&in_use.dir).await {
            return !in_use.revision.as_ref().is_some_and(|then| then.is_same(&now));
        }
        match self.hub.present(model, &Need::All).await {
            Some(dir) => Revision::of_folder(&dir).await.is_some(),
            None => false,
        }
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
        models.filter_map(|(model, it)| Some((model.clone(), it.revision.clone()?))).collect()
    }
}

fn remedy(model: &ModelId) -> String {
    format!("`exo pull {model} --upgrade` makes them agree")
}
