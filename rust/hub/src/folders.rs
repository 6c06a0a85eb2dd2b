//! Where models live: exo's roots, and the Hugging Face cache.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use exo_checkpoint::diffusion::is_pipeline_folder;
use exo_checkpoint::{
    Checkpoint, DRAFT_HEAD_FILE, TokenizerFormat, WeightFiles, adapter_file_in, is_adapter_folder,
};
use exo_types::ModelId;

use crate::manifest::{Manifest, file_size, is_support_name, is_weights_name, names_in};
use crate::{ErrorKind, HubError, Need, Result, gguf, layouts, pipelines};

/// Stands for a tokenizer in any format.
const TOKENIZER: &str = "tokenizer.json";

/// The roots in which a model `OWNER/NAME` is the folder `OWNER--NAME`. Folders in other programs'
/// layouts are found there too, and only ever read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folders {
    default_root: PathBuf,
    writable: Vec<PathBuf>,
    read_only: Vec<PathBuf>,
    hf_cache: PathBuf,
    links_root: PathBuf,
}

/// A model's folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Located {
    /// For one of several GGUF models in a folder, one of its files. That is always read-only.
    pub dir: PathBuf,
    pub read_only: bool,
}

/// What this machine holds of a model, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub folder: Located,
    pub complete: bool,
    pub downloaded: u64,
    /// 0 when unknown.
    pub total: u64,
}

impl Folders {
    /// A root that is listed as read-only is never written, whatever other list has it.
    pub fn new(
        default_root: PathBuf,
        more: Vec<PathBuf>,
        read_only: Vec<PathBuf>,
        hf_cache: PathBuf,
        links_root: PathBuf,
    ) -> Self {
        let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
        let mut seen: BTreeSet<PathBuf> = read_only.iter().map(real).collect();
        let roots = std::iter::once(default_root.clone()).chain(more);
        Self {
            writable: roots.filter(|root| seen.insert(real(root))).collect(),
            default_root,
            read_only,
            hf_cache,
            links_root,
        }
    }

    /// It may not exist yet.
    pub fn default_root(&self) -> &Path {
        &self.default_root
    }

    pub(crate) fn links_root(&self) -> &Path {
        &self.links_root
    }

    /// The first folder that holds the whole model.
    pub fn find(&self, model: &ModelId) -> Option<Located> {
        self.find_for(model, &Need::All)
    }

    /// The first folder that holds what is needed.
    pub fn find_for(&self, model: &ModelId, need: &Need) -> Option<Located> {
        self.existing(model).into_iter().find(|folder| missing_files(&folder.dir, need).is_empty())
    }

    /// The whole model, or else a download of it that has begun.
    pub fn holding(&self, model: &ModelId) -> Option<Holding> {
        if let Some(folder) = self.find(model) {
            let total =
                Manifest::of_folder(&folder.dir).map_or(0, |manifest| manifest.total_bytes());
            return Some(Holding { folder, complete: true, downloaded: total, total });
        }
        if let Some((folder, manifest)) = self.begun(model) {
            let downloaded = manifest.files.iter().map(|file| file.bytes_in(&folder.dir)).sum();
            return Some(Holding {
                folder,
                complete: false,
                downloaded,
                total: manifest.total_bytes(),
            });
        }
        let folder = self.existing(model).into_iter().find(|folder| !folder.read_only)?;
        let downloaded = paths_in(&folder.dir).iter().filter_map(|path| file_size(path)).sum();
        Some(Holding { folder, complete: false, downloaded, total: 0 })
    }

    /// Every model that has a folder, complete or not.
    pub fn models(&self) -> BTreeSet<ModelId> {
        let entries =
            self.roots().flat_map(layouts::in_root).chain(layouts::in_cache(&self.hf_cache));
        let linked =
            self.linked_models().filter(|it| self.linked(it).is_some_and(|to| to.exists()));
        let models: BTreeSet<_> =
            entries.filter_map(|(_, model)| model.ok()).chain(linked).collect();
        models.into_iter().flat_map(|model| self.with_tags(model)).collect()
    }

    /// The ids that it takes to name everything in the model's folders.
    fn with_tags(&self, model: ModelId) -> Vec<ModelId> {
        let folders = self.existing(&model);
        let tagged: Vec<_> =
            folders.iter().map(|it| gguf::tagged_models(&it.dir, &model)).collect();
        let is_named = tagged.is_empty() || tagged.iter().any(Vec::is_empty);
        tagged.into_iter().flatten().chain(is_named.then_some(model)).collect()
    }

    /// In search order, without the Hugging Face cache.
    pub fn roots(&self) -> impl Iterator<Item = &Path> {
        self.read_only.iter().chain(&self.writable).map(PathBuf::as_path)
    }

    /// Changes when a file or a model's folder appears or goes.
    pub(crate) fn stamp(&self) -> Vec<(PathBuf, Option<SystemTime>)> {
        let folders = self.models().into_iter().flat_map(|model| self.existing(&model));
        folders.map(|Located { dir, .. }| (dir.clone(), last_change(&dir))).collect()
    }

    /// Removes the model from every writable root, and its link. Fails if there is nothing else
    /// than a read-only copy.
    pub fn delete(&self, model: &ModelId) -> Result<()> {
        let had_link = self.unlink(model)?;
        let (kept, mut doomed): (Vec<_>, Vec<_>) =
            self.existing(model).into_iter().partition(|folder| folder.read_only);
        doomed.extend(self.upgrade_folders(model).map(|dir| Located { dir, read_only: false }));
        if let (Some(folder), [], false) = (kept.first(), &doomed[..], had_link) {
            let dir = folder.dir.display();
            return Err(HubError::invalid(format!(
                "{model} is in {dir}, which exo only reads; remove it there"
            )));
        }
        doomed.iter().try_for_each(|folder| remove_folder(&folder.dir))
    }

    /// The copy that a load would take, or that a download is completing.
    pub(crate) fn in_use(&self, model: &ModelId) -> Option<Located> {
        self.existing(model).into_iter().find(|Located { dir, read_only }| {
            (!read_only && Manifest::stored(dir).is_some())
                || missing_files(dir, &Need::All).is_empty()
        })
    }

    /// Whether this copy would be loaded even if there were a downloaded one.
    pub(crate) fn outranks_downloads(&self, model: &ModelId, dir: &Path) -> bool {
        self.linked(model).is_some_and(|target| target == dir)
            || self.read_only.iter().any(|root| root.join(model.folder_name()) == dir)
    }

    pub(crate) fn writable_roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.writable.iter()
    }

    /// The model's folders in search order, whatever they hold.
    pub(crate) fn existing(&self, model: &ModelId) -> Vec<Located> {
        let own = |root: &PathBuf| layouts::own_folder(root, model);
        let linked = self.linked(model).filter(|target| target.exists()).into_iter();
        let read_only = linked.chain(self.read_only.iter().filter_map(own)).map(|dir| (dir, true));
        let writable = self.writable.iter().filter_map(own).map(|dir| (dir, false));
        let others: Vec<PathBuf> = if let Some(tag) = model.tag() {
            let shared = self.existing(&model.without_tag());
            shared.iter().filter_map(|folder| gguf::tagged_file(&folder.dir, tag)).collect()
        } else {
            let foreign = self.roots().flat_map(|root| layouts::foreign_folders(root, model));
            layouts::snapshots(&self.hf_cache, model).into_iter().chain(foreign).collect()
        };
        let folders = read_only.chain(writable).chain(others.into_iter().map(|dir| (dir, true)));
        folders.map(|(dir, read_only)| Located { dir, read_only }).collect()
    }

    /// A folder that can describe the model, though it may lack a tokenizer.
    pub(crate) fn with_all_weights(&self, model: &ModelId) -> Option<PathBuf> {
        let essential = |name: &String| {
            name == "config.json" || is_weights_name(name) || pipelines::is_small_file(name)
        };
        let mut dirs = self.existing(model).into_iter().map(|folder| folder.dir);
        dirs.find(|dir| !missing_files(dir, &Need::All).iter().any(essential))
    }

    /// The first writable folder in which a download has pinned its revision.
    pub(crate) fn begun(&self, model: &ModelId) -> Option<(Located, Manifest)> {
        let mut writable = self.existing(model).into_iter().filter(|folder| !folder.read_only);
        writable.find_map(|folder| Manifest::stored(&folder.dir).map(|manifest| (folder, manifest)))
    }

    /// Of the roots that a download may go to, the first with the most room.
    pub fn roomiest_root(&self) -> &Path {
        let roomiest = self.download_roots().min_by_key(|root| Reverse(free_bytes(root)));
        roomiest.unwrap_or(&self.default_root)
    }

    fn download_roots(&self) -> impl Iterator<Item = &PathBuf> {
        // Another root that does not exist may be a drive that is not mounted.
        self.writable.iter().filter(|root| **root == self.default_root || root.is_dir())
    }

    /// Where to download: a folder that has a start and room for the rest, else the first root
    /// with room for everything, else wherever there is most, which may do for one rank.
    pub(crate) fn destination(&self, model: &ModelId, manifest: &Manifest) -> Result<PathBuf> {
        let roots = self.download_roots();
        let mut dirs: Vec<PathBuf> = roots.map(|root| root.join(model.folder_name())).collect();
        dirs.sort_by_key(|dir| !dir.is_dir());
        let lacking = |dir: &Path| {
            manifest.files.iter().map(|file| file.size - file.bytes_in(dir)).sum::<u64>()
        };
        let shortfall = |dir: &PathBuf| lacking(dir).saturating_sub(free_bytes(dir));
        let begun = dirs.first().filter(|dir| dir.is_dir());
        let fitting = dirs.iter().find(|dir| shortfall(dir) == 0);
        fitting
            .or(begun)
            .or_else(|| dirs.iter().min_by_key(|dir| shortfall(dir)))
            .cloned()
            .ok_or_else(|| {
                HubError::new(
                    ErrorKind::Disk,
                    "every model folder is read-only; name a writable one in EXO_MODELS_DIRS",
                )
            })
    }
}

/// Of a link, only the link goes.
pub(crate) fn remove_folder(dir: &Path) -> Result<()> {
    match std::fs::remove_dir_all(dir) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(HubError::new(ErrorKind::Disk, format!("cannot delete {}: {error}", dir.display())))
        }
        _ => Ok(()),
    }
}

/// What lies in `dir`, and in an image model's subfolders.
pub(crate) fn paths_in(dir: &Path) -> Vec<PathBuf> {
    let folders = pipelines::subfolders(dir).chain([dir.to_owned()]);
    folders.flat_map(|folder| names_in(&folder).map(move |name| folder.join(name))).collect()
}

/// When one of those last appeared or went.
pub(crate) fn last_change(dir: &Path) -> Option<SystemTime> {
    let folders = pipelines::subfolders(dir).chain([dir.to_owned()]);
    folders.filter_map(|folder| folder.metadata().ok()?.modified().ok()).max()
}

/// The files that `dir` lacks. Their contents are not checked, so that a broken file is reported
/// by name when it is loaded instead of being replaced behind the user's back. A pull checks.
pub(crate) fn missing_files(dir: &Path, need: &Need) -> Vec<String> {
    let mut missing = match Manifest::stored(dir) {
        Some(manifest) => {
            let absent = manifest.files.into_iter().filter(|file| !file.is_in(dir));
            let absent: Vec<String> = absent.map(|file| file.name).collect();
            // The user may have converted the weights in place since they were downloaded.
            let stands_alone = || missing_essentials(dir).is_empty() && has_usable_weights(dir);
            let lacks_head =
                *need == Need::DraftHead && absent.iter().any(|it| it == DRAFT_HEAD_FILE);
            // A model loads without a tower that is in a subfolder, but its download is not done.
            let lacks_sidecar = absent.iter().any(|it| it.contains('/') && !is_support_name(it));
            let is_whole = absent.is_empty() || (!lacks_head && !lacks_sidecar && stands_alone());
            if is_whole { Vec::new() } else { absent }
        }
        None => missing_essentials(dir),
    };
    missing.retain(|name| *need != Need::Part || name != TOKENIZER);
    if !missing.is_empty() {
        let unneeded = need.unneeded_files(dir, &missing);
        missing.retain(|name| !unneeded.contains(name));
    }
    missing
}

/// Whether `dir` has a whole set of weights that can be read, whatever its manifest lists.
pub(crate) fn has_usable_weights(dir: &Path) -> bool {
    let lacks_weights = missing_essentials(dir).iter().any(|name| is_weights_name(name));
    // Nothing converts an image model in place, and weights at its top are only copies.
    !lacks_weights && !is_pipeline_folder(dir) && Checkpoint::open(dir).is_ok()
}

/// What any model needs, and any small file that a download left unfinished.
fn missing_essentials(dir: &Path) -> Vec<String> {
    let absent = |name: &str| gguf::file_of(dir, name).and_then(|it| file_size(&it)).is_none();
    if is_pipeline_folder(dir) {
        return pipelines::missing_files(dir);
    }
    if is_adapter_folder(dir) {
        let lack = adapter_file_in(dir).is_err().then(|| "adapter_model.safetensors".to_owned());
        return lack.into_iter().collect();
    }
    let shards = gguf::shard_names(dir);
    if !shards.is_empty() {
        return shards.into_iter().filter(|name| absent(name)).collect();
    }
    let weights = WeightFiles::in_folder(dir).unwrap_or_default().files;
    let names: Vec<String> = names_in(dir).collect();
    let unfinished = names.iter().filter_map(|name| name.strip_suffix(".partial"));
    let mut required = vec!["config.json"];
    required.extend(TokenizerFormat::in_folder(dir).is_err().then_some(TOKENIZER));
    required.extend(weights.is_empty().then_some("model.safetensors"));
    required.extend(weights.iter().map(String::as_str));
    required.extend(unfinished.filter(|name| is_support_name(name)));
    required.into_iter().filter(|name| absent(name)).map(str::to_owned).collect()
}

/// The room on the disk that holds, or would hold, `path`; unlimited if the disk does not say.
pub fn free_bytes(path: &Path) -> u64 {
    let disk = exo_host::disk::usage(path).filter(|disk| disk.total.in_bytes > 0);
    disk.map_or(u64::MAX, |disk| disk.available.in_bytes)
}
