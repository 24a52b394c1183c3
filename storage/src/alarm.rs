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
    bell: Condvar,
    /// Whether the thread's latest round has panicked.
    pub has_panicked: AtomicBool,
}

impl Alarm {
    pub fn ring(&self) {
        self.bell.notify_one();
    }

    pub fn stop(&self) {
        *self.stopped.lock() = true;
        self.ring();
    }

    /// Waits at most for some time, and says whether to go on.
    pub fn wait(&self, time: Duration) -> bool {
        let mut stopped = self.stopped.lock();
        if !*stopped && !time.is_zero() {
            self.bell.wait_for(&mut stopped, time);
        }
        !*stopped
    }

    /// Runs one round of the thread's work. It changes nothing that others see until it is done, so after a panic
    /// the next round can start afresh.
    pub fn round<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            vital::begin_round(name);
            work()
        }));
        self.has_panicked.store(outcome.is_err(), Ordering::Relaxed);
        if outcome.is_err() {
            tracing::error!("the {name} has panicked and starts again");
        }
        report(outcome.ok()?)
    }
}

pub(crate) fn report<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| tracing::error!(%error, "maintenance failed and will be tried again")).ok()
}
