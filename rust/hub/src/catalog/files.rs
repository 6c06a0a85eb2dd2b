//! Cards in TOML: those built in, and those in a folder.

use std::path::{Path, PathBuf};

use exo_types::{MAX_LAYERS, ModelCard, ModelId};
use serde_json::Value;

use crate::manifest::{file_size, names_in};
use crate::{HubError, Result};

/// File names and their contents.
const BUNDLED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/cards.rs"));
/// Also ends a loop of links.
const MAX_DEPTH: usize = 4;
const MAX_CARD_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct CardFiles {
    pub cards: Vec<ModelCard>,
    /// One for each file that was skipped, naming it and the line at fault.
    pub warnings: Vec<String>,
}

impl CardFiles {
    pub(super) fn bundled() -> Self {
        Self::collect(BUNDLED.iter().map(|(name, text)| (PathBuf::from(name), parse(text))))
    }

    pub(super) fn in_folder(dir: &Path) -> Self {
        Self::collect(card_paths(dir, MAX_DEPTH).into_iter().map(|path| {
            let card = read(&path);
            (path, card)
        }))
    }

    fn collect(results: impl Iterator<Item = (PathBuf, Result<ModelCard, String>)>) -> Self {
        let mut files = Self::default();
        for (path, result) in results {
            match result {
                Ok(card) => files.cards.push(card),
                Err(reason) => files
                    .warnings
                    .push(format!("skipped the model card {}: {reason}", path.display())),
            }
        }
        files
    }
}

/// Removes the files that describe `model`, whatever they are called. True if there were any.
pub(super) fn remove(dir: &Path, model: &ModelId) -> Result<bool> {
    let mut paths = card_paths(dir, MAX_DEPTH);
    paths.retain(|path| read(path).is_ok_and(|card| card.model_id == *model));
    paths.iter().try_for_each(|path| std::fs::remove_file(path).map_err(HubError::disk(path)))?;
    Ok(!paths.is_empty())
}

fn card_paths(dir: &Path, depth: usize) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for path in names_in(dir).filter(|name| !name.starts_with('.')).map(|name| dir.join(name)) {
        if path.is_dir() && depth > 0 {
            paths.extend(card_paths(&path, depth - 1));
        } else if is_card_name(&path) {
            paths.push(path);
        }
    }
    paths.sort();
    paths
}

/// Text editors add `.txt`, and then hide it.
fn is_card_name(path: &Path) -> bool {
    let name = path.to_string_lossy().to_ascii_lowercase();
    name.ends_with(".toml") || name.ends_with(".toml.txt")
}

fn read(path: &Path) -> Result<ModelCard, String> {
    if file_size(path).is_none_or(|size| size > MAX_CARD_BYTES) {
        return Err("it is not a file of 1 MiB or less".into());
    }
    parse(&std::fs::read_to_string(path).map_err(|error| error.to_string())?)
}

fn parse(text: &str) -> Result<ModelCard, String> {
    let text = text.trim_start_matches('\u{feff}');
    let at_line = |error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        format!("line {}: {}", before.filter(|byte| *byte == b'\n').count() + 1, error.message())
    };
    let mut table: Value = toml::from_str(text).map_err(at_line)?;
    if let Some(Value::Array(layers)) = table.pointer_mut("/profile/layers") {
        *layers = expand_runs(std::mem::take(layers))?;
    }
    // This reader takes camelCase keys too, as exo does, but knows no line numbers.
    let card: ModelCard = exo_types::json::from_value(&table).map_err(|error| {
        toml::from_str::<ModelCard>(text).err().map_or_else(|| error.to_string(), at_line)
    })?;
    if let Some(key) = unknown_key(&table, &serde_json::json!(card)) {
        let line = text
            .lines()
            .position(|line| line.split(['=', '[', ']', '.']).any(|part| part.trim() == key));
        return Err(format!("line {}: unknown key {key}", line.unwrap_or(0) + 1));
    }
    card.validate().map_err(|error| error.reason)?;
    Ok(card)
}

/// In a file, a layer with a `count` stands for that many equal ones.
fn expand_runs(runs: Vec<Value>) -> Result<Vec<Value>, String> {
    let mut layers = Vec::new();
    for mut run in runs {
        let count = run.as_object_mut().and_then(|fields| fields.remove("count"));
        let count = count.map_or(Some(1), |count| count.as_u64());
        let Some(count) = count.filter(|&count| count <= (MAX_LAYERS - layers.len()) as u64) else {
            return Err(format!(
                "the counts of its profile's layers must add up to {MAX_LAYERS} at most"
            ));
        };
        layers.extend(std::iter::repeat_n(run, count as usize));
    }
    Ok(layers)
}

/// A key of `given` that did not make it into the card, such as a misspelt one.
fn unknown_key<'a>(given: &'a Value, kept: &Value) -> Option<&'a str> {
    let plain = |key: &str| key.replace('_', "").to_ascii_lowercase();
    match (given, kept) {
        (Value::Object(given), Value::Object(kept)) => given.iter().find_map(|(key, value)| {
            let twin = kept.get(key).or_else(|| {
                kept.iter().find(|(other, _)| plain(other) == plain(key)).map(|(_, twin)| twin)
            });
            twin.map_or(Some(key.as_str()), |twin| unknown_key(value, twin))
        }),
        (Value::Array(given), Value::Array(kept)) => {
            given.iter().zip(kept).find_map(|(a, b)| unknown_key(a, b))
        }
        _ => None,
    }
}
