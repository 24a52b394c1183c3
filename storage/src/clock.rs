//! The one clock. Commits, `now()`, refreshes and retention all read it, and no row moves it.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

/// Microseconds: since 1970-01-01 UTC for an instant, or a length of time.
pub type Micros = i64;

/// A clock that never runs backward.
#[derive(Debug)]
pub struct Clock {
    manual: bool,
    latest: AtomicI64,
}

impl Clock {
    /// Follows the system's time, and stands still while that is behind an earlier reading.
    pub fn real() -> Self {
        Self { manual: false, latest: AtomicI64::new(0) }
    }

    /// Starts at 1970 and moves only by [`Change::SetClock`](crate::Change::SetClock).
    pub fn manual() -> Self {
        Self { manual: true, ..Self::real() }
    }

    pub fn is_manual(&self) -> bool {
        self.manual
    }

    pub fn now(&self) -> Micros {
        if !self.manual {
            let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
            self.advance_to(since_epoch.unwrap_or_default().as_micros() as Micros);
        }
        self.latest.load(Ordering::SeqCst)
    }

    pub fn advance_to(&self, time: Micros) {
        self.latest.fetch_max(time, Ordering::SeqCst);
    }
}
