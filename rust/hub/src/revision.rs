//! Which revision of a model this machine has, and which the cluster has chosen.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::path::Path;

use exo_checkpoint::{ADAPTER_CONFIG, DRAFT_HEAD_FILE};
use exo_types::{ModelCard, ModelId};
use serde::{Deserialize, Serialize};

use crate::download::has_hash;
use crate::manifest::{FileEntry, Manifest, file_size};
use crate::retry::RetryPolicy;
use crate::{Hub, HubError, Result, blocking, gguf};

/// One commit of a model, with its files and their hashes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Manifest")]
pub struct Revision(pub(crate) Manifest);

impl TryFrom<Manifest> for Revision {
    type Error = String;

    fn try_from(manifest: Manifest) -> Result<Self, String> {
        manifest.check()?;
        manifest.revision.as_ref().ok_or("it names no commit")?;
        Ok(Self(manifest))
    }
}

impl Revision {
    pub fn commit(&self) -> &str {
        self.0.revision.as_deref().expect("a revision has a commit")
    }

    /// Whether the two are the same model, as commits that differ only in a README are.
    pub fn is_same(&self, other: &Self) -> bool {
        self.0.is_same(&other.0)
    }

    /// A file that keeps ranks of the two from working together. Templates and settings are read by
    /// one rank, and what a mirror gave no hash for is taken on trust.
    pub fn conflict_with<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        if self.is_same(other) {
            return None;
        }
        let lacked_by = |lister: &'a Self, holder: &'a Self| {
            let is_held = |file: &FileEntry| {
                holder.0.file(&file.name).is_some_and(|own| match (&own.hash, &file.hash) {
                    (Some(ours), Some(theirs)) if discriminant(ours) == discriminant(theirs) => {
                        ours == theirs
                    }
                    _ => own.size == file.size,
                })
            };
            lister.0.files.iter().find(|file| is_computed_with(file) && !is_held(file))
        };
        lacked_by(self, other).or_else(|| lacked_by(other, self)).map(|file| file.name.as_str())
    }

    /// As [`Self::conflict_with`], for a folder with no manifest. It reads all the weights if there
    /// is none.
    pub async fn conflict_in(&self, place: &Path) -> Option<&str> {
        self.first_lacked(place, is_computed_with).await
    }

    pub(crate) async fn is_in(&self, place: &Path) -> bool {
        self.first_lacked(place, |_| true).await.is_none()
    }

    async fn first_lacked(&self, place: &Path, counts: fn(&FileEntry) -> bool) -> Option<&str> {
        let mut files: Vec<&FileEntry> = self.0.files.iter().collect();
        files.sort_by_key(|file| file.size);
        for file in files {
            if counts(file) && !holds(place, file).await {
                return Some(&file.name);
            }
        }
        None
    }

    /// Of the download in this folder. Unset if exo did not download it.
    pub async fn of_folder(dir: &Path) -> Option<Self> {
        let dir = dir.to_owned();
        blocking(move || Manifest::stored(&dir)?.try_into().ok()).await
    }
}

/// Whether every rank's arithmetic depends on it.
fn is_computed_with(file: &FileEntry) -> bool {
    let name = file.name.rsplit('/').next().unwrap_or_default();
    ["config.json", ADAPTER_CONFIG].contains(&name) || file.is_weights() && name != DRAFT_HEAD_FILE
}

/// Whether `place` has exactly this file.
pub(crate) async fn holds(place: &Path, file: &FileEntry) -> bool {
    let Some(path) = gguf::file_of(place, &file.name) else { return false };
    file_size(&path) == Some(file.size) && has_hash(&path, file).await
}

impl Hub {
    /// New downloads of these models take these revisions, rather than a peer's or the newest.
    pub fn set_chosen(&self, revisions: BTreeMap<ModelId, Revision>) {
        let mut chosen = self.0.chosen.lock();
        for model in chosen.keys().chain(revisions.keys()) {
            if chosen.get(model) != revisions.get(model) {
                self.0.remotes.remove(model);
                self.0.described.remove(&(model.clone(), None));
            }
        }
        *chosen = revisions;
    }

    pub(crate) fn chosen(&self, model: &ModelId) -> Option<Revision> {
        self.0.chosen.lock().get(model).cloned()
    }

    /// Of the copy that this machine would load, or is completing. Unset if there is none, or exo
    /// did not download it.
    pub async fn revision_here(&self, model: &ModelId) -> Option<Revision> {
        let (hub, model) = (self.clone(), model.clone());
        Revision::of_folder(&blocking(move || hub.folders().in_use(&model)).await?.dir).await
    }

    /// What a branch, a tag or a commit is on the Hub now, and the model's card there, with its
    /// profile. A revision that cannot run is refused.
    pub async fn look_up_revision(
        &self,
        model: &ModelId,
        name: Option<&str>,
    ) -> Result<(Revision, ModelCard)> {
        let remote = self.remote_at(model, name, RetryPolicy::Interactive).await?;
        if let Some(file) = remote.manifest.files.iter().find(|file| file.hash.is_none()) {
            return Err(HubError::invalid(format!(
                "the server gives no hash for {} of {model}, so exo cannot tell what has changed",
                file.name
            )));
        }
        let card = self.card_at(model, &remote).await?;
        Ok((Revision(remote.manifest), card))
    }
}
