//! The tasks that turn time, the network, the storage and the downloader into the machine's inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_cluster::timing::TICK;
use exo_cluster::{Departure, Input, is_ongoing};
use exo_net::{Event, Events, Loss, Net};
use exo_types::{Download, ModelId};
use tokio::time::MissedTickBehavior;

use crate::cluster::{CLUSTER_TOPIC, Cluster};
use crate::config::NodeConfig;
use crate::downloads::Downloads;
use crate::error::Result;
use crate::home::ID_FILE;
use crate::store::Store;
use crate::tasks::Tasks;
use crate::warnings::{Warning, WarningKind, Warnings};
use crate::{journal, link_checks, probes, warnings};

#[derive(Clone)]
pub(crate) struct Feeds {
    pub config: Arc<NodeConfig>,
    pub cluster: Arc<Cluster>,
    pub warnings: Arc<Warnings>,
    pub tasks: Tasks,
}

impl Feeds {
    /// The machine has its first inputs by the time that this returns.
    pub fn start(
        &self,
        net: &Net,
        events: Events,
        store: Arc<Store>,
        downloads: &Downloads,
    ) -> Result<()> {
        let mut changes = net.storage().changes();
        store.reload();
        self.tasks.spawn(async move {
            while changes.changed().await.is_ok() {
                store.reload();
            }
        });
        if self.config.worker {
            self.follow_downloads(downloads);
            self.tasks.spawn(self.clone().follow_paths(net.clone()));
            self.tasks.spawn(link_checks::run(self.cluster.clone()));
        }
        self.tasks.spawn(self.clone().follow_telemetry(probes::PeerTelemetry::watch(net)?));
        self.tasks.spawn(self.clone().follow_network(events));
        self.tasks.spawn(self.clone().tick());
        self.tasks.spawn(warnings::log_hazards(self.cluster.clone()));
        Ok(())
    }

    async fn tick(self) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.cluster.input(Input::Tick);
        }
    }

    async fn follow_network(self, mut events: Events) {
        while let Some(event) = events.recv().await {
            match event {
                Event::PeerUp { node } => self.cluster.input(Input::PeerUp(node.into())),
                Event::PeerDown { node, loss } => {
                    let departure = match loss {
                        Loss::Closed => Departure::Closed,
                        Loss::Silent => Departure::Silent,
                    };
                    self.cluster.input(Input::PeerDown(node.into(), departure));
                }
                Event::Message { from, topic, payload } if topic == CLUSTER_TOPIC => {
                    match serde_json::from_slice(&payload) {
                        Ok(message) => {
                            self.cluster.input(Input::Message { from: from.into(), message });
                        }
                        Err(_) => self.warnings.add(unreadable(&from)),
                    }
                }
                Event::Message { .. } => {}
                Event::Warning(warning) => self.warnings.add(self.describe(&warning)),
                Event::Resolved(warning) => self.warnings.remove(&self.describe(&warning)),
            }
        }
    }

    fn describe(&self, warning: &exo_net::Warning) -> Warning {
        let message = warning.to_string();
        match warning {
            exo_net::Warning::Refused { node, .. } => {
                Warning::new(WarningKind::RefusedPeer, message).about(node)
            }
            exo_net::Warning::DuplicateNodeId { node } => {
                let file = self.config.folders.data.join(ID_FILE);
                let message = format!("{message} (this node's id is in {})", file.display());
                Warning::new(WarningKind::DuplicateNodeId, message).about(node)
            }
            exo_net::Warning::Storage(_) => Warning::new(WarningKind::Storage, message),
            exo_net::Warning::UnreachablePeer { peer, .. } => {
                Warning::new(WarningKind::UnreachablePeer, message).about(peer)
            }
            exo_net::Warning::Network(_) => Warning::new(WarningKind::Network, message),
        }
    }

    async fn follow_telemetry(self, mut readings: probes::PeerTelemetry) {
        while let Some((node, reading)) = readings.next().await {
            match reading {
                Ok(telemetry) => self.cluster.input(Input::Telemetry(node.into(), telemetry)),
                Err(_) => self.warnings.add(unreadable(&node)),
            }
        }
    }

    async fn follow_paths(self, net: Net) {
        let mut paths = net.paths();
        loop {
            let mut edges = BTreeSet::new();
            for (node, paths) in paths.borrow_and_update().iter() {
                edges.extend(paths.iter().map(|path| (node.as_str().into(), path.address)));
            }
            self.cluster.input(Input::Edges(edges));
            if paths.changed().await.is_err() {
                return;
            }
        }
    }

    /// Reports when a download starts, stops or ends. Its progress in between is telemetry.
    fn follow_downloads(&self, downloads: &Downloads) {
        let mut statuses = downloads.statuses();
        let mut reported = ReportedDownloads::new();
        let cluster = self.cluster.clone();
        // What is on the disk at the start is not logged.
        let on_disk = statuses.borrow_and_update().clone();
        report_downloads(&cluster, &mut reported, on_disk);
        self.tasks.spawn(async move {
            while statuses.changed().await.is_ok() {
                let latest = statuses.borrow_and_update().clone();
                for (model, now) in &latest {
                    let before = reported.get(model).map(Arc::as_ref);
                    if let Some(entry) = journal::download_entry(before, now) {
                        entry.log();
                    }
                }
                report_downloads(&cluster, &mut reported, latest);
            }
        });
    }
}

type ReportedDownloads = BTreeMap<ModelId, Arc<Download>>;

/// A download that is still running keeps its first report, so that progress makes no event.
fn report_downloads(
    cluster: &Cluster,
    reported: &mut ReportedDownloads,
    latest: BTreeMap<ModelId, Download>,
) {
    reported.retain(|model, old| is_ongoing(old) && latest.get(model).is_some_and(is_ongoing));
    for (model, download) in latest {
        reported.entry(model).or_insert_with(|| Arc::new(download));
    }
    cluster.input(Input::Downloads(reported.values().cloned().collect()));
}

fn unreadable(node: &str) -> Warning {
    let message = format!(
        "node {node} sends messages that this node cannot read; is it another version of exo?"
    );
    Warning::new(WarningKind::UnreadablePeer, message).about(node)
}
