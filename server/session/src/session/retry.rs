//! Commits a transaction that others may overtake: one that adds unique keys to a stream, or a constraint to a relation.

use stardb_cluster::Notification;
use stardb_functions::{blocking, until_cancelled};
use stardb_query::PlanContext;
use stardb_storage::Transaction;
use stardb_types::{Cause, Result};

use super::Session;

const MAX_ATTEMPTS: usize = 100;

impl Session {
    /// Returns how many of the transaction's rows were passed over at the commit.
    pub(super) async fn commit_storage(
        &mut self,
        mut storage: Transaction,
        notifications: Vec<Notification>,
    ) -> Result<usize> {
        let frontend = self.frontend.clone();
        let resume = || self.entry.canceller.resume();
        // The other writers of this node pause while the last rows are checked against a new constraint.
        let _gate = match storage.expected_unwritten().is_empty() {
            true if !storage.has_writes() => (None, None),
            true => (Some(frontend.commit_gate.read().await), None),
            false => (None, Some(frontend.commit_gate.write().await)),
        };
        if !storage.may_be_overtaken() {
            return frontend.node.commit(storage, notifications, resume).await.map(|()| 0);
        }
        let mut dropped = 0;
        let mut attempts = 1;
        loop {
            let attempt = blocking(storage.is_large(), || storage.attempt())?;
            match frontend.node.commit(attempt, notifications.clone(), resume).await {
                Err(error) if error.cause == Cause::Overtaken && attempts < MAX_ATTEMPTS => attempts += 1,
                outcome => return outcome.map(|()| dropped),
            }
            let node = &frontend.node;
            let context =
                PlanContext::at(node.runtime.clone(), node.database.snapshot(), self.settings.clone(), node.now());
            dropped += until_cancelled(&resume(), Box::pin(stardb_planner::recheck(&context, &mut storage))).await?;
        }
    }
}
