//! Who is alive, and who is master.
//!
//! The master is the most senior live node. Every node works that out from the beacons that it
//! hears, so there are no rounds to wait for. Two nodes may disagree for a moment; that is
//! harmless, because a master takes over whatever its nodes already run.
//!
//! No wall clock counts. Nodes compare uptimes only as they meet, when the younger takes a
//! position behind the older. The election goes by positions, which do not drift.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use exo_types::NodeId;

use crate::protocol::{Beacon, Seniority};
use crate::timing::{JOIN_WAIT, OTHER_MASTER_LIMIT, SILENCE_LIMIT, TICK, Time};

/// How a peer left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// Its process ended, so its runners are gone.
    Closed,
    /// It may yet come back with its runners intact.
    Silent,
}

/// What a beacon says about its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BeaconOutcome {
    NewPeer,
    RestartedPeer,
    KnownPeer,
    /// A later beacon has overtaken it, so it was ignored.
    Stale,
}

struct Peer {
    beacon: Beacon,
    first_heard: Time,
    last_heard: Time,
    /// Since when it has named another master than ours.
    other_master_since: Option<Time>,
}

impl Peer {
    fn new(now: Time, beacon: Beacon) -> Self {
        Self { beacon, first_heard: now, last_heard: now, other_master_since: None }
    }

    /// Too little by the time that its beacon took to arrive.
    fn uptime(&self, now: Time) -> Duration {
        Duration::from_millis(self.beacon.uptime_ms).saturating_add(now - self.last_heard)
    }

    /// Whether it joined so recently that its report and its position may still be on the way.
    fn is_new(&self, now: Time) -> bool {
        now <= self.first_heard + JOIN_WAIT
    }

    /// Whether it has named another master for too long to be about to switch to ours.
    fn follows_other_master(&self, now: Time) -> bool {
        self.other_master_since.is_some_and(|since| now > since + OTHER_MASTER_LIMIT)
    }
}

pub(crate) struct Membership {
    id: NodeId,
    pub seniority: Seniority,
    /// When this node started, or last woke from a pause.
    awake_since: Time,
    peers: BTreeMap<NodeId, Peer>,
}

impl Membership {
    pub fn new(id: NodeId, forced: bool) -> Self {
        let seniority = Seniority { forced, position: 0 };
        Self { id, seniority, awake_since: Time::ZERO, peers: BTreeMap::new() }
    }

    pub fn uptime(&self, now: Time) -> Duration {
        now - self.awake_since
    }

    /// Whether it may still be finding out which peers gave it up during its pause.
    pub fn has_just_woken(&self, now: Time) -> bool {
        self.awake_since > Time::ZERO && self.uptime(now) <= OTHER_MASTER_LIMIT + 2 * TICK
    }

    pub fn on_beacon(&mut self, now: Time, from: &NodeId, beacon: Beacon) -> BeaconOutcome {
        let outcome = self.record(now, from, beacon);
        let peer = &self.peers[from];
        if peer.is_new(now) && peer.uptime(now) > self.uptime(now) {
            self.seniority.move_behind(peer.beacon.seniority);
        }
        outcome
    }

    fn record(&mut self, now: Time, from: &NodeId, beacon: Beacon) -> BeaconOutcome {
        assert_ne!(*from, self.id, "a node sends itself no beacons");
        let Some(peer) = self.peers.get_mut(from) else {
            self.peers.insert(from.clone(), Peer::new(now, beacon));
            return BeaconOutcome::NewPeer;
        };
        if peer.beacon.incarnation != beacon.incarnation {
            *peer = Peer::new(now, beacon);
            return BeaconOutcome::RestartedPeer;
        }
        if beacon.sequence <= peer.beacon.sequence {
            return BeaconOutcome::Stale;
        }
        peer.beacon = beacon;
        peer.last_heard = now;
        BeaconOutcome::KnownPeer
    }

    pub fn remove(&mut self, node: &NodeId) {
        self.peers.remove(node);
    }

    pub fn remove_silent(&mut self, now: Time) {
        self.peers.retain(|_, peer| now <= peer.last_heard + SILENCE_LIMIT);
    }

    /// After this node was frozen, the silence was its own, so no peer times out. Its state is
    /// also the stalest, so it becomes the least senior.
    pub fn on_resume(&mut self, now: Time) {
        self.awake_since = now;
        for peer in self.peers.values_mut() {
            peer.last_heard = now;
            peer.other_master_since = None;
            self.seniority.move_behind(peer.beacon.seniority);
        }
    }

    /// Returns the master, and notes which peers name another.
    pub fn elect(&mut self, now: Time) -> NodeId {
        let mut best = election_key(&self.id, self.seniority);
        for (id, peer) in &self.peers {
            // A peer that follows a node which we cannot hear would never lead us.
            let is_candidate = peer.beacon.master == *id || !peer.follows_other_master(now);
            if is_candidate {
                best = best.max(election_key(id, self.expected_seniority(now, peer)));
            }
        }
        let (_, _, master) = best;
        let master = master.clone();
        for peer in self.peers.values_mut() {
            if peer.beacon.master == master {
                peer.other_master_since = None;
            } else {
                peer.other_master_since.get_or_insert(now);
            }
        }
        master
    }

    /// A new peer's first beacons come from before it had met the others. Taken at their word,
    /// they would make it master for a moment.
    fn expected_seniority(&self, now: Time, peer: &Peer) -> Seniority {
        let mut seniority = peer.beacon.seniority;
        if peer.is_new(now) {
            let own = (self.uptime(now), self.seniority);
            let others = self.peers.values().map(|it| (it.uptime(now), it.beacon.seniority));
            for (uptime, other) in others.chain([own]) {
                // The margin allows for a beacon's delay.
                if uptime > peer.uptime(now).saturating_add(TICK) {
                    seniority.move_behind(other);
                }
            }
        }
        seniority
    }

    pub fn beacon(&self, node: &NodeId) -> Option<&Beacon> {
        self.peers.get(node).map(|peer| &peer.beacon)
    }

    pub fn last_heard(&self, node: &NodeId) -> Option<Time> {
        self.peers.get(node).map(|peer| peer.last_heard)
    }

    /// The peers that joined so recently that their reports may still be on the way.
    pub fn new_peers(&self, now: Time) -> impl Iterator<Item = &NodeId> {
        let recent = self.peers.iter().filter(move |(_, peer)| peer.is_new(now));
        recent.map(|(id, _)| id)
    }

    pub fn last_arrival(&self) -> Option<Time> {
        self.peers.values().map(|peer| peer.first_heard).max()
    }

    /// This node and the live peers that share its master, or soon will.
    pub fn members(&self, now: Time) -> impl Iterator<Item = &NodeId> {
        let peers = self.peers.iter().filter(move |(_, peer)| !peer.follows_other_master(now));
        peers.map(|(id, _)| id).chain([&self.id])
    }
}

/// The greatest wins: a forced master, then the lowest position, then the greatest id.
fn election_key(id: &NodeId, seniority: Seniority) -> (bool, Reverse<u64>, &NodeId) {
    (seniority.forced, Reverse(seniority.position), id)
}
