//! States that keep the [ranks](crate::rank) of a group's values: all of them for a percentile, or each once.

use serde::{Deserialize, Serialize};

use super::Mergeable;
use crate::rank::extent;

/// A sample of this many values brackets the wanted ones.
const SAMPLE: usize = 4096;
/// The bracket reaches this far to each side in the sample, which is four standard deviations or more.
const BRACKET: usize = 128;

/// All values, in no order.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AllValues {
    own: Vec<i64>,
    /// Those of merged states, which are not copied.
    merged: Vec<Vec<i64>>,
}

impl Mergeable for AllValues {
    fn merge(&mut self, other: &Self) {
        self.append(other.clone());
    }

    fn take_in(&mut self, other: Self) {
        self.append(other);
    }
}

impl AllValues {
    #[inline]
    pub fn push(&mut self, rank: i64) {
        self.own.push(rank);
    }

    pub fn append(&mut self, other: Self) {
        self.merged.extend(other.merged.into_iter().chain([other.own]).filter(|chunk| !chunk.is_empty()));
    }

    fn chunks(&self) -> impl Iterator<Item = &Vec<i64>> {
        self.merged.iter().chain([&self.own])
    }

    pub fn count(&self) -> usize {
        self.chunks().map(Vec::len).sum()
    }

    pub fn bytes(&self) -> usize {
        self.chunks().map(|chunk| size_of::<i64>() * chunk.capacity()).sum()
    }

    /// The values that sorting would put at a place and at the next one. The last value is its own next.
    pub fn at(&self, place: usize) -> [i64; 2] {
        let count = self.count();
        let next = (place + 1).min(count - 1);
        let (before, mut near) = self
            .around(place, count)
            .filter(|(before, near)| *before <= place && next < before + near.len())
            .unwrap_or_else(|| (0, self.chunks().flatten().copied().collect()));
        let (_, value, later) = near.select_nth_unstable(place - before);
        [*value, later.iter().min().copied().unwrap_or(*value)]
    }

    /// A small part of many values that most likely has a place in it, and how many are less than those.
    fn around(&self, place: usize, count: usize) -> Option<(usize, Vec<i64>)> {
        let step = Some(count / SAMPLE).filter(|step| *step >= 8)?;
        let mut sample = Vec::from_iter(self.chunks().flat_map(|chunk| chunk.iter().step_by(step)).copied());
        sample.sort_unstable();
        let middle = place * sample.len() / count;
        let low = middle.checked_sub(BRACKET).map_or(i64::MIN, |position| sample[position]);
        let high = sample.get(middle + BRACKET).copied().unwrap_or(i64::MAX);
        let mut before = 0;
        let mut near = Vec::new();
        for values in self.chunks().flat_map(|chunk| chunk.chunks(SAMPLE)) {
            let mut kept = near.len();
            near.resize(kept + values.len(), 0);
            for value in values.iter().copied() {
                before += usize::from(value < low);
                near[kept] = value;
                kept += usize::from((value >= low) & (value <= high));
            }
            near.truncate(kept);
        }
        Some((before, near))
    }
}

/// Values whose repeats are removed whenever they have grown enough.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DistinctValues {
    values: Vec<i64>,
}

impl Mergeable for DistinctValues {
    fn merge(&mut self, other: &Self) {
        self.values.extend_from_slice(&other.values);
    }
}

fn remove_repeats(values: &mut Vec<i64>) {
    let (least, greatest) = extent(values);
    let words = greatest.abs_diff(least) / 64 + 1;
    if words > 8 * values.len() as u64 {
        values.sort_unstable();
        values.dedup();
        return;
    }
    let mut seen = vec![0_u64; words as usize];
    let mut kept = 0;
    for position in 0..values.len() {
        let value = values[position];
        let bit = value.abs_diff(least);
        let word = &mut seen[(bit / 64) as usize];
        values[kept] = value;
        kept += usize::from(*word >> (bit % 64) & 1 == 0);
        *word |= 1 << (bit % 64);
    }
    values.truncate(kept);
}

impl DistinctValues {
    #[inline]
    pub fn push(&mut self, rank: i64) {
        if self.values.len() == self.values.capacity() {
            self.make_room();
        }
        self.values.push(rank);
    }

    #[cold]
    fn make_room(&mut self) {
        const FEW: usize = 512;
        if self.values.len() >= FEW {
            remove_repeats(&mut self.values);
        }
        self.values.reserve(3 * self.values.len());
    }

    pub fn count(&self) -> usize {
        let mut values = self.values.clone();
        remove_repeats(&mut values);
        values.len()
    }

    pub fn bytes(&self) -> usize {
        size_of::<i64>() * self.values.capacity()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn places_and_counts_are_those_of_the_sorted_values() {
        let mut random = StdRng::seed_from_u64(21);
        for _ in 0..40 {
            let reach = *[1, 50, 100_000, i64::MAX].choose(&mut random).unwrap();
            let mut all = AllValues::default();
            let mut distinct = DistinctValues::default();
            let mut naive = Vec::new();
            for _ in 0..random.random_range(1..4) {
                let mut part = AllValues::default();
                let period = *[1, 16, 17].choose(&mut random).unwrap();
                for position in 0..*[1, 9, 3000, 66_000].choose(&mut random).unwrap() {
                    let value = random.random_range(-reach..reach) >> (position % period * 3);
                    part.push(value);
                    distinct.push(value);
                    naive.push(value);
                }
                all.append(part);
            }
            naive.sort_unstable();
            let last = naive.len() - 1;
            for place in [0, last, last / 2, random.random_range(0..=last)] {
                assert_eq!(all.at(place), [naive[place], naive[last.min(place + 1)]]);
            }
            assert_eq!(distinct.count(), naive.iter().collect::<HashSet<_>>().len());
        }
    }
}
