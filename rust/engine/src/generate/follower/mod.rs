//! Every rank but the first: it does what each plan says, and passes it on.

mod inbox;
mod steps;

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender};

use exo_models::ModelInfo;

pub(crate) use self::inbox::FollowerInput;
use self::inbox::{Inbox, Work};
use crate::budget::BudgetChange;
use crate::disk::{DiskEvent, RankDisk, RankFiles};
use crate::error::{Error, Result};
use crate::executor::{Executor, HiddenStates, Import, LoadSpec, MemoryPlan};
use crate::progress::ProgressMeter;
use crate::protocol::{CacheChange, DiskMessage, RingMessage, StepTiming, Verdicts};
use crate::ring::{Packet, Ring};

pub(crate) struct Follower {
    executor: Executor,
    memory: MemoryPlan,
    /// Those that rank 0 has been told of and has not answered, oldest first.
    budget_changes: VecDeque<BudgetChange>,
    ring: Ring,
    inbox: Inbox,
    progress: ProgressMeter,
    /// A tensor split's latest step, while it may still be computing.
    queued_step: Option<HiddenStates>,
    /// Kept by a pipeline's last rank.
    verdicts: Verdicts,
    /// Of the latest step.
    timing: StepTiming,
    /// Set if this rank has a disk cache, until rank 0 says that it has one too.
    files: Option<RankFiles>,
    disk: Option<RankDisk>,
    /// Leads to the inbox.
    sender: Sender<FollowerInput>,
}

impl Follower {
    pub(crate) fn load(
        spec: &LoadSpec<'_>,
        ring: Ring,
        (sender, inputs): (Sender<FollowerInput>, Receiver<FollowerInput>),
        progress: ProgressMeter,
    ) -> Result<Self> {
        let files = RankFiles::before_load(spec);
        let model = spec.model()?;
        let mut memory = MemoryPlan::new(spec, model.info(), None);
        let mut executor = Executor::new(model, spec.backend);
        executor.load_draft_head(spec, &mut memory);
        memory.reclaim()?;
        executor.set_padding(memory.allocate().padding_tokens);
        Ok(Self {
            executor,
            memory,
            budget_changes: VecDeque::new(),
            ring,
            inbox: Inbox::new(inputs),
            progress,
            queued_step: None,
            verdicts: Verdicts::default(),
            timing: StepTiming::default(),
            files,
            disk: None,
            sender,
        })
    }

    pub(crate) fn info(&self) -> &ModelInfo {
        self.executor.info()
    }

    /// Returns only with the error that ends the runner.
    pub(crate) fn run(mut self, on_ready: impl Fn()) -> Result<()> {
        loop {
            self.finish_queued_step_if_idle()?;
            self.progress.idle();
            let work = self.inbox.next_work()?;
            self.progress.begin_work();
            match work {
                Work::Message(message, packet) => self.on_message(message, &packet, &on_ready)?,
                Work::Budget(change) => self.set_budget(change)?,
                Work::Disk(event) => self.on_own_disk(event)?,
            }
        }
    }

    /// Only rank 0 can decide which caches go.
    fn set_budget(&mut self, change: BudgetChange) -> Result<()> {
        self.memory.budget = change.bytes;
        self.executor.unload_draft_head_if_needed(&mut self.memory);
        self.budget_changes.push_back(change);
        let allocation = self.memory.allocate();
        self.executor.set_padding(allocation.padding_tokens);
        let capacity = allocation.capacity;
        self.ring.send(&RingMessage::Resize { rank: self.ring.rank, capacity })
    }

    fn on_resized(&mut self) -> Result<()> {
        let change = self.budget_changes.pop_front();
        let mut change = change.ok_or_else(|| Error::ring("this rank asked for no resize"))?;
        self.finish_queued_step()?;
        self.executor.compact_caches()?;
        self.memory.reclaim()?;
        change.confirm();
        Ok(())
    }

    fn on_message(
        &mut self,
        message: RingMessage,
        packet: &Packet,
        on_ready: impl Fn(),
    ) -> Result<()> {
        let payload = packet.payload()?;
        if let (RingMessage::Step { plan, .. }, Some(disk)) = (&message, &mut self.disk) {
            disk.stop_restoring_if(|slot| plan.changes.contains(&CacheChange::Free(slot)));
        }
        match message {
            RingMessage::Capacities(mut capacities) => {
                capacities.push(self.memory.allocate().capacity);
                self.ring.send(&RingMessage::Capacities(capacities))
            }
            RingMessage::Ready => {
                on_ready();
                if self.ring.is_last() { Ok(()) } else { self.ring.send(&RingMessage::Ready) }
            }
            RingMessage::Step { plan, .. } if self.ring.is_tensor_parallel => {
                self.tensor_step(&plan, packet.arrived)
            }
            RingMessage::Step { plan, activations } => self.pipeline_step(plan, activations),
            RingMessage::Computed { .. } => unreachable!("the inbox keeps it for its step"),
            RingMessage::Timings(mut timings) => {
                timings.push(self.timing);
                self.ring.send(&RingMessage::Timings(timings))
            }
            RingMessage::Export { slot, span } => {
                let mut bytes = payload.to_vec();
                self.executor.export_kv(slot, &span, &mut bytes)?;
                self.ring.send_with_payload(&RingMessage::Export { slot, span }, &bytes)
            }
            RingMessage::Import { slot, span, fits } => {
                let import = self.executor.import_kv(slot, &span, payload)?;
                let fits = fits && import == Import::Stored;
                // Rank 0 has taken its part already.
                let rest = if self.ring.is_last() { &[] } else { payload };
                self.ring.send_with_payload(&RingMessage::Import { slot, span, fits }, rest)
            }
            RingMessage::Disk(message) => self.on_disk_message(message, payload),
            RingMessage::Resized { rank } if rank == self.ring.rank => self.on_resized(),
            RingMessage::Resize { .. } | RingMessage::Resized { .. } => self.ring.send(&message),
            RingMessage::Output(_) => Err(Error::ring("a step's output went to the wrong rank")),
        }
    }

    fn on_disk_message(&mut self, message: DiskMessage, payload: &[u8]) -> Result<()> {
        match message {
            DiskMessage::Identify => self.start_disk_cache(),
            DiskMessage::Identity(_) => self.ring.send(&RingMessage::Disk(message)),
            DiskMessage::Export(export) => {
                let (span, mut records) = (export.file.span(export.file.end), payload.to_vec());
                self.executor.export_kv(export.slot, &span, &mut records)?;
                self.ring.send_with_payload(&RingMessage::Disk(message), &records)
            }
            DiskMessage::Op(op) => {
                self.disk.as_mut().ok_or_else(no_disk_cache)?.submit(op, payload.to_vec());
                Ok(())
            }
        }
    }

    fn start_disk_cache(&mut self) -> Result<()> {
        let Some(files) = self.files.take() else {
            return self.on_own_disk(DiskEvent::Identified(None));
        };
        let sender = self.sender.clone();
        // The follower ends only just before the process.
        let deliver = move |event| drop(sender.send(FollowerInput::Disk(event)));
        self.disk = Some(RankDisk::start(files, self.info().layers, deliver)?);
        let identify = RingMessage::Disk(DiskMessage::Identify);
        if self.ring.is_last() { Ok(()) } else { self.ring.send(&identify) }
    }

    fn on_own_disk(&mut self, event: DiskEvent) -> Result<()> {
        match event {
            DiskEvent::Identified(digests) => {
                self.ring.send(&RingMessage::Disk(DiskMessage::Identity(digests)))
            }
            DiskEvent::Done { mut op, payload, .. } => {
                let disk = self.disk.as_mut().ok_or_else(no_disk_cache)?;
                let payload =
                    disk.finish(&mut op, payload, &mut self.executor, self.ring.is_last())?;
                self.ring.send_with_payload(&RingMessage::Disk(DiskMessage::Op(op)), &payload)
            }
        }
    }
}

fn no_disk_cache() -> Error {
    Error::ring("this rank has no disk cache")
}
