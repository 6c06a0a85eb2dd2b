//! Which of a repository's files an image model needs, and what has been read of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::Value;

use super::component::{Component, Layout, Stored, StoredTensor};
use crate::error::CheckpointError;
use crate::header::HeaderEntry;
use crate::json::parse_json;
use crate::keys::Result;
use crate::missing::names_in;
use crate::tensors::read_header;
use crate::text_file::read_required;
use crate::weight_files::{INDEX_FILE, WeightFiles};

pub(super) const MODEL_INDEX: &str = "model_index.json";
pub(super) const SCHEDULER: &str = "scheduler/scheduler_config.json";
pub(super) const PROCESSOR: &str = "processor/preprocessor_config.json";
pub const TOKENIZERS: [&str; 2] = ["tokenizer", "tokenizer_2"];
/// All in which an image model has files.
pub const SUBFOLDERS: [&str; 8] = [
    Component::Transformer.folder(),
    Component::TextEncoder.folder(),
    Component::TextEncoder2.folder(),
    Component::Vae.folder(),
    TOKENIZERS[0],
    TOKENIZERS[1],
    "scheduler",
    "processor",
];
const DIFFUSERS_INDEX: &str = "diffusion_pytorch_model.safetensors.index.json";
const SUFFIX: &str = ".safetensors";

/// Whether these paths are an image model's, of a supported family or not.
pub fn is_pipeline<'a>(files: impl IntoIterator<Item = &'a str>) -> bool {
    let files: Vec<_> = files.into_iter().collect();
    // mflux writes no index. A config at the top is a language model's, unless it lies beside
    // mflux's numbered files.
    let has_transformer = files.iter().any(|file| file.starts_with("transformer/"));
    files.contains(&MODEL_INDEX)
        || files.contains(&"transformer/0.safetensors")
        || (has_transformer && !files.contains(&"config.json"))
}

pub fn is_pipeline_folder(dir: &Path) -> bool {
    is_pipeline(files_in(dir).iter().map(String::as_str))
}

/// Whether this path is that of a config or an index.
pub fn is_config_file(path: &str) -> bool {
    let is_of_component = path.split_once('/').is_some_and(|(folder, name)| {
        Component::ALL.map(Component::folder).contains(&folder)
            && ["config.json", INDEX_FILE, DIFFUSERS_INDEX].contains(&name)
    });
    is_of_component || [MODEL_INDEX, SCHEDULER, PROCESSOR].contains(&path)
}

pub(super) fn files_in(dir: &Path) -> BTreeSet<String> {
    let nested = SUBFOLDERS.into_iter().flat_map(|folder| {
        names_in(&dir.join(folder)).into_iter().map(move |name| format!("{folder}/{name}"))
    });
    nested.chain(names_in(dir)).collect()
}

/// What is known of a model without its weights. Paths are from its folder, with `/`.
///
/// Give it the `texts` of [`Self::config_files`], and then the `headers` of [`Self::weight_files`].
#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// The model's id, or its folder's name. Only this tells some that mflux saved apart.
    pub name: String,
    pub files: BTreeSet<String>,
    pub texts: BTreeMap<String, Vec<u8>>,
    pub headers: BTreeMap<String, Vec<HeaderEntry>>,
}

impl Listing {
    pub fn new(name: impl Into<String>, files: impl IntoIterator<Item = String>) -> Self {
        Self { name: name.into(), files: files.into_iter().collect(), ..Self::default() }
    }

    /// With the headers of those weights that are there.
    pub fn of_folder(dir: &Path) -> Result<Self, CheckpointError> {
        let whole = std::path::absolute(dir).map_err(CheckpointError::io(dir))?;
        let names: Vec<_> = whole.iter().rev().map(|name| name.to_string_lossy()).collect();
        let name = match &names[..] {
            // Hugging Face's cache.
            [_, snapshots, repository, ..] if snapshots == "snapshots" => repository.to_string(),
            _ => names.first().map(ToString::to_string).unwrap_or_default(),
        };
        let mut listing = Self::new(name, files_in(dir));
        for file in listing.config_files() {
            let text = read_required(&dir.join(&file))?;
            listing.texts.insert(file, text.into_bytes());
        }
        for file in listing.weight_files().map_err(CheckpointError::unsupported(dir))? {
            let header = read_header(&dir.join(&file))?;
            listing.headers.insert(file, header);
        }
        Ok(listing)
    }

    /// The configs and indexes among the files. Every rank needs them all.
    pub fn config_files(&self) -> BTreeSet<String> {
        self.files.iter().filter(|file| is_config_file(file)).cloned().collect()
    }

    pub fn tokenizer_files(&self) -> BTreeSet<String> {
        let inside = |folder| self.names_in(folder).map(move |name| format!("{folder}/{name}"));
        TOKENIZERS.into_iter().flat_map(inside).collect()
    }

    /// The components' weights among the files, without copies at the top or in other precisions.
    pub fn weight_files(&self) -> Result<BTreeSet<String>> {
        let mut files = BTreeSet::new();
        for component in Component::ALL {
            let (_, weights) = self.weights(component)?;
            files.extend(weights.files.iter().map(|name| format!("{}/{name}", component.folder())));
        }
        Ok(&files & &self.files)
    }

    pub(super) fn names_in<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = &'a str> {
        let names =
            self.files.iter().filter_map(move |it| it.strip_prefix(folder)?.strip_prefix('/'));
        names.filter(|name| !name.contains('/') && !name.starts_with('.'))
    }

    pub(super) fn weights(&self, component: Component) -> Result<(Layout, WeightFiles)> {
        let folder = component.folder();
        let mut names: Vec<_> = self.names_in(folder).filter(|it| it.ends_with(SUFFIX)).collect();
        // Such as the `fp16` of `model.fp16-00001-of-00002.safetensors`. The plain files win.
        let variant = |name: &str| {
            let (_, rest) = name.strip_suffix(SUFFIX)?.split_once('.')?;
            rest.split('-').next().map(str::to_owned)
        };
        let chosen = names.iter().map(|name| variant(name)).min().flatten();
        names.retain(|name| variant(name) == chosen);
        if names.iter().any(|name| is_numbered(name)) {
            names.retain(|name| is_numbered(name));
        }
        let mut indexes = [INDEX_FILE, DIFFUSERS_INDEX].into_iter();
        let index = indexes.find_map(|name| self.texts.get_key_value(&format!("{folder}/{name}")));
        let weights = WeightFiles::choose(names, index.map(|(_, text)| &text[..]))
            .map_err(|reason| format!("{}: {reason}", index.map_or(folder, |(path, _)| path)))?;
        let is_mflux = weights.files.iter().any(|name| is_numbered(name));
        Ok((if is_mflux { Layout::Mflux } else { Layout::Diffusers }, weights))
    }

    /// Under the names that its files have.
    pub(super) fn stored(&self, component: Component) -> Result<Stored> {
        let (layout, weights) = self.weights(component)?;
        let path = |name: &str| format!("{}/{name}", component.folder());
        let mut tensors = BTreeMap::new();
        for (name, file) in &weights.index {
            if !self.headers.contains_key(&path(file)) {
                tensors.insert(name.clone(), StoredTensor { file: path(file), entry: None });
            }
        }
        for file in &weights.files {
            for entry in self.headers.get(&path(file)).into_iter().flatten() {
                if weights.index.get(&entry.name).is_some_and(|chosen| chosen != file) {
                    continue;
                }
                let tensor = StoredTensor { file: path(file), entry: Some(entry.clone()) };
                if let Some(earlier) = tensors.insert(entry.name.clone(), tensor) {
                    let (name, other) = (&entry.name, earlier.file);
                    return Err(format!("{}: tensor {name:.200} is also in {other}", path(file)));
                }
            }
        }
        let files: BTreeSet<_> = weights.files.iter().map(|file| path(file)).collect();
        let is_whole = files.iter().all(|file| self.headers.contains_key(file));
        Ok(Stored { layout, is_indexed: !weights.index.is_empty(), tensors, files, is_whole })
    }

    pub(super) fn json(&self, file: &str) -> Result<Option<Value>> {
        let parsed = self.texts.get(file).map(|text| parse_json(text)).transpose();
        parsed.map_err(|reason| format!("{file}: {reason}"))
    }
}

/// As mflux names its files.
fn is_numbered(name: &str) -> bool {
    name.strip_suffix(SUFFIX).is_some_and(|stem| stem.parse::<u32>().is_ok())
}
