//! Builds another revision of a model beside the one in use, and then swaps their folders.
//!
//! The folder in use is never written to, and the one being built can always be thrown away. So a
//! failure or a crash at any point leaves one whole revision, with the user's files in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use exo_checkpoint::{DRAFT_HEAD_FILE, GGUF_SUFFIX, check_folder};
use exo_types::{DownloadProgress, ModelId};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::carry::{Carried, Carrier, copy};
use super::job::{Job, Plan};
use super::partial::Staging;
use crate::folders::{has_usable_weights, remove_folder};
use crate::manifest::{FileEntry, MANIFEST_FILE, Manifest, names_in, partial_path};
use crate::revision::holds;
use crate::vetting::refusal;
use crate::{Folders, Hub, HubError, Located, Need, Result, Revision, blocking, gguf};

/// Folders of a root. Each has the models under the names that they have in the root itself, which
/// is what makes their manifests valid.
const STAGED: &str = ".exo-upgrade";
const REPLACED: &str = ".exo-replaced";
/// Holds the folder in use between the two steps of a swap, apart from those that may be deleted.
const PARKED: &str = ".exo-parked";

/// A revision that is ready to take the place of the one in use. Peers can copy from it meanwhile.
pub struct Staged {
    hub: Hub,
    model: ModelId,
    revision: Revision,
    /// Where the model is, or will be if the copy in use is another program's.
    home: PathBuf,
    carrier: Carrier,
    _job: Arc<Job>,
}

impl Hub {
    /// Readies `revision` on this machine. Unset if there is no copy, or it is that revision
    /// already. Dropping the future keeps what has arrived for the next call. Calls for one model
    /// must not overlap.
    pub async fn stage(&self, model: &ModelId, revision: &Revision) -> Result<Option<Staged>> {
        let job = Arc::<Job>::default();
        self.0.upgrades.lock().retain(|_, job| job.strong_count() > 0);
        self.0.upgrades.lock().insert(model.clone(), Arc::downgrade(&job));
        // From now on, peers that have no Hub wait for this node.
        let session = self.session_of(job.clone(), model, &Need::All);
        let manifest = &revision.0;

        let (hub, id) = (self.clone(), model.clone());
        let (in_use, is_whole) =
            blocking(move || (hub.folders().in_use(&id), hub.folders().find(&id).is_some())).await;
        let Some(in_use) = in_use else { return Ok(None) };
        let is_current = match Manifest::stored(&in_use.dir) {
            Some(own) => own.is_same(manifest),
            None => revision.is_in(&in_use.dir).await,
        };
        if is_current {
            relabel(model, &in_use, manifest).await?;
            return Ok(None);
        }
        let (hub, id, wanted) = (self.clone(), model.clone(), manifest.clone());
        let home = blocking(move || hub.folders().begin_upgrade(&id, in_use, &wanted)).await?;
        let dir = beside(&home, STAGED);
        store_manifest(model, &dir, manifest).await?;
        let plan = Plan { dir: dir.clone(), manifest: manifest.clone() };
        let plan = job.plan.get_or_init(|| std::future::ready(plan)).await;
        job.track(plan);

        let mut carrier = Carrier::new(home.clone(), dir.clone(), manifest.clone());
        carrier.carry().await?;
        carrier.discard_strays().await?;
        // A node that has only a share, or a paused download, gets no more than it had.
        let is_needed = |file: &&FileEntry| {
            is_whole || !manifest.is_own_weights(file) || home.join(&file.name).exists()
        };
        let needed: Vec<&FileEntry> = manifest.files.iter().filter(is_needed).collect();
        session.check_room(plan, &needed)?;
        self.copy_from_read_only(model, &dir, &needed).await?;
        job.track(plan);
        session.obtain_all(plan, needed).await?;
        if is_whole {
            let checked = blocking(move || check_folder(&dir, |_| false)).await;
            checked.map_err(|error| refusal(model, &error.to_string()))?;
        }
        let (hub, model, revision) = (self.clone(), model.clone(), revision.clone());
        Ok(Some(Staged { hub, model, revision, home, carrier, _job: job }))
    }

    /// Of the whole new revision, from [`Self::stage`] until the switch.
    pub fn upgrade_progress(&self, model: &ModelId) -> Option<DownloadProgress> {
        Some(self.upgrade_job(model)?.progress())
    }

    pub(crate) fn upgrade_job(&self, model: &ModelId) -> Option<Arc<Job>> {
        self.0.upgrades.lock().get(model).and_then(Weak::upgrade)
    }

    /// A link would let an edit of exo's copy change the other program's.
    async fn copy_from_read_only(
        &self,
        model: &ModelId,
        dir: &Path,
        files: &[&FileEntry],
    ) -> Result<()> {
        let (hub, id) = (self.clone(), model.clone());
        let mut donors = blocking(move || hub.folders().existing(&id)).await;
        donors.retain(|folder| folder.read_only);
        for donor in &donors {
            for file in files {
                if !file.is_in(dir)
                    && holds(&donor.dir, file).await
                    && let Some(from) = gguf::file_of(&donor.dir, &file.name)
                {
                    let to = dir.join(&file.name);
                    blocking(move || copy(&from, &to).map_err(HubError::disk(&to))).await?;
                }
            }
        }
        Ok(())
    }
}

impl Staged {
    pub fn revision(&self) -> &Revision {
        &self.revision
    }

    /// The user's files that the new revision displaces, by the paths that they will have.
    pub fn set_aside(&self) -> Vec<PathBuf> {
        self.carrier.set_aside().map(|name| self.home.join(name)).collect()
    }

    /// Whether a token's id means in the new revision what it did in the old one.
    pub fn keeps_vocabulary(&self) -> bool {
        let mut files = self.revision.0.files.iter();
        files.all(|file| !has_vocabulary(&file.name) || self.carrier.keeps(&file.name))
    }

    /// Puts the new revision in use. The old files stay until [`Folders::end_upgrade`].
    pub async fn switch(mut self) -> Result<()> {
        let (root, name) = (self.home.with_file_name(STAGED), self.model.folder_name());
        // Another node may share the folder, and a second swap would undo the first.
        let is_done =
            || Manifest::stored(&self.home).is_some_and(|it| it.is_same(&self.revision.0));
        let lock = Staging::lock(&root, &name, is_done, drop).await?;
        let staged = root.join(&name);
        if lock.is_some() {
            if Manifest::stored(&staged).as_ref() != Some(&self.revision.0) {
                return Err(HubError::unavailable(format!("{} is gone", staged.display())));
            }
            // The user may have edited a file while the others were fetched.
            if self.carrier.carry().await? == Carried::Retracted {
                let home = self.home.display();
                return Err(HubError::unavailable(format!("{home} changed during the upgrade")));
            }
        }
        for path in self.set_aside() {
            tracing::warn!("the upgrade of {} keeps your file as {}", self.model, path.display());
        }
        blocking(move || {
            let downloads = self.hub.join_job(&self.model);
            downloads.supersede();
            let swapped = if lock.is_some() { swap(&staged, &self.home) } else { Ok(()) };
            self.hub.0.jobs.lock().remove(&self.model);
            if lock.is_some() {
                // If it stays, it is empty and unlocked.
                let _ = fs::remove_file(partial_path(&root, &name));
            }
            swapped.map_err(HubError::disk(&self.home))
        })
        .await
    }
}

impl Folders {
    /// Deletes the revision that was replaced, and any that was being built. Blocks.
    pub fn end_upgrade(&self, model: &ModelId) -> Result<()> {
        self.upgrade_folders(model).try_for_each(|dir| remove_folder(&dir))
    }

    /// Finishes or undoes any swap that a crash interrupted. Blocks.
    pub fn recover_upgrades(&self) {
        for root in self.writable_roots() {
            for name in names_in(&root.join(PARKED)) {
                let home = root.join(&name);
                let parked = beside(&home, PARKED);
                if let Err(error) = unpark(&home) {
                    let parked = parked.display();
                    tracing::warn!(
                        "an interrupted upgrade has left your files in {parked}: {error}"
                    );
                }
            }
            for name in names_in(&root.join(REPLACED)) {
                if let Err(error) = remove_folder(&root.join(REPLACED).join(name)) {
                    tracing::warn!("cannot tidy up after an upgrade: {error}");
                }
            }
        }
    }

    /// Those that exist.
    pub(crate) fn upgrade_folders(&self, model: &ModelId) -> impl Iterator<Item = PathBuf> {
        let name = model.folder_name();
        let places =
            self.writable_roots().flat_map(|root| [STAGED, REPLACED].map(|it| root.join(it)));
        places.map(move |place| place.join(&name)).filter(|dir| dir.is_dir())
    }

    /// Where the new revision will be, unless the copy in use rules an upgrade out. Blocks.
    fn begin_upgrade(&self, model: &ModelId, in_use: Located, new: &Manifest) -> Result<PathBuf> {
        let refuse = |problem: &str| {
            Err(HubError::invalid(format!("its copy, {}, {problem}", in_use.dir.display())))
        };
        let home = match in_use.read_only {
            true if self.outranks_downloads(model, &in_use.dir) => {
                return refuse("is another revision, and exo only reads it; remove it there");
            }
            true => self.destination(model, new)?,
            false => in_use.dir.clone(),
        };
        if home.is_symlink() {
            return refuse("is a link to a folder of yours, which exo does not change");
        }
        if is_converted(&home) {
            return refuse("has weights that you converted; rename that folder, or delete it");
        }
        let staged = beside(&home, STAGED);
        if Manifest::stored(&staged).is_some_and(|begun| begun != *new) {
            remove_folder(&staged)?;
        }
        Ok(home)
    }
}

/// Its config then describes weights that no revision has.
fn is_converted(dir: &Path) -> bool {
    let is_replaced = |file: &FileEntry| {
        let is_optional = file.name == DRAFT_HEAD_FILE || file.name.contains('/');
        file.is_weights() && !is_optional && !file.is_in(dir)
    };
    Manifest::stored(dir).is_some_and(|it| it.files.iter().any(is_replaced))
        && has_usable_weights(dir)
}

fn has_vocabulary(name: &str) -> bool {
    ["tokenizer.json", "tekken.json", "vocab.json", "vocab.txt"].contains(&name)
        || [".model", ".tiktoken", GGUF_SUFFIX].iter().any(|suffix| name.ends_with(suffix))
}

fn beside(home: &Path, place: &str) -> PathBuf {
    home.with_file_name(place).join(home.file_name().expect("a model's folder has a name"))
}

/// Notes the commit in a folder that has its files already.
async fn relabel(model: &ModelId, folder: &Located, manifest: &Manifest) -> Result<()> {
    let has_commit =
        Manifest::stored(&folder.dir).is_some_and(|it| it.revision == manifest.revision);
    if has_commit || folder.read_only || folder.dir.is_symlink() {
        return Ok(());
    }
    store_manifest(model, &folder.dir, manifest).await
}

async fn store_manifest(model: &ModelId, dir: &Path, manifest: &Manifest) -> Result<()> {
    let is_stored = || Manifest::stored(dir).as_ref() == Some(manifest);
    match Staging::lock(dir, MANIFEST_FILE, is_stored, drop).await? {
        Some(staging) => staging.put(manifest.to_stored(model)).await,
        None => Ok(()),
    }
}

/// In one step where the file system can. Elsewhere, as on NFS and exFAT, it takes two, and
/// [`Folders::recover_upgrades`] mends a crash between them.
fn swap(staged: &Path, home: &Path) -> std::io::Result<()> {
    // Not every file system can sync a folder.
    let _ = fs::File::open(staged).and_then(|folder| exo_host::disk::sync(&folder));
    if !home.exists() {
        return fs::rename(staged, home);
    }
    let replaced = beside(home, REPLACED);
    fs::create_dir_all(home.with_file_name(REPLACED))?;
    if replaced.exists() {
        fs::remove_dir_all(&replaced)?;
    }
    if renameat_with(CWD, staged, CWD, home, RenameFlags::EXCHANGE).is_ok() {
        // The switch is made either way; there, a restart knows to delete the old files.
        let _ = fs::rename(staged, &replaced);
        return Ok(());
    }
    fs::create_dir_all(home.with_file_name(PARKED))?;
    fs::rename(home, beside(home, PARKED))?;
    let swapped = fs::rename(staged, home);
    // If it fails, a restart tries again.
    let _ = unpark(home);
    swapped
}

/// Puts a parked folder with the replaced ones if its swap was finished, and otherwise back, or
/// beside a new download that has taken its name.
fn unpark(home: &Path) -> std::io::Result<()> {
    let mut place = home.to_owned();
    if home.exists() && !beside(home, STAGED).exists() {
        fs::create_dir_all(home.with_file_name(REPLACED))?;
        place = beside(home, REPLACED);
    }
    while place.exists() {
        place.add_extension("old");
    }
    fs::rename(beside(home, PARKED), place)
}
