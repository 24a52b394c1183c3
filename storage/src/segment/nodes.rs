//! Gives a search the nodes of a segment's quadtree. Of one that is not in memory, only the pages that the search
//! reaches are read.

use std::ops::Range;
use std::sync::OnceLock;

use super::quadtree::{MAX_CHILDREN, NODE_BYTES, Node, covers, decode_nodes};
use super::{OpenSegment, Part};
use crate::Result;

const PAGE_NODES: usize = 128;

/// The pages that have been read. Each ends with the first nodes of the next, so that siblings are in one page.
#[derive(Default)]
pub(super) struct NodePages(OnceLock<Vec<OnceLock<Vec<Node>>>>);

#[derive(Clone, Copy)]
pub(super) enum Nodes<'a> {
    Whole(&'a [Node]),
    Paged(&'a OpenSegment),
}

impl<'a> Nodes<'a> {
    /// The root, if the segment has a point.
    pub fn root(self) -> Result<Option<&'a Node>> {
        match self {
            Self::Whole(nodes) => Ok(nodes.first()),
            Self::Paged(segment) if segment.point_count() == 0 => Ok(None),
            Self::Paged(segment) => Ok(segment.siblings(0..1, 0..segment.point_count() as u32)?.first()),
        }
    }

    /// The children of the node at a position, which is not a leaf.
    #[inline]
    pub fn children(self, position: usize, node: &Node) -> Result<&'a [Node]> {
        match self {
            Self::Whole(nodes) => Ok(&nodes[node.children()]),
            Self::Paged(segment) if node.children().start <= position => Err(segment.malformed("a quadtree")),
            Self::Paged(segment) => segment.siblings(node.children(), node.rows()),
        }
    }
}

impl OpenSegment {
    pub(super) fn nodes(&self) -> Result<Nodes<'_>> {
        match self.cached_part(self.meta().quadtree)? {
            Some(Part::Quadtree(quadtree)) => Ok(Nodes::Whole(&quadtree.nodes)),
            Some(_) => Err(self.malformed("a kind of part")),
            None => Ok(Nodes::Paged(self)),
        }
    }

    /// Reads neighbouring nodes, which must divide some rows among them.
    fn siblings(&self, positions: Range<usize>, rows: Range<u32>) -> Result<&[Node]> {
        let start = positions.start % PAGE_NODES;
        let siblings = self.node_page(positions.start / PAGE_NODES)?.get(start..start + positions.len());
        siblings.filter(|siblings| covers(rows, siblings)).ok_or_else(|| self.malformed("a quadtree"))
    }

    fn node_page(&self, number: usize) -> Result<&[Node]> {
        let id = self.meta().quadtree;
        let count = self.meta().parts[id].bytes / NODE_BYTES;
        let pages = self.node_pages.0.get_or_init(|| vec![OnceLock::new(); count.div_ceil(PAGE_NODES)]);
        let page = pages.get(number).ok_or_else(|| self.malformed("a quadtree"))?;
        if let Some(nodes) = page.get() {
            return Ok(nodes);
        }
        let first = number * PAGE_NODES;
        let end = count.min(first + PAGE_NODES + MAX_CHILDREN);
        let mut bytes = Vec::new();
        self.data.reading(|file| file.read(&self.reader, id, first * NODE_BYTES..end * NODE_BYTES, &mut bytes))?;
        Ok(page.get_or_init(|| decode_nodes(&bytes)))
    }
}
