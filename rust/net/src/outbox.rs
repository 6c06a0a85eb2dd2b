//! Bounded send queues in front of zenoh, each drained by a thread of its own.
//!
//! In zenoh 1.10.2 a `put` blocks its thread while a connection is full, even when it is awaited:
//! its `into_future` is `ready(self.wait())`. We send from zenoh's own receive callbacks, from
//! async tasks and under locks, none of which may block. zenoh's queues also hold at most 16
//! batches of 64 KiB, far less than one of our messages may take.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError, mpsc};
use zenoh::Wait;
use zenoh::qos::{CongestionControl, Priority};
use zenoh::sample::Locality;

use crate::MAX_MESSAGE_BYTES;
use crate::context::Incarnation;
use crate::error::{Error, Result, check_size};
use crate::names::MAX_KEY_BYTES;
use crate::packet::{Header, Packet, To};

/// Users' messages and our own packets each have this much room, so neither starves the other.
const MAX_QUEUED_BYTES: usize = 2 * MAX_MESSAGE_BYTES;
const PACKET_OVERHEAD_BYTES: usize = 128;

/// Interactive traffic overtakes bulk traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Traffic {
    Interactive,
    Bulk,
}

enum Job {
    Put(EncodedPacket, OwnedSemaphorePermit),
    Stop,
}

struct EncodedPacket {
    to: To,
    header: Vec<u8>,
    body: Bytes,
}

impl EncodedPacket {
    /// In permits of a budget, which are bytes.
    fn cost(&self) -> u32 {
        let bytes = self.header.len() + self.body.len() + PACKET_OVERHEAD_BYTES;
        u32::try_from(bytes).unwrap_or(u32::MAX)
    }
}

pub(crate) struct Outbox {
    me: Incarnation,
    // The two semaphores bound these channels.
    interactive: mpsc::UnboundedSender<Job>,
    bulk: mpsc::UnboundedSender<Job>,
    message_budget: Arc<Semaphore>,
    packet_budget: Arc<Semaphore>,
}

impl Outbox {
    pub fn start(me: Incarnation, session: &zenoh::Session) -> Result<Self> {
        Ok(Self {
            me,
            interactive: spawn_sender(session.clone(), Priority::InteractiveHigh)?,
            bulk: spawn_sender(session.clone(), Priority::DataLow)?,
            message_budget: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            packet_budget: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
        })
    }

    pub fn send(&self, to: To, packet: Packet) {
        self.send_with_body(Traffic::Interactive, to, packet, Bytes::new());
    }

    /// Drops the packet if there is no room, which its protocol repairs like any other loss.
    pub fn send_with_body(&self, traffic: Traffic, to: To, packet: Packet, body: Bytes) {
        let encoded = self.encode(to, packet, body);
        match self.packet_budget.clone().try_acquire_many_owned(encoded.cost()) {
            Ok(permit) => {
                // This fails only after `close`.
                let _ = self.queue(traffic).send(Job::Put(encoded, permit));
            }
            Err(TryAcquireError::NoPermits) => {
                tracing::debug!("dropped a packet to {to:?}: the send queue is full");
            }
            Err(TryAcquireError::Closed) => {}
        }
    }

    pub fn try_message(&self, to: To, topic: &str, payload: Bytes) -> Result<()> {
        self.try_queue(self.encode_message(to, topic, payload)?)
    }

    /// As `try_message`, for a packet that carries a message among other things.
    pub fn try_carrier(&self, to: To, packet: Packet, payload: Bytes) -> Result<()> {
        self.try_queue(self.encode(to, packet, payload))
    }

    fn try_queue(&self, encoded: EncodedPacket) -> Result<()> {
        match self.message_budget.clone().try_acquire_many_owned(encoded.cost()) {
            Ok(permit) => {
                self.interactive.send(Job::Put(encoded, permit)).map_err(|_| Error::Closed)
            }
            Err(TryAcquireError::Closed) => Err(Error::Closed),
            Err(TryAcquireError::NoPermits) => Err(Error::Congested),
        }
    }

    /// Waits for room. The gate cuts a connection that stops draining, so room does come.
    pub async fn message(&self, to: To, topic: &str, payload: Bytes) -> Result<()> {
        let encoded = self.encode_message(to, topic, payload)?;
        let permit = self.message_budget.clone().acquire_many_owned(encoded.cost()).await;
        let job = Job::Put(encoded, permit.map_err(|_| Error::Closed)?);
        self.interactive.send(job).map_err(|_| Error::Closed)
    }

    /// Takes nothing more, and ends the sending threads.
    pub fn close(&self) {
        self.message_budget.close();
        self.packet_budget.close();
        for queue in [&self.interactive, &self.bulk] {
            let _ = queue.send(Job::Stop);
        }
    }

    fn queue(&self, traffic: Traffic) -> &mpsc::UnboundedSender<Job> {
        match traffic {
            Traffic::Interactive => &self.interactive,
            Traffic::Bulk => &self.bulk,
        }
    }

    fn encode_message(&self, to: To, topic: &str, payload: Bytes) -> Result<EncodedPacket> {
        check_message(topic, &payload)?;
        Ok(self.encode(to, Packet::Message { topic: topic.to_owned() }, payload))
    }

    fn encode(&self, to: To, packet: Packet, body: Bytes) -> EncodedPacket {
        let header = serde_json::to_vec(&Header { from: self.me, packet });
        EncodedPacket { to, header: header.expect("packets are plain data"), body }
    }
}

pub(crate) fn check_message(topic: &str, payload: &[u8]) -> Result<()> {
    check_size("the topic", topic.len(), MAX_KEY_BYTES)?;
    check_size("the message", payload.len(), MAX_MESSAGE_BYTES)
}

fn spawn_sender(session: zenoh::Session, priority: Priority) -> Result<mpsc::UnboundedSender<Job>> {
    let (sender, mut jobs) = mpsc::unbounded_channel();
    let run = move || {
        while let Some(Job::Put(encoded, _permit)) = jobs.blocking_recv() {
            put(&session, priority, encoded);
        }
    };
    std::thread::Builder::new().name("exo-net-send".to_owned()).spawn(run).map_err(Error::start)?;
    Ok(sender)
}

fn put(session: &zenoh::Session, priority: Priority, encoded: EncodedPacket) {
    let EncodedPacket { to, header, body } = encoded;
    let locality = match to {
        To::Others => Locality::Remote,
        To::One(_) => Locality::Any,
    };
    let put = session
        .put(to.zenoh_key(), body)
        .attachment(header)
        .allowed_destination(locality)
        .congestion_control(CongestionControl::Block)
        .priority(priority)
        .express(true);
    if let Err(error) = put.wait() {
        tracing::debug!("a packet was not sent: {error}");
    }
}
