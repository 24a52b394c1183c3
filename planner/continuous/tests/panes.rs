//! The index over queries and the panes, against one scan or one aggregation for each query.

#[path = "../../../storage/tests/storage/fixture.rs"]
#[expect(dead_code, reason = "the tests of storage use the rest")]
mod fixture;

use std::sync::Arc;

use geo::Rect;
use rand::prelude::*;
use stardb_continuous::panes::{Panes, QueryIndex};
use stardb_query::scan::TimeWindow;
use stardb_storage::aggregate::{Aggregation, GroupKey, Groups, Measure};
use stardb_storage::space::{Predicate, Region};
use stardb_storage::{Filter, Micros, kernel};

use crate::fixture::*;

/// Its box has any size, so that filters are on many levels, and some cells list very many.
fn filter(random: &mut StdRng) -> Filter {
    let mut filter = random_filter(random, &[]).0;
    let (x, y) = point(random);
    let size = 0.5_f64.powi(random.random_range(0..8));
    if random.random_bool(0.5) {
        let shape = encode(&Rect::new((x, y), (x + size, y + size)).to_polygon().into());
        filter.regions = vec![Arc::new(Region::new(&shape, Predicate::Covers).unwrap())];
        filter.times = Micros::MIN..=Micros::MAX;
    }
    filter
}

#[test]
fn the_index_takes_a_row_to_just_the_filters_that_select_it() {
    let mut random = StdRng::seed_from_u64(60);
    let database = open(None).unwrap();
    create_stream(&database);
    commit(appending(&database, &rows(&mut random, 0, 1500)));
    let stream = stream(&database);
    let mut index = QueryIndex::default();
    let filters: Vec<_> = (0..900).map(|_| filter(&mut random)).collect();
    (0..).zip(&filters).for_each(|(id, filter)| index.insert(id, filter.clone(), &stream));
    (0..900).step_by(3).for_each(|id| index.remove(id));
    for segment in stream.segments().map(|segment| segment.open()) {
        let mut found = vec![Vec::new(); filters.len()];
        assert!(
            index
                .matcher(&segment)
                .unwrap()
                .matches(&Vec::from_iter(0..segment.rows() as u32), |id, row| found[id as usize].push(row))
                .unwrap()
                .is_empty()
        );
        assert!(found.iter().filter(|rows| !rows.is_empty()).count() > 150);
        for (id, (found, filter)) in found.into_iter().zip(&filters).enumerate() {
            let mut expected = if id % 3 == 0 { Vec::new() } else { segment.select(filter).unwrap() };
            expected.sort_unstable();
            assert_eq!(found, expected, "{filter:?}");
        }
    }
}

fn lines(groups: &Groups) -> Vec<String> {
    let line = |(group, states)| format!("{:?} {states:?}", groups.keys[0].slice(group, 1));
    let mut lines: Vec<_> = groups.states.iter().enumerate().map(line).collect();
    lines.sort();
    lines
}

#[test]
fn a_refresh_of_the_panes_gives_the_aggregation_of_each_window() {
    const PERIOD: Micros = HOUR / 4;
    let mut random = StdRng::seed_from_u64(61);
    let database = open(None).unwrap();
    create_stream(&database);
    let mut panes = Panes::new(PERIOD);
    let mut members = Vec::new();
    let mut instant = -HOUR;
    let mut groups = 0;
    for round in 0..12_u64 {
        let key = GroupKey::Column([4, 0][round as usize % 2]);
        let measures = vec![Measure::Rows, Measure::Sum(5), Measure::Max(5)];
        let aggregation = Aggregation::new(filter(&mut random), vec![key], measures);
        // Windows that differ by whole periods share a store.
        for window in 0..4 {
            let from = [None, Some(-HOUR), Some(-3 * HOUR), Some(-HOUR / 3 + 1)].choose(&mut random).copied().flatten();
            let reach = TimeWindow { from, to: [None, Some(0)][window % 2] };
            let query = 4 * round + window as u64;
            let member = panes.add_query(
                query,
                (&aggregation, &[round as u8]),
                reach,
                (&stream(&database), instant + 5),
                usize::MAX,
            );
            members.push((member.unwrap(), aggregation.clone(), reach));
        }
        panes.remove_query(members.swap_remove(random.random_range(0..members.len())).0);
        let transaction = appending(&database, &rows(&mut random, 400 * round as usize, 400));
        let commit = commit(transaction);
        let stream = stream(&database);
        let is_new =
            |segment: &&Arc<stardb_storage::Segment>| segment.open().arrivals_of(&[0]).unwrap()[0].commit == commit;
        stream.segments().filter(is_new).for_each(|segment| panes.add_segment(&stream, segment));
        for _ in 0..2 {
            instant += PERIOD * random.random_range(1..3);
            assert!(panes.refresh(&stream, instant).is_empty() && panes.take_failed().is_empty());
            for (member, aggregation, reach) in &members {
                let mut aggregation = aggregation.clone();
                aggregation.filter.narrow_times(reach.at(instant));
                let expected = lines(&kernel::run(&aggregation, &stream, &|_| Ok(())).unwrap());
                assert_eq!(lines(&panes.result(*member).unwrap()), expected, "{reach:?} in round {round}");
                groups += expected.len();
            }
        }
    }
    assert!(groups > 1000, "only {groups} groups were compared");
}
