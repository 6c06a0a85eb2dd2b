//! Brings into a new revision's folder what it keeps of the old one: the files that have not
//! changed, and all that is the user's.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use super::damage::{Condition, Damage, condition};
use crate::manifest::{FileEntry, MANIFEST_FILE, Manifest, is_model_file};
use crate::revision::holds;
use crate::usage::files_under;
use crate::{HubError, Result, blocking};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Fate {
    /// The Hub has it, or it is of no use.
    Dropped,
    /// Under this name.
    Kept(PathBuf),
    /// It is the user's, and must not be loaded with the new files.
    SetAside(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Carried {
    All,
    /// One of the new revision's files came from a file that has since changed, and is gone again.
    Retracted,
}

impl Fate {
    fn new_name(&self) -> Option<&PathBuf> {
        match self {
            Self::Dropped => None,
            Self::Kept(name) | Self::SetAside(name) => Some(name),
        }
    }
}

/// A file's size and the time of its last change.
type Stamp = Option<(u64, SystemTime)>;

pub(super) struct Carrier {
    from: PathBuf,
    to: PathBuf,
    new: Manifest,
    /// By path from `from`.
    carried: BTreeMap<PathBuf, (Stamp, Fate)>,
}

impl Carrier {
    pub fn new(from: PathBuf, to: PathBuf, new: Manifest) -> Self {
        Self { from, to, new, carried: BTreeMap::new() }
    }

    pub fn set_aside(&self) -> impl Iterator<Item = &PathBuf> {
        self.carried.values().filter_map(|(_, fate)| match fate {
            Fate::SetAside(name) => Some(name),
            _ => None,
        })
    }

    /// Whether the new folder has the old one's file of this name.
    pub fn keeps(&self, name: &str) -> bool {
        self.carried.get(Path::new(name)).is_some_and(|(_, fate)| *fate == Fate::Kept(name.into()))
    }

    /// The first call reads every file. A later one reads only those that have changed since.
    pub async fn carry(&mut self) -> Result<Carried> {
        let old = Manifest::stored(&self.from);
        let before = std::mem::take(&mut self.carried);
        for name in list(&self.from).await? {
            let path = self.from.join(&name);
            let stamp = path.metadata().and_then(|it| Ok((it.len(), it.modified()?))).ok();
            let known = before.get(&name).filter(|(carried, _)| *carried == stamp);
            let fate = match known {
                Some((_, fate)) => fate.clone(),
                None => self.fate(&name, old.as_ref()).await,
            };
            if let Some(to) = fate.new_name().map(|name| self.to.join(name))
                && (known.is_none() || to.symlink_metadata().is_err())
            {
                let from = self.from.clone();
                blocking(move || link(&from, &path, &to).map_err(HubError::disk(&to))).await?;
            }
            self.carried.insert(name, (stamp, fate));
        }
        let mut outcome = Carried::All;
        let wanted = self.new_names();
        let unwanted: Vec<PathBuf> =
            before.into_values().filter_map(|it| it.1.new_name().cloned()).collect();
        for name in unwanted {
            if !wanted.contains(&name) && self.discard_unless_new(&name).await? {
                outcome = Carried::Retracted;
            }
        }
        Ok(outcome)
    }

    /// After [`Self::carry`], deletes what an earlier try has left in the new folder and is of no
    /// use: files that the user has since changed or deleted, and those of another revision.
    pub async fn discard_strays(&self) -> Result<()> {
        let wanted = self.new_names();
        for name in list(&self.to).await? {
            let is_unfinished = name.extension().is_some_and(|it| it == "partial");
            if !wanted.contains(&name) && !is_unfinished && name != Path::new(MANIFEST_FILE) {
                self.discard_unless_new(&name).await?;
            }
        }
        Ok(())
    }

    fn new_names(&self) -> BTreeSet<PathBuf> {
        self.carried.values().filter_map(|(_, fate)| fate.new_name().cloned()).collect()
    }

    /// True if the new revision then lacks a file.
    async fn discard_unless_new(&self, name: &Path) -> Result<bool> {
        let listed = name.to_str().and_then(|name| self.new.file(name));
        if let Some(file) = listed
            && holds(&self.to, file).await
        {
            return Ok(false);
        }
        let path = self.to.join(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(HubError::disk(&path)(error))
            }
            _ => Ok(listed.is_some()),
        }
    }

    async fn fate(&self, path: &Path, old: Option<&Manifest>) -> Fate {
        let kept = Fate::Kept(path.to_owned());
        let Some(name) = path.to_str() else { return kept };
        let (listed, successor) = (old.and_then(|old| old.file(name)), self.new.file(name));
        if let Some(listed) = listed.filter(|file| file.hash.is_some()) {
            let is_alike = |file: &&FileEntry| file.hash == listed.hash;
            let unchanged = successor.filter(is_alike).is_some();
            return match condition(&self.from, listed).await {
                Condition::Intact if unchanged => kept,
                // Adding a shard renames the others.
                Condition::Intact if listed.is_weights() => {
                    let renamed = self.new.files.iter().find(is_alike);
                    renamed.map_or(Fate::Dropped, |file| Fate::Kept(file.name.clone().into()))
                }
                Condition::Intact | Condition::Absent => Fate::Dropped,
                Condition::Edited if unchanged && !listed.is_weights() => kept,
                Condition::Damaged(Damage::Unreadable(_)) if listed.is_weights() => Fate::Dropped,
                Condition::Edited | Condition::Damaged(_) => self.aside(path),
            };
        }
        if let Some(successor) = successor {
            return if holds(&self.from, successor).await { kept } else { self.aside(path) };
        }
        let unfinished = name.strip_suffix(".partial");
        if name == MANIFEST_FILE
            || unfinished.is_some_and(|it| it == MANIFEST_FILE || is_model_file(it))
        {
            return Fate::Dropped;
        }
        // In a folder with no manifest, any of a model's files may be of the old revision.
        let may_be_stale = listed.is_some() || (old.is_none() && is_model_file(name));
        // A download must not write through a link to a folder, and on a Mac, `Config.json` would
        // pass for the new `config.json`.
        let folded = PathBuf::from(name.to_lowercase());
        let is_in_the_way =
            self.new.files.iter().any(|it| Path::new(&it.name.to_lowercase()).starts_with(&folded));
        if may_be_stale || is_in_the_way { self.aside(path) } else { kept }
    }

    fn aside(&self, name: &Path) -> Fate {
        let mut aside = name.with_added_extension("old");
        while self.from.join(&aside).symlink_metadata().is_ok() {
            aside.add_extension("old");
        }
        Fate::SetAside(aside)
    }
}

/// Empty if there is no such folder.
async fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    if !dir.is_dir() {
        return Ok(Vec::new());
    }
    let dir = dir.to_owned();
    blocking(move || files_under(&dir).map_err(HubError::disk(&dir))).await
}

/// Makes `to` the same as `path`, which is in the folder `dir`, with no copy if the file system has
/// hard links.
fn link(dir: &Path, path: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    // An earlier try may have been first, or a node that shares the folder.
    let inode = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let is_linked = || inode(to).is_some() && inode(to) == inode(path);
    if is_linked() {
        return Ok(());
    }
    if to.symlink_metadata().is_ok() {
        fs::remove_file(to)?;
    }
    if let Ok(target) = path.read_link() {
        // The new folder lies deeper until the swap, so a relative link out of it would dangle.
        let dir = dir.canonicalize()?;
        let outside = path.canonicalize().ok().filter(|real| !real.starts_with(&dir));
        return symlink(outside.unwrap_or(target), to);
    }
    fs::hard_link(path, to).or_else(|_| if is_linked() { Ok(()) } else { copy(path, to) })
}

/// `to` appears only once it is whole.
pub(super) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let partial = to.with_added_extension("partial");
    fs::copy(from, &partial)?;
    exo_host::disk::sync(&fs::File::open(&partial)?)?;
    fs::rename(&partial, to)
}
