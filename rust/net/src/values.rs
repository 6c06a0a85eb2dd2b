//! Each node's newest value for each of its keys, copied to every peer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::context::Incarnation;
use crate::error::{Error, Result, check_size};
use crate::inbox::{Inbox, InboxSender, inbox};
use crate::names::{Pattern, check_key};
use crate::outbox::Outbox;
use crate::packet::{Packet, To};

/// For all the values of one node together.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastValue {
    pub node: String,
    pub key: String,
    /// `None` when the key was cleared or its node went down.
    pub value: Option<String>,
}

/// A node numbers its changes, so a peer that missed one notices and asks for everything.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ValuesPacket {
    Change { version: u64, key: String, value: Option<String> },
    All { version: u64, values: BTreeMap<String, String> },
    WantAll,
}

/// Values that live as long as their node: they go when it is down, and return with it.
#[derive(Clone)]
pub struct LastValues {
    me: Arc<str>,
    outbox: Arc<Outbox>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    tables: BTreeMap<String, Table>,
    watchers: Vec<(Pattern, InboxSender<LastValue>)>,
    /// This node's keys whose change waits for the next heartbeat.
    unsent: BTreeSet<String>,
    closed: bool,
}

#[derive(Default)]
struct Table {
    version: u64,
    bytes: usize,
    values: BTreeMap<String, String>,
}

impl LastValues {
    pub(crate) fn new(me: String, outbox: Arc<Outbox>) -> Self {
        Self { me: me.into(), outbox, state: Arc::default() }
    }

    /// Sets one of this node's values. Together they may take 16 MiB.
    pub fn set(&self, key: &str, value: String) -> Result<()> {
        check_key(key)?;
        self.change(key, Some(value))
    }

    /// As [`LastValues::set`], for a value that changes regularly and is not urgent. Peers get it
    /// with the next heartbeat, which saves each of them a packet.
    pub fn set_with_heartbeat(&self, key: &str, value: String) -> Result<()> {
        check_key(key)?;
        let mut state = self.state.lock();
        if state.closed {
            return Err(Error::Closed);
        }
        state.apply(&self.me, key, Some(value))?;
        state.unsent.insert(key.to_owned());
        Ok(())
    }

    pub fn clear(&self, key: &str) {
        // Clearing fails only after shutdown, when the value is gone anyway.
        let _ = self.change(key, None);
    }

    /// The matching values of this node and of the peers that are up.
    pub fn get(&self, pattern: &str) -> Result<Vec<LastValue>> {
        Ok(self.state.lock().matching(&Pattern::new(pattern)?))
    }

    /// Yields what [`LastValues::get`] would, then each change.
    pub fn watch(&self, pattern: &str) -> Result<Inbox<LastValue>> {
        let pattern = Pattern::new(pattern)?;
        let mut state = self.state.lock();
        if state.closed {
            return Err(Error::Closed);
        }
        let (sender, inbox) = inbox();
        for value in state.matching(&pattern) {
            push_change(&sender, value);
        }
        state.watchers.retain(|(_, sender)| sender.has_reader());
        state.watchers.push((pattern, sender));
        Ok(inbox)
    }

    fn change(&self, key: &str, value: Option<String>) -> Result<()> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(Error::Closed);
        }
        state.apply(&self.me, key, value)?;
        let change = state.table(&self.me).number_change(key.to_owned());
        self.outbox.send(To::Others, Packet::Values(change));
        Ok(())
    }

    pub(crate) fn version(&self) -> u64 {
        self.state.lock().table(&self.me).version
    }

    /// Gives `send` the version and the changes that waited. No later change can overtake them.
    pub(crate) fn take_unsent<T>(&self, send: impl FnOnce(u64, Vec<ValuesPacket>) -> T) -> T {
        let mut state = self.state.lock();
        let keys = std::mem::take(&mut state.unsent);
        let table = state.table(&self.me);
        let changes = keys.into_iter().map(|key| table.number_change(key)).collect();
        send(table.version, changes)
    }

    pub(crate) fn compare(&self, peer: Incarnation, node: &str, version: u64) {
        if self.state.lock().table(node).version < version {
            self.outbox.send(To::One(peer), Packet::Values(ValuesPacket::WantAll));
        }
    }

    pub(crate) fn send_all(&self, peer: Incarnation) {
        let mut state = self.state.lock();
        let table = state.table(&self.me);
        let all = ValuesPacket::All { version: table.version, values: table.values.clone() };
        self.outbox.send(To::One(peer), Packet::Values(all));
    }

    pub(crate) fn receive(&self, peer: Incarnation, node: &str, packet: ValuesPacket) {
        match packet {
            ValuesPacket::WantAll => self.send_all(peer),
            ValuesPacket::All { version, values } => {
                let mut state = self.state.lock();
                if version > state.table(node).version {
                    state.replace(node, values);
                    state.table(node).version = version;
                }
            }
            ValuesPacket::Change { version, key, value } => {
                let mut state = self.state.lock();
                // After a gap, the peer's next heartbeat prompts a full copy.
                if version.checked_sub(1) == Some(state.table(node).version) {
                    state.apply_remote(node, &key, value);
                    state.table(node).version = version;
                }
            }
        }
    }

    pub(crate) fn forget(&self, node: &str) {
        let mut state = self.state.lock();
        state.replace(node, BTreeMap::new());
        state.tables.remove(node);
    }

    pub(crate) fn close(&self) {
        *self.state.lock() = State { closed: true, ..State::default() };
    }
}

impl Table {
    fn number_change(&mut self, key: String) -> ValuesPacket {
        self.version += 1;
        ValuesPacket::Change { version: self.version, value: self.values.get(&key).cloned(), key }
    }
}

impl State {
    fn table(&mut self, node: &str) -> &mut Table {
        self.tables.entry(node.to_owned()).or_default()
    }

    fn matching(&self, pattern: &Pattern) -> Vec<LastValue> {
        let mut found = Vec::new();
        for (node, table) in &self.tables {
            for (key, value) in table.values.iter().filter(|(key, _)| pattern.matches(key)) {
                let value = Some(value.clone());
                found.push(LastValue { node: node.clone(), key: key.clone(), value });
            }
        }
        found
    }

    fn apply(&mut self, node: &str, key: &str, value: Option<String>) -> Result<()> {
        let cost = |value: &String| key.len() + value.len() + ENTRY_OVERHEAD_BYTES;
        let table = self.table(node);
        let old_cost = table.values.get(key).map_or(0, cost);
        let new_cost = value.as_ref().map_or(0, cost);
        let bytes = table.bytes - old_cost + new_cost;
        check_size("this node's last values", bytes, MAX_BYTES)?;
        table.bytes = bytes;
        let old = match &value {
            Some(value) => table.values.insert(key.to_owned(), value.clone()),
            None => table.values.remove(key),
        };
        if old.is_some() || value.is_some() {
            let change = LastValue { node: node.to_owned(), key: key.to_owned(), value };
            for (_, sender) in self.watchers.iter().filter(|(pattern, _)| pattern.matches(key)) {
                push_change(sender, change.clone());
            }
        }
        Ok(())
    }

    fn apply_remote(&mut self, node: &str, key: &str, value: Option<String>) {
        if let Err(error) = check_key(key).and_then(|()| self.apply(node, key, value)) {
            tracing::debug!("ignoring a last value from {node}: {error}");
        }
    }

    fn replace(&mut self, node: &str, mut values: BTreeMap<String, String>) {
        let old = self.table(node).values.clone();
        for key in old.keys().filter(|key| !values.contains_key(*key)) {
            self.apply_remote(node, key, None);
        }
        values.retain(|key, value| old.get(key) != Some(value));
        // Values that shrink go first, so that the total never passes the limit on the way.
        let mut changes = Vec::from_iter(values);
        changes.sort_by_key(|(key, value)| old.get(key).is_none_or(|old| old.len() < value.len()));
        for (key, value) in changes {
            self.apply_remote(node, &key, Some(value));
        }
    }
}

fn push_change(sender: &InboxSender<LastValue>, change: LastValue) {
    let bytes = change.key.len() + change.value.as_ref().map_or(0, String::len);
    sender.push(change, bytes);
}
