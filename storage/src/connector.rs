//! Sources, which bring rows in from another system, and sinks, which send a query's messages out.
//!
//! Storage keeps what they are and how far they have got. The server runs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::QueueSync;
use serde::{Deserialize, Serialize};

use crate::{Micros, ObjectId};

/// A source keeps its latest rejects, up to about this many bytes.
const MAX_REJECT_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    Source,
    Sink,
}

impl Direction {
    pub fn noun(self) -> &'static str {
        if self == Self::Source { "source" } else { "sink" }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum System {
    Kafka,
    Mqtt,
    /// A URL that a source polls, or that a sink posts to.
    Http,
}

/// It has no `Debug`, since its address and its options may be secret.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ConnectorDefinition {
    pub id: ObjectId,
    pub name: String,
    pub direction: Direction,
    /// The stream or table that it fills, or the query that it reads, by its name when the connector was made and its id.
    pub relation: (String, ObjectId),
    /// The columns that a source fills, unless that is all.
    pub columns: Vec<String>,
    pub system: System,
    pub address: String,
    pub options: BTreeMap<String, String>,
    /// What makes a source's rows of its messages.
    pub query: Option<String>,
    /// The time zone of the session that has made it.
    pub zone: String,
    pub is_paused: bool,
}

impl std::fmt::Debug for ConnectorDefinition {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} {}", self.direction.noun(), self.name)
    }
}

impl ConnectorDefinition {
    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// A Kafka source's next offset in each partition. It has none until it has chosen where to start.
    pub offsets: BTreeMap<i32, i64>,
    /// How many messages a source has taken, or the seq of the last that a sink has sent.
    pub position: u64,
    /// How many messages wait at a source's broker, if that tells.
    pub lag: Option<u64>,
    /// How many messages were gone before it got to them.
    pub lost: u64,
    /// Whether it has reached the other system since it was made, resumed or last failed.
    pub is_running: bool,
    pub error: Option<String>,
}

/// A message that a source could not store.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reject {
    pub time: Micros,
    pub payload: String,
    pub error: String,
}

impl Reject {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.payload.len() + self.error.len()
    }
}

#[derive(Debug, Clone)]
pub struct Connector {
    pub definition: Arc<ConnectorDefinition>,
    /// Rises with each change. A commit names the turn that it follows, so of two nodes that run one connector only one succeeds.
    pub turn: u64,
    pub progress: Arc<Progress>,
    pub rejects: QueueSync<Reject>,
    reject_bytes: usize,
}

impl Connector {
    pub(crate) fn new(definition: Arc<ConnectorDefinition>) -> Self {
        Self { definition, turn: 0, progress: Arc::default(), rejects: QueueSync::default(), reject_bytes: 0 }
    }

    pub(crate) fn add_reject(&mut self, reject: &Reject) {
        self.reject_bytes += reject.bytes();
        self.rejects.enqueue_mut(reject.clone());
        while self.reject_bytes > MAX_REJECT_BYTES
            && let Some(oldest) = self.rejects.peek()
        {
            self.reject_bytes -= oldest.bytes();
            self.rejects.dequeue_mut();
        }
    }

    pub(crate) fn set_paused(&mut self, is_paused: bool) {
        Arc::make_mut(&mut self.definition).is_paused = is_paused;
        let progress = Arc::make_mut(&mut self.progress);
        progress.is_running = false;
        progress.error = None;
        self.turn += 1;
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ConnectorChange {
    Create(Arc<ConnectorDefinition>),
    Drop,
    SetPaused(bool),
    /// Conflicts unless the turn is still the first of the two.
    Advance {
        turns: [u64; 2],
        progress: Arc<Progress>,
        rejects: Vec<Reject>,
    },
}
