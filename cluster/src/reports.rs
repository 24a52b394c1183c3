//! The rows of `star.nodes` and `star.partitions`. A figure that a node does not give in time is NULL.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use stardb_query::scan::remote::{NodeReport, PartitionReport};
use stardb_storage::space::CellRanges;
use stardb_storage::{CommitNumber, Database, Filter, Micros};
use stardb_types::Result;

use crate::monitor::{LoadsRequest, Monitor};
use crate::placement::{Leaves, NodeId};
use crate::raft::{Consensus, left_cluster_error};
use crate::rpc::{Handler, Peers, Request};
use crate::state::Health;

/// A node's rows in each of some leaves, the bytes that it has sent, and the skew of its machine's clock.
pub type Counts = (Vec<Vec<u64>>, u64, Micros);

/// The rows that retention has not hidden, in each of some leaves.
pub(crate) fn count_rows(database: &Database, leaves: &Leaves) -> Result<Vec<Vec<u64>>> {
    let snapshot = database.snapshot();
    let now = database.clock().now();
    let of_stream = |(id, leaves): &(_, Vec<crate::placement::Keys>)| {
        let mut counts = vec![0; leaves.len()];
        for (stream, segment) in
            snapshot.stream(*id).into_iter().flat_map(|stream| stream.segments().map(move |segment| (stream, segment)))
        {
            let open = segment.open();
            let horizon = stream.horizon(now);
            for (count, keys) in counts.iter_mut().zip(leaves) {
                *count += match *segment.span().start() < horizon || segment.deleted_count() > 0 {
                    true => open
                        .select(&Filter { times: horizon..=i64::MAX, ..Filter::new(CellRanges::new([keys.clone()])) })?
                        .len() as u64,
                    false => (open.first_row_from(keys.end)? - open.first_row_from(keys.start)?).into(),
                };
            }
        }
        Ok(counts)
    };
    leaves.iter().map(of_stream).collect()
}

/// Asks a node for its figures, once it has applied a commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct CountRequest(CommitNumber, Leaves);

impl Request for CountRequest {
    const NAME: &str = "count";
    type Reply = Counts;
}

pub(crate) struct Reporter {
    pub consensus: Arc<Consensus>,
    pub monitor: Arc<Monitor>,
    pub peers: Arc<Peers>,
}

impl Reporter {
    pub async fn reports(self: &Arc<Self>) -> Result<(Vec<NodeReport>, Vec<PartitionReport>)> {
        let is_cut_off = self.consensus.catch_up().await.is_err();
        if self.consensus.has_left() {
            return Err(left_cluster_error());
        }
        let (commit, placements, up) = {
            let replica = self.consensus.machine.lock();
            let up = replica.state.up_nodes();
            (replica.last_commit(), replica.state.placements.clone(), up)
        };
        let leaves: Leaves = placements
            .iter()
            .map(|(id, map)| (*id, map.leaves.iter().map(|leaf| leaf.keys.clone()).collect()))
            .collect();
        let count = async |node: &NodeId| {
            Some((*node, self.consensus.call_briefly(*node, CountRequest(commit, leaves.clone()), self).await.ok()?))
        };
        let loads = async {
            self.consensus
                .call_briefly(self.consensus.leader()?, LoadsRequest(leaves.clone()), &self.monitor)
                .await
                .ok()
        };
        let (counts, loads) = tokio::join!(join_all(up.iter().map(count)), loads);
        let counts: BTreeMap<_, _> = counts.into_iter().flatten().collect();

        let mut partitions = Vec::new();
        for (stream, (id, placement)) in placements.iter().enumerate() {
            for (position, leaf) in placement.leaves.iter().enumerate() {
                let mut replicas = leaf.holders.clone();
                replicas.sort_by_key(|node| !up.contains(node));
                partitions.push(PartitionReport {
                    stream: *id,
                    keys: leaf.keys.clone(),
                    rows: replicas.iter().find_map(|node| Some(counts.get(node)?.0[stream][position])),
                    load: loads.as_ref().map(|loads| loads[stream][position]),
                    moving_to: leaf.wanted.iter().copied().filter(|node| !replicas.contains(node)).collect(),
                    replicas,
                });
            }
        }
        let leader = self.consensus.leader().filter(|_| !is_cut_off);
        let replica = self.consensus.machine.lock();
        let voters: Vec<_> = replica.state.membership.voter_ids().collect();
        let nodes = replica.state.nodes.iter().map(|(id, entry)| {
            let led = || partitions.iter().filter(|leaf| leaf.replicas.first() == Some(id));
            let held = partitions.iter().filter(|leaf| leaf.replicas.contains(id));
            NodeReport {
                id: *id,
                address: Some(entry.address.clone()),
                role: match (leader == Some(*id), voters.contains(id)) {
                    (true, _) => "leader",
                    (false, true) => "follower",
                    (false, false) => "learner",
                },
                state: match entry.health {
                    _ if is_cut_off && !counts.contains_key(id) => "unreachable",
                    Health::Down => "down",
                    _ if entry.is_leaving => "leaving",
                    Health::Joining => "joining",
                    Health::Up => "up",
                },
                rows: counts
                    .get(id)
                    .map(|_| [led().filter_map(|leaf| leaf.rows).sum(), held.filter_map(|leaf| leaf.rows).sum()]),
                load: loads.as_ref().map(|_| led().filter_map(|leaf| leaf.load).fold(0.0, |sum, load| sum + load)),
                runs_queries: replica.state.shards.lease_of(*id).is_some(),
                sent_bytes: counts.get(id).map(|(_, bytes, _)| *bytes),
                clock_skew: counts.get(id).map(|(.., skew)| *skew),
            }
        });
        Ok((nodes.collect(), partitions))
    }
}

impl Handler<CountRequest> for Reporter {
    async fn handle(self: &Arc<Self>, CountRequest(commit, leaves): CountRequest) -> Result<Counts> {
        self.consensus.wait_for_commit(commit).await?;
        let count = move |reporter: &Arc<Self>| {
            let database = &reporter.consensus.database;
            Ok((count_rows(database, &leaves)?, reporter.peers.sent_bytes(), database.clock().skew()))
        };
        self.consensus.in_background(self, count).await
    }
}
