//! The modulation and the attention of a diffusion transformer.

use mlx_rs::{Array, fast, ops};

use super::blocks::{by_head, by_row, in_blocks};
use super::fusion::{Fusion, fused};
use super::sdpa::score_budget;
use crate::error::Result;
use crate::mlx::{Device, ffi};
use crate::ops::spec::{AttentionShape, JointAttentionOp, ModulationOp, Piece, SequenceRope};

/// A fused kernel holds no scores, but macOS ends one that keeps the GPU for seconds. This is twice
/// what a picture of a megapixel has.
const MAX_FUSED_SCORES: usize = 1 << 30;

pub(crate) struct MlxModulation {
    pub(crate) device: Device,
    pub(crate) eps: f32,
}

impl ModulationOp for MlxModulation {
    fn layer_norm(&self, input: &Array, weight: &Array, bias: &Array) -> Result<Array> {
        Ok(fast::layer_norm(input, weight, bias, self.eps)?)
    }

    fn rms_norm(&self, input: &Array, weight: &Array) -> Result<Array> {
        Ok(fast::rms_norm(input, Some(weight), self.eps)?)
    }

    fn add_gated(&self, residual: &Array, gate: &Array, update: &Array) -> Result<Array> {
        let operands = [residual, gate, update].map(Array::clone);
        let function = |it: &[Array]| it[0].add(it[1].multiply(&it[2])?);
        Ok(fused(self.device, Fusion::AddGated, &operands, function)?)
    }
}

pub(crate) struct MlxJointAttention {
    pub(crate) device: Device,
    pub(crate) shape: AttentionShape,
}

impl MlxJointAttention {
    /// The first arrays of `pieces`, rotated and joined, as `[1, heads, rows, head_dim]`.
    fn rotated<const N: usize>(&self, pieces: &[Piece<N>], rope: &SequenceRope) -> Result<Array> {
        let rotate = |Piece { rows, arrays }: &Piece<N>| {
            let shape = ffi::dims([rows.len(), self.shape.heads, rope.table.pairs, 2]);
            let (pairs, mut operands) = (arrays[0].reshape(&shape)?, Vec::new());
            for member in 0..2 {
                operands.push(ffi::narrow(&pairs, 3, member..member + 1)?);
                operands.push(ffi::narrow(&factors(rope, member)?, 0, rows.clone())?);
            }
            // The factors make the arithmetic float32, which a fused kernel never writes out.
            let function = |it: &[Array]| {
                it[0].multiply(&it[1])?.add(it[2].multiply(&it[3])?)?.as_dtype(it[0].dtype())
            };
            let rotated = fused(self.device, Fusion::Rotation, &operands, function)?;
            Ok(rotated.reshape(arrays[0].shape())?)
        };
        let rotated = pieces.iter().map(rotate).collect::<Result<Vec<_>>>()?;
        by_head(&ops::concatenate(&rotated, 0)?, self.shape.heads)
    }
}

/// `[rows, 1, pairs, 2]`: what one `member` of a pair adds to each of the two, for a value of 1.
fn factors(rope: &SequenceRope, member: usize) -> Result<Array> {
    rope.factors.get(member, || {
        let (pairs, table) = (rope.table.pairs, &rope.table.values);
        let mut factors = Vec::with_capacity(table.len());
        for row in table.chunks_exact(2 * pairs) {
            for (&cosine, &sine) in row[..pairs].iter().zip(&row[pairs..]) {
                factors.extend(if member == 0 { [cosine, sine] } else { [-sine, cosine] });
            }
        }
        Ok(Array::from_slice(&factors, &ffi::dims([table.len() / (2 * pairs), 1, pairs, 2])))
    })
}

impl JointAttentionOp for MlxJointAttention {
    fn piece_rows(&self) -> usize {
        usize::MAX
    }

    fn forward(
        &self,
        queries: &[Piece<1>],
        keys_and_values: &[Piece<2>],
        rope: &SequenceRope,
    ) -> Result<Vec<Array>> {
        let AttentionShape { heads, scale, .. } = self.shape;
        let (joined, keys) = (self.rotated(queries, rope)?, self.rotated(keys_and_values, rope)?);
        let values: Vec<_> = keys_and_values.iter().map(|piece| &piece.arrays[1]).collect();
        let values = by_head(&ops::concatenate(&values, 0)?, heads)?;
        let attend = |queries: &Array| -> Result<Array> {
            Ok(fast::scaled_dot_product_attention(queries, &keys, &values, scale, None, None)?)
        };
        // Building a graph computes nothing, and only MLX knows what it fuses on this device.
        let is_fused = ffi::is_fused_attention(&attend(&joined)?);
        let max_scores = if is_fused { MAX_FUSED_SCORES } else { score_budget(&joined) };
        let [rows, tokens] = [&joined, &keys].map(|array| array.dim(2) as usize);
        let calls = (heads * rows * tokens).div_ceil(max_scores);
        let output = in_blocks(&joined, 2, rows.div_ceil(calls), |queries, block| {
            let output = attend(&queries)?;
            // There MLX allocates far ahead of computing, so it would hold many calls' scores.
            if self.device == Device::Cpu && block.len() < rows {
                ffi::evaluate([&output])?;
            }
            Ok(output)
        })?;
        let (output, mut end) = (by_row(&output)?, 0);
        let of_piece = |piece: &Piece<1>| {
            end += piece.rows.len();
            ffi::narrow(&output, 0, end - piece.rows.len()..end)
        };
        queries.iter().map(of_piece).collect()
    }
}
