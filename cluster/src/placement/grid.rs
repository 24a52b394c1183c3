//! The quadtree flattened to a grid, which takes a key to its leaf in constant time.
//!
//! One grid as fine as the deepest leaf would have trillions of squares if all the load were in one
//! city. So a square that several leaves share is a grid again, 16 by 16, and six levels reach any depth.

use stardb_storage::space::CellKey;

use super::Keys;

const BITS: u32 = 8;
const TOP_SHIFT: u32 = 40;
/// Marks a square that is a grid.
const FINER: u32 = 1 << 31;

#[derive(Debug, Clone)]
pub(super) struct Grid {
    pub(super) tables: Vec<[u32; 1 << BITS]>,
}

impl Grid {
    pub fn new(leaves: impl Iterator<Item = Keys>) -> Self {
        let mut grid = Self { tables: Vec::new() };
        grid.fill(&leaves.map(|keys| keys.start).collect::<Vec<_>>(), 0, TOP_SHIFT);
        grid
    }

    fn fill(&mut self, starts: &[CellKey], first: CellKey, shift: u32) -> u32 {
        let table = self.tables.len();
        let leaf_of = |key: CellKey| starts.partition_point(|start| *start <= key) - 1;
        self.tables.push([0; 1 << BITS]);
        for square in 0..1 << BITS {
            let start = first + ((square as CellKey) << shift);
            self.tables[table][square] = match leaf_of(start) {
                leaf if leaf == leaf_of(start + (1 << shift) - 1) => leaf as u32,
                _ => FINER | self.fill(starts, start, shift - BITS),
            };
        }
        table as u32
    }

    pub fn leaf_of(&self, key: CellKey) -> usize {
        let mut square = FINER;
        let mut shift = TOP_SHIFT + BITS;
        while square >= FINER {
            shift -= BITS;
            square = self.tables[(square - FINER) as usize][usize::from((key >> shift) as u8)];
        }
        square as usize
    }
}
