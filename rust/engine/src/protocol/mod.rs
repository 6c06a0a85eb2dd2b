//! What the scheduler tells the executor, and what ranks tell each other. It is data alone.

mod capacity;
pub(crate) mod diffusion;
mod disk;
mod message;
mod plan;
mod sampler;
mod void_runs;

pub(crate) use self::capacity::{Capacity, longest_context, usable_context};
pub(crate) use self::disk::{
    BLOCK_TOKENS, CacheFile, Digest, DiskMessage, DiskOp, Export, Identity,
};
pub(crate) use self::message::{Activations, RingMessage, StepTiming};
pub(crate) use self::plan::{
    CacheChange, Entry, EntryOutput, InputTokens, Sample, ScoreRequest, Slot, StepOutput, StepPlan,
    TransferState,
};
pub(crate) use self::sampler::{SampleRequest, SamplerParams, SamplerStart};
pub(crate) use self::void_runs::Verdicts;
