//! Image models, whose files lie in a subfolder for each component.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use exo_checkpoint::CheckpointError;
use exo_checkpoint::diffusion::{Listing, Pipeline, SUBFOLDERS, TOKENIZERS, is_config_file};
use exo_types::{ModelCard, ModelId, ModelTask};
use futures::{StreamExt, TryStreamExt, stream};

use crate::download::Remote;
use crate::manifest::{FileEntry, Manifest, file_size, is_model_file, is_support_name};
use crate::retry::RetryPolicy;
use crate::vetting::{PARALLEL_HEADERS, refusal};
use crate::{Holding, Hub, HubError, Result, blocking};

/// Whether this is the path of a config, an index or a tokenizer's file.
pub(crate) fn is_small_file(path: &str) -> bool {
    let is_of_tokenizer = path.split_once('/').is_some_and(|(folder, name)| {
        TOKENIZERS.contains(&folder) && !name.contains('/') && is_support_name(name)
    });
    is_of_tokenizer || is_config_file(path)
}

/// Those that `dir` has.
pub(crate) fn subfolders(dir: &Path) -> impl Iterator<Item = PathBuf> {
    SUBFOLDERS.iter().map(|folder| dir.join(folder)).filter(|folder| folder.is_dir())
}

/// Those that a load reads. Copies at the top, in other precisions or in other formats are not.
fn chosen_files(listing: &Listing) -> BTreeSet<String> {
    let small = listing.files.iter().filter(|path| is_small_file(path)).cloned();
    small.chain(listing.weight_files().unwrap_or_default()).collect()
}

pub(crate) fn files_in(dir: &Path) -> BTreeSet<String> {
    chosen_files(&Listing::of_names_in(dir))
}

/// Of a folder that has no manifest of its own.
pub(crate) fn manifest_of(dir: &Path) -> Result<Manifest, String> {
    let entry = |name: String| {
        let size = file_size(&dir.join(&name))?;
        Some(FileEntry { name, size, hash: None, remote_folder: None })
    };
    Manifest::new(None, files_in(dir).into_iter().filter_map(entry).collect())
}

/// What any image model needs, and any file that a download left unfinished.
pub(crate) fn missing_files(dir: &Path) -> Vec<String> {
    let listing = Listing::of_names_in(dir);
    let unfinished = listing.files.iter().filter_map(|path| path.strip_suffix(".partial"));
    let unfinished =
        unfinished.filter(|path| is_model_file(path) && !listing.files.contains(*path));
    let unfinished: Vec<String> = unfinished.map(str::to_owned).collect();
    // Without a manifest, nothing else names the weights that have no index.
    let mut expected = listing.clone();
    expected.files.extend(unfinished.iter().cloned());
    [unfinished, expected.missing_files()].concat()
}

pub(crate) fn describe_folder(model: &ModelId, dir: &Path) -> Result<ModelCard> {
    let pipeline = Pipeline::describe(&Listing::of_folder(dir)?);
    card_of(model, &pipeline.map_err(CheckpointError::unsupported(dir))?)
}

fn card_of(model: &ModelId, pipeline: &Pipeline) -> Result<ModelCard> {
    let card = ModelCard { is_custom: true, ..pipeline.card(model.clone()) };
    card.validate().map_err(|error| HubError::invalid(error.to_string()))?;
    Ok(card)
}

impl Hub {
    /// A writable folder gets a card whatever it holds, so that it can be listed and deleted.
    /// Blocks.
    pub(crate) fn pipeline_card(&self, model: &ModelId, holding: &Holding) -> Option<ModelCard> {
        if let Ok(Some(card)) = self.describe_local(model) {
            return Some(card);
        }
        if holding.folder.read_only {
            return None;
        }
        let begun = Pipeline::open(&holding.folder.dir).ok();
        let card = begun.and_then(|it| card_of(model, &it).ok()).unwrap_or_else(|| ModelCard {
            tasks: vec![ModelTask::TextToImage, ModelTask::ImageToImage],
            is_custom: true,
            ..ModelCard::new(model.clone(), 0, 1, 1)
        });
        let storage_size = holding.total.max(holding.downloaded).into();
        Some(ModelCard { storage_size, components: None, profile: None, ..card })
    }

    /// Reads only the configs and the headers, and refuses a model that cannot run.
    pub(crate) async fn remote_pipeline(
        &self,
        model: &ModelId,
        revision: String,
        mut files: Vec<FileEntry>,
        policy: RetryPolicy,
    ) -> Result<Remote> {
        let client = self.client(&format!("look {model} up")).await?;
        // As its folder will be called, since a name tells some models apart.
        let mut listing = Listing::new(model.folder_name(), files.iter().map(|it| it.name.clone()));
        for file in files.iter().filter(|file| is_config_file(&file.name)) {
            let text = client.read(model, &revision, file, 0..file.size, policy).await?;
            listing.texts.insert(file.name.clone(), text);
        }

        let weights = listing.weight_files().map_err(|reason| refusal(model, &reason))?;
        let weights: Vec<_> = files.iter().filter(|file| weights.contains(&file.name)).collect();
        let reads: Vec<_> =
            weights.iter().map(|file| self.remote_header(model, &revision, file, policy)).collect();
        let headers: Vec<_> = stream::iter(reads).buffered(PARALLEL_HEADERS).try_collect().await?;
        let names = weights.iter().map(|file| file.name.clone());
        listing.headers = names.zip(headers).collect::<BTreeMap<_, _>>();

        let chosen = chosen_files(&listing);
        let documents = listing.texts.clone();
        let pipeline = blocking(move || Pipeline::describe(&listing)).await;
        let card = card_of(model, &pipeline.map_err(|reason| refusal(model, &reason))?)?;
        files.retain(|file| chosen.contains(&file.name));
        let manifest = Manifest::new(Some(revision.clone()), files)
            .map_err(|reason| HubError::invalid(format!("cannot use {model}: {reason}")))?;
        Ok(Remote { revision, manifest, documents, gguf_tensors: None, image_card: Some(card) })
    }
}
