//! Which models the cluster knows, and the cards that users add.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::Machine;
use exo_cluster::timing::{COMMAND_DEADLINE, TICK};
use exo_hub::{Hub, SearchResult};
use exo_types::settings::SettingsTable;
use exo_types::{DownloadKind, ModelCard, ModelId, ModelProfile};

use crate::cluster::Cluster;
use crate::downloads::Downloads;
use crate::error::{NodeError, Result};
use crate::store::Store;
use crate::tasks::{Tasks, blocking};

/// After this, placement goes by the card's figures and the profile is kept for next time.
const PROFILE_LIMIT: Duration = Duration::from_secs(5);

pub struct Catalog {
    pub(crate) hub: Hub,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) store: Arc<Store>,
    pub(crate) downloads: Downloads,
    pub(crate) tasks: Tasks,
    pub(crate) is_worker: bool,
}

impl Catalog {
    /// The catalogue, then the other models that are complete on some node.
    pub async fn all(self: &Arc<Self>) -> Result<Vec<ModelCard>> {
        let catalog = self.clone();
        blocking(move || catalog.survey().0).await
    }

    /// Those of [`Self::all`] that are complete on some node.
    pub async fn downloaded(self: &Arc<Self>) -> Result<Vec<ModelCard>> {
        let catalog = self.clone();
        let (mut cards, downloaded) = blocking(move || catalog.survey()).await?;
        cards.retain(|card| downloaded.contains(&card.model_id));
        Ok(cards)
    }

    /// Every card, and the models that are complete on some node. Blocks.
    fn survey(&self) -> (Vec<ModelCard>, BTreeSet<ModelId>) {
        let custom = self.custom_cards();
        let mut complete = self.hub.local_cards(&custom);
        complete.retain(|card| self.hub.is_downloaded(&card.model_id));
        complete.extend(self.downloaded_cards());
        let downloaded = complete.iter().map(|card| card.model_id.clone()).collect();

        let mut cards = self.hub.cards(&custom);
        for card in &mut cards {
            // A copy's config may extend the context.
            let copies = complete.iter().filter(|copy| copy.model_id == card.model_id);
            card.context_length =
                copies.map(|copy| copy.context_length).fold(card.context_length, u32::max);
        }
        cards.extend(complete);
        cards.extend(self.unfinished_cards());
        let mut listed = BTreeSet::new();
        cards.retain(|card| listed.insert(card.model_id.clone()));
        let settings = self.store.settings();
        cards.iter_mut().for_each(|card| settings.bound_context(card));
        (cards, downloaded)
    }

    /// Makes a card from the model's files and gives it to the whole cluster. A model that the
    /// catalogue already has keeps its card.
    pub async fn add(&self, model_id: &str) -> Result<ModelCard> {
        let hub = self.hub.clone();
        let custom = self.custom_cards();
        let mut card = hub.card(self.store.settings().unalias(model_id), &custom).await?;
        let catalogue = blocking(move || hub.cards(&custom)).await?;
        if catalogue.iter().all(|known| known.model_id != card.model_id) {
            card.is_custom = true;
            self.store_card(&card.model_id, Some(&card)).await?;
        }
        Ok(card)
    }

    /// Removes a custom card from every node. The model's files stay, and so it is listed for as
    /// long as some node has any.
    pub async fn delete_custom(&self, model_id: &str) -> Result<()> {
        let model = ModelId::new(model_id)?;
        let (hub, id) = (self.hub.clone(), model.clone());
        let had_file = blocking(move || hub.remove_custom_card_file(&id)).await??;
        if !had_file && !self.cluster.read(|machine| machine.stored().cards.contains_key(&model)) {
            return Err(NodeError::NotFound(format!("{model} is not a custom model")));
        }
        self.store_card(&model, None).await
    }

    /// Replaces the card that [`Self::add`] made, if there is one.
    pub(crate) async fn refresh_custom(&self, card: &ModelCard) -> Result<()> {
        let card = ModelCard { is_custom: true, ..card.clone() };
        let stored = self.custom_cards().into_iter().find(|it| it.model_id == card.model_id);
        if stored.is_some_and(|stored| stored != card) {
            self.store_card(&card.model_id, Some(&card)).await?;
        }
        Ok(())
    }

    pub async fn search(&self, query: &str, limit: usize) -> Result<Vec<SearchResult>> {
        Ok(self.hub.search(query, limit).await?)
    }

    /// The card for a name, without any request to the Hub.
    pub async fn resolve(&self, name: &str) -> Result<Arc<ModelCard>> {
        let settings = self.store.settings();
        let found = self.resolve_unaliased(settings.unalias(name)).await;
        with_settings(&settings, name, found.map(Arc::unwrap_or_clone)).map(Arc::new)
    }

    async fn resolve_unaliased(&self, name: &str) -> Result<Arc<ModelCard>> {
        // Most requests name a running model in full, and need not touch the disk.
        let running = self.cluster.read(|machine| {
            let cards = machine.replica().intents.values().map(|intent| &intent.card);
            let cards = cards.filter(|card| card.model_id.as_str() == name);
            cards.max_by_key(|card| card.context_limit.unwrap_or(u32::MAX)).cloned()
        });
        match running {
            Some(card) => Ok(card),
            None => self.resolve_from_files(name).await,
        }
    }

    /// What the model's settings or card file now give a new instance. A card from `resolve` may be
    /// that of a running one, with a limit of its own.
    pub(crate) async fn context_limit(&self, model: &ModelId) -> Option<u32> {
        let mut card = Arc::unwrap_or_clone(self.resolve_from_files(model.as_str()).await.ok()?);
        self.store.settings().bound_context(&mut card);
        card.context_limit
    }

    async fn resolve_from_files(&self, name: &str) -> Result<Arc<ModelCard>> {
        let (hub, name, known) = (self.hub.clone(), name.to_owned(), self.known_cards());
        Ok(Arc::new(blocking(move || hub.resolve(&name, &known)).await??))
    }

    /// As `resolve`, but a model that is not known here is looked up on peers and the Hub.
    pub(crate) async fn look_up(&self, name: &str) -> Result<ModelCard> {
        let settings = self.store.settings();
        let found = self.hub.card(settings.unalias(name), &self.known_cards()).await;
        with_settings(&settings, name, found.map_err(NodeError::from))
    }

    /// The card with the checkpoint's exact figures, if they can be had in good time.
    pub(crate) async fn with_profile(&self, card: ModelCard) -> Arc<ModelCard> {
        let (hub, model) = (self.hub.clone(), card.model_id.clone());
        let profile = self.tasks.run_detached(async move { Ok(hub.profile(&model).await?) });
        self.with_profile_from(card, profile).await
    }

    pub(crate) async fn with_profile_from(
        &self,
        card: ModelCard,
        profile: impl Future<Output = Result<ModelProfile>>,
    ) -> Arc<ModelCard> {
        let (profile, tower_bytes, draft_head_bytes) = tokio::join!(
            tokio::time::timeout(PROFILE_LIMIT, profile),
            self.part_bytes(&card, card.tower_repo()),
            self.part_bytes(&card, card.draft_head_repo.clone()),
        );
        let Ok(Ok(mut profile)) = profile else {
            return Arc::new(card);
        };
        profile.embedding_bytes += tower_bytes.unwrap_or(0);
        if let Some(bytes) = draft_head_bytes {
            profile.set_draft_head(bytes);
        }
        // Cards miscount layers, exo's own included, and a short count would leave the head out.
        let n_layers = profile.layers.len();
        let exact = ModelCard { n_layers, profile: Some(Arc::new(profile)), ..card.clone() };
        Arc::new(if exact.validate().is_ok() { exact } else { card })
    }

    /// Of a vision tower or draft head that the card keeps in another repository.
    async fn part_bytes(&self, card: &ModelCard, repo: Option<ModelId>) -> Option<u64> {
        let repo = repo?;
        let cause = match tokio::time::timeout(PROFILE_LIMIT, self.hub.part_bytes(&repo)).await {
            Ok(Ok(bytes)) => return Some(bytes),
            Ok(Err(error)) => error.to_string(),
            Err(elapsed) => elapsed.to_string(),
        };
        tracing::debug!("placing {} without the size of {repo}: {cause}", card.model_id);
        None
    }

    pub(crate) async fn is_downloaded(&self, model: &ModelId) -> Result<bool> {
        if self.downloaded_cards().iter().any(|card| card.model_id == *model) {
            return Ok(true);
        }
        // The folder may be newer than the downloader's last look.
        let (hub, id) = (self.hub.clone(), model.clone());
        let is_here = blocking(move || hub.is_downloaded(&id)).await?;
        if is_here && self.is_worker {
            // Placement prefers the nodes that the state shows to have the model.
            self.downloads.rescan().await;
            let node = &self.cluster.id;
            let is_shown =
                |machine: &Machine| machine.replica().state.download(node, model).is_some();
            self.cluster.wait_for(TICK, is_shown).await;
        }
        Ok(is_here)
    }

    /// What is wrong with this node's copy of a model, or else with another's.
    pub(crate) async fn why_not_downloaded(&self, model: &ModelId) -> Result<Option<String>> {
        let (hub, id) = (self.hub.clone(), model.clone());
        let own_fault = blocking(move || hub.fault(&id)).await?;
        Ok(own_fault.or_else(|| {
            self.cluster.read(|machine| {
                let downloads = machine.replica().state.downloads.values().flatten();
                downloads.filter(|it| it.model_id() == model).find_map(|it| match &it.kind {
                    DownloadKind::Failed { error_message } => Some(format!(
                        "on node {}, {error_message}",
                        machine.names().of(&it.node_id)
                    )),
                    _ => None,
                })
            })
        }))
    }

    fn custom_cards(&self) -> Vec<ModelCard> {
        self.cluster
            .read(|machine| machine.stored().cards.values().map(|it| (**it).clone()).collect())
    }

    fn downloaded_cards(&self) -> Vec<ModelCard> {
        self.cluster.read(|machine| {
            let downloads = machine.replica().state.downloads.values().flatten();
            let complete = downloads.filter(|download| download.is_complete());
            let cards = complete.map(|download| (*download.shard_metadata.model_card).clone());
            // A limit belongs to the instance for which the files were fetched.
            cards.map(|card| ModelCard { context_limit: None, ..card }).collect()
        })
    }

    /// Of the downloads that have begun and whose custom cards were removed, so that they can still
    /// be found, resumed and deleted.
    fn unfinished_cards(&self) -> Vec<ModelCard> {
        let mut cards: Vec<ModelCard> = self.cluster.read(|machine| {
            let downloads = machine.replica().state.downloads.values().flatten();
            let begun = downloads.filter(|download| match download.kind {
                DownloadKind::Completed { .. } => false,
                DownloadKind::Pending { downloaded, .. } => downloaded.in_bytes > 0,
                DownloadKind::Ongoing { .. } | DownloadKind::Failed { .. } => true,
            });
            begun.map(|download| (*download.shard_metadata.model_card).clone()).collect()
        });
        cards.retain(|card| self.store.is_card_deleted(&card.model_id));
        cards
    }

    /// The cards beyond the catalogue: custom ones, and those that only a peer's folder explains.
    pub(crate) fn known_cards(&self) -> Vec<ModelCard> {
        let mut cards = self.custom_cards();
        self.cluster.read(|machine| {
            let replica = machine.replica();
            cards.extend(replica.intents.values().map(|intent| (*intent.card).clone()));
            let elsewhere =
                replica.state.downloads.iter().filter(|(node, _)| **node != self.cluster.id);
            // With the card of a copy that has failed, a request can be told why.
            let ended = elsewhere.flat_map(|(_, all)| all).filter(|it| {
                matches!(it.kind, DownloadKind::Completed { .. } | DownloadKind::Failed { .. })
            });
            cards.extend(ended.map(|download| (*download.shard_metadata.model_card).clone()));
        });
        cards.extend(self.unfinished_cards());
        cards
    }

    async fn store_card(&self, model: &ModelId, card: Option<&ModelCard>) -> Result<()> {
        self.store.put_card(model, card).await?;
        self.store.reload();
        // The change is safe either way; waiting only lets the caller read it back from the state.
        let is_shown = |machine: &Machine| {
            machine.replica().state.custom_model_cards.contains_key(model) == card.is_some()
        };
        self.cluster.wait_for(COMMAND_DEADLINE, is_shown).await;
        Ok(())
    }
}

/// `found` is the outcome of looking for the model that `name` stands for.
fn with_settings(
    settings: &SettingsTable,
    name: &str,
    found: Result<ModelCard>,
) -> Result<ModelCard> {
    let mut card = match (settings.alias(name), found) {
        (Some(alias), Err(NodeError::NotFound(reason))) => {
            let message = format!("{} is an alias of {}: {reason}", alias.name, alias.model);
            return Err(NodeError::NotFound(message));
        }
        // The id of a model that has gone may be a short name of another.
        (Some(alias), Ok(card)) if card.model_id != alias.model => {
            let message = format!("{} is an alias of {}, which has gone", alias.name, alias.model);
            return Err(NodeError::NotFound(message));
        }
        (_, found) => found?,
    };
    settings.bound_context(&mut card);
    Ok(card)
}
