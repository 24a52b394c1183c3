//! Holds the whole process to the memory limit.
//!
//! The budgets for rows and queries cannot see what the allocator keeps or what a load or a merge
//! holds for a moment. So when resident memory nears the limit, free memory goes back to the
//! system at once, and fewer rows are kept until there is room again.

use std::sync::Weak;
use std::time::Duration;

use stardb_cluster::Node;

const WATCHFUL: Duration = Duration::from_millis(10);
const RELAXED: Duration = Duration::from_millis(100);

pub fn total_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) as usize
}

pub fn resident_bytes() -> Option<isize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<isize>().ok()? << 10)
}

#[expect(unsafe_code, reason = "mimalloc has no safe way to return free memory")]
fn release_free_memory() {
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

/// Memory that has gone back to the system has to be zeroed again, which can cost more than the load that uses it.
#[expect(unsafe_code, reason = "mimalloc has no safe way to set an option")]
fn keep_free_memory() {
    /// `mi_option_purge_delay`, which the bindings lack, in milliseconds.
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    // SAFETY: it takes no pointer, and only stores a number that the allocator reads.
    unsafe { libmimalloc_sys::mi_option_set_default(PURGE_DELAY, 10_000) }
}

/// Runs for as long as the node does.
pub fn watch(node: &Weak<Node>, limit: usize) {
    keep_free_memory();
    let target = (limit - limit / 10).try_into().unwrap_or(isize::MAX);
    while let Some(mut resident) = resident_bytes()
        && let Some(node) = node.upgrade()
    {
        if resident > target {
            release_free_memory();
            resident = resident_bytes().unwrap_or(resident);
        }
        // Rows go quickly and come back slowly.
        let room = target - resident;
        node.resize_cache(if room < 0 { room / 2 } else { room / 200 });
        drop(node);
        std::thread::sleep(if resident > target / 2 { WATCHFUL } else { RELAXED });
    }
}
