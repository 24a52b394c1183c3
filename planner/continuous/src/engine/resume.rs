//! Starts the named queries again, each at the position that the progress log has for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use stardb_query::{Parameters, Runtime};
use stardb_storage::{CommitNumber, ObjectId, QueryDefinition, Snapshot};
use stardb_types::{Error, Result};
use tokio::runtime::Handle;

use super::delivery::Outbox;
use super::dormant::DormantQueries;
use super::succession::DroppedNames;
use super::{Engine, Host, ProgressLog, Role};
use crate::Program;
use crate::graph::{SavedSynopses, catch_panics};
use crate::progress::{Assignment, Position, ProgressRecord, QueryPositions, QueryProgress};

/// What an engine needs to run named queries.
#[derive(Default)]
pub struct NamedQueries {
    /// The sum of their progress records.
    pub progress: ProgressRecord,
    /// The log for later records.
    pub log: Option<Box<dyn ProgressLog>>,
    /// Without this the engine runs all queries, from the positions in `progress`.
    pub assignment: Option<Box<dyn Assignment>>,
}

/// The logged positions that the engine has not reached yet, and the progress of the queries that start there.
pub(super) struct Unstarted {
    positions: BTreeSet<Position>,
    entries: BTreeMap<ObjectId, QueryProgress>,
}

impl Engine {
    /// Starts an engine at a snapshot, and each of its named queries where that had stopped. Queries may be dormant
    /// only if there is a runtime for `dormant_reads`.
    pub fn resume(
        runtime: Arc<Runtime>,
        memory: usize,
        host: Arc<dyn Host>,
        snapshot: Arc<Snapshot>,
        named: Option<NamedQueries>,
        saved: HashMap<u128, Vec<u8>>,
        dormant_reads: Option<Handle>,
    ) -> Self {
        let role = if named.is_some() { Role::Named } else { Role::Bare };
        let NamedQueries { mut progress, log, assignment } = named.unwrap_or_default();
        // A record's time is earlier than its commit's if the clock has stepped back since the commit.
        let is_of_snapshot = progress.commit == snapshot.commit && progress.time > 0;
        let time = if is_of_snapshot { progress.time } else { progress.time.max(snapshot.time) };
        let outbox = Outbox::new(host, log, progress.highest_seq);
        let mut engine = Self::new(runtime, memory, (snapshot, time), role, outbox);
        engine.dormant = DormantQueries::new(dormant_reads);
        engine.resumed = Some((progress.highest_seq, SavedSynopses::new(saved, engine.snapshot.commit, time)));
        if role == Role::Named {
            engine.outbox.unstored = progress.unstored().filter(|rows| !rows.is_stored_in(&engine.snapshot)).collect();
            engine.outbox.host.targets().push(engine.outbox.unstored.clone());
            engine.dropped_names = DroppedNames::of(&progress.entries.split_off(&ObjectId::FIRST_OF_NAME));
            let positions =
                progress.positions.unwrap_or(QueryPositions { furthest: engine.position(), behind: BTreeMap::new() });
            let assignment = assignment.unwrap_or_else(|| Box::new(positions));
            engine.unstarted = Some(Unstarted { positions: assignment.positions(), entries: progress.entries });
            engine.assignment = Some(assignment);
        }
        engine.resume_due_queries();
        engine
    }

    /// The next commit after which the engine resumes some queries, which need their rows as of exactly that commit.
    pub fn next_start(&self) -> Option<CommitNumber> {
        self.next_position().map(|position| position.commit)
    }

    fn next_position(&self) -> Option<Position> {
        self.unstarted.as_ref()?.positions.first().copied()
    }

    /// Whether the engine is to start a query that the present commit has created.
    pub(super) fn starts_at_creation(&self, query: &QueryDefinition) -> bool {
        let position = self.assignment.as_ref().and_then(|assignment| assignment.position_of(query));
        position.is_some_and(|position| position.commit < self.snapshot.commit)
    }

    pub(super) fn resume_due_queries(&mut self) {
        while let Some(position) = self.next_position().filter(|position| position.commit <= self.snapshot.commit) {
            self.advance(position.time);
            let (Some(Unstarted { positions, entries }), Some(assignment)) = (&mut self.unstarted, &self.assignment)
            else {
                return;
            };
            let is_due = |query: &&Arc<QueryDefinition>| {
                !self.queries.all.contains_key(&query.id)
                    && !self.dormant.contains(query.id)
                    && assignment.position_of(query) == Some(position)
            };
            let mut definitions: Vec<_> = self.snapshot.queries().filter(is_due).cloned().collect();
            let mut entries: BTreeMap<_, _> =
                definitions.iter().filter_map(|definition| entries.remove_entry(&definition.id)).collect();
            positions.remove(&position);
            if positions.is_empty() {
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
            let programs = self.plan_all(&definitions);
            // One fetch serves all. If it fails, each query asks again for its own rows, and gets its own error.
            _ = self.supply(&Vec::from_iter(programs.iter().flatten().map(Arc::as_ref)));
            for (definition, program) in definitions.iter().zip(programs) {
                self.start_stored(definition, program, entries.remove(&definition.id), false);
            }
            // Open the queries only after all have started, so that a query's readers start from what they had seen.
            for definition in &definitions {
                self.with_query(definition.id, |engine, query| engine.run_first_instant(query, false));
            }
            // The queries had sent these messages before the restart.
            self.outbox.truncate(waiting);
            self.stop_failed();
            self.advance_event_time();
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
