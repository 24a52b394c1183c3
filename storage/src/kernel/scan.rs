//! Aggregates one segment, from its cheapest view where that has cells and from rows elsewhere.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::Usage;
use super::totals::{StandIns, Totals, ViewCells};
use crate::aggregate::{Aggregation, Columns, GroupKey, Measure, MemoryWatcher, Zone};
use crate::segment::{Matches, SearchOptions, SegmentView};
use crate::view::{CellView, ViewDefinition};
use crate::{Filter, OpenSegment, Result, Segment, Stream};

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

impl ScanTask<'_> {
    /// About how much work it is.
    pub fn weight(&self) -> usize {
        self.segment.rows().min(self.rows.end as usize).saturating_sub(self.rows.start as usize)
    }
}

pub(super) struct Scan<'a> {
    aggregation: &'a Aggregation,
    filter: Filter,
    columns: Columns<'a>,
    /// The positions of the columns that are read.
    read: Vec<usize>,
    stand_ins: StandIns,
    wanted: Option<ViewDefinition>,
}

impl<'a> Scan<'a> {
    pub fn new(aggregation: &'a Aggregation, stream: &'a Stream, segments: &[Arc<Segment>]) -> Result<Self> {
        let columns = aggregation.columns(&stream.definition);
        let largest = segments.iter().max_by_key(|segment| segment.rows());
        let latest = segments.iter().map(|segment| *segment.span().end()).max().filter(|_| aggregation.use_views);
        let mut filter = aggregation.filter.clone();
        let rows = segments.iter().map(|segment| segment.rows());
        if rows.clone().sum::<usize>() >= REFINED_ROWS && !filter.has_words() {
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
            stand_ins: StandIns::new(aggregation, columns)?,
            wanted: latest
                .zip(largest)
                .and_then(|(latest, largest)| ViewDefinition::wanted_by(aggregation, latest, largest)),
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
                None if shares > 1
                    && !has_cells
                    && rows > 2 * TASK_ROWS
                    && segment.is_in_memory()
                    && self.is_wide(segment) =>
                {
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

    /// Whether a search looks at [`TASK_ROWS`] of a segment's rows, or more.
    fn is_wide(&self, segment: &Arc<Segment>) -> bool {
        !self.filter.has_words() && segment.open().effort(&self.filter).is_ok_and(|rows| rows >= TASK_ROWS)
    }

    pub fn totals<'b>(&'b self, watcher: MemoryWatcher<'b>) -> Result<Totals<'b>> {
        Totals::new(self.aggregation, self.columns, &self.stand_ins, watcher)
    }

    /// Calls `take` with each zone's label and matches.
    pub fn visit(
        &self,
        segment: &OpenSegment,
        task: &ScanTask,
        usage: &mut Usage,
        counted_depth: Option<u32>,
        mut take: impl FnMut(u32, Matches, Option<&CellView>) -> Result<()>,
    ) -> Result<()> {
        let view = &task.view;
        let wanted = self.wanted.as_ref().filter(|_| !segment.is_small());
        let missed = wanted.filter(|_| view.is_none()).and_then(|wanted| wanted.fitted_to(self.aggregation, segment));
        let missed = missed.map(Arc::new);
        let cell_rows = wanted.map_or(usize::MAX, ViewDefinition::cell_rows);
        let searched = view.clone().map(|view| view as Arc<dyn SegmentView>);
        let options = SearchOptions { view: searched.as_ref(), cell_rows, columns: &self.read, counted_depth };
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

    /// The depth of the quadtree's cells, if all that is asked is how many rows each has.
    fn counted_depth(&self) -> Option<u32> {
        let Aggregation { keys, measures, zones, .. } = self.aggregation;
        let [GroupKey::Column(key)] = keys[..] else { return None };
        let only_counts = zones.is_none() && measures.iter().all(|measure| *measure == Measure::Rows);
        self.columns.expression(key).filter(|_| only_counts)?.cell_depth()
    }

    pub fn fold(&self, task: &ScanTask, totals: &mut Totals, usage: &mut Usage) -> Result<()> {
        let segment = task.segment.open();
        self.visit(&segment, task, usage, self.counted_depth(), |label, Matches { rows, cells, counted, .. }, view| {
            totals.add_counted(&segment, &counted)?;
            let viewed = view.filter(|_| !cells.is_empty()).map(|view| self.view_cells(&segment, view, &cells));
            totals.add(&segment, label, &rows, viewed.transpose()?)
        })
    }

    /// Finds the groups in some cells of a view whose representatives match the filter.
    fn view_cells<'b>(
        &self,
        segment: &OpenSegment,
        view: &'b CellView,
        cells: &'b [Range<u32>],
    ) -> Result<ViewCells<'b>> {
        let mut is_present = vec![false; view.representatives.len()];
        let mut groups = Vec::new();
        for group in cells.iter().flat_map(|entries| &view.groups[entries.start as usize..entries.end as usize]) {
            if !std::mem::replace(&mut is_present[*group as usize], true) {
                groups.push(*group);
            }
        }
        let representative = |group: &u32| view.representatives[*group as usize];
        let mut rows = Vec::from_iter(groups.iter().map(representative));
        segment.keep_in_times(&mut rows, &self.filter)?;
        segment.keep_meeting(&mut rows, self.filter.row_conditions())?;
        let mut kept = rows.into_iter().peekable();
        groups.retain(|group| kept.next_if_eq(&representative(group)).is_some());
        Ok(ViewCells { view, cells, groups })
    }
}
