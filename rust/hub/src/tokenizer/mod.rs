//! A model's tokenizer without its weights.
//!
//! One that is fetched goes to a cache of its own, never to a models folder, where it would pass
//! for a download that had stopped.

mod files;

use std::cmp::Reverse;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use exo_checkpoint::{GGUF_SUFFIX, TokenizerFormat};
use exo_types::ModelId;

use self::files::{MAX_BYTES, header_length, header_name, needed, unwritable};
pub use self::files::{TokenizerFiles, gguf_of_headers};
use crate::fetch::{expanded, is_clearly_path};
use crate::manifest::names_in;
use crate::retry::RetryPolicy;
use crate::{Dirs, DownloadProgress, Hub, HubConfig, HubError, Result, check_switches, gguf};

/// In exo's cache folder, with the version of the format.
const CACHE_FOLDER: &str = "tokenizers/v1";
/// The oldest make room. The largest tokenizers take about 35 MB.
const MAX_CACHED: usize = 64;

/// The place that has the tokenizer of a Hub id, a short name or a path, after fetching it if need
/// be. See [`gguf_of_headers`] for a GGUF model, and [`Hub::fetch_blocking`] for `on_progress`.
pub fn fetch_tokenizer_blocking(
    name: &str,
    offline: bool,
    mut on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
) -> Result<PathBuf> {
    let path = expanded(name);
    if is_clearly_path(&path) {
        return Ok(path);
    }
    check_switches(|name| std::env::var_os(name))?;
    let dirs = Dirs::from_env();
    let hub = Hub::new(HubConfig::from_env(&dirs.data, offline));
    let cards = hub.all_cards(&[]);
    let model = hub.identify(name, &cards)?;
    if let Some(folder) = hub.folder_with_tokenizer(&model) {
        return Ok(folder);
    }
    let cache = dirs.cache.join(CACHE_FOLDER);
    let folder = cache.join(model.folder_name());
    if !folder.is_dir() {
        let files = hub.block_on(&model, hub.remote_tokenizer(&model), &mut on_progress)?;
        store(&files.map_err(|error| hub.with_suggestion(error, name, &[]))?, &cache, &folder)?;
    }
    if let Some(card) = cards.iter().find(|it| it.model_id == model && it.encoder_repo.is_some()) {
        hub.block_on(&model, hub.add_encoder(card, &folder), on_progress)?;
    }
    Ok(folder)
}

pub(crate) fn is_cached(dir: &Path) -> bool {
    dir.parent().is_some_and(|parent| parent.ends_with(CACHE_FOLDER))
}

impl Hub {
    /// The whole model, or a download that has its small files, as a pipeline's rank does.
    fn folder_with_tokenizer(&self, model: &ModelId) -> Option<PathBuf> {
        if let Some(folder) = self.folders().find(model) {
            return Some(folder.dir);
        }
        let (folder, manifest) = self.folders().begun(model)?;
        let mut small = manifest.files.iter().filter(|file| !file.is_weights());
        (!manifest.is_gguf() && small.all(|file| file.is_in(&folder.dir))).then_some(folder.dir)
    }

    async fn remote_tokenizer(&self, model: &ModelId) -> Result<TokenizerFiles> {
        let policy = RetryPolicy::Interactive;
        let client = self.client(&format!("fetch the tokenizer of {model}")).await?;
        let listing = client.list(model, policy).await?;
        let mut files = Vec::new();
        for shard in listing.files.iter().filter(|file| file.name.ends_with(GGUF_SUFFIX)) {
            let (header, mut start) =
                gguf::remote_header(client, model, &listing.commit, shard, policy).await?;
            start.truncate(header_length(&header) as usize);
            files.push((header_name(files.len()), start));
        }
        let refuse = |reason: &str| HubError::invalid(format!("cannot use {model}: {reason}"));
        let names = needed(listing.files.iter().map(|file| file.name.clone()).collect());
        let has = |name: &&str| names.iter().any(|own| own == name);
        if files.is_empty() && !FORMATS.iter().any(|format| format.files().iter().all(has)) {
            return Err(refuse("it has no tokenizer.json, and no vocabulary that exo reads"));
        }
        let wanted = || listing.files.iter().filter(|file| names.contains(&file.name));
        if wanted().fold(0, |sum, file| file.size.saturating_add(sum)) > MAX_BYTES {
            return Err(refuse(&format!("its tokenizer is larger than {} MiB", MAX_BYTES >> 20)));
        }
        for file in wanted() {
            let contents = client.read(model, &listing.commit, file, 0..file.size, policy).await?;
            files.push((file.name.clone(), contents));
        }
        TokenizerFiles::new(files)
    }
}

const FORMATS: [TokenizerFormat; 4] = [
    TokenizerFormat::Json,
    TokenizerFormat::Tiktoken,
    TokenizerFormat::Bpe,
    TokenizerFormat::WordPiece,
];

/// The `folder` appears whole or not at all, however many processes fetch it at once.
fn store(files: &TokenizerFiles, cache: &Path, folder: &Path) -> Result<()> {
    let staging = cache.join(format!(".{:016x}", rand::random::<u64>()));
    let commit = || {
        for (name, _) in files.iter() {
            exo_host::disk::sync(&File::open(staging.join(name))?)?;
        }
        // Another process may have been first.
        fs::rename(&staging, folder).or_else(|it| if folder.is_dir() { Ok(()) } else { Err(it) })
    };
    let stored = files.write(&staging).and_then(|()| commit().map_err(unwritable(folder)));
    fs::remove_dir_all(&staging).ok();
    let mut entries: Vec<_> = names_in(cache).map(|name| cache.join(name)).collect();
    entries.retain(|entry| entry != folder);
    entries.sort_by_cached_key(|entry| Reverse(entry.metadata().and_then(|it| it.modified()).ok()));
    for old in entries.iter().skip(MAX_CACHED - 1) {
        // Out of sight first, so that nobody loads half of it.
        if fs::rename(old, &staging).is_ok() {
            fs::remove_dir_all(&staging).ok();
        }
    }
    stored
}
