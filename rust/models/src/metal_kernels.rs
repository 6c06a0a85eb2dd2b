//! Our Metal kernels, for trying without a model. A model drops one that fails, with a warning.

use exo_kernels::Rule;
use mlx_rs::Dtype;

use crate::Result;
use crate::ffi::metal;
use crate::layers::shaders::Compile;
use crate::layers::{hyper, recurrent};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetalKernel {
    GatedDelta,
    Mamba,
    Sinkhorn,
}

impl MetalKernel {
    pub const ALL: [Self; 3] = [Self::GatedDelta, Self::Mamba, Self::Sinkhorn];

    pub fn name(self) -> &'static str {
        match self {
            Self::GatedDelta => "gated delta",
            Self::Mamba => "Mamba-2",
            Self::Sinkhorn => "Sinkhorn",
        }
    }

    /// Compiles it for a real model's head size, and compares it with MLX's plain operations.
    pub fn check(self) -> Result<()> {
        self.check_with(&metal::compile)
    }

    fn check_with(self, compile: Compile) -> Result<()> {
        match self {
            Self::GatedDelta => recurrent::check_metal(Rule::Delta, Dtype::Bfloat16, compile),
            Self::Mamba => {
                let rule = Rule::Mamba { shortest_step: 0.001, longest_step: 100.0 };
                recurrent::check_metal(rule, Dtype::Bfloat16, compile)
            }
            Self::Sinkhorn => hyper::check_metal(compile),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layers::shaders::emulator::{emulate, start};

    #[test]
    fn each_check_passes_its_kernel_and_fails_a_wrong_one() {
        let _turn = start();
        for (kernel, old, new) in [
            (MetalKernel::GatedDelta, "(given - recalled)", "given"),
            (MetalKernel::Mamba, "&& tap > 0", "&& tap > 1"),
            (MetalKernel::Sinkhorn, "metal::exp(", "metal::exp(-"),
        ] {
            kernel.check_with(&emulate("", "")).unwrap();
            let error = kernel.check_with(&emulate(old, new)).unwrap_err();
            assert!(error.to_string().contains("is right"), "{kernel:?}: {error}");
        }
    }
}
