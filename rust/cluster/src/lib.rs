//! Everything that the cluster decides: who is master, what the state is, where models go and
//! what happens when something fails.
//!
//! Nothing here does I/O, reads a clock or draws unseeded randomness. A driver feeds a
//! [`Machine`] inputs and the time and carries out the actions that it returns, so the same code
//! runs in a node and in the simulation.

pub mod placement;
pub mod reducer;
pub mod timing;

mod capacity;
mod intent;
mod machine;
mod master;
mod membership;
mod protocol;
mod replica;
mod telemetry;
mod watchdog;
mod worker;

pub use capacity::{Capacity, Wish};
pub use intent::{Intent, Stored};
pub use machine::{Action, Config, Input, Machine};
pub use membership::Departure;
pub use protocol::{Command, Message, Outcome, Refusal};
pub use replica::{EVENT_TAIL, Failure, Replica, failure};
pub use telemetry::{Telemetry, is_ongoing};
pub use worker::RunnerEvent;
