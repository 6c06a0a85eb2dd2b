//! A stand-in for the ranks that takes time, on a simulated clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use exo_types::runner::RequestId;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::fake_model::{FakeGrammars, hash_of, sample_of};
use super::harness::limits;
use crate::protocol::{Entry, EntryOutput, InputTokens, StepOutput, StepPlan, Verdicts};
use crate::scheduler::{Job, Limits, Scheduler, SequenceEvent, WARM_UP_LENGTH, Work};

/// Building a step's graph on a GPU, which lookahead hides.
const GRAPH_SECONDS: f64 = 0.003;
const HOP_SECONDS: f64 = 0.001;

#[derive(Clone, Copy, Debug)]
pub(super) struct Device {
    pub(super) name: &'static str,
    pub(super) is_gpu: bool,
    /// The seconds of a step of this many rows, without attention.
    pub(super) weights: fn(f64) -> f64,
    /// The seconds to read one cached token, and for one row to attend to it.
    pub(super) attention: (f64, f64),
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

/// A draft model or a head.
#[derive(Clone, Copy, Default)]
pub(super) struct Drafter {
    /// For a token, and for each further row that the draft model catches up on.
    pub(super) seconds: (f64, f64),
    pub(super) acceptance: f64,
}

pub(super) struct Simulation {
    pub(super) scheduler: Scheduler,
    device: Device,
    /// Each step takes up to this share more or less.
    pub(super) noise: f64,
    /// The chance that a step is disturbed, and takes five times as long. If there is any, the
    /// machine also runs at half its speed for two seconds in every seven.
    pub(super) disturbance: f64,
    pub(super) hop_seconds: f64,
    /// Each stage's share of a step.
    pub(super) shares: Vec<f64>,
    /// What a step with draft tokens takes to compile.
    pub(super) compile_seconds: f64,
    pub(super) drafter: Drafter,
    /// The token at each position of every sequence.
    pub(super) text: fn(usize) -> u32,
    pub(super) speculate: bool,
    verdicts: Verdicts,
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
            lookahead: device.is_gpu,
            prefill_chunk: device.largest_chunk(),
            ..base
        };
        let mut simulation = Self {
            scheduler: Scheduler::new(limits),
            device,
            noise: 0.0,
            disturbance: 0.0,
            hop_seconds: HOP_SECONDS,
            shares: vec![1.0 / pipeline_stages as f64; pipeline_stages],
            compile_seconds: 0.0,
            drafter: Drafter::default(),
            text: |_| 1,
            speculate: false,
            verdicts: Verdicts::default(),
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
        let job = Job::plain(id, (0..length).map(self.text).collect(), length + max_tokens);
        self.arrivals.push_back((time, Job { speculate: self.speculate, ..job }));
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
        let now = self.instant(self.now);
        let work =
            (!has_packet).then(|| self.scheduler.schedule(now, &mut FakeGrammars::default()));
        match work.flatten() {
            Some(Work::Step(plan)) => self.start(plan),
            Some(Work::Draft(plans)) => self.draft(&plans),
            None if self.outputs.is_empty() => return false,
            None => self.finish_step(),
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

    fn finish_step(&mut self) {
        let (ended, output) = self.outputs.pop_front().unwrap();
        self.now = self.now.max(ended);
        let arrived = if self.stages.len() > 1 { ended } else { self.now };
        self.scheduler.record(output, self.instant(arrived));
    }

    /// By which the machine is slower than usual just now.
    fn slowness(&mut self) -> f64 {
        let mut slowness = 1.0 + self.noise * self.rng.gen_range(-1.0..1.0);
        if self.disturbance > 0.0 {
            slowness *= if self.rng.gen_bool(self.disturbance) { 5.0 } else { 1.0 };
            slowness *= if self.now % 7.0 < 2.0 { 2.0 } else { 1.0 };
        }
        slowness
    }

    fn start(&mut self, mut plan: StepPlan) {
        let num_stages = self.stages.len();
        let graph_seconds =
            if self.device.is_gpu { GRAPH_SECONDS / num_stages as f64 } else { 0.0 };
        self.now += graph_seconds;
        // A pipeline's rank 0 holds a plan until it has the tokens.
        let pending = plan.entries.iter().filter(|entry| entry.input == InputTokens::Pending);
        for slot in pending.map(|entry| entry.slot).filter(|_| num_stages > 1) {
            while self.outputs.iter().flat_map(|it| &it.1.entries).any(|it| it.slot == slot) {
                self.finish_step();
            }
        }
        let slowness = self.slowness();
        let requests = || plan.entries.iter().filter_map(|entry| entry.sample.as_ref());
        let is_compiled = requests().any(|request| request.num_draft_tokens > 0);
        let compiling = if is_compiled { self.compile_seconds } else { 0.0 };
        let seconds = slowness * (self.device.seconds(&plan) + compiling);
        let mut stage_seconds: Vec<_> = self.shares.iter().map(|share| share * seconds).collect();

        let rounds = requests().map(|request| request.num_head_drafts).max().unwrap_or(0);
        let mut head_seconds = slowness * self.drafter.seconds.0 * rounds as f64;
        plan.entries.retain(|entry| !self.verdicts.is_void(entry));
        if plan.entries.is_empty() {
            (stage_seconds[num_stages - 1], head_seconds) = (0.0, 0.0);
        }
        stage_seconds[num_stages - 1] += head_seconds;
        let hop = if num_stages > 1 { self.hop_seconds } else { 0.0 };
        let mut ended = self.now;
        for (free, seconds) in self.stages.iter_mut().zip(&stage_seconds) {
            *free = ended.max(*free) + seconds;
            ended = *free + hop;
        }
        // Even with lookahead, MLX returns only when little of a step is left to queue.
        let left = if self.scheduler.limits().shares_device() { 0.3 * seconds } else { 0.0 };
        self.now = self.now.max(self.stages[0] - left);

        stage_seconds[0] += graph_seconds;
        let reported = stage_seconds.iter().filter(|_| num_stages > 1);
        let output = StepOutput {
            entries: plan.entries.iter().map(|entry| self.output_of(entry)).collect(),
            stage_seconds: reported.map(|&seconds| seconds as f32).collect(),
            head_seconds: head_seconds as f32,
        };
        self.verdicts.record(&plan, &output);
        self.outputs.push_back((ended, output));
    }

    fn output_of(&self, entry: &Entry) -> EntryOutput {
        let mut output = EntryOutput { slot: entry.slot, ..EntryOutput::default() };
        let Some(request) = &entry.sample else { return output };
        let first = entry.end() - request.num_draft_tokens;
        let is_right = |&at: &usize| entry.input.known()[at - entry.position] == (self.text)(at);
        let last = first + (first..entry.end()).take_while(is_right).count();
        output.samples = (first..=last).map(self.text).map(sample_of).collect();
        let drafted = (last + 1..).take(request.num_head_drafts);
        output.head_drafts = drafted.map(|position| self.draft_at(entry, position)).collect();
        output
    }

    fn draft_at(&self, entry: &Entry, position: usize) -> u32 {
        let draw = (hash_of((entry.slot, position)) % 1000) as f64 / 1000.0;
        (self.text)(position) + u32::from(draw >= self.drafter.acceptance)
    }

    fn draft(&mut self, plans: &[StepPlan]) {
        let (token, row) = self.drafter.seconds;
        let mut seconds = 0.0;
        let mut outputs = Vec::new();
        for plan in plans {
            let rows: usize = plan.entries.iter().map(Entry::rows).sum();
            if rows > 0 {
                seconds += self.slowness() * (token + row * (rows - 1) as f64);
            }
            let entries = plan.entries.iter().map(|entry| {
                let token = entry.sample.as_ref().map(|_| self.draft_at(entry, entry.end()));
                let samples = Vec::from_iter(token.map(sample_of));
                EntryOutput { slot: entry.slot, samples, ..EntryOutput::default() }
            });
            outputs.push(StepOutput { entries: entries.collect(), ..StepOutput::default() });
        }
        self.now += seconds;
        self.scheduler.record_drafts(outputs, Duration::from_secs_f64(seconds));
    }
}
