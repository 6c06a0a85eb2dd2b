//! What rank 0 and the followers do alike: run their passes a block at a time, and send them on.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::layout::Layout;
use crate::error::Result;
use crate::executor::Allocator;
use crate::executor::diffusion::{Arrays, Stage};
use crate::progress::ProgressMeter;
use crate::protocol::diffusion::{Cargo, Message, PictureSpec, Trip};
use crate::ring::Ring;
use crate::trace::Stopwatch;

/// Waiting for each block longer than this costs a GPU little, and halves its scratch.
const QUICK_BLOCK: Duration = Duration::from_millis(20);

pub(super) struct Rank {
    pub(super) stage: Stage,
    pub(super) ring: Option<Ring>,
    pub(super) layout: Layout,
    blocks: Range<usize>,
    allocator: Allocator,
    progress: ProgressMeter,
    queue: VecDeque<Work>,
    /// Of the picture that is open, or was last.
    tokens: usize,
    /// For a block on that whole picture.
    expected: Duration,
}

struct Work {
    trip: Trip,
    arrays: Arrays,
    arrived: Instant,
    /// Set once it has begun.
    stopwatch: Option<Stopwatch>,
    blocks_left: Range<usize>,
}

impl Rank {
    pub(super) fn new(
        stage: Stage,
        blocks: Range<usize>,
        ring: Option<Ring>,
        allocator: Allocator,
        progress: ProgressMeter,
    ) -> Result<Self> {
        allocator.reclaim(0)?;
        let layout = Layout::of(ring.as_ref())?;
        let (queue, tokens, expected) = (VecDeque::new(), 1, Duration::ZERO);
        Ok(Self { stage, ring, layout, blocks, allocator, progress, queue, tokens, expected })
    }

    pub(super) fn index(&self) -> usize {
        self.ring.as_ref().map_or(0, |ring| ring.rank)
    }

    pub(super) fn computes(&self, prompt: usize) -> bool {
        self.layout.ranks_of(prompt).contains(&self.index())
    }

    /// Tells the watchdog, to which a large picture's first block could look like a hang.
    pub(super) fn expect(&mut self, tokens: usize) {
        self.expected = self.expected.mul_f64(tokens as f64 / self.tokens as f64);
        self.tokens = tokens;
        self.progress.expect(self.expected);
    }

    pub(super) fn expected(&self) -> Duration {
        self.expected
    }

    pub(super) fn open(&mut self, picture: &PictureSpec) -> Result<()> {
        self.expect(picture.extent.tokens());
        self.allocator.reclaim(picture.spare_bytes[self.index()])?;
        self.stage.open(picture)
    }

    pub(super) fn close(&mut self) -> Result<()> {
        self.queue.clear();
        self.stage.close();
        self.reclaim()
    }

    /// MLX then keeps few freed buffers, until the next picture opens.
    pub(super) fn reclaim(&self) -> Result<()> {
        self.allocator.reclaim(0)
    }

    pub(super) fn push(&mut self, trip: Trip, arrays: Arrays, arrived: Instant) {
        let blocks_left = self.blocks.clone();
        self.queue.push_back(Work { trip, arrays, arrived, stopwatch: None, blocks_left });
    }

    pub(super) fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(super) fn is_within_pass(&self) -> bool {
        self.queue.front().is_some_and(|work| work.stopwatch.is_some())
    }

    /// Runs the input layers or one block. A lone rank gives the pass that this has completed.
    pub(super) fn step(&mut self) -> Result<Option<(Trip, Arrays)>> {
        let Some(mut work) = self.queue.pop_front() else { return Ok(None) };
        let stopwatch = work.stopwatch.take();
        let stopwatch = stopwatch.unwrap_or_else(|| Stopwatch::start(work.arrived, false));
        let pass = &work.trip.pass;
        if work.trip.cargo == Cargo::Latents {
            work.arrays = self.stage.embed(pass, &work.arrays)?;
            work.trip.cargo = Cargo::States;
        } else if let Some(index) = work.blocks_left.next() {
            let began = Instant::now();
            work.arrays =
                self.stage.block(index, pass, work.arrays, self.expected < QUICK_BLOCK)?;
            if pass.tokens.is_none() {
                self.expected = began.elapsed();
            }
        }
        if !work.blocks_left.is_empty() {
            self.queue.push_front(Work { stopwatch: Some(stopwatch), ..work });
            return Ok(None);
        }
        let Work { mut trip, mut arrays, .. } = work;
        if self.index() + 1 == self.layout.ranks_of(trip.pass.prompt).end {
            arrays = self.stage.project(arrays)?;
            trip.cargo = Cargo::Velocity;
        }
        arrays.evaluate()?;
        trip.timings.push(stopwatch.stop());
        if self.ring.is_none() {
            return Ok(Some((trip, arrays)));
        }
        self.send_with(&Message::Pass { trip, arrays: arrays.describe() }, &arrays)?;
        Ok(None)
    }

    /// A lone rank has nobody to tell.
    pub(super) fn send(&self, message: &Message) -> Result<()> {
        self.send_with(message, &Arrays::default())
    }

    pub(super) fn send_with(&self, message: &Message, arrays: &Arrays) -> Result<()> {
        let Some(ring) = &self.ring else { return Ok(()) };
        ring.send_appending(message, |payload| arrays.append_to(payload))
    }
}
