//! Feeds rows in the order of their times, shifted to now and at some multiple of their speed.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish};
use stardb_storage::{Micros, Type};
use stardb_types::value::Value;

use super::server::Server;
use super::sorter::Timed;
use crate::decode::blocks::BLOCK_BYTES;

/// The least time between two commits.
const TICK: Duration = Duration::from_millis(20);

/// Where the time is in a tuple: after the number of fields and its own length.
const TIME: std::ops::Range<usize> = 6..14;

/// A tuple whose first field is the time.
pub(super) fn timed(number: u64, tuple: &[u8]) -> Result<Timed> {
    Ok(Timed(Value::from_binary(&tuple[TIME], &Type::Timestamptz)?.int(), number, tuple.to_vec()))
}

/// Commits each row when it is due, and counts those that are `stored`. `copy` is a statement whose first column is the time.
pub(super) fn feed(
    rows: impl Iterator<Item = Result<Timed>>,
    count: u64,
    speed: f64,
    copy: &str,
    server: &Server,
    stored: &mut u64,
) -> Result<()> {
    let clock = "SELECT (extract(epoch FROM now()) * 1000000)::int8";
    let now = server.wait(server.client.query_one(clock, &[]))?.get::<_, Micros>(0);
    let start = Instant::now();
    let bar = ProgressBar::new(count).with_finish(ProgressFinish::AndClear);
    let commit = |tuples: &mut Vec<u8>| -> Result<u64> {
        let mut sink = server.copy(copy)?;
        server.send(&mut sink, std::mem::take(tuples))?;
        let rows = server.wait(sink.as_mut().finish())?;
        bar.inc(rows);
        Ok(rows)
    };
    let mut first = None;
    let mut tuples = Vec::new();
    for row in rows {
        let Timed(time, _, tuple) = row?;
        let offset = ((time - *first.get_or_insert(time)) as f64 / speed) as u64;
        let due = Duration::from_micros(offset);
        if !tuples.is_empty() && (due > start.elapsed() || tuples.len() > BLOCK_BYTES) {
            *stored += commit(&mut tuples)?;
        }
        if let Some(wait) = due.checked_sub(start.elapsed()) {
            std::thread::sleep(wait.max(TICK));
        }
        tuples.extend_from_slice(&tuple[..TIME.start]);
        Value::Int(now + offset as Micros).write_binary(&Type::Timestamptz, &mut tuples);
        tuples.extend_from_slice(&tuple[TIME.end..]);
    }
    *stored += commit(&mut tuples)?;
    Ok(())
}
