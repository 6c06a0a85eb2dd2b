//! A small model on rank 0 that proposes draft tokens for a large one.
//!
//! The scheduler makes its plans. A bad draft costs time only: the large model samples every token
//! itself.

use std::path::Path;

use exo_models::{Backend, CacheCosts, Model, ModelInfo, Shard};

use super::decoder::Executor;
use super::image_encoder::ImageFeatures;
use super::memory::MemoryPlan;
use crate::error::{Error, Result};
use crate::protocol::{StepOutput, StepPlan};

pub(crate) struct Drafter(Executor);

impl Drafter {
    /// Adds it to `memory`.
    pub(crate) fn load(
        folder: &Path,
        backend: &Backend,
        target: &ModelInfo,
        memory: &mut MemoryPlan,
    ) -> Result<Self> {
        let refuse = |reason: &str| {
            Error::Draft(format!("{} cannot draft for this model: {reason}", folder.display()))
        };
        let weight_bytes = Model::stored_bytes(folder)?;
        let check_room = |cache: &CacheCosts| {
            let has_room = memory.has_room_for_draft_model(weight_bytes, cache);
            if has_room { Ok(()) } else { Err(refuse("there is too little memory for it")) }
        };
        check_room(&CacheCosts::default())?;
        let model = Model::load(folder, backend, Shard::default(), |_, _| ())?;
        let (own, wanted) = (model.info().vocab_size, target.vocab_size);
        if own != wanted {
            return Err(refuse(&format!("it has {own} tokens, not {wanted}")));
        }
        check_room(&model.info().cache)?;
        memory.draft_model = Some(model.info().clone());
        Ok(Self(Executor::new(model, backend)))
    }

    /// Every plan is queued before any is waited for, so a GPU goes from token to token by itself.
    pub(crate) fn run(&mut self, plans: Vec<StepPlan>) -> Result<Vec<StepOutput>> {
        let mut pending = Vec::new();
        for plan in plans {
            let hidden = self.0.forward(&plan, None, &ImageFeatures::default())?;
            pending.push(self.0.start_sampling(plan, hidden)?);
        }
        pending.into_iter().map(|step| self.0.finish(step)).collect()
    }
}
