//! A recurrent layer's parameters and states as float32 arrays, since rounding would build up.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{RecurrentParams, RecurrentShape, recurrent_state_shapes};

/// As [`RecurrentParams`].
pub(crate) struct ArrayParams {
    pub(crate) shape: RecurrentShape,
    /// `[conv_kernel, channels]`; the others have one row.
    pub(super) conv_weight: Array,
    pub(super) conv_bias: Array,
    pub(super) a: Array,
    pub(super) dt_bias: Array,
    pub(super) d: Array,
    pub(super) norm: Array,
}

impl ArrayParams {
    pub(crate) fn new(params: &RecurrentParams) -> Self {
        let array = |values: &[f32], rows| {
            Array::from_slice(values, &ffi::dims([rows, values.len() / rows]))
        };
        Self {
            shape: params.shape,
            conv_weight: array(&params.conv_weight, params.shape.conv_kernel),
            conv_bias: array(&params.conv_bias, 1),
            a: array(&params.a, 1),
            dt_bias: array(&params.dt_bias, 1),
            d: array(&params.d, 1),
            norm: array(&params.norm, 1),
        }
    }
}

/// What a step takes one sequence's state through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tokens {
    /// First, so many of the tokens that it holds unsettled. Any others have been taken back.
    pub(crate) replayed: usize,
    /// Then its rows in the step, which are at least one.
    pub(crate) rows: usize,
    /// So many of the first tokens go into the state for good.
    pub(crate) settling: usize,
}

impl Tokens {
    pub(crate) fn settled(rows: usize) -> Self {
        Self { replayed: 0, rows, settling: rows }
    }

    pub(crate) fn count(&self) -> usize {
        self.replayed + self.rows
    }

    pub(crate) fn unsettled(&self) -> usize {
        self.count() - self.settling
    }
}

/// The states of some sequences, each as of its last settled token.
#[derive(Clone)]
pub(crate) struct StateArrays {
    /// `[sequences, (conv_kernel - 1) * channels]`: the latest inputs of the convolution.
    pub(crate) conv_state: Array,
    /// `[sequences, heads * value_head_dim * key_head_dim]`.
    pub(crate) ssm_state: Array,
    /// A row for each token since, sequence by sequence: its `channels`, `dt` and `beta`, in the
    /// type that they came in. Unset if there is none.
    pub(crate) unsettled: Option<Array>,
    /// How many of those rows each sequence has.
    pub(super) num_unsettled: Vec<usize>,
}

/// `channels`, `dt` and `beta`, from rows like those of [`StateArrays::unsettled`].
pub(crate) fn split_unsettled(shape: &RecurrentShape, rows: &Array) -> Result<[Array; 3]> {
    let ends = ffi::dims([shape.channels(), shape.channels() + shape.decays()]);
    Ok(rows.split_at_indices(&ends, 1)?.try_into().expect("two cuts make three parts"))
}

impl StateArrays {
    /// The columns of `conv_state`, `ssm_state` and `unsettled`.
    pub(crate) fn widths(shape: &RecurrentShape) -> [usize; 3] {
        let [conv, ssm] = recurrent_state_shapes(shape).map(|[rows, columns]| rows * columns);
        [conv, ssm, shape.channels() + shape.decays() + shape.heads()]
    }

    /// Of one sequence.
    pub(crate) fn settled(conv_state: Array, ssm_state: Array) -> Self {
        Self { conv_state, ssm_state, unsettled: None, num_unsettled: vec![0] }
    }

    /// Of one sequence, before its first token.
    pub(crate) fn zeros(shape: &RecurrentShape) -> Result<Self> {
        let zeros = |width| ops::zeros_dtype(&ffi::dims([1, width]), Dtype::Float32);
        let [conv, ssm, _] = Self::widths(shape);
        Ok(Self::settled(zeros(conv)?, zeros(ssm)?))
    }

    pub(super) fn len(&self) -> usize {
        self.num_unsettled.len()
    }

    /// A view, which keeps the whole arrays' memory.
    pub(super) fn select(&self, sequences: Range<usize>) -> Result<Self> {
        if sequences.len() == self.len() {
            return Ok(self.clone());
        }
        let start = |sequence: usize| self.num_unsettled[..sequence].iter().sum::<usize>();
        let rows = start(sequences.start)..start(sequences.end);
        let unsettled = self.unsettled.as_ref().filter(|_| !rows.is_empty());
        Ok(Self {
            conv_state: ffi::narrow(&self.conv_state, 0, sequences.clone())?,
            ssm_state: ffi::narrow(&self.ssm_state, 0, sequences.clone())?,
            unsettled: unsettled.map(|array| ffi::narrow(array, 0, rows)).transpose()?,
            num_unsettled: self.num_unsettled[sequences].to_vec(),
        })
    }

    pub(super) fn concatenate(mut parts: Vec<Self>) -> Result<Self> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let join = |arrays: Vec<&Array>| ops::concatenate(&arrays, 0);
        let unsettled: Vec<_> = parts.iter().filter_map(|part| part.unsettled.as_ref()).collect();
        Ok(Self {
            conv_state: join(parts.iter().map(|part| &part.conv_state).collect())?,
            ssm_state: join(parts.iter().map(|part| &part.ssm_state).collect())?,
            unsettled: (!unsettled.is_empty()).then(|| join(unsettled)).transpose()?,
            num_unsettled: parts.iter().flat_map(|part| &part.num_unsettled).copied().collect(),
        })
    }

    /// Copies each array that is a view of a larger one.
    pub(super) fn contiguous(self) -> Result<Self> {
        Ok(Self {
            conv_state: self.conv_state.contiguous()?,
            ssm_state: self.ssm_state.contiguous()?,
            unsettled: self.unsettled.map(|array| array.contiguous()).transpose()?,
            num_unsettled: self.num_unsettled,
        })
    }

    /// `output`, made so that evaluating it evaluates these too. Left lazy, they would keep alive
    /// all that they are computed from.
    pub(super) fn evaluated_with(&self, output: &Array) -> Result<Array> {
        let Self { conv_state, ssm_state, .. } = self;
        match &self.unsettled {
            Some(unsettled) => ffi::depending(output, [conv_state, ssm_state, unsettled]),
            None => ffi::depending(output, [conv_state, ssm_state]),
        }
    }
}
