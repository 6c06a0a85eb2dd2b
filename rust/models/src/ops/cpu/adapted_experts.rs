//! Routed experts with an adapter's updates, as one node.

use std::ops::Range;
use std::sync::Arc;

use exo_kernels::{Cpu, Matrix as PackedMatrix, Product, Projection};
use mlx_rs::Array;

use super::linear::product;
use super::moe::pack_each;
use super::pack::Packer;
use crate::error::Result;
use crate::load::{ExpertsShard, LowRank, Matrix, MlpParts, Tensors};
use crate::mlx::ffi;
use crate::ops::spec::{Activation, ExpertsOp, TopK};

#[derive(Clone)]
pub(super) struct CpuAdaptedExperts {
    cpu: Arc<Cpu>,
    stacks: Arc<MlpParts<Stack>>,
    activation: Activation,
}

/// One projection of every expert.
struct Stack {
    projections: Vec<Projection>,
    /// Each expert's `down` and `up`. Empty if this projection is not adapted.
    updates: Vec<[Arc<PackedMatrix>; 2]>,
}

/// An expert, and its rows of the input.
type Run = (usize, Range<usize>);

impl CpuAdaptedExperts {
    pub(super) fn new(
        packer: &Packer,
        tensors: &Tensors,
        shards: &MlpParts<ExpertsShard>,
        activation: Activation,
    ) -> Result<Self> {
        let stacks = shards.try_map(|shard| Stack::new(packer, tensors, shard))?;
        Ok(Self { cpu: packer.cpu(), stacks: Arc::new(stacks), activation })
    }
}

impl Stack {
    fn new(packer: &Packer, tensors: &Tensors, shard: &ExpertsShard) -> Result<Self> {
        let projections = pack_each(packer, shard)?;
        let mut updates = Vec::new();
        if let Some(LowRank { down, up }) = shard.read_updates(tensors)? {
            for expert in 0..projections.len() {
                let pack = |stack: &Array| {
                    let matrix = ffi::narrow(stack, 0, expert..expert + 1)?.squeeze_axes(&[0])?;
                    packer.matrix(tensors, Matrix::Dense(matrix))
                };
                updates.push([pack(&down)?, pack(&up)?]);
            }
        }
        Ok(Self { projections, updates })
    }

    /// `runs` cover the rows of `input` in order.
    fn forward(&self, cpu: &Cpu, runs: &[Run], input: &[f32]) -> Vec<f32> {
        let rows = runs.last().map_or(0, |(_, rows)| rows.end);
        let width = self.projections[0].matrix.rows();
        let mut base = vec![0.0; rows * width];
        let parts = by_run(runs, width, &mut base);
        let mut products: Vec<_> = parts
            .map(|(expert, rows, output)| Product {
                rows,
                ..product(&self.projections[expert], None, output)
            })
            .collect();
        cpu.multiply(input, &mut products);
        if self.updates.is_empty() {
            return base;
        }
        let factor = |which: usize, input: &[f32]| {
            let width = self.updates[0][which].rows();
            let mut result = vec![0.0; rows * width];
            let parts = by_run(runs, width, &mut result);
            let mut products: Vec<_> = parts
                .map(|(expert, rows, output)| Product {
                    rows,
                    ..Product::new(&self.updates[expert][which], output)
                })
                .collect();
            cpu.multiply(input, &mut products);
            result
        };
        add_scaled(&mut base, 1.0, &factor(1, &factor(0, input)));
        base
    }
}

/// Each run with its part of `output`, whose rows have this `width`.
fn by_run<'a>(
    runs: &'a [Run],
    width: usize,
    mut output: &'a mut [f32],
) -> impl Iterator<Item = (usize, Range<usize>, &'a mut [f32])> {
    runs.iter().map(move |(expert, rows)| {
        let part = output.split_off_mut(..rows.len() * width).expect("room for every run");
        (*expert, rows.clone(), part)
    })
}

fn add_scaled(sums: &mut [f32], weight: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += weight * value;
    }
}

impl ExpertsOp for CpuAdaptedExperts {
    fn forward(&self, input: &Array, top_k: &TopK, addends: &[&Array]) -> Result<Array> {
        let Self { cpu, stacks, activation } = self.clone();
        let shape @ [_, width] = ffi::matrix_shape(input);
        let [_, per_row] = ffi::matrix_shape(&top_k.experts);
        let inputs = [&[input, &top_k.experts, &top_k.weights], addends].concat();
        ffi::single_kernel(&inputs, shape, move |inputs, output| {
            let expert_of = |choice: usize| inputs[1][choice].to_bits() as usize;
            let row_of = |choice: usize| choice / per_row * width..(choice / per_row + 1) * width;
            let mut order: Vec<_> = (0..inputs[1].len()).collect();
            order.sort_by_key(|&choice| expert_of(choice));
            let (mut runs, mut sorted) = (Vec::new(), Vec::with_capacity(order.len() * width));
            for choices in order.chunk_by(|&a, &b| expert_of(a) == expert_of(b)) {
                let first = sorted.len() / width;
                runs.push((expert_of(choices[0]), first..first + choices.len()));
                for &choice in choices {
                    sorted.extend_from_slice(&inputs[0][row_of(choice)]);
                }
            }

            let MlpParts { gate_proj, up_proj, down_proj } = &*stacks;
            let up = up_proj.forward(&cpu, &runs, &sorted);
            let gate = gate_proj.as_ref().map(|gate| gate.forward(&cpu, &runs, &sorted));
            let mut activated = gate.unwrap_or_else(|| up.clone());
            cpu.activate(activation, &mut activated, &up);
            let results = down_proj.forward(&cpu, &runs, &activated);

            output.fill(0.0);
            for addend in &inputs[3..] {
                add_scaled(output, 1.0, addend);
            }
            for (&choice, result) in order.iter().zip(results.chunks_exact(width)) {
                add_scaled(&mut output[row_of(choice)], inputs[2][choice], result);
            }
        })
    }
}
