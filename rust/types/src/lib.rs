//! The data that the other crates exchange, in exo's JSON. Depends on nothing else of ours.

pub mod generation;
pub mod runner;
pub mod sampling;
