//! The pictures that clients asked for as links, in private files on the node that was asked.
//!
//! The folder is the only record: `UUID.EXTENSION` is the picture as it is served, and its
//! modification time says when it expires. So a restart loses none, and forgets to delete none.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use exo_types::generation::ImageFormat;
use parking_lot::Mutex;
use serde::Serialize;
use uuid::Uuid;

use crate::error::{NodeError, Result};
use crate::tasks::{Tasks, blocking};

/// The bytes hold all the pictures of the largest request.
const LIMITS: Limits = Limits { files: 1000, bytes: 1 << 30, age: Duration::from_secs(60 * 60) };
const SWEEP_PERIOD: Duration = Duration::from_secs(5 * 60);
const FORMATS: [ImageFormat; 3] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Webp];
const UNFINISHED: &str = "unfinished";

#[derive(Clone, Copy)]
struct Limits {
    files: usize,
    bytes: u64,
    age: Duration,
}

/// Every method blocks.
pub struct ImageStore {
    path: PathBuf,
    limits: Limits,
    /// Writers share one unfinished file, which a sweep removes.
    writing: Mutex<()>,
}

#[derive(Debug, Serialize)]
pub struct ImageListing {
    image_id: String,
    content_type: &'static str,
    /// In Unix seconds.
    expires_at: f64,
}

struct Picture {
    id: Uuid,
    format: ImageFormat,
    written: SystemTime,
    bytes: u64,
}

impl ImageStore {
    /// The folder exists only once it has had a picture.
    pub(crate) fn start(path: PathBuf, tasks: &Tasks) -> Arc<Self> {
        let store = Arc::new(Self { path, limits: LIMITS, writing: Mutex::new(()) });
        let swept = store.clone();
        tasks.spawn(async move {
            loop {
                let store = swept.clone();
                if blocking(move || store.sweep()).await.is_err() {
                    return;
                }
                tokio::time::sleep(SWEEP_PERIOD).await;
            }
        });
        store
    }

    /// Keeps a picture, for which the oldest make room, and returns its id.
    pub fn put(&self, base64: &str, format: ImageFormat) -> Result<String> {
        let contents = STANDARD
            .decode(base64)
            .map_err(|error| NodeError::Storage(format!("the picture is not base64: {error}")))?;
        let id = Uuid::new_v4();
        let written = self.write(id, format, &contents);
        self.sweep();
        written.map_err(|error| {
            NodeError::Storage(format!("cannot keep a picture in {}: {error}", self.path.display()))
        })?;
        Ok(id.to_string())
    }

    /// A picture's media type and bytes.
    pub fn get(&self, id: &str) -> Result<(&'static str, Vec<u8>)> {
        let read = || {
            let id = Uuid::try_parse(id).ok()?;
            let picture = FORMATS.into_iter().find_map(|format| self.describe(id, format))?;
            if self.has_expired(&picture) {
                self.remove(&picture);
                return None;
            }
            Some((picture.format.media_type(), fs::read(self.file(id, picture.format)).ok()?))
        };
        read().ok_or_else(|| NodeError::NotFound("Image not found or expired".into()))
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<ImageListing> {
        let listing = |picture: Picture| {
            let since_epoch = picture.written.duration_since(UNIX_EPOCH).unwrap_or_default();
            ImageListing {
                image_id: picture.id.to_string(),
                content_type: picture.format.media_type(),
                expires_at: (since_epoch + self.limits.age).as_secs_f64(),
            }
        };
        self.pictures().into_iter().filter(|it| !self.has_expired(it)).map(listing).collect()
    }

    /// A reader sees a whole file or none.
    fn write(&self, id: Uuid, format: ImageFormat, contents: &[u8]) -> io::Result<()> {
        let _turn = self.writing.lock();
        fs::create_dir_all(&self.path)?;
        // Every time, since exo 0.3 left the folder open to all.
        fs::set_permissions(&self.path, Permissions::from_mode(0o700))?;
        let unfinished = self.path.join(UNFINISHED);
        let mut options = File::options();
        let mut file =
            options.write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
        file.write_all(contents)?;
        // The file system's own clock is too coarse to keep pictures in order.
        file.set_modified(SystemTime::now())?;
        exo_host::disk::sync(&file)?;
        fs::rename(unfinished, self.file(id, format))
    }

    /// Removes what has expired, and then the oldest until the rest is within bounds.
    fn sweep(&self) {
        let _turn = self.writing.lock();
        // There is one only after a write has failed, or its process has died.
        let _ = fs::remove_file(self.path.join(UNFINISHED));
        let (mut files, mut bytes) = (0, 0);
        for picture in self.pictures().iter().rev() {
            if !self.has_expired(picture) {
                files += 1;
                bytes += picture.bytes;
                if files <= self.limits.files && bytes <= self.limits.bytes {
                    continue;
                }
            }
            self.remove(picture);
        }
    }

    /// A picture from far in the future has too, or setting the clock back would keep it for ever.
    fn has_expired(&self, picture: &Picture) -> bool {
        picture.written.elapsed().unwrap_or_else(|ahead| ahead.duration()) > self.limits.age
    }

    fn remove(&self, picture: &Picture) {
        match fs::remove_file(self.file(picture.id, picture.format)) {
            // A file's name is all that it takes to fetch the picture, so it is not logged.
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove a picture from {}: {error}", self.path.display());
            }
            _ => {}
        }
    }

    fn file(&self, id: Uuid, format: ImageFormat) -> PathBuf {
        self.path.join(format!("{id}.{}", format.extension()))
    }

    fn describe(&self, id: Uuid, format: ImageFormat) -> Option<Picture> {
        let metadata = fs::metadata(self.file(id, format)).ok()?;
        Some(Picture { id, format, written: metadata.modified().ok()?, bytes: metadata.len() })
    }

    /// The oldest first. Files with other names are not ours.
    fn pictures(&self) -> Vec<Picture> {
        let describe = |entry: fs::DirEntry| {
            let file_name = entry.file_name();
            let (id, extension) = file_name.to_str()?.split_once('.')?;
            let format = FORMATS.into_iter().find(|format| format.extension() == extension)?;
            self.describe(Uuid::try_parse(id).ok()?, format)
        };
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let mut pictures = Vec::from_iter(entries.filter_map(describe));
        pictures.sort_unstable_by_key(|picture| picture.written);
        pictures
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const HOUR: Duration = LIMITS.age;

    /// What a new process has.
    fn open(path: &Path) -> ImageStore {
        let limits = Limits { files: 3, bytes: 100, age: HOUR };
        ImageStore { path: path.into(), limits, writing: Mutex::new(()) }
    }

    fn put(path: &Path, size: usize) -> String {
        // Keeps pictures apart on a clock that counts microseconds.
        std::thread::sleep(Duration::from_micros(10));
        open(path).put(&STANDARD.encode(vec![7; size]), ImageFormat::Jpeg).unwrap()
    }

    fn listed(path: &Path) -> Vec<String> {
        open(path).list().into_iter().map(|listing| listing.image_id).collect()
    }

    fn count(path: &Path) -> usize {
        fs::read_dir(path).unwrap().count()
    }

    #[test]
    fn the_oldest_make_room_by_count_and_by_bytes() {
        let dir = tempfile::tempdir().unwrap();
        let ids = Vec::from_iter((0..5).map(|_| put(dir.path(), 10)));
        assert_eq!(listed(dir.path()), ids[2..]);
        let large = put(dir.path(), 85);
        assert_eq!(listed(dir.path()), [ids[4].as_str(), large.as_str()]);
        assert_eq!(count(dir.path()), 2);
        assert_eq!(open(dir.path()).get(&large), Ok(("image/jpeg", vec![7; 85])));
    }

    #[test]
    fn a_picture_expires_whichever_way_the_clock_has_moved_and_other_files_stay() {
        let dir = tempfile::tempdir().unwrap();
        let [old, ahead, recent] = [(); 3].map(|()| put(dir.path(), 1));
        let now = SystemTime::now();
        fs::write(dir.path().join("mine.jpg"), "mine").unwrap();
        fs::write(dir.path().join(UNFINISHED), "torn").unwrap();
        for (name, time) in [
            (old.as_str(), now - 2 * HOUR),
            (ahead.as_str(), now + 2 * HOUR),
            (recent.as_str(), now - HOUR / 2),
            ("mine", now - 2 * HOUR),
        ] {
            File::open(dir.path().join(format!("{name}.jpg"))).unwrap().set_modified(time).unwrap();
        }
        assert_eq!(listed(dir.path()), [recent]);
        assert!(matches!(open(dir.path()).get(&old), Err(NodeError::NotFound(_))));
        assert_eq!(count(dir.path()), 4);
        open(dir.path()).sweep();
        assert_eq!(count(dir.path()), 2);
        assert!(open(dir.path()).get("mine").is_err());
    }

    #[test]
    fn the_folder_is_private_and_may_be_cleared_at_any_time() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("images");
        let first = put(&path, 1);
        fs::remove_dir_all(&path).unwrap();
        assert!(open(&path).get(&first).is_err() && listed(&path).is_empty());
        let file = path.join(format!("{}.jpg", put(&path, 1)));
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&path), mode(&file)), (0o700, 0o600));
        assert!(matches!(open(&file).put("", ImageFormat::Png), Err(NodeError::Storage(_))));
    }
}
