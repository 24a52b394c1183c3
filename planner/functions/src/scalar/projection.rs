//! The plane that PostGIS works in for a geography: a UTM zone, an equal-area one for a larger shape, or Mercator's.

use geo::{Coord, CoordsIter, Geometry, MapCoords};
use proj4rs::Proj;
use stardb_types::{Code, Error, Result};

type Vector = [f64; 3];

pub(super) struct Plane {
    globe: Proj,
    plane: Proj,
}

fn failed(error: proj4rs::errors::Error) -> Error {
    Code::InvalidParameterValue.error(format_args!("the geography cannot be projected: {error}"))
}

fn normalized(vector: Vector) -> Vector {
    let length = vector.iter().map(|part| part * part).sum::<f64>().sqrt();
    vector.map(|part| if length > 0.0 { part / length } else { 0.0 })
}

fn latitude([.., z]: Vector) -> f64 {
    z.clamp(-1.0, 1.0).asin().to_degrees()
}

/// The centre, the width and the height in degrees, of the box in space round a geography's vertices.
fn extent(geometry: &Geometry) -> (Coord, f64, f64) {
    let mut least = [f64::MAX; 3];
    let mut most = [f64::MIN; 3];
    for point in geometry.coords_iter() {
        let [x, y] = [point.x, point.y].map(f64::to_radians);
        for (axis, part) in [y.cos() * x.cos(), y.cos() * x.sin(), y.sin()].into_iter().enumerate() {
            least[axis] = least[axis].min(part);
            most[axis] = most[axis].max(part);
        }
    }
    let corner = |number: usize| {
        normalized(std::array::from_fn(|axis| if number >> axis & 1 == 0 { least[axis] } else { most[axis] }))
    };
    let corners: [Vector; 8] = std::array::from_fn(corner);
    let centre = normalized(std::array::from_fn(|axis| corners.iter().map(|corner| corner[axis]).sum()));
    let between = |[a, b, _]: Vector, [c, d, _]: Vector| (a * d - b * c).atan2(a * c + b * d).abs().to_degrees();
    let pairs = || corners.iter().flat_map(|own| corners.iter().map(move |other| (*own, *other)));
    let width = pairs().map(|(own, other)| between(own, other)).fold(0.0, f64::max);
    let height = pairs().map(|(own, other)| latitude(own) - latitude(other)).fold(0.0, f64::max);
    (Coord { x: centre[1].atan2(centre[0]).to_degrees(), y: latitude(centre) }, width, height)
}

fn definition(geometry: &Geometry) -> String {
    let (centre, width, height) = extent(geometry);
    let band = (centre.y / 30.0).floor();
    let middle = 30.0 * band + 15.0;
    let zone_width = [30.0, 45.0, 90.0][(middle.abs() as usize / 30).min(2)];
    if centre.y.abs() > 70.0 && height < 45.0 {
        format!("+proj=laea {}", if centre.y > 0.0 { "+lat_0=90 +lon_0=-40" } else { "+lat_0=-90 +lon_0=0" })
    } else if width < 6.0 {
        let zone = ((centre.x + 180.0) / 6.0).floor().min(59.0) + 1.0;
        format!("+proj=utm +zone={zone}{}", if centre.y < 0.0 { " +south" } else { "" })
    } else if height < 25.0 && width < zone_width {
        format!("+proj=laea +lat_0={middle} +lon_0={}", ((centre.x / zone_width).floor() + 0.5) * zone_width)
    } else {
        "+proj=merc".to_owned()
    }
}

impl Plane {
    /// The geography must have a vertex.
    pub fn for_geography(geometry: &Geometry) -> Result<Self> {
        let on_spheroid =
            |definition: &str| Proj::from_proj_string(&format!("{definition} +ellps=WGS84")).map_err(failed);
        Ok(Self { globe: on_spheroid("+proj=longlat")?, plane: on_spheroid(&definition(geometry))? })
    }

    pub fn project(&self, geometry: &Geometry) -> Result<Geometry> {
        geometry.try_map_coords(|point| {
            let mut point = (point.x.to_radians(), point.y.to_radians(), 0.0);
            proj4rs::transform::transform(&self.globe, &self.plane, &mut point).map_err(failed)?;
            Ok(Coord { x: point.0, y: point.1 })
        })
    }

    pub fn unproject(&self, geometry: &Geometry) -> Result<Geometry> {
        geometry.try_map_coords(|point| {
            let mut point = (point.x, point.y, 0.0);
            proj4rs::transform::transform(&self.plane, &self.globe, &mut point).map_err(failed)?;
            Ok(Coord { x: point.0.to_degrees(), y: point.1.to_degrees() })
        })
    }
}
