//! The delta rules and Mamba-2. Decoding sequences share one set of operations.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::metal_kernels::MetalKernels;
use super::recurrence::{
    ArrayParams, MetalRecurrence, StackedState, Stacks, StateArrays, Tokens, plain, split_unsettled,
};
use super::rewindable::Rewindable;
use crate::cache::{
    Cache, CacheCodec, CacheCosts, CacheSpan, MAX_UNSETTLED_TOKENS, RecordReader, RecordWriter,
    Segment, StateKey, Step,
};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::fields::{CONV_STATE, SSM_STATE};
use crate::ops::spec::{
    RecurrentInputs, RecurrentOp, RecurrentShape, RecurrentSpec, check_unsettled,
    recurrent_state_shapes,
};

/// A token and seven drafts. More rows are a chunk of a prompt, which goes alone, so that the
/// decoding sequences are neither padded to its length nor stacked anew as it comes and goes.
const MAX_BATCHED_ROWS: usize = 8;

pub(crate) struct MlxRecurrent {
    recurrence: Rc<Recurrence>,
    stacks: Rc<Stacks>,
    cache: StateKey<ArrayRecurrentState>,
}

struct Recurrence {
    params: ArrayParams,
    metal: Option<Rc<MetalRecurrence>>,
}

impl Recurrence {
    fn advance(
        &self,
        inputs: RecurrentInputs<&Array>,
        state: &StateArrays,
        sequences: &[Tokens],
    ) -> Result<(Array, StateArrays)> {
        match &self.metal {
            Some(metal) => metal.advance(&self.params, inputs, state, sequences),
            None => plain::advance(&self.params, inputs, state, sequences),
        }
    }
}

type ArrayRecurrentState = Rewindable<StackedState>;

impl MlxRecurrent {
    pub(crate) fn new(
        tensors: &Tensors,
        spec: RecurrentSpec,
        metal: Option<&MetalKernels>,
    ) -> Self {
        let RecurrentSpec { params, groups } = spec;
        let [conv, ssm, unsettled] = StateArrays::widths(&params.shape);
        let bytes = (conv + ssm) * size_of::<f32>()
            + MAX_UNSETTLED_TOKENS * unsettled * ffi::size_of(tensors.dtype());
        let recurrence = Rc::new(Recurrence {
            params: ArrayParams::new(&params),
            metal: metal.and_then(|metal| metal.recurrence(params.shape, tensors.dtype())),
        });
        let codec =
            |cache| ArrayRecurrentCodec { recurrence: Rc::clone(&recurrence), groups, cache };
        let cache = tensors.declare_state(&CacheCosts::of_recurrent(bytes), codec);
        let stacks = Rc::new(Stacks::default());
        let shared = Rc::clone(&stacks);
        tensors.loader.caches.borrow().batcher.on_compact(move || shared.compact_now());
        Self { recurrence, stacks, cache }
    }

    fn batch(&self, inputs: RecurrentInputs<&Array>, segments: &mut [Segment]) -> Result<Array> {
        let (mut states, mut sequences) = (Vec::new(), Vec::new());
        for segment in &mut *segments {
            // Taken, so that MLX may reuse the memory of a state that no fork shares.
            let (kept, replayed) =
                std::mem::take(segment.state(&self.cache)).at(segment.position)?;
            let rows = segment.rows.len();
            let settling = (replayed + rows).saturating_sub(segment.unsettled());
            sequences.push(Tokens { replayed, rows, settling });
            states.push(match kept {
                Some(arrays) => arrays,
                None => StackedState::alone(StateArrays::zeros(&self.recurrence.params.shape)?),
            });
        }
        let rows = segments[0].rows.start..segments[segments.len() - 1].rows.end;
        let own = |input| ffi::narrow(input, 0, rows.clone());
        let inputs = RecurrentInputs {
            channels: &own(inputs.channels)?,
            gates: &own(inputs.gates)?,
            dt: &own(inputs.dt)?,
            beta: &own(inputs.beta)?,
        };
        let (output, next) =
            self.recurrence.advance(inputs, &StackedState::gather(&states)?, &sequences)?;
        let states = self.stacks.add(next).into_iter().zip(&sequences);
        for (segment, (arrays, tokens)) in segments.iter_mut().zip(states) {
            *segment.state(&self.cache) = Rewindable::after(segment, arrays, tokens.unsettled());
        }
        Ok(output)
    }
}

impl RecurrentOp for MlxRecurrent {
    fn forward(&self, inputs: RecurrentInputs<&Array>, step: &mut Step) -> Result<Array> {
        check_unsettled(step)?;
        let batches = step
            .segments
            .chunk_by_mut(|one, next| one.rows.len().max(next.rows.len()) <= MAX_BATCHED_ROWS);
        let outputs = batches.map(|batch| self.batch(inputs, batch)).collect::<Result<Vec<_>>>()?;
        self.stacks.compact(ops::concatenate(&outputs, 0)?)
    }
}

struct ArrayRecurrentCodec {
    recurrence: Rc<Recurrence>,
    groups: Range<usize>,
    cache: StateKey<ArrayRecurrentState>,
}

impl ArrayRecurrentCodec {
    /// For each field: one group's shape, and the axis along which the groups lie.
    fn fields(&self) -> [(u32, [usize; 2], usize); 2] {
        let one_group = RecurrentShape { groups: 1, ..self.recurrence.params.shape };
        let [conv, ssm] = recurrent_state_shapes(&one_group);
        [(CONV_STATE, conv, 1), (SSM_STATE, ssm, 0)]
    }

    /// The cache's state with its first `tokens` tokens, all settled.
    fn settled_at(&self, cache: &mut Cache, tokens: usize) -> Result<StateArrays> {
        let shape = &self.recurrence.params.shape;
        let (arrays, rows) = cache.state(&self.cache).to_export(tokens)?;
        let state = StackedState::gather(std::slice::from_ref(arrays))?;
        let Some(held) = state.unsettled.filter(|_| rows > 0) else {
            return Ok(StateArrays::settled(state.conv_state, state.ssm_state));
        };
        let [channels, dt, beta] = &split_unsettled(shape, &ffi::narrow(&held, 0, 0..rows)?)?;
        // Only the output reads them, and it is never evaluated.
        let gates = &ops::zeros_dtype(&ffi::dims([rows, shape.width()]), held.dtype())?;
        let inputs = RecurrentInputs { channels, gates, dt, beta };
        let state = StateArrays::settled(state.conv_state, state.ssm_state);
        Ok(self.recurrence.advance(inputs, &state, &[Tokens::settled(rows)])?.1)
    }
}

impl CacheCodec for ArrayRecurrentCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if !span.has_recurrent_state() {
            return Ok(());
        }
        let state = self.settled_at(cache, span.total)?;
        let [conv, ssm] = recurrent_state_shapes(&self.recurrence.params.shape).map(ffi::dims);
        let arrays = [state.conv_state.reshape(&conv)?, state.ssm_state.reshape(&ssm)?];
        for (own, group) in self.groups.clone().enumerate() {
            for ((field, shape, axis), array) in self.fields().into_iter().zip(&arrays) {
                let part = ffi::narrow(array, axis, own * shape[axis]..(own + 1) * shape[axis])?;
                out.write_array(field, group..group + 1, part);
            }
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        if !span.has_recurrent_state() {
            return Ok(());
        }
        let [conv_state, ssm_state] = self.fields().map(|(field, shape, axis)| -> Result<_> {
            let mut parts = Vec::new();
            for group in self.groups.clone() {
                let values = from.read(field, group, shape[0] * shape[1])?;
                parts.push(Array::from_slice(&values, &ffi::dims(shape)));
            }
            Ok(ops::concatenate(&parts, ffi::dim(axis))?.reshape(&[1, -1])?)
        });
        let state = StateArrays::settled(conv_state?, ssm_state?);
        from.evaluate_later([&state.conv_state, &state.ssm_state]);
        *cache.state(&self.cache) = Rewindable::settled(StackedState::alone(state), span.total);
        Ok(())
    }
}
