//! Rows that are cut out of segments, sent to another node, staged and moved, against lists of their ids.

use std::sync::Arc;

use rand::prelude::*;
use stardb_storage::space::{CellRanges, FIRST_BUCKET, Rect, cell_bounds, point_key};
use stardb_storage::{CommitNumber, Database, EncodedSteps, Error, Filter, PieceId, Segment, Stream};

use crate::fixture::{self, appending, create_stream, ids, open, stream};

fn random_cells(random: &mut StdRng) -> CellRanges {
    let mut key = || match (random.random_range(0..5), fixture::point(random)) {
        (0, _) => random.random_range(FIRST_BUCKET..=CellRanges::END),
        (_, (x, y)) => point_key(x, y),
    };
    CellRanges::new((0..4).map(|_| (key(), key())).map(|(a, b)| a.min(b)..a.max(b)))
}

/// The rows in some cells, as another node gets them.
fn sent<'a>(segments: impl Iterator<Item = &'a Arc<Segment>>, cells: &CellRanges) -> Vec<Arc<Segment>> {
    let cut = |segment: &Arc<Segment>| {
        let rows: Vec<_> = segment.open().rows_in(cells).unwrap().into_iter().flatten().collect();
        Some(Segment::decode(&segment.open().subset(&rows).unwrap()?.encode().unwrap()).unwrap())
    };
    segments.filter_map(cut).collect()
}

fn ids_in(stream: &Stream, cells: &CellRanges, word: Option<&str>) -> Vec<i64> {
    ids(stream, &Filter { terms: word.into_iter().map(str::to_owned).collect(), ..Filter::new(cells.clone()) })
}

fn checkpoint(database: &Database) {
    database.checkpoint_replica(|| ((), b"state".to_vec()), Ok::<_, Error>).unwrap();
}

#[test]
fn a_replica_has_the_rows_of_its_cells_through_restarts_and_moves() {
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let folder = tempfile::tempdir().unwrap();
        let whole = open(None).unwrap();
        create_stream(&whole);
        let mut replica = open(Some(folder.path())).unwrap();
        replica.become_replica(2);
        replica.restore(&whole.image(&whole.snapshot()).unwrap(), &[], |_, _| false).unwrap();
        checkpoint(&replica);
        let mut held = random_cells(&mut random);
        let mut count = 0;
        let mut earlier = Vec::new();
        for (transaction, size) in (0..).zip([1, 40, 9000, 3, 700, 20_000, 12]) {
            let rows = fixture::rows(&mut random, count, size);
            count += size;
            let draft = appending(&whole, &rows).prepare().unwrap();
            let piece = sent(draft.rows.iter().map(|(_, segment)| segment), &held);
            let id = PieceId { node: 1, generation: 0, transaction, round: 0 };
            replica.stage(id, piece.into_iter().map(|segment| (draft.rows[0].0, segment)).collect()).unwrap();
            if random.random_bool(0.5) {
                random.random_bool(0.5).then(|| checkpoint(&replica));
                drop(replica);
                replica = open(Some(folder.path())).unwrap();
                assert_eq!(replica.take_cluster_state().unwrap(), b"state");
            }
            replica.apply(0, &EncodedSteps::default(), &[id]).unwrap().unwrap();
            let commit = fixture::commit(appending(&whole, &rows));
            earlier.push((commit, stream(&whole)));
            [&whole, &replica].into_iter().for_each(|database| database.checkpoint().unwrap());

            // Cells come and go, and those that have gone may have left their rows behind.
            let next = random_cells(&mut random);
            let gained = next.without(&held);
            let copied = sent(stream(&whole).segments(), &gained);
            copied.iter().for_each(|segment| replica.write_file(segment).unwrap());
            assert!(replica.replace_cells(&stream(&replica), &gained, commit, &copied).unwrap());
            held = next;
            random
                .random_bool(0.3)
                .then(|| replica.forget_cells(&stream(&replica), &held.complement(), false).unwrap());
            checkpoint(&replica);
            for (commit, then) in &earlier {
                let as_of = stream(&replica).as_of(*commit).unwrap();
                for word in [None, Some("fog")] {
                    assert_eq!(ids_in(&as_of, &held, word), ids_in(then, &held, word), "seed {seed}, {commit:?}");
                }
            }
        }
        assert!(!ids_in(&stream(&replica), &held, None).is_empty() && replica.snapshot().commit == CommitNumber(8));
    }
}

#[test]
fn the_cells_around_a_rectangle_have_all_its_points() {
    let mut random = StdRng::seed_from_u64(9);
    for _ in 0..2000 {
        let x = random.random_range(-180.0..=180.0);
        let y = random.random_range(-90.0..=90.0);
        let size = 10_f64.powf(random.random_range(-4.0..2.5));
        let rect = Rect { west: x - size, south: y - size / 3.0, east: x + size, north: y + size };
        let cells = CellRanges::around(&rect);
        let inside = rect.on_globe();
        assert!(cells.ranges().len() <= 26 && (size > 20.0 || cells != CellRanges::all()));
        for (x, y) in [(x, y), (inside.west, inside.south), (inside.east, inside.north), (inside.west, inside.north)] {
            let key = point_key(x, y);
            let cell = cell_bounds(&(key..key + 1)).unwrap().widened(1e-9);
            assert!(cells.covers(&(key..key + 1)) && !cells.complement().covers(&(key..key + 1)) && cell.covers(x, y));
        }
    }
}
