//! A running node: drives `exo_cluster`'s machine over `exo_net`, probes the hardware, supervises
//! runner processes and carries replies between nodes. Never touches MLX or Python.

pub mod pidfile;

mod config;
mod downloads;
mod driver;
mod error;
mod estimates;
mod feeds;
mod generation;
mod home;
mod instances;
mod journal;
mod models;
mod node;
mod prefill;
mod probes;
mod relay;
mod runners;
mod store;
mod survey;
mod traces;
mod transfers;
mod warnings;

pub use config::{Folders, NodeConfig};
pub use error::{NodeError, Result};
pub use estimates::Estimate;
pub use generation::Generation;
pub use instances::{PlaceRequest, Placed};
pub use node::{ClusterSummary, Node};
pub use survey::{Survey, survey};

const NO_BACKEND: &str =
    "MLX is not installed, so this node cannot run models; `uv sync --extra mlx` installs it";
