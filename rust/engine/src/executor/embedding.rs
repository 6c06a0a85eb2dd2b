//! One step of a model whose result is its last hidden state.

use exo_models::{Cache, Model, Step, ffi};
use mlx_rs::Array;

use crate::error::Result;

/// Runs each sequence's tokens after those in its cache. Gives `[rows, hidden_size]`, row by row.
pub(crate) fn last_hidden_states(
    model: &Model,
    sequences: Vec<(&[u32], &mut Cache)>,
) -> Result<Vec<f32>> {
    let tokens: Vec<u32> = sequences.iter().flat_map(|(tokens, _)| *tokens).copied().collect();
    let mut step = Step::new(Array::from_slice(&tokens, &[ffi::dim(tokens.len())]));
    for (tokens, cache) in sequences {
        step.push(cache, tokens.len());
    }
    let embedded = model.embed(&step)?;
    let hidden = model.forward(&embedded, &mut step)?;
    Ok(ffi::to_floats(&model.last_hidden_state(hidden)?)?)
}
