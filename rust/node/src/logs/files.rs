//! Reads a log that is spread over rotated files, while it is being written.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{NodeError, Result};

const MAX_LINES: usize = 10_000;
/// Of one excerpt.
const MAX_BYTES: u64 = 1 << 20;
/// As many as `exo.cli.log` keeps.
const OLD_NODE_LOGS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogSource {
    Node,
    /// Their standard error.
    Runners,
}

impl LogSource {
    /// The file that is being written, in the folder of logs.
    pub(crate) fn path(self, folder: &Path) -> PathBuf {
        folder.join(match self {
            Self::Node => "exo.log",
            Self::Runners => "runner_log/stderr.log",
        })
    }

    fn paths_newest_first(self, folder: &Path) -> Vec<PathBuf> {
        let current = self.path(folder);
        let endings = match self {
            Self::Node => (1..=OLD_NODE_LOGS).map(|age| format!("log.{age}")).collect(),
            Self::Runners => vec!["old.log".to_owned()],
        };
        let old = endings.iter().map(|ending| current.with_extension(ending));
        [current.clone()].into_iter().chain(old).collect()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogQuery {
    pub source: LogSource,
    /// How many of the last lines to give, if there is no cursor.
    pub lines: usize,
    /// That of an earlier excerpt, to get what has been written since.
    pub cursor: Option<String>,
}

impl LogQuery {
    pub(super) fn validate(&self) -> Result<()> {
        let refuse =
            |param: &str, message| NodeError::InvalidParam { param: param.into(), message };
        if self.lines > MAX_LINES {
            return Err(refuse("lines", format!("lines must be at most {MAX_LINES}")));
        }
        if self.cursor.is_some() && self.place().is_none() {
            return Err(refuse("cursor", "the cursor is not that of an earlier answer".into()));
        }
        Ok(())
    }

    fn place(&self) -> Option<Place> {
        let (inode, offset) = self.cursor.as_ref()?.split_once('-')?;
        Some(Place { inode: inode.parse().ok()?, offset: offset.parse().ok()? })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LogExcerpt {
    /// Oldest first.
    pub lines: Vec<String>,
    pub cursor: String,
}

/// A file keeps its inode when rotation renames it.
#[derive(Clone, Copy, Default)]
struct Place {
    inode: u64,
    offset: u64,
}

struct Part {
    file: File,
    inode: u64,
    length: u64,
}

impl Part {
    fn read(&self, start: u64, count: u64) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (&self.file, Vec::new());
        file.seek(SeekFrom::Start(start))?;
        file.take(count).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Needs no node. A log that does not exist is empty.
pub fn read_log(folder: &Path, query: &LogQuery) -> Result<LogExcerpt> {
    query.validate()?;
    let read = || {
        let parts = open(query.source.paths_newest_first(folder))?;
        match query.place() {
            Some(place) => lines_after(&parts, place),
            None => last_lines(&parts, query.lines),
        }
    };
    let (lines, Place { inode, offset }) = read().map_err(|error: io::Error| {
        let path = query.source.path(folder);
        NodeError::Unavailable(format!("cannot read {}: {error}", path.display()))
    })?;
    Ok(LogExcerpt { lines, cursor: format!("{inode}-{offset}") })
}

fn open(paths: Vec<PathBuf>) -> io::Result<Vec<Part>> {
    let mut parts: Vec<Part> = Vec::new();
    for path in paths {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        let metadata = file.metadata()?;
        // A rotation meanwhile shows one file under two names.
        if parts.iter().all(|part| part.inode != metadata.ino()) {
            parts.push(Part { file, inode: metadata.ino(), length: metadata.len() });
        }
    }
    Ok(parts)
}

/// The length of the lines that have been ended.
fn ended_length(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)
}

fn split(bytes: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(bytes).lines().map(String::from).collect()
}

fn last_lines(parts: &[Part], count: usize) -> io::Result<(Vec<String>, Place)> {
    let (mut newest_first, mut place, mut budget) = (Vec::new(), Place::default(), MAX_BYTES);
    for (age, part) in parts.iter().enumerate() {
        let size = part.length.min(budget);
        let start = part.length - size;
        budget -= size;
        let mut bytes = part.read(start, size)?;
        if age == 0 {
            // The rest is still being written.
            bytes.truncate(ended_length(&bytes));
            place = Place { inode: part.inode, offset: start + bytes.len() as u64 };
        }
        let has_cut_line = start > 0;
        newest_first.extend(split(&bytes).into_iter().skip(has_cut_line.into()).rev());
        if newest_first.len() >= count || budget == 0 {
            break;
        }
    }
    Ok((newest_first.into_iter().take(count).rev().collect(), place))
}

/// A file that is gone was older than all that are left.
fn lines_after(parts: &[Part], mut place: Place) -> io::Result<(Vec<String>, Place)> {
    let age = parts.iter().position(|part| part.inode == place.inode);
    let unread = &parts[..age.map_or(parts.len(), |age| age + 1)];
    let (mut lines, mut budget) = (Vec::new(), MAX_BYTES);
    for (age, part) in unread.iter().enumerate().rev() {
        let goes_on = part.inode == place.inode && place.offset <= part.length;
        let start = if goes_on { place.offset } else { 0 };
        let mut bytes = part.read(start, budget.min(part.length - start))?;
        let is_finished = age > 0 && start + bytes.len() as u64 == part.length;
        let ended = ended_length(&bytes);
        // A line that no excerpt could hold comes in pieces.
        let is_piece = ended == 0 && bytes.len() as u64 == MAX_BYTES;
        if !is_finished && !is_piece {
            bytes.truncate(ended);
        }
        lines.extend(split(&bytes));
        budget -= bytes.len() as u64;
        place = Place { inode: part.inode, offset: start + bytes.len() as u64 };
        if !is_finished {
            break;
        }
    }
    Ok((lines, place))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn append(folder: &Path, text: &str) {
        let file = File::options().create(true).append(true).open(folder.join("exo.log"));
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn rotate(folder: &Path) {
        for pair in LogSource::Node.paths_newest_first(folder).windows(2).rev() {
            if pair[0].exists() {
                fs::rename(&pair[0], &pair[1]).unwrap();
            }
        }
    }

    fn read(folder: &Path, lines: usize, cursor: Option<&str>) -> Result<LogExcerpt> {
        let cursor = cursor.map(String::from);
        read_log(folder, &LogQuery { source: LogSource::Node, lines, cursor })
    }

    #[test]
    fn the_last_lines_reach_into_older_files() {
        let folder = tempfile::tempdir().unwrap();
        let last = |count| read(folder.path(), count, None).unwrap().lines;
        assert!(last(5).is_empty());
        append(folder.path(), "one\ntwo\ntorn");
        rotate(folder.path());
        append(folder.path(), "three\nfo");
        assert_eq!(last(3), ["two", "torn", "three"]);
        assert_eq!((last(0).len(), last(9).len()), (0, 4));
    }

    #[test]
    fn a_follower_gets_each_line_once_whatever_is_rotated_between_its_reads() {
        for seed in 0..20 {
            let (folder, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed));
            let mut cursor = read(folder.path(), 0, None).unwrap().cursor;
            let mut followed = Vec::new();
            let mut follow = || {
                let excerpt = read(folder.path(), 0, Some(&cursor)).unwrap();
                followed.extend(excerpt.lines);
                cursor = excerpt.cursor;
            };
            let written: Vec<_> = (0..40).map(|number| format!("line {number} é")).collect();
            for (number, line) in written.iter().enumerate() {
                if rng.gen_bool(0.3) {
                    rotate(folder.path());
                }
                append(folder.path(), line);
                if number % 4 == 0 || rng.gen_bool(0.3) {
                    follow();
                }
                append(folder.path(), "\n");
            }
            follow();
            assert_eq!(followed, written, "seed {seed}");
        }
    }

    #[test]
    fn an_excerpt_is_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let mut cursor = read(folder.path(), 0, None).unwrap().cursor;
        let (long, endless) = ("x".repeat(400_000), "y".repeat(MAX_BYTES as usize + 7));
        append(folder.path(), &format!("{endless}\n{long}\n{long}\n{long}\n"));
        let lengths = |lines: Vec<String>| lines.iter().map(String::len).collect::<Vec<_>>();
        assert_eq!(lengths(read(folder.path(), 9, None).unwrap().lines), [400_000; 2]);
        for expected in [&[1 << 20][..], &[7, 400_000, 400_000], &[400_000], &[]] {
            let excerpt = read(folder.path(), 0, Some(&cursor)).unwrap();
            assert_eq!(lengths(excerpt.lines), expected);
            cursor = excerpt.cursor;
        }
        assert!(read(folder.path(), MAX_LINES + 1, None).is_err());
        assert!(
            ["", "7", "a-b", "1--2"].iter().all(|it| read(folder.path(), 1, Some(it)).is_err())
        );
    }
}
