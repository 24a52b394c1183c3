//! The aggregate kernel: runs an [`Aggregation`] over a stream, straight from its segments and their views.
//!
//! A segment's matching rows get their groups' numbers a batch at a time, and their columns are folded into states in
//! tight loops. A cell that has a view adds its states instead of its rows.

mod scan;
mod totals;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::scan::{Scan, ScanTask};
use crate::aggregate::{Aggregation, GroupKey, Groups, Measure, MemoryWatcher, PartialState};
use crate::parallel::Helpers;
use crate::view::ViewDefinition;
use crate::{Error, Result, Segment, Stream};

/// The work is cut into about this many shares, or one for each core. They are merged in order, so a sum of floats does
/// not depend on which thread was faster.
const SHARES: usize = 12;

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
        let parts = remote.aggregate(aggregation)?;
        watcher(parts.iter().flat_map(|part| part.states.iter().flatten()).map(PartialState::bytes).sum::<usize>())?;
        return totals::merge(parts, aggregation, &stream.definition);
    }
    let segments = stream.segments_for(&aggregation.filter);
    let scan = Scan::new(aggregation, stream, &segments)?;
    let helpers = match stream.helpers(&aggregation.filter)? {
        Helpers::Pool if aggregation.has_expressions() => Helpers::Own,
        helpers => helpers,
    };
    let count = match helpers {
        Helpers::None => 1,
        _ if has_few_groups(aggregation, &segments) => SHARES.max(rayon::current_num_threads()),
        // Each share has most of the groups.
        _ => rayon::current_num_threads(),
    };
    let tasks = scan.tasks(&segments, if helpers == Helpers::None { 1 } else { SHARES });
    let fold_share = |share: &&[ScanTask]| -> Result<_> {
        let mut totals = scan.totals(watcher)?;
        let mut usage = Usage::default();
        share.iter().try_for_each(|task| scan.fold(task, &mut totals, &mut usage))?;
        Ok((totals, usage))
    };
    let mut shares = helpers.map(&shares(&tasks, count), fold_share)?.into_iter();
    let (mut totals, mut usage) = shares.next().map_or_else(|| fold_share(&&[][..]), Ok)?;
    for (share, share_usage) in shares {
        totals.take_in(share)?;
        usage.add(share_usage);
    }
    usage.views.iter().for_each(|(view, rows)| stream.advisor.used(view, *rows));
    usage.missed.into_iter().for_each(|(view, rows)| stream.advisor.missed(view, rows));
    totals.finish()
}

/// Whether the keys are known to have few values, going by the largest segment.
fn has_few_groups(aggregation: &Aggregation, segments: &[Arc<Segment>]) -> bool {
    const FEW: usize = 1024;
    let largest = segments.iter().max_by_key(|segment| segment.rows());
    let is_few = |key: &GroupKey| match (key, largest) {
        (GroupKey::Column(position), Some(segment)) => {
            segment.open().distinct_texts(*position).is_ok_and(|texts| texts.is_some_and(|texts| texts.len() <= FEW))
        }
        _ => true,
    };
    aggregation.keys.iter().all(is_few)
        && !aggregation.measures.iter().any(|measure| matches!(measure, Measure::DistinctValues(_)))
}

/// Cuts tasks into at most `count` runs of about the same weight.
fn shares<'a, 'b>(mut tasks: &'b [ScanTask<'a>], count: usize) -> Vec<&'b [ScanTask<'a>]> {
    let mut left: usize = tasks.iter().map(ScanTask::weight).sum();
    let mut shares = Vec::new();
    while !tasks.is_empty() {
        let fair = left.div_ceil(count.saturating_sub(shares.len()).max(1));
        let mut length = 1;
        let mut weight = tasks[0].weight();
        while let Some(next) = tasks.get(length).filter(|next| weight + next.weight() / 2 <= fair) {
            weight += next.weight();
            length += 1;
        }
        shares.push(&tasks[..length]);
        tasks = &tasks[length..];
        left -= weight;
    }
    shares
}

/// What running an aggregation now would read.
pub fn usage(aggregation: &Aggregation, stream: &Stream) -> Result<Usage> {
    let segments = stream.segments_for(&aggregation.filter);
    let mut usage = Usage::default();
    let scan = Scan::new(aggregation, stream, &segments)?;
    for task in scan.tasks(&segments, 1) {
        scan.visit(&task.segment.open(), &task, &mut usage, None, |_, _, _| Ok(()))?;
    }
    Ok(usage)
}
