//! How much memory a rank has for caches, and how much the process uses.

use exo_models::{Backend, CacheCosts, ModelInfo};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Prompt tokens in a step. A CPU gains nothing past a few hundred. A GPU needs many to be busy,
/// and gets the larger number where their scratch is a small part of its memory.
pub(crate) const CPU_CHUNK: usize = 256;
const GPU_CHUNKS: [usize; 2] = [512, 2048];
/// Activations alive at once during a step, in multiples of the hidden state.
const SCRATCH_STATES: u64 = 32;
/// The share of free memory taken when the node gives no budget.
const SHARE_OF_FREE: f64 = 0.8;

/// A context shorter than this would serve nobody.
const LEAST_CONTEXT: usize = 256;

/// What one rank can hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Capacity {
    pub(crate) costs: CacheCosts,
    /// For caches alone.
    pub(crate) bytes: u64,
    /// The most prompt tokens in a step.
    pub(crate) chunk: usize,
    /// See [`exo_models::Device::compiles_shapes`].
    #[serde(default)]
    pub(crate) compiles_shapes: bool,
}

impl Capacity {
    /// To be called once the weights are loaded.
    pub(crate) fn new(info: &ModelInfo, backend: &Backend, budget: Option<u64>) -> Self {
        let spare = match budget {
            Some(budget) => budget.saturating_sub(info.weight_bytes),
            None => {
                let of_host = || exo_host::memory::usage().ram_available.in_bytes;
                let free = backend.device().free_bytes().unwrap_or_else(of_host);
                (free as f64 * SHARE_OF_FREE) as u64
            }
        };
        let value_bytes = if backend.is_gpu() { 2 } else { 4 };
        let scratch =
            |chunk: usize| (chunk * info.hidden_size * value_bytes) as u64 * SCRATCH_STATES;
        let chunk = match backend.is_gpu() {
            true => GPU_CHUNKS[usize::from(scratch(GPU_CHUNKS[1]) <= spare / 4)],
            false => CPU_CHUNK,
        };
        Self {
            costs: info.cache.clone(),
            bytes: spare.saturating_sub(scratch(chunk)),
            chunk,
            compiles_shapes: backend.device().compiles_shapes(),
        }
    }
}

/// The longest sequence that `fits`, up to `wanted`.
pub(crate) fn longest(wanted: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut fitting, mut too_long) = (0, wanted + 1);
    while too_long - fitting > 1 {
        let middle = fitting.midpoint(too_long);
        *if fits(middle) { &mut fitting } else { &mut too_long } = middle;
    }
    fitting
}

/// Refuses a context that memory has made useless.
pub(crate) fn usable(context: usize, wanted: usize) -> Result<usize> {
    if context < wanted.min(LEAST_CONTEXT) {
        return Err(Error::Memory(format!(
            "the weights fit in memory, but leave room for a context of only {context} tokens"
        )));
    }
    Ok(context)
}

/// The larger of the process's own peak and MLX's, since a GPU's memory may not count as resident.
pub(crate) fn peak_bytes() -> u64 {
    // SAFETY: all zeros is a valid `rusage`, and the call only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &raw mut usage);
        usage
    };
    let unit = if cfg!(target_os = "macos") { 1 } else { 1024 };
    (usage.ru_maxrss as u64 * unit).max(mlx_rs::memory::peak_memory().unwrap_or(0) as u64)
}
