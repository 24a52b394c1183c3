//! Finds those of many shapes that cover a location.

use std::ops::ControlFlow;

use arrow::array::LargeBinaryArray;
use geo::Area;

use super::lazy_grid::LazyGrid;
use crate::Result;
use crate::space::{Overlap, Predicate, Rect, Region, Shape, ShapeIndex, WGS84, on_globe, read_point};

const CELLS_PER_SHAPE: usize = 1024;
/// The points of a cell that meets more shapes than this are looked up in the R-tree.
const MAX_CANDIDATES: usize = 16;

#[derive(Debug)]
pub struct Covering {
    index: ShapeIndex,
    areas: Vec<f64>,
    grid: LazyGrid<Cell>,
}

#[derive(Debug)]
enum Cell {
    /// The shapes that meet the cell, smallest first, each with whether it covers the whole cell.
    Known(Box<[(u32, bool)]>),
    /// The same for one shape or two, which saves following a pointer.
    Few([(u32, bool); 2], u8),
    Crowded,
}

fn area(value: &[u8]) -> Result<f64> {
    Ok(Shape::decode(value)?.geometry.unsigned_area())
}

impl Covering {
    pub fn new(shapes: &LargeBinaryArray) -> Result<Self> {
        let index = ShapeIndex::new(shapes.clone(), Predicate::Covers)?;
        index.check_srid(WGS84)?;
        let areas: Vec<f64> = shapes.iter().map(|value| value.map_or(Ok(0.0), area)).collect::<Result<_>>()?;
        Ok(Self { grid: LazyGrid::new(&index.bounds(), areas.len() * CELLS_PER_SHAPE), index, areas })
    }

    /// The row of the smallest shape that covers a location, and the first of equally small ones.
    #[inline]
    pub fn find(&self, location: &[u8]) -> Result<Option<u32>> {
        let mut smallest = None;
        self.search(location, |row| {
            smallest = Some(row);
            ControlFlow::Break(())
        })?;
        Ok(smallest)
    }

    /// Gives the row of each shape that covers a location, smallest first, until `found` ends the search.
    #[inline]
    pub fn search(&self, location: &[u8], mut found: impl FnMut(u32) -> ControlFlow<()>) -> Result<()> {
        let untested = |rows: Vec<u32>| Vec::from_iter(self.by_size(rows).into_iter().map(|row| (row, false)));
        let candidates = match read_point(location).filter(|(x, y)| on_globe(*x, *y)) {
            None => &untested(self.index.candidates_for(location)?)[..],
            Some((x, y)) => match self.grid.cell(x, y, |rect| self.cell(&rect).unwrap_or(Cell::Crowded)) {
                Some(Cell::Known(shapes)) => shapes,
                Some(Cell::Few(shapes, count)) => &shapes[..usize::from(*count)],
                Some(Cell::Crowded) => &untested(self.index.meeting(&Rect::around([(x, y)])).collect())[..],
                None => &[],
            },
        };
        for (row, is_known) in candidates {
            if (*is_known || self.index.region(*row)?.covers_value(location)?) && found(*row).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// The naive reference implementation of [`Self::find`].
    pub fn scan(shapes: &LargeBinaryArray, location: &[u8]) -> Result<Option<u32>> {
        let mut smallest: Option<(f64, u32)> = None;
        for (row, value) in (0..).zip(shapes).filter_map(|(row, value)| Some((row, value?))) {
            if Region::new(value, Predicate::Covers)?.covers_value(location)? {
                let area = area(value)?;
                smallest = smallest.filter(|(least, _)| least.total_cmp(&area).is_le()).or(Some((area, row)));
            }
        }
        Ok(smallest.map(|(_, row)| row))
    }

    fn by_size(&self, mut rows: Vec<u32>) -> Vec<u32> {
        rows.sort_unstable_by(|a, b| self.areas[*a as usize].total_cmp(&self.areas[*b as usize]).then(a.cmp(b)));
        rows
    }

    fn cell(&self, rect: &Rect) -> Result<Cell> {
        let meeting: Vec<_> = self.index.meeting(rect).take(MAX_CANDIDATES + 1).collect();
        if meeting.len() > MAX_CANDIDATES {
            return Ok(Cell::Crowded);
        }
        let mut shapes = Vec::new();
        for row in self.by_size(meeting) {
            match self.index.region(row)?.overlap(rect) {
                Overlap::Outside => {}
                overlap => shapes.push((row, overlap == Overlap::Inside)),
            }
        }
        Ok(match shapes[..] {
            [only] => Cell::Few([only; 2], 1),
            [first, second] => Cell::Few([first, second], 2),
            _ => Cell::Known(shapes.into()),
        })
    }
}
