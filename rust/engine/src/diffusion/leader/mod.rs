//! Rank 0: the queue of requests, which it takes one at a time and in order.

mod running;
mod warm_up;

use std::collections::VecDeque;
use std::panic::resume_unwind;
use std::thread;

use exo_checkpoint::diffusion::{Grid, Pipeline};
use exo_models::ModelInfo;
use exo_types::generation::{
    ErrorKind, Finish, FinishReason, GenerationError, GenerationEvent, Stats, Usage,
};
use exo_types::runner::{EngineSettings, RequestId, SchedulerStats};
use exo_types::trace::Category;

use self::running::{Fault, Running, Status, Tools};
use super::courier::Courier;
use super::layout::Layout;
use super::memory::Memory;
use super::preprocessor::{ImagePreprocessor, Job};
use super::rank::Rank;
use crate::budget::BudgetChange;
use crate::error::{Error, Result};
use crate::executor::diffusion::{Arrays, Ends, Stage};
use crate::executor::{self, Allocator, DraftModel, LoadSpec};
use crate::progress::ProgressMeter;
use crate::protocol::diffusion::{Cargo, Message, Room};
use crate::ring::{Packet, Ring};
use crate::service::{Activity, EventLoop, MAX_WAITING, Service};

/// Of the resized inputs that wait. A small file can become a megapixel.
const MAX_WAITING_INPUT_BYTES: usize = 64 << 20;

pub(crate) struct Loaded {
    pipeline: Pipeline,
    preprocessor: ImagePreprocessor,
    ends: Ends,
    stage: Stage,
    room: Room,
    allocator: Allocator,
}

pub(crate) struct Leader {
    tools: Tools,
    waiting: VecDeque<Box<Job>>,
    running: Option<Running>,
    progress: ProgressMeter,
}

impl Service for Leader {
    const MODEL_KIND: &'static str = "an image model";

    type Loaded = Loaded;
    type Command = Box<Job>;
    type Preprocessor = ImagePreprocessor;

    fn load(spec: LoadSpec<'_>) -> Result<(Loaded, ModelInfo)> {
        if matches!(spec.draft_model, DraftModel::Required(_)) {
            return Err(Error::Draft(format!("{} takes no draft model", Self::MODEL_KIND)));
        }
        if spec.settings.adapter_dir.is_some() {
            return Err(Error::Adapter(Self::MODEL_KIND));
        }
        let pipeline = Pipeline::open(spec.folder).map_err(exo_models::Error::from)?;
        (spec.on_progress)(0, 2);
        let (ends, preprocessor) = thread::scope(|scope| {
            let loading = scope.spawn(|| ImagePreprocessor::load(&pipeline));
            let ends = Ends::load(&pipeline, spec.backend);
            (ends, loading.join().unwrap_or_else(|panic| resume_unwind(panic)))
        });
        let (ends, preprocessor) = (ends?, preprocessor?);
        (spec.on_progress)(1, 2);
        let (stage, room, info) = Stage::load(&spec, &pipeline, ends.weight_bytes())?;
        let allocator = Allocator::of(&spec);
        Ok((Loaded { pipeline, preprocessor, ends, stage, room, allocator }, info))
    }

    fn start(
        Loaded { pipeline, preprocessor, ends, stage, room, allocator }: Loaded,
        ring: Option<Ring>,
        _: &EngineSettings,
        event_loop: &EventLoop<Self>,
    ) -> Result<(Self, ImagePreprocessor)> {
        let progress = event_loop.progress.clone();
        let rank = Rank::new(stage, room.blocks.clone(), ring, allocator, progress.clone())?;
        let mut rooms = vec![room];
        if rank.ring.is_some() {
            rank.send(&Message::Rooms(rooms))?;
            let Message::Rooms(all) = event_loop.next_packet().decode_as()?.0 else {
                return Err(Error::ring("the other ranks did not say what they hold"));
            };
            rooms = all;
        }
        let memory = Memory::new(&pipeline, rank.layout, rooms)?;
        let smallest = warm_up::job(&memory.transformer, rank.layout);
        let grant = memory.grant(&smallest.plan, &smallest.extent);
        grant.map_err(|refusal| Error::Memory(refusal.message))?;
        let tools = Tools { ends, rank, memory, courier: Courier::start()?, pictures_opened: 0 };
        Ok((Self { tools, waiting: VecDeque::new(), running: None, progress }, preprocessor))
    }

    fn warm_up(&mut self, event_loop: &EventLoop<Self>) -> Result<()> {
        self.running = Some(warm_up::start(&self.tools.memory.transformer, self.layout()));
        event_loop.run_until_idle(self)?;
        self.tools.rank.send(&Message::Ready)
    }

    fn handle(&mut self, mut job: Box<Job>) -> Result<()> {
        if let Err(refusal) = self.admit(&job) {
            job.reply.send_now(GenerationEvent::Failed(refusal));
            return Ok(());
        }
        job.reply.send_now(GenerationEvent::Started { prompt_tokens: job.prompt_tokens() });
        if let Some(recording) = &mut job.recording {
            recording.mark("reading the prompt".into(), Category::Queueing);
        }
        if job.remaining.is_empty() {
            self.end(*job, Ok(()));
        } else {
            self.waiting.push_back(job);
        }
        Ok(())
    }

    fn on_packet(&mut self, packet: Packet) -> Result<()> {
        match packet.decode_as()? {
            (Message::Pass { trip, arrays }, payload) if trip.cargo == Cargo::Velocity => {
                if let Some(running) = &mut self.running {
                    let velocity = Arrays::from_bytes(&arrays, payload)?;
                    let status =
                        running.on_return(&mut self.tools, trip, &velocity, packet.arrived);
                    self.settle(status)?;
                }
            }
            (Message::Working { expected }, _) => self.progress.expect(expected),
            (Message::Resize { rank, budget }, _) => {
                self.resize(rank, budget)?;
                self.tools.rank.send(&Message::Resized { rank })?;
            }
            _ => return Err(Error::ring("rank 0 got a message that is not for it")),
        }
        self.progress.advance();
        Ok(())
    }

    fn set_budget(&mut self, mut change: BudgetChange) -> Result<()> {
        let shrinks = change.bytes < self.tools.memory.budget(0);
        self.resize(0, change.bytes)?;
        if shrinks {
            self.tools.rank.reclaim()?;
        }
        change.confirm();
        Ok(())
    }

    /// The next step closes the picture, since that can fail.
    fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|job| job.id != id);
        if let Some(running) = self.running.as_ref().filter(|running| running.job.id == id) {
            running.job.reply.abandon();
        }
    }

    fn step(&mut self) -> Result<Activity> {
        if self.running.is_none() {
            self.running = self.waiting.pop_front().map(|job| Running::new(*job, &mut self.tools));
        }
        self.progress.set_stats(SchedulerStats {
            num_running: self.running.is_some().into(),
            num_waiting: self.waiting.len() as u64,
            ..SchedulerStats::default()
        });
        let Some(running) = &mut self.running else { return Ok(Activity::Idle) };
        self.progress.begin_work();
        let status = running.advance(&mut self.tools);
        if matches!(status, Ok(Status::Waiting)) {
            return Ok(Activity::WaitingForRanks);
        }
        self.settle(status)?;
        self.progress.advance();
        Ok(Activity::Busy)
    }

    fn fail_all(self, error: &GenerationError) {
        self.tools.courier.stop();
        let running = self.running.iter().map(|running| &running.job);
        for job in running.chain(self.waiting.iter().map(Box::as_ref)) {
            job.reply.send_now(GenerationEvent::Failed(error.clone()));
        }
    }
}

impl Leader {
    fn layout(&self) -> Layout {
        self.tools.rank.layout
    }

    fn admit(&self, job: &Job) -> Result<(), GenerationError> {
        let waiting_bytes: usize = self.waiting.iter().map(|job| job.input_bytes()).sum();
        if self.waiting.len() >= MAX_WAITING
            || waiting_bytes + job.input_bytes() > MAX_WAITING_INPUT_BYTES
        {
            let count = self.waiting.len();
            let message = format!("this model has {count} requests waiting; try again later");
            return Err(GenerationError::new(ErrorKind::Overloaded, message));
        }
        self.tools.memory.grant(&job.plan, &job.extent).map(drop)
    }

    /// A job that waits is judged again when its turn comes.
    fn resize(&mut self, rank: usize, budget: u64) -> Result<()> {
        self.tools.memory.set_budget(rank, budget);
        let Some(running) = &mut self.running else { return Ok(()) };
        let status = running.refit(&mut self.tools);
        self.settle(status)
    }

    /// Ends the running job, if that is what has become of it.
    fn settle(&mut self, status: Result<Status, Fault>) -> Result<()> {
        let outcome = match status {
            Ok(Status::Busy | Status::Waiting) => return Ok(()),
            Ok(Status::Over) => Ok(()),
            Err(Fault::Request(error)) => Err(error),
            Err(Fault::Engine(error)) => return Err(error),
        };
        let job =
            self.running.take().expect("a status is a running job's").stop(&mut self.tools)?;
        self.end(job, outcome);
        Ok(())
    }

    fn end(&self, job: Job, outcome: Result<(), GenerationError>) {
        let usage = Usage {
            prompt_tokens: job.prompt_tokens(),
            completion_tokens: job.num_pictures * Grid::of(job.plan.size).tokens() as u32,
            ..Usage::default()
        };
        let event = match outcome {
            Ok(()) => GenerationEvent::Finished(Finish {
                reason: FinishReason::Stop,
                stop_sequence: None,
                tool_calls: Vec::new(),
                usage,
                stats: Stats { peak_memory_bytes: executor::peak_bytes(), ..Stats::default() },
            }),
            Err(error) => GenerationEvent::Failed(error),
        };
        self.tools.courier.send(&job.reply, event);
        if let Some(recording) = job.recording {
            let world_size = self.layout().world_size;
            self.tools.courier.run(move || recording.send(world_size, world_size > 1));
        }
    }
}
