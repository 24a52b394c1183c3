//! Opens a database and starts its continuous queries.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use stardb_planner::{Code, Result, Runtime, bail, blocking};
use stardb_storage::{Change, Database, Micros, Options, Transaction};

use crate::channels::Channels;
use crate::queries::Queries;

pub struct Node {
    pub(crate) database: Database,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) channels: Arc<Channels>,
    pub(crate) queries: Arc<Queries>,
    last_process_id: AtomicI32,
}

impl Node {
    /// Recovers the data, and returns once every continuous query has a result again.
    pub async fn open(options: Options) -> Result<Arc<Self>> {
        let memory = options.memory_limit / 4;
        let (runtime, channels) = (Arc::new(Runtime::new(memory)?), Arc::<Channels>::default());
        let mut database = blocking(true, || Database::open(options))?;
        let queries = blocking(true, || Queries::start(&mut database, runtime.clone(), channels.clone(), memory))?;
        queries.finish_refreshes().await;
        Ok(Arc::new(Self { database, runtime, channels, queries, last_process_id: AtomicI32::new(0) }))
    }

    /// See [`Database::resize_cache`].
    pub fn resize_cache(&self, bytes: isize) {
        self.database.resize_cache(bytes);
    }

    pub fn now(&self) -> Micros {
        self.database.clock().now()
    }

    pub(crate) fn next_process_id(&self) -> i32 {
        self.last_process_id.fetch_add(1, Ordering::Relaxed).wrapping_add(1) & i32::MAX
    }

    /// Returns once the transaction is durable and visible.
    pub(crate) async fn commit(&self, transaction: Transaction) -> Result<()> {
        if transaction.has_writes() {
            self.queries.wait_for_room();
            blocking(transaction.is_large(), || transaction.commit())?.await?;
        }
        Ok(())
    }

    pub(crate) async fn commit_change(&self, change: Change) -> Result<()> {
        let mut transaction = self.database.begin();
        transaction.change(change)?;
        self.commit(transaction).await
    }

    /// Moves a manual clock, and returns once the refreshes that fell due are done.
    pub(crate) async fn set_clock(&self, time: Micros) -> Result<()> {
        if !self.database.clock().is_manual() {
            return Err(Code::ObjectNotInPrerequisiteState
                .error("the clock is the system's")
                .hint("Start the server with --clock manual."));
        }
        if time < self.now() {
            bail!(InvalidParameterValue, "the clock cannot move backward");
        }
        self.commit_change(Change::SetClock(time)).await?;
        self.queries.finish_refreshes().await;
        Ok(())
    }
}
