//! Runners' standard error: a bounded file for all of it, and the last lines for failures.

use std::collections::VecDeque;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;

use exo_types::{Diagnostic, DiagnosticKind, RunnerId, RunnerStatus};
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// At this size the log replaces its one predecessor.
const MAX_LOG_BYTES: u64 = 4 << 20;
const TAIL_LINES: usize = 4;

/// Reads a line, or the next `limit` bytes of a longer one. Returns false at the end.
pub(super) async fn read_line(
    reader: &mut (impl AsyncBufRead + Unpin),
    limit: u64,
    line: &mut Vec<u8>,
) -> bool {
    line.clear();
    reader.take(limit).read_until(b'\n', line).await.is_ok_and(|count| count > 0)
}

pub(crate) struct StderrLog {
    path: PathBuf,
    file: Mutex<Option<File>>,
}

impl StderrLog {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: Mutex::new(None) }
    }

    pub fn append(&self, runner: &RunnerId, line: &str) {
        // A full disk must not stop a model, and the tail still has the last lines.
        if let Err(error) = self.write(&format!("{runner:.8} {}\n", line.trim_end())) {
            tracing::debug!("cannot write {}: {error}", self.path.display());
        }
    }

    fn write(&self, line: &str) -> io::Result<()> {
        let mut slot = self.file.lock();
        let mut file = match slot.take() {
            Some(file) => file,
            None => {
                self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
                OpenOptions::new().create(true).append(true).open(&self.path)?
            }
        };
        file.write_all(line.as_bytes())?;
        if file.metadata()?.len() >= MAX_LOG_BYTES {
            return fs::rename(&self.path, self.path.with_extension("old.log"));
        }
        *slot = Some(file);
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Tail(VecDeque<String>);

impl Tail {
    pub fn push(&mut self, line: &str) {
        if !line.trim().is_empty() {
            if self.0.len() == TAIL_LINES {
                self.0.pop_front();
            }
            self.0.push_back(line.trim_end().into());
        }
    }

    /// The lines, ready to end a sentence.
    pub fn quote(&self) -> String {
        let lines = Vec::from(self.0.clone()).join(" | ");
        if lines.is_empty() { lines } else { format!("; its last output was: {lines}") }
    }

    pub fn failure(&self, message: String, permanent: bool) -> RunnerStatus {
        let mut diagnostics: Vec<Diagnostic> = Vec::new();
        for line in self.0.iter().chain([&message]) {
            if let Some(kind) = diagnose(line)
                && diagnostics.iter().all(|known| known.kind != kind)
            {
                let evidence = self.0.clone().into();
                diagnostics.push(Diagnostic { message: line.clone(), evidence, kind });
            }
        }
        RunnerStatus::Failed { error_message: Some(message), diagnostics, permanent }
    }
}

/// Recognises MLX's words for the failures that exo's clients know by name.
fn diagnose(line: &str) -> Option<DiagnosticKind> {
    if line.contains("[METAL]") && line.contains("GPU Timeout") {
        return Some(DiagnosticKind::MetalGpuTimeout);
    }
    let (_, ring) = line.split_once("[ring]")?;
    let errno = ring.split_once("errno").filter(|_| ring.contains("Receiving"));
    Some(match errno.and_then(|(_, number)| number.trim().parse().ok()) {
        None => DiagnosticKind::RingTransportError,
        Some(error_number) => {
            let error = io::Error::from_raw_os_error(error_number);
            DiagnosticKind::RingSocketReceivingError {
                error_number,
                error_name: format!("{:?}", error.kind()),
                error_description: error.to_string(),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_two_bounded_files() {
        let folder = tempfile::tempdir().unwrap();
        let log = StderrLog::new(folder.path().join("logs/stderr.log"));
        let line = "x".repeat(1 << 20);
        (0..13).for_each(|_| log.append(&"runner".into(), &line));
        let files = fs::read_dir(folder.path().join("logs")).unwrap();
        let mut mebibytes: Vec<_> =
            files.map(|file| file.unwrap().metadata().unwrap().len() >> 20).collect();
        mebibytes.sort();
        assert_eq!(mebibytes, [1, 4]);
    }

    #[test]
    fn a_failure_carries_known_causes_and_the_last_lines() {
        let mut tail = Tail::default();
        let ring = "[ring] Receiving from socket 7 failed with errno 32";
        ["one", "two", "\n", ring, ring, "five"].iter().for_each(|line| tail.push(line));
        assert!(tail.quote().starts_with("; its last output was: two | [ring]"));
        let RunnerStatus::Failed { diagnostics, .. } = tail.failure("died".into(), false) else {
            panic!("not a failure");
        };
        let [Diagnostic { kind, evidence, .. }] = &diagnostics[..] else {
            panic!("{diagnostics:?}")
        };
        assert!(matches!(kind, DiagnosticKind::RingSocketReceivingError { error_number: 32, .. }));
        assert_eq!(evidence.len(), 4);
        let timeout = "[METAL] Command buffer execution failed: Caused GPU Timeout Error";
        assert_eq!(diagnose(timeout), Some(DiagnosticKind::MetalGpuTimeout));
    }
}
