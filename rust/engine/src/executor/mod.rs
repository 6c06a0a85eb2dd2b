//! Everything that touches a tensor. It all stays on the thread that owns MLX.

mod decoder;
pub(crate) mod diffusion;
mod draft_head;
mod drafter;
mod embedding;
mod hidden_states;
mod image_encoder;
mod load;
mod memory;
mod picture_decoder;
mod probe;
mod sampling;
mod step_input;

pub(crate) use self::decoder::{Executor, Import, PendingStep};
pub(crate) use self::drafter::Drafter;
pub(crate) use self::embedding::{last_hidden_states, read_out};
pub(crate) use self::hidden_states::{HiddenStates, IncomingStates};
pub(crate) use self::image_encoder::{EncoderProgress, ImageEncoder, ImageFeatures};
pub(crate) use self::load::{DraftModel, LoadSpec};
pub(crate) use self::memory::{
    Allocator, CPU_PREFILL_CHUNK, MemoryPlan, device_bytes, peak_bytes, trim_heap,
};
pub(crate) use self::probe::{PROBE_ROWS, Probe, ProbeOutput, ProbeResult};
pub use self::sampling::{SamplingPath, TrialRequest, TrialSample, sample_replies};
pub(crate) use self::step_input::{LateTokens, StepInput};
use crate::error::Error;

impl From<mlx_rs::error::Exception> for Error {
    fn from(exception: mlx_rs::error::Exception) -> Self {
        Self::Model(exception.into())
    }
}
