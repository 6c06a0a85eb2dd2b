//! The downloads that are running, and what is remembered of those that have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use exo_hub::{ErrorKind, Hub, HubError, Need, Pulled, blocking, free_bytes};
use exo_types::{Download, DownloadProgress, ModelCard, ModelId, NodeId, Shard};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::names::Names;

/// How many models' last outcomes are remembered once nothing of theirs is running.
const MAX_IDLE_MODELS: usize = 64;
/// What fetching the rest of a model leaves free: this, or the size of that rest if it is less.
const DISK_RESERVE: u64 = 4 << 30;
const FILL_TRIES: u32 = 8;
const FIRST_FILL_RETRY: Duration = Duration::from_secs(2);
/// For cancelled downloads to let go of their files.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const STOP_POLL: Duration = Duration::from_millis(10);

pub(super) struct Service {
    pub node_id: NodeId,
    pub names: Names,
    pub hub: Hub,
    pub enabled: bool,
    pub models: Mutex<BTreeMap<ModelId, Model>>,
    pub statuses: watch::Sender<BTreeMap<ModelId, Download>>,
    pub changed: Notify,
    /// Held during a scan. It has the folders that the last one passed over.
    pub scanning: tokio::sync::Mutex<BTreeSet<PathBuf>>,
    pub stop: CancellationToken,
}

/// A model that has been asked for.
pub(super) struct Model {
    pub shard: Shard,
    pub failure: Option<String>,
    /// From a cancel until a user starts it again.
    pub is_cancelled: bool,
    /// Stops everything that is downloading it.
    pub cancel: CancellationToken,
    /// The download that a user started, the one that fetches what a rank did without, and that of
    /// the draft head. Each cancels its own token when it ends.
    pub manual: Option<CancellationToken>,
    pub fill: Option<CancellationToken>,
    pub draft_head: Option<CancellationToken>,
    /// How much of the copy that was here `manual` has read.
    pub checked_bytes: Arc<AtomicU64>,
}

impl Model {
    pub fn is_pulling(&self) -> bool {
        self.manual.as_ref().is_some_and(|task| !task.is_cancelled())
    }
}

impl Service {
    pub fn with_model<T>(&self, shard: &Shard, visit: impl FnOnce(&mut Model) -> T) -> T {
        let id = &shard.model_card.model_id;
        let mut models = self.models.lock();
        let idle: Vec<ModelId> =
            models.keys().filter(|other| *other != id && self.is_idle(other)).cloned().collect();
        for forgotten in idle.iter().skip(MAX_IDLE_MODELS) {
            if let Some(model) = models.remove(forgotten) {
                model.cancel.cancel();
            }
        }
        let new = || Model {
            shard: shard.clone(),
            failure: None,
            is_cancelled: false,
            cancel: self.stop.child_token(),
            manual: None,
            fill: None,
            draft_head: None,
            checked_bytes: Arc::default(),
        };
        let model = models.entry(id.clone()).or_insert_with(new);
        model.shard = shard.clone();
        visit(model)
    }

    pub fn is_idle(&self, model: &ModelId) -> bool {
        self.hub.progress(model).is_none()
    }

    /// Of the model's own files, or else of its base's.
    pub fn progress(&self, card: &ModelCard) -> Option<DownloadProgress> {
        self.hub.progress(&card.model_id).or_else(|| self.hub.progress(card.adapter_base.as_ref()?))
    }

    /// Among the models that have been asked for.
    pub fn adapters_of(&self, base: &ModelId) -> Vec<ModelId> {
        let models = self.models.lock();
        let cards = models.values().map(|model| &model.shard.model_card);
        let adapters = cards.filter(|card| card.adapter_base.as_ref() == Some(base));
        adapters.map(|card| card.model_id.clone()).collect()
    }

    pub async fn wait_until_idle(&self, models: &[ModelId]) {
        let deadline = Instant::now() + STOP_TIMEOUT;
        while !models.iter().all(|model| self.is_idle(model)) && Instant::now() < deadline {
            tokio::time::sleep(STOP_POLL).await;
        }
    }

    /// The folder of `files`, for which `model` waits. A failure stays in that model's status.
    pub async fn attempt(
        &self,
        model: &ModelId,
        files: &ModelId,
        need: &Need,
        cancel: &CancellationToken,
    ) -> Result<PathBuf, HubError> {
        if let Some(dir) = self.hub.present(files, need).await {
            return Ok(dir);
        }
        self.set_failure(model, None);
        let result = match cancel.run_until_cancelled(self.download(files, need)).await {
            Some(result) => result,
            None => {
                return Err(HubError::new(
                    ErrorKind::Cancelled,
                    format!("the download of {model} was cancelled"),
                ));
            }
        };
        self.set_failure(model, result.as_ref().err().map(ToString::to_string));
        result
    }

    /// The download that a user starts. Its failure stays in the status.
    pub async fn pull(self: Arc<Self>, shard: Shard, on_fetched: impl FnOnce()) {
        let model = &shard.model_card.model_id;
        let checked_bytes = Arc::<AtomicU64>::default();
        self.with_model(&shard, |model| model.checked_bytes = checked_bytes.clone());
        // First, so that a model which shows as complete has its tower and its draft head.
        for repo in shard.model_card.part_repos() {
            if let Err(error) = self.hub.pull(&repo, &Need::Part, &AtomicU64::default()).await {
                tracing::warn!("cannot get {repo}, which is a part of {model}: {error}");
            }
        }
        let mut pulled = self.hub.pull(model, &Need::All, &checked_bytes).await;
        if let (Ok(own), Some(base)) = (pulled.clone(), &shard.model_card.adapter_base) {
            self.changed.notify_one();
            let of_base = self.hub.pull(base, &Need::All, &checked_bytes).await;
            pulled = of_base.map(|of_base| if own == Pulled::Fetched { own } else { of_base });
        }
        if let Some(dir) = self.hub.present(shard.model_card.weights_id(), &Need::All).await {
            self.add_encoder(&shard, &dir).await;
        }
        if pulled == Ok(Pulled::Fetched) {
            self.scan().await;
            on_fetched();
        }
        let (hub, id) = (self.hub.clone(), model.clone());
        let failure = match pulled {
            Ok(_) => blocking(move || hub.fault(&id)).await,
            Err(error) => Some(error.to_string()),
        };
        self.set_failure(model, failure);
    }

    pub async fn add_encoder(&self, shard: &Shard, dir: &Path) {
        if self.enabled {
            self.hub.add_encoder(&shard.model_card, dir).await;
        }
    }

    /// A model runs on text alone if its tower cannot be had.
    pub async fn tower(&self, shard: &Shard, cancel: &CancellationToken) -> Option<PathBuf> {
        let repo = shard.model_card.tower_repo()?;
        let folder = cancel.run_until_cancelled(self.download(&repo, &Need::Part)).await?;
        folder
            .inspect_err(|error| tracing::warn!("cannot get the vision tower {repo}: {error}"))
            .ok()
    }

    pub async fn fetch_draft_head(self: Arc<Self>, shard: Shard) {
        let card = &shard.model_card;
        let warn = |error: &HubError| {
            tracing::warn!("cannot get the draft head of {}: {error}", card.model_id);
        };
        let mut has_head = card.profile.as_ref().is_some_and(|it| it.draft_head.is_some());
        if let Some(repo) = &card.draft_head_repo {
            has_head = self.download(repo, &Need::Part).await.inspect_err(warn).is_ok();
        }
        if has_head && let Err(error) = self.download(card.weights_id(), &Need::DraftHead).await {
            warn(&error);
        }
    }

    pub fn set_failure(&self, model: &ModelId, failure: Option<String>) {
        if let Some(model) = self.models.lock().get_mut(model) {
            model.failure = failure;
        }
        self.changed.notify_one();
    }

    async fn download(&self, model: &ModelId, need: &Need) -> Result<PathBuf, HubError> {
        if !self.enabled {
            let name = self.names.of(self.node_id.as_str());
            let message = format!("{model} is not on node {name}, which runs with --no-downloads");
            return self
                .hub
                .present(model, need)
                .await
                .ok_or_else(|| HubError::new(ErrorKind::NotFound, message));
        }
        self.hub.download(model, need).await
    }

    /// Fetches what a pipeline rank did without. Its runner is unaffected if this fails.
    pub async fn fill(self: Arc<Self>, shard: Shard) {
        let model = shard.model_card.weights_id();
        for failures in 0..FILL_TRIES {
            let (hub, id) = (self.hub.clone(), model.clone());
            let holding = blocking(move || hub.folders().holding(&id)).await;
            let Some(holding) = holding.filter(|holding| !holding.complete) else { return };
            let total = if holding.total > 0 {
                holding.total
            } else {
                shard.model_card.storage_size.in_bytes
            };
            let rest = total.saturating_sub(holding.downloaded);
            if free_bytes(&holding.folder.dir) < rest.saturating_add(rest.min(DISK_RESERVE)) {
                tracing::info!(
                    "the disk has no room for the rest of {model}; keeping this node's share only"
                );
                return;
            }
            match self.download(model, &Need::All).await {
                Ok(_) => return,
                // Offline, what is not found now may come with a peer.
                Err(error)
                    if failures + 1 < FILL_TRIES
                        && matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::NotFound) =>
                {
                    tokio::time::sleep(FIRST_FILL_RETRY * (1 << failures)).await;
                }
                Err(error) => {
                    return tracing::warn!("this node has only its share of {model}: {error}");
                }
            }
        }
    }
}
