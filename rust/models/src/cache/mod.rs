//! A sequence's cache. The caller owns it, and lends it to the model for each step.

mod kv;
mod records;
mod registry;
mod span;
mod state;
mod step;
mod transfer;

pub(crate) use exo_checkpoint::REWIND_TOKENS;
pub use exo_checkpoint::{CacheCosts, MAX_PREFILL_CHUNK, MAX_UNSETTLED_TOKENS};
pub(crate) use kv::{
    ArrayKv, Batcher, Group, Keys, ListKey, ListShape, Rows, SharedPool, SharedTopK, index_array,
};
pub use records::{RECORDS_VERSION, records_are_finite};
pub(crate) use records::{RecordReader, RecordWriter};
pub(crate) use registry::CacheRegistry;
pub use span::{CachePart, CacheSpan};
pub use state::Cache;
pub(crate) use state::{State, StateKey};
pub(crate) use step::Segment;
pub use step::Step;
pub(crate) use transfer::{CacheCodec, CacheCodecs};
