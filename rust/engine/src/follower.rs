//! The loop of every rank but the first: do what each plan says, and pass it on.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use exo_models::ffi;
use mlx_rs::Array;

use crate::leader::Input;
use crate::memory::Capacity;
use crate::plan::Plan;
use crate::ring::{Message, Ring, failure};
use crate::runner::Pulse;
use crate::stage::Stage;
use crate::trace::{Stamp, Stopwatch};
use crate::{Error, Result};

pub(crate) struct Follower {
    pub(crate) stage: Stage,
    pub(crate) ring: Ring,
    pub(crate) capacity: Capacity,
    pub(crate) pulse: Pulse,
}

impl Follower {
    /// Returns only with the error that ends the runner.
    pub(crate) fn follow(
        mut self,
        inbox: &Receiver<Input>,
        mut on_ready: impl FnMut(),
    ) -> Result<()> {
        let mut latest = Stamp::default();
        loop {
            self.pulse.rest();
            let Input::Packet(packet) = inbox.recv().map_err(|_| Error::Stopped)? else { continue };
            self.pulse.progress();
            match self.ring.read(&packet)? {
                (Message::Capacities(mut capacities), _) => {
                    capacities.push(self.capacity.clone());
                    self.ring.send(&Message::Capacities(capacities))?;
                }
                (Message::Ready, _) => {
                    on_ready();
                    if !self.ring.is_last() {
                        self.ring.send(&Message::Ready)?;
                    }
                }
                (Message::Step { plan, .. }, hidden) => {
                    latest = self.step(plan, hidden, packet.arrived)?
                }
                (Message::Stamps(mut stamps), _) => {
                    stamps.push(latest);
                    self.ring.send(&Message::Stamps(stamps))?;
                }
                (Message::Export { slot, span }, _) => {
                    let mut bytes = packet.payload()?.to_vec();
                    self.stage.export(slot, &span, &mut bytes)?;
                    self.ring.send_with(&Message::Export { slot, span }, &bytes)?;
                }
                (Message::Import { slot, span, fits }, _) => {
                    let fits = self.stage.import(slot, &span, packet.payload()?)? && fits;
                    let rest = if self.ring.is_last() { &[] } else { packet.payload()? };
                    self.ring.send_with(&Message::Import { slot, span, fits }, rest)?;
                }
                (Message::Outcome(_), _) => {
                    return Err(failure("an outcome went to the wrong rank"));
                }
            }
        }
    }

    fn step(&mut self, plan: Plan, hidden: Option<Array>, arrived: Instant) -> Result<Stamp> {
        let watch = Stopwatch::start(arrived, plan.traced && self.ring.tensor_parallel);
        if self.ring.tensor_parallel {
            if !self.ring.is_last() {
                self.ring.send_step(plan.clone(), None)?;
            }
            ffi::evaluate(&self.stage.forward(&plan, None)?)?;
            return Ok(watch.stop());
        }
        let hidden = self.stage.forward(&plan, hidden)?;
        if self.ring.is_last() {
            let outcome = self.stage.start_draws(plan, hidden)?.finish()?;
            let stamp = watch.stop();
            self.ring.send(&Message::Outcome(outcome)).map(|()| stamp)
        } else {
            ffi::evaluate(&hidden)?;
            let stamp = watch.stop();
            self.ring.send_step(plan, hidden.as_ref()).map(|()| stamp)
        }
    }
}
