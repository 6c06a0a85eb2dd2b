//! What our Metal kernels share. Each is used only after it has agreed with the plain operations
//! on the machine at hand.

#[cfg(test)]
pub(crate) mod emulator;

use std::cell::RefCell;
use std::rc::Rc;

use mlx_rs::Array;

use super::ffi;
use super::ffi::metal::{Kernel, Program};
use crate::error::{Error, Result};

/// Threads in a SIMD group, on every Apple GPU.
pub(crate) const LANES: usize = 32;

/// As a share of the largest value. It allows for one rounding to bfloat16, and for GPUs that
/// multiply float32 matrices at reduced precision.
const TOLERANCE: f32 = 0.02;

pub(crate) type Compile<'a> = &'a dyn Fn(&Program) -> Result<Box<dyn Kernel>>;

/// One kind of kernel, compiled and checked once for each shape that a model has.
pub(crate) struct CheckedKernels<S, K>(RefCell<Vec<(S, Option<Rc<K>>)>>);

impl<S, K> Default for CheckedKernels<S, K> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<S: PartialEq, K> CheckedKernels<S, K> {
    /// What `check` made the first time that `shape` was asked for. If it failed, this is `None`,
    /// and a warning has been logged.
    pub(crate) fn get(
        &self,
        what: &str,
        shape: S,
        check: impl FnOnce() -> Result<K>,
    ) -> Option<Rc<K>> {
        let mut known = self.0.borrow_mut();
        if let Some((_, kernel)) = known.iter().find(|(other, _)| *other == shape) {
            return kernel.clone();
        }
        let kernel = match check() {
            Ok(kernel) => Some(Rc::new(kernel)),
            Err(error) => {
                tracing::warn!(
                    "the Metal kernels for {what} failed their check, so MLX's slower \
                     operations take their place: {error}"
                );
                None
            }
        };
        known.push((shape, kernel.clone()));
        kernel
    }
}

/// Declarations to put before a kernel's body. MLX's template arguments would do, but it runs a
/// regular expression over them at every launch.
pub(crate) fn constants(sizes: &[(&str, usize)], floats: &[(&str, f32)]) -> String {
    let sizes = sizes.iter().map(|(name, size)| format!("constexpr int {name} = {size};\n"));
    let floats =
        floats.iter().map(|(name, value)| format!("constexpr float {name} = {value:.8e}f;\n"));
    sizes.chain(floats).collect()
}

pub(crate) fn agree(what: &str, found: &Array, expected: &Array) -> Result<()> {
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
pub(crate) struct Noise(u32);

impl Noise {
    pub(crate) fn between(&mut self, low: f32, high: f32, count: usize) -> Vec<f32> {
        let next = |_| {
            self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            low + (high - low) * (self.0 as f32 / u32::MAX as f32)
        };
        (0..count).map(next).collect()
    }

    pub(crate) fn array(&mut self, shape: [usize; 2]) -> Array {
        Array::from_slice(&self.between(-2.0, 2.0, shape[0] * shape[1]), &ffi::dims(shape))
    }
}
