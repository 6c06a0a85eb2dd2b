//! A sequence's cache. The caller owns it, and lends it to the model for each step.

mod registry;
mod state;
mod step;
mod transfer;

pub(crate) use exo_checkpoint::REWIND_TOKENS;
pub use exo_checkpoint::{CacheCosts, MAX_PREFILL_CHUNK};
pub(crate) use registry::CacheRegistry;
pub use state::Cache;
pub(crate) use state::{State, StateKey};
pub(crate) use step::Segment;
pub use step::Step;
pub use transfer::CacheSpan;
pub(crate) use transfer::{CacheCodec, CacheCodecs, RecordReader, RecordWriter};
