//! The loop of rank 0: take requests, plan steps, run its own share, and report tokens.

mod images;
mod transfers;

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::Instant;

use exo_models::ffi;
use exo_types::generation::{ErrorKind, GenerationError};
use exo_types::prefill::Frame;
use exo_types::runner::{EngineSettings, RequestId};

use crate::drafter::Drafter;
use crate::embedder::Batch;
use crate::linked::{Tunnel, Tunnels};
use crate::loading::Loaded;
use crate::memory::{CPU_CHUNK, Capacity, usable};
use crate::plan::{Entry, Outcome, Plan};
use crate::replier::Replier;
use crate::ring::{Message, Packet, Ring, failure};
use crate::runner::Pulse;
use crate::scheduler::{Job, Limits, MAX_WAITING, Notice, Scheduler};
use crate::sight::Sight;
use crate::stage::{Running, Stage};
use crate::trace::{Recording, Stopwatch, Tracer};
use crate::{Error, Result};

/// The share of cache memory that finished sequences may keep.
const RETAINED_SHARE: f64 = 0.25;

pub(crate) struct Request {
    pub(crate) job: Job,
    /// Unset for a prompt that is computed for a linked instance.
    pub(crate) replier: Option<Replier>,
    pub(crate) tunnel: Option<Tunnel>,
    pub(crate) recording: Option<Recording>,
}

pub(crate) enum Input {
    Admit(Box<Request>),
    /// From a linked instance.
    Frame(RequestId, Frame),
    /// Only an embedding model is sent these, and it is sent no `Admit`.
    Embed(Box<Batch>),
    Cancel(RequestId),
    Packet(Packet),
    Logits(Vec<u32>, Sender<Result<Vec<f32>>>),
    Stop,
}

pub(crate) struct Leader {
    stage: Stage,
    drafter: Option<Drafter>,
    sight: Option<Sight>,
    /// Whether a step has started since the tower last worked. The two take turns.
    is_towers_turn: bool,
    ring: Option<Ring>,
    inbox: Receiver<Input>,
    pulse: Pulse,
    scheduler: Scheduler,
    repliers: HashMap<RequestId, Replier>,
    /// Steps whose draws this rank makes, oldest first.
    running: VecDeque<Running>,
    tunnels: Tunnels,
    /// For each piece of a cache that is going round the ring, oldest first: its request, and
    /// this rank's part of an export.
    circling: VecDeque<(RequestId, Vec<u8>)>,
    tracer: Tracer,
    /// The longest sequence that the model and the memory allow.
    pub(crate) context: usize,
}

impl Leader {
    /// Waits until every rank has loaded and said what it can hold.
    pub(crate) fn new(
        Loaded { stage, mut capacity, drafter, tower }: Loaded,
        ring: Option<Ring>,
        settings: &EngineSettings,
        inbox: Receiver<Input>,
        pulse: Pulse,
    ) -> Result<Self> {
        let sight = tower.map(|tower| Sight::new(tower, &mut capacity, pulse.is_watched()));
        let capacities = match &ring {
            Some(ring) => gather(ring, capacity, &inbox)?,
            None => vec![capacity],
        };
        let stages = ring.as_ref().map_or(1, Ring::stages);
        let full = capacities.iter().map(|capacity| capacity.chunk).min().unwrap_or(CPU_CHUNK);
        // A pipeline fills sooner with them. And for a large sum, MLX's ring spins a second
        // thread, which takes a core from our kernels.
        let small_chunks = stages > 1 || ring.is_some() && !stage.asynchronous;
        let limits = Limits {
            max_running: settings.max_concurrent_requests.max(1),
            stages,
            lookahead: ring.is_none() && drafter.is_none() && stage.asynchronous,
            drafts: drafter.is_some(),
            chunk: if small_chunks { full / 4 } else { full },
            shared_chunk: full / 4,
            capacities,
            retained_share: RETAINED_SHARE,
        };
        let wanted = stage.model.info().context_length;
        let context = usable(limits.context(wanted), wanted)?;
        let tunnels = Tunnels::new(&limits.capacities);
        let tracer = Tracer::new(ring.as_ref().map_or(1, |ring| ring.size), stages > 1);
        let scheduler = Scheduler::new(limits);
        Ok(Self {
            stage,
            drafter,
            sight,
            is_towers_turn: false,
            ring,
            inbox,
            pulse,
            scheduler,
            repliers: HashMap::new(),
            running: VecDeque::new(),
            tunnels,
            circling: VecDeque::new(),
            tracer,
            context,
        })
    }

    /// Runs a tiny request through every rank, so that faults show now and kernels are built.
    pub(crate) fn warm_up(&mut self) -> Result<()> {
        self.scheduler.submit(Job::plain(RequestId::MAX, vec![0; 2], 4.min(self.context)));
        while !self.scheduler.is_idle() {
            self.turn()?;
        }
        self.ring.as_ref().map_or(Ok(()), |ring| ring.send(&Message::Ready))
    }

    /// Serves until told to stop. On any other error, every open request is told why.
    pub(crate) fn serve(mut self) -> Result<()> {
        let error = loop {
            if let Err(error) = self.turn() {
                break error;
            }
        };
        // A runner's node resumes its requests elsewhere, which a failure sent here would prevent.
        for (_, replier) in self.repliers.drain().filter(|_| !self.pulse.is_watched()) {
            replier.fail(GenerationError::new(ErrorKind::Internal, error.to_string()));
        }
        if matches!(error, Error::Stopped) { Ok(()) } else { Err(error) }
    }

    /// Does one thing, the most urgent: take an input, move a piece of a cache, start a step,
    /// finish one, work on an image, or wait.
    fn turn(&mut self) -> Result<()> {
        match self.inbox.try_recv() {
            Ok(input) => return self.take(input),
            Err(TryRecvError::Disconnected) => return Err(Error::Stopped),
            Err(TryRecvError::Empty) => {}
        }
        if self.transfer()? || std::mem::take(&mut self.is_towers_turn) && self.look()? {
            return Ok(());
        }
        let plan = self.scheduler.plan();
        self.notify();
        if let Some(plan) = plan {
            self.pulse.expect();
            self.is_towers_turn = true;
            return self.start(plan);
        }
        if let Some(running) = self.running.pop_front() {
            let outcome = running.finish()?;
            self.record(outcome, Instant::now());
            return Ok(());
        }
        // Planning may have admitted a sequence that needs no step until its cache has come, or
        // its image has been encoded.
        if self.transfer()? || self.look()? {
            return Ok(());
        }
        // A wait for a linked instance is not this one's stall.
        if !self.scheduler.has_plans_in_flight() && self.circling.is_empty() {
            self.pulse.rest();
        }
        let input = self.inbox.recv().map_err(|_| Error::Stopped)?;
        self.take(input)
    }

    fn take(&mut self, input: Input) -> Result<()> {
        match input {
            Input::Admit(request) => self.admit(*request),
            Input::Frame(id, frame) => self.take_frame(id, frame),
            Input::Embed(_) => {}
            Input::Cancel(id) => self.end(id),
            Input::Packet(packet) => {
                match self.ring.as_ref().map(|ring| ring.read(&packet)).transpose()? {
                    Some((Message::Outcome(outcome), _)) => self.record(outcome, packet.arrived),
                    Some((Message::Stamps(stamps), _)) => self.tracer.stamped(stamps),
                    Some((Message::Export { span, .. }, _)) => {
                        self.exported(&span, packet.payload()?)
                    }
                    Some((Message::Import { span, fits, .. }, _)) => self.imported(&span, fits),
                    _ => return Err(failure("rank 0 expected an outcome")),
                }
            }
            // The caller may have given up waiting.
            Input::Logits(tokens, reply) => drop(reply.send(self.stage.logits(&tokens, CPU_CHUNK))),
            Input::Stop => return Err(Error::Stopped),
        }
        Ok(())
    }

    fn admit(&mut self, Request { job, replier, tunnel, recording }: Request) {
        let id = job.id;
        if !self.scheduler.has_room_to_wait() {
            let message = format!(
                "{MAX_WAITING} requests are already waiting for this model; try again later"
            );
            if let Some(replier) = replier {
                replier.fail(GenerationError::new(ErrorKind::Overloaded, message));
            }
            return tunnel.map_or((), |tunnel| tunnel.close(id));
        }
        if let Some(mut replier) = replier {
            if replier.start(&job).is_break() {
                return;
            }
            self.repliers.insert(id, replier);
        }
        if let Some(tunnel) = tunnel {
            self.tunnels.open(id, tunnel);
        }
        if let Some(recording) = recording {
            self.tracer.follow(id, recording);
        }
        self.scheduler.submit(job);
    }

    fn start(&mut self, mut plan: Plan) -> Result<()> {
        self.constrain(&mut plan);
        self.tracer.begin(&mut plan, &self.scheduler);
        let traced = plan.traced;
        let tensor_ring = self.ring.as_ref().filter(|ring| ring.tensor_parallel);
        let watch = Stopwatch::start(Instant::now(), traced && tensor_ring.is_some());
        if let Some(drafter) = &mut self.drafter {
            drafter.fill(&mut plan)?;
        }
        if let Some(ring) = tensor_ring {
            ring.send_step(plan.clone(), None)?;
        }
        let features = self.sight.as_mut().map(|sight| sight.features(&plan)).transpose()?;
        let hidden = self.stage.forward_seeing(&plan, None, &features.unwrap_or_default())?;
        let stamp = match &self.ring {
            Some(ring) if !ring.tensor_parallel => {
                ffi::evaluate(&hidden)?;
                let stamp = watch.stop();
                ring.send_step(plan, hidden.as_ref())?;
                stamp
            }
            _ => {
                self.running.push_back(self.stage.start_draws(plan, hidden)?);
                watch.stop()
            }
        };
        if traced {
            self.tracer.computed(stamp);
            self.ring.iter().try_for_each(|ring| ring.send(&Message::Stamps(Vec::new())))?;
        }
        Ok(())
    }

    /// A constrained reply never runs ahead, so its guide has seen every token before this draw.
    fn constrain(&mut self, plan: &mut Plan) {
        for Entry { slot, draw, .. } in &mut plan.entries {
            let Some(draw) = draw.as_mut().filter(|draw| draw.sampler.allowed.is_some()) else {
                continue;
            };
            draw.sampler.allowed = None;
            let Some(id) = self.scheduler.request_in(*slot) else { continue };
            match self.repliers.get_mut(&id).map(Replier::allowed) {
                Some(ControlFlow::Continue(allowed)) => draw.sampler.allowed = allowed,
                Some(ControlFlow::Break(())) | None => self.end(id),
            }
        }
    }

    fn record(&mut self, outcome: Outcome, arrived: Instant) {
        self.pulse.progress();
        self.tracer.returned(arrived);
        self.scheduler.record(outcome);
        self.notify();
    }

    fn notify(&mut self) {
        for (id, notice) in self.scheduler.take_notices() {
            if matches!(notice, Notice::Admitted { .. }) {
                self.tracer.admitted(id);
            }
            if self.repliers.get_mut(&id).is_some_and(|replier| replier.tell(notice).is_break()) {
                self.end(id);
            }
        }
    }

    fn end(&mut self, id: RequestId) {
        self.repliers.remove(&id);
        self.scheduler.finish(id);
        self.tunnels.close(id);
        self.tracer.end(id);
    }
}

fn gather(ring: &Ring, own: Capacity, inbox: &Receiver<Input>) -> Result<Vec<Capacity>> {
    ring.send(&Message::Capacities(vec![own]))?;
    match inbox.recv().map_err(|_| Error::Stopped)? {
        Input::Packet(packet) => match ring.read(&packet)?.0 {
            Message::Capacities(capacities) => Ok(capacities),
            _ => Err(failure("rank 0 expected the ranks' capacities")),
        },
        _ => Err(Error::Stopped),
    }
}
