//! Filter-and-aggregate over a stream, straight from its segments and their views.
//!
//! Each segment numbers the groups of its matching rows and folds its columns into states in tight
//! loops. A cell that has a view adds its states instead of its rows. States are only ever merged,
//! never subtracted.

mod keys;
mod partial;
mod scan;
pub mod sketch;
mod states;
mod totals;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::ArrayRef;
use parking_lot::Mutex;

pub use self::keys::{Key, TimeCut};
pub(crate) use self::keys::{MAX_STRETCHES, group};
pub use self::partial::{ExactSpread, Extreme, FloatSpread, Measure, Partial, State, Sum};
use self::scan::{Scan, Task};
pub(crate) use self::states::{Grouped, States};
use crate::disk::{read_columns, write_columns};
use crate::space::Region;
use crate::view::ViewDefinition;
use crate::{Error, Filter, Result, Stream};

/// The work is cut into at most this many shares whatever the number of cores, and the shares are
/// merged in order, so a sum of floats does not depend on which thread was faster.
const SHARES: usize = 12;
/// Segments with fewer rows in all are left to the calling thread.
const PARALLEL_ROWS: usize = 50_000;

/// A region that the rows are joined with.
#[derive(Debug, Clone)]
pub struct Zone {
    pub region: Arc<Region>,
    /// Zones with one label share their groups.
    pub label: u32,
}

#[derive(Debug, Clone)]
pub struct Aggregation {
    pub filter: Filter,
    /// If given, a row counts once for each zone that it is in.
    pub zones: Option<Vec<Zone>>,
    pub keys: Vec<Key>,
    pub measures: Vec<Measure>,
    pub use_views: bool,
}

/// The groups that have any row.
#[derive(Debug)]
pub struct Groups {
    /// The label of each group's zones, or zero.
    pub labels: Vec<u32>,
    /// An array for each key, with a row for each group.
    pub keys: Vec<ArrayRef>,
    /// For each group, a state for each measure.
    pub states: Vec<Vec<Partial>>,
}

impl Groups {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if !self.keys.is_empty() {
            write_columns(&self.keys, &mut bytes)?;
        }
        Ok(bincode::serialize(&(&self.labels, serde_bytes::Bytes::new(&bytes), &self.states))?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (labels, mut keys, states): (_, &[u8], _) = bincode::deserialize(bytes)?;
        Ok(Self { labels, keys: if keys.is_empty() { Vec::new() } else { read_columns(&mut keys)? }, states })
    }
}

/// What an aggregation reads.
#[derive(Debug, Default)]
pub struct Usage {
    /// The quadtree cells that lie inside the regions, and those of them that views answer for.
    pub cells: usize,
    pub view_cells: usize,
    /// The matching rows that are read one by one.
    pub rows: usize,
    /// The rows that are tested against a region.
    pub border_rows: usize,
    /// How many rows each view stands in for.
    views: BTreeMap<Arc<ViewDefinition>, usize>,
    /// How many more each view that is lacking could.
    missed: BTreeMap<Arc<ViewDefinition>, usize>,
}

impl Usage {
    fn add(&mut self, other: Self) {
        self.cells += other.cells;
        self.view_cells += other.view_cells;
        self.rows += other.rows;
        self.border_rows += other.border_rows;
        other.missed.into_iter().for_each(|(view, rows)| *self.missed.entry(view).or_default() += rows);
        other.views.into_iter().for_each(|(view, rows)| *self.views.entry(view).or_default() += rows);
    }

    pub fn views(&self, stream: &Stream) -> Vec<String> {
        self.views.keys().map(|view| view.describe(&stream.definition)).collect()
    }
}

/// Hears how many more bytes an aggregation's groups hold, and ends it by failing.
pub type Watch<'a> = &'a (dyn Fn(usize) -> Result<()> + Sync);

impl Aggregation {
    /// The states of a group that has no row.
    pub fn empty_states(&self, stream: &Stream) -> Vec<Partial> {
        self.measures.iter().map(|measure| Partial::empty(measure, &stream.definition.columns)).collect()
    }

    /// Runs on all cores, and tells the stream's advisor which views it had use for.
    pub fn run(&self, stream: &Stream, watch: Watch) -> Result<Groups> {
        let groups = self.run_unchecked(stream, watch)?;
        for (position, measure) in self.measures.iter().enumerate() {
            let is_doubtful = || groups.states.iter().any(|states| states[position].has_left_the_floats());
            if let (Measure::Sum(column) | Measure::Spread(column), true) = (*measure, is_doubtful()) {
                // A sum has overflowed if it is not finite though all of its values are.
                let extremes = [Measure::Min(column), Measure::Max(column)];
                let widened = Self { measures: [&[*measure], &extremes[..]].concat(), ..self.clone() };
                let is_finite = |(state, measure): (&Partial, Measure)| matches!(state, Partial::Extreme(best) if best.float(measure).is_some_and(f64::is_finite));
                let has_overflowed = |states: &Vec<Partial>| {
                    states[0].has_left_the_floats() && states[1..].iter().zip(extremes).all(is_finite)
                };
                if widened.run_unchecked(stream, watch)?.states.iter().any(has_overflowed) {
                    return Err(Error::Overflow);
                }
            }
        }
        Ok(groups)
    }

    /// [`Self::run`] without the check for overflow, for states that are still to be merged.
    pub fn run_unchecked(&self, stream: &Stream, watch: Watch) -> Result<Groups> {
        if let Some(elsewhere) = stream.elsewhere(&self.filter) {
            let scan = Scan::new(self, stream, &[])?;
            let mut totals = scan.totals();
            for groups in elsewhere.aggregate(self)? {
                totals.absorb(groups)?;
                watch(std::mem::take(&mut totals.new_bytes))?;
            }
            return totals.finish();
        }
        let segments = stream.segments_for(&self.filter);
        let scan = Scan::new(self, stream, &segments)?;
        let tasks = scan.tasks(&segments, SHARES);
        let is_large = segments.iter().map(|segment| segment.rows()).sum::<usize>() >= PARALLEL_ROWS;
        let shares = tasks.chunks(tasks.len().div_ceil(if is_large { SHARES } else { 1 }).max(1));
        let fold_share = |share: &&[Task]| -> Result<_> {
            let (mut totals, mut usage) = (scan.totals(), Usage::default());
            share.iter().try_for_each(|task| scan.fold(task, &mut totals, &mut usage, watch))?;
            Ok((totals, usage))
        };
        let (mut totals, mut usage) = (scan.totals(), Usage::default());
        for share in share_out(&shares.collect::<Vec<_>>(), fold_share)? {
            totals.merge(share.0);
            usage.add(share.1);
        }
        usage.views.iter().for_each(|(view, rows)| stream.advisor.used(view, *rows));
        usage.missed.into_iter().for_each(|(view, rows)| stream.advisor.missed(view, rows));
        totals.finish()
    }

    /// What running it now would read.
    pub fn usage(&self, stream: &Stream) -> Result<Usage> {
        let (segments, mut usage) = (stream.segments_for(&self.filter), Usage::default());
        let scan = Scan::new(self, stream, &segments)?;
        for task in scan.tasks(&segments, 1) {
            scan.visit(&task.segment.open(), &task, &mut usage, |_, _, _| Ok(()))?;
        }
        Ok(usage)
    }
}

/// Works through some items on this thread and on any of the pool's that come free.
pub fn share_out<I: Sync, T: Send, E: Send>(
    items: &[I],
    work: impl Fn(&I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::with_capacity(items.len())));
    let take_items = || {
        while let position = next.fetch_add(1, Ordering::Relaxed)
            && let Some(item) = items.get(position)
        {
            let outcome = work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed));
            done.lock().push((position, outcome));
        }
    };
    rayon::in_place_scope(|scope| {
        // All are woken, since any one may be on this thread's core.
        let helpers = if items.len() > 1 { rayon::current_num_threads().min(items.len()) } else { 0 };
        (0..helpers).for_each(|_| scope.spawn(|_| take_items()));
        take_items();
    });
    let mut done = done.into_inner();
    done.sort_by_key(|(position, _)| *position);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}
