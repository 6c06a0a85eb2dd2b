//! A download that a user asks for, which also replaces the damaged files of an earlier one.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use exo_checkpoint::WeightFiles;
use exo_types::{ModelCard, ModelId};
use futures::{StreamExt, stream};

use super::PARALLEL_FILES;
use super::damage::{Condition, Damage, condition, is_template, unreadable};
use super::partial::{Staging, set_aside};
use crate::folders::has_usable_weights;
use crate::manifest::{FileEntry, Manifest, is_support_name, model_files_in};
use crate::retry::RetryPolicy;
use crate::{ErrorKind, Hub, HubError, Located, Need, Result, blocking};

/// What [`Hub::pull`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulled {
    /// The model was here and whole.
    Unchanged,
    Fetched,
}

struct DamagedFile {
    name: String,
    damage: Damage,
}

/// What is wrong with a folder.
#[derive(Default)]
struct Faults {
    damaged: Vec<DamagedFile>,
    /// Files of its manifest that it should have.
    absent: Vec<String>,
    /// The folder has no manifest.
    is_of_copied_folder: bool,
}

impl Faults {
    /// Names the first damaged file in the error that kept it from being replaced.
    fn explain(&self, dir: &Path, error: HubError) -> HubError {
        let Some(DamagedFile { name, damage }) = self.damaged.first() else { return error };
        let fault = damage.describe(&dir.join(name));
        HubError::new(error.kind(), format!("{fault}. It was not repaired: {error}"))
    }
}

impl Hub {
    /// As [`Self::card`], but asks peers and the Hub if the folder is too damaged to give one.
    pub async fn card_to_pull(&self, name: &str, custom: &[ModelCard]) -> Result<ModelCard> {
        let error = match self.card(name, custom).await {
            Err(error) if error.kind() == ErrorKind::Invalid => error,
            known => return known,
        };
        let model = self.identify(name, &self.all_cards(custom))?;
        let Some(dir) = self.folders().with_all_weights(&model) else { return Err(error) };
        let failure = match self.describe_remote(&model).await {
            Ok(card) => return Ok(card),
            Err(failure) => failure,
        };
        let faults = find_unreadable(dir.clone()).await;
        Err(if faults.damaged.is_empty() { error } else { faults.explain(&dir, failure) })
    }

    /// As [`Self::download`], but first reads every file that is here, adding to `checked_bytes` as
    /// it goes, and fetches the damaged ones again.
    pub async fn pull(
        &self,
        model: &ModelId,
        need: &Need,
        checked_bytes: &AtomicU64,
    ) -> Result<Pulled> {
        let (hub, id, wanted) = (self.clone(), model.clone(), need.clone());
        let (complete, begun) =
            blocking(move || (hub.folders().find_for(&id, &wanted), hub.folders().begun(&id)))
                .await;
        let mut pulled = if complete.is_some() { Pulled::Unchanged } else { Pulled::Fetched };
        if let Some(folder) = complete.or(begun.map(|(folder, _)| folder)) {
            let faults = match Manifest::stored(&folder.dir) {
                Some(manifest) => self.compare(model, &folder.dir, &manifest, checked_bytes).await,
                None => find_unreadable(folder.dir.clone()).await,
            };
            if !faults.damaged.is_empty() || (!faults.absent.is_empty() && !folder.read_only) {
                self.repair(model, &folder, &faults).await?;
                pulled = Pulled::Fetched;
            }
        }
        self.download(model, need).await?;
        Ok(pulled)
    }

    async fn compare(
        &self,
        model: &ModelId,
        dir: &Path,
        manifest: &Manifest,
        checked_bytes: &AtomicU64,
    ) -> Faults {
        let check = async |file: &FileEntry| {
            let mut condition = condition(dir, file).await;
            if condition == Condition::Edited && self.is_cut(model, dir, manifest, file).await {
                condition = Condition::Damaged(Damage::WrongContents);
            }
            checked_bytes.fetch_add(file.size, Ordering::Relaxed);
            condition
        };
        let checks: Vec<_> = manifest.files.iter().map(check).collect();
        let conditions: Vec<_> = stream::iter(checks).buffered(PARALLEL_FILES).collect().await;

        let lacks_weights = manifest.files.iter().any(|file| file.is_weights() && !file.is_in(dir));
        let folder = dir.to_owned();
        let is_converted = lacks_weights && blocking(move || has_usable_weights(&folder)).await;

        let mut faults = Faults::default();
        for (file, condition) in manifest.files.iter().zip(conditions) {
            let name = file.name.clone();
            match condition {
                Condition::Intact | Condition::Edited => {}
                // A conversion may drop or rewrite any file.
                Condition::Absent | Condition::Damaged(Damage::WrongContents) if is_converted => {}
                // A download fetches absent weights, but takes a folder without some small file
                // for complete.
                Condition::Absent if file.is_weights() => {}
                Condition::Absent => faults.absent.push(name),
                Condition::Damaged(damage) => faults.damaged.push(DamagedFile { name, damage }),
            }
        }
        faults
    }

    /// Whether a template is only the start of the Hub's. Nothing else tells it from an edited one,
    /// so without the Hub it counts as that.
    async fn is_cut(
        &self,
        model: &ModelId,
        dir: &Path,
        manifest: &Manifest,
        file: &FileEntry,
    ) -> bool {
        let Some(revision) = manifest.revision.as_deref().filter(|_| is_template(&file.name))
        else {
            return false;
        };
        let Ok(ours) = tokio::fs::read(dir.join(&file.name)).await else { return false };
        if ours.len() as u64 >= file.size {
            return false;
        }
        let Ok(client) = self.client(&format!("check {model}")).await else { return false };
        let theirs = client.read(model, revision, file, 0..file.size, RetryPolicy::Interactive);
        theirs.await.is_ok_and(|theirs| theirs.starts_with(&ours))
    }

    async fn repair(&self, model: &ModelId, folder: &Located, faults: &Faults) -> Result<()> {
        let outcome = if folder.read_only {
            Err(HubError::invalid("exo only reads that folder; remove it, and pull again"))
        } else {
            self.replace(model, &folder.dir, faults).await
        };
        outcome.map_err(|error| faults.explain(&folder.dir, error))
    }

    async fn replace(&self, model: &ModelId, dir: &Path, faults: &Faults) -> Result<()> {
        let session = self.session(model, &Need::All);
        // First, so that a folder which neither the Hub nor a peer knows stays as it is.
        let plan = session.plan().await?;
        let mut wanted = Vec::new();
        let mut worthless = Vec::new();
        for DamagedFile { name, damage } in &faults.damaged {
            let Some(file) = plan.manifest.file(name) else { continue };
            // Pinning the revision, or another process, may have replaced it meanwhile.
            if condition(dir, file).await == Condition::Intact {
                continue;
            }
            let aside = withdraw(dir, name).await?;
            // A small file may be an edit with a mistake in it.
            if file.is_weights() && matches!(damage, Damage::Unreadable(_)) {
                worthless.extend(aside);
            }
            wanted.push(file);
        }
        wanted.extend(faults.absent.iter().filter_map(|name| plan.manifest.file(name)));
        // Pinning the revision of a copied folder sets its other strange files aside too.
        if faults.is_of_copied_folder {
            wanted = plan.manifest.files.iter().collect();
        }
        session.job.track(plan);
        session.obtain_all(plan, wanted).await?;
        worthless
            .iter()
            .try_for_each(|path| std::fs::remove_file(path).map_err(HubError::disk(path)))
    }
}

/// Of the weights, only those that the loader would read count.
async fn find_unreadable(dir: PathBuf) -> Faults {
    let damaged = blocking(move || {
        let check =
            |name: String| Some(DamagedFile { damage: unreadable(&dir.join(&name))?, name });
        let weights = WeightFiles::in_folder(&dir).unwrap_or_default().files;
        let is_read = |name: &String| is_support_name(name) || weights.contains(name);
        model_files_in(&dir).filter(is_read).filter_map(check).collect()
    });
    Faults { damaged: damaged.await, absent: Vec::new(), is_of_copied_folder: true }
}

/// Sets a file aside if it is still there, and says where. The `.partial` file that takes its
/// place keeps the folder from passing for complete.
async fn withdraw(dir: &Path, name: &str) -> Result<Option<PathBuf>> {
    let _staging = Staging::lock(dir, name, || false, drop).await?;
    let path = dir.join(name);
    path.exists().then(|| set_aside(&path)).transpose()
}
