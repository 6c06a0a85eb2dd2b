//! Grammars' masks, for the entries of constrained replies.
//!
//! Only sampling needs the mask. So where rank 0 samples, a constrained reply runs ahead like any
//! other, and its mask is computed while the device runs the layers.

use exo_types::runner::RequestId;

use super::Scheduler;
use super::sequence::Sequence;
use super::speculation::Grammars;
use crate::protocol::{Entry, InputTokens, StepPlan};

impl Scheduler {
    /// Whether its next step must not be planned until its latest token's mask is ready.
    pub(super) fn needs_mask_first(&self, sequence: &Sequence, grammars: &dyn Grammars) -> bool {
        let job = &sequence.job;
        job.is_constrained
            && (!self.limits.shares_device() || job.had_late_mask || !grammars.is_quick(job.id))
    }

    /// For the entries whose tokens are known. Speculation has seen the mask after each draft.
    pub(super) fn add_masks(&self, entries: &mut [Entry], grammars: &mut dyn Grammars) {
        for entry in entries.iter_mut().filter(|entry| entry.input != InputTokens::Pending) {
            let sequence = self.running.iter().find(|sequence| sequence.slot == entry.slot);
            let Sequence { job, drafts, .. } = sequence.expect("it has just been planned");
            let Some(request) = entry.sample.as_mut().filter(|_| job.is_constrained) else {
                continue;
            };
            let (tokens, num_sent) = (drafts.tokens(), drafts.num_sent());
            for length in num_sent - request.num_draft_tokens..=num_sent {
                let mask = grammars.mask_after(job.id, &tokens[..length]);
                request.masks.push(mask.expect("the mask was ready").0.clone());
            }
        }
    }

    /// The requests that `plan` lacks a mask for. If there are any, it is sampled only after the
    /// plans before it have been recorded, and then [`Self::add_missing_masks`] has been called.
    pub(crate) fn missing_masks(&self, plan: &StepPlan) -> Vec<RequestId> {
        plan.entries.iter().filter_map(|entry| self.missing_mask(entry)).collect()
    }

    /// A reply whose mask is not ready would hold up the step, and a recurrent layer cannot take
    /// its row back. So it is preempted, which drops its sample, and it never runs ahead again.
    pub(crate) fn add_missing_masks(&mut self, plan: &mut StepPlan, grammars: &mut dyn Grammars) {
        for entry in &mut plan.entries {
            let Some(id) = self.missing_mask(entry) else { continue };
            if let Some((mask, _)) = grammars.mask_after(id, &[]) {
                entry.sample.as_mut().expect("it decodes").masks.push(mask.clone());
            } else {
                let index = self.running_index(id).expect("its job has just been found");
                self.running[index].job.had_late_mask = true;
                self.preempt(index);
            }
        }
    }

    fn missing_mask(&self, entry: &Entry) -> Option<RequestId> {
        let job = self.job_in(entry.slot)?;
        (job.is_constrained && entry.input == InputTokens::Pending).then_some(job.id)
    }
}
