//! The loop of every rank but the first: do what each plan says, and pass it on.

use std::sync::mpsc::Receiver;

use exo_models::ffi;
use mlx_rs::Array;

use crate::leader::Input;
use crate::memory::Capacity;
use crate::plan::Plan;
use crate::ring::{Message, Ring, failure};
use crate::runner::Pulse;
use crate::stage::Stage;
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
                (Message::Step { plan, .. }, hidden) => self.step(plan, hidden)?,
                (Message::Outcome(_), _) => {
                    return Err(failure("an outcome went to the wrong rank"));
                }
            }
        }
    }

    fn step(&mut self, plan: Plan, hidden: Option<Array>) -> Result<()> {
        if self.ring.tensor_parallel {
            if !self.ring.is_last() {
                self.ring.send_step(plan.clone(), None)?;
            }
            return Ok(ffi::evaluate(&self.stage.forward(&plan, None)?)?);
        }
        let hidden = self.stage.forward(&plan, hidden)?;
        if self.ring.is_last() {
            self.ring.send(&Message::Outcome(self.stage.start_draws(plan, hidden)?.finish()?))
        } else {
            self.ring.send_step(plan, hidden.as_ref())
        }
    }
}
