//! One running query.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use stardb_query::results::{Message, QueryResult};
use stardb_storage::{CommitNumber, Micros};
use stardb_syntax::StreamOperator;
use stardb_types::{Error, Result};

use super::reevaluate::Reevaluation;
use super::{Audience, Host};
use crate::Program;
use crate::approximate::Schedule;
use crate::panes::PaneHandle;
use crate::program::sink::{PendingChanges, Sink};

pub(super) enum Body {
    /// With the instant at which its result had last changed when it was last looked at.
    Panes(PaneHandle, Micros),
    Operators(Box<Sink>),
    Reevaluated(Box<Reevaluation>),
    /// It has stopped, and its latest result is the cause.
    Stopped,
}

impl Body {
    /// Makes its next instant build its result anew.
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
    /// Those that the journal has yet to get.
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

/// The whole result that a query with SYNC gave last, where later ones are compared with it.
pub(super) struct Published {
    pub rows: PendingChanges,
    pub error: Option<Error>,
}

pub(super) struct RunningQuery {
    pub program: Arc<Program>,
    pub audience: Audience,
    /// Whether it is a read-only user's, which is ended rather than slow any writer.
    pub is_expendable: bool,
    pub body: Body,
    pub seq: u64,
    /// How many of its period's refreshes `seq` and `instant` take in.
    pub counted: u64,
    pub instant: Micros,
    pub lag: Micros,
    /// The last commit that its latest refresh saw.
    pub refreshed: CommitNumber,
    /// Its latest result, if that has been built, and that result's rows as JSON.
    pub latest: Option<Result<Arc<QueryResult>>>,
    pub packed: Option<Vec<String>>,
    pub published: Option<Box<Published>>,
    pub history: MessageHistory,
    /// If it can be sampled.
    pub schedule: Option<Arc<Mutex<Schedule>>>,
}

impl RunningQuery {
    pub fn sends_results(&self) -> bool {
        self.program.operator == StreamOperator::Rstream
    }

    pub fn always_samples(&self) -> bool {
        self.program.definition.limits.tolerance.is_some_and(|tolerance| tolerance.always_samples)
    }

    pub fn is_named(&self) -> bool {
        matches!(self.audience, Audience::Everyone)
    }

    pub fn is_heard(&self, host: &dyn Host) -> bool {
        !self.is_named() || host.has_listeners(&self.program.definition.name)
    }

    pub fn set_latest(&mut self, latest: Option<Result<Arc<QueryResult>>>) {
        (self.latest, self.packed) = (latest, None);
    }
}
