//! The node's download service: gets the files that its runners need, runs the downloads that
//! users ask for, reports on both, and serves model files to peers.

mod link;
mod status;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_hub::{ErrorKind, Hub, HubError, Need, blocking, free_bytes};
use exo_net::Net;
use exo_types::{Download, ModelId, NodeId, Shard, ShardKind};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

/// How many models' last outcomes are remembered once nothing of theirs is running.
const MAX_IDLE_MODELS: usize = 64;
/// What fetching the rest of a model leaves free: this, or the size of that rest if it is less.
const DISK_RESERVE: u64 = 4 << 30;
const FILL_TRIES: u32 = 8;
const FIRST_FILL_RETRY: Duration = Duration::from_secs(2);
/// For cancelled downloads to let go of their files.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const STOP_POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct DownloadError {
    pub message: String,
    /// It would fail again until the user changes something.
    pub permanent: bool,
}

impl From<HubError> for DownloadError {
    fn from(error: HubError) -> Self {
        Self { permanent: error.is_permanent(), message: error.to_string() }
    }
}

/// Dropping the last clone stops the service.
#[derive(Clone)]
pub struct Downloads {
    service: Arc<Service>,
    _running: Arc<DropGuard>,
}

struct Service {
    node_id: NodeId,
    hub: Hub,
    enabled: bool,
    models: Mutex<BTreeMap<ModelId, Model>>,
    statuses: watch::Sender<BTreeMap<ModelId, Download>>,
    changed: Notify,
    scanning: tokio::sync::Mutex<()>,
    stop: CancellationToken,
}

/// A model that has been asked for.
struct Model {
    shard: Shard,
    failure: Option<String>,
    /// Stops everything that is downloading it.
    cancel: CancellationToken,
    /// The download that a user started, and the one that fetches what a rank did without. Each
    /// cancels its own token when it ends.
    manual: Option<CancellationToken>,
    fill: Option<CancellationToken>,
}

impl Downloads {
    /// Returns once the models on disk are in [`Self::statuses`]. Unless it is `enabled`, the
    /// service only finds and serves those.
    pub async fn start(
        node_id: NodeId,
        hub: Hub,
        net: &Net,
        enabled: bool,
    ) -> exo_net::Result<Self> {
        let listener = net.listen(link::SERVICE)?;
        hub.set_peers(Some(Arc::new(link::Link(net.clone()))));
        let service = Arc::new(Service {
            node_id,
            hub,
            enabled,
            models: Mutex::default(),
            statuses: watch::Sender::default(),
            changed: Notify::new(),
            scanning: Default::default(),
            stop: CancellationToken::new(),
        });
        let downloads =
            Self { _running: service.stop.clone().drop_guard().into(), service: service.clone() };
        tokio::spawn(async move {
            let work = async {
                tokio::join!(link::serve(service.hub.clone(), listener), service.report())
            };
            service.stop.run_until_cancelled(work).await;
            service.hub.set_peers(None);
        });
        downloads.rescan().await;
        Ok(downloads)
    }

    /// The model's folder, as soon as it has this shard's files. The rest then follows in the
    /// background if the disk has room, so that this node can take over from another. Dropping the
    /// future withdraws the need, but leaves a download that a user started running.
    pub async fn ensure(&self, shard: Shard) -> Result<PathBuf, DownloadError> {
        let model = shard.model_card.model_id.clone();
        let need = match shard.kind {
            ShardKind::Pipeline if shard.world_size > 1 => {
                Need::Layers { layers: shard.layers(), total: shard.n_layers }
            }
            _ => Need::All,
        };
        let cancel = self.service.with_model(&shard, |model| model.cancel.clone());
        let dir = match self.service.hub.present(&model, &need).await {
            Some(dir) => dir,
            None => self.service.attempt(&model, &need, &cancel).await?,
        };
        if need != Need::All && self.service.enabled {
            self.spawn_once(&shard, |model| &mut model.fill, Service::fill);
        }
        Ok(dir)
    }

    /// The folder of the vision tower, if the card keeps that in another repository.
    pub async fn ensure_tower(&self, shard: &Shard) -> Option<PathBuf> {
        let cancel = self.service.with_model(shard, |model| model.cancel.clone());
        self.service.tower(shard, &cancel).await
    }

    /// Starts downloading the whole model. The outcome shows in [`Self::statuses`].
    pub fn begin(&self, shard: Shard) {
        // Now, so that whoever asked cannot take an earlier failure for this download's.
        self.service.set_failure(&shard.model_card.model_id, None);
        self.spawn_once(
            &shard,
            |model| &mut model.manual,
            async |service, shard, cancel| {
                // First, so that a model which shows as complete has its tower.
                service.tower(&shard, &cancel).await;
                // The status carries the error.
                let _ = service.attempt(&shard.model_card.model_id, &Need::All, &cancel).await;
            },
        );
    }

    /// Stops fetching the rest of a model that no runner here uses any more.
    pub fn release(&self, model: &ModelId) {
        if let Some(fill) =
            self.service.models.lock().get_mut(model).and_then(|model| model.fill.take())
        {
            fill.cancel();
        }
    }

    /// Stops every download of the model, and keeps what has arrived.
    pub fn cancel(&self, model: &ModelId) {
        if let Some(model) = self.service.models.lock().get_mut(model) {
            std::mem::replace(&mut model.cancel, self.service.stop.child_token()).cancel();
            model.failure = None;
        }
        self.service.changed.notify_one();
    }

    /// Stops every download of the model and removes its files, unless they are read-only.
    pub async fn delete(&self, model: &ModelId) -> Result<(), DownloadError> {
        // Clients wait to see a deleted model turn pending, so its status stays.
        let status = self.service.statuses.borrow().get(model).cloned();
        if let Some(status) = status {
            self.service.with_model(&status.shard_metadata, |_| ());
        }
        self.cancel(model);
        self.service.wait_until_idle(std::slice::from_ref(model)).await;
        let (hub, model) = (self.service.hub.clone(), model.clone());
        let deleted = blocking(move || hub.folders().delete(&model)).await;
        self.rescan().await;
        Ok(deleted?)
    }

    /// The models that are on disk or have been asked for. Progress changes it at most once a
    /// second, and a folder that someone copies in shows as soon.
    pub fn statuses(&self) -> watch::Receiver<BTreeMap<ModelId, Download>> {
        self.service.statuses.subscribe()
    }

    /// Returns once [`Self::statuses`] shows the disk as it is now.
    pub async fn rescan(&self) {
        self.service.scan().await;
    }

    pub async fn shutdown(&self) {
        self.service.stop.cancel();
        let models: Vec<ModelId> = self.service.models.lock().keys().cloned().collect();
        self.service.wait_until_idle(&models).await;
    }

    /// Runs `work`, unless the model's task in that `slot` still runs.
    fn spawn_once<F: Future<Output = ()> + Send + 'static>(
        &self,
        shard: &Shard,
        slot: fn(&mut Model) -> &mut Option<CancellationToken>,
        work: impl FnOnce(Arc<Service>, Shard, CancellationToken) -> F,
    ) {
        let token = self.service.with_model(shard, |model| {
            let token = model.cancel.child_token();
            slot(model)
                .as_ref()
                .is_none_or(CancellationToken::is_cancelled)
                .then(|| slot(model).insert(token).clone())
        });
        let Some(token) = token else { return };
        let work = work(self.service.clone(), shard.clone(), token.clone());
        tokio::spawn(async move {
            token.run_until_cancelled(work).await;
            token.cancel();
        });
    }
}

impl Service {
    fn with_model<T>(&self, shard: &Shard, visit: impl FnOnce(&mut Model) -> T) -> T {
        let id = &shard.model_card.model_id;
        let mut models = self.models.lock();
        let idle: Vec<ModelId> =
            models.keys().filter(|other| *other != id && self.is_idle(other)).cloned().collect();
        for forgotten in idle.iter().skip(MAX_IDLE_MODELS) {
            models.remove(forgotten).inspect(|model| model.cancel.cancel());
        }
        let new = || Model {
            shard: shard.clone(),
            failure: None,
            cancel: self.stop.child_token(),
            manual: None,
            fill: None,
        };
        let model = models.entry(id.clone()).or_insert_with(new);
        model.shard = shard.clone();
        visit(model)
    }

    fn is_idle(&self, model: &ModelId) -> bool {
        self.hub.progress(model).is_none()
    }

    async fn wait_until_idle(&self, models: &[ModelId]) {
        let deadline = Instant::now() + STOP_TIMEOUT;
        while !models.iter().all(|model| self.is_idle(model)) && Instant::now() < deadline {
            tokio::time::sleep(STOP_POLL).await;
        }
    }

    /// A download that someone waits for, whose failure stays in the status.
    async fn attempt(
        &self,
        model: &ModelId,
        need: &Need,
        cancel: &CancellationToken,
    ) -> Result<PathBuf, HubError> {
        self.set_failure(model, None);
        let result = match cancel.run_until_cancelled(self.download(model, need)).await {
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

    /// A model runs on text alone if its tower cannot be had.
    async fn tower(&self, shard: &Shard, cancel: &CancellationToken) -> Option<PathBuf> {
        let repo = shard.model_card.tower_repo()?;
        let folder = cancel.run_until_cancelled(self.download(&repo, &Need::Tower)).await?;
        folder
            .inspect_err(|error| tracing::warn!("cannot get the vision tower {repo}: {error}"))
            .ok()
    }

    fn set_failure(&self, model: &ModelId, failure: Option<String>) {
        if let Some(model) = self.models.lock().get_mut(model) {
            model.failure = failure;
        }
        self.changed.notify_one();
    }

    async fn download(&self, model: &ModelId, need: &Need) -> Result<PathBuf, HubError> {
        if !self.enabled {
            let message =
                format!("{model} is not on node {}, which runs with --no-downloads", self.node_id);
            return self
                .hub
                .present(model, need)
                .await
                .ok_or_else(|| HubError::new(ErrorKind::NotFound, message));
        }
        self.hub.download(model, need).await
    }

    /// Fetches what a pipeline rank did without. Its runner is unaffected if this fails.
    async fn fill(self: Arc<Self>, shard: Shard, _: CancellationToken) {
        let model = &shard.model_card.model_id;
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
