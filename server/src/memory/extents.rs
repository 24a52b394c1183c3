//! A set of addresses, as the longest ranges that it has, found by place or by length.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub struct Extents {
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_length: BTreeSet<(usize, usize)>,
    bytes: usize,
}

impl Extents {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().map(|(start, end)| *start..*end)
    }

    pub fn longest(&self) -> Range<usize> {
        self.by_length.last().map_or(0..0, |(length, start)| *start..start + length)
    }

    /// The shortest range that has some length.
    pub fn best_fit(&self, length: usize) -> Option<Range<usize>> {
        self.by_length.range((length, 0)..).next().map(|(length, start)| *start..start + length)
    }

    /// Adds addresses that it does not have.
    pub fn add(&mut self, mut range: Range<usize>) {
        if let Some(before) = self.at_or_before(range.start).filter(|before| before.end == range.start) {
            self.unlist(&before);
            range.start = before.start;
        }
        if let Some(after) = self.ends.get(&range.end).map(|end| range.end..*end) {
            self.unlist(&after);
            range.end = after.end;
        }
        self.list(range);
    }

    /// Removes some addresses if it has them all, and says whether it had.
    pub fn take(&mut self, range: Range<usize>) -> bool {
        let Some(around) = self.at_or_before(range.start).filter(|around| around.end >= range.end) else {
            return false;
        };
        self.unlist(&around);
        self.list(around.start..range.start);
        self.list(range.end..around.end);
        true
    }

    fn at_or_before(&self, address: usize) -> Option<Range<usize>> {
        self.ends.range(..=address).next_back().map(|(start, end)| *start..*end)
    }

    fn list(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
            self.bytes += range.len();
        }
    }

    fn unlist(&mut self, range: &Range<usize>) {
        self.ends.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
        self.bytes -= range.len();
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn it_has_what_a_flag_for_each_address_has() {
        let mut random = StdRng::seed_from_u64(1);
        let mut extents = Extents::default();
        let mut flags = [false; 200];
        for _ in 0..20_000 {
            let start = random.random_range(0..190);
            let range = start..start + random.random_range(1..10);
            if flags[range.clone()].iter().all(|flag| !flag) {
                extents.add(range.clone());
                flags[range.clone()].fill(true);
            } else {
                let has_all = flags[range.clone()].iter().all(|flag| *flag);
                assert_eq!(extents.take(range.clone()), has_all);
                flags[range.clone()].iter_mut().for_each(|flag| *flag &= !has_all);
            }
            let held: Vec<_> = (0..flags.len()).filter(|address| flags[*address]).collect();
            let runs = held.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len());
            assert_eq!(extents.bytes(), held.len());
            assert_eq!(extents.longest(), runs.clone().max_by_key(Range::len).unwrap_or(0..0));
            assert_eq!(
                extents.best_fit(range.len()),
                runs.filter(|run| run.len() >= range.len()).min_by_key(Range::len)
            );
        }
    }
}
