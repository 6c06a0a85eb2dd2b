//! The network node that a family of Python objects shares, and its errors.

use std::ops::Deref;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use exo_net::{Events, Net, NetConfig};
use pyo3::exceptions::PyConnectionError;
use pyo3::prelude::*;

use crate::error::Kind;
use crate::runtime::block_on;

/// The result of a coroutine that has none; `()` would become an empty tuple.
pub(super) const NONE: Option<()> = None;
const MAX_IDENTITY_DIGITS: usize = 32;
/// A shutdown takes milliseconds. In a forked child, which has no network threads, it never ends.
const COLLECTION_DEADLINE: Duration = Duration::from_secs(4);

/// The node behind a family of Python objects. When the last is collected, it sends what is
/// queued and frees its port before Python carries on, or exits.
pub(super) struct Member(Net);

impl Deref for Member {
    type Target = Net;

    fn deref(&self) -> &Net {
        &self.0
    }
}

impl Member {
    /// The repr of an object that belongs to this node.
    pub fn repr(&self, object: &str) -> String {
        let status = match self.peers().borrow().len() {
            _ if self.is_closed() => "closed".to_owned(),
            peers => {
                format!("port {}, {peers} peer{}", self.port(), if peers == 1 { "" } else { "s" })
            }
        };
        format!("<exo_rs.{object} of node {}: {status}>", self.node_id())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let (net, (done, stopped)) = (self.0.clone(), mpsc::channel());
        let shutdown = move || {
            futures::executor::block_on(net.shutdown());
            done.send(())
        };
        if std::thread::Builder::new().spawn(shutdown).is_ok() {
            let _ = stopped.recv_timeout(COLLECTION_DEADLINE);
        }
    }
}

/// The arguments of both constructors.
pub(super) struct Options {
    pub identity: String,
    pub namespace: String,
    pub listen_port: u16,
    pub discovery_service_port: u16,
    pub interfaces: Option<Vec<String>>,
}

impl Options {
    pub fn start(self, py: Python<'_>) -> PyResult<(Arc<Member>, Events)> {
        let identity = &self.identity;
        if !(1..=MAX_IDENTITY_DIGITS).contains(&identity.len())
            || !identity.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
            || identity.starts_with('0')
        {
            return Err(Kind::InvalidRequest.raise(format!(
                "the identity {identity:?} is not 1 to {MAX_IDENTITY_DIGITS} lowercase hex \
                 digits that do not start with 0"
            )));
        }
        if self.listen_port == 0 {
            return Err(Kind::InvalidRequest.raise("listen_port cannot be 0"));
        }
        let config = NetConfig {
            port: self.listen_port,
            discovery_port: self.discovery_service_port,
            interfaces: self.interfaces.unwrap_or_default(),
            ..NetConfig::new(self.identity, self.namespace)
        };
        let (net, events) = block_on(py, Net::start(config))?.map_err(|error| match error {
            exo_net::Error::Invalid(_) | exo_net::Error::TooLarge { .. } => invalid(error),
            _ => Kind::Start.raise(error),
        })?;
        Ok((Arc::new(Member(net)), events))
    }
}

/// A `ValueError`. This takes the GIL.
pub(super) fn invalid(error: exo_net::Error) -> PyErr {
    Kind::InvalidRequest.raise(error)
}

pub(super) fn connection_error(error: exo_net::Error) -> PyErr {
    PyConnectionError::new_err(error.to_string())
}
