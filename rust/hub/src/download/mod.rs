//! Brings a model's files here, from peers where possible and from the Hub otherwise.

mod carry;
mod damage;
mod encoder;
mod job;
mod partial;
mod plan;
mod repair;
mod source;
mod upgrade;
mod vet;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use exo_checkpoint::{DRAFT_HEAD_FILE, TokenizerFormat};
use exo_types::{DownloadProgress, ModelId};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

pub(crate) use damage::has_hash;
pub(crate) use job::{Job, Plan};
pub(crate) use plan::Remote;
pub use repair::Pulled;
pub use upgrade::Staged;

use crate::folders::missing_files;
use crate::manifest::{FileEntry, Manifest};
use crate::peers::Peer;
use crate::retry::{Failure, RetryPolicy};
use crate::{ErrorKind, Hub, HubError, Need, Result, blocking, free_bytes};
use partial::{Integrity, Partial};
use source::{PeerFailures, Source};

const PARALLEL_FILES: usize = 8;
/// How often the Hub may send a file with the wrong hash.
const MAX_CORRUPT_COPIES: u32 = 3;
/// For an upgrade to swap a model's folder.
const SWAP_POLL: Duration = Duration::from_millis(50);

impl Hub {
    /// The model's folder, as soon as it holds what is needed. Dropping the future stops the
    /// download, and the next call resumes it. Any number of calls and processes may overlap.
    pub async fn download(&self, model: &ModelId, need: &Need) -> Result<PathBuf> {
        loop {
            if let Some(dir) = self.present(model, need).await {
                return Ok(dir);
            }
            let session = self.session(model, need);
            tokio::select! {
                biased;
                () = session.job.superseded() => {}
                result = session.run(need) => return result,
            }
            tokio::time::sleep(SWAP_POLL).await;
        }
    }

    fn session<'a>(&'a self, model: &'a ModelId, need: &Need) -> Session<'a> {
        self.session_of(self.join_job(model), model, need)
    }

    fn session_of<'a>(&'a self, job: Arc<Job>, model: &'a ModelId, need: &Need) -> Session<'a> {
        let online = if self.config().offline {
            Err(self.offline_error(model, need))
        } else {
            Ok(job.online.clone())
        };
        Session { hub: self, model, job, online: Mutex::new(online), damaged: BTreeSet::new() }
    }

    /// The model's folder, if it holds what is needed already.
    pub async fn present(&self, model: &ModelId, need: &Need) -> Option<PathBuf> {
        let (hub, model, need) = (self.clone(), model.clone(), need.clone());
        blocking(move || hub.folders().find_for(&model, &need)).await.map(|folder| folder.dir)
    }

    /// Of the whole model, while some download of it runs. All zeros until its files are listed.
    pub fn progress(&self, model: &ModelId) -> Option<DownloadProgress> {
        Some(self.job(model)?.progress())
    }

    pub(crate) fn job(&self, model: &ModelId) -> Option<Arc<Job>> {
        self.0.jobs.lock().get(model).and_then(Weak::upgrade)
    }

    fn join_job(&self, model: &ModelId) -> Arc<Job> {
        let mut jobs = self.0.jobs.lock();
        jobs.retain(|_, job| job.strong_count() > 0);
        let job = jobs.get(model).and_then(Weak::upgrade).unwrap_or_default();
        jobs.insert(model.clone(), Arc::downgrade(&job));
        job
    }

    fn offline_error(&self, model: &ModelId, need: &Need) -> HubError {
        let lack = self.folders().existing(model).into_iter().find_map(|folder| {
            let file = missing_files(&folder.dir, need).into_iter().next()?;
            let lack = format!("{} is missing or incomplete", folder.dir.join(file).display());
            Some(self.fault(model).filter(|_| *need == Need::All).unwrap_or(lack))
        });
        let lack = lack.unwrap_or_else(|| match self.folders().find_for(model, need) {
            Some(_) => "no other node has it".into(),
            None => "it is not on this machine".into(),
        });
        HubError::not_found(format!(
            "cannot download {model} while offline (--offline, EXO_OFFLINE or HF_HUB_OFFLINE), and {lack}"
        ))
    }
}

/// One call of [`Hub::download`].
struct Session<'a> {
    hub: &'a Hub,
    model: &'a ModelId,
    job: Arc<Job>,
    /// A share of [`Job::online`], or why only peers can help now.
    online: Mutex<Result<Arc<()>>>,
    /// Files to fetch although the folder has them.
    damaged: BTreeSet<String>,
}

impl Session<'_> {
    async fn run(&self, need: &Need) -> Result<PathBuf> {
        let plan = self.plan().await?;
        // The small files come first: the index says which weights are needed, and a folder with
        // all its weights then has everything.
        let (weights, small): (Vec<_>, Vec<_>) =
            plan.manifest.files.iter().partition(|file| plan.manifest.is_own_weights(file));
        self.obtain_all(plan, small).await?;
        if plan.manifest.is_adapter() {
            self.vet_adapter(plan).await?;
        } else if *need != Need::Part && !plan.manifest.is_gguf() && !plan.manifest.is_pipeline() {
            self.vet(plan, &weights).await?;
            let dir = plan.dir.clone();
            blocking(move || TokenizerFormat::in_folder(&dir)).await?;
        }
        let (dir, wanted) = (plan.dir.clone(), need.clone());
        let names: Vec<_> = weights.iter().map(|file| file.name.clone()).collect();
        let unneeded = blocking(move || wanted.unneeded_files(&dir, &names)).await;
        let needed = weights.into_iter().filter(|file| !unneeded.contains(&file.name));
        let (optional, required) =
            needed.partition(|file| *need == Need::All && file.name == DRAFT_HEAD_FILE);
        self.obtain_all(plan, required).await?;
        if let Err(error) = self.obtain_all(plan, optional).await {
            tracing::warn!("{} has no draft head: {error}", self.model);
        }
        Ok(plan.dir.clone())
    }

    async fn obtain_all(&self, plan: &Plan, files: Vec<&FileEntry>) -> Result<()> {
        self.check_room(plan, &files)?;
        let transfers: Vec<_> = files.into_iter().map(|file| self.obtain(plan, file)).collect();
        stream::iter(transfers).buffer_unordered(PARALLEL_FILES).try_collect().await
    }

    fn check_room(&self, plan: &Plan, files: &[&FileEntry]) -> Result<()> {
        let lacking: u64 = files.iter().map(|file| file.size - file.bytes_in(&plan.dir)).sum();
        let free = free_bytes(&plan.dir);
        if lacking > free {
            let message = format!(
                "not enough disk space for {}: it needs {} MB more in {}, which has {} MB free; \
                 free some space or add a folder to EXO_MODELS_DIRS",
                self.model,
                lacking.div_ceil(1_000_000),
                plan.dir.display(),
                free / 1_000_000,
            );
            return Err(HubError::new(ErrorKind::Disk, message));
        }
        Ok(())
    }

    async fn obtain(&self, plan: &Plan, file: &FileEntry) -> Result<()> {
        let is_done = || !self.damaged.contains(&file.name) && file.is_in(&plan.dir);
        let Some(partial) = Partial::open(&plan.dir, file, &self.job, is_done).await? else {
            return Ok(());
        };
        // Another process may share the folder.
        if Manifest::stored(&plan.dir).is_some_and(|stored| !stored.is_same(&plan.manifest)) {
            let message = format!("{} got another revision while it arrived", self.model);
            return Err(HubError::unavailable(message));
        }
        if partial.length() == file.size
            && file.hash.is_some()
            && partial.finish(file.hash.as_ref()).await? == Integrity::Intact
        {
            return Ok(());
        }
        let mut failures = PeerFailures::default();
        loop {
            let start = partial.length();
            match self.source(Some(file), &failures).await? {
                Source::Hub(_claim) => match self.fetch(plan, file, &partial).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        self.give_up_on_hub(HubError::not_found(format!(
                            "{error}. If the revision that this download began at is gone, \
                             delete the download on every node"
                        )));
                    }
                    Err(error) if error.kind() != ErrorKind::Disk => self.give_up_on_hub(error),
                    done => return done,
                },
                Source::Peer(peer) => match self.copy(&peer, file, &partial).await {
                    Ok(Integrity::Intact) => return Ok(()),
                    Ok(Integrity::Corrupt) if start == 0 => {
                        tracing::warn!(
                            "node {} has a different or damaged {} of {}",
                            peer.name(),
                            file.name,
                            self.model
                        );
                        failures.exclude(&peer);
                    }
                    // The fault may lie in the part that we had before.
                    Ok(Integrity::Corrupt) => failures.add(&peer),
                    Err(error) if error.kind() == ErrorKind::Disk => return Err(error),
                    Err(_) if partial.length() > start => {}
                    Err(_) => failures.add(&peer),
                },
            }
        }
    }

    async fn copy(&self, peer: &Peer, file: &FileEntry, partial: &Partial) -> Result<Integrity> {
        let transfer = partial.append(peer.read(self.model, file, partial.length()), file.size);
        let hash = async {
            match &file.hash {
                Some(known) => Ok(known.clone()),
                None => peer.hash(self.model, file).await,
            }
        };
        // Both run to their end, so that the writer has stopped before another source is tried.
        let (transfer, hash) = tokio::join!(transfer, hash);
        transfer?;
        partial.finish(Some(&hash?)).await
    }

    async fn fetch(&self, plan: &Plan, file: &FileEntry, partial: &Partial) -> Result<()> {
        let client = self.hub.client(&format!("download {}", self.model)).await?;
        let revision =
            plan.manifest.revision.as_deref().expect("only a pinned download uses the Hub");
        let mut retries = client.retries(RetryPolicy::Download);
        for _ in 0..MAX_CORRUPT_COPIES {
            while let start = partial.length()
                && start < file.size
            {
                let attempt = async {
                    let bytes = client.next_range(start..file.size);
                    let body = client.open(self.model, revision, file, bytes.clone()).await?;
                    partial.append(body, bytes.end).await.map_err(Failure::from)
                };
                if let Err(failure) = attempt.await {
                    if partial.length() > start {
                        retries.reset();
                    }
                    retries.after(failure).await?;
                }
            }
            if partial.finish(file.hash.as_ref()).await? == Integrity::Intact {
                return Ok(());
            }
        }
        Err(HubError::invalid(format!(
            "{} of {} failed its hash check {MAX_CORRUPT_COPIES} times; a mirror or proxy may be altering it",
            file.name, self.model
        )))
    }

    fn hub_failure(&self) -> Option<HubError> {
        self.online.lock().as_ref().err().cloned()
    }

    /// A peer may still succeed, with a token or a route that this node lacks.
    fn give_up_on_hub(&self, error: HubError) {
        *self.online.lock() = Err(error);
    }
}
