//! Decides where a file comes from, so that the cluster takes it from the Hub once.
//!
//! There is no coordinator. A node raises a claim on the file and then asks its peers about theirs.
//! It withdraws if a peer with a lower id claims too, waits while one with a higher id does, and
//! goes to the Hub when none does. Of two nodes, at least one sees the other's claim, so only one
//! goes; the others copy the file from it while it arrives.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rand::seq::IteratorRandom;

use super::Session;
use super::job::Claim;
use crate::Result;
use crate::manifest::{FileEntry, MANIFEST_FILE};
use crate::peers::{ClaimState, Peer};

const CLAIM_POLL: Duration = Duration::from_millis(20);
/// After this long a peer's claim is ignored, at the price of a second fetch.
const CLAIM_LIMIT: Duration = Duration::from_secs(20);
const WAIT_POLL: Duration = Duration::from_millis(250);
/// How long a node without the Hub gives its peers to start the same download.
const PEER_GRACE: Duration = Duration::from_secs(3);
const MAX_PEER_FAILURES: u32 = 2;

pub(super) enum Source<'a> {
    Peer(Peer),
    Hub(Claim<'a>),
}

/// Counts each peer's failures to supply one file.
#[derive(Default)]
pub(super) struct PeerFailures(HashMap<String, u32>);

impl PeerFailures {
    pub fn add(&mut self, peer: &Peer) {
        *self.0.entry(peer.id.clone()).or_default() += 1;
    }

    pub fn exclude(&mut self, peer: &Peer) {
        self.0.insert(peer.id.clone(), MAX_PEER_FAILURES);
    }

    fn allow(&self, peer: &Peer) -> bool {
        self.0.get(&peer.id).is_none_or(|failures| *failures < MAX_PEER_FAILURES)
    }
}

impl Session<'_> {
    /// The source of `file`, or of the manifest for `None`.
    pub(super) async fn source<'a>(
        &'a self,
        file: Option<&'a FileEntry>,
        failures: &PeerFailures,
    ) -> Result<Source<'a>> {
        let name = file.map_or(MANIFEST_FILE, |file| &file.name);
        let mut claim = None;
        let mut since = Instant::now();
        loop {
            let peers = self.hub.peers().into_iter().filter(|peer| failures.allow(peer));
            let ask = |peer: Peer| async move { (peer.claim_state(self.model, file).await, peer) };
            let answers = futures::future::join_all(peers.map(ask).collect::<Vec<_>>()).await;
            let with = |wanted| {
                answers
                    .iter()
                    .filter(move |(claim_state, _)| *claim_state == wanted)
                    .map(|(_, peer)| peer)
            };
            let holder = with(ClaimState::Has).choose(&mut rand::thread_rng());
            if let Some(peer) = holder.or_else(|| with(ClaimState::Fetching).next()) {
                return Ok(Source::Peer(peer.clone()));
            }
            if let Some(error) = self.hub_failure() {
                claim = None;
                if answers.iter().any(|(claim_state, _)| *claim_state != ClaimState::Lacks) {
                    since = Instant::now();
                } else if answers.is_empty() || since.elapsed() > PEER_GRACE {
                    return Err(error);
                }
                tokio::time::sleep(WAIT_POLL).await;
                continue;
            }
            let claimants: Vec<&Peer> =
                with(ClaimState::Claiming).filter(|_| since.elapsed() < CLAIM_LIMIT).collect();
            match claim.take() {
                _ if claimants.iter().any(|peer| peer.has_priority()) => {}
                None => {
                    claim = Some(self.job.claim(name));
                    continue;
                }
                Some(ours) if claimants.is_empty() => return Ok(Source::Hub(ours.win())),
                Some(ours) => claim = Some(ours),
            }
            tokio::time::sleep(CLAIM_POLL).await;
        }
    }
}
