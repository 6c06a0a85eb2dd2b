//! Fetches the files for this node's ranks of successors, and launches none of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_types::{ModelCard, ModelId, RunnerId};

use super::setbacks::FailedStart;
use super::{RunnerEvent, Worker};
use crate::action::Action;
use crate::protocol::Report;
use crate::replica::Replica;
use crate::timing::Time;

pub(super) struct StagedRank {
    card: Arc<ModelCard>,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Fetching,
    Fetched,
    /// It has exited or been told to.
    Abandoned,
}

impl Worker {
    pub(super) fn stage_successors(&mut self, replica: &Replica, out: &mut Vec<Action>) {
        let mut wanted = BTreeMap::new();
        for successor in replica.handovers.values().filter_map(|handover| handover.successor()) {
            if let Some(rank) = successor.rank_on(&self.node) {
                wanted.insert(rank.runner, (successor, &rank.shard.model_card));
            }
        }
        let unwanted: Vec<_> =
            self.staged.keys().filter(|id| !wanted.contains_key(id)).cloned().collect();
        for id in unwanted {
            self.abandon(&id, out);
            self.staged.remove(&id);
        }
        for (id, (successor, card)) in wanted {
            if !self.staged.contains_key(id) && !self.stopping.contains(id) {
                let rank = StagedRank { card: card.clone(), progress: Progress::Fetching };
                self.staged.insert(id.clone(), rank);
                out.push(Action::Prepare { runner: id.clone(), instance: successor.clone() });
            }
        }
    }

    pub(super) fn on_staged_event(
        &mut self,
        now: Time,
        id: &RunnerId,
        event: RunnerEvent,
        out: &mut Vec<Action>,
    ) {
        let Some(rank) = self.staged.get_mut(id) else { return };
        match (event, rank.progress) {
            (RunnerEvent::Prepared, Progress::Fetching) => rank.progress = Progress::Fetched,
            (RunnerEvent::Failed(status), Progress::Fetching | Progress::Fetched) => {
                let (card, status) = (&rank.card, &status);
                self.setbacks
                    .add(now, FailedStart { runner: id, card, status, was_fetching: true });
                self.abandon(id, out);
            }
            (RunnerEvent::Outdated, Progress::Fetching | Progress::Fetched) => {
                self.abandon(id, out)
            }
            (RunnerEvent::Exited, _) => rank.progress = Progress::Abandoned,
            _ => return,
        }
        self.has_urgent_change = true;
    }

    pub(super) fn write_staged(&self, report: &mut Report) {
        let those = |progress| {
            let ranks = self.staged.iter().filter(|(_, rank)| rank.progress == progress);
            ranks.map(|(id, _)| id.clone()).collect()
        };
        report.fetched = those(Progress::Fetched);
        report.abandoned = those(Progress::Abandoned);
    }

    /// Call when some of the model's files are gone.
    pub(super) fn abandon_fetched(&mut self, model: &ModelId, out: &mut Vec<Action>) {
        let fetched = self
            .staged
            .iter()
            .filter(|(_, rank)| rank.progress == Progress::Fetched && rank.card.model_id == *model);
        for id in fetched.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.abandon(&id, out);
        }
    }

    fn abandon(&mut self, id: &RunnerId, out: &mut Vec<Action>) {
        let rank = self.staged.get_mut(id).expect("only staged ranks are abandoned");
        if rank.progress != Progress::Abandoned {
            rank.progress = Progress::Abandoned;
            self.stopping.insert(id.clone());
            out.push(Action::Stop(id.clone()));
        }
        self.has_urgent_change = true;
    }
}
