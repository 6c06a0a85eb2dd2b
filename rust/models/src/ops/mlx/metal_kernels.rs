//! Our Metal kernels. A model drops one that fails its check, with a warning.

use std::rc::Rc;

use mlx_rs::Dtype;

use super::recurrence::MetalRecurrence;
use super::sinkhorn::MetalSinkhorn;
use crate::error::Result;
use crate::mlx::ffi::metal;
use crate::mlx::shaders::{CheckedKernels, Compile};
use crate::ops::spec::{RecurrentShape, Rule, Sinkhorn};

/// Those that one model's layers share. Each is checked when the first layer that needs it has
/// loaded, so on a shape that the checkpoint bears out.
#[derive(Default)]
pub(crate) struct MetalKernels {
    recurrence: CheckedKernels<(RecurrentShape, Dtype), MetalRecurrence>,
    sinkhorn: CheckedKernels<Sinkhorn, MetalSinkhorn>,
}

impl MetalKernels {
    pub(super) fn recurrence(
        &self,
        shape: RecurrentShape,
        dtype: Dtype,
    ) -> Option<Rc<MetalRecurrence>> {
        let check = || MetalRecurrence::checked(&shape, dtype, &metal::compile);
        self.recurrence.get("recurrent layers", (shape, dtype), check)
    }

    pub(super) fn sinkhorn(&self, sinkhorn: Sinkhorn) -> Option<Rc<MetalSinkhorn>> {
        let check = || MetalSinkhorn::checked(sinkhorn, &metal::compile);
        self.sinkhorn.get("hyper-connections", sinkhorn, check)
    }
}

/// For trying one without a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetalKernel {
    GatedDelta,
    KimiDelta,
    Mamba,
    Sinkhorn,
}

impl MetalKernel {
    pub const ALL: [Self; 4] = [Self::GatedDelta, Self::KimiDelta, Self::Mamba, Self::Sinkhorn];

    pub fn name(self) -> &'static str {
        match self {
            Self::GatedDelta => "gated delta",
            Self::KimiDelta => "Kimi delta",
            Self::Mamba => "Mamba-2",
            Self::Sinkhorn => "Sinkhorn",
        }
    }

    /// Compiles it for a real model's head size, and compares it with MLX's plain operations.
    pub fn check(self) -> Result<()> {
        self.check_with(&metal::compile)
    }

    fn check_with(self, compile: Compile) -> Result<()> {
        let check_recurrence = |rule: Rule, value_head_dim| {
            let (groups, heads_per_group) = if rule.is_kimi_delta() { (2, 1) } else { (1, 2) };
            let shape = RecurrentShape {
                rule,
                groups,
                heads_per_group,
                key_head_dim: 128,
                value_head_dim,
                conv_kernel: 4,
                epsilon: 1e-6,
            };
            MetalRecurrence::checked(&shape, Dtype::Bfloat16, compile).map(drop)
        };
        match self {
            Self::GatedDelta => check_recurrence(Rule::GatedDelta, 128),
            Self::KimiDelta => check_recurrence(Rule::KimiDelta { lower_bound: Some(-5.0) }, 128),
            Self::Mamba => check_recurrence(Rule::Mamba { dt_min: 0.001, dt_max: 100.0 }, 64),
            Self::Sinkhorn => {
                let sinkhorn = Sinkhorn { size: 4, passes: 39, floor: 1e-6 };
                MetalSinkhorn::checked(sinkhorn, compile).map(drop)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mlx::shaders::emulator::{emulate, start};

    #[test]
    fn each_check_passes_its_kernel_and_fails_a_wrong_one() {
        let _turn = start();
        for (kernel, old, new) in [
            (MetalKernel::GatedDelta, "(given - kv_mem)", "given"),
            (MetalKernel::KimiDelta, "first_decay + member * SHARE", "first_decay"),
            (MetalKernel::Mamba, "&& tap > 0", "&& tap > 1"),
            (MetalKernel::Sinkhorn, "metal::exp(", "metal::exp(-"),
        ] {
            kernel.check_with(&emulate("", "")).unwrap();
            let error = kernel.check_with(&emulate(old, new)).unwrap_err();
            assert!(error.to_string().contains("is right"), "{kernel:?}: {error}");
        }
    }
}
