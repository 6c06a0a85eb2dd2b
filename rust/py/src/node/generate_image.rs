//! One call of `Node.generate_image`. `exo_rs._coroutine.picture` drives it, so that the caller's
//! callbacks run on the event loop.

use std::sync::Arc;

use exo_node::SharedRequest;
use exo_types::generation::{GenerationEvent, GenerationRequest};
use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::Kind;
use crate::generation::events_of;
use crate::image::{Collector, Image};
use crate::runtime::{self, awaitable};

#[pyclass(frozen, module = "exo_rs._native")]
struct ImageCall {
    events: Arc<Mutex<BoxStream<'static, GenerationEvent>>>,
    collector: Mutex<Collector>,
}

/// On its way from `next` to `take`.
#[pyclass(frozen, module = "exo_rs._native")]
struct ImageEvent(Mutex<Option<GenerationEvent>>);

/// The coroutine. Nothing is asked of the node until it is awaited.
pub(super) fn picture<'py>(
    py: Python<'py>,
    node: &exo_node::Node,
    request: GenerationRequest,
    collector: Collector,
) -> PyResult<Bound<'py, PyAny>> {
    let generator = Arc::clone(node.generator());
    let start = async move {
        let id = uuid::Uuid::new_v4().to_string();
        events_of(generator.generate(id.into(), SharedRequest::new(request), 0))
    };
    let events = Arc::new(Mutex::new(stream::once(start).flatten().boxed()));
    let call = ImageCall { events, collector: Mutex::new(collector) };
    py.import("exo_rs._coroutine")?.call_method1("picture", (call,))
}

#[pymethods]
impl ImageCall {
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let events = Arc::clone(&self.events);
        awaitable(py, async move {
            let next = std::future::poll_fn(|context| events.lock().poll_next_unpin(context)).await;
            Ok::<_, PyErr>(ImageEvent(Mutex::new(next)))
        })
    }

    fn take(&self, py: Python<'_>, event: &ImageEvent) -> PyResult<Option<Image>> {
        let event = event.0.lock().take();
        let event = event.ok_or_else(|| Kind::Internal.raise("the reply ended without a word"))?;
        self.collector.lock().take(py, event)
    }

    /// Cancels the request, if it is still running.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let _context = runtime::tokio(py)?.enter();
        py.detach(|| *self.events.lock() = stream::empty().boxed());
        Ok(())
    }
}
