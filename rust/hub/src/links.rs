//! Models that a user has named by their paths, as in `exo run PATH`.
//!
//! Each is a symbolic link in a folder of exo's, so only someone who can write there can have a node
//! read a path. What a link points to is never changed. All of it blocks.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use exo_checkpoint::{check_folder, gguf_files, is_gguf};
use exo_types::ModelId;
use ring::digest::{Context, SHA256};
use serde::Serialize;

use crate::fetch::{expanded, is_model_path};
use crate::folders::paths_in;
use crate::layouts::holds_model_files;
use crate::manifest::{is_model_file, names_in};
use crate::{Folders, HubError, Result};

const OWNER: &str = "local/";
const MAX_LABEL_BYTES: usize = 64;
const DIGEST_BYTES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Linked {
    pub model_id: ModelId,
    /// The ids that the same path had before its files changed.
    pub outdated: Vec<ModelId>,
}

impl Folders {
    /// Makes a model of a folder or a GGUF file. Unset if `name` is not a path, but a model's name.
    pub fn link(&self, name: &str) -> Result<Option<Linked>> {
        let path = expanded(name);
        if !is_meant_as_path(name, &path) {
            return Ok(None);
        }
        let target = target_of(&path)?;
        check_folder(&target, |_| false)?;
        let model_id = id_of(&target);
        let link = self.link_of(&model_id);
        match fs::create_dir_all(self.links_root()).and_then(|()| symlink(&target, &link)) {
            // It was linked before, or is being by another command.
            Err(_) if link.read_link().is_ok_and(|it| it == target) => {}
            result => result.map_err(HubError::disk(&link))?,
        }
        let is_outdated =
            |it: &ModelId| *it != model_id && self.linked(it).as_ref() == Some(&target);
        let outdated = self.linked_models().filter(is_outdated).collect();
        Ok(Some(Linked { model_id, outdated }))
    }

    /// What the model's link points to, which may be gone.
    pub(crate) fn linked(&self, model: &ModelId) -> Option<PathBuf> {
        is_of_link(model).then(|| self.link_of(model).read_link().ok())?
    }

    /// The link's target, if its files are no longer those that the id was made from.
    pub fn outdated_link(&self, model: &ModelId) -> Option<PathBuf> {
        self.linked(model).filter(|target| target.exists() && id_of(target) != *model)
    }

    pub(crate) fn linked_models(&self) -> impl Iterator<Item = ModelId> {
        names_in(self.links_root()).filter_map(|name| ModelId::from_folder_name(&name).ok())
    }

    /// True if there was a link.
    pub(crate) fn unlink(&self, model: &ModelId) -> Result<bool> {
        if self.linked(model).is_none() {
            return Ok(false);
        }
        let link = self.link_of(model);
        fs::remove_file(&link).map(|()| true).map_err(HubError::disk(&link))
    }

    fn link_of(&self, model: &ModelId) -> PathBuf {
        self.links_root().join(model.folder_name())
    }
}

pub(crate) fn is_of_link(model: &ModelId) -> bool {
    model.as_str().starts_with(OWNER)
}

/// A model's files win over a name, and any other file or folder does not.
fn is_meant_as_path(name: &str, path: &Path) -> bool {
    let is_name = ModelId::new(name).is_ok();
    // A repository's name may end so too.
    let is_gguf_name = name.ends_with(".gguf") && !(is_name && name.contains('/'));
    name.starts_with(['/', '.', '~'])
        || is_gguf_name
        || is_model_path(path)
        || holds_model_files(path)
        || (!is_name && path.exists())
}

/// One path for every way to write it, and for every shard. A file keeps its own name, since in the
/// Hugging Face cache it is a link to one whose name tells nothing of the other shards.
fn target_of(path: &Path) -> Result<PathBuf> {
    let unusable = |error| HubError::invalid(format!("cannot use {}: {error}", path.display()));
    let target = if path.is_dir() {
        path.canonicalize().map_err(unusable)?
    } else if path.is_file() && is_gguf(path) {
        let first = std::path::absolute(gguf_files(path)?.swap_remove(0)).map_err(unusable)?;
        let folder = first.with_file_name("").canonicalize().map_err(unusable)?;
        folder.join(first.file_name().expect("a file has a name"))
    } else {
        let message = format!("{} is not a folder or a GGUF file", path.display());
        return Err(HubError::not_found(message));
    };
    if target.to_str().is_none() {
        return Err(HubError::invalid(format!("{} is not named in UTF-8", target.display())));
    }
    Ok(target)
}

/// It changes with the files, so that neither a loaded instance nor a peer's copy can stand in for
/// a model that has been trained further.
fn id_of(target: &Path) -> ModelId {
    let mut files = gguf_files(target).unwrap_or_default();
    if files.is_empty() {
        let is_read = |path: &PathBuf| {
            path.strip_prefix(target).ok().and_then(Path::to_str).is_some_and(is_model_file)
        };
        files = paths_in(target).into_iter().filter(is_read).collect();
        files.sort();
    }
    let mut context = Context::new(&SHA256);
    for file in files {
        let stamp = file.metadata().map(|it| [it.len() as i64, it.mtime(), it.mtime_nsec()]);
        context.update(file.as_os_str().as_encoded_bytes());
        stamp.unwrap_or_default().iter().for_each(|it| context.update(&it.to_le_bytes()));
    }
    let digest = context.finish();
    let digest: String =
        digest.as_ref()[..DIGEST_BYTES].iter().map(|it| format!("{it:02x}")).collect();

    let name = target.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let name = name.strip_suffix(".gguf").unwrap_or(name);
    let words = name.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let mut label = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    label.truncate(MAX_LABEL_BYTES);
    let label = Some(label.trim_end_matches('-')).filter(|it| !it.is_empty()).unwrap_or("model");
    ModelId::new(&format!("{OWNER}{label}-{digest}")).expect("the label has only plain words")
}
