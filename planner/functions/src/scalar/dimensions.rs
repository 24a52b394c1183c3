//! PostGIS's functions that set and read the height Z and the measure M of a shape's vertices.

use geo::{CoordsIter, Geometry, Point};
use stardb_storage::Dimensions;
use stardb_storage::space::Shape;
use stardb_types::bail;
use stardb_types::value::Value;

use super::postgis::srid_argument;
use crate::function::{Args, FunctionRegistry};

const Z: Dimensions = Dimensions { has_z: true, has_m: false };
const M: Dimensions = Dimensions { has_z: false, has_m: true };
const ZM: Dimensions = Dimensions { has_z: true, has_m: true };

/// A shape with other dimensions. An ordinate that it lacks gets the value `fill`.
pub(super) fn with_dimensions(shape: Shape, wanted: Dimensions, fill: f64) -> Shape {
    let own = shape.dimensions;
    let mut extras = Vec::new();
    for vertex in 0..shape.geometry.coords_count() {
        let given = &shape.extras[vertex * own.extra()..][..own.extra()];
        extras.extend(wanted.has_z.then(|| if own.has_z { given[0] } else { fill }));
        extras.extend(wanted.has_m.then(|| if own.has_m { given[given.len() - 1] } else { fill }));
    }
    Shape { dimensions: wanted, extras, ..shape }
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    for (names, dimensions) in
        [(["st_makepoint", "st_pointz"], Z), (["st_makepointm", "st_pointm"], M), (["st_makepoint", "st_pointzm"], ZM)]
    {
        let count = 2 + dimensions.extra();
        let ordinates = vec!["float8"; count].join(", ");
        let point = move |args: &Args| {
            let geometry = Point::new(args[0].float(), args[1].float()).into();
            let extras = args[2..count].iter().map(Value::float).collect();
            Ok(Shape { geometry, srid: srid_argument(args, count, 0), dimensions, extras }.encode().into())
        };
        functions.add(names[0], &format!("{ordinates} -> geometry"), point);
        functions.add(names[1], &format!("{ordinates}, int4? -> geometry"), point).named(match dimensions {
            Z => &[("xcoordinate", ""), ("ycoordinate", ""), ("zcoordinate", ""), ("srid", "0")],
            M => &[("xcoordinate", ""), ("ycoordinate", ""), ("mcoordinate", ""), ("srid", "0")],
            _ => &[("xcoordinate", ""), ("ycoordinate", ""), ("zcoordinate", ""), ("mcoordinate", ""), ("srid", "0")],
        });
    }
    for (name, fill, dimensions) in [
        ("st_force2d", "", Dimensions::XY),
        ("st_force3d", ", float8?", Z),
        ("st_force3dz", ", float8?", Z),
        ("st_force3dm", ", float8?", M),
        ("st_force4d", "", ZM),
    ] {
        functions.add(name, &format!("geometry{fill} -> geometry"), move |args| {
            Ok(with_dimensions(args.shape(0)?, dimensions, args.get(1).map_or(0.0, Value::float)).encode().into())
        });
    }
    for (name, dimension) in [("st_z", Z), ("st_m", M)] {
        functions.add(name, "geometry -> float8", move |args| {
            let shape = args.shape(0)?;
            if !matches!(shape.geometry, Geometry::Point(_)) {
                bail!(InvalidParameterValue, "the argument of {name} must be a point");
            }
            Ok(with_dimensions(shape, dimension, f64::NAN).extras.pop().filter(|value| !value.is_nan()).into())
        });
    }
    for (name, extreme) in [("st_zmin", f64::min as fn(f64, f64) -> f64), ("st_zmax", f64::max)] {
        functions.add(name, "geometry -> float8", move |args| {
            Ok(with_dimensions(args.shape(0)?, Z, 0.0).heights().reduce(extreme).filter(|value| !value.is_nan()).into())
        });
    }
    for name in ["st_ndims", "st_coorddim"] {
        functions.add(name, "geometry -> int2", |args| Ok((2 + args.shape(0)?.dimensions.extra() as i64).into()));
    }
    functions.add("st_zmflag", "geometry -> int2", |args| Ok(args.shape(0)?.dimensions.bits().into()));
}
