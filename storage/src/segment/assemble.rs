//! Encodes sorted rows as a segment's parts.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{Float64Type, TimestampMicrosecondType, UInt16Type};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::meta::{Layout, ListParts, PartId, PointExtras, SegmentMeta, TextParts};
use super::part::{Part, array_bytes};
use super::quadtree::Quadtree;
use super::repetitive::{decoded_bytes, encode_if_repetitive};
use super::{SMALL_BYTES, SMALL_ROWS, Segment};
use crate::encoding::{Number, Numbers, Packed};
use crate::space::{POINT_BYTES, bucket_key, point_key};
use crate::text::{IdLists, TermLists, term_table};
use crate::{IndexedColumns, Micros, Result, Type};

/// The most quantiles that a [`SegmentMeta`] has.
const QUANTILES: usize = 256;
/// A block has two to the power of this many rows.
const ROW_SHIFT: u8 = 10;
/// Blocks of postings are shorter, since each term's gaps have a size of their own.
const POSTING_SHIFT: u8 = 7;

/// A segment's rows in the order of their keys.
pub(super) struct SortedRows {
    pub indexed: IndexedColumns,
    /// The keywords column has templates. The location column has all rows, or only those after the points. Text may
    /// be dictionary-encoded.
    pub columns: Vec<ArrayRef>,
    pub points: [Vec<f64>; 2],
    pub quadtree: Quadtree,
    pub ordinals: Vec<u32>,
    pub commits: Option<Vec<u64>>,
    /// The terms, and the size of the texts.
    pub text: Option<(TermLists, usize)>,
}

struct Parts {
    parts: Mutex<Vec<Part>>,
    is_small: bool,
}

impl Parts {
    fn add(&self, part: Part) -> PartId {
        let mut parts = self.parts.lock();
        parts.push(part);
        parts.len() - 1
    }

    fn numbers<'a, T: Number>(&self, numbers: impl Into<Cow<'a, [T]>>, shift: u8) -> PartId {
        self.add(match self.is_small {
            true => Part::Array(Arc::new(T::to_array(numbers.into().into_owned()))),
            false => Part::Packed(Arc::new(Packed::new(&numbers.into(), shift))),
        })
    }

    fn lists(&self, IdLists { offsets, ids }: &IdLists, shift: u8) -> ListParts {
        ListParts { offsets: self.numbers(offsets, POSTING_SHIFT), ids: self.numbers(ids, shift) }
    }

    fn column(&self, array: &ArrayRef) -> Layout {
        let array = encode_if_repetitive(array.clone());
        if let Some(coded) = array.as_dictionary_opt::<UInt16Type>() {
            let null = coded.values().len() as u32;
            let codes = Vec::from_iter(coded.keys().iter().map(|code| code.map_or(null, u32::from)));
            let values = self.add(Part::Array(coded.values().clone()));
            return Layout::Coded { codes: self.numbers(codes, ROW_SHIFT), values };
        }
        let plain = || Layout::Plain(self.add(Part::Array(array.clone())));
        let Some(data_type) = Type::of(array.data_type()) else { return plain() };
        if array.null_count() == array.len() {
            return Layout::Nulls(data_type);
        }
        let values = match (!self.is_small).then(|| Numbers::of(&array)).flatten() {
            Some(Numbers::Integers(integers)) => self.numbers(integers, ROW_SHIFT),
            Some(Numbers::Floats(floats)) => self.numbers(floats, ROW_SHIFT),
            None => return plain(),
        };
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
        let validity = nulls.map(|nulls| self.numbers(Vec::from_iter(nulls.iter().map(u32::from)), ROW_SHIFT));
        Layout::Numbers { data_type, values, validity }
    }

    fn text(&self, TermLists { dictionary, lists }: TermLists, text_bytes: usize) -> TextParts {
        let postings = || self.lists(&lists.inverted_as_gaps(dictionary.len()), POSTING_SHIFT);
        let others = || (self.numbers(term_table(&dictionary), ROW_SHIFT), self.lists(&lists, ROW_SHIFT));
        let (row_terms, postings) = match self.is_small {
            true => (self.lists(&lists, ROW_SHIFT), None),
            false => {
                let (postings, (table, row_terms)) = rayon::join(postings, others);
                (row_terms, Some((table, postings)))
            }
        };
        TextParts {
            distinct_terms: dictionary.len(),
            dictionary: self.add(Part::Dictionary(Arc::new(dictionary))),
            row_terms,
            postings,
            text_bytes,
        }
    }

    /// Takes the points out of a location column that has all rows, if they are all of one kind.
    fn point_extras(&self, locations: &mut ArrayRef, points: usize) -> Result<Option<PointExtras>> {
        let all: &LargeBinaryArray = locations.as_binary();
        let values = || (0..points).map(|row| all.value(row));
        let first = all.value(0);
        let header = &first[..POINT_BYTES - 16];
        let is_alike = |value: &[u8]| value.len() == first.len() && value.starts_with(header);
        if !values().all(is_alike) || !(first.len() - header.len()).is_multiple_of(8) {
            return Ok(None);
        }
        let ordinate = |index: usize| {
            let numbers = values().map(|value| f64::from_le_bytes(value[POINT_BYTES..].as_chunks().0[index]));
            self.numbers(Vec::from_iter(numbers), ROW_SHIFT)
        };
        let ordinates = (0..(first.len() - POINT_BYTES) / 8).map(ordinate).collect();
        let extras = PointExtras { header: header.to_vec(), ordinates };
        *locations = take(all, &UInt32Array::from_iter_values(points as u32..all.len() as u32), None)?;
        Ok(Some(extras))
    }
}

impl SortedRows {
    fn decoded_bytes(&self) -> usize {
        let columns = self.columns.iter().map(|array| decoded_bytes(array).unwrap_or_else(|| array_bytes(array)));
        let text = self.text.as_ref().map_or(0, |(terms, bytes)| bytes + 4 * terms.lists.ids.len());
        columns.sum::<usize>() + text + 16 * self.points[0].len() + 12 * self.ordinals.len()
    }

    pub fn assemble(self) -> Result<Segment> {
        let decoded_bytes = self.decoded_bytes();
        let Self { indexed, mut columns, points, quadtree, ordinals, commits, text } = self;
        let rows = ordinals.len();
        let point_count = points[0].len();
        let is_small = rows < SMALL_ROWS && decoded_bytes < SMALL_BYTES;
        let parts = Parts { parts: Mutex::new(Vec::with_capacity(columns.len() + 8)), is_small };
        let extras = match indexed.location.map(|column| &mut columns[column]) {
            Some(locations) if point_count > 0 && locations.len() == rows => {
                parts.point_extras(locations, point_count)?
            }
            _ => None,
        };
        let layout = |(position, array): (usize, &ArrayRef)| match Some(position) == indexed.location {
            true => Layout::Plain(parts.add(Part::Array(array.clone()))),
            false => parts.column(array),
        };
        let text = || text.map(|(terms, bytes)| parts.text(terms, bytes));
        let (text, layouts): (_, Vec<_>) = match is_small {
            true => (text(), columns.iter().enumerate().map(layout).collect()),
            false => rayon::join(text, || columns.par_iter().enumerate().map(layout).collect()),
        };
        let values_of = |column: usize| match layouts[column] {
            Layout::Plain(values) | Layout::Numbers { values, .. } => Some(values),
            Layout::Nulls(_) | Layout::Coded { .. } => None,
        };
        let times = columns[indexed.time].as_primitive::<TimestampMicrosecondType>().values();
        let (earliest, latest) = times
            .iter()
            .fold((Micros::MAX, Micros::MIN), |(earliest, latest), time| (earliest.min(*time), latest.max(*time)));
        let count = (rows / 8).clamp(1, QUANTILES);
        let quantile = |row: usize| match points[0].get(row) {
            Some(x) => point_key(*x, points[1][row]),
            None => bucket_key(times[row], ordinals[row]),
        };
        let quantiles = (0..count).map(|part| quantile((2 * part + 1) * rows / (2 * count))).collect();
        let commits = commits.map(|commits| {
            let span = commits.iter().min().copied().unwrap_or(0)..=commits.iter().max().copied().unwrap_or(0);
            (span, parts.numbers(commits, ROW_SHIFT))
        });
        let coordinate = |values: Vec<f64>| {
            equal_column(&columns, &values).and_then(values_of).unwrap_or_else(|| parts.numbers(values, ROW_SHIFT))
        };
        let mut meta = SegmentMeta {
            indexed,
            rows,
            points: point_count,
            span: earliest..=latest,
            coordinates: points.map(coordinate),
            extras,
            times: values_of(indexed.time).ok_or(crate::Error::Unsupported("a NULL event time"))?,
            ordinals: parts.numbers(ordinals, ROW_SHIFT),
            commits,
            quantiles,
            quadtree: parts.add(Part::Quadtree(Arc::new(quadtree))),
            text,
            columns: layouts,
            parts: Vec::new(),
            decoded_bytes,
            is_small,
        };
        let parts = parts.parts.into_inner();
        meta.parts = parts.iter().map(Part::info).collect();
        Ok(Segment::in_memory(meta, parts))
    }
}

/// A column that starts with exactly these values.
fn equal_column(columns: &[ArrayRef], values: &[f64]) -> Option<usize> {
    let has_values = |array: &ArrayRef| {
        array.as_primitive_opt::<Float64Type>().is_some_and(|floats| {
            floats.values().iter().zip(values).all(|(own, other)| own.to_bits() == other.to_bits())
                && floats.nulls().is_none_or(|nulls| nulls.slice(0, values.len()).null_count() == 0)
        })
    };
    columns.iter().position(has_values)
}
