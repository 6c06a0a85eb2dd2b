//! Products with quantised weights.

use std::ffi::CStr;

use mlx_rs::{Array, Dtype};
use mlx_sys as sys;

use super::{NO_ARRAY, dims, operation};
use crate::error::Result;

/// Quantised weights as MLX's operations take them. mlx-rs knows the affine mode only.
pub(crate) struct Quantized {
    pub(crate) codes: Array,
    pub(crate) scales: Array,
    pub(crate) biases: Option<Array>,
    /// `[..., 1, rows]`: what multiplies each row besides its groups' scales. Products are computed
    /// in the type of these.
    pub(crate) factors: Option<Array>,
    pub(crate) mode: &'static CStr,
    pub(crate) group: usize,
    pub(crate) bits: usize,
}

impl Quantized {
    fn sizes(&self) -> [sys::mlx_optional_int; 2] {
        dims([self.group, self.bits]).map(|value| sys::mlx_optional_int { value, has_value: true })
    }

    /// `input * self^T`.
    pub(crate) fn multiply(&self, input: &Array) -> Result<Array> {
        self.product(input, true)
    }

    /// `input * self`, or with `self` transposed.
    pub(crate) fn product(&self, input: &Array, transposed: bool) -> Result<Array> {
        let Some(factors) = &self.factors else { return self.plain_product(input, transposed) };
        let widened = input.as_dtype(factors.dtype())?;
        let output = if transposed {
            self.plain_product(&widened, true)?.multiply(factors)?
        } else {
            self.plain_product(&widened.multiply(factors)?, false)?
        };
        Ok(output.as_dtype(input.dtype())?)
    }

    fn plain_product(&self, input: &Array, transposed: bool) -> Result<Array> {
        let ([group, bits], biases) = (self.sizes(), optional(self.biases.as_ref()));
        let (input, codes, scales) = (input.as_ptr(), self.codes.as_ptr(), self.scales.as_ptr());
        // SAFETY: the handles are live, and the biases may be null.
        operation(|result, stream| unsafe {
            sys::mlx_quantized_matmul(
                result,
                input,
                codes,
                scales,
                biases,
                transposed,
                group,
                bits,
                self.mode.as_ptr(),
                stream,
            )
        })
    }

    /// Of a stack of matrices: `input * self[indices]^T`, broadcast over the leading axes.
    pub(crate) fn gather(&self, input: &Array, indices: &Array, sorted: bool) -> Result<Array> {
        let Some(factors) = &self.factors else { return self.plain_gather(input, indices, sorted) };
        let output = self.plain_gather(&input.as_dtype(factors.dtype())?, indices, sorted)?;
        Ok(output.multiply(factors.take_axis(indices, 0)?)?.as_dtype(input.dtype())?)
    }

    fn plain_gather(&self, input: &Array, indices: &Array, sorted: bool) -> Result<Array> {
        let ([group, bits], biases) = (self.sizes(), optional(self.biases.as_ref()));
        let (input, codes, scales) = (input.as_ptr(), self.codes.as_ptr(), self.scales.as_ptr());
        let (indices, mode) = (indices.as_ptr(), self.mode.as_ptr());
        // SAFETY: the handles are live, and the biases and the input's indices may be null.
        operation(|result, stream| unsafe {
            sys::mlx_gather_qmm(
                result, input, codes, scales, biases, NO_ARRAY, indices, true, group, bits, mode,
                sorted, stream,
            )
        })
    }

    /// The rows at `indices`, as floats of type `dtype`.
    pub(crate) fn rows(&self, indices: &Array, dtype: Dtype) -> Result<Array> {
        let Some(factors) = &self.factors else { return self.plain_rows(indices, dtype) };
        let own = factors.reshape(&[-1, 1])?.take_axis(indices, 0)?;
        Ok(self.plain_rows(indices, own.dtype())?.multiply(own)?.as_dtype(dtype)?)
    }

    fn plain_rows(&self, indices: &Array, dtype: Dtype) -> Result<Array> {
        let take = |array: &Array| array.take_axis(indices, 0);
        let (codes, scales) = (take(&self.codes)?, take(&self.scales)?);
        let biases = self.biases.as_ref().map(take).transpose()?;
        let ([group, bits], mode) = (self.sizes(), self.mode.as_ptr());
        let (codes, scales, biases) = (codes.as_ptr(), scales.as_ptr(), optional(biases.as_ref()));
        let dtype = sys::mlx_optional_dtype { value: dtype.into(), has_value: true };
        // SAFETY: the handles are live, and the biases and the global scale may be null.
        operation(|result, stream| unsafe {
            sys::mlx_dequantize(
                result, codes, scales, biases, group, bits, mode, NO_ARRAY, dtype, stream,
            )
        })
    }
}

fn optional(array: Option<&Array>) -> sys::mlx_array {
    array.map_or(NO_ARRAY, Array::as_ptr)
}
