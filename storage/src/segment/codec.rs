//! A segment as bytes, for its own file or for a log record.
//!
//! A bincode header is followed by Arrow IPC streams: one for the columns that have every row,
//! one for the locations outside the index, and one for each coordinate that no column holds.
//! The postings and the quadtree are rebuilt on reading.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, UInt32Array, UInt64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowPrimitiveType, Float64Type, UInt32Type, UInt64Type};
use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

use super::build::{Parts, equal_column};
use super::{Commits, Segment};
use crate::disk::{read_columns, write_columns};
use crate::text::{Dictionary, InvertedIndex};
use crate::{Layout, Result};

#[derive(Serialize, Deserialize)]
struct Header<'a> {
    layout: Layout,
    points: usize,
    /// The columns that the points' coordinates equal.
    coordinates: [Option<usize>; 2],
    has_commits: bool,
    #[serde(borrow)]
    terms: Option<Vec<&'a str>>,
}

impl Segment {
    pub(crate) fn encode(&self, out: &mut impl Write) -> Result<()> {
        let header = Header {
            layout: self.layout,
            points: self.x.len(),
            coordinates: [&self.x, &self.y].map(|values| equal_column(&self.columns, values)),
            has_commits: matches!(self.commits, Commits::Each(_)),
            terms: self.text.as_ref().map(|text| text.dictionary.iter().collect()),
        };
        let header_bytes = bincode::serialize(&header)?;
        bincode::serialize_into(&mut *out, &header_bytes.len())?;
        out.write_all(&header_bytes).map_err(ArrowError::from)?;

        let mut columns = self.columns.clone();
        let unindexed = self.layout.location.map(|column| columns.remove(column));
        columns.push(Arc::new(UInt32Array::new(self.ordinals.clone(), None)));
        if let Commits::Each(commits) = &self.commits {
            columns.push(Arc::new(UInt64Array::new(commits.clone(), None)));
        }
        columns.extend(self.text.iter().map(|text| Arc::new(text.row_lists()) as ArrayRef));
        write_columns(&columns, out)?;
        if let Some(unindexed) = unindexed {
            write_columns(&[unindexed], out)?;
        }
        for (values, column) in [&self.x, &self.y].into_iter().zip(header.coordinates) {
            if column.is_none() {
                write_columns(&[Arc::new(Float64Array::new(values.clone(), None))], out)?;
            }
        }
        Ok(())
    }

    /// Reads what [`Self::encode`] wrote. The caller has verified its checksum.
    pub(crate) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let header_bytes: &[u8] = bincode::deserialize(bytes)?;
        let header: Header = bincode::deserialize(header_bytes)?;
        bytes = &bytes[size_of::<u64>() + header_bytes.len()..];

        let mut columns = read_columns(&mut bytes)?;
        let text = header.terms.map(|terms| {
            let mut dictionary = Dictionary::default();
            terms.into_iter().for_each(|term| _ = dictionary.intern(term));
            Ok::<_, ArrowError>(InvertedIndex::from_parts(dictionary, last(&mut columns)?.as_list()))
        });
        let text = text.transpose()?;
        let commits = header.has_commits.then(|| last(&mut columns)).transpose()?;
        let ordinals = values::<UInt32Type>(&last(&mut columns)?);
        if let Some(column) = header.layout.location {
            columns.insert(column, last(&mut read_columns(&mut bytes)?)?);
        }
        let mut coordinate = |column: Option<usize>| -> Result<ScalarBuffer<f64>> {
            Ok(match column {
                Some(column) => values::<Float64Type>(&columns[column]).slice(0, header.points),
                None => values::<Float64Type>(&last(&mut read_columns(&mut bytes)?)?),
            })
        };
        let (x, y) = (coordinate(header.coordinates[0])?, coordinate(header.coordinates[1])?);
        Ok(Self::assemble(Parts {
            layout: header.layout,
            columns,
            x,
            y,
            ordinals,
            commits: commits.as_ref().map(values::<UInt64Type>),
            text,
        }))
    }
}

fn last(columns: &mut Vec<ArrayRef>) -> Result<ArrayRef, ArrowError> {
    columns.pop().ok_or_else(|| ArrowError::IpcError("a column is missing".into()))
}

fn values<T: ArrowPrimitiveType>(array: &ArrayRef) -> ScalarBuffer<T::Native> {
    array.as_primitive::<T>().values().clone()
}
