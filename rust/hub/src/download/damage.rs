//! Tells a model's damaged files from those that the user has edited or converted.

use std::fs::File;
use std::path::Path;

use exo_checkpoint::{CheckpointError, read_gguf_header, read_header, read_json, read_text};

use crate::blocking;
use crate::hash::Hasher;
use crate::manifest::{FileEntry, file_size};

/// How a file in a folder compares with the one that was downloaded.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Intact,
    Absent,
    /// It differs, and can be read.
    Edited,
    Damaged(Damage),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Damage {
    /// Nothing can use it, for this reason.
    Unreadable(String),
    /// It can be read, but an edit is unlikely to have made it so.
    WrongContents,
}

impl Damage {
    pub fn describe(&self, path: &Path) -> String {
        match self {
            Self::Unreadable(reason) => format!("{} is broken: {reason}", path.display()),
            Self::WrongContents => format!("{} is not the repository's file", path.display()),
        }
    }
}

pub(super) async fn condition(dir: &Path, file: &FileEntry) -> Condition {
    let path = dir.join(&file.name);
    let Some(size) = file_size(&path) else { return Condition::Absent };
    let has_same_size = size == file.size;
    if has_same_size && file.hash.is_some() && has_hash(&path, file).await {
        return Condition::Intact;
    }
    if let Some(damage) = blocking(move || unreadable(&path)).await {
        return Condition::Damaged(damage);
    }
    if has_same_size && file.hash.is_none() {
        return Condition::Intact;
    }
    // Converting weights changes their size. Nobody edits a vocabulary by hand.
    let may_be_edited = if file.is_weights() { !has_same_size } else { is_editable(&file.name) };
    if may_be_edited { Condition::Edited } else { Condition::Damaged(Damage::WrongContents) }
}

/// False too if the file cannot be read.
pub(crate) async fn has_hash(path: &Path, file: &FileEntry) -> bool {
    let hash = async { Hasher::new(file).with_file(&File::open(path)?, file.size).await };
    hash.await.is_ok_and(|hasher| hasher.agrees(file.hash.as_ref()))
}

/// What shows without a hash to compare with. Blocks.
pub(super) fn unreadable(path: &Path) -> Option<Damage> {
    let error = match path.extension()?.to_str()? {
        "safetensors" if file_size(path) == Some(0) => {
            return Some(Damage::Unreadable("it is empty".into()));
        }
        "safetensors" => read_header(path).err()?,
        "gguf" => read_gguf_header(path).err()?,
        "json" => read_json(path).err()?,
        "jinja" | "txt" => read_text(path).err()?,
        _ => return None,
    };
    match error {
        CheckpointError::Broken { reason, .. } => Some(Damage::Unreadable(reason)),
        // A file that cannot be opened may be whole.
        _ => None,
    }
}

fn is_editable(name: &str) -> bool {
    name.ends_with(".json") || is_template(name)
}

pub(super) fn is_template(name: &str) -> bool {
    name.ends_with(".jinja")
}
