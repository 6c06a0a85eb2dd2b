//! Every rank but the first. It holds only blocks, and knows nothing of requests or of the sampler.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use exo_checkpoint::diffusion::Pipeline;
use exo_models::ModelInfo;

use super::layout::Layout;
use super::rank::Rank;
use crate::budget::BudgetChange;
use crate::error::{Error, Result};
use crate::executor::diffusion::{Arrays, Stage};
use crate::executor::{Allocator, LoadSpec};
use crate::progress::ProgressMeter;
use crate::protocol::diffusion::{Cargo, Message, Room};
use crate::ring::{Packet, Ring};
use crate::trace::Stopwatch;

/// How often rank 0 hears that this one is working, unless a block takes longer.
const REPORT_PERIOD: Duration = Duration::from_secs(1);
const NEGATIVE: usize = 1;

pub(crate) enum Input {
    Packet(Packet),
    Budget(BudgetChange),
}

pub(crate) struct Follower {
    rank: Rank,
    room: Room,
    /// Those that rank 0 has been told of and has not answered, oldest first.
    budget_changes: VecDeque<BudgetChange>,
    progress: ProgressMeter,
    reported: Instant,
}

impl Follower {
    pub(crate) fn load(
        spec: &LoadSpec<'_>,
        ring: Ring,
        progress: ProgressMeter,
    ) -> Result<(Self, ModelInfo)> {
        Layout::of(Some(&ring))?;
        let pipeline = Pipeline::open(spec.folder).map_err(exo_models::Error::from)?;
        (spec.on_progress)(0, 1);
        let (stage, room, info) = Stage::load(spec, &pipeline, 0)?;
        let (blocks, allocator) = (room.blocks.clone(), Allocator::of(spec));
        let rank = Rank::new(stage, blocks, Some(ring), allocator, progress.clone())?;
        let (budget_changes, reported) = (VecDeque::new(), Instant::now());
        Ok((Self { rank, room, budget_changes, progress, reported }, info))
    }

    /// Returns only with the error that ends the runner. Messages come before work, so that what
    /// is passed on or cancelled waits for one block at most.
    pub(crate) fn run(mut self, inputs: &Receiver<Input>, on_ready: impl Fn()) -> Result<()> {
        loop {
            let input = if self.rank.has_work() {
                inputs.try_recv().ok()
            } else {
                self.progress.idle();
                Some(inputs.recv().map_err(|_| Error::Stopped)?)
            };
            self.progress.begin_work();
            match input {
                Some(Input::Packet(packet)) => self.on_packet(&packet, &on_ready)?,
                Some(Input::Budget(change)) => self.set_budget(change)?,
                None => self.work()?,
            }
            self.progress.advance();
        }
    }

    fn work(&mut self) -> Result<()> {
        let expected = self.rank.expected();
        if self.reported.elapsed() + expected >= REPORT_PERIOD {
            self.reported = Instant::now();
            self.rank.send(&Message::Working { expected })?;
        }
        self.rank.step().map(drop)
    }

    /// Only rank 0 can decide what becomes of the picture.
    fn set_budget(&mut self, change: BudgetChange) -> Result<()> {
        let message = Message::Resize { rank: self.rank.index(), budget: change.bytes };
        self.budget_changes.push_back(change);
        self.rank.send(&message)
    }

    fn on_packet(&mut self, packet: &Packet, on_ready: impl Fn()) -> Result<()> {
        let (message, payload) = packet.decode_as()?;
        match message {
            Message::Rooms(mut rooms) => {
                rooms.push(self.room.clone());
                self.rank.send(&Message::Rooms(rooms))
            }
            Message::Ready => {
                on_ready();
                self.tell_later_ranks(&Message::Ready, &[])
            }
            Message::Open { picture, conditions } => {
                self.rank.open(&picture)?;
                let embeds = self.rank.layout.ranks_of(NEGATIVE).start == self.rank.index();
                if embeds && !conditions.is_empty() {
                    let conditions = Arrays::from_bytes(&conditions, payload)?;
                    self.rank.stage.condition(NEGATIVE, conditions)?;
                    self.tell_later_ranks(&Message::Open { picture, conditions: Vec::new() }, &[])
                } else {
                    self.tell_later_ranks(&Message::Open { picture, conditions }, payload)
                }
            }
            Message::Pass { mut trip, arrays } => {
                if trip.cargo != Cargo::Velocity && self.rank.computes(trip.pass.prompt) {
                    self.rank.push(trip, Arrays::from_bytes(&arrays, payload)?, packet.arrived);
                    return Ok(());
                }
                trip.timings.push(Stopwatch::passed_on(packet.arrived));
                self.ring().send_with_payload(&Message::Pass { trip, arrays }, payload)
            }
            Message::Close => {
                self.tell_later_ranks(&Message::Close, &[])?;
                self.rank.close()
            }
            Message::Resized { rank } if rank == self.rank.index() => {
                let change = self.budget_changes.pop_front();
                let mut change = change.ok_or_else(|| Error::ring("no resize was asked for"))?;
                if change.bytes < std::mem::replace(&mut self.room.budget, change.bytes) {
                    self.rank.reclaim()?;
                }
                change.confirm();
                Ok(())
            }
            Message::Working { .. } | Message::Resize { .. } | Message::Resized { .. } => {
                self.rank.send(&message)
            }
        }
    }

    fn ring(&self) -> &Ring {
        self.rank.ring.as_ref().expect("a follower has a ring")
    }

    /// For what does not return to rank 0.
    fn tell_later_ranks(&self, message: &Message, payload: &[u8]) -> Result<()> {
        if self.ring().is_last() { Ok(()) } else { self.ring().send_with_payload(message, payload) }
    }
}
