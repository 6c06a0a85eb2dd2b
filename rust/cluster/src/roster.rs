//! Who the members are by name, and how those that have gone left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use exo_types::{NodeId, NodeNames};

use crate::membership::Membership;
use crate::protocol::Introduction;
use crate::replica::ReplicaLog;
use crate::timing::Time;

/// A node that has left keeps its claim to its name for this long, so that the other node of its
/// host is not taken for it.
const REMEMBERED_FOR: Duration = Duration::from_secs(60 * 60);
const MAX_REMEMBERED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// It said that it was stopping.
    ShutDown,
    /// Its connection closed without a word.
    Closed,
    Silent,
    /// It went missing as this node woke, so the absence was probably this node's.
    Unwatched,
}

pub(crate) enum Movement {
    Joined(NodeId),
    /// It was up before this node, which is the one that has joined.
    Found(NodeId),
    Returned(NodeId),
    Left(NodeId, Exit),
}

struct Peer {
    /// Unset for a node of an earlier release, whose name is only in the state.
    name: Option<String>,
    /// How it will have left if nothing more is heard.
    exit: Exit,
    left_at: Option<Time>,
}

pub(crate) struct Roster {
    id: NodeId,
    pub own: Introduction,
    peers: BTreeMap<NodeId, Peer>,
    pub names: NodeNames,
    /// The replica's version when `names` was made. Unset once a peer has changed.
    named_at: Option<u64>,
}

impl Roster {
    pub fn new(id: NodeId, own: Introduction) -> Self {
        let names = NodeNames::new([(&id, own.name.as_str())]);
        Self { id, own, peers: BTreeMap::new(), names, named_at: None }
    }

    pub fn on_closed(&mut self, node: &NodeId) {
        if let Some(peer) = self.peers.get_mut(node).filter(|peer| peer.exit == Exit::Silent) {
            peer.exit = Exit::Closed;
        }
    }

    /// Brings the names up to date, and returns who has come and gone since the last call.
    pub fn update(&mut self, now: Time, members: &Membership, log: &ReplicaLog) -> Vec<Movement> {
        let mut movements = Vec::new();
        let mut num_present = 0;
        for node in members.members(now) {
            let Some(beacon) = members.beacon(node) else { continue };
            num_present += 1;
            match self.peers.get(node) {
                Some(Peer { left_at: None, .. }) => {}
                Some(_) => movements.push(Movement::Returned(node.clone())),
                None if u128::from(beacon.uptime_ms) > members.uptime(now).as_millis() => {
                    movements.push(Movement::Found(node.clone()));
                }
                None => movements.push(Movement::Joined(node.clone())),
            }
            let newcomer = Peer { name: None, exit: Exit::Silent, left_at: None };
            let peer = self.peers.entry(node.clone()).or_insert(newcomer);
            peer.left_at = None;
            peer.exit = if beacon.is_leaving { Exit::ShutDown } else { Exit::Silent };
            let in_state = log.replica.state.node_identities.get(node).map(|it| &it.friendly_name);
            let name = beacon.introduction.as_ref().map(|it| &it.name).or(in_state);
            if name.is_some() && name != peer.name.as_ref() {
                peer.name = name.cloned();
                self.named_at = None;
            }
        }
        if self.peers.values().filter(|peer| peer.left_at.is_none()).count() > num_present {
            let present: BTreeSet<_> = members.members(now).collect();
            for (node, peer) in &mut self.peers {
                if peer.left_at.is_none() && !present.contains(node) {
                    peer.left_at = Some(now);
                    let is_unwatched = peer.exit != Exit::ShutDown && members.has_just_woken(now);
                    let exit = if is_unwatched { Exit::Unwatched } else { peer.exit };
                    movements.push(Movement::Left(node.clone(), exit));
                }
            }
        }
        if self.named_at != Some(log.version) {
            self.named_at = Some(log.version);
            let peers = self.peers.iter().filter_map(|(id, it)| Some((id, it.name.as_deref()?)));
            let own = [(&self.id, self.own.name.as_str())];
            self.names = NodeNames::new(log.replica.state.given_names().chain(peers).chain(own));
        }
        movements
    }

    pub fn forget_old(&mut self, now: Time) {
        let mut departures: Vec<_> = self.peers.values().filter_map(|peer| peer.left_at).collect();
        departures.sort_unstable();
        let surplus = departures.iter().rev().nth(MAX_REMEMBERED).copied();
        let is_old = |left_at| now > left_at + REMEMBERED_FOR || Some(left_at) <= surplus;
        let count = self.peers.len();
        self.peers.retain(|_, peer| !peer.left_at.is_some_and(is_old));
        if self.peers.len() < count {
            self.named_at = None;
        }
    }
}
