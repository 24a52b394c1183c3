//! SQL's values as PostgreSQL has them: their types, casts, text and binary forms, and the errors and settings that
//! go with them.
//!
//! This crate knows nothing of statements or plans.

pub mod error;
mod rows;
mod settings;
mod size;
pub mod type_oid;
pub mod value;
pub mod width;

pub use error::{Cause, Code, Error, Position, Result};
pub use rows::{OutputColumn, Rows, batch_of};
pub use settings::Settings;
pub use size::parse_size;
