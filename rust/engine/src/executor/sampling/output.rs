//! A step's samples, which may still be computing.

use exo_models::ffi;
use mlx_rs::Array;

use super::graph::Draws;
use crate::error::Result;
use crate::protocol::Sample;

/// The answer to one request of a plan.
pub(super) enum Answer {
    Ready(Vec<Sample>),
    /// Rows of the step's [`Draws`]: one before each draft token, and one after the last.
    InGraph {
        first_row: usize,
        draft_tokens: Vec<u32>,
    },
}

#[derive(Default)]
pub(crate) struct PendingOutput {
    pub(super) answers: Vec<Answer>,
    pub(super) draws: Option<Draws>,
    /// What to wait for in a step that has no draws.
    pub(super) hidden: Option<Array>,
}

impl PendingOutput {
    pub(super) fn arrays(&self) -> Vec<&Array> {
        match &self.draws {
            Some(draws) => draws.arrays(),
            None => Vec::from_iter(&self.hidden),
        }
    }

    /// It adds nothing to the graph, which would queue behind the next step.
    pub(crate) fn wait(self) -> Result<Vec<Vec<Sample>>> {
        ffi::evaluate(self.arrays())?;
        let mut rows = self.draws.map(|draws| draws.read()).transpose()?.unwrap_or_default();
        let read = |answer| match answer {
            Answer::Ready(samples) => Ok(samples),
            Answer::InGraph { first_row, draft_tokens } => {
                verify_drafts(&draft_tokens, |offset| Ok(rows[first_row + offset].take()))
            }
        };
        self.answers.into_iter().map(read).collect()
    }
}

/// Takes row after row, until a draft token is rejected or a row's logits are not numbers. Each row
/// is sampled exactly as it would be alone, so speculation cannot change a reply.
pub(super) fn verify_drafts(
    draft_tokens: &[u32],
    mut sample_row: impl FnMut(usize) -> Result<Option<Sample>>,
) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    while let Some(sample) = sample_row(samples.len())? {
        let is_accepted = draft_tokens.get(samples.len()) == Some(&sample.token);
        samples.push(sample);
        if !is_accepted {
            break;
        }
    }
    Ok(samples)
}
