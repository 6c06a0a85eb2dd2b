//! The results of `embed` and `rerank`, from the events that a `Model` or a `Node` gives.

use exo_types::generation::{Embed, EmbedInput, GenerationEvent, Prompt};

use crate::error::Error;
use crate::floats::Floats;
use crate::json::Json;

pub(crate) fn embed_prompt(
    texts: Json<Vec<EmbedInput>>,
    dimensions: Option<u32>,
    truncate: bool,
) -> Prompt {
    Prompt::Embed(Embed { inputs: texts.0, truncate, dimensions, ..Embed::default() })
}

pub(crate) fn vectors(events: Vec<GenerationEvent>) -> Result<Floats, Error> {
    let (mut values, mut count, mut dimensions) = (Vec::new(), 0, 0);
    for event in events {
        match event {
            GenerationEvent::Failed(error) => return Err(error.into()),
            GenerationEvent::Embedding(embedding) => {
                count += 1;
                dimensions = embedding.values.len();
                values.extend(embedding.values);
            }
            _ => {}
        }
    }
    Ok(Floats { values, shape: vec![count, dimensions] })
}

/// Best first. A `top_n` of 0 keeps all, as in the HTTP API.
pub(crate) fn ranking(
    events: Vec<GenerationEvent>,
    top_n: Option<usize>,
) -> Result<Vec<(u32, f64)>, Error> {
    let mut scores: Vec<(u32, f64)> = Vec::new();
    for event in events {
        match event {
            GenerationEvent::Failed(error) => return Err(error.into()),
            GenerationEvent::Score { index, score } => scores.push((index, score)),
            _ => {}
        }
    }
    scores.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    scores.truncate(top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
    Ok(scores)
}
