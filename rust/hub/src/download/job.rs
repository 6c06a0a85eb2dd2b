//! What the downloads of one model on one node share, and show to peers.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_types::DownloadProgress;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};

use crate::manifest::Manifest;
use crate::peers::ClaimState;

/// The speed is the mean over about this long.
const SPEED_WINDOW: Duration = Duration::from_secs(5);
const SAMPLE_PERIOD: Duration = Duration::from_millis(250);

pub(crate) struct Plan {
    pub dir: PathBuf,
    pub manifest: Manifest,
}

/// Lives as long as some download of the model does.
#[derive(Default)]
pub(crate) struct Job {
    pub plan: OnceCell<Plan>,
    /// By file name. The manifest has a claim too, under its own file's name.
    claims: Mutex<HashMap<String, ClaimState>>,
    /// Each download that can still use the Hub holds a clone.
    pub(super) online: Arc<()>,
    meter: Mutex<Meter>,
    is_superseded: watch::Sender<bool>,
}

#[derive(Default)]
struct Meter {
    files: BTreeMap<String, FileMeter>,
    /// Times, and the bytes received by then.
    samples: VecDeque<(Instant, u64)>,
}

#[derive(Default)]
struct FileMeter {
    size: u64,
    on_disk: u64,
    received: u64,
    started: Option<Instant>,
}

/// Tells peers that this node means to fetch a file from the Hub, until it is dropped.
pub(super) struct Claim<'a> {
    job: &'a Job,
    name: &'a str,
}

impl Claim<'_> {
    pub fn win(self) -> Self {
        self.job.claims.lock().insert(self.name.to_owned(), ClaimState::Fetching);
        self
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.job.claims.lock().remove(self.name);
    }
}

impl Job {
    /// The caller holds the file's lock, so a name has one claim at most.
    pub(super) fn claim<'a>(&'a self, name: &'a str) -> Claim<'a> {
        self.claims.lock().insert(name.to_owned(), ClaimState::Claiming);
        Claim { job: self, name }
    }

    /// What to tell a peer about a file that is not complete here.
    pub fn claim_state(&self, name: &str) -> ClaimState {
        let unclaimed = if Arc::strong_count(&self.online) > 1 {
            ClaimState::Queued
        } else {
            ClaimState::Lacks
        };
        self.claims.lock().get(name).copied().unwrap_or(unclaimed)
    }

    /// Its plan is of a revision that the folder is about to lose.
    pub(super) fn supersede(&self) {
        self.is_superseded.send_replace(true);
    }

    pub(super) async fn superseded(&self) {
        // The sender is our own, and so outlives the wait.
        let _ = self.is_superseded.subscribe().wait_for(|it| *it).await;
    }

    pub(super) fn track(&self, plan: &Plan) {
        let files = plan.manifest.files.iter().map(|file| {
            (
                file.name.clone(),
                FileMeter {
                    size: file.size,
                    on_disk: file.bytes_in(&plan.dir),
                    ..Default::default()
                },
            )
        });
        *self.meter.lock() =
            Meter { files: files.collect(), samples: [(Instant::now(), 0)].into() };
    }

    /// Notes how long a file is, and how many of those bytes have just arrived.
    pub(super) fn record(&self, name: &str, on_disk: u64, received: u64) {
        if let Some(file) = self.meter.lock().files.get_mut(name) {
            file.on_disk = on_disk.min(file.size);
            file.received += received;
            file.started.get_or_insert_with(Instant::now);
        }
    }

    pub(super) fn progress(&self) -> DownloadProgress {
        let Meter { files, samples } = &mut *self.meter.lock();
        let sum = |field: fn(&FileMeter) -> u64| files.values().map(field).sum::<u64>();
        let received = sum(|file| file.received);
        while samples.get(1).is_some_and(|(time, _)| time.elapsed() > SPEED_WINDOW) {
            samples.pop_front();
        }
        let speed = samples.front().map_or(0.0, |(time, before)| rate(received - before, *time));
        if samples.back().is_some_and(|(time, _)| time.elapsed() > SAMPLE_PERIOD) {
            samples.push_back((Instant::now(), received));
        }
        let of_file = |file: &FileMeter| {
            let done = file.on_disk == file.size;
            let speed =
                file.started.filter(|_| !done).map_or(0.0, |time| rate(file.received, time));
            DownloadProgress {
                completed_files: done.into(),
                total_files: 1,
                ..figures(file.size, file.on_disk, file.received, speed)
            }
        };
        DownloadProgress {
            completed_files: files.values().filter(|file| file.on_disk == file.size).count(),
            total_files: files.len(),
            files: files.iter().map(|(name, file)| (name.clone(), of_file(file))).collect(),
            ..figures(sum(|file| file.size), sum(|file| file.on_disk), received, speed)
        }
    }
}

fn rate(bytes: u64, since: Instant) -> f64 {
    bytes as f64 / since.elapsed().as_secs_f64().max(1e-3)
}

fn figures(total: u64, on_disk: u64, received: u64, speed: f64) -> DownloadProgress {
    DownloadProgress {
        total: total.into(),
        downloaded: on_disk.into(),
        downloaded_this_session: received.into(),
        speed,
        eta_ms: if speed > 0.0 { ((total - on_disk) as f64 / speed * 1e3) as u64 } else { 0 },
        ..Default::default()
    }
}
