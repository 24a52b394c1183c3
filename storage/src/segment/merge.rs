//! Merges committed segments into one, without tokenising their text again.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, new_empty_array, new_null_array};
use arrow::compute::{cast, interleave};

use super::build::SortedRows;
use super::quadtree::Quadtree;
use super::repetitive::{encode_if_repetitive, encoded, shared_codes};
use super::{OpenSegment, Segment};
use crate::space::{CellKey, bucket_key, point_key};
use crate::text::InvertedIndex;
use crate::{Result, StreamDefinition};

/// A segment's position among those being merged, and a row of it.
type SourceRow = (usize, usize);

pub(crate) fn merge(stream: &StreamDefinition, segments: &[Arc<Segment>]) -> Result<Segment> {
    let segments: Vec<_> = segments.iter().map(Segment::open).collect();
    let points = segments.iter().map(OpenSegment::points).collect::<Result<Vec<_>>>()?;
    let ordinals = segments.iter().map(OpenSegment::ordinals).collect::<Result<Vec<_>>>()?;
    let mut entries: Vec<(CellKey, u32, u32)> = Vec::with_capacity(segments.iter().map(|part| part.rows()).sum());
    for (position, segment) in segments.iter().enumerate() {
        let [x, y] = points[position];
        let times = segment.times()?;
        let buckets = times.iter().zip(ordinals[position]).skip(x.len()).map(|(time, row)| bucket_key(*time, *row));
        let keys = x.iter().zip(y).map(|(x, y)| point_key(*x, *y)).chain(buckets);
        entries.extend(keys.zip(0..).map(|(key, row)| (key, position as u32, row)));
    }
    // The stable sort finds the sorted runs and only merges them.
    entries.sort_by_key(|(key, ..)| *key);
    let (keys, order): (Vec<_>, Vec<SourceRow>) =
        entries.into_iter().map(|(key, segment, row)| (key, (segment as usize, row as usize))).unzip();
    let keys = Quadtree::keys_of_points(&keys);
    let (indexed, unindexed) = order.split_at(keys.len());

    let [x, y] =
        [0, 1].map(|axis| indexed.iter().map(|(segment, row)| points[*segment][axis][*row]).collect::<Vec<_>>());
    let columns = stream.columns.iter().enumerate().map(|(position, column)| {
        let data_type = column.data_type.arrow();
        let held = segments.iter().map(|segment| match position < segment.meta.columns {
            true => segment.array(position).cloned(),
            false => Ok(new_null_array(&data_type, segment.rows())),
        });
        let arrays = held.collect::<Result<Vec<_>>>()?;
        if let Some((codes, values)) = shared_codes(&arrays) {
            return Ok(encoded(gather(&codes, &order)?.as_primitive().clone(), values));
        }
        let arrays = arrays.iter().map(|array| cast(array, &data_type)).collect::<Result<Vec<_>, _>>()?;
        if Some(position) != stream.indexed.location {
            return Ok(encode_if_repetitive(gather(&arrays, &order)?));
        }
        let has_extras =
            |(segment, array): (&OpenSegment, &ArrayRef)| segment.meta.points + array.len() > segment.rows();
        if segments.iter().zip(&arrays).any(has_extras) {
            let whole =
                segments.iter().map(|segment| segment.read_stored(position, &(0..segment.rows() as u32).collect()));
            return gather(&whole.collect::<Result<Vec<_>>>()?, &order);
        }
        let rows: Vec<_> = unindexed.iter().map(|(segment, row)| (*segment, row - points[*segment][0].len())).collect();
        if rows.is_empty() { Ok(new_empty_array(&data_type)) } else { gather(&arrays, &rows) }
    });
    let commits = segments.iter().map(OpenSegment::commits).collect::<Result<Vec<_>>>()?;
    let sorted = SortedRows {
        indexed: stream.indexed,
        columns: columns.collect::<Result<_>>()?,
        quadtree: Quadtree::new(keys, &x, &y),
        points: [x, y],
        ordinals: order.iter().map(|(segment, row)| ordinals[*segment][*row]).collect(),
        commits: Some(order.iter().map(|(segment, row)| commits[*segment][*row]).collect()),
    };
    let texts: Option<Vec<_>> = segments.iter().map(OpenSegment::text).collect::<Result<_>>()?;
    let firsts: Vec<_> =
        segments.iter().scan(0, |next, segment| Some(std::mem::replace(next, *next + segment.rows()))).collect();
    let rows: Vec<_> = order.iter().map(|(segment, row)| (firsts[*segment] + row) as u32).collect();
    drop((order, commits));
    let text = texts.map(|texts| InvertedIndex::merge(&texts, &rows));
    if let Some(text) = &text {
        text.build_lookups();
    }
    Ok(Segment::assemble(sorted, text))
}

fn gather(arrays: &[ArrayRef], order: &[SourceRow]) -> Result<ArrayRef> {
    Ok(interleave(&arrays.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>(), order)?)
}
