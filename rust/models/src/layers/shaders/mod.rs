//! What our Metal kernels share. Each is used only after it has agreed with the plain operations
//! on the machine at hand.

#[cfg(test)]
pub(crate) mod emulator;

use std::io::{self, Write};
use std::rc::Rc;

use mlx_rs::Array;

use crate::ffi::metal::{self, Kernel, Program};
use crate::weights::Weights;
use crate::{Device, Error, Result, ffi};

/// Threads in a SIMD group, on every Apple GPU.
pub(super) const LANES: usize = 32;

/// As a share of the largest value. It allows for one rounding to bfloat16, and for GPUs that
/// multiply float32 matrices at reduced precision.
const TOLERANCE: f32 = 0.02;

pub(crate) type Compile<'a> = &'a dyn Fn(&Program) -> Result<Box<dyn Kernel>>;

/// The kernels that `checked` makes, if the model runs on Metal and they pass.
pub(super) fn on_metal<T>(
    weights: &Weights,
    what: &str,
    checked: impl FnOnce(Compile) -> Result<T>,
) -> Option<Rc<T>> {
    if weights.backend().device() != Device::Metal {
        return None;
    }
    or_warning(checked(&metal::compile), what, &mut io::stderr()).map(Rc::new)
}

pub(super) fn or_warning<T>(kernels: Result<T>, what: &str, log: &mut impl Write) -> Option<T> {
    let warn = |error: &Error| {
        let outcome = "failed their check, so MLX's slower operations take their place";
        // With nowhere to write the warning, the model should still load.
        writeln!(log, "warning: the Metal kernels for {what} {outcome}: {error}").ok();
    };
    kernels.inspect_err(warn).ok()
}

/// Declarations to put before a kernel's body. MLX's template arguments would do, but it runs a
/// regular expression over them at every launch.
pub(super) fn constants(sizes: &[(&str, usize)], floats: &[(&str, f32)]) -> String {
    let sizes = sizes.iter().map(|(name, size)| format!("constexpr int {name} = {size};\n"));
    let floats =
        floats.iter().map(|(name, value)| format!("constexpr float {name} = {value:.8e}f;\n"));
    sizes.chain(floats).collect()
}

pub(super) fn agree(what: &str, found: &Array, expected: &Array) -> Result<()> {
    let (found, expected) = (ffi::to_floats(found)?, ffi::to_floats(expected)?);
    let limit = TOLERANCE * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let is_close = |(found, expected): &(&f32, &f32)| (*found - *expected).abs() <= limit;
    match found.iter().zip(&expected).find(|pair| !is_close(pair)) {
        Some((found, expected)) => {
            Err(Error::Mlx(format!("the {what} has {found} where {expected} is right")))
        }
        None => Ok(()),
    }
}

/// The same arbitrary numbers on every run.
#[derive(Default)]
pub(super) struct Noise(u32);

impl Noise {
    pub(super) fn between(&mut self, low: f32, high: f32, count: usize) -> Vec<f32> {
        let next = |_| {
            self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            low + (high - low) * (self.0 as f32 / u32::MAX as f32)
        };
        (0..count).map(next).collect()
    }

    pub(super) fn array(&mut self, shape: [usize; 2]) -> Array {
        Array::from_slice(&self.between(-2.0, 2.0, shape[0] * shape[1]), &ffi::dims(shape))
    }
}
