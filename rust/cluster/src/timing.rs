//! Every period, deadline and retry limit of the cluster.

use std::time::Duration;

/// Time since this node started, on a clock that never goes back and that counts sleep.
pub type Time = Duration;

/// How often the driver sends `Input::Tick`, and so how often a busy node sends its beacon.
pub const TICK: Duration = Duration::from_millis(500);

/// A peer that has sent no beacon for this long is no longer part of the cluster.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(3);

/// A gap this long between ticks means that this node was frozen or asleep, not its peers.
pub const PAUSE_THRESHOLD: Duration = Duration::from_millis(2500);

/// A peer that follows another master for this long belongs to another cluster.
pub const OTHER_MASTER_LIMIT: Duration = Duration::from_secs(4);

/// For this long after its start a node expects to find peers, so it restores no stored
/// instance on itself alone and refuses no placement for want of nodes.
pub const DISCOVERY_WAIT: Duration = Duration::from_millis(1500);

/// How long the master waits for a new node's report, telemetry, links and partners.
pub const JOIN_WAIT: Duration = Duration::from_secs(3);

/// A new master has heard what every node runs within this time.
pub const SETTLING_TIME: Duration = JOIN_WAIT.saturating_add(TICK.saturating_mul(2));

/// A command that no master has answered by then fails.
pub const COMMAND_DEADLINE: Duration = Duration::from_secs(10);

/// How often an instance that waits for room, or runs on too few nodes, is tried again.
pub const PLACEMENT_RETRY: Duration = Duration::from_secs(2);

/// The request that loaded a model has this long to reach it before it may be evicted.
pub const EVICTION_GRACE: Duration = Duration::from_secs(2);

/// And this long before it may be unloaded for being idle, however short its keep-alive is.
pub const FIRST_USE_GRACE: Duration = Duration::from_secs(30);

/// An instance that has been ready for this long has its backoff reset.
pub const STABLE_AFTER: Duration = Duration::from_secs(30);

/// An instance that fails this many times in a row without becoming ready is given up.
pub const MAX_FAILED_STARTS: u32 = 5;

/// A model that failed to load on demand is tried again only for a request this much later.
pub const FAILED_LOAD_COOLDOWN: Duration = Duration::from_secs(60);

/// How long a node is passed over for a model after a failure that would recur.
pub const PASS_OVER_PERMANENT: Duration = Duration::from_secs(600);

/// The same after failures that may pass.
pub const PASS_OVER_TRANSIENT: Duration = Duration::from_secs(60);

/// How long an instance that serves waits for a new node's speed before it spreads onto it.
pub const MEASUREMENT_WAIT: Duration = Duration::from_secs(30);

/// The same for an instance that is down, and would be split.
pub const BRIEF_MEASUREMENT_WAIT: Duration = Duration::from_secs(5);

/// A waiting instance that a new node has room for is placed within this time of its arrival.
pub const ARRIVAL_TIME: Duration = BRIEF_MEASUREMENT_WAIT.saturating_add(TICK.saturating_mul(2));

/// How long an instance keeps off the nodes that its failed successors added. Each try takes the
/// model down for two loads.
pub fn handover_backoff(failures: u32) -> Duration {
    const FIRST: Duration = Duration::from_secs(600);
    const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);
    FIRST.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(LONGEST)
}

/// The pause before an instance is placed again, after `failures` earlier ones.
pub fn backoff(failures: u32) -> Duration {
    const FIRST: Duration = Duration::from_millis(500);
    const LONGEST: Duration = Duration::from_secs(10);
    match failures {
        0 => Duration::ZERO,
        _ => FIRST.saturating_mul(2u32.saturating_pow(failures - 1)).min(LONGEST),
    }
}

/// Extra time for a silent node or runner: about the time that a reload would take.
pub fn reload_grace(model_bytes: u64) -> Duration {
    const BYTES_A_MILLISECOND: u64 = 2_000_000;
    const LONGEST: Duration = Duration::from_secs(120);
    Duration::from_millis(model_bytes / BYTES_A_MILLISECOND).min(LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_starts_at_once_then_doubles_to_a_cap() {
        let millis = [0, 1, 2, 3, 6, u32::MAX].map(|failures| backoff(failures).as_millis());
        assert_eq!(millis, [0, 500, 1000, 2000, 10_000, 10_000]);
    }

    #[test]
    fn grace_grows_with_the_model_to_a_cap() {
        let seconds = [270_000_000, 40_000_000_000, u64::MAX].map(|b| reload_grace(b).as_secs());
        assert_eq!(seconds, [0, 20, 120]);
    }
}
