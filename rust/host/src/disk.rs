//! Room on a disk, and writes that last.

use std::fs::File;
use std::io;
use std::path::Path;

use exo_types::DiskUsage;

/// Of the disk that holds, or would hold, `path`.
pub fn usage(path: &Path) -> Option<DiskUsage> {
    path.ancestors().find_map(|folder| usage_at(folder).ok())
}

#[cfg(not(target_os = "macos"))]
fn usage_at(path: &Path) -> io::Result<DiskUsage> {
    let disk = rustix::fs::statvfs(path)?;
    Ok(in_bytes(disk.f_frsize, disk.f_blocks, disk.f_bavail))
}

/// There `statvfs` counts blocks in 32 bits, which wraps on a large network share.
#[cfg(target_os = "macos")]
fn usage_at(path: &Path) -> io::Result<DiskUsage> {
    let disk = rustix::fs::statfs(path)?;
    Ok(in_bytes(disk.f_bsize.into(), disk.f_blocks, disk.f_bavail))
}

fn in_bytes(block_size: u64, total: u64, available: u64) -> DiskUsage {
    let bytes = |blocks: u64| blocks.saturating_mul(block_size).into();
    DiskUsage { total: bytes(total), available: bytes(available) }
}

/// Waits until the file is on its disk, as far as the file system can promise that.
pub fn sync(file: &File) -> io::Result<()> {
    or_plain_sync(file.sync_all(), file)
}

/// On macOS `sync_all` is `F_FULLFSYNC`, which SMB and FUSE mounts do not have.
fn or_plain_sync(full_sync: io::Result<()>, file: &File) -> io::Result<()> {
    match full_sync.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::ENOTSUP | libc::EINVAL | libc::ENOTTY)) => Ok(rustix::fs::fsync(file)?),
        _ => full_sync,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_without_full_sync_is_no_error_and_a_full_one_is() {
        let file = tempfile::tempfile().unwrap();
        let after = |code| or_plain_sync(Err(io::Error::from_raw_os_error(code)), &file);
        assert!(after(libc::ENOTSUP).is_ok() && after(libc::EINVAL).is_ok());
        assert_eq!(after(libc::ENOSPC).unwrap_err().kind(), io::ErrorKind::StorageFull);
    }

    #[test]
    fn a_folder_that_is_yet_to_be_made_has_its_parents_disk() {
        let folder = tempfile::tempdir().unwrap();
        let total = |path: &Path| usage(path).unwrap().total.in_bytes;
        assert_eq!(total(&folder.path().join("a/b")), total(folder.path()));
        assert!(total(folder.path()) > 0);
    }
}
