//! Time windows that move with the clock, and the panes that they are cut into.

use std::ops::RangeInclusive;

use stardb_storage::aggregate::TimeBucketing;
use stardb_storage::{Micros, Stream};
use stardb_syntax::Window;

/// The event times in the window at an instant `t`: from `t + from` to `t + to`, both included. `None` is unbounded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct TimeWindow {
    pub from: Option<Micros>,
    pub to: Option<Micros>,
}

impl TimeWindow {
    /// The event times that a window in FROM can contain, at one of its query's instants.
    pub fn of(window: Option<&Window>) -> Self {
        match window {
            Some(Window::Range(length)) => Self { from: Some(-length), to: Some(0) },
            Some(Window::Slide { range, .. }) => Self { from: range.map(|range| -range), to: Some(-1) },
            Some(Window::Rows { .. }) => Self { from: None, to: Some(0) },
            _ => Self::default(),
        }
    }

    pub fn earlier_by(self, time: Micros) -> Self {
        Self { from: self.from.map(|from| from - time), to: self.to.map(|to| to - time) }
    }

    /// The event times that a stream's retention keeps.
    pub fn retained_by(stream: &Stream) -> Self {
        Self { from: stream.definition.retention.map(|retention| -retention), to: None }
    }

    pub fn at(&self, instant: Micros) -> RangeInclusive<Micros> {
        let bound = |offset: Option<Micros>, open| offset.map_or(open, |offset| instant.saturating_add(offset));
        bound(self.from, Micros::MIN)..=bound(self.to, Micros::MAX)
    }

    /// The intersection of two windows.
    pub fn intersect(self, other: Self) -> Self {
        Self { from: self.from.max(other.from), to: self.to.into_iter().chain(other.to).min() }
    }

    /// The first instant at which an event time is in the window.
    pub fn entry(&self, time: Micros) -> Micros {
        self.to.map_or(Micros::MIN, |to| time.saturating_sub(to))
    }

    /// The first instant at which an event time has left the window.
    pub fn exit(&self, time: Micros) -> Micros {
        self.from.map_or(Micros::MAX, |from| time.saturating_sub(from).saturating_add(1))
    }

    /// Whether the window is empty at every instant.
    pub fn is_empty(&self) -> bool {
        self.from.zip(self.to).is_some_and(|(from, to)| from > to)
    }

    /// The event times that enter the window after `before` and up to `now`, and the times that leave it.
    pub fn crossed(&self, before: Micros, now: Micros) -> [Option<RangeInclusive<Micros>>; 2] {
        let (old, new) = (self.at(before), self.at(now));
        let entering = self.to.map(|_| old.end().saturating_add(1)..=*new.end());
        let leaving = self.from.map(|_| *old.start()..=new.start().saturating_sub(1));
        [entering, leaving].map(|times| times.filter(|times| !times.is_empty() && !self.is_empty()))
    }
}

/// Cuts time at each multiple of a period plus each of at most two phases.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct PaneBoundaries {
    pub period: Micros,
    pub phases: [Option<Micros>; 2],
}

impl TimeBucketing for PaneBoundaries {
    fn bucket(&self, time: Micros) -> (i64, Micros) {
        let starts = self.phases.iter().flatten().map(|phase| time - (time - phase).rem_euclid(self.period));
        (starts.clone().max().unwrap_or(Micros::MIN), starts.min().map_or(Micros::MAX, |start| start + self.period))
    }
}
