//! The scalar functions and operators whose answers must be PostgreSQL's, PostGIS's or STAR's.

pub(crate) mod arithmetic;
pub mod array;
pub mod extract;

mod format;
mod h3;
mod json;
pub mod math;
mod measure;
pub mod postgis;

pub mod space;

mod system;
pub mod text;
pub mod time;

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
        measure::register,
        math::register,
        postgis::register,
        space::register,
        system::register,
        text::register,
        time::register,
    ] {
        register(&mut registry);
    }
    registry
}
