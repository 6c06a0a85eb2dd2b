//! `Node`'s methods for embedding models and rerankers.

use exo_node::SharedRequest;
use exo_types::generation::{EmbedInput, GenerationEvent, GenerationRequest, Prompt, Rerank};
use futures::StreamExt;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;

use super::Node;
use crate::floats::Floats;
use crate::generation::events_of;
use crate::json::Json;
use crate::pooling::{embed_prompt, ranking, vectors};
use crate::runtime::Coroutine;

#[gen_stub_pymethods]
#[pymethods]
impl Node {
    /// An embedding model's vectors, with the arguments and the result of `Model.embed`. A
    /// downloaded model that has no instance is loaded first.
    #[pyo3(signature = (model, texts, *, dimensions=None, truncate=false))]
    fn embed<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        texts: Json<Vec<EmbedInput>>,
        dimensions: Option<u32>,
        truncate: bool,
    ) -> PyResult<Coroutine<'py, Floats>> {
        let request = GenerationRequest::new(model, embed_prompt(texts, dimensions, truncate));
        let node = self.0.clone();
        Coroutine::new(py, async { vectors(all_events(node, request).await) })
    }

    /// A reranker's scores, with the arguments and the result of `Model.rerank`.
    #[pyo3(signature = (model, query, documents, *, top_n=None, instruction=None, truncate=true, max_tokens_per_doc=None, raw_scores=false))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn rerank<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        query: String,
        documents: Vec<String>,
        top_n: Option<usize>,
        instruction: Option<String>,
        truncate: bool,
        max_tokens_per_doc: Option<u32>,
        raw_scores: bool,
    ) -> PyResult<Coroutine<'py, Vec<(u32, f64)>>> {
        let prompt = Prompt::Rerank(Rerank {
            query,
            documents,
            instruction,
            truncate,
            max_tokens_per_doc,
            max_tokens_per_pair: None,
            raw_scores,
        });
        let (node, request) = (self.0.clone(), GenerationRequest::new(model, prompt));
        Coroutine::new(py, async move { ranking(all_events(node, request).await, top_n) })
    }
}

async fn all_events(node: exo_node::Node, request: GenerationRequest) -> Vec<GenerationEvent> {
    let id = uuid::Uuid::new_v4().to_string();
    events_of(node.generator().generate(id.into(), SharedRequest::new(request), 0)).collect().await
}
