//! Commits a transaction, on a lone node or through its cluster, at the pace of the continuous queries.

use std::time::Duration;

use stardb_functions::{CHECK_EVERY, blocking, until_cancelled};
use stardb_storage::{ObjectId, Transaction};
use stardb_types::{Error, Result};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::clients::dropped_users;
use crate::raft::in_doubt;
use crate::{Node, Notification};

/// How long a cluster's commit may go on after its statement has been cancelled.
const COMMIT_GRACE: Duration = Duration::from_millis(500);

impl Node {
    /// Whether the continuous queries of some relations have caught up far enough to take another commit.
    pub fn has_room(&self, relations: &[ObjectId]) -> bool {
        match self.member() {
            Some(member) => member.router.has_room(relations),
            None => self.database.feed().wait_for_room(relations, Duration::ZERO),
        }
    }

    /// Slows a writer down to the pace of the queries that read what it writes.
    pub async fn wait_for_room(&self, relations: &[ObjectId], cancel: &CancellationToken) -> Result<()> {
        if let Some(member) = self.member() {
            return until_cancelled(cancel, member.router.wait_for_room(relations)).await;
        }
        while !blocking(true, || self.database.feed().wait_for_room(relations, CHECK_EVERY)) {
            if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Returns once the transaction is durable and visible, and its notifications have gone out in the order of the
    /// commits. A cluster's commit cannot be withdrawn, so a cancel leaves it in doubt.
    pub async fn commit(
        &self,
        mut transaction: Transaction,
        notifications: Vec<Notification>,
        cancel: impl FnOnce() -> CancellationToken,
    ) -> Result<()> {
        if !transaction.has_writes() && notifications.is_empty() {
            return Ok(());
        }
        let lone_guard = self.join_lock.read().await;
        if let Some(member) = self.member() {
            drop(lone_guard);
            let cancel = cancel();
            return tokio::select! {
                biased;
                outcome = Box::pin(member.router.commit(transaction, notifications)) => outcome,
                () = async { cancel.cancelled().await; sleep(COMMIT_GRACE).await } => {
                    Err(in_doubt().detail("The statement was cancelled while it waited for the cluster."))
                }
            };
        }
        if !transaction.has_writes() {
            blocking(true, || self.database.between_commits(|| self.clients.notify(notifications)));
            return Ok(());
        }
        let dropped = dropped_users(transaction.changes());
        if !notifications.is_empty() || !dropped.is_empty() {
            let clients = self.clients.clone();
            transaction.on_commit(move || {
                clients.revoke(&dropped);
                clients.notify(notifications);
            });
        }
        blocking(transaction.is_large(), || transaction.commit())?.await?;
        Ok(())
    }
}
