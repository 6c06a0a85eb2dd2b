//! What the child processes of `exo doctor --self-test` call.

use std::net::{Ipv4Addr, SocketAddrV4};

use exo_node::NodeConfig;
use exo_self_test::{SelfTest, cases};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pyfunction;
use serde_json::json;

use crate::error::Kind;
use crate::package::add_private;
use crate::runner::locate_mlx;

/// Each case's name, and whether it takes two ranks. Loads nothing.
#[gen_stub_pyfunction]
#[pyfunction]
fn _self_test_cases() -> Vec<(String, bool)> {
    cases().into_iter().map(|case| (case.name.clone(), case.needs_two_ranks())).collect()
}

/// Runs the cases with these names, and prints a line of JSON as each ends. `ring` is this
/// process's rank and the ports of both ranks on loopback.
#[gen_stub_pyfunction]
#[pyfunction]
fn _self_test(py: Python<'_>, names: Vec<String>, ring: Option<(usize, u16, u16)>) -> PyResult<()> {
    let location = locate_mlx(py)?.map_err(|remedy| Kind::Unavailable.raise(remedy))?;
    let threads = NodeConfig::from_env().ok().and_then(|it| it.threads).filter(|&it| it > 0);
    let run = || -> Result<(), exo_self_test::Error> {
        let mut self_test = SelfTest::start(&location, threads)?;
        if let Some((rank, first, second)) = ring {
            let on_loopback = |port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
            self_test.join(rank, [first, second].map(on_loopback))?;
        }
        for case in cases().iter().filter(|case| names.contains(&case.name)) {
            println!("{}", json!(self_test.run(case)));
        }
        Ok(())
    };
    py.detach(run).map_err(|cause| Kind::Unavailable.raise(cause))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_private(module, wrap_pyfunction!(_self_test_cases, module)?)?;
    add_private(module, wrap_pyfunction!(_self_test, module)?)
}
