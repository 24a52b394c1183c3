//! Indexes that find the regions round a point, and the ranges round a rank.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_storage::space::{Rect, Region};

use super::Subscriber;
use crate::panes::grid::{Cell, cell_of, cells_of};

struct Listed {
    bounds: Rect,
    subscriber: Subscriber,
    /// `None` if the region is its bounds.
    region: Option<Arc<Region>>,
}

#[derive(Default)]
pub(super) struct RegionIndex {
    pub all: HashMap<Subscriber, Arc<Region>>,
    cells: HashMap<Cell, Vec<Listed>>,
    /// How many regions each level has, if any.
    levels: BTreeMap<usize, usize>,
}

impl RegionIndex {
    pub fn insert(&mut self, region: &Arc<Region>, subscriber: Subscriber) {
        let (level, cells) = cells_of(region.bounds());
        for cell in cells {
            let detailed = (!region.is_its_bounds()).then(|| region.clone());
            self.cells.entry(cell).or_default().push(Listed { bounds: region.bounds(), subscriber, region: detailed });
        }
        *self.levels.entry(level).or_default() += 1;
        self.all.insert(subscriber, region.clone());
    }

    pub fn remove(&mut self, subscriber: Subscriber) {
        let Some(region) = self.all.remove(&subscriber) else { return };
        let (level, cells) = cells_of(region.bounds());
        for cell in cells {
            let Some(list) = self.cells.get_mut(&cell) else { continue };
            list.retain(|listed| listed.subscriber != subscriber);
            if list.is_empty() {
                self.cells.remove(&cell);
            }
        }
        self.levels.entry(level).and_modify(|count| *count -= 1);
        self.levels.retain(|_, count| *count > 0);
    }

    /// Finds the regions that cover a point on the globe.
    #[inline]
    pub fn find(&self, x: f64, y: f64, found: &mut impl FnMut(Subscriber)) {
        for list in self.levels.keys().filter_map(|level| self.cells.get(&cell_of(*level, x, y))) {
            for Listed { bounds, subscriber, region } in list {
                if bounds.covers(x, y) && region.as_ref().is_none_or(|region| region.covers(x, y)) {
                    found(*subscriber);
                }
            }
        }
    }
}

/// Ranges in classes by their lengths. A range that has a rank starts at most its class's longest length before it.
#[derive(Default)]
pub(super) struct RangeIndex {
    /// By the bits of their lengths: the start, the end and the subscriber of each range.
    classes: BTreeMap<u32, BTreeSet<(i64, i64, Subscriber)>>,
    /// The ends of the ranges that have no start, which would all be looked at in their class.
    unbounded: BTreeSet<(i64, Subscriber)>,
}

fn class_of(range: &RangeInclusive<i64>) -> u32 {
    u64::BITS - range.end().abs_diff(*range.start()).leading_zeros()
}

impl RangeIndex {
    pub fn insert(&mut self, range: &RangeInclusive<i64>, subscriber: Subscriber) {
        match *range.start() {
            i64::MIN => self.unbounded.insert((*range.end(), subscriber)),
            start => self.classes.entry(class_of(range)).or_default().insert((start, *range.end(), subscriber)),
        };
    }

    pub fn remove(&mut self, range: &RangeInclusive<i64>, subscriber: Subscriber) {
        self.unbounded.remove(&(*range.end(), subscriber));
        if let Some(class) = self.classes.get_mut(&class_of(range)) {
            class.remove(&(*range.start(), *range.end(), subscriber));
        }
        self.classes.retain(|_, class| !class.is_empty());
    }

    pub fn find(&self, rank: i64, found: &mut impl FnMut(Subscriber)) {
        self.unbounded.range((rank, Subscriber::FIRST)..).for_each(|(_, subscriber)| found(*subscriber));
        for (bits, class) in &self.classes {
            let earliest = rank.saturating_sub_unsigned(1_u64.checked_shl(*bits).unwrap_or(u64::MAX));
            let near = class.range((earliest, i64::MIN, Subscriber::FIRST)..).take_while(|(start, ..)| *start <= rank);
            near.filter(|(_, end, _)| *end >= rank).for_each(|(.., subscriber)| found(*subscriber));
        }
    }
}
