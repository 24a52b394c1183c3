//! VACUUM in a cluster. It goes in three steps, each of which all nodes that are up finish before the next begins.

use std::sync::Arc;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use stardb_storage::ObjectId;
use stardb_types::{Error, Result};

use crate::moves::CellMover;
use crate::rpc::{Handler, Request};
use crate::state::Command;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum VacuumRequest {
    /// Starts new files for the logs, so that the old ones have only entries from before the next step.
    RotateLogs,
    /// Once the Raft entry with this index is applied, erases what is dead in some streams, and writes a checkpoint.
    Erase(u64, Vec<ObjectId>),
    /// Removes Raft's entries up to an index. No node that is up needs them any more.
    PurgeLog(u64),
}

impl Request for VacuumRequest {
    const NAME: &str = "vacuum";
    type Reply = ();
}

pub(crate) struct Vacuum {
    pub mover: Arc<CellMover>,
}

impl Vacuum {
    pub async fn run(self: &Arc<Self>, streams: Vec<ObjectId>) -> Result<()> {
        let consensus = &self.mover.consensus;
        self.on_all_nodes(VacuumRequest::RotateLogs).await?;
        consensus.propose(Command::Tick).await?;
        let index = consensus.machine.lock().state.applied.map_or(0, |applied| applied.index);
        self.on_all_nodes(VacuumRequest::Erase(index, streams)).await?;
        self.on_all_nodes(VacuumRequest::PurgeLog(index)).await
    }

    async fn on_all_nodes(self: &Arc<Self>, request: VacuumRequest) -> Result<()> {
        let consensus = &self.mover.consensus;
        let nodes = consensus.machine.lock().state.up_nodes();
        let outcomes = join_all(nodes.iter().map(|node| consensus.call(*node, request.clone(), self))).await;
        let mut outcomes = nodes.into_iter().zip(outcomes);
        outcomes
            .try_for_each(|(node, outcome)| if consensus.machine.lock().state.is_up(node) { outcome } else { Ok(()) })
    }
}

impl Handler<VacuumRequest> for Vacuum {
    async fn handle(self: &Arc<Self>, request: VacuumRequest) -> Result<()> {
        let CellMover { consensus, checkpoints, .. } = &*self.mover;
        match request {
            VacuumRequest::RotateLogs => {
                consensus.in_background(consensus, |consensus| Ok(consensus.database.rotate_staging()?)).await?;
                checkpoints.log.rotate().await.map_err(Error::internal)
            }
            VacuumRequest::Erase(index, streams) => {
                consensus
                    .machine
                    .until(|replica| replica.state.applied.is_some_and(|applied| applied.index >= index))
                    .await;
                let erase = move |mover: &Arc<CellMover>| {
                    mover.consensus.database.vacuum(&streams)?;
                    mover.forget(true)
                };
                consensus.in_background(&self.mover, erase).await?;
                checkpoints.checkpoint().await?;
                consensus.in_background(consensus, |consensus| Ok(consensus.database.remove_unneeded_files()?)).await
            }
            VacuumRequest::PurgeLog(index) => checkpoints.purge_log(index).await,
        }
    }
}
