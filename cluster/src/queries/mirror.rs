//! The database as an engine in a cluster sees it.
//!
//! For each stream that the engine's queries read, the mirror fetches every commit's rows near their regions, and keeps
//! a copy of the rows that are still to enter or leave a window. A scan of older rows is passed on to the workers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{StreamExt, TryStreamExt};
use stardb_continuous::NeededStreams;
use stardb_query::scan::remote::WorkerScans;
use stardb_storage::space::CellRanges;
use stardb_storage::{Change, Commit, CommitNumber, Database, Filter, Micros, ObjectId, Segment, Snapshot, Stream};
use stardb_types::{Cause, Error, Result};

use super::coverage::Coverage;
use crate::raft::Consensus;
use crate::reads::Reads;
use crate::state::CommitPlacement;

/// The rows that the queries need are recomputed once in this many calls of [`Mirror::narrow`].
const NARROW_EVERY: usize = 10;

/// Each commit's rows of each stream.
type Appended = BTreeMap<CommitNumber, HashMap<ObjectId, Vec<Arc<Segment>>>>;
type Lost = Vec<(ObjectId, Error)>;

struct StreamCopy {
    need: Coverage,
    stream: Stream,
}

impl StreamCopy {
    fn keeps_rows(&self) -> bool {
        self.need.offset != Micros::MAX
    }

    fn start(&self, now: Micros) -> Micros {
        if self.keeps_rows() { now.saturating_add(self.need.offset) } else { Micros::MAX }
    }
}

pub(super) struct Mirror {
    consensus: Arc<Consensus>,
    reads: Arc<Reads>,
    pub snapshot: Arc<Snapshot>,
    copies: HashMap<ObjectId, StreamCopy>,
    /// Set when the workers could not be reached for a query.
    failure_flag: Option<Arc<AtomicBool>>,
    tidied: usize,
}

impl Mirror {
    pub fn new(
        consensus: Arc<Consensus>,
        reads: Arc<Reads>,
        snapshot: &Snapshot,
        failure_flag: Option<Arc<AtomicBool>>,
    ) -> Self {
        let mut mirror =
            Self { consensus, reads, snapshot: Arc::default(), copies: HashMap::new(), failure_flag, tidied: 0 };
        mirror.rebuild_snapshot(snapshot);
        mirror
    }

    fn remote(&self, stream: &Stream, commit: CommitNumber, failure_flag: Option<Arc<AtomicBool>>) -> WorkerScans {
        let reads = self.reads.clone();
        let database = self.consensus.database.clone();
        let id = stream.definition.id;
        let is_shard = self.failure_flag.is_some();
        WorkerScans::new(stream.definition.clone(), move |request| {
            let failure_flag = failure_flag.clone();
            let database = database.clone();
            let note = move |error: &Error| {
                let is_worth_waiting = error.is_unavailable() && has_readers(&database, id);
                if is_worth_waiting && let Some(flag) = &failure_flag {
                    flag.store(true, Ordering::Relaxed);
                }
            };
            // A shard does not wait for a lost cell, so that its other queries can go on.
            let batches = match is_shard.then(|| reads.check_copies(&request)) {
                Some(Err(error)) => futures::stream::iter([Err(error)]).boxed(),
                _ => reads.run_scan(commit, request),
            };
            batches.inspect_err(note).boxed()
        })
    }

    /// Sets the mirror's snapshot to `plain`, with the stream copies in place of this node's own rows.
    fn rebuild_snapshot(&mut self, plain: &Snapshot) {
        let mut seen = plain.clone();
        for stream in plain.streams() {
            let (rows, start) = match self.copies.get(&stream.definition.id) {
                Some(copy) => (copy.stream.clone(), copy.start(plain.time)),
                None => (stream.with_rows(&[]), Micros::MAX),
            };
            seen.put_stream(Arc::new(
                rows.backed_by(start, Arc::new(self.remote(stream, plain.commit, self.failure_flag.clone()))),
            ));
        }
        self.snapshot = Arc::new(seen);
    }

    fn coverage_for(&self, needs: &NeededStreams) -> HashMap<ObjectId, Coverage> {
        let placements = self.consensus.machine.lock().state.placements.clone();
        needs.iter().map(|(id, need)| (*id, Coverage::new(need, placements.get(id).map(Arc::as_ref)))).collect()
    }

    /// Fetches the needed rows that the mirror lacks, and returns the new snapshot if it lacked any.
    pub fn widen(&mut self, needs: &NeededStreams) -> Result<Option<Arc<Snapshot>>> {
        let snapshot = self.snapshot.clone();
        let mut has_changed = false;
        for (id, need) in self.coverage_for(needs) {
            let known = self.copies.get(&id).map(|copy| &copy.need);
            let need = known.map(|known| known.and(&need)).unwrap_or(need);
            let Some(stream) = snapshot.stream(id).filter(|_| known != Some(&need)) else { continue };
            let copy = self.load(stream, need, snapshot.time)?;
            self.copies.insert(id, copy);
            has_changed = true;
        }
        if !has_changed {
            return Ok(None);
        }
        self.rebuild_snapshot(&snapshot);
        Ok(Some(self.snapshot.clone()))
    }

    /// Copies the rows that some queries need from a time on.
    fn load(&self, stream: &Stream, need: Coverage, now: Micros) -> Result<StreamCopy> {
        let mut copy = StreamCopy { need, stream: stream.with_rows(&[]) };
        if copy.keeps_rows() {
            let placement = self.consensus.machine.lock().history.at(self.snapshot.commit).cloned();
            let cells =
                copy.need.cells(placement.is_none_or(|known| known.has_unindexed_locations(stream.definition.id)));
            let filter = Filter { times: copy.start(now)..=Micros::MAX, ..Filter::new(cells) };
            let remote = self.remote(stream, self.snapshot.commit, self.failure_flag.clone());
            let rows = remote
                .rows_after(&filter, CommitNumber(0), |segment| Ok(self.consensus.database.write_copy(segment)?))?;
            copy.stream = stream.with_rows(&rows);
        }
        Ok(copy)
    }

    /// Fetches the rows that the mirror has dropped again, because the clock has stepped back to `now`.
    fn reload(&mut self, now: Micros) -> Result<()> {
        let mut copies = HashMap::new();
        for (id, copy) in &self.copies {
            if let Some(stream) = self.snapshot.stream(*id) {
                copies.insert(*id, self.load(stream, copy.need.clone(), now)?);
            }
        }
        self.copies = copies;
        Ok(())
    }

    /// Drops the rows that no query needs any more.
    pub fn narrow(&mut self, needs: impl FnOnce() -> NeededStreams) {
        self.tidied += 1;
        if self.tidied.is_multiple_of(NARROW_EVERY) && !self.copies.is_empty() {
            let needs = self.coverage_for(&needs());
            self.copies.retain(|id, copy| {
                let narrower = needs.get(id).filter(|need| copy.need.and(need) == copy.need);
                if let Some(need) = narrower {
                    copy.need = need.clone();
                }
                needs.contains_key(id)
            });
        }
    }

    /// Returns the commits of `run` as the engine is to see them, and the streams whose rows are not worth waiting for,
    /// because the rows or their queries have been deleted since. After an error nothing has changed.
    pub fn follow(&mut self, run: &[(Commit, CommitPlacement)]) -> Result<(Vec<Commit>, Lost)> {
        let mut appended = Appended::new();
        let mut lost = Lost::new();
        for id in self.copies.keys() {
            match self.fetch(run, *id, &mut appended) {
                Err(error) if error.cause == Cause::Conflict => lost.push((*id, error)),
                Err(error) if self.failure_flag.is_some() && !has_readers(&self.consensus.database, *id) => {
                    lost.push((*id, error))
                }
                outcome => outcome?,
            }
        }
        for (id, _) in &lost {
            self.copies.remove(id);
        }
        let earliest = run.iter().map(|(commit, _)| commit.snapshot.time).fold(self.snapshot.time, Micros::min);
        if earliest < self.snapshot.time {
            self.reload(earliest)?;
        }
        for copy in self.copies.values_mut() {
            let start = copy.start(earliest);
            self.consensus.database.maintain_copy(&mut copy.stream, start)?;
        }
        let follow = |(commit, placement): &(Commit, CommitPlacement)| {
            let plain = &commit.snapshot;
            let rows = appended.remove(&placement.number).unwrap_or_default();
            self.copies.retain(|id, copy| {
                let Some(stream) = plain.stream(*id) else { return false };
                let is_emptied = commit
                    .changes()
                    .any(|change| matches!(change, Change::Truncate { id: emptied, .. } if emptied == id));
                let kept = rows.get(id).filter(|_| copy.keeps_rows()).map_or(&[][..], Vec::as_slice);
                copy.stream = if is_emptied { stream.with_rows(kept) } else { copy.stream.followed_by(stream, kept) };
                true
            });
            for change in commit.changes() {
                match change {
                    Change::CutOff { id, rows, .. } if let Some(copy) = self.copies.get_mut(id) => {
                        copy.stream.cut_off(*rows)?
                    }
                    Change::DeleteRows { id, rows, .. } if let Some(copy) = self.copies.get_mut(id) => {
                        copy.stream.delete_rows(rows, false)?
                    }
                    _ => {}
                }
            }
            self.rebuild_snapshot(plain);
            Ok(commit.with_rows(self.snapshot.clone(), rows.into_iter().collect()))
        };
        Ok((run.iter().map(follow).collect::<Result<_>>()?, lost))
    }

    /// Adds the rows that some commits have appended to a stream.
    fn fetch(&self, run: &[(Commit, CommitPlacement)], id: ObjectId, appended: &mut Appended) -> Result<()> {
        let touched =
            run.iter().flat_map(|(_, placement)| placement.touched.iter()).filter(|(stream, _)| *stream == id);
        let cells = CellRanges::new(touched.flat_map(|(_, cells)| cells.ranges()).cloned());
        let needed =
            self.copies[&id].need.cells(run.iter().any(|(_, placement)| placement.has_unindexed_locations(id)));
        let cells = cells.without(&needed.complement());
        let Some((last, _)) = run.last().filter(|_| !cells.is_empty()) else { return Ok(()) };
        let Some(stream) = last.snapshot.stream(id) else { return Ok(()) };
        let mut add = |commit, segment| appended.entry(commit).or_default().entry(id).or_default().push(segment);
        if run
            .iter()
            .all(|(_, placement)| placement.placements.get(&id).is_some_and(|map| map.holds(self.consensus.id, &cells)))
        {
            for (commit, placement) in run {
                let local = commit.appended().filter(|(stream, _)| *stream == id);
                local.for_each(|(_, rows)| add(placement.number, rows.clone()));
            }
            return Ok(());
        }
        let keeps = self.copies[&id].keeps_rows();
        let store =
            |segment: &Arc<Segment>| Ok(if keeps { self.consensus.database.write_copy(segment) } else { Ok(()) }?);
        let remote = self.remote(stream, last.snapshot.commit, None);
        for segment in remote.rows_after(&Filter::new(cells), self.snapshot.commit, store)? {
            // Maintenance may have merged the rows of several commits.
            let open = segment.open();
            let mut rows = BTreeMap::<_, Vec<u32>>::new();
            open.arrivals_of(&segment.live_rows())?
                .into_iter()
                .zip(0..)
                .for_each(|(arrival, row)| rows.entry(arrival.commit).or_default().push(row));
            for (commit, rows) in rows {
                if let Some(segment) = open.subset(&rows)? {
                    add(commit, segment);
                }
            }
        }
        Ok(())
    }
}

/// Whether any named query still reads a stream.
fn has_readers(database: &Database, stream: ObjectId) -> bool {
    database.snapshot().readers_of(stream).next().is_some()
}
