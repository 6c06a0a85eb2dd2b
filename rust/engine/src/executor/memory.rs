//! How a rank divides its memory budget, and how much the process uses.

use exo_models::{Backend, CacheCosts, Device, MAX_PREFILL_CHUNK, ModelInfo};
use exo_types::runner::PROCESS_BYTES;
use mlx_rs::memory;

use super::load::LoadSpec;
use crate::error::Result;
use crate::protocol::Capacity;

/// Prompt tokens in a step. A CPU gains nothing past a few hundred.
pub(crate) const CPU_PREFILL_CHUNK: usize = 256;
/// A GPU needs many to be busy, and gets the larger number where there is memory to spare.
const SMALL_GPU_PREFILL_CHUNK: usize = 512;
const LARGE_GPU_PREFILL_CHUNK: usize = MAX_PREFILL_CHUNK;
/// The fewest rows that repay a CPU's reading of the weights, and that fill a GPU's tile.
const MIN_CPU_PREFILL_CHUNK: usize = 8;
const MIN_GPU_PREFILL_CHUNK: usize = 32;
/// With fewer rows for each expert, Metal's `gather_qmm` reads an expert again for every row.
const MIN_ROWS_FOR_SORTED_EXPERTS: usize = 4;
/// Activations alive at once during a step, in multiples of the hidden state.
const SCRATCH_STATES: u64 = 32;
/// The same for an encoder, in bytes for each value of its hidden state, as placement counts it.
const ENCODER_SCRATCH_BYTES: u64 = 64;
/// The share of free memory taken when no budget is given.
const SHARE_OF_FREE: f64 = 0.8;
/// The longest context that placement reserves. Only the memory past its cache has other uses.
const RESERVED_CONTEXT: usize = 8192;
/// Of that surplus, one part in this many may go to the larger chunk's scratch,
const LARGE_CHUNK_DIVISOR: u64 = 4;
/// to MLX's freed buffers,
const BUFFER_CACHE_DIVISOR: u64 = 16;
/// to the padding of batches on MLX's operations,
const PADDING_DIVISOR: u64 = 16;
/// and to the features of recent images.
const FEATURE_CACHE_DIVISOR: u64 = 8;
const MAX_FEATURE_CACHE_BYTES: u64 = 256 << 20;
/// Sequences that would need more are better off in separate batches.
const MAX_PADDING_TOKENS: u64 = 1 << 16;
/// Out of the process's allowance, so that decoding reuses its buffers with any budget.
const MIN_BUFFER_CACHE_BYTES: u64 = 16 << 20;
/// The part of a runner's allowance that it may have used by the end of the load. The rest is for
/// those buffers and for reading requests.
const LOADED_PROCESS_BYTES: u64 = PROCESS_BYTES / 2;

/// What a rank has loaded, and so what it can do with any budget.
pub(crate) struct MemoryPlan {
    /// Covers the weights too.
    pub(crate) budget: u64,
    /// The model's and the tower's.
    weight_bytes: u64,
    /// What the process takes past its allowance, as with a large tokenizer.
    overhead_bytes: u64,
    model: ModelInfo,
    /// The model's context, or the shorter one that its instance was placed with.
    pub(crate) context_limit: usize,
    pub(crate) draft_model: Option<ModelInfo>,
    pub(super) draft_head: Option<DraftHeadCosts>,
    has_tower: bool,
    pads_batches: bool,
    device: Device,
    /// Otherwise the process, and MLX in it, are the caller's.
    is_runner: bool,
}

pub(super) struct DraftHeadCosts {
    pub(super) weight_bytes: u64,
    pub(super) cache: CacheCosts,
}

pub(crate) struct Allocation {
    pub(crate) capacity: Capacity,
    pub(crate) feature_cache_bytes: u64,
    pub(crate) padding_tokens: usize,
    buffer_cache_bytes: u64,
}

impl MemoryPlan {
    /// To be called once the model, any tower and the tokenizer are loaded.
    pub(crate) fn new(spec: &LoadSpec<'_>, model: &ModelInfo, tower_bytes: Option<u64>) -> Self {
        let device = spec.backend.device();
        let is_runner = spec.node_budget.is_some();
        let weight_bytes = model.weight_bytes + tower_bytes.unwrap_or(0);
        let mut overhead_bytes = 0;
        // CUDA's budget is of the GPU's memory, which the process is not in.
        if is_runner && device != Device::Cuda {
            trim_heap();
            let measured = exo_host::memory::private_bytes(std::process::id()).unwrap_or(0);
            overhead_bytes = measured.saturating_sub(weight_bytes + LOADED_PROCESS_BYTES);
        }
        if is_runner && matches!(spec.backend, Backend::Mlx { device: Device::Cpu }) {
            keep_arrays_off_the_heap();
        }
        Self {
            budget: budget_after_load(spec, weight_bytes),
            weight_bytes,
            overhead_bytes,
            model: model.clone(),
            context_limit: model
                .context_length
                .min(spec.settings.context_limit.unwrap_or(usize::MAX)),
            draft_model: None,
            draft_head: None,
            has_tower: tower_bytes.is_some(),
            pads_batches: matches!(spec.backend, Backend::Mlx { .. }) && model.embeds.is_none(),
            device,
            is_runner,
        }
    }

    /// To be called before loading what the rank's reservation may not cover.
    pub(crate) fn commit(&mut self, spec: &LoadSpec<'_>) {
        if let Some(budget) = spec.node_budget {
            budget.commit();
            self.budget = budget.latest().unwrap_or(self.budget);
        }
    }

    /// A draft head must leave the context that placement reserves.
    pub(super) fn has_room_for_draft_head(&self, head: &DraftHeadCosts) -> bool {
        let mut costs = self.model.cache.clone();
        costs.add(&head.cache);
        head.weight_bytes + costs.bytes(self.reserved_context()) <= self.after_model()
    }

    fn reserved_context(&self) -> usize {
        self.context_limit.min(RESERVED_CONTEXT)
    }

    /// A draft model may take half of what would be the caches'. A runner's must also fit as
    /// placement counts it: beside the reserved context, and as at least twice its weights.
    pub(crate) fn has_room_for_draft_model(&self, weight_bytes: u64, cache: &CacheCosts) -> bool {
        let context = self.reserved_context();
        let head = self.draft_head.as_ref().map_or(0, |head| head.cache.bytes(context));
        let own = weight_bytes + cache.bytes(context).max(weight_bytes);
        let fits = self.model.cache.bytes(context) + head + own <= self.for_caches();
        let half = self.for_caches().saturating_sub(self.overhead_bytes) / 2;
        weight_bytes <= half && (fits || !self.is_runner)
    }

    /// The prefill chunk with little memory, and with plenty.
    fn prefill_chunks(&self) -> (usize, usize) {
        match self.device {
            Device::Cpu => (CPU_PREFILL_CHUNK, CPU_PREFILL_CHUNK),
            Device::Metal | Device::Cuda => (SMALL_GPU_PREFILL_CHUNK, LARGE_GPU_PREFILL_CHUNK),
        }
    }

    fn scratch_bytes(&self, chunk: usize) -> u64 {
        let value_bytes = if self.device == Device::Cpu { 4 } else { 2 };
        (chunk * self.model.hidden_size * value_bytes) as u64 * SCRATCH_STATES
    }

    /// What the weights and the least scratch leave. An encoder's scratch is among its costs.
    fn after_model(&self) -> u64 {
        let (small_chunk, _) = self.prefill_chunks();
        let scratch = if self.model.is_encoder { 0 } else { self.scratch_bytes(small_chunk) };
        self.budget.saturating_sub(self.weight_bytes + scratch)
    }

    fn for_caches(&self) -> u64 {
        let head_bytes = self.draft_head.as_ref().map_or(0, |head| head.weight_bytes);
        self.after_model().saturating_sub(head_bytes)
    }

    fn costs(&self) -> CacheCosts {
        let mut costs = self.model.cache.clone();
        if self.model.is_encoder {
            // It takes a whole input in one step, so its scratch is what grows with the context.
            costs.bytes_per_token += self.model.hidden_size as u64 * ENCODER_SCRATCH_BYTES;
        }
        if let Some(head) = &self.draft_head {
            costs.add(&head.cache);
        }
        if let Some(draft) = &self.draft_model {
            costs.add(&draft.cache);
        }
        costs
    }

    /// A larger budget never gives the caches less, which would end a reply that fitted.
    pub(crate) fn allocate(&self) -> Allocation {
        let draft_bytes = self.draft_model.as_ref().map_or(0, |draft| draft.weight_bytes);
        let for_caches = self.for_caches().saturating_sub(draft_bytes);
        let costs = self.costs();
        let reserved = for_caches.min(costs.bytes(self.reserved_context()));
        let surplus = (for_caches - reserved).saturating_sub(self.overhead_bytes);

        // Each takes its part of what the one before has left.
        let mut left = surplus;
        let mut take = |divisor: u64, most: u64| {
            let bytes = (left / divisor).min(most);
            left -= bytes;
            bytes
        };
        let (small_chunk, large_chunk) = self.prefill_chunks();
        let more_scratch = self.scratch_bytes(large_chunk - small_chunk);
        let has_more_scratch = take(LARGE_CHUNK_DIVISOR, more_scratch) == more_scratch;
        let most_features = if self.has_tower { MAX_FEATURE_CACHE_BYTES } else { 0 };
        let feature_cache_bytes = take(FEATURE_CACHE_DIVISOR, most_features);
        let most_buffers = self.device.buffer_cache_bytes() as u64 - MIN_BUFFER_CACHE_BYTES;
        let buffer_cache_bytes = MIN_BUFFER_CACHE_BYTES + take(BUFFER_CACHE_DIVISOR, most_buffers);
        let token_bytes =
            self.model.cache.bytes_per_token + self.model.cache.windowed_bytes_per_token;
        let most_padding = if self.pads_batches { MAX_PADDING_TOKENS * token_bytes } else { 0 };
        let padding_tokens = (take(PADDING_DIVISOR, most_padding) / token_bytes.max(1)) as usize;

        let capacity = Capacity {
            costs,
            bytes: reserved + left,
            prefill_chunk: if has_more_scratch { large_chunk } else { small_chunk },
            min_prefill_chunk: min_prefill_chunk(self.device, self.model.expert_sparsity),
            has_draft_head: self.draft_head.is_some(),
            compiles_shapes: self.device.compiles_shapes(),
            model_context: Some(self.model.context_length),
        };
        Allocation { capacity, feature_cache_bytes, padding_tokens, buffer_cache_bytes }
    }

    /// Gives freed memory back to the system, and holds MLX's buffer cache to its allocation.
    pub(crate) fn reclaim(&self) -> Result<()> {
        let allocator = Allocator { device: self.device, is_runner: self.is_runner };
        allocator.reclaim(self.allocate().buffer_cache_bytes)
    }
}

/// MLX's allocator, which only a runner may treat as its own.
#[derive(Clone, Copy)]
pub(crate) struct Allocator {
    device: Device,
    is_runner: bool,
}

impl Allocator {
    pub(crate) fn of(spec: &LoadSpec<'_>) -> Self {
        Self { device: spec.backend.device(), is_runner: spec.node_budget.is_some() }
    }

    /// Gives freed memory back to the system. From now on about `spare_bytes` of it may be kept.
    pub(crate) fn reclaim(self, spare_bytes: u64) -> Result<()> {
        if self.is_runner {
            let limit = spare_bytes.max(MIN_BUFFER_CACHE_BYTES) as usize;
            memory::set_cache_limit(limit.min(self.device.buffer_cache_bytes()))?;
            memory::clear_cache()?;
            trim_heap();
        }
        Ok(())
    }
}

/// The one that was given, or else the weights and most of the free memory.
pub(super) fn budget_after_load(spec: &LoadSpec<'_>, weight_bytes: u64) -> u64 {
    let by_free_memory = || weight_bytes + (free_bytes(spec.backend) as f64 * SHARE_OF_FREE) as u64;
    spec.budget().unwrap_or_else(by_free_memory)
}

fn min_prefill_chunk(device: Device, expert_sparsity: Option<usize>) -> usize {
    match (device, expert_sparsity) {
        (Device::Cpu, _) => MIN_CPU_PREFILL_CHUNK,
        (Device::Metal, Some(sparsity)) => {
            let rows = (MIN_ROWS_FOR_SORTED_EXPERTS * sparsity).next_power_of_two();
            rows.clamp(MIN_GPU_PREFILL_CHUNK, SMALL_GPU_PREFILL_CHUNK)
        }
        (Device::Metal | Device::Cuda, _) => MIN_GPU_PREFILL_CHUNK,
    }
}

/// glibc keeps freed pages that lie below used ones. On a Mac, caches are not on the heap.
pub(crate) fn trim_heap() {
    // SAFETY: `malloc_trim` takes no pointer, and may be called from any thread.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A cache that grows leaves holes in glibc's heap which are too small for its next size, a third
/// as much again in all. Blocks past this threshold are mapped, and so unmapped when freed.
fn keep_arrays_off_the_heap() {
    // SAFETY: `mallopt` takes no pointer.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::longest_context;

    const MIB: u64 = 1 << 20;
    /// As placement has it: the weights, 512 tokens of scratch, and the cache of 8,192.
    const RESERVATION: u64 = (4000 + 128 + 1024) * MIB;

    /// About Qwen3-VL 8B, with a large tokenizer.
    fn plan(device: Device, budget: u64) -> MemoryPlan {
        let model = ModelInfo {
            architecture: "any".into(),
            layers: 32,
            hidden_size: 4096,
            vocab_size: 250_000,
            context_length: 1 << 18,
            expert_sparsity: None,
            weight_bytes: 4000 * MIB,
            cache: CacheCosts { bytes_per_token: 128 << 10, block: 256, ..CacheCosts::default() },
            dtype: mlx_rs::Dtype::Bfloat16,
            embeds: None,
            is_encoder: false,
            hashes_tokens: false,
        };
        MemoryPlan {
            budget,
            weight_bytes: model.weight_bytes,
            overhead_bytes: 200 * MIB,
            context_limit: model.context_length,
            model,
            draft_model: None,
            draft_head: None,
            has_tower: true,
            pads_batches: device != Device::Cpu,
            device,
            is_runner: true,
        }
    }

    #[test]
    fn the_smallest_chunk_keeps_experts_on_metals_sorted_kernel() {
        // The experts and top-k of gpt-oss-20b, Qwen3-30B, DeepSeek V3, Kimi K2 and Qwen3-Next.
        let models = [(32, 4, 32), (128, 8, 64), (256, 8, 128), (384, 8, 256), (512, 10, 256)];
        for (experts, top_k, rows) in models {
            let sparsity = Some(usize::div_ceil(experts, top_k));
            assert_eq!(min_prefill_chunk(Device::Metal, sparsity), rows);
            assert!(rows * top_k / experts >= 4);
            assert_eq!(
                [Device::Cpu, Device::Cuda].map(|it| min_prefill_chunk(it, sparsity)),
                [8, 32]
            );
        }
        assert_eq!(min_prefill_chunk(Device::Metal, None), 32);
    }

    #[test]
    fn a_draft_head_is_counted_and_never_costs_the_reserved_context() {
        let cache = CacheCosts { bytes_per_token: 4 << 10, block: 256, ..CacheCosts::default() };
        let head = DraftHeadCosts { weight_bytes: 300 * MIB, cache };
        let mut plan = plan(Device::Cpu, RESERVATION + (300 + 32) * MIB - 1);
        assert!(!plan.has_room_for_draft_head(&head));
        plan.budget += 1;
        assert!(plan.has_room_for_draft_head(&head));
        assert!(!plan.allocate().capacity.has_draft_head);
        plan.draft_head = Some(head);
        let capacity = plan.allocate().capacity;
        assert!(capacity.has_draft_head);
        assert_eq!(longest_context(&[capacity], 1 << 18), 8192);
    }

    #[test]
    fn a_runner_has_room_for_a_draft_model_only_where_placement_has() {
        for (bytes_per_token, reserved) in [(64 << 10, 300 + 512), (4 << 10, 300 + 300)] {
            let cache = CacheCosts { bytes_per_token, block: 256, ..CacheCosts::default() };
            let mut plan = plan(Device::Cpu, RESERVATION + reserved * MIB);
            assert!(plan.has_room_for_draft_model(300 * MIB, &cache));
            plan.budget -= 1;
            assert!(!plan.has_room_for_draft_model(300 * MIB, &cache));
            // One that the caller asked for may shorten the context.
            plan.is_runner = false;
            assert!(plan.has_room_for_draft_model(300 * MIB, &cache));
        }
    }

    #[test]
    fn the_smaller_reservation_of_a_limit_buys_that_context() {
        for device in [Device::Cpu, Device::Metal] {
            for (limit, cache) in [(1, 64), (1000, 128)] {
                let budget = (4000 + 128 + cache) * MIB;
                let plan = MemoryPlan { context_limit: limit, ..plan(device, budget) };
                assert_eq!(longest_context(&[plan.allocate().capacity], limit), limit);
            }
        }
    }

    #[test]
    fn a_reservation_buys_its_context_and_more_memory_never_gives_less() {
        for (device, last_chunk) in [(Device::Cpu, 256), (Device::Metal, 2048)] {
            let mut earlier = plan(device, RESERVATION).allocate().capacity;
            assert_eq!(longest_context(std::slice::from_ref(&earlier), 1 << 18), 8192);
            for budget in (RESERVATION + 200 * MIB..30_000 * MIB).step_by(1_000_003) {
                let plan = plan(device, budget);
                let Allocation {
                    capacity,
                    feature_cache_bytes,
                    padding_tokens,
                    buffer_cache_bytes,
                } = plan.allocate();
                assert!(capacity.bytes >= earlier.bytes, "{budget}");
                let fixed = plan.weight_bytes + plan.overhead_bytes;
                let padding = padding_tokens as u64 * plan.model.cache.bytes_per_token;
                let caches = capacity.bytes + padding + feature_cache_bytes + buffer_cache_bytes;
                let total = fixed + plan.scratch_bytes(capacity.prefill_chunk) + caches;
                assert!(total <= budget + MIN_BUFFER_CACHE_BYTES, "{budget}");
                earlier = capacity;
            }
            assert_eq!(earlier.prefill_chunk, last_chunk);
        }
    }
}
