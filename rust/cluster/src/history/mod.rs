//! What has happened to the cluster, in plain words, as this node has seen it since its start.
//!
//! Entries come from comparing the cluster with how it last stood. The master's events would not
//! do: a lost master announces nothing, and a snapshot skips them.

mod downloads;
mod instances;

use std::collections::VecDeque;

use exo_types::{NodeId, NodeNames, Timestamp};
use serde::Serialize;

use crate::protocol::Term;
use crate::replica::ReplicaLog;
use crate::roster::{Exit, Movement};
use crate::timing::{SETTLING_TIME, Time};

pub const HISTORY_LENGTH: usize = 200;
const MAX_MESSAGE_CHARS: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HistoryEntry {
    pub time: Timestamp,
    pub level: HistoryLevel,
    pub kind: HistoryKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryLevel {
    Info,
    Warning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryKind {
    NodeJoined,
    NodeLeft,
    MasterChanged,
    ModelLoaded,
    ModelMoved,
    ModelWaiting,
    ModelFailed,
    ModelUnloaded,
    DownloadFinished,
    DownloadFailed,
}

/// The cluster as it stands after an input.
pub(crate) struct Scene<'a> {
    pub now: Time,
    pub wall_clock: Timestamp,
    pub names: &'a NodeNames,
    pub movements: Vec<Movement>,
    pub master: &'a NodeId,
    /// Unset until the replica comes from that master.
    pub term: Option<Term>,
    pub log: &'a ReplicaLog,
}

/// Whether the state can be taken at its word about what it lacks. A new master may know nothing
/// at first, and learns what runs as the nodes report.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Knowledge {
    Partial,
    Whole,
}

/// The entries of one scene.
struct News<'a> {
    time: Timestamp,
    names: &'a NodeNames,
    entries: Vec<HistoryEntry>,
}

impl News<'_> {
    fn info(&mut self, kind: HistoryKind, message: String) {
        self.add(HistoryLevel::Info, kind, message);
    }

    fn warn(&mut self, kind: HistoryKind, message: String) {
        self.add(HistoryLevel::Warning, kind, message);
    }

    fn add(&mut self, level: HistoryLevel, kind: HistoryKind, mut message: String) {
        if let Some((end, _)) = message.char_indices().nth(MAX_MESSAGE_CHARS) {
            message.replace_range(end.., "…");
        }
        self.entries.push(HistoryEntry { time: self.time, level, kind, message });
    }

    fn movement(&mut self, own_id: &NodeId, movement: &Movement) {
        use HistoryKind::{NodeJoined, NodeLeft};
        let names = self.names;
        match movement {
            Movement::Joined(node) => {
                self.info(NodeJoined, format!("{} has joined", names.of(node)))
            }
            Movement::Found(node) => {
                let message = format!("{} has joined {}", names.of(own_id), names.of(node));
                self.info(NodeJoined, message);
            }
            Movement::Returned(node) => {
                self.info(NodeJoined, format!("{} is back", names.of(node)))
            }
            Movement::Left(node, exit) => {
                let (level, how) = match exit {
                    Exit::ShutDown => (HistoryLevel::Info, "it was shut down"),
                    Exit::Closed => {
                        (HistoryLevel::Warning, "its connection closed, so it may have crashed")
                    }
                    Exit::Silent => (
                        HistoryLevel::Warning,
                        "it stopped answering, so it may be asleep or cut off",
                    ),
                    Exit::Unwatched => (
                        HistoryLevel::Warning,
                        "this node was itself asleep or frozen, and lost touch with it",
                    ),
                };
                self.add(level, NodeLeft, format!("{} has left: {how}", names.of(node)));
            }
        }
    }
}

pub struct History {
    id: NodeId,
    entries: VecDeque<HistoryEntry>,
    count: u64,
    master: NodeId,
    term: Option<Term>,
    settled_at: Time,
    /// The replica's version at the last comparison, and how far it was trusted.
    compared: Option<(u64, Knowledge)>,
    instances: instances::Instances,
    downloads: downloads::Downloads,
}

impl History {
    pub(crate) fn new(id: NodeId) -> Self {
        Self {
            master: id.clone(),
            id,
            entries: VecDeque::new(),
            count: 0,
            term: None,
            settled_at: SETTLING_TIME,
            compared: None,
            instances: instances::Instances::default(),
            downloads: downloads::Downloads::default(),
        }
    }

    /// The last [`HISTORY_LENGTH`], oldest first.
    pub fn entries(&self) -> impl Iterator<Item = &HistoryEntry> {
        self.entries.iter()
    }

    /// How many entries there have ever been.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Those that were added since [`Self::count`] gave `count`.
    pub fn entries_since(&self, count: u64) -> impl Iterator<Item = &HistoryEntry> {
        let added = usize::try_from(self.count - count).unwrap_or(usize::MAX);
        self.entries.iter().skip(self.entries.len().saturating_sub(added))
    }

    pub(crate) fn observe(&mut self, scene: &Scene<'_>) {
        let mut news = News { time: scene.wall_clock, names: scene.names, entries: Vec::new() };
        for movement in &scene.movements {
            news.movement(&self.id, movement);
        }
        if *scene.master != self.master {
            self.master = scene.master.clone();
            let message = format!("the master is now {}", scene.names.of(scene.master));
            news.info(HistoryKind::MasterChanged, message);
        }
        if scene.term.is_none() || scene.term != self.term {
            self.term = scene.term;
            self.settled_at = scene.now + SETTLING_TIME;
        }
        let knowledge =
            if scene.now < self.settled_at { Knowledge::Partial } else { Knowledge::Whole };
        if self.compared != Some((scene.log.version, knowledge)) {
            self.compared = Some((scene.log.version, knowledge));
            self.downloads.compare(&scene.log.replica.state, knowledge, &mut news);
            self.instances.compare(scene.log, knowledge, &mut news);
        }
        for entry in news.entries {
            if self.entries.len() == HISTORY_LENGTH {
                self.entries.pop_front();
            }
            self.entries.push_back(entry);
            self.count += 1;
        }
    }
}
