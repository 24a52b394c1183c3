//! Geometry values, the quadtree's cells, and regions prepared for testing many points.

mod cell;
mod circle;
pub mod crossings;
pub mod edges;
pub(crate) mod geodesy;
mod grid;
mod point_index;
mod points;
mod rect;
mod region;
mod shape;
mod shape_index;

pub use cell::{CellKey, CellRanges, DEPTH, FIRST_BUCKET, cell_at, cell_bounds, on_globe, onto_globe, point_key};
pub(crate) use cell::{KEY_BITS, bucket_key};
pub use circle::Circle;
pub use geodesy::{Earth, Geography, SPHERE_RADIUS, Vector, sphere_metres, sphere_metres_of_pairs, spheroid_metres};
pub use point_index::PointIndex;
pub use points::{coordinates_of, is_plain_point, point_array};
pub use rect::{Overlap, Rect};
pub use region::{Predicate, Region};
pub use shape::{Encoding, MAX_NESTING, POINT_BYTES, Shape, WGS84, read_point, write_point};
pub use shape_index::ShapeIndex;
