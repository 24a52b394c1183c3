//! The profiler's statistics. They cover about the last minute or million rows, and cost a few additions a batch.

use std::fmt;
use std::time::Duration;

use stardb_storage::Micros;
use stardb_types::value::datetime::MINUTE;

/// Past either of these limits, all counters are halved.
const MEMORY_ROWS: f64 = 1e6;
const MEMORY_TIME: Micros = MINUTE;
/// A mean and a deviation sample one row in `VALUE_STRIDE`, and reflect about the last `MEMORY_VALUES` samples.
pub(super) const VALUE_STRIDE: usize = 64;
const MEMORY_VALUES: f64 = 1024.0;

/// What has gone through one operator.
#[derive(Debug)]
pub(super) struct Profile {
    since: Micros,
    taken: f64,
    given: f64,
    taken_bytes: f64,
    given_bytes: f64,
    seconds: f64,
}

/// Rows, and the memory that they take.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Volume {
    pub rows: usize,
    pub bytes: usize,
}

impl Profile {
    pub fn starting(now: Micros) -> Self {
        Self { since: now, taken: 0.0, given: 0.0, taken_bytes: 0.0, given_bytes: 0.0, seconds: 0.0 }
    }

    #[inline(never)]
    pub fn note(&mut self, now: Micros, taken: Volume, given: Volume, busy: Duration) {
        if self.taken > MEMORY_ROWS || now - self.since > MEMORY_TIME {
            self.since = self.since.midpoint(now);
            let Self { taken, given, taken_bytes, given_bytes, seconds, .. } = self;
            [taken, given, taken_bytes, given_bytes, seconds].into_iter().for_each(|figure| *figure /= 2.0);
        }
        self.taken += taken.rows as f64;
        self.given += given.rows as f64;
        self.taken_bytes += taken.bytes as f64;
        self.given_bytes += given.bytes as f64;
        self.seconds += busy.as_secs_f64();
    }

    /// The bytes per second that running the operator would free, given that `readers` operators share its input.
    pub fn release_rate(&self, readers: usize) -> f64 {
        (self.taken_bytes / readers as f64 - self.given_bytes) / self.seconds.max(1e-9)
    }

    pub fn describe(&self, now: Micros) -> String {
        if self.taken == 0.0 {
            return "no rows yet".to_owned();
        }
        let seconds = ((now - self.since) as f64 / 1e6).max(1.0);
        let rate = self.taken / seconds;
        let selectivity = self.given / self.taken;
        let cost = self.seconds * 1e9 / self.taken;
        format!("rate={rate:.1} rows/s, selectivity={selectivity:.4}, cost={cost:.0} ns/row")
    }
}

/// The mean and the deviation of the latest values.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Moments {
    pub count: f64,
    pub mean: f64,
    variance: f64,
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        if value.is_finite() {
            self.count = MEMORY_VALUES.min(self.count + 1.0);
            let gap = value - self.mean;
            self.mean += gap / self.count;
            self.variance += (gap * (value - self.mean) - self.variance) / self.count;
        }
    }

    pub fn deviation(&self) -> f64 {
        self.variance.max(0.0).sqrt()
    }
}

impl fmt::Display for Moments {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "mean={:.3}, deviation={:.3}", self.mean, self.deviation())
    }
}

/// Picks every so many rows, across batches.
#[derive(Debug, Default)]
pub(super) struct Stride(usize);

impl Stride {
    pub fn rows(&mut self, count: usize, stride: usize) -> impl Iterator<Item = usize> + use<> {
        let first = (stride - self.0 % stride) % stride;
        self.0 = self.0.wrapping_add(count);
        (first..count).step_by(stride)
    }
}
