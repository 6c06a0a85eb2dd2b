//! Which of a repository's files are the model's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::Value;

use crate::error::CheckpointError;
use crate::json::parse_json;
use crate::missing::missing;
use crate::role::Role;
use crate::text_file::read_required;

pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// A multi-token prediction head beside a model's own files, which the index does not name.
pub const DRAFT_HEAD_FILE: &str = "mtp.safetensors";
const SUFFIX: &str = ".safetensors";
/// Weights that sit beside a model's own: LoRA adapters, Mistral's native copy, training state.
const STRAY_PREFIXES: [&str; 4] = [".", "adapter", "consolidated", "optimizer"];

/// The weight files of a model, whether or not all are present.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WeightFiles {
    pub files: BTreeSet<String>,
    /// Tensor name to file name; empty without a usable index.
    pub index: BTreeMap<String, String>,
}

impl WeightFiles {
    pub fn in_folder(dir: &Path) -> Result<Self, CheckpointError> {
        let names: Vec<String> = std::fs::read_dir(dir)
            .map_err(CheckpointError::io(dir))?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        let index_path = dir.join(INDEX_FILE);
        let index = index_path.exists().then(|| read_required(&index_path)).transpose()?;
        let index = index.map(|text| parse_index(text.as_bytes())).transpose();
        let index = index.map_err(CheckpointError::broken(&index_path))?.unwrap_or_default();
        let nested: BTreeSet<String> =
            index.values().filter(|file| file.contains('/')).cloned().collect();
        let nested = nested.iter().filter(|file| dir.join(file).exists());
        Ok(Self::among(names.iter().chain(nested).map(String::as_str), index))
    }

    /// Fails if there are none.
    pub(crate) fn or_missing(self, dir: &Path) -> Result<Self, CheckpointError> {
        if self.files.is_empty() { Err(missing(&dir.join("model.safetensors"))) } else { Ok(self) }
    }

    /// Chooses among `names`, given the text of the index if there is one. Fails only for a
    /// broken index.
    pub fn choose<'a>(
        names: impl IntoIterator<Item = &'a str>,
        index: Option<&[u8]>,
    ) -> Result<Self, String> {
        Ok(Self::among(names, index.map(parse_index).transpose()?.unwrap_or_default()))
    }

    fn among<'a>(
        names: impl IntoIterator<Item = &'a str>,
        mut index: BTreeMap<String, String>,
    ) -> Self {
        let present: BTreeSet<&str> =
            names.into_iter().filter(|name| name.ends_with(SUFFIX)).collect();
        let by_name = Self { files: choose_by_name(&present), index: BTreeMap::new() };
        // OptiQ keeps its vision tower in a subfolder, which many downloaders leave out.
        index.retain(|tensor, file| !is_sidecar(tensor, file) || present.contains(file.as_str()));
        let files: BTreeSet<String> = index.values().cloned().collect();
        let mut own = index.iter().filter(|(tensor, file)| !is_sidecar(tensor, file));
        // Converters often copy the original's index along, which then names none of their files.
        let stale =
            !by_name.files.is_empty() && !own.any(|(_, file)| present.contains(file.as_str()));
        if stale || files.is_empty() { by_name } else { Self { files, index } }
    }
}

/// Whether a tensor is in a subfolder, and the language model can do without it.
fn is_sidecar(tensor: &str, file: &str) -> bool {
    let is_essential = || {
        matches!(Role::of(tensor), Role::Embedding | Role::Layer(_) | Role::FinalNorm | Role::Head)
    };
    file.contains('/') && !is_essential()
}

/// Whether this names a safetensors file inside the index's folder.
fn is_inside(file: &str) -> bool {
    let mut folders = file.split('/').rev().skip(1);
    file.ends_with(SUFFIX)
        && !file.contains(['\\', '\0'])
        && folders.all(|folder| !folder.is_empty() && !folder.starts_with('.'))
}

fn parse_index(text: &[u8]) -> Result<BTreeMap<String, String>, String> {
    let Some(Value::Object(map)) = parse_json(text)?.get_mut("weight_map").map(Value::take) else {
        return Err("it has no weight_map".into());
    };
    map.into_iter()
        .map(|(tensor, file)| match file {
            Value::String(file) if is_inside(&file) => {
                Ok((tensor, file))
            }
            _ => Err(format!(
                "tensor {tensor} is in {file}, which is not a safetensors file in the model's folder"
            )),
        })
        .collect()
}

fn choose_by_name(present: &BTreeSet<&str>) -> BTreeSet<String> {
    let is_stray = |name: &str| {
        name.contains('/')
            || (name == DRAFT_HEAD_FILE && present.len() > 1)
            || name.ends_with("adapters.safetensors")
            || STRAY_PREFIXES.iter().any(|s| name.starts_with(s))
    };
    let candidates: Vec<&str> = present.iter().copied().filter(|name| !is_stray(name)).collect();
    if candidates.contains(&"model.safetensors") {
        return BTreeSet::from(["model.safetensors".to_owned()]);
    }
    let has_model_files = candidates.iter().any(|name| name.starts_with("model"));
    let candidates =
        candidates.into_iter().filter(|name| !has_model_files || name.starts_with("model"));
    let series = candidates.clone().filter_map(series_of).collect::<BTreeSet<_>>();
    // Of several series, as a second conversion into one folder leaves, a whole one wins.
    let whole =
        series.iter().find(|files| files.iter().all(|file| present.contains(file.as_str())));
    whole.or(series.first()).cloned().unwrap_or_else(|| candidates.map(str::to_owned).collect())
}

/// All the files of the series that `model-00002-of-00003.safetensors` belongs to.
fn series_of(name: &str) -> Option<BTreeSet<String>> {
    let (numbered, total_text) = name.strip_suffix(SUFFIX)?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let total = total_text.parse::<u16>().ok().filter(|total| (1..=4096).contains(total))?;
    let width = number.len();
    let series: BTreeSet<String> =
        (1..=total).map(|n| format!("{stem}-{n:0width$}-of-{total_text}{SUFFIX}")).collect();
    series.contains(name).then_some(series)
}
