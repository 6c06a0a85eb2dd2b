//! `exo_rs.Storage` and `StorageGetter`.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_net::check_key;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};

use super::receive::{Items, Receiver, Receiving};
use super::{Member, NONE, connection_error, invalid};
use crate::runtime::Coroutine;

/// Text by key, copied to every node's memory and lost when all of them stop. The newest write
/// to a key wins. Reads are from this node's copy, which is filled as it joins the others.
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
        Coroutine::new(py, async move { net.storage().get(&key).map_err(connection_error) })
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

    /// The entries whose keys start with the text `prefix`, which is stripped from them.
    fn dump<'py>(
        &self,
        py: Python<'py>,
        prefix: String,
    ) -> PyResult<Coroutine<'py, BTreeMap<String, String>>> {
        let net = self.0.clone();
        Coroutine::new(py, async move { PyResult::Ok(net.storage().dump(&prefix)) })
    }

    /// The entries that match a key or a pattern at this moment.
    fn get_many(&self, key: &str) -> PyResult<StorageGetter> {
        let entries = self.0.storage().matching(key).map_err(connection_error)?;
        Ok(StorageGetter(Receiver::new(Entries(Mutex::new(entries)))))
    }
}

fn written(outcome: exo_net::Result<()>) -> PyResult<Option<()>> {
    outcome.map(|()| NONE).map_err(connection_error)
}

/// The result of `Storage.get_many`.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct StorageGetter(Receiver);

#[gen_stub_pymethods]
#[pymethods]
impl StorageGetter {
    /// The next key and value, in the order of the keys, or `None` after the last.
    fn recv<'py>(&self, py: Python<'py>) -> PyResult<Receiving<'py, Option<(String, String)>>> {
        self.0.recv(py)
    }
}

struct Entries(Mutex<BTreeMap<String, String>>);

impl Items for Entries {
    fn take(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let entry = self.0.lock().pop_first();
        entry.into_py_any(py).map(Some)
    }

    fn ready(&self) -> BoxFuture<'_, ()> {
        std::future::ready(()).boxed()
    }
}
