//! When the instants of a query in event time come, and which rows they see.
//!
//! A query is in event time if it has a `lateness` or a SLIDE, and while it goes through the stored rows for its `since`.

use stardb_query::scan::TimeWindow;
use stardb_storage::{Micros, ObjectId, QueryClauses, Stream};
use stardb_syntax::Query;
use stardb_types::value::datetime::MINUTE;

/// Tests meet both kinds of SLIDE within seconds.
const LONG_SLIDE: Micros = if cfg!(debug_assertions) { MINUTE / 20 } else { MINUTE };

#[derive(Debug, Clone)]
pub(crate) struct Timing {
    /// Without one no row is late.
    pub lateness: Option<Micros>,
    /// That of its SLIDE or its SYNC.
    pub period: Option<Micros>,
    pub has_slide: bool,
    /// Whether an instant sees only the rows up to its own time.
    pub is_bounded: bool,
    /// Whether each row goes through the plan once and never leaves, so that its result stays what it was at its instant.
    pub is_streaming: bool,
    /// Whether it is streaming and has window functions or crossings, which then keep only a state for each key.
    pub has_states: bool,
    /// Whether the clock may decide which rows its result has, apart from moving its windows.
    pub selects_by_clock: bool,
    /// Each stream that it reads, with a window that has all the rows that it reads of it.
    pub windows: Vec<(ObjectId, TimeWindow)>,
}

impl Timing {
    /// `None` for a query that follows the commits, as one with only a `since` does once its replay is over.
    pub fn of(query: &Query, clauses: Option<&QueryClauses>, is_replay: bool) -> Option<Self> {
        let lateness = clauses.and_then(|clauses| clauses.lateness);
        (lateness.is_some() || query.slide.is_some() || is_replay).then(|| Self {
            lateness,
            period: query.period(),
            has_slide: query.slide.is_some(),
            is_bounded: lateness.is_some() || clauses.is_some_and(|clauses| clauses.since.is_some()),
            is_streaming: false,
            has_states: false,
            selects_by_clock: false,
            windows: Vec::new(),
        })
    }

    /// Whether the query is in event time only until it has caught up.
    pub fn is_replay(&self) -> bool {
        self.lateness.is_none() && !self.has_slide
    }

    /// Whether windows do not overlap, and are so long that planning a snapshot query for each costs little.
    pub fn has_long_tumbling_windows(&self) -> bool {
        let is_tumbling = |period: Micros| self.windows.iter().all(|(_, window)| window.from >= Some(-period));
        self.has_slide && self.period.is_some_and(|period| period >= LONG_SLIDE && is_tumbling(period))
    }

    pub fn delay(&self) -> Micros {
        self.lateness.unwrap_or(0)
    }

    /// The latest instant that is not after an event time.
    pub fn instant_at(&self, time: Micros) -> Micros {
        self.period.map_or(time, |period| time - time.rem_euclid(period))
    }

    /// The latest event time of a row that is late, once the query may have come to `time`.
    pub fn watermark(&self, time: Micros) -> Micros {
        if self.is_streaming { time } else { self.instant_at(time) - Micros::from(self.has_slide) }
    }

    /// The event times that any window on a stream is limited to. Retention goes by the clock, not by the query's time.
    pub fn visible_times(&self, stream: &Stream) -> TimeWindow {
        let retention = stream.definition.retention.filter(|_| !self.is_streaming);
        TimeWindow { from: retention.map(|retention| self.delay() - retention), to: self.is_bounded.then_some(0) }
    }
}
