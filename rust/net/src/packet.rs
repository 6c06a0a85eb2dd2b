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
    /// Sent to all, several times in each silence limit. A receiver whose copies differ from
    /// these asks for what it missed.
    Heartbeat {
        values_version: u64,
        storage_digest: u64,
    },
    Message {
        topic: String,
    },
    Values(ValuesPacket),
    Storage(StoragePacket),
    Stream {
        id: u64,
        frame: Frame,
    },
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
