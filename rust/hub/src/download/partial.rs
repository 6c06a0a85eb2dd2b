//! A file on its way in. It has its final name only once it is whole, verified and on disk, and
//! its lock lets several processes share a folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::Job;
use super::damage::unreadable;
use crate::client::Body;
use crate::hash::{FileHash, Hasher};
use crate::manifest::{FileEntry, MANIFEST_FILE, partial_path};
use crate::{HubError, Result, blocking};

const LOCK_POLL: Duration = Duration::from_millis(50);
/// Longer than any wait that a live downloader makes.
const LOCK_STALL_LIMIT: Duration = Duration::from_secs(600);
/// Between the network and the disk. A chunk is at most 1 MiB.
const QUEUED_CHUNKS: usize = 8;

/// The locked `NAME.partial` of a `NAME`.
pub(super) struct Staging {
    file: File,
    path: PathBuf,
    target: PathBuf,
}

impl Staging {
    /// Waits for the lock, reporting the file's length meanwhile. `None` if `is_done` turns true,
    /// because whoever held the lock finished the file.
    pub async fn lock(
        dir: &Path,
        name: &str,
        is_done: impl Fn() -> bool,
        on_length: impl Fn(u64),
    ) -> Result<Option<Self>> {
        let path = partial_path(dir, name);
        let target = dir.join(name);
        let mut last_growth = (0, Instant::now());
        while !is_done() {
            let (file, length, locked) = try_lock(&path).map_err(HubError::disk(&path))?;
            if locked && is_done() {
                fs::remove_file(&path).map_err(HubError::disk(&path))?;
            } else if locked {
                return Ok(Some(Self { file, path, target }));
            } else if length != last_growth.0 {
                last_growth = (length, Instant::now());
                on_length(length);
            } else if last_growth.1.elapsed() > LOCK_STALL_LIMIT {
                return Err(HubError::unavailable(format!(
                    "another process holds {} and is stuck",
                    path.display()
                )));
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
        Ok(None)
    }

    /// Makes `contents` the whole file, under its final name.
    pub async fn put(self, contents: Vec<u8>) -> Result<()> {
        blocking(move || {
            self.file
                .set_len(0)
                .and_then(|()| (&self.file).write_all(&contents))
                .map_err(HubError::disk(&self.path))?;
            self.commit()
        })
        .await
    }

    fn commit(&self) -> Result<()> {
        exo_host::disk::sync(&self.file).map_err(HubError::disk(&self.path))?;
        // An upgrade may have swapped the folder, and both names are then another revision's.
        let own = self.file.metadata().map_err(HubError::disk(&self.path))?;
        if !fs::metadata(&self.path).is_ok_and(|named| named.ino() == own.ino()) {
            let path = self.path.display();
            return Err(HubError::unavailable(format!("{path} was replaced while it arrived")));
        }
        if may_be_of_value(&self.target) {
            set_aside(&self.target)?;
        }
        fs::rename(&self.path, &self.target).map_err(HubError::disk(&self.target))
    }
}

/// Broken weights are large and of no use. A small file may be an edit with a mistake in it.
fn may_be_of_value(path: &Path) -> bool {
    if path.ends_with(MANIFEST_FILE) || !path.exists() {
        return false;
    }
    let is_weights = path.extension().is_some_and(|it| it == "safetensors" || it == "gguf");
    !(is_weights && unreadable(path).is_some())
}

/// Opens `path`, and gives its length and whether it is now ours.
fn try_lock(path: &Path) -> io::Result<(File, u64, bool)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().read(true).append(true).create(true).open(path)?;
    // Some network file systems have no locks. The hash still guards the result there.
    let locked = !matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let metadata = file.metadata()?;
    // The last holder may have renamed it since we opened it.
    let current = fs::metadata(path).is_ok_and(|named| named.ino() == metadata.ino());
    Ok((file, metadata.len(), locked && current))
}

/// Keeps a file that is in the way, since it may be the user's only copy.
pub(super) fn set_aside(path: &Path) -> Result<()> {
    let mut aside = path.with_added_extension("old");
    while aside.exists() {
        aside.add_extension("old");
    }
    tracing::warn!(
        "{} is not the repository's file; keeping it as {}",
        path.display(),
        aside.display()
    );
    fs::rename(path, aside).map_err(HubError::disk(path))
}

/// A model's file, with the hash of what it holds so far.
pub(super) struct Partial {
    staging: Arc<Staging>,
    entry: FileEntry,
    job: Arc<Job>,
    written: Arc<Mutex<Written>>,
}

/// What the hash of a whole file showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Integrity {
    Intact,
    Corrupt,
}

struct Written {
    length: u64,
    hasher: Hasher,
}

impl Partial {
    /// Picks up whatever an earlier attempt left. `None` if the file is complete.
    pub async fn open(
        dir: &Path,
        entry: &FileEntry,
        job: &Arc<Job>,
        is_done: impl Fn() -> bool,
    ) -> Result<Option<Self>> {
        let record = |length| job.record(&entry.name, length, 0);
        let Some(staging) = Staging::lock(dir, &entry.name, is_done, record).await? else {
            record(entry.size);
            return Ok(None);
        };
        let resume = async {
            let mut length = staging.file.metadata()?.len();
            if length > entry.size {
                staging.file.set_len(0)?;
                length = 0;
            }
            (&staging.file).rewind()?;
            Ok(Written {
                length,
                hasher: Hasher::new(entry).with_file(&staging.file, length).await?,
            })
        };
        let written = resume.await.map_err(HubError::disk(&staging.path))?;
        record(written.length);
        Ok(Some(Self {
            staging: staging.into(),
            entry: entry.clone(),
            job: job.clone(),
            written: Mutex::new(written).into(),
        }))
    }

    pub fn length(&self) -> u64 {
        self.written.lock().length
    }

    /// Writes `body` until the file is `length` long. What arrived before an error is kept.
    pub async fn append(&self, mut body: Body, length: u64) -> Result<()> {
        let (queue, mut chunks) = mpsc::channel::<Bytes>(QUEUED_CHUNKS);
        let (staging, written) = (self.staging.clone(), self.written.clone());
        let (job, name) = (self.job.clone(), self.entry.name.clone());
        let mut lacking = length - self.length();
        let writer = blocking(move || {
            while let Some(chunk) = chunks.blocking_recv() {
                (&staging.file).write_all(&chunk).map_err(HubError::disk(&staging.path))?;
                let mut written = written.lock();
                written.hasher.update(&chunk);
                written.length += chunk.len() as u64;
                job.record(&name, written.length, chunk.len() as u64);
            }
            Ok(())
        });
        let reader = async move {
            while lacking > 0 {
                let chunk = tokio::select! {
                    chunk = body.try_next() => chunk?,
                    () = queue.closed() => break,
                };
                let ended = || {
                    HubError::unavailable(format!(
                        "the transfer of {} ended early",
                        self.entry.name
                    ))
                };
                let mut chunk = chunk.ok_or_else(ended)?;
                chunk.truncate(lacking.try_into().unwrap_or(usize::MAX));
                lacking -= chunk.len() as u64;
                if queue.send(chunk).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let received = reader.await;
        writer.await.and(received)
    }

    /// Gives the full file its final name if it has the `expected` hash, and empties it if not.
    pub async fn finish(&self, expected: Option<&FileHash>) -> Result<Integrity> {
        let empty = Written { length: 0, hasher: Hasher::new(&self.entry) };
        let written = std::mem::replace(&mut *self.written.lock(), empty);
        let staging = self.staging.clone();
        if written.hasher.agrees(expected) {
            blocking(move || staging.commit()).await?;
            return Ok(Integrity::Intact);
        }
        blocking(move || staging.file.set_len(0).map_err(HubError::disk(&staging.path))).await?;
        self.job.record(&self.entry.name, 0, 0);
        Ok(Integrity::Corrupt)
    }
}
