//! One view of one segment: for each large quadtree node, an entry for each group that is in it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ViewDefinition;
use super::sparse::Sparse;
use crate::aggregate::{Columns, GroupKey, GroupedRows, Grouper, Measure, StateColumn, TimeBucketing};
use crate::segment::{Node, SegmentView, prefetch};
use crate::{BATCH_ROWS, Column, Micros, OpenSegment, Result, RowBatch, Segment};

/// A node gets entries only if each stands for this many rows, on average.
const ROWS_PER_ENTRY: usize = 6;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CellView {
    pub definition: Arc<ViewDefinition>,
    /// A row of each group. Its values are the group's keys, for this grouping and any coarser one.
    pub representatives: Vec<u32>,
    /// The group of each entry.
    pub groups: Vec<u32>,
    /// For each measure, the state of each entry.
    states: Vec<StateColumn>,
    entries: Sparse<Range<u32>>,
    /// The rows near a time bound, which are in no entry.
    pub listed: Vec<u32>,
    bytes: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Grain(Micros);

impl TimeBucketing for Grain {
    fn bucket(&self, time: Micros) -> (i64, Micros) {
        let start = time - time.rem_euclid(self.0);
        (start, start + self.0)
    }
}

impl CellView {
    pub fn build(definition: Arc<ViewDefinition>, segment: &OpenSegment, columns: &[Column]) -> Result<Self> {
        let mut rows = match segment.postings(definition.keyword.as_slice())?.map(|mut postings| postings.pop()) {
            Some(Some(postings)) => postings,
            Some(None) => (0..segment.rows() as u32).collect(),
            None => Vec::new(),
        };
        segment.keep_live(&mut rows);
        let mut listed = Vec::new();
        if !definition.trim.is_whole() {
            let kept = definition.trim.kept();
            let summed = definition.trim.summed();
            let mut times = segment.times_of(&rows)?.into_iter();
            rows.retain(|row| {
                let time = times.next().filter(|time| kept.contains(time));
                listed.extend(time.filter(|time| !summed.contains(time)).map(|_| *row));
                time.is_some_and(|time| summed.contains(&time))
            });
        }
        let grain = definition.grain.map(|grain| GroupKey::Time(Arc::new(Grain(grain))));
        let keys: Vec<_> = definition.columns.iter().copied().map(GroupKey::Column).chain(grain).collect();
        let mut grouper = Grouper::new(&keys, Columns::stored(columns), false)?;
        let mut groups = Vec::with_capacity(rows.len());
        for rows in rows.chunks(BATCH_ROWS) {
            groups.extend(grouper.groups_of(0, &RowBatch::new(segment, rows))?.into_vec());
        }
        let mut first_rows = vec![0; grouper.count()];
        groups.iter().zip(&rows).rev().for_each(|(group, row)| first_rows[*group as usize] = *row);
        let mut builder = ViewBuilder {
            definition: &definition,
            segment,
            nodes: &segment.quadtree()?.nodes,
            columns,
            rows: &rows,
            groups: &groups,
            entry_of: vec![u32::MAX; first_rows.len()],
            states: Vec::new(),
            entry_groups: Vec::new(),
            entries: Vec::new(),
        };
        builder.states = builder.fold(&GroupedRows { rows: &[], groups: &[], sizes: &[] })?;
        if !builder.nodes.is_empty() && first_rows.len() * ROWS_PER_ENTRY <= rows.len() {
            builder.add(0, 0..rows.len(), &mut ChildEntries::default())?;
        }
        let ViewBuilder { mut states, mut entry_groups, entries, .. } = builder;
        let (representatives, listed) =
            if entries.is_empty() { Default::default() } else { (first_rows, listed.to_vec()) };
        states.iter_mut().for_each(StateColumn::shrink);
        entry_groups.shrink_to_fit();
        let entries = Sparse::new(entries);
        let bytes = size_of::<Self>()
            + 4 * (representatives.len() + entry_groups.len() + listed.len())
            + entries.bytes()
            + states.iter().map(StateColumn::bytes).sum::<usize>();
        Ok(Self { definition, representatives, groups: entry_groups, states, entries, listed, bytes })
    }

    /// The views that a segment has.
    pub fn all_of(segment: &Segment) -> Vec<Arc<Self>> {
        let views = segment.views().read();
        views.iter().filter_map(|view| (view.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()).collect()
    }

    /// Drops a segment's views but for those with some definitions.
    pub fn keep_only(segment: &Segment, definitions: &[Arc<ViewDefinition>]) {
        let is_kept =
            |view: &dyn Any| view.downcast_ref::<Self>().is_some_and(|view| definitions.contains(&view.definition));
        segment.views().write().retain(|view| is_kept(view.as_ref()));
    }

    pub fn states(&self, measure: Measure) -> Option<&StateColumn> {
        Some(&self.states[self.definition.measures.iter().position(|kept| *kept == measure)?])
    }
}

impl SegmentView for CellView {
    fn entries_of(&self, node: usize) -> Option<Range<u32>> {
        let entries = self.entries.get(node)?;
        let positions = entries.start as usize..entries.end as usize;
        prefetch(&self.groups[positions.clone()]);
        self.states.iter().for_each(|states| states.fetch(positions.clone()));
        Some(entries.clone())
    }

    fn listed_rows(&self) -> &[u32] {
        &self.listed
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

/// What a node's descendants hold: entries where they have any, and rows elsewhere.
#[derive(Default)]
struct ChildEntries {
    entries: Vec<Range<u32>>,
    /// Positions among the view's rows.
    rows: Vec<Range<usize>>,
}

/// Builds from the leaves up, so that a row is read once and a node merges its children's entries.
struct ViewBuilder<'a> {
    definition: &'a ViewDefinition,
    segment: &'a OpenSegment,
    columns: &'a [Column],
    nodes: &'a [Node],
    /// The rows that the view is of, and the group of each.
    rows: &'a [u32],
    groups: &'a [u32],
    /// Each group's place among those of the node at hand.
    entry_of: Vec<u32>,
    states: Vec<StateColumn>,
    entry_groups: Vec<u32>,
    entries: Vec<(usize, Range<u32>)>,
}

impl ViewBuilder<'_> {
    fn fold(&self, rows: &GroupedRows) -> Result<Vec<StateColumn>> {
        self.definition
            .measures
            .iter()
            .map(|measure| StateColumn::of(*measure, self.segment, self.columns, rows))
            .collect()
    }

    /// Gives a node and its descendants their entries. The node's rows lie within the positions `among`.
    fn add(&mut self, node: usize, among: Range<usize>, parent: &mut ChildEntries) -> Result<()> {
        let bounds = self.nodes[node].rows();
        let candidates = &self.rows[among.clone()];
        let position = |bound: u32| match self.rows.len() == self.segment.rows() {
            true => bound as usize,
            false => among.start + candidates.partition_point(|row| *row < bound),
        };
        let own = position(bounds.start)..position(bounds.end);
        let mut children = ChildEntries::default();
        if own.len() < self.definition.cell_rows() {
            parent.rows.push(own);
            return Ok(());
        }
        children.rows.extend(self.nodes[node].children().is_empty().then(|| own.clone()));
        self.nodes[node].children().try_for_each(|child| self.add(child, own.clone(), &mut children))?;
        match self.merge(&children, own.len())? {
            Some(entries) => {
                self.entries.push((node, entries.clone()));
                parent.entries.push(entries);
            }
            None => {
                parent.entries.extend(children.entries);
                parent.rows.extend(children.rows);
            }
        }
        Ok(())
    }

    /// Makes the entries of a node of `count` rows, unless they would be too many.
    fn merge(&mut self, children: &ChildEntries, count: usize) -> Result<Option<Range<u32>>> {
        let mut present = Vec::new();
        let mut renumber = |group: &u32| {
            let entry = &mut self.entry_of[*group as usize];
            if *entry == u32::MAX {
                *entry = present.len() as u32;
                present.push(*group);
            }
            *entry
        };
        let mut rows = Vec::new();
        let mut groups = Vec::new();
        for positions in &children.rows {
            rows.extend_from_slice(&self.rows[positions.clone()]);
            groups.extend(self.groups[positions.clone()].iter().map(&mut renumber));
        }
        children.entries.iter().cloned().flatten().for_each(|entry| _ = renumber(&self.entry_groups[entry as usize]));
        let mut folded = Vec::new();
        if present.len() * ROWS_PER_ENTRY <= count {
            let mut sizes = vec![0; present.len()];
            groups.iter().for_each(|group| sizes[*group as usize] += 1);
            folded = self.fold(&GroupedRows { rows: &rows, groups: &groups, sizes: &sizes })?;
            for ((states, all), measure) in folded.iter_mut().zip(&self.states).zip(&self.definition.measures) {
                states.absorb(all, &children.entries, |entry| {
                    Some(self.entry_of[self.entry_groups[entry] as usize] as usize)
                });
                states.recount(*measure, self.segment);
            }
        }
        present.iter().for_each(|group| self.entry_of[*group as usize] = u32::MAX);
        if folded.is_empty() || folded.iter().any(|states| states.entries() > count) {
            return Ok(None);
        }
        self.states.iter_mut().zip(folded).for_each(|(all, more)| all.append(more));
        let start = self.entry_groups.len() as u32;
        self.entry_groups.extend(present);
        Ok(Some(start..self.entry_groups.len() as u32))
    }
}
