//! Sinkhorn's normalisation: in MLX's own operations, or in our Metal kernel.

use mlx_rs::{Array, Dtype, ops};

use crate::error::Result;
use crate::mlx::ffi;
use crate::mlx::ffi::metal::{Kernel, Launch, Program};
use crate::mlx::shaders::{Compile, LANES, Noise, agree, constants};
use crate::ops::spec::Sinkhorn;

impl Sinkhorn {
    /// Takes and gives `[rows, size * size]`.
    pub(super) fn plain(self, logits: &Array) -> Result<Array> {
        let (size, floor) = (ffi::dim(self.size), Array::from_f32(self.floor));
        let squares = logits.reshape(&[-1, size, size])?;
        let mut squares = ops::softmax_axis(squares, 2, None)?.add(&floor)?;
        for axis in [1, 2].into_iter().cycle().take(self.passes) {
            squares = squares.divide(squares.sum_axis(axis, true)?.add(&floor)?)?;
        }
        Ok(squares.reshape(logits.shape())?)
    }
}

/// One launch in place of over a hundred.
pub(super) struct MetalSinkhorn(Box<dyn Kernel>);

impl MetalSinkhorn {
    /// Fails if the kernel does, or if it gives other results than the plain operations.
    pub(super) fn checked(sinkhorn: Sinkhorn, compile: Compile) -> Result<Self> {
        let Sinkhorn { size, passes, floor } = sinkhorn;
        let constants = constants(&[("STREAMS", size), ("PASSES", passes)], &[("FLOOR", floor)]);
        let metal = Self(compile(&Program {
            name: "sinkhorn",
            body: constants + include_str!("sinkhorn.metal"),
            inputs: &[c"logits"],
            outputs: &[c"mixing"],
        })?);
        let logits = Noise::default().array([LANES + 1, size * size]);
        agree("mixing", &metal.run(&logits)?, &sinkhorn.plain(&logits)?)?;
        Ok(metal)
    }

    /// As [`Sinkhorn::plain`].
    pub(super) fn run(&self, logits: &Array) -> Result<Array> {
        let shape @ [rows, _] = [0, 1].map(|axis| logits.dim(axis) as usize);
        let mut outputs = self.0.launch(&Launch {
            inputs: &[logits],
            outputs: &[(shape, Dtype::Float32)],
            grid: [rows.next_multiple_of(LANES), 1, 1],
            threads: LANES,
        })?;
        Ok(outputs.remove(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mlx::shaders::emulator::{emulate, start};

    const SINKHORN: Sinkhorn = Sinkhorn { size: 3, passes: 3, floor: 0.05 };

    #[test]
    fn the_metal_source_passes_its_check_and_agrees_with_the_cpu() {
        let _turn = start();
        let (metal, logits) = (
            MetalSinkhorn::checked(SINKHORN, &emulate("", "")).unwrap(),
            Noise::default().array([2, 9]),
        );
        let mut expected = ffi::to_floats(&logits).unwrap();
        expected.chunks_mut(9).for_each(|entries| SINKHORN.in_place(entries));
        let found = ffi::to_floats(&metal.run(&logits).unwrap()).unwrap();
        assert_eq!(found.len(), expected.len());
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-6)
        );
    }

    #[test]
    fn a_kernel_that_starts_with_the_rows_fails_its_check() {
        let _turn = start();
        let error =
            MetalSinkhorn::checked(SINKHORN, &emulate("% 2 == 0", "% 2 == 1")).err().unwrap();
        assert!(error.to_string().contains("the mixing has"), "{error}");
    }
}
