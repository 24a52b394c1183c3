//! Polygons prepared into a grid of cells that are inside, outside or on the border.
//!
//! A point in a border cell is tested against the edges that cross its row of the grid, with exact
//! orientation tests. The rule is PostGIS's: a polygon covers a point that its shell winds round
//! and none of its holes does, or that lies on a ring. The winding numbers are constant where no
//! edge passes, so the grid changes no answer even for an invalid polygon.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use geo::Polygon;
use robust::{Coord, orient2d};

use super::{Overlap, Rect};

/// The most points that are located in one call.
pub(super) const BATCH: usize = 256;
/// Lets 16 bits number and count the cells.
pub(super) const MAX_SIDE: usize = 255;
/// How many answers a border cell remembers.
const ANSWERS: u32 = u32::BITS / 2;
/// The codes of cells. That of a border cell is `FIRST_BORDER` plus its position in `borders`.
const OUTSIDE: u16 = 0;
const INSIDE: u16 = 1;
const FIRST_BORDER: u16 = 2;
/// How far, in cells, an edge is widened when its cells are marked. It exceeds any rounding.
const MARGIN: f64 = 1e-3;

#[derive(Debug, Clone, Copy)]
struct Edge {
    from: Coord<f64>,
    to: Coord<f64>,
    polygon: u32,
    /// Zero for the shell.
    ring: u32,
}

/// Maps a coordinate to its column or row. The map is monotonic, rounding included.
#[derive(Debug)]
struct Axis {
    origin: f64,
    scale: f64,
    last: usize,
}

impl Axis {
    fn new(low: f64, high: f64, side: usize) -> Self {
        let scale = side as f64 / (high - low);
        // Cells near the spacing of floats could not be told apart.
        let usable = scale.is_normal() && high.abs().max(low.abs()) * scale < 1e10;
        Self { origin: low, scale: if usable { scale } else { 0.0 }, last: if usable { side - 1 } else { 0 } }
    }

    #[inline]
    fn position(&self, value: f64) -> f64 {
        if self.last == 0 { 0.0 } else { (value - self.origin) * self.scale }
    }

    #[inline]
    fn clamp(&self, position: f64) -> usize {
        (position as u32 as usize).min(self.last)
    }

    #[inline]
    fn cell(&self, value: f64) -> usize {
        self.clamp((value - self.origin) * self.scale)
    }

    fn span(&self, a: f64, b: f64) -> std::ops::RangeInclusive<usize> {
        self.clamp(a.min(b) - MARGIN)..=self.clamp(a.max(b) + MARGIN)
    }

    fn centre(&self, cell: usize) -> f64 {
        self.origin + (cell as f64 + 0.5) / self.scale
    }
}

/// A cell that edges pass through. Its points fall into classes that have one answer, which is remembered. With one or
/// two edges, a class is the side of each that a point is on. With more, it is how their ring winds round the point.
#[derive(Debug, Default)]
struct BorderCell {
    /// The ends of its first two edges, which are all that most cells have, or twice of its only one.
    ends: [[f64; 4]; 2],
    /// The part of the row's band that has its edges.
    edges: Range<u32>,
    count: u32,
    /// For each class, two bits: whether its answer is known, and whether that is inside.
    known: AtomicU32,
}

/// Whether a point is to the left of a line, and whether rounding has left no doubt about that.
#[inline]
fn side_of([from_x, from_y, to_x, to_y]: [f64; 4], x: f64, y: f64) -> (bool, bool) {
    let (left, right) = ((from_x - x) * (to_y - y), (from_y - y) * (to_x - x));
    (left > right, (left - right).abs() > (left.abs() + right.abs()) * 2.0 * f64::EPSILON + f64::MIN_POSITIVE)
}

#[derive(Debug)]
pub(super) struct Grid {
    bounds: Rect,
    columns: Axis,
    rows: Axis,
    cells: Vec<u16>,
    borders: Vec<BorderCell>,
    /// For each grid corner, how many cells below and left of it are inside and how many outside.
    sums: Vec<[u16; 2]>,
    /// For each row, the edges that reach it, ring by ring.
    bands: Vec<Vec<Edge>>,
}

impl Grid {
    /// Prepares polygons whose coordinates are finite and lie in `bounds`, with about `least_side`
    /// cells a side or more.
    pub fn new(polygons: &[Polygon], bounds: Rect, least_side: usize) -> Self {
        let edges = edges_of(polygons);
        let side = side_for(&edges, &bounds, least_side);
        let columns = Axis::new(bounds.west, bounds.east, side);
        let rows = Axis::new(bounds.south, bounds.north, side);
        let mut grid = Self {
            bounds,
            cells: vec![OUTSIDE; (columns.last + 1) * (rows.last + 1)],
            borders: Vec::with_capacity(8 * side),
            sums: Vec::new(),
            bands: (0..=rows.last).map(|_| Vec::with_capacity(4 + 3 * edges.len() / side / 2)).collect(),
            columns,
            rows,
        };
        edges.iter().for_each(|edge| grid.add_edge(edge));
        grid.fill_between_borders();
        grid.borders.shrink_to_fit();
        grid.sum_cells();
        grid
    }

    pub fn width(&self) -> usize {
        self.columns.last + 1
    }

    pub fn bytes(&self) -> usize {
        let bands: usize = self.bands.iter().map(|band| size_of::<Edge>() * band.capacity()).sum();
        size_of_val(&self.cells[..]) + size_of_val(&self.borders[..]) + size_of_val(&self.sums[..]) + bands
    }

    fn add_edge(&mut self, edge: &Edge) {
        let [x0, x1] = [edge.from.x, edge.to.x].map(|x| self.columns.position(x));
        let [y0, y1] = [edge.from.y, edge.to.y].map(|y| self.rows.position(y));
        let width = self.width();
        for row in self.rows.span(y0, y1) {
            self.bands[row].push(*edge);
            let x_at = |y: f64| x0 + (x1 - x0) * ((y - y0) / (y1 - y0)).clamp(0.0, 1.0);
            let columns = if (y1 - y0).abs() < MARGIN {
                self.columns.span(x0, x1)
            } else {
                let (low, high) = (row as f64 - MARGIN, row as f64 + 1.0 + MARGIN);
                self.columns.span(x_at(low), x_at(high))
            };
            for code in &mut self.cells[row * width..][columns] {
                if *code == OUTSIDE {
                    *code = FIRST_BORDER + self.borders.len() as u16;
                    self.borders.push(BorderCell::default());
                }
                let cell = &mut self.borders[(*code - FIRST_BORDER) as usize];
                let ends = [edge.from.x, edge.from.y, edge.to.x, edge.to.y];
                match cell.count as usize {
                    0 => (cell.ends, cell.edges.start) = ([ends; 2], self.bands[row].len() as u32 - 1),
                    1 => cell.ends[1] = ends,
                    _ => {}
                }
                cell.edges.end = self.bands[row].len() as u32;
                cell.count += 1;
            }
        }
    }

    /// Settles each run of cells that no edge touches by testing one point of it.
    fn fill_between_borders(&mut self) {
        let width = self.width();
        let testable = self.columns.last > 0 && self.rows.last > 0;
        for (row, cells) in self.cells.chunks_mut(width).enumerate() {
            let mut column = 0;
            for run in cells.chunk_by_mut(|a, b| a == b) {
                if run[0] == OUTSIDE {
                    let (x, y) = (self.columns.centre(column), self.rows.centre(row));
                    run.fill(match testable.then(|| locate_by(&self.bands[row], x, y)) {
                        Some(Overlap::Outside) => OUTSIDE,
                        Some(Overlap::Inside) => INSIDE,
                        _ => {
                            self.borders.push(BorderCell { count: u32::MAX, ..BorderCell::default() });
                            FIRST_BORDER + self.borders.len() as u16 - 1
                        }
                    });
                }
                column += run.len();
            }
        }
    }

    fn sum_cells(&mut self) {
        let width = self.width();
        let mut sums = vec![[0; 2]; (width + 1) * (self.rows.last + 2)];
        for (row, cells) in self.cells.chunks(width).enumerate() {
            let (below, above) = sums[row * (width + 1)..].split_at_mut(width + 1);
            let mut inside = 0;
            let mut outside = 0;
            for ((cell, below), sum) in cells.iter().zip(&below[1..]).zip(&mut above[1..]) {
                inside += u16::from(*cell == INSIDE);
                outside += u16::from(*cell == OUTSIDE);
                *sum = [below[0] + inside, below[1] + outside];
            }
        }
        self.sums = sums;
    }

    /// Whether a point is inside the polygons, outside them or on a ring.
    #[inline]
    pub fn locate(&self, x: f64, y: f64) -> Overlap {
        if !self.bounds.covers(x, y) {
            return Overlap::Outside;
        }
        match self.code(x, y) {
            OUTSIDE => Overlap::Outside,
            INSIDE => Overlap::Inside,
            border => self.locate_on_border(border, x, y),
        }
    }

    /// [`Self::locate`] for at most [`BATCH`] points. The first pass has no branch.
    pub fn locate_all(&self, points: &[(f64, f64)], places: &mut [Overlap; BATCH]) {
        let mut on_border = [(0_u16, 0); BATCH];
        let mut count = 0;
        for (position, (&(x, y), place)) in (0..).zip(points.iter().zip(places.iter_mut())) {
            let code = self.code(x, y) * u16::from(self.bounds.covers(x, y));
            *place = select_unpredictable(code == INSIDE, Overlap::Inside, Overlap::Outside);
            on_border[count % BATCH] = (position, code);
            count += usize::from(code >= FIRST_BORDER);
        }
        for &(position, code) in &on_border[..count] {
            let (x, y) = points[position as usize];
            places[position as usize] = self.locate_on_border(code, x, y);
        }
    }

    #[inline]
    fn code(&self, x: f64, y: f64) -> u16 {
        self.cells[self.rows.cell(y) * self.width() + self.columns.cell(x)]
    }

    #[inline]
    fn locate_on_border(&self, code: u16, x: f64, y: f64) -> Overlap {
        let cell = &self.borders[usize::from(code - FIRST_BORDER)];
        let (class, is_clear) = if cell.count <= 2 {
            let [first, second] = cell.ends.map(|ends| side_of(ends, x, y));
            (u32::from(first.0) << 1 | u32::from(second.0), first.1 & second.1)
        } else {
            self.winding_class(cell, x, y).map_or((0, false), |class| (class, true))
        };
        let known = cell.known.load(Ordering::Relaxed) >> (2 * class);
        if is_clear & (known & 1 == 1) {
            return select_unpredictable(known & 2 == 2, Overlap::Inside, Overlap::Outside);
        }
        let place = locate_by(&self.bands[self.rows.cell(y)], x, y);
        if is_clear {
            cell.known.fetch_or((1 | u32::from(place == Overlap::Inside) << 1) << (2 * class), Ordering::Relaxed);
        }
        place
    }

    /// Counts the edges between a point and the centre of its cell, by their direction, if all are of one ring.
    fn winding_class(&self, cell: &BorderCell, x: f64, y: f64) -> Option<u32> {
        let row = self.rows.cell(y);
        let edges = &self.bands[row][cell.edges.start as usize..cell.edges.end as usize];
        let (first, last) = edges.first().zip(edges.last())?;
        if (first.polygon, first.ring) != (last.polygon, last.ring) || edges.len() > 4 * cell.count as usize {
            return None;
        }
        let (centre_x, centre_y) = (self.columns.centre(self.columns.cell(x)), self.rows.centre(row));
        let mut class = ANSWERS as i32 / 2;
        let mut is_clear = true;
        for Edge { from, to, .. } in edges {
            let [start, end] = [from, to].map(|end| side_of([centre_x, centre_y, end.x, end.y], x, y));
            is_clear &= start.1 & end.1;
            if start.0 != end.0 {
                let [own, centre] =
                    [(x, y), (centre_x, centre_y)].map(|(x, y)| side_of([from.x, from.y, to.x, to.y], x, y));
                is_clear &= own.1 & centre.1;
                class += i32::from(own.0) - i32::from(centre.0);
            }
        }
        u32::try_from(class).ok().filter(|class| is_clear && *class < ANSWERS)
    }

    #[inline]
    pub fn overlap(&self, rect: &Rect) -> Overlap {
        let (west, east) = (self.columns.cell(rect.west), self.columns.cell(rect.east) + 1);
        let (south, north) = (self.rows.cell(rect.south), self.rows.cell(rect.north) + 1);
        let sum = |row: usize, column: usize| self.sums[row * (self.width() + 1) + column];
        let corners = [sum(north, east), sum(north, west), sum(south, east), sum(south, west)];
        let [inside, outside] = [0, 1].map(|kind| {
            let count = (corners[0][kind] - corners[1][kind]) - (corners[2][kind] - corners[3][kind]);
            usize::from(count) == (east - west) * (north - south)
        });
        let of_cells = select_unpredictable(outside, Overlap::Outside, Overlap::Border);
        select_unpredictable(inside, Overlap::Inside, of_cells).min(self.bounds.overlap(rect))
    }
}

fn edges_of(polygons: &[Polygon]) -> Vec<Edge> {
    let mut edges = Vec::new();
    for (polygon, shape) in (0..).zip(polygons) {
        for (ring, line) in (0..).zip(std::iter::once(shape.exterior()).chain(shape.interiors())) {
            edges.extend(line.lines().map(|line| Edge {
                from: Coord { x: line.start.x, y: line.start.y },
                to: Coord { x: line.end.x, y: line.end.y },
                polygon,
                ring,
            }));
        }
    }
    edges
}

/// A finer grid for more edges, but coarse enough that tall edges are not listed in many rows.
fn side_for(edges: &[Edge], bounds: &Rect, least: usize) -> usize {
    let climb: f64 = edges.iter().map(|edge| (edge.to.y - edge.from.y).abs()).sum();
    let edges_per_row = climb / (bounds.north - bounds.south);
    let affordable = (8 * edges.len() + 1024) as f64 / edges_per_row.max(1.0);
    (edges.len() / 2).max(least).min(affordable as usize).clamp(8, MAX_SIDE)
}

/// Locates a point by all the edges that reach its latitude.
fn locate_by(edges: &[Edge], x: f64, y: f64) -> Overlap {
    let in_polygon = |polygon: &[Edge]| {
        let mut place = Overlap::Outside;
        for ring in polygon.chunk_by(|a, b| a.ring == b.ring) {
            match (ring[0].ring, locate_in_ring(ring, x, y)) {
                (0, Overlap::Inside) => place = Overlap::Inside,
                (0, in_shell) => return in_shell,
                (_, Overlap::Inside) => return Overlap::Outside,
                (_, Overlap::Border) => return place.min(Overlap::Border),
                (_, Overlap::Outside) => {}
            }
        }
        place
    };
    edges.chunk_by(|a, b| a.polygon == b.polygon).map(in_polygon).max().unwrap_or(Overlap::Outside)
}

fn locate_in_ring(edges: &[Edge], x: f64, y: f64) -> Overlap {
    let mut winding = 0;
    for Edge { from, to, .. } in edges {
        if (from.y > y) & (to.y > y) | (from.y < y) & (to.y < y) | (from.x < x) & (to.x < x) {
            continue;
        }
        let side = orient2d(*from, *to, Coord { x, y });
        if side == 0.0 && from.x.min(to.x) <= x {
            return Overlap::Border;
        }
        winding += i32::from(from.y <= y && to.y > y && side > 0.0);
        winding -= i32::from(from.y > y && to.y <= y && side < 0.0);
    }
    if winding == 0 { Overlap::Outside } else { Overlap::Inside }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn crowded_cells_change_no_answer() {
        let mut random = StdRng::seed_from_u64(21);
        for noise in [0.0, 0.01, 0.1, 0.5] {
            let snap = |value: f64| if noise == 0.5 { (value * 64.0).round() / 64.0 } else { value };
            let mut ring = |radius: f64, turns: f64| {
                geo::LineString::from_iter((0..1500).map(|step| {
                    let (sine, cosine) = (f64::from(step) / 1500.0 * turns * std::f64::consts::TAU).sin_cos();
                    (snap(radius * cosine + noise * 0.1 * random.random::<f64>()), snap(radius * sine))
                }))
            };
            let polygons =
                [Polygon::new(ring(1.0, 2.0), vec![ring(0.5, 1.0)]), Polygon::new(ring(0.48, -1.0), Vec::new())];
            let edges = edges_of(&polygons);
            let grid = Grid::new(&polygons, Rect::around(edges.iter().map(|edge| (edge.from.x, edge.from.y))), 16);
            for _ in 0..10_000 {
                let near = edges.choose(&mut random).unwrap().from;
                let reach = *[0.0, 0.01, 0.03].choose(&mut random).unwrap();
                let [x, y] = [near.x, near.y].map(|value| value + reach * random.random_range(-1.0..1.0));
                assert_eq!(grid.locate(x, y), locate_by(&edges, x, y), "{x} {y}");
            }
        }
    }
}
