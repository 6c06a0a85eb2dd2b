//! What turns a text's pooled hidden state into a model's result.

use exo_checkpoint::DenseConfig;
use mlx_rs::{Array, Dtype, ops};

use super::architecture::Head;
use crate::error::Result;
use crate::layers::{Linear, Split, Weights};
use crate::mlx::ffi;

/// One stage, from `[texts, inputs]` to `[texts, outputs]`.
pub(crate) enum Readout {
    Linear(Linear),
    Tanh,
    /// The logit of `yes` less that of `no`, from a row that has not had the final norm.
    NextToken {
        head: Head,
        yes: u32,
        no: Option<u32>,
    },
}

impl Readout {
    /// The stages of sentence-transformers' Dense modules.
    pub(crate) fn dense<'a>(
        weights: &Weights,
        hidden_size: usize,
        modules: impl Iterator<Item = &'a DenseConfig>,
    ) -> Result<Vec<Self>> {
        let (mut stages, mut inputs) = (Vec::new(), hidden_size);
        for module @ &DenseConfig { folder, out_features, bias, tanh } in modules {
            let (place, shape) = (weights.at(folder), [out_features, inputs]);
            let linear = if module.has_own_file() { place.at("linear") } else { place };
            stages.push(Self::Linear(Linear::load(&linear, shape, bias, Split::Replicated)?));
            stages.extend(tanh.then_some(Self::Tanh));
            inputs = out_features;
        }
        Ok(stages)
    }

    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        match self {
            Self::Linear(linear) => linear.forward(input),
            Self::Tanh => Ok(ops::tanh(input)?),
            Self::NextToken { head, yes, no } => {
                let logits = head.forward(input)?;
                let logit = |token: u32| -> Result<Array> {
                    let column = token as usize..token as usize + 1;
                    Ok(ffi::narrow(&logits, 1, column)?.as_dtype(Dtype::Float32)?)
                };
                match no {
                    Some(no) => Ok(logit(*yes)?.subtract(logit(*no)?)?),
                    None => logit(*yes),
                }
            }
        }
    }
}
