//! Stand-ins for disks and downloads: slow, refused, cancelled, damaged and repaired.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::timing::Time;
use exo_cluster::{FileSource, Input};
use exo_types::{DiskUsage, Download, DownloadKind, DownloadProgress, ModelCard, ModelId, Shard};

use super::{GIB, Sim};

/// A host's models, and how it gets more.
pub struct Library {
    /// Read when the host starts.
    pub source: FileSource,
    pub free_bytes: u64,
    pub download_time: Duration,
    models: BTreeMap<ModelId, (Arc<ModelCard>, Files)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    Absent,
    Arriving {
        at: Time,
    },
    Refused,
    /// Those of one rank, and no more.
    Share,
    Intact,
    /// They pass for complete, and fail to load.
    Damaged,
}

/// What a runner that waits for its files finds.
pub(super) enum Fetch {
    Done,
    Waiting,
    Failed(&'static str),
}

impl Default for Library {
    fn default() -> Self {
        Self {
            source: FileSource::HubOrPeers,
            free_bytes: 1024 * GIB,
            download_time: Duration::ZERO,
            models: BTreeMap::new(),
        }
    }
}

impl Library {
    pub fn files(&self, model: &ModelId) -> Files {
        self.models.get(model).map_or(Files::Absent, |(_, files)| *files)
    }

    pub fn is_complete(&self, model: &ModelId) -> bool {
        matches!(self.files(model), Files::Intact | Files::Damaged)
    }

    pub(super) fn disk(&self) -> DiskUsage {
        DiskUsage { total: (1024 * GIB).into(), available: self.free_bytes.into() }
    }
}

impl Sim {
    /// The user pulls the model, or copies it in. That repairs damaged files.
    pub fn pull(&mut self, host: usize, card: &Arc<ModelCard>) {
        let was_damaged = self.hosts[host].library.files(&card.model_id) == Files::Damaged;
        self.set_files(host, card, Files::Intact);
        if was_damaged && self.is_up(host) {
            self.input(host, Input::FilesArrived(card.model_id.clone()));
        }
    }

    pub fn cancel_download(&mut self, host: usize, card: &Arc<ModelCard>) {
        if matches!(self.hosts[host].library.files(&card.model_id), Files::Arriving { .. }) {
            self.set_files(host, card, Files::Absent);
            self.fail_fetches(host, &card.model_id, "the download was cancelled");
        }
    }

    pub fn set_files(&mut self, host: usize, card: &Arc<ModelCard>, files: Files) {
        let models = &mut self.hosts[host].library.models;
        let before = models.insert(card.model_id.clone(), (card.clone(), files));
        if before.is_none_or(|(_, before)| before != files) && self.is_up(host) {
            self.report_downloads(host);
        }
    }

    /// Starts the download if need be.
    pub(super) fn fetch(&mut self, host: usize, card: &Arc<ModelCard>) -> Fetch {
        let model = &card.model_id;
        let library = &self.hosts[host].library;
        let at = match library.files(model) {
            Files::Share | Files::Intact | Files::Damaged => return Fetch::Done,
            Files::Arriving { at } => at,
            Files::Absent | Files::Refused => self.now + library.download_time,
        };
        let has_it = |&peer: &usize| self.hosts[peer].library.is_complete(model);
        let refusal = match library.source {
            FileSource::None => Some("it runs with --no-downloads"),
            FileSource::Peers if !self.peers_hearing(host).iter().any(has_it) => Some("offline"),
            _ if library.free_bytes < card.storage_size.in_bytes => Some("the disk is full"),
            _ => None,
        };
        let (files, fetch) = match refusal {
            Some(reason) => (Files::Refused, Fetch::Failed(reason)),
            None if at <= self.now => (Files::Intact, Fetch::Done),
            None => (Files::Arriving { at }, Fetch::Waiting),
        };
        self.set_files(host, card, files);
        fetch
    }

    pub(super) fn report_downloads(&mut self, host: usize) {
        let download = |(card, files): &(Arc<ModelCard>, Files)| {
            let total = card.storage_size;
            let kind = match files {
                Files::Absent => DownloadKind::Pending { downloaded: 0.into(), total },
                Files::Share => {
                    DownloadKind::Pending { downloaded: (total.in_bytes / 2).into(), total }
                }
                Files::Arriving { .. } => DownloadKind::Ongoing {
                    download_progress: DownloadProgress { total, ..DownloadProgress::default() },
                },
                Files::Refused => DownloadKind::Failed { error_message: "refused".into() },
                Files::Intact | Files::Damaged => {
                    DownloadKind::Completed { total, read_only: false }
                }
            };
            Arc::new(Download {
                node_id: self.hosts[host].id.clone(),
                shard_metadata: Shard::whole(card.clone()),
                model_directory: String::new(),
                kind,
            })
        };
        let downloads = self.hosts[host].library.models.values().map(download).collect();
        self.input(host, Input::Downloads(downloads));
    }
}
