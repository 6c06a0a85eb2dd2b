//! Which models there are, and what is known about each before it is loaded.

mod adapted;
mod copies;
mod derive;
mod files;
mod names;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use exo_checkpoint::diffusion::is_pipeline_folder;
use exo_checkpoint::{
    Adapter, Checkpoint, DRAFT_HEAD_FILE, EMBEDDING_FILES, EmbeddingSettings, HeaderEntry,
    architecture, is_adapter_folder, parse_config, read_config, read_header, read_json,
};
use exo_types::{ModelCard, ModelId, ModelProfile};
use serde_json::Value;

pub(crate) use copies::other_copy;
pub use files::CardFiles;

use crate::download::Remote;
use crate::folders::last_change;
use crate::retry::RetryPolicy;
use crate::vetting::{Candidate, refusal, types_of};
use crate::{ErrorKind, Hub, HubError, Need, Result, SearchResult, blocking, pipelines};

/// For reading every header of a repository; the largest have about two hundred.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(60);

/// A card with a profile.
pub(crate) struct Description {
    card: ModelCard,
    /// The config and the tensors that it was made from, unless a peer made it or the model
    /// makes images.
    contents: Option<(Value, Vec<HeaderEntry>)>,
}

impl Hub {
    /// The catalogue: bundled cards, then `custom`, then the user's card files. The first card for
    /// an id wins. Blocks for a few milliseconds.
    pub fn cards(&self, custom: &[ModelCard]) -> Vec<ModelCard> {
        let mut cards = self.all_cards(custom);
        let images = self.config().list_image_models;
        cards.retain(|card| card.can_run() && (images || !card.makes_images()));
        cards
    }

    /// A card for each model that has a folder, complete or not: the catalogue's, or else one made
    /// from its config. Blocks.
    pub fn local_cards(&self, custom: &[ModelCard]) -> Vec<ModelCard> {
        let known = self.all_cards(custom);
        let from_config = |model: &ModelId| {
            let holding = self.folders().holding(model)?;
            if is_pipeline_folder(&holding.folder.dir) {
                return self.pipeline_card(model, &holding);
            }
            // A GGUF download that lacks a shard is described by the config that it began with.
            let begun = || read_json(holding.folder.dir.join("config.json")).ok();
            let config = read_config(&holding.folder.dir).ok();
            let config = config.or_else(|| begun().filter(|_| !holding.complete))?;
            let embedding =
                EmbeddingSettings::in_folder(&holding.folder.dir, &config).ok().flatten();
            // Other programs fill the Hugging Face cache too, with classifiers among other things.
            let is_of_use = config["architectures"][0].as_str().is_none_or(|name| {
                name.ends_with("ForCausalLM")
                    || name.ends_with("ForConditionalGeneration")
                    || embedding.is_some_and(|it| name.ends_with("Model") || it.scorer.is_some())
            });
            let bytes = holding.total.max(holding.downloaded);
            let card = derive::card_from_config(model, &config, embedding, bytes);
            card.ok()
                .filter(|_| is_of_use && architecture(&config).is_ok() || !holding.folder.read_only)
        };
        let card = |model: ModelId| match known.iter().find(|card| card.model_id == model) {
            Some(card) => Some(self.with_local_context(card.clone())),
            None => from_config(&model),
        };
        let of_adapter = |model: &ModelId| {
            let holding = self.folders().holding(model)?;
            let dir = Some(&holding.folder.dir).filter(|dir| is_adapter_folder(dir))?;
            let base = card(self.base_in(model, dir).ok()?)?;
            Some(adapted::card_over(base, model, holding.total))
        };
        let parts: BTreeSet<_> = known.iter().flat_map(ModelCard::part_repos).collect();
        let models = self.folders().models();
        let described = |model: &ModelId| of_adapter(model).or_else(|| card(model.clone()));
        models.difference(&parts).filter_map(described).collect()
    }

    /// The user's own cards, read afresh. A warning is also logged when it first appears.
    pub fn custom_card_files(&self) -> CardFiles {
        let mut files = CardFiles::in_folder(&self.config().custom_cards_dir);
        for card in &mut files.cards {
            card.is_custom = true;
            let stated = Some(card.context_length).filter(|&it| it > 0 && !card.makes_images());
            card.context_limit = card.context_limit.or(stated);
        }
        let logged = std::mem::replace(&mut *self.0.card_warnings.lock(), files.warnings.clone());
        for warning in files.warnings.iter().filter(|warning| !logged.contains(warning)) {
            tracing::warn!("{warning}");
        }
        files
    }

    /// True if there was a file for this model.
    pub fn remove_custom_card_file(&self, model: &ModelId) -> Result<bool> {
        files::remove(&self.config().custom_cards_dir, model)
    }

    /// The card for an id or an unambiguous short name, from the catalogue or a local folder.
    /// Makes no request. Blocks.
    pub fn resolve(&self, name: &str, custom: &[ModelCard]) -> Result<ModelCard> {
        let cards = self.all_cards(custom);
        let model = self.identify(name, &cards)?;
        match cards.into_iter().find(|card| card.model_id == model) {
            Some(card) => Ok(self.with_local_context(card)),
            None => self.describe_local(&model)?.ok_or_else(|| match self.fault(&model) {
                Some(fault) => HubError::not_found(format!("cannot use {model}: {fault}")),
                None => self.unknown(name, custom),
            }),
        }
    }

    /// A catalogue's card does not know what the user has added to the model's config. Blocks.
    fn with_local_context(&self, mut card: ModelCard) -> ModelCard {
        let folders = self.folders().existing(&card.model_id);
        let loaded = if folders.len() > 1 { self.folders().find(&card.model_id) } else { None };
        if let Some(folder) = loaded.as_ref().or(folders.first())
            && let Ok(config) = read_config(&folder.dir)
        {
            derive::extend_context(&mut card, &config);
        }
        card
    }

    /// As [`Self::resolve`], but asks peers and then the Hub about a model that is not known here.
    /// No weights are downloaded.
    pub async fn card(&self, name: &str, custom: &[ModelCard]) -> Result<ModelCard> {
        let (hub, owned_name, owned_custom) = (self.clone(), name.to_owned(), custom.to_vec());
        let unknown = match blocking(move || hub.resolve(&owned_name, &owned_custom)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => error,
            known => return known,
        };
        let model = self.identify(name, &self.all_cards(custom)).map_err(|_| unknown)?;
        self.describe(&model).await.map_err(|error| self.with_suggestion(error, name, custom))
    }

    /// Exact figures for placement, from a local folder, a peer or the headers on the Hub.
    pub async fn profile(&self, model: &ModelId) -> Result<ModelProfile> {
        Ok(ModelProfile::clone(&self.describe(model).await?.profile_or_estimate()))
    }

    /// The size of a separate vision tower or draft head, from a local folder or else the Hub.
    pub async fn part_bytes(&self, repo: &ModelId) -> Result<u64> {
        match self.present(repo, &Need::Part).await {
            Some(dir) => {
                let checkpoint = blocking(move || Checkpoint::open(dir)).await?;
                Ok(checkpoint.tensors().map(|(_, it)| it.bytes.end - it.bytes.start).sum())
            }
            None => {
                let remote = self.remote(repo, RetryPolicy::Interactive).await?;
                let weights = remote.manifest.files.iter().filter(|file| file.is_weights());
                Ok(weights.map(|file| file.size).sum())
            }
        }
    }

    pub async fn search(&self, query: &str, limit: usize) -> Result<Vec<SearchResult>> {
        self.client("search the Hub").await?.search(query, limit).await
    }

    pub(crate) fn all_cards(&self, custom: &[ModelCard]) -> Vec<ModelCard> {
        let bundled =
            self.0.bundled.get_or_init(|| load_bundled(self.config().resources_dir.as_deref()));
        let files = self.custom_card_files().cards;
        // These may come from instances, whose limits are their own, and may hide a file's card.
        let custom = custom.iter().map(|card| {
            let file = files.iter().find(|file| file.model_id == card.model_id);
            ModelCard { context_limit: file.and_then(|file| file.context_limit), ..card.clone() }
        });
        let cards = bundled.iter().cloned().chain(custom).chain(files.iter().cloned());
        let mut seen = BTreeSet::new();
        cards.filter(|card| seen.insert(card.model_id.clone())).collect()
    }

    fn known_ids(&self, cards: &[ModelCard]) -> BTreeSet<ModelId> {
        cards.iter().map(|card| card.model_id.clone()).chain(self.folders().models()).collect()
    }

    /// A known model's id, or any well-formed `OWNER/NAME`.
    pub(crate) fn identify(&self, name: &str, cards: &[ModelCard]) -> Result<ModelId> {
        let known = self.known_ids(cards);
        // A GGUF file's tag may be `latest`.
        let name = if known.contains(name) { name } else { names::bare(name) };
        if let Some(model) = names::resolve(name, &known)? {
            return Ok(model.clone());
        }
        let is_path = name.contains(['/', '\\']) || name.starts_with(['.', '~']) || name.is_empty();
        match ModelId::new(name) {
            Ok(model) if name.contains('/') => Ok(model),
            Err(error) if is_path => Err(HubError::invalid(error.to_string())),
            _ => Err(self.unknown(name, cards)),
        }
    }

    fn unknown(&self, name: &str, custom: &[ModelCard]) -> HubError {
        let error = HubError::not_found(format!(
            "no model called {name:.200} is in the catalogue or on this machine"
        ));
        self.with_suggestion(error, name, custom)
    }

    pub(crate) fn with_suggestion(
        &self,
        error: HubError,
        name: &str,
        custom: &[ModelCard],
    ) -> HubError {
        let (name, others) = (names::bare(name), self.known_ids(&self.all_cards(custom)));
        let meant = names::resolve(name, &others).ok().flatten();
        // The user may have meant a folder of their own, which the Hub knows nothing of.
        if let Some(model) = meant
            && let Some(fault) = self.fault(model)
            && !error.to_string().contains(&fault)
        {
            return HubError::new(error.kind(), format!("{error}. In its folder here, {fault}"));
        }
        if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Denied) || meant.is_some() {
            return error;
        }
        HubError::new(error.kind(), format!("{error}{}", names::suggestion(name, &others)))
    }

    /// A card with a profile, if a folder here has the config and all the weights. Blocks.
    pub(crate) fn describe_local(&self, model: &ModelId) -> Result<Option<ModelCard>> {
        let Some(dir) = self.folders().with_all_weights(model) else { return Ok(None) };
        let key = (model.clone(), last_change(&dir));
        if let Some(card) = self.0.described.get(&key) {
            return Ok(Some(card));
        }
        let card = if is_adapter_folder(&dir) {
            let Some(card) = self.describe_local_adapter(model, &dir)? else { return Ok(None) };
            card
        } else {
            describe_folder(model, &dir)?.card
        };
        self.0.described.insert(key, card.clone());
        Ok(Some(card))
    }

    async fn describe(&self, model: &ModelId) -> Result<ModelCard> {
        let (hub, id) = (self.clone(), model.clone());
        if let Some(card) = blocking(move || hub.describe_local(&id)).await? {
            return Ok(card);
        }
        let (hub, id) = (self.clone(), model.clone());
        match blocking(move || hub.adapter_folder(&id).map(|dir| Adapter::open(&dir))).await {
            Some(adapter) => in_time(model, self.describe_adapter(model, adapter?)).await,
            None => self.describe_remote(model).await,
        }
    }

    /// From a peer, or else the Hub.
    pub(crate) async fn describe_remote(&self, model: &ModelId) -> Result<ModelCard> {
        let key = (model.clone(), None);
        if let Some(card) = self.0.described.get(&key) {
            return Ok(card);
        }
        let card = match self.describe_by_peers(model).await {
            Some(card) => card,
            None => in_time(model, self.describe_by_hub(model)).await?,
        };
        self.0.described.insert(key, card.clone());
        Ok(card)
    }

    async fn describe_by_hub(&self, model: &ModelId) -> Result<ModelCard> {
        let remote = self.remote(model, RetryPolicy::Interactive).await?;
        self.describe_revision(model, &remote).await
    }

    /// The catalogue's card or else one from the files, with the profile of that revision.
    pub(crate) async fn card_at(&self, model: &ModelId, remote: &Remote) -> Result<ModelCard> {
        let described = in_time(model, self.describe_revision(model, remote)).await?;
        let (hub, id) = (self.clone(), model.clone());
        let listed = blocking(move || {
            let card = hub.all_cards(&[]).into_iter().find(|card| card.model_id == id);
            card.map(|card| hub.with_local_context(card))
        });
        Ok(match listed.await {
            Some(card) => ModelCard { profile: described.profile, ..card },
            None => described,
        })
    }

    async fn describe_revision(&self, model: &ModelId, remote: &Remote) -> Result<ModelCard> {
        if remote.manifest.is_adapter() {
            return self.describe_adapter(model, self.remote_adapter(model, remote).await?).await;
        }
        Ok(self.describe_listed(model, remote).await?.card)
    }

    async fn describe_listed(&self, model: &ModelId, remote: &Remote) -> Result<Description> {
        if let Some(card) = &remote.image_card {
            return Ok(Description { card: card.clone(), contents: None });
        }
        let broken = |name: &str, reason| {
            HubError::invalid(format!("{name} of {model} is broken: {reason}"))
        };
        let config = parse_config(&remote.documents["config.json"])
            .map_err(|reason| broken("config.json", reason))?;
        if let Some(tensors) = &remote.gguf_tensors {
            let embedding = EmbeddingSettings::of_gguf(&config);
            let card = derive::card_with_profile(model, &config, embedding, tensors, &[])?;
            return Ok(Description { card, contents: Some((config, tensors.clone())) });
        }
        let candidate = Candidate::new(model, &config, &remote.manifest)?;
        derive::card_from_config(model, &config, None, 0)?;
        let files = EMBEDDING_FILES.map(|name| remote.documents.get(name).map(Vec::as_slice));
        let embedding =
            EmbeddingSettings::parse(&config, files).map_err(|reason| refusal(model, &reason))?;
        let head_file = match remote.manifest.file(DRAFT_HEAD_FILE) {
            Some(file) => {
                let policy = RetryPolicy::Interactive;
                self.remote_header(model, &remote.revision, file, policy).await.unwrap_or_default()
            }
            None => Vec::new(),
        };
        let tensors = self.remote_tensors(model, &remote.revision, &remote.manifest).await?;
        candidate.check_tensors(self, embedding.is_none(), &types_of(&tensors))?;
        let card = derive::card_with_profile(model, &config, embedding, &tensors, &head_file)?;
        Ok(Description { card, contents: Some((config, tensors)) })
    }
}

async fn in_time(
    model: &ModelId,
    card: impl Future<Output = Result<ModelCard>>,
) -> Result<ModelCard> {
    let late = |_| HubError::unavailable(format!("the Hub took too long to describe {model}"));
    tokio::time::timeout(DESCRIBE_TIMEOUT, card).await.map_err(late)?
}

fn describe_folder(model: &ModelId, dir: &Path) -> Result<Description> {
    if is_pipeline_folder(dir) {
        return Ok(Description { card: pipelines::describe_folder(model, dir)?, contents: None });
    }
    let checkpoint = Checkpoint::open(dir)?;
    let tensors = checkpoint.tensors().map(|(name, info)| HeaderEntry {
        name: name.to_owned(),
        dtype: info.dtype,
        shape: info.shape.clone(),
        bytes: info.bytes.clone(),
    });
    let tensors: Vec<_> = tensors.collect();
    let config = read_config(dir)?;
    let embedding = EmbeddingSettings::in_folder(dir, &config)?;
    // A model runs without a head that is broken, and its runner says why.
    let head_file = read_header(&dir.join(DRAFT_HEAD_FILE)).unwrap_or_default();
    let card = derive::card_with_profile(model, &config, embedding, &tensors, &head_file)?;
    Ok(Description { card, contents: Some((config, tensors)) })
}

fn load_bundled(resources_dir: Option<&Path>) -> Vec<ModelCard> {
    let mut files = resources_dir.map_or_else(CardFiles::bundled, CardFiles::in_folder);
    if let Some(dir) = resources_dir.filter(|_| files.cards.is_empty()) {
        files.warnings.push(format!(
            "EXO_RESOURCES_DIR ({}) holds no cards; using the built-in ones",
            dir.display()
        ));
        files.cards = CardFiles::bundled().cards;
    }
    files.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    files.cards
}
