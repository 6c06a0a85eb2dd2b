//! What waits for a follower. It is taken in order, but a step may look at the plans behind it.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use crate::budget::BudgetChange;
use crate::disk::DiskEvent;
use crate::error::{Error, Result};
use crate::protocol::{RingMessage, StepPlan};
use crate::ring::Packet;

pub(crate) enum FollowerInput {
    Packet(Packet),
    Budget(BudgetChange),
    Disk(DiskEvent),
}

pub(super) enum Work {
    Message(RingMessage, Packet),
    Budget(BudgetChange),
    Disk(DiskEvent),
}

/// The second message of a pipeline's step.
pub(super) struct Computed {
    pub(super) stage_seconds: Vec<f32>,
    pub(super) packet: Packet,
}

pub(super) struct Inbox {
    inputs: Receiver<FollowerInput>,
    work: VecDeque<Work>,
    /// In the order of their plans.
    computed: VecDeque<Computed>,
}

impl Inbox {
    pub(super) fn new(inputs: Receiver<FollowerInput>) -> Self {
        Self { inputs, work: VecDeque::new(), computed: VecDeque::new() }
    }

    pub(super) fn next_work(&mut self) -> Result<Work> {
        loop {
            match self.work.pop_front() {
                Some(work) => return Ok(work),
                None => self.wait()?,
            }
        }
    }

    /// For the step whose plan was taken last.
    pub(super) fn next_computed(&mut self) -> Result<Computed> {
        loop {
            match self.computed.pop_front() {
                Some(computed) => return Ok(computed),
                None => self.wait()?,
            }
        }
    }

    /// Whether there is work, or some comes in that time.
    pub(super) fn has_work_within(&mut self, time: Duration) -> Result<bool> {
        if self.work.is_empty()
            && let Ok(input) = self.inputs.recv_timeout(time)
        {
            self.file(input)?;
        }
        Ok(!self.work.is_empty())
    }

    /// Those that have arrived and have not been taken.
    pub(super) fn later_plans(&mut self) -> Result<Vec<&StepPlan>> {
        while let Ok(input) = self.inputs.try_recv() {
            self.file(input)?;
        }
        let plans = self.work.iter().filter_map(|work| match work {
            Work::Message(RingMessage::Step { plan, .. }, _) => Some(plan),
            _ => None,
        });
        Ok(plans.collect())
    }

    fn wait(&mut self) -> Result<()> {
        let input = self.inputs.recv().map_err(|_| Error::Stopped)?;
        self.file(input)
    }

    fn file(&mut self, input: FollowerInput) -> Result<()> {
        match input {
            FollowerInput::Packet(packet) => match packet.decode()?.0 {
                RingMessage::Computed { stage_seconds } => {
                    self.computed.push_back(Computed { stage_seconds, packet });
                }
                message => self.work.push_back(Work::Message(message, packet)),
            },
            FollowerInput::Budget(change) => self.work.push_back(Work::Budget(change)),
            FollowerInput::Disk(event) => self.work.push_back(Work::Disk(event)),
        }
        Ok(())
    }
}
