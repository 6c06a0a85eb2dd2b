//! How wrappers wait: always without the GIL, and always open to Ctrl-C or cancellation.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3_async_runtimes::{TaskLocals, generic};
use pyo3_stub_gen::{PyStubType, TypeInfo};
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinError, JoinHandle};

use crate::error::{Error, Kind};
use crate::package::PACKAGE;
use crate::{exit, logging};

/// The runtime only moves messages; inference has its own threads.
const WORKER_THREADS: usize = 2;
/// How often a blocked call looks for Ctrl-C.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// With the id of the process that started it.
static RUNTIME: OnceLock<(Runtime, u32)> = OnceLock::new();

/// The shared tokio runtime. It starts on first use, so a process may fork until then.
pub fn tokio(py: Python<'_>) -> PyResult<&'static Runtime> {
    logging::start(py)?;
    if RUNTIME.get().is_none() {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(WORKER_THREADS).thread_name("exo").enable_all();
        let runtime = builder.build()?;
        RUNTIME.get_or_init(|| (runtime, std::process::id()));
    }
    match RUNTIME.get() {
        Some((runtime, owner)) if *owner == std::process::id() => Ok(runtime),
        _ => Err(Kind::Unavailable.raise(
            "exo_rs was in use before this process forked, and its threads did not survive; \
             fork first, or use multiprocessing's \"spawn\" method",
        )),
    }
}

/// Calls `attempt` without the GIL until it gives a value, or Ctrl-C arrives. Each attempt should
/// wait for about the time that it is given. This starts no runtime.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    mut attempt: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<T> {
    logging::start(py)?;
    loop {
        let attempt = AssertUnwindSafe(|| attempt(SIGNAL_PERIOD));
        match py.detach(|| std::panic::catch_unwind(attempt)) {
            Ok(Some(value)) => return Ok(value),
            Ok(None) => py.check_signals()?,
            Err(panic) => return Err(Error::from_panic(&*panic).into()),
        }
    }
}

/// Drives a future on this thread, without the GIL. Ctrl-C drops it.
pub fn block_on<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    let runtime = tokio(py)?;
    // A future's destructor may use the runtime too.
    let _context = runtime.enter();
    let mut future = pin!(future);
    interruptible(py, |period| {
        runtime.block_on(async { tokio::time::timeout(period, &mut future).await.ok() })
    })
}

/// Runs `work` on another thread. After Ctrl-C it runs to its end, and its result is dropped.
pub fn blocking<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let outcome = block_on(py, tokio(py)?.spawn_blocking(work))?;
    outcome.map_err(|failure| match failure.try_into_panic() {
        Ok(panic) => Error::from_panic(&*panic).into(),
        Err(failure) => Kind::Internal.raise(failure),
    })
}

/// A Python coroutine that runs `future` on the runtime once it is awaited. Cancelling it drops
/// the future. The result, or the error, is converted only once the GIL is held.
pub fn awaitable<'py, T, E>(
    py: Python<'py>,
    future: impl Future<Output = Result<T, E>> + Send + 'static,
) -> PyResult<Bound<'py, PyAny>>
where
    T: for<'any> IntoPyObject<'any> + Send + 'static,
    E: Into<PyErr> + Send + 'static,
{
    static DRIVE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    tokio(py)?;
    let future = AssertUnwindSafe(future).catch_unwind().map(|outcome| {
        Outcome(Box::new(|py| match outcome {
            Ok(result) => result.map_err(Into::into)?.into_py_any(py),
            Err(panic) => Err(Error::from_panic(&*panic).into()),
        }))
    });
    let call = Call(Arc::new(Mutex::new(Some(future.boxed()))));
    DRIVE.import(py, "exo_rs._coroutine", "drive")?.call1((call,))
}

/// An [`awaitable`] whose type stub says that it gives a `T`.
pub struct Coroutine<'py, T>(Bound<'py, PyAny>, PhantomData<T>);

impl<'py, T> Coroutine<'py, T> {
    pub fn new<V, E>(
        py: Python<'py>,
        future: impl Future<Output = Result<V, E>> + Send + 'static,
    ) -> PyResult<Self>
    where
        V: for<'any> IntoPyObject<'any> + Send + 'static,
        E: Into<PyErr> + Send + 'static,
    {
        Ok(Self(awaitable(py, future)?, PhantomData))
    }
}

impl<'py, T> IntoPyObject<'py> for Coroutine<'py, T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = Infallible;

    fn into_pyobject(self, _: Python<'py>) -> Result<Self::Output, Infallible> {
        Ok(self.0)
    }
}

impl<T: PyStubType> PyStubType for Coroutine<'_, T> {
    fn type_output() -> TypeInfo {
        let mut info = T::type_output();
        let result = info.qualified_for_module(PACKAGE);
        info.import.insert("typing".into());
        let name = format!("typing.Coroutine[typing.Any, typing.Any, {result}]");
        TypeInfo { import: info.import, ..TypeInfo::unqualified(&name) }
    }
}

type Convert = dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send;

struct Outcome(Box<Convert>);

impl<'py> IntoPyObject<'py> for Outcome {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok((self.0)(py)?.into_bound(py))
    }
}

/// A future that `exo_rs._coroutine.drive` starts and, however that ends, abandons.
#[pyclass(frozen, module = "exo_rs._native")]
struct Call(Arc<Mutex<Option<futures::future::BoxFuture<'static, Outcome>>>>);

#[pymethods]
impl Call {
    fn start<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let slot = Arc::clone(&self.0);
        let future = std::future::poll_fn(move |context| match slot.lock().as_mut() {
            Some(future) => future.poll_unpin(context).map(Ok),
            None => std::task::Poll::Pending,
        });
        let locals = TaskLocals::with_running_loop(py)?;
        generic::future_into_py_with_locals::<Bridge, _, _>(py, locals, future)
    }

    /// Drops the future now, so that what it holds is free for the caller's next call.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        let _context = tokio(py)?.enter();
        // If a poll is stuck, the future is dropped when that poll returns.
        py.detach(|| drop(self.0.try_lock_for(SIGNAL_PERIOD).and_then(|mut slot| slot.take())));
        Ok(())
    }
}

/// Our runtime as pyo3-async-runtimes sees it. That crate takes the GIL only in `spawn_blocking`,
/// which here stops doing so once the interpreter begins to exit.
struct Bridge;

impl Bridge {
    fn runtime() -> &'static Runtime {
        &RUNTIME.get().expect("`awaitable` has started the runtime").0
    }
}

impl generic::Runtime for Bridge {
    type JoinError = JoinError;
    type JoinHandle = JoinHandle<()>;

    fn spawn<F: Future<Output = ()> + Send + 'static>(future: F) -> Self::JoinHandle {
        Self::runtime().spawn(future)
    }

    fn spawn_blocking<F: FnOnce() + Send + 'static>(work: F) -> Self::JoinHandle {
        Self::runtime().spawn_blocking(|| exit::unless_exiting(work))
    }
}

/// Our futures never call back into Python, so they need no task-local event loop.
impl generic::ContextExt for Bridge {
    fn scope<F, R>(_: TaskLocals, future: F) -> Pin<Box<dyn Future<Output = R> + Send>>
    where
        F: Future<Output = R> + Send + 'static,
    {
        Box::pin(future)
    }

    fn get_task_locals() -> Option<TaskLocals> {
        None
    }
}
