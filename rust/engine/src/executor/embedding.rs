//! One step of a model whose result is its last hidden state.

use exo_models::{Cache, Model, Step, ffi};
use mlx_rs::Array;

use crate::error::Result;

/// Bounds the logits of a reranker that has a language model's head.
const TEXTS_READ_AT_ONCE: usize = 16;

/// Runs each sequence's tokens after those in its cache. Gives `[rows, hidden_size]`, row by row.
pub(crate) fn last_hidden_states(
    model: &Model,
    sequences: Vec<(&[u32], &mut Cache)>,
    token_types: Vec<u32>,
) -> Result<Vec<f32>> {
    let tokens: Vec<u32> = sequences.iter().flat_map(|(tokens, _)| *tokens).copied().collect();
    let mut step = Step::new(Array::from_slice(&tokens, &[ffi::dim(tokens.len())]));
    step.set_token_types(token_types);
    for (tokens, cache) in sequences {
        step.push(cache, tokens.len());
    }
    let embedded = model.embed(&step)?;
    let hidden = model.forward(&embedded, &mut step)?;
    Ok(ffi::to_floats(&model.last_hidden_state(hidden)?)?)
}

/// The model's result for each text's pooled hidden state.
pub(crate) fn read_out(model: &Model, pooled: Vec<Vec<f32>>) -> Result<Vec<Vec<f32>>> {
    if !model.has_readout() {
        return Ok(pooled);
    }
    let mut results = Vec::new();
    for texts in pooled.chunks(TEXTS_READ_AT_ONCE) {
        let input = Array::from_slice(&texts.concat(), &ffi::dims([texts.len(), texts[0].len()]));
        let values = ffi::to_floats(&model.read_out(&input)?)?;
        results.extend(values.chunks_exact(values.len() / texts.len()).map(<[f32]>::to_vec));
    }
    Ok(results)
}
