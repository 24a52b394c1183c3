//! Runs a change again that has met another's, where it is all of its transaction and the client has not yet been told
//! its outcome. To the client that is as if it had waited for the other's lock.

use std::time::{Duration, Instant};

use stardb_functions::until_cancelled;
use stardb_planner::StatementCache;
use stardb_query::Parameters;
use stardb_syntax::Statement;
use stardb_types::{Cause, Error, Result};

use super::{Reply, Session};

/// No further try starts after this time. In a cluster a follower's statement may lose to the leader's many times over.
const PATIENCE: Duration = Duration::from_secs(30);
/// A statement waits this long for its turn among those that are run again, and then runs beside them.
const TURN_WAIT: Duration = Duration::from_secs(2);

/// All that is needed to run a statement again.
pub(super) struct Repeatable {
    statement: Statement,
    cache: Option<StatementCache>,
    parameters: Parameters,
}

/// Whether what a statement writes depends on the rows that it finds.
pub(super) fn finds_rows(statement: &Statement) -> bool {
    match statement {
        Statement::Insert(insert, _) | Statement::BulkInsert(insert, _) => insert.on.is_some(),
        other => matches!(other, Statement::Update(..) | Statement::Delete(..)),
    }
}

fn deserves_another_try(error: &Error, start: Instant) -> bool {
    error.cause == Cause::Conflict && start.elapsed() < PATIENCE
}

impl Session {
    /// Runs the first change of an implicit transaction, and keeps it for a conflict at the commit.
    pub(super) async fn run_repeatably(
        &mut self,
        statement: &Statement,
        cache: Option<&StatementCache>,
        parameters: Parameters,
    ) -> Result<Reply> {
        let start = Instant::now();
        let reply = loop {
            match self.run_once(statement, cache, parameters.clone()).await {
                Err(error) if deserves_another_try(&error, start) => self.discard_writes(),
                outcome => break outcome?,
            }
        };
        let open = self.open_transaction()?;
        // A stream's repeated keys are passed over without running anything again.
        let is_rechecked =
            matches!(statement, Statement::Insert(..) | Statement::BulkInsert(..)) && open.storage.may_be_overtaken();
        if matches!(reply, Reply::Done(_)) && open.storage.has_writes() && !is_rechecked {
            let cache = cache.map(|cache| StatementCache::new(cache.settings.clone()));
            open.repeatable = Some(Box::new(Repeatable { statement: statement.clone(), cache, parameters }));
        }
        Ok(reply)
    }

    /// Runs and commits a statement whose commit has conflicted, and returns its tag.
    pub(super) async fn repeat(&mut self, repeatable: &Repeatable) -> Result<String> {
        let frontend = self.frontend.clone();
        let turn = async { Ok(tokio::time::timeout(TURN_WAIT, frontend.repeating.lock()).await) };
        let _turn = until_cancelled(&self.entry.canceller.resume(), turn).await?;
        let start = Instant::now();
        loop {
            match self.run_and_commit(repeatable).await {
                Err(error) if deserves_another_try(&error, start) => self.discard_writes(),
                outcome => return outcome,
            }
        }
    }

    async fn run_and_commit(&mut self, Repeatable { statement, cache, parameters }: &Repeatable) -> Result<String> {
        let Reply::Done(tag) = self.run_once(statement, cache.as_ref(), parameters.clone()).await? else {
            return Err(Error::internal("a statement has given rows only the second time"));
        };
        self.commit().await.map(|()| tag)
    }
}
