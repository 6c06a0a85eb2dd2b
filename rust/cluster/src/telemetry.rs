//! Figures that change too often to be events. Only each node's last value is kept.

use std::sync::Arc;

use exo_types::{
    DiskUsage, Download, DownloadKind, LinkMeasurement, Memory, MemoryUsage, NodeCompute, NodeId,
    State, SystemProfile,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Telemetry {
    pub memory: MemoryUsage,
    /// What runners held of their reservations when `memory` was read.
    pub held: Memory,
    /// The same for `compute.gpu_available`.
    pub gpu_held: Memory,
    pub disk: Option<DiskUsage>,
    pub system: Option<SystemProfile>,
    pub compute: NodeCompute,
    pub links: Vec<LinkMeasurement>,
    /// The progress of downloads under way.
    pub downloads: Vec<Arc<Download>>,
}

impl Telemetry {
    /// The bytes that the node's runners can have together.
    pub(crate) fn room(&self) -> u64 {
        let (available, held) = match self.compute.gpu_available {
            Some(available) => (available, self.gpu_held),
            None => (self.memory.ram_available, self.held),
        };
        let room = available.in_bytes.saturating_add(held.in_bytes);
        self.compute.working_set.map_or(room, |limit| room.min(limit.in_bytes))
    }

    /// Writes these figures into `state` as the node's.
    pub(crate) fn lay_over(&self, node: &NodeId, state: &mut State) {
        state.node_memory.insert(node.clone(), self.memory);
        if let Some(disk) = self.disk {
            state.node_disk.insert(node.clone(), disk);
        }
        if let Some(system) = self.system {
            state.node_system.insert(node.clone(), system);
        }
        if self.compute != NodeCompute::default() {
            state.node_compute.insert(node.clone(), self.compute);
        }
        if !self.links.is_empty() {
            state.node_links.insert(node.clone(), self.links.clone());
        }
        let Some(downloads) = state.downloads.get_mut(node) else { return };
        for download in downloads.iter_mut().filter(|download| is_ongoing(download)) {
            let fresh = self.downloads.iter().find(|fresh| fresh.model_id() == download.model_id());
            if let Some(fresh) = fresh {
                *download = fresh.clone();
            }
        }
    }
}

pub fn is_ongoing(download: &Download) -> bool {
    matches!(download.kind, DownloadKind::Ongoing { .. })
}
