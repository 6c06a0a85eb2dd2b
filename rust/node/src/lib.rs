//! A running node: drives `exo_cluster`'s machine over `exo_net`, probes the hardware, supervises
//! runner processes and carries replies between nodes. Never touches MLX or Python.
//!
//! Each part is given the parts that it uses, and [`Node`] alone knows them all. From the bottom:
//!
//! | Modules | Job |
//! |---|---|
//! | `config`, `error`, `home`, `tasks`, `peer` | Settings, errors, tasks and peer messages |
//! | `cluster`, `warnings`, `store`, `downloads`, `revisions` | The machine, and what feeds it from disk |
//! | `catalog`, `instances`, `links`, `download_orders`, `traces`, `disk_cache` | What users manage |
//! | `model_settings` | Aliases, and the defaults of a model's requests |
//! | `runners`, `probes`, `feeds` | This node's processes, hardware and inputs |
//! | `relay`, `prefill`, `generation` | Replies, between nodes and runners |
//! | `renewal` | Idle timers, on this node and its peers |
//! | `responses` | Stored responses, on this node and its peers |
//! | `logs`, `awake` | Any node's log, and keeping a Mac from sleep |
//! | `image_store` | The pictures that this node serves as links |

pub mod pidfile;

mod awake;
mod catalog;
mod clock;
mod cluster;
mod config;
mod disk_cache;
mod download_orders;
mod downloads;
mod error;
mod estimates;
mod event_queue;
mod feeds;
mod generation;
mod home;
mod image_store;
mod instances;
mod journal;
mod link_checks;
mod links;
mod logs;
mod model_settings;
mod names;
mod node;
mod peer;
mod power;
mod prefill;
mod probes;
mod relay;
mod renewal;
mod request_memory;
mod responses;
mod revisions;
mod runners;
mod status;
mod store;
mod survey;
mod target;
mod tasks;
mod traces;
mod warnings;

pub use catalog::Catalog;
pub use config::{Folders, NodeConfig};
pub use disk_cache::{DiskCache, clear_disk_cache};
pub use download_orders::{
    DownloadOrders, ModelCopy, ModelFiles, PullProgress, Upgraded, UpgradedNode,
};
pub use error::{NodeError, Result};
pub use estimates::Estimate;
pub use generation::{Generation, Generator, SharedRequest};
pub use image_store::{ImageListing, ImageStore};
pub use instances::{Instances, PlaceRequest, Placed};
pub use links::Links;
pub use logs::{LogExcerpt, LogQuery, LogSource, Logs, NodeLog, read_log};
pub use model_settings::{NewSettings, Settings};
pub use node::{ClusterSummary, Node};
pub use power::{PowerMeter, PowerReport};
pub use request_memory::{REQUEST_COPIES, Reservation};
pub use responses::{NewResponse, Responses};
pub use status::{InstanceListing, InstanceStatus, InstanceSummary, instance_summaries};
pub use survey::{Survey, survey};
pub use traces::TraceFolder;
pub use warnings::{Warning, WarningKind};
