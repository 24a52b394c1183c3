//! Aggregates one segment, from its cheapest view where that has cells and from rows elsewhere.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::row::{RowConverter, SortField};

use super::Usage;
use super::totals::Totals;
use crate::aggregate::{Aggregation, GroupKey, GroupedRows, MemoryWatcher, PartialState, StateColumn, Zone, group};
use crate::segment::{Matches, SearchOptions, SegmentView};
use crate::space::Region;
use crate::view::{CellView, ViewDefinition};
use crate::{Column, Filter, OpenSegment, Result, Segment, Stream};

/// Marks a view's group that is in none of the cells, and one that is outside the time bounds.
const UNSEEN: u32 = u32::MAX;
const EXCLUDED: u32 = u32::MAX - 1;

/// A segment that is read row by row is split into tasks of this many rows, whose row lists fit the CPU cache.
const TASK_ROWS: usize = 1 << 16;
/// With fewer rows in all, a finer grid costs more than it saves.
const REFINED_ROWS: usize = 1 << 20;

/// Some rows of a segment, and the zones to look for them in.
pub(super) struct ScanTask<'a> {
    pub segment: &'a Arc<Segment>,
    view: Option<Arc<CellView>>,
    rows: Range<u32>,
    zones: Option<&'a [Zone]>,
}

pub(super) struct Scan<'a> {
    aggregation: &'a Aggregation,
    filter: Filter,
    columns: &'a [Column],
    /// The positions of the columns that are read.
    read: Vec<usize>,
    converter: RowConverter,
    empty: Vec<PartialState>,
    wanted: Option<ViewDefinition>,
}

impl<'a> Scan<'a> {
    pub fn new(aggregation: &'a Aggregation, stream: &'a Stream, segments: &[Arc<Segment>]) -> Result<Self> {
        let columns = &stream.definition.columns;
        let fields = aggregation.keys.iter().map(|key| SortField::new(key.data_type(columns)));
        let latest = segments.iter().map(|segment| *segment.span().end()).max().filter(|_| aggregation.use_views);
        let mut filter = aggregation.filter.clone();
        let rows = segments.iter().map(|segment| segment.rows());
        if rows.clone().sum::<usize>() >= REFINED_ROWS && filter.terms.is_empty() {
            for region in &mut filter.regions {
                if let Some(refined) = region.refined(rows.clone().max().unwrap_or(0)) {
                    *region = Arc::new(refined);
                }
            }
        }
        let keys = aggregation
            .keys
            .iter()
            .filter_map(|key| if let GroupKey::Column(column) = key { Some(*column) } else { None });
        let read: BTreeSet<_> =
            keys.chain(aggregation.measures.iter().filter_map(|measure| measure.column())).collect();
        Ok(Self {
            read: read.into_iter().collect(),
            converter: RowConverter::new(fields.collect())?,
            empty: aggregation.empty_states(&stream.definition),
            wanted: latest.and_then(|latest| ViewDefinition::wanted_by(aggregation, latest)),
            aggregation,
            filter,
            columns,
        })
    }

    /// Cuts the work into about `shares` tasks or more.
    pub fn tasks(&self, segments: &'a [Arc<Segment>], shares: usize) -> Vec<ScanTask<'a>> {
        let mut tasks = Vec::new();
        for segment in segments {
            let view = self.view_for(segment);
            let rows = segment.rows();
            let has_cells = view.as_ref().is_some_and(|view| !view.groups.is_empty());
            let task =
                |rows: Range<u32>, zones: Option<&'a [Zone]>| ScanTask { segment, view: view.clone(), rows, zones };
            match &self.aggregation.zones {
                // With few segments, the zones are divided among the tasks.
                Some(zones) => {
                    let chunks = zones.chunks(zones.len().div_ceil(shares.div_ceil(segments.len())).max(1));
                    tasks.extend(chunks.map(|zones| task(0..u32::MAX, Some(zones))));
                }
                None if !has_cells && rows > 2 * TASK_ROWS && segment.is_in_memory() && self.is_wide(segment) => {
                    let pieces = (0..rows as u32).step_by(TASK_ROWS);
                    tasks.extend(pieces.map(|start| task(start..start + TASK_ROWS as u32, None)));
                }
                None => tasks.push(task(0..u32::MAX, None)),
            }
        }
        tasks
    }

    fn view_for(&self, segment: &Segment) -> Option<Arc<CellView>> {
        let wanted = self.wanted.as_ref()?;
        let views = CellView::all_of(segment);
        let usable = views.iter().filter(|view| {
            view.definition.has_all_of(wanted) && view.definition.fits_times(self.aggregation, &segment.span())
        });
        // An empty view saves nothing, and of the others the one with the smallest cells saves most.
        usable
            .min_by_key(|view| {
                (view.groups.is_empty(), view.definition.cell_rows(), view.listed.len() + view.representatives.len())
            })
            .cloned()
    }

    /// Whether about [`TASK_ROWS`] of a segment's rows, or more, may be in the regions.
    fn is_wide(&self, segment: &Arc<Segment>) -> bool {
        let in_bounds = |region: &Arc<Region>| segment.open().rows_near(&region.bounds(), TASK_ROWS / 16);
        self.filter.terms.is_empty()
            && self.filter.regions.iter().all(|region| in_bounds(region).is_ok_and(|rows| rows >= TASK_ROWS))
    }

    pub fn totals(&self) -> Totals<'_> {
        Totals::new(&self.converter, &self.empty)
    }

    /// Calls `take` with each zone's label and matches.
    pub fn visit(
        &self,
        segment: &OpenSegment,
        task: &ScanTask,
        usage: &mut Usage,
        mut take: impl FnMut(u32, Matches, Option<&CellView>) -> Result<()>,
    ) -> Result<()> {
        let view = &task.view;
        let wanted = self.wanted.as_ref().filter(|_| !segment.is_small());
        let missed = wanted.filter(|_| view.is_none()).and_then(|wanted| wanted.fitted_to(self.aggregation, segment));
        let missed = missed.map(Arc::new);
        let cell_rows = wanted.map_or(usize::MAX, ViewDefinition::cell_rows);
        let searched = view.clone().map(|view| view as Arc<dyn SegmentView>);
        let options = SearchOptions { view: searched.as_ref(), cell_rows, columns: &self.read };
        let mut visit = |zone: Option<&Zone>| {
            let matches = match zone.map(|zone| &zone.region) {
                Some(zone) if self.aggregation.use_views => segment.find_in_zone(&self.filter, zone, &options)?,
                zone => segment.find(&self.filter, task.rows.clone(), zone.map(Arc::as_ref), &options)?,
            };
            usage.cells += matches.inside_cells;
            usage.view_cells += matches.cells.len();
            usage.rows += matches.rows.len();
            usage.border_rows += matches.border_rows;
            if let Some(missed) = missed.as_ref().filter(|_| matches.viewable_rows > 0) {
                *usage.missed.entry(missed.clone()).or_default() += matches.viewable_rows;
            }
            if let Some(view) = view.as_ref().filter(|_| !matches.cells.is_empty()) {
                *usage.views.entry(view.definition.clone()).or_default() += matches.viewable_rows;
            }
            take(zone.map_or(0, |zone| zone.label), matches, view.as_deref())
        };
        match task.zones {
            None => visit(None),
            Some(zones) => zones.iter().try_for_each(|zone| visit(Some(zone))),
        }
    }

    pub fn fold(&self, task: &ScanTask, totals: &mut Totals, usage: &mut Usage, watcher: MemoryWatcher) -> Result<()> {
        let segment = task.segment.open();
        self.visit(&segment, task, usage, |label, matches, view| {
            self.fold_matches(&segment, label, matches, view, totals)?;
            watcher(std::mem::take(&mut totals.new_bytes))
        })
    }

    fn fold_matches(
        &self,
        segment: &OpenSegment,
        label: u32,
        matches: Matches,
        view: Option<&CellView>,
        totals: &mut Totals,
    ) -> Result<()> {
        let Matches { mut rows, cells, .. } = matches;
        let view = view.filter(|_| !cells.is_empty());
        let read = rows.len();
        // The view's groups join the rows as one representative each, to be grouped like them.
        let mut places = vec![UNSEEN; view.map_or(0, |view| view.representatives.len())];
        if let Some(view) = view {
            let bounds = &self.filter.times;
            let times = segment.is_cut_by(&self.filter).then(|| segment.times_of(&view.representatives)).transpose()?;
            for group in cells.iter().flat_map(|entries| &view.groups[entries.start as usize..entries.end as usize]) {
                let place = &mut places[*group as usize];
                let row = view.representatives[*group as usize];
                if *place == UNSEEN && times.as_ref().is_some_and(|times| !bounds.contains(&times[*group as usize])) {
                    *place = EXCLUDED;
                } else if *place == UNSEEN {
                    *place = rows.len() as u32;
                    rows.push(row);
                }
            }
        }
        if rows.is_empty() {
            return Ok(());
        }

        let keys = &self.aggregation.keys;
        let mut grouping = group(segment, &rows, keys, self.columns)?;
        grouping.groups[read..].iter().for_each(|group| grouping.sizes[*group as usize] -= 1);
        let group_of: Vec<_> = places.iter().map(|place| grouping.groups.get(*place as usize).copied()).collect();
        let positions = totals.positions(label, &grouping.keys(segment, keys, self.columns)?)?;
        let grouped = GroupedRows { rows: &rows[..read], groups: &grouping.groups[..read], sizes: &grouping.sizes };
        for (index, measure) in self.aggregation.measures.iter().enumerate() {
            let mut states = StateColumn::of(*measure, segment, self.columns, &grouped)?;
            if let Some(view) = view
                && let Some(kept) = view.states(*measure)
            {
                states.absorb(kept, &cells, |entry| Some(group_of[view.groups[entry] as usize]? as usize));
                states.recount(*measure, segment);
            }
            states.drain(segment, |(group, state)| totals.add(positions[group], index, state))?;
        }
        Ok(())
    }
}
