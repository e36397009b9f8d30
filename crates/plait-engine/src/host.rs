//! What this machine lets the process use.

use std::{fs, path::Path, thread};

use sysinfo::System;

/// A thread for each physical core, within the process's affinity and quota.
pub(crate) fn threads() -> usize {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// The bytes that the process can take without swapping or passing a control group's limit.
pub(crate) fn available_memory() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let room = room_in_groups(&groups, Path::new("/sys/fs/cgroup")).unwrap_or(u64::MAX);
    usize::try_from(system.available_memory().min(room)).unwrap_or(usize::MAX)
}

/// The least room under the limits of these control groups and their ancestors. `sysinfo` reads
/// only the root's, which misses the limit of a systemd unit or a batch job.
fn room_in_groups(groups: &str, root: &Path) -> Option<u64> {
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (limit, used) = match controllers {
            "" => ("memory.max", "anon "),
            "memory" => ("memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |file| fs::read_to_string(root.join(controllers).join(group).join(file));
            let limit: u64 = read(limit).ok()?.trim().parse().ok()?;
            // Cached files are given up on demand, so only anonymous memory counts as used.
            let statistics = read("memory.stat").ok()?;
            let used = statistics.lines().find_map(|line| line.strip_prefix(used)?.parse().ok())?;
            Some(limit.saturating_sub(used))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_control_group_decides() {
        let root = tempfile::tempdir().unwrap();
        for (file, content) in [
            ("jobs/memory.max", "1000\n"),
            ("jobs/memory.stat", "anon 300\nfile 600\nanon_thp 0\n"),
            ("jobs/one/memory.max", "max\n"),
            ("jobs/one/memory.stat", "anon 100\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.stat", "rss 1\ntotal_rss 50\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        assert_eq!(room_in_groups("0::/jobs/one\n", root.path()), Some(700));
        // A container sees its own group at the root, under the host's name for it.
        assert_eq!(room_in_groups("4:memory:/docker/a\n1:cpu:/\n", root.path()), Some(450));
        assert_eq!(room_in_groups("0::/\n", root.path()), None);
    }
}
