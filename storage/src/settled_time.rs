//! The time that may be acted on for good.
//!
//! A host's clock can be wrong for a while. Answers follow it at once, since they are right again when it is. But
//! rows that are freed never come back, so a jump of the clock counts for that only when it has lasted an hour.

use std::time::{Duration, Instant};

use crate::Micros;
use crate::clock::MAX_PAUSE;
use crate::disk::Directory;

const PROBATION: Duration = Duration::from_secs(3600);
const SAVE_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct SettledTime {
    /// What the clock would have said at `observed` without its recent jumps.
    time: Micros,
    observed: Instant,
    /// How far those jumps have put the clock ahead, and when the last of them was.
    offset: Micros,
    jumped: Instant,
    /// When the directory was last given the time, if it has one. It needs one while commits have doubtful times.
    saved: Option<Instant>,
}

impl SettledTime {
    /// Goes on from an earlier process. The time between the two is a jump like any other.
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

    /// Keeps the directory's copy for as long as the clock is in doubt.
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
