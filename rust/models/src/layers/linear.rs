//! Projections, whole or split between ranks.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use exo_kernels::{Cpu, Product, Projection};
use mlx_rs::Array;

use super::Stored;
use super::matrix::Matrix;
use crate::weights::{Slice, Weights};
use crate::{Group, Result, ffi};

/// This rank's part of a projection.
pub(crate) enum Split {
    Whole,
    Outputs(Range<usize>),
    /// Several runs of outputs, joined.
    Rows(Vec<Range<usize>>),
    /// The ranks' results are summed.
    Inputs(Range<usize>),
}

pub(crate) struct Linear {
    matrix: Rc<Matrix>,
    bias: Option<Bias>,
    sum: Sum,
}

enum Bias {
    Values(Arc<[f32]>),
    Array(Array),
}

impl Bias {
    fn new(weights: &Weights, matrix: &Matrix, values: &Array) -> Result<Self> {
        Ok(match matrix {
            Matrix::Packed(..) => Self::Values(ffi::to_floats(values)?.into()),
            _ => Self::Array(weights.like_activations(&values.reshape(&[-1])?)?),
        })
    }
}

/// A sum over ranks. The default has one term.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    group: Option<Group>,
    rank: usize,
}

impl Sum {
    pub(super) fn over_ranks(weights: &Weights) -> Self {
        let partition = weights.loader.partition.as_ref();
        partition
            .map_or_else(Self::default, |ranks| Self { group: Some(ranks.group), rank: ranks.rank })
    }

    /// One rank adds the bias and the residual before the sum, which saves an operation after it.
    pub(super) fn leads(self) -> bool {
        self.rank == 0
    }

    /// Sums what `partial` computes, and gives it the residual on the rank that leads.
    pub(super) fn apply(
        self,
        residual: Option<&Array>,
        partial: impl FnOnce(Option<&Array>) -> Result<Array>,
    ) -> Result<Array> {
        let term = partial(residual.filter(|_| self.leads()))?;
        match self.group {
            Some(group) => group.sum(&term),
            None => Ok(term),
        }
    }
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

impl From<PackedLinear> for Projection {
    fn from(PackedLinear { matrix, bias, .. }: PackedLinear) -> Self {
        Self { matrix, bias }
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
        let (slice, sum) = match split {
            Split::Whole => (None, Sum::default()),
            Split::Outputs(range) => (Some(Slice::new(0, range)), Sum::default()),
            Split::Rows(ranges) => (Some(Slice { axis: 0, ranges }), Sum::default()),
            Split::Inputs(range) => (Some(Slice::new(1, range)), Sum::over_ranks(weights)),
        };
        let stored = Stored::find(weights, shape)?;
        if has_bias {
            stored.require_bias()?;
        }
        let matrix = Matrix::load(&stored, slice.as_ref())?;
        let mut bias = None;
        // A bias that the checkpoint has is used even if config.json does not announce it.
        if sum.leads()
            && let Some(values) = Stored::read_biases(&[stored], slice.as_ref())?
        {
            bias = Some(Bias::new(weights, &matrix, &values)?);
        }
        Ok(Self { matrix: Rc::new(matrix), bias, sum })
    }

    /// For a matrix that had to be rearranged first.
    pub(crate) fn from_arrays(weights: &Weights, matrix: &Array, bias: &Array) -> Result<Self> {
        let matrix = Matrix::Dense(weights.like_activations(matrix)?).for_backend(weights)?;
        let bias = Some(Bias::new(weights, &matrix, bias)?);
        Ok(Self { matrix: Rc::new(matrix), bias, sum: Sum::default() })
    }

    pub(crate) fn sharing(matrix: &Rc<Matrix>) -> Self {
        Self { matrix: Rc::clone(matrix), bias: None, sum: Sum::default() }
    }

    pub(super) fn without_bias(self) -> Self {
        Self { bias: None, ..self }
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
        self.summed(residual, |residual| self.partial_onto(input, residual))
    }

    /// This rank's term of the sum over ranks.
    pub(super) fn partial_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let output = match &*self.matrix {
            Matrix::Packed(..) => return Ok(kernel([self], input, residual)?.swap_remove(0)),
            Matrix::Dense(matrix) => input.matmul(matrix.transpose()?)?,
            Matrix::Quantized(matrix) => matrix.multiply(input)?,
        };
        let bias = match &self.bias {
            Some(Bias::Array(bias)) => Some(bias),
            _ => None,
        };
        Ok(bias.into_iter().chain(residual).try_fold(output, |sum, term| sum.add(term))?)
    }

    /// Sums over the ranks what `partial` computes, and gives it the residual on one of them.
    pub(crate) fn summed(
        &self,
        residual: Option<&Array>,
        partial: impl FnOnce(Option<&Array>) -> Result<Array>,
    ) -> Result<Array> {
        self.sum.apply(residual, partial)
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
