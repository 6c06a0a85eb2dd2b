//! Projections, whole or split between ranks.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use exo_kernels::{Cpu, Product};
use mlx_rs::Array;

use super::matrix::Matrix;
use crate::weights::{Slice, Weights};
use crate::{Group, Result, ffi};

/// This rank's part of a projection.
pub(crate) enum Split {
    Whole,
    Outputs(Range<usize>),
    /// The ranks' results are summed.
    Inputs(Range<usize>),
}

pub(crate) struct Linear {
    matrix: Rc<Matrix>,
    bias: Option<Bias>,
    sum: Option<Sum>,
}

enum Bias {
    Values(Arc<[f32]>),
    Array(Array),
}

#[derive(Clone, Copy)]
struct Sum {
    group: Group,
    /// One rank adds the bias and the residual before the sum, which saves an operation after it.
    leads: bool,
}

/// What a kernel needs of a [`Linear`].
#[derive(Clone)]
pub(crate) struct PackedLinear {
    pub(crate) cpu: Arc<Cpu>,
    pub(crate) matrix: Arc<exo_kernels::Matrix>,
    bias: Option<Arc<[f32]>>,
}

impl PackedLinear {
    pub(crate) fn product<'a>(
        &'a self,
        residual: Option<&'a [f32]>,
        output: &'a mut [f32],
    ) -> Product<'a> {
        Product { bias: self.bias.as_deref(), residual, ..Product::new(&self.matrix, output) }
    }
}

impl Linear {
    /// `shape` is the whole matrix's `[outputs, inputs]`.
    pub(crate) fn load(
        weights: &Weights,
        shape: [usize; 2],
        has_bias: bool,
        split: Split,
    ) -> Result<Self> {
        let partition = weights.loader.partition.as_ref();
        let (slice, sum) = match split {
            Split::Whole => (None, None),
            Split::Outputs(range) => (Some(Slice::new(0, range)), None),
            Split::Inputs(range) => {
                let sum = partition
                    .map(|partition| Sum { group: partition.group, leads: partition.rank == 0 });
                (Some(Slice::new(1, range)), sum)
            }
        };
        let matrix = Matrix::load(weights, shape, slice.as_ref())?;
        let mut bias = None;
        // A bias that the checkpoint has is used even if config.json does not announce it.
        if (has_bias || weights.has("bias")) && sum.is_none_or(|sum| sum.leads) {
            let values = weights.floats(
                "bias",
                &shape[..1],
                slice.as_ref().filter(|slice| slice.axis == 0),
            )?;
            bias = Some(match matrix {
                Matrix::Packed(..) => Bias::Values(ffi::to_floats(&values)?.into()),
                _ => Bias::Array(weights.like_activations(&values)?),
            });
        }
        Ok(Self { matrix: Rc::new(matrix), bias, sum })
    }

    pub(crate) fn sharing(matrix: &Rc<Matrix>) -> Self {
        Self { matrix: Rc::clone(matrix), bias: None, sum: None }
    }

    pub(crate) fn packed(&self) -> Option<PackedLinear> {
        let Matrix::Packed(cpu, matrix) = &*self.matrix else { return None };
        let bias = match &self.bias {
            Some(Bias::Values(values)) => Some(Arc::clone(values)),
            _ => None,
        };
        Some(PackedLinear { cpu: Arc::clone(cpu), matrix: Arc::clone(matrix), bias })
    }

    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        self.forward_onto(input, None)
    }

    /// The projection of `input`, plus `residual`.
    pub(crate) fn forward_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        self.summed(residual, |residual| {
            let mut output = match &*self.matrix {
                Matrix::Packed(..) => return Ok(kernel([self], input, residual)?.swap_remove(0)),
                Matrix::Dense(matrix) => input.matmul(matrix.transpose()?)?,
                Matrix::Quantized(matrix) => matrix.multiply(input)?,
            };
            if let Some(Bias::Array(bias)) = &self.bias {
                output = output.add(bias)?;
            }
            Ok(if let Some(residual) = residual { output.add(residual)? } else { output })
        })
    }

    /// Sums over the ranks what `partial` computes, and gives it the residual on one of them.
    pub(crate) fn summed(
        &self,
        residual: Option<&Array>,
        partial: impl FnOnce(Option<&Array>) -> Result<Array>,
    ) -> Result<Array> {
        match self.sum {
            None => partial(residual),
            Some(Sum { group, leads }) => group.sum(&partial(residual.filter(|_| leads))?),
        }
    }

    /// Several projections of one input, none of them split by inputs. Our kernels then encode
    /// the input once and share out the work as one job.
    pub(crate) fn forward_all<const N: usize>(
        linears: [&Self; N],
        input: &Array,
    ) -> Result<[Array; N]> {
        let outputs = match *linears[0].matrix {
            Matrix::Packed(..) => kernel(linears, input, None)?,
            _ => linears.iter().map(|linear| linear.forward(input)).collect::<Result<_>>()?,
        };
        Ok(outputs.try_into().expect("one output for each projection"))
    }
}

fn kernel<const N: usize>(
    linears: [&Linear; N],
    input: &Array,
    residual: Option<&Array>,
) -> Result<Vec<Array>> {
    let linears = linears.map(|linear| linear.packed().expect("a model has one back end"));
    let shapes = linears.each_ref().map(|linear| {
        let rows = input.size() / linear.matrix.columns();
        [rows, linear.matrix.rows()]
    });
    let inputs: Vec<_> = [input].into_iter().chain(residual).collect();
    ffi::kernel(&inputs, &shapes, move |inputs, outputs| {
        let products = linears
            .iter()
            .zip(outputs)
            .map(|(linear, output)| linear.product(inputs.get(1).copied(), output));
        linears[0].cpu.multiply(inputs[0], &mut products.collect::<Vec<_>>());
    })
}
