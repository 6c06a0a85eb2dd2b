//! The files that a tokenizer and its chat template are made from, held in memory.
//!
//! A GGUF model has all of that in its headers, so each shard's header stands as a file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use exo_checkpoint::{DENSE_WEIGHTS, Gguf, GgufLayout, INDEX_FILE, gguf_files, read_gguf_header};
use exo_gguf::Header;

use crate::manifest::{file_size, is_plain_name, is_support_name, model_files_in};
use crate::{ErrorKind, HubError, Result};

/// Of all the files together.
pub(super) const MAX_BYTES: u64 = 512 << 20;
const HEADER_SUFFIX: &str = ".gguf-header";
/// DeepSeek V4.1's encoder, where a user has copied it to the top of the folder.
const LOOSE_ENCODER: &str = "encoding.py";

/// Each with its path within a model's folder.
pub struct TokenizerFiles(Vec<(String, Vec<u8>)>);

impl TokenizerFiles {
    /// Refuses a name that no tokenizer has, and so any that would leave a folder.
    pub fn new(files: Vec<(String, Vec<u8>)>) -> Result<Self> {
        let is_known = |name: &str| {
            let is_header = is_plain_name(name) && name.ends_with(HEADER_SUFFIX);
            is_header || is_support_name(name) || name == LOOSE_ENCODER
        };
        match files.iter().find(|(name, _)| !is_known(name)) {
            Some((name, _)) => {
                Err(HubError::invalid(format!("{name:?} cannot be one of a tokenizer's files")))
            }
            None => Ok(Self(files)),
        }
    }

    /// From a model's folder, a GGUF file, or a folder that [`Self::write`] has made.
    pub fn read(place: &Path) -> Result<Self> {
        let mut sources = Vec::new();
        for (shard, path) in gguf_files(place)?.into_iter().enumerate() {
            sources.push((header_name(shard), header_length(&read_gguf_header(&path)?), path));
        }
        if sources.is_empty() {
            let mut names = needed(model_files_in(place).collect());
            names.extend(header_names(place).chain([LOOSE_ENCODER.to_owned()]));
            for name in names {
                let path = place.join(&name);
                sources.extend(file_size(&path).map(|size| (name, size, path)));
            }
        }
        let (mut files, mut room) = (Vec::new(), MAX_BYTES);
        for (name, length, path) in sources {
            let mut contents = Vec::new();
            File::open(&path)
                .and_then(|file| file.take(length.min(room + 1)).read_to_end(&mut contents))
                .map_err(unreadable(&path))?;
            room = room.checked_sub(contents.len() as u64).ok_or_else(|| {
                let (place, limit) = (place.display(), MAX_BYTES >> 20);
                HubError::invalid(format!("the small files of {place} take more than {limit} MiB"))
            })?;
            files.push((name, contents));
        }
        Ok(Self(files))
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        for (name, contents) in &self.0 {
            let path = dir.join(name);
            fs::create_dir_all(path.parent().unwrap_or(dir))
                .and_then(|()| fs::write(&path, contents))
                .map_err(unwritable(&path))?;
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(name, contents)| (name.as_str(), contents.as_slice()))
    }
}

/// The GGUF model whose headers [`TokenizerFiles::write`] has put in `dir`, if it has put any.
pub fn gguf_of_headers(dir: &Path) -> Result<Option<Gguf>> {
    let files: Vec<_> = header_names(dir).map(|name| dir.join(name)).collect();
    if files.is_empty() {
        return Ok(None);
    }
    let refuse = |reason| HubError::invalid(format!("cannot use {}: {reason}", dir.display()));
    let mut headers = Vec::new();
    for path in &files {
        let bytes = fs::read(path).map_err(unreadable(path))?;
        // No tensor will be read, so none is past the end.
        headers.push(Header::parse(&bytes, u64::MAX).map_err(|error| refuse(error.to_string()))?);
    }
    Ok(Some(Gguf { files, layout: GgufLayout::new(headers).map_err(refuse)? }))
}

/// Those of a model's files that its text depends on, in order.
pub(super) fn needed(mut names: Vec<String>) -> Vec<String> {
    let has_json = names.iter().any(|name| name == "tokenizer.json");
    let is_unread = |name: &str| match name {
        INDEX_FILE | "tekken.json" => true,
        "tiktoken.model" | "vocab.json" | "vocab.txt" | "merges.txt" => has_json,
        _ => name.ends_with(".model") || name.ends_with(DENSE_WEIGHTS),
    };
    names.retain(|name| is_support_name(name) && !is_unread(name));
    names.sort();
    names
}

pub(super) fn header_name(shard: usize) -> String {
    format!("{shard:05}{HEADER_SUFFIX}")
}

/// It ends before the first tensor, or with the file.
pub(super) fn header_length(header: &Header) -> u64 {
    header.tensors.iter().map(|tensor| tensor.bytes.start).min().unwrap_or(u64::MAX)
}

fn header_names(dir: &Path) -> impl Iterator<Item = String> {
    (0..).map(header_name).take_while(move |name| dir.join(name).is_file())
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> HubError {
    move |error| HubError::invalid(format!("cannot read {}: {error}", path.display()))
}

pub(super) fn unwritable(path: &Path) -> impl Fn(io::Error) -> HubError {
    move |error| HubError::new(ErrorKind::Disk, format!("cannot write {}: {error}", path.display()))
}
