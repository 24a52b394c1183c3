//! A uniform grid whose cells are each worked out when a point first falls in them.

use std::sync::OnceLock;

use crate::space::Rect;

const LARGEST_SIDE: usize = 512;
/// Degrees by which a cell is widened, so that it holds every point that rounding puts in it.
const MARGIN: f64 = 1e-9;

#[derive(Debug)]
pub(super) struct LazyGrid<T> {
    bounds: Rect,
    side: usize,
    /// A cell's width and height.
    size: [f64; 2],
    cells: Vec<OnceLock<T>>,
}

impl<T> LazyGrid<T> {
    pub fn new(bounds: &Rect, cells: usize) -> Self {
        let bounds = bounds.on_globe();
        let side = cells.isqrt().clamp(1, LARGEST_SIDE);
        let size = [bounds.east - bounds.west, bounds.north - bounds.south].map(|span| span.max(MARGIN) / side as f64);
        Self { bounds, side, size, cells: (0..side * side).map(|_| OnceLock::new()).collect() }
    }

    /// The cell of a point, unless that is off the grid.
    #[inline]
    pub fn cell(&self, x: f64, y: f64, make: impl FnOnce(Rect) -> T) -> Option<&T> {
        self.bounds.covers(x, y).then(|| {
            let [width, height] = self.size;
            let [column, row] = [(x - self.bounds.west) / width, (y - self.bounds.south) / height]
                .map(|steps| (steps as usize).min(self.side - 1));
            self.cells[row * self.side + column].get_or_init(|| {
                let west = self.bounds.west + column as f64 * width;
                let south = self.bounds.south + row as f64 * height;
                make(Rect { west, south, east: west + width, north: south + height }.widened(MARGIN).on_globe())
            })
        })
    }
}
