//! Kernels that work on whole columns of points. They leave any other shape to the functions' bodies.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array};
use arrow::buffer::NullBuffer;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use geo::Coord;
use multiversion::multiversion;
use stardb_storage::interrupt;
use stardb_storage::space::{coordinates_of, point_array};
use stardb_types::Result;

/// A column of points, or one point for all rows.
pub(super) struct Points {
    pub x: Vec<f64>,
    pub y: Vec<f64>,
    pub nulls: Option<NullBuffer>,
}

impl Points {
    pub fn of(column: &ColumnarValue, rows: usize) -> Option<Self> {
        match column {
            ColumnarValue::Array(array) => {
                coordinates_of(array).map(|[x, y]| Self { x, y, nulls: array.nulls().cloned() })
            }
            ColumnarValue::Scalar(value) => {
                let [x, y] = coordinates_of(&value.to_array().ok().filter(|_| !value.is_null())?)?;
                Some(Self { x: vec![x[0]; rows], y: vec![y[0]; rows], nulls: None })
            }
        }
    }

    fn iter(&self) -> impl Iterator<Item = Coord> {
        self.x.iter().zip(&self.y).map(|(x, y)| Coord { x: *x, y: *y })
    }
}

/// The kernel of `ST_X` for axis 0, and of `ST_Y` for axis 1.
pub(super) fn coordinate(axis: usize) -> impl Fn(&[ColumnarValue], usize) -> Result<Option<ArrayRef>> {
    move |columns, rows| {
        let values = |Points { x, y, nulls }| Float64Array::new(if axis == 0 { x } else { y }.into(), nulls);
        Ok(Points::of(&columns[0], rows).map(|points| Arc::new(values(points)) as ArrayRef))
    }
}

/// The kernel of a distance that takes just two points. `measure` gives the function for one batch.
pub(super) fn distance<M: FnMut(Coord, Coord) -> f64>(
    measure: impl Fn() -> M,
) -> impl Fn(&[ColumnarValue], usize) -> Result<Option<ArrayRef>> {
    move |columns, rows| {
        let mut between = measure();
        let [from, to] = columns else { return Ok(None) };
        let Some((from, to)) = Points::of(from, rows).zip(Points::of(to, rows)) else { return Ok(None) };
        let distances = from.iter().zip(to.iter()).map(|(from, to)| between(from, to)).collect();
        interrupt::check();
        Ok(Some(Arc::new(Float64Array::new(distances, NullBuffer::union(from.nulls.as_ref(), to.nulls.as_ref())))))
    }
}

/// The number of the nearest line of a grid to each value.
#[multiversion(targets = "simd")]
fn grid_lines(values: &mut [f64], size: f64) {
    for value in values {
        *value = (*value / size).round_ties_even();
    }
}

/// The width and the height of a grid's cells, given one or both as constants.
pub fn grid_size(sizes: &[&ScalarValue]) -> Option<[f64; 2]> {
    let size = |value: &ScalarValue| match value {
        ScalarValue::Float64(size) => size.filter(|size| (1e-6..1e6).contains(size)),
        _ => None,
    };
    Some([size(sizes.first()?)?, size(sizes.last()?)?])
}

/// For each point on the globe, a number that tells where `ST_SnapToGrid` puts it, given a [`grid_size`].
#[multiversion(targets = "simd")]
pub fn grid_cells(points: [Vec<f64>; 2], size: [f64; 2]) -> Vec<i64> {
    // Adding this leaves a whole number in a float's low bits, which takes no conversion.
    const SHIFT: f64 = (3_u64 << 51) as f64;
    let [mut x, mut y] = points;
    grid_lines(&mut x, size[0]);
    grid_lines(&mut y, size[1]);
    let mut cells = vec![0; x.len()];
    for ((cell, x), y) in cells.iter_mut().zip(&x).zip(&y) {
        *cell = ((x + SHIFT).to_bits() << 32 | (y + SHIFT).to_bits() & u64::from(u32::MAX)) as i64;
    }
    cells
}

/// The function that numbers a point's cell at a depth of the quadtree.
pub const QUADTREE_CELL: &str = "quadtree_cell";

pub(super) fn snapped(columns: &[ColumnarValue], rows: usize) -> Result<Option<ArrayRef>> {
    fn constant(column: &ColumnarValue) -> Option<&ScalarValue> {
        if let ColumnarValue::Scalar(value) = column { Some(value) } else { None }
    }
    let size = columns[1..].iter().map(constant).collect::<Option<Vec<_>>>().and_then(|sizes| grid_size(&sizes));
    let Some((mut points, size)) = Points::of(&columns[0], rows).zip(size) else { return Ok(None) };
    for (values, size) in [&mut points.x, &mut points.y].into_iter().zip(size) {
        grid_lines(values, size);
        values.iter_mut().for_each(|line| *line = *line * size + 0.0);
    }
    Ok(Some(Arc::new(point_array(&points.x, &points.y, points.nulls))))
}
