//! Seals rows into segments: cuts them by slot, sorts them by cell, and builds the indexes.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, Float64Array, StringArray, UInt16Array, UInt32Array, UInt64Array,
};
use arrow::buffer::ScalarBuffer;
use arrow::compute::take;
use arrow::datatypes::{Float64Type, TimestampMicrosecondType};
use rayon::prelude::*;

use super::quadtree::Quadtree;
use super::{OpenSegment, Outline, Part, Segment};
use crate::space::{CellKey, KEY_BITS, bucket_key, on_globe, point_key, read_point};
use crate::text::{Interner, InvertedIndex, RowTerms};
use crate::{Layout, Micros, Result, StreamDefinition, slot};

/// A row's key and position are sorted as one `u64`, which bounds the rows sealed together.
const POSITION_BITS: u32 = u64::BITS - KEY_BITS;
const MAX_SEALED_ROWS: usize = 1 << POSITION_BITS;
/// Below this, handing work to another thread costs more than it saves.
const PARALLEL_ROWS: usize = 4096;
/// The most keys that an outline has.
const QUANTILES: usize = 256;
/// How many rows show whether a text column repeats itself.
const DICTIONARY_SAMPLE: usize = 1024;

/// Rows in any order, with their places in the order of arrival.
pub(crate) struct Rows {
    pub layout: Layout,
    pub columns: Vec<ArrayRef>,
    pub ordinals: Vec<u32>,
    /// `None` for the rows of one transaction.
    pub commits: Option<Vec<u64>>,
}

impl Rows {
    pub fn of(segment: &OpenSegment) -> Result<Self> {
        let (outline, all) = (&segment.outline, UInt32Array::from_iter_values(0..segment.rows() as u32));
        let plain = |column: usize| match segment.stored(column)? {
            Some(array) if array.as_any_dictionary_opt().is_none() => Ok(array.clone()),
            _ => segment.read_stored(column, &all),
        };
        Ok(Self {
            layout: outline.layout,
            columns: (0..outline.columns).map(plain).collect::<Result<_>>()?,
            ordinals: segment.ordinals()?.to_vec(),
            commits: outline.commits.map(|_| segment.commits()).transpose()?,
        })
    }

    /// The one segment that [`Self::of`] made these rows from.
    pub fn into_segment(self) -> Result<Segment> {
        Segment::build(&self, &(0..self.ordinals.len() as u32).collect::<Vec<_>>(), &self.terms())
    }

    /// The terms of the keywords column, in a run of rows for each core.
    fn terms(&self) -> Vec<RowTerms> {
        let Some(texts) = self.layout.keywords.map(|column| self.columns[column].as_string::<i32>()) else {
            return Vec::new();
        };
        if texts.len() < PARALLEL_ROWS {
            return vec![RowTerms::of(texts, 0..texts.len())];
        }
        let share = texts.len().div_ceil(rayon::current_num_threads()).max(PARALLEL_ROWS);
        let firsts = (0..texts.len()).into_par_iter().step_by(share);
        firsts.map(|first| RowTerms::of(texts, first..texts.len().min(first + share))).collect()
    }

    fn times(&self) -> &[Micros] {
        self.columns[self.layout.time].as_primitive::<TimestampMicrosecondType>().values()
    }
}

/// Makes the segments for some rows, and runs `finish` on each.
pub(crate) fn seal(
    stream: &StreamDefinition,
    rows: &Rows,
    finish: impl Fn(&Arc<Segment>) -> Result<()> + Sync,
) -> Result<Vec<Arc<Segment>>> {
    let count = rows.ordinals.len();
    let max_rows = stream.max_size.map_or(MAX_SEALED_ROWS, |max_size| {
        let bytes: usize = rows.columns.iter().map(|array| array.get_buffer_memory_size()).sum();
        // The indexes about double a row.
        (max_size / 8 / (2 * bytes / count.max(1) + 1)).clamp(1, MAX_SEALED_ROWS)
    });
    let pieces = slot::split(rows.times(), stream.retention, max_rows);
    let terms = rows.terms();
    let build = |piece: &Vec<u32>| {
        let segment = Arc::new(Segment::build(rows, piece, &terms)?);
        finish(&segment).map(|()| segment)
    };
    if count < PARALLEL_ROWS { pieces.iter().map(build).collect() } else { pieces.par_iter().map(build).collect() }
}

/// A segment's rows in the order of their keys.
pub(super) struct Sorted {
    pub layout: Layout,
    pub columns: Vec<ArrayRef>,
    pub points: [Vec<f64>; 2],
    pub quadtree: Quadtree,
    pub ordinals: Vec<u32>,
    pub commits: Option<Vec<u64>>,
}

impl Segment {
    fn build(rows: &Rows, piece: &[u32], terms: &[RowTerms]) -> Result<Self> {
        let (layout, times) = (rows.layout, rows.times());
        let locations = layout.location.map(|column| rows.columns[column].as_binary::<i64>());
        let mut points = Vec::with_capacity(piece.len());
        let entry = |(position, &row): (u64, &u32)| {
            let value = locations.filter(|locations| locations.is_valid(row as usize));
            let point = value.and_then(|locations| read_point(locations.value(row as usize)));
            points.push(point.unwrap_or_default());
            let key: CellKey = match point {
                Some((x, y)) if on_globe(x, y) => point_key(x, y),
                _ => bucket_key(times[row as usize], rows.ordinals[row as usize]),
            };
            key << POSITION_BITS | position
        };
        let mut sorted: Vec<u64> = (0..).zip(piece).map(entry).collect();
        if piece.len() < PARALLEL_ROWS {
            sorted.sort_unstable()
        } else {
            sorted.par_sort_unstable()
        }
        let positions = || sorted.iter().map(|entry| *entry as usize % MAX_SEALED_ROWS);
        let order = UInt32Array::from_iter_values(positions().map(|position| piece[position]));

        let sort_column = |column: usize| match &rows.columns[column] {
            single if single.len() == 1 => Ok(single.clone()),
            array => take(array, &order, None),
        };
        let index_text = || layout.keywords.map(|_| InvertedIndex::gather(terms, order.values()));
        let sort_the_rest = || -> Result<Sorted> {
            let keys: Vec<_> = sorted.iter().map(|entry| entry >> POSITION_BITS).collect();
            let keys = Quadtree::keys_of_points(&keys);
            let (x, y): (Vec<_>, Vec<_>) = positions().take(keys.len()).map(|position| points[position]).unzip();
            let columns = (0..rows.columns.len()).map(|column| match Some(column) == layout.location {
                true => Ok(take(&rows.columns[column], &order.slice(x.len(), order.len() - x.len()), None)?),
                false => Ok(encode_if_repetitive(sort_column(column)?)),
            });
            let order = order.values().iter().map(|row| *row as usize);
            Ok(Sorted {
                layout,
                columns: columns.collect::<Result<_>>()?,
                quadtree: Quadtree::new(keys, &x, &y),
                points: [x, y],
                ordinals: order.clone().map(|row| rows.ordinals[row]).collect(),
                commits: rows.commits.as_ref().map(|all| order.map(|row| all[row]).collect()),
            })
        };
        let (text, sorted) = if piece.len() < PARALLEL_ROWS {
            (index_text(), sort_the_rest())
        } else {
            rayon::join(index_text, sort_the_rest)
        };
        Ok(Self::assemble(sorted?, text))
    }

    pub(super) fn assemble(sorted: Sorted, text: Option<InvertedIndex>) -> Self {
        let Sorted { layout, columns, points, quadtree, ordinals, commits } = sorted;
        let times = columns[layout.time].as_primitive::<TimestampMicrosecondType>().values();
        let (earliest, latest) = times
            .iter()
            .fold((Micros::MAX, Micros::MIN), |(earliest, latest), time| (earliest.min(*time), latest.max(*time)));
        let mut parts: Vec<_> = columns.iter().cloned().map(Part::Array).collect();
        let mut add = |part: Part| {
            parts.push(part);
            parts.len() - 1
        };
        let (count, [x, y]) = ((ordinals.len() / 8).clamp(1, QUANTILES), &points);
        let quantiles =
            (0..count).map(|part| (2 * part + 1) * ordinals.len() / (2 * count)).map(|row| match x.get(row) {
                Some(x) => point_key(*x, y[row]),
                None => bucket_key(times[row], ordinals[row]),
            });
        let outline = Outline {
            quantiles: quantiles.collect(),
            layout,
            rows: ordinals.len(),
            points: points[0].len(),
            span: earliest..=latest,
            witness: (commits.as_ref().map(|commits| commits[0]), ordinals[0]),
            last_commit: commits.iter().flatten().max().copied(),
            columns: columns.len(),
            coordinates: points.map(ScalarBuffer::from).map(|values| {
                equal_column(&columns, &values)
                    .unwrap_or_else(|| add(Part::Array(Arc::new(Float64Array::new(values, None)))))
            }),
            ordinals: add(Part::Array(Arc::new(UInt32Array::from(ordinals)))),
            commits: commits.map(distances).map(|(earliest, array)| (earliest, add(Part::Array(array)))),
            quadtree: add(Part::Quadtree(Arc::new(quadtree))),
            text: text.map(|text| add(Part::Text(Arc::new(text)))),
            bytes: parts.iter().map(Part::bytes).collect(),
        };
        Self::new(outline, parts.into_iter().map(Some).collect())
    }
}

/// The least of some numbers, and each one's distance from it in the narrowest type.
fn distances(numbers: Vec<u64>) -> (u64, ArrayRef) {
    let least = numbers.iter().min().copied().unwrap_or(0);
    let distances = numbers.iter().map(|number| number - least);
    let array: ArrayRef = match distances.clone().max().unwrap_or(0) {
        ..=0xFFFF => Arc::new(UInt16Array::from_iter_values(distances.map(|distance| distance as u16))),
        0x1_0000..=0xFFFF_FFFF => Arc::new(UInt32Array::from_iter_values(distances.map(|distance| distance as u32))),
        _ => Arc::new(UInt64Array::from_iter_values(distances)),
    };
    (least, array)
}

/// A column that starts with exactly these values.
fn equal_column(columns: &[ArrayRef], values: &ScalarBuffer<f64>) -> Option<usize> {
    columns.iter().position(|array| {
        array
            .as_primitive_opt::<Float64Type>()
            .is_some_and(|floats| floats.values().inner().starts_with(values.inner()))
    })
}

pub(super) fn encode_if_repetitive(array: ArrayRef) -> ArrayRef {
    array.as_string_opt().and_then(dictionary_encode).unwrap_or(array)
}

fn dictionary_encode(texts: &StringArray) -> Option<ArrayRef> {
    let most = Some((texts.len() / 4).min(usize::from(u16::MAX))).filter(|most| *most > 0)?;
    let mut interner = Interner::default();
    let mut codes = Vec::with_capacity(texts.len());
    for text in texts {
        codes.push(interner.intern(text.unwrap_or_default()) as u16);
        let all_differ = codes.len() == DICTIONARY_SAMPLE && interner.len() * 8 > codes.len() * 7;
        if interner.len() > most || all_differ {
            return None;
        }
    }
    let codes = UInt16Array::new(codes.into(), texts.nulls().cloned());
    let values = StringArray::from_iter_values(interner.iter());
    Some(Arc::new(DictionaryArray::new(codes, Arc::new(values))))
}
