//! Keeps our threads away from an interpreter that is shutting down, which would kill or hang
//! them wherever they stood.

use std::time::Duration;

use parking_lot::RwLock;
use pyo3::prelude::*;

/// How long exit waits for threads that are already running Python code.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

static RUNNING: RwLock<bool> = RwLock::new(true);

/// Runs `work`, which may take the GIL, unless the interpreter is exiting.
pub fn unless_exiting(work: impl FnOnce()) {
    let running = RUNNING.read();
    if *running {
        work();
    }
}

/// From here on, `unless_exiting` runs nothing.
pub fn begin(py: Python<'_>) {
    py.detach(|| {
        if let Some(mut running) = RUNNING.try_write_for(DRAIN_DEADLINE) {
            *running = false;
        }
    });
}
