//! Commits a transaction that others may overtake: one that adds unique keys to a stream, or a constraint to a relation.

use std::sync::Arc;

use stardb_cluster::{Node, Notification};
use stardb_functions::{blocking, until_cancelled};
use stardb_query::PlanContext;
use stardb_storage::Transaction;
use stardb_types::{Cause, Result, Settings};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

const MAX_ATTEMPTS: usize = 100;

/// Writers share it for their commits, and a transaction that adds a constraint takes it alone.
#[derive(Default)]
pub(crate) struct CommitGate(RwLock<()>);

impl CommitGate {
    /// Returns how many of the transaction's rows were passed over at the commit.
    pub async fn commit(
        &self,
        node: &Node,
        mut storage: Transaction,
        notifications: Vec<Notification>,
        settings: &Arc<Settings>,
        resume: impl Fn() -> CancellationToken + Copy,
    ) -> Result<usize> {
        // The other writers of this node pause while the last rows are checked against a new constraint.
        let _gate = match storage.expected_unwritten().is_empty() {
            true if !storage.has_writes() => (None, None),
            true => (Some(self.0.read().await), None),
            false => (None, Some(self.0.write().await)),
        };
        if !storage.may_be_overtaken() {
            return node.commit(storage, notifications, resume).await.map(|()| 0);
        }
        let mut dropped = 0;
        let mut attempts = 1;
        loop {
            let attempt = blocking(storage.is_large(), || storage.attempt())?;
            match node.commit(attempt, notifications.clone(), resume).await {
                Err(error) if error.cause == Cause::Overtaken && attempts < MAX_ATTEMPTS => attempts += 1,
                outcome => return outcome.map(|()| dropped),
            }
            let context = PlanContext::at(node.runtime.clone(), node.database.snapshot(), settings.clone(), node.now());
            dropped += until_cancelled(&resume(), Box::pin(stardb_planner::recheck(&context, &mut storage))).await?;
        }
    }
}
