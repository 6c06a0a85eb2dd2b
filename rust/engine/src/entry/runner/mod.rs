//! A node's child process: one rank of one instance, from start to exit.

mod log;
mod pipe;
mod pool;
mod requests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use exo_checkpoint::diffusion::is_pipeline_folder;
use exo_models::{Backend, Device, Location, ModelInfo, Partition, Shard, ffi};
use exo_types::runner::{FromRunner, HEARTBEAT_PERIOD, Phase, RunnerSpec, Split, ToRunner};

use self::requests::{Incoming, Requests};
use super::start::{NodeLink, PacketSink, Setup, start};
use crate::budget::NodeBudget;
use crate::diffusion;
use crate::error::{Error, Result};
use crate::executor::{DraftModel, LoadSpec, device_bytes};
use crate::generate::{Follower, FollowerInput};
use crate::output::Outbox;
use crate::progress::ProgressMeter;
use crate::ring::Ring;

const FAST_SYNCH_VARIABLE: &str = "MLX_METAL_FAST_SYNCH";

/// Serves the node on standard input and output, with MLX on the calling thread. `location` is
/// where MLX is, or else how to install it.
pub fn run_runner(location: Result<Location, String>) -> ! {
    let _logging = log::to_stderr();
    let progress = ProgressMeter::default();
    let outbox = pipe::start_writer(progress.clone()).unwrap_or_else(|error| {
        tracing::error!("cannot use the pipe to the node: {error}");
        pipe::exit(1)
    });
    let requests = Requests::start(outbox.clone()).unwrap_or_else(|error| {
        tracing::error!("cannot start the threads that read prompts: {error}");
        pipe::exit(1)
    });
    let budget = Arc::new(NodeBudget::new(outbox.clone()));
    let spec = start_reader(Arc::clone(&requests), Arc::clone(&budget), outbox.clone()).recv();
    match (location, spec) {
        (Err(remedy), _) => pipe::fail(&outbox, remedy, true),
        (Ok(location), Ok(spec)) => {
            let runner = Runner { spec, outbox: outbox.clone(), progress, requests, budget };
            match catch_unwind(AssertUnwindSafe(|| runner.run(&location))) {
                Ok(Ok(())) => pipe::exit(0),
                Ok(Err(error)) => pipe::fail(&outbox, error.to_string(), error.is_permanent()),
                Err(_) => {
                    pipe::fail(&outbox, "the runner panicked; its log says where".into(), false);
                }
            }
        }
        // The reader has reported why.
        (Ok(_), Err(_)) => {}
    }
    // The writer ends the process once the failure has gone out.
    loop {
        thread::park();
    }
}

/// Starts reading the node's messages, and gives the first.
fn start_reader(
    requests: Arc<Requests>,
    budget: Arc<NodeBudget>,
    outbox: Outbox,
) -> Receiver<Box<RunnerSpec>> {
    let (start, spec) = mpsc::channel();
    thread::spawn(move || {
        let _logging = log::to_stderr();
        pipe::read_all(&outbox, |message, bytes| match message {
            ToRunner::Start(spec) => {
                start.send(spec).ok();
            }
            ToRunner::Generate { id, request, linked, trace } => {
                requests.submit(Incoming { id, body: request, bytes, is_linked: linked, trace });
            }
            ToRunner::Prefill { id, frame } => requests.on_kv_frame(id, frame),
            ToRunner::Cancel { id } => requests.cancel(id),
            ToRunner::SetBudget { bytes } => budget.on_order(bytes),
        });
    });
    spec
}

/// The node can see what a process holds of the machine's memory, but not of a CUDA GPU's.
fn report_gpu_memory(outbox: Outbox) {
    thread::spawn(move || {
        let mut reported = 0;
        loop {
            let bytes = device_bytes();
            if bytes != reported {
                outbox.send(FromRunner::GpuMemory { bytes });
                reported = bytes;
            }
            thread::sleep(HEARTBEAT_PERIOD);
        }
    });
}

struct Runner {
    spec: Box<RunnerSpec>,
    outbox: Outbox,
    progress: ProgressMeter,
    requests: Arc<Requests>,
    budget: Arc<NodeBudget>,
}

impl Runner {
    fn run(&self, location: &Location) -> Result<()> {
        // MLX reads this once. Fast synchronisation hangs while weights load, so it stays off
        // until every one of them is evaluated.
        ffi::set_variable(FAST_SYNCH_VARIABLE, "0");
        let backend = Backend::start(location, self.spec.settings.threads)?;
        if backend.device() == Device::Cuda {
            report_gpu_memory(self.outbox.clone());
        }
        if self.spec.rank == 0 { self.lead(&backend) } else { self.follow(&backend) }
    }

    fn lead(&self, backend: &Backend) -> Result<()> {
        let RunnerSpec { model_dir, settings, .. } = &*self.spec;
        let draft_model = match &settings.draft_model {
            Some(folder) if folder != model_dir => DraftModel::IfItSuits(folder),
            _ => DraftModel::None,
        };
        let setup = Setup { folder: model_dir, backend, settings, draft_model, node: Some(self) };
        let started = start(&setup)?;
        self.requests.open(started.client);
        self.on_ready();
        (started.serve)()
    }

    fn follow(&self, backend: &Backend) -> Result<()> {
        if is_pipeline_folder(&self.spec.model_dir) {
            return self.follow_image_model(backend);
        }
        let (sender, inputs) = mpsc::channel();
        let packets = sender.clone();
        // The follower ends only just before the process.
        let deliver = move |packet| drop(packets.send(FollowerInput::Packet(packet)));
        let follower = self.load_follower(Box::new(deliver), backend, |spec, ring| {
            Follower::load(spec, ring, (sender.clone(), inputs), self.progress.clone())
        })?;
        self.on_loaded(follower.info(), backend)?;
        follower.run(|| {
            let changes = sender.clone();
            let deliver = move |change| drop(changes.send(FollowerInput::Budget(change)));
            self.budget.subscribe(Box::new(deliver));
            self.on_ready();
        })
    }

    fn follow_image_model(&self, backend: &Backend) -> Result<()> {
        let (sender, inputs) = mpsc::channel();
        let packets = sender.clone();
        let deliver = move |packet| drop(packets.send(diffusion::Input::Packet(packet)));
        let (follower, info) = self.load_follower(Box::new(deliver), backend, |spec, ring| {
            diffusion::Follower::load(spec, ring, self.progress.clone())
        })?;
        self.on_loaded(&info, backend)?;
        follower.run(&inputs, || {
            let changes = sender.clone();
            let deliver = move |change| drop(changes.send(diffusion::Input::Budget(change)));
            self.budget.subscribe(Box::new(deliver));
            self.on_ready();
        })
    }

    fn load_follower<F>(
        &self,
        deliver: PacketSink,
        backend: &Backend,
        load: impl FnOnce(&LoadSpec<'_>, Ring) -> Result<F>,
    ) -> Result<F> {
        let (ring, shard) = self.connect(deliver, backend)?;
        let ring =
            ring.ok_or_else(|| Error::Ring(format!("rank {} has no ring", self.spec.rank)))?;
        let spec = LoadSpec {
            folder: &self.spec.model_dir,
            backend,
            shard,
            settings: &self.spec.settings,
            draft_model: DraftModel::None,
            node_budget: Some(&self.budget),
            on_progress: &|layers_loaded, total_layers| {
                self.on_loading(layers_loaded, total_layers)
            },
        };
        load(&spec, ring)
    }

    fn open_ring(&self, deliver: PacketSink, backend: &Backend) -> Result<Option<Ring>> {
        let Some(addresses) = self.spec.ring.as_ref().filter(|_| self.spec.world_size > 1) else {
            return Ok(None);
        };
        self.enter(Phase::Connecting);
        let outbox = self.outbox.clone();
        let report = move |status| outbox.send(FromRunner::Link(status));
        let outbox = self.outbox.clone();
        // A loss is reported from the network's thread, since ours may be stuck in a collective.
        let on_packet = move |packet: Result<_>| match packet {
            Ok(packet) => deliver(packet),
            Err(error) => pipe::fail(&outbox, error.to_string(), false),
        };
        let ring = Ring::open(&self.spec, addresses, backend, on_packet, report)?;
        self.enter(Phase::Connected);
        Ok(Some(ring))
    }

    /// A pipeline that stopped short would have no rank with the head.
    fn check_last_layer(&self, info: &ModelInfo) -> Result<()> {
        if let Split::Pipeline { layers } = &self.spec.split
            && self.spec.rank + 1 == self.spec.world_size
            && layers.end != info.layers
        {
            let reason = format!(
                "it has {} layers, and its card says {}; correct n_layers in the card",
                info.layers, layers.end
            );
            return Err(exo_models::Error::Split(reason).into());
        }
        Ok(())
    }

    fn on_ready(&self) {
        tracing::info!("rank {} is ready", self.spec.rank);
        self.enter(Phase::Ready);
    }

    fn enter(&self, phase: Phase) {
        self.outbox.send(FromRunner::Phase(phase));
    }
}

impl NodeLink for Runner {
    fn progress(&self) -> ProgressMeter {
        self.progress.clone()
    }

    fn budget(&self) -> &NodeBudget {
        &self.budget
    }

    fn connect(&self, deliver: PacketSink, backend: &Backend) -> Result<(Option<Ring>, Shard)> {
        let ring = self.open_ring(deliver, backend)?;
        let mut shard = Shard::default();
        match &self.spec.split {
            Split::Pipeline { layers } => shard.layers = Some(layers.clone()),
            Split::Cfg { layers } if is_pipeline_folder(&self.spec.model_dir) => {
                shard.layers = Some(layers.clone());
            }
            Split::Cfg { .. } => {
                let reason = "only an image model has two halves for guidance".into();
                return Err(exo_models::Error::Split(reason).into());
            }
            Split::Tensor { shares } => {
                if let Some(group) = ring.as_ref().and_then(|ring| ring.group) {
                    let (rank, shares) = (self.spec.rank, shares.clone());
                    shard.partition = Some(Partition { group, rank, shares });
                }
            }
        }
        Ok((ring, shard))
    }

    /// The node judges a load by these phases. The meter times only steps, since the slowest of
    /// those sets the deadline for a hang.
    fn on_loading(&self, layers_loaded: usize, total_layers: usize) {
        self.enter(Phase::Loading { layers_loaded, total_layers });
    }

    fn on_loaded(&self, info: &ModelInfo, backend: &Backend) -> Result<()> {
        self.check_last_layer(info)?;
        let RunnerSpec { rank, ring, settings, .. } = &*self.spec;
        let megabytes = info.weight_bytes / 1_000_000;
        let kv_bits = if settings.kv_8bit { 8 } else { 16 };
        tracing::info!(
            "rank {rank} loaded {megabytes} MB of weights; {backend}; {kv_bits}-bit cache"
        );
        self.enter(Phase::Loaded);

        let is_over_rdma = ring.as_ref().is_some_and(|ring| ring.jaccl.is_some());
        if settings.fast_synch.unwrap_or(is_over_rdma) {
            ffi::set_variable(FAST_SYNCH_VARIABLE, "1");
            tracing::info!("fast synchronisation is on");
        }
        self.enter(Phase::WarmingUp);
        Ok(())
    }
}
