//! What ties a cache to its model: digests of the whole of each file that a rank loads from.
//!
//! Hashing takes as long as reading the model, so it runs behind the load, and each digest is kept
//! on disk for as long as the file's [`Stamp`] stays the same.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use exo_models::{Backend, RECORDS_VERSION, files_of_adapter, files_of_rank};
use exo_types::runner::DiskCacheSettings;

use super::store::Store;
use crate::executor::LoadSpec;
use crate::protocol::{Digest, Identity};

const DIGESTS_FOLDER: &str = "weights";
/// Room for the digests of 4,000 files.
const DIGESTS_BYTES: u64 = 16 << 20;
/// Some file systems keep times this coarsely, so a newer file could change and keep its stamp.
const SETTLED_SECONDS: u64 = 2;

/// Changes with every write to a file, even one that puts its modification time back.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let file = fs::metadata(path)?;
        Ok(Self {
            inode: file.ino(),
            size: file.size(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }

    fn is_settled(&self, now: SystemTime) -> bool {
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        self.changed.0.abs_diff(now as i64) > SETTLED_SECONDS
    }
}

/// Empty for anything but a folder that can be read.
fn paths_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A rank's model files as they were before it loaded them.
pub(crate) struct RankFiles {
    pub(super) settings: DiskCacheSettings,
    folder: PathBuf,
    tower_folder: Option<PathBuf>,
    adapter_folder: Option<PathBuf>,
    layers: Option<Range<usize>>,
    cache_format: String,
    stamps: HashMap<PathBuf, Stamp>,
}

impl RankFiles {
    /// Unset if the rank has no disk cache.
    pub(crate) fn before_load(spec: &LoadSpec<'_>) -> Option<Self> {
        let settings = spec.settings.disk_cache.clone()?;
        let tower_folder = spec.settings.tower_dir.clone();
        // A GGUF model may be given as one of its files.
        let folder = spec.folder.parent().filter(|_| spec.folder.is_file()).unwrap_or(spec.folder);
        let adapter_folder = spec.settings.adapter_dir.clone();
        let folders = [Some(folder), tower_folder.as_deref(), adapter_folder.as_deref()];
        let mut paths: Vec<PathBuf> = folders.into_iter().flatten().flat_map(paths_in).collect();
        // An index may place weights one folder down.
        if spec.folder.is_dir() {
            let nested: Vec<PathBuf> = paths.iter().flat_map(|path| paths_in(path)).collect();
            paths.extend(nested);
        }
        let stamps = paths.iter().filter_map(|path| Some((path.clone(), Stamp::of(path).ok()?)));
        let storage = if matches!(spec.backend, Backend::Mlx { .. }) { "arrays" } else { "pages" };
        let bits = if spec.settings.kv_8bit { 8 } else { 16 };
        // Another release may compute other values from the same weights.
        let release = env!("CARGO_PKG_VERSION");
        Some(Self {
            settings,
            folder: spec.folder.to_owned(),
            layers: spec.shard.layers.clone(),
            cache_format: format!("exo {release}, records {RECORDS_VERSION}, {bits}-bit {storage}"),
            stamps: stamps.collect(),
            tower_folder,
            adapter_folder,
        })
    }

    /// After the load. Fails if a file has changed since before it.
    pub(super) fn digests(&self, num_layers: usize) -> io::Result<Identity> {
        let layers = self.layers.clone().unwrap_or(0..num_layers);
        let files = files_of_rank(&self.folder, self.tower_folder.as_deref(), &layers, num_layers);
        let mut known = Store::new(self.settings.folder.join(DIGESTS_FOLDER), DIGESTS_BYTES);
        let mut digests =
            vec![(self.cache_format.clone(), blake3::hash(self.cache_format.as_bytes()).into())];
        let mut files = files.map_err(io::Error::other)?;
        if let Some(folder) = &self.adapter_folder {
            files.extend(files_of_adapter(folder).map_err(io::Error::other)?);
        }
        for path in files {
            let changed = || io::Error::other(format!("{} has changed", path.display()));
            let stamp = self.stamps.get(&path).ok_or_else(changed)?;
            let digest = digest_of(&path, stamp, &mut known, SystemTime::now())?;
            let name = path.strip_prefix(&self.folder).unwrap_or(&path).display().to_string();
            digests.push((name, digest.ok_or_else(changed)?));
        }
        Ok(digests)
    }
}

/// Unset if the file no longer has this stamp.
fn digest_of(
    path: &Path,
    stamp: &Stamp,
    known: &mut Store,
    now: SystemTime,
) -> io::Result<Option<Digest>> {
    let Stamp { inode, size, modified, changed } = stamp;
    let described = format!("{} {inode} {size} {modified:?} {changed:?}", path.display());
    let name = blake3::hash(described.as_bytes()).to_string();
    let kept: Option<Digest> = known.read(&name).and_then(|bytes| bytes.try_into().ok());
    let digest = match kept {
        Some(digest) => digest,
        None => blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().into(),
    };
    if Stamp::of(path)? != *stamp {
        return Ok(None);
    }
    if kept.is_some() {
        known.touch(&name, now);
    } else if stamp.is_settled(now) {
        // A failure costs only the time to hash the file again at the next load.
        known.write(&name, &digest, now).ok();
    }
    Ok(Some(digest))
}

/// Of the digests of all ranks.
pub(super) fn model_key(digests: &BTreeMap<String, Digest>) -> Digest {
    let mut hasher = blake3::Hasher::new();
    for digest in BTreeSet::from_iter(digests.values()) {
        hasher.update(digest);
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_digest_is_kept_once_the_file_has_settled_and_until_it_is_written_to() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        let mut known = Store::new(folder.path().join(DIGESTS_FOLDER), DIGESTS_BYTES);
        let hash = |bytes| Some(Digest::from(blake3::hash(bytes)));
        fs::write(&path, b"old").unwrap();
        let (old, modified) = (Stamp::of(&path).unwrap(), path.metadata().unwrap().modified());
        let (now, later) = (modified.unwrap(), SystemTime::now() + Duration::from_secs(60));
        assert_eq!(digest_of(&path, &old, &mut known, now).unwrap(), hash(b"old"));
        assert!(known.names().unwrap().is_empty());

        assert_eq!(digest_of(&path, &old, &mut known, later).unwrap(), hash(b"old"));
        // Only what was kept could give this.
        known.write(&known.names().unwrap()[0], &[7; 32], later).unwrap();
        assert_eq!(digest_of(&path, &old, &mut known, later).unwrap(), Some([7; 32]));

        // Until the file system's clock has ticked.
        while Stamp::of(&path).unwrap() == old {
            fs::write(&path, b"new").unwrap();
            File::open(&path).unwrap().set_modified(now).unwrap();
        }
        assert_eq!(digest_of(&path, &old, &mut known, later).unwrap(), None);
        let new = Stamp::of(&path).unwrap();
        assert_eq!(digest_of(&path, &new, &mut known, later).unwrap(), hash(b"new"));
    }
}
