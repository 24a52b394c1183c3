//! A geometry as a tree whose vertices have their Z and M, for the functions that move, drop or add vertices.

use geo::{Coord, Geometry, GeometryCollection, LineString, MultiLineString, MultiPoint, MultiPolygon, Point, Polygon};
use stardb_storage::ShapeKind;
use stardb_storage::space::Shape;

/// Z and M are 0 in a geometry that lacks them.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub struct Vertex {
    pub x: f64,
    pub y: f64,
    pub z: f64,
    pub m: f64,
}

impl From<Coord> for Vertex {
    fn from(Coord { x, y }: Coord) -> Self {
        Self { x, y, z: 0.0, m: 0.0 }
    }
}

impl Vertex {
    pub fn coord(&self) -> Coord {
        Coord { x: self.x, y: self.y }
    }

    pub fn ordinates(&self) -> [f64; 4] {
        [self.x, self.y, self.z, self.m]
    }

    pub fn of([x, y, z, m]: [f64; 4]) -> Self {
        Self { x, y, z, m }
    }

    /// The vertex that is a fraction of the way to another.
    pub fn towards(&self, other: &Self, fraction: f64) -> Self {
        let (from, to) = (self.ordinates(), other.ordinates());
        Self::of(std::array::from_fn(|axis| from[axis] + (to[axis] - from[axis]) * fraction))
    }

    /// In the plane.
    pub fn distance_squared(&self, other: &Self) -> f64 {
        (self.x - other.x).powi(2) + (self.y - other.y).powi(2)
    }

    /// In the plane.
    pub fn distance(&self, other: &Self) -> f64 {
        self.distance_squared(other).sqrt()
    }

    pub fn distance_in_space(&self, other: &Self) -> f64 {
        (self.distance_squared(other) + (self.z - other.z).powi(2)).sqrt()
    }

    /// How far along an edge its nearest point is, from 0 to 1.
    pub fn fraction_along(&self, from: &Self, to: &Self) -> f64 {
        let length_squared = from.distance_squared(to);
        let along = (self.x - from.x) * (to.x - from.x) + (self.y - from.y) * (to.y - from.y);
        if length_squared > 0.0 { (along / length_squared).clamp(0.0, 1.0) } else { 0.0 }
    }

    pub fn nearest_on(&self, from: &Self, to: &Self) -> Self {
        match self.fraction_along(from, to) {
            1.0 => *to,
            fraction => from.towards(to, fraction),
        }
    }
}

pub type Path = Vec<Vertex>;

/// Twice the area of a ring, which is positive if it runs counterclockwise.
pub fn signed_area(ring: &[Vertex]) -> f64 {
    let Some(origin) = ring.first() else { return 0.0 };
    ring.array_windows().map(|[a, b]| (a.x - origin.x) * (b.y - origin.y) - (b.x - origin.x) * (a.y - origin.y)).sum()
}

#[derive(Debug, Clone, PartialEq)]
pub enum Figure {
    Point(Option<Vertex>),
    Line(Path),
    /// The outline and then the holes.
    Polygon(Vec<Path>),
    Many(ShapeKind, Vec<Figure>),
}

impl From<Vertex> for Figure {
    fn from(vertex: Vertex) -> Self {
        Self::Point(Some(vertex))
    }
}

/// The kinds that hold points, lines and polygons.
pub const MULTI_KINDS: [ShapeKind; 3] = [ShapeKind::MultiPoint, ShapeKind::MultiLineString, ShapeKind::MultiPolygon];

impl Figure {
    /// The empty point, line or polygon.
    pub fn empty(dimension: usize) -> Self {
        match dimension {
            0 => Self::Point(None),
            1 => Self::Line(Vec::new()),
            _ => Self::Polygon(Vec::new()),
        }
    }

    /// The line through some places.
    pub fn through(places: Vec<Coord>) -> Self {
        Self::Line(places.into_iter().map(Vertex::from).collect())
    }

    /// The simplest figure that has some points, lines and polygons, if there are any.
    pub fn simplest(mut parts: Vec<Self>) -> Option<Self> {
        if parts.len() < 2 {
            return parts.pop();
        }
        let dimension = parts[0].dimension();
        let is_uniform = parts.iter().all(|part| part.dimension() == dimension && !matches!(part, Self::Many(..)));
        Some(Self::Many(if is_uniform { MULTI_KINDS[dimension] } else { ShapeKind::GeometryCollection }, parts))
    }

    pub fn kind(&self) -> ShapeKind {
        match self {
            Self::Many(kind, _) => *kind,
            simple => [ShapeKind::Point, ShapeKind::LineString, ShapeKind::Polygon][simple.dimension()],
        }
    }

    pub fn dimension(&self) -> usize {
        match self {
            Self::Point(_) | Self::Many(ShapeKind::MultiPoint, _) => 0,
            Self::Line(_) | Self::Many(ShapeKind::MultiLineString, _) => 1,
            Self::Polygon(_) | Self::Many(ShapeKind::MultiPolygon, _) => 2,
            Self::Many(_, parts) => parts.iter().map(Self::dimension).max().unwrap_or(0),
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Point(point) => point.is_none(),
            Self::Line(line) => line.is_empty(),
            Self::Polygon(rings) => rings.is_empty(),
            Self::Many(_, parts) => parts.iter().all(Self::is_empty),
        }
    }

    /// The points, lines and polygons, however deep.
    pub fn into_simple(self) -> Vec<Self> {
        match self {
            Self::Many(_, parts) => parts.into_iter().flat_map(Self::into_simple).collect(),
            simple => vec![simple],
        }
    }

    /// The lines and the rings, and each point as a path of one vertex. None is empty.
    pub fn paths(&self) -> Vec<&[Vertex]> {
        let mut paths = Vec::new();
        self.each_path(&mut |path| paths.push(path));
        paths
    }

    fn each_path<'a>(&'a self, take: &mut impl FnMut(&'a [Vertex])) {
        match self {
            Self::Many(_, parts) => parts.iter().for_each(|part| part.each_path(take)),
            _ if self.is_empty() => {}
            Self::Point(point) => take(point.as_slice()),
            Self::Line(line) => take(line),
            Self::Polygon(rings) => rings.iter().for_each(|ring| take(ring)),
        }
    }

    pub fn vertices(&self) -> impl Iterator<Item = &Vertex> {
        self.paths().into_iter().flatten()
    }

    /// The least and the greatest of each ordinate.
    pub fn extent(&self) -> Option<[Vertex; 2]> {
        let mut corners = None;
        self.each_path(&mut |path| {
            let [mut low, mut high] = corners.unwrap_or([path[0].ordinates(); 2]);
            for given in path.iter().map(Vertex::ordinates) {
                low = std::array::from_fn(|axis| if given[axis] < low[axis] { given[axis] } else { low[axis] });
                high = std::array::from_fn(|axis| if given[axis] > high[axis] { given[axis] } else { high[axis] });
            }
            corners = Some([low, high]);
        });
        Some(corners?.map(Vertex::of))
    }

    /// Changes each point, line and polygon.
    pub fn edit(&mut self, change: &mut impl FnMut(&mut Self)) {
        match self {
            Self::Many(_, parts) => parts.iter_mut().for_each(|part| part.edit(change)),
            simple => change(simple),
        }
    }

    /// Changes each line and each ring, which is given with its place in its polygon.
    pub fn edit_paths(&mut self, mut change: impl FnMut(&mut Path, Option<usize>)) {
        self.edit(&mut |part| match part {
            Self::Line(line) => change(line, None),
            Self::Polygon(rings) => rings.iter_mut().enumerate().for_each(|(place, ring)| change(ring, Some(place))),
            _ => {}
        });
    }

    pub fn edit_vertices(&mut self, mut change: impl FnMut(&mut Vertex)) {
        self.edit(&mut |part| match part {
            Self::Point(point) => point.iter_mut().for_each(&mut change),
            Self::Line(line) => line.iter_mut().for_each(&mut change),
            Self::Polygon(rings) => rings.iter_mut().flatten().for_each(&mut change),
            Self::Many(..) => {}
        });
    }

    /// Drops the lines and the rings that have too few vertices, and the parts that are empty.
    pub fn drop_collapsed(&mut self) {
        match self {
            Self::Line(line) if line.len() < 2 => line.clear(),
            Self::Polygon(rings) if rings.first().is_some_and(|outline| outline.len() < 4) => rings.clear(),
            Self::Polygon(rings) => rings.retain(|ring| ring.len() >= 4),
            Self::Many(_, parts) => parts.retain_mut(|part| {
                part.drop_collapsed();
                !part.is_empty()
            }),
            _ => {}
        }
    }

    /// Makes outlines run one way, and holes the other.
    pub fn orient(&mut self, is_clockwise: bool) {
        self.edit_paths(|ring, place| {
            if place.is_some_and(|place| (signed_area(ring) <= 0.0) != (is_clockwise == (place == 0))) {
                ring.reverse();
            }
        });
    }

    pub fn of(geometry: &Geometry) -> Self {
        let path = |line: &LineString| line.0.iter().map(|coord| Vertex::from(*coord)).collect::<Path>();
        let point = |point: &Point| Self::Point((!(point.x().is_nan() && point.y().is_nan())).then(|| point.0.into()));
        let polygon = |polygon: &Polygon| {
            let rings = std::iter::once(polygon.exterior()).chain(polygon.interiors());
            Self::Polygon(rings.filter(|ring| !ring.0.is_empty()).map(path).collect())
        };
        let parts = match geometry {
            Geometry::Point(one) => return point(one),
            Geometry::Line(one) => return Self::Line(path(&one.into())),
            Geometry::LineString(one) => return Self::Line(path(one)),
            Geometry::Polygon(one) => return polygon(one),
            Geometry::Rect(one) => return polygon(&one.to_polygon()),
            Geometry::Triangle(one) => return polygon(&one.to_polygon()),
            Geometry::MultiPoint(many) => many.iter().map(point).collect(),
            Geometry::MultiLineString(many) => many.iter().map(|line| Self::Line(path(line))).collect(),
            Geometry::MultiPolygon(many) => many.iter().map(polygon).collect(),
            Geometry::GeometryCollection(many) => many.iter().map(Self::of).collect(),
        };
        Self::Many(Shape::kind_of(geometry), parts)
    }

    pub fn geometry(&self) -> Geometry {
        fn all<T: TryFrom<Geometry>>(parts: &[Figure]) -> Vec<T> {
            parts.iter().filter_map(|part| part.geometry().try_into().ok()).collect()
        }
        let line = |path: &Path| LineString(path.iter().map(Vertex::coord).collect());
        match self {
            Self::Point(point) => point.map_or(Point::new(f64::NAN, f64::NAN), |point| point.coord().into()).into(),
            Self::Line(path) => line(path).into(),
            Self::Polygon(rings) => {
                let mut rings = rings.iter().map(line);
                Polygon::new(rings.next().unwrap_or_else(LineString::empty), rings.collect()).into()
            }
            Self::Many(ShapeKind::MultiPoint, parts) => MultiPoint(all(parts)).into(),
            Self::Many(ShapeKind::MultiLineString, parts) => MultiLineString(all(parts)).into(),
            Self::Many(ShapeKind::MultiPolygon, parts) => MultiPolygon(all(parts)).into(),
            Self::Many(_, parts) => Geometry::GeometryCollection(GeometryCollection(all(parts))),
        }
    }
}
