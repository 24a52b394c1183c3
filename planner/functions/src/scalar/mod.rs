//! The scalar functions and operators whose answers must be PostgreSQL's, PostGIS's or STAR's.

pub mod arithmetic;
pub mod array;
pub mod extract;

mod buffer;
mod bytes;
mod decimal_math;
mod dimensions;
pub mod format;
pub mod gis;
mod h3;
pub mod h3_cells;
mod json;
mod json_edit;
mod kernels;
pub mod like;
pub mod locking;
pub mod math;
mod measure;
mod offset;
pub mod order;
mod overlay;
pub mod pattern;
pub mod points;
pub mod postgis;
mod preferred;
mod projection;
pub mod record;
pub mod reference_systems;
mod regexp;
mod region_cache;
pub mod search;
pub mod series;
mod shape_building;
mod shape_order;
pub mod sorted_lists;
mod text_kernels;
mod time_kernels;
mod time_of_day;

pub mod space;

mod system;
pub mod text;
pub mod time;
pub mod time_bucket;

use crate::function::FunctionRegistry;

pub fn registry() -> FunctionRegistry {
    let mut registry = FunctionRegistry::default();
    for register in [
        arithmetic::register,
        array::register,
        extract::register,
        format::register,
        h3::register,
        json::register,
        locking::register,
        measure::register,
        math::register,
        decimal_math::register,
        postgis::register,
        shape_building::register,
        buffer::register,
        dimensions::register,
        reference_systems::register,
        space::register,
        system::register,
        order::register,
        record::register,
        search::register,
        series::register,
        text::register,
        // Of overloads that fit equally well the first is chosen, so these follow those on text and on timestamps.
        regexp::register,
        bytes::register,
        time::register,
        time_bucket::register,
        time_of_day::register,
        json_edit::register,
        gis::register,
    ] {
        register(&mut registry);
    }
    registry
}
