//! Layers whose state is one matrix for each head: gated delta, Kimi's delta and Mamba-2.
//!
//! All convolve their input over the last few tokens, which gives a query and a key for each
//! group of heads and a value for each head. At every token a head's matrix decays, gains the
//! outer product of the key and a value, and is read with the query. A gated norm follows.

mod group;
mod scan;

use std::ops::Range;
use std::sync::Arc;

use crate::Cpu;
use crate::pool::Disjoint;
use group::{Advance, GroupState, Tokens};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Queries and keys have unit length, and the state gains `beta` times the difference
    /// between the value and what it already holds for the key.
    /// Each head is normalised, then gated.
    GatedDelta,
    /// The same, but each dimension of the key has a decay of its own, and the gate is a sigmoid.
    /// With a `lower_bound`, a decay's logarithm is that times `sigmoid(-A * dt)`.
    /// A group has one head.
    KimiDelta { lower_bound: Option<f32> },
    /// The value is written in proportion to the time step, which stays within these bounds.
    /// Each group is gated, then normalised.
    Mamba { dt_min: f32, dt_max: f32 },
}

impl Rule {
    /// Added to the squared length of the delta rule's queries and keys.
    pub const L2_NORM_EPSILON: f32 = 1e-6;

    pub fn is_delta(self) -> bool {
        !matches!(self, Self::Mamba { .. })
    }

    pub fn is_kimi_delta(self) -> bool {
        matches!(self, Self::KimiDelta { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentShape {
    pub rule: Rule,
    pub groups: usize,
    pub heads_per_group: usize,
    pub key_head_dim: usize,
    pub value_head_dim: usize,
    /// The tokens that the convolution sees, the current one included.
    pub conv_kernel: usize,
    /// Of the gated norm.
    pub epsilon: f32,
}

impl RecurrentShape {
    pub fn heads(&self) -> usize {
        self.groups * self.heads_per_group
    }

    /// The values of one group's heads.
    pub fn group_width(&self) -> usize {
        self.heads_per_group * self.value_head_dim
    }

    /// Of the layer's output.
    pub fn width(&self) -> usize {
        self.groups * self.group_width()
    }

    /// A group's channels are its query, its key and then its values.
    pub fn group_channels(&self) -> usize {
        2 * self.key_head_dim + self.group_width()
    }

    pub fn channels(&self) -> usize {
        self.groups * self.group_channels()
    }

    pub fn decays_per_head(&self) -> usize {
        if self.rule.is_kimi_delta() { self.key_head_dim } else { 1 }
    }

    /// A token has a time step for each.
    pub fn decays(&self) -> usize {
        self.heads() * self.decays_per_head()
    }

    /// How many outputs are normalised together.
    pub fn norm_width(&self) -> usize {
        if self.rule.is_delta() { self.value_head_dim } else { self.group_width() }
    }
}

/// One layer's parameters.
pub struct RecurrentParams {
    pub shape: RecurrentShape,
    /// `[tap][channel]`, the oldest token's first.
    pub conv_weight: Vec<f32>,
    /// `[channel]`.
    pub conv_bias: Vec<f32>,
    /// `[head][decay]`: `A = -exp(A_log)`. A token decays the state by `exp(dt * A)`.
    pub a: Vec<f32>,
    /// `[head][decay]`.
    pub dt_bias: Vec<f32>,
    /// `[head]`: `D`, how much of a value goes straight to the output.
    pub d: Vec<f32>,
    /// `[head][dimension]`.
    pub norm: Vec<f32>,
}

/// A batch's projections, row by row.
#[derive(Clone, Copy)]
pub struct RecurrentInputs<T> {
    /// `[row][channel]`: queries, keys and values before the convolution.
    pub channels: T,
    /// `[row][head][dimension]`: `z`, the gates of the norm.
    pub gates: T,
    /// `[row][head][decay]`: time steps before their bias and softplus.
    pub dt: T,
    /// `[row][head]`: `beta` before its sigmoid. Mamba does not read it.
    pub beta: T,
}

/// One layer's state for one sequence: the matrices after its settled tokens, and the inputs of
/// the tokens since. Clones share memory until they are advanced.
#[derive(Clone, Default)]
pub struct RecurrentState {
    groups: Vec<Arc<GroupState>>,
    unsettled: Range<usize>,
}

impl RecurrentState {
    /// Of a state that has seen any number of tokens, of which up to `unsettled` are so.
    pub fn bytes(shape: &RecurrentShape, unsettled: usize) -> usize {
        shape.groups * GroupState::bytes(shape, unsettled)
    }

    /// The positions of the tokens that can be taken back, which are the last.
    pub fn unsettled(&self) -> Range<usize> {
        self.unsettled.clone()
    }

    /// Takes back all unsettled tokens but the first `count`.
    pub fn keep_unsettled(&mut self, count: usize) {
        assert!(count <= self.unsettled.len());
        self.unsettled.end = self.unsettled.start + count;
    }

    /// One group of a state that has been advanced, as of its settled tokens: the convolution's
    /// latest inputs as `[token][channel]`, and the matrices as `[head][value][key]`.
    pub fn read(&self, shape: &RecurrentShape, group: usize) -> [Vec<f32>; 2] {
        self.groups[group].read(shape)
    }

    /// After so many settled `tokens`, from every group as [`Self::read`] gives it.
    pub fn new(shape: &RecurrentShape, tokens: usize, groups: Vec<[Vec<f32>; 2]>) -> Self {
        let groups = groups.into_iter().map(|group| Arc::new(GroupState::new(shape, group)));
        Self { groups: groups.collect(), unsettled: tokens..tokens }
    }
}

/// One sequence of a batch.
pub struct RecurrentSequence<'a> {
    /// With none, the state only settles tokens that it has.
    pub rows: Range<usize>,
    /// How many of its last tokens stay unsettled, counting these rows.
    pub unsettled: usize,
    pub state: &'a mut RecurrentState,
}

impl Cpu {
    /// Advances each sequence's state over its rows, and writes those rows of `output`, which is
    /// `[row][head][dimension]`.
    pub fn recur(
        &self,
        layer: &RecurrentParams,
        inputs: RecurrentInputs<&[f32]>,
        sequences: &mut [RecurrentSequence],
        output: &mut [f32],
    ) {
        assert!(sequences.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));
        assert!(layer.shape.heads_per_group == 1 || !layer.shape.rule.is_kimi_delta());
        // Groups share nothing, so each goes from convolution to norm within one core's cache.
        let mut tasks = Vec::with_capacity(sequences.len() * layer.shape.groups);
        for RecurrentSequence { rows, unsettled, state } in sequences {
            let replayed = state.unsettled.len();
            let count = replayed + rows.len();
            let settling = count.saturating_sub(*unsettled);
            let tokens = Tokens { replayed, first_row: rows.start, count, settling };
            state.unsettled = state.unsettled.start + settling..state.unsettled.start + count;
            state.groups.resize_with(layer.shape.groups, Arc::default);
            tasks.extend(state.groups.iter_mut().enumerate().map(|group| (tokens, group)));
        }
        let output = &Disjoint::new(output);
        self.pool.for_chunks(&mut tasks, 1, |_, task| {
            let (tokens, (group, state)) = &mut task[0];
            let (tokens, group, state) = (*tokens, *group, Arc::make_mut(state));
            self.run(Advance { layer, inputs, tokens, group, state, output });
        });
    }
}
