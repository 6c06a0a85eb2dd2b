//! A whole model's hidden states, as transformers numbers them: state 0 is the first layer's input,
//! state `i` is the result of `i` layers, and the last one has had the final norm too.

use exo_checkpoint::Family;
use mlx_rs::{Array, Dtype};

use super::Model;
use crate::architectures::Readout;
use crate::cache::Step;
use crate::error::Result;

impl Model {
    /// Whether a token has one vector between layers. Otherwise it has several residual streams,
    /// which only the last state merges.
    pub fn has_inner_states(&self) -> bool {
        !matches!(
            self.config.family,
            Family::DeepseekV4(_) | Family::DeepseekV41(_) | Family::AttentionResiduals { .. }
        )
    }

    /// Runs a step of text, and gives its states from 0 to [`crate::ModelInfo::layers`], or only
    /// the last without [`Self::has_inner_states`]. Each is `[rows, hidden_size]`. The caches hold
    /// the step once the last has been evaluated.
    pub fn hidden_states(&self, step: &mut Step) -> Result<Vec<Array>> {
        assert_eq!(self.blocks.len(), self.info.layers, "only a lone rank has every state");
        let mut states = Vec::new();
        let mut hidden = self.embed(step)?.as_dtype(self.info.dtype)?;
        for block in &self.blocks {
            if self.has_inner_states() {
                states.push(block.input_state(&hidden, step)?);
            }
            hidden = block.forward(&hidden, step)?;
        }
        states.push(self.final_state(hidden)?);
        Ok(states)
    }

    fn final_state(&self, hidden: Array) -> Result<Array> {
        let head = match (&self.head, self.readout.first()) {
            (Some(head), _) => head.as_ref(),
            (None, Some(Readout::NextToken { head, .. })) => head,
            _ => return self.last_hidden_state(hidden),
        };
        // A head's norm also divides by this, to save dividing the logits.
        let logits_scaling = Array::from_f32(self.config.wiring.logits_scaling);
        Ok(head.norm.forward(&hidden)?.as_dtype(Dtype::Float32)?.multiply(logits_scaling)?)
    }
}
