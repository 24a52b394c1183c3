//! A sparse map from quadtree nodes to values. The values of neighbouring nodes share cache lines.

use serde::{Deserialize, Serialize};

const BLOCK: usize = u32::BITS as usize;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Sparse<T> {
    /// A bit for each node that has a value, and how many nodes before these have one.
    blocks: Vec<(u32, u32)>,
    values: Vec<T>,
}

impl<T> Sparse<T> {
    /// From distinct nodes and their values.
    pub fn new(mut pairs: Vec<(usize, T)>) -> Self {
        pairs.sort_unstable_by_key(|(node, _)| *node);
        let mut blocks = vec![(0, 0); pairs.last().map_or(0, |(node, _)| node / BLOCK + 1)];
        for (position, (node, _)) in pairs.iter().enumerate().rev() {
            blocks[node / BLOCK] = (blocks[node / BLOCK].0 | 1 << (node % BLOCK), position as u32);
        }
        let mut values: Vec<_> = pairs.into_iter().map(|(_, value)| value).collect();
        values.shrink_to_fit();
        Self { blocks, values }
    }

    #[inline]
    pub fn get(&self, node: usize) -> Option<&T> {
        let (bits, before) = self.blocks.get(node / BLOCK)?;
        let bit = 1 << (node % BLOCK);
        (bits & bit != 0).then(|| &self.values[(before + (bits & (bit - 1)).count_ones()) as usize])
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.blocks.as_slice()) + size_of_val(self.values.as_slice())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn it_finds_what_a_map_does() {
        let mut random = StdRng::seed_from_u64(9);
        for count in [0, 1, 20, 300, 5000] {
            let map: HashMap<usize, u64> =
                (0..count).map(|_| (random.random_range(0..1000), random.random())).collect();
            let sparse = Sparse::new(map.clone().into_iter().collect());
            assert!((0..1100).all(|node| sparse.get(node) == map.get(&node)));
        }
    }
}
