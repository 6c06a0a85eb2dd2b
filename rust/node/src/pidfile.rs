//! A locked file that keeps a second process out of a home folder.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// How often the file may be replaced under us before we give up.
const MAX_ATTEMPTS: usize = 16;
const MAX_PID_BYTES: u64 = 32;

#[derive(Debug, thiserror::Error)]
pub enum PidfileError {
    #[error("already running: {} is locked by {}", path.display(), holder(*pid))]
    Held { path: PathBuf, pid: Option<u32> },
    #[error("cannot use the pid file {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

fn holder(pid: Option<u32>) -> String {
    pid.map_or_else(|| "another process".to_owned(), |pid| format!("the process with pid {pid}"))
}

/// Holds the lock until it is dropped, which also removes the file. The lock belongs to the
/// open file, so it survives a fork and ends with the last process, however that dies.
#[derive(Debug)]
pub struct Pidfile {
    file: File,
    path: PathBuf,
}

impl Pidfile {
    /// Creates the file and its folders, and locks it without writing to it.
    pub fn lock(path: &Path, mode: u32) -> Result<Self, PidfileError> {
        let failed = |source| PidfileError::Io { path: path.to_owned(), source };
        // A daemon changes its working directory before the file is removed.
        let path = std::path::absolute(path).map_err(failed)?;
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder).map_err(failed)?;
        }
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(false).mode(mode);
        for _ in 0..MAX_ATTEMPTS {
            let file = options.open(&path).map_err(failed)?;
            match file.try_lock() {
                Ok(()) if is_at(&file, &path) => return Ok(Self { file, path }),
                // The last holder removed the file between our opening and locking it.
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    return Err(PidfileError::Held { pid: read_pid(&file), path });
                }
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
        Err(failed(io::Error::other("another process keeps replacing it")))
    }

    /// Replaces the contents with this process's id.
    pub fn write(&mut self) -> Result<(), PidfileError> {
        self.file
            .set_len(0)
            .and_then(|()| self.file.write_all_at(std::process::id().to_string().as_bytes(), 0))
            .map_err(|source| PidfileError::Io { path: self.path.clone(), source })
    }
}

impl AsRawFd for Pidfile {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

impl Drop for Pidfile {
    fn drop(&mut self) {
        if is_at(&self.file, &self.path) {
            // A file left behind is harmless, since only the lock counts.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let (Ok(open), Ok(named)) = (file.metadata(), fs::metadata(path)) else { return false };
    (open.dev(), open.ino()) == (named.dev(), named.ino())
}

fn read_pid(file: &File) -> Option<u32> {
    let mut text = String::new();
    file.take(MAX_PID_BYTES).read_to_string(&mut text).ok()?;
    text.trim().parse().ok()
}
