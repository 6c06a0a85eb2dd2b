//! The messages that a node sends, and what it does with those that it receives.

use std::sync::Arc;

use exo_types::NodeId;

use super::{Machine, OpenCommand};
use crate::action::Action;
use crate::membership::BeaconOutcome;
use crate::protocol::{Beacon, Change, Command, Message, Refusal, Report, ReportId, Term};
use crate::replica::Replica;
use crate::timing::COMMAND_DEADLINE;

/// Commands of this node that may await an answer at once.
const MAX_OPEN_COMMANDS: usize = 256;

impl Machine {
    pub(super) fn on_message(&mut self, from: NodeId, message: Message) {
        match message {
            Message::Beacon(beacon) => self.on_beacon(from, beacon),
            Message::Report { report_id, report } => self.on_report(from, report_id, report),
            Message::AskReport => {
                if from == self.master {
                    self.publish_report();
                }
            }
            Message::Batch { term, index, changes } => self.on_batch(term, index, &changes),
            Message::Snapshot { term, follower_epoch, next_batch, replica } => {
                self.on_snapshot(term, follower_epoch, next_batch, *replica);
            }
            Message::Command(command) => {
                if let Some(master) = &mut self.leading {
                    master.on_command(self.now, from, command);
                    self.needs_reconcile = true;
                }
            }
            Message::Withdraw(command_id) => {
                if let Some(master) = &mut self.leading {
                    master.withdrawn = Some(command_id);
                    self.needs_reconcile = true;
                }
            }
            Message::Answer { id, outcome } => {
                if let Some(open) = self.commands.get_mut(&id) {
                    open.outcome = Some(outcome);
                }
            }
        }
    }

    fn on_beacon(&mut self, from: NodeId, beacon: Beacon) {
        let seniority = self.membership.seniority;
        let outcome = self.membership.on_beacon(self.now, &from, beacon.clone());
        if self.membership.seniority != seniority {
            self.broadcast_beacon();
        }
        match outcome {
            BeaconOutcome::Stale => return,
            BeaconOutcome::KnownPeer => {}
            BeaconOutcome::NewPeer | BeaconOutcome::RestartedPeer => {
                self.closed.remove(&from);
                self.send_beacon(from.clone());
                self.needs_reconcile = true;
            }
        }
        if let Some(master) = &self.leading {
            for message in master.catch_up(&from, &beacon, &self.log.replica) {
                self.actions.push(Action::Send(from.clone(), message));
            }
        }
    }

    fn on_report(&mut self, from: NodeId, report_id: ReportId, report: Arc<Report>) {
        let Some(master) = &mut self.leading else { return };
        let incarnation = self.membership.beacon(&from).map(|beacon| beacon.incarnation);
        // A report from before the sender's restart may arrive late.
        if from == self.id || incarnation == Some(report_id.incarnation) {
            master.on_report(self.now, from, report_id, report);
            self.needs_reconcile = true;
        }
    }

    fn on_snapshot(&mut self, term: Term, follower_epoch: u64, next_batch: u64, replica: Replica) {
        let Some(following) = &mut self.following else { return };
        let own = following.report_id;
        let is_for_this_epoch = own.term == term && own.follower_epoch == follower_epoch;
        let is_ahead = following.next_batch.is_none_or(|next| next < next_batch);
        if is_for_this_epoch && is_ahead {
            following.next_batch = Some(next_batch);
            self.log.install_snapshot(replica);
            self.needs_reconcile = true;
        }
    }

    fn on_batch(&mut self, term: Term, index: u64, changes: &[Change]) {
        let Some(following) = &mut self.following else { return };
        let Some(next) = following.next_batch else { return };
        if following.report_id.term != term {
            return;
        }
        if index == next {
            following.next_batch = Some(next + 1);
            for change in changes {
                self.log.apply(change);
            }
            self.needs_reconcile = true;
        } else if index > next && following.reported_gap != Some(next) {
            // The beacon names the missing batch, which the master then sends again.
            following.reported_gap = Some(next);
            self.send_beacon(self.master.clone());
        }
    }

    pub(super) fn send(&mut self, to: NodeId, message: Message) {
        if to == self.id {
            self.loopback.push_back(message);
        } else {
            self.actions.push(Action::Send(to, message));
        }
    }

    pub(super) fn send_to_master(&mut self, message: Message) {
        self.send(self.master.clone(), message);
    }

    pub(super) fn send_beacon(&mut self, to: NodeId) {
        let beacon = self.next_beacon();
        self.actions.push(Action::Send(to, beacon));
    }

    pub(super) fn broadcast_beacon(&mut self) {
        let beacon = self.next_beacon();
        self.actions.push(Action::Broadcast(beacon));
    }

    fn next_beacon(&mut self) -> Message {
        self.sequence += 1;
        Message::Beacon(Beacon {
            incarnation: self.incarnation,
            sequence: self.sequence,
            seniority: self.membership.seniority,
            uptime_ms: u64::try_from(self.membership.uptime(self.now).as_millis())
                .unwrap_or(u64::MAX),
            master: self.master.clone(),
            report_id: self.following.as_ref().map(|following| following.report_id),
            next_batch: self.following.as_ref().and_then(|following| following.next_batch),
            introduction: Some(self.roster.own.clone()),
            is_leaving: self.is_leaving,
        })
    }

    /// The message to broadcast as this node shuts down, so that the others know it was no fault.
    pub fn farewell(&mut self) -> Message {
        self.is_leaving = true;
        self.next_beacon()
    }

    /// Sets one field of this node's report, and publishes the report if that changed it.
    pub(super) fn update_report<T: PartialEq>(
        &mut self,
        field: fn(&mut Report) -> &mut T,
        value: T,
    ) {
        let field = field(&mut self.report);
        if *field != value {
            *field = value;
            self.publish_report();
        }
    }

    pub(super) fn publish_report(&mut self) {
        self.worker.has_urgent_change = false;
        self.worker.write_report(&mut self.report);
        let Some(following) = &mut self.following else { return };
        self.sequence += 1;
        following.report_id.version = self.sequence;
        let report_id = following.report_id;
        let report = Arc::new(self.report.clone());
        self.send_to_master(Message::Report { report_id, report });
    }

    pub(super) fn open_command(&mut self, command: Command) {
        let id = command.intent.command_id.clone();
        if self.commands.len() >= MAX_OPEN_COMMANDS {
            self.actions.push(Action::Answer(id, Err(Refusal::Overloaded)));
            return;
        }
        self.send_to_master(Message::Command(command.clone()));
        self.commands.insert(id, OpenCommand { command, since: self.now, outcome: None });
    }

    pub(super) fn resend_commands(&mut self) {
        let commands: Vec<_> = self.commands.values().map(|open| open.command.clone()).collect();
        for command in commands {
            self.send_to_master(Message::Command(command));
        }
    }

    /// Answers the commands that were refused, are overdue, or have their instance in the replica.
    pub(super) fn close_commands(&mut self) {
        let intents = &self.log.replica.intents;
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
