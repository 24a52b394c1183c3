//! What lets very many continuous queries follow a stream: an index from a row to the queries that it matches, panes of
//! partial aggregates, and the stream's rows in the order of their times.

mod entries;
pub(crate) mod grid;
mod index;
mod stores;
mod timeline;

pub use self::index::QueryIndex;
pub use self::stores::{PaneHandle, Panes};
pub use self::timeline::Timeline;
pub(crate) use self::timeline::sort_by_time;
