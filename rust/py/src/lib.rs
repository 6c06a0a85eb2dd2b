//! `exo_rs._native`: thin Python wrappers over the other crates. The only user of PyO3, and the
//! home of no logic.
//!
//! Wrappers fail through [`error`], wait through [`runtime`], which releases the GIL, and pass
//! structured data through [`json`]. Classes declare `module = "exo_rs"`, which re-exports them.

// pyo3-stub-gen's macros name an operating system that stable Rust does not know yet.
#![allow(unexpected_cfgs)]

mod download;
pub mod error;
mod exit;
mod floats;
mod generation;
mod image;
pub mod json;
mod logging;
mod model;
mod net;
mod node;
mod package;
mod pickle;
mod pidfile;
mod plan;
mod pooling;
mod power;
mod reply;
mod request;
mod runner;
pub mod runtime;
mod self_test;
mod server;
mod state;
mod survey;
mod synthetic;
mod tokenizer;
mod wakeups;

use pyo3::prelude::*;
use pyo3_stub_gen::{StubGenConfig, StubInfo};

use crate::package::{PACKAGE, add_private};

/// What the generator cannot see. Signatures name the typed dicts as `types.NAME`.
const STUB_ADDITIONS: &str = "from exo_rs import types

__version__: builtins.str

Piece = Token
__all__ += [\"Piece\"]

";

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    logging::install();
    module
        .py()
        .import("atexit")?
        .call_method1("register", (wrap_pyfunction!(on_exit, module)?,))?;
    error::register(module)?;
    download::register(module)?;
    net::register(module)?;
    pidfile::register(module)?;
    image::register(module)?;
    model::register(module)?;
    reply::register(module)?;
    runner::register(module)?;
    node::register(module)?;
    server::register(module)?;
    state::register(module)?;
    plan::register(module)?;
    self_test::register(module)?;
    survey::register(module)?;
    tokenizer::register(module)?;
    module.setattr("__version__", env!("CARGO_PKG_VERSION"))?;
    add_private(module, wrap_pyfunction!(_stub, module)?)?;
    Ok(())
}

#[pyfunction]
fn on_exit(py: Python<'_>) {
    exit::begin(py);
    logging::flush(py);
}

/// The text of this module's type stub.
#[pyfunction]
fn _stub() -> PyResult<String> {
    let info =
        StubInfo::from_project_root(PACKAGE.into(), ".".into(), false, StubGenConfig::default())
            .map_err(|cause| error::Kind::Internal.raise(cause))?;
    let generated: String =
        info.modules.values().map(|module| module.format_with_config(false)).collect();
    Ok(format!("{generated}{STUB_ADDITIONS}{}", error::stub()))
}
