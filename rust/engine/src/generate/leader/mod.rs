//! Rank 0: it takes requests, schedules steps, runs its own share of each, and reports tokens.

mod steps;
mod transfers;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use exo_models::ModelInfo;
use exo_types::generation::{ErrorKind, GenerationError};
use exo_types::runner::{EngineSettings, RequestId};

use super::command::{Command, Submission};
use super::preprocessor::PromptPreprocessor;
use super::priority::{Priorities, Task};
use super::reply_stream::ReplyStream;
use super::weights::LeaderWeights;
use crate::error::{Error, Result};
use crate::executor::{
    CPU_PREFILL_CHUNK, Drafter, EncoderProgress, Executor, ImageEncoder, LoadSpec, PendingOutput,
};
use crate::kv_transfer::KvTransfers;
use crate::progress::ProgressMeter;
use crate::protocol::{Capacity, RingMessage, longest_context};
use crate::ring::{Packet, Ring};
use crate::scheduler::{Job, Limits, Scheduler, SequenceEvent};
use crate::service::{Activity, EventLoop, MAX_WAITING, Service};
use crate::trace::Tracer;

/// The share of cache memory that the prefix cache may keep.
const PREFIX_CACHE_SHARE: f64 = 0.25;

pub(crate) struct Leader {
    executor: Executor,
    drafter: Option<Drafter>,
    image_encoder: Option<ImageEncoder>,
    ring: Option<Ring>,
    scheduler: Scheduler,
    priorities: Priorities,
    replies: HashMap<RequestId, ReplyStream>,
    /// Steps that this rank samples, oldest first.
    pending_outputs: VecDeque<PendingOutput>,
    transfers: KvTransfers,
    /// For each chunk of a cache that is going round the ring, oldest first: its request, and
    /// this rank's part of an export.
    chunks_in_ring: VecDeque<(RequestId, Vec<u8>)>,
    tracer: Tracer,
    progress: ProgressMeter,
    context_length: usize,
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
        let capacities = match &ring {
            Some(ring) => gather_capacities(ring, weights.capacity.clone(), event_loop)?,
            None => vec![weights.capacity.clone()],
        };
        let info = weights.executor.info();
        let context_length = longest_context(&capacities, info.context_length)?;
        let vocab_size = info.vocab_size;
        let limits = limits(&weights, ring.as_ref(), capacities, settings);
        let world_size = ring.as_ref().map_or(1, |ring| ring.world_size);
        let preprocessor = PromptPreprocessor {
            text: Arc::new(weights.text),
            vocab_size,
            context_length,
            speculation: settings.speculation,
            min_linked_tokens: settings.least_linked_tokens,
        };
        let leader = Self {
            executor: weights.executor,
            drafter: weights.drafter,
            image_encoder: weights.image_encoder,
            ring,
            priorities: Priorities::default(),
            replies: HashMap::new(),
            pending_outputs: VecDeque::new(),
            transfers: KvTransfers::new(&limits.capacities),
            chunks_in_ring: VecDeque::new(),
            tracer: Tracer::new(world_size, limits.pipeline_stages > 1),
            scheduler: Scheduler::new(limits),
            progress: event_loop.progress.clone(),
            context_length,
        };
        Ok((leader, preprocessor))
    }

    fn warm_up(&mut self, event_loop: &EventLoop<Self>) -> Result<()> {
        self.scheduler.submit(Job::plain(RequestId::MAX, vec![0; 2], 4.min(self.context_length)));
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
            Command::Logits(tokens, reply) => {
                // The caller may have given up waiting.
                reply.send(self.executor.logits(&tokens, CPU_PREFILL_CHUNK)).ok();
            }
        }
        Ok(())
    }

    fn on_packet(&mut self, packet: Packet) -> Result<()> {
        match packet.decode()? {
            (RingMessage::Output(output), _) => self.record_output(output, packet.arrived),
            (RingMessage::Timings(timings), _) => self.tracer.on_other_timings(timings),
            (RingMessage::Export { span, .. }, payload) => self.on_exported(&span, payload),
            (RingMessage::Import { span, fits, .. }, _) => self.on_imported(&span, fits),
            (RingMessage::Capacities(_) | RingMessage::Ready | RingMessage::Step { .. }, _) => {
                return Err(Error::ring("rank 0 expected a step's output"));
            }
        }
        Ok(())
    }

    fn cancel(&mut self, id: RequestId) {
        self.finish(id);
    }

    fn step(&mut self) -> Result<Activity> {
        for &task in self.priorities.order() {
            let attempt = match task {
                Task::TransferKv => self.transfer_kv()?,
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
        } else {
            // Sequences may wait for a linked instance, which is not this one's stall.
            Ok(Activity::Idle)
        }
    }

    fn fail_all(self, error: &GenerationError) {
        for reply in self.replies.into_values() {
            reply.fail(error.clone());
        }
    }
}

impl Leader {
    fn submit(&mut self, Submission { job, reply, transfer, recording }: Submission) {
        if self.scheduler.num_waiting() >= MAX_WAITING {
            if let Some(reply) = reply {
                let message = format!(
                    "{MAX_WAITING} requests are already waiting for this model; try again later"
                );
                reply.fail(GenerationError::new(ErrorKind::Overloaded, message));
            }
            if let Some(transfer) = transfer {
                transfer.close();
            }
            return;
        }
        if let Some(mut reply) = reply {
            if reply.start(&job).is_break() {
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
        if encoder.encode_next_slice(slot, image, picture)? == EncoderProgress::Finished {
            self.scheduler.image_encoded(image);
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
                && reply.on_event(event).is_break()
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

fn limits(
    weights: &LeaderWeights,
    ring: Option<&Ring>,
    capacities: Vec<Capacity>,
    settings: &EngineSettings,
) -> Limits {
    let is_mlx_backend = weights.executor.is_mlx_backend();
    let has_draft_model = weights.drafter.is_some();
    let pipeline_stages = ring.map_or(1, Ring::pipeline_stages);
    let chunks = capacities.iter().map(|capacity| capacity.prefill_chunk);
    let full_chunk = chunks.min().expect("there is a rank");
    let small_chunk = full_chunk / 4;
    // A pipeline fills sooner with small chunks. And for a large sum, MLX's ring spins a second
    // thread, which takes a core from our kernels.
    let wants_small_chunks = pipeline_stages > 1 || (ring.is_some() && !is_mlx_backend);
    Limits {
        max_running: settings.max_concurrent_requests.max(1),
        pipeline_stages,
        lookahead: ring.is_none() && !has_draft_model && is_mlx_backend,
        has_draft_model,
        prefill_chunk: if wants_small_chunks { small_chunk } else { full_chunk },
        mixed_prefill_chunk: small_chunk,
        capacities,
        prefix_cache_share: PREFIX_CACHE_SHARE,
    }
}
