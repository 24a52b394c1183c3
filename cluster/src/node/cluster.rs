//! A node as a statement sees it: where the rows of streams are, and what the continuous queries have found.

use std::sync::Arc;

use serde_bytes::ByteBuf;
use stardb_query::results::{Message, QueryReport, QueryResult, RunningQueries};
use stardb_query::scan::remote::{BatchStream, Cluster, NodeReport, PartitionReport, RowLocation, ScanRequest};
use stardb_storage::space::{CellRanges, FIRST_BUCKET};
use stardb_storage::{CommitNumber, Filter, ObjectId};
use stardb_types::{Error, Result};

use super::{FIRST_NODE, Node};
use crate::reports::count_rows;

impl Node {
    /// A lone node has each stream as two leaves: the globe, and the rows without a point.
    fn lone_partitions(&self) -> Result<Vec<PartitionReport>> {
        let roots = vec![0..FIRST_BUCKET, FIRST_BUCKET..CellRanges::END];
        let leaves = self.database.snapshot().streams().map(|stream| (stream.definition.id, roots.clone())).collect();
        let counts = count_rows(&self.database, &leaves)?;
        let leaves = leaves.into_iter().zip(counts).flat_map(|((stream, roots), rows)| {
            let replicas = vec![FIRST_NODE];
            let moving_to = Vec::new();
            let report = PartitionReport { stream, keys: 0..0, replicas, moving_to, rows: None, load: None };
            roots.into_iter().zip(rows).map(move |(keys, rows)| PartitionReport {
                keys,
                rows: Some(rows),
                ..report.clone()
            })
        });
        Ok(leaves.collect())
    }

    fn results(&self) -> Arc<dyn RunningQueries> {
        self.member().map_or_else(|| self.engines.clone() as _, |member| member.queries.results())
    }
}

impl Cluster for Node {
    fn locate(&self, commit: CommitNumber, stream: ObjectId, filter: &Filter) -> RowLocation {
        match self.member() {
            Some(member) => member.reads.locate(commit, stream, filter),
            None => RowLocation { nodes: vec![FIRST_NODE], local_cells: Some(CellRanges::all()) },
        }
    }

    fn run(&self, commit: CommitNumber, request: ScanRequest) -> BatchStream {
        match self.member() {
            Some(member) => member.reads.run_scan(commit, request),
            None => Box::pin(futures::stream::iter([Err(Error::internal("a lone node has no workers"))])),
        }
    }

    fn run_together(&self, commit: CommitNumber, requests: Vec<ScanRequest>) -> Vec<Option<Vec<ByteBuf>>> {
        match self.member() {
            Some(member) => member.consensus.block_on(member.reads.run_together(commit, requests)),
            None => vec![None; requests.len()],
        }
    }

    fn draw(&self, sequence: ObjectId, count: u64) -> Result<u64> {
        self.draw_values(sequence, count)
    }

    fn nodes(&self) -> Result<Vec<NodeReport>> {
        if let Some(member) = self.member() {
            return member.consensus.block_on(member.reporter.reports()).map(|(nodes, _)| nodes);
        }
        let rows = self.lone_partitions()?.iter().filter_map(|leaf| leaf.rows).sum();
        Ok(vec![NodeReport {
            id: FIRST_NODE,
            address: self.address.clone(),
            role: "leader",
            state: "up",
            rows: Some([rows; 2]),
            load: None,
            runs_queries: true,
            sent_bytes: Some(self.peers.sent_bytes()),
            clock_skew: Some(0),
        }])
    }

    fn partitions(&self) -> Result<Vec<PartitionReport>> {
        match self.member() {
            Some(member) => member.consensus.block_on(member.reporter.reports()).map(|(_, partitions)| partitions),
            None => self.lone_partitions(),
        }
    }
}

impl RunningQueries for Node {
    fn latest_result(&self, query: ObjectId) -> Option<Result<Arc<QueryResult>>> {
        self.results().latest_result(query)
    }

    fn reports(&self, queries: Option<&[ObjectId]>) -> Result<Vec<QueryReport>> {
        self.results().reports(queries)
    }

    fn profile(&self, query: ObjectId) -> Result<Vec<String>> {
        self.results().profile(query)
    }

    fn messages(&self, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        self.results().messages(queries, first)
    }
}
