//! `exo_rs.LVPublisher`, `LVSubscriber` and `LVAggregator`.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use exo_net::{Inbox, LastValue, check_key};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};

use super::member::{Member, NONE, connection_error};
use super::receive::{Items, Receiver, Receiving, check_lost};
use crate::runtime::Coroutine;

/// The publisher that set each key last, which is the one whose end withdraws the value.
pub(super) type Writers = Arc<Mutex<HashMap<String, Weak<Writer>>>>;

pub(super) struct Writer {
    net: Arc<Member>,
    writers: Writers,
    key: String,
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut writers = self.writers.lock();
        if writers.get(&self.key).is_some_and(|writer| writer.strong_count() == 0) {
            writers.remove(&self.key);
            self.net.values().clear(&self.key);
        }
    }
}

/// Publishes one key's values. The newest is kept for later subscribers while this object lives.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct LVPublisher(Arc<Writer>);

impl LVPublisher {
    pub(super) fn new(net: Arc<Member>, writers: Writers, key: String) -> exo_net::Result<Self> {
        check_key(&key).map(|()| Self(Arc::new(Writer { net, writers, key })))
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl LVPublisher {
    /// Publishes a value. Raises `ConnectionError` if the node is closed, or its last values
    /// would take more than 16 MiB together.
    fn put<'py>(&self, py: Python<'py>, data: String) -> PyResult<Coroutine<'py, ()>> {
        let writer = self.0.clone();
        Coroutine::new(py, async move {
            let mut writers = writer.writers.lock();
            writer.net.values().set(&writer.key, data).map_err(connection_error)?;
            writers.insert(writer.key.clone(), Arc::downgrade(&writer));
            PyResult::Ok(NONE)
        })
    }

    fn __repr__(&self) -> String {
        self.0.net.repr(&format!("LVPublisher for {:?}", self.0.key))
    }
}

/// Receives the value that each matching publisher retains, on any node, and then its updates.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct LVSubscriber(Receiver, String);

struct Changes {
    inbox: Inbox<LastValue>,
    _net: Arc<Member>,
}

impl LVSubscriber {
    pub(super) fn new(net: Arc<Member>, pattern: &str) -> exo_net::Result<Self> {
        Ok(Self(
            Receiver::new(Changes { inbox: net.values().watch(pattern)?, _net: net }),
            pattern.into(),
        ))
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl LVSubscriber {
    /// The next key and value, or `None` once the node is closed. Cancelling it loses nothing.
    ///
    /// Raises `RuntimeError` if it is already being awaited, and once after values were dropped
    /// because 256 MiB of them were unread.
    fn recv<'py>(&self, py: Python<'py>) -> PyResult<Receiving<'py, Option<(String, String)>>> {
        self.0.recv(py)
    }

    fn __repr__(&self) -> String {
        format!("<exo_rs.LVSubscriber to {:?}>", self.1)
    }
}

impl Items for Changes {
    fn take(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        check_lost(self.inbox.take_lost())?;
        while let Some(LastValue { key, value, .. }) = self.inbox.try_recv() {
            if let Some(value) = value {
                return (key, value).into_py_any(py).map(Some);
            }
        }
        Ok(self.inbox.is_finished().then(|| py.None()))
    }

    fn ready(&self) -> BoxFuture<'_, ()> {
        self.inbox.ready().boxed()
    }
}

/// The last values under one prefix, by node.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct LVAggregator {
    net: Arc<Member>,
    pattern: String,
}

impl LVAggregator {
    pub(super) fn new(net: Arc<Member>, prefix: &str) -> exo_net::Result<Self> {
        let pattern = format!("{prefix}/*/*");
        net.values().get(&pattern).map(|_| Self { net, pattern })
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl LVAggregator {
    /// A copy of the values by `NODE/NAME`, for this node and the others that are up.
    fn dump(&self) -> PyResult<BTreeMap<String, String>> {
        let values = self.net.values().get(&self.pattern).map_err(connection_error)?;
        let peers = self.net.peers().borrow().clone();
        let entry = |LastValue { key, value, .. }| {
            let mut segments = key.rsplit('/');
            let (name, node) = (segments.next()?, segments.next()?);
            let is_up = node == self.net.node_id() || peers.contains(node);
            Some((format!("{node}/{name}"), value.filter(|_| is_up)?))
        };
        Ok(values.into_iter().filter_map(entry).collect())
    }

    fn __repr__(&self) -> String {
        self.net.repr(&format!("LVAggregator for {:?}", self.pattern))
    }
}
