//! How a root's folders are named: as exo does, as LM Studio does, or as the Hub's cache does.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use exo_checkpoint::ADAPTER_CONFIG;
use exo_checkpoint::diffusion::is_pipeline_folder;
use exo_types::{InvalidModelId, ModelId};

use crate::manifest::{DEFAULT_REVISION, MANIFEST_FILE, is_plain_name, names_in};

const CACHE_PREFIX: &str = "models--";
/// Where the cache is under `HF_HOME`.
const CACHE_FOLDER: &str = "hub";

/// A folder, and the model that its name stands for.
pub(crate) type Entry = (PathBuf, Result<ModelId, InvalidModelId>);

/// Every folder that may be a model's, in any layout.
pub(crate) fn in_root(root: &Path) -> Vec<Entry> {
    let mut entries = in_cache(root);
    entries.extend(in_cache(&root.join(CACHE_FOLDER)));
    for (name, dir) in subfolders(root).filter(|(name, _)| name != "caches") {
        if is_owner(&dir) {
            let models = subfolders(&dir).filter(|(_, inner)| holds_model_files(inner));
            entries
                .extend(models.map(|(model, it)| (it, ModelId::new(&format!("{name}/{model}")))));
        } else if !is_cached_repository(&dir) {
            entries.push((dir, ModelId::from_folder_name(&name)));
        }
    }
    entries
}

pub(crate) fn in_cache(cache: &Path) -> Vec<Entry> {
    let entry = |name: String| {
        let model = ModelId::from_folder_name(name.strip_prefix(CACHE_PREFIX)?);
        Some((cache.join(name), model))
    };
    names_in(cache).filter_map(entry).filter(|(dir, _)| is_cached_repository(dir)).collect()
}

/// `OWNER--NAME`, the only kind of folder that exo writes to or deletes. Other programs' folders
/// can have names that are ids too, such as `OWNER` and `models--gpt2`.
pub(crate) fn own_folder(root: &Path, model: &ModelId) -> Option<PathBuf> {
    let dir = root.join(model.folder_name());
    (dir.is_dir() && !is_owner(&dir) && !is_cached_repository(&dir)).then_some(dir)
}

/// Where other programs would keep the model in this root.
pub(crate) fn foreign_folders(root: &Path, model: &ModelId) -> Vec<PathBuf> {
    let mut dirs = Vec::new();
    let dir = root.join(model.as_str());
    if let Some((owner, _)) = model.repo().split_once('/')
        && dir.is_dir()
        && is_owner(&root.join(owner))
    {
        dirs.push(dir);
    }
    dirs.extend(snapshots(root, model));
    dirs.extend(snapshots(&root.join(CACHE_FOLDER), model));
    dirs
}

/// A cache's snapshot of the model's revision. For an id that names none, that is `main`, or else
/// any that the cache has.
pub(crate) fn snapshots(cache: &Path, model: &ModelId) -> Vec<PathBuf> {
    let repository = cache.join(format!("{CACHE_PREFIX}{}", model.repo().replace('/', "--")));
    let snapshots = repository.join("snapshots");
    if !snapshots.is_dir() {
        return Vec::new();
    }
    let reference = repository.join("refs").join(model.revision().unwrap_or(DEFAULT_REVISION));
    let commits: BTreeSet<String> = match (std::fs::read_to_string(reference), model.revision()) {
        (Ok(commit), _) => BTreeSet::from([commit.trim().to_owned()]),
        (Err(_), Some(commit)) => BTreeSet::from([commit.to_owned()]),
        (Err(_), None) => names_in(&snapshots).collect(),
    };
    let folder_in = |commit: &String| {
        let mut folder = snapshots.join(commit);
        folder.extend(model.subfolder());
        folder
    };
    let dirs = commits.iter().filter(|commit| is_plain_name(commit)).map(folder_in);
    dirs.filter(|dir| dir.is_dir()).collect()
}

/// Whether or not exo can run them.
pub(crate) fn holds_model_files(dir: &Path) -> bool {
    let is_of_model = |name: &str| {
        name == "config.json" || name.ends_with(".safetensors") || name.ends_with(".gguf")
    };
    names_in(dir).any(|name| !name.starts_with('.') && is_of_model(&name.to_ascii_lowercase()))
        || is_pipeline_folder(dir)
}

/// A folder of folders, as opposed to a model whose id has no owner.
fn is_owner(dir: &Path) -> bool {
    !name_of(dir).contains("--")
        && !dir.join("config.json").exists()
        && !dir.join(ADAPTER_CONFIG).exists()
        && !dir.join(MANIFEST_FILE).exists()
        && subfolders(dir).next().is_some()
        && !is_pipeline_folder(dir)
}

fn is_cached_repository(dir: &Path) -> bool {
    [CACHE_PREFIX, "datasets--", "spaces--"].iter().any(|kind| name_of(dir).starts_with(kind))
        && ["snapshots", "blobs", "refs"].iter().any(|part| dir.join(part).is_dir())
}

fn name_of(dir: &Path) -> &str {
    dir.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn subfolders(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> {
    let visible = names_in(dir).filter(|name| !name.starts_with('.'));
    visible.map(move |name| (name.clone(), dir.join(name))).filter(|(_, path)| path.is_dir())
}
