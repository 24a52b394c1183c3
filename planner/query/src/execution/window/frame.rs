//! Which rows of its partition are in each row's frame.

use std::ops::Range;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};

/// Where a row is in its partition's order: whether it is a NULL before or after the values, and its value's rank.
pub(super) type Place = (i8, i64);

/// Whole partitions, each in its order.
pub(super) struct SortedRows<'a> {
    pub places: &'a [Place],
    pub partitions: &'a [Range<usize>],
}

#[derive(Clone, Copy)]
enum Bound {
    Unbounded,
    /// So many rows later.
    Rows(i128),
    /// At a place that is so much later.
    Distance(i128),
}

#[derive(Clone, Copy)]
pub(super) struct Frame {
    bounds: [Bound; 2],
    /// Whether it is a RANGE with an offset.
    pub has_distance: bool,
}

impl Frame {
    pub fn of(frame: &WindowFrame) -> Option<Self> {
        let mut has_offset = false;
        let mut bound = |written: &WindowFrameBound| {
            let (sign, offset) = match written {
                _ if written.is_unbounded() => return Some(Bound::Unbounded),
                WindowFrameBound::CurrentRow => (0, &ScalarValue::UInt64(Some(0))),
                WindowFrameBound::Preceding(offset) => (-1, offset),
                WindowFrameBound::Following(offset) => (1, offset),
            };
            has_offset |= sign != 0;
            let offset = sign
                * match offset {
                    ScalarValue::UInt64(Some(offset)) => i128::from(*offset),
                    ScalarValue::Int64(Some(offset)) => i128::from(*offset),
                    ScalarValue::Decimal128(Some(offset), _, 0) => *offset,
                    _ => return None,
                };
            match frame.units {
                WindowFrameUnits::Rows => Some(Bound::Rows(offset)),
                WindowFrameUnits::Range => Some(Bound::Distance(offset)),
                WindowFrameUnits::Groups => None,
            }
        };
        let bounds = [bound(&frame.start_bound)?, bound(&frame.end_bound)?];
        Some(Self { bounds, has_distance: has_offset && frame.units == WindowFrameUnits::Range })
    }

    /// Whether the frame takes in a row's peers, and all of a partition's rows are peers.
    fn has_only_peers(self, rows: &SortedRows, partition: &Range<usize>) -> bool {
        self.bounds.iter().all(|bound| matches!(bound, Bound::Unbounded | Bound::Distance(0)))
            && rows.places[partition.clone()].first() == rows.places[partition.clone()].last()
    }

    /// Each row's frame. Neither the starts nor the ends ever go back.
    pub fn of_each(self, rows: &SortedRows) -> Vec<Range<usize>> {
        let mut frames = Vec::with_capacity(rows.places.len());
        let widened = |(nulls, rank): Place| (nulls, i128::from(rank));
        for partition in rows.partitions {
            if matches!(self.bounds, [Bound::Unbounded, Bound::Unbounded]) || self.has_only_peers(rows, partition) {
                frames.resize(partition.end, partition.clone());
                continue;
            }
            let mut ends = [partition.start; 2];
            for row in partition.clone() {
                for ((end, bound), is_end) in ends.iter_mut().zip(self.bounds).zip([false, true]) {
                    match bound {
                        Bound::Unbounded => *end = if is_end { partition.end } else { partition.start },
                        Bound::Rows(offset) => {
                            let position = row as i128 + offset + i128::from(is_end);
                            *end = position.clamp(partition.start as i128, partition.end as i128) as usize;
                        }
                        Bound::Distance(offset) => {
                            let (nulls, rank) = widened(rows.places[row]);
                            let limit = (nulls, rank + if nulls == 0 { offset } else { 0 } + i128::from(is_end));
                            while *end < partition.end && widened(rows.places[*end]) < limit {
                                *end += 1;
                            }
                        }
                    }
                }
                frames.push(ends[0].min(ends[1])..ends[1]);
            }
        }
        frames
    }
}
