//! A shape and a predicate, prepared once and then asked about many cells and points.

use std::sync::Arc;

use geo::{CoordsIter, Distance, Euclidean, Geometry, Intersects, Point, Polygon, Relate};

use super::grid::{BATCH, Grid, MAX_SIDE};
use super::{Circle, Earth, Geography, Overlap, Rect, Shape, WGS84, onto_globe, read_point, sphere_metres};
use crate::{Error, Result, interrupt};

const LEAST_SIDE: usize = 16;

/// What is asked of a location, given a shape.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Predicate {
    /// The shape covers it, boundary included. This is INSIDE.
    Covers,
    /// The shape covers it, and not with its boundary alone.
    Contains,
    Intersects,
    /// It is within a planar distance of the shape.
    Within(f64),
    /// It is within some metres of the shape, with both taken as geography.
    WithinMetres(f64),
}

impl Eq for Predicate {}

impl std::hash::Hash for Predicate {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        if let Self::Within(distance) | Self::WithinMetres(distance) = self {
            (distance + 0.0).to_bits().hash(state);
        }
    }
}

/// The locations that a [`Predicate`] holds for.
#[derive(Debug)]
pub struct Region {
    /// The geometry value that it was prepared from.
    value: Arc<[u8]>,
    predicate: Predicate,
    srid: i32,
    bounds: Rect,
    form: Form,
    /// For the rare location that is not a point; a circle has none.
    geometry: Option<Geometry>,
}

/// A region travels as its shape, and is prepared again.
impl serde::Serialize for Region {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (serde_bytes::Bytes::new(&self.value), self.predicate).serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Region {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (value, predicate) = serde::Deserialize::deserialize(deserializer)?;
        Self::new(value, predicate).map_err(serde::de::Error::custom)
    }
}

#[derive(Debug)]
enum Form {
    /// The region is its own bounds.
    Rect,
    Circle(Circle),
    /// The points within a planar distance of a centre.
    Disc(Point, f64),
    Polygons(Box<Grid>),
    /// A shape on the globe, and a circle round all that is near enough to it.
    Geography(Geography, Option<Circle>),
    /// Anything else, which is tested as it is.
    Other,
}

impl Region {
    /// Prepares a geometry value.
    pub fn new(value: &[u8], predicate: Predicate) -> Result<Self> {
        Self::prepare(value, predicate, true)
    }

    /// The bounds and the SRID that [`Self::new`] would give, for less work.
    pub(super) fn bounds_and_srid(value: &[u8], predicate: Predicate) -> Result<(Rect, i32)> {
        Self::prepare(value, predicate, false).map(|region| (region.bounds, region.srid))
    }

    fn prepare(value: &[u8], predicate: Predicate, with_grid: bool) -> Result<Self> {
        if let (Some(circle), Predicate::Covers | Predicate::Intersects) = (Circle::from_bytes(value), predicate) {
            return Ok(Self {
                value: value.into(),
                predicate,
                srid: WGS84,
                bounds: circle.bounds(),
                form: Form::Circle(circle),
                geometry: None,
            });
        }
        let shape = Shape::decode_without_empty_parts(value)?;
        let srid = shape.effective_srid();
        let geometry = shape.geometry;
        let mut bounds = Rect::around(geometry.coords_iter().map(|point| point.x_y()));
        let form = match (&geometry, predicate) {
            _ if bounds.is_empty() => Form::Rect,
            _ if !is_finite(&geometry) => {
                return Err(Error::InvalidGeometry("a region's coordinates must be finite".into()));
            }
            (_, Predicate::Within(distance) | Predicate::WithinMetres(distance))
                if !(distance >= 0.0 && distance.is_finite()) =>
            {
                return Err(Error::InvalidGeometry("a distance must be finite and not negative".into()));
            }
            (_, Predicate::Within(distance)) => {
                bounds = bounds.widened(distance);
                if let Geometry::Point(centre) = &geometry { Form::Disc(*centre, distance) } else { Form::Other }
            }
            (_, Predicate::WithinMetres(metres)) => {
                let geography = Geography::new(&geometry);
                let circle = match &geometry {
                    Geometry::Point(centre) => Some((onto_globe(centre.x(), centre.y()).into(), 0.0)),
                    _ => geography.cap(),
                };
                let circle = circle
                    .and_then(|(centre, radius): (geo::Coord, _)| Circle::new(centre.x, centre.y, radius + metres));
                bounds = circle.map_or(Rect::EVERYWHERE, |circle| circle.bounds());
                match (&geometry, circle) {
                    (Geometry::Point(_), Some(circle)) => Form::Circle(circle),
                    _ => Form::Geography(geography, circle),
                }
            }
            (Geometry::Polygon(polygon), Predicate::Covers | Predicate::Intersects) if is_rect(polygon, &bounds) => {
                Form::Rect
            }
            (Geometry::Polygon(polygon), _) if with_grid => {
                Form::Polygons(Box::new(Grid::new(std::slice::from_ref(polygon), bounds, LEAST_SIDE)))
            }
            (Geometry::MultiPolygon(parts), _) if with_grid => {
                Form::Polygons(Box::new(Grid::new(&parts.0, bounds, LEAST_SIDE)))
            }
            _ => Form::Other,
        };
        Ok(Self { value: value.into(), predicate, srid, bounds, form, geometry: Some(geometry) })
    }

    /// The region with a grid that is as fine as the leaves of a segment of some rows, if its own
    /// is much coarser. Otherwise the rows in its border cells would grow as fast as all rows.
    pub(crate) fn refined(&self, rows: usize) -> Option<Self> {
        let side = (rows.isqrt() / 5).min(MAX_SIDE);
        let polygons = match (&self.form, self.geometry.as_ref()?) {
            (Form::Polygons(grid), _) if side < 2 * grid.width() => return None,
            (Form::Polygons(_), Geometry::Polygon(polygon)) => std::slice::from_ref(polygon),
            (Form::Polygons(_), Geometry::MultiPolygon(parts)) => &parts.0,
            _ => return None,
        };
        let form = Form::Polygons(Box::new(Grid::new(polygons, self.bounds, side)));
        Some(Self { value: self.value.clone(), form, geometry: self.geometry.clone(), ..*self })
    }

    /// The geometry value and the predicate, from which another node can prepare the same region.
    pub fn source(&self) -> (&[u8], Predicate) {
        (&self.value, self.predicate)
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let form = match &self.form {
            Form::Polygons(grid) => grid.bytes(),
            Form::Geography(..) => 8 * self.value.len(),
            _ => 0,
        };
        size_of::<Self>() + 2 * self.value.len() + form
    }

    /// A rectangle round every point on the globe that is in the region.
    pub fn bounds(&self) -> Rect {
        self.bounds
    }

    /// Whether it has just the points of its bounds.
    pub fn is_its_bounds(&self) -> bool {
        matches!(self.form, Form::Rect)
    }

    /// Refuses locations whose coordinates mean something else than the region's.
    pub fn check_srid(&self, srid: i32) -> Result<()> {
        Shape::check_srids(self.srid, srid)
    }

    /// Whether the predicate holds for a point that has the region's SRID.
    #[inline]
    pub fn covers(&self, x: f64, y: f64) -> bool {
        match &self.form {
            Form::Rect => self.bounds.covers(x, y),
            Form::Polygons(grid) => match grid.locate(x, y) {
                Overlap::Border => self.predicate != Predicate::Contains,
                place => place == Overlap::Inside,
            },
            Form::Circle(circle) => circle.covers(x, y),
            Form::Disc(centre, radius) => {
                self.bounds.covers(x, y) && Euclidean.distance(*centre, Point::new(x, y)) <= *radius
            }
            Form::Geography(_, circle) if circle.is_some_and(|circle| !circle.covers(x, y)) => false,
            Form::Other if !self.bounds.covers(x, y) => false,
            Form::Geography(..) | Form::Other => self.holds_for(&Point::new(x, y).into()).unwrap_or(false),
        }
    }

    /// Keeps the rows whose points the predicate holds for, given the x and the y of each.
    pub(crate) fn keep_covered(&self, rows: &mut Vec<u32>, [x, y]: &[Vec<f64>; 2]) {
        let mut kept = 0;
        let least = if self.predicate == Predicate::Contains { Overlap::Inside } else { Overlap::Border };
        let mut points = [(0.0, 0.0); BATCH];
        let mut places = [Overlap::Outside; BATCH];
        for start in (0..rows.len()).step_by(BATCH) {
            let count = BATCH.min(rows.len() - start);
            points.iter_mut().zip(x[start..].iter().zip(&y[start..])).for_each(|(point, (x, y))| *point = (*x, *y));
            let points = &points[..count];
            match &self.form {
                Form::Polygons(grid) => grid.locate_all(points, &mut places),
                _ => places.iter_mut().zip(points).for_each(|(place, (x, y))| {
                    *place = if self.covers(*x, *y) { Overlap::Inside } else { Overlap::Outside };
                }),
            }
            for (position, place) in (start..).zip(&places[..count]) {
                rows[kept] = rows[position];
                kept += usize::from(*place >= least);
            }
        }
        rows.truncate(kept);
    }

    /// Whether the predicate holds for any geometry value.
    pub fn covers_value(&self, value: &[u8]) -> Result<bool> {
        if let Some((x, y)) = read_point(value).filter(|_| self.srid == WGS84) {
            return Ok(self.covers(x, y));
        }
        let shape = Shape::decode_without_empty_parts(value)?;
        self.check_srid(shape.effective_srid())?;
        match &shape.geometry {
            Geometry::Point(point) => Ok(self.covers(point.x(), point.y())),
            other => self.holds_for(other),
        }
    }

    fn holds_for(&self, location: &Geometry) -> Result<bool> {
        if self.bounds.is_empty() || location.coords_count() == 0 || !is_finite(location) {
            return Ok(false);
        }
        let Some(shape) = &self.geometry else {
            return Err(Error::Unsupported("comparing a circle with anything but a point"));
        };
        interrupt::tick();
        let relation = || {
            super::crossings::reserve_for_overlay(&[shape, location].map(super::crossings::paths).concat());
            shape.relate(location)
        };
        Ok(match (self.predicate, location) {
            (Predicate::Covers, Geometry::Point(_)) | (Predicate::Intersects, _) => shape.intersects(location),
            (Predicate::Covers, _) => relation().is_covers(),
            (Predicate::Contains, _) => relation().is_contains(),
            (Predicate::Within(distance), _) => Euclidean.distance(shape, location) <= distance,
            (Predicate::WithinMetres(metres), _) => {
                let distance = match &self.form {
                    Form::Geography(prepared, _) => prepared.distance(&Geography::new(location), Earth::Spheroid),
                    _ => Geography::new(shape).distance(&Geography::new(location), Earth::Spheroid),
                };
                distance.is_some_and(|distance| distance <= metres)
            }
        })
    }

    /// Where the points of a rectangle on the globe lie relative to the region.
    #[inline]
    pub fn overlap(&self, rect: &Rect) -> Overlap {
        match &self.form {
            Form::Rect => self.bounds.overlap(rect),
            Form::Polygons(grid) => grid.overlap(rect),
            Form::Circle(circle) => match self.bounds.overlap(rect) {
                Overlap::Outside => Overlap::Outside,
                _ => circle.overlap(rect),
            },
            Form::Disc(centre, radius) => match self.bounds.overlap(rect) {
                Overlap::Inside => {
                    let across = (centre.x() - rect.west).max(rect.east - centre.x());
                    let along = (centre.y() - rect.south).max(rect.north - centre.y());
                    // The margin absorbs rounding.
                    if across.hypot(along) < radius * (1.0 - 1e-9) { Overlap::Inside } else { Overlap::Border }
                }
                overlap => overlap,
            },
            Form::Geography(..) | Form::Other => match self.bounds.overlap(rect) {
                Overlap::Outside => Overlap::Outside,
                _ => self.overlap_by_distance(rect).unwrap_or(Overlap::Border),
            },
        }
    }

    /// Settles a rectangle whose centre is much nearer to the shape than the predicate's distance, or much further.
    fn overlap_by_distance(&self, rect: &Rect) -> Option<Overlap> {
        let centre = geo::Coord { x: rect.west.midpoint(rect.east), y: rect.south.midpoint(rect.north) };
        let corners = [rect.south, rect.north].map(|y| geo::Coord { x: rect.west, y });
        let point = Geometry::from(Point(centre));
        // The margins absorb rounding, and what the sphere differs by from the spheroid.
        let (distance, reach, limit, margin) = match (&self.form, self.predicate) {
            (Form::Geography(shape, _), Predicate::WithinMetres(metres)) if rect.east - rect.west < 10.0 => {
                let reach = corners.into_iter().map(|corner| sphere_metres(centre, corner)).fold(0.0, f64::max);
                (shape.distance(&Geography::new(&point), Earth::Sphere)?, reach + 1e-3, metres, 1.01)
            }
            (_, Predicate::Within(limit)) => {
                let reach = Euclidean.distance(centre, corners[0]) + 1e-9;
                (Euclidean.distance(self.geometry.as_ref()?, &point), reach, limit, 1.0 + 1e-9)
            }
            _ => return None,
        };
        let is_outside = distance > (limit + reach) * margin;
        is_outside.then_some(Overlap::Outside).or(((distance + reach) * margin < limit).then_some(Overlap::Inside))
    }
}

fn is_finite(geometry: &Geometry) -> bool {
    geometry.coords_iter().all(|point| point.x.is_finite() && point.y.is_finite())
}

/// Whether a polygon goes once round its own bounds.
fn is_rect(polygon: &Polygon, bounds: &Rect) -> bool {
    let ring = polygon.exterior();
    let corners = [
        (bounds.west, bounds.south),
        (bounds.west, bounds.north),
        (bounds.east, bounds.north),
        (bounds.east, bounds.south),
    ];
    polygon.interiors().is_empty()
        && ring.0.len() == 5
        && corners.into_iter().all(|corner| ring.0.contains(&corner.into()))
        && ring.lines().all(|edge| edge.dx() == 0.0 || edge.dy() == 0.0)
}
