//! PostGIS's functions for routes, overlays and maps.

mod along;
mod boxes;
pub mod clusters;
mod cutting;
mod editing;
pub mod figure;
mod formats;
pub(super) mod geography;
mod grids;
mod hulls;
mod median;
pub mod mvt;
mod nearest;
mod noding;
mod parts;
mod plain_overlay;
mod relations;
mod set_operations;
mod simplify;
#[cfg(test)]
mod tests;
pub mod tile_geometry;
mod twkb;
pub mod values;

use crate::function::FunctionRegistry;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for register in [
        along::register,
        boxes::register,
        editing::register,
        grids::register,
        mvt::register,
        parts::register,
        twkb::register,
    ] {
        functions.in_one_pass(register);
    }
    for register in [
        clusters::register,
        cutting::register,
        formats::register,
        hulls::register,
        median::register,
        nearest::register,
        relations::register,
        set_operations::register,
        simplify::register,
        tile_geometry::register,
        // Of overloads that fit equally well the first is chosen, so these follow those on geometry.
        geography::register,
    ] {
        register(functions);
    }
}
