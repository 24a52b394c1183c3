//! Reads the segments of format 1, whose columns are Arrow IPC, and encodes their rows anew.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray};
use arrow::buffer::Buffer;
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Float64Type, UInt32Type, UInt64Type};
use serde::Deserialize;

use super::part::decode_array;
use super::wire::take_bytes;
use super::{Segment, SegmentFile, UnsortedRows};
use crate::error::AtPath;
use crate::space::{CellKey, write_point};
use crate::{Error, IndexedColumns, Micros, Result, file};

#[derive(Deserialize)]
struct Meta {
    indexed: IndexedColumns,
    rows: usize,
    points: usize,
    _span: RangeInclusive<Micros>,
    /// The first parts are this many columns. The location column lacks the points.
    columns: usize,
    coordinates: [usize; 2],
    ordinals: usize,
    /// The earliest commit, and the part with each row's distance from it.
    commits: Option<(u64, usize)>,
    _first_arrival: (Option<u64>, u32),
    _last_commit: Option<u64>,
    _quantiles: Vec<CellKey>,
    _quadtree: usize,
    _text: Option<usize>,
    part_sizes: Vec<usize>,
}

#[derive(Deserialize)]
struct Extent {
    start: usize,
    length: usize,
    checksum: u32,
}

/// The indexes are built again, so only the parts with rows are read.
fn segment_of<'a>(meta: &Meta, part: impl Fn(usize) -> Result<&'a [u8]>) -> Result<Segment> {
    let array = |id: usize| decode_array(Buffer::from(part(id)?));
    let column = |position: usize| -> Result<ArrayRef> {
        let stored = array(position)?;
        if Some(position) == meta.indexed.location && stored.len() < meta.rows {
            let [x, y] = [array(meta.coordinates[0])?, array(meta.coordinates[1])?];
            let [x, y] = [&x, &y].map(|axis| &axis.as_primitive::<Float64Type>().values()[..meta.points]);
            let points = LargeBinaryArray::from_iter_values(x.iter().zip(y).map(|(x, y)| write_point(*x, *y)));
            return Ok(concat(&[&points, &stored])?);
        }
        Ok(if stored.as_any_dictionary_opt().is_some() { cast(&stored, &DataType::Utf8)? } else { stored })
    };
    let commits = meta.commits.map(|(earliest, id)| {
        let distances = cast(&array(id)?, &DataType::UInt64)?;
        Ok::<_, Error>(distances.as_primitive::<UInt64Type>().values().iter().map(|more| earliest + more).collect())
    });
    let rows = UnsortedRows {
        indexed: meta.indexed,
        columns: (0..meta.columns).map(column).collect::<Result<_>>()?,
        ordinals: array(meta.ordinals)?.as_primitive::<UInt32Type>().values().to_vec(),
        commits: commits.transpose()?,
    };
    rows.to_segment()
}

/// Replaces a segment's file with one of the present format, durably and atomically.
pub(super) fn migrate_file(path: &Path, index: &[u8]) -> Result<()> {
    let (meta, extents): (Meta, Vec<Extent>) =
        bincode::deserialize(index).map_err(|error| Error::damaged(path, error))?;
    let bytes = std::fs::read(path).at(path)?;
    let part = |id: usize| {
        let Extent { start, length, checksum } = extents[id];
        let part = bytes.get(start..start + length).filter(|part| crc32fast::hash(part) == checksum);
        part.ok_or_else(|| Error::damaged(path, format!("the part at byte {start} fails its checksum")))
    };
    let written = SegmentFile::write(0, path.with_extension("new"), &Arc::new(segment_of(&meta, part)?))?;
    std::fs::rename(written.path(), path).at(path)?;
    written.set_referenced(true);
    path.parent().map_or(Ok(()), file::sync_folder)
}

impl Segment {
    /// Reads a segment of a backup.
    pub(crate) fn decode_format1(bytes: &[u8]) -> Result<Arc<Self>> {
        Self::decode_with(bytes, |mut bytes| {
            let meta: Meta = bincode::deserialize_from(&mut bytes)?;
            let parts = meta.part_sizes.iter().map(|_| take_bytes(&mut bytes)).collect::<Result<Vec<_>>>()?;
            segment_of(&meta, |id| Ok(parts[id]))
        })
    }
}
