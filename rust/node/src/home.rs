//! The node's claim on its home folder, and the id that it keeps there.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;

use exo_types::NodeId;

use crate::error::{NodeError, Result};

/// The first word of the id file, which names its format.
const FORMAT: &str = "exo-node-id-1";
pub(crate) const ID_FILE: &str = "node_id";

/// Keeps other nodes out of the folder until it is dropped.
pub(crate) struct Home {
    pub id: NodeId,
    pub warning: Option<String>,
    _lock: File,
}

impl Home {
    pub fn claim(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        let unusable =
            |error| NodeError::Startup(format!("cannot use the folder {shown}: {error}"));
        fs::create_dir_all(folder).map_err(unusable)?;
        let lock = File::options().create(true).append(true).open(folder.join("node.lock"));
        let lock = lock.map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => unusable(error),
            TryLockError::WouldBlock => NodeError::Startup(format!(
                "another node is already using {shown}; give this one its own EXO_HOME"
            )),
        })?;

        let path = folder.join(ID_FILE);
        let warning = match fs::read(&path).map(|bytes| parse(&bytes)) {
            Ok(Some(id)) => return Ok(Self { id, warning: None, _lock: lock }),
            Ok(None) => Some(format!("{} was damaged, so this node has a new id", path.display())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(unusable(error)),
        };
        // The top bit is set, so that every id has 32 digits and a short one is a torn one.
        let id = NodeId::from(format!("{:x}", rand::random::<u128>() | 1 << 127));
        write(&path, &id).map_err(|error| {
            NodeError::Startup(format!("cannot save the node's id in {}: {error}", path.display()))
        })?;
        Ok(Self { id, warning, _lock: lock })
    }
}

/// The id of the node that uses the folder, or last did.
pub(crate) fn stored_id(folder: &Path) -> Option<NodeId> {
    parse(&fs::read(folder.join(ID_FILE)).ok()?)
}

fn parse(bytes: &[u8]) -> Option<NodeId> {
    let id = std::str::from_utf8(bytes).ok()?.strip_prefix(FORMAT)?.trim();
    let bits = u128::from_str_radix(id, 16).ok()?;
    (id.len() == 32 && format!("{bits:x}") == id).then(|| id.into())
}

fn write(path: &Path, id: &NodeId) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{FORMAT} {id}")?;
    exo_host::disk::sync(&file)?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_lasts_and_the_folder_has_one_owner() {
        let folder = tempfile::tempdir().unwrap();
        let first = Home::claim(folder.path()).unwrap();
        let error = Home::claim(folder.path()).err().unwrap();
        assert!(error.to_string().contains("another node is already using"));
        let id = first.id.clone();
        drop(first);
        assert_eq!(Home::claim(folder.path()).unwrap().id, id);
    }

    #[test]
    fn a_file_torn_anywhere_is_noticed() {
        let whole = format!("{FORMAT} {}", "f".repeat(32));
        assert!(parse(whole.as_bytes()).is_some());
        assert!((0..whole.len()).all(|end| parse(&whole.as_bytes()[..end]).is_none()));

        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(ID_FILE), &whole[..30]).unwrap();
        assert!(Home::claim(folder.path()).unwrap().warning.unwrap().contains("damaged"));
    }
}
