//! Tests of the partitioner, the grid, the balancer and the moves of leaves.

use rand::prelude::*;
use stardb_storage::space::{FIRST_BUCKET, point_key};

use super::*;

/// Keys of points round a place, within some degrees.
fn spot(random: &mut StdRng, (x, y): (f64, f64), degrees: f64, count: usize) -> Vec<(CellKey, f64)> {
    let mut offset = || degrees * (random.random::<f64>() + random.random::<f64>() - 1.0);
    (0..count).map(|_| (point_key(x + offset(), y + offset()), 1.0)).collect()
}

fn anywhere(random: &mut StdRng) -> (f64, f64) {
    (random.random_range(-150.0..150.0), random.random_range(-60.0..60.0))
}

/// The busiest worker's part of some keys, over the mean, for the copies of a rank.
fn imbalance(layout: &LeafAssignment, keys: &[(CellKey, f64)], workers: usize, rank: usize) -> f64 {
    let mut counts = BTreeMap::<_, f64>::new();
    for (key, _) in keys {
        *counts.entry(layout[layout.partition_point(|(keys, _)| keys.end <= *key)].1[rank]).or_default() += 1.0;
    }
    counts.into_values().fold(0.0, f64::max) * workers as f64 / keys.len() as f64
}

fn check(layout: &LeafAssignment, workers: &[NodeId], copies: usize) {
    assert_eq!((layout[0].0.start, layout[layout.len() - 1].0.end), (0, CellRanges::END));
    assert!(layout.windows(2).all(|pair| pair[0].0.end == pair[1].0.start));
    for (keys, nodes) in layout {
        let width = keys.end - keys.start;
        assert!(width.is_power_of_two() && width.ilog2() % 2 == 0 && keys.start % width == 0, "{keys:?} is no cell");
        assert_eq!(workers.iter().filter(|worker| nodes.contains(worker)).count(), copies.min(workers.len()));
        assert_eq!(nodes.len(), copies.min(workers.len()));
    }
}

/// One round of the monitor, after which all moves are done.
fn round(layout: LeafAssignment, load: &Load, workers: &[NodeId]) -> LeafAssignment {
    let mut balancer = Balancer::new(&Placement::new(layout, CommitNumber(0)), load, workers, 2);
    balancer.repair();
    if balancer.is_overloaded() {
        balancer.rebalance()
    } else {
        balancer.merge_cold()
    }
    let layout = balancer.layout();
    check(&layout, workers, 2);
    layout
}

#[test]
fn the_grid_finds_the_leaf_that_a_search_does_and_stays_small() {
    let mut random = StdRng::seed_from_u64(1);
    for workers in [1, 2, 3, 8, 100] {
        let workers = Vec::from_iter(1..=workers);
        let place = anywhere(&mut random);
        let degrees = *[0.05, 20.0].choose(&mut random).unwrap();
        let keys = spot(&mut random, place, degrees, 20_000);
        let layout = partition(&Load::new(&Sample::default(), keys.clone()), &workers, 2);
        check(&layout, &workers, 2);
        assert!(imbalance(&layout, &keys, workers.len(), 0) < 1.1);
        let grid = Grid::new(layout.iter().map(|(keys, _)| keys.clone()));
        assert!(grid.tables.len() <= 8 + layout.len() / 3, "{} tables for {} leaves", grid.tables.len(), layout.len());
        let edges = layout.iter().flat_map(|(keys, _)| [keys.start, keys.end - 1]);
        for key in keys.iter().take(2000).map(|(key, _)| *key).chain(edges) {
            assert_eq!(grid.leaf_of(key), layout.iter().position(|(keys, _)| keys.contains(&key)).unwrap());
        }
        let buckets: Vec<_> = (FIRST_BUCKET..CellRanges::END).map(|key| (key, 1.0)).collect();
        assert!(imbalance(&layout, &buckets, workers.len(), 0) < 1.2);
    }
}

#[test]
fn cells_that_are_queried_count_for_more() {
    let mut random = StdRng::seed_from_u64(2);
    let quiet = spot(&mut random, (-74.0, 40.0), 0.1, 4000);
    let asked = spot(&mut random, (12.0, 40.0), 0.1, 4000);
    let queries = vec![(Rect { west: 11.0, south: 39.0, east: 13.0, north: 41.0 }, 2.0)];
    let load = Load::new(&Sample { arriving: [quiet.clone(), asked.clone()].concat(), queries }, Vec::new());
    let layout = partition(&load, &[1, 2, 3, 4], 1);
    assert!(imbalance(&layout, &quiet, 4, 0) > 3.7 && imbalance(&layout, &asked, 4, 0) < 1.5);
}

#[test]
fn the_monitor_follows_a_hot_spot_and_nodes_and_then_rests() {
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut workers = Vec::from_iter(1..=*[2, 3, 5, 8, 12].choose(&mut random).unwrap());
        let mut layout = partition(&Load::new(&Sample::default(), Vec::new()), &workers, 2);
        for change in 0..12 {
            match change % 4 {
                1 => workers.push(100 + change),
                3 => _ = workers.remove(random.random_range(0..workers.len())),
                _ => {}
            }
            let place = anywhere(&mut random);
            let mut sample = || spot(&mut random, place, 0.1, 1500 * workers.len());
            let mut next = |layout| {
                round(layout, &Load::new(&Sample { arriving: sample(), queries: Vec::new() }, Vec::new()), &workers)
            };
            layout = next(layout);
            layout = next(layout);
            // Each later round has other rows from the same place.
            let balanced = layout.clone();
            (0..3).for_each(|_| layout = next(layout.clone()));
            let keys = sample();
            let nodes_of = |layout: &LeafAssignment, key: &CellKey| {
                layout[layout.partition_point(|(keys, _)| keys.end <= *key)].1.clone()
            };
            let moved = keys.iter().filter(|(key, _)| nodes_of(&layout, key) != nodes_of(&balanced, key)).count();
            assert!(moved < keys.len() / 50, "seed {seed}, change {change}: {moved} rows have moved again");
            for rank in 0..2 {
                let imbalance = imbalance(&layout, &keys, workers.len(), rank);
                assert!(imbalance < 1.3, "seed {seed}, change {change}, rank {rank}: {imbalance}");
            }
            assert!(layout.len() <= partition::max_leaves(workers.len()) + 256);
        }
    }
}

#[test]
fn cold_leaves_merge_and_one_hot_point_moves_nothing_to_and_fro() {
    let mut random = StdRng::seed_from_u64(3);
    let workers = [1, 2, 3];
    let old = Load::new(&Sample::default(), spot(&mut random, (-74.0, 40.0), 0.1, 5000));
    let mut layout = partition(&old, &workers, 2);
    layout.iter_mut().filter(|(keys, _)| keys.start < FIRST_BUCKET).for_each(|(_, nodes)| *nodes = vec![1, 2]);
    let before = layout.len();
    let cold = Load::new(&Sample::default(), Vec::new());
    (0..30).for_each(|_| layout = round(layout.clone(), &cold, &workers));
    assert!(before > 40 && layout.len() == 17);

    let point = Load::new(
        &Sample::default(),
        [spot(&mut random, (5.0, 5.0), 0.0, 9000), spot(&mut random, (5.0, 5.0), 1.0, 1000)].concat(),
    );
    (0..3).for_each(|_| layout = round(layout.clone(), &point, &workers));
    assert_eq!(round(layout.clone(), &point, &workers), layout);
}

#[test]
fn a_leaf_loses_a_copy_only_when_the_new_one_is_whole_and_up() {
    let all = CellRanges::all();
    let on = |nodes: &[NodeId]| vec![(0..CellRanges::END, nodes.to_vec())];
    let sent = |nodes: &[NodeId]| nodes.iter().map(|node| (*node, all.clone())).collect();
    let mut map = Placement { has_rows: true, ..Placement::new(on(&[1, 2]), CommitNumber(0)) };
    assert!(map.reshape(on(&[3, 2])));
    map.advance_moves(CommitNumber(5), &|_| true);
    assert_eq!(map.left_out(&all, &sent(&[1, 2]), &|_| true), None, "a joining node needs the new rows");
    assert_eq!(map.left_out(&all, &sent(&[3]), &|node| node == 3), None, "a joining node is no copy");
    assert_eq!(map.left_out(&all, &sent(&[2, 3]), &|node| node != 1), Some(vec![(0, 1)]));
    // Node 3 has been down, so its copy of the rows up to commit 5 no longer fills the gap.
    map.advance_moves(CommitNumber(6), &|node| node != 3);
    map.advance_moves(CommitNumber(7), &|_| true);
    map.finish_copy(3, &all, CommitNumber(5));
    assert_eq!(map.leaves[0].holders, [1, 2]);
    map.finish_copy(3, &all, CommitNumber(7));
    map.advance_moves(CommitNumber(8), &|node| node != 2);
    assert_eq!(map.leaves[0].holders, [1, 2, 3]);
    map.advance_moves(CommitNumber(9), &|_| true);
    assert_eq!(map.leaves[0].holders, [3, 2]);
}
