//! Passes a step to the next rank.
//!
//! In a pipeline that takes two messages. The plan goes before this rank computes, so that the next
//! rank builds its graph meanwhile. The hidden states follow, over our link or through MLX's group.

use crate::error::Result;
use crate::executor::HiddenStates;
use crate::protocol::{Entry, RingMessage, StepPlan};
use crate::ring::Ring;

/// Leaves out what only rank 0 needs, such as a grammar's masks.
pub(super) fn send_tensor_plan(ring: &Ring, plan: &StepPlan) -> Result<()> {
    let unsampled =
        |entry: &Entry| Entry { score: None, start: None, sample: None, ..entry.clone() };
    let entries = plan.entries.iter().map(unsampled).collect();
    let plan = StepPlan { changes: plan.changes.clone(), entries, traced: plan.traced };
    ring.send(&RingMessage::Step { plan, activations: None })
}

/// [`send_hidden_states`] must follow, with the same `hidden`.
pub(super) fn send_pipeline_plan(
    ring: &Ring,
    plan: StepPlan,
    hidden: Option<&HiddenStates>,
) -> Result<()> {
    ring.send(&RingMessage::Step { plan, activations: hidden.map(HiddenStates::describe) })
}

/// `hidden` has been evaluated. This does not wait for it to arrive.
pub(super) fn send_hidden_states(
    ring: &Ring,
    hidden: Option<&HiddenStates>,
    stage_seconds: Vec<f32>,
) -> Result<()> {
    let message = RingMessage::Computed { stage_seconds };
    match (hidden, ring.group) {
        (None, _) => ring.send(&message),
        (Some(hidden), None) => hidden.with_bytes(|bytes| ring.send_with_payload(&message, bytes)),
        (Some(hidden), Some(group)) => {
            ring.send(&message)?;
            hidden.start_sending(group, ring.rank + 1)
        }
    }
}
