//! Which nodes have a model's files or can get them, and which have lately failed to start it.

use std::collections::BTreeMap;

use exo_types::{DownloadKind, Memory, ModelCard, ModelId, NodeId, State};
use serde::{Deserialize, Serialize};

use crate::placement::{Limit, label};
use crate::telemetry::is_ongoing;

/// Where a node may get the files that it lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileSource {
    #[default]
    HubOrPeers,
    /// It is offline.
    Peers,
    /// It runs with `--no-downloads`.
    None,
}

/// What placement knows of a node beyond exo's state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeAccess {
    pub source: FileSource,
    /// The models for which it is passed over, each with its error.
    pub failed: BTreeMap<ModelId, String>,
}

/// The nodes that a search may use. Each kind includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Candidates {
    /// They have the whole model.
    Holders,
    /// They have a source for the whole model, and the disk.
    Fetchers,
    /// They may be able to get a share of it.
    Unfailed,
    /// Also those that have failed to start it.
    Possible,
    /// Whatever the files, as if only memory and links mattered.
    All,
}

/// How one node stands with one model.
struct Standing {
    /// The narrowest kind that includes the node, if it has not failed.
    kind: Candidates,
    /// The most that it can store of the model, if that is known to be less than all.
    disk_bytes: Option<u64>,
}

/// One model's files across the cluster.
pub(crate) struct Files<'a> {
    pub state: &'a State,
    pub access: &'a BTreeMap<NodeId, NodeAccess>,
    pub card: &'a ModelCard,
}

impl Files<'_> {
    /// What keeps a search to the candidates.
    pub fn limits(&self, candidates: Candidates) -> BTreeMap<NodeId, Limit> {
        let mut limits = BTreeMap::new();
        if candidates == Candidates::All {
            return limits;
        }
        for node in &self.state.topology.nodes {
            let standing = self.standing(node);
            let is_passed_over = candidates < Candidates::Possible && self.failure(node).is_some();
            if is_passed_over || standing.kind > candidates {
                limits.insert(node.clone(), Limit::Excluded);
            } else if let Some(bytes) = standing.disk_bytes {
                limits.insert(node.clone(), Limit::Disk(bytes));
            }
        }
        limits
    }

    /// Whether the model cannot enter the cluster: no node has any of it, or may ask the Hub.
    pub fn have_no_source(&self) -> bool {
        let is_source = |node| self.source(node) == FileSource::HubOrPeers || self.has_some(node);
        !self.state.topology.nodes.iter().any(is_source)
    }

    pub fn has_any_failed(&self) -> bool {
        self.state.topology.nodes.iter().any(|node| self.failure(node).is_some())
    }

    /// For each node that is not a candidate or is short of disk, why, and what to do about it.
    pub fn obstacles(&self, candidates: Candidates) -> Vec<String> {
        let limits = self.limits(candidates);
        limits.keys().map(|node| self.obstacle(node, candidates)).collect()
    }

    fn obstacle(&self, node: &NodeId, candidates: Candidates) -> String {
        let name = label(self.state, node);
        if let Some(error) = self.failure(node).filter(|_| candidates < Candidates::Possible) {
            return format!("{name} has failed to start it: {error}");
        }
        match (self.standing(node).disk_bytes, self.source(node)) {
            (Some(bytes), _) => {
                let size = self.card.storage_size;
                let lacking = Memory::from(size.in_bytes - bytes);
                format!(
                    "{name} has too little disk space for its {size}: free {lacking} there, or \
                     add a folder to EXO_MODELS_DIRS"
                )
            }
            (None, FileSource::None) => format!(
                "{name} lacks the files and runs with --no-downloads: copy them there, or restart \
                 it without that flag"
            ),
            (None, FileSource::Peers) => format!(
                "{name} lacks the files and is offline, with no peer to copy them from: copy them \
                 there, or restart it online"
            ),
            (None, FileSource::HubOrPeers) => format!("{name} lacks the files"),
        }
    }

    fn standing(&self, node: &NodeId) -> Standing {
        let unlimited = |kind| Standing { kind, disk_bytes: None };
        if self.has_all(node) {
            return unlimited(Candidates::Holders);
        }
        let nodes = || self.state.topology.nodes.iter();
        let kind = match self.source(node) {
            FileSource::HubOrPeers => Candidates::Fetchers,
            FileSource::Peers if nodes().any(|peer| self.has_all(peer)) => Candidates::Fetchers,
            // A peer may be downloading the model, or about to.
            FileSource::Peers if !self.have_no_source() => Candidates::Unfailed,
            // What it has may be its share.
            FileSource::None if self.has_some(node) => return unlimited(Candidates::Unfailed),
            FileSource::Peers | FileSource::None => return unlimited(Candidates::All),
        };

        let size = self.card.storage_size.in_bytes;
        let disk = self.state.node_disk.get(node).filter(|disk| disk.total.in_bytes > 0);
        let free = disk.map_or(u64::MAX, |disk| disk.available.in_bytes);
        // An adapter's status counts its base, but a node may have only the base.
        let stored = self.stored_bytes(node, &self.card.model_id);
        let stored =
            stored.map(|own| own.max(self.stored_bytes(node, self.card.weights_id()).unwrap_or(0)));
        match stored.map(|stored| stored.saturating_add(free)) {
            _ if free >= size => unlimited(kind),
            Some(bytes) if bytes >= size => unlimited(kind),
            disk_bytes => Standing { kind: Candidates::Unfailed, disk_bytes },
        }
    }

    fn source(&self, node: &NodeId) -> FileSource {
        self.access.get(node).map(|access| access.source).unwrap_or_default()
    }

    fn failure(&self, node: &NodeId) -> Option<&String> {
        self.access.get(node)?.failed.get(&self.card.model_id)
    }

    fn has_all(&self, node: &NodeId) -> bool {
        self.state.download(node, &self.card.model_id).is_some_and(|it| it.is_complete())
    }

    /// A node that has a part, and is fetching no more, may well have all that its rank needs.
    pub fn must_download(&self, node: &NodeId) -> bool {
        let download = self.state.download(node, &self.card.model_id);
        !self.has_some(node) || download.is_some_and(|download| is_ongoing(download))
    }

    fn has_some(&self, node: &NodeId) -> bool {
        self.has_all(node)
            || self.stored_bytes(node, &self.card.model_id).is_some_and(|bytes| bytes > 0)
    }

    /// Unset after a failed download, whose status does not say how far it got.
    fn stored_bytes(&self, node: &NodeId, model: &ModelId) -> Option<u64> {
        let Some(download) = self.state.download(node, model) else { return Some(0) };
        match &download.kind {
            DownloadKind::Pending { downloaded, .. } => Some(downloaded.in_bytes),
            DownloadKind::Ongoing { download_progress } => {
                Some(download_progress.downloaded.in_bytes)
            }
            DownloadKind::Completed { total, .. } => Some(total.in_bytes),
            DownloadKind::Failed { .. } => None,
        }
    }
}
