//! Where an engine gets its commits, and where its messages go.

use std::sync::Arc;
use std::time::Duration;

use stardb_query::results::{Message, RunningQueries};
use stardb_storage::{Database, FeedCursor, Micros, ObjectId, Snapshot, Subscription};
use stardb_types::{Error, Result};

use crate::engine::{Engine, NeededStreams};

/// A statement follows fewer rows than this on its own thread, which a cancel cannot end meanwhile.
const FEW_ROWS: usize = 100;

/// The sessions that listen to channels.
pub trait Listeners: Send + Sync {
    fn has_listeners(&self, channel: &str) -> bool;

    fn for_each_channel(&self, visit: &mut dyn FnMut(&str));

    fn send_message(&self, channel: &str, message: &Arc<Message>);
}

/// Feeds one engine from the database's change feed. The defaults are those of a lone node, which has every row. A member
/// of a cluster has to fetch rows from the others, and sends its messages through them.
pub trait CommitSource: Send + Sync {
    fn cursor(&self) -> &FeedCursor;

    /// Those who hear the named queries.
    fn listeners(&self) -> &dyn Listeners;

    /// Hands the engine every commit so far, and the present time.
    fn catch_up(&self, engine: &mut Engine) -> Result<()>;

    /// What the engine's own thread does when it wakes. `due` is when the clock next gives the engine work.
    fn keep_up(&self, engine: &mut Engine, due: Micros, is_tidying: bool);

    /// Whether [`Self::catch_up`] is sure to be quick.
    fn is_nearly_current(&self) -> bool;

    /// Makes sure that a new query outside the catalog misses no commit to some relations.
    fn subscribe(&self, relations: Vec<ObjectId>) -> Result<Option<Subscription>>;

    /// Waits for a commit, at most for some time, and says whether the engine is to go on.
    fn wait(&self, time: Duration) -> bool {
        self.cursor().wait(time)
    }

    /// Called after any work with the engine, which may have left messages to send.
    fn publish(&self, _engine: &mut Engine) {}

    /// The present snapshot with the rows that are needed, if it may have lacked some.
    fn supply(&self, _add_needs: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>> {
        Ok(None)
    }

    /// How a query reaches the results of named ones, if those may run on another node.
    fn results(&self) -> Option<Arc<dyn RunningQueries>> {
        None
    }

    /// Whether its engine is one for the queries outside the catalog, and can take another.
    fn takes_bare_queries(&self) -> bool {
        false
    }

    /// Hears of a refresh's error, which may be the cluster's fault and not the query's.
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
