//! PostGIS's functions for routes, overlays and maps.

mod along;
pub mod clusters;
mod edges;
mod editing;
pub mod figure;
mod formats;
pub(super) mod geography;
mod grids;
mod hulls;
pub mod mvt;
mod nearest;
mod parts;
mod relations;
mod set_operations;
mod simplify;
#[cfg(test)]
mod tests;
pub mod tile_geometry;

use crate::function::FunctionRegistry;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for register in [along::register, editing::register, parts::register] {
        functions.in_one_pass(register);
    }
    for register in [
        formats::register,
        grids::register,
        hulls::register,
        mvt::register,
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
