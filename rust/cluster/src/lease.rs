//! When an instance that was loaded on demand is unloaded for being idle.
//!
//! Every request reaches the node of rank 0, so that node keeps the timer, on its own clock. Once
//! the timer has run out the node admits no request, and only then does the master remove the
//! instance. So no reply is cut, however late a report is, and a new master has nothing to recover.

use exo_types::{KeepAlive, Timestamp};
use serde::{Deserialize, Serialize};

use crate::timing::{FIRST_USE_GRACE, Time};

/// What the cluster is told of a timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub keep_alive: KeepAlive,
    /// By the wall clock of rank 0's node, and only to be shown. Unset unless the timer runs.
    pub expires_at: Option<Timestamp>,
    pub has_expired: bool,
}

pub(crate) struct IdleTimer {
    /// Unset if neither a request nor a node has given one.
    keep_alive: Option<KeepAlive>,
    was_used: bool,
    /// Unset while the runner loads or has a request.
    idle_since: Option<Time>,
    has_expired: bool,
}

impl IdleTimer {
    pub fn new(keep_alive: Option<KeepAlive>) -> Self {
        Self { keep_alive, was_used: false, idle_since: None, has_expired: false }
    }

    /// For each use. As in Ollama, one that gives no `keep_alive` leaves the last in force.
    pub fn renew(&mut self, keep_alive: Option<KeepAlive>) {
        self.keep_alive = keep_alive.or(self.keep_alive);
        self.was_used = true;
        self.idle_since = None;
    }

    pub fn observe(&mut self, now: Time, is_idle: bool) {
        self.idle_since = is_idle.then(|| self.idle_since.unwrap_or(now));
    }

    pub fn expire_if_due(&mut self, now: Time) {
        self.has_expired |= self.deadline().is_some_and(|deadline| now >= deadline);
    }

    fn deadline(&self) -> Option<Time> {
        let least = if self.was_used { Time::ZERO } else { FIRST_USE_GRACE };
        Some(self.idle_since? + self.keep_alive?.duration()?.max(least))
    }

    /// `started_at` is the wall clock at time zero.
    pub fn lease(&self, started_at: Timestamp) -> Option<Lease> {
        Some(Lease {
            keep_alive: self.keep_alive?,
            expires_at: self.deadline().map(|deadline| started_at.after(deadline)),
            has_expired: self.has_expired,
        })
    }
}
