//! How nodes find and talk to each other. Knows nothing of models, cluster state or Python.
//!
//! zenoh frames, prioritises and routes every packet, also through other nodes, and says when a
//! route to a peer is gone. The modules below add what zenoh 1.10.2 lacks. Each names the zenoh
//! source that shows it, so check them again when zenoh is upgraded.
//!
//! | Module | Adds | Because zenoh |
//! |---|---|---|
//! | `discovery` | Multicast announcements | Reads the interfaces once for each process |
//! | `gate` | The peer port, and a handshake | Binds only at start, and refuses without a reason |
//! | `gate::splice` | A send buffer for each peer | Lets one frozen peer block sends to all |
//! | `key`, `link::tunnel` | TLS | Has a data race in its TLS link |
//! | `declarations` | Repeated subscriptions | Can fail to give a new router the existing ones |
//! | `presence` | Heartbeats and greetings | Does not say if a lost peer stopped or fell silent |
//! | `outbox` | Send queues with their own threads | Blocks the caller of `put` |
//! | `stream` | Flow control and retransmission | Is reliable only for one hop on one connection |
//!
//! `session` opens the zenoh router. Messages, [`LastValues`], [`Storage`] and [`Stream`]s travel
//! over it as `packet`s, which `dispatcher` hands out on arrival. The last three notice a lost
//! packet and repair the loss.
//!
//! [`link`] is apart from all that: the ring between the runners of one model. So is
//! [`survey`], which looks at the network without joining it.

mod config;
mod context;
#[cfg(test)]
mod corruption;
mod declarations;
mod discovery;
mod dispatcher;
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
pub use crate::interfaces::{InterfaceAddress, addresses_of, has_ipv4};
pub use crate::names::check_key;
pub use crate::net::Net;
pub use crate::outbox::Traffic;
pub use crate::probe::Path;
pub use crate::storage::Storage;
pub use crate::stream::{Listener, Stream, StreamReceiver, StreamSender};
pub use crate::values::{LastValue, LastValues};

/// Nodes join only peers with the same version. Raise it when old nodes could misread new ones.
pub const PROTOCOL_VERSION: u32 = 4;

/// The largest message, on a topic or a stream.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
