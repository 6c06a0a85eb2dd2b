//! What turns a text's pooled hidden state into a model's result.

use mlx_rs::{Array, Dtype, ops};

use super::architecture::Head;
use crate::error::Result;
use crate::layers::Linear;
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
