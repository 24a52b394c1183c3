//! A segment's text as term ids: each row's terms, and each term's rows.

use std::sync::Arc;

use arrow::array::{Array, AsArray, ListArray, StringArray, UInt32Array};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{DataType, Field, UInt32Type};

use super::{Dictionary, for_each_term};

#[derive(Debug)]
pub(crate) struct InvertedIndex {
    pub dictionary: Dictionary,
    row_offsets: OffsetBuffer<i32>,
    /// The distinct terms of each row, one row after another.
    row_terms: ScalarBuffer<u32>,
    posting_offsets: Vec<u32>,
    /// The rows of each term in ascending order, one term after another.
    postings: Vec<u32>,
}

impl InvertedIndex {
    pub fn build(texts: &StringArray) -> Self {
        let mut dictionary = Dictionary::default();
        let mut offsets = Vec::with_capacity(texts.len() + 1);
        let mut terms = Vec::with_capacity(texts.value_data().len() / 5);
        let mut last_row = Vec::new();
        offsets.push(0);
        for (row, text) in (0..).zip(texts) {
            for_each_term(text.unwrap_or_default(), |term| {
                let id = dictionary.intern(term);
                if id as usize == last_row.len() {
                    last_row.push(u32::MAX);
                }
                if std::mem::replace(&mut last_row[id as usize], row) != row {
                    terms.push(id);
                }
            });
            offsets.push(terms.len() as i32);
        }
        terms.shrink_to_fit();
        Self::invert(dictionary, OffsetBuffer::new(offsets.into()), terms.into())
    }

    /// Rebuilds an index from its dictionary and [`Self::row_lists`].
    pub fn from_parts(dictionary: Dictionary, lists: &ListArray) -> Self {
        let terms = lists.values().as_primitive::<UInt32Type>().values().clone();
        Self::invert(dictionary, lists.offsets().clone(), terms)
    }

    fn invert(dictionary: Dictionary, offsets: OffsetBuffer<i32>, terms: ScalarBuffer<u32>) -> Self {
        let mut posting_offsets = vec![0; dictionary.len() + 1];
        terms.iter().for_each(|id| posting_offsets[*id as usize + 1] += 1);
        for id in 0..dictionary.len() {
            posting_offsets[id + 1] += posting_offsets[id];
        }
        let mut next = posting_offsets.clone();
        let mut postings = vec![0; terms.len()];
        for (row, ends) in (0..).zip(offsets.windows(2)) {
            for id in &terms[ends[0] as usize..ends[1] as usize] {
                postings[next[*id as usize] as usize] = row;
                next[*id as usize] += 1;
            }
        }
        Self { dictionary, row_offsets: offsets, row_terms: terms, posting_offsets, postings }
    }

    pub fn row_lists(&self) -> ListArray {
        ListArray::new(
            Arc::new(Field::new_list_field(DataType::UInt32, false)),
            self.row_offsets.clone(),
            Arc::new(UInt32Array::new(self.row_terms.clone(), None)),
            None,
        )
    }

    pub fn terms_of(&self, row: u32) -> &[u32] {
        let ends = &self.row_offsets[row as usize..];
        &self.row_terms[ends[0] as usize..ends[1] as usize]
    }

    pub fn rows_of(&self, term: u32) -> &[u32] {
        let ends = &self.posting_offsets[term as usize..];
        &self.postings[ends[0] as usize..ends[1] as usize]
    }

    pub fn bytes(&self) -> usize {
        let numbers = self.row_offsets.len() + self.posting_offsets.len() + 2 * self.postings.len();
        self.dictionary.bytes() + 4 * numbers
    }
}
