//! One rank's share of every plan: its KV caches, its layers and, on the last rank, the sampling.

use std::collections::HashMap;

use exo_models::{Backend, Cache, CacheSpan, Group, Model, ModelInfo, Step, ffi};
use mlx_rs::Array;

use super::draft_head::DraftHead;
use super::hidden_states::HiddenStates;
use super::image_encoder::ImageFeatures;
use super::load::LoadSpec;
use super::memory::MemoryPlan;
use super::sampling::{PendingOutput, Sampler};
use super::step_input::StepInput;
use crate::error::{Error, Result};
use crate::protocol::{CacheChange, Entry, EntryOutput, Slot, StepOutput, StepPlan};

pub(crate) struct Executor {
    model: Model,
    /// MLX's operations run while the host goes on, and sample in the graph. Our CPU kernels use
    /// every core, so there would be nothing to gain with them.
    is_mlx_backend: bool,
    caches: HashMap<Slot, Cache>,
    sampler: Sampler,
    draft_head: Option<DraftHead>,
}

/// A step that this rank samples, and that may still be computing.
pub(crate) struct PendingStep {
    plan: StepPlan,
    /// Kept for the draft head.
    hidden: Option<Array>,
    output: PendingOutput,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Import {
    Stored,
    /// The bytes are not what this model needs, which is no fault of this instance.
    Rejected,
}

impl Executor {
    pub(crate) fn new(model: Model, backend: &Backend) -> Self {
        let is_mlx_backend = matches!(backend, Backend::Mlx { .. });
        let sampler = Sampler::new(backend);
        Self { model, is_mlx_backend, caches: HashMap::new(), sampler, draft_head: None }
    }

    /// If this rank samples, and the model has a head that `memory` has room for.
    pub(crate) fn load_draft_head(&mut self, spec: &LoadSpec<'_>, memory: &mut MemoryPlan) {
        self.draft_head = DraftHead::load(spec, &self.model, memory);
    }

    pub(crate) fn unload_draft_head_if_needed(&mut self, memory: &mut MemoryPlan) {
        if memory.draft_head.as_ref().is_some_and(|head| !memory.has_room_for_draft_head(head)) {
            tracing::warn!("the draft head is unloaded, since its memory is needed");
            memory.draft_head = None;
            self.draft_head = None;
        }
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    pub(crate) fn info(&self) -> &ModelInfo {
        self.model.info()
    }

    pub(crate) fn is_mlx_backend(&self) -> bool {
        self.is_mlx_backend
    }

    /// See [`Model::set_padding`].
    pub(crate) fn set_padding(&self, tokens: usize) {
        self.model.set_padding(tokens);
    }

    /// See [`Model::compact_caches`].
    pub(crate) fn compact_caches(&self) -> Result<()> {
        Ok(self.model.compact_caches()?)
    }

    /// Builds this rank's layers over the plan, from `input`, or else from the plan's tokens. Only
    /// rank 0 has the `features` of its image rows. Gives `None` if the plan has no entries.
    ///
    /// Nothing that depends on `input` is evaluated, so its values may come later. The result must
    /// be evaluated, queued or given to [`Self::start_sampling`] before any other call.
    pub(crate) fn forward(
        &mut self,
        plan: &StepPlan,
        input: Option<StepInput<'_>>,
        features: &ImageFeatures,
    ) -> Result<Option<HiddenStates>> {
        for change in &plan.changes {
            self.apply(*change)?;
        }
        self.sampler.apply(&plan.changes);
        if plan.entries.is_empty() {
            self.compact_caches()?;
            return Ok(None);
        }
        let tokens = match &input {
            Some(StepInput::LateTokens(tokens)) => tokens.0.array().clone(),
            Some(StepInput::SharedTokens(group)) if plan.has_pending_tokens() => {
                self.share_tokens(&plan.entries, *group)?
            }
            _ => self.sampler.input_tokens(&plan.entries)?,
        };
        let slots = || plan.entries.iter().map(|entry| entry.slot);
        let mut caches: Vec<_> =
            slots().map(|slot| self.caches.remove(&slot).unwrap_or_default()).collect();
        let mut step = Step::new(tokens);
        for (cache, entry) in caches.iter_mut().zip(&plan.entries) {
            cache.truncate(entry.position)?;
            if cache.tokens() != entry.position {
                return Err(out_of_step(entry.slot));
            }
            cache.settle(entry.settled);
            step.push_with_images(cache, entry.rows(), entry.images.clone());
        }
        let input = match input {
            Some(StepInput::Hidden(HiddenStates(hidden))) => hidden,
            _ => self.model.insert_images(self.model.embed(&step)?, &step, &features.0)?,
        };
        let output = self.model.forward(&input, &mut step)?;
        self.caches.extend(slots().zip(caches));
        Ok(Some(HiddenStates(output)))
    }

    /// A broadcast from rank 0, which alone has sampled them. MLX has only a sum for that.
    fn share_tokens(&self, entries: &[Entry], group: Group) -> Result<Array> {
        let own = if self.model.has_head() {
            self.sampler.input_tokens(entries)?
        } else {
            token_array(&vec![0; entries.iter().map(Entry::rows).sum()])
        };
        let tokens = group.sum(&own)?;
        // Nothing else would put this sum before that of the images' features on every rank.
        if entries.iter().any(|entry| !entry.images.spans.is_empty()) {
            ffi::evaluate([&tokens])?;
        }
        Ok(tokens)
    }

    fn apply(&mut self, change: CacheChange) -> Result<()> {
        match change {
            CacheChange::Free(slot) => {
                self.caches.remove(&slot);
            }
            CacheChange::Fork { from, to, tokens } => {
                let mut cache = self.caches.get(&from).ok_or_else(|| out_of_step(from))?.fork();
                cache.truncate(tokens)?;
                self.caches.insert(to, cache);
            }
        }
        Ok(())
    }

    /// Sets the step going, with the result of [`Self::forward`].
    pub(crate) fn start_sampling(
        &mut self,
        plan: StepPlan,
        hidden: Option<HiddenStates>,
    ) -> Result<PendingStep> {
        let hidden = hidden.map(|hidden| hidden.0);
        let output = self.sampler.start(&self.model, &plan.entries, hidden.as_ref())?;
        let hidden = hidden.filter(|_| self.draft_head.is_some());
        Ok(PendingStep { plan, hidden, output })
    }

    /// Waits for the oldest step that was started.
    pub(crate) fn finish(
        &mut self,
        PendingStep { plan, hidden, output }: PendingStep,
    ) -> Result<StepOutput> {
        let mut lists = output.wait()?.into_iter();
        let mut list_if = |is_asked_for: bool| match is_asked_for {
            true => lists.next().expect("every request has its list"),
            false => Vec::new(),
        };
        let entries = plan.entries.iter().map(|entry| EntryOutput {
            slot: entry.slot,
            scores: list_if(entry.score.is_some()),
            samples: list_if(entry.sample.is_some()),
            head_drafts: Vec::new(),
        });
        let mut output = StepOutput { entries: entries.collect(), ..StepOutput::default() };
        if let Some(head) = &mut self.draft_head {
            let (caches, sampler) = (&mut self.caches, &mut self.sampler);
            head.finish_step(&plan, hidden.as_ref(), &mut output, caches, sampler)?;
        }
        Ok(output)
    }

    /// Appends this rank's part of a cache to `bytes`.
    pub(crate) fn export_kv(
        &mut self,
        slot: Slot,
        span: &CacheSpan,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let cache = self.caches.get_mut(&slot).filter(|cache| cache.tokens() >= span.tokens.end);
        let cache = cache.ok_or_else(|| out_of_step(slot))?;
        Ok(self.model.export_cache(cache, span, bytes)?)
    }

    pub(crate) fn import_kv(
        &mut self,
        slot: Slot,
        span: &CacheSpan,
        bytes: &[u8],
    ) -> Result<Import> {
        let cache = self.caches.entry(slot).or_default();
        if cache.tokens() != span.tokens.start {
            return Err(out_of_step(slot));
        }
        match self.model.import_cache(cache, span, bytes) {
            Ok(()) => Ok(Import::Stored),
            Err(error @ exo_models::Error::Transfer(_)) => {
                tracing::warn!("{error}");
                Ok(Import::Rejected)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The draft head's logits after each of `following`, when the model has computed `prompt`.
    pub(crate) fn draft_logits(
        &self,
        prompt: &[u32],
        following: &[u32],
        prefill_chunk: usize,
    ) -> Option<Result<Vec<f32>>> {
        Some(self.draft_head.as_ref()?.logits(&self.model, prompt, following, prefill_chunk))
    }
}

pub(super) fn token_array(tokens: &[u32]) -> Array {
    Array::from_slice(tokens, &[ffi::dim(tokens.len())])
}

fn out_of_step(slot: Slot) -> Error {
    Error::Ring(format!("this rank's cache {slot} is not what the plan expects"))
}
