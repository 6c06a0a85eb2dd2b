//! Attention as two matrix products, for what MLX's fused kernels do not take: 8-bit keys and
//! values, and on CUDA a batch's mask.

use std::ops::Range;

use mlx_rs::{Array, ops};

use super::blocks::masked;
use crate::error::Result;
use crate::load::Matrix;
use crate::mlx::Device;
use crate::mlx::ffi::{self, Quantized};

const KV_BITS: usize = 8;

/// With fewer rows than this, Metal divides a long quantised product among its cores.
const METAL_SPLIT_ROWS: i32 = 4;

/// The codes, scales and biases of the keys, then those of the values.
pub(super) fn quantize(keys_and_values: &[Array], group: usize) -> Result<Vec<Array>> {
    let mut parts = Vec::new();
    for array in keys_and_values {
        let (codes, scales, biases) = ops::quantize(array, ffi::dim(group), ffi::dim(KV_BITS))?;
        // Quantising drops a NaN, which would turn a broken weight into a wrong answer.
        let zero_if_finite = array.subtract(array)?.sum_axis(-1, true)?;
        parts.extend([codes, scales, biases.add(zero_if_finite)?]);
    }
    Ok(parts)
}

/// The inverse of [`quantize`].
pub(super) fn dequantize(parts: &[Array], group: usize) -> Result<Vec<Array>> {
    let [group, bits] = ffi::dims([group, KV_BITS]);
    let one = |parts: &[Array]| Ok(ops::dequantize(&parts[0], &parts[1], &parts[2], group, bits)?);
    parts.chunks(3).map(one).collect()
}

/// The keys and the values among a cache's buffers, which [`quantize`] made if there is a `group`.
pub(super) fn keys_and_values(parts: Vec<Array>, group: Option<usize>) -> [Matrix; 2] {
    let mut parts = parts.into_iter();
    let mut next = || parts.next().expect("a buffer for each part");
    [(); 2].map(|()| match group {
        None => Matrix::Dense(next()),
        Some(group) => Matrix::Quantized(Quantized {
            codes: next(),
            scales: next(),
            biases: Some(next()),
            factors: None,
            mode: c"affine",
            group,
            bits: KV_BITS,
        }),
    })
}

/// Of any axis but the last.
pub(super) fn size(matrix: &Matrix, axis: usize) -> usize {
    let (Matrix::Dense(array) | Matrix::Quantized(Quantized { codes: array, .. })) = matrix;
    array.shape()[axis] as usize
}

pub(super) fn narrow(matrix: &Matrix, axis: usize, range: Range<usize>) -> Result<Matrix> {
    map_parts(matrix, |part| ffi::narrow(part, axis, range.clone()))
}

pub(super) fn map_parts(
    matrix: &Matrix,
    change: impl Fn(&Array) -> Result<Array>,
) -> Result<Matrix> {
    Ok(match matrix {
        Matrix::Dense(array) => Matrix::Dense(change(array)?),
        Matrix::Quantized(parts) => Matrix::Quantized(Quantized {
            codes: change(&parts.codes)?,
            scales: change(&parts.scales)?,
            biases: parts.biases.as_ref().map(&change).transpose()?,
            factors: parts.factors.as_ref().map(&change).transpose()?,
            ..*parts
        }),
    })
}

/// Takes and gives `[sequences, heads, rows, width]`. `sinks` is `[heads]`.
pub(super) fn attend(
    device: Device,
    queries: &Array,
    [keys, values]: [&Matrix; 2],
    mask: Option<&Array>,
    sinks: Option<&Array>,
) -> Result<Array> {
    let mut scores = product(device, queries, keys, true)?;
    if let Some(mask) = mask {
        scores = masked(scores, mask)?;
    }
    if let Some(sinks) = sinks {
        let shape = [queries.dim(0), queries.dim(1), queries.dim(2), 1];
        let sinks = ops::broadcast_to(sinks.reshape(&[-1, 1, 1])?, &shape)?;
        scores = ops::concatenate(&[scores, sinks], 3)?;
    }
    let weights = ffi::narrow(&ops::softmax_axis(scores, 3, true)?, 3, 0..size(keys, 2))?;
    product(device, &weights, values, false)
}

/// Each head of `input` times its KV head's `matrix`, or that matrix `transposed`.
fn product(device: Device, input: &Array, matrix: &Matrix, transposed: bool) -> Result<Array> {
    let [sequences, heads, rows, width] = [0, 1, 2, 3].map(|axis| input.dim(axis));
    let kv_heads = ffi::dim(size(matrix, 1));
    let multiply = |input: Array, matrix: &Matrix| match matrix {
        Matrix::Dense(matrix) if transposed => Ok(input.matmul(matrix.swap_axes(-1, -2)?)?),
        Matrix::Dense(matrix) => Ok(input.matmul(matrix)?),
        Matrix::Quantized(matrix) => matrix.product(&input, transposed),
    };
    // The heads that share a KV head are the rows of one product, which reads it once.
    let folded = || input.reshape(&[sequences, kv_heads, -1, width]);
    let output = match (device, matrix) {
        (Device::Metal, Matrix::Quantized(_)) if !transposed && rows < METAL_SPLIT_ROWS => {
            let shared = map_parts(matrix, |part| Ok(part.expand_dims(2)?))?;
            multiply(input.reshape(&[sequences, kv_heads, -1, rows, width])?, &shared)?
        }
        // CUDA's quantised products take neither a view with gaps nor a partly broadcast matrix.
        (Device::Cuda, Matrix::Quantized(_)) => {
            multiply(folded()?, &map_parts(matrix, |part| Ok(part.contiguous()?))?)?
        }
        _ => multiply(folded()?, matrix)?,
    };
    Ok(output.reshape(&[sequences, heads, rows, -1])?)
}
