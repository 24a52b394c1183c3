//! Indexed scans and the aggregate kernel against a loop over the rows, through merges and restarts.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use geo::Geometry;
use rand::prelude::*;
use stardb_storage::aggregate::{Aggregation, GroupKey, Measure, PartialState, Sum, Zone};
use stardb_storage::space::{CellRanges, Predicate, Region, on_globe};
use stardb_storage::text::distinct_terms;
use stardb_storage::{Filter, Stream, kernel};

use crate::fixture::*;

pub fn check_aggregates(stream: &Stream, filter: &Filter, rows: &[&Row]) {
    let measures = vec![Measure::Rows, Measure::Sum(5), Measure::Max(5), Measure::Min(0), Measure::Terms];
    let aggregation = Aggregation::new(filter.clone(), vec![GroupKey::Column(4)], measures);
    let groups = kernel::run(&aggregation, stream, &|_| Ok(())).unwrap();
    let mut expected: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
    rows.iter().for_each(|row| expected.entry(row.topic).or_default().push(row));
    assert_eq!(groups.states.len(), expected.len());
    for (topic, states) in groups.keys[0].as_string::<i32>().iter().zip(&groups.states) {
        let rows = &expected[&topic];
        let [
            PartialState::Count(count),
            PartialState::FloatSum(Sum { sum, count: fares }),
            PartialState::Extreme(top),
            PartialState::Extreme(first),
            PartialState::Terms(terms),
        ] = &states[..]
        else {
            panic!("{states:?}");
        };
        let known = || rows.iter().filter_map(|row| row.fare);
        assert_eq!((*count as usize, *sum, *fares as usize), (rows.len(), known().sum(), known().count()));
        assert_eq!(
            (top.float(Measure::Max(5)), first.exact(Measure::Min(0))),
            (known().reduce(f64::max), Some(rows[0].id.into()))
        );
        let mut counts = BTreeMap::new();
        rows.iter()
            .flat_map(|row| row.text.iter().flat_map(|text| distinct_terms(text)))
            .for_each(|term| *counts.entry(term).or_insert(0) += 1);
        assert_eq!(terms.all().iter().map(|(term, rows)| (term.to_owned(), rows)).collect::<BTreeMap<_, _>>(), counts);
    }
}

#[test]
fn zones_that_are_asked_about_again_match_a_plain_loop() {
    let mut random = StdRng::seed_from_u64(23);
    let database = open(None).unwrap();
    create_stream(&database);
    let mut rows = rows(&mut random, 0, 30_000);
    rows.retain(|row| matches!(row.location, Some(Geometry::Point(point)) if on_globe(point.x(), point.y())));
    rows.iter_mut().for_each(|row| row.time = row.time.rem_euclid(HOUR));
    commit(appending(&database, &rows));
    let shapes: Vec<_> = (0..8).map(|_| polygon(&mut random)).collect();
    let mut remembered = 0;
    let regions = shapes.iter().map(|shape| Arc::new(Region::new(&encode(shape), Predicate::Covers).unwrap()));
    let zones: Vec<_> = regions.zip(0..).map(|(region, label)| Zone { region, label }).collect();
    for _ in 0..30 {
        let mut filter = Filter::new(CellRanges::all());
        let first = random.random_range(0..6);
        filter.narrow_times(random.random_range(-HOUR..HOUR / 2)..=random.random_range(HOUR / 2..2 * HOUR));
        let count = |zone: &Zone| {
            let is_in = |row: &&Row| matches!(row.location, Some(Geometry::Point(point)) if covers(&shapes[zone.label as usize], point));
            (zone.label, rows.iter().filter(|row| filter.times.contains(&row.time)).filter(is_in).count() as u64)
        };
        let zones = &zones[first..first + 3];
        let expected: BTreeMap<_, _> = zones.iter().map(count).filter(|(_, count)| *count > 0).collect();
        let zones = Some(zones.to_vec());
        let measures = vec![Measure::Rows];
        let aggregation = Aggregation { zones, ..Aggregation::new(filter, Vec::new(), measures) };
        let groups = kernel::run(&aggregation, &stream(&database), &|_| Ok(())).unwrap();
        let counts =
            groups.states.iter().map(|states| if let PartialState::Count(count) = states[0] { count } else { 0 });
        assert_eq!(groups.labels.iter().copied().zip(counts).collect::<BTreeMap<_, _>>(), expected);
        remembered += usize::from(kernel::usage(&aggregation, &stream(&database)).unwrap().border_rows == 0);
    }
    assert!(remembered > 10, "only {remembered} joins were answered from lists");
}

#[test]
fn scans_and_aggregates_match_a_plain_loop() {
    for (seed, largest) in [(20, 300), (21, 6000), (22, 35_000)] {
        let mut random = StdRng::seed_from_u64(seed);
        let folder = tempfile::tempdir().unwrap();
        let mut database = open(Some(folder.path())).unwrap();
        create_stream(&database);
        let mut all = Vec::new();
        let mut matched = 0;
        for round in 0..4 {
            for count in [1, 1, 2, 1, 5, 1, 3, 40, if round < 2 || largest < 10_000 { largest } else { 9 }] {
                let batch = rows(&mut random, all.len(), count);
                commit(appending(&database, &batch));
                all.extend(batch);
            }
            drop(appending(&database, &rows(&mut random, 0, 10)));
            if round % 2 == 1 {
                database.checkpoint().unwrap();
            }
            if round > 0 {
                drop(database);
                database = open(Some(folder.path())).unwrap();
            }
            let stream = stream(&database);
            for _ in 0..6 {
                let (filter, expected) = random_filter(&mut random, &all);
                let expected_ids: Vec<_> = expected.iter().map(|row| row.id).collect();
                assert_eq!(ids(&stream, &filter), expected_ids, "seed {seed}");
                check_aggregates(&stream, &filter, &expected);
                matched += expected.len();

                // Two scans that share the cells between them find each row once.
                let cut = [random.random_range(0..CellRanges::END), 3 << 42, CellRanges::END - 100]
                    [random.random_range(0..3)];
                let shares = [0..cut, cut..CellRanges::END]
                    .map(|keys| ids(&stream, &Filter { cells: CellRanges::new([keys]), ..filter.clone() }));
                let mut both = shares.concat();
                both.sort();
                assert_eq!(both, expected_ids);
            }
        }
        assert!(matched > largest);
    }
}

#[test]
fn small_commits_are_merged() {
    let mut random = StdRng::seed_from_u64(23);
    let database = open(None).unwrap();
    create_stream(&database);
    let before = stream(&database);
    (0..500).for_each(|id| _ = commit(appending(&database, &rows(&mut random, id, 1))));
    database.checkpoint().unwrap();
    assert!(stream(&database).segments().count() < 24);
    assert_eq!(all_ids(&database), (0..500).collect::<Vec<_>>());
    assert_eq!(before.segments().count(), 0, "a snapshot never changes");
}
