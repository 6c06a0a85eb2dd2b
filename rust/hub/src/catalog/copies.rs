//! Finds the catalogue's copy of a model whose own format cannot be read.

use exo_types::{ModelCard, ModelId};

/// Words of a name that tell its publisher or its format, and not which model it is.
const LABELS: &[&str] = &[
    "meta",
    "nvidia",
    "hf",
    "mlx",
    "bf16",
    "fp16",
    "fp8",
    "fp4",
    "nvfp4",
    "mxfp4",
    "mxfp8",
    "awq",
    "gptq",
    "bnb",
    "int4",
    "int8",
    "w4a16",
    "w8a8",
    "w8a16",
    "q8",
    "quantized",
    "unsloth",
    "dynamic",
    "static",
    "pertensor",
    "block",
];

/// The 4-bit one if there are several, or else the smallest.
pub(crate) fn other_copy<'a>(model: &ModelId, cards: &'a [ModelCard]) -> Option<&'a ModelId> {
    let wanted = identity(model);
    let is_copy = |card: &&ModelCard| {
        !card.is_custom && card.model_id != *model && identity(&card.model_id) == wanted
    };
    let order = |card: &&ModelCard| {
        let is_4_bit = card.model_id.as_str().to_ascii_lowercase().ends_with("4bit");
        (!is_4_bit, card.storage_size.in_bytes)
    };
    cards.iter().filter(is_copy).min_by_key(order).map(|card| &card.model_id)
}

fn identity(model: &ModelId) -> Vec<String> {
    let name = model.repo().rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let is_width = |word: &str| {
        word.trim_end_matches('s').strip_suffix("bit").is_some_and(|it| it.parse::<u8>().is_ok())
    };
    let words = name.split(['-', '_']).filter(|word| !LABELS.contains(word) && !is_width(word));
    words.map(str::to_owned).collect()
}
