//! Who is alive, and who is master.
//!
//! The master is the most senior live node. Every node works that out from the beacons that it
//! hears, so there are no rounds to wait for. Two nodes may disagree for a moment; that is
//! harmless, because a master takes over whatever its nodes already run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use exo_types::NodeId;

use crate::protocol::{Beacon, Seniority};
use crate::timing::{DISSENT_LIMIT, JOIN_WAIT, SILENCE_LIMIT, Time};

/// How a peer left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// Its process ended, so its runners are gone.
    Closed,
    /// It may yet come back with its runners intact.
    Silent,
}

struct Peer {
    beacon: Beacon,
    met: Time,
    heard: Time,
    /// Since when it has followed another master than ours.
    dissenting_since: Option<Time>,
}

impl Peer {
    fn new(now: Time, beacon: Beacon) -> Self {
        Self { beacon, met: now, heard: now, dissenting_since: None }
    }

    fn is_stranger(&self, now: Time) -> bool {
        self.dissenting_since.is_some_and(|since| now > since + DISSENT_LIMIT)
    }
}

pub(crate) struct Membership {
    id: NodeId,
    pub seniority: Seniority,
    peers: BTreeMap<NodeId, Peer>,
}

impl Membership {
    pub fn new(id: NodeId, seniority: Seniority) -> Self {
        Self { id, seniority, peers: BTreeMap::new() }
    }

    /// Records a beacon, unless a later one has overtaken it.
    pub fn hear(&mut self, now: Time, from: &NodeId, beacon: Beacon) -> Heard {
        let Some(peer) = self.peers.get_mut(from) else {
            self.peers.insert(from.clone(), Peer::new(now, beacon));
            return Heard::Newcomer;
        };
        if peer.beacon.incarnation != beacon.incarnation {
            *peer = Peer::new(now, beacon);
            return Heard::Restarted;
        }
        if beacon.sequence <= peer.beacon.sequence {
            return Heard::Stale;
        }
        (peer.beacon, peer.heard) = (beacon, now);
        Heard::Again
    }

    pub fn forget(&mut self, node: &NodeId) {
        self.peers.remove(node);
    }

    pub fn forget_silent(&mut self, now: Time) {
        self.peers.retain(|_, peer| now <= peer.heard + SILENCE_LIMIT);
    }

    /// After this node was frozen, the silence was its own and its state is the stalest, so it
    /// goes to the back of the line.
    pub fn wake(&mut self, now: Time) {
        for peer in self.peers.values_mut() {
            (peer.heard, peer.dissenting_since) = (now, None);
            let behind = peer.beacon.seniority.since_ms.saturating_add(1);
            self.seniority.since_ms = self.seniority.since_ms.max(behind);
        }
    }

    /// A stranger stands only if it is a master itself: one that follows a node which we cannot
    /// hear would never lead us.
    pub fn elect(&mut self, now: Time) -> NodeId {
        let candidates = self
            .peers
            .iter()
            .filter(|(id, peer)| peer.beacon.master == **id || !peer.is_stranger(now))
            .map(|(id, peer)| (id, peer.beacon.seniority));
        let key =
            |&(id, seniority): &(_, Seniority)| (seniority.forced, Reverse(seniority.since_ms), id);
        let own = (&self.id, self.seniority);
        let master = candidates.chain([own]).max_by_key(key).unwrap_or(own).0.clone();
        for peer in self.peers.values_mut() {
            peer.dissenting_since =
                (peer.beacon.master != master).then(|| peer.dissenting_since.unwrap_or(now));
        }
        master
    }

    pub fn beacon(&self, node: &NodeId) -> Option<&Beacon> {
        self.peers.get(node).map(|peer| &peer.beacon)
    }

    pub fn last_heard(&self, node: &NodeId) -> Option<Time> {
        self.peers.get(node).map(|peer| peer.heard)
    }

    /// The peers that were first heard so lately that some news of them may be on its way.
    pub fn newcomers(&self, now: Time) -> impl Iterator<Item = &NodeId> {
        self.peers.iter().filter(move |(_, peer)| now <= peer.met + JOIN_WAIT).map(|(id, _)| id)
    }

    /// This node and the live peers that share its master, or soon will.
    pub fn members(&self, now: Time) -> impl Iterator<Item = &NodeId> {
        let peers = self.peers.iter().filter(move |(_, peer)| !peer.is_stranger(now));
        peers.map(|(id, _)| id).chain([&self.id])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Heard {
    Newcomer,
    Restarted,
    Again,
    Stale,
}
