//! What a rank of a split starts a step from, where its plan does not say enough.

use exo_models::Group;
use exo_models::ffi::Placeholder;
use mlx_rs::Dtype;

use super::hidden_states::HiddenStates;
use crate::error::Result;
use crate::protocol::{Entry, InputTokens, StepPlan};

pub(crate) enum StepInput<'a> {
    /// On a pipeline's later ranks.
    Hidden(HiddenStates),
    /// On a pipeline's first rank, while the last is still sampling some of the tokens.
    LateTokens(&'a LateTokens),
    /// In a tensor split. Pending tokens go from rank 0 to the others inside the graph.
    SharedTokens(Group),
}

/// A step's tokens, to be filled in after its graph has been built and before it is evaluated.
pub(crate) struct LateTokens(pub(super) Placeholder);

impl LateTokens {
    pub(crate) fn of(plan: &StepPlan) -> Result<Self> {
        let rows = plan.entries.iter().map(Entry::rows).sum();
        Ok(Self(Placeholder::new(&[rows], Dtype::Uint32)?))
    }

    /// Every token of `plan` is known by now.
    pub(crate) fn fill(self, plan: &StepPlan) {
        let tokens = plan.entries.iter().flat_map(|entry| entry.input.known());
        self.0.fill(bytemuck::cast_slice(&tokens.copied().collect::<Vec<u32>>()));
    }
}

impl StepPlan {
    pub(crate) fn has_pending_tokens(&self) -> bool {
        self.entries.iter().any(|entry| entry.input == InputTokens::Pending)
    }
}
