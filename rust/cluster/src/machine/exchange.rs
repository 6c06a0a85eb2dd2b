//! The messages that a node sends, and what it does with those that it receives.

use std::sync::Arc;

use exo_types::NodeId;

use super::{Action, Machine, OpenCommand};
use crate::membership::Heard;
use crate::protocol::{Beacon, Change, Command, Message, Refusal, Reign, Report};
use crate::timing::COMMAND_DEADLINE;

/// Commands of this node that may await an answer at once.
const MAX_OPEN_COMMANDS: usize = 256;

impl Machine {
    pub(super) fn receive(&mut self, from: NodeId, message: Message) {
        match message {
            Message::Beacon(beacon) => self.receive_beacon(from, beacon),
            Message::Report { stamp, report } => {
                let known = self.membership.beacon(&from).map(|beacon| beacon.incarnation);
                if let Some(master) = &mut self.leading
                    && (from == self.id || known == Some(stamp.incarnation))
                {
                    master.receive_report(self.now, from, stamp, report);
                    self.unsettled = true;
                }
            }
            Message::AskReport if from == self.master => self.publish_report(),
            Message::AskReport => {}
            Message::Batch { reign, index, changes } => self.receive_batch(reign, index, &changes),
            Message::Snapshot { reign, spell, next_batch, replica } => {
                if let Some(following) = &mut self.following
                    && (following.stamp.reign, following.stamp.spell) == (reign, spell)
                    && following.next_batch < Some(next_batch)
                {
                    following.next_batch = Some(next_batch);
                    self.ledger.install(*replica);
                    self.unsettled = true;
                }
            }
            Message::Command(command) => {
                if let Some(master) = &mut self.leading {
                    master.receive_command(self.now, from, command);
                    self.unsettled = true;
                }
            }
            Message::Withdraw(serial) => {
                if let Some(master) = &mut self.leading {
                    master.withdrawn = Some(serial);
                    self.unsettled = true;
                }
            }
            Message::Answer { id, outcome } => {
                if let Some(open) = self.commands.get_mut(&id) {
                    open.outcome = Some(outcome);
                }
            }
        }
    }

    fn receive_beacon(&mut self, from: NodeId, beacon: Beacon) {
        match self.membership.hear(self.now, &from, beacon.clone()) {
            Heard::Stale => return,
            Heard::Again => {}
            Heard::Newcomer | Heard::Restarted => {
                self.closed.remove(&from);
                self.send_beacon(Some(from.clone()));
                self.unsettled = true;
            }
        }
        if let Some(master) = &mut self.leading {
            let repairs = master.repair(&from, &beacon, &self.ledger.replica);
            self.actions.extend(repairs.into_iter().map(|it| Action::Send(from.clone(), it)));
        }
    }

    fn receive_batch(&mut self, reign: Reign, index: u64, changes: &[Change]) {
        let Some(following) = self.following.as_mut().filter(|it| it.stamp.reign == reign) else {
            return;
        };
        let Some(next) = following.next_batch else { return };
        if index == next {
            following.next_batch = Some(next + 1);
            changes.iter().for_each(|change| self.ledger.apply(change));
            self.unsettled = true;
        } else if index > next && following.reported_gap.replace(next) != Some(next) {
            self.send_beacon(Some(self.master.clone()));
        }
    }

    pub(super) fn send(&mut self, to: NodeId, message: Message) {
        if to == self.id {
            self.loopback.push_back(message);
        } else {
            self.actions.push(Action::Send(to, message));
        }
    }

    pub(super) fn send_beacon(&mut self, to: Option<NodeId>) {
        self.sequence += 1;
        let beacon = Message::Beacon(Beacon {
            incarnation: self.incarnation,
            sequence: self.sequence,
            seniority: self.membership.seniority,
            master: self.master.clone(),
            stamp: self.following.as_ref().map(|following| following.stamp),
            next_batch: self.following.as_ref().and_then(|following| following.next_batch),
        });
        self.actions.push(match to {
            Some(to) => Action::Send(to, beacon),
            None => Action::Broadcast(beacon),
        });
    }

    pub(super) fn amend_report<T: PartialEq>(&mut self, part: fn(&mut Report) -> &mut T, value: T) {
        let part = part(&mut self.report);
        if *part != value {
            *part = value;
            self.publish_report();
        }
    }

    pub(super) fn publish_report(&mut self) {
        self.worker.has_news = false;
        self.report.runners = self.worker.reports();
        let Some(following) = &mut self.following else { return };
        self.sequence += 1;
        following.stamp.version = self.sequence;
        let (stamp, report) = (following.stamp, Arc::new(self.report.clone()));
        self.send(self.master.clone(), Message::Report { stamp, report });
    }

    pub(super) fn open_command(&mut self, command: Command) {
        let id = command.intent.serial.clone();
        if self.commands.len() >= MAX_OPEN_COMMANDS {
            return self.actions.push(Action::Answer(id, Err(Refusal::Overloaded)));
        }
        self.send(self.master.clone(), Message::Command(command.clone()));
        self.commands.insert(id, OpenCommand { command, since: self.now, outcome: None });
    }

    pub(super) fn resend_commands(&mut self) {
        let commands: Vec<_> = self.commands.values().map(|open| open.command.clone()).collect();
        for command in commands {
            self.send(self.master.clone(), Message::Command(command));
        }
    }

    pub(super) fn close_commands(&mut self) {
        let intents = &self.ledger.replica.intents;
        self.commands.retain(|id, open| {
            let outcome = match &open.outcome {
                Some(Ok(instance)) if intents.contains_key(instance) => Ok(instance.clone()),
                Some(Err(refusal)) => Err(refusal.clone()),
                _ if self.now > open.since + COMMAND_DEADLINE => Err(Refusal::Unanswered),
                _ => return true,
            };
            self.actions.push(Action::Answer(id.clone(), outcome));
            false
        });
    }
}
