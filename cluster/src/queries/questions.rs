//! How a statement reaches the shards that run the named queries.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use openraft::type_config::alias::LogIdOf;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_continuous::{Position, ProgressRecord, Runner, keeps_messages};
use stardb_query::results::{Message, QueryReport, QueryResult, RunningQueries};
use stardb_storage::{CommitNumber, ObjectId, Relation, Snapshot};
use stardb_types::{Error, Result};
use tokio::time::{Instant, sleep, timeout};

use super::{ClusterQueries, RunningShard, moving};
use crate::placement::NodeId;
use crate::raft::{CLUSTER_TIMEOUT, Consensus, RETRY_DELAY};
use crate::rpc::{Handler, Request};
use crate::state::{Command, Lease, RaftTypes, Shards};

/// What a shard is asked of its queries.
#[derive(Clone, Serialize, Deserialize)]
enum Question {
    Answer(ObjectId),
    Reports(Option<Vec<ObjectId>>),
    Profile(ObjectId),
    Messages(Vec<ObjectId>, u64),
    /// The shard replies once the refreshes that are due have been done.
    FinishRefreshes,
    /// The whole progress at a barrier, unless the shard has started anew since.
    ProgressAt(CommitNumber),
}

/// Asks a shard under one lease, once it has applied a commit. The reply has the node's last applied Raft entry and the
/// encoded answer.
#[derive(Serialize, Deserialize)]
pub(crate) struct ShardRequest(Lease, CommitNumber, Question);

impl Request for ShardRequest {
    const NAME: &str = "shard";
    type Reply = (Option<LogIdOf<RaftTypes>>, ByteBuf);
}

fn encode(value: &impl Serialize) -> Result<ByteBuf> {
    Ok(bincode::serialize(value)?.into())
}

fn waits_for_cell(query: ObjectId, snapshot: &Snapshot) -> Error {
    let name = snapshot.with_id(query).map_or("", Relation::name);
    Error::unavailable(format_args!("continuous query \"{name}\" needs rows that no node that is up has"))
        .hint("It goes on when such a node is back, or when its stream is truncated. See star.nodes.")
}

/// The shards and the catalog at one moment.
struct Directory {
    shards: Shards,
    snapshot: Arc<Snapshot>,
}

impl Directory {
    /// The node that runs a query, unless the query waits. The owner says of an unknown query that it has none such.
    fn node_of(&self, id: ObjectId) -> Option<NodeId> {
        let query = self.snapshot.with_id(id).and_then(Relation::as_query);
        query.map_or(Some(self.shards.owner()), |query| self.shards.node_of(query.as_ref().into()))
    }

    /// Some queries by the nodes that run them. Those that wait are under `None`.
    fn by_node(&self, queries: &[ObjectId]) -> BTreeMap<Option<NodeId>, Vec<ObjectId>> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        queries.iter().for_each(|id| shares.entry(self.node_of(*id)).or_default().push(*id));
        shares
    }

    fn to_all(&self, question: &Question) -> Vec<(NodeId, Question)> {
        self.shards.leases().map(|lease| (lease.node, question.clone())).collect()
    }
}

impl ClusterQueries {
    /// Asks the shards that `address` names, all under the leases of one moment, so that each query is asked for once.
    /// Then waits until the messages that they had sent have reached this node's listeners.
    async fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        address: impl Fn(&Directory) -> Result<Vec<(NodeId, Question)>>,
    ) -> Result<(Directory, Vec<(NodeId, T)>)> {
        let Consensus { machine, database, .. } = &*self.consensus;
        let deadline = Instant::now() + CLUSTER_TIMEOUT;
        loop {
            let directory = {
                let replica = machine.lock();
                Directory { shards: replica.state.shards.clone(), snapshot: database.snapshot() }
            };
            let ask_one = async |(node, question): (NodeId, Question)| {
                let lease = directory.shards.lease_of(node).ok_or_else(moving)?;
                let request = ShardRequest(lease, directory.snapshot.commit, question);
                let (sent, answer) = self.consensus.call(node, request, self).await?;
                _ = timeout(CLUSTER_TIMEOUT, machine.until(|replica| replica.state.applied >= sent)).await;
                Ok::<_, Error>((node, answer))
            };
            let answers = async { try_join_all(address(&directory)?.into_iter().map(ask_one)).await };
            match answers.await {
                Err(error) if error.is_unavailable() && Instant::now() < deadline => sleep(RETRY_DELAY).await,
                answers => {
                    let decode = |(node, answer): (NodeId, ByteBuf)| Ok((node, bincode::deserialize(&answer)?));
                    return Ok((directory, answers?.into_iter().map(decode).collect::<Result<_>>()?));
                }
            }
        }
    }

    async fn ask_shard_of<T: DeserializeOwned>(self: &Arc<Self>, query: ObjectId, question: Question) -> Result<T> {
        let address = |directory: &Directory| {
            Ok(vec![(
                directory.node_of(query).ok_or_else(|| waits_for_cell(query, &directory.snapshot))?,
                question.clone(),
            )])
        };
        self.ask(address).await?.1.pop().map(|(_, answer)| answer).ok_or_else(moving)
    }

    pub(super) async fn finish_named_refreshes(self: &Arc<Self>) -> Result<()> {
        self.ask::<()>(|directory| Ok(directory.to_all(&Question::FinishRefreshes))).await.map(drop)
    }

    /// The database as of one commit, and all that its named queries need to go on from there.
    pub async fn snapshot_with_progress(self: &Arc<Self>) -> Result<(Arc<Snapshot>, ProgressRecord)> {
        let Consensus { machine, database, .. } = &*self.consensus;
        let _keeps_later_commits = database.feed().cursor_after(machine.lock().last_commit());
        let deadline = Instant::now() + CLUSTER_TIMEOUT;
        loop {
            self.consensus.propose(Command::Barrier).await?;
            let barrier = machine.lock().barrier.unwrap_or_default();
            let address = |directory: &Directory| match directory.shards.waiting().next() {
                Some((query, _)) => Err(waits_for_cell(query, &directory.snapshot)),
                None => Ok(directory.to_all(&Question::ProgressAt(barrier))),
            };
            let (_, records) = self.ask::<Option<ProgressRecord>>(address).await?;
            let sum = records.into_iter().try_fold(ProgressRecord::default(), |mut sum, (_, record)| {
                let record = record?;
                sum.add(ProgressRecord { highest_seq: sum.highest_seq.max(record.highest_seq), ..record });
                Some(sum)
            });
            if let Some(sum) = sum {
                let snapshot = machine.lock().history.snapshot(barrier);
                return Ok((
                    snapshot.ok_or_else(|| Error::unavailable("this node has fallen behind its cluster"))?,
                    sum,
                ));
            }
            if Instant::now() >= deadline {
                return Err(moving());
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// The report of a query that waits at a position for a lost cell.
    fn waiting_report(&self, id: ObjectId, position: Position, snapshot: &Snapshot) -> Option<QueryReport> {
        let is_rstream = !keeps_messages(snapshot.with_id(id)?.as_query()?);
        let progress = &self.consensus.machine.lock().state.progress;
        Some(QueryReport {
            id,
            seq: if is_rstream { progress.highest_seq } else { progress.entries.get(&id).map_or(0, |entry| entry.seq) },
            instant: position.time,
            lag: (self.consensus.database.clock().now() - position.time).max(0),
            state_bytes: 0,
            method: "waiting".to_owned(),
            error: Some(waits_for_cell(id, snapshot)),
            runs_apart: false,
            is_dormant: false,
            node: None,
            late_rows: None,
            accuracy: None,
            constraints: Vec::new(),
        })
    }
}

impl Handler<ShardRequest> for ClusterQueries {
    async fn handle(
        self: &Arc<Self>,
        ShardRequest(lease, commit, question): ShardRequest,
    ) -> Result<(Option<LogIdOf<RaftTypes>>, ByteBuf)> {
        let consensus = &self.consensus;
        consensus.wait_for_commit(commit).await?;
        let is_current = || consensus.machine.lock().state.shards.is_current(lease);
        let RunningShard { runner, follower, .. } =
            self.shard_for(lease).filter(|_| is_current()).ok_or_else(moving)?;
        // A query that is evaluated anew may still be at its first result.
        let is_starting =
            consensus.in_background(&runner, |runner| runner.when_current(|engine| engine.lacks_results())).await?;
        if is_starting || matches!(question, Question::FinishRefreshes) {
            runner.finish_refreshes().await?;
        }
        let source = follower.clone();
        let answer = move |runner: &Arc<Runner>| match question {
            Question::Answer(id) => encode(&runner.answer(id)?.map(|answer| answer?.encode().map(ByteBuf::from))),
            Question::Reports(queries) => encode(&runner.when_current(|engine| engine.reports(queries.as_deref()))?),
            Question::Profile(id) => encode(&runner.profile(id)?),
            Question::Messages(queries, first) => encode(&runner.messages(&queries, first)?),
            Question::ProgressAt(barrier) => encode(&source.take_progress_at(barrier)),
            Question::FinishRefreshes => encode(&runner.when_current(|_| ())?),
        };
        let answer = consensus.in_background(&runner, answer).await;
        // A failed engine's answer may rest on progress that is not in Raft's log, and could differ after the restart.
        follower.check()?;
        Ok((consensus.machine.lock().state.applied, answer?))
    }
}

/// The results of the named queries, from whichever nodes run them.
pub(super) struct ShardResults(pub Arc<ClusterQueries>);

impl RunningQueries for ShardResults {
    fn latest_result(&self, query: ObjectId) -> Option<Result<Arc<QueryResult>>> {
        match self.0.consensus.block_on(self.0.ask_shard_of::<Option<Result<ByteBuf>>>(query, Question::Answer(query)))
        {
            Ok(answer) => answer.map(|bytes| QueryResult::decode(&bytes?).map(Arc::new)),
            Err(error) => Some(Err(error)),
        }
    }

    fn reports(&self, queries: Option<&[ObjectId]>) -> Result<Vec<QueryReport>> {
        // As on a lone node, the session's bare queries have then caught up too.
        self.0.engines.all().iter().for_each(|runner| _ = runner.when_current(|_| ()));
        let address = |directory: &Directory| {
            let Some(queries) = queries else { return Ok(directory.to_all(&Question::Reports(None))) };
            let shares = directory.by_node(queries).into_iter();
            Ok(shares.filter_map(|(node, ids)| Some((node?, Question::Reports(Some(ids))))).collect())
        };
        let (directory, answers) = self.0.consensus.block_on(self.0.ask::<Vec<QueryReport>>(address))?;
        let running = answers.into_iter().flat_map(|(node, reports)| {
            reports.into_iter().map(move |report| QueryReport { node: Some(node), ..report })
        });
        let waiting = directory.shards.waiting().filter(|(id, _)| queries.is_none_or(|queries| queries.contains(id)));
        let waiting = waiting.filter_map(|(id, position)| self.0.waiting_report(id, position, &directory.snapshot));
        let mut reports: Vec<_> = running.chain(waiting).collect();
        reports.sort_by_key(|report| report.id);
        Ok(reports)
    }

    fn profile(&self, query: ObjectId) -> Result<Vec<String>> {
        self.0.consensus.block_on(self.0.ask_shard_of(query, Question::Profile(query)))
    }

    fn messages(&self, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        let address = |directory: &Directory| {
            let shares = directory.by_node(queries).into_iter();
            shares
                .map(|(node, ids)| {
                    Ok((
                        node.ok_or_else(|| waits_for_cell(ids[0], &directory.snapshot))?,
                        Question::Messages(ids, first),
                    ))
                })
                .collect()
        };
        let (_, answers) = self.0.consensus.block_on(self.0.ask::<Vec<(ObjectId, Arc<Message>)>>(address))?;
        let mut messages: Vec<_> = answers.into_iter().flat_map(|(_, messages)| messages).collect();
        messages.sort_by_key(|(query, _)| *query);
        Ok(messages)
    }
}
