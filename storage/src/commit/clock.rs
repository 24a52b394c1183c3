//! The settled time: a clock that is safe for irreversible work, such as freeing expired rows.
//!
//! A host's clock can be wrong for a while. Query results follow the clock at once, since they are right again when it
//! is. But freed rows never come back, so the settled time follows a jump only once the jump has lasted an hour.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::clock::MAX_PAUSE;
use crate::disk::Directory;
use crate::{Clock, Micros, Snapshot};

const PROBATION: Duration = Duration::from_secs(3600);
const SAVE_EVERY: Duration = Duration::from_secs(60);

/// The database's clock, and its [`SettledTime`].
pub(crate) struct CommitClock {
    clock: Clock,
    settled: Mutex<SettledTime>,
    directory: Option<Arc<Directory>>,
}

impl CommitClock {
    /// Goes on from the last commit before a restart.
    pub fn resume(clock: Clock, directory: Option<Arc<Directory>>, last: &Snapshot) -> Self {
        clock.advance_to(last.time);
        let now = clock.now();
        if now < last.time {
            tracing::warn!(seconds = (last.time - now) / 1_000_000, "the clock is behind the last commit");
        }
        let saved = directory.as_deref().and_then(Directory::read_settled_time);
        let settled = saved.unwrap_or(if last.commit.0 > 0 { last.time } else { now });
        Self { clock, settled: Mutex::new(SettledTime::resume(settled, now, saved.is_some())), directory }
    }

    pub fn get(&self) -> &Clock {
        &self.clock
    }

    /// The clock's time, and the [settled](SettledTime) one.
    fn read_clock(&self) -> (Micros, Micros) {
        if self.clock.is_manual() {
            let now = self.clock.now();
            return (now, now);
        }
        let mut settled = self.settled.lock();
        let now = self.clock.now();
        let time = settled.observe(now, Instant::now());
        if let Some(directory) = &self.directory {
            settled.save(directory);
        }
        (now, time)
    }

    /// The clock's time. After a recent jump this also saves the settled time, so that a restart knows of the jump.
    pub fn time_for_commit(&self) -> Micros {
        self.read_clock().0
    }

    /// What the time may really be, if the clock has jumped within the last hour.
    pub fn possible_times(&self) -> RangeInclusive<Micros> {
        let (now, settled) = self.read_clock();
        now.min(settled)..=now.max(settled)
    }
}

struct SettledTime {
    /// What the clock would have said at `observed` without its recent jumps.
    time: Micros,
    observed: Instant,
    /// How far those jumps have put the clock ahead, and when the last of them was.
    offset: Micros,
    jumped: Instant,
    /// When the settled time was last saved, if the directory has a copy. A copy is needed while the clock is in doubt.
    saved: Option<Instant>,
}

impl SettledTime {
    /// Resumes from an earlier process's settled time. The downtime counts as a jump like any other.
    pub fn resume(time: Micros, now: Micros, is_saved: bool) -> Self {
        let start = Instant::now();
        Self { time, observed: start, offset: now - time, jumped: start, saved: is_saved.then_some(start) }
    }

    /// Takes a reading of the clock, and gives the settled time.
    pub fn observe(&mut self, now: Micros, moment: Instant) -> Micros {
        let expected = self.time + moment.duration_since(self.observed).as_micros() as Micros;
        let offset = now - expected;
        if (offset - self.offset).abs() > MAX_PAUSE {
            tracing::warn!(seconds = (offset - self.offset) / 1_000_000, "the clock has jumped");
            self.jumped = moment;
        }
        let is_trusted = offset.abs() <= MAX_PAUSE || moment.duration_since(self.jumped) >= PROBATION;
        self.time = if is_trusted { now } else { expected };
        self.offset = now - self.time;
        self.observed = moment;
        self.time
    }

    /// Saves the settled time periodically while the clock is in doubt, and removes the file afterwards.
    pub fn save(&mut self, directory: &Directory) {
        let is_in_doubt = self.offset != 0;
        let outcome = match self.saved {
            Some(_) if !is_in_doubt => directory.remove_settled_time(),
            saved if is_in_doubt && saved.is_none_or(|saved| saved.elapsed() >= SAVE_EVERY) => {
                directory.write_settled_time(self.time)
            }
            _ => return,
        };
        if let Err(error) = outcome {
            tracing::warn!(%error, "the time before the clock's jump cannot be kept");
        }
        self.saved = is_in_doubt.then(Instant::now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_counts_once_it_has_lasted_an_hour() {
        const MINUTE: Micros = 60_000_000;
        const YEAR: Micros = 525_600 * MINUTE;
        let mut settled = SettledTime::resume(0, 0, false);
        let start = settled.observed;
        let mut at = |minutes: Micros, error: Micros| {
            settled.observe(minutes * MINUTE + error, start + Duration::from_secs(60 * minutes as u64))
                - minutes * MINUTE
        };
        assert_eq!([at(1, 0), at(2, YEAR), at(61, YEAR), at(62, 0)], [0; 4]);
        // A second jump starts the hour again.
        assert_eq!([at(70, 10 * MINUTE), at(129, YEAR), at(188, YEAR), at(189, YEAR)], [0, 0, 0, YEAR]);
        assert_eq!([at(190, 0), at(249, 0), at(250, 0)], [YEAR, YEAR, 0]);
    }
}
