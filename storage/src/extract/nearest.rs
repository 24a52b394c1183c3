//! Finds the nearest of many shapes to a location, in metres on the spheroid.
//!
//! Edges are kept in an R-tree in three dimensions, which has no antimeridian and no poles. They are compared by their
//! chords on the unit sphere. The spheroid's distance is computed only where the chords cannot decide.

use arrow::array::LargeBinaryArray;
use geo::{Coord, CoordsIter};
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, PointDistance, RTree, RTreeObject};

use super::lazy_grid::LazyGrid;
use super::plane::{Line, Plane};
use crate::Result;
use crate::space::geodesy::{Arc, Vector};
use crate::space::{Earth, Geography, Rect, SPHERE_RADIUS, Shape, WGS84, read_point, spheroid_metres};

/// The most by which the sphere's distances, or their ratios, differ from the spheroid's.
const FLATTENING_SLACK: f64 = 1.012;
/// A chord of about a micrometre, for rounding.
const ROUNDING: f64 = 1e-13;
const CELLS_PER_EDGE: usize = 16;
/// The points of a cell with more candidate edges than this are looked up in the R-tree.
const MAX_CANDIDATES: usize = 32;

#[derive(Debug, Clone, Copy)]
struct Edge {
    arc: Arc,
    row: u32,
}

impl RTreeObject for Edge {
    type Envelope = AABB<[f64; 3]>;

    fn envelope(&self) -> Self::Envelope {
        let Arc(from, to) = self.arc;
        let ends = AABB::from_corners(from.0, to.0);
        let bulge = from.chord_squared(to) / 4.0 + ROUNDING;
        AABB::from_corners(ends.lower().map(|part| part - bulge), ends.upper().map(|part| part + bulge))
    }
}

impl PointDistance for Edge {
    fn distance_2(&self, point: &[f64; 3]) -> f64 {
        self.arc.nearest_to(Vector(*point)).chord_squared(Vector(*point))
    }
}

type Lines = Box<[(Line, u32)]>;

#[derive(Debug)]
struct Cell {
    /// No point of the cell has an edge nearer than this chord.
    min_chord: f64,
    /// The edges that may be the nearest to one of its points, unless they are too many.
    edges: Option<Box<[u32]>>,
    /// The same edges on a plane, each with its row, if that is accurate here.
    planar: Option<(Plane, Lines)>,
}

impl Cell {
    /// The answer for a point, if the planar distances decide it in spite of their error.
    #[inline]
    fn find_on_plane(&self, x: f64, y: f64, metres: f64) -> Option<Option<u32>> {
        let (plane, lines) = self.planar.as_ref()?;
        let point = plane.point(x, y);
        let mut best = (f32::INFINITY, u32::MAX);
        let mut runner_up = f32::INFINITY;
        for (line, row) in lines {
            let squared = line.distance_squared(point);
            runner_up = if *row == best.1 { runner_up } else { runner_up.min(squared.max(best.0)) };
            best = if squared < best.0 { (squared, *row) } else { best };
        }
        let nearest = best.0.sqrt();
        let limit = (metres / SPHERE_RADIUS) as f32;
        let slack = FLATTENING_SLACK as f32;
        if nearest - plane.error > limit * slack {
            return Some(None);
        }
        ((nearest + plane.error) * slack < limit.min(runner_up.sqrt() - plane.error)).then_some(Some(best.1))
    }
}

#[derive(Debug)]
pub struct Nearest {
    shapes: Vec<Geography>,
    edges: Vec<Edge>,
    tree: RTree<GeomWithData<Edge, u32>>,
    /// A box round each shape that has an inside.
    areas: RTree<GeomWithData<Rectangle<[f64; 3]>, u32>>,
    grid: LazyGrid<Cell>,
}

fn decode(value: &[u8]) -> Result<Shape> {
    let shape = Shape::decode_without_empty_parts(value)?;
    Shape::check_srids(shape.effective_srid(), WGS84)?;
    Ok(shape)
}

fn geographies(shapes: &LargeBinaryArray, mut visit: impl FnMut(&Shape)) -> Result<Vec<Geography>> {
    let prepare = |value: Option<&[u8]>| {
        let shape = value.map(decode).transpose()?;
        if let Some(shape) = &shape {
            visit(shape);
        }
        let is_finite = |shape: &Shape| shape.geometry.coords_iter().all(|at| at.x.is_finite() && at.y.is_finite());
        Ok(shape.filter(is_finite).map(|shape| Geography::new(&shape.geometry)).unwrap_or_default())
    };
    shapes.iter().map(prepare).collect()
}

/// The row at the least of some distances, if that is within a limit, and the first of equally near ones.
fn least(distances: impl Iterator<Item = (f64, u32)>, metres: f64) -> Option<u32> {
    let within = distances.filter(|(distance, _)| *distance <= metres);
    within.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(_, row)| row)
}

fn measure_all(shapes: &[Geography], location: &[u8], metres: f64) -> Result<Option<u32>> {
    let location = Geography::new(&decode(location)?.geometry);
    let measure = |(shape, row): (&Geography, u32)| Some((location.distance(shape, Earth::Spheroid)?, row));
    Ok(least(shapes.iter().zip(0..).filter_map(measure), metres))
}

impl Nearest {
    pub fn new(shapes: &LargeBinaryArray) -> Result<Self> {
        let mut bounds = Rect::EMPTY;
        let shapes = geographies(shapes, |shape| {
            bounds = bounds.union(&Rect::around(shape.geometry.coords_iter().map(|point| point.x_y())));
        })?;
        let rows = || (0..).zip(&shapes);
        let edges: Vec<_> =
            rows().flat_map(|(row, shape)| shape.arcs().iter().map(move |arc| Edge { arc: *arc, row })).collect();
        let areas = rows().filter(|(_, shape)| shape.has_inside()).map(|(row, shape)| {
            let (centre, reach) =
                shape.cap().map_or(([0.0; 3], 2.0), |(centre, metres)| (Vector::of(centre).0, metres / SPHERE_RADIUS));
            let corner = |side: f64| centre.map(|part| part + side * (reach + ROUNDING));
            GeomWithData::new(Rectangle::from_corners(corner(-1.0), corner(1.0)), row)
        });
        Ok(Self {
            areas: RTree::bulk_load(areas.collect()),
            tree: RTree::bulk_load(edges.iter().zip(0..).map(|(edge, at)| GeomWithData::new(*edge, at)).collect()),
            grid: LazyGrid::new(&bounds, edges.len() * CELLS_PER_EDGE),
            edges,
            shapes,
        })
    }

    /// The naive reference implementation of [`Self::find`].
    pub fn scan(shapes: &LargeBinaryArray, location: &[u8], metres: f64) -> Result<Option<u32>> {
        measure_all(&geographies(shapes, |_| ())?, location, metres)
    }

    /// The row of the nearest shape within some metres. A location inside a polygon is at no distance from it.
    pub fn find(&self, location: &[u8], metres: f64) -> Result<Option<u32>> {
        let Some((x, y)) = read_point(location).filter(|(x, y)| x.is_finite() && y.is_finite()) else {
            return measure_all(&self.shapes, location, metres);
        };
        let reach = metres * FLATTENING_SLACK / SPHERE_RADIUS + ROUNDING;
        let cell = self.grid.cell(x, y, |rect| self.cell(&rect));
        let quick = |cell: &Cell| if cell.min_chord > reach { Some(None) } else { cell.find_on_plane(x, y, metres) };
        if let Some(row) = cell.filter(|_| self.areas.size() == 0).and_then(quick) {
            return Ok(row);
        }
        let point = Vector::of(Coord { x, y });
        let maybe_enclosing = self.areas.locate_all_at_point(point.0).map(|area| area.data);
        let inside = maybe_enclosing.filter(|row| self.shapes[*row as usize].encloses(point)).min();
        let metres = if inside.is_some() { 0.0 } else { metres };
        let nearest = match cell.and_then(|cell| cell.edges.as_deref()) {
            Some(edges) => self.choose(edges, point, metres),
            None if self.tree.locate_within_distance(point.0, reach * reach).next().is_none() => None,
            None => self.choose(&self.candidates(point, 0.0, usize::MAX).1, point, metres),
        };
        Ok(inside.into_iter().chain(nearest).min())
    }

    /// The chord to the nearest edge, and the edges that may be the nearest to a point within a radius.
    fn candidates(&self, centre: Vector, radius: f64, most: usize) -> (f64, Vec<u32>) {
        let by_distance = self.tree.nearest_neighbor_iter_with_distance_2(centre.0);
        let mut edges = by_distance.map(|(edge, squared)| (edge.data, squared.sqrt())).peekable();
        let nearest = edges.peek().map_or(f64::INFINITY, |(_, chord)| *chord);
        let furthest = (nearest + radius) * FLATTENING_SLACK + radius + ROUNDING;
        (nearest, edges.take_while(|(_, chord)| *chord <= furthest).take(most).map(|(edge, _)| edge).collect())
    }

    fn cell(&self, rect: &Rect) -> Cell {
        let centre = Coord { x: rect.west.midpoint(rect.east), y: rect.south.midpoint(rect.north) };
        let widest = 0_f64.clamp(rect.south, rect.north).to_radians().cos();
        let radius = ((rect.east - centre.x) * widest).hypot(rect.north - centre.y).to_radians();
        let (nearest, edges) = self.candidates(Vector::of(centre), radius, MAX_CANDIDATES + 1);
        let edges: Option<Box<[u32]>> = (edges.len() <= MAX_CANDIDATES).then(|| edges.into());
        let plane = Plane::new(centre, radius, (nearest + 2.0 * radius) * FLATTENING_SLACK);
        let planar = plane.zip(edges.as_ref()).and_then(|(plane, edges)| {
            let edges = edges.iter().map(|edge| self.edges[*edge as usize]);
            let lines = plane.lines(edges.clone().map(|edge| edge.arc))?;
            Some((plane, lines.into_iter().zip(edges.map(|edge| edge.row)).collect()))
        });
        Cell { min_chord: nearest - radius, edges, planar }
    }

    fn choose(&self, edges: &[u32], point: Vector, metres: f64) -> Option<u32> {
        let feet = edges.iter().map(|edge| {
            let Edge { arc, row } = self.edges[*edge as usize];
            let foot = arc.nearest_to(point);
            (foot.chord_squared(point), row, foot)
        });
        let mut others = feet.clone();
        let mut best = others.next()?;
        let mut runner_up = f64::INFINITY;
        for mut other in others {
            if (other.0, other.1) < (best.0, best.1) {
                std::mem::swap(&mut best, &mut other);
            }
            if other.1 != best.1 && other.2 != best.2 {
                runner_up = runner_up.min(other.0);
            }
        }
        let chord = best.0.sqrt();
        let limit = metres / SPHERE_RADIUS;
        let upper_bound = chord * FLATTENING_SLACK + ROUNDING;
        if chord > limit * FLATTENING_SLACK + ROUNDING {
            return None;
        }
        // An arc is longer than its chord by less than the chord's cube.
        if runner_up > upper_bound * upper_bound && upper_bound + chord.powi(3) < limit {
            return Some(best.1);
        }
        let mut close: Vec<_> = feet.filter(|(squared, ..)| *squared <= upper_bound * upper_bound).collect();
        close.sort_by(|a, b| a.1.cmp(&b.1).then(a.0.total_cmp(&b.0)));
        close.dedup_by_key(|(_, row, _)| *row);
        least(close.iter().map(|(_, row, foot)| (spheroid_metres(point.coord(), foot.coord()), *row)), metres)
    }
}
