//! Turns the differences between the state and what is reported or stored into events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_types::{
    Connection, Edge, EventKind, GenerationTask, InstanceId, InstanceLink, NodeId, NodeInfo,
    RunnerStatus, Task, TaskKind, TaskParams, TaskStatus,
};

use super::Round;
use crate::files::NodeAccess;
use crate::protocol::{Change, Report};
use crate::worker::is_permanent;

impl Round<'_> {
    pub(super) fn mirror_nodes(&mut self) {
        for node_id in self.state().topology.nodes.clone() {
            let follower = self.master.followers.get(&node_id);
            let has_stopped_working = follower.is_some_and(|it| !it.report.is_worker());
            if has_stopped_working || !self.view.members.contains(&node_id) {
                self.emit(EventKind::NodeTimedOut { node_id });
            }
        }
        if self.master.mirrored_version == Some(self.log.version) {
            return;
        }
        let mut workers = self.admitted_reports();
        workers.retain(|(_, report)| report.is_worker());
        self.mirror_facts(&workers);
        for (node, report) in &workers {
            self.mirror_edges(node, report);
            self.mirror_downloads(node, report);
            let known = self.log.replica.access.get(node);
            if report.access != *known.unwrap_or(&NodeAccess::default()) {
                self.change(Change::Access(node.clone(), report.access.clone()));
            }
        }
        self.master.mirrored_version = Some(self.log.version);
    }

    fn mirror_facts(&mut self, workers: &[(NodeId, Arc<Report>)]) {
        let is_cabling =
            |info: &NodeInfo| matches!(info, NodeInfo::MacThunderboltConnections { .. });
        let mut has_changed = false;
        for (node, report) in workers {
            let follower = self.master.followers.get_mut(node).expect("workers are followers");
            if follower.mirrored_facts == report.facts {
                continue;
            }
            has_changed = true;
            let known = std::mem::replace(&mut follower.mirrored_facts, report.facts.clone());
            for info in &report.facts {
                if !is_cabling(info) && !known.contains(info) {
                    self.emit_fact(node, info);
                }
            }
        }
        if !has_changed {
            return;
        }
        // A cable becomes an edge only if both of its ends are known by then, so cables come last.
        for (node, report) in workers {
            for info in report.facts.iter().filter(|info| is_cabling(info)) {
                self.emit_fact(node, info);
            }
        }
    }

    fn emit_fact(&mut self, node: &NodeId, info: &NodeInfo) {
        self.emit(EventKind::NodeGatheredInfo {
            node_id: node.clone(),
            when: self.view.wall_clock,
            info: info.clone(),
        });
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
                self.emit(EventKind::NodeDownloadRemoved {
                    node_id: node.clone(),
                    model_id: download.model_id().clone(),
                });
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
                let has_changed = match self.state().runners.get(id) {
                    Some(known @ RunnerStatus::Failed { .. }) => {
                        is_permanent(&runner.status) && !is_permanent(known)
                    }
                    known => known != Some(&runner.status),
                };
                if has_changed && rank.is_some_and(|rank| rank.runner == id) {
                    self.emit(EventKind::RunnerStatusUpdated {
                        runner_id: id.clone(),
                        runner_status: runner.status.clone(),
                    });
                }
            }
        }
    }

    pub(super) fn mirror_tasks(&mut self) {
        let reports = self.admitted_reports();
        let mut wanted = BTreeMap::new();
        for (runner_id, runner) in reports.iter().flat_map(|(_, report)| &report.runners) {
            if !self.state().runners.contains_key(runner_id) {
                continue;
            }
            for (task_id, command_id) in &runner.tasks {
                wanted.insert(task_id.clone(), (command_id, runner));
            }
        }
        for task_id in keys_missing_from(&self.state().tasks, &wanted) {
            self.emit(EventKind::TaskDeleted { task_id });
        }
        for (task_id, (command_id, runner)) in wanted {
            if self.state().tasks.contains_key(&task_id) {
                continue;
            }
            let model = runner.instance.model_id();
            let with = |params| GenerationTask::new(command_id.clone(), params);
            let kind = if runner.edits.contains(&task_id) {
                TaskKind::ImageEdits(with(TaskParams::for_image_model(model)))
            } else if runner.intent.card.makes_images() {
                TaskKind::ImageGeneration(with(TaskParams::for_image_model(model)))
            } else {
                TaskKind::TextGeneration(with(TaskParams::for_model(model)))
            };
            let task = Task {
                task_id: task_id.clone(),
                task_status: TaskStatus::Running,
                instance_id: runner.instance.instance_id.clone(),
                kind,
            };
            self.emit(EventKind::TaskCreated { task_id, task });
        }
    }

    pub(super) fn mirror_stored(&mut self) {
        let stored = self.view.stored;
        for model_id in keys_missing_from(&self.state().custom_model_cards, &stored.cards) {
            self.emit(EventKind::CustomModelCardDeleted { model_id });
        }
        for (model_id, card) in &stored.cards {
            if self.state().custom_model_cards.get(model_id) != Some(card) {
                self.emit(EventKind::CustomModelCardAdded { model_card: card.clone() });
            }
        }

        let links = stored.links.values().filter_map(|link| self.live_part(link));
        let links: BTreeMap<_, _> = links.map(|link| (link.link_id.clone(), link)).collect();
        for link_id in keys_missing_from(&self.state().instance_links, &links) {
            self.emit(EventKind::InstanceLinkDeleted { link_id });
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
            let intents = &self.log.replica.intents;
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

fn keys_missing_from<K: Clone + Ord, A, B>(
    present: &BTreeMap<K, A>,
    wanted: &BTreeMap<K, B>,
) -> Vec<K> {
    present.keys().filter(|key| !wanted.contains_key(*key)).cloned().collect()
}
