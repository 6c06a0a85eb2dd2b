//! How nodes find and talk to each other. Knows nothing of models, cluster state or Python.
//!
//! From the bottom up:
//!
//! - `discovery` announces the node on every interface, and `gate` owns the TCP port. It checks
//!   each peer's protocol, namespace and key, encrypts, and joins the connection to zenoh.
//! - `session` is the zenoh router, which also reaches peers through other peers, and `beacon`
//!   keeps its routes to this node fresh.
//! - `presence` turns zenoh's liveliness and our heartbeats into [`Event`]s.
//! - Messages, [`LastValues`], [`Storage`] and [`Stream`]s travel as `packet`s. zenoh drops what
//!   is in flight when a route changes, so the last three notice a loss and repair it.
//!
//! [`link`] is apart from all that: the ring between the runners of one model. So is
//! [`survey`], which looks at the network without joining it.

mod beacon;
mod config;
mod context;
mod discovery;
mod error;
mod event;
mod gate;
mod inbox;
mod interfaces;
mod key;
pub mod link;
mod names;
mod net;
mod outbox;
mod packet;
mod presence;
mod probe;
mod router;
mod session;
mod storage;
mod stream;
pub mod survey;
mod values;

pub use bytes::Bytes;

pub use crate::config::NetConfig;
pub use crate::error::{Error, Result};
pub use crate::event::{Event, Events, Loss, Refusal, Warning};
pub use crate::inbox::Inbox;
pub use crate::interfaces::{InterfaceAddress, addresses_of};
pub use crate::names::check_key;
pub use crate::net::Net;
pub use crate::outbox::Traffic;
pub use crate::probe::Path;
pub use crate::storage::Storage;
pub use crate::stream::{Listener, Stream, StreamReceiver, StreamSender};
pub use crate::values::{LastValue, LastValues};

/// Nodes join only peers with the same version. Raise it when old nodes could misread new ones.
pub const PROTOCOL_VERSION: u32 = 1;

/// The largest message, on a topic or a stream.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
