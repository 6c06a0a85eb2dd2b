//! The `recv` methods. A runtime thread only waits; the item is taken on the event loop, by
//! `exo_rs._receive.receive`, so a call that is cancelled at the last moment loses nothing.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::BoxFuture;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3_stub_gen::{PyStubType, TypeInfo};

use crate::runtime::{Coroutine, awaitable};

pub(super) trait Items: Send + Sync + 'static {
    /// What `recv` returns, or nothing if it must wait.
    fn take(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>>;

    /// Ends when `take` is worth trying again.
    fn ready(&self) -> BoxFuture<'_, ()>;
}

#[derive(Clone)]
#[pyclass(frozen, module = "exo_rs._native")]
pub(super) struct Receiver {
    items: Arc<dyn Items>,
    is_busy: Arc<AtomicBool>,
}

impl Receiver {
    pub fn new(items: impl Items) -> Self {
        Self { items: Arc::new(items), is_busy: Arc::default() }
    }

    pub fn recv<'py, T>(&self, py: Python<'py>) -> PyResult<Receiving<'py, T>> {
        static RECEIVE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let receive = RECEIVE.import(py, "exo_rs._receive", "receive")?;
        receive.call1((self.clone(),)).map(|call| Receiving(call, PhantomData))
    }
}

#[pymethods]
impl Receiver {
    fn claim(&self) -> PyResult<()> {
        if self.is_busy.swap(true, Ordering::Acquire) {
            return Err(PyRuntimeError::new_err("recv() is already being awaited"));
        }
        Ok(())
    }

    fn release(&self) {
        self.is_busy.store(false, Ordering::Release);
    }

    /// In a tuple, since an item may be `None`.
    fn take(&self, py: Python<'_>) -> PyResult<Option<(Py<PyAny>,)>> {
        Ok(self.items.take(py)?.map(|item| (item,)))
    }

    fn ready<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let items = self.items.clone();
        awaitable(py, async move {
            items.ready().await;
            PyResult::Ok(true)
        })
    }
}

/// A coroutine whose type stub says that it gives a `T`.
pub(super) struct Receiving<'py, T>(Bound<'py, PyAny>, PhantomData<T>);

impl<'py, T> IntoPyObject<'py> for Receiving<'py, T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = Infallible;

    fn into_pyobject(self, _: Python<'py>) -> Result<Self::Output, Infallible> {
        Ok(self.0)
    }
}

impl<T: PyStubType> PyStubType for Receiving<'_, T> {
    fn type_output() -> TypeInfo {
        Coroutine::<T>::type_output()
    }
}

/// Tells the reader that it fell too far behind, rather than leaving a silent gap.
pub(super) fn check_lost(lost: u64) -> PyResult<()> {
    if lost == 0 {
        return Ok(());
    }
    let text = format!("{lost} items were dropped because too many were unread; the rest remain");
    Err(PyRuntimeError::new_err(text))
}
