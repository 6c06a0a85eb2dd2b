//! `exo_rs.Storage` and `StorageGetter`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use exo_net::check_key;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};

use super::member::{Member, NONE, connection_error, invalid};
use super::receive::{Items, Receiver, Receiving};
use crate::runtime::Coroutine;

const SYNC_DEADLINE: Duration = Duration::from_secs(1);

/// Text by key, copied to every node's memory and lost when all of them stop. The newest write
/// to a key wins. `get` and `get_many` first ask the other nodes, and do without any that
/// has not answered in a second.
///
/// `get`, `put` and `delete` raise `ValueError` when called with a pattern or a malformed key.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct Storage(pub(super) Arc<Member>);

#[gen_stub_pymethods]
#[pymethods]
impl Storage {
    /// The value, or `None` if the key is missing or was deleted.
    fn get<'py>(&self, py: Python<'py>, key: String) -> PyResult<Coroutine<'py, Option<String>>> {
        check_key(&key).map_err(invalid)?;
        let net = self.0.clone();
        Coroutine::new(py, async move {
            net.sync_storage(SYNC_DEADLINE).await;
            net.storage().get(&key).map_err(connection_error)
        })
    }

    /// Raises `ConnectionError` if the node is closed, the value is larger than 4 MiB, or the
    /// storage would be larger than 32 MiB.
    fn put<'py>(&self, py: Python<'py>, key: String, data: String) -> PyResult<Coroutine<'py, ()>> {
        check_key(&key).map_err(invalid)?;
        let net = self.0.clone();
        Coroutine::new(py, async move { written(net.storage().put(&key, data).await) })
    }

    /// Deletes the key on every node, including those that are away now.
    fn delete<'py>(&self, py: Python<'py>, key: String) -> PyResult<Coroutine<'py, ()>> {
        check_key(&key).map_err(invalid)?;
        let net = self.0.clone();
        Coroutine::new(py, async move { written(net.storage().delete(&key).await) })
    }

    /// The entries of this node's copy whose keys start with `prefix`, which is stripped.
    fn dump<'py>(
        &self,
        py: Python<'py>,
        prefix: String,
    ) -> PyResult<Coroutine<'py, BTreeMap<String, String>>> {
        let net = self.0.clone();
        Coroutine::new(py, async move { PyResult::Ok(net.storage().dump(&prefix)) })
    }

    /// The entries that match a key or a pattern. Raises `ConnectionError` for a malformed one.
    fn get_many(&self, key: String) -> PyResult<StorageGetter> {
        self.0.storage().matching(&key).map_err(connection_error)?;
        let repr = format!("<exo_rs.StorageGetter for {key:?}>");
        let entries = Entries { net: self.0.clone(), pattern: key, found: Mutex::new(None) };
        Ok(StorageGetter(Receiver::new(entries), repr))
    }

    fn __repr__(&self) -> String {
        self.0.repr("Storage")
    }
}

fn written(outcome: exo_net::Result<()>) -> PyResult<Option<()>> {
    outcome.map(|()| NONE).map_err(connection_error)
}

/// The result of `Storage.get_many`.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct StorageGetter(Receiver, String);

#[gen_stub_pymethods]
#[pymethods]
impl StorageGetter {
    /// The next key and value, in the order of the keys, or `None` after the last. Raises
    /// `RuntimeError` if it is already being awaited.
    fn recv<'py>(&self, py: Python<'py>) -> PyResult<Receiving<'py, Option<(String, String)>>> {
        self.0.recv(py)
    }

    fn __repr__(&self) -> String {
        self.1.clone()
    }
}

struct Entries {
    net: Arc<Member>,
    pattern: String,
    found: Mutex<Option<BTreeMap<String, String>>>,
}

impl Items for Entries {
    fn take(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let entry = self.found.lock().as_mut().map(BTreeMap::pop_first);
        entry.map(|entry| entry.into_py_any(py)).transpose()
    }

    fn ready(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.net.sync_storage(SYNC_DEADLINE).await;
            let matching = || self.net.storage().matching(&self.pattern).unwrap_or_default();
            self.found.lock().get_or_insert_with(matching);
        })
    }
}
