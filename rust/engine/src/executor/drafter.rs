//! A small model on rank 0 that proposes draft tokens for a large one.
//!
//! It runs every plan that the ranks run, so its caches fork and shrink just as theirs do. A bad
//! draft costs time only: the large model samples every token itself.

use std::path::Path;

use exo_models::{Backend, Model, ModelInfo, Shard};
use exo_vision::Layout;

use super::decoder::Executor;
use super::image_encoder::ImageFeatures;
use super::memory::MemoryPlan;
use crate::error::{Error, Result};
use crate::protocol::{Entry, EntryOutput, InputTokens, SampleRequest, Slot, StepOutput, StepPlan};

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
        if !memory.has_room_for_draft_model(Model::stored_bytes(folder)?) {
            return Err(refuse("there is too little memory for it"));
        }
        let model = Model::load(folder, backend, Shard::default(), |_, _| ())?;
        if let Some(reason) = why_unsuitable(model.info(), target) {
            return Err(refuse(&reason));
        }
        memory.draft_model = Some(model.info().clone());
        Ok(Self(Executor::new(model, backend)))
    }

    /// Replaces the placeholders that the scheduler left in `plan` with draft tokens.
    pub(crate) fn propose(&mut self, plan: &mut StepPlan) -> Result<()> {
        let mut changes = plan.changes.clone();
        // Round 0 computes what is known. Each later round computes one draft token, and samples
        // the next.
        for round in 0.. {
            let mut entries = Vec::new();
            let mut indices = Vec::new();
            for (index, entry) in plan.entries.iter().enumerate() {
                let Some(own) = entry_in_round(entry, round) else { continue };
                indices.push(index);
                entries.push(own);
            }
            if entries.is_empty() && changes.is_empty() {
                break;
            }
            let changes = std::mem::take(&mut changes);
            let output = self.run(StepPlan { changes, entries, traced: false })?;
            for (index, EntryOutput { samples, .. }) in indices.into_iter().zip(output.entries) {
                // Logits that are not finite give no sample, and the placeholder stays.
                if let InputTokens::Known(tokens) = &mut plan.entries[index].input
                    && let Some(sample) = samples.first()
                {
                    tokens[round + 1] = sample.token;
                }
            }
        }
        Ok(())
    }

    /// Computes tokens whose cache the large model got from a linked instance.
    pub(crate) fn catch_up(&mut self, slot: Slot, position: usize, tokens: Vec<u32>) -> Result<()> {
        let input = InputTokens::Known(tokens);
        let images = Layout::default();
        let settled = position + input.rows();
        let entry = Entry {
            slot,
            position,
            input,
            settled,
            images,
            score: None,
            start: None,
            sample: None,
        };
        self.run(StepPlan { entries: vec![entry], ..StepPlan::default() })?;
        Ok(())
    }

    fn run(&mut self, plan: StepPlan) -> Result<StepOutput> {
        let hidden = self.0.forward(&plan, None, &ImageFeatures::default())?;
        let pending = self.0.start_sampling(plan, hidden)?;
        self.0.finish(pending)
    }
}

fn why_unsuitable(draft: &ModelInfo, target: &ModelInfo) -> Option<String> {
    if draft.vocab_size != target.vocab_size {
        Some(format!("it has {} tokens, not {}", draft.vocab_size, target.vocab_size))
    } else if draft.cache.rewind == Some(0) || target.cache.rewind == Some(0) {
        Some("a recurrent layer cannot take a rejected draft token back".into())
    } else {
        None
    }
}

/// What the draft model does of `entry` in one round, if anything. It is shown no images.
fn entry_in_round(entry: &Entry, round: usize) -> Option<Entry> {
    let Some(request) = entry.sample.as_ref().filter(|request| request.uses_draft_model) else {
        let images = Layout::default();
        let mut own = Entry { images, score: None, sample: None, ..entry.clone() };
        if let Some(start) = &mut own.start {
            start.params.top_logprobs = None;
        }
        return (round == 0).then_some(own);
    };
    let tokens = entry.input.known().get(..=round)?;
    // With the same random number, two similar distributions tend to give the same token.
    let sample = (round < request.num_draft_tokens).then(SampleRequest::default);
    Some(Entry {
        slot: entry.slot,
        position: entry.position + round,
        input: InputTokens::Known(vec![tokens[round]]),
        settled: entry.settled,
        images: Layout::default(),
        score: None,
        start: None,
        sample,
    })
}
