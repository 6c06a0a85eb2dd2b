//! Multi-token prediction heads that are one more layer of their model, with a cache of their own.

mod deepseek_v3;
mod deepseek_v4;
mod layer;
mod nemotron_h;
mod qwen;

use exo_checkpoint::{Family, ModelConfig};

use self::deepseek_v4::DeepseekV4Head;
use self::layer::MtpLayer;
use super::draft_layer::DraftLayer;
use crate::error::Result;
use crate::layers::Weights;

/// `weights` is the head's own prefix, and the model has a `draft_layer`.
pub(crate) fn load(weights: &Weights, model: &ModelConfig) -> Result<Box<dyn DraftLayer>> {
    let layout = match model.family {
        Family::DeepseekV4(hyper) => {
            return Ok(Box::new(DeepseekV4Head::load(weights, model, hyper)?));
        }
        Family::Qwen3Next => qwen::layout(weights, model)?,
        Family::NemotronH => nemotron_h::layout(weights),
        _ => deepseek_v3::layout(weights),
    };
    Ok(Box::new(MtpLayer::load(&layout, model)?))
}
