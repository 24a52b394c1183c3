//! Commits a transaction: its rows go to the nodes that hold their cells, and then one Raft entry makes
//! them visible on all of those at once.
//!
//! If cells have moved meanwhile, the entry is stale. The nodes that lack rows then get those, and the
//! entry is proposed again, so a long COPY does not fail because the monitor was at work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_functions::blocking;
use stardb_storage::space::CellRanges;
use stardb_storage::{ObjectId, Piece, PieceId, PreparedTransaction, Segment, Transaction};
use stardb_types::{Error, Result, bail};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::Notification;
use crate::placement::{Load, NodeId, Placement, partition};
use crate::raft::{CLUSTER_TIMEOUT, Consensus, RETRY_DELAY, in_doubt, left_cluster_error};
use crate::reads::no_copy_error;
use crate::rpc::{Handler, Request};
use crate::sampling::{LoadSampler, weighted_keys};
use crate::state::{Command, ProposalId, ProposalOutcome, Route, Write};

/// The most that a transaction may change in tables and the catalog.
const MAX_ENTRY_BYTES: usize = 256 << 20;
/// A node gets a large transaction in pieces of about this size.
const PIECE_BYTES: usize = 32 << 20;
/// Rows up to this size are split into pieces on the calling thread.
const LARGE_BYTES: usize = 256 << 10;

/// How long a group waits for the writers of the one before. A commit costs more than this, however few its rows.
const GATHER_TIME: Duration = Duration::from_millis(1);

struct Group {
    transaction: Transaction,
    replies: Vec<oneshot::Sender<Result<()>>>,
}

/// Small appends to one stream that wait together are committed as one.
struct Groups {
    waiting: Mutex<Vec<Group>>,
    turns: Semaphore,
    /// How many writers of the last group have yet to come back with their next rows.
    awaited: watch::Sender<usize>,
}

impl Default for Groups {
    fn default() -> Self {
        Self { waiting: Mutex::default(), turns: Semaphore::new(2), awaited: watch::Sender::default() }
    }
}

/// The cells of each stream whose rows a node is to get.
type Shares = BTreeMap<NodeId, BTreeMap<ObjectId, CellRanges>>;

/// Has a node keep some encoded segments until their transaction commits.
#[derive(Serialize, Deserialize)]
pub(crate) struct StageRequest(PieceId, Vec<(ObjectId, ByteBuf)>);

impl Request for StageRequest {
    const NAME: &str = "stage";
    const CARRIES_ROWS: bool = true;
    type Reply = ();
}

/// Commits this node's transactions, and stages the rows of other nodes' transactions.
pub(crate) struct Router {
    consensus: Arc<Consensus>,
    sampler: Arc<LoadSampler>,
    groups: Groups,
}

impl Router {
    pub fn new(consensus: Arc<Consensus>, sampler: Arc<LoadSampler>) -> Arc<Self> {
        Arc::new(Self { consensus, sampler, groups: Groups::default() })
    }

    /// Returns once the transaction is durable on all its nodes, and visible here. Dropping the future cancels nothing.
    pub async fn commit(
        self: &Arc<Self>,
        mut transaction: Transaction,
        notifications: Vec<Notification>,
    ) -> Result<()> {
        let router = self.clone();
        if !transaction.is_few_rows() || !notifications.is_empty() {
            let prepared = blocking(transaction.is_large(), || transaction.prepare())?;
            let commit = async move { router.commit_prepared(prepared, notifications).await };
            return self.consensus.tasks.spawn(commit).await.map_err(|_| in_doubt())?;
        }
        let (reply, outcome) = oneshot::channel();
        'joined: {
            let mut waiting = self.groups.waiting.lock();
            for group in waiting.iter_mut() {
                match group.transaction.absorb(transaction) {
                    Some(refused) => transaction = refused,
                    None => {
                        group.replies.push(reply);
                        break 'joined;
                    }
                }
            }
            waiting.push(Group { transaction, replies: vec![reply] });
            self.consensus.tasks.spawn(async move {
                // A group that waits for a lost node must not hold up those for other cells.
                let _turn = timeout(2 * RETRY_DELAY, router.groups.turns.acquire()).await;
                let mut awaited = router.groups.awaited.subscribe();
                if timeout(GATHER_TIME, awaited.wait_for(|writers| *writers == 0)).await.is_err() {
                    router.groups.awaited.send_replace(0);
                }
                let Group { transaction, replies } = router.groups.waiting.lock().remove(0);
                let outcome = async { router.commit_prepared(transaction.prepare()?, Vec::new()).await }.await;
                router.groups.awaited.send_replace(replies.len());
                replies.into_iter().for_each(|reply| _ = reply.send(outcome.clone()));
            });
        }
        self.groups.awaited.send_if_modified(|writers| {
            *writers = writers.saturating_sub(1);
            *writers == 0
        });
        outcome.await.map_err(|_| in_doubt())?
    }

    async fn commit_prepared(
        self: &Arc<Self>,
        prepared: PreparedTransaction,
        notifications: Vec<Notification>,
    ) -> Result<()> {
        if prepared.steps.bytes() > MAX_ENTRY_BYTES {
            bail!(ProgramLimitExceeded, "a transaction in a cluster may change {} MB of tables", MAX_ENTRY_BYTES >> 20);
        }
        let rows = prepared.rows.iter().map(|(_, segment)| segment.rows()).sum();
        let prepared = Arc::new(prepared);
        let unsent = Write { rows, notifications, ..Write::default() };
        let mut proposal_id = self.consensus.new_proposal_id();
        let mut write = unsent.clone();
        let mut round = 0;
        let mut failing_since = None;
        loop {
            let attempt = async {
                let shares = self.route(&prepared, &mut write.routes)?;
                self.stage(&prepared, shares, proposal_id, &mut round, &mut write).await?;
                let write = Write { steps: prepared.steps.clone(), ..write.clone() };
                let command = if prepared.keys.is_empty() {
                    Command::Commit(write)
                } else {
                    Command::CommitKeyed(write, prepared.keys.clone())
                };
                self.consensus.propose_once(proposal_id, &Arc::new(command)).await
            };
            let error = match attempt.await {
                Ok(ProposalOutcome::Stale) => continue,
                Ok(ProposalOutcome::Void) if !self.consensus.has_left() => {
                    proposal_id = self.consensus.new_proposal_id();
                    write = unsent.clone();
                    sleep(RETRY_DELAY / 10).await;
                    continue;
                }
                Ok(ProposalOutcome::Void) => left_cluster_error(),
                Ok(ProposalOutcome::Refused(conflict)) => return Err(conflict),
                Ok(_) => break,
                Err(error) => error,
            };
            // Until a node that has failed is taken for down, the rows have to go to it.
            if !error.is_unavailable() || failing_since.get_or_insert_with(Instant::now).elapsed() > CLUSTER_TIMEOUT / 2
            {
                if round > 0 {
                    self.consensus.request_fence();
                }
                return Err(error);
            }
            sleep(RETRY_DELAY).await;
        }
        self.sampler.note_rows(&prepared.rows);
        Ok(())
    }

    /// Whether the named queries can take more rows of some streams and tables. Every node keeps the commits that
    /// those queries have not processed yet.
    pub fn has_room(&self, relations: &[ObjectId]) -> bool {
        self.consensus.machine.lock().has_room(&self.consensus.database.snapshot(), relations)
    }

    pub async fn wait_for_room(&self, relations: &[ObjectId]) -> Result<()> {
        let has_room =
            self.consensus.machine.until(|replica| replica.has_room(&self.consensus.database.snapshot(), relations));
        timeout(6 * CLUSTER_TIMEOUT, has_room).await.map_err(|_| {
            Error::unavailable("the continuous queries are too far behind to take more rows")
                .hint("See star.queries and star.nodes.")
        })
    }

    /// Finds the leaves that the rows are in, and the cells whose rows have still to be sent to each node.
    fn route(&self, prepared: &PreparedTransaction, routes: &mut BTreeMap<ObjectId, Route>) -> Result<Shares> {
        let mut shares = Shares::new();
        for stream in prepared.snapshot.streams() {
            let id = stream.definition.id;
            let segments = || prepared.rows.iter().filter(|(stream, _)| *stream == id).map(|(_, segment)| segment);
            if segments().next().is_none() {
                continue;
            }
            let (known, workers, up) = {
                let state = &self.consensus.machine.lock().state;
                let up = state.up_nodes();
                (state.placements.get(&id).filter(|known| known.has_rows).cloned(), state.workers(id), up)
            };
            let route = routes.entry(id).or_default();
            route.layout = known.is_none().then(|| {
                let load =
                    Load::new(&Default::default(), segments().flat_map(|segment| weighted_keys(segment)).collect());
                partition(&load, &workers, stream.definition.replicas)
            });
            let placement = known.unwrap_or_else(|| {
                Arc::new(Placement::new(route.layout.clone().unwrap_or_default(), Default::default()))
            });
            let mut leaves = BTreeMap::new();
            for segment in segments().map(Segment::open) {
                route.has_unindexed_locations |= segment.has_unindexed_locations()?;
                placement.route(&segment, |leaf| _ = leaves.insert(leaf.keys.start, leaf))?;
            }
            route.touched = CellRanges::new(leaves.values().map(|leaf| leaf.keys.clone()));
            let mut nodes = BTreeSet::new();
            for leaf in leaves.values() {
                leaf.leader(&|node| up.contains(&node)).ok_or_else(|| no_copy_error(&stream.definition.name, leaf))?;
                nodes.extend(leaf.receivers().filter(|node| up.contains(node)));
            }
            for node in nodes {
                // The set of all the node's cells takes fewer ranges than the set of those that have rows.
                let cells = placement.cells(|leaf| leaf.receivers().any(|receiver| receiver == node));
                let unsent = cells.without(route.sent.get(&node).unwrap_or(&CellRanges::default()));
                if !unsent.is_empty() {
                    shares.entry(node).or_default().insert(id, unsent);
                }
            }
        }
        Ok(shares)
    }

    /// Sends each node its share, all at once, and records in `write` the nodes that have staged all of theirs.
    async fn stage(
        self: &Arc<Self>,
        prepared: &Arc<PreparedTransaction>,
        shares: Shares,
        proposal_id: ProposalId,
        round: &mut u32,
        write: &mut Write,
    ) -> Result<()> {
        let mut chunks = Vec::new();
        let mut bytes = usize::MAX;
        for (position, (_, segment)) in prepared.rows.iter().enumerate() {
            if bytes > PIECE_BYTES {
                chunks.push(position..position);
                bytes = 0;
            }
            bytes += segment.bytes();
            if let Some(chunk) = chunks.last_mut() {
                chunk.end += 1;
            }
        }
        let first = *round;
        let chunks = &chunks;
        *round += chunks.len() as u32;
        let send = async |(node, cells): (NodeId, BTreeMap<ObjectId, CellRanges>)| {
            let cells = Arc::new(cells);
            let mut rounds = Vec::new();
            for (round, chunk) in (first..).zip(chunks.iter().cloned()) {
                if self.send(node, proposal_id.piece(round), prepared, chunk, &cells).await? {
                    rounds.push(round);
                }
            }
            Ok((node, cells, rounds))
        };
        let mut outcome = Ok(());
        for sent in join_all(shares.into_iter().map(send)).await {
            let (node, cells, rounds) = match sent {
                Ok(sent) => sent,
                Err(error) => {
                    outcome = Err(error);
                    continue;
                }
            };
            write.pieces.extend(rounds.into_iter().map(|round| (node, round)));
            for (stream, cells) in cells.iter() {
                let sent = write.routes.entry(*stream).or_default().sent.entry(node).or_default();
                *sent = sent.union(cells);
            }
        }
        outcome
    }

    /// Stages on `node` the rows that the segments in `chunk` have in `cells`, and returns whether there were any.
    async fn send(
        self: &Arc<Self>,
        node: NodeId,
        id: PieceId,
        prepared: &Arc<PreparedTransaction>,
        chunk: std::ops::Range<usize>,
        cells: &Arc<BTreeMap<ObjectId, CellRanges>>,
    ) -> Result<bool> {
        let is_large =
            prepared.rows[chunk.clone()].iter().map(|(_, segment)| segment.bytes()).sum::<usize>() > LARGE_BYTES;
        let prepared = prepared.clone();
        let cells = cells.clone();
        let prepare = move |router: &Arc<Self>| {
            let mut piece = Piece::new();
            for (stream, segment) in &prepared.rows[chunk] {
                let (Some(cells), open) = (cells.get(stream), segment.open()) else { continue };
                let rows: Vec<_> = open.rows_in(cells)?.into_iter().flatten().collect();
                piece.extend(open.subset(&rows)?.map(|rows| (*stream, rows)));
            }
            if piece.is_empty() || node == router.consensus.id {
                let has_rows = !piece.is_empty();
                if has_rows {
                    router.consensus.database.stage(id, piece)?;
                }
                return Ok(Err(has_rows));
            }
            let encoded = piece.into_iter().map(|(stream, rows)| Ok((stream, ByteBuf::from(rows.encode()?))));
            Ok(Ok(StageRequest(id, encoded.collect::<Result<_>>()?)))
        };
        match if is_large || node == self.consensus.id {
            self.consensus.in_background(self, prepare).await
        } else {
            prepare(self)
        }? {
            Ok(request) => self.consensus.call(node, request, self).await.map(|()| true),
            Err(has_rows) => Ok(has_rows),
        }
    }
}

impl Handler<StageRequest> for Router {
    async fn handle(self: &Arc<Self>, StageRequest(id, encoded): StageRequest) -> Result<()> {
        let stage = move |router: &Arc<Self>| {
            let piece = encoded.into_iter().map(|(stream, bytes)| Ok((stream, Segment::decode(&bytes)?)));
            Ok(router.consensus.database.stage(id, piece.collect::<Result<_>>()?)?)
        };
        self.consensus.in_background(self, stage).await
    }
}
