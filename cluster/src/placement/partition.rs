//! The STAR paper's partitioner, which lays out a stream when its first rows come.

use stardb_storage::space::{CellRanges, FIRST_BUCKET};

use super::{Keys, LeafAssignment, Load, NodeId, children};

/// The paper's δ: past this ratio of the heaviest leaf to the lightest, it is the heaviest that is split.
const IMBALANCE: f64 = 2.0;
/// The splitting ends when no worker has more than this times the mean load.
const BALANCED: f64 = 1.05;

/// The most leaves that a stream has on some number of workers.
pub(super) fn max_leaves(workers: usize) -> usize {
    512 + 64 * workers
}

/// The leaves of the rows without a point, enough for each worker to have about as many as the others.
pub(super) fn buckets(workers: usize) -> impl Iterator<Item = Keys> {
    let count = [1, 16, 64].into_iter().find(|count| workers == 1 || 4 * workers <= *count).unwrap_or(256);
    let width = (CellRanges::END - FIRST_BUCKET) / count as u64;
    (FIRST_BUCKET..CellRanges::END).step_by(width as usize).map(move |start| start..start + width)
}

/// Lays a stream out on one or more workers. If its load cannot be split, the first worker gets all of it.
pub(crate) fn partition(load: &Load, workers: &[NodeId], copies: usize) -> LeafAssignment {
    let mut leaves = vec![(0..FIRST_BUCKET, load.of(&(0..FIRST_BUCKET)))];
    while !is_balanced(&leaves, workers.len())
        && leaves.len() < max_leaves(workers.len()) / 2
        && let Some(position) = next_to_split(&leaves, load)
    {
        let parts = children(&leaves[position].0).map(|keys| (keys.clone(), load.of(&keys)));
        leaves.splice(position..=position, parts);
    }
    let leaders = depth_first(&leaves, workers.len()).into_iter();
    let cells = leaves.into_iter().map(|(keys, _)| keys).zip(leaders).chain(buckets(workers.len()).zip(0..));
    let from = |leader: usize| workers.iter().copied().cycle().skip(leader).take(copies.min(workers.len())).collect();
    cells.map(|(keys, leader)| (keys, from(leader))).collect()
}

fn next_to_split(leaves: &[(Keys, f64)], load: &Load) -> Option<usize> {
    let candidates = || (0..leaves.len()).filter(|position| load.is_divisible(&leaves[*position].0));
    let heaviest = candidates().max_by(|a, b| leaves[*a].1.total_cmp(&leaves[*b].1))?;
    if candidates().any(|position| leaves[heaviest].1 > IMBALANCE * leaves[position].1) {
        return Some(heaviest);
    }
    // A query that overlaps a cell may miss some of its children, so a split can lower the sum of all loads.
    let saving = |position: usize| {
        let (keys, before) = &leaves[position];
        before - children(keys).iter().map(|child| load.of(child)).sum::<f64>()
    };
    let best = candidates().max_by(|a, b| saving(*a).total_cmp(&saving(*b)))?;
    Some(if saving(best) > leaves[best].1 / 1000.0 { best } else { heaviest })
}

/// Gives each worker a run of leaves in depth-first order, which keeps neighbours together.
fn depth_first(leaves: &[(Keys, f64)], workers: usize) -> Vec<usize> {
    let total = leaves.iter().map(|(_, load)| load).sum::<f64>();
    let mut before = 0.0;
    let worker = |(_, load): &(Keys, f64)| {
        before += load;
        if *load == total { 0 } else { (((before - load / 2.0) / total * workers as f64) as usize).min(workers - 1) }
    };
    leaves.iter().map(worker).collect()
}

fn is_balanced(leaves: &[(Keys, f64)], workers: usize) -> bool {
    let mut loads = vec![0.0; workers];
    depth_first(leaves, workers).into_iter().zip(leaves).for_each(|(worker, (_, load))| loads[worker] += load);
    loads.iter().all(|load| *load <= BALANCED * loads.iter().sum::<f64>() / workers as f64)
}
