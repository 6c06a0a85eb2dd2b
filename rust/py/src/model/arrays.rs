//! `Model`'s logits and hidden states.

use std::sync::Arc;

use exo_engine::Probing;
use pyo3::prelude::*;
use pyo3::types::PyList;
use pyo3_stub_gen::derive::{gen_methods_from_python, gen_stub_pymethods};
use pyo3_stub_gen::inventory::submit;

use super::Model;
use crate::error::Error;
use crate::floats::Floats;
use crate::runtime::{self, blocking, interruptible};

#[pymethods]
impl Model {
    /// The logits after each token: float32 `[tokens, vocabulary]`, which `numpy.asarray` accepts.
    /// A list of sequences, of any lengths, is computed together and gives a list.
    fn logits<'py>(&self, tokens: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, (sequences, is_batch)) = (tokens.py(), sequences(tokens)?);
        let shapes = sequences.iter().map(|ids| vec![ids.len(), self.vocab_size()]).collect();
        let probing = py.detach(|| self.engine.logits(sequences)).map_err(Error::from)?;
        results(py, probing, shapes, is_batch)
    }

    /// Each token's hidden state: float32 `[tokens, hidden_size]`, which `numpy.asarray` accepts.
    /// A list of sequences, of any lengths, is computed together and gives a list.
    ///
    /// `layers` indexes transformers' `hidden_states`: 0 is the first layer's input, and -1, the
    /// default, is the last layer's result after the final norm. Several give
    /// `[layers, tokens, hidden_size]`.
    #[pyo3(signature = (tokens, *, layers=None))]
    fn hidden_states<'py>(
        &self,
        tokens: &Bound<'py, PyAny>,
        layers: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, (sequences, is_batch)) = (tokens.py(), sequences(tokens)?);
        let (layers, is_stacked): (Vec<i64>, _) = match layers {
            None => (vec![-1], false),
            Some(several) if several.len().is_ok() => (several.extract()?, true),
            Some(one) => (vec![one.extract()?], false),
        };
        let shape = |ids: &Vec<u32>| {
            let stack = is_stacked.then_some(layers.len());
            stack.into_iter().chain([ids.len(), self.engine.info().hidden_size]).collect()
        };
        let shapes = sequences.iter().map(shape).collect();
        let probing = py.detach(|| self.engine.hidden_states(sequences, &layers));
        results(py, probing.map_err(Error::from)?, shapes, is_batch)
    }
}

// The generator cannot derive overloads.
submit! {
    gen_methods_from_python! {
        r#"
        import typing

        class Model:
            @overload
            def logits(self, tokens: typing.Sequence[int]) -> memoryview:
                """The logits after each token: float32 `[tokens, vocabulary]`."""
            @overload
            def logits(self, tokens: typing.Sequence[typing.Sequence[int]]) -> list[memoryview]:
                """The same for each of several sequences, which are computed together."""
            @overload
            def hidden_states(self, tokens: typing.Sequence[int], *, layers: int | typing.Sequence[int] | None = None) -> memoryview:
                """Float32 `[tokens, hidden_size]`, or `[layers, tokens, hidden_size]`. `layers` indexes transformers' `hidden_states`, and is the last by default."""
            @overload
            def hidden_states(self, tokens: typing.Sequence[typing.Sequence[int]], *, layers: int | typing.Sequence[int] | None = None) -> list[memoryview]:
                """The same for each of several sequences, which are computed together."""
        "#
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl Model {
    /// The logits of the model's multi-token prediction head after each of `following`, when the
    /// model has computed only `prompt`: float32 `[following, vocabulary]`.
    fn draft_logits(
        &self,
        py: Python<'_>,
        prompt: Vec<u32>,
        following: Vec<u32>,
    ) -> PyResult<Floats> {
        let (engine, shape) = (Arc::clone(&self.engine), vec![following.len(), self.vocab_size()]);
        let logits = blocking(py, move || engine.draft_logits(prompt, following))?;
        Ok(Floats { values: logits.map_err(Error::from)?, shape })
    }

    /// The number of layers, and so the index of the last of `hidden_states`.
    #[getter]
    fn num_layers(&self) -> usize {
        self.engine.info().layers
    }
}

/// Also says whether they came as a list of sequences, rather than as one.
fn sequences(tokens: &Bound<'_, PyAny>) -> PyResult<(Vec<Vec<u32>>, bool)> {
    if tokens.get_item(0).is_ok_and(|first| first.len().is_ok()) {
        Ok((tokens.extract()?, true))
    } else {
        Ok((vec![tokens.extract()?], false))
    }
}

/// Each result moves to Python as it comes, so that only one group's is ever held twice.
fn results(
    py: Python<'_>,
    mut probing: Probing,
    shapes: Vec<Vec<usize>>,
    is_batch: bool,
) -> PyResult<Bound<'_, PyAny>> {
    // The engine's thread does not survive a fork, and this says so.
    runtime::tokio(py)?;
    let (arrays, mut shapes) = (PyList::empty(py), shapes.into_iter());
    while shapes.len() > 0 {
        let group = interruptible(py, |period| probing.next(period))?.map_err(Error::from)?;
        for (values, shape) in group.into_iter().zip(&mut shapes) {
            arrays.append(Floats { values, shape })?;
        }
        py.check_signals()?;
    }
    if is_batch { Ok(arrays.into_any()) } else { arrays.get_item(0) }
}
