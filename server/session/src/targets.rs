//! The task that stores the rows of continuous queries in the targets of their INTO.

use std::sync::{Arc, Weak};

use futures::future::join_all;
use stardb_cluster::Node;
use stardb_continuous::{TargetQueue, TargetRows};
use stardb_functions::blocking;
use stardb_query::PlanContext;
use stardb_types::{Cause, Result};
use tokio_util::sync::CancellationToken;

use crate::committing::CommitGate;

/// A commit that meets another writer of a table is tried this often before it counts as failed.
const MAX_ATTEMPTS: usize = 10;

/// Lets the engines stop waiting for the task when it ends.
struct Writer(Arc<TargetQueue>);

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.set_has_writer(false);
    }
}

pub(crate) fn start_writer(node: &Arc<Node>, gate: Arc<CommitGate>) {
    let queue = node.engines.targets().clone();
    queue.set_has_writer(true);
    tokio::spawn(write(Writer(queue), Arc::downgrade(node), gate));
}

async fn write(writer: Writer, node: Weak<Node>, gate: Arc<CommitGate>) {
    let Writer(queue) = &writer;
    loop {
        let commits = queue.next().await;
        let Some(node) = node.upgrade() else { return };
        let (node, gate) = (&node, &gate);
        join_all(commits.iter().map(|rows| async move {
            let mut outcome = store(rows, node, gate).await;
            for _ in 1..MAX_ATTEMPTS {
                if outcome.as_ref().is_err_and(|error| error.cause == Cause::Conflict) {
                    outcome = store(rows, node, gate).await;
                }
            }
            if let Some(last) = rows.last() {
                queue.settle(last, outcome);
            }
        }))
        .await;
    }
}

/// It does not wait for the queries that read the target, since their engine may be waiting for it.
async fn store(rows: &[Arc<TargetRows>], node: &Node, gate: &CommitGate) -> Result<()> {
    let settings = Arc::default();
    let mut transaction = node.database.begin();
    let context =
        Arc::new(PlanContext::at(node.runtime.clone(), transaction.catalog()?, Arc::clone(&settings), node.now()));
    blocking(true, || stardb_planner::store_into(rows, &context, &mut transaction))?;
    gate.commit(node, transaction, Vec::new(), &settings, CancellationToken::new).await.map(drop)
}
