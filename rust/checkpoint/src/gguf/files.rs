//! A GGUF model's files on disk.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use exo_gguf::{Header, HeaderError, MAGIC, prefix_lengths};

use super::names::{GGUF_SUFFIX, GgufModels, shards_of};
use crate::error::CheckpointError;
use crate::missing::{is_present, names_in};

/// Whether `path` is a GGUF file, or a folder whose weights are.
pub fn is_gguf(path: &Path) -> bool {
    if !path.is_file() {
        return models_in(path).count() > 0;
    }
    // Ollama's files are named by their hashes.
    let mut start = [0; MAGIC.len()];
    path.to_string_lossy().ends_with(GGUF_SUFFIX)
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *MAGIC
}

fn models_in(dir: &Path) -> GgufModels {
    GgufModels::unless_safetensors(names_in(dir).iter().map(String::as_str))
}

/// The shards of the model that `path` is a file of, or that the folder `path` has, whether or not
/// all are there. None for a model in another format.
pub fn gguf_files(path: &Path) -> Result<Vec<PathBuf>, CheckpointError> {
    if !is_gguf(path) {
        return Ok(Vec::new());
    }
    if path.is_file() {
        let Some(name) = path.file_name().and_then(|name| name.to_str()) else {
            return Ok(vec![path.to_owned()]);
        };
        return Ok(shards_of(name).into_iter().map(|name| path.with_file_name(name)).collect());
    }
    let names = models_in(path).choose(None).map_err(|reason| CheckpointError::Unsupported {
        dir: path.to_owned(),
        reason: format!("{reason}, or give the path of a file"),
    })?;
    Ok(names.into_iter().map(|name| path.join(name)).collect())
}

pub fn read_gguf_header(path: &Path) -> Result<Header, CheckpointError> {
    let (io, broken) = (CheckpointError::io(path), CheckpointError::broken(path));
    if !is_present(path)? {
        return Err(CheckpointError::Missing { path: path.to_owned(), clue: None });
    }
    if !path.is_file() {
        return Err(broken("it is not a regular file".into()));
    }
    let file = File::open(path).map_err(&io)?;
    let size = file.metadata().map_err(&io)?.len();
    let mut prefix = Vec::new();
    for length in prefix_lengths(size) {
        (&file).take(length - prefix.len() as u64).read_to_end(&mut prefix).map_err(&io)?;
        match Header::parse(&prefix, size) {
            Ok(header) => return Ok(header),
            Err(HeaderError::Incomplete) => {}
            Err(HeaderError::Broken(reason)) => return Err(broken(reason)),
            Err(HeaderError::Unsupported(reason)) => {
                return Err(CheckpointError::Unsupported { dir: path.to_owned(), reason });
            }
        }
    }
    Err(broken(HeaderError::Incomplete.to_string()))
}
