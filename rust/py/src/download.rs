//! Blocking calls to the Hub, and the folders that it downloads to.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};

use exo_hub::{Dirs, DownloadProgress, HubConfig, HubError};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pyfunction;

use crate::error::Kind;
use crate::package::add_private;
use crate::runtime::interruptible;

/// Ctrl-C stops the download, and keeps what has arrived.
pub(crate) fn download<T: Send + 'static>(
    py: Python<'_>,
    run: impl FnOnce(&dyn Fn(&DownloadProgress) -> ControlFlow<()>) -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = mpsc::channel();
    let wanted = Arc::new(());
    let still_wanted = Arc::downgrade(&wanted);
    std::thread::Builder::new().spawn(move || {
        let go_on = |_: &DownloadProgress| {
            still_wanted.upgrade().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()))
        };
        sender.send(run(&go_on))
    })?;
    let outcome = interruptible(py, move |period| match outcome.recv_timeout(period) {
        Err(RecvTimeoutError::Timeout) => None,
        outcome => Some(outcome),
    })?;
    outcome.map_err(|_| Kind::Internal.raise("the download's thread panicked"))
}

pub(crate) fn hub_error(cause: HubError) -> PyErr {
    match cause.kind() {
        exo_hub::ErrorKind::Invalid => Kind::InvalidRequest.raise(cause),
        exo_hub::ErrorKind::NotFound => Kind::ModelNotFound.raise(cause),
        _ => Kind::Unavailable.raise(cause),
    }
}

/// The models folders that the environment names, in search order.
#[gen_stub_pyfunction]
#[pyfunction]
fn _models_folders() -> Vec<PathBuf> {
    let config = HubConfig::from_env(&Dirs::from_env().data, true);
    config.folders.roots().map(Path::to_owned).collect()
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_private(module, wrap_pyfunction!(_models_folders, module)?)
}
