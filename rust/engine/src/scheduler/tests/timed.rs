//! A stand-in for the ranks that takes time, on a simulated clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use exo_types::runner::RequestId;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::harness::limits;
use crate::protocol::{Entry, EntryOutput, Sample, StepOutput, StepPlan};
use crate::scheduler::{Job, Limits, Scheduler, SequenceEvent, WARM_UP_LENGTH};

/// Building a step's graph on a GPU, which lookahead hides.
const GRAPH_SECONDS: f64 = 0.003;
const HOP_SECONDS: f64 = 0.001;

#[derive(Clone, Copy, Debug)]
pub(super) struct Device {
    pub(super) name: &'static str,
    is_gpu: bool,
    /// The seconds of a step of this many rows, without attention.
    weights: fn(f64) -> f64,
    /// The seconds to read one cached token, and for one row to attend to it.
    attention: (f64, f64),
}

/// The first has the figures of a 1.7B model on two cores. The others have only the shapes of the
/// curves: tiles of 32 rows, and experts that a few rows do not share.
pub(super) const DEVICES: [Device; 3] = [
    Device {
        name: "CPU",
        is_gpu: false,
        weights: |rows| f64::hypot(0.033, 0.006 * rows),
        attention: (2e-6, 0.7e-6),
    },
    Device {
        name: "GPU",
        is_gpu: true,
        weights: |rows| f64::min(0.012 + 0.004 * rows, 0.012 + 0.04 * (rows / 32.0).ceil()),
        attention: (0.4e-6, 0.06e-6),
    },
    Device {
        name: "GPU with experts",
        is_gpu: true,
        weights: |rows| 0.006 + 0.08 * (1.0 - 0.9375f64.powf(rows)) + 0.0006 * rows,
        attention: (0.3e-6, 0.06e-6),
    },
];

/// A model so large that a chunk which uses its experts well takes seconds.
pub(super) const LARGE_EXPERTS: Device = Device {
    name: "GPU with large experts",
    is_gpu: true,
    weights: |rows| 0.02 + 1.2 * (1.0 - 0.97f64.powf(rows)) + 0.003 * rows,
    attention: (0.3e-6, 0.06e-6),
};

impl Device {
    fn seconds(&self, plan: &StepPlan) -> f64 {
        let attention = |entry: &Entry| self.attention_seconds(entry.position, entry.rows());
        match plan.entries.iter().map(Entry::rows).sum::<usize>() {
            0 => 0.0,
            rows => (self.weights)(rows as f64) + plan.entries.iter().map(attention).sum::<f64>(),
        }
    }

    fn attention_seconds(&self, position: usize, rows: usize) -> f64 {
        let (read, attend) = self.attention;
        (position + rows / 2) as f64 * read.max(attend * rows as f64)
    }

    fn largest_chunk(&self) -> usize {
        if self.is_gpu { 2048 } else { 256 }
    }

    /// For a prompt in the largest chunks, on one rank with nothing else to do.
    pub(super) fn best_seconds(&self, tokens: usize) -> f64 {
        let chunks = (0..tokens).step_by(self.largest_chunk()).map(|position| {
            let rows = self.largest_chunk().min(tokens - position);
            (self.weights)(rows as f64) + self.attention_seconds(position, rows)
        });
        chunks.sum()
    }
}

pub(super) struct Simulation {
    pub(super) scheduler: Scheduler,
    device: Device,
    /// Each step takes up to this share more or less.
    pub(super) noise: f64,
    rng: StdRng,
    origin: Instant,
    /// In seconds, as all times here are.
    pub(super) now: f64,
    /// When each stage of the pipeline will be free.
    stages: Vec<f64>,
    outputs: VecDeque<(f64, StepOutput)>,
    /// Jobs that are yet to arrive, in order.
    arrivals: VecDeque<(f64, Job)>,
    /// When each request got each of its tokens.
    pub(super) tokens: BTreeMap<RequestId, Vec<f64>>,
    pub(super) num_computed: BTreeMap<RequestId, usize>,
}

impl Simulation {
    /// Warmed up, as a runner is.
    pub(super) fn new(device: Device, pipeline_stages: usize) -> Self {
        let mut base = limits(1 << 30, None);
        base.capacities[0].prefill_chunk = device.largest_chunk();
        base.capacities[0].min_prefill_chunk = if device.is_gpu { 32 } else { 8 };
        let limits = Limits {
            max_running: 8,
            pipeline_stages,
            lookahead: device.is_gpu && pipeline_stages == 1,
            prefill_chunk: device.largest_chunk() / if pipeline_stages > 1 { 4 } else { 1 },
            ..base
        };
        let mut simulation = Self {
            scheduler: Scheduler::new(limits),
            device,
            noise: 0.0,
            rng: StdRng::seed_from_u64(1),
            origin: Instant::now(),
            now: 0.0,
            stages: vec![0.0; pipeline_stages],
            outputs: VecDeque::new(),
            arrivals: VecDeque::new(),
            tokens: BTreeMap::new(),
            num_computed: BTreeMap::new(),
        };
        simulation.submit(RequestId::MAX, 2, WARM_UP_LENGTH - 2);
        while simulation.turn() {}
        simulation
    }

    pub(super) fn submit(&mut self, id: RequestId, prompt_length: usize, max_tokens: usize) {
        self.submit_at(self.now, id, prompt_length, max_tokens);
    }

    /// The scheduler gets the job once the leader is free.
    pub(super) fn submit_at(&mut self, time: f64, id: RequestId, length: usize, max_tokens: usize) {
        self.arrivals.push_back((time, Job::plain(id, vec![1; length], length + max_tokens)));
    }

    pub(super) fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            assert!(self.turn(), "the scheduler is stuck");
            assert!(self.now < 10_000.0, "it never happened");
        }
    }

    /// Runs until the request has a token, and gives the time of that.
    pub(super) fn first_token(&mut self, id: RequestId) -> f64 {
        self.run_until(|simulation| simulation.tokens.contains_key(&id));
        self.tokens[&id][0]
    }

    fn instant(&self, time: f64) -> Instant {
        self.origin + Duration::from_secs_f64(time)
    }

    /// As the leader does: messages, then a new step, then the wait for an old one.
    pub(super) fn turn(&mut self) -> bool {
        while self.arrivals.front().is_some_and(|(time, _)| *time <= self.now) {
            self.scheduler.submit(self.arrivals.pop_front().unwrap().1);
        }
        let is_pipeline = self.stages.len() > 1;
        let has_packet = is_pipeline && self.outputs.front().is_some_and(|it| it.0 <= self.now);
        if !has_packet && let Some(plan) = self.scheduler.schedule(self.instant(self.now)) {
            self.start(&plan);
        } else if let Some((ended, output)) = self.outputs.pop_front() {
            self.now = self.now.max(ended);
            self.scheduler.record(output, self.instant(if is_pipeline { ended } else { self.now }));
        } else {
            return false;
        }
        for (id, event) in self.scheduler.take_events() {
            match event {
                SequenceEvent::Sampled { .. } => self.tokens.entry(id).or_default().push(self.now),
                SequenceEvent::Prefilled { num_computed } => {
                    self.num_computed.insert(id, num_computed);
                }
                _ => {}
            }
        }
        true
    }

    fn start(&mut self, plan: &StepPlan) {
        let noise = 1.0 + self.noise * self.rng.gen_range(-1.0..1.0);
        let seconds = noise * self.device.seconds(plan) / self.stages.len() as f64;
        if self.device.is_gpu {
            self.now += GRAPH_SECONDS / self.stages.len() as f64;
        }
        let hop = if self.stages.len() > 1 { HOP_SECONDS } else { 0.0 };
        let mut ended = self.now;
        for free in &mut self.stages {
            *free = ended.max(*free) + seconds;
            ended = *free + hop;
        }
        // Even with lookahead, MLX returns only when little of a step is left to queue.
        let left = if self.scheduler.limits().lookahead { 0.3 * seconds } else { 0.0 };
        self.now = self.now.max(self.stages[0] - left);
        let sample = Sample { token: 1, logprobs: Vec::new(), rank: None };
        let entries = plan.entries.iter().map(|entry| EntryOutput {
            slot: entry.slot,
            samples: entry.sample.iter().map(|_| sample.clone()).collect(),
            ..EntryOutput::default()
        });
        self.outputs
            .push_back((ended, StepOutput { entries: entries.collect(), ..StepOutput::default() }));
    }
}
