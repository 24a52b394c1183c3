//! Finds a segment's rows that match a filter.
//!
//! A walk down the quadtree collects the nodes inside the regions and the leaves on their borders, and the shortest
//! list that the postings or a key index give narrows both. Only what is left is tested row by row, and only against
//! the conditions that could still fail.

use std::ops::Range;
use std::sync::Arc;

use super::meta::{Layout, PartId};
use super::nodes::Nodes;
use super::prefetcher::{Prefetcher, prefetch};
use super::quadtree::{LEAF_ROWS, Node};
use super::{Condition, Filter, OpenSegment, Part, SegmentView};
use crate::Result;
use crate::space::{Overlap, Rect, Region, cell_at};

/// With this few postings, testing the rows is cheaper than descending further.
const FEW_POSTINGS: usize = 16;

/// What matches a filter: some rows, and the cells that a view has summed up.
#[derive(Debug, Clone, Default)]
pub(crate) struct Matches {
    pub rows: Vec<u32>,
    /// The view's entries for each of the cells.
    pub cells: Vec<Range<u32>>,
    /// For each node that was counted whole: one of its rows, and how many match.
    pub counted: Vec<(u32, u32)>,
    /// How many cells lie inside the regions.
    pub inside_cells: usize,
    /// The rows of the matching cells that are large enough for a view.
    pub viewable_rows: usize,
    /// How many rows were tested against a region.
    pub border_rows: usize,
}

/// How the caller will use the matches, which decides what a search prefetches and takes from a view.
pub(crate) struct SearchOptions<'a> {
    /// A view to answer from, which must fit the filter's terms and times.
    pub view: Option<&'a Arc<dyn SegmentView>>,
    /// The fewest rows of a cell that has a view, or could have one.
    pub cell_rows: usize,
    /// The columns that will be read of the rows.
    pub columns: &'a [usize],
    /// Set if the caller only counts the rows in each cell at this depth.
    pub counted_depth: Option<u32>,
}

struct QuadtreeWalk<'a> {
    nodes: Nodes<'a>,
    regions: &'a [&'a Region],
    /// The conditions on the location alone, and the bounds that others put on it.
    spatial: &'a [&'a Condition],
    bounds: Option<Rect>,
    view: Option<&'a dyn SegmentView>,
    cell_rows: usize,
    counted_depth: Option<u32>,
    /// `columns` are prefetched for every row that may match, and `points` also for the rows on a border.
    columns: Prefetcher,
    points: Prefetcher,
    /// The rows in one range of the filter's cells, and the part of them that the search is limited to.
    in_cells: Range<u32>,
    within: Range<u32>,
    matches: Matches,
    border: Vec<u32>,
}

/// A node that is still to be visited, with its position and the postings of its parent.
type Pending<'a> = (usize, &'a Node, Option<&'a [u32]>);

impl<'a> QuadtreeWalk<'a> {
    /// Goes a level at a time, so that the next level's nodes arrive in the cache meanwhile.
    fn run(&mut self, postings: Option<&'a [u32]>) -> Result<()> {
        let mut pending = Vec::from_iter(self.nodes.root()?.map(|root| (0, root, postings)));
        let mut level = Vec::new();
        while !pending.is_empty() {
            std::mem::swap(&mut pending, &mut level);
            for next in level.drain(..) {
                self.visit(next, &mut pending)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn descend(&self, (position, node, postings): Pending<'a>, pending: &mut Vec<Pending<'a>>) -> Result<()> {
        let children = self.nodes.children(position, node)?;
        prefetch(children);
        pending.extend(node.children().zip(children).map(|(position, child)| (position, child, postings)));
        Ok(())
    }

    fn is_cut_by_cells(&self, node: &Node) -> bool {
        node.rows().start < self.in_cells.start || node.rows().end > self.in_cells.end
    }

    #[inline]
    fn visit(&mut self, (position, node, postings): Pending<'a>, pending: &mut Vec<Pending<'a>>) -> Result<()> {
        let start = node.rows().start.max(self.within.start);
        let rows = start..node.rows().end.min(self.within.end).max(start);
        let postings = postings.map(|postings| postings_in(postings, &rows));
        let count = postings.map_or(rows.len(), <[u32]>::len);
        if count == 0 {
            return Ok(());
        }
        let bounds = node.bounds();
        let overlap = self.bounds.map_or(Overlap::Inside, |rect| rect.overlap(&bounds));
        let overlap = self.regions.iter().fold(overlap, |least, region| least.min(region.overlap(&bounds)));
        let list = match self.spatial.iter().fold(overlap, |least, condition| least.min(condition.overlap(&bounds))) {
            Overlap::Outside => return Ok(()),
            Overlap::Border if node.children().is_empty() || postings.is_some() && count <= FEW_POSTINGS => {
                self.points.fetch(&rows, postings);
                &mut self.border
            }
            Overlap::Border => return self.descend((position, node, postings), pending),
            Overlap::Inside if let Some(depth) = self.counted_depth => {
                if cell_at(bounds.west, bounds.south, depth) == cell_at(bounds.east, bounds.north, depth) {
                    self.matches.inside_cells += 1;
                    self.matches.counted.push((postings.map_or(start, |postings| postings[0]), count as u32));
                    return Ok(());
                } else if !node.children().is_empty() {
                    return self.descend((position, node, postings), pending);
                }
                &mut self.matches.rows
            }
            // Descendants that lie wholly in the filter's cells may have view entries, or may be worth a view.
            Overlap::Inside if self.is_cut_by_cells(node) && count >= self.cell_rows && !node.children().is_empty() => {
                return self.descend((position, node, postings), pending);
            }
            Overlap::Inside => {
                let is_viewable = count >= self.cell_rows && !self.is_cut_by_cells(node);
                self.matches.inside_cells += 1;
                self.matches.viewable_rows += if is_viewable { count } else { 0 };
                if let Some(view) = self.view.filter(|_| is_viewable && rows == node.rows())
                    && let Some(entries) = view.entries_of(position)
                {
                    self.matches.cells.push(entries);
                    self.matches.rows.extend_from_slice(postings_in(view.listed_rows(), &rows));
                    return Ok(());
                }
                &mut self.matches.rows
            }
        };
        self.columns.fetch(&rows, postings);
        extend(list, rows, postings);
        Ok(())
    }
}

/// The postings in a range of rows.
fn postings_in<'a>(postings: &'a [u32], rows: &Range<u32>) -> &'a [u32] {
    let later = &postings[postings.partition_point(|row| *row < rows.start)..];
    &later[..later.partition_point(|row| *row < rows.end)]
}

#[inline]
fn extend(list: &mut Vec<u32>, rows: Range<u32>, postings: Option<&[u32]>) {
    match postings {
        Some(postings) => list.extend_from_slice(postings),
        // A leaf is written at its full size and then cut, which takes no branch on its length.
        None if rows.len() <= LEAF_ROWS => {
            let length = list.len() + rows.len();
            list.extend(std::array::from_fn::<_, LEAF_ROWS, _>(|offset| rows.start + offset as u32));
            list.truncate(length);
        }
        None => list.extend(rows),
    }
}

impl OpenSegment {
    /// The matching rows.
    pub fn select(&self, filter: &Filter) -> Result<Vec<u32>> {
        self.select_among(filter, 0..u32::MAX)
    }

    /// The matching rows in a range.
    pub fn select_among(&self, filter: &Filter, among: Range<u32>) -> Result<Vec<u32>> {
        Ok(self
            .find(
                filter,
                among,
                None,
                &SearchOptions { view: None, cell_rows: usize::MAX, columns: &[], counted_depth: None },
            )?
            .rows)
    }

    /// What matches a filter among some rows, and lies in `zone` too.
    pub(crate) fn find(
        &self,
        filter: &Filter,
        among: Range<u32>,
        zone: Option<&Region>,
        options: &SearchOptions,
    ) -> Result<Matches> {
        if !filter.may_match(self) {
            return Ok(Matches::default());
        }
        let Some(postings) = self.postings(&filter.terms)? else {
            return Ok(Matches::default());
        };
        let regions: Vec<&Region> = filter.regions.iter().map(Arc::as_ref).chain(zone).collect();
        let spatial = Vec::from_iter(filter.conditions.iter().filter(|condition| condition.is_spatial()));
        // A view counts on getting all of a cell's rows.
        let mut candidates = None;
        if options.cell_rows == usize::MAX {
            if among.start == 0 && zone.is_none() {
                self.want_indexes(filter)?;
            }
            candidates = self.candidates(filter)?;
        }
        let candidates = candidates.filter(|rows| postings.first().is_none_or(|rarest| rows.len() < rarest.len()));
        let rarest = candidates.as_ref().or(postings.first()).map(Vec::as_slice);
        if rarest.is_some_and(<[u32]>::is_empty) {
            return Ok(Matches::default());
        }
        let capacity = rarest.map_or(self.rows(), <[u32]>::len).min(4096);
        let meta = self.meta();
        let columns = options.columns.iter().filter_map(|column| match meta.columns.get(*column)? {
            Layout::Numbers { values: part, .. } | Layout::Coded { codes: part, .. } => Some(*part),
            Layout::Nulls(_) | Layout::Plain(_) => None,
        });
        let tests_rows = self.deleted.is_some()
            || self.is_cut_by(filter)
            || postings.len() + usize::from(candidates.is_some()) > 1
            || filter.row_conditions().next().is_some()
            || !filter.expressions.is_empty();
        let mut walk = QuadtreeWalk {
            counted_depth: options.counted_depth.filter(|_| !tests_rows),
            nodes: self.nodes()?,
            regions: &regions,
            spatial: &spatial,
            bounds: self.coordinate_bounds(filter),
            view: options.view.map(Arc::as_ref),
            cell_rows: options.cell_rows,
            columns: self.prefetcher(columns.chain(self.is_cut_by(filter).then_some(meta.times))),
            points: self.prefetcher(meta.coordinates.into_iter()),
            in_cells: 0..0,
            within: 0..0,
            matches: Matches { rows: Vec::with_capacity(capacity), ..Matches::default() },
            border: Vec::with_capacity(capacity),
        };
        let mut unindexed = Vec::new();
        for rows in self.rows_in(&filter.cells)?.into_iter().filter(|rows| !rows.is_empty()) {
            walk.within = rows.start.max(among.start)..rows.end.min(among.end);
            walk.in_cells = rows;
            walk.run(rarest)?;
            let rows = walk.within.start.max(meta.points as u32)..walk.within.end;
            if !rows.is_empty() && (regions.is_empty() || self.has_unindexed_locations()?) {
                extend(&mut unindexed, rows.clone(), rarest.map(|postings| postings_in(postings, &rows)));
            }
        }
        let QuadtreeWalk { mut matches, mut border, .. } = walk;
        for rows in [&mut matches.rows, &mut border, &mut unindexed].into_iter().filter(|rows| !rows.is_empty()) {
            self.keep_live(rows);
            self.keep_in_times(rows, filter)?;
            for others in postings.iter().skip(usize::from(candidates.is_none())) {
                rows.retain(|row| others.binary_search(row).is_ok());
            }
        }
        for rows in [&mut border, &mut unindexed] {
            self.keep_meeting(rows, spatial.iter().copied())?;
        }
        for region in &regions {
            matches.border_rows = matches.border_rows.max(border.len() + unindexed.len());
            if !border.is_empty() {
                let points = self.points_of(&border)?;
                region.keep_covered(&mut border, &points);
            }
            unindexed = self.covered(region, &unindexed)?;
        }
        matches.rows.extend(border);
        matches.rows.extend(unindexed);
        self.keep_meeting(&mut matches.rows, filter.row_conditions())?;
        self.keep_true(&mut matches.rows, filter)?;
        Ok(matches)
    }

    /// A prefetcher for those of some parts that are packed and in memory.
    fn prefetcher(&self, parts: impl Iterator<Item = PartId>) -> Prefetcher {
        let packed = |id: PartId| if let Part::Packed(packed) = self.data.peek(id)? { Some(packed) } else { None };
        Prefetcher(parts.filter(|_| !self.is_small()).filter_map(packed).collect())
    }

    /// The rows of the nodes that meet a rectangle, looking no deeper than nodes of `node_rows`.
    pub(crate) fn rows_near(&self, rect: &Rect, node_rows: usize) -> Result<usize> {
        let nodes = self.nodes()?;
        let mut pending = Vec::from_iter(nodes.root()?.map(|root| (0, root)));
        let mut rows = 0;
        while let Some((position, node)) = pending.pop() {
            match rect.overlap(&node.bounds()) {
                Overlap::Outside => {}
                Overlap::Border if node.rows().len() > node_rows && !node.children().is_empty() => {
                    pending.extend(node.children().zip(nodes.children(position, node)?))
                }
                _ => rows += node.rows().len(),
            }
        }
        Ok(rows)
    }

    /// Tests rows that are outside the spatial index.
    fn covered(&self, region: &Region, rows: &[u32]) -> Result<Vec<u32>> {
        let mut kept = Vec::new();
        for &row in rows {
            if self.unindexed_location(row)?.map(|value| region.covers_value(value)).transpose()? == Some(true) {
                kept.push(row);
            }
        }
        Ok(kept)
    }
}
