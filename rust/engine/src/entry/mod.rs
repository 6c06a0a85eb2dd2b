//! The two ways into the engine. Nothing else in the crate imports from here.

mod local;
mod probing;
mod runner;
mod start;

pub use self::local::{Generation, LocalEngine};
pub use self::probing::Probing;
pub use self::runner::run_runner;
