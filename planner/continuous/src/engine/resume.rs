//! Starts the named queries again, each at the position that the progress log has for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use stardb_query::{Parameters, Runtime};
use stardb_storage::{CommitNumber, ObjectId, QueryDefinition, Snapshot};
use stardb_types::{Error, Result};
use tokio::runtime::Handle;

use super::delivery::Outbox;
use super::dormant::DormantQueries;
use super::{Engine, Host, ProgressLog, Role};
use crate::Program;
use crate::graph::{SavedSynopses, catch_panics};
use crate::progress::{Position, ProgressRecord, QueryPositions, QueryProgress};

/// The queries whose logged positions the engine has not reached yet.
pub(super) struct Unstarted {
    positions: QueryPositions,
    entries: BTreeMap<ObjectId, QueryProgress>,
}

impl Unstarted {
    fn next(&self) -> Position {
        self.positions.behind.values().copied().fold(self.positions.furthest, Position::min)
    }
}

impl Engine {
    /// Starts an engine at a snapshot. To run the named queries, the engine gets the sum of their progress records and
    /// the log for later records, and starts each query where it had stopped. Queries may be dormant only if there is a
    /// runtime for `dormant_reads`.
    pub fn resume(
        runtime: Arc<Runtime>,
        memory: usize,
        host: Arc<dyn Host>,
        snapshot: Arc<Snapshot>,
        named: Option<(ProgressRecord, Option<Box<dyn ProgressLog>>)>,
        saved: HashMap<u128, Vec<u8>>,
        dormant_reads: Option<Handle>,
    ) -> Self {
        let role = if named.is_some() { Role::Named } else { Role::Bare };
        let (progress, journal) = named.unwrap_or_default();
        // A record's time is earlier than its commit's if the clock has stepped back since the commit.
        let is_of_snapshot = progress.commit == snapshot.commit && progress.time > 0;
        let time = if is_of_snapshot { progress.time } else { progress.time.max(snapshot.time) };
        let outbox = Outbox::new(host, journal, progress.highest_seq);
        let mut engine = Self::new(runtime, memory, (snapshot, time), role, outbox);
        engine.dormant = DormantQueries::new(dormant_reads);
        engine.resumed = Some((progress.highest_seq, SavedSynopses::new(saved, engine.snapshot.commit, time)));
        let positions =
            progress.positions.unwrap_or(QueryPositions { furthest: engine.position(), behind: BTreeMap::new() });
        engine.unstarted = (role == Role::Named).then_some(Unstarted { positions, entries: progress.entries });
        engine.resume_due_queries();
        engine
    }

    /// The next commit after which the engine resumes some queries, which need their rows as of exactly that commit.
    pub fn next_start(&self) -> Option<CommitNumber> {
        self.unstarted.as_ref().map(|unstarted| unstarted.next().commit)
    }

    pub(super) fn resume_due_queries(&mut self) {
        while let Some(position) =
            self.unstarted.as_ref().map(Unstarted::next).filter(|position| position.commit <= self.snapshot.commit)
        {
            self.advance(position.time);
            let Some(Unstarted { positions, entries }) = &mut self.unstarted else { return };
            let is_due = |id: &ObjectId| {
                !self.queries.all.contains_key(id)
                    && !self.dormant.contains(*id)
                    && position == *positions.behind.get(id).unwrap_or(&positions.furthest)
            };
            let mut definitions: Vec<_> = self.snapshot.queries().filter(|query| is_due(&query.id)).cloned().collect();
            let mut entries: BTreeMap<_, _> =
                definitions.iter().filter_map(|definition| entries.remove_entry(&definition.id)).collect();
            positions.behind.retain(|_, behind| *behind > position);
            if self.unstarted.as_ref().is_some_and(|unstarted| unstarted.positions.furthest <= position) {
                self.unstarted = None;
            }
            let waiting = self.outbox.waiting();
            let mut awake = self.dormant.awake_count();
            definitions.retain(|definition| {
                let Some(dormancy) = definition.dormancy else { return true };
                let instant = self.latest_instant(definition, Some(dormancy.period)).max(self.time);
                let is_dormant =
                    !entries.contains_key(&definition.id) && self.start_dormant(definition, instant, awake);
                awake += usize::from(!is_dormant);
                !is_dormant
            });
            for (definition, program) in definitions.iter().zip(self.plan_all(&definitions)) {
                self.start_stored(definition, program, entries.remove(&definition.id), false);
            }
            // Open the queries only after all have started, so that a query's readers start from what they had seen.
            for definition in &definitions {
                self.with_query(definition.id, |engine, query| engine.run_first_instant(query, false));
            }
            // The queries had sent these messages before the restart.
            self.outbox.truncate(waiting);
            self.stop_failed();
        }
    }

    pub(super) fn plan_all(&self, definitions: &[Arc<QueryDefinition>]) -> Vec<Result<Arc<Program>>> {
        let runtime = &self.runtime;
        let snapshot = &self.snapshot;
        let plan = |definition| {
            catch_panics(|| Program::of_stored(definition, Parameters::default(), runtime, snapshot)).map(Arc::new)
        };
        std::thread::scope(|scope| {
            let shares =
                definitions.chunks(definitions.len().div_ceil(rayon::current_num_threads()).max(1)).map(|share| {
                    let thread = std::thread::Builder::new().stack_size(stardb_functions::STACK_BYTES);
                    (share, thread.spawn_scoped(scope, move || share.iter().map(plan).collect::<Vec<_>>()))
                });
            let joined = |(share, thread): (&'_ [_], std::io::Result<std::thread::ScopedJoinHandle<_>>)| {
                let planned: Option<Vec<_>> = thread.ok().and_then(|thread| thread.join().ok());
                planned.unwrap_or_else(|| {
                    share.iter().map(|_| Err(Error::internal("a thread cannot be started"))).collect()
                })
            };
            shares.collect::<Vec<_>>().into_iter().flat_map(joined).collect()
        })
    }
}
