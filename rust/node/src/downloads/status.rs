//! Keeps the published statuses in step with the disk and the downloads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_hub::{Holding, Hub, blocking};
use exo_types::{Download, DownloadKind, ModelCard, ModelId, Shard};

use super::service::{Model, Service};

const PROGRESS_PERIOD: Duration = Duration::from_secs(1);
/// Catches what changes no folder, such as a file that is edited in place.
const SCAN_PERIOD: Duration = Duration::from_secs(60);

/// What the disk does not show of a model that has been asked for.
#[derive(Default)]
struct Outcome {
    failure: Option<String>,
    is_pulling: bool,
}

impl Service {
    /// Reports starts and ends at once, and progress and changes on disk once a second.
    pub(super) async fn report(&self) {
        let mut scanned = (0, Instant::now());
        loop {
            let asked =
                tokio::time::timeout(PROGRESS_PERIOD, self.changed.notified()).await.is_ok();
            let hub = self.hub.clone();
            let stamp = blocking(move || hub.stamp()).await;
            if asked
                || self.shows_ended_download()
                || stamp != scanned.0
                || scanned.1.elapsed() > SCAN_PERIOD
            {
                scanned = (stamp, Instant::now());
                self.scan().await;
            } else {
                self.statuses.send_if_modified(|statuses| self.add_progress(statuses));
            }
        }
    }

    pub(super) async fn scan(&self) {
        // An older scan must not finish after a newer one.
        let mut logged = self.scanning.lock().await;
        let outcome = |model: &Model| Outcome {
            failure: model.failure.clone(),
            is_pulling: model.is_pulling(),
        };
        let asked: Vec<(Shard, Outcome)> = self
            .models
            .lock()
            .values()
            .map(|model| (model.shard.clone(), outcome(model)))
            .collect();
        let hub = self.hub.clone();
        let (found, passed_over) = blocking(move || (survey(&hub, asked), hub.passed_over())).await;
        // Once a folder, since the reason keeps changing while one is copied in.
        for (dir, reason) in passed_over.iter().filter(|(dir, _)| !logged.contains(*dir)) {
            tracing::warn!("passing over {}: {reason}", dir.display());
        }
        *logged = passed_over.into_keys().collect();
        let download = |(model, (shard_metadata, model_directory, kind))| {
            (
                model,
                Download { node_id: self.node_id.clone(), shard_metadata, model_directory, kind },
            )
        };
        let mut fresh = found.into_iter().map(download).collect();
        self.add_progress(&mut fresh);
        self.statuses.send_if_modified(|statuses| std::mem::replace(statuses, fresh) != *statuses);
    }

    fn shows_ended_download(&self) -> bool {
        let ongoing = |status: &&Download| matches!(status.kind, DownloadKind::Ongoing { .. });
        self.statuses
            .borrow()
            .values()
            .filter(ongoing)
            .any(|status| self.progress(&status.shard_metadata.model_card).is_none())
    }

    /// True if anything changed.
    fn add_progress(&self, statuses: &mut BTreeMap<ModelId, Download>) -> bool {
        let mut changed = false;
        for status in statuses.values_mut().filter(|status| !status.is_complete()) {
            let card = &status.shard_metadata.model_card;
            let Some(mut download_progress) = self.progress(card) else { continue };
            if download_progress.total_files == 0 {
                download_progress.total = status.shard_metadata.model_card.storage_size;
            }
            let kind = DownloadKind::Ongoing { download_progress };
            changed |= std::mem::replace(&mut status.kind, kind) != status.kind;
        }
        changed
    }
}

/// The shard, folder and state of each model that is on disk or has been asked for. Blocks.
fn survey(
    hub: &Hub,
    asked: Vec<(Shard, Outcome)>,
) -> BTreeMap<ModelId, (Shard, String, DownloadKind)> {
    let on_disk = hub
        .local_cards(&[])
        .into_iter()
        .map(|card| (Shard::whole(card.into()), Outcome::default()));
    let by_id =
        |(shard, outcome): (Shard, _)| (shard.model_card.model_id.clone(), (shard, outcome));
    let models: BTreeMap<_, _> = on_disk.chain(asked).map(by_id).collect();
    let describe = |(model, (mut shard, outcome)): (ModelId, (Shard, Outcome))| {
        let holding = holding_of(hub, &shard.model_card);
        let dir = match &holding {
            Some(holding) => holding.folder.dir.clone(),
            None => hub.folders().default_root().join(model.folder_name()),
        };
        // A pull may yet repair the fault.
        let is_settled = holding.as_ref().is_some_and(|it| it.complete) && !outcome.is_pulling;
        let kind = match is_settled.then(|| hub.fault(&model)).flatten() {
            Some(fault) => DownloadKind::Failed { error_message: outcome.failure.unwrap_or(fault) },
            None => state(&shard.model_card, holding, outcome.failure),
        };
        // Every poll of the cluster's state carries this card.
        Arc::make_mut(&mut shard.model_card).profile = None;
        (model, (shard, dir.to_string_lossy().into_owned(), kind))
    };
    models.into_iter().map(describe).collect()
}

/// An adapter is complete only with its base, whose bytes count too. Blocks.
fn holding_of(hub: &Hub, card: &ModelCard) -> Option<Holding> {
    let own = hub.folders().holding(&card.model_id)?;
    let Some(base) = &card.adapter_base else { return Some(own) };
    let Some(base) = hub.folders().holding(base) else {
        return Some(Holding { complete: false, total: 0, ..own });
    };
    Some(Holding {
        complete: own.complete && base.complete,
        downloaded: own.downloaded + base.downloaded,
        total: if own.total.min(base.total) == 0 { 0 } else { own.total + base.total },
        ..own
    })
}

fn state(card: &ModelCard, holding: Option<Holding>, failure: Option<String>) -> DownloadKind {
    let known_total = holding.as_ref().map(|holding| holding.total).filter(|total| *total > 0);
    let total = known_total.map_or(card.storage_size, Into::into);
    match (holding, failure) {
        (Some(Holding { complete: true, folder, .. }), _) => {
            DownloadKind::Completed { total, read_only: folder.read_only }
        }
        (_, Some(error_message)) => DownloadKind::Failed { error_message },
        (holding, None) => DownloadKind::Pending {
            downloaded: holding.map_or(0, |holding| holding.downloaded).into(),
            total,
        },
    }
}
