//! What nodes say to each other over zenoh: a JSON header in the attachment, and raw bytes.

use serde::{Deserialize, Serialize};

use crate::context::Incarnation;
use crate::presence::Greeting;
use crate::storage::StoragePacket;
use crate::stream::Frame;
use crate::values::ValuesPacket;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub from: Incarnation,
    pub packet: Packet,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Packet {
    Greeting(Greeting),
    Heartbeat(Heartbeat),
    Message { topic: String },
    Values(ValuesPacket),
    Storage(StoragePacket),
    Stream { id: u64, frame: Frame },
}

/// Sent to all, several times in each silence limit. An idle node's work is mostly the count of
/// packets that it handles, so whatever else it sends regularly travels in these.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    /// A receiver whose copies differ from this and the digest asks for what it missed.
    pub values_version: u64,
    pub storage_digest: u64,
    /// Changes that waited for it.
    pub values: Vec<ValuesPacket>,
    /// Set if the body is a message.
    pub topic: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum To {
    Others,
    One(Incarnation),
}

impl To {
    pub fn zenoh_key(self) -> String {
        match self {
            Self::Others => "exo/all".to_owned(),
            Self::One(incarnation) => format!("exo/to/{incarnation}"),
        }
    }
}
