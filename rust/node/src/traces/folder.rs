//! The folder of traces, which holds one `trace_NAME.json` for each and is bounded in size.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use chrono::{DateTime, SecondsFormat, Utc};
use exo_types::{CommandId, TaskId};
use parking_lot::Mutex;
use serde::Serialize;

use super::chrome::{self, RecordedSpan};
use super::stats::TraceStats;
use crate::error::{NodeError, Result};

/// The oldest traces go first.
const MAX_TRACES: usize = 256;
const MAX_FOLDER_BYTES: u64 = 128 << 20;
const MAX_NAME_BYTES: usize = 128;

/// Every method blocks.
#[derive(Clone)]
pub struct TraceFolder {
    path: PathBuf,
    /// Writers share one unfinished file.
    writing: Arc<Mutex<()>>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TraceListing {
    task_id: String,
    created_at: String,
    file_size: u64,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Deletion {
    deleted: Vec<String>,
    not_found: Vec<String>,
}

struct TraceFile {
    name: String,
    path: PathBuf,
    modified: SystemTime,
    bytes: u64,
}

/// The reply's id, which its client knows, unless a Python caller chose an odd one.
pub(crate) fn name(command: &CommandId, task: &TaskId) -> String {
    let is_fit = is_valid_name(command.as_str()) && command.as_str().len() <= MAX_NAME_BYTES / 2;
    if is_fit { command.to_string() } else { task.to_string() }
}

fn is_valid_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain)
}

fn bad_id(message: String) -> NodeError {
    NodeError::InvalidParam { param: "task_id".into(), message }
}

impl TraceFolder {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, writing: Arc::default() }
    }

    /// The newest first.
    pub fn list(&self) -> Vec<TraceListing> {
        let files = self.files().into_iter().filter(|file| is_valid_name(&file.name));
        let listing = |file: TraceFile| TraceListing {
            task_id: file.name,
            created_at: DateTime::<Utc>::from(file.modified)
                .to_rfc3339_opts(SecondsFormat::Micros, false),
            file_size: file.bytes,
        };
        files.map(listing).collect()
    }

    /// The file as it is, which Perfetto opens.
    pub fn contents(&self, name: &str) -> Result<Vec<u8>> {
        fs::read(self.file(name)?)
            .map_err(|_| NodeError::NotFound(format!("Trace not found: {name}")))
    }

    pub fn spans(&self, name: &str) -> Result<Vec<RecordedSpan>> {
        chrome::read(&self.contents(name)?)
            .map_err(|fault| bad_id(format!("trace_{name}.json {fault}")))
    }

    pub fn stats(&self, name: &str) -> Result<TraceStats> {
        Ok(TraceStats::of(&self.spans(name)?))
    }

    /// Deletes nothing if any name is invalid.
    pub fn delete(&self, names: Vec<String>) -> Result<Deletion> {
        let paths = names.iter().map(|name| self.file(name)).collect::<Result<Vec<_>>>()?;
        let mut outcome = Deletion::default();
        for (name, path) in names.into_iter().zip(paths) {
            match fs::remove_file(&path) {
                Ok(()) => outcome.deleted.push(name),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    outcome.not_found.push(name)
                }
                Err(error) => {
                    let message = format!("cannot delete {}: {error}", path.display());
                    return Err(NodeError::Storage(message));
                }
            }
        }
        Ok(outcome)
    }

    /// Adds a trace and makes room for it. A failure is only logged.
    pub(super) fn keep(&self, name: &str, contents: &[u8]) {
        let _turn = self.writing.lock();
        if let Err(error) = self.write(name, contents) {
            tracing::warn!("cannot keep a trace in {}: {error}", self.path.display());
            return;
        }
        let mut bytes = 0;
        for (newer, file) in self.files().into_iter().enumerate() {
            bytes += file.bytes;
            if newer >= MAX_TRACES || bytes > MAX_FOLDER_BYTES {
                // A user may have deleted it meanwhile.
                let _ = fs::remove_file(file.path);
            }
        }
    }

    /// A reader sees a whole file or none.
    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let path = self.file(name).map_err(io::Error::other)?;
        fs::create_dir_all(&self.path)?;
        let unfinished = self.path.join("unfinished");
        fs::write(&unfinished, contents)?;
        fs::rename(unfinished, path)
    }

    fn file(&self, name: &str) -> Result<PathBuf> {
        if !is_valid_name(name) {
            return Err(bad_id(format!("'{name:.140}' is not the id of a trace")));
        }
        Ok(self.path.join(format!("trace_{name}.json")))
    }

    /// The newest first. The folder exists only once it has had a trace, and a file may be deleted
    /// at any time, so what cannot be read is left out.
    fn files(&self) -> Vec<TraceFile> {
        let describe = |entry: fs::DirEntry| {
            let file_name = entry.file_name();
            let name =
                file_name.to_str()?.strip_prefix("trace_")?.strip_suffix(".json")?.to_owned();
            let metadata = entry.metadata().ok()?;
            let modified = metadata.modified().ok()?;
            Some(TraceFile { name, path: entry.path(), modified, bytes: metadata.len() })
        };
        let Ok(entries) = fs::read_dir(&self.path) else { return Vec::new() };
        let mut files: Vec<_> = entries.flatten().filter_map(describe).collect();
        files.sort_by(|a, b| (b.modified, &b.name).cmp(&(a.modified, &a.name)));
        files
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folder_is_bounded_and_only_traces_are_removed() {
        let dir = tempfile::tempdir().unwrap();
        let folder = TraceFolder::new(dir.path().into());
        let count = || fs::read_dir(&dir).unwrap().count();
        fs::write(dir.path().join("notes.json"), "mine").unwrap();
        for index in 0..MAX_TRACES + 5 {
            folder.keep(&format!("{index:04}"), b"{}");
        }
        assert_eq!(count(), MAX_TRACES + 1);
        assert!(!dir.path().join("trace_0000.json").exists());

        let large = fs::File::create(dir.path().join("trace_large.json")).unwrap();
        large.set_len(MAX_FOLDER_BYTES).unwrap();
        folder.keep("newest", b"{}");
        assert!(dir.path().join("trace_newest.json").exists() && count() == 2);
    }

    #[test]
    fn a_name_cannot_leave_the_folder() {
        let task = TaskId::from_random(1);
        assert_eq!(name(&"reply-1".into(), &task), "reply-1");
        for odd in ["../x", "", "a.b", &"x".repeat(100)] {
            assert_eq!(name(&odd.into(), &task), task.as_str());
        }
    }
}
