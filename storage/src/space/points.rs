//! Columns of points in longitude and latitude, as geometry values and as plain floats.

use arrow::array::{Array, AsArray, LargeBinaryArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};

use super::{POINT_BYTES, read_point, write_point};

pub fn point_array(x: &[f64], y: &[f64], nulls: Option<NullBuffer>) -> LargeBinaryArray {
    let points: Vec<_> = x.iter().zip(y).map(|(x, y)| write_point(*x, *y)).collect();
    let offsets = OffsetBuffer::from_repeated_length(POINT_BYTES, points.len());
    LargeBinaryArray::new(offsets, points.into_flattened().into(), nulls)
}

/// Whether a value is what [`write_point`] gives.
#[inline]
pub fn is_plain_point(value: &[u8]) -> bool {
    value.len() == POINT_BYTES && value.first_chunk::<9>() == write_point(0.0, 0.0).first_chunk()
}

/// The x and the y of each geometry or geography, if all are NULL or [plain](is_plain_point) and finite points. A NULL
/// gets zeros.
pub fn coordinates_of(array: &dyn Array) -> Option<[Vec<f64>; 2]> {
    fn of_values<'a>(values: impl ExactSizeIterator<Item = Option<&'a [u8]>>) -> Option<[Vec<f64>; 2]> {
        let mut xs = vec![0.0; values.len()];
        let mut ys = vec![0.0; values.len()];
        for (value, (x, y)) in values.zip(xs.iter_mut().zip(&mut ys)) {
            if let Some(value) = value {
                (*x, *y) =
                    read_point(value).filter(|(x, y)| is_plain_point(value) && x.is_finite() && y.is_finite())?;
            }
        }
        Some([xs, ys])
    }
    match array.as_binary_opt::<i64>() {
        Some(geometries) => of_values(geometries.iter()),
        None => of_values(array.as_binary_view_opt()?.iter()),
    }
}
