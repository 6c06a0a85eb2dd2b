//! An encoder's attention, in which every row of a sequence sees all the others. Nothing is cached.

use std::ops::Range;
use std::sync::Arc;

use exo_kernels::{KvPages, Sequence};
use mlx_rs::{Array, fast, ops};

use super::blocks::{block_size, by_head, by_row, in_blocks};
use super::{Angles, AttentionShape};
use crate::weights::Weights;
use crate::{Backend, Result, ffi};

pub(crate) struct MutualAttention {
    shape: AttentionShape,
    backend: Backend,
}

impl MutualAttention {
    pub(crate) fn new(weights: &Weights, shape: AttentionShape) -> Self {
        Self { shape, backend: weights.backend().clone() }
    }

    /// Takes `[queries, keys, values]` and the rows of each sequence, which together are all.
    pub(crate) fn forward(&self, inputs: [&Array; 3], runs: &[Range<usize>]) -> Result<Array> {
        self.attend(inputs, runs, None)
    }

    /// For one sequence, whose queries and keys are rotated by `angles` first.
    pub(crate) fn among_all(&self, inputs: [&Array; 3], angles: Option<&Angles>) -> Result<Array> {
        self.attend(inputs, std::slice::from_ref(&(0..inputs[0].dim(0) as usize)), angles)
    }

    fn attend(
        &self,
        inputs: [&Array; 3],
        runs: &[Range<usize>],
        angles: Option<&Angles>,
    ) -> Result<Array> {
        let shape @ AttentionShape { heads, value_width, .. } = self.shape;
        let Backend::Kernels(cpu) = &self.backend else {
            let outputs = runs.iter().map(|rows| self.with_mlx(inputs, rows, angles));
            return Ok(ops::concatenate(&outputs.collect::<Result<Vec<_>>>()?, 0)?);
        };
        let (cpu, runs, angles) = (Arc::clone(cpu), runs.to_vec(), angles.cloned());
        let ahead: Vec<_> = runs.iter().flat_map(|rows| (0..rows.len()).rev()).collect();
        ffi::single_kernel(&inputs, [ahead.len(), heads * value_width], move |inputs, output| {
            let attention = exo_kernels::Attention {
                window: None,
                ahead: Some(&ahead),
                rotation: angles.as_ref().map(Angles::for_kernels),
                ..shape.for_kernels()
            };
            let mut pages = vec![KvPages::default(); runs.len()];
            let sequences = runs.iter().cloned().zip(&mut pages);
            let mut sequences: Vec<_> =
                sequences.map(|(rows, pages)| Sequence { rows, pages }).collect();
            cpu.append(&attention, inputs[1], inputs[2], &mut sequences);
            cpu.attend(&attention, inputs[0], &sequences, output);
        })
    }

    fn with_mlx(
        &self,
        inputs: [&Array; 3],
        rows: &Range<usize>,
        angles: Option<&Angles>,
    ) -> Result<Array> {
        let AttentionShape { heads, kv_heads, scale, .. } = self.shape;
        let part = |at: usize, heads| by_head(&ffi::narrow(inputs[at], 0, rows.clone())?, heads);
        let turned = |at: usize, heads| match angles {
            Some(angles) => angles.apply(&part(at, heads)?, rows.start),
            None => part(at, heads),
        };
        let (queries, keys, values) = (turned(0, heads)?, turned(1, kv_heads)?, part(2, kv_heads)?);
        let size = block_size(heads * rows.len(), rows.len());
        by_row(&in_blocks(&queries, 2, size, |queries, _| {
            Ok(fast::scaled_dot_product_attention(queries, &keys, &values, scale, None, None)?)
        })?)
    }
}
