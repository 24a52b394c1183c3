//! The order of shapes, which in PostGIS follows a Hilbert curve through the centres of their boxes.

use stardb_storage::space::{Shape, WGS84};

use super::postgis::real_bounds;

/// Writes bytes that sort as a shape does, but for shapes that have the same box. Empty shapes come first.
pub(super) fn write_place(shape: &Shape, key: &mut Vec<u8>) {
    let Some(rect) = real_bounds(&shape.geometry) else { return key.push(0) };
    let (x, y) = (rect.west.midpoint(rect.east), rect.south.midpoint(rect.north));
    // Coordinates of a known range are moved between 1 and 2, where the bits of a real are evenly spaced.
    let (x, y) = match shape.srid {
        WGS84 => (1.5 + x / 512.0, 1.5 + y / 256.0),
        3857 | 3395 => (1.5 + x / 67_108_864.0, 1.5 + y / 67_108_864.0),
        _ => (x, y),
    };
    key.push(1);
    key.extend(hilbert_distance((y as f32).to_bits(), (x as f32).to_bits()).to_be_bytes());
    for side in [rect.west, rect.south, rect.east, rect.north] {
        key.extend(super::order::float_key(side));
    }
}

fn hilbert_distance(mut first: u32, mut second: u32) -> u64 {
    let mut distance = 0;
    for bit in (0..u32::BITS).rev() {
        let quadrant = (3 * (first >> bit & 1)) ^ (second >> bit & 1);
        distance = distance << 2 | u64::from(quadrant);
        (first, second) = match quadrant {
            0 => (second, first),
            3 => (!second, !first),
            _ => (first, second),
        };
    }
    distance
}
