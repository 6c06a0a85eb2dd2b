use std::fmt;
use std::net::IpAddr;

use bytes::Bytes;

use crate::PROTOCOL_VERSION;
use crate::inbox::Inbox;

pub type Events = Inbox<Event>;

/// A peer's messages come between its `PeerUp` and its `PeerDown`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Messages now flow both ways. A peer that restarts goes down, then up.
    PeerUp {
        node: String,
    },
    /// The peer is dialled again whenever it is heard of.
    PeerDown {
        node: String,
        loss: Loss,
    },
    Message {
        from: String,
        topic: String,
        payload: Bytes,
    },
    /// Sent once for each cause, and not logged here.
    Warning(Warning),
    /// The cause of an earlier warning has gone. If it returns, so does the warning.
    Resolved(Warning),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Its connection closed while it was being heard: it, or the node that relayed for it,
    /// has stopped.
    Closed,
    /// Nothing came for the silence limit. It may be frozen or cut off, and may return as it was.
    Silent,
}

/// Something the user should know; `Display` gives the line to show.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Warning {
    Refused {
        node: String,
        address: IpAddr,
        reason: Refusal,
    },
    /// The node that started first keeps the id, and the other stays out of the cluster.
    DuplicateNodeId {
        node: String,
    },
    /// A bootstrap peer, as the user named it, has not answered for some seconds.
    UnreachablePeer {
        peer: String,
        cause: String,
    },
    Network(String),
    Storage(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Refusal {
    #[error(
        "it speaks protocol version {theirs} and this node {PROTOCOL_VERSION}; upgrade exo on {}",
        if *theirs < PROTOCOL_VERSION { "that node" } else { "this node" }
    )]
    Protocol { theirs: u32 },
    #[error(
        "its namespace is {theirs:?} and this node's is {ours:?}; if they should form one \
         cluster, give both the same --namespace"
    )]
    Namespace { theirs: String, ours: String },
    #[error("it has a cluster key and this node has none; pass the same --cluster-key")]
    KeyRequired,
    #[error("it has no cluster key and this node has one; start it with the same --cluster-key")]
    KeyMissing,
    #[error("its cluster key is different; give both the same --cluster-key")]
    KeyDiffers,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { node, address, reason } => {
                write!(f, "refused node {} at {address}: {reason}", node.escape_debug())
            }
            Self::DuplicateNodeId { node } => write!(
                f,
                "duplicate node id {}: two running nodes use it, probably because a home folder \
                 was copied. The one that started later stays out of the cluster until it gets \
                 an id of its own",
                node.escape_debug()
            ),
            Self::UnreachablePeer { peer, cause } => write!(
                f,
                "cannot reach the bootstrap peer {peer}, still trying: {cause}; check that exo \
                 runs there with that --zenoh-port"
            ),
            Self::Network(text) | Self::Storage(text) => f.write_str(text),
        }
    }
}
