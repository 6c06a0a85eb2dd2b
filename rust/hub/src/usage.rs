//! Where a model takes room on this machine, and how much. All of it blocks.

use std::cell::RefCell;
use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use exo_types::ModelId;
use serde::{Deserialize, Serialize};

use crate::manifest::Manifest;
use crate::{Folders, Located};

/// One folder or file that holds a model, whole or not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalCopy {
    pub path: String,
    pub bytes: u64,
    /// Deleting the model leaves it.
    pub read_only: bool,
    /// Deleting the model removes only exo's link to it.
    pub linked: bool,
    /// The Hub's commit, if exo downloaded it.
    pub revision: Option<String>,
}

/// The same on every machine that mounts a folder, under whatever path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FolderId {
    inode: u64,
    changed: (i64, i64),
}

impl LocalCopy {
    pub fn folder_id(&self) -> Option<FolderId> {
        let folder = Path::new(&self.path).metadata().ok()?;
        Some(FolderId { inode: folder.ino(), changed: (folder.ctime(), folder.ctime_nsec()) })
    }
}

impl Folders {
    /// In search order. Another program's folder counts only if it has weights.
    pub fn copies(&self, model: &ModelId) -> Vec<LocalCopy> {
        let counted = RefCell::default();
        let describe = |Located { dir, read_only }| {
            let link = dir.read_link().ok().filter(|_| !read_only);
            let bytes = if read_only {
                Manifest::of_folder(&dir).ok()?.total_bytes()
            } else {
                bytes_under(&dir, &mut counted.borrow_mut())
            };
            Some(LocalCopy {
                bytes,
                read_only,
                linked: link.is_some(),
                revision: Manifest::stored(&dir).and_then(|manifest| manifest.revision),
                path: link.unwrap_or(dir).to_string_lossy().into_owned(),
            })
        };
        let unfinished = self.upgrade_folders(model).map(|dir| Located { dir, read_only: false });
        let target = self.linked(model);
        let own = self.existing(model).into_iter().filter(|it| target.as_ref() != Some(&it.dir));
        let link = target.as_ref().map(|target| LocalCopy {
            path: target.to_string_lossy().into_owned(),
            linked: true,
            ..Default::default()
        });
        link.into_iter().chain(own.chain(unfinished).filter_map(describe)).collect()
    }
}

/// What deleting `dir` frees. An unfinished upgrade has hard links to files that are `counted`.
fn bytes_under(dir: &Path, counted: &mut HashSet<(u64, u64)>) -> u64 {
    let size = |name: PathBuf| {
        let file = dir.join(name).symlink_metadata().ok()?;
        (file.nlink() == 1 || counted.insert((file.dev(), file.ino()))).then_some(file.len())
    };
    let names = if dir.is_symlink() { Vec::new() } else { files_under(dir).unwrap_or_default() };
    names.into_iter().filter_map(size).sum()
}

/// Everything but folders, at any depth, by its path from `dir`. Links are not followed.
pub(crate) fn files_under(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let (mut files, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in dir.join(&folder).read_dir()? {
            let entry = entry?;
            let found = if entry.file_type()?.is_dir() { &mut folders } else { &mut files };
            found.push(folder.join(entry.file_name()));
        }
    }
    Ok(files)
}
