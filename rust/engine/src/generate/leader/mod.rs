//! Rank 0: it takes requests, schedules steps, runs its own share of each, and reports tokens.

mod disk;
mod first_stage;
mod memory;
mod planning;
mod steps;
mod transfers;

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use exo_models::{Model, ModelInfo};
use exo_types::generation::{ErrorKind, GenerationError};
use exo_types::runner::{EngineSettings, RequestId};
use parking_lot::Mutex;

use self::disk::LeaderDisk;
use self::first_stage::FirstStage;
use self::memory::{PendingResize, limits};
use super::command::{Command, Submission};
use super::context_length::ContextLength;
use super::preprocessor::PromptPreprocessor;
use super::priority::{Priorities, Task};
use super::reply_stream::{ReplyStream, out_of_memory};
use super::weights::LeaderWeights;
use crate::budget::BudgetChange;
use crate::error::{Error, Result};
use crate::executor::{
    CPU_PREFILL_CHUNK, Drafter, EncoderProgress, Executor, ImageEncoder, LoadSpec, MemoryPlan,
    PendingStep,
};
use crate::kv_transfer::KvTransfers;
use crate::progress::ProgressMeter;
use crate::protocol::{Capacity, RingMessage, usable_context};
use crate::ring::{Packet, Ring};
use crate::scheduler::{Job, Scheduler, SequenceEvent, WARM_UP_LENGTH};
use crate::service::{Activity, EventLoop, MAX_WAITING, Service};
use crate::trace::Tracer;

pub(crate) struct Leader {
    executor: Executor,
    drafter: Option<Drafter>,
    image_encoder: Option<ImageEncoder>,
    ring: Option<Ring>,
    scheduler: Scheduler,
    priorities: Priorities,
    replies: HashMap<RequestId, ReplyStream>,
    /// Steps that this rank samples, oldest first.
    pending_steps: VecDeque<PendingStep>,
    /// Used only in a pipeline.
    first_stage: FirstStage,
    transfers: KvTransfers,
    /// For each chunk of a cache that is going round the ring, oldest first: its request, and
    /// this rank's part of an export.
    chunks_in_ring: VecDeque<(RequestId, Vec<u8>)>,
    /// Unset unless every rank has a disk cache.
    disk: Option<LeaderDisk>,
    tracer: Tracer,
    progress: ProgressMeter,
    memory: MemoryPlan,
    /// Oldest first.
    pending_resizes: VecDeque<PendingResize>,
    /// Shared with the preprocessor.
    context_length: Arc<Mutex<ContextLength>>,
}

/// What came of trying a [`Task`].
#[derive(PartialEq, Eq)]
enum Attempt {
    Worked,
    NothingToDo,
}

impl Service for Leader {
    const MODEL_KIND: &'static str = "a language model";

    type Loaded = LeaderWeights;
    type Command = Command;
    type Preprocessor = PromptPreprocessor;

    fn load(spec: LoadSpec<'_>) -> Result<(LeaderWeights, ModelInfo)> {
        let weights = LeaderWeights::load(&spec)?;
        let info = weights.executor.info().clone();
        Ok((weights, info))
    }

    fn start(
        weights: LeaderWeights,
        ring: Option<Ring>,
        settings: &EngineSettings,
        event_loop: &EventLoop<Self>,
    ) -> Result<(Self, PromptPreprocessor)> {
        let LeaderWeights { executor, text, tower, drafter, memory, files } = weights;
        let allocation = memory.allocate();
        let capacities = match &ring {
            Some(ring) => gather_capacities(ring, allocation.capacity, event_loop)?,
            None => vec![allocation.capacity],
        };
        let ModelInfo { vocab_size, context_length: model_limit, .. } = *executor.info();
        let context_length = ContextLength::new(usable_context(&capacities, memory.context_limit)?);
        let context_length = Arc::new(Mutex::new(context_length));
        let limits = limits(&executor, drafter.is_some(), ring.as_ref(), capacities, settings);
        let world_size = ring.as_ref().map_or(1, |ring| ring.world_size);
        let preprocessor = PromptPreprocessor {
            text: Arc::new(text),
            vocab_size,
            context_length: Arc::clone(&context_length),
            model_limit,
            context_limit: memory.context_limit,
            encoding_costs: tower.as_ref().map(|tower| tower.costs),
            speculation: settings.speculation,
            min_linked_tokens: settings.min_linked_tokens,
        };
        let image_encoder = tower.map(|tower| {
            ImageEncoder::new(tower, allocation.feature_cache_bytes, Arc::new(event_loop.waker()))
        });
        let mut leader = Self {
            executor,
            drafter,
            image_encoder,
            ring,
            priorities: Priorities::default(),
            replies: HashMap::new(),
            pending_steps: VecDeque::new(),
            first_stage: FirstStage::default(),
            transfers: KvTransfers::new(&limits.capacities),
            chunks_in_ring: VecDeque::new(),
            disk: None,
            tracer: Tracer::new(world_size, limits.pipeline_stages > 1),
            scheduler: Scheduler::new(limits),
            progress: event_loop.progress.clone(),
            memory,
            pending_resizes: VecDeque::new(),
            context_length,
        };
        if let Some(files) = files {
            leader.start_disk_cache(files, event_loop.waker())?;
        }
        Ok((leader, preprocessor))
    }

    fn warm_up(&mut self, event_loop: &EventLoop<Self>) -> Result<()> {
        let max_length = self.executor.info().context_length.min(WARM_UP_LENGTH);
        self.scheduler.submit(Job::plain(RequestId::MAX, vec![0; 2], max_length));
        event_loop.run_until_idle(self)?;
        match &self.ring {
            Some(ring) => ring.send(&RingMessage::Ready),
            None => Ok(()),
        }
    }

    fn handle(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(submission) => self.submit(*submission),
            Command::KvFrame(id, frame) => self.on_kv_frame(id, frame),
            Command::DraftLogits { prompt, following, reply } => {
                // The caller may have given up waiting.
                reply.send(self.executor.draft_logits(&prompt, &following, CPU_PREFILL_CHUNK)).ok();
            }
        }
        Ok(())
    }

    fn model(&self) -> Option<&Model> {
        Some(self.executor.model())
    }

    fn on_packet(&mut self, packet: Packet) -> Result<()> {
        match packet.decode()? {
            (RingMessage::Output(output), _) => {
                self.first_stage.on_output(&output);
                self.record_output(output, packet.arrived);
            }
            (RingMessage::Timings(timings), _) => self.tracer.on_other_timings(timings),
            (RingMessage::Export { span, .. }, payload) => self.on_exported(&span, payload),
            (RingMessage::Import { span, fits, .. }, _) => self.on_imported(&span, fits),
            (RingMessage::Disk(message), payload) => self.on_disk_message(message, payload)?,
            (RingMessage::Resize { rank, capacity }, _) => self.on_resize(rank, capacity)?,
            (
                RingMessage::Capacities(_)
                | RingMessage::Ready
                | RingMessage::Step { .. }
                | RingMessage::Computed { .. }
                | RingMessage::Resized { .. },
                _,
            ) => {
                return Err(Error::ring("rank 0 expected a step's output"));
            }
        }
        Ok(())
    }

    fn set_budget(&mut self, change: BudgetChange) -> Result<()> {
        self.on_own_budget(change);
        Ok(())
    }

    fn cancel(&mut self, id: RequestId) {
        self.finish(id);
    }

    fn step(&mut self) -> Result<Activity> {
        self.confirm_resizes()?;
        for task in self.priorities.order(self.scheduler.has_running()) {
            let attempt = match task {
                Task::TransferKv | Task::UseDisk if self.first_stage.holds_step() => continue,
                Task::TransferKv => self.transfer_kv()?,
                Task::UseDisk => self.use_disk()?,
                Task::EncodeImage => self.encode_image()?,
                Task::StartStep => self.start_step()?,
                Task::FinishStep => self.finish_step()?,
            };
            if attempt == Attempt::Worked {
                self.priorities.record(task);
                return Ok(Activity::Busy);
            }
        }
        if self.scheduler.has_plans_in_flight() || !self.chunks_in_ring.is_empty() {
            Ok(Activity::WaitingForRanks)
        } else if self.wait_for_mask() == Attempt::Worked {
            Ok(Activity::Busy)
        } else {
            // Sequences may wait for a linked instance, which is not this one's stall.
            Ok(Activity::Idle)
        }
    }

    fn fail_all(self, error: &GenerationError) {
        for mut reply in self.replies.into_values() {
            reply.fail(error.clone());
        }
    }
}

impl Leader {
    fn submit(&mut self, Submission { job, reply, transfer, recording }: Submission) {
        if let Some(error) = self.refusal_of(&job) {
            if let Some(mut reply) = reply {
                reply.fail(error);
            }
            if let Some(transfer) = transfer {
                transfer.close();
            }
            return;
        }
        if let Some(mut reply) = reply {
            if guarded(&mut reply, |reply| reply.start(&job)).is_break() {
                return;
            }
            self.replies.insert(job.id, reply);
        }
        if let Some(transfer) = transfer {
            self.transfers.open(transfer);
        }
        if let Some(recording) = recording {
            self.tracer.on_submitted(job.id, recording);
        }
        self.scheduler.submit(job);
    }

    fn refusal_of(&self, job: &Job) -> Option<GenerationError> {
        if self.scheduler.num_waiting() >= MAX_WAITING {
            let message = format!(
                "{MAX_WAITING} requests are already waiting for this model; try again later"
            );
            return Some(GenerationError::new(ErrorKind::Overloaded, message));
        }
        self.scheduler.excessive_demand(job).map(out_of_memory)
    }

    fn encode_image(&mut self) -> Result<Attempt> {
        let Some(encoder) = &mut self.image_encoder else { return Ok(Attempt::NothingToDo) };
        encoder.retain(|slot| self.scheduler.job_in(slot).is_some());
        let Some((slot, image)) = self.scheduler.next_image() else {
            encoder.abandon_view();
            return Ok(Attempt::NothingToDo);
        };
        self.progress.begin_work();
        let began = Instant::now();
        let picture = self.scheduler.picture(image);
        match encoder.encode_next_slice(slot, image, picture)? {
            EncoderProgress::WaitingForPixels => return Ok(Attempt::NothingToDo),
            EncoderProgress::Unfinished => {}
            EncoderProgress::Finished => self.scheduler.image_encoded(image),
        }
        self.progress.advance();
        let job = self.scheduler.job_in(slot).expect("the image's sequence is running");
        self.tracer.on_image_slice(job.id, began);
        Ok(Attempt::Worked)
    }

    /// Passes what the scheduler has to say on to the replies.
    fn deliver_events(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            if matches!(event, SequenceEvent::Admitted { .. }) {
                self.tracer.on_admitted(id);
            }
            if let Some(reply) = self.replies.get_mut(&id)
                && guarded(reply, |reply| reply.on_event(event)).is_break()
            {
                self.finish(id);
            }
        }
    }

    fn finish(&mut self, id: RequestId) {
        self.replies.remove(&id);
        self.scheduler.finish(id);
        self.transfers.close(id);
        self.tracer.on_finished(id);
    }
}

/// Waits until every rank has loaded and said what it can hold.
fn gather_capacities(
    ring: &Ring,
    own: Capacity,
    event_loop: &EventLoop<Leader>,
) -> Result<Vec<Capacity>> {
    ring.send(&RingMessage::Capacities(vec![own]))?;
    match event_loop.next_packet().decode()? {
        (RingMessage::Capacities(capacities), _) => Ok(capacities),
        _ => Err(Error::ring("rank 0 expected the ranks' capacities")),
    }
}

/// A parser that panics on one reply must fail that request alone.
fn guarded(
    reply: &mut ReplyStream,
    call: impl FnOnce(&mut ReplyStream) -> ControlFlow<()>,
) -> ControlFlow<()> {
    catch_unwind(AssertUnwindSafe(|| call(reply))).unwrap_or_else(|_| {
        reply.fail(GenerationError::new(ErrorKind::Internal, "the reply could not be parsed"));
        ControlFlow::Break(())
    })
}
