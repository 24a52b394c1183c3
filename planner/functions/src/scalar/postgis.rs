//! PostGIS's functions that read, write and take apart geometry.

use geo::{Coord, Geometry, Point, Validation};
use stardb_storage::space::crossings::each_path;
use stardb_storage::space::{Encoding, Rect, Shape, WGS84};
use stardb_types::value::Value;
use stardb_types::value::geometry::{self, rectangle};
use stardb_types::{Error, Result, bail};

use crate::function::{Args, FunctionRegistry};

const WKT_PLACES: i64 = 15;
pub(super) const GEOHASH_DIGITS: &[u8; 32] = b"0123456789bcdefghjkmnpqrstuvwxyz";
const MAX_GEOHASH: i64 = 20;

pub(super) fn value(geometry: impl Into<Geometry>, srid: i32) -> Result<Value<'static>> {
    Ok(Shape::new(geometry, srid).encode().into())
}

pub(super) fn bounds(geometry: &Geometry) -> Option<Rect> {
    let mut rect = Rect::EMPTY;
    each_path(geometry, &mut |path| rect = rect.union(&Rect::around(path.iter().map(Coord::x_y))));
    Some(rect).filter(|rect| !rect.is_empty())
}

/// The greatest real that is not above a number.
pub(super) fn real_below(number: f64) -> f64 {
    f64::from(if f64::from(number as f32) > number { (number as f32).next_down() } else { number as f32 })
}

/// The bounds as PostGIS keeps them: in reals, rounded outward.
pub(super) fn real_bounds(geometry: &Geometry) -> Option<Rect> {
    bounds(geometry).map(|rect| Rect {
        west: real_below(rect.west),
        south: real_below(rect.south),
        east: -real_below(-rect.east),
        north: -real_below(-rect.north),
    })
}

/// The rectangle of just the points that `&&` says overlap a value, unless the value is empty or huge.
pub fn overlapping_points(value: &[u8]) -> Option<Vec<u8>> {
    let Rect { west, south, east, north } = real_bounds(&Shape::decode(value).ok()?.geometry)?;
    // A point's own bounds are rounded outward too, so it overlaps from just after the real before each side.
    let low = |side: f64| f64::from((side as f32).next_down()).next_up();
    let rect = Rect { west: low(west), south: low(south), east: -low(-east), north: -low(-north) };
    [west, south, east, north]
        .iter()
        .all(|side| side.abs() < 1e30)
        .then(|| Shape::new(rectangle(&rect), WGS84).encode())
}

pub(super) fn srid_argument(args: &Args, position: usize, otherwise: i32) -> i32 {
    args.get(position).map_or(otherwise, |srid| srid.int().max(0) as i32)
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    input_and_output(functions);
    accessors(functions);

    functions.add("postgis_version", "text", |_| Ok("3.3 USE_GEOS=1 USE_PROJ=1 USE_STATS=1".into()));
    functions.add("postgis_lib_version", "text", |_| Ok("3.3.0".into()));
    // Clients read these to learn what they may call. They are the versions whose answers StarDB gives.
    functions.add("postgis_geos_version", "text", |_| Ok("3.11.0-CAPI-1.17.0".into()));
    functions.add("postgis_proj_version", "text", |_| Ok("9.1.0".into()));
    functions.add(
        "postgis_full_version",
        "text",
        |_| Ok(r#"POSTGIS="3.3.0 StarDB" GEOS="3.11.0" PROJ="9.1.0""#.into()),
    );
}

fn input_and_output(functions: &mut FunctionRegistry) {
    let with_srid =
        |shape: Shape, args: &Args| Ok(Shape { srid: srid_argument(args, 1, shape.srid), ..shape }.encode().into());
    for name in ["st_geomfromtext", "st_geometryfromtext", "st_geomfromewkt", "geomfromewkt"] {
        functions.add(name, "text, int4? -> geometry", move |args| with_srid(geometry::parse(args[0].text())?, args));
    }
    for name in ["st_geogfromtext", "st_geographyfromtext"] {
        functions.add(name, "text -> geography", move |args| with_srid(geometry::parse(args[0].text())?, args));
    }
    for name in ["st_geomfromwkb", "st_geomfromewkb"] {
        functions.add(name, "bytea, int4? -> geometry", move |args| with_srid(args.shape(0)?, args));
    }
    for source in ["text", "json", "jsonb"] {
        functions.add("st_geomfromgeojson", &format!("{source} -> geometry"), |args| {
            Ok(geometry::parse_geojson(args[0].text(), WGS84)?.encode().into())
        });
    }
    functions.add("st_geogfromwkb", "bytea -> geography", |args| {
        Ok(geometry::onto_globe(Shape { srid: WGS84, ..args.shape(0)? }).encode().into())
    });
    functions.add("geography", "geography -> geography", |args| Ok(args[0].clone().into_owned()));
    let places = |args: &Args| args.get(1).map_or(WKT_PLACES, Value::int).clamp(0, 30) as usize;
    for kind in ["geometry", "geography"] {
        functions.add("geometry", &format!("{kind} -> geometry"), |args| Ok(args[0].clone().into_owned()));
        let as_text = format!("{kind}, int4? -> text");
        functions.add("st_astext", &as_text, move |args| Ok(geometry::to_wkt(&args.shape(0)?, places(args)).into()));
        functions.add("st_asewkt", &as_text, move |args| Ok(geometry::to_ewkt(&args.shape(0)?, places(args)).into()));
        for (name, is_iso) in [("st_asbinary", true), ("st_asewkb", false)] {
            functions.add(name, &format!("{kind}, text? -> bytea"), move |args| {
                let is_little_endian = !args.get(1).is_some_and(|order| order.text().eq_ignore_ascii_case("xdr"));
                Ok(args.shape(0)?.encode_as(Encoding { is_iso, is_little_endian }).into())
            });
        }
        functions.add("st_geohash", &as_text, geohash);
    }
}

fn accessors(functions: &mut FunctionRegistry) {
    for (axis, (name, of)) in [("st_x", Point::x as fn(Point) -> f64), ("st_y", Point::y)].into_iter().enumerate() {
        functions
            .add(name, "geometry -> float8", move |args| match args.shape(0)?.geometry {
                Geometry::Point(point) => Ok((!(point.x().is_nan() && point.y().is_nan())).then(|| of(point)).into()),
                _ => bail!(InvalidParameterValue, "the argument of {name} must be a point"),
            })
            .kernel(super::points::coordinate(axis));
    }
    type Side = fn(Rect) -> f64;
    let sides: [(&str, Side); 4] = [
        ("st_xmin", |rect| rect.west),
        ("st_ymin", |rect| rect.south),
        ("st_xmax", |rect| rect.east),
        ("st_ymax", |rect| rect.north),
    ];
    for (position, (name, side)) in sides.into_iter().enumerate() {
        functions
            .add(name, "geometry -> float8", move |args| Ok(bounds(&args.shape(0)?.geometry).map(side).into()))
            .kernel(super::points::coordinate(position % 2));
    }
    for kind in ["geometry", "geography"] {
        functions.add("st_srid", &format!("{kind} -> int4"), |args| Ok(args.shape(0)?.srid.into()));
        functions.add("geometrytype", &format!("{kind} -> text"), |args| {
            let shape = args.shape(0)?;
            let suffix = if shape.dimensions.suffix() == "M" { "M" } else { "" };
            Ok(format!("{:?}{suffix}", shape.kind()).to_uppercase().into())
        });
    }
    functions.add("st_geometrytype", "geometry -> text", |args| Ok(format!("ST_{:?}", args.shape(0)?.kind()).into()));
    functions.add("st_isempty", "geometry -> bool", |args| Ok(bounds(&args.shape(0)?.geometry).is_none().into()));
    functions.add("st_isvalid", "geometry -> bool", |args| {
        let geometry = args.planar(0)?.geometry;
        Ok((bounds(&geometry).is_none() || geometry.is_valid()).into())
    });
    functions.add("&&", "geometry, geometry -> bool", |args| {
        let boxes = real_bounds(&args.shape(0)?.geometry).zip(real_bounds(&args.shape(1)?.geometry));
        Ok(boxes
            .is_some_and(|(first, second)| first.overlap(&second) != stardb_storage::space::Overlap::Outside)
            .into())
    });
    // The final step of `ST_Extent`, which is planned as two minimums and two maximums.
    functions.add("box of", "float8, float8, float8, float8 -> box2d", |args| {
        Ok(geometry::box_value([0, 1, 2, 3].map(|side| args[side].float())).into())
    });
    functions.add(
        "box3d",
        "geometry -> geometry",
        |_| Err(Error::unsupported("the function box3d").hint("Use box2d.")),
    );
    functions.add("st_makebox2d", "geometry, geometry -> box2d", |args| {
        match (args.shape(0)?.geometry, args.shape(1)?.geometry) {
            (Geometry::Point(a), Geometry::Point(b)) if !a.x().is_nan() && !b.x().is_nan() => {
                Shape::check_srids(args.shape(0)?.effective_srid(), args.shape(1)?.effective_srid())?;
                Ok(geometry::box_value([a.x().min(b.x()), a.y().min(b.y()), a.x().max(b.x()), a.y().max(b.y())]).into())
            }
            _ => bail!(InvalidParameterValue, "ST_MakeBox2D takes two points"),
        }
    });
}

fn geohash(args: &Args) -> Result<Value<'static>> {
    let Some(rect) = bounds(&args.shape(0)?.geometry) else { return Ok(Value::Null) };
    if rect.west < -180.0 || rect.east > 180.0 || rect.south < -90.0 || rect.north > 90.0 {
        bail!(InvalidParameterValue, "a geohash needs coordinates in degrees");
    }
    // Geohash crates stop at 60 bits. Bisection gives the 20 characters that PostGIS does.
    let hash = |x: f64, y: f64, length: i64| -> String {
        let mut axes = [(x, -180.0, 180.0), (y, -90.0, 90.0)];
        let mut digit = |_| {
            let mut digit = 0;
            for _ in 0..5 {
                let [(value, low, high), other] = axes;
                let middle = (low + high) / 2.0;
                digit = digit * 2 + usize::from(value >= middle);
                let half =
                    std::hint::select_unpredictable(value >= middle, (value, middle, high), (value, low, middle));
                axes = [other, half];
            }
            char::from(GEOHASH_DIGITS[digit])
        };
        (0..length).map(&mut digit).collect()
    };
    Ok(match args.get(1).map(Value::int).filter(|length| *length > 0) {
        Some(length) => hash(rect.west.midpoint(rect.east), rect.south.midpoint(rect.north), length.min(100)),
        None => {
            let (low, high) = (hash(rect.west, rect.south, MAX_GEOHASH), hash(rect.east, rect.north, MAX_GEOHASH));
            low.chars().zip(high.chars()).take_while(|(low, high)| low == high).map(|(shared, _)| shared).collect()
        }
    }
    .into())
}
