//! `exo_rs.NetworkingHandle` and what it receives.

use std::sync::Arc;

use exo_net::{Bytes, Error, Event, Events};
use futures::FutureExt;
use futures::future::BoxFuture;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pyclass_complex_enum, gen_stub_pymethods};

use super::member::{Member, NONE, Options, connection_error};
use super::receive::{Items, Receiver, Receiving, check_lost};
use crate::runtime::{Coroutine, block_on};

/// What `NetworkingHandle.recv` returns.
#[gen_stub_pyclass_complex_enum]
#[pyclass(frozen, module = "exo_rs")]
pub(super) enum FromSwarm {
    /// Another node published `data` on a topic that this one subscribes to.
    Message { topic: String, data: Py<PyBytes> },
    /// Another node appeared or left. `node_id` is its identity.
    #[pyo3(constructor = (connected, *, node_id=None))]
    Connection { connected: bool, node_id: Option<String> },
}

#[gen_stub_pymethods]
#[pymethods]
impl FromSwarm {
    fn __repr__(&self, py: Python<'_>) -> String {
        match self {
            Self::Message { topic, data } => {
                format!("<FromSwarm.Message on {topic:?}: {} bytes>", data.as_bytes(py).len())
            }
            Self::Connection { connected, node_id } => {
                let node = node_id.as_ref().map_or("a node".into(), |id| format!("node {id}"));
                let change = if *connected { "appeared" } else { "left" };
                format!("<FromSwarm.Connection: {node} {change}>")
            }
        }
    }
}

/// A node that finds the others of its namespace and exchanges messages with them on topics.
///
/// It runs until it is closed or collected. After `close`, its coroutines raise `ConnectionError`.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct NetworkingHandle {
    net: Arc<Member>,
    events: Receiver,
}

impl NetworkingHandle {
    pub(super) fn of(net: Arc<Member>, events: Events) -> Self {
        Self { events: Receiver::new(Swarm { net: net.clone(), events }), net }
    }

    fn when_open<'py>(
        &self,
        py: Python<'py>,
        action: impl FnOnce(&Member) -> bool + Send + 'static,
    ) -> PyResult<Coroutine<'py, bool>> {
        let net = self.net.clone();
        Coroutine::new(py, async move { check_open(&net).map(|()| action(&net)) })
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl NetworkingHandle {
    /// Starts listening on the TCP port `listen_port`, and announcing on the UDP port
    /// `discovery_service_port`, on the named `interfaces` or else on all.
    ///
    /// `identity` is 1 to 32 lowercase hex digits, the first not 0. Raises `ValueError` for a bad
    /// argument, and `RuntimeError` if the node cannot start, as when a port is in use.
    #[staticmethod]
    #[pyo3(signature = (identity, namespace, listen_port, discovery_service_port, *, interfaces=None))]
    fn new(
        py: Python<'_>,
        identity: String,
        namespace: String,
        listen_port: u16,
        discovery_service_port: u16,
        interfaces: Option<Vec<String>>,
    ) -> PyResult<Self> {
        let options =
            Options { identity, namespace, listen_port, discovery_service_port, interfaces };
        options.start(py).map(|(net, events)| Self::of(net, events))
    }

    /// Has `recv` return the topic's messages. False if it was subscribed already.
    fn gossipsub_subscribe<'py>(
        &self,
        py: Python<'py>,
        topic: String,
    ) -> PyResult<Coroutine<'py, bool>> {
        self.when_open(py, move |net| net.subscribe(&topic))
    }

    /// False if the topic was not subscribed.
    fn gossipsub_unsubscribe<'py>(
        &self,
        py: Python<'py>,
        topic: String,
    ) -> PyResult<Coroutine<'py, bool>> {
        self.when_open(py, move |net| net.unsubscribe(&topic))
    }

    /// Sends `data` to the other nodes that subscribe to the topic, if any, waiting while the
    /// network is congested. Does nothing unless this node subscribes to it too. Raises
    /// `RuntimeError` for more than 64 MiB.
    fn gossipsub_publish<'py>(
        &self,
        py: Python<'py>,
        topic: String,
        data: &Bound<'py, PyBytes>,
    ) -> PyResult<Coroutine<'py, ()>> {
        let (net, data) = (self.net.clone(), Bytes::copy_from_slice(data.as_bytes()));
        Coroutine::new(py, async move {
            check_open(&net)?;
            if net.is_subscribed(&topic) {
                net.publish(&topic, data).await.map_err(|error| match error {
                    Error::Closed => connection_error(error),
                    _ => PyRuntimeError::new_err(error.to_string()),
                })?;
            }
            PyResult::Ok(NONE)
        })
    }

    /// The next message or change of peers. Cancelling it loses nothing.
    ///
    /// Raises `RuntimeError` if it is already being awaited, and once after messages were dropped
    /// because 256 MiB of them were unread.
    fn recv<'py>(&self, py: Python<'py>) -> PyResult<Receiving<'py, FromSwarm>> {
        self.events.recv(py)
    }

    /// Sends what is queued, leaves the cluster and frees the port. This also ends the
    /// `SessionHandle` that shares the node, if there is one.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        block_on(py, self.net.shutdown())
    }

    fn __repr__(&self) -> String {
        self.net.repr("NetworkingHandle")
    }
}

fn check_open(net: &Member) -> PyResult<()> {
    if net.is_closed() { Err(connection_error(Error::Closed)) } else { Ok(()) }
}

struct Swarm {
    net: Arc<Member>,
    events: Events,
}

impl Items for Swarm {
    fn take(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        check_open(&self.net)?;
        check_lost(self.events.take_lost())?;
        let connection = |connected, node| FromSwarm::Connection { connected, node_id: Some(node) };
        while let Some(event) = self.events.try_recv() {
            let item = match event {
                Event::PeerUp { node } => connection(true, node),
                Event::PeerDown { node, .. } => connection(false, node),
                Event::Message { topic, payload, .. } => {
                    FromSwarm::Message { topic, data: PyBytes::new(py, &payload).unbind() }
                }
                Event::Warning(warning) => {
                    tracing::warn!("{warning}");
                    continue;
                }
                Event::Resolved(_) => continue,
            };
            return item.into_py_any(py).map(Some);
        }
        Ok(None)
    }

    fn ready(&self) -> BoxFuture<'_, ()> {
        self.events.ready().boxed()
    }
}

/// Patterns are `Connection(connected)`; the peer's identity is matched by name only.
pub(super) fn limit_match_args(py: Python<'_>) -> PyResult<()> {
    py.get_type::<FromSwarm>().getattr("Connection")?.setattr("__match_args__", ("connected",))
}
