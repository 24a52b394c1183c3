//! What a query with `max_error` does when the server is short of time or of memory.
//!
//! The query's plan has operators that can approximate, which are exact until the engine tells them otherwise. Short of
//! time, a sampler skips rows by a [`Schedule`] and the remaining rows get higher weights. Short of memory, synopses
//! become sketches. Either way the result comes with its [`Accuracy`].

mod hoeffding;

pub(crate) mod schedule;

use foldhash::HashMap;
use stardb_functions::accuracy::{Accuracy, Method, UNBOUNDED};

pub(super) use self::hoeffding::{Population, bound};
pub(super) use self::schedule::{SamplingSchedule, Stratum, Weights};

/// The error bounds of a result by group, from which its [`Accuracy`] is built once its rows are known.
#[derive(Debug, Clone)]
pub(crate) struct ErrorBound {
    pub accuracy: Accuracy,
    pub by_group: HashMap<i64, f64>,
}

impl ErrorBound {
    pub fn of(method: Method, error: f64) -> Self {
        let error = error.min(UNBOUNDED);
        let methods = [method].into();
        let accuracy =
            Accuracy { error, sample_rate: 1.0, methods, window: None, may_lack_groups: false, by_row: Vec::new() };
        Self { accuracy, by_group: HashMap::default() }
    }

    /// Combines the bounds of two operators, one of which reads the other's result. The errors add up.
    pub fn then(mut self, other: Self) -> Self {
        let accuracy = &mut self.accuracy;
        let more = other.accuracy;
        self.by_group.values_mut().for_each(|error| *error += more.error);
        self.by_group.extend(other.by_group.into_iter().map(|(group, error)| (group, error + accuracy.error)));
        accuracy.error += more.error;
        accuracy.sample_rate *= more.sample_rate;
        accuracy.methods.extend(more.methods);
        accuracy.window = accuracy.window.or(more.window);
        accuracy.may_lack_groups |= more.may_lack_groups;
        self
    }

    /// Combines the bounds of two columns of one result. The overall error is the larger of the two.
    pub fn beside(self, other: Self) -> Self {
        let error = self.accuracy.error.max(other.accuracy.error);
        let mut both = self.then(other);
        both.accuracy.error = error;
        both
    }

    /// The accuracy of a result, given the group of each row.
    pub fn of_rows(&self, groups: &[i64]) -> Accuracy {
        let error_of = |group: &i64| self.by_group.get(group).copied().unwrap_or(self.accuracy.error);
        let by_row: Vec<_> = groups.iter().map(error_of).collect();
        let error = by_row.iter().copied().reduce(f64::max).unwrap_or(self.accuracy.error);
        Accuracy { error, by_row, ..self.accuracy.clone() }
    }
}
