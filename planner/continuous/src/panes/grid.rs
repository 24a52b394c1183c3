//! The square grids in which an index lists regions. Each level halves the side of a cell.

use stardb_storage::space::Rect;

/// Level zero is one cell.
pub const LEVELS: usize = 21;

/// A level, a column and a row.
pub type Cell = (u8, u32, u32);

#[inline]
pub fn cell_of(level: usize, x: f64, y: f64) -> Cell {
    let place = |degrees: f64| ((degrees * (f64::from(1_u32 << level) / 360.0)) as u32).min((1 << level) - 1);
    (level as u8, place(x + 180.0), place(y + 90.0))
}

/// The finest level on which a rectangle meets at most two by two cells, and those cells.
pub fn cells_of(bounds: Rect) -> (usize, impl Iterator<Item = Cell>) {
    let size = (bounds.east - bounds.west).max(bounds.north - bounds.south).max(0.0);
    let level = ((360.0 / size).log2() as usize).min(LEVELS - 1);
    let (first, last) = (cell_of(level, bounds.west, bounds.south), cell_of(level, bounds.east, bounds.north));
    (level, (first.1..=last.1).flat_map(move |x| (first.2..=last.2).map(move |y| (level as u8, x, y))))
}
