//! The leaves of a plan: how a query gets the rows of a stream, here or from the workers of a cluster.

pub(crate) mod combined;
pub mod comparisons;
pub mod conditions;
pub mod crossings;
pub mod explain;
pub mod leaf;
pub mod remote;
pub mod source;
pub mod table;
mod time_window;

pub use self::conditions::{IndexCondition, clock_condition};
pub use self::leaf::{Batches, LeafSource};
pub use self::source::{Attribute, StreamSource, TimeTruncation};
pub use self::time_window::{PaneBoundaries, TimeWindow};
