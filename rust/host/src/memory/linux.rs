//! Memory as /proc and /sys show it. Every reader takes the root, so tests can supply one.

use std::fs;
use std::path::{Path, PathBuf};

use exo_types::MemoryUsage;

/// The number after `key`, on the first line of the file that starts with it.
fn number(file: PathBuf, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Mapped files are left out, since they already count as available.
pub(super) fn private_bytes(root: &Path, pid: u32) -> Option<u64> {
    Some(number(root.join(format!("proc/{pid}/status")), "RssAnon:")? * 1024)
}

/// Lowers the machine's figures to those of this process's cgroup and the groups above it.
pub(super) fn apply_cgroup_limits(root: &Path, memory: &mut MemoryUsage) {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for line in groups.lines() {
        let (mount, group, files) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            ["0", "", group] => ("sys/fs/cgroup", group, VERSION_2),
            [_, "memory", group] => ("sys/fs/cgroup/memory", group, VERSION_1),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let read = |file, key| number(root.join(mount).join(group).join(file), key);
            let Some(limit) = read(files.limit, "") else { continue };
            let cache: u64 = files.cache.iter().filter_map(|key| read("memory.stat", key)).sum();
            let used = read(files.usage, "").unwrap_or(0).saturating_sub(cache);
            memory.ram_total = memory.ram_total.min(limit.into());
            memory.ram_available = memory.ram_available.min(limit.saturating_sub(used).into());
        }
    }
}

struct CgroupFiles {
    limit: &'static str,
    usage: &'static str,
    /// The keys of `memory.stat` that count the file cache, which gives way to a model.
    cache: [&'static str; 2],
}

const VERSION_1: CgroupFiles = CgroupFiles {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file ", "total_inactive_file "],
};
const VERSION_2: CgroupFiles = CgroupFiles {
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file ", "inactive_file "],
};

#[cfg(test)]
mod tests {
    use super::*;

    fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        root
    }

    fn limited(files: &[(&str, &str)]) -> (u64, u64) {
        let (ram_total, ram_available) = (8000.into(), 5000.into());
        let mut memory = MemoryUsage { ram_total, ram_available, ..Default::default() };
        apply_cgroup_limits(root_with(files).path(), &mut memory);
        (memory.ram_total.in_bytes, memory.ram_available.in_bytes)
    }

    #[test]
    fn the_tightest_cgroup_wins_and_its_file_cache_is_available() {
        let version_2 = [
            ("proc/self/cgroup", "0::/pod/exo\n"),
            ("sys/fs/cgroup/pod/exo/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "900\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 300\ninactive_file 400\nactive_file 200\n"),
        ];
        assert_eq!(limited(&version_2), (1000, 700));
        let version_1 = [
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 400\n"),
        ];
        assert_eq!(limited(&version_1), (2000, 1500));
        assert_eq!(limited(&[]), (8000, 5000));
    }

    #[test]
    fn a_process_holds_its_anonymous_pages() {
        let root = root_with(&[("proc/7/status", "VmRSS:\t 900 kB\nRssAnon:\t     300 kB\n")]);
        assert_eq!(private_bytes(root.path(), 7), Some(300 * 1024));
    }
}
