//! What a segment knows of the views that are kept on its quadtree.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Range;

/// Partial aggregates on some of a segment's quadtree nodes. A search gives such a node's entries in place of its rows.
pub(crate) trait SegmentView: Any + Debug + Send + Sync {
    /// The view's entries for a node, if it has any. They are prefetched, since the caller reads them next.
    fn entries_of(&self, node: usize) -> Option<Range<u32>>;

    /// The rows that no entry covers, ascending.
    fn listed_rows(&self) -> &[u32];

    fn bytes(&self) -> usize;
}
