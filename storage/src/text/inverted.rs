//! A segment's text as term ids: each row's terms, and each term's rows.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, ListArray, UInt16Array, UInt32Array};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, Field, UInt16Type, UInt32Type};

use super::{Dictionary, Interner, RowTerms};

const SHORT_LIST: usize = 16;

/// Term ids, in two bytes each if the dictionary allows.
#[derive(Debug)]
enum Ids {
    Narrow(ScalarBuffer<u16>),
    Wide(ScalarBuffer<u32>),
}

#[derive(Debug)]
pub struct InvertedIndex {
    pub dictionary: Arc<Dictionary>,
    row_offsets: OffsetBuffer<i32>,
    /// The distinct terms of each row, one row after another.
    row_terms: Ids,
    /// Where each term's rows start, and those rows in ascending order, one term after another.
    postings: OnceLock<(Vec<u32>, Vec<u32>)>,
}

impl InvertedIndex {
    /// Indexes all rows, in the order given.
    pub(crate) fn of(terms: RowTerms, order: &[u32]) -> Self {
        let RowTerms { interner, offsets, ids } = terms;
        Self::reordered(interner.into_dictionary(), &offsets, &ids, order)
    }

    /// Merges indexes, with the rows in `order`. Rows are numbered consecutively across the indexes.
    pub fn merge(indexes: &[&Self], order: &[u32]) -> Self {
        let mut interner =
            Interner::with_capacity(indexes.iter().map(|index| index.dictionary.len()).max().unwrap_or(0));
        let mut offsets = Vec::with_capacity(order.len() + 1);
        let mut ids = Vec::with_capacity(indexes.iter().map(|index| index.occurrences()).sum());
        offsets.push(0);
        for index in indexes {
            let new_ids: Vec<_> = index.dictionary.iter().map(|term| interner.intern(term)).collect();
            let start = ids.len();
            offsets.extend(index.row_offsets[1..].iter().map(|offset| start as u32 + *offset as u32));
            index.append_ids(0..index.occurrences() as u32, &mut ids);
            ids[start..].iter_mut().for_each(|id| *id = new_ids[*id as usize]);
        }
        Self::reordered(interner.into_dictionary(), &offsets, &ids, order)
    }

    fn reordered(dictionary: Dictionary, offsets: &[u32], ids: &[u32], order: &[u32]) -> Self {
        let (offsets, terms) = match dictionary.len() {
            ..=0x1_0000 => reorder(offsets, ids, order, |id| id as u16, Ids::Narrow),
            _ => reorder(offsets, ids, order, |id| id, Ids::Wide),
        };
        Self::new(dictionary, offsets, terms)
    }

    /// The index of some rows, with only their terms.
    pub fn subset(&self, rows: &[u32]) -> Self {
        let mut terms = Vec::with_capacity(rows.iter().map(|row| self.span(*row as usize).len()).sum());
        let mut offsets = Vec::with_capacity(rows.len() + 1);
        offsets.push(0);
        for row in rows {
            self.append_ids(self.span(*row as usize), &mut terms);
            offsets.push(terms.len() as i32);
        }
        let mut new_ids = vec![u32::MAX; self.dictionary.len()];
        let mut kept = Vec::new();
        for id in &mut terms {
            let new_id = &mut new_ids[*id as usize];
            if *new_id == u32::MAX {
                *new_id = kept.len() as u32;
                kept.push(*id);
            }
            *id = *new_id;
        }
        Self::of_terms(Dictionary::of_distinct(kept.into_iter().map(|id| self.dictionary.get(id))), offsets, &terms)
    }

    fn of_terms(dictionary: Dictionary, offsets: Vec<i32>, terms: &[u32]) -> Self {
        let terms = match dictionary.len() {
            ..=0x1_0000 => Ids::Narrow(terms.iter().map(|id| *id as u16).collect()),
            _ => Ids::Wide(terms.to_vec().into()),
        };
        Self::new(dictionary, OffsetBuffer::new(offsets.into()), terms)
    }

    /// Rebuilds an index from its dictionary and [`Self::row_lists`].
    pub fn from_lists(dictionary: Dictionary, lists: &ListArray) -> Self {
        let terms = match lists.values().as_primitive_opt::<UInt16Type>() {
            Some(narrow) => Ids::Narrow(narrow.values().clone()),
            None => Ids::Wide(lists.values().as_primitive::<UInt32Type>().values().clone()),
        };
        Self::new(dictionary, lists.offsets().clone(), terms)
    }

    fn new(dictionary: Dictionary, row_offsets: OffsetBuffer<i32>, row_terms: Ids) -> Self {
        Self { dictionary: Arc::new(dictionary), row_offsets, row_terms, postings: OnceLock::new() }
    }

    /// Builds the dictionary's hash table and the postings. A segment's file has neither, so this can run while the
    /// file is written.
    pub fn build_lookups(&self) {
        self.dictionary.ids();
        self.postings();
    }

    fn postings(&self) -> &(Vec<u32>, Vec<u32>) {
        self.postings.get_or_init(|| match &self.row_terms {
            Ids::Narrow(terms) => invert(self.dictionary.len(), &self.row_offsets, terms),
            Ids::Wide(terms) => invert(self.dictionary.len(), &self.row_offsets, terms),
        })
    }

    fn occurrences(&self) -> usize {
        self.row_offsets[self.row_offsets.len() - 1] as usize
    }

    pub fn row_lists(&self) -> ListArray {
        let ids: ArrayRef = match &self.row_terms {
            Ids::Narrow(ids) => Arc::new(UInt16Array::new(ids.clone(), None)),
            Ids::Wide(ids) => Arc::new(UInt32Array::new(ids.clone(), None)),
        };
        let field = Field::new_list_field(ids.data_type().clone(), false);
        ListArray::new(Arc::new(field), self.row_offsets.clone(), ids, None)
    }

    /// Where a row's terms are.
    #[inline]
    pub fn span(&self, row: usize) -> Range<u32> {
        self.row_offsets[row] as u32..self.row_offsets[row + 1] as u32
    }

    /// Appends the terms at a span to a list.
    #[inline]
    pub fn append_ids(&self, span: Range<u32>, list: &mut Vec<u32>) {
        let span = span.start as usize..span.end as usize;
        match &self.row_terms {
            Ids::Narrow(ids) => list.extend(ids[span].iter().map(|id| u32::from(*id))),
            Ids::Wide(ids) => list.extend_from_slice(&ids[span]),
        }
    }

    pub fn rows_of(&self, term: u32) -> &[u32] {
        let (starts, rows) = self.postings();
        &rows[starts[term as usize] as usize..starts[term as usize + 1] as usize]
    }

    pub fn bytes(&self) -> usize {
        let id_bytes = if matches!(self.row_terms, Ids::Narrow(_)) { 2 } else { 4 };
        let offsets = self.row_offsets.len() + self.dictionary.len();
        self.dictionary.bytes() + 4 * offsets + (4 + id_bytes) * self.occurrences()
    }
}

/// Puts all lists of ids in another order.
fn reorder<T: ArrowNativeType>(
    offsets: &[u32],
    ids: &[u32],
    order: &[u32],
    narrow: impl Fn(u32) -> T,
    kind: fn(ScalarBuffer<T>) -> Ids,
) -> (OffsetBuffer<i32>, Ids) {
    let mut ends = Vec::with_capacity(order.len() + 1);
    let mut terms = vec![T::default(); ids.len()];
    let mut end = 0;
    ends.push(0);
    for row in order {
        let (from, to) = (offsets[*row as usize] as usize, offsets[*row as usize + 1] as usize);
        // A short list is copied with what follows it, which takes no branch on its length.
        match ids[from..].first_chunk::<SHORT_LIST>().zip(terms[end..].first_chunk_mut()) {
            Some((list, place)) if to - from <= SHORT_LIST => *place = list.map(&narrow),
            _ => terms[end..].iter_mut().zip(&ids[from..to]).for_each(|(place, id)| *place = narrow(*id)),
        }
        end += to - from;
        ends.push(end as i32);
    }
    (OffsetBuffer::new(ends.into()), kind(terms.into()))
}

/// Where each term's rows start, and those rows.
fn invert<T: Copy + Into<u32>>(distinct: usize, offsets: &[i32], terms: &[T]) -> (Vec<u32>, Vec<u32>) {
    let mut starts = vec![0; distinct + 1];
    terms.iter().for_each(|id| starts[(*id).into() as usize + 1] += 1);
    for id in 0..distinct {
        starts[id + 1] += starts[id];
    }
    let mut next = starts.clone();
    let mut postings = vec![0; terms.len()];
    for (row, ends) in (0..).zip(offsets.windows(2)) {
        for id in &terms[ends[0] as usize..ends[1] as usize] {
            let next = &mut next[(*id).into() as usize];
            postings[*next as usize] = row;
            *next += 1;
        }
    }
    (starts, postings)
}
