//! Attention over depth: a token's input to a sublayer is a weighted mean of its earlier states.
//! Every rank computes all of it, with MLX's operations on either back end.

use mlx_rs::{Array, Dtype, fast, ops};

use super::norm::Norms;
use super::weights::Weights;
use crate::error::Result;
use crate::load::{Matrix, StoredMatrix};
use crate::mlx::ffi;

/// Rows that are widened to float32 together. K3's nine states take 250 kB a row.
const BLOCK_ROWS: usize = 256;

pub(crate) struct AttentionResidual {
    /// `[hidden_size, 1]` of `f32`: scores a normalised state. It has the norm's weight folded in.
    query: Array,
    eps: f32,
}

impl AttentionResidual {
    /// `site` starts the names of its norm and its projection, such as `mlp_res`.
    pub(crate) fn load(weights: &Weights, norms: Norms, site: &str) -> Result<Self> {
        let Norms { hidden_size, eps, .. } = norms;
        let (norm, projection) = if weights.at(site).has("norm_weight") {
            (format!("{site}.norm_weight"), format!("{site}.proj_weight"))
        } else {
            (format!("{site}_norm.weight"), format!("{site}_proj"))
        };
        let norm = weights.floats(&norm, &[hidden_size], None)?.as_dtype(Dtype::Float32)?;
        let projection =
            match StoredMatrix::find(&weights.at(projection), [1, hidden_size])?.read(None)? {
                Matrix::Dense(row) => row,
                Matrix::Quantized(matrix) => {
                    matrix.rows(&Array::from_slice(&[0u32], &[1]), Dtype::Float32)?
                }
            };
        let query = norm.multiply(projection)?.reshape(&[-1, 1])?;
        ffi::evaluate([&query])?;
        Ok(Self { query, eps })
    }

    /// From `[rows, states * hidden_size]` to `[rows, hidden_size]`.
    pub(crate) fn forward(&self, states: &Array) -> Result<Array> {
        let [rows, width] = ffi::matrix_shape(states);
        if width == self.query.size() {
            return Ok(states.clone());
        }
        if rows <= BLOCK_ROWS {
            return self.mix(states);
        }
        let block =
            |first: usize| self.mix(&ffi::narrow(states, 0, first..rows.min(first + BLOCK_ROWS))?);
        let blocks = (0..rows).step_by(BLOCK_ROWS).map(block).collect::<Result<Vec<_>>>()?;
        Ok(ops::concatenate(&blocks, 0)?)
    }

    fn mix(&self, states: &Array) -> Result<Array> {
        let (rows, hidden_size) = (states.dim(0), self.query.dim(0));
        let wide = states.as_dtype(Dtype::Float32)?.reshape(&[rows, -1, hidden_size])?;
        let scores = fast::rms_norm(&wide, None, self.eps)?.matmul(&self.query)?;
        let shares = ops::softmax_axis(scores.reshape(&[rows, 1, -1])?, -1, true)?;
        Ok(shares.matmul(&wide)?.reshape(&[rows, hidden_size])?.as_dtype(states.dtype())?)
    }
}
