//! Runs small scans of many streams with one call to each worker, where a plan for each would cost far more than its scan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::AsArray;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_query::scan::remote::ScanRequest;
use stardb_storage::CommitNumber;
use stardb_types::Result;
use tokio_util::sync::CancellationToken;

use super::{Reads, WorkerScan};
use crate::placement::NodeId;
use crate::rpc::{Handler, Request};

/// The reply has the one value of each scan, unless that has failed.
#[derive(Serialize, Deserialize)]
pub(crate) struct SummariesRequest(Vec<WorkerScan>);

impl Request for SummariesRequest {
    const NAME: &str = "summaries";
    const CARRIES_ROWS: bool = true;
    type Reply = Vec<Option<ByteBuf>>;
}

impl Reads {
    /// The workers' values for each request. A request that fails anywhere gives `None`, and is to be run by itself.
    pub async fn run_together(
        self: &Arc<Self>,
        commit: CommitNumber,
        requests: Vec<ScanRequest>,
    ) -> Vec<Option<Vec<ByteBuf>>> {
        let mut answers = Vec::new();
        let mut shares = BTreeMap::<NodeId, (Vec<usize>, Vec<WorkerScan>)>::new();
        for (position, request) in requests.iter().enumerate() {
            let scans = self.assign(commit, request, &BTreeSet::new(), false).ok();
            answers.push(scans.as_ref().map(|_| Vec::new()));
            for (node, scan) in scans.into_iter().flatten() {
                let (positions, scans) = shares.entry(node).or_default();
                positions.push(position);
                scans.push(scan);
            }
        }
        let ask = async |(node, (positions, scans)): (NodeId, (Vec<usize>, Vec<WorkerScan>))| {
            let values = self.consensus.call(node, SummariesRequest(scans), self).await;
            (values.unwrap_or_else(|_| vec![None; positions.len()]), positions)
        };
        for (values, positions) in join_all(shares.into_iter().map(ask)).await {
            for (value, position) in values.into_iter().zip(positions) {
                match (value, &mut answers[position]) {
                    (Some(value), Some(values)) => values.push(value),
                    (_, answer) => *answer = None,
                }
            }
        }
        answers
    }
}

impl Handler<SummariesRequest> for Reads {
    async fn handle(self: &Arc<Self>, SummariesRequest(scans): SummariesRequest) -> Result<Vec<Option<ByteBuf>>> {
        let latest = scans.iter().map(|scan| scan.commit.max(scan.placement_commit)).max();
        self.consensus.wait_for_commit(latest.unwrap_or_default()).await?;
        let summarise = |reads: &Self, scan: &WorkerScan| {
            let stream = reads.rows_for(scan).ok()?;
            let batch = scan
                .request
                .run(&stream, &scan.request.cells, &reads.runtime, CancellationToken::new())
                .next()?
                .ok()?;
            Some(ByteBuf::from(batch.column(0).as_binary::<i64>().value(0)))
        };
        self.consensus
            .in_background(self, move |reads| Ok(scans.iter().map(|scan| summarise(reads, scan)).collect()))
            .await
    }
}
