//! A stream's rows in the order of their times. With it the stream is the store of every time
//! window over it: only the segments that a window's edge is passing through are sorted.

use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_storage::{Micros, OpenSegment, Result, Segment, Stream};

struct Sorted {
    segment: OpenSegment,
    rows: Vec<u32>,
    is_used: bool,
}

#[derive(Default)]
pub struct Timeline(HashMap<usize, Sorted>);

impl Timeline {
    /// A segment's rows from some time on, oldest first, and all its times.
    fn from(&mut self, segment: &Arc<Segment>, time: Micros) -> Result<(&[u32], &[Micros])> {
        let sorted = match self.0.entry(Arc::as_ptr(segment) as usize) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let segment = segment.open();
                let mut order: Vec<_> = segment.times()?.iter().copied().zip(0_u32..).collect();
                order.sort_unstable();
                place.insert(Sorted { segment, rows: order.iter().map(|(_, row)| *row).collect(), is_used: true })
            }
        };
        sorted.is_used = true;
        let times = sorted.segment.times()?;
        Ok((&sorted.rows[sorted.rows.partition_point(|row| times[*row as usize] < time)..], times))
    }

    /// The rows with some times, by segment and ascending.
    pub fn between(
        &mut self,
        stream: &Stream,
        times: &RangeInclusive<Micros>,
    ) -> Result<Vec<(Arc<Segment>, Vec<u32>)>> {
        let mut found = Vec::new();
        for segment in stream.segments() {
            let (earliest, latest) = segment.span().into_inner();
            if times.contains(&earliest) && times.contains(&latest) {
                found.push((segment.clone(), (0..segment.rows() as u32).collect()));
            } else if earliest.max(*times.start()) <= latest.min(*times.end()) {
                let (later, all) = self.from(segment, *times.start())?;
                let mut rows = later[..later.partition_point(|row| all[*row as usize] <= *times.end())].to_vec();
                rows.sort_unstable();
                found.extend((!rows.is_empty()).then(|| (segment.clone(), rows)));
            }
        }
        Ok(found)
    }

    /// The earliest time of a row that is not before `time`.
    pub fn first_from(&mut self, stream: &Stream, time: Micros) -> Result<Option<Micros>> {
        let mut first = None;
        for segment in stream.segments().filter(|segment| *segment.span().end() >= time) {
            let found = match *segment.span().start() {
                earliest if earliest >= time => Some(earliest),
                _ => self.from(segment, time).map(|(rows, times)| rows.first().map(|row| times[*row as usize]))?,
            };
            first = first.into_iter().chain(found).min();
        }
        Ok(first)
    }

    /// The end of a stretch that starts with some times and has not many more than `rows` rows a segment.
    pub fn stretch(&mut self, stream: &Stream, times: &RangeInclusive<Micros>, rows: usize) -> Result<Micros> {
        let mut segments: Vec<_> = stream.segments().filter(|segment| segment.span().end() >= times.start()).collect();
        segments.sort_by_key(|segment| *segment.span().start());
        let (mut end, mut small_rows) = (*times.end(), 0);
        for segment in segments {
            if *segment.span().start() > end {
                break;
            } else if segment.rows() > rows {
                let (later, all) = self.from(segment, *times.start())?;
                end = later.get(rows).map_or(end, |row| end.min(all[*row as usize]));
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
