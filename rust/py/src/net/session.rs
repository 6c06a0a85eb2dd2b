//! `exo_rs.SessionHandle`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};

use super::member::{Member, Options, connection_error};
use super::storage::Storage;
use super::topics::NetworkingHandle;
use super::values::{LVAggregator, LVPublisher, LVSubscriber, Writers};

/// A node's last values and replicated storage.
///
/// Keys are segments joined by `/`. In a pattern, `*` matches one segment and `**` any number.
/// The methods that declare something raise `ConnectionError` if that fails, as for a bad key.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(super) struct SessionHandle {
    net: Arc<Member>,
    writers: Writers,
}

#[gen_stub_pymethods]
#[pymethods]
impl SessionHandle {
    /// Starts a node as `NetworkingHandle.new` does, and returns both views of it. It runs until
    /// the `NetworkingHandle` is closed, or every object that came from it is collected.
    #[staticmethod]
    #[pyo3(signature = (identity, namespace, listen_port, discovery_service_port, *, interfaces=None))]
    fn new(
        py: Python<'_>,
        identity: String,
        namespace: String,
        listen_port: u16,
        discovery_service_port: u16,
        interfaces: Option<Vec<String>>,
    ) -> PyResult<(SessionHandle, NetworkingHandle)> {
        let options =
            Options { identity, namespace, listen_port, discovery_service_port, interfaces };
        let (net, events) = options.start(py)?;
        let session = Self { net: net.clone(), writers: Writers::default() };
        Ok((session, NetworkingHandle::of(net, events)))
    }

    /// A publisher for one key.
    fn last_value_publisher(&self, kexpr: String) -> PyResult<LVPublisher> {
        LVPublisher::new(self.net.clone(), self.writers.clone(), kexpr).map_err(connection_error)
    }

    /// A subscriber to a key or a pattern.
    fn last_value_subscriber(&self, kexpr: &str) -> PyResult<LVSubscriber> {
        LVSubscriber::new(self.net.clone(), kexpr).map_err(connection_error)
    }

    /// A view of the last values whose keys are `prefix/NODE/NAME`.
    fn last_value_aggregator(&self, prefix: &str) -> PyResult<LVAggregator> {
        LVAggregator::new(self.net.clone(), prefix).map_err(connection_error)
    }

    /// The storage that all nodes share.
    fn storage_interface(&self) -> Storage {
        Storage(self.net.clone())
    }

    fn __repr__(&self) -> String {
        self.net.repr("SessionHandle")
    }
}
