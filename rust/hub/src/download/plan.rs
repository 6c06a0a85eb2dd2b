//! Pins a model's revision and chooses its folder.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use exo_checkpoint::diffusion::is_pipeline;
use exo_checkpoint::{ADAPTER_CONFIG, EMBEDDING_FILES, HeaderEntry, INDEX_FILE};
use exo_types::{ModelCard, ModelId};

use super::Session;
use super::damage::has_hash;
use super::job::{Claim, Plan};
use super::partial::{Staging, set_aside};
use super::source::{PeerFailures, Source};
use crate::client::{Client, Listing};
use crate::manifest::{FileEntry, MANIFEST_FILE, Manifest, file_size};
use crate::retry::RetryPolicy;
use crate::{Hub, HubError, Result, Revision, gguf};

/// A model's revision on the Hub, as it was a moment ago.
pub(crate) struct Remote {
    pub revision: String,
    pub manifest: Manifest,
    /// Of the configs, the index and an embedding model's settings, those that there are.
    pub documents: BTreeMap<String, Vec<u8>>,
    /// Set for a GGUF model, whose headers have been checked already.
    pub gguf_tensors: Option<Vec<HeaderEntry>>,
    /// Likewise for an image model.
    pub image_card: Option<ModelCard>,
}

impl Hub {
    pub(crate) async fn remote(&self, model: &ModelId, policy: RetryPolicy) -> Result<Arc<Remote>> {
        if let Some(remote) = self.0.remotes.get(model) {
            return Ok(remote);
        }
        let chosen = self.chosen(model);
        let remote = self.remote_at(model, chosen.as_ref().map(Revision::commit), policy).await?;
        let remote = Arc::new(remote);
        self.0.remotes.insert(model.clone(), remote.clone());
        Ok(remote)
    }

    pub(crate) async fn remote_at(
        &self,
        model: &ModelId,
        revision: Option<&str>,
        policy: RetryPolicy,
    ) -> Result<Remote> {
        let client = self.client(&format!("look {model} up")).await?;
        let Listing { commit, files } = client.list_at(model, revision, policy).await?;
        if is_pipeline(files.iter().map(|file| file.name.as_str())) {
            self.remote_pipeline(model, commit, files, policy).await
        } else {
            Remote::read(client, model, commit, files, policy).await
        }
    }
}

impl Remote {
    async fn read(
        client: &Client,
        model: &ModelId,
        revision: String,
        listing: Vec<FileEntry>,
        policy: RetryPolicy,
    ) -> Result<Self> {
        let mut documents = BTreeMap::new();
        for name in ["config.json", INDEX_FILE, ADAPTER_CONFIG].into_iter().chain(EMBEDDING_FILES) {
            if let Some(file) = listing.iter().find(|file| file.name == name) {
                let text = client.read(model, &revision, file, 0..file.size, policy).await?;
                documents.insert(name.to_owned(), text);
            }
        }
        let manifest = Manifest::select(
            Some(revision.clone()),
            listing,
            documents.get(INDEX_FILE).map(Vec::as_slice),
        )
        .map_err(|reason| HubError::invalid(format!("cannot use {model}: {reason}")))?;
        let mut gguf_tensors = None;
        if manifest.is_gguf() {
            let layout = gguf::remote_layout(client, model, &revision, &manifest, policy).await?;
            // It describes the download until that is whole.
            documents.insert("config.json".into(), layout.config.to_string().into_bytes());
            gguf_tensors = Some(layout.tensors().cloned().collect());
        }
        Ok(Self { revision, manifest, documents, gguf_tensors, image_card: None })
    }
}

impl Session<'_> {
    /// Keeps the revision of a download that has begun here, else takes the one that the cluster
    /// has chosen, else a peer's, else the Hub's.
    pub(super) async fn plan(&self) -> Result<&Plan> {
        // It outlives the pinning, so that a peer finds either the claim or the plan.
        let mut claim: Option<Claim> = None;
        let pin = async {
            if let Some((_, manifest)) = self.hub.folders().begun(self.model) {
                return self.settle(manifest, &BTreeMap::new()).await;
            }
            if let Some(chosen) = self.hub.chosen(self.model) {
                return self.settle(chosen.0, &BTreeMap::new()).await;
            }
            let mut failures = PeerFailures::default();
            loop {
                match self.source(None, &failures).await? {
                    Source::Peer(peer) => match peer.manifest(self.model).await {
                        Ok(manifest) => return self.settle(manifest, &BTreeMap::new()).await,
                        Err(_) => failures.add(&peer),
                    },
                    Source::Hub(won) => {
                        match self.hub.remote(self.model, RetryPolicy::Download).await {
                            Ok(remote) => {
                                claim = Some(won);
                                self.hub.0.remotes.remove(self.model);
                                return self
                                    .settle(remote.manifest.clone(), &remote.documents)
                                    .await;
                            }
                            Err(error) => self.give_up_on_hub(error),
                        }
                    }
                }
            }
        };
        let plan = self.job.plan.get_or_try_init(|| pin).await?;
        if plan.manifest.revision.is_none() {
            self.give_up_on_hub(HubError::unavailable(format!(
                "the peer that had {} no longer offers it",
                self.model
            )));
        }
        Ok(plan)
    }

    /// Stores the manifest, unless another process that shares the folder was first, and with it
    /// the `documents` that have been fetched already.
    async fn settle(
        &self,
        mut manifest: Manifest,
        documents: &BTreeMap<String, Vec<u8>>,
    ) -> Result<Plan> {
        let dir = self.hub.folders().destination(self.model, &manifest)?;
        // Storing a peer's hand-made list would keep the Hub from finishing what that peer cannot.
        if manifest.revision.is_some()
            && let Some(staging) =
                Staging::lock(&dir, MANIFEST_FILE, || Manifest::stored(&dir).is_some(), drop)
                    .await?
        {
            for file in &manifest.files {
                set_aside_if_foreign(&dir, file).await?;
            }
            for (name, contents) in documents {
                if let Some(staging) =
                    Staging::lock(&dir, name, || dir.join(name).exists(), drop).await?
                {
                    staging.put(contents.clone()).await?;
                }
            }
            staging.put(manifest.to_stored(self.model)).await?;
        }
        manifest = Manifest::stored(&dir).unwrap_or(manifest);
        let plan = Plan { dir, manifest };
        self.job.track(&plan);
        Ok(plan)
    }
}

/// Files that were there before the revision was pinned may be of another one.
async fn set_aside_if_foreign(dir: &Path, file: &FileEntry) -> Result<()> {
    let path = dir.join(&file.name);
    if !file.is_in(dir) {
        return Ok(());
    }
    if file_size(&path) == Some(file.size) && has_hash(&path, file).await {
        return Ok(());
    }
    set_aside(&path)
}
