//! ST_GeometricMedian, which a stray point moves less than it does a centroid.

use stardb_storage::{ShapeKind, interrupt};
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::figure::{Figure, Vertex};
use super::values::read;
use crate::function::{Args, FunctionRegistry};

const MEDIAN_ROUNDS: i64 = 10_000;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_geometricmedian", "geometry, float8?, int4?, bool? -> geometry", median).takes_nulls().named(&[
        ("g", ""),
        ("tolerance", "1e-8"),
        ("max_iter", "10000"),
        ("fail_if_not_converged", "false"),
    ]);
}

/// The place whose distances from some points, each times its M, have the least sum. By Weiszfeld's method, with Vardi and
/// Zhang's step away from a given point.
fn median(args: &Args) -> Result<Value<'static>> {
    if args[0].is_null() {
        return Ok(Value::Null);
    }
    let (figure, frame) = read(args, 0)?;
    let mut points = Vec::from_iter(
        figure.vertices().map(|point| Vertex { m: if frame.dimensions.has_m { point.m } else { 1.0 }, ..*point }),
    );
    let given = |position: usize| args.get(position).filter(|value| !value.is_null());
    let size = figure.extent().map_or(0.0, |[low, high]| (high.x - low.x).min(high.y - low.y));
    let tolerance = given(1).map_or((size * 1e-6).max(1e-8), Value::float);
    let rounds = given(2).map_or(MEDIAN_ROUNDS, Value::int);
    if !matches!(figure.kind(), ShapeKind::Point | ShapeKind::MultiPoint) {
        bail!(InvalidParameterValue, "ST_GeometricMedian takes a point or a multipoint");
    } else if tolerance < 0.0 || rounds < 0 || points.iter().any(|point| point.m < 0.0) {
        bail!(InvalidParameterValue, "the weights, the tolerance and the iterations must not be negative");
    }
    points.retain(|point| point.m > 0.0);
    let mean = |weight: &dyn Fn(&Vertex) -> f64| {
        let mut sum = [0.0; 4];
        for point in &points {
            let weight = weight(point);
            sum = [sum[0] + point.x * weight, sum[1] + point.y * weight, sum[2] + point.z * weight, sum[3] + weight];
        }
        (Vertex::of(sum.map(|part| part / sum[3])), sum[3])
    };
    let (mut median, mut step) = (mean(&|point| point.m).0, f64::INFINITY);
    for _ in 0..rounds {
        interrupt::check();
        let weight_here = std::cell::Cell::new(0.0);
        let (next, weight) = mean(&|point| match point.distance_in_space(&median) {
            0.0 => {
                weight_here.set(weight_here.get() + point.m);
                0.0
            }
            distance => point.m / distance,
        });
        let distance = next.distance_in_space(&median);
        let share = (1.0 - weight_here.get() / (weight * distance)).max(0.0);
        step = if share > 0.0 { distance * share } else { 0.0 };
        if step <= tolerance {
            break;
        }
        median = median.towards(&next, share);
    }
    if step > tolerance && given(3).is_some_and(Value::bool) {
        bail!(InvalidParameterValue, "the median was not found within {tolerance} in {rounds} iterations");
    }
    Ok(frame.without_measures().value(&Figure::Point((!points.is_empty()).then_some(median))))
}
