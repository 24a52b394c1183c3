//! Seals rows into segments: cuts them by slot, sorts them by cell, and builds the indexes.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, DictionaryArray, StringArray, UInt16Array, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{concat, take};
use arrow::datatypes::{Float64Type, TimestampMicrosecondType};
use rayon::prelude::*;

use super::{Commits, Quadtree, Segment};
use crate::space::{CellKey, KEY_BITS, bucket_key, on_globe, point_key, read_point};
use crate::text::{Dictionary, InvertedIndex};
use crate::{Layout, Micros, Result, StreamDefinition, slot};

/// A row's key and position are sorted as one `u64`, which bounds a segment's rows.
const POSITION_BITS: u32 = u64::BITS - KEY_BITS;
const MAX_SEGMENT_ROWS: usize = 1 << POSITION_BITS;
/// Keeps the offsets of text columns far from overflow.
pub(crate) const MAX_SEGMENT_BYTES: usize = 256 << 20;
/// Below this, handing work to another thread costs more than it saves.
const PARALLEL_ROWS: usize = 4096;
/// How many rows show whether a text column repeats itself.
const DICTIONARY_SAMPLE: usize = 1024;

/// Rows in any order, with their places in the order of arrival.
pub(crate) struct Rows {
    pub columns: Vec<ArrayRef>,
    pub ordinals: Vec<u32>,
    /// `None` until the rows' transaction commits.
    pub commits: Option<Vec<u64>>,
}

impl Rows {
    /// The rows of some committed segments from a time on.
    pub fn of(stream: &StreamDefinition, segments: &[Arc<Segment>], from: Micros) -> Result<Self> {
        let kept: Vec<UInt32Array> = segments
            .iter()
            .map(|segment| {
                let rows = (0..).zip(segment.times());
                UInt32Array::from_iter_values(rows.filter(|(_, time)| **time >= from).map(|(row, _)| row))
            })
            .collect();
        let parts = || segments.iter().zip(&kept);
        let columns = stream.columns.iter().enumerate().map(|(position, column)| {
            let data_type = column.data_type.arrow();
            let arrays = parts().map(|(segment, rows)| segment.read(position, &data_type, rows));
            let arrays = arrays.collect::<Result<Vec<_>>>()?;
            Ok(concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        });
        let (commits, ordinals) = parts()
            .flat_map(|(segment, rows)| rows.values().iter().map(|row| segment.arrival(*row)))
            .map(|arrival| (arrival.commit.0, arrival.ordinal))
            .unzip();
        Ok(Self { columns: columns.collect::<Result<_>>()?, ordinals, commits: Some(commits) })
    }

    fn times(&self, layout: Layout) -> &[Micros] {
        self.columns[layout.time].as_primitive::<TimestampMicrosecondType>().values()
    }
}

/// Makes the segments for some rows, and runs `finish` on each.
pub(crate) fn seal(
    stream: &StreamDefinition,
    rows: &Rows,
    finish: impl Fn(&Segment) -> Result<()> + Sync,
) -> Result<Vec<Arc<Segment>>> {
    let count = rows.ordinals.len();
    let max_rows = stream.max_size.map_or(MAX_SEGMENT_ROWS, |max_size| {
        let bytes: usize = rows.columns.iter().map(|array| array.get_buffer_memory_size()).sum();
        // The indexes about double a row.
        (max_size / 8 / (2 * bytes / count.max(1) + 1)).clamp(1, MAX_SEGMENT_ROWS)
    });
    let pieces = slot::split(rows.times(stream.layout), stream.retention, max_rows);
    let build = |piece: &Vec<u32>| {
        let segment = Segment::build(stream.layout, rows, piece)?;
        finish(&segment)?;
        Ok(Arc::new(segment))
    };
    if count < PARALLEL_ROWS { pieces.iter().map(build).collect() } else { pieces.par_iter().map(build).collect() }
}

/// What a segment is made of, as built or as read from a file.
pub(super) struct Parts {
    pub layout: Layout,
    pub columns: Vec<ArrayRef>,
    pub x: ScalarBuffer<f64>,
    pub y: ScalarBuffer<f64>,
    pub ordinals: ScalarBuffer<u32>,
    pub commits: Option<ScalarBuffer<u64>>,
    pub text: Option<InvertedIndex>,
}

impl Segment {
    fn build(layout: Layout, rows: &Rows, piece: &[u32]) -> Result<Self> {
        let locations = layout.location.map(|column| rows.columns[column].as_binary::<i64>());
        let point = |row: u32| {
            let locations = locations.filter(|locations| locations.is_valid(row as usize))?;
            read_point(locations.value(row as usize)).filter(|(x, y)| on_globe(*x, *y))
        };
        let times = rows.times(layout);
        let mut sorted: Vec<u64> = (0..)
            .zip(piece)
            .map(|(position, &row)| {
                let key: CellKey = match point(row) {
                    Some((x, y)) => point_key(x, y),
                    None => bucket_key(times[row as usize], rows.ordinals[row as usize]),
                };
                key << POSITION_BITS | position
            })
            .collect();
        sorted.sort_unstable();
        let order = UInt32Array::from_iter_values(sorted.iter().map(|entry| piece[*entry as usize % MAX_SEGMENT_ROWS]));

        let sort_column = |column: usize| take(&rows.columns[column], &order, None);
        let keywords = layout.keywords.map(sort_column).transpose()?;
        let index_text = || keywords.as_ref().map(|texts| InvertedIndex::build(texts.as_string()));
        let sort_the_rest = || -> Result<Parts> {
            let (x, y): (Vec<_>, Vec<_>) = order.values().iter().map_while(|row| point(*row)).unzip();
            let columns = (0..rows.columns.len()).map(|column| {
                Ok(match &keywords {
                    _ if Some(column) == layout.location => {
                        take(&rows.columns[column], &order.slice(x.len(), order.len() - x.len()), None)?
                    }
                    Some(texts) if Some(column) == layout.keywords => encode_if_repetitive(texts.clone()),
                    _ => encode_if_repetitive(sort_column(column)?),
                })
            });
            let order = order.values().iter().map(|row| *row as usize);
            Ok(Parts {
                layout,
                columns: columns.collect::<Result<_>>()?,
                x: x.into(),
                y: y.into(),
                ordinals: order.clone().map(|row| rows.ordinals[row]).collect(),
                commits: rows.commits.as_ref().map(|all| order.map(|row| all[row]).collect()),
                text: None,
            })
        };
        let (text, parts) = if piece.len() < PARALLEL_ROWS {
            (index_text(), sort_the_rest())
        } else {
            rayon::join(index_text, sort_the_rest)
        };
        Ok(Self::assemble(Parts { text, ..parts? }))
    }

    pub(super) fn assemble(parts: Parts) -> Self {
        let Parts { layout, columns, x, y, ordinals, commits, text } = parts;
        let times = columns[layout.time].as_primitive::<TimestampMicrosecondType>().values();
        let span = times
            .iter()
            .fold((Micros::MAX, Micros::MIN), |(earliest, latest), time| (earliest.min(*time), latest.max(*time)));
        let mut bytes = size_of::<Self>() + 4 * ordinals.len();
        // A point is usually made of two columns, whose memory it can share.
        let [x, y] = [x, y].map(|values| match equal_column(&columns, &values) {
            Some(column) => columns[column].as_primitive::<Float64Type>().values().slice(0, values.len()),
            None => {
                bytes += 8 * values.len();
                values
            }
        });
        let quadtree = Quadtree::new(&x, &y);
        bytes += quadtree.bytes() + text.as_ref().map_or(0, InvertedIndex::bytes);
        bytes += commits.as_ref().map_or(0, |commits| 8 * commits.len());
        bytes += columns.iter().map(|array| array.to_data().get_slice_memory_size().unwrap_or(0)).sum::<usize>();
        Self {
            layout,
            columns,
            x,
            y,
            ordinals,
            commits: commits.map_or(Commits::One(AtomicU64::new(0)), Commits::Each),
            span: span.0..=span.1,
            quadtree,
            text,
            bytes,
            file: OnceLock::new(),
        }
    }
}

/// A column that starts with exactly these values.
pub(super) fn equal_column(columns: &[ArrayRef], values: &ScalarBuffer<f64>) -> Option<usize> {
    columns.iter().position(|array| {
        array
            .as_primitive_opt::<Float64Type>()
            .is_some_and(|floats| floats.values().inner().starts_with(values.inner()))
    })
}

fn encode_if_repetitive(array: ArrayRef) -> ArrayRef {
    array.as_string_opt().and_then(dictionary_encode).unwrap_or(array)
}

fn dictionary_encode(texts: &StringArray) -> Option<ArrayRef> {
    let most = (texts.len() / 4).min(usize::from(u16::MAX));
    let mut dictionary = Dictionary::default();
    let mut codes = Vec::with_capacity(texts.len());
    for text in texts {
        codes.push(dictionary.intern(text.unwrap_or_default()) as u16);
        let all_differ = codes.len() == DICTIONARY_SAMPLE && dictionary.len() * 8 > codes.len() * 7;
        if dictionary.len() > most || all_differ {
            return None;
        }
    }
    let codes = UInt16Array::new(codes.into(), texts.nulls().cloned());
    let values = StringArray::from_iter_values(dictionary.iter());
    Some(Arc::new(DictionaryArray::new(codes, Arc::new(values))))
}
