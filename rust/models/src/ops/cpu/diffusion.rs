//! The modulation and the attention of a diffusion transformer.

use std::ops::Range;
use std::sync::Arc;

use exo_kernels::{Attention, Cpu, Float};
use mlx_rs::Array;

use super::attention::{plain_attention, rotation};
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{AttentionShape, JointAttentionOp, ModulationOp, Piece, SequenceRope};

/// The arrays of so many rows stay in the cache and reuse each other's buffers. A whole picture's
/// would each be new pages from the system, and its MLP's would be the largest of all.
const PIECE_ROWS: usize = 512;

#[derive(Clone)]
pub(super) struct CpuModulation {
    pub(super) cpu: Arc<Cpu>,
    pub(super) eps: f32,
}

impl ModulationOp for CpuModulation {
    fn layer_norm(&self, input: &Array, weight: &Array, bias: &Array) -> Result<Array> {
        let Self { cpu, eps } = self.clone();
        ffi::single_kernel(
            &[input, weight, bias],
            ffi::matrix_shape(input),
            move |inputs, output| {
                cpu.layer_norm(inputs[0], [inputs[1], inputs[2]], eps, output);
            },
        )
    }

    fn rms_norm(&self, input: &Array, weight: &Array) -> Result<Array> {
        let Self { cpu, eps } = self.clone();
        ffi::single_kernel(&[input, weight], ffi::matrix_shape(input), move |inputs, output| {
            cpu.rms_norm(inputs[0], inputs[1], eps, output);
        })
    }

    fn add_gated(&self, residual: &Array, gate: &Array, update: &Array) -> Result<Array> {
        let (cpu, shape) = (Arc::clone(&self.cpu), ffi::matrix_shape(residual));
        ffi::single_kernel(&[residual, gate, update], shape, move |inputs, output| {
            cpu.add_gated(inputs[0], inputs[1], inputs[2], output);
        })
    }
}

pub(super) struct CpuJointAttention {
    pub(super) cpu: Arc<Cpu>,
    pub(super) shape: AttentionShape,
    pub(super) stored: Float,
}

impl JointAttentionOp for CpuJointAttention {
    fn piece_rows(&self) -> usize {
        PIECE_ROWS
    }

    fn forward(
        &self,
        queries: &[Piece<1>],
        keys_and_values: &[Piece<2>],
        rope: &SequenceRope,
    ) -> Result<Vec<Array>> {
        let (cpu, shape, stored) = (Arc::clone(&self.cpu), self.shape, self.stored);
        let (query_rows, key_rows) = (rows_of(queries), rows_of(keys_and_values));
        let table = rope.table.clone();
        let inputs = queries.iter().flat_map(|piece| &piece.arrays);
        let inputs: Vec<_> =
            inputs.chain(keys_and_values.iter().flat_map(|it| &it.arrays)).collect();
        let shapes: Vec<_> = queries.iter().map(|it| ffi::matrix_shape(&it.arrays[0])).collect();
        ffi::kernel(&inputs, &shapes, move |inputs, outputs| {
            let (queries, pairs) = inputs.split_at(query_rows.len());
            let queries: Vec<_> = query_rows.iter().cloned().zip(queries.iter().copied()).collect();
            let pairs = pairs.as_chunks().0.iter().copied();
            let pairs: Vec<_> = key_rows.iter().cloned().zip(pairs).collect();
            let attention =
                Attention { rotation: Some(rotation(&table)), ..plain_attention(shape) };
            cpu.attend_in_pieces(&attention, stored, &queries, &pairs, outputs);
        })
    }
}

fn rows_of<const N: usize>(pieces: &[Piece<N>]) -> Vec<Range<usize>> {
    pieces.iter().map(|piece| piece.rows.clone()).collect()
}
