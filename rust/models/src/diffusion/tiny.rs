//! The tiny pipelines of `tests/diffusion`, and what diffusers computed with them.

#[path = "../../../../tests/diffusion/folders.rs"]
mod folders;

use std::sync::Arc;

use exo_checkpoint::Dtype as Stored;
use exo_checkpoint::diffusion::Pipeline;
use exo_kernels::{Cpu, Isa};
use mlx_rs::{Array, Dtype};

pub(super) use self::folders::CASES;
use super::{Conditioning, Geometry, Grid};
/// Loads MLX. A test holds what this gives for as long as it has arrays.
pub(super) use crate::mlx::shaders::emulator::start;
use crate::{Backend, Device, ffi};

/// Our kernels, and MLX's operations.
pub(super) fn backends() -> [Backend; 2] {
    [Backend::Kernels(Arc::new(Cpu::new(Isa::best(), 1))), Backend::Mlx { device: Device::Cpu }]
}

/// The largest difference, as a share of the largest expected value. A NaN makes it infinite.
pub(super) fn error(found: &Array, expected: &Array) -> f32 {
    assert_eq!(found.shape(), expected.shape());
    let [found, expected] = [found, expected].map(|array| ffi::to_floats(array).unwrap());
    let distance = |(a, b): (&f32, &f32)| if a.is_nan() { f32::INFINITY } else { (a - b).abs() };
    let worst = found.iter().zip(&expected).map(distance).fold(0.0, f32::max);
    worst / expected.iter().map(|value| value.abs()).fold(0.0, f32::max)
}

pub(super) struct Tiny {
    pub(super) pipeline: Pipeline,
}

impl Tiny {
    /// With its floats stored as float32.
    pub(super) fn open(name: &str) -> Self {
        Self::open_as(name, "F32")
    }

    pub(super) fn open_as(name: &str, dtype: &str) -> Self {
        Self { pipeline: Pipeline::open(folders::folder_as(name, dtype)).unwrap() }
    }

    pub(super) fn recorded(&self, record: &str) -> Recorded {
        Recorded(folders::Record::beside(self.pipeline.dir(), record))
    }
}

/// `reference.run` lists the names. A `prefix` is empty, or `negative.`.
pub(super) struct Recorded(folders::Record);

impl std::ops::Deref for Recorded {
    type Target = folders::Record;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Recorded {
    pub(super) fn array(&self, name: &str) -> Array {
        let dtype = match self.entry(name).dtype {
            Stored::F32 => Dtype::Float32,
            Stored::U32 => Dtype::Uint32,
            Stored::U8 => Dtype::Uint8,
            other => panic!("{name} has type {other}"),
        };
        let fill = |bytes: &mut [u8]| {
            bytes.copy_from_slice(self.bytes(name));
            Ok(())
        };
        ffi::array_from(self.shape(name), dtype, fill).unwrap()
    }

    /// After so many steps.
    pub(super) fn latents(&self, steps: usize) -> Array {
        let [_, tokens, width] = self.shape("latents").try_into().unwrap();
        let values = self.floats("latents");
        let own = values.chunks(tokens * width).nth(steps).unwrap();
        Array::from_slice(own, &ffi::dims([tokens, width]))
    }

    pub(super) fn conditioning(&self, prefix: &str) -> Conditioning {
        let pooled = self.has("pooled").then(|| self.array("pooled").reshape(&[1, -1]).unwrap());
        Conditioning { text: self.array(&format!("{prefix}text")), pooled }
    }

    pub(super) fn geometry(&self, prefix: &str) -> Geometry {
        let inputs = (0..).map(|index| format!("input.{index}.pixels"));
        let inputs = inputs.take_while(|name| self.has(name));
        Geometry {
            text_tokens: self.shape(&format!("{prefix}text"))[0],
            grid: Grid::of(self.size("picture")),
            input_grids: inputs.map(|name| Grid::of(self.size(&name))).collect(),
        }
    }
}
