//! Why a folder's model cannot run, and which folders are passed over. All of it blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use exo_checkpoint::{check_folder, gguf_files, is_adapter_folder};
use exo_types::{ModelCard, ModelId};

use crate::folders::paths_in;
use crate::layouts::{self, holds_model_files};
use crate::manifest::{Manifest, file_size};
use crate::{Hub, Located, gguf};

/// The last check of a folder, which holds until one of its files changes.
pub(crate) struct Checked {
    fingerprint: u64,
    fault: Option<String>,
}

impl Hub {
    /// What keeps this machine's copy of the model from loading, with the file at fault. Unset too
    /// if there is no copy, or only a download that has yet to finish.
    pub fn fault(&self, model: &ModelId) -> Option<String> {
        self.own_fault(model).or_else(|| {
            let folder = self.folders().find(model).filter(|it| is_adapter_folder(&it.dir))?;
            self.fault_of_base(model, &folder.dir)
        })
    }

    /// As [`Self::fault`], but not of an adapter's base.
    pub(crate) fn own_fault(&self, model: &ModelId) -> Option<String> {
        let folder = self.folders().find(model).or_else(|| {
            let mut folders = self.folders().existing(model).into_iter();
            folders.find(|folder| !is_download(&folder.dir))
        })?;
        self.fault_of(&folder.dir)
    }

    /// Whether this machine has the whole model, and nothing is seen to be wrong with it.
    pub fn is_downloaded(&self, model: &ModelId) -> bool {
        self.folders().find(model).is_some_and(|Located { dir, .. }| {
            self.fault_of(&dir).is_none()
                && (!is_adapter_folder(&dir) || self.fault_of_base(model, &dir).is_none())
        })
    }

    /// The folders in the roots that hold a model which cannot be used, each with the reason.
    pub fn passed_over(&self) -> BTreeMap<PathBuf, String> {
        let parts: BTreeSet<_> =
            self.all_cards(&[]).iter().flat_map(ModelCard::part_repos).collect();
        let roots: Vec<&Path> = self.folders().roots().collect();
        let mut reasons = BTreeMap::new();
        for root in &roots {
            if holds_model_files(root) {
                let reason = "it has a model's files, but should have a folder for each model";
                reasons.insert(root.to_path_buf(), reason.to_owned());
            }
            for (dir, model) in layouts::in_root(root) {
                let reason = match model {
                    // One root may lie in another.
                    _ if roots
                        .iter()
                        .any(|other| other != root && dir.parent() == Some(*other)) =>
                    {
                        None
                    }
                    Ok(model) if parts.contains(&model) || self.job(&model).is_some() => None,
                    Ok(model) => match &gguf::tagged_models(&dir, &model)[..] {
                        // An adapter that was downloaded is followed by its base.
                        [] if is_download(&dir) => self.own_fault(&model),
                        [] => self.fault(&model),
                        tagged => tagged.iter().find_map(|model| self.fault(model)),
                    },
                    Err(error) => holds_model_files(&dir).then(|| format!("rename it: {error}")),
                };
                reasons.extend(reason.map(|reason| (dir, reason)));
            }
        }
        reasons
    }

    /// Changes when a file or a model's folder appears or goes, or when a folder with a fault is
    /// written to, as one is while it is copied in. Much cheaper than a scan.
    pub fn stamp(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.folders().stamp().hash(&mut hasher);
        let checked = self.0.checked.lock();
        let faulty = checked.iter().filter(|(_, checked)| checked.fault.is_some());
        let faulty: Vec<PathBuf> = faulty.map(|(dir, _)| dir.clone()).collect();
        drop(checked);
        faulty.iter().for_each(|dir| fingerprint(dir).hash(&mut hasher));
        hasher.finish()
    }

    fn fault_of(&self, dir: &Path) -> Option<String> {
        let fingerprint = fingerprint(dir);
        if let Some(checked) = self.0.checked.lock().get(dir)
            && checked.fingerprint == fingerprint
        {
            return checked.fault.clone();
        }
        // Parsing every tokenizer and header would slow the start of a node that has many models.
        let manifest = Manifest::stored(dir);
        let is_as_downloaded = |name: &str| {
            let entry = manifest.as_ref().and_then(|manifest| manifest.file(name));
            entry.is_some_and(|entry| file_size(&dir.join(name)) == Some(entry.size))
        };
        let fault = check_folder(dir, is_as_downloaded).err().map(|error| error.to_string());
        let mut checked = self.0.checked.lock();
        checked.retain(|dir, _| dir.exists());
        checked.insert(dir.to_owned(), Checked { fingerprint, fault: fault.clone() });
        fault
    }
}

/// Of exo's own, whether it runs, was stopped or is about to begin.
fn is_download(dir: &Path) -> bool {
    let paths = paths_in(dir);
    let is_unreadable = dir.read_dir().is_err();
    Manifest::stored(dir).is_some()
        || paths.is_empty() && !is_unreadable
        || paths.iter().any(|path| path.extension().is_some_and(|it| it == "partial"))
}

/// The time of a file's last change covers its permissions too.
fn fingerprint(dir: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    let nested = exo_checkpoint::EMBEDDING_FILES.map(|name| dir.join(name));
    let files = paths_in(dir).into_iter().chain(gguf_files(dir).unwrap_or_default());
    for path in files.chain([dir.to_owned()]).chain(nested) {
        let facts = path.metadata().ok().map(|it| (it.len(), it.ctime(), it.ctime_nsec()));
        (path, facts).hash(&mut hasher);
    }
    hasher.finish()
}
