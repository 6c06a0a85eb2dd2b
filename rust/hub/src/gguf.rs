//! GGUF models, of which one folder or repository often has many. A tag in the id chooses one.

use std::path::{Path, PathBuf};

use exo_checkpoint::{GgufLayout, GgufModels, gguf_files};
use exo_gguf::{Header, HeaderError, prefix_lengths};
use exo_types::ModelId;
use futures::{StreamExt, TryStreamExt, stream};

use crate::client::Client;
use crate::manifest::{FileEntry, Manifest, names_in};
use crate::retry::RetryPolicy;
use crate::{HubError, Result, blocking};

const PARALLEL_HEADERS: usize = 8;

/// Large models have a subfolder for each quantisation.
fn paths_in(dir: &Path) -> Vec<String> {
    let with_inner = |name: String| {
        let inner: Vec<_> = names_in(&dir.join(&name)).map(|it| format!("{name}/{it}")).collect();
        inner.into_iter().chain([name])
    };
    names_in(dir).filter(|name| !name.starts_with('.')).flat_map(with_inner).collect()
}

/// The first file of the model in `dir` that has this tag.
pub(crate) fn tagged_file(dir: &Path, tag: &str) -> Option<PathBuf> {
    let files = GgufModels::among(paths_in(dir).iter().map(String::as_str)).choose(Some(tag));
    files.ok()?.iter().map(|name| dir.join(name)).find(|path| path.is_file())
}

/// The ids of the models in a folder of `model`, unless that id alone will do.
pub(crate) fn tagged_models(dir: &Path, model: &ModelId) -> Vec<ModelId> {
    if model.tag().is_some() || names_in(dir).any(|name| name.contains(".safetensors")) {
        return Vec::new();
    }
    let models = GgufModels::among(paths_in(dir).iter().map(String::as_str));
    if models.count() == 1 && gguf_files(dir).is_ok_and(|files| !files.is_empty()) {
        return Vec::new();
    }
    models.tags().filter_map(|tag| ModelId::new(&format!("{model}:{tag}")).ok()).collect()
}

/// Where a model's file is, given its folder or, as [`tagged_file`] gives, one of its shards.
pub(crate) fn file_of(place: &Path, name: &str) -> Option<PathBuf> {
    if !place.is_file() {
        return Some(place.join(name));
    }
    gguf_files(place).ok()?.into_iter().find(|path| path.ends_with(name))
}

/// The names of a GGUF model's shards, whether or not all are there. None for another model.
pub(crate) fn shard_names(place: &Path) -> Vec<String> {
    let files = gguf_files(place).unwrap_or_default();
    files.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect()
}

/// Those of a repository's `paths` that are the model, if it is a GGUF one.
pub(crate) fn choose_remote(model: &ModelId, paths: &[&str]) -> Result<Option<Vec<String>>> {
    let paths = paths.iter().copied().filter(|path| path.matches('/').count() <= 1);
    let models = match model.tag() {
        Some(_) => GgufModels::among(paths),
        None => GgufModels::unless_safetensors(paths),
    };
    if models.count() == 0 && model.tag().is_none() {
        return Ok(None);
    }
    let refusal = |reason| HubError::invalid(format!("cannot use {model}: {reason}"));
    models.choose(model.tag()).map(Some).map_err(refusal)
}

/// Reads only the headers, and refuses a model that cannot run.
pub(crate) async fn remote_layout(
    client: &Client,
    model: &ModelId,
    revision: &str,
    manifest: &Manifest,
    policy: RetryPolicy,
) -> Result<GgufLayout> {
    let shards = manifest.files.iter();
    let headers: Vec<_> =
        shards.map(|it| remote_header(client, model, revision, it, policy)).collect();
    let headers = stream::iter(headers).buffered(PARALLEL_HEADERS).map_ok(|(header, _)| header);
    let headers = headers.try_collect().await?;
    let layout = blocking(move || GgufLayout::new(headers)).await;
    layout.map_err(|reason| HubError::invalid(format!("cannot run {model}: {reason}")))
}

/// With the start of the file, from which it was parsed.
pub(crate) async fn remote_header(
    client: &Client,
    model: &ModelId,
    revision: &str,
    file: &FileEntry,
    policy: RetryPolicy,
) -> Result<(Header, Vec<u8>)> {
    let (mut prefix, mut header) = (Vec::new(), Err(HeaderError::Incomplete));
    for length in prefix_lengths(file.size) {
        if matches!(header, Err(HeaderError::Incomplete)) {
            let rest = prefix.len() as u64..length;
            prefix.extend(client.read(model, revision, file, rest, policy).await?);
            header = Header::parse(&prefix, file.size);
        }
    }
    header
        .map(|header| (header, prefix))
        .map_err(|error| HubError::invalid(format!("cannot use {} of {model}: {error}", file.name)))
}
