//! How a rank divides its memory budget, and how much the process uses.

use exo_models::{Backend, CacheCosts, Device, MAX_PREFILL_CHUNK, ModelInfo};
use exo_types::runner::PROCESS_BYTES;
use mlx_rs::memory;

use super::load::LoadSpec;
use crate::error::Result;
use crate::protocol::{Capacity, MIN_CONTEXT_LENGTH};

/// Prompt tokens in a step. A CPU gains nothing past a few hundred.
pub(crate) const CPU_PREFILL_CHUNK: usize = 256;
/// A GPU needs many to be busy, and gets the larger number where their scratch is a small part of
/// its memory.
const SMALL_GPU_PREFILL_CHUNK: usize = 512;
const LARGE_GPU_PREFILL_CHUNK: usize = MAX_PREFILL_CHUNK;
/// Activations alive at once during a step, in multiples of the hidden state.
const SCRATCH_STATES: u64 = 32;
/// The same for an encoder, in bytes for each value of its hidden state, as placement counts it.
const ENCODER_SCRATCH_BYTES: u64 = 64;
/// The share of free memory taken when no budget is given.
const SHARE_OF_FREE: f64 = 0.8;
/// Of the memory past the shortest context, MLX's freed buffers may take one part in this many,
const BUFFER_CACHE_DIVISOR: u64 = 16;
/// and the features of recent images one part in this many, up to so many bytes.
const FEATURE_CACHE_DIVISOR: u64 = 8;
const MAX_FEATURE_CACHE_BYTES: u64 = 256 << 20;
/// The part of a runner's allowance that it may have used by the end of the load. The rest is for
/// reading requests.
const LOADED_PROCESS_BYTES: u64 = PROCESS_BYTES / 2;

/// What a rank has loaded, and so what it can do with any budget.
pub(crate) struct MemoryPlan {
    /// Covers the weights too.
    pub(crate) budget: u64,
    /// The model's and the tower's weights, and what the process takes past its allowance.
    fixed_bytes: u64,
    model: ModelInfo,
    pub(crate) draft_model: Option<ModelInfo>,
    has_tower: bool,
    device: Device,
    /// Otherwise the process, and MLX in it, are the caller's.
    is_runner: bool,
}

pub(crate) struct Allocation {
    pub(crate) capacity: Capacity,
    pub(crate) feature_cache_bytes: u64,
    buffer_cache_bytes: u64,
}

impl MemoryPlan {
    /// To be called once the model, any tower and the tokenizer are loaded.
    pub(crate) fn new(spec: &LoadSpec<'_>, model: &ModelInfo, tower_bytes: Option<u64>) -> Self {
        let device = spec.backend.device();
        let is_runner = spec.node_budget.is_some();
        let mut fixed_bytes = model.weight_bytes + tower_bytes.unwrap_or(0);
        // CUDA's budget is of the GPU's memory, which the process is not in.
        if is_runner && device != Device::Cuda {
            trim_heap();
            let measured = exo_host::memory::private_bytes(std::process::id()).unwrap_or(0);
            fixed_bytes = fixed_bytes.max(measured.saturating_sub(LOADED_PROCESS_BYTES));
        }
        let by_free_memory =
            || fixed_bytes + (free_bytes(spec.backend) as f64 * SHARE_OF_FREE) as u64;
        Self {
            budget: spec.budget().unwrap_or_else(by_free_memory),
            fixed_bytes,
            model: model.clone(),
            draft_model: None,
            has_tower: tower_bytes.is_some(),
            device,
            is_runner,
        }
    }

    /// A draft model may take half of what would be the caches'.
    pub(crate) fn has_room_for_draft_model(&self, weight_bytes: u64) -> bool {
        weight_bytes <= self.after_scratch(self.budget.saturating_sub(self.fixed_bytes)).1 / 2
    }

    /// The prefill chunk that `spare` bytes allow, and what its scratch leaves of them.
    fn after_scratch(&self, spare: u64) -> (usize, u64) {
        let value_bytes = if self.device == Device::Cpu { 4 } else { 2 };
        let scratch =
            |chunk| (chunk * self.model.hidden_size * value_bytes) as u64 * SCRATCH_STATES;
        let chunk = if self.device == Device::Cpu {
            CPU_PREFILL_CHUNK
        } else if scratch(LARGE_GPU_PREFILL_CHUNK) <= spare / 4 {
            LARGE_GPU_PREFILL_CHUNK
        } else {
            SMALL_GPU_PREFILL_CHUNK
        };
        if self.model.is_encoder {
            return (chunk, spare);
        }
        (chunk, spare.saturating_sub(scratch(chunk)))
    }

    fn costs(&self) -> CacheCosts {
        let mut costs = self.model.cache.clone();
        if self.model.is_encoder {
            // It takes a whole input in one step, so its scratch is what grows with the context.
            costs.bytes_per_token += self.model.hidden_size as u64 * ENCODER_SCRATCH_BYTES;
        }
        if let Some(draft) = &self.draft_model {
            costs.add(&draft.cache);
        }
        costs
    }

    pub(crate) fn allocate(&self) -> Allocation {
        let draft_bytes = self.draft_model.as_ref().map_or(0, |draft| draft.weight_bytes);
        let spare = self.budget.saturating_sub(self.fixed_bytes + draft_bytes);
        let (prefill_chunk, for_caches) = self.after_scratch(spare);
        let costs = self.costs();
        let optional = for_caches.saturating_sub(costs.bytes(MIN_CONTEXT_LENGTH));
        let buffer_cache_bytes =
            (optional / BUFFER_CACHE_DIVISOR).min(self.device.buffer_cache_bytes() as u64);
        let feature_cache_bytes = if self.has_tower {
            (optional / FEATURE_CACHE_DIVISOR).min(MAX_FEATURE_CACHE_BYTES)
        } else {
            0
        };
        let capacity = Capacity {
            costs,
            bytes: for_caches - buffer_cache_bytes - feature_cache_bytes,
            prefill_chunk,
            compiles_shapes: self.device.compiles_shapes(),
        };
        Allocation { capacity, feature_cache_bytes, buffer_cache_bytes }
    }

    /// Gives freed memory back to the system, and holds MLX's buffer cache to its allocation.
    pub(crate) fn reclaim(&self) -> Result<()> {
        if self.is_runner {
            memory::set_cache_limit(self.allocate().buffer_cache_bytes as usize)?;
            memory::clear_cache()?;
            trim_heap();
        }
        Ok(())
    }
}

/// glibc keeps freed pages that lie below used ones. On a Mac, caches are not on the heap.
fn trim_heap() {
    // SAFETY: `malloc_trim` takes no pointer, and may be called from any thread.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Of MLX's arrays and freed buffers. It only reads counters, so any thread may call it.
pub(crate) fn device_bytes() -> u64 {
    (memory::active_memory().unwrap_or(0) + memory::cache_memory().unwrap_or(0)) as u64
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
    (usage.ru_maxrss as u64 * unit).max(memory::peak_memory().unwrap_or(0) as u64)
}
