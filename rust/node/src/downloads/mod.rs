//! The node's download service: gets the files that its runners need, runs the downloads that
//! users ask for, reports on both, and serves model files to peers.

mod link;
mod service;
mod status;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use exo_hub::{Hub, HubError, Need, blocking};
use exo_net::Net;
use exo_types::{Download, DownloadKind, ModelCard, ModelId, NodeId, Shard, ShardKind};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::service::{Model, Service};
use crate::names::Names;

/// How long a launch that has the model's files waits for a draft head, which only adds speed.
const DRAFT_HEAD_WAIT: Duration = Duration::from_secs(5);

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PullStatus {
    /// `done_bytes` counts what has been checked, and then what is in place.
    Running {
        done_bytes: u64,
    },
    Failed(String),
    Done,
}

/// Dropping the last clone stops the service.
#[derive(Clone)]
pub struct Downloads {
    service: Arc<Service>,
    _running: Arc<DropGuard>,
}

impl Downloads {
    /// Returns once the models on disk are in [`Self::statuses`]. Unless it is `enabled`, the
    /// service only finds and serves those.
    pub(crate) async fn start(
        node_id: NodeId,
        hub: Hub,
        net: &Net,
        names: &Names,
        enabled: bool,
    ) -> exo_net::Result<Self> {
        let listener = net.listen(link::SERVICE)?;
        let folders = hub.folders().clone();
        blocking(move || folders.recover_upgrades()).await;
        hub.set_peers(Some(Arc::new(link::Link(net.clone(), names.clone()))));
        let service = Arc::new(Service {
            node_id,
            names: names.clone(),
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

    /// The model's folder, or its base's, as soon as it has this shard's files. The rest follows in the
    /// background if the disk has room, so that this node can take over from another. Dropping the
    /// future withdraws the need, but leaves a download that a user started running.
    pub async fn ensure(&self, shard: Shard) -> Result<PathBuf, DownloadError> {
        let card = &shard.model_card;
        let need = match shard.kind {
            _ if card.makes_images() && shard.world_size > 1 => {
                Need::Blocks { blocks: shard.layers(), leads: shard.device_rank == 0 }
            }
            ShardKind::Pipeline if shard.world_size > 1 => {
                Need::Layers { layers: shard.layers(), total: shard.n_layers }
            }
            _ => Need::All,
        };
        let cancel = self.service.with_model(&shard, |model| model.cancel.clone());
        let dir = self.service.attempt(&card.model_id, card.weights_id(), &need, &cancel).await?;
        cancel.run_until_cancelled(self.service.add_encoder(&shard, &dir)).await;
        if need != Need::All && self.service.enabled {
            self.spawn_once(&shard, |model| &mut model.fill, Service::fill);
        }
        Ok(dir)
    }

    /// The model's own folder, if it is an adapter.
    pub async fn ensure_adapter(&self, shard: &Shard) -> Result<Option<PathBuf>, DownloadError> {
        if shard.model_card.adapter_base.is_none() {
            return Ok(None);
        }
        let model = &shard.model_card.model_id;
        let cancel = self.service.with_model(shard, |model| model.cancel.clone());
        Ok(Some(self.service.attempt(model, model, &Need::All, &cancel).await?))
    }

    /// The folder of the vision tower, if the card keeps that in another repository.
    pub async fn ensure_tower(&self, shard: &Shard) -> Option<PathBuf> {
        let cancel = self.service.with_model(shard, |model| model.cancel.clone());
        self.service.tower(shard, &cancel).await
    }

    /// Starts fetching what the rank that samples needs for a draft head, if the model has one.
    pub fn begin_draft_head(&self, shard: &Shard) {
        if self.service.enabled && !self.service.hub.config().offline {
            self.spawn_once(shard, |model| &mut model.draft_head, Service::fetch_draft_head);
        }
    }

    /// Waits briefly for [`Self::begin_draft_head`], which then goes on for the next launch. Gives
    /// the head's folder, if the card keeps that in another repository and it is here.
    pub async fn draft_head_folder(&self, shard: &Shard) -> Option<PathBuf> {
        let card = &shard.model_card;
        let download = self.service.with_model(shard, |model| model.draft_head.clone());
        if let Some(download) = download
            && tokio::time::timeout(DRAFT_HEAD_WAIT, download.cancelled()).await.is_err()
        {
            tracing::warn!("{} starts before its draft head has arrived", card.model_id);
        }
        self.service.hub.present(card.draft_head_repo.as_ref()?, &Need::Part).await
    }

    /// Starts downloading the whole model, or checking and repairing the copy that is here. The
    /// outcome shows in [`Self::statuses`] and [`Self::pull_status`].
    /// `on_fetched` is called if any file had to be fetched, once the model is whole.
    pub fn begin(&self, shard: Shard, on_fetched: impl FnOnce() + Send + 'static) {
        // Now, so that whoever asked cannot take an earlier failure for this download's.
        self.service.set_failure(&shard.model_card.model_id, None);
        self.service.with_model(&shard, |model| model.is_cancelled = false);
        let pull = |service: Arc<Service>, shard| service.pull(shard, on_fetched);
        self.spawn_once(&shard, |model| &mut model.manual, pull);
    }

    /// How the last [`Self::begin`] stands. A model's status cannot tell, since it shows as complete
    /// while its files are checked, and also after damage that only a hash reveals.
    pub fn pull_status(&self, model: &ModelId) -> PullStatus {
        let models = self.service.models.lock();
        let Some(model) = models.get(model) else { return PullStatus::Done };
        let progress = self.service.progress(&model.shard.model_card);
        let fetched = progress.filter(|it| it.total_files > 0).map(|it| it.downloaded.in_bytes);
        if model.is_pulling() {
            let done_bytes = fetched.unwrap_or_else(|| model.checked_bytes.load(Relaxed));
            return PullStatus::Running { done_bytes };
        }
        model.failure.clone().map_or(PullStatus::Done, PullStatus::Failed)
    }

    /// After an upgrade, since a status shows the card that the model was last asked for with.
    pub async fn replace_card(&self, card: Arc<ModelCard>) {
        if let Some(model) = self.service.models.lock().get_mut(&card.model_id) {
            model.shard = Shard::whole(card.clone());
        }
        self.rescan().await;
    }

    pub fn is_enabled(&self) -> bool {
        self.service.enabled
    }

    pub fn is_running(&self, model: &ModelId) -> bool {
        let is_pulling = self.service.models.lock().get(model).is_some_and(Model::is_pulling);
        is_pulling || !self.service.is_idle(model)
    }

    pub fn has_failed(&self, model: &ModelId) -> bool {
        self.service.models.lock().get(model).is_some_and(|model| model.failure.is_some())
    }

    pub fn is_paused(&self, model: &ModelId) -> bool {
        let is_cancelled = self.service.models.lock().get(model).is_some_and(|it| it.is_cancelled);
        self.service.statuses.borrow().get(model).is_some_and(|it| match it.kind {
            DownloadKind::Pending { .. } => true,
            // The status lags a cancel by a scan.
            DownloadKind::Ongoing { .. } => is_cancelled,
            DownloadKind::Completed { .. } | DownloadKind::Failed { .. } => false,
        })
    }

    /// Stops fetching the rest of a model that no runner here uses any more.
    pub fn release(&self, model: &ModelId) {
        if let Some(model) = self.service.models.lock().get_mut(model) {
            for task in [model.fill.take(), model.draft_head.take()].into_iter().flatten() {
                task.cancel();
            }
        }
    }

    /// Stops every download of the model, and keeps what has arrived.
    pub fn cancel(&self, model: &ModelId) {
        if let Some(model) = self.service.models.lock().get_mut(model) {
            std::mem::replace(&mut model.cancel, self.service.stop.child_token()).cancel();
            model.failure = None;
            model.is_cancelled = true;
        }
        self.service.changed.notify_one();
    }

    /// Stops every download of the model and removes its files, unless they are read-only. An
    /// adapter's base stays.
    pub async fn delete(&self, model: &ModelId) -> Result<(), DownloadError> {
        // Clients wait to see a deleted model turn pending, so its status stays.
        let status = self.service.statuses.borrow().get(model).cloned();
        if let Some(status) = status {
            self.service.with_model(&status.shard_metadata, |_| ());
        }
        self.cancel(model);
        // Its adapters' downloads write to its folder too.
        for adapter in self.service.adapters_of(model) {
            self.cancel(&adapter);
        }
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
        work: impl FnOnce(Arc<Service>, Shard) -> F,
    ) {
        let token = self.service.with_model(shard, |model| {
            let token = model.cancel.child_token();
            let running = slot(model);
            if running.as_ref().is_some_and(|task| !task.is_cancelled()) {
                return None;
            }
            Some(running.insert(token).clone())
        });
        let Some(token) = token else { return };
        let work = work(self.service.clone(), shard.clone());
        let service = self.service.clone();
        tokio::spawn(async move {
            token.run_until_cancelled(work).await;
            token.cancel();
            service.changed.notify_one();
        });
    }
}
