//! The activations that pass from one pipeline rank to the next.

use exo_models::{Group, ffi};
use mlx_rs::{Array, Dtype};

use crate::error::{Error, Result};
use crate::protocol::Activations;

/// `[rows, width]`, in the type that they were computed in. They may not be evaluated yet.
pub(crate) struct HiddenStates(pub(super) Array);

impl HiddenStates {
    pub(crate) fn describe(&self) -> Activations {
        let shape = [self.0.dim(0) as usize, self.0.dim(1) as usize];
        Activations { shape, dtype: self.0.dtype().into() }
    }

    pub(crate) fn evaluate(&self) -> Result<()> {
        Ok(ffi::evaluate([&self.0])?)
    }

    pub(crate) fn with_bytes(&self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        ffi::with_bytes(&self.0, read)?
    }

    pub(crate) fn from_bytes(activations: Activations, bytes: &[u8]) -> Result<Self> {
        let (dtype, value_bytes) = float_type(activations)?;
        let [rows, width] = activations.shape;
        let expected = rows.checked_mul(width).and_then(|count| count.checked_mul(value_bytes));
        if expected != Some(bytes.len()) {
            return Err(Error::ring("the activations do not match their shape"));
        }
        let array = ffi::array_from(&activations.shape, dtype, |buffer| {
            buffer.copy_from_slice(bytes);
            Ok(())
        })?;
        Ok(Self(array))
    }

    pub(crate) fn send(&self, group: Group, to_rank: usize) -> Result<()> {
        Ok(group.send(&self.0, to_rank)?)
    }

    pub(crate) fn receive(
        activations: Activations,
        group: Group,
        from_rank: usize,
    ) -> Result<Self> {
        let (dtype, _) = float_type(activations)?;
        Ok(Self(group.receive(activations.shape, dtype, from_rank)?))
    }
}

/// The type, and the bytes of one value.
fn float_type(activations: Activations) -> Result<(Dtype, usize)> {
    match Dtype::try_from(activations.dtype) {
        Ok(Dtype::Float32) => Ok((Dtype::Float32, 4)),
        Ok(half @ (Dtype::Float16 | Dtype::Bfloat16)) => Ok((half, 2)),
        _ => Err(Error::ring("the activations are not floats")),
    }
}
