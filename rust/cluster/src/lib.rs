//! Everything that the cluster decides: who is master, what the state is, where models go and
//! what happens when something fails.
//!
//! Nothing here does I/O, reads a clock or draws unseeded randomness. A driver feeds a
//! [`Machine`] inputs and the time and carries out the actions that it returns, so the same code
//! runs in a node and in the simulation.
//!
//! Every node elects the master from the beacons that it hears (`membership`) and reports what it
//! runs (`worker`). The master turns reports and stored [`Intent`]s into a log of changes
//! (`master`), which each node folds into its [`Replica`] ([`reducer`]).

pub mod placement;
pub mod reducer;
pub mod timing;

mod action;
mod capacity;
mod files;
mod handover;
mod history;
mod intent;
mod lease;
mod machine;
mod master;
mod membership;
mod protocol;
mod replica;
mod roster;
mod telemetry;
mod watchdog;
mod worker;

pub use action::Action;
pub use capacity::{Capacity, PlacementGoal};
pub use files::{FileSource, NodeAccess};
pub use handover::Handover;
pub use history::{HISTORY_LENGTH, History, HistoryEntry, HistoryKind, HistoryLevel};
pub use intent::{Intent, StoredState};
pub use lease::Lease;
pub use machine::{Config, Input, Machine};
pub use membership::Departure;
pub use protocol::{Change, Command, Introduction, Message, Outcome, Refusal};
pub use replica::{EVENT_TAIL, Failure, Replica, failure};
pub use telemetry::{Telemetry, is_ongoing};
pub use worker::RunnerEvent;
