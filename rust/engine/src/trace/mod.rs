//! Records how every rank spent the steps that a traced request took part in.

mod timeline;

use std::collections::{HashMap, VecDeque};
use std::sync::OnceLock;
use std::time::Instant;

use exo_models::kernel_clock;
use exo_types::runner::{FromRunner, RequestId};
use exo_types::trace::{Category, Trace};
use serde::{Deserialize, Serialize};

use self::timeline::{Step, Timeline};
use crate::plan::Plan;
use crate::runner::Outbox;
use crate::scheduler::Scheduler;

/// Steps times ranks that one trace records, which keeps it to a few megabytes.
const MAX_STAMPS: usize = 8192;

/// Microseconds on this process's clock, which no other rank shares.
fn micros(moment: Instant) -> i64 {
    static START: OnceLock<Instant> = OnceLock::new();
    let start = *START.get_or_init(|| moment);
    let since = |late: Instant, early| late.saturating_duration_since(early).as_micros() as i64;
    since(moment, start) - since(start, moment)
}

/// One rank's part in one step, on its own clock.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Stamp {
    arrived: i64,
    began: i64,
    done: i64,
    /// The part of that which it spent computing, where it may also have waited for the others.
    busy: Option<i64>,
}

pub(crate) struct Stopwatch {
    arrived: Instant,
    began: Instant,
}

impl Stopwatch {
    pub(crate) fn start(arrived: Instant, times_kernels: bool) -> Self {
        kernel_clock::reset(times_kernels);
        Self { arrived, began: Instant::now() }
    }

    pub(crate) fn stop(self) -> Stamp {
        let [arrived, began, done] = [self.arrived, self.began, Instant::now()].map(micros);
        Stamp { arrived, began, done, busy: kernel_clock::read().map(|it| it.as_micros() as i64) }
    }
}

/// One request's trace, as far as it has come.
pub(crate) struct Recording {
    name: String,
    outbox: Outbox,
    timeline: Timeline,
    steps_begun: usize,
    is_admitted: bool,
    has_ended: bool,
}

impl Recording {
    /// For a request that has just arrived.
    pub(crate) fn new(name: String, outbox: Outbox) -> Self {
        let timeline = Timeline::new(micros(Instant::now()));
        Self { name, outbox, timeline, steps_begun: 0, is_admitted: false, has_ended: false }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    fn mark(&mut self, name: String, category: Category) {
        self.timeline.mark(name, category, micros(Instant::now()));
    }
}

/// A step whose outcome or stamps are still to come.
struct Pending {
    /// Its place among all steps, traced or not.
    number: u64,
    /// Each traced request in it, what it did, and its rows.
    parts: Vec<(RequestId, Category, usize)>,
    stamps: Vec<Stamp>,
    returned: Option<i64>,
}

pub(crate) struct Tracer {
    ranks: usize,
    is_pipeline: bool,
    recordings: HashMap<RequestId, Recording>,
    pending: VecDeque<Pending>,
    started: u64,
    returned: u64,
}

impl Tracer {
    pub(crate) fn new(ranks: usize, is_pipeline: bool) -> Self {
        let (recordings, pending) = Default::default();
        Self { ranks, is_pipeline, recordings, pending, started: 0, returned: 0 }
    }

    pub(crate) fn follow(&mut self, id: RequestId, mut recording: Recording) {
        recording.mark("reading the prompt".into(), Category::Queueing);
        self.recordings.insert(id, recording);
    }

    pub(crate) fn admitted(&mut self, id: RequestId) {
        if let Some(recording) = self.recordings.get_mut(&id).filter(|it| !it.is_admitted) {
            recording.is_admitted = true;
            recording.mark("in the queue".into(), Category::Queueing);
        }
    }

    /// Covers the linked instance's work on these tokens, as well as their journey.
    pub(crate) fn imported(&mut self, id: RequestId, tokens: usize) {
        let most = MAX_STAMPS / self.ranks;
        if let Some(recording) = self.recordings.get_mut(&id).filter(|it| it.steps_begun < most) {
            recording.steps_begun += 1;
            recording.mark(format!("{tokens} tokens from the linked instance"), Category::Transfer);
        }
    }

    /// The vision tower has worked for the request since `began`.
    pub(crate) fn looked(&mut self, id: RequestId, began: Instant) {
        if let Some(recording) = self.recordings.get_mut(&id) {
            recording.timeline.look(micros(began), micros(Instant::now()));
        }
    }

    /// To be called with every plan. If it is traced, [`Self::computed`] must follow.
    pub(crate) fn begin(&mut self, plan: &mut Plan, scheduler: &Scheduler) {
        self.started += 1;
        if self.recordings.is_empty() {
            return;
        }
        let parts = plan.entries.iter().filter_map(|entry| {
            let id = scheduler.request_in(entry.slot)?;
            let recording = self.recordings.get_mut(&id)?;
            recording.steps_begun += 1;
            let is_prompt = scheduler.is_in_prompt(entry.slot, entry.position);
            let category = if is_prompt { Category::Prefill } else { Category::Decode };
            (recording.steps_begun <= MAX_STAMPS / self.ranks).then_some((
                id,
                category,
                entry.feed.rows(),
            ))
        });
        let parts: Vec<_> = parts.collect();
        plan.traced = !parts.is_empty();
        if plan.traced {
            self.pending.push_back(Pending {
                number: self.started,
                parts,
                stamps: Vec::new(),
                returned: None,
            });
        }
    }

    /// Rank 0's part in the latest step.
    pub(crate) fn computed(&mut self, stamp: Stamp) {
        if let Some(step) = self.pending.back_mut() {
            step.stamps.push(stamp);
        }
    }

    /// The other ranks' parts in the oldest step that lacks them.
    pub(crate) fn stamped(&mut self, stamps: Vec<Stamp>) {
        if let Some(step) = self.pending.iter_mut().find(|step| step.stamps.len() == 1) {
            step.stamps.extend(stamps);
        }
        self.settle();
    }

    /// To be called with every outcome.
    pub(crate) fn returned(&mut self, at: Instant) {
        self.returned += 1;
        if let Some(step) = self.pending.iter_mut().find(|step| step.number == self.returned) {
            step.returned = Some(micros(at));
            self.settle();
        }
    }

    pub(crate) fn end(&mut self, id: RequestId) {
        let Some(recording) = self.recordings.get_mut(&id) else { return };
        if !recording.is_admitted {
            recording.mark("in the queue".into(), Category::Queueing);
        }
        let unrecorded = recording.steps_begun.saturating_sub(MAX_STAMPS / self.ranks);
        recording.timeline.leave_out(unrecorded, micros(Instant::now()));
        recording.has_ended = true;
        self.settle();
    }

    fn settle(&mut self) {
        let is_whole =
            |step: &mut Pending| step.returned.is_some() && step.stamps.len() >= self.ranks;
        while let Some(Pending { parts, stamps, returned: Some(returned), .. }) = self
            .pending
            .front_mut()
            .is_some_and(is_whole)
            .then(|| self.pending.pop_front())
            .flatten()
        {
            for (id, category, rows) in parts {
                let step = Step { category, rows, stamps: stamps.clone(), returned };
                if let Some(recording) = self.recordings.get_mut(&id) {
                    recording.timeline.push(step);
                }
            }
        }
        let is_awaited =
            |id: &RequestId| self.pending.iter().flat_map(|it| &it.parts).any(|it| it.0 == *id);
        for (_, recording) in self.recordings.extract_if(|id, it| it.has_ended && !is_awaited(id)) {
            let spans = recording.timeline.spans(self.ranks, self.is_pipeline);
            recording.outbox.send(FromRunner::Trace(Trace { name: recording.name, spans }));
        }
    }
}
