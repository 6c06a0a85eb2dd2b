//! Passes a step to the next rank: its plan over our link, and its hidden states over that link
//! too, or through MLX's group if the ring has one.

use crate::error::Result;
use crate::executor::HiddenStates;
use crate::protocol::{Activations, RingMessage, StepPlan};
use crate::ring::Ring;

/// `hidden` must be evaluated, because the next rank spins a core while it waits in MLX's receive.
pub(super) fn send_step(ring: &Ring, plan: StepPlan, hidden: Option<&HiddenStates>) -> Result<()> {
    let message = RingMessage::Step { plan, activations: hidden.map(HiddenStates::describe) };
    match (hidden, ring.group) {
        (None, _) => ring.send(&message),
        (Some(hidden), None) => hidden.with_bytes(|bytes| ring.send_with_payload(&message, bytes)),
        (Some(hidden), Some(group)) => {
            ring.send(&message)?;
            hidden.send(group, ring.rank + 1)
        }
    }
}

pub(super) fn receive_hidden_states(
    ring: &Ring,
    activations: Activations,
    payload: &[u8],
) -> Result<HiddenStates> {
    match ring.group {
        Some(group) => HiddenStates::receive(activations, group, ring.rank - 1),
        None => HiddenStates::from_bytes(activations, payload),
    }
}
