//! Keeps DataFusion's operators within the memory limit, and makes them cancellable.
//!
//! DataFusion sizes a batch in rows, and copies a value for each row that has it. A polygon of 300 kB joined with 8,192
//! points would thus become 2.5 GB, which no memory reservation accounts for.
//!
//! - [`sharing`] passes text, shapes and arrays through joins and unnests as Arrow views, which are not copied.
//! - A [`guard`] above each operator cuts batches into pieces that are small when such views or constants are copied.
//! - An [`attempt`] with temporary files has smaller batches still.
//! - [`piecewise`] does the same within one expression, such as a join's condition.
//! - [`window`] counts what window functions hold, which DataFusion does not.

mod attempt;
mod guard;
pub(super) mod piecewise;
mod sharing;
mod window;

pub(crate) use self::attempt::Attempt;
pub(crate) use self::guard::{copied_bytes, guard};
pub(crate) use self::piecewise::{stoppable, with_variable};
pub(crate) use self::sharing::share_across_joins;
pub(crate) use self::window::{checked, evaluate_row_by_row};
