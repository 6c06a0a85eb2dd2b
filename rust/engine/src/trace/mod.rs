//! Records how every rank spent the steps that a traced request took part in.

mod clock;
mod timeline;

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use exo_types::runner::{FromRunner, RequestId};
use exo_types::trace::{Category, Trace};

pub(crate) use self::clock::Stopwatch;
use self::clock::micros;
use self::timeline::{MAX_TIMINGS, Slice, Step, Timeline};
use crate::output::Outbox;
use crate::protocol::StepTiming;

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

    /// Names the time since the last mark.
    pub(crate) fn mark(&mut self, name: String, category: Category) {
        self.timeline.mark(name, category, micros(Instant::now()));
    }

    /// Rank 0 has worked alone since `began`.
    pub(crate) fn on_slice(&mut self, name: &'static str, category: Category, began: Instant) {
        let (from, to) = (micros(began), micros(Instant::now()));
        self.timeline.push_slice(Slice { name, category, from, to });
    }

    /// A pass of an image model has been round the ring, and has every rank's timing.
    pub(crate) fn on_pass(&mut self, name: String, timings: Vec<StepTiming>, returned: Instant) {
        self.steps_begun += 1;
        let returned = micros(returned);
        match self.steps_begun.saturating_sub(MAX_TIMINGS / timings.len()) {
            0 => self.timeline.push(Step { name, category: Category::Compute, timings, returned }),
            unrecorded => self.timeline.leave_out(unrecorded, returned),
        }
    }

    pub(crate) fn send(self, world_size: usize, is_pipeline: bool) {
        let spans = self.timeline.spans(world_size, is_pipeline);
        self.outbox.send(FromRunner::Trace(Trace { name: self.name, spans }));
    }
}

/// What one request does in a step.
pub(crate) struct Participant {
    pub(crate) id: RequestId,
    pub(crate) category: Category,
    pub(crate) rows: usize,
}

/// A traced step whose output or timings are still to come.
struct PendingStep {
    /// Its place among all steps, traced or not.
    number: u64,
    participants: Vec<Participant>,
    /// By rank.
    timings: Vec<StepTiming>,
    returned: Option<i64>,
}

pub(crate) struct Tracer {
    world_size: usize,
    is_pipeline: bool,
    recordings: HashMap<RequestId, Recording>,
    pending: VecDeque<PendingStep>,
    steps_started: u64,
    steps_returned: u64,
}

impl Tracer {
    pub(crate) fn new(world_size: usize, is_pipeline: bool) -> Self {
        Self {
            world_size,
            is_pipeline,
            recordings: HashMap::new(),
            pending: VecDeque::new(),
            steps_started: 0,
            steps_returned: 0,
        }
    }

    fn max_steps(&self) -> usize {
        MAX_TIMINGS / self.world_size
    }

    pub(crate) fn on_submitted(&mut self, id: RequestId, mut recording: Recording) {
        recording.mark("reading the prompt".into(), Category::Queueing);
        self.recordings.insert(id, recording);
    }

    pub(crate) fn on_admitted(&mut self, id: RequestId) {
        if let Some(recording) = self.recordings.get_mut(&id).filter(|it| !it.is_admitted) {
            recording.is_admitted = true;
            recording.mark("in the queue".into(), Category::Queueing);
        }
    }

    /// Covers the linked instance's work on these tokens, as well as their journey.
    pub(crate) fn on_imported(&mut self, id: RequestId, tokens: usize) {
        let max_steps = self.max_steps();
        if let Some(recording) = self.recordings.get_mut(&id)
            && recording.steps_begun < max_steps
        {
            recording.steps_begun += 1;
            recording.mark(format!("{tokens} tokens from the linked instance"), Category::Transfer);
        }
    }

    /// The image encoder has worked for the request since `began`.
    pub(crate) fn on_image_slice(&mut self, id: RequestId, began: Instant) {
        if let Some(recording) = self.recordings.get_mut(&id) {
            recording.on_slice("encoding an image", Category::Prefill, began);
        }
    }

    /// To be called for every step. Returns whether it is traced, and then
    /// [`Self::on_own_timing`] must follow.
    pub(crate) fn on_step(&mut self, participants: impl Iterator<Item = Participant>) -> bool {
        self.steps_started += 1;
        if self.recordings.is_empty() {
            return false;
        }
        let max_steps = self.max_steps();
        let mut traced = Vec::new();
        for participant in participants {
            let Some(recording) = self.recordings.get_mut(&participant.id) else { continue };
            recording.steps_begun += 1;
            if recording.steps_begun <= max_steps {
                traced.push(participant);
            }
        }
        if traced.is_empty() {
            return false;
        }
        self.pending.push_back(PendingStep {
            number: self.steps_started,
            participants: traced,
            timings: Vec::new(),
            returned: None,
        });
        true
    }

    /// Rank 0's part in the latest step.
    pub(crate) fn on_own_timing(&mut self, timing: StepTiming) {
        self.pending.back_mut().expect("the step is traced").timings.push(timing);
    }

    /// The other ranks' parts in the oldest step that lacks them.
    pub(crate) fn on_other_timings(&mut self, timings: Vec<StepTiming>) {
        let step = self.pending.iter_mut().find(|step| step.timings.len() == 1);
        step.expect("timings follow a traced step").timings.extend(timings);
        self.flush();
    }

    /// To be called for every step's output.
    pub(crate) fn on_output(&mut self, at: Instant) {
        self.steps_returned += 1;
        if let Some(step) = self.pending.iter_mut().find(|it| it.number == self.steps_returned) {
            step.returned = Some(micros(at));
            self.flush();
        }
    }

    pub(crate) fn on_finished(&mut self, id: RequestId) {
        let max_steps = self.max_steps();
        let Some(recording) = self.recordings.get_mut(&id) else { return };
        if !recording.is_admitted {
            recording.mark("in the queue".into(), Category::Queueing);
        }
        let unrecorded = recording.steps_begun.saturating_sub(max_steps);
        recording.timeline.leave_out(unrecorded, micros(Instant::now()));
        recording.has_ended = true;
        self.flush();
    }

    /// Files the steps that are whole, and sends the traces that wait for no other.
    fn flush(&mut self) {
        while let Some(oldest) = self.pending.front()
            && let Some(returned) = oldest.returned
            && oldest.timings.len() >= self.world_size
        {
            for &Participant { id, category, rows } in &oldest.participants {
                let recording = self.recordings.get_mut(&id).expect("it waits for its steps");
                let timings = oldest.timings.clone();
                let name = match (category, rows) {
                    (Category::Decode, 1) => "decode".to_owned(),
                    (Category::Decode, _) => format!("decode, verifying {} draft tokens", rows - 1),
                    _ => format!("prefill of {rows} tokens"),
                };
                recording.timeline.push(Step { name, category, timings, returned });
            }
            self.pending.pop_front();
        }
        let is_awaited = |id: RequestId| {
            let mut participants = self.pending.iter().flat_map(|step| &step.participants);
            participants.any(|participant| participant.id == id)
        };
        let whole = self.recordings.extract_if(|&id, it| it.has_ended && !is_awaited(id));
        for (_, recording) in whole {
            recording.send(self.world_size, self.is_pipeline);
        }
    }
}
