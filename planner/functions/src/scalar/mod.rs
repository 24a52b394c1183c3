//! The scalar functions and operators whose answers must be PostgreSQL's, PostGIS's or STAR's.

pub mod aggregate;
mod arithmetic;
pub mod array;
pub mod extract;
mod float_sum;
mod format;
mod h3;
mod json;
mod math;
mod measure;
pub mod postgis;
pub mod sketch;
pub mod space;
pub mod spread;
mod system;
pub mod text;
pub mod time;
pub mod topk;

use crate::function::Registry;

pub fn registry() -> Registry {
    let mut registry = Registry::default();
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
        spread::register,
        system::register,
        text::register,
        time::register,
    ] {
        register(&mut registry);
    }
    registry
}
