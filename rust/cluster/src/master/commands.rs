//! Answers requests for instances. A command may arrive many times and takes effect once.

use exo_types::{InstanceId, NodeId};

use super::{Master, Round};
use crate::PlacementGoal;
use crate::intent::Intent;
use crate::protocol::{Change, Command, Message, Outcome, Refusal};
use crate::replica::failure;
use crate::timing::{DISCOVERY_WAIT, FAILED_LOAD_COOLDOWN, TICK, Time};

/// Further commands are dropped; their senders try again.
const MAX_QUEUED: usize = 1024;
/// Enough that a repeated command finds its answer still here.
const ANSWERS_KEPT: usize = 4096;

/// A sender that still waits sends its command on every tick, so one this old is abandoned.
const ABANDONED_AFTER: Time = TICK.saturating_mul(2);

pub(super) struct QueuedCommand {
    from: NodeId,
    command: Command,
    last_received: Time,
}

enum Decision {
    Answer(Outcome),
    /// The master knows too little about the cluster yet.
    Defer,
}

impl Master {
    pub fn on_command(&mut self, now: Time, from: NodeId, command: Command) {
        let id = &command.intent.command_id;
        if let Some(queued) = self.queue.iter_mut().find(|it| it.command.intent.command_id == *id) {
            queued.last_received = now;
        } else if self.queue.len() < MAX_QUEUED {
            self.queue.push(QueuedCommand { from, command, last_received: now });
        }
    }
}

impl Round<'_> {
    pub(super) fn answer_commands(&mut self) {
        for queued in std::mem::take(&mut self.master.queue) {
            if self.view.now > queued.last_received + ABANDONED_AFTER {
                continue;
            }
            match self.decide(&queued.command) {
                Decision::Answer(outcome) => {
                    let id = queued.command.intent.command_id.clone();
                    self.answers.push((queued.from, Message::Answer { id, outcome }));
                }
                Decision::Defer => self.master.queue.push(queued),
            }
        }
    }

    fn decide(&mut self, command: &Command) -> Decision {
        let command_id = &command.intent.command_id;
        let deleted = &self.view.stored.deleted;
        let replaces_deleted = command.replaces.as_ref().is_some_and(|id| deleted.contains(id));
        if replaces_deleted || deleted.contains(command_id) {
            return Decision::Answer(Err(Refusal::Deleted));
        }
        if let Some((_, outcome)) = self.master.answers.iter().find(|(id, _)| id == command_id) {
            return Decision::Answer(outcome.clone());
        }
        if !self.is_informed() {
            return Decision::Defer;
        }
        let outcome = self.execute(command);
        if matches!(outcome, Err(Refusal::Impossible(_))) && self.view.now < DISCOVERY_WAIT {
            return Decision::Defer;
        }
        if self.master.answers.len() == ANSWERS_KEPT {
            self.master.answers.pop_front();
        }
        self.master.answers.push_back((command_id.clone(), outcome.clone()));
        Decision::Answer(outcome)
    }

    fn execute(&mut self, command: &Command) -> Outcome {
        let intent = &command.intent;
        let id = &intent.instance_id;
        match self.log.replica.intents.get(id) {
            // The previous master carried it out.
            Some(known) if known.command_id == intent.command_id => return Ok(id.clone()),
            Some(_) => return Err(Refusal::Impossible(format!("instance {id} already exists"))),
            None => {}
        }
        if intent.on_demand
            && let Some(outcome) = self.existing_instance(intent)
        {
            return outcome;
        }
        let goal = match &command.layout {
            Some(layout) => PlacementGoal::Layout(layout),
            None => PlacementGoal::Exact(intent),
        };
        self.place(goal)?;
        self.change(Change::Intent(id.clone(), Some(intent.clone())));
        Ok(id.clone())
    }

    /// An instance of the model that is on its way, or the failure that another would repeat.
    fn existing_instance(&mut self, wanted: &Intent) -> Option<Outcome> {
        let mut refusal = None;
        for (id, intent) in self.log.replica.intents.clone() {
            if intent.card.model_id != wanted.card.model_id {
                continue;
            }
            let instance = self.state().instances.get(&id);
            let failure = instance.and_then(|instance| failure(self.state(), instance));
            match failure.filter(|failure| failure.permanent) {
                None => return Some(Ok(id)),
                Some(_) if intent.on_demand && self.failed_long_ago(&id) => self.remove(&id),
                Some(failure) => refusal = Some(Err(Refusal::Failed(failure.message))),
            }
        }
        refusal
    }

    fn failed_long_ago(&mut self, id: &InstanceId) -> bool {
        let now = self.view.now;
        self.tracker(id).attempt.failed_at.is_some_and(|at| now > at + FAILED_LOAD_COOLDOWN)
    }
}
