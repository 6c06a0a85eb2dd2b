//! Which peers are up. Packets and time go in, and actions come out.
//!
//! zenoh learns of a peer before it can route to it, so a peer is up only once greetings have
//! crossed both ways.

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
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub node: String,
    pub started_micros: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    claim: Claim,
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

struct Peer {
    /// Set while the peer is up.
    claim: Option<Claim>,
    first_heard: Instant,
    last_heard: Instant,
    /// After a pause, the peer may hang up because it was we who seemed silent.
    shaky_until: Instant,
    newest_token: u64,
}

pub(crate) struct Presence {
    claim: Claim,
    silence_limit: Duration,
    peers: HashMap<Incarnation, Peer>,
    actions: Vec<Action>,
}

impl Presence {
    pub fn new(claim: Claim, silence_limit: Duration) -> Self {
        Self { claim, silence_limit, peers: HashMap::new(), actions: Vec::new() }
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

    /// Any sign of life. Returns whether the peer is new.
    pub fn heard(&mut self, from: Incarnation, now: Instant) -> bool {
        let pause = self.silence_limit / 2;
        if let Some(peer) = self.peers.get_mut(&from) {
            if now - peer.last_heard > pause {
                peer.shaky_until = now + pause;
            }
            peer.last_heard = now;
            return false;
        }
        if self.peers.len() >= MAX_PEERS {
            return false;
        }
        let peer = Peer {
            claim: None,
            first_heard: now,
            last_heard: now,
            shaky_until: now,
            newest_token: 0,
        };
        self.peers.insert(from, peer);
        true
    }

    pub fn greet(&mut self, peer: Incarnation) {
        self.send_greeting(peer, false, false);
    }

    /// Returns whether there were any.
    pub fn greet_newcomers(&mut self, now: Instant) -> bool {
        let newcomers = self
            .select(|peer| peer.claim.is_none() && now - peer.first_heard < EAGER_GREETING_TIME);
        newcomers.iter().for_each(|peer| self.greet(*peer));
        !newcomers.is_empty()
    }

    /// Call `heard` first.
    pub fn greeted(&mut self, from: Incarnation, greeting: Greeting) {
        let Greeting { claim, accepted, settled } = greeting;
        if claim.node.len() > MAX_NAME_BYTES || !self.clear_the_way(from, &claim) {
            return;
        }
        let Some(peer) = self.peers.get_mut(&from) else { return };
        let was_up = peer.claim.is_some();
        let comes_up = accepted && !was_up;
        if comes_up {
            peer.claim = Some(claim.clone());
        }
        // The answer goes before anything that is sent because the peer is up.
        if !settled {
            self.send_greeting(from, true, was_up || comes_up);
        }
        if comes_up {
            self.actions.push(Action::Up(from, claim.node));
        }
    }

    /// Call `heard` first.
    pub fn token_appeared(&mut self, from: Incarnation, token: u64) {
        if let Some(peer) = self.peers.get_mut(&from) {
            peer.newest_token = peer.newest_token.max(token);
        }
    }

    /// A peer retires its old tokens. Its newest goes only when zenoh has no route to it.
    pub fn token_vanished(&mut self, from: Incarnation, token: u64, now: Instant) {
        let Some(peer) = self.peers.get(&from).filter(|peer| token >= peer.newest_token) else {
            return;
        };
        let was_lively = now >= peer.shaky_until && now - peer.last_heard <= self.silence_limit / 2;
        self.remove(from, if was_lively { Loss::Closed } else { Loss::Silent });
    }

    pub fn expire(&mut self, now: Instant) {
        for peer in self.select(|peer| now - peer.last_heard >= self.silence_limit) {
            self.remove(peer, Loss::Silent);
        }
    }

    /// Returns whether `from` may use the node id that it claims.
    fn clear_the_way(&mut self, from: Incarnation, claim: &Claim) -> bool {
        if claim.node == self.claim.node {
            self.actions.push(Action::Duplicate(claim.node.clone()));
            return false;
        }
        let Some(rival) = self.incarnation_of(&claim.node).filter(|rival| *rival != from) else {
            return true;
        };
        let (holder, Some(newcomer)) = (&self.peers[&rival], self.peers.get(&from)) else {
            return false;
        };
        // A machine that rebooted looks like a duplicate until its last run has fallen silent.
        if holder.last_heard < newcomer.first_heard + self.silence_limit / 2 {
            return false;
        }
        let wins = (Some(claim), from) < (holder.claim.as_ref(), rival);
        self.actions.push(Action::Duplicate(claim.node.clone()));
        if wins {
            self.remove(rival, Loss::Closed);
        }
        wins
    }

    fn send_greeting(&mut self, to: Incarnation, accepted: bool, settled: bool) {
        let greeting = Greeting { claim: self.claim.clone(), accepted, settled };
        self.actions.push(Action::Greet(to, greeting));
    }

    fn remove(&mut self, peer: Incarnation, loss: Loss) {
        if let Some(Peer { claim: Some(claim), .. }) = self.peers.remove(&peer) {
            self.actions.push(Action::Down(peer, claim.node, loss));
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
        /// Has had `FIRST` up as node "b", started at 10, since time 0.
        fn new() -> Self {
            let claim = Claim { node: "a".to_owned(), started_micros: 0 };
            let presence = Presence::new(claim, Duration::from_secs(3));
            let mut observer = Self { presence, start: Instant::now() };
            assert_eq!(observer.greeting(FIRST, 10, 0), [Action::Up(FIRST, "b".to_owned())]);
            observer
        }

        fn at(&self, millis: u64) -> Instant {
            self.start + Duration::from_millis(millis)
        }

        fn greeting(&mut self, from: Incarnation, started_micros: u64, millis: u64) -> Vec<Action> {
            let claim = Claim { node: "b".to_owned(), started_micros };
            self.presence.heard(from, self.at(millis));
            self.presence.greeted(from, Greeting { claim, accepted: true, settled: true });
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
                observer.presence.heard(FIRST, observer.at(*millis));
            }
            observer.presence.token_appeared(FIRST, 2);
            observer.presence.token_vanished(FIRST, 1, observer.at(gone));
            assert_eq!(observer.presence.take_actions(), []);
            observer.presence.token_vanished(FIRST, 2, observer.at(gone));
            assert_eq!(observer.presence.take_actions(), [down(FIRST, loss)], "{heard:?}");
        }
    }

    #[test]
    fn a_rebooted_node_replaces_its_last_run_without_a_warning() {
        let mut observer = Observer::new();
        assert_eq!(observer.greeting(SECOND, 20, 100), []);
        assert_eq!(observer.greeting(SECOND, 20, 2900), []);
        observer.presence.expire(observer.at(3000));
        let actions = observer.greeting(SECOND, 20, 3100);
        assert_eq!(actions, [down(FIRST, Loss::Silent), Action::Up(SECOND, "b".to_owned())]);
    }

    #[test]
    fn of_two_living_claimants_the_older_keeps_the_id() {
        for (started, holder) in [(20, FIRST), (5, SECOND)] {
            let mut observer = Observer::new();
            observer.greeting(SECOND, started, 100);
            observer.presence.heard(FIRST, observer.at(2000));
            let actions = observer.greeting(SECOND, started, 2100);
            assert_eq!(actions[0], Action::Duplicate("b".to_owned()));
            assert_eq!(observer.presence.incarnation_of("b"), Some(holder));
        }
    }
}
