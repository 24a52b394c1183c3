//! One running query.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use stardb_query::results::{Message, QueryResult};
use stardb_storage::{CommitNumber, Micros};
use stardb_syntax::StreamOperator;
use stardb_types::{Error, Result};

use super::event_clock::EventClock;
use super::reevaluate::Reevaluation;
use super::{Audience, Host};
use crate::Program;
use crate::approximate::SamplingSchedule;
use crate::panes::PaneHandle;
use crate::program::sink::{PendingChanges, Sink};

/// The execution state of a query, by the way that it is kept up to date.
pub(super) enum QueryBody {
    /// With the instant of the result's latest change, as of the last time that the engine checked.
    Panes(PaneHandle, Micros),
    Operators(Box<Sink>),
    Reevaluated(Box<Reevaluation>),
    /// The query has stopped, and its latest result is the error that stopped it.
    Stopped,
}

impl QueryBody {
    /// Makes the query's next instant build its result anew.
    pub fn mark_changed(&mut self) {
        match self {
            Self::Panes(_, seen) => *seen = Micros::MIN,
            Self::Operators(sink) => sink.has_changed = true,
            _ => {}
        }
    }
}

/// The messages of an Istream or a Dstream that a listener can still catch up on.
#[derive(Default)]
pub(super) struct MessageHistory {
    pub messages: VecDeque<Arc<Message>>,
    pub bytes: usize,
    /// The messages that are not in the progress log yet.
    pub unlogged: Vec<Arc<Message>>,
}

impl MessageHistory {
    pub fn push(&mut self, message: Arc<Message>) {
        self.bytes += message.bytes();
        self.messages.push_back(message);
    }

    /// Drops the messages before a time, and the oldest past a size, which the latest one may exceed.
    pub fn trim(&mut self, oldest: Micros, max_bytes: usize) {
        while let is_large = self.bytes > max_bytes
            && self.messages.len() > 1
            && let Some(first) = self.messages.pop_front_if(|first| first.time < oldest || is_large)
        {
            self.bytes -= first.bytes();
        }
    }
}

/// The whole result that a query with SYNC gave last, kept if later results are compared with it.
pub(super) struct Published {
    pub rows: PendingChanges,
    pub error: Option<Error>,
}

pub(super) struct RunningQuery {
    pub program: Arc<Program>,
    pub audience: Audience,
    /// Whether the query is a read-only user's, and so is ended rather than allowed to slow a writer.
    pub is_expendable: bool,
    pub body: QueryBody,
    pub event_clock: Option<Box<EventClock>>,
    pub seq: u64,
    /// How many of the period's refreshes are reflected in `seq` and `instant`.
    pub counted: u64,
    pub instant: Micros,
    pub lag: Micros,
    /// The last commit that the latest refresh saw.
    pub refreshed: CommitNumber,
    /// The latest result, if it has been built, and that result's rows as JSON.
    pub latest: Option<Result<Arc<QueryResult>>>,
    pub packed: Option<Vec<String>>,
    pub published: Option<Box<Published>>,
    pub history: MessageHistory,
    /// The sampling schedule, if the query can be sampled.
    pub schedule: Option<Arc<Mutex<SamplingSchedule>>>,
}

impl RunningQuery {
    pub fn is_rstream(&self) -> bool {
        self.program.operator == StreamOperator::Rstream
    }

    pub fn always_samples(&self) -> bool {
        self.program.definition.limits.tolerance.is_some_and(|tolerance| tolerance.always_samples)
    }

    pub fn is_named(&self) -> bool {
        matches!(self.audience, Audience::Everyone)
    }

    pub fn keeps_messages(&self) -> bool {
        self.is_named() && self.program.keeps_messages()
    }

    /// Whether anything takes its messages: a listener, its history or its target.
    pub fn has_listeners(&self, host: &dyn Host) -> bool {
        !self.is_named()
            || self.keeps_messages()
            || self.program.definition.target().is_some()
            || host.has_listeners(&self.program.definition.name)
    }

    pub fn set_latest(&mut self, latest: Option<Result<Arc<QueryResult>>>) {
        self.latest = latest;
        self.packed = None;
    }
}
