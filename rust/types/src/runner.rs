//! What a node and its runner process say to each other: one JSON value a line, over the
//! runner's standard input and output, and after a [`Frame`] its body.
//! The runner exits when its input closes.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::LinkStatus;
use crate::generation::{GenerationEvent, GenerationRequest};
use crate::prefill::Frame;
use crate::trace::Trace;

/// How often a runner sends `FromRunner::Heartbeat`, from its start to its exit.
pub const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);

/// What a runner may take beside its memory budget: the interpreter, the libraries, a tokenizer.
pub const PROCESS_BYTES: u64 = 128 << 20;

/// Names a request on one pipe. The node chooses it and never uses it twice.
pub type RequestId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToRunner {
    /// The first message, sent once.
    Start(Box<RunnerSpec>),
    /// For rank 0 only, once every rank is ready. The card's sampling defaults and a seed are
    /// already filled in.
    Generate {
        id: RequestId,
        request: Box<GenerationRequest>,
        /// Whether a long prompt may be sent to a linked instance to prefill.
        #[serde(default)]
        linked: bool,
        /// When set, a trace of this name follows the reply.
        #[serde(default)]
        trace: Option<String>,
    },
    /// From the other instance. An `Ask` brings a new id.
    Prefill { id: RequestId, frame: Frame },
    /// No further event is promised for the request.
    Cancel { id: RequestId },
    /// Replaces [`EngineSettings::memory_budget`], on any rank and in any phase. The next one is
    /// sent only after [`FromRunner::BudgetApplied`].
    SetBudget { bytes: u64 },
}

impl ToRunner {
    /// As it goes down the pipe. Only a folder whose name is not UTF-8 makes this fail.
    pub fn to_line(&self) -> serde_json::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        if let Self::Prefill { frame, .. } = self {
            line.extend_from_slice(frame.body());
        }
        Ok(line)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunnerSpec {
    /// The same on every rank, and different for every placement.
    pub group: String,
    pub model_dir: PathBuf,
    pub rank: usize,
    pub world_size: usize,
    pub split: Split,
    /// Unset when `world_size` is 1.
    pub ring: Option<Ring>,
    pub settings: EngineSettings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    /// This rank's layers. Rank 0 holds the first ones.
    Pipeline { layers: Range<usize> },
    /// Every rank's relative share of each layer, by rank.
    Tensor { shares: Vec<u32> },
    /// This rank's blocks of an image model. The first half of the ranks are a pipeline for the
    /// prompt, and the second half one for the negative prompt.
    Cfg { layers: Range<usize> },
}

/// Where this rank meets its neighbours. Each rank uses two ports: the one given, for our own
/// link, and the next one up, for MLX's ring.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ring {
    /// By rank: this rank's listening address, its neighbours' addresses, and exo's
    /// placeholder for the others.
    pub hosts: Vec<SocketAddr>,
    pub cluster_key: Option<String>,
    pub jaccl: Option<Jaccl>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jaccl {
    /// Entry `[i][j]` is rank i's RDMA interface towards rank j.
    pub devices: Vec<Vec<Option<String>>>,
    pub coordinator: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineSettings {
    /// CPU threads; unset means as many as the process may use.
    pub threads: Option<usize>,
    /// Requests that share a step; the rest wait.
    pub max_concurrent_requests: usize,
    /// Bytes that this rank may use for weights, cache and scratch together.
    pub memory_budget: Option<u64>,
    /// The most tokens that a request may have, where that is to be less than the model allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_limit: Option<usize>,
    /// Overrides the choice of `MLX_METAL_FAST_SYNCH`.
    pub fast_synch: Option<bool>,
    /// Whether requests may use draft tokens.
    pub speculation: bool,
    /// How many a run has, up to [`MAX_DRAFT_TOKENS`]. Unset, that follows from measured costs.
    pub draft_tokens: Option<usize>,
    /// The folder of a small model that proposes them where prompt lookup has none.
    pub draft_model: Option<PathBuf>,
    /// The folder of the vision tower, where that is not the model's own.
    pub tower_dir: Option<PathBuf>,
    /// The same for the multi-token prediction head.
    pub draft_head_dir: Option<PathBuf>,
    /// The folder of a LoRA adapter, of which the model is then the base.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_dir: Option<PathBuf>,
    /// Whether keys and values are cached in 8 bits rather than 16.
    #[serde(rename = "compact_kv")]
    pub kv_8bit: bool,
    /// The fewest uncached tokens that are worth a linked instance's round trips.
    pub min_linked_tokens: usize,
    /// Unset, this rank keeps no prefixes on disk, and then neither does the rest of its instance.
    pub disk_cache: Option<DiskCacheSettings>,
}

/// The prefix cache on disk, which all the runners of a node share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskCacheSettings {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

/// In one run. With more, a GPU's attention leaves its fused kernel.
pub const MAX_DRAFT_TOKENS: usize = 7;

impl Default for EngineSettings {
    fn default() -> Self {
        Self {
            threads: None,
            max_concurrent_requests: 8,
            memory_budget: None,
            context_limit: None,
            fast_synch: None,
            speculation: true,
            draft_tokens: None,
            draft_model: None,
            tower_dir: None,
            draft_head_dir: None,
            adapter_dir: None,
            kv_8bit: false,
            min_linked_tokens: 256,
            disk_cache: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromRunner {
    Phase(Phase),
    Event {
        id: RequestId,
        event: GenerationEvent,
    },
    /// For the other instance.
    Prefill {
        id: RequestId,
        frame: Frame,
    },
    Trace(Trace),
    Heartbeat(Heartbeat),
    Link(LinkStatus),
    /// The runner is within its new budget, and has given back to the system what was past it.
    BudgetApplied,
    /// What the runner holds of a GPU that has memory of its own, which no other process can see.
    GpuMemory {
        bytes: u64,
    },
    /// The last message before the runner exits. A `permanent` failure, such as a broken
    /// checkpoint or a missing MLX, would recur and is not to be retried.
    Failed {
        message: String,
        permanent: bool,
    },
}

/// In order; a lone rank skips the first two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Connecting,
    Connected,
    Loading { layers_loaded: usize, total_layers: usize },
    Loaded,
    WarmingUp,
    Ready,
}

/// Sent by a thread that MLX cannot block, so its absence means that the process is frozen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// How long work has been pending with no step completing; 0 when idle. On rank 0 this
    /// covers the whole ring.
    pub stalled_ms: u64,
    /// The slowest step so far, by which the node scales its deadline.
    pub slowest_step_ms: u64,
    /// From rank 0 of a language model. An image model's counts only its requests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<SchedulerStats>,
}

/// A scheduler's state, and its totals since the runner started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchedulerStats {
    pub num_running: u64,
    pub num_waiting: u64,
    /// The cache memory of the rank where it is fullest, and the two uses of it.
    pub capacity_bytes: u64,
    pub running_bytes: u64,
    pub prefix_cache_bytes: u64,
    /// Of the prompts that may use the prefix cache.
    pub queried_tokens: u64,
    pub memory_hit_tokens: u64,
    pub disk_hit_tokens: u64,
    /// Those that a linked instance prefilled.
    pub linked_hit_tokens: u64,
    pub preemptions: u64,
    pub drafts: u64,
    pub draft_tokens: u64,
    pub accepted_tokens: u64,
    /// Runs that were planned before the verdict on an earlier one, and those that it made void.
    #[serde(default)]
    pub overlapped_runs: u64,
    #[serde(default)]
    pub void_runs: u64,
}
