//! How much memory there is for models, and how much a process holds.

mod linux;
mod macos;
#[cfg(target_os = "macos")]
mod macos_ffi;

use std::path::Path;

use exo_types::MemoryUsage;
use sysinfo::System;

#[cfg(target_os = "macos")]
use self::macos_ffi::{page_counts, physical_footprint};

/// Of the machine, or of the container or service that this process runs in.
pub fn usage() -> MemoryUsage {
    let mut system = System::new();
    system.refresh_memory();
    let total = system.total_memory();
    let available = page_counts().map_or(system.available_memory(), |pages| pages.available(total));
    let mut memory = MemoryUsage {
        ram_total: total.into(),
        ram_available: available.into(),
        swap_total: system.total_swap().into(),
        swap_available: system.free_swap().into(),
    };
    linux::apply_cgroup_limits(Path::new("/"), &mut memory);
    memory
}

/// What ending the process would make available.
pub fn private_bytes(pid: u32) -> Option<u64> {
    physical_footprint(pid).or_else(|| linux::private_bytes(Path::new("/"), pid))
}

#[cfg(not(target_os = "macos"))]
fn page_counts() -> Option<macos::PageCounts> {
    None
}

#[cfg(not(target_os = "macos"))]
fn physical_footprint(_pid: u32) -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_machine_and_this_process_are_read() {
        let MemoryUsage { ram_total, ram_available, .. } = usage();
        assert!(0 < ram_available.in_bytes && ram_available < ram_total);
        let held = std::hint::black_box(vec![1u8; 64 << 20]);
        assert!(private_bytes(std::process::id()).unwrap() >= held.len() as u64);
    }
}
