//! An adapter's card: its base's, under its own name and with its own bytes.

use std::path::Path;
use std::sync::Arc;

use exo_checkpoint::{
    ADAPTER_CONFIG, Adapter, ModelConfig, ONLY_GENERATORS, Role, is_adapter_folder, parse_json,
};
use exo_types::{ModelCard, ModelId};

use super::{Description, describe_folder};
use crate::adapters::STACKED;
use crate::download::Remote;
use crate::retry::RetryPolicy;
use crate::vetting::refusal;
use crate::{Hub, HubError, Result, blocking};

/// Without a profile.
pub(super) fn card_over(base: ModelCard, model: &ModelId, bytes: u64) -> ModelCard {
    let mut card = base;
    card.adapter_base = Some(std::mem::replace(&mut card.model_id, model.clone()));
    card.storage_size = card.storage_size.in_bytes.saturating_add(bytes).into();
    (card.is_custom, card.profile, card.context_limit) = (true, None, None);
    card
}

impl Description {
    /// Refuses an adapter that does not fit this base.
    pub(crate) fn check_adapter(&self, adapter: &Adapter) -> Result<(), String> {
        if self.card.adapter_base.is_some() {
            return Err(STACKED.into());
        }
        if self.card.pools() || self.card.makes_images() {
            return Err(ONLY_GENERATORS.into());
        }
        let Some((config, tensors)) = &self.contents else { return Ok(()) };
        let config = ModelConfig::parse(config).map_err(|it| format!("config.json: {it}"))?;
        adapter.check_base(&config, tensors)
    }
}

impl Hub {
    /// Unset if the base is not here too. Blocks.
    pub(super) fn describe_local_adapter(
        &self,
        model: &ModelId,
        dir: &Path,
    ) -> Result<Option<ModelCard>> {
        let adapter = Adapter::open(dir)?;
        let base = self.describe_local_base(&self.base_of(model, &adapter.config)?)?;
        base.map(|base| self.adapted_card(model, &adapter, base)).transpose()
    }

    pub(super) async fn describe_adapter(
        &self,
        model: &ModelId,
        adapter: Adapter,
    ) -> Result<ModelCard> {
        let base = self.base_of(model, &adapter.config)?;
        let description = self.describe_base(&base).await.map_err(|error| {
            HubError::new(error.kind(), format!("{model} is an adapter for {base}: {error}"))
        })?;
        let (hub, model) = (self.clone(), model.clone());
        blocking(move || hub.adapted_card(&model, &adapter, description)).await
    }

    /// From its config and its header on the Hub.
    pub(super) async fn remote_adapter(&self, model: &ModelId, remote: &Remote) -> Result<Adapter> {
        let config = remote.documents.get(ADAPTER_CONFIG).map_or(&[][..], Vec::as_slice);
        let config = parse_json(config).map_err(|reason| {
            HubError::invalid(format!("{ADAPTER_CONFIG} of {model} is broken: {reason}"))
        })?;
        let tensors = self.remote_tensors(model, &remote.revision, &remote.manifest).await?;
        let adapter = blocking(move || Adapter::new(&config, tensors)).await;
        adapter.map_err(|reason| refusal(model, &reason))
    }

    /// Never follows an adapter to its own base, so adapters that name each other end here.
    pub(crate) async fn describe_base(&self, base: &ModelId) -> Result<Description> {
        let (hub, id) = (self.clone(), base.clone());
        if let Some(description) = blocking(move || hub.describe_local_base(&id)).await? {
            return Ok(description);
        }
        if let Some(card) = self.describe_by_peers(base).await {
            return Ok(Description { card, contents: None });
        }
        let remote = self.remote(base, RetryPolicy::Interactive).await?;
        if remote.manifest.is_adapter() {
            return Err(refusal(base, STACKED));
        }
        self.describe_listed(base, &remote).await
    }

    fn describe_local_base(&self, base: &ModelId) -> Result<Option<Description>> {
        match self.folders().with_all_weights(base) {
            Some(dir) if is_adapter_folder(&dir) => Err(refusal(base, STACKED)),
            dir => dir.map(|dir| describe_folder(base, &dir)).transpose(),
        }
    }

    /// Blocks.
    fn adapted_card(
        &self,
        model: &ModelId,
        adapter: &Adapter,
        base: Description,
    ) -> Result<ModelCard> {
        let id = base.card.model_id.clone();
        base.check_adapter(adapter)
            .map_err(|reason| refusal(model, &format!("as an adapter for {id}, {reason}")))?;
        let mut profile = Arc::unwrap_or_clone(base.card.profile_or_estimate());
        for (role, bytes) in adapter.sizes() {
            match role {
                Role::Layer(index) => {
                    let Some(layer) = profile.layers.get_mut(index) else { continue };
                    layer.bytes += bytes;
                    layer.active_bytes += bytes;
                }
                Role::Head | Role::FinalNorm => profile.head_bytes += bytes,
                _ => profile.embedding_bytes += bytes,
            }
        }
        // The catalogue knows a base's sampling defaults, its tower and its draft head.
        let known = self.all_cards(&[]).into_iter().find(|card| card.model_id == id);
        let base = known.map_or(base.card, |card| self.with_local_context(card));
        let card = card_over(base, model, adapter.sizes().map(|(_, bytes)| bytes).sum());
        let card =
            ModelCard { n_layers: profile.layers.len(), profile: Some(Arc::new(profile)), ..card };
        card.validate().map_err(|error| HubError::invalid(error.to_string()))?;
        Ok(card)
    }
}
