//! What an indexed join keeps of its build side, and how a batch of the other side finds its pairs there.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use parking_lot::Mutex;
use stardb_storage::rank::ranks;
use stardb_storage::space::{Predicate, ShapeIndex};
use stardb_storage::{canonical_values, interrupt};
use stardb_types::{Error, Result};

const CACHED_INDEXES: usize = 8;
const MAX_CACHED_BYTES: usize = 32 << 20;
/// So many ranges are tested one after another.
const LEAF_RANGES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Test {
    /// Each side has one operand: a location, and a shape.
    Spatial(Predicate),
    /// Each side has two. The build side's first is less than the probe side's, and its second is greater. Each flag
    /// says whether those two may also be equal.
    Range([bool; 2]),
}

#[derive(Debug)]
pub(super) enum JoinIndex {
    Shapes(Arc<ShapeIndex>),
    Ranges(RangeTree),
}

impl JoinIndex {
    pub fn new(test: Test, operands: &[ArrayRef]) -> Result<Self> {
        Ok(match test {
            Test::Spatial(predicate) => Self::Shapes(shape_index(geometries(&operands[0])?, predicate)?),
            Test::Range([has_start, has_end]) => {
                let range = |(row, [start, end]): (u32, [i64; 2])| {
                    Some((start.checked_add((!has_start).into())?, end.checked_sub((!has_end).into())?, row))
                };
                Self::Ranges(RangeTree::new(pairs_of_ranks(operands)?.into_iter().filter_map(range).collect()))
            }
        })
    }

    /// Calls `found` with each pair of a probing row and an indexed one.
    pub fn join(&self, operands: &[ArrayRef], mut found: impl FnMut(u32, u32)) -> Result<()> {
        match self {
            Self::Shapes(index) => index.join(&geometries(&operands[0])?, found)?,
            Self::Ranges(tree) => {
                for (row, bounds) in pairs_of_ranks(operands)? {
                    tree.search(0..tree.ranges.len(), bounds, &mut |other| found(row, other));
                }
            }
        }
        Ok(())
    }
}

fn geometries(values: &ArrayRef) -> Result<LargeBinaryArray> {
    Ok(cast(values, &DataType::LargeBinary)?.as_binary().clone())
}

/// The index over some shapes, cached if possible. The same table is usually joined many times, and preparing its
/// regions costs more than comparing its bytes.
fn shape_index(shapes: LargeBinaryArray, predicate: Predicate) -> Result<Arc<ShapeIndex>> {
    static RECENT: Mutex<VecDeque<Arc<ShapeIndex>>> = Mutex::new(VecDeque::new());
    let recent = RECENT.lock().clone();
    if let Some(index) = recent.into_iter().find(|index| index.predicate() == predicate && *index.shapes() == shapes) {
        return Ok(index);
    }
    let index = Arc::new(ShapeIndex::new(shapes, predicate)?);
    if index.shapes().value_data().len() <= MAX_CACHED_BYTES {
        let mut recent = RECENT.lock();
        recent.truncate(CACHED_INDEXES - 1);
        recent.push_front(index.clone());
    }
    Ok(index)
}

/// Each row in which neither of two columns is NULL, with its ranks.
fn pairs_of_ranks(operands: &[ArrayRef]) -> Result<Vec<(u32, [i64; 2])>> {
    let [first, second] = [0, 1].map(|position| canonical_values(&operands[position]));
    let nulls = NullBuffer::union(first.nulls(), second.nulls());
    let (first, second) = ranks(&first).zip(ranks(&second)).ok_or_else(|| Error::internal("a bound has no rank"))?;
    let is_valid = |row: &usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row));
    Ok((0..first.len()).filter(is_valid).map(|row| (row as u32, [first[row], second[row]])).collect())
}

/// An interval tree without pointers: the middle one of some ranges is the root of them all.
#[derive(Debug)]
pub(super) struct RangeTree {
    /// The start, the end and the row of each, by their starts.
    ranges: Vec<(i64, i64, u32)>,
    /// For each root, the latest end in its tree.
    latest_ends: Vec<i64>,
}

impl RangeTree {
    fn new(mut ranges: Vec<(i64, i64, u32)>) -> Self {
        fn fill(ranges: &[(i64, i64, u32)], latest_ends: &mut [i64]) -> i64 {
            let middle = ranges.len() / 2;
            let Some((_, end, _)) = ranges.get(middle) else { return i64::MIN };
            let earlier = fill(&ranges[..middle], &mut latest_ends[..middle]);
            let later = fill(&ranges[middle + 1..], &mut latest_ends[middle + 1..]);
            latest_ends[middle] = earlier.max(later).max(*end);
            latest_ends[middle]
        }
        ranges.sort_unstable();
        let mut latest_ends = vec![0; ranges.len()];
        fill(&ranges, &mut latest_ends);
        Self { ranges, latest_ends }
    }

    /// Finds the rows of a subtree that start no later than one bound, and end no earlier than the other.
    fn search(&self, mut tree: std::ops::Range<usize>, [last, first]: [i64; 2], found: &mut impl FnMut(u32)) {
        interrupt::tick();
        let is_match = |(start, end, _): &&(i64, i64, u32)| (*start <= last) & (*end >= first);
        while tree.len() > LEAF_RANGES {
            let middle = tree.start + tree.len() / 2;
            if self.latest_ends[middle] < first {
                return;
            }
            let root = &self.ranges[middle];
            if root.0 > last {
                tree.end = middle;
                continue;
            }
            self.search(tree.start..middle, [last, first], found);
            if is_match(&root) {
                found(root.2);
            }
            tree.start = middle + 1;
        }
        self.ranges[tree].iter().filter(is_match).for_each(|(.., row)| found(*row));
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_tree_finds_the_ranges_that_testing_each_finds() {
        let mut random = StdRng::seed_from_u64(21);
        for count in [0, 1, 8, 9, 100, 3000] {
            let mut range = |row: u32| {
                let (start, reach) = (random.random_range(0..1000), *[3, 30, 900].choose(&mut random).unwrap());
                (start, start + random.random_range(-2..reach), row)
            };
            let ranges = Vec::from_iter((0..count).map(&mut range));
            let tree = RangeTree::new(ranges.clone());
            for (first, last, _) in (0..200).map(range) {
                let mut found = Vec::new();
                tree.search(0..ranges.len(), [last, first], &mut |row| found.push(row));
                found.sort_unstable();
                let expected = ranges.iter().filter(|(start, end, _)| *start <= last && *end >= first);
                assert_eq!(found, Vec::from_iter(expected.map(|(.., row)| *row)));
            }
        }
    }
}
