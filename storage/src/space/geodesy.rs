//! Distances between shapes whose edges are great circles, as PostGIS measures geography: the
//! nearest points are found on a sphere, and the distance between them on the spheroid.

use std::sync::LazyLock;

use geo::{Coord, CoordsIter, Geometry, LineString, Polygon};
use geographiclib_rs::{Geodesic, InverseGeodesic};

/// The mean radius of WGS 84, which PostGIS uses for its sphere.
pub const SPHERE_RADIUS: f64 = 6_371_008.771_415_059;

pub(super) static SPHEROID: LazyLock<Geodesic> = LazyLock::new(Geodesic::wgs84);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Earth {
    Sphere,
    Spheroid,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Vector(pub [f64; 3]);

impl Vector {
    pub fn of(point: Coord) -> Self {
        let (lon, lat) = (point.x.to_radians(), point.y.to_radians());
        Self([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()])
    }

    pub fn coord(self) -> Coord {
        let [x, y, z] = self.0;
        Coord { x: y.atan2(x).to_degrees(), y: z.atan2(x.hypot(y)).to_degrees() }
    }

    pub fn dot(self, other: Self) -> f64 {
        self.0.iter().zip(other.0).map(|(a, b)| a * b).sum()
    }

    pub fn cross(self, other: Self) -> Self {
        let [a, b, c] = self.0;
        let [x, y, z] = other.0;
        Self([b * z - c * y, c * x - a * z, a * y - b * x])
    }

    pub fn plus(self, other: Self, times: f64) -> Self {
        Self(std::array::from_fn(|axis| self.0[axis] + times * other.0[axis]))
    }

    /// Perpendicular to the great circle through both, and accurate when they are close.
    fn normal(self, other: Self) -> Self {
        self.cross(other.plus(self, -1.0))
    }

    pub fn chord_squared(self, other: Self) -> f64 {
        let between = self.plus(other, -1.0);
        between.dot(between)
    }

    pub fn angle(self, other: Self) -> f64 {
        let normal = self.normal(other);
        normal.dot(normal).sqrt().atan2(self.dot(other))
    }
}

/// An edge, or a point if both ends are the same.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Arc(pub Vector, pub Vector);

impl Arc {
    pub fn nearest_to(self, point: Vector) -> Vector {
        let normal = self.0.normal(self.1);
        let foot = point.plus(normal, -point.dot(normal) / normal.dot(normal));
        if self.0.normal(foot).dot(normal) > 0.0 && foot.normal(self.1).dot(normal) > 0.0 {
            let length = foot.dot(foot).sqrt();
            Vector(foot.0.map(|part| part / length))
        } else if point.chord_squared(self.0) <= point.chord_squared(self.1) {
            self.0
        } else {
            self.1
        }
    }

    /// Whether the arcs cross. An end that lies on the other's circle counts as on one side of it,
    /// so a ring's vertex is crossed once.
    fn crosses(self, other: Self) -> bool {
        let (ours, theirs) = (self.0.normal(self.1), other.0.normal(other.1));
        let sides = [ours.dot(other.1), -ours.dot(other.0), theirs.dot(self.0), -theirs.dot(self.1)];
        let rises = sides[0] > 0.0 && sides[1] >= 0.0 && sides[2] > 0.0 && sides[3] > 0.0;
        rises || sides[0] <= 0.0 && sides[1] < 0.0 && sides[2] < 0.0 && sides[3] < 0.0
    }
}

/// So many arcs in a row share a ball.
const BALL_ARCS: usize = 16;

/// A ball in space that holds some arcs.
#[derive(Debug, Clone, Copy)]
struct Ball {
    centre: Vector,
    radius: f64,
}

impl Ball {
    /// No point of an arc is further from its start than its end is. The margin absorbs rounding.
    fn around(arcs: &[Arc]) -> Self {
        let centre = arcs[arcs.len() / 2].0;
        let reach = |arc: &Arc| centre.chord_squared(arc.0).sqrt() + arc.0.chord_squared(arc.1).sqrt();
        Self { centre, radius: arcs.iter().map(reach).fold(0.0, f64::max) + 1e-9 }
    }

    /// No two points of the balls are nearer than this, in a straight line.
    fn gap(self, other: Self) -> f64 {
        self.centre.chord_squared(other.centre).sqrt() - self.radius - other.radius
    }
}

/// A shape as arcs on the unit sphere.
#[derive(Debug, Default)]
pub struct Geography {
    arcs: Vec<Arc>,
    balls: Vec<Ball>,
    /// For each polygon, its range of `arcs`, a point that is seldom near them, and whether the polygon has that point.
    polygons: Vec<(std::ops::Range<usize>, Vector, bool)>,
}

impl Geography {
    pub fn new(geometry: &Geometry) -> Self {
        let mut geography = Self::default();
        geography.add(geometry);
        geography.balls = geography.arcs.chunks(BALL_ARCS).map(Ball::around).collect();
        geography
    }

    fn add(&mut self, geometry: &Geometry) {
        match geometry {
            Geometry::LineString(line) => self.add_line(line),
            Geometry::MultiLineString(lines) => lines.iter().for_each(|line| self.add_line(line)),
            Geometry::Polygon(polygon) => self.add_polygon(polygon),
            Geometry::MultiPolygon(polygons) => polygons.iter().for_each(|polygon| self.add_polygon(polygon)),
            Geometry::GeometryCollection(parts) => parts.iter().for_each(|part| self.add(part)),
            points => {
                let points =
                    points.coords_iter().filter(|point| point.x.is_finite() && point.y.is_finite()).map(Vector::of);
                self.arcs.extend(points.map(|point| Arc(point, point)));
            }
        }
    }

    fn add_line(&mut self, line: &LineString) {
        self.arcs.extend(line.lines().map(|edge| Arc(Vector::of(edge.start), Vector::of(edge.end))));
    }

    fn add_polygon(&mut self, polygon: &Polygon) {
        let start = self.arcs.len();
        let rings = || std::iter::once(polygon.exterior()).chain(polygon.interiors());
        rings().for_each(|ring| self.add_line(ring));
        // The point is on the far side of the globe. The offset keeps it from being exactly opposite one that is tested.
        let away = self.arcs[start..]
            .iter()
            .fold(Vector([0.0; 3]), |sum, arc| sum.plus(arc.0.plus(arc.1, 1.0), -arc.0.angle(arc.1)));
        let centre = away.coord();
        let reference = Vector::of(Coord { x: centre.x + 1.234, y: centre.y + 0.567 });
        let is_inside = rings().filter(|ring| is_on_smaller_side(ring, reference)).count() % 2 == 1;
        self.polygons.push((start..self.arcs.len(), reference, is_inside));
    }

    pub(crate) fn arcs(&self) -> &[Arc] {
        &self.arcs
    }

    pub(crate) fn has_inside(&self) -> bool {
        !self.polygons.is_empty()
    }

    fn arcs_in(&self, ball: usize) -> std::ops::Range<usize> {
        ball * BALL_ARCS..self.arcs.len().min((ball + 1) * BALL_ARCS)
    }

    pub(crate) fn encloses(&self, point: Vector) -> bool {
        self.polygons.iter().any(|(edges, reference, is_inside)| {
            let normal = point.normal(*reference);
            let length = normal.dot(normal).sqrt();
            let meets_circle =
                |ball: &usize| normal.dot(self.balls[*ball].centre).abs() <= self.balls[*ball].radius * length;
            let near = (edges.start / BALL_ARCS..edges.end.div_ceil(BALL_ARCS)).filter(meets_circle);
            let near = near.flat_map(|ball| self.arcs_in(ball)).filter(|arc| edges.contains(arc));
            (near.filter(|arc| Arc(point, *reference).crosses(self.arcs[*arc])).count() % 2 == 1) != *is_inside
        })
    }

    /// The metres between two shapes, unless one is empty.
    pub fn distance(&self, other: &Self, earth: Earth) -> Option<f64> {
        let starts_inside = |outer: &Self, inner: &Self| {
            outer.has_inside()
                && inner.arcs.iter().any(|arc| {
                    crate::interrupt::tick();
                    outer.encloses(arc.0)
                })
        };
        if starts_inside(self, other) || starts_inside(other, self) {
            return Some(0.0);
        }
        let balls = || (0..self.balls.len()).flat_map(|ours| (0..other.balls.len()).map(move |theirs| (ours, theirs)));
        // A ball's centre is on its shape, so the nearest points are at most this far apart.
        let centres = balls().map(|(ours, theirs)| self.balls[ours].centre.chord_squared(other.balls[theirs].centre));
        let mut bound = centres.fold(f64::INFINITY, f64::min).sqrt();
        let mut nearest: Option<(f64, Vector, Vector)> = None;
        for (ours, theirs) in balls() {
            crate::interrupt::tick();
            if self.balls[ours].gap(other.balls[theirs]) > bound {
                continue;
            }
            let theirs = &other.arcs[other.arcs_in(theirs)];
            for (ours, theirs) in
                self.arcs[self.arcs_in(ours)].iter().flat_map(|ours| theirs.iter().map(|theirs| (*ours, *theirs)))
            {
                if ours.crosses(theirs) {
                    return Some(0.0);
                }
                for (end, arc) in [(ours.0, theirs), (ours.1, theirs), (theirs.0, ours), (theirs.1, ours)] {
                    let foot = if arc.0 == arc.1 { arc.0 } else { arc.nearest_to(end) };
                    let chord = end.chord_squared(foot).sqrt();
                    if chord > bound + 1e-9 {
                        continue;
                    }
                    bound = bound.min(chord);
                    let angle = end.angle(foot);
                    if nearest.is_none_or(|(least, ..)| angle < least) {
                        nearest = Some((angle, end, foot));
                    }
                }
            }
        }
        nearest.map(|(angle, from, to)| match earth {
            Earth::Sphere => angle * SPHERE_RADIUS,
            Earth::Spheroid => spheroid_metres(from.coord(), to.coord()),
        })
    }

    /// A centre and a radius in metres that hold the whole shape, if it is small enough for that
    /// to be of use.
    pub(crate) fn cap(&self) -> Option<(Coord, f64)> {
        let centre = self.arcs.first()?.0;
        let angle = self.arcs.iter().map(|arc| centre.angle(arc.0).max(centre.angle(arc.1))).fold(0.0, f64::max);
        (angle < 1.0).then(|| (centre.coord(), angle * SPHERE_RADIUS * 1.01))
    }
}

/// A ring bounds the smaller of its two sides. The triangles between its edges and the place opposite a point add up to
/// the area of the side that lacks the point.
fn is_on_smaller_side(ring: &LineString, point: Vector) -> bool {
    let apex = Vector(point.0.map(|part| -part));
    let area = |edge: geo::Line| {
        let (from, to) = (Vector::of(edge.start), Vector::of(edge.end));
        2.0 * apex.dot(from.normal(to)).atan2(1.0 + apex.dot(from) + from.dot(to) + to.dot(apex))
    };
    ring.lines().map(area).sum::<f64>().abs() > std::f64::consts::TAU + 1e-9
}

pub fn spheroid_metres(from: Coord, to: Coord) -> f64 {
    SPHEROID.inverse(from.y, from.x, to.y, to.x)
}

#[inline]
pub fn sphere_metres(from: Coord, to: Coord) -> f64 {
    Vector::of(from).angle(Vector::of(to)) * SPHERE_RADIUS
}

/// [`sphere_metres`] for many pairs. A point that the pair before had, as along a track, is not converted again.
pub fn sphere_metres_of_pairs() -> impl FnMut(Coord, Coord) -> f64 {
    let mut last = [(Coord::zero(), Vector::of(Coord::zero())); 2];
    move |from, to| {
        let known = |point: Coord| last.into_iter().find(|(own, _)| *own == point);
        last = [from, to].map(|point| known(point).unwrap_or_else(|| (point, Vector::of(point))));
        last[0].1.angle(last[1].1) * SPHERE_RADIUS
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn balls_change_no_distance() {
        let mut random = StdRng::seed_from_u64(21);
        let shape = |random: &mut StdRng| {
            let step = *[1e-4, 0.3, 20.0].choose(random).unwrap();
            let mut at = Coord { x: random.random_range(-9.0..9.0) * step, y: random.random_range(-3.0..3.0) * step };
            let walk = (0..*[1, 3, 40, 70].choose(random).unwrap()).map(|_| {
                at = at + Coord { x: random.random_range(-step..step), y: random.random_range(-step..step) };
                at
            });
            let line = LineString::from_iter(walk);
            Geography::new(&match line.0[..] {
                [only] => geo::Point(only).into(),
                _ if random.random() => line.into(),
                _ => Polygon::new(line, Vec::new()).into(),
            })
        };
        for _ in 0..1000 {
            let mut shapes = [shape(&mut random), shape(&mut random)];
            let distance = shapes[0].distance(&shapes[1], Earth::Spheroid).unwrap();
            for ball in shapes.iter_mut().flat_map(|shape| &mut shape.balls) {
                ball.radius = f64::MAX;
            }
            assert_eq!(Some(distance), shapes[0].distance(&shapes[1], Earth::Spheroid));
        }
    }
}
