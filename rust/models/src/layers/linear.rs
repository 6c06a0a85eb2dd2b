//! Projections, whole or split between ranks.

use std::ops::Range;

use mlx_rs::Array;

use super::adapted;
use super::weights::Weights;
use crate::error::Result;
use crate::load::{LinearShard, LinearWeights, Matrix, Slice, StoredMatrix};
use crate::mlx::Group;
use crate::ops::LinearOp;

/// This rank's part of a projection, in Megatron's terms.
pub(crate) enum Split {
    Replicated,
    /// These outputs.
    ColumnParallel(Range<usize>),
    /// Several runs of outputs, joined.
    Gathered(Vec<Range<usize>>),
    /// These inputs. The ranks' results are summed.
    RowParallel(Range<usize>),
}

impl Split {
    /// Finds the tensors of a matrix whose whole `shape` is `[outputs, inputs]`.
    pub(crate) fn find<'a>(
        self,
        weights: &Weights<'a>,
        shape: [usize; 2],
        requires_bias: bool,
    ) -> Result<LinearShard<'a>> {
        let stored = StoredMatrix::find(weights, shape)?;
        if requires_bias {
            stored.require_bias()?;
        }
        let (slice, with_bias) = match self {
            Self::Replicated => (None, true),
            Self::ColumnParallel(range) => (Some(Slice::new(0, range)), true),
            Self::Gathered(ranges) => (Some(Slice { axis: 0, ranges }), true),
            Self::RowParallel(range) => (Some(Slice::new(1, range)), weights.is_first_rank()),
        };
        Ok(LinearShard { stored, slice, with_bias, update: weights.update(shape)? })
    }
}

/// A sum over tensor ranks. The default has one term.
#[derive(Clone, Copy, Default)]
pub(super) struct AllReduce {
    group: Option<Group>,
    rank: usize,
}

impl AllReduce {
    pub(super) fn new(weights: &Weights) -> Self {
        match &weights.loader.partition {
            Some(partition) => Self { group: Some(partition.group), rank: partition.rank },
            None => Self::default(),
        }
    }

    /// Sums what `partial` computes. The first rank adds the residual before the sum, as it does
    /// any bias, which saves an operation after it.
    pub(super) fn sum(
        self,
        residual: Option<&Array>,
        partial: impl FnOnce(Option<&Array>) -> Result<Array>,
    ) -> Result<Array> {
        let term = partial(if self.rank == 0 { residual } else { None })?;
        match self.group {
            Some(group) => group.sum(&term),
            None => Ok(term),
        }
    }
}

pub(crate) struct Linear {
    op: Box<dyn LinearOp>,
    all_reduce: AllReduce,
}

impl Linear {
    /// `shape` is the whole matrix's `[outputs, inputs]`.
    pub(crate) fn load(
        weights: &Weights,
        shape: [usize; 2],
        requires_bias: bool,
        split: Split,
    ) -> Result<Self> {
        let all_reduce = match split {
            Split::RowParallel(_) => AllReduce::new(weights),
            _ => AllReduce::default(),
        };
        let shard = split.find(weights, shape, requires_bias)?;
        Ok(Self { op: adapted::linear(weights, &shard)?, all_reduce })
    }

    /// Whole on every rank, and with a bias only if the checkpoint has one.
    pub(crate) fn replicated(weights: &Weights, shape: [usize; 2]) -> Result<Self> {
        Self::load(weights, shape, false, Split::Replicated)
    }

    /// For a matrix that had to be rearranged first.
    pub(crate) fn from_arrays(weights: &Weights, matrix: &Array, bias: Array) -> Result<Self> {
        let matrix = Matrix::Dense(weights.like_activations(matrix)?);
        Ok(Self::from_op(weights.ops.linear(weights, LinearWeights { matrix, bias: Some(bias) })?))
    }

    /// For a tied head: with the update that an adapter has under `weights`, if it has one.
    pub(crate) fn adapted(self, weights: &Weights, shape: [usize; 2]) -> Result<Self> {
        let Some(update) = weights.update(shape)? else { return Ok(self) };
        Ok(Self { op: adapted::with_update(weights, self.op, update.read(None)?)?, ..self })
    }

    pub(super) fn from_op(op: Box<dyn LinearOp>) -> Self {
        Self { op, all_reduce: AllReduce::default() }
    }

    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        self.forward_onto(input, None)
    }

    /// The projection of `input`, plus `residual`.
    pub(crate) fn forward_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        self.all_reduce.sum(residual, |residual| self.op.forward(input, residual))
    }

    /// Several projections of one input, which a back end may compute together.
    pub(crate) fn forward_all<const N: usize>(
        linears: [&Self; N],
        input: &Array,
    ) -> Result<[Array; N]> {
        let is_local = |linear: &&Self| linear.all_reduce.group.is_none();
        assert!(linears.iter().all(is_local), "a row-parallel projection needs its own sum");
        let ops = linears.map(|linear| &*linear.op);
        let outputs = ops[0].forward_all(&ops, input)?;
        Ok(outputs.try_into().expect("one output for each projection"))
    }
}
