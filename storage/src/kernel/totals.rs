//! The groups and states of one share of an aggregation's work, and the merging of shares.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::take;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::aggregate::{
    Aggregation, Columns, GroupedRows, Grouper, Groups, Ids, Measure, MemoryWatcher, PartialState, StateColumn, UNSEEN,
    ValueNumbering,
};
use crate::rank::has_ranks;
use crate::view::CellView;
use crate::{BATCH_ROWS, OpenSegment, Result, RowBatch, StreamDefinition};

/// For each measure of distinct values that have no ranks, numbers that stand in for those in all shares.
pub(super) struct StandIns(Vec<Option<Mutex<ValueNumbering>>>);

impl StandIns {
    pub fn new(aggregation: &Aggregation, columns: Columns) -> Result<Self> {
        let numbering = |measure: &Measure| match *measure {
            Measure::DistinctValues(column) if !has_ranks(columns.data_type(column)) => {
                Ok(Some(Mutex::new(ValueNumbering::new(columns.data_type(column))?)))
            }
            _ => Ok(None),
        };
        aggregation.measures.iter().map(numbering).collect::<Result<_>>().map(Self)
    }
}

/// Some cells of a view, and the groups in them that match.
pub(super) struct ViewCells<'a> {
    pub view: &'a CellView,
    pub cells: &'a [Range<u32>],
    pub groups: Vec<u32>,
}

pub(super) struct Totals<'a> {
    aggregation: &'a Aggregation,
    columns: Columns<'a>,
    stand_ins: &'a StandIns,
    watcher: MemoryWatcher<'a>,
    grouper: Grouper<'a>,
    states: Vec<StateColumn>,
    /// For each measure that counts terms, each group's state. Their ids differ from segment to segment.
    terms: Vec<Vec<PartialState>>,
    /// The memory that the watcher knows of, and the rows that have been added since.
    reported_bytes: usize,
    unreported_rows: usize,
}

impl<'a> Totals<'a> {
    pub fn new(
        aggregation: &'a Aggregation,
        columns: Columns<'a>,
        stand_ins: &'a StandIns,
        watcher: MemoryWatcher<'a>,
    ) -> Result<Self> {
        Ok(Self {
            grouper: Grouper::new(&aggregation.keys, columns, aggregation.zones.is_some())?,
            states: aggregation.measures.iter().map(|measure| StateColumn::new(*measure, columns)).collect(),
            terms: vec![Vec::new(); aggregation.measures.len()],
            reported_bytes: 0,
            unreported_rows: 0,
            aggregation,
            columns,
            stand_ins,
            watcher,
        })
    }

    fn groups_of(&mut self, label: u32, batch: &RowBatch) -> Result<Ids> {
        let groups = self.grouper.groups_of(label, batch)?;
        self.states.iter_mut().for_each(|states| states.resize(self.grouper.count()));
        Ok(groups)
    }

    /// Adds some rows of a segment, and some cells of its view.
    pub fn add(&mut self, segment: &OpenSegment, label: u32, rows: &[u32], viewed: Option<ViewCells>) -> Result<()> {
        let measures = &self.aggregation.measures;
        let has_terms = measures.iter().any(|measure| measure.counts_terms());
        let mut row_groups = Vec::new();
        for rows in rows.chunks(BATCH_ROWS) {
            let batch = RowBatch::new(segment, rows);
            let groups = self.groups_of(label, &batch)?;
            for ((measure, states), stand_ins) in measures.iter().zip(&mut self.states).zip(&self.stand_ins.0) {
                match (stand_ins, measure.column()) {
                    (Some(stand_ins), Some(column)) => {
                        let numbers = match coded_stand_ins(column, &batch, stand_ins, self.watcher)? {
                            Some(numbers) => numbers,
                            None => stand_ins_for(&self.columns.read(column, &batch)?, stand_ins, self.watcher)?,
                        };
                        states.fold_values(*measure, &numbers, &groups)?;
                    }
                    _ if measure.counts_terms() => {}
                    _ => states.fold_rows(*measure, self.columns, &batch, &groups)?,
                }
            }
            if has_terms {
                row_groups.extend(groups.into_vec());
            }
            self.report(rows.len())?;
        }
        // Each group of the view is grouped as its representative row is.
        let mut view_groups = Vec::new();
        let viewed = viewed.filter(|viewed| !viewed.groups.is_empty());
        if let Some(ViewCells { view, cells, groups }) = &viewed {
            let rows = Vec::from_iter(groups.iter().map(|group| view.representatives[*group as usize]));
            let ids = self.groups_of(label, &RowBatch::new(segment, &rows))?.into_vec();
            view_groups = vec![UNSEEN; view.representatives.len()];
            groups.iter().zip(ids).for_each(|(group, id)| view_groups[*group as usize] = id);
            for (measure, states) in
                measures.iter().zip(&mut self.states).filter(|(measure, _)| !measure.counts_terms())
            {
                absorb(states, *measure, view, cells, &view_groups);
            }
            self.report(rows.len())?;
        }
        if has_terms {
            self.add_terms(segment, rows, row_groups, viewed.as_ref(), view_groups)?;
        }
        Ok(())
    }

    /// Adds nodes of a segment's quadtree, each as one of its rows and a count. The measures are all counts of rows.
    pub fn add_counted(&mut self, segment: &OpenSegment, nodes: &[(u32, u32)]) -> Result<()> {
        for nodes in nodes.chunks(BATCH_ROWS) {
            let (rows, counts): (Vec<u32>, Vec<u64>) =
                nodes.iter().map(|(row, count)| (*row, u64::from(*count))).unzip();
            let groups = self.groups_of(0, &RowBatch::new(segment, &rows))?.into_vec();
            self.states.iter_mut().for_each(|states| states.take_in(StateColumn::Count(counts.clone()), &groups));
            self.report(rows.len())?;
        }
        Ok(())
    }

    /// Counts terms by the segment's ids, for just the groups that are present.
    fn add_terms(
        &mut self,
        segment: &OpenSegment,
        rows: &[u32],
        mut row_groups: Vec<u32>,
        viewed: Option<&ViewCells>,
        mut view_groups: Vec<u32>,
    ) -> Result<()> {
        let mut present = Vec::new();
        let mut places = HashMap::default();
        for group in row_groups.iter_mut().chain(&mut view_groups).filter(|group| **group != UNSEEN) {
            *group = *places.entry(*group).or_insert_with(|| {
                present.push(*group as usize);
                present.len() as u32 - 1
            });
        }
        let mut sizes = vec![0; present.len()];
        row_groups.iter().for_each(|group| sizes[*group as usize] += 1);
        let grouped = GroupedRows { rows, groups: &row_groups, sizes: &sizes };
        let mut bytes = 0;
        let measures = self.aggregation.measures.iter().copied().zip(&mut self.terms);
        for (measure, totals) in measures.filter(|(measure, _)| measure.counts_terms()) {
            let mut states = StateColumn::of(measure, segment, self.columns.stored, &grouped)?;
            if let Some(ViewCells { view, cells, .. }) = viewed {
                absorb(&mut states, measure, view, cells, &view_groups);
                states.recount(measure, segment);
            }
            totals.resize(self.grouper.count(), PartialState::empty(measure, self.columns));
            for (group, state) in present.iter().zip(states.into_partials(segment.dictionary()?)) {
                let before = totals[*group].bytes();
                totals[*group].merge(state);
                bytes += totals[*group].bytes().saturating_sub(before);
            }
        }
        (self.watcher)(bytes)
    }

    /// Tells the watcher of new memory. Adding that up takes a look at each group, so it waits for about as many rows.
    fn report(&mut self, new_rows: usize) -> Result<()> {
        self.unreported_rows += new_rows;
        let mut grown = 0;
        if self.unreported_rows >= self.grouper.count() {
            // Each group's states are copied once more at the end.
            let copies = self.grouper.count() * size_of::<PartialState>() * (self.states.len() + 1);
            let bytes = self.grouper.bytes() + self.states.iter().map(StateColumn::bytes).sum::<usize>() + copies;
            grown = bytes.saturating_sub(self.reported_bytes);
            self.reported_bytes += grown;
            self.unreported_rows = 0;
        }
        (self.watcher)(grown)
    }

    /// Adds the groups of a later share.
    pub fn take_in(&mut self, other: Self) -> Result<()> {
        let (labels, keys) = other.grouper.finish()?;
        if labels.is_empty() {
            return Ok(());
        }
        let groups = self.grouper.groups_of_values(&labels, &keys)?;
        for (states, more) in self.states.iter_mut().zip(other.states) {
            states.resize(self.grouper.count());
            states.take_in(more, &groups);
        }
        for ((measure, totals), more) in self.aggregation.measures.iter().zip(&mut self.terms).zip(other.terms) {
            if measure.counts_terms() {
                totals.resize(self.grouper.count(), PartialState::empty(*measure, self.columns));
                groups.iter().zip(more).for_each(|(group, state)| totals[*group as usize].merge(state));
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Groups> {
        let measures = &self.aggregation.measures;
        let mut states = Vec::from_iter((0..self.grouper.count()).map(|_| Vec::with_capacity(measures.len())));
        for ((measure, column), terms) in measures.iter().zip(self.states).zip(self.terms) {
            let partials = if measure.counts_terms() { terms } else { column.into_partials(None) };
            states.iter_mut().zip(partials).for_each(|(group, state)| group.push(state));
        }
        let (labels, keys) = self.grouper.finish()?;
        Ok(Groups { labels, keys, states })
    }
}

fn absorb(states: &mut StateColumn, measure: Measure, view: &CellView, cells: &[Range<u32>], groups: &[u32]) {
    if let Some(kept) = view.states(measure) {
        let group_of = |entry: usize| Some(groups[view.groups[entry] as usize]).filter(|group| *group != UNSEEN);
        states.absorb(kept, cells, |entry| Some(group_of(entry)? as usize));
    }
}

fn stand_ins_for(values: &ArrayRef, numbering: &Mutex<ValueNumbering>, watcher: MemoryWatcher) -> Result<ArrayRef> {
    let mut numbering = numbering.lock();
    let before = numbering.bytes();
    let numbers = numbering.number(values)?.into_iter().map(i64::from);
    watcher(numbering.bytes() - before)?;
    Ok(Arc::new(Int64Array::new(numbers.collect(), values.logical_nulls())))
}

/// The same for a column of repetitive text, each of whose values is numbered once.
fn coded_stand_ins(
    column: usize,
    batch: &RowBatch,
    numbering: &Mutex<ValueNumbering>,
    watcher: MemoryWatcher,
) -> Result<Option<ArrayRef>> {
    let RowBatch { segment, rows, .. } = *batch;
    let Some(texts) = segment.distinct_texts(column)?.filter(|texts| texts.len() < rows.len()) else { return Ok(None) };
    let (codes, _) = segment.codes_of(column, rows)?.unwrap_or_default();
    let nulls = BooleanBuffer::collect_bool(codes.len(), |row| (codes[row] as usize) < texts.len());
    let codes = UInt32Array::new(codes.into(), Some(nulls.into()));
    Ok(Some(take(&stand_ins_for(texts, numbering, watcher)?, &codes, None)?))
}

/// Merges the groups of several nodes, in their order.
pub(super) fn merge(mut parts: Vec<Groups>, aggregation: &Aggregation, stream: &StreamDefinition) -> Result<Groups> {
    parts.retain(|part| !part.states.is_empty());
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    let mut grouper = Grouper::new(&aggregation.keys, aggregation.columns(stream), aggregation.zones.is_some())?;
    let mut totals: Vec<Vec<PartialState>> = Vec::new();
    for Groups { labels, keys, states } in parts {
        // Groups are numbered in the order of their first appearance.
        for (group, states) in grouper.groups_of_values(&labels, &keys)?.into_iter().zip(states) {
            match totals.get_mut(group as usize) {
                Some(totals) => totals.iter_mut().zip(states).for_each(|(total, state)| total.merge(state)),
                None => totals.push(states),
            }
        }
    }
    let (labels, keys) = grouper.finish()?;
    Ok(Groups { labels, keys, states: totals })
}
