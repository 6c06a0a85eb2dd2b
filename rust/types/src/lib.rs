//! The data that the other crates exchange, in exo's JSON. Depends on nothing else of ours.
//!
//! Plain `serde_json` reads and writes these types in snake_case, the form of `/events`, card
//! files and peer messages. [`json`] writes camelCase and reads either style.

pub mod generation;
pub mod json;
pub mod prefill;
pub mod runner;
pub mod sampling;
pub mod settings;
pub mod switch;
pub mod trace;

mod card;
mod command;
mod download;
mod event;
mod ids;
mod instance;
mod keep_alive;
mod link;
mod names;
mod node;
mod profile;
mod state;
mod task;
mod topology;
mod units;

pub use card::*;
pub use command::*;
pub use download::*;
pub use event::*;
pub use ids::*;
pub use instance::*;
pub use keep_alive::*;
pub use link::*;
pub use names::*;
pub use node::*;
pub use profile::*;
pub use state::*;
pub use task::*;
pub use topology::*;
pub use units::*;
