//! The history's entries about downloads.

use std::collections::BTreeMap;

use exo_types::{DownloadKind, ModelId, NodeId, State};

use super::{HistoryKind, Knowledge, News};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unfinished,
    Failed,
}

/// Each node's models that are not complete.
#[derive(Default)]
pub(super) struct Downloads(BTreeMap<NodeId, BTreeMap<ModelId, Stage>>);

impl Downloads {
    /// What a node had when it was first seen is no news.
    pub fn compare(&mut self, state: &State, knowledge: Knowledge, news: &mut News<'_>) {
        if knowledge == Knowledge::Whole {
            self.0.retain(|node, _| state.topology.contains(node));
        }
        for node in &state.topology.nodes {
            let before = self.0.remove(node);
            let mut stages = BTreeMap::new();
            for download in state.downloads.get(node).into_iter().flatten() {
                let model = download.model_id();
                let stage = before.as_ref().and_then(|before| before.get(model).copied());
                match &download.kind {
                    DownloadKind::Completed { total, .. } if stage.is_some() => {
                        let name = news.names.of(node);
                        let message = format!("{name} has downloaded {model} ({total})");
                        news.info(HistoryKind::DownloadFinished, message);
                    }
                    DownloadKind::Completed { .. } => {}
                    DownloadKind::Failed { error_message } => {
                        if before.is_some() && stage != Some(Stage::Failed) {
                            let name = news.names.of(node);
                            let message =
                                format!("{name} could not download {model}: {error_message}");
                            news.warn(HistoryKind::DownloadFailed, message);
                        }
                        stages.insert(model.clone(), Stage::Failed);
                    }
                    DownloadKind::Pending { .. } | DownloadKind::Ongoing { .. } => {
                        stages.insert(model.clone(), Stage::Unfinished);
                    }
                }
            }
            self.0.insert(node.clone(), stages);
        }
    }
}
