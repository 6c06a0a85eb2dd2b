//! The storage on disk: a JSON header line with the format and a checksum, then one record a line.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::replica::{Record, Replica};
use crate::context::unix_micros;
use crate::error::{Error, Result};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    #[serde(default)]
    blake3: String,
}

pub(super) struct Loaded {
    pub replica: Replica,
    /// Says what was wrong with the file, and where it was moved.
    pub damage: Option<String>,
}

pub(super) fn load(path: &Path) -> Result<Loaded> {
    let failed = |error| Error::Storage(format!("cannot read {}: {error}", path.display()));
    let mut replica = Replica::default();
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(Loaded { replica, damage: None });
        }
        other => other.map_err(failed)?,
    };
    let (header, body) = bytes.split_at(bytes.iter().position(|b| *b == b'\n').unwrap_or(0));
    let header = serde_json::from_slice::<Header>(header).ok();
    if let Some(Header { format, .. }) = header.as_ref().filter(|header| header.format > FORMAT) {
        return Err(Error::Storage(format!(
            "{} has format {format}, from a newer exo; this one reads format {FORMAT}. Update \
             exo, or move the file away",
            path.display()
        )));
    }
    let records = header
        .filter(|header| header.blake3 == blake3::hash(body).to_hex().as_str())
        .and_then(|_| parse_records(body));
    if let Some(records) = records {
        for record in records {
            replica.merge(record);
        }
        return Ok(Loaded { replica, damage: None });
    }
    let kept = with_suffix(path, &format!(".damaged-{}", unix_micros()));
    fs::rename(path, &kept).map_err(failed)?;
    let damage = format!(
        "{} is torn or corrupt, and was moved to {}. This node starts without what it stored, \
         and gets it back from any peer that has it",
        path.display(),
        kept.display()
    );
    Ok(Loaded { replica, damage: Some(damage) })
}

fn parse_records(body: &[u8]) -> Option<Vec<Record>> {
    serde_json::Deserializer::from_slice(body).into_iter().map(|record| record.ok()).collect()
}

/// Replaces the file in one step, and returns once the new one would survive a power cut.
pub(super) fn save(path: &Path, replica: &Replica) -> Result<()> {
    let temporary = with_suffix(path, ".new");
    replace(path, &temporary, replica).map_err(|error| {
        let _ = fs::remove_file(&temporary);
        let remedy = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "; the disk is full, so free some space"
            }
            _ => "",
        };
        Error::Storage(format!("cannot save {}: {error}{remedy}", path.display()))
    })
}

fn replace(path: &Path, temporary: &Path, replica: &Replica) -> io::Result<()> {
    let mut body = vec![b'\n'];
    for record in replica.records() {
        serde_json::to_writer(&mut body, record)?;
        body.push(b'\n');
    }
    let header = Header { format: FORMAT, blake3: blake3::hash(&body).to_string() };
    let folder = std::path::absolute(path)?.with_file_name("");
    fs::create_dir_all(&folder)?;
    let mut options = OpenOptions::new();
    let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(temporary)?;
    file.write_all(&[serde_json::to_vec(&header)?, body].concat())?;
    exo_host::disk::sync(&file)?;
    fs::rename(temporary, path)?;
    // Some file systems cannot sync a folder, and the new file is in place either way.
    let _ = File::open(folder).and_then(|folder| exo_host::disk::sync(&folder));
    Ok(())
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

#[cfg(test)]
mod tests {
    use super::super::replica::WriteStamp;
    use super::*;

    fn sample() -> Replica {
        let mut replica = Replica::default();
        for (key, value) in [("a", Some("line\nbreak é".to_owned())), ("gone", None)] {
            let stamp = WriteStamp { micros: 7, writer: u64::MAX };
            replica.merge(Record { key: key.to_owned(), stamp, value });
        }
        replica
    }

    #[test]
    fn a_file_cut_at_any_byte_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/storage");
        save(&path, &sample()).unwrap();
        assert_eq!(load(&path).unwrap().replica, sample());
        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            let Loaded { replica, damage } = load(&path).unwrap();
            assert!(damage.unwrap().contains("torn") && !path.exists(), "{length}");
            assert_eq!(replica, Replica::default());
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "{\"format\":2}\n").unwrap();
        assert!(load(file.path()).err().unwrap().to_string().contains("newer exo"));
        assert!(file.path().exists());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_full_disk_is_explained_and_the_old_file_stays() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("storage");
        save(&path, &sample()).unwrap();
        std::os::unix::fs::symlink("/dev/full", with_suffix(&path, ".new")).unwrap();
        let error = save(&path, &Replica::default()).unwrap_err();
        assert!(error.to_string().contains("the disk is full"), "{error}");
        assert_eq!(load(&path).unwrap().replica, sample());
    }
}
