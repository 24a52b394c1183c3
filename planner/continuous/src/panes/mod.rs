//! What lets very many standing queries follow a stream: an index that takes a row to the queries
//! that it matches, panes of partial aggregates, and the stream's rows in the order of their times.

mod entries;
mod index;
mod stores;
mod timeline;

pub use self::index::QueryIndex;
pub use self::stores::{PaneHandle, Panes};
pub use self::timeline::Timeline;
