//! Hands each packet from zenoh to the part that it is for, and keeps the heartbeat.
//!
//! `receive` runs on zenoh's threads, so nothing that it calls may wait.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use zenoh::sample::{Sample, SampleKind};

use crate::context::{Context, Incarnation};
use crate::declarations::{self, Declarations};
use crate::error::{Error, Result};
use crate::event::{Event, Warning};
use crate::outbox::{Outbox, check_message};
use crate::packet::{Header, Heartbeat, Packet, To};
use crate::presence::{Action, Heard, Presence};
use crate::storage::Storage;
use crate::stream::Streams;
use crate::values::LastValues;

const HEARTBEATS_PER_SILENCE_LIMIT: u32 = 4;
const MAX_HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
const GREETING_PERIOD: Duration = Duration::from_millis(25);

pub(crate) struct Dispatcher {
    pub context: Arc<Context>,
    pub outbox: Arc<Outbox>,
    pub values: LastValues,
    pub storage: Storage,
    pub streams: Arc<Streams>,
    pub topics: Mutex<HashSet<String>>,
    pub peers: watch::Sender<BTreeSet<String>>,
    /// Taken before any other lock, and held while a packet is delivered, so that nothing from
    /// a peer follows its departure.
    presence: Mutex<Presence>,
    new_peer: Notify,
    /// No heartbeat is needed before then.
    heartbeat_covered_until: Mutex<Instant>,
}

impl Dispatcher {
    pub fn new(context: Arc<Context>, outbox: Arc<Outbox>, storage: Storage) -> Arc<Self> {
        let presence =
            Presence::new(context.me.node.clone(), Instant::now(), context.config.silence_limit);
        Arc::new(Self {
            values: LastValues::new(context.me.node.clone(), outbox.clone()),
            streams: Streams::start(&context, outbox.clone()),
            topics: Mutex::default(),
            peers: watch::Sender::default(),
            presence: Mutex::new(presence),
            new_peer: Notify::new(),
            heartbeat_covered_until: Mutex::new(Instant::now()),
            context,
            outbox,
            storage,
        })
    }

    pub async fn attach(self: &Arc<Self>, session: &zenoh::Session) -> Result<()> {
        let me = self.context.me.incarnation;
        for to in [To::Others, To::One(me)] {
            let subscriber = session.declare_subscriber(to.zenoh_key());
            let subscriber = subscriber.callback(callback(Arc::downgrade(self), Self::receive));
            subscriber.background().await.map_err(Error::start)?;
        }
        let liveliness = session.liveliness();
        let subscriber = liveliness.declare_subscriber(declarations::TOKENS);
        let subscriber = subscriber.callback(callback(Arc::downgrade(self), Self::on_token));
        subscriber.background().await.map_err(Error::start)?;
        self.context.spawn(self.clone().send_heartbeats());
        self.context.spawn(self.clone().greet_new_peers());
        Declarations::start(&self.context, session.clone())
    }

    pub fn incarnation_of(&self, node: &str) -> Result<Incarnation> {
        if self.context.stop.is_cancelled() {
            return Err(Error::Closed);
        }
        let found = self.presence.lock().incarnation_of(node);
        found.ok_or_else(|| Error::PeerUnreachable(node.to_owned()))
    }

    /// Ends everything that a caller could be waiting on.
    pub fn close(&self) {
        self.context.events.close();
        self.values.close();
        self.streams.close();
        self.peers.send_replace(BTreeSet::new());
    }

    fn receive(&self, sample: Sample) {
        let Some(attachment) = sample.attachment() else {
            tracing::debug!("ignoring a packet without a header");
            return;
        };
        let Header { from, packet } = match serde_json::from_slice(&attachment.to_bytes()) {
            Ok(header) => header,
            Err(error) => {
                tracing::debug!("ignoring a packet that cannot be decoded: {error}");
                return;
            }
        };
        // A copy, since a slice would pin one of zenoh's whole receive buffers.
        let body = Bytes::from(sample.payload().to_bytes().into_owned());
        if from == self.context.me.incarnation {
            if let Packet::Stream { id, frame } = packet {
                self.streams.receive(from, &self.context.me.node, id, frame, body);
            }
            return;
        }
        self.update(|presence| {
            self.on_heard(presence, from);
            match (packet, presence.node_of(from)) {
                (Packet::Greeting(greeting), _) => {
                    presence.on_greeting(from, greeting, Instant::now())
                }
                (packet, Some(node)) => self.deliver(from, node, packet, body),
                (Packet::Heartbeat(_), None) => presence.greet(from, Instant::now()),
                (_, None) => {}
            }
        });
    }

    fn deliver(&self, from: Incarnation, node: &str, packet: Packet, body: Bytes) {
        match packet {
            Packet::Stream { id, frame } => self.streams.receive(from, node, id, frame, body),
            Packet::Values(packet) => self.values.receive(from, node, packet),
            Packet::Storage(packet) => self.storage.receive(from, packet),
            Packet::Heartbeat(Heartbeat { values_version, storage_digest, values, topic }) => {
                for change in values {
                    self.values.receive(from, node, change);
                }
                self.values.compare(from, node, values_version);
                self.storage.compare(from, storage_digest);
                if let Some(topic) = topic {
                    self.deliver(from, node, Packet::Message { topic }, body);
                }
            }
            Packet::Message { topic } if self.topics.lock().contains(&topic) => {
                let bytes = topic.len() + body.len();
                let message = Event::Message { from: node.to_owned(), topic, payload: body };
                self.context.events.push(message, bytes);
            }
            Packet::Message { .. } | Packet::Greeting(_) => {}
        }
    }

    fn on_token(&self, sample: Sample) {
        let Some((peer, token)) = declarations::parse_token(sample.key_expr()) else { return };
        if peer == self.context.me.incarnation {
            return;
        }
        self.update(|presence| match sample.kind() {
            SampleKind::Put => {
                self.on_heard(presence, peer);
                presence.on_token_declared(peer, token);
            }
            SampleKind::Delete => presence.on_token_withdrawn(peer, token, Instant::now()),
        });
    }

    fn on_heard(&self, presence: &mut Presence, peer: Incarnation) {
        if presence.on_heard(peer, Instant::now()) == Heard::NewPeer {
            self.new_peer.notify_one();
            self.context.routes_changed.notify_one();
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Presence) -> T) -> T {
        let mut presence = self.presence.lock();
        let result = change(&mut presence);
        for action in presence.take_actions() {
            self.perform(action);
        }
        result
    }

    fn perform(&self, action: Action) {
        match action {
            Action::Greet(peer, greeting) => {
                self.outbox.send(To::One(peer), Packet::Greeting(greeting));
            }
            Action::Up(peer, node) => {
                self.values.send_all(peer);
                let heartbeat = Heartbeat {
                    values_version: self.values.version(),
                    storage_digest: self.storage.digest(),
                    values: Vec::new(),
                    topic: None,
                };
                self.outbox.send(To::One(peer), Packet::Heartbeat(heartbeat));
                self.peers.send_if_modified(|peers| peers.insert(node.clone()));
                self.context.events.push_notice(Event::PeerUp { node });
            }
            Action::Down(peer, node, loss) => {
                tracing::debug!("peer {peer} is down: {loss:?}");
                self.peers.send_if_modified(|peers| peers.remove(&node));
                self.context.events.push_notice(Event::PeerDown { node: node.clone(), loss });
                self.context.routes_changed.notify_one();
                self.values.forget(&node);
                self.streams.fail_peer(peer, &node);
            }
            Action::Duplicate(node) => self.context.warn_once(Warning::DuplicateNodeId { node }),
        }
    }

    /// Gives `send` a heartbeat for all peers.
    fn with_heartbeat<T>(&self, topic: Option<String>, send: impl FnOnce(Packet) -> T) -> T {
        let storage_digest = self.storage.digest();
        self.values.take_unsent(|values_version, values| {
            send(Packet::Heartbeat(Heartbeat { values_version, storage_digest, values, topic }))
        })
    }

    pub fn broadcast_with_heartbeat(&self, topic: &str, payload: Bytes) -> Result<()> {
        check_message(topic, &payload)?;
        let send = |heartbeat| self.outbox.try_carrier(To::Others, heartbeat, payload);
        self.with_heartbeat(Some(topic.to_owned()), send)?;
        // The margin keeps the timer from racing a caller who comes once in each period.
        let covered = self.heartbeat_period() * 5 / 4;
        *self.heartbeat_covered_until.lock() = Instant::now() + covered;
        Ok(())
    }

    fn heartbeat_period(&self) -> Duration {
        MAX_HEARTBEAT_PERIOD.min(self.context.config.silence_limit / HEARTBEATS_PER_SILENCE_LIMIT)
    }

    async fn send_heartbeats(self: Arc<Self>) {
        let period = self.heartbeat_period();
        let mut wait = period;
        loop {
            tokio::time::sleep(wait).await;
            let now = Instant::now();
            let covered = self.heartbeat_covered_until.lock().saturating_duration_since(now);
            if covered.is_zero() {
                self.with_heartbeat(None, |heartbeat| self.outbox.send(To::Others, heartbeat));
                wait = period;
            } else {
                wait = period.min(covered);
            }
            self.update(|presence| presence.expire(now));
        }
    }

    async fn greet_new_peers(self: Arc<Self>) {
        loop {
            self.new_peer.notified().await;
            while self.update(|presence| presence.greet_new_peers(Instant::now())) > 0 {
                tokio::time::sleep(GREETING_PERIOD).await;
            }
        }
    }
}

fn callback(
    dispatcher: Weak<Dispatcher>,
    handle: fn(&Dispatcher, Sample),
) -> impl Fn(Sample) + Send + Sync {
    move |sample| {
        if let Some(dispatcher) = dispatcher.upgrade()
            && !dispatcher.context.stop.is_cancelled()
        {
            handle(&dispatcher, sample);
        }
    }
}
