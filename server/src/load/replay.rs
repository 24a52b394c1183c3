//! Feeds rows in the order of their times, shifted to now and at some multiple of their speed.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish};
use stardb_storage::{Micros, Type};

use super::sorter::Timed;
use super::{CHUNK_BYTES, Server, times};

/// The least time between two commits.
const TICK: Duration = Duration::from_millis(20);

/// Commits each row when it is due, and returns how many were stored. `copy` is a statement whose first column is the time.
pub(super) fn feed(
    rows: impl Iterator<Item = Result<Timed>>,
    count: u64,
    speed: f64,
    copy: &str,
    server: &Server,
) -> Result<u64> {
    let clock = "SELECT (extract(epoch FROM now()) * 1000000)::int8";
    let now = server.wait(server.client.query_one(clock, &[]))?.get::<_, Micros>(0);
    let start = Instant::now();
    let bar = ProgressBar::new(count).with_finish(ProgressFinish::AndClear);
    let commit = |lines: &mut String| -> Result<u64> {
        let mut sink = server.copy(copy)?;
        server.send(&mut sink, lines)?;
        let rows = server.wait(sink.as_mut().finish())?;
        bar.inc(rows);
        Ok(rows)
    };
    let mut stored = 0;
    let mut first = None;
    let mut lines = String::new();
    for row in rows {
        let Timed(time, _, rest) = row?;
        let offset = ((time - *first.get_or_insert(time)) as f64 / speed) as u64;
        let due = Duration::from_micros(offset);
        if !lines.is_empty() && (due > start.elapsed() || lines.len() > CHUNK_BYTES) {
            stored += commit(&mut lines)?;
        }
        if let Some(wait) = due.checked_sub(start.elapsed()) {
            std::thread::sleep(wait.max(TICK));
        }
        lines.extend([times::write(now + offset as Micros, &Type::Timestamptz), rest]);
    }
    Ok(stored + commit(&mut lines)?)
}
