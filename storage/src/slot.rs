//! Time slots: aligned stretches of time whose widths are powers of two.
//!
//! Dense rows are cut into slots of an hour, and a slot joins its neighbour when together they are
//! no wider than an eighth of their age. Sparse rows share a wider slot, so that decades of
//! rare events do not make a segment each.

use crate::Micros;

/// The narrowest slot: an hour halved ten times.
const TICK: Micros = 3_515_625;
const HOUR_LEVEL: u32 = 10;
/// Fewer rows than this are not worth cutting into narrower slots.
pub(crate) const SPLIT_ROWS: usize = 32_768;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    /// The slot's first tick.
    first: u64,
    /// The slot is `2^level` ticks wide.
    level: u32,
}

/// Ticks count from long before any valid time, so that all of them share one tree of slots.
const EPOCH_TICK: i64 = 1 << 42;

fn tick(time: Micros) -> u64 {
    (time.div_euclid(TICK) + EPOCH_TICK) as u64
}

fn time_of(tick: u64) -> Micros {
    (tick as i64 - EPOCH_TICK).saturating_mul(TICK)
}

impl Slot {
    /// The narrowest slot of at least `finest` level that holds both times.
    fn around(earliest: Micros, latest: Micros, finest: u32) -> Self {
        let level = (u64::BITS - (tick(earliest) ^ tick(latest)).leading_zeros()).max(finest);
        Self { first: tick(earliest) >> level << level, level }
    }

    /// The slot of a stream with this retention that holds both times.
    pub(crate) fn of(earliest: Micros, latest: Micros, retention: Option<Micros>) -> Self {
        Self::around(earliest, latest, finest_level(retention))
    }

    /// The slot that this one has become part of at `now`.
    pub(crate) fn aged(mut self, now: Micros, retention: Option<Micros>) -> Self {
        loop {
            let level = self.level + 1;
            let wider = Self { first: self.first >> level << level, level };
            let allowed = now.saturating_sub(wider.end()).min(retention.unwrap_or(Micros::MAX)) / 8;
            if TICK.saturating_mul(1 << level) > allowed {
                return self;
            }
            self = wider;
        }
    }

    pub fn start(&self) -> Micros {
        time_of(self.first)
    }

    /// The first instant after the slot.
    pub fn end(&self) -> Micros {
        time_of(self.first + (1 << self.level))
    }
}

/// An hour, or less to stay under an eighth of the retention.
fn finest_level(retention: Option<Micros>) -> u32 {
    retention.map_or(HOUR_LEVEL, |retention| (retention / 8 / TICK).max(1).ilog2().min(HOUR_LEVEL))
}

/// Cuts rows into the pieces that become segments: one slot each, and at most `max_rows` rows.
pub(crate) fn split(times: &[Micros], retention: Option<Micros>, max_rows: usize) -> Vec<Vec<u32>> {
    let mut rows: Vec<u32> = (0..times.len() as u32).collect();
    if !times.is_sorted() {
        rows.sort_by_key(|row| times[*row as usize]);
    }
    let finest = finest_level(retention);
    let mut pieces = Vec::new();
    let mut pending = vec![rows.as_slice()];
    while let Some(rows) = pending.pop() {
        let (Some(first), Some(last)) = (rows.first(), rows.last()) else {
            continue;
        };
        let slot = Slot::around(times[*first as usize], times[*last as usize], finest);
        if slot.level == finest || rows.len() < SPLIT_ROWS {
            pieces.extend(rows.chunks(max_rows).map(<[u32]>::to_vec));
        } else {
            let middle = slot.first + (1 << (slot.level - 1));
            let half = rows.partition_point(|row| tick(times[*row as usize]) < middle);
            pending.extend([&rows[half..], &rows[..half]]);
        }
    }
    pieces
}
