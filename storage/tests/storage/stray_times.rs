//! Rows with future, ancient and shuffled times under retention and `max_size`, against the rows without them.

use std::collections::BTreeSet;
use std::sync::Arc;

use rand::prelude::*;
use stardb_storage::space::CellRanges;
use stardb_storage::{Change, Database, Filter, Micros, StreamDefinition};

use crate::fixture::*;

const MINUTE: Micros = HOUR / 60;
const YEAR: Micros = 8760 * HOUR;
const START: Micros = 50 * YEAR;

fn limit(database: &Database, retention: Option<Micros>, max_size: Option<usize>) {
    let from = stream(database).definition.clone();
    let to = Arc::new(StreamDefinition { retention, max_size, ..StreamDefinition::clone(&from) });
    let mut transaction = database.begin();
    transaction.change(Change::AlterStream { from, to }).unwrap();
    commit(transaction);
}

/// Moves the clock, and commits rows of the last `spread` in no order, a few of which have stray times.
fn write_batch(database: &Database, random: &mut StdRng, all: &mut Vec<Row>, now: Micros, spread: Micros) {
    set_clock(database, now);
    let count = *[30, 300, 300, 4200].choose(random).unwrap();
    let mut batch = rows(random, all.len(), count);
    for row in &mut batch {
        row.time = match random.random_range(0..100) {
            0 => now + 75 * YEAR,
            1 => now + random.random_range(30 * HOUR..YEAR),
            2 => random.random_range(-YEAR..YEAR),
            _ => now - random.random_range(0..spread),
        };
    }
    commit(appending(database, &batch));
    all.extend(batch);
}

#[test]
fn stray_times_change_nothing_that_retention_hides_or_frees() {
    for seed in 0..3 {
        let mut random = StdRng::seed_from_u64(seed);
        let folder = tempfile::tempdir().unwrap();
        let mut all = Vec::new();
        let mut database = open(Some(folder.path())).unwrap();
        create_stream(&database);
        limit(&database, Some(HOUR), None);
        let mut now = START;
        for step in 1..=40 {
            now += if step == 40 { 20 * HOUR } else { random.random_range(MINUTE..15 * MINUTE) };
            let spread = *[MINUTE, 3 * HOUR].choose(&mut random).unwrap();
            write_batch(&database, &mut random, &mut all, now, spread);
            if step % 13 == 0 {
                drop(database);
                database = open(Some(folder.path())).unwrap();
            }
            if step % 4 != 0 {
                continue;
            }
            database.checkpoint().unwrap();
            let visible =
                Filter { times: stream(&database).horizon(now)..=Micros::MAX, ..Filter::new(CellRanges::all()) };
            let expected: Vec<_> = all.iter().filter(|row| row.time >= now - HOUR).map(|row| row.id).collect();
            assert_eq!(ids(&stream(&database), &visible), expected, "seed {seed}, step {step}");
            let oldest = all_ids(&database).into_iter().map(|id| all[id as usize].time).min().unwrap();
            assert!(
                oldest >= now - HOUR - HOUR / 4,
                "seed {seed}, step {step}: a row stays {} minutes",
                (now - oldest) / MINUTE
            );
        }
    }
}

#[test]
fn stray_times_change_nothing_that_max_size_keeps() {
    const MAX_SIZE: usize = 1 << 20;
    for seed in 0..3 {
        let mut random = StdRng::seed_from_u64(seed);
        let folder = tempfile::tempdir().unwrap();
        let mut all = Vec::new();
        let mut database = open(Some(folder.path())).unwrap();
        create_stream(&database);
        limit(&database, None, Some(MAX_SIZE));
        let mut now = START;
        for step in 1..=60 {
            now += MINUTE / 2;
            write_batch(&database, &mut random, &mut all, now, MINUTE / 2);
            if step == 30 {
                let flood = rows(&mut random, all.len(), 20_000)
                    .into_iter()
                    .map(|row| Row { time: now + YEAR + row.id, ..row });
                let flood: Vec<_> = flood.collect();
                commit(appending(&database, &flood));
                all.extend(flood);
            }
            database.checkpoint().unwrap();
            let case = format!("seed {seed}, step {step}");
            let kept: BTreeSet<_> = all_ids(&database).into_iter().collect();
            let is_present = |row: &&Row| (START..=now).contains(&row.time);
            let (stayed, gone): (Vec<&Row>, Vec<&Row>) =
                all.iter().filter(is_present).partition(|row| kept.contains(&row.id));
            let oldest_kept = stayed.iter().map(|row| row.time).min().unwrap();
            // A segment has the rows of several batches, which go together.
            assert!(gone.iter().all(|row| row.time < oldest_kept + 8 * MINUTE), "{case}");
            assert!(gone.iter().all(|row| row.time <= now - MINUTE / 2), "{case}");
            let stream = stream(&database);
            let present = stream.segments().filter(|segment| *segment.span().start() <= now);
            let present_bytes: usize = present.map(|segment| segment.bytes()).sum();
            assert!(
                present_bytes <= MAX_SIZE && (gone.is_empty() || present_bytes > MAX_SIZE * 2 / 3),
                "{case}: {present_bytes}"
            );
            assert!(stream.bytes() <= MAX_SIZE + MAX_SIZE / 8, "{case}");
            assert!(step < 60 || !gone.is_empty());
        }
        // The log has the deletions, and not the splits and merges that they were made after.
        (1..=4).for_each(|step| write_batch(&database, &mut random, &mut all, now + step * MINUTE, MINUTE));
        let written = database.snapshot().commit;
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
        commit(appending(
            &database,
            &Vec::from_iter(rows(&mut random, all.len(), 4000).into_iter().map(|row| Row { time: now, ..row })),
        ));
        while database.snapshot().commit.0 <= written.0 + 1 {
            assert!(std::time::Instant::now() < deadline);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let before = database.snapshot();
        drop(database);
        database = open(Some(folder.path())).unwrap();
        let expected = ids(before.streams().next().unwrap(), &Filter::new(CellRanges::all()));
        let replayed = database.snapshot();
        let found = ids(replayed.streams().next().unwrap(), &Filter::new(CellRanges::all()));
        assert!(found.iter().all(|id| expected.binary_search(id).is_ok()), "seed {seed}: a deleted row is back");
        assert!(replayed.commit > before.commit || found == expected, "seed {seed}");
    }
}

#[test]
fn a_merge_counts_repetitive_text_as_it_is_decoded() {
    const LIMIT: usize = 256 << 20;
    let mut random = StdRng::seed_from_u64(5);
    let folder = tempfile::tempdir().unwrap();
    let mut database = open(Some(folder.path())).unwrap();
    create_stream(&database);
    let long: &'static str = "x".repeat(1000).leak();
    for batch in 0..3 {
        let rows =
            rows(&mut random, batch * 5000, 5000).into_iter().map(|row| Row { time: 0, topic: Some(long), ..row });
        commit(appending(&database, &Vec::from_iter(rows)));
    }
    drop(database);
    database = open_within(Some(folder.path()), LIMIT).unwrap();
    set_clock(&database, 2 * HOUR);
    database.checkpoint().unwrap();
    assert!(stream(&database).bytes() < LIMIT / 32);
    assert_eq!(Vec::from_iter(stream(&database).segments().map(|segment| segment.rows())), [5000; 3]);
}
