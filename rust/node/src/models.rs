//! Which models the cluster knows, and the cards that users add.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::timing::{COMMAND_DEADLINE, TICK};
use exo_hub::SearchResult;
use exo_types::{ModelCard, ModelId};

use crate::driver::{Driver, blocking};
use crate::error::{NodeError, Result};
use crate::node::Node;
use crate::store;

/// After this, placement goes by the card's figures and the profile is kept for next time.
const PROFILE_LIMIT: Duration = Duration::from_secs(5);

impl Node {
    /// The catalogue, then the other models that are complete on some node; or only the complete.
    pub async fn models(&self, downloaded_only: bool) -> Result<Vec<ModelCard>> {
        let driver = self.driver.clone();
        blocking(move || {
            let custom = driver.custom_cards();
            let mut complete = driver.hub.local_cards(&custom);
            complete.retain(|card| driver.hub.folders().find(&card.model_id).is_some());
            complete.extend(driver.downloaded_cards());
            let downloaded: BTreeSet<_> = complete.iter().map(|it| it.model_id.clone()).collect();
            complete.retain(|card| !driver.store.is_card_deleted(&card.model_id));

            let (mut cards, mut listed) = (driver.hub.cards(&custom), BTreeSet::new());
            cards.extend(complete);
            cards.retain(|card| {
                listed.insert(card.model_id.clone())
                    && (!downloaded_only || downloaded.contains(&card.model_id))
            });
            cards
        })
        .await
    }

    /// The card for a name, without any request to the Hub.
    pub async fn resolve_model(&self, model: &str) -> Result<ModelCard> {
        self.driver.resolve(model).await.map(Arc::unwrap_or_clone)
    }

    /// Makes a card from the model's files and gives it to the whole cluster. A model that the
    /// catalogue already has keeps its card.
    pub async fn add_model(&self, model_id: &str) -> Result<ModelCard> {
        let driver = &self.driver;
        let (hub, custom) = (driver.hub.clone(), driver.custom_cards());
        let mut card = hub.card(model_id, &custom).await?;
        let catalogue = blocking(move || hub.cards(&custom)).await?;
        if catalogue.iter().all(|known| known.model_id != card.model_id) {
            card.is_custom = true;
            driver.store_card(&card.model_id, Some(&card)).await?;
        }
        Ok(card)
    }

    /// Removes a custom card from every node. The model's files stay.
    pub async fn delete_custom_model(&self, model_id: &str) -> Result<()> {
        let (driver, model) = (&self.driver, ModelId::new(model_id)?);
        let (hub, id) = (driver.hub.clone(), model.clone());
        let had_file = blocking(move || hub.remove_custom_card_file(&id)).await??;
        if !had_file && !driver.read(|machine| machine.stored().cards.contains_key(&model)) {
            return Err(NodeError::NotFound(format!("{model} is not a custom model")));
        }
        driver.store_card(&model, None).await
    }

    pub async fn search_models(&self, query: &str, limit: usize) -> Result<Vec<SearchResult>> {
        Ok(self.driver.hub.search(query, limit).await?)
    }
}

impl Driver {
    pub(crate) async fn resolve(&self, name: &str) -> Result<Arc<ModelCard>> {
        // Most requests name a running model in full, and need not touch the disk.
        let running = self.read(|machine| {
            let mut cards = machine.replica().intents.values().map(|intent| &intent.card);
            cards.find(|card| card.model_id.as_str() == name).cloned()
        });
        if let Some(card) = running {
            return Ok(card);
        }
        let (hub, name, known) = (self.hub.clone(), name.to_owned(), self.known_cards());
        Ok(Arc::new(blocking(move || hub.resolve(&name, &known)).await??))
    }

    /// As `resolve`, but a model that is not known here is looked up on peers and the Hub.
    pub(crate) async fn look_up(&self, name: &str) -> Result<ModelCard> {
        Ok(self.hub.card(name, &self.known_cards()).await?)
    }

    /// The card with the checkpoint's exact figures, if they can be had in good time.
    pub(crate) async fn with_profile(&self, card: ModelCard) -> Arc<ModelCard> {
        let (hub, model) = (self.hub.clone(), card.model_id.clone());
        let profile = self.see_through(async move { Ok(hub.profile(&model).await?) });
        let (profile, tower_bytes) =
            tokio::join!(tokio::time::timeout(PROFILE_LIMIT, profile), self.tower_bytes(&card));
        let Ok(Ok(mut profile)) = profile else {
            return Arc::new(card);
        };
        profile.embedding_bytes += tower_bytes.unwrap_or(0);
        // Cards miscount layers, exo's own included, and a short count would leave the head out.
        let n_layers = profile.layers.len();
        let exact = ModelCard { n_layers, profile: Some(Arc::new(profile)), ..card.clone() };
        Arc::new(if exact.validate().is_ok() { exact } else { card })
    }

    /// Of a vision tower that the card keeps in another repository.
    async fn tower_bytes(&self, card: &ModelCard) -> Option<u64> {
        let repo = card.tower_repo()?;
        tokio::time::timeout(PROFILE_LIMIT, self.hub.tower_bytes(&repo)).await.ok()?.ok()
    }

    pub(crate) async fn is_downloaded(&self, model: &ModelId) -> Result<bool> {
        if self.downloaded_cards().iter().any(|card| card.model_id == *model) {
            return Ok(true);
        }
        // The folder may be newer than the downloader's last look.
        let (hub, id) = (self.hub.clone(), model.clone());
        let is_here = blocking(move || hub.folders().find(&id).is_some()).await?;
        if is_here && self.config.worker {
            // Placement prefers the nodes that the state shows to have the model.
            self.downloads.rescan().await;
            self.wait_for(TICK, |it| it.replica().state.download(&self.id, model).is_some()).await;
        }
        Ok(is_here)
    }

    fn custom_cards(&self) -> Vec<ModelCard> {
        self.read(|machine| machine.stored().cards.values().map(|it| (**it).clone()).collect())
    }

    fn downloaded_cards(&self) -> Vec<ModelCard> {
        self.read(|machine| {
            let downloads = machine.replica().state.downloads.values().flatten();
            let complete = downloads.filter(|download| download.is_complete());
            complete.map(|download| (*download.shard_metadata.model_card).clone()).collect()
        })
    }

    /// The cards beyond the catalogue: custom ones, and those that only a peer's folder explains.
    fn known_cards(&self) -> Vec<ModelCard> {
        let mut cards = self.custom_cards();
        self.read(|machine| {
            let replica = machine.replica();
            cards.extend(replica.intents.values().map(|intent| (*intent.card).clone()));
            let elsewhere = replica.state.downloads.iter().filter(|(node, _)| **node != self.id);
            let complete = elsewhere.flat_map(|(_, all)| all).filter(|it| it.is_complete());
            cards.extend(complete.map(|download| (*download.shard_metadata.model_card).clone()));
        });
        cards
    }

    async fn store_card(self: &Arc<Self>, model: &ModelId, card: Option<&ModelCard>) -> Result<()> {
        self.store.put_card(model, card).await?;
        store::reload(self);
        // The change is safe either way; waiting only lets the caller read it back from the state.
        self.wait_for(COMMAND_DEADLINE, |machine| {
            machine.replica().state.custom_model_cards.contains_key(model) == card.is_some()
        })
        .await;
        Ok(())
    }
}
