//! The check between a download's small files and its weights.

use exo_checkpoint::{
    ADAPTER_CONFIG, Adapter, AdapterConfig, EmbeddingSettings, TensorTypes, WeightFiles,
    read_config, read_json,
};

use super::Session;
use super::job::Plan;
use crate::manifest::FileEntry;
use crate::peers::ClaimState;
use crate::vetting::{Candidate, refusal, types_of};
use crate::{Result, blocking};

impl Session<'_> {
    /// Headers cost two requests a file, so an index that shows no fault stands in for them. Only
    /// headers refuse, since an index may be left over from another copy of the model.
    pub(super) async fn vet(&self, plan: &Plan, weights: &[&FileEntry]) -> Result<()> {
        let dir = plan.dir.clone();
        let config = blocking(move || read_config(dir)).await?;
        let candidate = Candidate::new(self.model, &config, &plan.manifest)?;
        let dir = plan.dir.clone();
        let (embedding, files) = blocking(move || {
            (EmbeddingSettings::in_folder(&dir, &config), WeightFiles::in_folder(&dir))
        })
        .await;
        let generates = embedding?.is_none();
        let index = files.unwrap_or_default().index;

        let needs_headers = if index.is_empty() {
            self.check_room(plan, weights).is_ok() && self.is_first_to_fetch(plan, weights).await
        } else {
            let names: TensorTypes = index.keys().map(|name| (name.as_str(), None)).collect();
            candidate.check_tensors(self.hub, generates, &names).is_err()
                || candidate.config.quant_method.is_some()
                    && self.is_first_to_fetch(plan, weights).await
        };
        let revision = plan.manifest.revision.as_deref();
        let Some(revision) = revision.filter(|_| needs_headers && self.hub_failure().is_none())
        else {
            return Ok(());
        };
        match self.hub.remote_tensors(self.model, revision, &plan.manifest).await {
            Ok(tensors) => candidate.check_tensors(self.hub, generates, &types_of(&tensors)),
            // The download is more patient, and may find a peer.
            Err(error) => {
                tracing::debug!("fetching {} without its headers: {error}", self.model);
                Ok(())
            }
        }
    }

    /// By its config and its header. Whoever chooses its base checks that it fits.
    pub(super) async fn vet_adapter(&self, plan: &Plan) -> Result<()> {
        let path = plan.dir.join(ADAPTER_CONFIG);
        let config = blocking(move || read_json(path)).await?;
        let refuse = |reason: String| refusal(self.model, &reason);
        AdapterConfig::parse(&config).map_err(|it| refuse(format!("{ADAPTER_CONFIG}: {it}")))?;
        let revision = plan.manifest.revision.as_deref().filter(|_| self.hub_failure().is_none());
        let weights: Vec<_> = plan.manifest.files.iter().filter(|it| it.is_weights()).collect();
        if let Some(revision) = revision
            && self.is_first_to_fetch(plan, &weights).await
            && let Ok(tensors) = self.hub.remote_tensors(self.model, revision, &plan.manifest).await
        {
            blocking(move || Adapter::new(&config, tensors)).await.map_err(refuse)?;
        }
        Ok(())
    }

    /// Weights that have begun to arrive, here or on a peer, have been checked.
    async fn is_first_to_fetch(&self, plan: &Plan, weights: &[&FileEntry]) -> bool {
        if weights.iter().any(|file| file.bytes_in(&plan.dir) > 0) {
            return false;
        }
        let peers = self.hub.peers();
        let first = weights.first().copied();
        let states: Vec<_> = peers.iter().map(|it| it.claim_state(self.model, first)).collect();
        let states = futures::future::join_all(states).await;
        !states.iter().any(|state| matches!(state, ClaimState::Has | ClaimState::Fetching))
    }
}
