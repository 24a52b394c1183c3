//! The rows of a window that is counted in rows: the newest few of a stream, or of each partition.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use arrow::row::{RowConverter, SortField};
use foldhash::HashMap;

use crate::aggregate::{GroupKey, MemoryWatcher};
use crate::{Arrival, Filter, Micros, Result, Segment, Stream};

/// A row's time and arrival, which rank it, and then its segment's position and its own.
type Ranked = Reverse<(Micros, Arrival, u32, u32)>;

/// About what a partition takes besides its key and rows.
const PARTITION_BYTES: usize = 96;

impl Stream {
    /// Of the rows that match a filter, the `count` with the largest times for each value of some
    /// columns. Of equal times the later arrivals win.
    pub fn newest(
        &self,
        filter: &Filter,
        partition: &[usize],
        count: usize,
        watcher: MemoryWatcher,
    ) -> Result<Vec<(Arc<Segment>, Vec<u32>)>> {
        let mut segments = match self.remote_for(filter) {
            Some(remote) => remote.rows(filter, Some((partition, count)))?,
            None => self.segments_for(filter),
        };
        let keys = Vec::from_iter(partition.iter().copied().map(GroupKey::Column));
        let columns = &self.definition.columns;
        segments.sort_by_key(|segment| Reverse(*segment.span().end()));
        let converter = RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type(columns))).collect())?;
        let mut partitions: HashMap<Box<[u8]>, BinaryHeap<Ranked>> = HashMap::default();
        for (position, segment) in (0..).zip(&segments).filter(|_| count > 0) {
            let only = partitions.get(&[][..]).filter(|only| only.len() == count).and_then(BinaryHeap::peek);
            if only.is_some_and(|Reverse((oldest, ..))| oldest > segment.span().end()) {
                break;
            }
            let segment = segment.open();
            let rows = segment.select(filter)?;
            let times = segment.times_of(&rows)?;
            let arrivals = segment.arrivals_of(&rows)?;
            let values = keys.iter().map(|key| Ok(crate::canonical_values(&key.read(&segment, &rows, columns)?)));
            let values = values.collect::<Result<Vec<_>>>()?;
            let encoded_keys = (!keys.is_empty()).then(|| converter.convert_columns(&values)).transpose()?;
            let mut bytes = 0;
            for (index, row) in rows.iter().enumerate() {
                let encoded_key = encoded_keys.as_ref().map_or(&[][..], |encoded_keys| encoded_keys.row(index).data());
                let ranked = Reverse((times[index], arrivals[index], position, *row));
                match partitions.get_mut(encoded_key) {
                    Some(kept) if kept.len() < count => {
                        kept.push(ranked);
                        bytes += size_of::<Ranked>();
                    }
                    Some(kept) => {
                        if let Some(mut oldest) = kept.peek_mut()
                            && ranked < *oldest
                        {
                            *oldest = ranked;
                        }
                    }
                    None => {
                        partitions.insert(encoded_key.into(), [ranked].into());
                        bytes += PARTITION_BYTES + encoded_key.len();
                    }
                }
            }
            watcher(bytes)?;
        }
        let mut chosen: Vec<_> = segments.into_iter().map(|segment| (segment, Vec::new())).collect();
        for Reverse((_, _, segment, row)) in partitions.into_values().flatten() {
            chosen[segment as usize].1.push(row);
        }
        chosen.retain(|(_, rows)| !rows.is_empty());
        chosen.iter_mut().for_each(|(_, rows)| rows.sort_unstable());
        Ok(chosen)
    }
}
