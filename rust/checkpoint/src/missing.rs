//! What to tell the user about a file that is not where it should be.

use std::path::{Path, PathBuf};

use crate::error::CheckpointError;

/// As far down as a snapshot is in a copy of the Hub's cache.
const MAX_NESTING: usize = 2;
const OTHER_WEIGHTS: [&str; 4] = [".bin", ".pt", ".pth", ".npz"];

/// For a file that a model may lack. One that was plainly meant to be there is an error, since the
/// model would answer differently without it.
pub(crate) fn is_present(path: &Path) -> Result<bool, CheckpointError> {
    if path.try_exists().map_err(CheckpointError::io(path))? {
        return Ok(true);
    }
    match near_miss(path) {
        Some(clue) => Err(CheckpointError::Missing { path: path.to_owned(), clue: Some(clue) }),
        None => Ok(false),
    }
}

/// The error for a file that a model needs.
pub(crate) fn missing(path: &Path) -> CheckpointError {
    let clue = near_miss(path).or_else(|| nested(path)).or_else(|| other_format(path.parent()?));
    CheckpointError::Missing { path: path.to_owned(), clue }
}

/// A link that leads nowhere, or the name as a Mac or a text editor would let it pass.
fn near_miss(path: &Path) -> Option<String> {
    if let Ok(target) = path.read_link() {
        return Some(format!("it is a link to {}, which does not exist", target.display()));
    }
    let wanted = path.file_name()?.to_str()?;
    let is_namesake = |name: &String| {
        name.eq_ignore_ascii_case(wanted) || name.eq_ignore_ascii_case(&format!("{wanted}.txt"))
    };
    let namesake = names_in(path.parent()?).into_iter().find(is_namesake)?;
    Some(format!("rename {namesake}, which is beside it"))
}

fn nested(path: &Path) -> Option<String> {
    let name = path.file_name()?;
    let mut folders = vec![path.parent()?.to_owned()];
    for _ in 0..MAX_NESTING {
        folders = folders.iter().flat_map(|folder| subfolders(folder)).collect();
        let has_weights =
            |folder: &Path| names_in(folder).iter().any(|name| name.ends_with(".safetensors"));
        if let Some(inner) = folders.iter().find(|it| it.join(name).exists() && has_weights(it)) {
            return Some(format!("the model seems to be further down, in {}", inner.display()));
        }
    }
    None
}

/// Names the weights of a folder that has no safetensors.
fn other_format(dir: &Path) -> Option<String> {
    let names = names_in(dir);
    if names.iter().any(|name| name.ends_with(".safetensors")) {
        return None;
    }
    let other = names.iter().find(|name| OTHER_WEIGHTS.iter().any(|end| name.ends_with(end)))?;
    Some(format!(
        "the folder has {other} and no safetensors or GGUF weights (PyTorch files are not supported)"
    ))
}

fn subfolders(dir: &Path) -> Vec<PathBuf> {
    names_in(dir).iter().map(|name| dir.join(name)).filter(|path| path.is_dir()).collect()
}

/// Sorted, and without hidden files.
pub(crate) fn names_in(dir: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(dir).into_iter().flatten();
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<String> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}
