//! Gated delta and Mamba-2. The whole batch is one node.

use std::ops::Range;
use std::sync::Arc;

use exo_kernels::{Cpu, RecurrentSequence, RecurrentState};
use mlx_rs::{Array, Dtype};

use super::state::{BatchStates, KernelState, SharedState};
use crate::cache::{
    Cache, CacheCodec, CacheCosts, CacheSpan, MAX_UNSETTLED_TOKENS, RecordReader, RecordWriter,
    StateKey, Step,
};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::fields::{CONV_STATE, SSM_STATE};
use crate::ops::spec::{
    RecurrentInputs, RecurrentOp, RecurrentParams, RecurrentShape, RecurrentSpec, check_unsettled,
    recurrent_state_shapes, unsettled_at,
};

impl KernelState for RecurrentState {
    fn keep_first(&mut self, tokens: usize) -> Result<()> {
        if tokens == 0 {
            *self = Self::default();
        }
        self.keep_unsettled(unsettled_at(self.unsettled(), tokens)?);
        Ok(())
    }
}

pub(super) struct CpuRecurrent {
    cpu: Arc<Cpu>,
    params: Arc<RecurrentParams>,
    cache: StateKey<SharedState<RecurrentState>>,
}

impl CpuRecurrent {
    pub(super) fn new(cpu: Arc<Cpu>, tensors: &Tensors, spec: RecurrentSpec) -> Self {
        let RecurrentSpec { params, groups } = spec;
        let params = Arc::new(params);
        let bytes = RecurrentState::bytes(&params.shape, MAX_UNSETTLED_TOKENS);
        let codec = |cache| TiledRecurrentCodec {
            cpu: Arc::clone(&cpu),
            params: Arc::clone(&params),
            groups,
            cache,
        };
        let cache = tensors.declare_state(&CacheCosts::of_recurrent(bytes), codec);
        Self { cpu, params, cache }
    }
}

impl RecurrentOp for CpuRecurrent {
    fn forward(&self, inputs: RecurrentInputs<&Array>, step: &mut Step) -> Result<Array> {
        check_unsettled(step)?;
        let unsettled: Vec<_> = step.segments.iter().map(|segment| segment.unsettled()).collect();
        let (cpu, params) = (Arc::clone(&self.cpu), Arc::clone(&self.params));
        let states = BatchStates::new(step, &self.cache);
        let arrays = [inputs.channels, inputs.gates, inputs.dt, inputs.beta];
        ffi::single_kernel(&arrays, [step.rows(), params.shape.width()], move |inputs, output| {
            let &[channels, gates, dt, beta] = inputs else { unreachable!("it has four inputs") };
            let mut locked = states.lock();
            let mut sequences = Vec::with_capacity(locked.len());
            for ((rows, state), &unsettled) in locked.iter_mut().zip(&unsettled) {
                sequences.push(RecurrentSequence { rows: rows.clone(), unsettled, state });
            }
            let inputs = RecurrentInputs { channels, gates, dt, beta };
            cpu.recur(&params, inputs, &mut sequences, output);
        })
    }
}

struct TiledRecurrentCodec {
    cpu: Arc<Cpu>,
    params: Arc<RecurrentParams>,
    groups: Range<usize>,
    cache: StateKey<SharedState<RecurrentState>>,
}

impl TiledRecurrentCodec {
    /// A copy of the cache's state with its first `tokens` tokens, all settled.
    fn settled_at(&self, cache: &mut Cache, tokens: usize) -> Result<RecurrentState> {
        let mut state = cache.state(&self.cache).lock().clone();
        state.keep_first(tokens)?;
        if tokens == 0 || !state.unsettled().is_empty() {
            let none = RecurrentInputs::<&[f32]> { channels: &[], gates: &[], dt: &[], beta: &[] };
            let sequence = RecurrentSequence { rows: 0..0, unsettled: 0, state: &mut state };
            self.cpu.recur(&self.params, none, &mut [sequence], &mut []);
        }
        Ok(state)
    }
}

impl CacheCodec for TiledRecurrentCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if !span.has_recurrent_state() {
            return Ok(());
        }
        let state = self.settled_at(cache, span.total)?;
        for (own, group) in self.groups.clone().enumerate() {
            let [conv_state, ssm_state] = state.read(&self.params.shape, own);
            out.write(CONV_STATE, group, &conv_state, Dtype::Float32);
            out.write(SSM_STATE, group, &ssm_state, Dtype::Float32);
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        if !span.has_recurrent_state() {
            return Ok(());
        }
        let shape = self.params.shape;
        let shapes = recurrent_state_shapes(&RecurrentShape { groups: 1, ..shape });
        let [conv_size, ssm_size] = shapes.map(|[rows, columns]| rows * columns);
        let mut groups = Vec::new();
        for group in self.groups.clone() {
            let conv_state = from.read(CONV_STATE, group, conv_size)?;
            groups.push([conv_state, from.read(SSM_STATE, group, ssm_size)?]);
        }
        *cache.state(&self.cache).lock() = RecurrentState::new(&shape, span.total, groups);
        Ok(())
    }
}
