//! How far an approximate result may be from the exact one.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};
use stardb_storage::Micros;
use stardb_types::value::Interval;

/// The relative error of an estimate that has no bound. It is finite so that JSON can hold it.
pub const UNBOUNDED: f64 = 1e9;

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
    /// The length that the query's windows have been shortened to, if any.
    pub window: Option<Micros>,
    pub may_lack_groups: bool,
    /// The bound for each row of the result, if the rows' bounds differ.
    pub by_row: Vec<f64>,
}

/// Formats a bound, rounded up to three significant digits.
pub fn format_bound(bound: f64) -> String {
    let digits = format!("{:.2e}", bound * 1.005);
    digits.parse::<f64>().unwrap_or(bound).min(UNBOUNDED).to_string()
}

impl Accuracy {
    pub fn method_names(&self) -> Vec<&'static str> {
        self.methods.iter().map(|method| method.name()).collect()
    }

    /// The JSON members that an approximate result adds to a notification's payload, each after a comma.
    pub fn json_members(&self) -> String {
        let error = format_bound(self.error);
        let rate = self.sample_rate as f32;
        let names = self.method_names().join("\",\"");
        let mut members = format!(",\"error\":{error},\"sample_rate\":{rate},\"approximation\":[\"{names}\"]");
        if let Some(window) = self.window {
            _ = write!(members, ",\"window\":\"{}\"", Interval::of_elapsed(window));
        }
        members + if self.may_lack_groups { ",\"complete\":false" } else { "" }
    }
}

impl fmt::Display for Accuracy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.method_names().join(", ");
        let error = format_bound(self.error);
        write!(out, "{names}: error={error}, sample rate={}", self.sample_rate as f32)?;
        if let Some(window) = self.window {
            write!(out, ", window={}", Interval::of_elapsed(window))?;
        }
        out.write_str(if self.may_lack_groups { ", small groups may be missing" } else { "" })
    }
}

/// The `x` at which `bounds` two-sided bounds, each failing with probability `2 * exp(-x)`, all hold with `confidence`.
pub fn tail_exponent(confidence: f64, bounds: usize) -> f64 {
    (2.0 * bounds.max(1) as f64 / (1.0 - confidence)).ln()
}
