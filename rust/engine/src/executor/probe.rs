//! Logits or hidden states for every token of some sequences, outside the batch of replies.

use std::ops::Range;
use std::sync::Weak;
use std::sync::mpsc::Sender;

use exo_models::{Cache, Model, ModelInfo, Step, ffi};
use exo_types::generation::{ErrorKind, GenerationError};
use mlx_rs::Array;

use super::decoder::token_array;
use super::memory::CPU_PREFILL_CHUNK;
use crate::error::Result;

/// The most tokens in a step, unless one sequence of an encoder has more.
pub(crate) const PROBE_ROWS: usize = CPU_PREFILL_CHUNK;

#[derive(Clone)]
pub(crate) enum ProbeOutput {
    Logits,
    /// By their numbers, from 0 to the number of layers.
    HiddenStates(Vec<usize>),
}

/// For each sequence, `[matrices, tokens, width]`; see [`ProbeOutput::shape`].
pub(crate) type ProbeResult = Result<Vec<Vec<f32>>, GenerationError>;

pub(crate) struct Probe {
    /// Several that fit in one step together, or one of any length. None is empty.
    pub(crate) sequences: Vec<Vec<u32>>,
    pub(crate) output: ProbeOutput,
    pub(crate) reply: Sender<ProbeResult>,
    /// Dead once the caller has given up.
    pub(crate) wanted: Weak<()>,
}

impl ProbeOutput {
    /// How many matrices a sequence gets, and their width.
    pub(crate) fn shape(&self, info: &ModelInfo) -> (usize, usize) {
        match self {
            Self::Logits => (1, info.vocab_size),
            Self::HiddenStates(numbers) => (numbers.len(), info.hidden_size),
        }
    }
}

impl Probe {
    pub(crate) fn run(self, model: &Model) {
        let result = self.check(model).and_then(|()| {
            let internal = |error| GenerationError::new(ErrorKind::Internal, format!("{error}"));
            self.compute(model).map_err(internal)
        });
        self.reply.send(result).ok();
    }

    fn check(&self, model: &Model) -> Result<(), GenerationError> {
        let ModelInfo { architecture, layers, .. } = model.info();
        if let ProbeOutput::HiddenStates(numbers) = &self.output
            && !model.has_inner_states()
            && numbers.iter().any(|number| number != layers)
        {
            let message = format!(
                "{architecture} keeps several residual streams between its layers, so it has only \
                 a last hidden state; leave layers out"
            );
            return Err(GenerationError::invalid("layers", message));
        }
        Ok(())
    }

    fn compute(&self, model: &Model) -> Result<Vec<Vec<f32>>> {
        let (matrices, width) = self.output.shape(model.info());
        let lengths = || self.sequences.iter().map(Vec::len);
        let mut results: Vec<_> = lengths().map(|len| vec![0.0; matrices * len * width]).collect();
        let mut caches: Vec<_> = lengths().map(|_| Cache::default()).collect();
        let longest = lengths().max().unwrap_or(0);
        let step_rows = if model.info().is_encoder { longest } else { PROBE_ROWS };
        for start in (0..longest).step_by(step_rows) {
            if self.wanted.strong_count() == 0 {
                return Ok(Vec::new());
            }
            let span = |len: usize| start..len.min(start + step_rows);
            let outputs = self.step(model, &mut caches, span)?;
            for (matrix, output) in outputs.iter().enumerate() {
                let values = ffi::to_floats(output)?;
                let mut rest = &values[..];
                for (result, len) in results.iter_mut().zip(lengths()) {
                    let (own, later) = rest.split_at(span(len).len() * width);
                    result[(matrix * len + start) * width..][..own.len()].copy_from_slice(own);
                    rest = later;
                }
            }
        }
        Ok(results)
    }

    /// `span` picks a sequence's tokens, given its length. Each result is `[rows, width]`.
    fn step(
        &self,
        model: &Model,
        caches: &mut [Cache],
        span: impl Fn(usize) -> Range<usize>,
    ) -> Result<Vec<Array>> {
        let chunks: Vec<_> = self.sequences.iter().map(|all| &all[span(all.len())]).collect();
        let mut step = Step::new(token_array(&chunks.concat()));
        for (cache, chunk) in caches.iter_mut().zip(&chunks) {
            step.push(cache, chunk.len());
        }
        match &self.output {
            ProbeOutput::Logits => {
                let embedded = model.embed(&step)?;
                let hidden = model.forward(&embedded, &mut step)?;
                let rows: Vec<_> = (0..step.rows() as u32).collect();
                Ok(vec![model.logits(&hidden, &rows)?])
            }
            ProbeOutput::HiddenStates(numbers) => {
                let states = model.hidden_states(&mut step)?;
                let first = model.info().layers + 1 - states.len();
                let chosen: Vec<_> = numbers.iter().map(|at| states[at - first].clone()).collect();
                ffi::evaluate(chosen.iter().chain(states.last()))?;
                Ok(chosen)
            }
        }
    }
}
