//! The two calls into macOS that sysinfo does not expose.

use std::sync::OnceLock;

use super::macos::PageCounts;

unsafe extern "C" {
    /// libc has deprecated its own declaration.
    safe fn mach_host_self() -> libc::mach_port_t;
}

pub(super) fn page_counts() -> Option<PageCounts> {
    // Each call adds a reference to the port, which is never given back.
    static HOST: OnceLock<libc::mach_port_t> = OnceLock::new();
    let host = *HOST.get_or_init(|| mach_host_self());
    let mut count = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: all zeros is a valid `vm_statistics64`, and `count` is its size, which the call
    // does not write past. `sysconf` takes no pointer.
    let (status, pages, page_size) = unsafe {
        let mut pages: libc::vm_statistics64 = std::mem::zeroed();
        let into = (&raw mut pages).cast();
        let status = libc::host_statistics64(host, libc::HOST_VM_INFO64, into, &raw mut count);
        (status, pages, libc::sysconf(libc::_SC_PAGESIZE))
    };
    (status == libc::KERN_SUCCESS).then_some(PageCounts {
        page_size: u64::try_from(page_size).ok()?,
        anonymous: pages.internal_page_count.into(),
        purgeable: pages.purgeable_count.into(),
        wired: pages.wire_count.into(),
        compressor: pages.compressor_page_count.into(),
    })
}

/// Activity Monitor's figure for a process. Unlike the resident size, it has Metal's buffers.
pub(super) fn physical_footprint(pid: u32) -> Option<u64> {
    let pid = libc::c_int::try_from(pid).ok()?;
    // SAFETY: all zeros is a valid `rusage_info_v2`, and the call fills in one of that version.
    let (status, usage) = unsafe {
        let mut usage: libc::rusage_info_v2 = std::mem::zeroed();
        (libc::proc_pid_rusage(pid, libc::RUSAGE_INFO_V2, (&raw mut usage).cast()), usage)
    };
    (status == 0).then_some(usage.ri_phys_footprint)
}
