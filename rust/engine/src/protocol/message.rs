//! What ranks say to each other. Every message goes to the next rank, and the last rank's to 0.

use std::time::Duration;

use exo_models::CacheSpan;
use serde::{Deserialize, Serialize};

use super::capacity::Capacity;
use super::disk::DiskMessage;
use super::plan::{Slot, StepOutput, StepPlan};

#[derive(Serialize, Deserialize)]
pub(crate) enum RingMessage {
    /// Goes round once, and each rank adds its own when it has loaded.
    Capacities(Vec<Capacity>),
    /// The warm-up is over.
    Ready,
    /// In a pipeline it goes ahead of the `activations`, which a plan without entries lacks.
    Step {
        plan: StepPlan,
        activations: Option<Activations>,
    },
    /// Follows each `Step` of a pipeline. The payload is the activations, unless MLX carries them.
    Computed {
        /// [`StepOutput::stage_seconds`], for the ranks so far.
        stage_seconds: Vec<f32>,
    },
    Output(StepOutput),
    /// Goes round once, and each rank adds its part of a cache to the payload.
    Export {
        slot: Slot,
        span: CacheSpan,
    },
    /// Goes round once, and each rank takes its part of a cache from the payload.
    Import {
        slot: Slot,
        span: CacheSpan,
        /// Whether every rank so far found its part.
        fits: bool,
    },
    /// Goes round once after a traced step, and each rank adds how it spent it.
    Timings(Vec<StepTiming>),
    /// From a follower whose budget has changed, on to rank 0.
    Resize {
        rank: usize,
        capacity: Capacity,
    },
    /// The answer, as far as that rank. The plans before it have freed what no longer fits.
    Resized {
        rank: usize,
    },
    Disk(DiskMessage),
}

/// Describes the hidden states that a rank will send.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Activations {
    /// `[rows, width]`.
    pub(crate) shape: [usize; 2],
    /// MLX's number for the type.
    pub(crate) dtype: u32,
}

/// One rank's part in one step, in microseconds on its own clock.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StepTiming {
    pub(crate) arrived: i64,
    pub(crate) began: i64,
    pub(crate) done: i64,
    /// The part of that which it spent computing, where it may also have waited for the others.
    pub(crate) busy: Option<i64>,
}

impl StepTiming {
    pub(crate) fn duration(&self) -> Duration {
        Duration::from_micros(self.done.abs_diff(self.began))
    }
}
