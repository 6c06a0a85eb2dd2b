//! How much of a model a node has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::json::union;
use crate::{Memory, ModelId, NodeId, Shard};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Download {
    pub node_id: NodeId,
    pub shard_metadata: Shard,
    #[serde(default)]
    pub model_directory: String,
    #[serde(skip_serializing)]
    pub kind: DownloadKind,
}
union!(struct Download);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DownloadKind {
    #[serde(rename = "DownloadPending")]
    Pending {
        #[serde(default)]
        downloaded: Memory,
        #[serde(default)]
        total: Memory,
    },
    #[serde(rename = "DownloadOngoing")]
    Ongoing { download_progress: DownloadProgress },
    #[serde(rename = "DownloadCompleted")]
    Completed {
        total: Memory,
        #[serde(default)]
        read_only: bool,
    },
    #[serde(rename = "DownloadFailed")]
    Failed { error_message: String },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DownloadProgress {
    pub total: Memory,
    pub downloaded: Memory,
    pub downloaded_this_session: Memory,
    pub completed_files: usize,
    pub total_files: usize,
    /// Bytes a second.
    pub speed: f64,
    pub eta_ms: u64,
    /// By path in the repository.
    pub files: BTreeMap<String, DownloadProgress>,
}

impl Download {
    pub fn model_id(&self) -> &ModelId {
        &self.shard_metadata.model_card.model_id
    }

    pub fn is_complete(&self) -> bool {
        matches!(self.kind, DownloadKind::Completed { .. })
    }

    /// The part that is on disk, from 0 to 1.
    pub fn fraction(&self) -> f64 {
        let (downloaded, total) = match &self.kind {
            DownloadKind::Completed { .. } => return 1.0,
            DownloadKind::Failed { .. } => return 0.0,
            DownloadKind::Pending { downloaded, total } => (downloaded, total),
            DownloadKind::Ongoing { download_progress } => {
                (&download_progress.downloaded, &download_progress.total)
            }
        };
        downloaded.min(total).in_bytes as f64 / total.in_bytes.max(1) as f64
    }
}
