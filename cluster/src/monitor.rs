//! The load monitor, on the leader. Once a second it gathers samples from every node, and changes the
//! partition maps that have lost a node or their balance. It also has the continuous queries follow their cells, and
//! keeps streams to their `max_size`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use stardb_storage::size_limit::{SegmentSize, excess_ahead};
use stardb_storage::space::CellKey;
use stardb_storage::{Change, CommitNumber, MAX_PAUSE, Micros, ObjectId, Stream};
use stardb_types::Result;
use tokio::time::{Instant, sleep};

use crate::placement::{Balancer, Leaves, Load, NodeId, Sample, downsample};
use crate::placing::Placer;
use crate::raft::Consensus;
use crate::router::Router;
use crate::rpc::{Handler, Request};
use crate::sampling::{LoadSampler, weighted_keys};
use crate::state::Command;

const ROUND: Duration = Duration::from_secs(1);
/// Rates are averaged over about this many seconds.
const AVERAGING_SECONDS: f64 = 4.0;
/// The most keys and rectangles that are kept of a stream, and the weight below which one is forgotten.
const KEPT_KEYS: usize = 16_384;
const KEPT_QUERIES: usize = 256;
const MIN_RATE: f64 = 1e-5;
/// The most keys that a node reports of a stream's stored rows.
const REPORTED_KEYS: usize = 1024;
/// Cells move when the balance has been off for this many rounds in a row.
const OVERLOADED_ROUNDS: u32 = 2;
/// A node that is down keeps its cells this long, in case it is only restarting.
const GRACE: Duration = Duration::from_secs(5);
/// Without commits the clock is moved this often, so that retention frees rows.
const IDLE_TICK: Micros = 5_000_000;

/// What one node knows of a stream's load.
#[derive(Default, Serialize, Deserialize)]
pub struct LoadReport {
    /// The rows and queries that the node has received since its last report.
    sample: Sample,
    /// The rows in the cells that the node leads, weighted up by the size of the stream's views.
    stored: Vec<(CellKey, f64)>,
    /// If the stream has a `max_size`: the size of those rows in each segment.
    sizes: Vec<SegmentSize>,
}

#[derive(Default)]
struct MonitorHistory {
    rates: HashMap<ObjectId, Sample>,
    overloaded_rounds: HashMap<ObjectId, u32>,
    down_since: HashMap<NodeId, Instant>,
    placer: Placer,
}

/// Asks a node for its samples, once it has applied a commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct SamplesRequest(CommitNumber);

impl Request for SamplesRequest {
    const NAME: &str = "samples";
    type Reply = BTreeMap<ObjectId, LoadReport>;
}

/// Asks the leader for the load on some leaves.
#[derive(Serialize, Deserialize)]
pub(crate) struct LoadsRequest(pub Leaves);

impl Request for LoadsRequest {
    const NAME: &str = "loads";
    type Reply = Vec<Vec<f64>>;
}

pub(crate) struct Monitor {
    consensus: Arc<Consensus>,
    sampler: Arc<LoadSampler>,
    router: Arc<Router>,
    /// On the leader, each stream's load as estimated from all nodes' samples.
    loads: Mutex<BTreeMap<ObjectId, Arc<Load>>>,
}

impl Monitor {
    pub fn new(consensus: Arc<Consensus>, sampler: Arc<LoadSampler>, router: Arc<Router>) -> Arc<Self> {
        Arc::new(Self { consensus, sampler, router, loads: Mutex::default() })
    }

    fn take_samples(&self) -> BTreeMap<ObjectId, LoadReport> {
        let mut samples = self.sampler.take();
        let replica = self.consensus.machine.lock();
        let snapshot = self.consensus.database.snapshot();
        let state = &replica.state;
        let led = state.placements.iter().map(|(id, map)| {
            (*id, map.cells(|leaf| leaf.leader(&|node| state.is_up(node)) == Some(self.consensus.id)))
        });
        let led: Vec<_> = led.collect();
        drop(replica);
        let report = |(id, cells): (ObjectId, stardb_storage::space::CellRanges)| {
            let stream = snapshot.stream(id)?;
            let mut report = LoadReport { sample: samples.remove(&id).unwrap_or_default(), ..LoadReport::default() };
            let cost =
                1.0 + stream.views().iter().map(|view| view.bytes).sum::<usize>() as f64 / stream.bytes().max(1) as f64;
            for segment in stream.segments().filter(|segment| *segment.span().end() >= stream.horizon(snapshot.time)) {
                let first = report.stored.len();
                report.stored.extend(
                    weighted_keys(segment)
                        .filter(|(key, _)| cells.covers(&(*key..key + 1)))
                        .map(|(key, rows)| (key, rows * cost)),
                );
                let bytes = segment.bytes() * (report.stored.len() - first) / segment.quantiles().len();
                report
                    .sizes
                    .extend(stream.definition.max_size.map(|_| SegmentSize { bytes, ..SegmentSize::of(segment) }));
            }
            for keys in [&mut report.stored, &mut report.sample.arriving] {
                keys.sort_by_key(|(key, _)| *key);
                downsample(keys, REPORTED_KEYS);
            }
            Some((id, report))
        };
        led.into_iter().filter_map(report).collect()
    }

    fn loads_of(&self, leaves: &Leaves) -> Vec<Vec<f64>> {
        let loads = self.loads.lock().clone();
        let of_stream = |(stream, leaves): &(_, Vec<_>)| {
            leaves.iter().map(|keys| loads.get(stream).map_or(0.0, |load| load.of(keys))).collect()
        };
        leaves.iter().map(of_stream).collect()
    }

    pub async fn run(self: &Arc<Self>) {
        let mut history = MonitorHistory::default();
        let mut last = Instant::now();
        loop {
            sleep(ROUND).await;
            let seconds = std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64();
            if !self.consensus.raft.is_leader() {
                history = MonitorHistory::default();
                self.loads.lock().clear();
            } else if let Err(error) = self.monitor_once(&mut history, seconds).await {
                tracing::debug!(%error, "the monitor has missed a round");
            }
        }
    }

    async fn monitor_once(self: &Arc<Self>, history: &mut MonitorHistory, seconds: f64) -> Result<()> {
        // The sizes that are reported must not be older than the streams that they are compared with.
        let snapshot = self.consensus.database.snapshot();
        let (up, workers) = {
            let state = &self.consensus.machine.lock().state;
            let (up, down): (Vec<_>, Vec<_>) = state.nodes.keys().copied().partition(|node| state.is_up(*node));
            history.down_since.retain(|node, _| down.contains(node));
            let mut is_gone = |node| {
                down.contains(&node)
                    && (!state.has_cells(node)
                        || history.down_since.entry(node).or_insert_with(Instant::now).elapsed() > GRACE)
            };
            let workers = state.nodes.iter().filter(|(node, entry)| !entry.is_leaving && !is_gone(**node));
            (up, workers.map(|(node, _)| *node).collect::<Vec<_>>())
        };
        let reports =
            join_all(up.iter().map(|node| self.consensus.call_briefly(*node, SamplesRequest(snapshot.commit), self)))
                .await;
        let all_reported = reports.iter().all(Result::is_ok) && workers.iter().all(|node| up.contains(node));
        let mut reports: Vec<_> = reports.into_iter().flatten().collect();
        let placements = self.consensus.machine.lock().state.placements.clone();
        history.rates.retain(|id, _| placements.contains_key(id));
        history.overloaded_rounds.retain(|id, _| placements.contains_key(id));
        self.loads.lock().retain(|id, _| placements.contains_key(id));
        stardb_functions::blocking(true, || history.placer.sample(&snapshot));
        let mut layouts = Vec::new();
        for stream in snapshot.streams().filter(|_| !workers.is_empty()) {
            let id = &stream.definition.id;
            let Some(placement) = placements.get(id) else { continue };
            let mut all = LoadReport::default();
            for report in reports.iter_mut().filter_map(|reports| reports.remove(id)) {
                all.sample.arriving.extend(report.sample.arriving);
                all.sample.queries.extend(report.sample.queries);
                all.stored.extend(report.stored);
                all.sizes.extend(report.sizes);
            }
            let rates = history.rates.entry(*id).or_default();
            let overloaded_rounds = history.overloaded_rounds.entry(*id).or_default();
            let layout = stardb_functions::blocking(true, || {
                decay(&mut rates.arriving, all.sample.arriving, seconds);
                rates.arriving.sort_by_key(|(key, _)| *key);
                downsample(&mut rates.arriving, KEPT_KEYS);
                decay(&mut rates.queries, all.sample.queries, seconds);
                downsample(&mut rates.queries, KEPT_QUERIES);
                let load = Arc::new(Load::new(rates, all.stored).with_queries(history.placer.rates(*id)));
                self.loads.lock().insert(*id, load.clone());
                let mut balancer = Balancer::new(placement, &load, &workers, stream.definition.replicas);
                balancer.repair();
                let is_stable = all_reported && placement.leaves.iter().all(|leaf| leaf.is_settled());
                *overloaded_rounds = if is_stable && balancer.is_overloaded() { *overloaded_rounds + 1 } else { 0 };
                if *overloaded_rounds >= OVERLOADED_ROUNDS {
                    *overloaded_rounds = 0;
                    balancer.rebalance();
                } else if is_stable && *overloaded_rounds == 0 {
                    balancer.merge_cold();
                }
                balancer.layout()
            });
            if layout != placement.layout() {
                layouts.push((*id, layout));
            }
            self.keep_to_size(stream, all.sizes).await?;
            self.forget_deletions(stream).await?;
        }
        if !layouts.is_empty() {
            self.consensus.propose(Command::SetLayouts(layouts)).await?;
        }
        let moves = history.placer.moves(&self.consensus.machine.lock().state, snapshot.commit);
        if !moves.is_empty() {
            self.consensus.propose(Command::SetTerritories(moves)).await?;
        }
        let retains = snapshot.streams().any(|stream| stream.definition.retention.is_some());
        let idle = self.consensus.database.clock().now() - snapshot.time;
        // The continuous queries learn only from a commit that the clock has stepped back.
        if retains && idle > IDLE_TICK || idle < -MAX_PAUSE {
            self.consensus.propose(Command::Tick).await?;
        }
        Ok(())
    }

    /// Lets a stream forget the old deletions that every node with cells has a checkpoint of.
    async fn forget_deletions(self: &Arc<Self>, stream: &Stream) -> Result<()> {
        let now = self.consensus.database.clock().now();
        if stream.forgettable_deletions(now, CommitNumber(u64::MAX)).is_none() {
            return Ok(());
        }
        let saved = {
            let state = &self.consensus.machine.lock().state;
            let holders = state.nodes.keys().filter(|node| state.has_cells(**node));
            holders.map(|node| state.last_commits.checkpointed.get(node).copied().unwrap_or_default()).min()
        };
        let database = &self.consensus.database;
        let Some(through) = stream.forgettable_deletions(now, saved.unwrap_or_default()) else {
            return Ok(());
        };
        let mut transaction = database.begin();
        transaction.change(Change::ForgetDeletions {
            name: stream.definition.name.clone(),
            id: stream.definition.id,
            through,
        })?;
        self.router.commit(transaction, Vec::new()).await
    }

    /// Hides the oldest rows of a stream that is too large, and deletes its excess of rows that are ahead of the clock.
    async fn keep_to_size(self: &Arc<Self>, stream: &Stream, sizes: Vec<SegmentSize>) -> Result<()> {
        let Some(max_size) = stream.definition.max_size else { return Ok(()) };
        let name = &stream.definition.name;
        let id = stream.definition.id;
        let rewritten = stream.rewritten;
        let now = self.consensus.database.clock().now();
        let mut transaction = self.consensus.database.begin();
        if let Some(rows) = excess_ahead(&sizes, now, max_size) {
            transaction.change(Change::CutOff { name: name.clone(), id, rows })?;
        } else if let Some(floor) = floor_for(&sizes, now, max_size) {
            transaction.change(Change::HideBefore { name: name.clone(), id, floor, rewritten })?;
        }
        if transaction.has_writes() { self.router.commit(transaction, Vec::new()).await } else { Ok(()) }
    }
}

/// The floor at which the rows that are not ahead of the clock fit in `max_size`. The limit is a time because each node
/// has cut its slots into different segments. The newest rows are always kept.
fn floor_for(sizes: &[SegmentSize], now: Micros, max_size: usize) -> Option<Micros> {
    let past = sizes.iter().filter(|size| !size.is_ahead_of(now));
    let mut past: Vec<_> = past.map(|size| (size.latest.min(now), size.bytes)).collect();
    past.sort_unstable_by(|a, b| b.cmp(a));
    let mut bytes = 0;
    let too_old = past.iter().find(|(latest, more)| {
        bytes += more;
        bytes > max_size && *latest < past[0].0
    });
    too_old.map(|(latest, _)| latest + 1)
}

/// Updates exponentially decaying `rates` with the `counts` of the last `seconds`.
fn decay<T>(rates: &mut Vec<(T, f64)>, counts: Vec<(T, f64)>, seconds: f64) {
    let kept = (-seconds / AVERAGING_SECONDS).exp();
    rates.iter_mut().for_each(|(_, rate)| *rate *= kept);
    rates.retain(|(_, rate)| *rate > MIN_RATE);
    rates.extend(counts.into_iter().map(|(item, count)| (item, count * (1.0 - kept) / seconds)));
}

impl Handler<SamplesRequest> for Monitor {
    async fn handle(
        self: &Arc<Self>,
        SamplesRequest(commit): SamplesRequest,
    ) -> Result<BTreeMap<ObjectId, LoadReport>> {
        self.consensus.wait_for_commit(commit).await?;
        self.consensus.in_background(self, |monitor| Ok(monitor.take_samples())).await
    }
}

impl Handler<LoadsRequest> for Monitor {
    async fn handle(self: &Arc<Self>, LoadsRequest(leaves): LoadsRequest) -> Result<Vec<Vec<f64>>> {
        Ok(self.loads_of(&leaves))
    }
}
