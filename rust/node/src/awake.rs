//! Keeps a Mac from idle sleep while its node has work. A Mac that nobody touches falls asleep,
//! and takes every split model with it. The display, the lid and the Sleep command are left alone.

use std::ffi::OsStr;
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_cluster::is_ongoing;
use exo_types::{Backend, NodeId, State};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::config::NodeConfig;
use crate::downloads::Downloads;
use crate::generation::Generator;
use crate::runners::Runners;
use crate::tasks::Tasks;

const PROGRAM: &str = "caffeinate";
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// A Mac whose idle time is already up may sleep as soon as it is let. This bridges the gaps
/// between a download and its load, a runner and the next, and an agent's requests.
const LINGER: Duration = Duration::from_secs(60);

/// The parts of the node that may have work.
pub(crate) struct Work {
    pub cluster: Arc<Cluster>,
    pub runners: Arc<Runners>,
    pub generator: Arc<Generator>,
    pub downloads: Downloads,
}

impl Work {
    pub fn keep_awake(self, config: &NodeConfig, tasks: &Tasks) {
        let is_mac = cfg!(target_os = "macos") || config.backends.contains(&Backend::MlxMetal);
        if !(is_mac && config.keep_awake) {
            return;
        }
        tasks.spawn(async move {
            let mut assertion = Assertion::default();
            loop {
                let outcome = assertion.update(PROGRAM.as_ref(), Instant::now(), self.is_there());
                if let Err(error) = outcome {
                    tracing::warn!("cannot run {PROGRAM}, so this Mac may fall asleep: {error}");
                    if error.kind() == io::ErrorKind::NotFound {
                        return;
                    }
                    sleep(LINGER).await;
                }
                sleep(CHECK_PERIOD).await;
            }
        });
    }

    fn is_there(&self) -> bool {
        let id = &self.cluster.id;
        self.generator.take_activity()
            || !self.runners.is_empty()
            || self.downloads.statuses().borrow().values().any(is_ongoing)
            || self.cluster.read(|machine| may_be_copied_from(&machine.replica().state, id))
    }
}

/// Whether some node is downloading a model that this one has.
fn may_be_copied_from(state: &State, node: &NodeId) -> bool {
    let mut ongoing = state.downloads.values().flatten().filter(|download| is_ongoing(download));
    ongoing.any(|it| state.download(node, it.model_id()).is_some_and(|own| own.is_complete()))
}

/// macOS's power assertion, which a child process holds. Dropping this releases it.
#[derive(Default)]
struct Assertion {
    holder: Option<Child>,
    needed_until: Option<Instant>,
}

impl Assertion {
    fn update(&mut self, program: &OsStr, now: Instant, has_work: bool) -> io::Result<()> {
        if has_work {
            self.needed_until = Some(now + LINGER);
        }
        if self.needed_until.is_none_or(|until| now >= until) {
            self.holder = None;
        } else if !self.holder.as_mut().is_some_and(|it| matches!(it.try_wait(), Ok(None))) {
            let mut command = Command::new(program);
            // -i is against idle sleep alone. With -w it ends with this process, even a killed one.
            command.args(["-i", "-w", &std::process::id().to_string()]);
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            self.holder = Some(command.process_group(0).kill_on_drop(true).spawn()?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use exo_types::{Download, DownloadKind, ModelCard, Shard};

    use super::*;

    /// It takes any arguments and ends at once, as a `caffeinate` that someone has killed would.
    const STAND_IN: &str = "true";

    #[tokio::test]
    async fn the_assertion_is_held_from_the_first_work_until_a_while_after_the_last() {
        let (mut assertion, start) = (Assertion::default(), Instant::now());
        let steps = [(0, false), (1, true), (60, false), (61, false), (62, true), (200, true)];
        let held = steps.map(|(seconds, has_work)| {
            let now = start + Duration::from_secs(seconds);
            assertion.update(STAND_IN.as_ref(), now, has_work).unwrap();
            assertion.holder.is_some()
        });
        assert_eq!(held, [false, true, true, false, true, true]);

        assertion.holder.as_mut().unwrap().wait().await.unwrap();
        assertion.update(STAND_IN.as_ref(), start, true).unwrap();
        assert!(assertion.holder.unwrap().id().is_some(), "one that has ended is replaced");
    }

    #[test]
    fn a_node_stays_awake_for_a_peer_that_fetches_what_it_has() {
        let card = Arc::new(ModelCard::new("a/b".parse().unwrap(), 100, 2, 8));
        let mut state = State::default();
        let mut set = |node: &str, kind| {
            let (node_id, shard_metadata) = (node.into(), Shard::whole(card.clone()));
            let download = Download { node_id, shard_metadata, model_directory: "".into(), kind };
            state.downloads.insert(node.into(), vec![Arc::new(download)]);
            ["holder", "other"].map(|node| may_be_copied_from(&state, &node.into()))
        };
        let complete = || DownloadKind::Completed { total: 100.into(), read_only: false };
        let ongoing = DownloadKind::Ongoing { download_progress: Default::default() };
        assert_eq!(set("holder", complete()), [false, false]);
        assert_eq!(set("peer", ongoing), [true, false]);
        assert_eq!(set("peer", complete()), [false, false]);
    }
}
