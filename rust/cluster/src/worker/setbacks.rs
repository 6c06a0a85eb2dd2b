//! The models that this node has lately failed to fetch or start.
//!
//! The node keeps these and reports them, so they outlast both the instance and the master, and
//! end with a restart of the node.

use std::collections::BTreeMap;

use exo_types::{ModelCard, ModelId, RunnerId, RunnerStatus};

use crate::timing::{PASS_OVER_PERMANENT, PASS_OVER_TRANSIENT, Time};

/// A single failure that may pass is as likely to be another rank's, and is tried again in place.
const TRANSIENT_FAILURES_TO_PASS_OVER: u32 = 2;
/// A download is worth another try once the disk has gained this much, or this part of the
/// model's size if that is less.
const FREED_BYTES: u64 = 100 << 20;
const FREED_PART: u64 = 10;

/// How a runner failed.
pub(crate) struct FailedStart<'a> {
    pub runner: &'a RunnerId,
    pub card: &'a ModelCard,
    pub status: &'a RunnerStatus,
    pub was_fetching: bool,
}

struct Setback {
    /// The last runner to fail, which may report more than once.
    runner: RunnerId,
    message: String,
    permanent: bool,
    /// Runners that have failed in a row.
    count: u32,
    since: Time,
    /// Set if the files could not be fetched.
    disk: Option<DiskWatch>,
}

struct DiskWatch {
    model_bytes: u64,
    /// The least free space seen since the failure.
    least_free: u64,
}

#[derive(Default)]
pub(crate) struct Setbacks(BTreeMap<ModelId, Setback>);

impl Setbacks {
    pub fn add(&mut self, now: Time, failed: FailedStart<'_>) {
        let FailedStart { runner, card, status, was_fetching } = failed;
        let RunnerStatus::Failed { error_message, permanent, .. } = status else { return };
        let count = match self.0.get(&card.model_id) {
            Some(last) if last.runner == *runner => last.count,
            Some(last) => last.count.saturating_add(1),
            None => 1,
        };
        let disk = DiskWatch { model_bytes: card.storage_size.in_bytes, least_free: u64::MAX };
        let setback = Setback {
            runner: runner.clone(),
            message: error_message.clone().unwrap_or_else(|| "the runner failed".into()),
            permanent: *permanent,
            count,
            since: now,
            disk: was_fetching.then_some(disk),
        };
        self.0.insert(card.model_id.clone(), setback);
    }

    pub fn remove(&mut self, model: &ModelId) {
        self.0.remove(model);
    }

    /// A setback does not age while its model has an instance that is down, or the instance would
    /// go round the same nodes for ever.
    pub fn expire(&mut self, now: Time, is_down: impl Fn(&ModelId) -> bool) {
        self.0.retain(|model, setback| {
            if is_down(model) {
                setback.since = now;
            }
            let period = if setback.permanent { PASS_OVER_PERMANENT } else { PASS_OVER_TRANSIENT };
            now < setback.since + period
        });
    }

    /// Returns the models that were too large for the disk, which now has clearly more room.
    pub fn on_free_disk(&mut self, free: u64) -> Vec<ModelId> {
        let mut relieved = Vec::new();
        for (model, setback) in &mut self.0 {
            let Some(disk) = &mut setback.disk else { continue };
            disk.least_free = disk.least_free.min(free);
            let freed = free - disk.least_free;
            let enough = FREED_BYTES.min(disk.model_bytes / FREED_PART);
            if disk.least_free < disk.model_bytes && freed > enough {
                relieved.push(model.clone());
            }
        }
        relieved
    }

    /// The models for which placement should pass this node over, each with its error.
    pub fn report(&self) -> BTreeMap<ModelId, String> {
        let mut failed = BTreeMap::new();
        for (model, setback) in &self.0 {
            if setback.permanent || setback.count >= TRANSIENT_FAILURES_TO_PASS_OVER {
                failed.insert(model.clone(), setback.message.clone());
            }
        }
        failed
    }
}
