//! How two geometries lie to each other: the nine intersections and their named patterns.

use foldhash::HashSet;
use geo::coordinate_position::{CoordPos, CoordinatePosition};
use geo::dimensions::Dimensions;
use geo::line_intersection::LineIntersection;
use geo::{CoordsIter, Geometry, HasDimensions, LineString, Relate};
use stardb_storage::space::{Overlap, Shape, crossings};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::set_operations::dissolved;
use super::values::read_planar;
use crate::function::{Args, FunctionRegistry};
use crate::scalar::postgis::bounds;
use stardb_storage::space::edges::{Edge, Edges, key};

const SIDES: [CoordPos; 3] = [CoordPos::Inside, CoordPos::OnBoundary, CoordPos::Outside];

/// For the interior, the boundary and the exterior of one geometry and of another: `F`, or the dimension of what they
/// share.
type Matrix = [u8; 9];

pub(super) fn register(functions: &mut FunctionRegistry) {
    let text = |matrix: Matrix| Value::from(String::from_iter(matrix.map(char::from)));
    functions.add("st_relate", "geometry, geometry -> text", move |args| Ok(text(relate(&operands(args)?))));
    functions.add("st_relate", "geometry, geometry, text -> bool", |args| {
        Ok(fits(&relate(&operands(args)?), pattern(&args[2])?).into())
    });
    functions.add("st_relate", "geometry, geometry, int4 -> text", move |args| match args[2].int() {
        1 => Ok(text(relate(&operands(args)?))),
        _ => Err(Error::unsupported("a boundary node rule other than 1, the standard's")),
    });
    functions
        .add("st_relatematch", "text, text -> bool", |args| Ok(fits(pattern(&args[0])?, pattern(&args[1])?).into()));
    /// The patterns of a relation, any of which makes it hold, given the dimensions of the two geometries.
    type Patterns = fn(Dimensions, Dimensions) -> &'static [&'static Matrix];
    let relations: [(&str, Patterns); 5] = [
        ("st_equals", |_, _| &[b"T*F**FFF*"]),
        ("st_containsproperly", |_, _| &[b"T**FF*FF*"]),
        ("st_touches", |_, _| &[b"FT*******", b"F**T*****", b"F***T****"]),
        ("st_crosses", |first, second| match first.cmp(&second) {
            std::cmp::Ordering::Less => &[b"T*T******"],
            std::cmp::Ordering::Greater => &[b"T*****T**"],
            _ if first == Dimensions::OneDimensional => &[b"0********"],
            _ => &[],
        }),
        ("st_overlaps", |first, second| match first {
            _ if first != second => &[],
            Dimensions::OneDimensional => &[b"1*T***T**"],
            _ => &[b"T*T***T**"],
        }),
    ];
    for (name, patterns) in relations {
        functions.add(name, "geometry, geometry -> bool", move |args| {
            let pair = operands(args)?;
            let (own, other) = match (bounds(&pair[0]), bounds(&pair[1])) {
                (Some(own), Some(other)) => (own, other),
                (own, other) => return Ok((name == "st_equals" && own == other).into()),
            };
            let patterns = patterns(pair[0].dimensions(), pair[1].dimensions());
            let is_possible = match name {
                "st_equals" if pair[0] == pair[1] => return Ok(true.into()),
                "st_equals" => own == other,
                "st_containsproperly" => own.overlap(&other) == Overlap::Inside,
                _ => !patterns.is_empty() && own.overlap(&other) != Overlap::Outside,
            };
            let matrix = is_possible.then(|| relate(&pair));
            Ok(matrix.is_some_and(|matrix| patterns.iter().any(|pattern| fits(&matrix, pattern))).into())
        });
    }
    functions.add("st_issimple", "geometry -> bool", |args| Ok(is_simple(&read_planar(args, 0)?.geometry).into()));
    functions.add("st_isring", "geometry -> bool", |args| match &read_planar(args, 0)?.geometry {
        geometry if bounds(geometry).is_none() => Ok(false.into()),
        geometry @ Geometry::LineString(line) => Ok((line.is_closed() && is_simple(geometry)).into()),
        _ => bail!(InvalidParameterValue, "the geometry must be a line"),
    });
}

/// The two arguments. A collection is dissolved, since the relation of overlapping parts is not defined.
fn operands(args: &Args) -> Result<[Geometry; 2]> {
    let (first, second) = (read_planar(args, 0)?, read_planar(args, 1)?);
    Shape::check_srids(first.effective_srid(), second.effective_srid())?;
    let uniform = |geometry: Geometry| match geometry {
        geometry if bounds(&geometry).is_none() => Ok(LineString::empty().into()),
        Geometry::GeometryCollection(_) => match dissolved(&geometry).geometry() {
            mixed @ Geometry::GeometryCollection(_) if mixed.dimensions() == Dimensions::TwoDimensional => {
                Err(Error::unsupported("relating a collection of polygons and other kinds"))
            }
            uniform => Ok(uniform),
        },
        geometry => Ok(geometry),
    };
    Ok([uniform(first.geometry)?, uniform(second.geometry)?])
}

fn pattern<'a>(value: &'a Value) -> Result<&'a Matrix> {
    match <&Matrix>::try_from(value.text().as_bytes()) {
        Ok(pattern) if pattern.iter().all(|entry| b"012TFtf*".contains(entry)) => Ok(pattern),
        _ => bail!(InvalidParameterValue, "a pattern of intersections is nine of 0, 1, 2, T, F and *"),
    }
}

fn fits(matrix: &Matrix, pattern: &Matrix) -> bool {
    matrix.iter().zip(pattern).all(|(entry, wanted)| match wanted.to_ascii_uppercase() {
        b'*' => true,
        b'T' => *entry != b'F',
        wanted => wanted == *entry,
    })
}

fn relate(pair: &[Geometry; 2]) -> Matrix {
    let [first, second] = pair;
    let transposed = |matrix: Matrix| std::array::from_fn(|entry| matrix[entry % 3 * 3 + entry / 3]);
    let plain = plainly_to_area(first, second).or_else(|| plainly_to_area(second, first).map(transposed));
    plain.unwrap_or_else(|| relate_by_graph(pair))
}

/// The matrix of a point and an area, or of a line or an area whose edges cross those of an area and nowhere just touch.
pub(super) fn plainly_to_area(geometry: &Geometry, area: &Geometry) -> Option<Matrix> {
    let is_area = |geometry: &Geometry| matches!(geometry, Geometry::Polygon(_) | Geometry::MultiPolygon(_));
    // geo takes a place where two polygons touch to be on neither.
    let side = |place: &geo::Coord| {
        let polygons = match area {
            Geometry::Polygon(one) => std::slice::from_ref(one),
            Geometry::MultiPolygon(many) => &many.0,
            _ => return None,
        };
        polygons
            .iter()
            .filter_map(|polygon| SIDES.iter().position(|side| *side == polygon.coordinate_position(place)))
            .min()
    };
    let only_crosses = || {
        let [own, other] = [geometry, area].map(crossings::paths).map(Edges::new);
        let mut has_crossed = false;
        let are_proper = own.all_meetings(&other, |_, _, meeting| {
            has_crossed = true;
            meeting.is_proper()
        });
        has_crossed && are_proper
    };
    match geometry {
        _ if !is_area(area) => None,
        Geometry::Point(point) => Some([*b"0FFFFF212", *b"F0FFFF212", *b"FF0FFF212"][side(&point.0)?]),
        Geometry::LineString(line) if only_crosses() => {
            let mut matrix = *b"101FFF212";
            for end in [line.0.first()?, line.0.last()?].into_iter().filter(|_| !line.is_closed()) {
                matrix[3 + side(end)?] = b'0';
            }
            Some(matrix)
        }
        _ => (is_area(geometry) && only_crosses()).then_some(*b"212101212"),
    }
}

pub(super) fn relate_by_graph([first, second]: &[Geometry; 2]) -> Matrix {
    crossings::reserve_for_overlay(&[first, second].map(crossings::paths).concat());
    let matrix = first.relate(second);
    std::array::from_fn(|entry| match matrix.get(SIDES[entry / 3], SIDES[entry % 3]) {
        Dimensions::Empty => b'F',
        Dimensions::ZeroDimensional => b'0',
        Dimensions::OneDimensional => b'1',
        Dimensions::TwoDimensional => b'2',
    })
}

/// Whether no point repeats, no ring meets itself, and lines meet only at ends of both.
fn is_simple(geometry: &Geometry) -> bool {
    match geometry {
        Geometry::GeometryCollection(parts) => parts.iter().all(is_simple),
        Geometry::Point(_) | Geometry::MultiPoint(_) => {
            HashSet::from_iter(geometry.coords_iter().map(key)).len() == geometry.coords_count()
        }
        _ => {
            let mut paths = Vec::from_iter(crossings::paths(geometry).into_iter().map(<[_]>::to_vec));
            paths.iter_mut().for_each(Vec::dedup);
            let edges = Edges::new(paths.iter().map(Vec::as_slice).collect());
            let are_rings = matches!(geometry, Geometry::Polygon(_) | Geometry::MultiPolygon(_));
            edges.all_meetings(&edges, |own, other, meeting| {
                let is_end = |edge: &Edge, place: geo::Coord| {
                    let path = &paths[edge.path];
                    let is_first = edge.position == 0 && place == edge.line.start;
                    let is_last = edge.position + 2 == path.len() && place == edge.line.end;
                    (is_first || is_last) && (own.path == other.path || path.first() != path.last())
                };
                are_rings && own.path != other.path
                    || matches!(meeting, LineIntersection::SinglePoint { intersection, .. }
                        if is_end(own, intersection) && is_end(other, intersection))
            })
        }
    }
}
