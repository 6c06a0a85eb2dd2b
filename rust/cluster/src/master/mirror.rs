//! Turns the differences between the state and what is reported or stored into events.

use std::collections::{BTreeMap, BTreeSet};

use exo_types::{
    Connection, Edge, EventKind, GenerationTask, InstanceId, InstanceLink, NodeId, NodeInfo,
    RunnerStatus, Task, TaskKind, TaskParams, TaskStatus,
};

use super::Round;
use crate::protocol::Report;
use crate::worker::is_permanent;

impl Round<'_> {
    pub(super) fn mirror_nodes(&mut self) {
        for node_id in self.state().topology.nodes.clone() {
            let follower = self.master.followers.get(&node_id);
            if !self.world.members.contains(&node_id)
                || follower.is_some_and(|follower| follower.report.facts.is_empty())
            {
                self.emit(EventKind::NodeTimedOut { node_id });
            }
        }
        let mut workers = self.admitted_reports();
        workers.retain(|(_, report)| !report.facts.is_empty());
        self.mirror_facts(&workers);
        for (node, report) in &workers {
            self.mirror_edges(node, report);
            self.mirror_downloads(node, report);
        }
    }

    fn mirror_facts(&mut self, workers: &[(NodeId, std::sync::Arc<Report>)]) {
        let is_cabling =
            |info: &&NodeInfo| matches!(info, NodeInfo::MacThunderboltConnections { .. });
        let mut news = Vec::new();
        let mut changed = false;
        for (node, report) in workers {
            let Some(follower) = self.master.followers.get_mut(node) else { continue };
            if follower.mirrored_facts != report.facts {
                let known = std::mem::replace(&mut follower.mirrored_facts, report.facts.clone());
                let fresh = report.facts.iter().filter(|it| !is_cabling(it) && !known.contains(it));
                news.extend(fresh.map(|info| (node, info)));
                changed = true;
            }
        }
        // A cable becomes an edge only if both of its ends are known by then, so cables come last.
        for (node, report) in workers.iter().filter(|_| changed) {
            news.extend(report.facts.iter().filter(is_cabling).map(|info| (node, info)));
        }
        for (node, info) in news {
            let (node_id, when, info) = (node.clone(), self.world.when, info.clone());
            self.emit(EventKind::NodeGatheredInfo { node_id, when, info });
        }
    }

    fn mirror_edges(&mut self, node: &NodeId, report: &Report) {
        let topology = &self.state().topology;
        let reported = report.edges.iter().filter(|(sink, _)| topology.contains(sink));
        let wanted: BTreeSet<_> =
            reported.map(|(sink, address)| (sink.clone(), Edge::socket(*address))).collect();
        let sinks = topology.connections.get(node).into_iter().flatten();
        let present: BTreeSet<_> = sinks
            .flat_map(|(sink, edges)| edges.iter().map(|edge| (sink.clone(), edge.clone())))
            .filter(|(_, edge)| !edge.is_rdma())
            .collect();
        let conn = |(sink, edge): &(NodeId, Edge)| Connection {
            source: node.clone(),
            sink: sink.clone(),
            edge: edge.clone(),
        };
        for gone in present.difference(&wanted) {
            self.emit(EventKind::TopologyEdgeDeleted { conn: conn(gone) });
        }
        for new in wanted.difference(&present) {
            self.emit(EventKind::TopologyEdgeCreated { conn: conn(new) });
        }
    }

    fn mirror_downloads(&mut self, node: &NodeId, report: &Report) {
        let present = self.state().downloads.get(node).cloned().unwrap_or_default();
        if present == report.downloads {
            return;
        }
        for download in &present {
            if !report.downloads.iter().any(|it| it.model_id() == download.model_id()) {
                let (node_id, model_id) = (node.clone(), download.model_id().clone());
                self.emit(EventKind::NodeDownloadRemoved { node_id, model_id });
            }
        }
        for download in &report.downloads {
            if download.node_id == *node
                && self.state().download(node, download.model_id()) != Some(download)
            {
                self.emit(EventKind::NodeDownloadProgress { download_progress: download.clone() });
            }
        }
    }

    pub(super) fn mirror_runners(&mut self) {
        for (node, report) in self.admitted_reports() {
            for (id, runner) in &report.runners {
                let instance = self.state().instances.get(&runner.instance.instance_id);
                let rank = instance.and_then(|instance| instance.rank_on(&node));
                // A failure stands until the instance is placed again, unless a graver one follows.
                let is_news = match self.state().runners.get(id) {
                    Some(known @ RunnerStatus::Failed { .. }) => {
                        is_permanent(&runner.status) && !is_permanent(known)
                    }
                    known => known != Some(&runner.status),
                };
                if is_news && rank.is_some_and(|rank| rank.runner == id) {
                    let (runner_id, runner_status) = (id.clone(), runner.status.clone());
                    self.emit(EventKind::RunnerStatusUpdated { runner_id, runner_status });
                }
            }
        }
    }

    pub(super) fn mirror_tasks(&mut self) {
        let reports = self.admitted_reports();
        let runners = reports.iter().flat_map(|(_, report)| &report.runners);
        let wanted: BTreeMap<_, _> = runners
            .filter(|(id, _)| self.state().runners.contains_key(*id))
            .flat_map(|(_, runner)| {
                runner.tasks.iter().map(move |(task, command)| (task, (command, &runner.instance)))
            })
            .collect();
        for task_id in self.state().tasks.keys().cloned().collect::<Vec<_>>() {
            if !wanted.contains_key(&task_id) {
                self.emit(EventKind::TaskDeleted { task_id });
            }
        }
        for (task_id, (command, instance)) in wanted {
            if !self.state().tasks.contains_key(task_id) {
                let params = TaskParams::for_model(instance.model_id());
                let task = Task {
                    task_id: task_id.clone(),
                    task_status: TaskStatus::Running,
                    instance_id: instance.instance_id.clone(),
                    kind: TaskKind::TextGeneration(GenerationTask::new(command.clone(), params)),
                };
                self.emit(EventKind::TaskCreated { task_id: task_id.clone(), task });
            }
        }
    }

    pub(super) fn mirror_stored(&mut self) {
        let stored = self.world.stored;
        for model_id in self.state().custom_model_cards.keys().cloned().collect::<Vec<_>>() {
            if !stored.cards.contains_key(&model_id) {
                self.emit(EventKind::CustomModelCardDeleted { model_id });
            }
        }
        for (model_id, card) in &stored.cards {
            if self.state().custom_model_cards.get(model_id) != Some(card) {
                self.emit(EventKind::CustomModelCardAdded { model_card: card.clone() });
            }
        }

        let links = stored.links.values().filter_map(|link| self.live_part(link));
        let links: BTreeMap<_, _> = links.map(|link| (link.link_id.clone(), link)).collect();
        for link_id in self.state().instance_links.keys().cloned().collect::<Vec<_>>() {
            if !links.contains_key(&link_id) {
                self.emit(EventKind::InstanceLinkDeleted { link_id });
            }
        }
        for (link_id, link) in links {
            if self.state().instance_links.get(&link_id) != Some(&link) {
                self.emit(EventKind::InstanceLinkCreated { link });
            }
        }
    }

    /// The link without its deleted instances, unless that empties a side.
    fn live_part(&self, link: &InstanceLink) -> Option<InstanceLink> {
        let live = |ids: &[InstanceId]| {
            let intents = &self.ledger.replica.intents;
            let live: Vec<_> = ids.iter().filter(|id| intents.contains_key(*id)).cloned().collect();
            (!live.is_empty()).then_some(live)
        };
        Some(InstanceLink {
            link_id: link.link_id.clone(),
            prefill_instances: live(&link.prefill_instances)?,
            decode_instances: live(&link.decode_instances)?,
        })
    }
}
