//! Reading and changing aliases and models' settings.

use std::sync::Arc;

use exo_types::ModelId;
use exo_types::settings::{
    ModelSettings, SamplingSettings, SettingsTable, alias_key, check_alias, without_latest,
};

use crate::catalog::Catalog;
use crate::error::{NodeError, Result};
use crate::tasks::blocking;

/// All that an entry is to hold.
#[derive(Default)]
pub struct NewSettings {
    /// Unset, it is the model that the entry's name stands for now. An alias here also lends its
    /// settings, as they are now, for those that are left out.
    pub model: Option<String>,
    pub system: Option<String>,
    pub sampling: SamplingSettings,
    pub context_length: Option<u32>,
}

pub struct Settings {
    catalog: Arc<Catalog>,
    /// Held from the check of the limits until the write.
    writing: tokio::sync::Mutex<()>,
}

impl Settings {
    pub(crate) fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, writing: tokio::sync::Mutex::default() }
    }

    pub fn all(&self) -> Vec<ModelSettings> {
        self.table().entries().cloned().collect()
    }

    /// What is stored for an alias or a model, even if that model is no longer known.
    pub async fn get(&self, name: &str) -> Result<ModelSettings> {
        self.await_peers().await;
        let (table, name) = (self.table(), without_latest(name));
        if let Some(entry) = table.alias(name).or_else(|| table.of_model(name)) {
            return Ok(entry.clone());
        }
        let card = self.catalog.resolve(name).await?;
        let unset = || NodeError::NotFound(format!("{} has no settings", card.model_id));
        table.of_model(card.model_id.as_str()).cloned().ok_or_else(unset)
    }

    /// What applies to a request with this name: an alias's settings over its model's.
    pub async fn effective(&self, name: &str) -> Result<ModelSettings> {
        let card = self.catalog.resolve(name).await?;
        Ok(self.table().effective(name, &card.model_id))
    }

    /// Replaces an entry, and returns it. A model's entry that holds nothing is removed.
    pub async fn set(&self, name: &str, new: NewSettings) -> Result<ModelSettings> {
        self.await_peers().await;
        let NewSettings { model: source, system, sampling, context_length } = new;
        let (table, name) = (self.table(), without_latest(name));
        let source = source.as_deref().map(without_latest);
        // A form sends an empty text for a field that was left alone.
        let system = system.filter(|text| !text.is_empty());
        let is_empty =
            system.is_none() && context_length.is_none() && sampling == SamplingSettings::default();
        // This needs no card, so it works for a model that has gone.
        if is_empty
            && source.is_none_or(|source| source == name)
            && let Some(entry) = table.of_model(name)
        {
            self.catalog.store.delete_settings(entry).await?;
            return Ok(ModelSettings::unset(entry.model.clone()));
        }
        let card = self.catalog.look_up(source.unwrap_or(name)).await?;
        let model = &card.model_id;

        let is_own_name = name.eq_ignore_ascii_case(model.as_str())
            || source.is_none_or(|source| alias_key(source) == alias_key(name));
        let name = match table.alias(name) {
            Some(alias) => alias.name.clone(),
            None if is_own_name => model.to_string(),
            None => {
                check_alias(name)?;
                self.check_hides_nothing(name, model).await?;
                name.to_owned()
            }
        };
        let mut entry =
            ModelSettings { name, model: model.clone(), system, sampling, context_length };
        if let Some(lender) = source.and_then(|source| table.alias(source)) {
            entry = entry.or(lender);
        }
        // A card may state less than its checkpoint allows.
        let card = match entry.context_length {
            Some(length) if length > card.context_length => {
                self.catalog.with_profile(card.clone()).await
            }
            _ => Arc::new(card.clone()),
        };
        entry.validate(&card)?;

        let _turn = self.writing.lock().await;
        if entry == ModelSettings::unset(model.clone()) {
            self.catalog.store.delete_settings(&entry).await?;
        } else {
            self.catalog.store.put_settings(&entry).await?;
        }
        Ok(entry)
    }

    /// Removes an alias, or a model's settings, and returns what it was. No model's files go.
    pub async fn delete(&self, name: &str) -> Result<ModelSettings> {
        let entry = self.get(name).await?;
        self.catalog.store.delete_settings(&entry).await?;
        Ok(entry)
    }

    fn table(&self) -> Arc<SettingsTable> {
        self.catalog.store.settings()
    }

    /// A short name that fits several models works for none, so an alias may take it.
    async fn check_hides_nothing(&self, alias: &str, model: &ModelId) -> Result<()> {
        let meant = match self.catalog.resolve(alias).await {
            Ok(card) => Some(card.model_id.clone()),
            // A folder that is incomplete or broken still has its id.
            Err(NodeError::NotFound(_) | NodeError::Invalid(_)) => {
                let hub = self.catalog.hub.clone();
                let on_disk = blocking(move || hub.folders().models()).await?;
                on_disk.into_iter().find(|id| id.as_str().eq_ignore_ascii_case(alias))
            }
            Err(error) => return Err(error),
        };
        match meant.filter(|meant| meant != model) {
            Some(other) => Err(NodeError::InvalidParam {
                param: "name".into(),
                message: format!("{alias} already stands for {other}; choose another name"),
            }),
            None => Ok(()),
        }
    }

    /// A node that has just started, as for one command, may have an old copy of the storage.
    async fn await_peers(&self) {
        self.catalog.cluster.settle().await;
    }
}
