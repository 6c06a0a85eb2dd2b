//! Recognises checkpoints that would give wrong answers, or none, without reading a weight.
//!
//! Published checkpoints carry much that nothing needs, so each rule names what is known to
//! matter, or else spares what is known not to. The loader has the last word on tensors: it
//! refuses those that it leaves unread.

mod adapters;
mod formats;
mod jobs;
mod keys;
mod layers;
mod spare;
mod wrappers;

use std::path::Path;

use serde_json::Value;

pub use self::adapters::unmerged;
pub use self::formats::{FOREIGN_FORMATS, TensorTypes, check_formats};
pub use self::jobs::check_job;
pub(crate) use self::keys::check_keys;
pub use self::layers::{LayerTensor, check_nothing_lacks, check_nothing_strays};
pub use self::spare::is_spare;
pub(crate) use self::wrappers::check_wrapper;
use crate::adapter::adapter_file;
use crate::error::CheckpointError;
use crate::missing::names_in;

/// [`check_job`] for a folder, which must not have an adapter that cannot be read.
pub fn check_purpose(dir: &Path, config: &Value) -> Result<(), CheckpointError> {
    let names = names_in(dir);
    let names = || names.iter().map(String::as_str);
    adapter_file(names())
        .map_err(|reason| unmerged(&reason))
        .and_then(|_| check_job(config, names()))
        .map_err(CheckpointError::unsupported(dir))
}
