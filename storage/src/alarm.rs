//! Wakes a background thread, and runs its rounds.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Result, vital};

/// Wakes a maintenance thread.
#[derive(Default)]
pub(crate) struct Alarm {
    stopped: Mutex<bool>,
    wakeup: Condvar,
    /// Whether the thread's latest round has panicked.
    pub has_panicked: AtomicBool,
}

impl Alarm {
    pub fn wake(&self) {
        self.wakeup.notify_one();
    }

    pub fn stop(&self) {
        *self.stopped.lock() = true;
        self.wake();
    }

    /// Waits until woken or until `time` has passed. Returns `false` once the alarm is stopped.
    pub fn wait(&self, time: Duration) -> bool {
        let mut stopped = self.stopped.lock();
        if !*stopped && !time.is_zero() {
            self.wakeup.wait_for(&mut stopped, time);
        }
        !*stopped
    }

    /// Runs one round of the thread's work. A round publishes nothing until it is done, so after a panic the next round
    /// can start afresh.
    pub fn round<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            vital::begin_round(name);
            work()
        }));
        self.has_panicked.store(outcome.is_err(), Ordering::Relaxed);
        if outcome.is_err() {
            tracing::error!("the {name} has panicked and starts again");
        }
        log_failure(outcome.ok()?)
    }
}

pub(crate) fn log_failure<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| tracing::error!(%error, "maintenance failed and will be tried again")).ok()
}
