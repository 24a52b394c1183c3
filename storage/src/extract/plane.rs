//! The tangent plane of the unit sphere at a cell's centre. Great circles are straight on it, so it gives the distance
//! from a point of a small cell to a near edge without trigonometry.

use geo::Coord;

use crate::space::geodesy::{Arc, Vector};

/// How far from its centre, in radians, the plane's distances are the sphere's to a millionth.
const REACH: f64 = 1e-3;

#[derive(Debug)]
pub(super) struct Plane {
    centre: Coord,
    /// The length of a degree of longitude, in degrees of latitude.
    narrowing: f64,
    /// The most by which a distance is off.
    pub error: f32,
}

/// An edge as a line: its direction, its sideways offset from the centre, and where along it the edge starts and ends.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Line {
    direction: [f32; 2],
    offset: f32,
    extent: [f32; 2],
}

impl Plane {
    /// For points within a radius of the centre, and for edges that come within a reach of it.
    pub fn new(centre: Coord, radius: f64, reach: f64) -> Option<Self> {
        let latitude = centre.y.to_radians();
        let error = 2.0 * radius * radius * (1.0 + latitude.tan().abs()) + 1e-5 * (radius + reach);
        (radius + reach < REACH && centre.y.abs() < 85.0).then(|| Self {
            centre,
            narrowing: latitude.cos(),
            error: error as f32,
        })
    }

    #[inline]
    pub fn point(&self, x: f64, y: f64) -> [f32; 2] {
        [(x - self.centre.x) * self.narrowing, y - self.centre.y].map(|degrees| degrees.to_radians() as f32)
    }

    /// The lines of some edges, unless one has an end too far round the globe.
    pub fn lines(&self, arcs: impl Iterator<Item = Arc>) -> Option<Vec<Line>> {
        let up = Vector::of(self.centre);
        let east = Vector::of(Coord { x: self.centre.x + 90.0, y: 0.0 });
        let project =
            |end: Vector| (end.dot(up) > 0.5).then(|| [east, up.cross(east)].map(|axis| end.dot(axis) / end.dot(up)));
        let line = |Arc(from, to): Arc| {
            let (from, to) = (project(from)?, project(to)?);
            let (north, east) = (to[1] - from[1]).atan2(to[0] - from[0]).sin_cos();
            let extent = [from, to].map(|[x, y]| (x * east + y * north) as f32);
            Some(Line {
                direction: [east as f32, north as f32],
                offset: (from[1] * east - from[0] * north) as f32,
                extent,
            })
        };
        arcs.map(line).collect()
    }
}

impl Line {
    #[inline]
    pub fn distance_squared(&self, [x, y]: [f32; 2]) -> f32 {
        let [east, north] = self.direction;
        let along = x * east + y * north;
        let across = y * east - x * north - self.offset;
        let beyond = (self.extent[0] - along).max(along - self.extent[1]).max(0.0);
        across * across + beyond * beyond
    }
}
