//! Finds what would keep a folder from loading, without loading it.

use std::fs::File;
use std::path::Path;

use crate::adapter::{Adapter, is_adapter_folder};
use crate::diffusion::{Listing, Pipeline, is_pipeline_folder};
use crate::embedding::EmbeddingSettings;
use crate::error::CheckpointError;
use crate::gguf::Gguf;
use crate::json::{check_syntax, read_config};
use crate::missing::{is_present, missing};
use crate::model::ModelConfig;
use crate::refusals::{TensorTypes, check_formats, check_nothing_strays, check_purpose};
use crate::tensors::Checkpoint;
use crate::text_file::{read_template, read_text};
use crate::tokenizer_files::TokenizerFormat;
use crate::weight_files::WeightFiles;

/// Read at every load, if the model has them.
pub const OPTIONAL_FILES: [&str; 4] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

/// The first file that is missing or cannot be parsed. A load may still find a wrong tensor or a
/// mistake in a template. Files for which `is_verified` holds are only opened.
pub fn check_folder(dir: &Path, is_verified: impl Fn(&str) -> bool) -> Result<(), CheckpointError> {
    let check = |name: &str| {
        let path = dir.join(name);
        if is_verified(name) {
            File::open(&path).map(drop).map_err(CheckpointError::io(&path))
        } else if name.ends_with(".jinja") {
            read_template(&path).map(drop)
        } else {
            let json = read_text(&path)?.filter(|_| name.ends_with(".json"));
            json.map_or(Ok(()), |text| check_syntax(&text)).map_err(CheckpointError::broken(&path))
        }
    };
    if is_pipeline_folder(dir) {
        let listing = Listing::of_folder(dir)?;
        Pipeline::describe(&listing).map_err(CheckpointError::unsupported(dir))?;
        // A SentencePiece model is no text, and is not read.
        let is_text =
            |name: &&String| [".json", ".txt", ".jinja"].iter().any(|it| name.ends_with(it));
        return listing.tokenizer_files().iter().filter(is_text).try_for_each(|name| check(name));
    }
    if is_adapter_folder(dir) {
        return Adapter::open(dir).map(drop);
    }
    if Gguf::open(dir)?.is_some() {
        return Ok(());
    }
    let config = read_config(dir)?;
    let model = ModelConfig::parse(&config).map_err(|reason| CheckpointError::Unsupported {
        dir: dir.to_owned(),
        reason: format!("config.json: {reason}"),
    })?;
    check_purpose(dir, &config)?;
    EmbeddingSettings::in_folder(dir, &config)?;

    let weights = WeightFiles::in_folder(dir)?.or_missing(dir)?.files;
    // A download's tensors were checked before it began.
    let is_download = weights.iter().all(|name| is_verified(name));
    for name in &weights {
        if !is_present(&dir.join(name))? {
            return Err(missing(&dir.join(name)));
        }
        if is_download {
            check(name)?;
        }
    }
    if !is_download {
        check_tensors(&model, &Checkpoint::open(dir)?)
            .map_err(CheckpointError::unsupported(dir))?;
    }
    TokenizerFormat::in_folder(dir)?
        .files()
        .iter()
        .copied()
        .chain(OPTIONAL_FILES)
        .try_for_each(check)
}

fn check_tensors(model: &ModelConfig, checkpoint: &Checkpoint) -> Result<(), String> {
    let types: TensorTypes =
        checkpoint.tensors().map(|(name, info)| (name, Some(info.dtype))).collect();
    check_nothing_strays(model, &checkpoint.names().collect::<Vec<_>>())?;
    check_formats(model, &types)
}
