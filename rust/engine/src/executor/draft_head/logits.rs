//! The head's logits for given tokens, outside the batch.

use std::collections::HashMap;
use std::rc::Rc;

use exo_models::{Cache, Model, Step, ffi};
use mlx_rs::Array;

use super::sequences::Sequences;
use super::states::u32_array;
use super::step::{Sampled, SampledEntry};
use super::{DraftHead, SampledStep};
use crate::error::Result;

impl DraftHead {
    /// The logits after each of `following`, row by row, when the model has computed only `prompt`.
    /// Neither is empty.
    pub(in crate::executor) fn logits(
        &self,
        model: &Model,
        prompt: &[u32],
        following: &[u32],
        prefill_chunk: usize,
    ) -> Result<Vec<f32>> {
        let mut own =
            Self { head: Rc::clone(&self.head), sequences: Sequences::default(), ..*self };
        let slot = 0;
        let mut caches = HashMap::<_, Cache>::new();
        let mut rows = Vec::new();
        for chunk in prompt.chunks(prefill_chunk) {
            let cache = caches.entry(slot).or_default();
            let (position, end) = (cache.tokens(), cache.tokens() + chunk.len());
            let mut step = Step::new(u32_array(chunk.iter().copied()));
            step.push(cache, chunk.len());
            let hidden = model.forward(&model.embed(&step)?, &mut step)?;
            ffi::evaluate([&hidden])?;

            let last =
                Sampled { slot, position: end, token: following[0], num_drafts: following.len() };
            let sampled = (end == prompt.len()).then_some(last);
            let entries =
                [SampledEntry { slot, position, tokens: Some(chunk), settled: end, sampled }];
            let step = SampledStep { changes: &[], entries: &entries, hidden: Some(&hidden) };
            own.run(&step, &mut caches, |_, depth, logits: &Array| {
                rows.extend(ffi::to_floats(logits)?);
                Ok(u32_array([following.get(depth + 1).copied().unwrap_or_default()]))
            })?;
        }
        Ok(rows)
    }
}
