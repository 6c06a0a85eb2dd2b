//! Models on disk and how they get there: model folders, the catalogue, downloads and
//! copies between peers. Never touches MLX or zenoh; the node supplies the link as [`Peers`].

mod adapters;
mod cache;
mod catalog;
mod client;
mod config;
mod download;
mod error;
mod faults;
mod fetch;
mod folders;
mod gguf;
mod hash;
mod layouts;
mod links;
mod manifest;
mod need;
mod peers;
mod pipelines;
mod retry;
mod revision;
mod tokenizer;
mod usage;
mod vetting;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::time::SystemTime;

use exo_types::{ModelCard, ModelId};
use parking_lot::Mutex;

pub use catalog::CardFiles;
pub use client::SearchResult;
pub use config::{Dirs, HubConfig, TokenSource, check_switches, is_offline};
pub use download::{Pulled, Staged};
pub use error::{ErrorKind, HubError, Result};
pub use exo_types::DownloadProgress;
pub use fetch::{fetch_blocking, fetch_part_blocking, find_base_blocking};
pub use folders::{Folders, Holding, Located, free_bytes};
pub use links::Linked;
pub use need::Need;
pub use peers::Peers;
pub use revision::Revision;
pub use tokenizer::{TokenizerFiles, fetch_tokenizer_blocking, gguf_of_headers};
pub use usage::{FolderId, LocalCopy};

/// One machine's view of models. Cheap to make and to clone; its async methods need tokio.
#[derive(Clone)]
pub struct Hub(Arc<Shared>);

struct Shared {
    config: HubConfig,
    client: tokio::sync::OnceCell<client::Client>,
    bundled: OnceLock<Vec<ModelCard>>,
    card_warnings: Mutex<Vec<String>>,
    /// By model and the time its folder last changed, if it has one.
    described: cache::Recent<(ModelId, Option<SystemTime>), ModelCard>,
    remotes: cache::Recent<ModelId, Arc<download::Remote>>,
    /// By folder.
    checked: Mutex<BTreeMap<PathBuf, faults::Checked>>,
    jobs: Mutex<HashMap<ModelId, Weak<download::Job>>>,
    /// Those that build another revision beside the one in use.
    upgrades: Mutex<HashMap<ModelId, Weak<download::Job>>>,
    chosen: Mutex<BTreeMap<ModelId, Revision>>,
    peers: Mutex<Option<Arc<dyn Peers>>>,
}

impl Hub {
    pub fn new(config: HubConfig) -> Self {
        Self(Arc::new(Shared {
            config,
            client: Default::default(),
            bundled: OnceLock::new(),
            card_warnings: Mutex::default(),
            described: cache::Recent::new(),
            remotes: cache::Recent::new(),
            checked: Mutex::default(),
            jobs: Mutex::default(),
            upgrades: Mutex::default(),
            chosen: Mutex::default(),
            peers: Mutex::default(),
        }))
    }

    pub fn config(&self) -> &HubConfig {
        &self.0.config
    }

    pub fn folders(&self) -> &Folders {
        &self.0.config.folders
    }

    /// The only way to the Hub, so that being offline rules out every request.
    async fn client(&self, purpose: &str) -> Result<&client::Client> {
        if self.config().offline {
            return Err(HubError::not_found(format!(
                "cannot {purpose} while offline (--offline, EXO_OFFLINE or HF_HUB_OFFLINE)"
            )));
        }
        let config = self.config().clone();
        self.0.client.get_or_try_init(|| blocking(|| client::Client::new(config))).await
    }
}

/// Starts `work` at once, on a thread that may block.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> {
    let thread = tokio::task::spawn_blocking(work);
    async {
        match thread.await {
            Ok(value) => value,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop the caller too.
            Err(_) => std::future::pending().await,
        }
    }
}
