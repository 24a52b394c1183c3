//! What a query with `max_error` does when the server is short of time or of memory.
//!
//! [`rewrite`] gives its plan the operators that can approximate, which are exact until they are told otherwise.
//! Short of time, a [`Sampler`] skips rows by a [`Schedule`] and the others count for more. Short of memory, synopses
//! become sketches. Either way the result comes with its [`Accuracy`].

mod hoeffding;
mod rewrite;
mod sampler;
mod schedule;

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use stardb_storage::Micros;

pub(super) use self::hoeffding::{Population, UNBOUNDED, bound, risk};
pub(super) use self::rewrite::{rewrite, with_window};
pub(super) use self::sampler::{Mark, Sampler, group_id};
pub(super) use self::schedule::{Schedule, Stratum, Weights};
use crate::value::Interval;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Method {
    Sample,
    Histogram,
    HyperLogLog,
    CountMin,
    Bloom,
    ShorterWindow,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sample => "sample",
            Self::Histogram => "histogram",
            Self::HyperLogLog => "hyperloglog",
            Self::CountMin => "count-min sketch",
            Self::Bloom => "bloom filter",
            Self::ShorterWindow => "shorter window",
        }
    }
}

/// How a result differs from the exact one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Accuracy {
    /// A bound on the relative error, which holds with the query's confidence.
    pub error: f64,
    pub sample_rate: f64,
    pub methods: BTreeSet<Method>,
    /// The length that its windows have been cut to.
    pub window: Option<Micros>,
    pub may_lack_groups: bool,
    /// The bound for each row of the result, if they differ.
    pub by_row: Vec<f64>,
}

/// An [`Accuracy`] whose rows are not known yet.
#[derive(Debug, Clone)]
pub(crate) struct Doubt {
    pub accuracy: Accuracy,
    pub by_group: HashMap<i64, f64>,
}

impl Doubt {
    pub fn of(method: Method, error: f64) -> Self {
        let (error, methods) = (error.min(UNBOUNDED), [method].into());
        let accuracy =
            Accuracy { error, sample_rate: 1.0, methods, window: None, may_lack_groups: false, by_row: Vec::new() };
        Self { accuracy, by_group: HashMap::default() }
    }

    /// That of an operator which takes the result of another.
    pub fn then(mut self, other: Self) -> Self {
        let (own, more) = (&mut self.accuracy, other.accuracy);
        self.by_group.values_mut().for_each(|error| *error += more.error);
        self.by_group.extend(other.by_group.into_iter().map(|(group, error)| (group, error + own.error)));
        own.error += more.error;
        own.sample_rate *= more.sample_rate;
        own.methods.extend(more.methods);
        own.window = own.window.or(more.window);
        own.may_lack_groups |= more.may_lack_groups;
        self
    }

    /// That of another column of the same result.
    pub fn beside(self, other: Self) -> Self {
        let error = self.accuracy.error.max(other.accuracy.error);
        let mut both = self.then(other);
        both.accuracy.error = error;
        both
    }

    /// The accuracy of a result whose rows are of some groups.
    pub fn of_rows(&self, groups: &[i64]) -> Accuracy {
        let error_of = |group: &i64| self.by_group.get(group).copied().unwrap_or(self.accuracy.error);
        let by_row: Vec<_> = groups.iter().map(error_of).collect();
        let error = by_row.iter().copied().reduce(f64::max).unwrap_or(self.accuracy.error);
        Accuracy { error, by_row, ..self.accuracy.clone() }
    }
}

/// A bound, rounded up to three digits.
pub(super) fn figure(bound: f64) -> String {
    let digits = format!("{:.2e}", bound * 1.005);
    digits.parse::<f64>().unwrap_or(bound).min(UNBOUNDED).to_string()
}

impl Accuracy {
    pub fn method_names(&self) -> Vec<&'static str> {
        self.methods.iter().map(|method| method.name()).collect()
    }

    /// The members that a payload gains, each led by a comma.
    pub(super) fn members(&self) -> String {
        let (error, rate, names) = (figure(self.error), self.sample_rate as f32, self.method_names().join("\",\""));
        let mut members = format!(",\"error\":{error},\"sample_rate\":{rate},\"approximation\":[\"{names}\"]");
        self.window.inspect(|window| _ = write!(members, ",\"window\":\"{}\"", Interval::of_elapsed(*window)));
        members + if self.may_lack_groups { ",\"complete\":false" } else { "" }
    }
}

impl fmt::Display for Accuracy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (names, error) = (self.method_names().join(", "), figure(self.error));
        write!(out, "{names}: error={error}, sample rate={}", self.sample_rate as f32)?;
        self.window.iter().try_for_each(|window| write!(out, ", window={}", Interval::of_elapsed(*window)))?;
        out.write_str(if self.may_lack_groups { ", small groups may be missing" } else { "" })
    }
}
