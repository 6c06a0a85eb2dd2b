//! Available memory on a Mac, from the kernel's page counts.

/// As `vm_stat` prints them.
#[derive(Clone, Copy, Debug)]
pub(super) struct PageCounts {
    pub(super) page_size: u64,
    pub(super) anonymous: u64,
    pub(super) purgeable: u64,
    pub(super) wired: u64,
    /// What the compressor occupies, not what it stores.
    pub(super) compressor: u64,
}

impl PageCounts {
    /// All but what Activity Monitor calls used. So the file cache is available, which matters
    /// just after a download. sysinfo's figure leaves the active part of that cache out, and
    /// subtracts the compressor from pages that do not include it.
    pub(super) fn available(self, total_bytes: u64) -> u64 {
        let programs = self.anonymous.saturating_sub(self.purgeable);
        total_bytes.saturating_sub((programs + self.wired + self.compressor) * self.page_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Lines of a published capture from a 32 GiB Mac that has just started.
    const FRESH: &str = "Mach Virtual Memory Statistics: (page size of 4096 bytes)
Pages free:                             6127229.
Pages wired down:                        715958.
Pages purgeable:                          11820.
File-backed pages:                      1080348.
Anonymous pages:                         464333.
Pages stored in compressor:                   0.
Pages occupied by compressor:                 0.";

    /// Lines of a published capture from a busy 16 GiB Mac with Apple silicon.
    const BUSY: &str = "Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                                8971.
Pages wired down:                        104982.
Pages purgeable:                           4093.
File-backed pages:                       235052.
Anonymous pages:                         525194.
Pages stored in compressor:              298507.
Pages occupied by compressor:            125555.";

    fn number(vm_stat: &str, label: &str) -> u64 {
        let (_, rest) = vm_stat.split_once(label).unwrap();
        rest.split_whitespace().next().unwrap().trim_end_matches('.').parse().unwrap()
    }

    fn counts(vm_stat: &str) -> PageCounts {
        PageCounts {
            page_size: number(vm_stat, "page size of"),
            anonymous: number(vm_stat, "Anonymous pages:"),
            purgeable: number(vm_stat, "Pages purgeable:"),
            wired: number(vm_stat, "Pages wired down:"),
            compressor: number(vm_stat, "Pages occupied by compressor:"),
        }
    }

    #[test]
    fn free_pages_and_the_whole_file_cache_are_available() {
        for (vm_stat, total, expected) in [(FRESH, 32 << 30, 28_203), (BUSY, 16 << 30, 4_639)] {
            let available = counts(vm_stat).available(total);
            assert_eq!(available / MIB, expected);
            let labels = ["Pages free:", "Pages purgeable:", "File-backed pages:"];
            let reclaimable: u64 = labels.iter().map(|label| number(vm_stat, label)).sum();
            assert!(available >= reclaimable * counts(vm_stat).page_size);
        }
    }

    #[test]
    fn compressing_a_programs_pages_makes_memory_available() {
        let before = counts(BUSY);
        let after = PageCounts {
            anonymous: before.anonymous - 384_000,
            compressor: before.compressor + 192_000,
            ..before
        };
        assert_eq!(after.available(16 << 30) - before.available(16 << 30), 3000 * MIB);
    }

    #[cfg(target_os = "macos")]
    #[test]
    fn the_kernels_counts_are_those_of_vm_stat() {
        let printed = std::process::Command::new("vm_stat").output().unwrap().stdout;
        let printed = counts(&String::from_utf8(printed).unwrap());
        let asked = super::super::page_counts().unwrap();
        let total = super::super::usage().ram_total.in_bytes;
        assert_eq!(asked.page_size, printed.page_size);
        // Other programs run between the two readings.
        assert!(asked.available(total).abs_diff(printed.available(total)) < total / 10);
    }
}
