//! The aggregate kernel: runs an [`Aggregation`] over a stream, straight from its segments and their views.
//!
//! Each segment numbers the groups of its matching rows and folds its columns into states in tight
//! loops. A cell that has a view adds its states instead of its rows.

mod scan;
mod totals;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use self::scan::{Scan, ScanTask};
use crate::aggregate::{Aggregation, Groups, Measure, MemoryWatcher, PartialState};
use crate::view::ViewDefinition;
use crate::{Error, Result, Stream};

/// The work is cut into at most this many shares whatever the number of cores, and the shares are
/// merged in order, so a sum of floats does not depend on which thread was faster.
const SHARES: usize = 12;

/// Segments with fewer rows in all are left to the calling thread.
const PARALLEL_ROWS: usize = 50_000;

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
    /// How many rows each missing view could have stood in for.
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

/// Runs on all cores, and tells the stream's advisor which views it had use for.
pub fn run(aggregation: &Aggregation, stream: &Stream, watcher: MemoryWatcher) -> Result<Groups> {
    let groups = run_unchecked(aggregation, stream, watcher)?;
    for (position, measure) in aggregation.measures.iter().enumerate() {
        let has_non_finite = || groups.states.iter().any(|states| states[position].is_non_finite());
        if let (Measure::Sum(column) | Measure::Spread(column), true) = (*measure, has_non_finite()) {
            // A sum has overflowed if it is not finite though all of its values are.
            let extremes = [Measure::Min(column), Measure::Max(column)];
            let widened = Aggregation { measures: [&[*measure], &extremes[..]].concat(), ..aggregation.clone() };
            let is_finite = |(state, measure): (&PartialState, Measure)| matches!(state, PartialState::Extreme(best) if best.float(measure).is_some_and(f64::is_finite));
            let has_overflowed = |states: &Vec<PartialState>| {
                states[0].is_non_finite() && states[1..].iter().zip(extremes).all(is_finite)
            };
            if run_unchecked(&widened, stream, watcher)?.states.iter().any(has_overflowed) {
                return Err(Error::Overflow);
            }
        }
    }
    Ok(groups)
}

/// [`run`] without the check for overflow, for states that are still to be merged.
pub fn run_unchecked(aggregation: &Aggregation, stream: &Stream, watcher: MemoryWatcher) -> Result<Groups> {
    if let Some(remote) = stream.remote_for(&aggregation.filter) {
        let scan = Scan::new(aggregation, stream, &[])?;
        let mut totals = scan.totals();
        for groups in remote.aggregate(aggregation)? {
            totals.absorb(groups)?;
            watcher(std::mem::take(&mut totals.new_bytes))?;
        }
        return totals.finish();
    }
    let segments = stream.segments_for(&aggregation.filter);
    let scan = Scan::new(aggregation, stream, &segments)?;
    let tasks = scan.tasks(&segments, SHARES);
    let is_large = segments.iter().map(|segment| segment.rows()).sum::<usize>() >= PARALLEL_ROWS;
    let shares = tasks.chunks(tasks.len().div_ceil(if is_large { SHARES } else { 1 }).max(1));
    let fold_share = |share: &&[ScanTask]| -> Result<_> {
        let mut totals = scan.totals();
        let mut usage = Usage::default();
        share.iter().try_for_each(|task| scan.fold(task, &mut totals, &mut usage, watcher))?;
        Ok((totals, usage))
    };
    let mut totals = scan.totals();
    let mut usage = Usage::default();
    for (share_totals, share_usage) in parallel_map(&shares.collect::<Vec<_>>(), fold_share)? {
        totals.merge(share_totals);
        usage.add(share_usage);
    }
    usage.views.iter().for_each(|(view, rows)| stream.advisor.used(view, *rows));
    usage.missed.into_iter().for_each(|(view, rows)| stream.advisor.missed(view, rows));
    totals.finish()
}

/// What running an aggregation now would read.
pub fn usage(aggregation: &Aggregation, stream: &Stream) -> Result<Usage> {
    let segments = stream.segments_for(&aggregation.filter);
    let mut usage = Usage::default();
    let scan = Scan::new(aggregation, stream, &segments)?;
    for task in scan.tasks(&segments, 1) {
        scan.visit(&task.segment.open(), &task, &mut usage, |_, _, _| Ok(()))?;
    }
    Ok(usage)
}

/// Maps `items` in order, on this thread and on any of the pool's threads that come free.
pub fn parallel_map<I: Sync, T: Send, E: Send>(
    items: &[I],
    work: impl Fn(&I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let next = AtomicUsize::new(0);
    let done = Mutex::new(Vec::with_capacity(items.len()));
    let take_items = || {
        while let position = next.fetch_add(1, Ordering::Relaxed)
            && let Some(item) = items.get(position)
        {
            let outcome = work(item);
            if outcome.is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
            done.lock().push((position, outcome));
        }
    };
    rayon::in_place_scope(|scope| {
        // Every pool thread is woken, since any one of them may share this thread's core.
        let helpers = if items.len() > 1 { rayon::current_num_threads().min(items.len()) } else { 0 };
        (0..helpers).for_each(|_| scope.spawn(|_| take_items()));
        take_items();
    });
    let mut done = done.into_inner();
    done.sort_by_key(|(position, _)| *position);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}
