//! Reads a segment's text index: each row's terms, and each term's rows.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::meta::{ListParts, PartId, TextParts};
use super::{OpenSegment, Part, TextTest};
use crate::Result;
use crate::text::{Dictionary, IdLists, places_of};

/// The rows that pass a [`TextTest`], deleted or not.
pub(super) struct PassingRows {
    /// Ascending.
    pub rows: Vec<u32>,
    all_rows: usize,
    bits: OnceLock<BooleanBuffer>,
}

impl PassingRows {
    /// A bit for each of the segment's rows.
    #[inline]
    pub fn bits(&self) -> &BooleanBuffer {
        self.bits.get_or_init(|| bitmap(&self.rows, self.all_rows))
    }
}

fn bitmap(rows: &[u32], all_rows: usize) -> BooleanBuffer {
    let mut bits = BooleanBufferBuilder::new(all_rows);
    bits.append_n(all_rows, false);
    rows.iter().for_each(|row| bits.set_bit(*row as usize, true));
    bits.finish()
}

/// The outcomes of the tests that a search has made, since it needs them for each batch.
#[derive(Default)]
pub(super) struct TextTests(Mutex<HashMap<TextTest, Option<Arc<PassingRows>>>>);

impl OpenSegment {
    /// The terms of the keywords column, if the stream has one.
    pub fn dictionary(&self) -> Result<Option<&Arc<Dictionary>>> {
        match self.meta().text.as_ref().map(|text| self.part(text.dictionary)).transpose()? {
            Some(Part::Dictionary(dictionary)) => Ok(Some(dictionary)),
            Some(_) => Err(self.malformed("a kind of part")),
            None => Ok(None),
        }
    }

    /// The dictionary, if a column is the keywords column.
    pub(super) fn dictionary_for(&self, position: usize) -> Result<Option<&Arc<Dictionary>>> {
        if Some(position) == self.meta().indexed.keywords { self.dictionary() } else { Ok(None) }
    }

    /// How many distinct terms the rows have.
    pub fn term_count(&self) -> usize {
        self.meta().text.as_ref().map_or(0, |text| text.distinct_terms)
    }

    /// The ids of each row's distinct terms, in the order of their first appearance.
    pub fn terms_of(&self, rows: &[u32]) -> Result<IdLists> {
        let Some(text) = &self.meta().text else {
            return Ok(IdLists { offsets: vec![0; rows.len() + 1], ids: Vec::new() });
        };
        let lists = self.lists(text.row_terms, rows)?;
        match lists.ids.iter().max() {
            Some(id) if *id as usize >= text.distinct_terms => Err(self.malformed("the id of a term")),
            _ => Ok(lists),
        }
    }

    fn lists(&self, parts: ListParts, positions: &[u32]) -> Result<IdLists> {
        let ranges = positions.iter().map(|position| *position as usize..*position as usize + 2);
        let bounds = self.numbers::<u32>(parts.offsets, ranges)?;
        let ends = bounds.gather(&Vec::from_iter(positions.iter().map(|position| position + 1)));
        let spans = bounds.gather(positions).into_iter().zip(ends).map(|(start, end)| start as usize..end as usize);
        let spans: Vec<Range<usize>> = spans.collect();
        let count = self.len_of(parts.ids)?;
        if spans.iter().any(|span| span.start > span.end || span.end > count) {
            return Err(self.malformed("the bounds of a list"));
        }
        let source = self.numbers(parts.ids, spans.iter().cloned())?;
        let mut offsets = Vec::with_capacity(spans.len() + 1);
        let mut ids = Vec::with_capacity(spans.iter().map(Range::len).sum());
        offsets.push(0);
        for run in spans.chunk_by(|span, next| span.end == next.start) {
            let first = ids.len();
            offsets.extend(run.iter().map(|span| (first + span.end - run[0].start) as u32));
            source.append_range(run[0].start..run[run.len() - 1].end, &mut ids);
        }
        Ok(IdLists { offsets, ids })
    }

    /// Each term's rows, deleted or not, shortest first, or `None` if a term is in no row.
    pub fn postings(&self, terms: &[String]) -> Result<Option<Vec<Vec<u32>>>> {
        let mut postings = Vec::with_capacity(terms.len());
        for term in terms {
            let rows = self.meta().text.as_ref().map(|text| self.rows_with(text, term)).transpose()?;
            let Some(rows) = rows.flatten() else { return Ok(None) };
            postings.push(rows);
        }
        postings.sort_by_key(Vec::len);
        Ok(Some(postings))
    }

    /// The rows that pass a test, or `None` if all may.
    pub(super) fn rows_passing(&self, test: &TextTest) -> Result<Option<Arc<PassingRows>>> {
        if let Some(known) = self.text_tests.0.lock().get(test) {
            return Ok(known.clone());
        }
        let rows = match (&self.meta().text, test) {
            (Some(text), TextTest::Term(term)) => Some(self.rows_with(text, term)?.unwrap_or_default()),
            (Some(text), TextTest::Fragment(fragment)) => self.rows_with_fragment(text, fragment)?,
            (Some(text), TextTest::Prefix(prefix)) => Some(self.rows_with_prefix(text, prefix)?),
            (None, TextTest::Term(_) | TextTest::Prefix(_)) => Some(Vec::new()),
            (None, TextTest::Fragment(_)) => None,
        };
        let passing = rows.map(|rows| Arc::new(PassingRows { rows, all_rows: self.rows(), bits: OnceLock::new() }));
        self.text_tests.0.lock().insert(test.clone(), passing.clone());
        Ok(passing)
    }

    /// The rows with a term that has a fragment in it, if the segment has postings.
    fn rows_with_fragment(&self, text: &TextParts, fragment: &str) -> Result<Option<Vec<u32>>> {
        let Some((_, postings)) = text.postings else { return Ok(None) };
        let Some(dictionary) = self.dictionary()? else { return Ok(None) };
        let rows = self.rows_of_terms(postings, &dictionary.ids_containing(fragment))?;
        Ok(Some(bitmap(&rows, self.rows()).set_indices_u32().collect()))
    }

    fn rows_with_prefix(&self, text: &TextParts, prefix: &str) -> Result<Vec<u32>> {
        let Some(dictionary) = self.dictionary()? else { return Ok(Vec::new()) };
        let mut ids = dictionary.ids_containing(prefix);
        ids.retain(|id| dictionary.get(*id).starts_with(prefix));
        if let Some((_, postings)) = text.postings {
            return Ok(bitmap(&self.rows_of_terms(postings, &ids)?, self.rows()).set_indices_u32().collect());
        }
        let mut rows = Vec::from_iter(0..self.rows() as u32);
        let terms = self.terms_of(&rows)?;
        rows.retain(|row| terms.get(*row as usize).iter().any(|id| ids.binary_search(id).is_ok()));
        Ok(rows)
    }

    fn rows_with(&self, text: &TextParts, term: &str) -> Result<Option<Vec<u32>>> {
        let Some((table, postings)) = text.postings else { return self.search_rows(text, term) };
        self.find_term(text, table, term)?.map(|id| self.rows_of_terms(postings, &[id])).transpose()
    }

    /// The postings of some terms, one after another.
    fn rows_of_terms(&self, postings: ListParts, ids: &[u32]) -> Result<Vec<u32>> {
        let IdLists { offsets, ids: mut rows } = self.lists(postings, ids)?;
        for ends in offsets.windows(2) {
            let mut row = 0_u64;
            for gap in &mut rows[ends[0] as usize..ends[1] as usize] {
                row += u64::from(*gap);
                *gap = row as u32;
            }
            if row >= self.rows() as u64 {
                return Err(self.malformed("a term's rows"));
            }
        }
        Ok(rows)
    }

    /// A small segment has no postings.
    fn search_rows(&self, text: &TextParts, term: &str) -> Result<Option<Vec<u32>>> {
        let Some(id) = self.dictionary()?.and_then(|dictionary| dictionary.find(term)) else { return Ok(None) };
        let offsets = self.range::<u32>(text.row_terms.offsets, 0..self.rows() + 1)?;
        let ids = self.range::<u32>(text.row_terms.ids, 0..offsets[self.rows()] as usize)?;
        let positions = (0..).zip(ids.iter()).filter(|(_, other)| **other == id);
        Ok(Some(
            positions.map(|(position, _)| offsets.partition_point(|start| *start <= position) as u32 - 1).collect(),
        ))
    }

    fn find_term(&self, text: &TextParts, table: PartId, term: &str) -> Result<Option<u32>> {
        let in_memory = self.data.peek(text.dictionary);
        let is_term = |id: u32| match &in_memory {
            _ if id as usize >= text.distinct_terms => Err(self.malformed("the id of a term")),
            Some(Part::Dictionary(dictionary)) => Ok(dictionary.get(id) == term),
            _ => self.data.reading(|file| {
                let read = |bytes: Range<usize>| {
                    let mut out = Vec::new();
                    file.read(&self.reader, text.dictionary, bytes, &mut out).map(|()| out)
                };
                Ok(Dictionary::read_one(id as usize, text.distinct_terms, read)? == term.as_bytes())
            }),
        };
        for place in places_of(term, self.len_of(table)?) {
            match self.number::<u32>(table, place)?.checked_sub(1) {
                Some(id) if !is_term(id)? => {}
                found => return Ok(found),
            }
        }
        Ok(None)
    }
}
