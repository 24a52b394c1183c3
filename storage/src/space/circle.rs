//! The points within some metres of a centre, on the WGS 84 spheroid.
//!
//! A geodesic is costly. But the spheroid's radius of curvature lies between two known values, so
//! the angle on a sphere bounds the distance from both sides and settles all but a thin ring.

use std::f64::consts::PI;

use geo::{Coord, LineString, Polygon};
use geographiclib_rs::{DirectGeodesic, InverseGeodesic};

use super::geodesy::SPHEROID;
use super::{Overlap, Rect, on_globe, onto_globe};

const LEAST_RADIUS: f64 = 6_335_400.0;
const GREATEST_RADIUS: f64 = 6_399_700.0;
/// Absorbs the rounding of an angle, which is worst near the antipode.
const SLACK_RADIANS: f64 = 1e-7;
/// A WKB type number that no standard uses.
const TAG: [u8; 5] = [1, 0xFF, 0, 0, 0];
const OUTLINE_VERTICES: u32 = 128;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Circle {
    lon: f64,
    lat: f64,
    metres: f64,
}

impl Circle {
    /// `None` unless the centre is on the globe and the radius is a distance.
    pub fn new(lon: f64, lat: f64, metres: f64) -> Option<Self> {
        (on_globe(lon, lat) && metres >= 0.0 && metres.is_finite()).then_some(Self { lon, lat, metres })
    }

    /// The circle as a geometry value.
    pub fn to_bytes(self) -> Vec<u8> {
        let numbers = [self.lon, self.lat, self.metres].map(f64::to_le_bytes);
        [&TAG, numbers.as_flattened()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes.strip_prefix(&TAG)?.as_chunks() {
            (&[lon, lat, metres], []) => {
                let [lon, lat, metres] = [lon, lat, metres].map(f64::from_le_bytes);
                Self::new(lon, lat, metres)
            }
            _ => None,
        }
    }

    #[inline(never)]
    pub fn covers(&self, x: f64, y: f64) -> bool {
        if !(x.is_finite() && y.is_finite()) {
            return false;
        }
        let (x, y) = onto_globe(x, y);
        match self.overlap_around(x, y, 0.0) {
            Overlap::Inside => true,
            Overlap::Outside => false,
            Overlap::Border => {
                let metres: f64 = SPHEROID.inverse(self.lat, self.lon, y, x);
                metres <= self.metres
            }
        }
    }

    #[inline(never)]
    pub fn overlap(&self, rect: &Rect) -> Overlap {
        if !(on_globe(rect.west, rect.south) && on_globe(rect.east, rect.north)) {
            return Overlap::Border;
        }
        let (x, y) = (rect.west.midpoint(rect.east), rect.south.midpoint(rect.north));
        // Any point of the rectangle is reached along the centre's parallel and then a meridian.
        let reach = (rect.east - x) * y.to_radians().cos() + (rect.north - y);
        self.overlap_around(x, y, reach.to_radians())
    }

    /// Classifies the points within `reach` radians of a point.
    fn overlap_around(&self, x: f64, y: f64, reach: f64) -> Overlap {
        let haversine = |degrees: f64| (degrees.to_radians() / 2.0).sin().powi(2);
        let parallels = self.lat.to_radians().cos() * y.to_radians().cos();
        let chord = haversine(y - self.lat) + parallels * haversine(x - self.lon);
        let angle = 2.0 * chord.clamp(0.0, 1.0).sqrt().asin();
        if (angle + reach + SLACK_RADIANS) * GREATEST_RADIUS <= self.metres {
            Overlap::Inside
        } else if (angle - reach - SLACK_RADIANS) * LEAST_RADIUS > self.metres {
            Overlap::Outside
        } else {
            Overlap::Border
        }
    }

    /// A rectangle round every point on the globe that the circle covers.
    pub fn bounds(&self) -> Rect {
        let angle = (self.metres / LEAST_RADIUS + SLACK_RADIANS).min(PI);
        let (south, north) = (self.lat - angle.to_degrees(), self.lat + angle.to_degrees());
        let sine = angle.sin() / self.lat.to_radians().cos();
        let half_width = sine.min(1.0).asin().to_degrees();
        let wraps = south <= -90.0 || north >= 90.0 || self.lon.abs() + half_width >= 180.0;
        Rect {
            west: if wraps { -180.0 } else { self.lon - half_width },
            south,
            east: if wraps { 180.0 } else { self.lon + half_width },
            north,
        }
    }

    /// A polygon that stands for the circle wherever a geometry is shown or measured.
    pub fn polygon(&self) -> Polygon {
        let ring = (0..OUTLINE_VERTICES).map(|step| {
            let azimuth = -360.0 * f64::from(step) / f64::from(OUTLINE_VERTICES);
            let (y, x): (f64, f64) = SPHEROID.direct(self.lat, self.lon, azimuth, self.metres);
            let x = x - 360.0 * ((x - self.lon) / 360.0).round();
            Coord { x, y }
        });
        Polygon::new(LineString::from_iter(ring), Vec::new())
    }
}
