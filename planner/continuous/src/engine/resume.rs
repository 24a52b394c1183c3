//! Starts the named queries again, each at the point that the journal has for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use stardb_query::{Parameters, Runtime};
use stardb_storage::{CommitNumber, ObjectId, QueryDefinition, Snapshot};
use stardb_types::{Error, Result};

use super::delivery::Outbox;
use super::{Engine, Host, ProgressLog, Role};
use crate::Program;
use crate::graph::{Saved, guarded};
use crate::progress::{Position, ProgressRecord, QueryPositions, QueryProgress};

/// The queries that had come further than the engine has so far.
pub(super) struct Unstarted {
    points: QueryPositions,
    entries: BTreeMap<ObjectId, QueryProgress>,
}

impl Unstarted {
    fn next(&self) -> Position {
        self.points.behind.values().copied().fold(self.points.point, Position::min)
    }
}

impl Engine {
    /// Starts from a snapshot. If it is to run the named queries, it gets the sum of their pages and the book for
    /// later ones, and starts them where they had stopped.
    pub fn resume(
        runtime: Arc<Runtime>,
        memory: usize,
        host: Arc<dyn Host>,
        snapshot: Arc<Snapshot>,
        named: Option<(ProgressRecord, Option<Box<dyn ProgressLog>>)>,
        saved: HashMap<u128, Vec<u8>>,
    ) -> Self {
        let (role, (page, journal)) =
            (if named.is_some() { Role::Named } else { Role::Bare }, named.unwrap_or_default());
        // A page is earlier than its commit if the clock has stepped back since that.
        let is_of_snapshot = page.commit == snapshot.commit && page.time > 0;
        let time = if is_of_snapshot { page.time } else { page.time.max(snapshot.time) };
        let post = Outbox::new(host, journal, page.highest_seq);
        let mut engine = Self::new(runtime, memory, (snapshot, time), role, post);
        engine.resumed = Some((page.highest_seq, Saved::new(saved, engine.snapshot.commit, time)));
        let points = page.ahead.unwrap_or(QueryPositions { point: engine.point(), behind: BTreeMap::new() });
        engine.unstarted = (role == Role::Named).then_some(Unstarted { points, entries: page.entries });
        engine.start_reached();
        engine
    }

    /// The next commit after which it starts some queries, which need their rows as of just then.
    pub fn next_start(&self) -> Option<CommitNumber> {
        self.unstarted.as_ref().map(|unstarted| unstarted.next().commit)
    }

    pub(super) fn start_reached(&mut self) {
        while let Some(point) =
            self.unstarted.as_ref().map(Unstarted::next).filter(|point| point.commit <= self.snapshot.commit)
        {
            self.advance(point.time);
            let Some(Unstarted { points, entries }) = &mut self.unstarted else { return };
            let is_due = |id: &ObjectId| {
                !self.queries.all.contains_key(id) && point == *points.behind.get(id).unwrap_or(&points.point)
            };
            let definitions: Vec<_> = self.snapshot.queries().filter(|query| is_due(&query.id)).cloned().collect();
            let entries: Vec<_> = definitions.iter().map(|definition| entries.remove(&definition.id)).collect();
            points.behind.retain(|_, own| *own > point);
            self.unstarted.take_if(|unstarted| unstarted.points.point <= point);
            let waiting = self.outbox.waiting();
            for ((definition, program), entry) in definitions.iter().zip(self.plan_all(&definitions)).zip(entries) {
                self.start_stored(definition, program, entry, false);
            }
            // Only now, so that those which read a query start from what they had seen of it.
            for definition in &definitions {
                self.with_query(definition.id, |engine, standing| engine.open(standing, false));
            }
            // They had sent that before.
            self.outbox.take_back(waiting);
            self.stop_failed();
        }
    }

    fn plan_all(&self, definitions: &[Arc<QueryDefinition>]) -> Vec<Result<Arc<Program>>> {
        let (runtime, snapshot) = (&self.runtime, &self.snapshot);
        let plan = |definition| {
            guarded(|| Program::of_stored(definition, Parameters::default(), runtime, snapshot)).map(Arc::new)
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
