//! A node's child process: one rank of one instance, from start to exit.

mod pipe;
mod pulse;
mod requests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use exo_models::{Backend, Location, Partition, Shard, ffi};
use exo_types::runner::{Phase, RunnerSpec, Split, ToRunner};

pub(crate) use self::pipe::Outbox;
pub(crate) use self::pulse::Pulse;
use self::requests::Requests;
use crate::drafter::Drafter;
use crate::follower::Follower;
use crate::leader::Input;
use crate::loading::{Loaded, load};
use crate::ring::Ring;
use crate::{Error, Result};

/// Serves the node on standard input and output, with MLX on the calling thread. `location` is
/// where MLX is, or else how to install it.
pub fn run_runner(location: Result<Location, String>) -> ! {
    let pulse = Pulse::watched();
    let outbox = Outbox::start(pulse.clone()).unwrap_or_else(|error| {
        eprintln!("exo runner: cannot use the pipe to the node: {error}");
        pipe::exit(1)
    });
    let (inbox, inputs) = mpsc::channel();
    let requests = Requests::new(inbox.clone(), outbox.clone());
    let spec = listen(Arc::clone(&requests), outbox.clone()).recv();
    let runner = Runner { outbox: outbox.clone(), pulse, inbox, requests };
    match (location, spec) {
        (Err(remedy), _) => outbox.fail(remedy, true),
        (Ok(location), Ok(spec)) => {
            match catch_unwind(AssertUnwindSafe(|| runner.run(&location, &spec, inputs))) {
                Ok(Ok(())) => pipe::exit(0),
                Ok(Err(error)) => outbox.fail(error.to_string(), error.is_permanent()),
                Err(_) => outbox.fail("the runner panicked; its log says where".into(), false),
            }
        }
        // The listener has reported why.
        (Ok(_), Err(_)) => {}
    }
    loop {
        thread::park();
    }
}

/// Starts reading the node's messages, and gives the first.
fn listen(requests: Arc<Requests>, outbox: Outbox) -> Receiver<Box<RunnerSpec>> {
    let (start, spec) = mpsc::channel();
    thread::spawn(move || {
        pipe::listen(&outbox, |message| match message {
            ToRunner::Start(spec) => drop(start.send(spec)),
            ToRunner::Generate { id, request, linked, trace } => {
                requests.generate(id, request, linked, trace)
            }
            ToRunner::Prefill { id, frame } => requests.take_frame(id, frame),
            ToRunner::Cancel { id } => requests.cancel(id),
        });
    });
    spec
}

struct Runner {
    outbox: Outbox,
    pulse: Pulse,
    inbox: Sender<Input>,
    requests: Arc<Requests>,
}

impl Runner {
    fn run(self, location: &Location, spec: &RunnerSpec, inputs: Receiver<Input>) -> Result<()> {
        // MLX reads this once. Fast synchronisation hangs while weights load, so it stays off
        // until every one of them is evaluated.
        ffi::set_variable("MLX_METAL_FAST_SYNCH", "0");
        let backend = Backend::start(location, spec.settings.threads)?;
        let ring = self.connect(spec)?;
        let shard = match &spec.split {
            Split::Pipeline { layers } => {
                Shard { layers: Some(layers.clone()), ..Shard::default() }
            }
            Split::Tensor { shares } => {
                let group = ring.as_ref().and_then(|ring| ring.group);
                let partition =
                    group.map(|group| Partition { group, rank: spec.rank, shares: shares.clone() });
                Shard { partition, ..Shard::default() }
            }
        };
        let progress = |layers_loaded, total_layers| {
            self.pulse.progress();
            self.outbox.phase(Phase::Loading { layers_loaded, total_layers });
        };
        let (mut loaded, reader) =
            load(&spec.model_dir, &backend, shard, &spec.settings, spec.rank == 0, progress)?;
        let info = loaded.stage.model.info().clone();
        if let Split::Pipeline { layers } = &spec.split
            && spec.rank + 1 == spec.world_size
            && layers.end != info.layers
        {
            return Err(exo_models::Error::Split(format!(
                "it has {} layers, and its card says {}; correct n_layers in the card",
                info.layers, layers.end
            ))
            .into());
        }
        // A node names one draft model for all that it runs, and it will not suit them all.
        let draft =
            spec.settings.draft_model.as_ref().filter(|folder| {
                spec.rank == 0 && info.embeds.is_none() && **folder != spec.model_dir
            });
        loaded.drafter = draft.and_then(|folder| {
            let drafter = Drafter::load(folder, &backend, &info, &mut loaded.capacity);
            match &drafter {
                Ok(_) => eprintln!("exo runner: drafts come from {}", folder.display()),
                Err(error) => eprintln!("exo runner: no draft model: {error}"),
            }
            drafter.ok()
        });
        self.pulse.rest();
        eprintln!(
            "exo runner: rank {} loaded {} MB of weights; {backend}; {}-bit cache",
            spec.rank,
            info.weight_bytes / 1_000_000,
            if spec.settings.compact_kv { 8 } else { 16 }
        );
        self.outbox.phase(Phase::Loaded);

        let over_rdma = spec.ring.as_ref().is_some_and(|ring| ring.jaccl.is_some());
        if spec.settings.fast_synch.unwrap_or(over_rdma) {
            ffi::set_variable("MLX_METAL_FAST_SYNCH", "1");
            eprintln!("exo runner: fast synchronisation is on");
        }
        self.outbox.phase(Phase::WarmingUp);
        let on_ready = || {
            eprintln!("exo runner: rank {} is ready", spec.rank);
            self.outbox.phase(Phase::Ready);
        };
        match (reader, ring) {
            (None, Some(ring)) => {
                let Loaded { stage, capacity, .. } = loaded;
                Follower { stage, ring, capacity, pulse: self.pulse.clone() }
                    .follow(&inputs, on_ready)
            }
            (None, None) => Err(Error::Ring(format!("rank {} has no ring", spec.rank))),
            (Some(reader), ring) => {
                let (mut main, intake) =
                    loaded.lead(reader, ring, &spec.settings, inputs, self.pulse.clone())?;
                main.warm_up()?;
                self.requests.intake.get_or_init(|| intake);
                on_ready();
                main.serve()
            }
        }
    }

    fn connect(&self, spec: &RunnerSpec) -> Result<Option<Ring>> {
        let Some(addresses) = spec.ring.as_ref().filter(|_| spec.world_size > 1) else {
            return Ok(None);
        };
        self.outbox.phase(Phase::Connecting);
        let (inbox, outbox) = (self.inbox.clone(), self.outbox.clone());
        // A loss is reported from the network's thread, since ours may be stuck in a collective.
        let ring = Ring::open(spec, addresses, move |packet| match packet {
            Ok(packet) => drop(inbox.send(Input::Packet(packet))),
            Err(error) => outbox.fail(error.to_string(), false),
        })?;
        self.outbox.phase(Phase::Connected);
        Ok(Some(ring))
    }
}
