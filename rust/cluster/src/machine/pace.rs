//! How often a node sends its beacon.
//!
//! Beacons repair lost batches and reports, so a node that has work sends one on every tick. At
//! rest they only show that it lives, and they are most of what an idle cluster costs.

use super::Machine;

/// The versions of the replica and of the report, at the last tick.
#[derive(Default)]
pub(super) struct BeaconPace {
    versions: (u64, Option<u64>),
    skipped_last: bool,
}

impl Machine {
    /// Call on each tick. A node at rest skips every second beacon.
    pub(super) fn broadcast_beacon_if_due(&mut self) {
        let report_version = self.following.as_ref().map(|it| it.report_id.version);
        let versions = (self.log.version, report_version);
        let is_at_rest = versions == self.pace.versions
            && self.is_synced()
            && self.log.replica.state.tasks.is_empty()
            && self.membership.new_peers(self.now).next().is_none();
        let skips = is_at_rest && !self.pace.skipped_last;
        self.pace = BeaconPace { versions, skipped_last: skips };
        if !skips {
            self.broadcast_beacon();
        }
    }
}
