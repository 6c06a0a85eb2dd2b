//! The log-probabilities of a prompt's own tokens.

use exo_models::{Model, ffi};
use mlx_rs::{Array, Dtype};

use super::{SamplingPath, graph, host};
use crate::error::Result;
use crate::protocol::{Sample, ScoreRequest};

/// The most logits that exist at once: 16 MiB, or 16 rows of a vocabulary of 262,144. A whole
/// chunk's could take 2 GiB.
const MAX_LOGITS: usize = 4 << 20;

/// For the entry that begins at `first_row` of `hidden`. Empty if any logits are not finite.
pub(super) fn score_rows(
    path: SamplingPath,
    model: &Model,
    hidden: &Array,
    first_row: usize,
    request: &ScoreRequest,
) -> Result<Vec<Sample>> {
    // This frees the layers' scratch before the logits take its place.
    ffi::evaluate([hidden])?;
    let rows_at_once = (MAX_LOGITS / model.info().vocab_size).max(1);
    let mut scores = Vec::with_capacity(request.tokens.len());
    for tokens in request.tokens.chunks(rows_at_once) {
        let start = (first_row + request.offset + scores.len()) as u32;
        let rows: Vec<_> = (start..start + tokens.len() as u32).collect();
        match score(path, &model.logits(hidden, &rows)?, tokens, request.top_logprobs)? {
            Some(samples) => scores.extend(samples),
            None => return Ok(Vec::new()),
        }
    }
    Ok(scores)
}

/// How likely each row of `logits` makes its token. `None` if any are not numbers.
pub(super) fn score(
    path: SamplingPath,
    logits: &Array,
    tokens: &[u32],
    top_logprobs: usize,
) -> Result<Option<Vec<Sample>>> {
    let logits = logits.as_dtype(Dtype::Float32)?;
    if path == SamplingPath::Graph {
        return graph::score(&logits, tokens, top_logprobs);
    }
    ffi::evaluate([&logits])?;
    let rows = logits.as_slice::<f32>().chunks_exact(logits.size() / tokens.len());
    Ok(rows.zip(tokens).map(|(row, &token)| host::score(row, token, top_logprobs)).collect())
}
