//! Reads a segment's rows. An [`OpenSegment`] pins each part that it has read until it is dropped.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, UInt32Array, new_null_array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Float64Type, TimestampMicrosecondType, UInt16Type, UInt32Type, UInt64Type};

use super::quadtree::Quadtree;
use super::{Arrival, Part, Segment};
use crate::space::{POINT_BYTES, write_point};
use crate::text::InvertedIndex;
use crate::{CommitNumber, Micros, Result};

pub struct OpenSegment {
    segment: Arc<Segment>,
    parts: Vec<OnceLock<Part>>,
}

impl Deref for OpenSegment {
    type Target = Segment;

    fn deref(&self) -> &Segment {
        &self.segment
    }
}

impl OpenSegment {
    pub(super) fn new(segment: Arc<Segment>) -> Self {
        Self { parts: vec![OnceLock::new(); segment.parts.len()], segment }
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    fn pinned_part(&self, index: usize) -> Result<&Part> {
        if let Some(part) = self.parts[index].get() {
            return Ok(part);
        }
        let part = self.segment.part(index)?;
        Ok(self.parts[index].get_or_init(|| part))
    }

    pub(super) fn array(&self, index: usize) -> Result<&ArrayRef> {
        match self.pinned_part(index)? {
            Part::Array(array) => Ok(array),
            _ => unreachable!("the outline says that part {index} is an array"),
        }
    }

    pub(crate) fn quadtree(&self) -> Result<&Quadtree> {
        match self.pinned_part(self.meta.quadtree)? {
            Part::Quadtree(quadtree) => Ok(quadtree),
            _ => unreachable!("the outline says which part is the quadtree"),
        }
    }

    pub fn text(&self) -> Result<Option<&InvertedIndex>> {
        Ok(match self.meta.text.map(|index| self.pinned_part(index)).transpose()? {
            Some(Part::Text(text)) => Some(text),
            _ => None,
        })
    }

    pub fn times(&self) -> Result<&[Micros]> {
        Ok(self.array(self.meta.indexed.time)?.as_primitive::<TimestampMicrosecondType>().values())
    }

    /// The x and the y of the rows that have a point on the globe.
    pub fn points(&self) -> Result<[&[f64]; 2]> {
        let [x, y] = self.meta.coordinates.map(|index| {
            self.array(index).map(|array| &array.as_primitive::<Float64Type>().values()[..self.meta.points])
        });
        Ok([x?, y?])
    }

    pub(super) fn ordinals(&self) -> Result<&[u32]> {
        Ok(self.array(self.meta.ordinals)?.as_primitive::<UInt32Type>().values())
    }

    /// The commit of each row. Rows that have none yet come after all others.
    pub(super) fn commits(&self) -> Result<Vec<u64>> {
        let Some((earliest, index)) = self.meta.commits else {
            return Ok(vec![self.commit().map_or(u64::MAX, |commit| commit.0); self.rows()]);
        };
        let distances = cast(self.array(index)?, &DataType::UInt64)?;
        Ok(distances.as_primitive::<UInt64Type>().values().iter().map(|distance| earliest + distance).collect())
    }

    /// Each row's place in the order of arrival.
    pub fn arrivals(&self) -> Result<Vec<Arrival>> {
        self.arrivals_of(&UInt32Array::from_iter_values(0..self.rows() as u32))
    }

    /// The places of some rows in the order of arrival.
    pub fn arrivals_of(&self, rows: &UInt32Array) -> Result<Vec<Arrival>> {
        let ordinals = self.ordinals()?;
        let own = self.commit().map_or(u64::MAX, |commit| commit.0);
        let commits: Vec<_> = match self.meta.commits {
            None => vec![own; rows.len()],
            Some((earliest, index)) => {
                let distances = cast(&take(self.array(index)?, rows, None)?, &DataType::UInt64)?;
                distances.as_primitive::<UInt64Type>().values().iter().map(|distance| earliest + distance).collect()
            }
        };
        let arrival =
            |(commit, row): (u64, &u32)| Arrival { commit: CommitNumber(commit), ordinal: ordinals[*row as usize] };
        Ok(commits.into_iter().zip(rows.values()).map(arrival).collect())
    }

    /// The location of a row that has no point on the globe, unless that is NULL.
    pub fn unindexed_location(&self, row: u32) -> Result<Option<&[u8]>> {
        let Some(column) = self.meta.indexed.location else { return Ok(None) };
        let values = self.array(column)?.as_binary::<i64>();
        let position = row as usize + values.len() - self.rows();
        Ok(values.is_valid(position).then(|| values.value(position)))
    }

    /// A column as it is held, unless it is the location or was added after these rows.
    pub(crate) fn stored(&self, column: usize) -> Result<Option<&ArrayRef>> {
        let is_stored = column < self.meta.columns && Some(column) != self.meta.indexed.location;
        is_stored.then(|| self.array(column)).transpose()
    }

    /// The values of some rows of a column, whose type is `data_type`.
    pub fn read(&self, column: usize, data_type: &DataType, rows: &UInt32Array) -> Result<ArrayRef> {
        if column >= self.meta.columns {
            return Ok(new_null_array(data_type, rows.len()));
        }
        self.read_stored(column, rows)
    }

    pub(super) fn read_stored(&self, column: usize, rows: &UInt32Array) -> Result<ArrayRef> {
        let array = self.array(column)?;
        if Some(column) == self.meta.indexed.location && array.len() < self.rows() {
            return Ok(Arc::new(self.locations(array.as_binary(), rows.values())?));
        }
        Ok(match array.as_dictionary_opt::<UInt16Type>() {
            Some(encoded) => take(encoded.values(), &take(encoded.keys(), rows, None)?, None)?,
            None => take(array, rows, None)?,
        })
    }

    fn locations(&self, unindexed: &LargeBinaryArray, rows: &[u32]) -> Result<LargeBinaryArray> {
        let [x, y] = self.points()?;
        let mut bytes = Vec::with_capacity(rows.len() * POINT_BYTES);
        let mut offsets = Vec::with_capacity(rows.len() + 1);
        offsets.push(0);
        for row in rows.iter().map(|row| *row as usize) {
            match row.checked_sub(x.len()) {
                None => bytes.extend_from_slice(&write_point(x[row], y[row])),
                Some(row) if unindexed.is_valid(row) => bytes.extend(unindexed.value(row)),
                Some(_) => {}
            }
            offsets.push(bytes.len() as i64);
        }
        let nulls = (unindexed.null_count() > 0)
            .then(|| NullBuffer::from_iter(offsets.windows(2).map(|ends| ends[0] != ends[1])));
        Ok(LargeBinaryArray::new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls))
    }
}
