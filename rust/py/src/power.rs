//! `exo_rs.PowerMeter`: the energy that a cluster uses during a request.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};

use crate::json::Json;

/// Integrates each node's power, before a reply's first token and after it. From `Node.power_meter`.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(crate) struct PowerMeter(pub Mutex<exo_node::PowerMeter>);

#[gen_stub_pymethods]
#[pymethods]
impl PowerMeter {
    /// Takes a sample if one is due. Call it at least once a second.
    fn tick(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().tick());
    }

    /// Ends the prefill, unless it has ended already.
    fn mark_first_token(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().mark_first_token());
    }

    /// Seconds, joules and watts so far, as `power_usage` in `/bench/chat/completions`.
    fn report(&self, py: Python<'_>) -> Json<exo_node::PowerReport> {
        py.detach(|| Json(self.0.lock().report()))
    }

    fn __repr__(&self) -> &'static str {
        "<exo_rs.PowerMeter: call report()>"
    }
}
