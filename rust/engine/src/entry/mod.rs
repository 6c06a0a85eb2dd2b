//! The two ways into the engine. Nothing else in the crate imports from here.

mod local;
mod runner;
mod start;

pub use self::local::{Generation, LocalEngine};
pub use self::runner::run_runner;
