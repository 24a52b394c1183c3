//! Makes one segment of the rows of others, without tokenising their text again. It keeps no trace of the other rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::compute::{cast, interleave};
use arrow::datatypes::DataType;

use super::assemble::SortedRows;
use super::quadtree::Quadtree;
use super::repetitive::{encoded, shared_codes};
use super::{OpenSegment, Segment};
use crate::space::{CellKey, bucket_key, point_key};
use crate::text::TermLists;
use crate::{Column, Result, StreamDefinition};

/// A segment, and some of its rows in ascending order.
type Source<'a> = (&'a OpenSegment, Vec<u32>);
/// A source's position among those being combined, and a position among its rows.
type SourceRow = (usize, usize);

/// Merges committed segments, without their deleted rows and their stream's dropped columns.
pub(crate) fn merge(stream: &StreamDefinition, segments: &[Arc<Segment>]) -> Result<Segment> {
    let segments: Vec<_> = segments.iter().map(Segment::open).collect();
    let sources: Vec<_> = segments.iter().map(|segment| (segment, segment.live_rows())).collect();
    combine(&sources, Some(&stream.columns))
}

fn point_count((segment, rows): &Source) -> usize {
    rows.partition_point(|row| (*row as usize) < segment.point_count())
}

/// Without `columns` there must be one source, and the result has the columns of that.
pub(super) fn combine(sources: &[Source], columns: Option<&[Column]>) -> Result<Segment> {
    let first = sources[0].0;
    let indexed = first.meta().indexed;
    let points = sources.iter().map(|source| source.0.points_of(&source.1[..point_count(source)]));
    let points = points.collect::<Result<Vec<_>>>()?;
    let ordinals = sources.iter().map(|(segment, rows)| segment.ordinals_of(rows)).collect::<Result<Vec<_>>>()?;
    let mut entries: Vec<(CellKey, u32, u32)> = Vec::with_capacity(ordinals.iter().map(Vec::len).sum());
    for (position, (segment, rows)) in sources.iter().enumerate() {
        let [x, y] = &points[position];
        let times = segment.times_of(&rows[x.len()..])?;
        let buckets =
            times.iter().zip(&ordinals[position][x.len()..]).map(|(time, ordinal)| bucket_key(*time, *ordinal));
        let keys = x.iter().zip(y).map(|(x, y)| point_key(*x, *y)).chain(buckets);
        entries.extend(keys.zip(0..).map(|(key, row)| (key, position as u32, row)));
    }
    // The stable sort finds the sorted runs and only merges them.
    entries.sort_by_key(|(key, ..)| *key);
    let (keys, order): (Vec<_>, Vec<SourceRow>) =
        entries.into_iter().map(|(key, source, row)| (key, (source as usize, row as usize))).unzip();
    let keys = Quadtree::keys_of_points(&keys);
    let [x, y] =
        [0, 1].map(|axis| Vec::from_iter(order[..keys.len()].iter().map(|(source, row)| points[*source][axis][*row])));
    drop(points);

    let column = |position: usize| match columns {
        Some(columns) if columns[position].is_dropped => {
            Ok(new_null_array(&columns[position].data_type.arrow(), order.len()))
        }
        _ if Some(position) == indexed.location => locations(sources, position, &order),
        _ => values(sources, position, columns.unwrap_or_default(), &order),
    };
    let width = columns.map_or(first.meta().columns.len(), <[Column]>::len);
    let commits = sources.iter().map(|(segment, rows)| segment.commits_of(rows)).collect::<Result<Vec<_>>>()?;
    let sorted = SortedRows {
        indexed,
        columns: (0..width).map(column).collect::<Result<_>>()?,
        quadtree: Quadtree::new(keys, &x, &y),
        points: [x, y],
        ordinals: order.iter().map(|(source, row)| ordinals[*source][*row]).collect(),
        commits: first.is_committed().then(|| order.iter().map(|(source, row)| commits[*source][*row]).collect()),
        text: text(sources, &order)?,
    };
    drop((order, commits, ordinals));
    sorted.assemble()
}

fn values(sources: &[Source], position: usize, columns: &[Column], order: &[SourceRow]) -> Result<ArrayRef> {
    let held = sources.iter().map(|(segment, rows)| match position < segment.meta().columns.len() {
        true => segment.held(position, rows),
        false => segment.read(position, columns, rows),
    });
    let arrays = held.collect::<Result<Vec<_>>>()?;
    if let Some((codes, values)) = shared_codes(&arrays) {
        return Ok(encoded(gather(&codes, order)?.as_primitive().clone(), values));
    }
    let plain = |array: &ArrayRef| match array.data_type() {
        DataType::Dictionary(..) => cast(array, &DataType::Utf8),
        _ => Ok(array.clone()),
    };
    let gathered = gather(&arrays.iter().map(plain).collect::<Result<Vec<_>, _>>()?, order)?;
    // A view array would keep the buffers of its sources, with the values of their other rows.
    Ok(gathered.as_binary_view_opt().map_or(gathered.clone(), |views| Arc::new(views.gc())))
}

/// The locations of all rows, or only of those after the points if the points have nothing but an x and a y.
fn locations(sources: &[Source], position: usize, order: &[SourceRow]) -> Result<ArrayRef> {
    let are_plain = sources.iter().map(|(segment, _)| segment.has_plain_points()).collect::<Result<Vec<_>>>()?;
    let are_plain = !are_plain.contains(&false);
    let skipped: Vec<_> = sources.iter().map(|source| if are_plain { point_count(source) } else { 0 }).collect();
    let read = |((segment, rows), skipped): (&Source, &usize)| segment.read_stored(position, &rows[*skipped..]);
    let arrays = sources.iter().zip(&skipped).map(read).collect::<Result<Vec<_>>>()?;
    let rows = order[skipped.iter().sum()..].iter().map(|(source, row)| (*source, row - skipped[*source]));
    gather(&arrays, &Vec::from_iter(rows))
}

fn text(sources: &[Source], order: &[SourceRow]) -> Result<Option<(TermLists, usize)>> {
    let mut parts = Vec::new();
    let mut firsts = vec![0];
    let mut bytes = 0;
    for (segment, rows) in sources {
        let Some((dictionary, text)) = segment.dictionary()?.zip(segment.meta().text.as_ref()) else { return Ok(None) };
        parts.push((&**dictionary, segment.terms_of(rows)?));
        firsts.push(firsts[firsts.len() - 1] + rows.len());
        bytes += text.text_bytes * rows.len() / segment.rows();
    }
    let TermLists { dictionary, mut lists } = TermLists::concatenated(&parts);
    drop(parts);
    if sources.len() > 1 {
        lists = lists.reordered(&Vec::from_iter(order.iter().map(|(source, row)| (firsts[*source] + row) as u32)));
    }
    Ok(Some((TermLists { dictionary, lists }, bytes)))
}

/// The rows of one source are in order already.
fn gather(arrays: &[ArrayRef], order: &[SourceRow]) -> Result<ArrayRef> {
    match arrays {
        [only] => Ok(only.clone()),
        _ => Ok(interleave(&arrays.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>(), order)?),
    }
}
