//! Brings into a new revision's folder what it keeps of the old one: the files that have not
//! changed, and all that is the user's.

use std::collections::BTreeMap;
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

    /// The first call reads every file. A later one reads only those that have changed since.
    pub async fn carry(&mut self) -> Result<()> {
        if !self.from.is_dir() {
            return Ok(());
        }
        let (from, old) = (self.from.clone(), Manifest::stored(&self.from));
        let names = blocking(move || files_under(&from).map_err(HubError::disk(&from))).await?;
        for name in names {
            let path = self.from.join(&name);
            let stamp = path.metadata().and_then(|it| Ok((it.len(), it.modified()?))).ok();
            if self.carried.get(&name).is_some_and(|(carried, _)| *carried == stamp) {
                continue;
            }
            let fate = self.fate(&name, old.as_ref()).await;
            if let Fate::Kept(new_name) | Fate::SetAside(new_name) = &fate {
                let (from, to) = (self.from.clone(), self.to.join(new_name));
                blocking(move || link(&from, &path, &to).map_err(HubError::disk(&to))).await?;
            }
            self.carried.insert(name, (stamp, fate));
        }
        Ok(())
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
        // A download must not write through a link to a folder.
        let is_in_the_way = self.new.files.iter().any(|it| Path::new(&it.name).starts_with(path));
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
