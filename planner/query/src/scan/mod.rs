//! The leaves of a plan: how a query gets the rows of a stream, here or from the workers of a cluster.

pub mod conditions;
pub mod leaf;
mod reach;
pub mod reading;
pub mod remote;
pub mod source;

pub use self::conditions::{Demand, clock_condition};
pub use self::leaf::{Batches, Leaf};
pub use self::reach::{Edges, Reach};
pub use self::source::{Attribute, Cut, StreamSource};
