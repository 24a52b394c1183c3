//! The one clock. Commits, `now()`, refreshes and retention all read it, and no row moves it.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::RwLock;

/// Microseconds: since 1970-01-01 UTC for an instant, or a length of time.
pub type Micros = i64;

/// If a real clock's source steps back by up to this much, the clock pauses. After a larger step it follows the source.
pub const MAX_PAUSE: Micros = 5_000_000;
/// Rows are freed no sooner than this after they have expired, so a query that is less far behind still finds them.
pub const EXPIRY_GRACE: Micros = 1_000_000;

#[derive(Debug)]
pub struct Clock {
    manual: bool,
    latest: AtomicI64,
    /// In a cluster: a moment, and the cluster's time at it.
    anchor: RwLock<Option<(Instant, Micros)>>,
}

/// The operating system's wall-clock time.
pub fn host_time() -> Micros {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as Micros;
    #[cfg(debug_assertions)]
    let time = time + HOST_SHIFT.load(Ordering::Relaxed);
    time
}

/// The offset that tests add to the host's time.
#[cfg(debug_assertions)]
pub static HOST_SHIFT: std::sync::LazyLock<AtomicI64> = std::sync::LazyLock::new(|| {
    let seconds = std::env::var("STARDB_TEST_CLOCK_SHIFT").ok().and_then(|seconds| seconds.parse::<i64>().ok());
    AtomicI64::new(seconds.unwrap_or(0) * 1_000_000)
});

impl Clock {
    /// Follows the host's time, until it is [set](Self::synchronize) by a cluster.
    pub fn real() -> Self {
        Self { manual: false, latest: AtomicI64::new(0), anchor: RwLock::new(None) }
    }

    /// Starts at 1970 and moves only forward, by [`Change::SetClock`](crate::Change::SetClock).
    pub fn manual() -> Self {
        Self { manual: true, ..Self::real() }
    }

    pub fn is_manual(&self) -> bool {
        self.manual
    }

    /// The host's or the cluster's time, without any pause.
    pub fn source(&self) -> Micros {
        self.anchor.read().map_or_else(host_time, |(moment, time)| time + moment.elapsed().as_micros() as Micros)
    }

    /// How far the host's time is ahead of the cluster's.
    pub fn skew(&self) -> Micros {
        if self.manual || self.anchor.read().is_none() { 0 } else { host_time() - self.source() }
    }

    pub fn now(&self) -> Micros {
        if self.manual {
            return self.latest.load(Ordering::SeqCst);
        }
        loop {
            // The source is read last, so that a thread which is held up here does not take that for a step back.
            let latest = self.latest.load(Ordering::SeqCst);
            let now = self.after(latest, self.source());
            if self.latest.compare_exchange(latest, now, Ordering::SeqCst, Ordering::SeqCst).is_ok() {
                return now;
            }
        }
    }

    /// The time that follows an earlier one when the source says `reading`.
    pub fn after(&self, earlier: Micros, reading: Micros) -> Micros {
        if !self.manual && earlier.saturating_sub(reading) > MAX_PAUSE { reading } else { earlier.max(reading) }
    }

    /// Moves the clock forward to `time`, unless that is over [`MAX_PAUSE`] ahead of a real clock's source.
    pub fn advance_to(&self, time: Micros) {
        if self.after(time, self.source()) >= time {
            self.latest.fetch_max(time, Ordering::SeqCst);
        }
    }

    /// Sets the clock to the cluster's time, which was `time` at some moment within the last `delay`.
    pub fn synchronize(&self, time: Micros, delay: Duration) {
        let possible = time..=time + delay.as_micros() as Micros;
        if !self.manual && (self.anchor.read().is_none() || !possible.contains(&self.source())) {
            *self.anchor.write() = Some((Instant::now(), time));
        }
        self.advance_to(time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_clock_pauses_for_a_small_step_back_and_follows_a_large_one() {
        let clock = Clock::real();
        let start = 1_000 * MAX_PAUSE;
        clock.synchronize(start, Duration::ZERO);
        let first = clock.now();
        clock.synchronize(start - MAX_PAUSE / 2, Duration::ZERO);
        assert!((first..start + 10 * MAX_PAUSE).contains(&clock.now()));
        clock.synchronize(start / 2, Duration::ZERO);
        clock.advance_to(start);
        assert!((start / 2..start / 2 + 10 * MAX_PAUSE).contains(&clock.now()));
    }
}
