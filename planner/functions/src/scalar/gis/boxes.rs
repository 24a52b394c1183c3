//! The operators on bounding boxes, which PostGIS keeps as reals.

use stardb_storage::space::{Overlap, Rect};
use stardb_types::Result;

use super::values::read;
use crate::function::{Args, FunctionRegistry};
use crate::scalar::postgis::{real_below, real_bounds};

pub(super) fn register(functions: &mut FunctionRegistry) {
    in_the_plane(functions);
    type Test = fn([f64; 2], [f64; 2]) -> bool;
    let operators: [(&str, Test); 4] = [
        ("&&&", |[low, high], other| low <= other[1] && other[0] <= high),
        ("~~", |[low, high], other| low <= other[0] && other[1] <= high),
        ("@@", |[low, high], other| other[0] <= low && high <= other[1]),
        ("~~=", |own, other| own == other),
    ];
    for (name, holds) in operators {
        functions.add(name, "geometry, geometry -> bool", move |args| {
            Ok(match (ranges(args, 0)?, ranges(args, 1)?) {
                (Some(own), Some(other)) => own
                    .into_iter()
                    .zip(other)
                    .filter_map(|(own, other)| own.zip(other))
                    .all(|(own, other)| holds(own, other)),
                (own, other) => name == "~~=" && own == other,
            }
            .into())
        });
    }
}

/// The least and the greatest of each ordinate that an argument has, unless it is empty.
fn ranges(args: &Args, position: usize) -> Result<Option<[Option<[f64; 2]>; 4]>> {
    let (figure, frame) = read(args, position)?;
    let are_given = [true, true, frame.dimensions.has_z, frame.dimensions.has_m];
    Ok(figure.extent().map(|[low, high]| {
        let range = |axis: usize| [real_below(low.ordinates()[axis]), -real_below(-high.ordinates()[axis])];
        std::array::from_fn(|axis| are_given[axis].then(|| range(axis)))
    }))
}

fn in_the_plane(functions: &mut FunctionRegistry) {
    type Test = fn(&Rect, &Rect) -> bool;
    let operators: [(&str, Test); 11] = [
        ("~=", |own, other| own == other),
        ("~", |own, other| own.overlap(other) == Overlap::Inside),
        ("@", |own, other| other.overlap(own) == Overlap::Inside),
        ("<<", |own, other| own.east < other.west),
        (">>", |own, other| own.west > other.east),
        ("&<", |own, other| own.east <= other.east),
        ("&>", |own, other| own.west >= other.west),
        ("<<|", |own, other| own.north < other.south),
        ("|>>", |own, other| own.south > other.north),
        ("&<|", |own, other| own.north <= other.north),
        ("|&>", |own, other| own.south >= other.south),
    ];
    for (name, holds) in operators {
        functions.add(name, "geometry, geometry -> bool", move |args| {
            Ok(match (real_bounds(&args.shape(0)?.geometry), real_bounds(&args.shape(1)?.geometry)) {
                (Some(own), Some(other)) => holds(&own, &other),
                (own, other) => name == "~=" && own == other,
            }
            .into())
        });
    }
}
