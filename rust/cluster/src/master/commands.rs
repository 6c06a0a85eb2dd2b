//! Answers requests for instances. A command may arrive many times and takes effect once.

use exo_types::{InstanceId, NodeId};

use super::{Master, Round};
use crate::capacity::Wish;
use crate::failure;
use crate::intent::Intent;
use crate::protocol::{Change, Command, Message, Outcome, Refusal};
use crate::timing::{DISCOVERY_WAIT, FAILURE_MEMORY, TICK, Time};

/// Further commands are dropped; their senders try again.
const MAX_QUEUED: usize = 1024;
/// Enough that a repeated command finds its answer still here.
const ANSWERS_KEPT: usize = 4096;

pub(super) struct Queued {
    from: NodeId,
    command: Command,
    since: Time,
}

impl Master {
    pub fn receive_command(&mut self, now: Time, from: NodeId, command: Command) {
        let serial = &command.intent.serial;
        if let Some(queued) = self.queue.iter_mut().find(|it| it.command.intent.serial == *serial) {
            queued.since = now;
        } else if self.queue.len() < MAX_QUEUED {
            self.queue.push(Queued { from, command, since: now });
        }
    }
}

impl Round<'_> {
    pub(super) fn answer_commands(&mut self) {
        for queued in std::mem::take(&mut self.master.queue) {
            // A sender that is still waiting sends it again.
            if self.world.now > queued.since + TICK * 2 {
                continue;
            }
            let id = queued.command.intent.serial.clone();
            match self.answer(&queued.command) {
                Some(outcome) => self.messages.push((queued.from, Message::Answer { id, outcome })),
                None => self.master.queue.push(queued),
            }
        }
    }

    /// Unset while the master knows too little to answer.
    fn answer(&mut self, command: &Command) -> Option<Outcome> {
        let serial = &command.intent.serial;
        let deleted = &self.world.stored.deleted;
        if command.replaces.iter().chain([serial]).any(|serial| deleted.contains(serial)) {
            return Some(Err(Refusal::Deleted));
        }
        if let Some((_, outcome)) = self.master.answers.iter().find(|(id, _)| id == serial) {
            return Some(outcome.clone());
        }
        if !self.is_informed() {
            return None;
        }
        let outcome = self.carry_out(command);
        if matches!(outcome, Err(Refusal::Impossible(_))) && self.world.now < DISCOVERY_WAIT {
            return None;
        }
        if self.master.answers.len() == ANSWERS_KEPT {
            self.master.answers.pop_front();
        }
        self.master.answers.push_back((serial.clone(), outcome.clone()));
        Some(outcome)
    }

    fn carry_out(&mut self, Command { intent, layout, .. }: &Command) -> Outcome {
        let id = &intent.instance_id;
        match self.ledger.replica.intents.get(id) {
            // The previous master carried it out.
            Some(known) if known.serial == intent.serial => return Ok(id.clone()),
            Some(_) => return Err(Refusal::Impossible(format!("instance {id} already exists"))),
            None => {}
        }
        if intent.on_demand
            && let Some(outcome) = self.existing_instance(intent)
        {
            return outcome;
        }
        self.place(layout.as_deref().map_or(Wish::Exact(intent), Wish::Layout))?;
        self.change(Change::Intent(id.clone(), Some(intent.clone())));
        Ok(id.clone())
    }

    /// An instance of the model that is on its way, or the failure that another would repeat.
    fn existing_instance(&mut self, wanted: &Intent) -> Option<Outcome> {
        let mut refusal = None;
        for (id, intent) in self.ledger.replica.intents.clone() {
            if intent.card.model_id != wanted.card.model_id {
                continue;
            }
            let instance = self.state().instances.get(&id);
            match instance.and_then(|it| failure(self.state(), it)).filter(|it| it.permanent) {
                None => return Some(Ok(id)),
                Some(_) if intent.on_demand && self.failed_long_ago(&id) => self.remove(&id),
                Some(failure) => refusal = Some(Err(Refusal::Failed(failure.message))),
            }
        }
        refusal
    }

    fn failed_long_ago(&mut self, id: &InstanceId) -> bool {
        let now = self.world.now;
        self.track(id).attempt.failed_at.is_some_and(|at| now > at + FAILURE_MEMORY)
    }
}
