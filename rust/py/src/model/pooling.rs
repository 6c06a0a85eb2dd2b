//! `Model`'s methods for embedding models and rerankers.

use std::sync::Arc;

use exo_types::generation::{EmbedInput, GenerationEvent, GenerationRequest, Prompt, Rerank};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;

use super::Model;
use crate::error::Error;
use crate::floats::Floats;
use crate::json::Json;
use crate::pooling::{embed_prompt, ranking, vectors};
use crate::runtime::{blocking, interruptible};

#[gen_stub_pymethods]
#[pymethods]
impl Model {
    /// An embedding model's vector for each text, of length 1: float32 `[texts, dimensions]`,
    /// which `numpy.asarray` accepts. A text past `context_length` is refused unless `truncate`.
    #[pyo3(signature = (texts, *, dimensions=None, truncate=false))]
    fn embed(
        &self,
        py: Python<'_>,
        texts: Json<Vec<EmbedInput>>,
        dimensions: Option<u32>,
        truncate: bool,
    ) -> PyResult<Floats> {
        Ok(vectors(self.all_events(py, embed_prompt(texts, dimensions, truncate))?)?)
    }

    /// A reranker's `(index, score)` for each document, or for the best `top_n`, with the most
    /// relevant to the query first. A score is from 0 to 1, or a logit with `raw_scores`.
    ///
    /// `instruction` says what relevance means, to a model whose prompt has a place for that.
    /// A pair that is too long is cut, or refused without `truncate`.
    #[pyo3(signature = (query, documents, *, top_n=None, instruction=None, truncate=true, max_tokens_per_doc=None, raw_scores=false))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn rerank(
        &self,
        py: Python<'_>,
        query: String,
        documents: Vec<String>,
        top_n: Option<usize>,
        instruction: Option<String>,
        truncate: bool,
        max_tokens_per_doc: Option<u32>,
        raw_scores: bool,
    ) -> PyResult<Vec<(u32, f64)>> {
        let prompt = Prompt::Rerank(Rerank {
            query,
            documents,
            instruction,
            truncate,
            max_tokens_per_doc,
            max_tokens_per_pair: None,
            raw_scores,
        });
        Ok(ranking(self.all_events(py, prompt)?, top_n)?)
    }
}

impl Model {
    fn all_events(&self, py: Python<'_>, prompt: Prompt) -> PyResult<Vec<GenerationEvent>> {
        let (engine, request) =
            (Arc::clone(&self.engine), GenerationRequest::new(&self.name, prompt));
        let generation = blocking(py, move || engine.generate(&request))?.map_err(Error::from)?;
        let mut events = Vec::new();
        interruptible(py, move |period| {
            let event = generation.next(period)?;
            let is_last = event.is_last();
            events.push(event);
            is_last.then(|| std::mem::take(&mut events))
        })
    }
}
