//! Where an engine gets its commits, and where its messages go.

use std::sync::Arc;
use std::time::Duration;

use stardb_query::results::{Message, RunningQueries};
use stardb_storage::{Database, FeedCursor, Micros, ObjectId, Snapshot, Subscription};
use stardb_types::{Error, Result};

use crate::engine::{Engine, NeededStreams};

/// A statement catches the engine up on its own thread only below this many rows, since a cancel cannot stop that.
const FEW_ROWS: usize = 100;

/// The sessions that listen to channels.
pub trait Listeners: Send + Sync {
    fn has_listeners(&self, channel: &str) -> bool;

    fn for_each_channel(&self, visit: &mut dyn FnMut(&str));

    fn send_message(&self, channel: &str, message: &Arc<Message>);
}

/// Feeds one engine from the database's change feed. The defaults are those of a lone node, which has every row. A
/// member of a cluster has to fetch rows from the other nodes, and sends its messages through them.
pub trait CommitSource: Send + Sync {
    fn cursor(&self) -> &FeedCursor;

    /// The listeners of the named queries.
    fn listeners(&self) -> &dyn Listeners;

    /// Hands the engine every commit so far, and the present time.
    fn catch_up(&self, engine: &mut Engine) -> Result<()>;

    /// What the engine's own thread does when it wakes. `due` is when the clock next gives the engine work.
    fn keep_up(&self, engine: &mut Engine, due: Micros, is_tidying: bool);

    /// Whether [`Self::catch_up`] is sure to be quick.
    fn is_nearly_current(&self) -> bool;

    /// Makes sure that a new bare query misses no commit to the given relations.
    fn subscribe(&self, relations: Vec<ObjectId>) -> Result<Option<Subscription>>;

    /// Waits for a commit, at most for some time, and says whether the engine is to go on.
    fn wait(&self, time: Duration) -> bool {
        self.cursor().wait(time)
    }

    /// Called after any work with the engine, which may have left messages to send.
    fn publish(&self, _engine: &mut Engine) {}

    /// The present snapshot with the needed rows fetched, or `None` if the engine's own snapshot already has them.
    fn supply(&self, _add_needs: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>> {
        Ok(None)
    }

    /// How a query reads the results of named queries, if they may run on another node.
    fn results(&self) -> Option<Arc<dyn RunningQueries>> {
        None
    }

    /// The last `seq` that another engine has recorded under the id [of a name](ObjectId::of_name).
    fn recorded_seq(&self, _name: ObjectId) -> u64 {
        0
    }

    /// Whether the engine is for bare queries, and can take another.
    fn takes_bare_queries(&self) -> bool {
        false
    }

    /// Reports a refresh's error, which the cluster may have caused rather than the query.
    fn note_error(&self, _error: &Error) {}

    /// Ends the engine's thread.
    fn fail(&self) {}

    fn has_failed(&self) -> bool {
        false
    }
}

/// A lone node's own commits.
pub(super) struct LocalSource {
    pub database: Arc<Database>,
    pub cursor: FeedCursor,
    pub listeners: Arc<dyn Listeners>,
}

impl CommitSource for LocalSource {
    fn cursor(&self) -> &FeedCursor {
        &self.cursor
    }

    fn listeners(&self) -> &dyn Listeners {
        &*self.listeners
    }

    fn catch_up(&self, engine: &mut Engine) -> Result<()> {
        engine.follow(self.database.events_until_now(&self.cursor));
        Ok(())
    }

    fn keep_up(&self, engine: &mut Engine, due: Micros, is_tidying: bool) {
        // A tick has to wait for the writer's lock.
        let needs_tick = is_tidying || due <= self.database.clock().now();
        engine.follow(if needs_tick { self.database.events_until_now(&self.cursor) } else { self.cursor.take() });
    }

    fn is_nearly_current(&self) -> bool {
        self.database.feed().queued_rows() < FEW_ROWS
    }

    fn subscribe(&self, relations: Vec<ObjectId>) -> Result<Option<Subscription>> {
        Ok(Some(self.database.feed().subscribe(relations)))
    }
}
