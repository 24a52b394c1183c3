//! Reads the values of a segment's columns.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, LargeBinaryArray, StringArray, UInt16Array, UInt32Array, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::take;
use arrow::datatypes::UInt16Type;

use super::OpenSegment;
use super::meta::{Layout, PartId};
use crate::encoding::{array_of_floats, array_of_integers};
use crate::file::missing_values;
use crate::space::{POINT_BYTES, point_array, write_point};
use crate::text::texts_of;
use crate::{Column, Result, Type};

impl OpenSegment {
    /// The values of some rows in the column at a position of `columns`.
    pub fn read(&self, position: usize, columns: &[Column], rows: &[u32]) -> Result<ArrayRef> {
        match columns.get(position) {
            Some(column) => self.read_column(position, column, rows),
            None => self.read_stored(position, rows),
        }
    }

    pub(super) fn read_column(&self, position: usize, column: &Column, rows: &[u32]) -> Result<ArrayRef> {
        match position < self.meta().columns.len() {
            true => self.read_stored(position, rows),
            false => missing_values(column, rows.len()),
        }
    }

    pub(super) fn read_stored(&self, position: usize, rows: &[u32]) -> Result<ArrayRef> {
        let indexed = self.meta().indexed;
        if Some(position) == indexed.location {
            return self.locations(rows);
        }
        let array = self.held(position, rows)?;
        let coded = array.as_dictionary_opt::<UInt16Type>();
        let Some(dictionary) = self.dictionary_for(position)? else {
            return Ok(coded.map_or(Ok(array.clone()), |coded| take(coded.values(), coded.keys(), None))?);
        };
        let lists = self.terms_of(rows)?;
        let nulls = array.logical_nulls();
        let texts = match coded.and_then(|coded| coded.downcast_dict::<StringArray>()) {
            Some(templates) => texts_of(templates.into_iter(), nulls, &lists, dictionary),
            None => texts_of(array.as_string::<i32>().iter(), nulls, &lists, dictionary),
        };
        Ok(Arc::new(texts.map_err(|error| self.data.noted(error))?))
    }

    /// Some rows of a column other than the location as they are held: templates for the keywords, and a dictionary
    /// array for repetitive text.
    pub(super) fn held(&self, position: usize, rows: &[u32]) -> Result<ArrayRef> {
        Ok(match &self.meta().columns[position] {
            Layout::Nulls(data_type) => new_null_array(&data_type.arrow(), rows.len()),
            Layout::Plain(values) => taken(self.array(*values)?, rows)?,
            Layout::Numbers { data_type, values, validity } => {
                let flags = validity.map(|validity| self.gather::<u32>(validity, rows)).transpose()?;
                let nulls = flags.map(|flags| NullBuffer::from_iter(flags.into_iter().map(|flag| flag > 0)));
                match data_type {
                    Type::Float8 => array_of_floats(self.gather(*values, rows)?, nulls),
                    _ => array_of_integers(self.gather(*values, rows)?, nulls, &data_type.arrow())?,
                }
            }
            Layout::Coded { codes, values } => {
                let values = self.array(*values)?;
                let codes = self.gather::<u32>(*codes, rows)?;
                let is_valid = |code: &u32| (*code as usize) < values.len();
                let nulls = (!codes.iter().all(is_valid)).then(|| NullBuffer::from_iter(codes.iter().map(is_valid)));
                let keys = UInt16Array::new(codes.iter().map(|code| *code as u16).collect(), nulls);
                Arc::new(DictionaryArray::try_new(keys, values.clone())?)
            }
        })
    }

    /// The parts with the codes and the values of a column of repetitive text.
    fn coded_parts(&self, position: usize) -> Option<(&PartId, &PartId)> {
        let layout = self.meta().columns.get(position).filter(|_| Some(position) != self.meta().indexed.keywords);
        if let Layout::Coded { codes, values } = layout? { Some((codes, values)) } else { None }
    }

    /// For a column of repetitive text, the value of each code but the last, which is NULL.
    pub fn distinct_texts(&self, position: usize) -> Result<Option<&ArrayRef>> {
        self.coded_parts(position).map(|(_, values)| self.array(*values)).transpose()
    }

    /// For a column of repetitive text: a number for each row that is the same for equal values, and a bound on those.
    pub fn codes_of(&self, position: usize, rows: &[u32]) -> Result<Option<(Vec<u32>, usize)>> {
        let Some((codes, values)) = self.coded_parts(position) else { return Ok(None) };
        let null = self.array(*values)?.len() as u32;
        let mut codes = self.gather::<u32>(*codes, rows)?;
        codes.iter_mut().for_each(|code| *code = null.min(*code));
        Ok(Some((codes, null as usize + 1)))
    }

    /// Which of some rows are NULL in a column, if any is.
    pub(crate) fn nulls_of(&self, position: usize, column: &Column, rows: &[u32]) -> Result<Option<NullBuffer>> {
        let is_location = Some(position) == self.meta().indexed.location;
        match self.meta().columns.get(position) {
            _ if is_location && self.are_points(rows) => Ok(None),
            Some(Layout::Numbers { validity: None, .. }) => Ok(None),
            Some(Layout::Plain(values)) if !is_location => {
                let nulls = self.array(*values)?.logical_nulls();
                Ok(nulls.map(|nulls| rows.iter().map(|row| nulls.is_valid(*row as usize)).collect()))
            }
            Some(_) if !is_location => Ok(self.held(position, rows)?.logical_nulls()),
            _ => Ok(self.read_column(position, column, rows)?.logical_nulls()),
        }
    }

    /// The location column's own values, and the row that the first of them belongs to.
    fn stored_locations(&self) -> Result<Option<(&LargeBinaryArray, usize)>> {
        let layout = self.meta().indexed.location.map(|position| &self.meta().columns[position]);
        let Some(Layout::Plain(values)) = layout else { return Ok(None) };
        let values: &LargeBinaryArray = self.array(*values)?.as_binary();
        Ok(Some((values, self.rows() - values.len())))
    }

    /// Whether the x and the y of each point on the globe are all that its location has.
    pub(super) fn has_plain_points(&self) -> Result<bool> {
        let has_others_only = self.stored_locations()?.is_none_or(|(_, first)| first == self.point_count());
        Ok(has_others_only && self.meta().extras.is_none())
    }

    /// The location of a row that has no point on the globe, unless that is NULL.
    pub fn unindexed_location(&self, row: u32) -> Result<Option<&[u8]>> {
        let Some((values, first)) = self.stored_locations()? else { return Ok(None) };
        Ok(values.is_valid(row as usize - first).then(|| values.value(row as usize - first)))
    }

    /// Whether any row has a location that is not a point on the globe.
    pub fn has_unindexed_locations(&self) -> Result<bool> {
        let unindexed = self.rows() - self.point_count();
        let values = if unindexed > 0 { self.stored_locations()? } else { None };
        Ok(values.is_some_and(|(values, _)| values.slice(values.len() - unindexed, unindexed).null_count() < unindexed))
    }

    fn locations(&self, rows: &[u32]) -> Result<ArrayRef> {
        let (stored, first) = self.stored_locations()?.ok_or_else(|| self.malformed("the location column"))?;
        if self.are_points(rows) && self.has_plain_points()? {
            let [x, y] = self.points_of(rows)?;
            return Ok(Arc::new(point_array(&x, &y, None)));
        }
        let point_rows = Vec::from_iter(rows.iter().copied().filter(|row| (*row as usize) < first));
        let [x, y] = self.points_of(&point_rows)?;
        let extras = self.meta().extras.as_ref();
        let ordinates = extras.iter().flat_map(|extras| &extras.ordinates);
        let ordinates = ordinates.map(|id| self.gather::<f64>(*id, &point_rows)).collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::with_capacity(rows.len() * (POINT_BYTES + 8 * ordinates.len()));
        let mut offsets = Vec::with_capacity(rows.len() + 1);
        let mut point = 0;
        offsets.push(0);
        for row in rows.iter().map(|row| *row as usize) {
            match row.checked_sub(first) {
                None => {
                    let mut value = write_point(x[point], y[point]);
                    if let Some(extras) = extras {
                        value[..extras.header.len()].copy_from_slice(&extras.header);
                    }
                    bytes.extend_from_slice(&value);
                    bytes.extend(ordinates.iter().flat_map(|ordinate| ordinate[point].to_le_bytes()));
                    point += 1;
                }
                Some(row) if stored.is_valid(row) => bytes.extend(stored.value(row)),
                Some(_) => {}
            }
            offsets.push(bytes.len() as i64);
        }
        let nulls =
            (stored.null_count() > 0).then(|| NullBuffer::from_iter(offsets.windows(2).map(|ends| ends[0] != ends[1])));
        Ok(Arc::new(LargeBinaryArray::new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)))
    }
}

fn taken(array: &ArrayRef, rows: &[u32]) -> Result<ArrayRef> {
    match (array.len(), rows) {
        (1, [0]) => Ok(array.clone()),
        _ => Ok(take(array, &UInt32Array::from(rows.to_vec()), None)?),
    }
}
