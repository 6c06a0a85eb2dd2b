//! This machine's memory, disks and limits, where Linux and macOS need different calls. Knows
//! nothing of models or of the cluster.

pub mod disk;
pub mod memory;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// In order of preference; macOS refuses the first.
const DESCRIPTOR_LIMITS: [u64; 2] = [65_535, 10_240];

/// Lets this process open as many files and sockets as a cluster needs. macOS allows 256 at first.
pub fn raise_descriptor_limit() {
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return };
    for wanted in DESCRIPTOR_LIMITS {
        let limit = wanted.min(maximum.unwrap_or(wanted)).max(current);
        if setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum }).is_ok() {
            return;
        }
    }
}
