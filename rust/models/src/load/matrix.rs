//! Weights that have been read, in the checkpoint's own format.

use std::ffi::CStr;

use exo_checkpoint::GgufType;
use exo_kernels::Nested;
use mlx_rs::Array;

use crate::error::Result;
use crate::mlx::ffi::Quantized;

/// `[outputs, inputs]`, or a stack of those.
pub(crate) enum Matrix {
    Dense(Array),
    Quantized(Quantized),
}

/// The modes of GGUF's K-quants, which only our kernels take. Such a matrix has no biases, and two
/// words of factors where another has a scale.
pub(crate) const NESTED_MODES: [(GgufType, &CStr, Nested); 6] = [
    (GgufType::Q2_K, c"q2_k", Nested::Q2K),
    (GgufType::Q3_K, c"q3_k", Nested::Q3K),
    (GgufType::Q4_K, c"q4_k", Nested::Q4K),
    (GgufType::Q5_K, c"q5_k", Nested::Q5K),
    (GgufType::Q6_K, c"q6_k", Nested::Q6K),
    (GgufType::IQ4_XS, c"iq4_xs", Nested::Iq4Xs),
];

pub(crate) struct LinearWeights {
    pub(crate) matrix: Matrix,
    /// One value for each output, in any shape.
    pub(crate) bias: Option<Array>,
}

/// What checkpoints call the gate, up and down projections.
pub(crate) const MLP_NAMES: [[&str; 3]; 3] =
    [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"], ["gate_proj", "fc1", "fc2"]];

/// What they call one matrix of the gate's rows and then the up projection's, and the down one.
pub(crate) const FUSED_MLP_NAMES: [[&str; 2]; 2] =
    [["gate_up_proj", "down_proj"], ["input_linear", "output_linear"]];

/// Something for each projection of an MLP.
pub(crate) struct MlpParts<T> {
    /// Unset where the activation takes one operand.
    pub(crate) gate_proj: Option<T>,
    pub(crate) up_proj: T,
    pub(crate) down_proj: T,
}

impl<T> MlpParts<T> {
    pub(crate) fn any(&self, holds: impl Fn(&T) -> bool) -> bool {
        self.gate_proj.iter().chain([&self.up_proj, &self.down_proj]).any(holds)
    }

    /// In the order in which they are used, which is how our kernels want them in memory.
    pub(crate) fn try_map<U>(&self, convert: impl Fn(&T) -> Result<U>) -> Result<MlpParts<U>> {
        Ok(MlpParts {
            gate_proj: self.gate_proj.as_ref().map(&convert).transpose()?,
            up_proj: convert(&self.up_proj)?,
            down_proj: convert(&self.down_proj)?,
        })
    }
}
