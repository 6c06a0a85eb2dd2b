//! A download that a user asks for, which also replaces the damaged files of an earlier one.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use exo_checkpoint::diffusion::is_pipeline_folder;
use exo_checkpoint::{INDEX_FILE, OPTIONAL_FILES, TokenizerFormat, WeightFiles};
use exo_types::{ModelCard, ModelId};
use futures::{StreamExt, stream};

use super::PARALLEL_FILES;
use super::damage::{Condition, Damage, condition, is_template, unreadable};
use crate::folders::has_usable_weights;
use crate::manifest::{FileEntry, Manifest, partial_path};
use crate::retry::RetryPolicy;
use crate::{ErrorKind, Hub, HubError, Located, Need, Result, blocking, gguf, pipelines};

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
        let fault = damage.describe(&gguf::file_of(dir, name).unwrap_or_else(|| dir.to_owned()));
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
        // From now on the download shows as running.
        let _job = self.join_job(model);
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
                // The download that follows fetches what an incomplete folder lacks.
                Condition::Absent if lacks_weights => {}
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

    /// A damaged file stays until its replacement is whole, so a failure changes nothing.
    async fn replace(&self, model: &ModelId, dir: &Path, faults: &Faults) -> Result<()> {
        let mut session = self.session(model, &Need::All);
        let manifest = session.plan().await?.manifest.clone();
        for DamagedFile { name, .. } in &faults.damaged {
            // Pinning the revision, or another process, may have replaced it meanwhile.
            if let Some(file) = manifest.file(name)
                && condition(dir, file).await != Condition::Intact
            {
                session.damaged.insert(name.clone());
            }
        }
        // Pinning the revision of a copied folder has set aside every file that differs.
        let is_wanted = |file: &&FileEntry| {
            faults.is_of_copied_folder
                || session.damaged.contains(&file.name)
                || faults.absent.contains(&file.name)
        };
        let wanted = manifest.files.iter().filter(is_wanted).collect();
        let partials = faults.absent.iter().map(|name| partial_path(dir, name));
        let _unfinished = RemoveOnDrop(partials.collect());
        session.obtain_all(session.plan().await?, wanted).await
    }
}

/// An unfinished small file would make a folder that works without it count as incomplete.
struct RemoveOnDrop(Vec<PathBuf>);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        for path in &self.0 {
            // A finished file has left none.
            let _ = std::fs::remove_file(path);
        }
    }
}

/// For a folder with no manifest. Only files that the loader would read count.
async fn find_unreadable(dir: PathBuf) -> Faults {
    let damaged = blocking(move || {
        let weights = WeightFiles::in_folder(&dir).unwrap_or_default().files;
        let tokenizer = TokenizerFormat::in_folder(&dir).map_or(&[][..], TokenizerFormat::files);
        let small = ["config.json", INDEX_FILE].iter().chain(tokenizer).chain(&OPTIONAL_FILES);
        let mut names = gguf::shard_names(&dir);
        if is_pipeline_folder(&dir) {
            names = pipelines::files_in(&dir).into_iter().collect();
        } else if names.is_empty() {
            names.extend(small.map(|name| name.to_string()).chain(weights));
        }
        let damage = |name: &str| unreadable(&gguf::file_of(&dir, name)?);
        let check = |name: String| Some(DamagedFile { damage: damage(&name)?, name });
        names.into_iter().filter_map(check).collect()
    });
    Faults { damaged: damaged.await, absent: Vec::new(), is_of_copied_folder: true }
}
