//! Queues in front of zenoh, whose `put` blocks its thread when a connection is full.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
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
    Put(Parcel, OwnedSemaphorePermit),
    Stop,
}

struct Parcel {
    to: To,
    header: Vec<u8>,
    body: Bytes,
}

impl Parcel {
    fn cost(&self) -> u32 {
        u32::try_from(self.header.len() + self.body.len() + PACKET_OVERHEAD_BYTES)
            .unwrap_or(u32::MAX)
    }
}

pub(crate) struct Outbox {
    me: Incarnation,
    // The two semaphores bound these channels.
    interactive: mpsc::UnboundedSender<Job>,
    bulk: mpsc::UnboundedSender<Job>,
    message_room: Arc<Semaphore>,
    packet_room: Arc<Semaphore>,
}

impl Outbox {
    pub fn start(me: Incarnation, session: &zenoh::Session) -> Result<Self> {
        Ok(Self {
            me,
            interactive: start_lane(session.clone(), Priority::InteractiveHigh)?,
            bulk: start_lane(session.clone(), Priority::DataLow)?,
            message_room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            packet_room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
        })
    }

    pub fn send(&self, to: To, packet: Packet) {
        self.send_with_body(Traffic::Interactive, to, packet, Bytes::new());
    }

    /// Drops the packet if there is no room, which its protocol repairs like any other loss.
    pub fn send_with_body(&self, traffic: Traffic, to: To, packet: Packet, body: Bytes) {
        let parcel = self.wrap(to, packet, body);
        if let Ok(room) = self.packet_room.clone().try_acquire_many_owned(parcel.cost()) {
            let _ = self.lane(traffic).send(Job::Put(parcel, room));
        }
    }

    pub fn try_message(&self, to: To, topic: &str, payload: Bytes) -> Result<()> {
        let parcel = self.wrap_message(to, topic, payload)?;
        match self.message_room.clone().try_acquire_many_owned(parcel.cost()) {
            Ok(room) => self.interactive.send(Job::Put(parcel, room)).map_err(|_| Error::Closed),
            Err(_) if self.message_room.is_closed() => Err(Error::Closed),
            Err(_) => Err(Error::Congested),
        }
    }

    /// Waits for room. The gate cuts a connection that stops draining, so room does come.
    pub async fn message(&self, to: To, topic: &str, payload: Bytes) -> Result<()> {
        let parcel = self.wrap_message(to, topic, payload)?;
        let room = self.message_room.clone().acquire_many_owned(parcel.cost()).await;
        let job = Job::Put(parcel, room.map_err(|_| Error::Closed)?);
        self.interactive.send(job).map_err(|_| Error::Closed)
    }

    /// Takes nothing more, and ends the sending threads.
    pub fn close(&self) {
        self.message_room.close();
        self.packet_room.close();
        for lane in [&self.interactive, &self.bulk] {
            let _ = lane.send(Job::Stop);
        }
    }

    fn lane(&self, traffic: Traffic) -> &mpsc::UnboundedSender<Job> {
        match traffic {
            Traffic::Interactive => &self.interactive,
            Traffic::Bulk => &self.bulk,
        }
    }

    fn wrap_message(&self, to: To, topic: &str, payload: Bytes) -> Result<Parcel> {
        check_size("the topic", topic.len(), MAX_KEY_BYTES)?;
        check_size("the message", payload.len(), MAX_MESSAGE_BYTES)?;
        Ok(self.wrap(to, Packet::Message { topic: topic.to_owned() }, payload))
    }

    fn wrap(&self, to: To, packet: Packet, body: Bytes) -> Parcel {
        let header = serde_json::to_vec(&Header { from: self.me, packet });
        Parcel { to, header: header.expect("packets are plain data"), body }
    }
}

fn start_lane(session: zenoh::Session, priority: Priority) -> Result<mpsc::UnboundedSender<Job>> {
    let (sender, mut jobs) = mpsc::unbounded_channel();
    let run = move || {
        while let Some(Job::Put(parcel, _room)) = jobs.blocking_recv() {
            put(&session, priority, parcel);
        }
    };
    std::thread::Builder::new().name("exo-net-send".to_owned()).spawn(run).map_err(Error::start)?;
    Ok(sender)
}

fn put(session: &zenoh::Session, priority: Priority, Parcel { to, header, body }: Parcel) {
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
