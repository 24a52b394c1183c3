//! Holds the whole process to the memory limit.
//!
//! The budgets for rows and queries cannot see what the allocator keeps or what a load or a merge
//! holds for a moment. So when resident memory nears the limit, free memory goes back to the
//! system at once, and fewer rows are kept until there is room again. Past the limit, statements get no more.

mod allocator;
mod blocks;
mod extents;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use stardb_cluster::Node;
use stardb_functions::scalar::space::forget_unused_regions;
use stardb_storage::vital;
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use self::allocator::{BLOCKS, release_free_memory, release_unused_memory};
use self::blocks::Blocks;

/// The program and its buffers take too much of a smaller limit for statements to be refused by the process's size.
const LEAST_HARD_LIMIT: usize = 400 << 20;
const WATCHFUL: Duration = Duration::from_millis(10);
const RELAXED: Duration = Duration::from_millis(100);
/// Free memory that nothing has needed for this long goes back to the system.
const KEEP_FREE: Duration = Duration::from_secs(10);
/// Large blocks get this many times the machine's memory in addresses, since not all of them are touched.
const ADDRESS_FACTOR: usize = 4;
/// While blocks grow by this much in this time, this much more is kept ready.
const GROWTH_BYTES: usize = 8 << 20;
const GROWTH_PERIOD: Duration = Duration::from_millis(200);
const AHEAD_BYTES: usize = 64 << 20;

/// The machine's memory, or less if this process's cgroup or any above that has a limit.
pub fn total_memory() -> anyhow::Result<usize> {
    let mut system = System::new()?;
    let own = Pid::from_u32(std::process::id());
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let limits = system.process(own).and_then(Process::cgroup_limits);
    Ok(limits.map_or(system.total_memory(), |limits| limits.total_memory) as usize)
}

pub fn resident_bytes() -> Option<isize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<isize>().ok()? << 10)
}

/// From now on, large allocations are [`Blocks`].
pub fn reserve(total_memory: usize) {
    match Blocks::reserve(ADDRESS_FACTOR * total_memory) {
        Ok(blocks) => _ = BLOCKS.set(blocks),
        Err(error) => tracing::warn!(%error, "no addresses can be reserved for columns, so loads will be slower"),
    }
}

/// Starts the threads that look after memory for as long as the node runs.
pub fn manage(node: &Arc<Node>, limit: usize) {
    if let Some(blocks) = BLOCKS.get() {
        let node = Arc::downgrade(node);
        std::thread::spawn(move || warm_ahead(blocks, &node, limit));
    }
    let node = Arc::downgrade(node);
    std::thread::spawn(move || vital::run("watch over memory", || watch(&node, limit)));
}

fn watch(node: &Weak<Node>, limit: usize) {
    let target = (limit - limit / 10).try_into().unwrap_or(isize::MAX);
    let mut released = Instant::now();
    while let Some(node) = node.upgrade() {
        if released.elapsed() > KEEP_FREE {
            forget_unused_regions();
            release_unused_memory();
            released = Instant::now();
        }
        if resident_bytes().is_some_and(|resident| resident > target) {
            forget_unused_regions();
            release_free_memory();
        }
        let resident = resident_bytes().unwrap_or(target);
        node.runtime.memory.set_over_limit(resident as usize > limit.max(LEAST_HARD_LIMIT) / 10 * 11);
        // Rows go quickly and come back slowly.
        let room = target - resident;
        node.database.resize_cache(if room < 0 { room / 2 } else { room / 200 });
        drop(node);
        std::thread::sleep(if resident > target / 2 { WATCHFUL } else { RELAXED });
    }
}

/// While memory fills quickly, has the next pages supplied, so that a load does not stop for each.
fn warm_ahead(blocks: &Blocks, node: &Weak<Node>, limit: usize) {
    let mut used = 0;
    while node.strong_count() > 0 {
        let before = std::mem::replace(&mut used, blocks.used_bytes());
        let has_room = || resident_bytes().is_some_and(|resident| resident as usize + AHEAD_BYTES < limit / 4 * 3);
        if used < before + GROWTH_BYTES || !has_room() {
            std::thread::sleep(GROWTH_PERIOD);
            continue;
        }
        let start = Instant::now();
        while start.elapsed() < GROWTH_PERIOD {
            if !blocks.warm_up(AHEAD_BYTES) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
