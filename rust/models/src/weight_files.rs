//! Which files a rank's caches are computed from.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use exo_checkpoint::{
    ADAPTER_CONFIG, Checkpoint, CheckpointError, Role, adapter_file_in, gguf_files,
};

use crate::error::Result;

const CONFIG_FILE: &str = "config.json";
/// They decide the pixels that a vision tower sees.
const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// The files of an adapter, on which every rank depends.
pub fn files_of_adapter(folder: &Path) -> Result<[PathBuf; 2]> {
    let weights = adapter_file_in(folder).and_then(|file| file.ok_or("it has no adapter".into()));
    let weights = weights.map_err(CheckpointError::unsupported(folder))?;
    Ok([ADAPTER_CONFIG, weights].map(|name| folder.join(name)))
}

/// The files that a rank with these of the model's `num_layers` layers depends on. Those of all
/// ranks together are the same however the model is split, and whichever others are present.
pub fn files_of_rank(
    folder: &Path,
    tower_folder: Option<&Path>,
    layers: &Range<usize>,
    num_layers: usize,
) -> Result<BTreeSet<PathBuf>> {
    let shards = gguf_files(folder)?;
    if !shards.is_empty() {
        return Ok(shards.into_iter().collect());
    }
    let is_used = |name| match Role::of(name) {
        Role::Layer(layer) => layers.contains(&layer),
        Role::Embedding | Role::Vision => layers.start == 0,
        Role::FinalNorm | Role::Head => layers.end == num_layers,
        Role::Unknown => true,
        Role::DraftHead | Role::OtherTower => false,
    };
    let checkpoint = Checkpoint::open(folder)?;
    let used = checkpoint.tensors().filter(|(name, _)| is_used(name));
    let mut files: BTreeSet<_> = used.map(|(_, tensor)| tensor.path.to_path_buf()).collect();
    files.insert(folder.join(CONFIG_FILE));
    if layers.start == 0 {
        let settings = PROCESSOR_FILES.map(|name| folder.join(name)).into_iter();
        let tower_config = tower_folder.map(|folder| folder.join(CONFIG_FILE));
        files.extend(settings.chain(tower_config).filter(|path| path.exists()));
    }
    if let Some(tower) = tower_folder {
        files.extend(Checkpoint::open(tower)?.tensors().map(|(_, it)| it.path.to_path_buf()));
    }
    Ok(files)
}
