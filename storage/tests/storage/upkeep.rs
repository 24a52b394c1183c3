//! Views, slots that widen, and eviction: each happens, and none changes an answer.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use rand::prelude::*;
use stardb_storage::aggregate::{Aggregation, GroupKey, Measure, TimeBucketing, Zone};
use stardb_storage::space::{CellRanges, Predicate, Region};
use stardb_storage::{Database, Filter, kernel};

use crate::fixture::*;
use crate::scans::check_aggregates;

fn check(database: &Database, random: &mut StdRng, rows: &[Row]) {
    for _ in 0..6 {
        let (filter, expected) = random_filter(random, rows);
        assert_eq!(ids(&stream(database), &filter), expected.iter().map(|row| row.id).collect::<Vec<_>>());
        check_aggregates(&stream(database), &filter, &expected);
    }
    check_aggregates(&stream(database), &Filter::new(CellRanges::all()), &rows.iter().collect::<Vec<_>>());
}

/// Commits rows that all lie in one hour.
fn fill_hour(database: &Database, random: &mut StdRng, all: &mut Vec<Row>, hour: i64, count: usize) {
    let mut batch = rows(random, all.len(), count);
    batch.iter_mut().for_each(|row| row.time = hour * HOUR + row.time.rem_euclid(HOUR));
    commit(appending(database, &batch));
    all.extend(batch);
}

fn count_by(keys: Vec<GroupKey>) -> Aggregation {
    Aggregation::new(Filter::new(CellRanges::all()), keys, vec![Measure::Rows])
}

#[test]
fn views_are_built_used_kept_over_a_restart_and_dropped_when_cold() {
    let mut random = StdRng::seed_from_u64(60);
    let folder = tempfile::tempdir().unwrap();
    let mut all = Vec::new();
    let mut database = open(Some(folder.path())).unwrap();
    create_stream(&database);
    fill_hour(&database, &mut random, &mut all, 0, 20_000);
    let everything = Filter::new(CellRanges::all());
    (0..3).for_each(|_| check_aggregates(&stream(&database), &everything, &all.iter().collect::<Vec<_>>()));
    database.checkpoint().unwrap();
    // Rows that arrive later get the view too, and it serves a coarser grouping.
    fill_hour(&database, &mut random, &mut all, 1, 10_000);
    database.checkpoint().unwrap();
    let rows_read = |database: &Database| kernel::usage(&count_by(vec![]), &stream(database)).unwrap().rows;
    assert!(rows_read(&database) < all.len() / 10);
    assert_eq!(kernel::usage(&count_by(vec![GroupKey::Column(0)]), &stream(&database)).unwrap().rows, all.len());
    check(&database, &mut random, &all);

    drop(database);
    database = open(Some(folder.path())).unwrap();
    assert!(rows_read(&database) < all.len() / 10);
    check(&database, &mut random, &all);
    let views = stream(&database).views();
    assert_eq!(views[0].definition, "count, sum(fare), min(id), max(fare), terms BY topic");
    assert!(views[0].hits > 0);

    database.checkpoint().unwrap();
    set_clock(&database, 2 * HOUR);
    database.checkpoint().unwrap();
    assert!(stream(&database).views().is_empty());
    assert_eq!(rows_read(&database), all.len());
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Quarter;

impl TimeBucketing for Quarter {
    fn bucket(&self, time: i64) -> (i64, i64) {
        (time / (HOUR / 4), (time / (HOUR / 4) + 1) * (HOUR / 4))
    }
}

#[test]
fn a_segment_that_sliding_bounds_cut_gets_a_view_of_what_is_between_them() {
    const SECOND: i64 = HOUR / 3600;
    let mut random = StdRng::seed_from_u64(64);
    let database = open(None).unwrap();
    create_stream(&database);
    let mut all = rows(&mut random, 0, 60_000);
    // Many rows lie just on the ends of stretches, or beside them.
    all.iter_mut().for_each(|row| row.time = random.random_range(1..450) * 8 * SECOND + random.random_range(-1..=1));
    commit(appending(&database, &all));
    let answer = |aggregation: &Aggregation| {
        let groups = kernel::run(aggregation, &stream(&database), &|_| Ok(())).unwrap();
        let keys = |group| groups.keys.iter().map(|keys| format!("{:?}", keys.slice(group, 1))).collect::<Vec<_>>();
        let states = groups.labels.iter().zip(&groups.states).enumerate();
        states.map(|(group, states)| format!("{:?} {states:?}", keys(group))).collect::<BTreeSet<_>>()
    };
    let region = |random: &mut StdRng| Arc::new(Region::new(&encode(&polygon(random)), Predicate::Covers).unwrap());
    let zones = (0..2).map(|label| Zone { region: region(&mut random), label }).collect::<Vec<_>>();
    let mut served = 0;
    for round in 0..12 {
        let mut asked =
            count_by(vec![if round % 2 == 0 { GroupKey::Column(4) } else { GroupKey::Time(Arc::new(Quarter)) }]);
        asked.measures.extend([Measure::Sum(5), Measure::Min(0)]);
        asked.filter.terms.extend((round % 4 == 2).then(|| "rain".to_owned()));
        let lower = random.random_range(1..10) * 128 * SECOND;
        let upper = random.random_range(18..28) * 128 * SECOND;
        let (lower, upper) = [(lower, HOUR / 4 * 3 - 1), (-HOUR, upper), (lower, upper), (lower, 2 * HOUR)][round / 3];
        asked.filter.times = lower..=upper;
        let rows_read = kernel::usage(&asked, &stream(&database)).unwrap().rows;
        (0..3).for_each(|_| drop(answer(&asked)));
        database.checkpoint().unwrap();
        assert!(kernel::usage(&asked, &stream(&database)).unwrap().rows < rows_read / 3, "{asked:?}");
        for _ in 0..25 {
            let mut slide = || [0, 0, 40, 64].choose(&mut random).unwrap() * SECOND + random.random_range(-2..=1);
            asked.filter.times = lower + slide()..=upper + slide();
            asked.filter.regions = Vec::from_iter(random.random_bool(0.5).then(|| region(&mut random)));
            asked.zones = random.random_bool(0.3).then(|| zones.clone());
            served += usize::from(kernel::usage(&asked, &stream(&database)).unwrap().view_cells > 0);
            assert_eq!(answer(&asked), answer(&Aggregation { use_views: false, ..asked.clone() }), "{asked:?}");
        }
        database.checkpoint().unwrap();
        assert!(stream(&database).views().iter().all(|view| view.definition.contains(" '1970-01-01 00:")));
        set_clock(&database, (round as i64 + 1) * HOUR / 10);
        database.checkpoint().unwrap();
        assert!(stream(&database).views().is_empty());
    }
    assert!(served > 60, "views served {served} queries");
}

#[test]
fn a_damaged_snapshot_of_the_views_changes_no_answer() {
    let mut random = StdRng::seed_from_u64(61);
    let folder = tempfile::tempdir().unwrap();
    let mut all = Vec::new();
    let database = open(Some(folder.path())).unwrap();
    create_stream(&database);
    fill_hour(&database, &mut random, &mut all, 0, 10_000);
    (0..3).for_each(|_| drop(kernel::run(&count_by(vec![GroupKey::Column(4)]), &stream(&database), &|_| Ok(()))));
    database.checkpoint().unwrap();
    drop(database);
    for (file, stride) in [("db", 700), ("db", 1), ("conf", 1)] {
        let path = folder.path().join("views").join(file);
        let mut bytes = fs::read(&path).unwrap();
        bytes.iter_mut().step_by(stride).for_each(|byte| *byte ^= 0x55);
        fs::write(&path, bytes).unwrap();
        let database = open(Some(folder.path())).unwrap();
        check_aggregates(&stream(&database), &Filter::new(CellRanges::all()), &all.iter().collect::<Vec<_>>());
    }
}

#[test]
fn slots_widen_with_age_and_take_late_rows() {
    let mut random = StdRng::seed_from_u64(62);
    let database = open(None).unwrap();
    let mut all = Vec::new();
    create_stream(&database);
    (0..8).for_each(|hour| fill_hour(&database, &mut random, &mut all, hour, 4100));
    for (now, hours) in [(8, vec![1; 8]), (21, vec![2, 2, 1, 1, 1, 1]), (36, vec![4, 2, 2]), (72, vec![8])] {
        // If the slots were merged first, these would be too few to be merged in.
        fill_hour(&database, &mut random, &mut all, 0, 4100);
        set_clock(&database, now * HOUR);
        database.checkpoint().unwrap();
        let stream = stream(&database);
        let slots: BTreeSet<_> = stream.segments().map(|segment| stream.slot_of(segment, now * HOUR)).collect();
        assert_eq!(slots.iter().map(|slot| (slot.end() - slot.start()) / HOUR).collect::<Vec<_>>(), hours);
        assert_eq!(stream.segments().count(), hours.len());
    }
    check(&database, &mut random, &all);
}

#[test]
fn the_rows_used_longest_ago_are_served_from_disk() {
    let mut random = StdRng::seed_from_u64(63);
    let folder = tempfile::tempdir().unwrap();
    let mut all = Vec::new();
    let limit = 1 << 19;
    let database = open_within(Some(folder.path()), 2 * limit).unwrap();
    create_stream(&database);
    for hour in 0..8 {
        fill_hour(&database, &mut random, &mut all, hour, 5000);
    }
    let old = stream(&database);
    let in_memory = || Vec::from_iter(old.segments().map(|segment| segment.is_in_memory()));
    let newest = in_memory();
    assert!(!newest[0] && newest[7] && newest.is_sorted(), "{newest:?}");
    let read = |count: usize| old.segments().take(count).for_each(|segment| _ = segment.encode().unwrap());
    read(8);
    assert_eq!(in_memory(), newest, "one scan displaces nothing");
    (0..2).for_each(|_| read(1));
    assert!(in_memory()[0], "what is used again comes in");
    check(&database, &mut random, &all);
    assert!(old.bytes() > 2 * limit);
    assert!(old.segments().map(|segment| segment.resident_bytes()).sum::<usize>() < limit + limit / 10);

    // A reader keeps the files of rows that have gone meanwhile.
    let mut transaction = database.begin();
    transaction.change(stardb_storage::Change::Truncate { name: "s".into(), id: old.definition.id }).unwrap();
    commit(transaction);
    database.checkpoint().unwrap();
    assert_eq!(ids(&old, &Filter::new(CellRanges::all())).len(), all.len());
    drop(old);
    assert_eq!(fs::read_dir(folder.path().join("segments")).unwrap().count(), 0);
}
