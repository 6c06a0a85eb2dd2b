//! Matrices that go together from rank to rank, or between the sampler and a model.

use exo_models::ffi;
use mlx_rs::{Array, Dtype, random};

use crate::error::{Error, Result};
use crate::executor::hidden_states::float_type;
use crate::protocol::Activations;

/// Each has two axes, and the type that it was computed in. They may not be evaluated yet.
#[derive(Clone, Default)]
pub(crate) struct Arrays(pub(super) Vec<Array>);

impl Arrays {
    /// Each from its values and its width.
    pub(crate) fn from_floats<'a>(matrices: impl IntoIterator<Item = (&'a [f32], usize)>) -> Self {
        Self(matrices.into_iter().map(|(values, width)| matrix(values, width)).collect())
    }

    /// The values of each in turn.
    pub(crate) fn to_floats(&self) -> Result<Vec<f32>> {
        Ok(self.0.iter().map(ffi::to_floats).collect::<Result<Vec<_>, _>>()?.concat())
    }

    pub(crate) fn from_bytes(described: &[Activations], mut payload: &[u8]) -> Result<Self> {
        let mismatch = || Error::ring("the arrays do not match their shapes");
        let mut arrays = Vec::new();
        for &activations in described {
            let (dtype, [rows, width]) = (float_type(activations)?, activations.shape);
            let length = rows.saturating_mul(width).saturating_mul(value_bytes(dtype));
            let (own, rest) = payload.split_at_checked(length).ok_or_else(mismatch)?;
            arrays.push(ffi::array_from(&activations.shape, dtype, |bytes| {
                bytes.copy_from_slice(own);
                Ok(())
            })?);
            payload = rest;
        }
        if payload.is_empty() { Ok(Self(arrays)) } else { Err(mismatch()) }
    }

    pub(crate) fn describe(&self) -> Vec<Activations> {
        let describe = |array: &Array| Activations {
            shape: [array.dim(0) as usize, array.dim(1) as usize],
            dtype: array.dtype().into(),
        };
        self.0.iter().map(describe).collect()
    }

    pub(crate) fn append_to(&self, payload: &mut Vec<u8>) -> Result<()> {
        payload.reserve_exact(self.0.iter().map(Array::nbytes).sum());
        for array in &self.0 {
            ffi::with_bytes(array, |bytes| payload.extend_from_slice(bytes))?;
        }
        Ok(())
    }

    pub(crate) fn evaluate(&self) -> Result<()> {
        Ok(ffi::evaluate(&self.0)?)
    }
}

pub(super) fn matrix(values: &[f32], width: usize) -> Array {
    Array::from_slice(values, &ffi::dims([values.len() / width, width]))
}

/// Of a type of float.
pub(super) fn value_bytes(dtype: Dtype) -> usize {
    if dtype == Dtype::Float32 { 4 } else { 2 }
}

/// MLX's own generator, so that a seed means what it does in exo and mflux.
pub(crate) fn noise(seed: u64, tokens: usize, width: usize) -> Result<Vec<f32>> {
    let (key, shape) = (random::key(seed)?, ffi::dims([tokens, width]));
    Ok(ffi::to_floats(&random::normal::<f32>(&shape[..], None, None, &key)?)?)
}
