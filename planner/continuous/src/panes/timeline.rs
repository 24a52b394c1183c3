//! A stream's rows in the order of their times. This lets the stream itself be the store of every time window over it.
//! Only the segments that a window's edge is passing through are sorted.

use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_storage::{Micros, Result, Segment, Stream};

struct Sorted {
    /// Keeps the address that the entry is known by from being reused.
    _segment: Arc<Segment>,
    /// The rows from this time on that have not been deleted, and their times.
    from: Micros,
    rows: Vec<u32>,
    times: Vec<Micros>,
    is_used: bool,
}

/// Sorts items whose order starts with a time. They are first dealt into buckets of time, which leaves few to compare.
pub(crate) fn sort_by_time<T: Ord + Copy>(items: &mut [T], time: impl Fn(&T) -> Micros) {
    if items.len() < 256 {
        return items.sort_unstable();
    }
    let (first, last) = items
        .iter()
        .map(&time)
        .fold((Micros::MAX, Micros::MIN), |(first, last), time| (first.min(time), last.max(time)));
    let shift = (last.abs_diff(first) / (items.len() as u64 / 4)).checked_ilog2().map_or(0, |log| log + 1);
    let bucket = |item: &T| (time(item).abs_diff(first) >> shift) as usize;
    let mut starts = vec![0u32; (last.abs_diff(first) >> shift) as usize + 1];
    items.iter().for_each(|item| starts[bucket(item)] += 1);
    starts.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    for item in Vec::from(&*items) {
        let next = &mut starts[bucket(&item)];
        items[*next as usize] = item;
        *next += 1;
    }
    items.chunk_by_mut(|one, next| bucket(one) == bucket(next)).for_each(<[T]>::sort_unstable);
}

#[derive(Default)]
pub struct Timeline(HashMap<usize, Sorted>);

impl Timeline {
    /// A segment's rows from `time` on, oldest first, and their times.
    fn rows_from(&mut self, segment: &Arc<Segment>, time: Micros) -> Result<(&[u32], &[Micros])> {
        let sorted = match self.0.entry(Arc::as_ptr(segment) as usize) {
            Entry::Occupied(known) if known.get().from <= time => known.into_mut(),
            entry => {
                // Edges move forward, so the earlier rows are needed only if there is another edge.
                let from = if matches!(entry, Entry::Vacant(_)) { time } else { Micros::MIN };
                let rows = segment.live_rows();
                let mut order: Vec<_> = segment.open().times_of(&rows)?.into_iter().zip(rows).collect();
                order.retain(|(time, _)| *time >= from);
                sort_by_time(&mut order, |(time, _)| *time);
                let (times, rows) = order.into_iter().unzip();
                entry.insert_entry(Sorted { _segment: segment.clone(), from, rows, times, is_used: true }).into_mut()
            }
        };
        sorted.is_used = true;
        let first = sorted.times.partition_point(|own| *own < time);
        Ok((&sorted.rows[first..], &sorted.times[first..]))
    }

    /// The rows within `times`, by segment, with ascending row numbers.
    pub fn between(
        &mut self,
        stream: &Stream,
        times: &RangeInclusive<Micros>,
    ) -> Result<Vec<(Arc<Segment>, Vec<u32>)>> {
        let mut found = Vec::new();
        for segment in stream.segments() {
            let (earliest, latest) = segment.span().into_inner();
            if times.contains(&earliest) && times.contains(&latest) {
                found.push((segment.clone(), segment.live_rows()));
            } else if earliest.max(*times.start()) <= latest.min(*times.end()) {
                let (later, own) = self.rows_from(segment, *times.start())?;
                let mut rows = later[..own.partition_point(|time| time <= times.end())].to_vec();
                rows.sort_unstable();
                if !rows.is_empty() {
                    found.push((segment.clone(), rows));
                }
            }
        }
        Ok(found)
    }

    /// The earliest time of a row that is not before `time`.
    pub fn first_from(&mut self, stream: &Stream, time: Micros) -> Result<Option<Micros>> {
        let mut first = None;
        for segment in stream.segments().filter(|segment| *segment.span().end() >= time) {
            let found = match *segment.span().start() {
                earliest if earliest >= time && segment.deleted_count() == 0 => Some(earliest),
                _ => self.rows_from(segment, time)?.1.first().copied(),
            };
            first = first.into_iter().chain(found).min();
        }
        Ok(first)
    }

    /// Where to end a prefix of `times` so that no segment has many more than `rows` rows in it.
    pub fn batch_end(&mut self, stream: &Stream, times: &RangeInclusive<Micros>, rows: usize) -> Result<Micros> {
        let mut segments: Vec<_> = stream.segments().filter(|segment| segment.span().end() >= times.start()).collect();
        segments.sort_by_key(|segment| *segment.span().start());
        let mut end = *times.end();
        let mut small_rows = 0;
        for segment in segments {
            if *segment.span().start() > end {
                break;
            } else if segment.rows() > rows {
                let (_, later) = self.rows_from(segment, *times.start())?;
                end = later.get(rows).map_or(end, |time| end.min(*time));
            } else {
                small_rows += segment.rows();
                end = if small_rows > rows { end.min(*segment.span().end()) } else { end };
            }
        }
        Ok(end)
    }

    /// Forgets the segments that have not been asked about since the last call.
    pub fn sweep(&mut self) {
        self.0.retain(|_, sorted| std::mem::take(&mut sorted.is_used));
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn sorting_by_buckets_gives_the_plain_order() {
        let mut random = StdRng::seed_from_u64(1);
        for times in [0..=0, -3..=3, 0..=5000, 1 << 50..=1 << 51, Micros::MIN..=Micros::MAX] {
            for length in [0, 255, 256, 3000] {
                let item = |_| (random.random_range(times.clone()), random.random::<u8>());
                let mut items = Vec::from_iter((0..length).map(item));
                let mut expected = items.clone();
                expected.sort_unstable();
                sort_by_time(&mut items, |(time, _)| *time);
                assert_eq!(items, expected);
            }
        }
    }
}
