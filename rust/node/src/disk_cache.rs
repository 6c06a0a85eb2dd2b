//! Empties the prefix cache on disk, which runners fill, on this node and on the others.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use exo_net::Net;
use exo_types::NodeId;
use futures::future::join_all;

use crate::cluster::Cluster;
use crate::error::{NodeError, Result};
use crate::peer::{decode, encode};
use crate::tasks::{Tasks, blocking};

const SERVICE: &str = "clear-disk-cache";
/// The names of the runners' files, and of the one that is being written.
const SUFFIX: &[u8] = b".kv";
const DRAFT: &str = "draft";
const CLEARING_LIMIT: Duration = Duration::from_secs(60);

pub struct DiskCache {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) net: Net,
    pub(crate) folder: PathBuf,
}

impl DiskCache {
    pub(crate) fn serve(self: &Arc<Self>, tasks: &Tasks) -> Result<()> {
        let cache = self.clone();
        tasks.spawn(self.net.listen(SERVICE)?.answer(move |_, _| {
            let cache = cache.clone();
            async move { encode(&cache.clear_here().await) }
        }));
        Ok(())
    }

    /// On every member of the cluster, since each rank keeps a copy. Returns the bytes freed.
    /// A node that fails does not keep the others from being cleared.
    pub async fn clear(&self) -> Result<u64> {
        let members = self.cluster.read(|machine| machine.members());
        join_all(members.iter().map(|member| self.clear_on(member))).await.into_iter().sum()
    }

    async fn clear_on(&self, node: &NodeId) -> Result<u64> {
        if *node == self.cluster.id {
            return self.clear_here().await;
        }
        let ask = async {
            decode::<Result<u64>>(
                &self.net.request(node.as_str(), SERVICE, Bytes::new(), CLEARING_LIMIT).await?,
            )
        };
        let name = self.cluster.name(node);
        let failed = |cause: String| format!("node {name} has not cleared its cache: {cause}");
        match ask.await {
            Ok(answer) => answer.map_err(|error| NodeError::Storage(failed(error.to_string()))),
            Err(cause) => Err(NodeError::Unavailable(failed(cause.to_string()))),
        }
    }

    async fn clear_here(&self) -> Result<u64> {
        let folder = self.folder.clone();
        blocking(move || clear_disk_cache(&folder)).await?
    }
}

/// Returns the bytes freed. Runners may be using the folder, and it may be a link to one with other
/// files. Its subfolder stays, which has only digests of weights, and those are slow to compute.
pub fn clear_disk_cache(folder: &Path) -> Result<u64> {
    let remove_files = || {
        let mut freed = 0;
        for entry in unless_gone(fs::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name();
            if name != DRAFT && !name.as_encoded_bytes().ends_with(SUFFIX) {
                continue;
            }
            if let Some(file) = unless_gone(entry.metadata())?.filter(|file| !file.is_dir()) {
                freed += unless_gone(fs::remove_file(entry.path()))?.map_or(0, |()| file.len());
            }
        }
        Ok(freed)
    };
    remove_files().map_err(|error: io::Error| {
        NodeError::Storage(format!("cannot clear {}: {error}", folder.display()))
    })
}

/// A runner may have evicted the file meanwhile.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
