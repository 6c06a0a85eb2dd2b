//! What exo's own HTTP server needs besides `Node`, to take large requests without holding up its
//! event loop. `exo_rs` exports none of it.

use std::sync::Arc;

use exo_node::{REQUEST_COPIES, SharedRequest};
use exo_types::generation::GenerationEvent;
use exo_types::generation::body::{self, BodyFault, BodyLimits};
use futures::stream::{BoxStream, SelectAll, StreamExt};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pyfunction, gen_stub_pymethods};

use crate::error::{Error, Kind};
use crate::generation::events_of;
use crate::json::{Json, to_python, to_value};
use crate::node::Node;
use crate::package::add_private;
use crate::runtime::{self, Coroutine};
use crate::wakeups::Wakeups;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    module.setattr("_Reservation", py.get_type::<Reservation>())?;
    module.setattr("_Request", py.get_type::<Request>())?;
    module.setattr("_Choices", py.get_type::<Choices>())?;
    add_private(module, wrap_pyfunction!(_count_values, module)?)?;
    add_private(module, wrap_pyfunction!(_return_freed_memory, module)?)?;
    add_private(module, wrap_pyfunction!(_read_json, module)?)?;
    add_private(module, wrap_pyfunction!(_write_json, module)?)
}

/// Has this process give large blocks back to the system as it frees them. Otherwise glibc keeps
/// them in an arena for each thread, and the process grows to several times what its requests hold.
#[gen_stub_pyfunction]
#[pyfunction]
fn _return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes no pointers, and only sets thresholds, under the main arena's lock.
    unsafe {
        // Unless they are set, glibc raises these two to 32 and 64 MiB.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 4);
    }
}

/// The number of values in a JSON text. Raises `InvalidRequestError` past one of the `limits`, with
/// a message that starts with `what`, and a plain `ValueError` for text that is not JSON.
#[gen_stub_pyfunction]
#[pyfunction]
fn _count_values(
    what: &str,
    text: &Bound<'_, PyBytes>,
    limits: Json<BodyLimits>,
) -> PyResult<usize> {
    let bytes = text.as_bytes();
    match text.py().detach(|| body::count_values(bytes, limits.0)) {
        Ok(count) => Ok(count),
        Err(BodyFault::Syntax(cause)) => Err(PyValueError::new_err(cause)),
        Err(fault) => Err(Kind::InvalidRequest.raise(format!("{what} {fault}"))),
    }
}

/// The value of a text that `_count_values` has passed. Other threads can run meanwhile.
#[gen_stub_pyfunction]
#[pyfunction]
fn _read_json<'py>(text: &Bound<'py, PyBytes>) -> PyResult<Bound<'py, PyAny>> {
    let (py, bytes) = (text.py(), text.as_bytes());
    let value = py.detach(|| body::parse(bytes));
    to_python(py, value.map_err(|fault| Kind::InvalidRequest.raise(fault))?)
}

/// A value as JSON text. Other threads can run meanwhile.
#[gen_stub_pyfunction]
#[pyfunction]
fn _write_json<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let py = value.py();
    let value = to_value(value)?;
    let text = py.detach(move || value.to_string());
    Ok(PyBytes::new(py, text.as_bytes()))
}

/// A part of the node's budget for requests, at first empty. Any thread may use it.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs", name = "_Reservation")]
struct Reservation(Arc<exo_node::Reservation>);

#[gen_stub_pymethods]
#[pymethods]
impl Reservation {
    #[new]
    fn new(node: &Node) -> Self {
        Self(Arc::new(node.0.generator().reservation()))
    }

    /// A part of the budget for replies instead.
    #[staticmethod]
    fn for_reply(node: &Node) -> Self {
        Self(Arc::new(node.0.generator().reply_reservation()))
    }

    /// In bytes.
    #[getter]
    fn size(&self) -> usize {
        self.0.bytes()
    }

    /// Raises `OverloadedError` if there is no room now, and `InvalidRequestError` if there never
    /// can be.
    fn resize(&self, size: usize) -> PyResult<()> {
        Ok(self.0.resize(size).map_err(Error::from)?)
    }

    /// As `resize`, but waits for room.
    fn resize_when_free<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Coroutine<'py, ()>> {
        let reservation = Arc::clone(&self.0);
        Coroutine::new(
            py,
            async move { reservation.resize_when_free(size).await.map_err(Error::from) },
        )
    }

    /// Gives all of it back.
    fn close(&self) -> PyResult<()> {
        self.resize(0)
    }
}

/// A request that has left Python, so that using it takes no time. It can be used once.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs", name = "_Request")]
struct Request {
    /// The memory that each of its choices holds until it ends, in bytes.
    #[pyo3(get)]
    cost: usize,
    /// Taken on use, so that it is never freed on the event loop's thread.
    request: Mutex<Option<SharedRequest>>,
}

impl Request {
    fn take(&self) -> PyResult<SharedRequest> {
        self.request.lock().take().ok_or_else(|| Kind::Internal.raise("a request was used twice"))
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl Request {
    #[new]
    fn new(
        #[gen_stub(override_type(type_repr = "types.Request"))] request: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let value = to_value(request)?;
        let request = request.py().detach(|| serde_json::from_value(value).map(SharedRequest::new));
        let request = request.map_err(|cause| Kind::InvalidRequest.raise(cause))?;
        Ok(Self { cost: REQUEST_COPIES * request.bytes(), request: Mutex::new(Some(request)) })
    }

    /// As `Node.count_tokens`.
    fn count_tokens<'py>(&self, py: Python<'py>, node: &Node) -> PyResult<Coroutine<'py, u32>> {
        let (node, request) = (node.0.clone(), self.take()?);
        Coroutine::new(py, async move {
            node.generator().count_tokens(request).await.map_err(Error::from)
        })
    }
}

/// `n` replies to each of several requests, behind one descriptor. The first has `command_id`, and
/// the others add their index to it.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs", name = "_Choices")]
struct Choices {
    events: Mutex<SelectAll<BoxStream<'static, (usize, GenerationEvent)>>>,
    wakeups: Wakeups,
}

#[gen_stub_pymethods]
#[pymethods]
impl Choices {
    #[new]
    fn new(
        py: Python<'_>,
        node: &Node,
        requests: Vec<PyRef<'_, Request>>,
        command_id: &str,
        n: u32,
    ) -> PyResult<Self> {
        let wakeups = Wakeups::new().map_err(|cause| {
            Kind::Overloaded.raise(format!("this node cannot open another socket: {cause}"))
        })?;
        let _context = runtime::tokio(py)?.enter();
        let mut events = SelectAll::new();
        for request in requests {
            let copies = std::iter::repeat_n(request.take()?, n as usize);
            for (choice, request) in (0..).zip(copies) {
                let index = events.len();
                let id = match index {
                    0 => command_id.to_owned(),
                    _ => format!("{command_id}-{index}"),
                };
                let reply = node.0.generator().generate(id.into(), request, choice);
                events.push(events_of(reply).map(move |event| (index, event)).boxed());
            }
        }
        Ok(Self { events: Mutex::new(events), wakeups })
    }

    /// Up to `limit` of the events that have arrived, each with the index of its reply.
    #[gen_stub(override_return_type(type_repr = "list[tuple[int, types.Event | types.Failed]]"))]
    fn poll(&self, py: Python<'_>, limit: usize) -> PyResult<Vec<(usize, Json<GenerationEvent>)>> {
        let _context = runtime::tokio(py)?.enter();
        let events = self.wakeups.take_ready(&mut *self.events.lock(), limit);
        Ok(events.into_iter().map(|(index, event)| (index, Json(event))).collect())
    }

    /// A descriptor that is readable when `poll` may have more.
    fn fileno(&self) -> i32 {
        self.wakeups.descriptor()
    }

    /// Cancels the replies that are still running.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let _context = runtime::tokio(py)?.enter();
        self.events.lock().clear();
        Ok(())
    }
}
