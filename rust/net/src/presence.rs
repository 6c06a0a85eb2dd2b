//! Which peers are up. Packets and time go in, and actions come out.
//!
//! zenoh's liveliness tokens tell us at once when the last route to a peer goes. With zenoh 1.10.2
//! they are not enough by themselves:
//!
//! - A token is withdrawn in the same way whether the peer closed or its lease ran out; the reason
//!   is discarded in `handle_close`. The cluster gives up a stopped node's runners at once and
//!   waits for a silent node's, so heartbeats are needed to tell the two apart. They also carry the
//!   versions by which last values and storage notice a lost packet.
//! - A token can arrive before the routing trees reach its owner, and packets sent by then are
//!   dropped. So a peer is up only once greetings have crossed both ways.
//! - Any number of sessions may hold one token, so only greetings show a duplicate node id.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::config::MAX_NAME_BYTES;
use crate::context::Incarnation;
use crate::event::Loss;

const MAX_PEERS: usize = 1024;
/// How long a newcomer is greeted at a fast rate. After that, its heartbeats prompt greetings.
const EAGER_GREETING_TIME: Duration = Duration::from_secs(2);

/// Of two claims to one node id, the lesser wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct IdClaim {
    node: String,
    /// Counted from this node's start, on its clock, since wall clocks may differ by days.
    started_micros: i128,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    node: String,
    uptime_micros: u64,
    /// The sender has the receiver's greeting, and no objection to it.
    accepted: bool,
    /// The sender counts the receiver as up, and needs no answer.
    settled: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Greet(Incarnation, Greeting),
    Up(Incarnation, String),
    Down(Incarnation, String, Loss),
    Duplicate(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Heard {
    NewPeer,
    KnownPeer,
    /// It is new, and there are [`MAX_PEERS`] already.
    Ignored,
}

/// Whether a peer may use the node id that it claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClaimVerdict {
    Granted,
    Denied,
}

/// How far the exchange of greetings with a peer has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum GreetingStage {
    Opening,
    /// We have its greeting, and no objection to it.
    Accepted,
    /// We also count it as up.
    Settled,
}

struct Peer {
    /// Set while the peer is up.
    claim: Option<IdClaim>,
    first_heard: Instant,
    last_heard: Instant,
    /// After a pause, the peer may hang up because it was we who seemed silent.
    unsteady_until: Instant,
    newest_token: u64,
}

pub(crate) struct Presence {
    node: String,
    started: Instant,
    silence_limit: Duration,
    peers: HashMap<Incarnation, Peer>,
    actions: Vec<Action>,
}

impl Presence {
    pub fn new(node: String, now: Instant, silence_limit: Duration) -> Self {
        Self { node, started: now, silence_limit, peers: HashMap::new(), actions: Vec::new() }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn node_of(&self, peer: Incarnation) -> Option<&str> {
        Some(&self.peers.get(&peer)?.claim.as_ref()?.node)
    }

    pub fn incarnation_of(&self, node: &str) -> Option<Incarnation> {
        self.peers.keys().copied().find(|peer| self.node_of(*peer) == Some(node))
    }

    /// Call on any sign of life.
    pub fn on_heard(&mut self, from: Incarnation, now: Instant) -> Heard {
        let pause = self.silence_limit / 2;
        if let Some(peer) = self.peers.get_mut(&from) {
            if now - peer.last_heard > pause {
                peer.unsteady_until = now + pause;
            }
            peer.last_heard = now;
            return Heard::KnownPeer;
        }
        if self.peers.len() >= MAX_PEERS {
            return Heard::Ignored;
        }
        let peer = Peer {
            claim: None,
            first_heard: now,
            last_heard: now,
            unsteady_until: now,
            newest_token: 0,
        };
        self.peers.insert(from, peer);
        Heard::NewPeer
    }

    pub fn greet(&mut self, peer: Incarnation, now: Instant) {
        self.send_greeting(peer, GreetingStage::Opening, now);
    }

    /// Greets the peers that were first heard lately and are not up yet. Returns how many.
    pub fn greet_new_peers(&mut self, now: Instant) -> usize {
        let is_new = |peer: &Peer| now - peer.first_heard < EAGER_GREETING_TIME;
        let new_peers = self.select(|peer| peer.claim.is_none() && is_new(peer));
        for &peer in &new_peers {
            self.greet(peer, now);
        }
        new_peers.len()
    }

    /// Call `on_heard` first.
    pub fn on_greeting(&mut self, from: Incarnation, greeting: Greeting, now: Instant) {
        let Greeting { node, uptime_micros, accepted, settled } = greeting;
        if node.len() > MAX_NAME_BYTES {
            return;
        }
        let started_micros = i128::from(self.uptime_micros(now)) - i128::from(uptime_micros);
        let claim = IdClaim { node, started_micros };
        if self.resolve_claim(from, &claim) == ClaimVerdict::Denied {
            return;
        }
        // `on_heard` may have ignored it.
        let Some(peer) = self.peers.get_mut(&from) else { return };
        let comes_up = accepted && peer.claim.is_none();
        if comes_up {
            peer.claim = Some(claim.clone());
        }
        let is_up = peer.claim.is_some();
        // The answer goes before anything that is sent because the peer is up.
        if !settled {
            let stage = if is_up { GreetingStage::Settled } else { GreetingStage::Accepted };
            self.send_greeting(from, stage, now);
        }
        if comes_up {
            self.actions.push(Action::Up(from, claim.node));
        }
    }

    /// Call `on_heard` first.
    pub fn on_token_declared(&mut self, from: Incarnation, token: u64) {
        if let Some(peer) = self.peers.get_mut(&from) {
            peer.newest_token = peer.newest_token.max(token);
        }
    }

    /// A peer retires its old tokens. Its newest goes only when zenoh has no route to it.
    pub fn on_token_withdrawn(&mut self, from: Incarnation, token: u64, now: Instant) {
        let Some(peer) = self.peers.get(&from).filter(|peer| token >= peer.newest_token) else {
            return;
        };
        let was_steady =
            now >= peer.unsteady_until && now - peer.last_heard <= self.silence_limit / 2;
        let loss = if was_steady { Loss::Closed } else { Loss::Silent };
        self.remove(from, loss);
    }

    pub fn expire(&mut self, now: Instant) {
        for peer in self.select(|peer| now - peer.last_heard >= self.silence_limit) {
            self.remove(peer, Loss::Silent);
        }
    }

    /// Takes down the present holder of the node id, if `from` has the better claim to it.
    fn resolve_claim(&mut self, from: Incarnation, claim: &IdClaim) -> ClaimVerdict {
        if claim.node == self.node {
            self.actions.push(Action::Duplicate(claim.node.clone()));
            return ClaimVerdict::Denied;
        }
        let holder_id = match self.incarnation_of(&claim.node) {
            Some(holder_id) if holder_id != from => holder_id,
            _ => return ClaimVerdict::Granted,
        };
        let holder = &self.peers[&holder_id];
        let holder_claim = holder.claim.as_ref().expect("a peer that is up has a claim");
        let Some(claimant) = self.peers.get(&from) else { return ClaimVerdict::Denied };
        // A machine that rebooted looks like a duplicate until its last run has fallen silent.
        if holder.last_heard < claimant.first_heard + self.silence_limit / 2 {
            return ClaimVerdict::Denied;
        }
        self.actions.push(Action::Duplicate(claim.node.clone()));
        if (claim, from) > (holder_claim, holder_id) {
            return ClaimVerdict::Denied;
        }
        self.remove(holder_id, Loss::Closed);
        ClaimVerdict::Granted
    }

    fn uptime_micros(&self, now: Instant) -> u64 {
        (now - self.started).as_micros() as u64
    }

    fn send_greeting(&mut self, to: Incarnation, stage: GreetingStage, now: Instant) {
        let greeting = Greeting {
            node: self.node.clone(),
            uptime_micros: self.uptime_micros(now),
            accepted: stage >= GreetingStage::Accepted,
            settled: stage == GreetingStage::Settled,
        };
        self.actions.push(Action::Greet(to, greeting));
    }

    fn remove(&mut self, id: Incarnation, loss: Loss) {
        let peer = self.peers.remove(&id).expect("only known peers are removed");
        if let Some(claim) = peer.claim {
            self.actions.push(Action::Down(id, claim.node, loss));
        }
    }

    fn select(&self, test: impl Fn(&Peer) -> bool) -> Vec<Incarnation> {
        self.peers.iter().filter(|(_, peer)| test(peer)).map(|(id, _)| *id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Incarnation = Incarnation(1);
    const SECOND: Incarnation = Incarnation(2);

    struct Observer {
        presence: Presence,
        start: Instant,
    }

    impl Observer {
        /// Has had `FIRST` up as node "b", started 10 ms earlier, since time 0.
        fn new() -> Self {
            let start = Instant::now();
            let presence = Presence::new("a".to_owned(), start, Duration::from_secs(3));
            let mut observer = Self { presence, start };
            assert_eq!(observer.greeting(FIRST, 10, 0), [Action::Up(FIRST, "b".to_owned())]);
            observer
        }

        fn at(&self, millis: u64) -> Instant {
            self.start + Duration::from_millis(millis)
        }

        /// From a node that had been up for `head_start` milliseconds at time 0.
        fn greeting(&mut self, from: Incarnation, head_start: u64, millis: u64) -> Vec<Action> {
            let (node, uptime_micros) = ("b".to_owned(), 1000 * (head_start + millis));
            let greeting = Greeting { node, uptime_micros, accepted: true, settled: true };
            self.presence.on_heard(from, self.at(millis));
            self.presence.on_greeting(from, greeting, self.at(millis));
            self.presence.take_actions()
        }
    }

    fn down(peer: Incarnation, loss: Loss) -> Action {
        Action::Down(peer, "b".to_owned(), loss)
    }

    #[test]
    fn a_lost_route_is_a_close_only_while_the_peer_was_heard_steadily() {
        for (heard, gone, loss) in [
            (&[700, 1400][..], 1500, Loss::Closed),
            (&[700], 3700, Loss::Silent),
            (&[700, 3600, 3601], 3700, Loss::Silent),
            (&[2500, 3200, 3900], 4100, Loss::Closed),
        ] {
            let mut observer = Observer::new();
            for millis in heard {
                observer.presence.on_heard(FIRST, observer.at(*millis));
            }
            observer.presence.on_token_declared(FIRST, 2);
            observer.presence.on_token_withdrawn(FIRST, 1, observer.at(gone));
            assert_eq!(observer.presence.take_actions(), []);
            observer.presence.on_token_withdrawn(FIRST, 2, observer.at(gone));
            assert_eq!(observer.presence.take_actions(), [down(FIRST, loss)], "{heard:?}");
        }
    }

    #[test]
    fn a_rebooted_node_replaces_its_last_run_without_a_warning() {
        let mut observer = Observer::new();
        assert_eq!(observer.greeting(SECOND, 0, 100), []);
        assert_eq!(observer.greeting(SECOND, 0, 2900), []);
        observer.presence.expire(observer.at(3000));
        let actions = observer.greeting(SECOND, 0, 3100);
        assert_eq!(actions, [down(FIRST, Loss::Silent), Action::Up(SECOND, "b".to_owned())]);
    }

    #[test]
    fn of_two_living_claimants_the_older_keeps_the_id() {
        for (head_start, holder) in [(5, FIRST), (20, SECOND)] {
            let mut observer = Observer::new();
            observer.greeting(SECOND, head_start, 100);
            observer.presence.on_heard(FIRST, observer.at(2000));
            let actions = observer.greeting(SECOND, head_start, 2100);
            assert_eq!(actions[0], Action::Duplicate("b".to_owned()));
            assert_eq!(observer.presence.incarnation_of("b"), Some(holder));
        }
    }
}
