//! Moves caches between the ranks and their disks, a file at a time, between steps.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use super::{Attempt, Leader};
use crate::disk::{Coordinator, DiskEvent, Next, RankDisk, RankFiles};
use crate::error::{Error, Result};
use crate::protocol::{DiskMessage, DiskOp, Export, Identity, RingMessage};

pub(super) struct LeaderDisk {
    own: RankDisk,
    events: Receiver<DiskEvent>,
    coordinator: Coordinator,
}

impl Leader {
    pub(super) fn start_disk_cache(
        &mut self,
        files: RankFiles,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<()> {
        let num_layers = self.executor.info().layers;
        let (sender, events) = mpsc::channel();
        let wake = Arc::new(wake);
        let wake_for_event = Arc::clone(&wake);
        let own = RankDisk::start(files, num_layers, move |event| {
            // The disk cache may have been turned off.
            sender.send(event).ok();
            wake_for_event();
        })?;
        let coordinator = Coordinator::start(&mut self.scheduler, num_layers, move || wake())?;
        self.disk = Some(LeaderDisk { own, events, coordinator });
        match &self.ring {
            Some(ring) => ring.send(&RingMessage::Disk(DiskMessage::Identify)),
            None => Ok(()),
        }
    }

    pub(super) fn use_disk(&mut self) -> Result<Attempt> {
        let Some(disk) = &mut self.disk else { return Ok(Attempt::NothingToDo) };
        match disk.events.try_recv() {
            Ok(DiskEvent::Identified(digests)) => self.on_identity(digests),
            Ok(DiskEvent::Done { op, payload, took }) => self.on_own_disk(op, payload, took)?,
            Err(_) => match disk.coordinator.next(&mut self.scheduler, Instant::now()) {
                Next::Nothing => return Ok(Attempt::NothingToDo),
                Next::Schedule => {}
                Next::Op(op) => disk.own.submit(op, Vec::new()),
                Next::Export(export) => self.export_file(export)?,
            },
        }
        self.deliver_events();
        Ok(Attempt::Worked)
    }

    /// It has been round the ring.
    pub(super) fn on_disk_message(&mut self, message: DiskMessage, payload: &[u8]) -> Result<()> {
        match message {
            DiskMessage::Identity(digests) => self.on_identity(digests),
            DiskMessage::Export(export) => self.write_file(export, payload.to_vec()),
            DiskMessage::Op(op) => {
                // A draft model computes a restored file's tokens now.
                self.progress.begin_work();
                let began = Instant::now();
                self.on_answer(op, payload);
                self.record_disk_time(false, began.elapsed());
            }
            DiskMessage::Identify => return Err(Error::ring("rank 0 was asked for its identity")),
        }
        self.deliver_events();
        Ok(())
    }

    fn on_identity(&mut self, identity: Option<Identity>) {
        let Some(disk) = &mut self.disk else { return };
        match identity.map(|identity| disk.coordinator.on_identity(identity)) {
            Some(Ok(())) => return,
            Some(Err(name)) => tracing::warn!("the disk cache is off: the ranks' {name} differ"),
            None => tracing::info!("the disk cache is off, since a rank has none"),
        }
        self.disk = None;
        self.scheduler.set_disk_cache(false);
    }

    fn export_file(&mut self, export: Export) -> Result<()> {
        // An export would wait for these steps, and their tokens for the export. A cache that they
        // give up stays until the next plan.
        while self.finish_step()? == Attempt::Worked {}
        self.progress.begin_work();
        let began = Instant::now();
        let mut records = Vec::new();
        self.executor.export_kv(export.slot, &export.file.span(export.file.end), &mut records)?;
        match &self.ring {
            Some(ring) => {
                ring.send_with_payload(&RingMessage::Disk(DiskMessage::Export(export)), &records)?;
            }
            None => self.write_file(export, records),
        }
        self.record_disk_time(true, began.elapsed());
        Ok(())
    }

    fn write_file(&mut self, export: Export, records: Vec<u8>) {
        if let Some(disk) = &mut self.disk {
            disk.own.submit(DiskOp::Write { export, num_stored: 0 }, records);
        }
    }

    /// This rank's disk has done an operation, which now goes to the others.
    fn on_own_disk(&mut self, mut op: DiskOp, payload: Vec<u8>, took: Duration) -> Result<()> {
        let Some(disk) = &mut self.disk else { return Ok(()) };
        self.progress.begin_work();
        let began = Instant::now();
        let is_saving = matches!(op, DiskOp::Touch { .. } | DiskOp::Write { .. });
        let restored_slot = self.scheduler.wanted_from_disk().map(|(slot, _)| slot);
        disk.own.stop_restoring_if(|slot| Some(slot) != restored_slot);
        let payload = disk.own.finish(&mut op, payload, &mut self.executor, self.ring.is_none())?;
        match &self.ring {
            Some(ring) => {
                ring.send_with_payload(&RingMessage::Disk(DiskMessage::Op(op)), &payload)?
            }
            None => self.on_answer(op, &payload),
        }
        // Our kernels use every core, so the disk's thread takes its time from the steps too.
        let elsewhere = if self.executor.is_mlx_backend() { Duration::ZERO } else { took };
        self.record_disk_time(is_saving, began.elapsed() + elsewhere);
        Ok(())
    }

    fn on_answer(&mut self, op: DiskOp, payload: &[u8]) {
        let Some(disk) = &mut self.disk else { return };
        if let Some(next) = disk.coordinator.on_answer(op, &mut self.scheduler, Instant::now()) {
            disk.own.submit(next, payload.to_vec());
        }
    }

    fn record_disk_time(&mut self, is_saving: bool, took: Duration) {
        self.progress.advance();
        if let Some(disk) = &mut self.disk {
            disk.coordinator.record_time(is_saving, took, &self.scheduler);
        }
    }
}
