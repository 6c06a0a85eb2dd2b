//! How much memory a rank has for caches, and how much the process uses.

use exo_models::{Backend, MAX_PREFILL_CHUNK, ModelInfo};

use crate::protocol::Capacity;

/// Prompt tokens in a step. A CPU gains nothing past a few hundred.
pub(crate) const CPU_PREFILL_CHUNK: usize = 256;
/// A GPU needs many to be busy, and gets the larger number where their scratch is a small part of
/// its memory.
const SMALL_GPU_PREFILL_CHUNK: usize = 512;
const LARGE_GPU_PREFILL_CHUNK: usize = MAX_PREFILL_CHUNK;
/// Activations alive at once during a step, in multiples of the hidden state.
const SCRATCH_STATES: u64 = 32;
/// The share of free memory taken when the node gives no budget.
const SHARE_OF_FREE: f64 = 0.8;

/// To be called once the weights are loaded. `budget` covers them too, and `other_weight_bytes` are
/// those of a vision tower.
pub(crate) fn capacity(
    info: &ModelInfo,
    other_weight_bytes: u64,
    backend: &Backend,
    budget: Option<u64>,
) -> Capacity {
    let spare = match budget {
        Some(budget) => budget.saturating_sub(info.weight_bytes + other_weight_bytes),
        None => (free_bytes(backend) as f64 * SHARE_OF_FREE) as u64,
    };
    let value_bytes = if backend.is_gpu() { 2 } else { 4 };
    let scratch = |chunk: usize| (chunk * info.hidden_size * value_bytes) as u64 * SCRATCH_STATES;
    let prefill_chunk = if !backend.is_gpu() {
        CPU_PREFILL_CHUNK
    } else if scratch(LARGE_GPU_PREFILL_CHUNK) <= spare / 4 {
        LARGE_GPU_PREFILL_CHUNK
    } else {
        SMALL_GPU_PREFILL_CHUNK
    };
    Capacity {
        costs: info.cache.clone(),
        bytes: spare.saturating_sub(scratch(prefill_chunk)),
        prefill_chunk,
        compiles_shapes: backend.device().compiles_shapes(),
    }
}

fn free_bytes(backend: &Backend) -> u64 {
    let of_host = || exo_host::memory::usage().ram_available.in_bytes;
    backend.device().free_bytes().unwrap_or_else(of_host)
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
