//! Cuts a column of text into each row's distinct term ids and its template.
//!
//! A block of rows is first cut into keys and then looked up in a loop of its own, so that the
//! cache misses of the lookups overlap.

use std::ops::Range;

use arrow::array::{Array, StringArray};
use rayon::prelude::*;

use super::template::{write_plain_word, write_template};
use super::{IdLists, TermLists};
use super::{Interner, byte_mask, for_each_term};
use crate::Result;
use arrow::buffer::OffsetBuffer;

/// Fewer rows are not worth a dictionary of their own.
const RUN_ROWS: usize = 8192;
const BLOCK_ROWS: usize = 256;
/// A mask covers this many bytes, and that many can always be read from the padded block.
const WINDOW: usize = 64;

/// Some texts as their terms, and as templates with the rest.
pub(crate) struct RowTerms {
    interner: Interner,
    lists: IdLists,
    templates: Vec<u8>,
    /// Where each row's template starts, and where the last one ends.
    template_offsets: Vec<i32>,
}

impl RowTerms {
    /// Cuts a run of rows on each core, and returns the terms and the templates.
    pub fn of(texts: &StringArray) -> Result<(TermLists, StringArray)> {
        let share = texts.len().div_ceil(rayon::current_num_threads()).max(RUN_ROWS);
        let run = |first: usize| Self::of_run(texts, first..texts.len().min(first + share));
        let shared = (texts.len() > share)
            .then(|| (0..texts.len()).into_par_iter().step_by(share).map(run).reduce_with(Self::followed_by));
        let Self { interner, lists, templates, template_offsets } = shared.flatten().unwrap_or_else(|| run(0));
        let offsets = OffsetBuffer::new(template_offsets.into());
        let templates = StringArray::try_new(offsets, templates.into(), texts.nulls().cloned())?;
        Ok((TermLists { dictionary: interner.into_dictionary(), lists }, templates))
    }

    fn followed_by(mut self, next: Self) -> Self {
        self.lists.extend(&next.lists, &self.interner.absorb(&next.interner));
        let start = self.templates.len() as i32;
        self.template_offsets.extend(next.template_offsets[1..].iter().map(|offset| start + offset));
        self.templates.extend(next.templates);
        self
    }

    fn of_run(texts: &StringArray, rows: Range<usize>) -> Self {
        let data = texts.value_data();
        let bounds = texts.value_offsets();
        let text_of = |row: usize| if texts.is_valid(row) { texts.value(row) } else { "" };
        let mut interner = Interner::with_capacity(rows.len().min(1 << 16));
        let mut offsets = Vec::with_capacity(rows.len() + 1);
        let mut ids = Vec::with_capacity((bounds[rows.end] - bounds[rows.start]) as usize / 4);
        let mut templates = Vec::with_capacity(ids.capacity());
        let mut template_offsets = Vec::with_capacity(rows.len() + 1);
        let mut lower = Vec::new();
        let mut keys = Vec::new();
        let mut ends = Vec::new();
        // For each term, where in `ids` it last ended.
        let mut last_ends = Vec::new();
        offsets.push(0);
        template_offsets.push(0);
        for first in rows.clone().step_by(BLOCK_ROWS) {
            let block = first..rows.end.min(first + BLOCK_ROWS);
            let bytes = &data[bounds[block.start] as usize..bounds[block.end] as usize];
            let is_ascii = bytes.is_ascii();
            let are_plain = has_only_plain_words(bytes);
            lower.clear();
            lower.extend(bytes.iter().map(u8::to_ascii_lowercase));
            lower.extend([0; WINDOW]);
            keys.clear();
            ends.clear();
            for row in block.clone() {
                let text = text_of(row);
                let mut done = 0;
                if is_ascii || text.is_ascii() {
                    let lower = &lower[(bounds[row] - bounds[first]) as usize..];
                    done = ascii_keys(lower, text.len(), &mut interner, &mut keys);
                }
                if done < text.len() {
                    for_each_term(&text[done..], |term| keys.push(interner.key(term.as_bytes())));
                }
                ends.push((keys.len(), are_plain && done == text.len() && text.trim_ascii().len() == text.len()));
            }
            let start = ids.len();
            let mut read = start;
            let mut kept = start;
            interner.append_ids(&keys, &mut ids);
            last_ends.resize(interner.len(), 0);
            let all = ids.as_mut_slice();
            let last_ends = last_ends.as_mut_slice();
            for (row, (end, mut is_plain)) in block.zip(ends.iter().copied()) {
                let row_start = kept;
                let template_start = templates.len();
                while read < start + end {
                    let id = all[read];
                    let last_end = &mut last_ends[id as usize];
                    let is_new = *last_end as usize <= row_start;
                    all[kept] = id;
                    is_plain &=
                        write_plain_word(if is_new { 0 } else { kept + 1 - *last_end as usize }, &mut templates);
                    kept += usize::from(is_new);
                    *last_end = if is_new { kept as u32 } else { *last_end };
                    read += 1;
                }
                if !is_plain {
                    templates.truncate(template_start);
                    write_template(text_of(row), &all[row_start..kept], interner.dictionary(), &mut templates);
                }
                offsets.push(kept as u32);
                template_offsets.push(templates.len() as i32);
            }
            ids.truncate(kept);
        }
        Self { interner, lists: IdLists { offsets, ids }, templates, template_offsets }
    }
}

/// Whether some bytes are only small letters, digits and single spaces, so that their terms give all of them.
fn has_only_plain_words(bytes: &[u8]) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_lowercase() | byte.is_ascii_digit() | (*byte == b' ');
    bytes.iter().fold(true, |all, byte| all & is_plain(byte)) && memchr::memmem::find(bytes, b"  ").is_none()
}

/// Adds the keys of the terms in the first `length` of some lower-case bytes. Returns how far it
/// got, which is less if a term is longer than a window.
#[inline]
fn ascii_keys(bytes: &[u8], length: usize, interner: &mut Interner, keys: &mut Vec<u64>) -> usize {
    let mut done = 0;
    while done < length {
        let window = &bytes[done..];
        let mask = byte_mask(window, |byte| byte.is_ascii_lowercase() | byte.is_ascii_digit());
        let width = if length - done <= WINDOW { length - done } else { WINDOW - mask.leading_ones() as usize };
        if width == 0 {
            break;
        }
        let mask = mask & u64::MAX >> (WINDOW - width);
        let mut firsts = mask & !(mask << 1);
        let mut lasts = mask & !(mask >> 1);
        while firsts != 0 {
            let (first, last) = (firsts.trailing_zeros() as usize, lasts.trailing_zeros() as usize);
            keys.push(interner.padded_key(&window[first..], last + 1 - first));
            firsts = firsts & (firsts - 1);
            lasts = lasts & (lasts - 1);
        }
        done += width;
    }
    done
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::text::{Dictionary, distinct_terms, texts_of};

    #[test]
    fn rows_have_the_terms_of_their_texts_and_give_those_back() {
        let mut random = StdRng::seed_from_u64(5);
        let long = "x".repeat(63);
        let many: String = (0..70).map(|number| format!("w{number} ")).collect();
        let plain = ["a", "42", " b", " longerword", " c d e f", " w1 x", long.as_str()];
        let odd =
            ["B", " ", ", ", "\0", "\u{1}\u{7}", "Rain ", "RAIN ", "rAin ", &many, "é", "É ", "京", "e\u{301} ", "“"];
        let texts: StringArray = (0..3 * RUN_ROWS)
            .map(|row| {
                let usable = [&plain[..], &odd[..[0, 9, odd.len()][row / 1000 % 3]]].concat();
                let text = (0..random.random_range(0..20)).map(|_| *usable.choose(&mut random).unwrap());
                (row % 11 > 0).then(|| text.collect::<String>())
            })
            .collect();
        let texts = texts.slice(7, texts.len() - 7);
        let (TermLists { dictionary, lists }, templates) = RowTerms::of(&texts).unwrap();
        assert_eq!(dictionary.iter().collect::<Dictionary>().len(), dictionary.len());
        for (text, ids) in texts.iter().zip(lists.iter()) {
            let found: Vec<_> = ids.iter().map(|id| dictionary.get(*id)).collect();
            assert_eq!(found, distinct_terms(text.unwrap_or_default()), "{text:?}");
        }
        assert_eq!(texts_of(templates.iter(), templates.nulls().cloned(), &lists, &dictionary).unwrap(), texts);
    }

    #[test]
    fn a_template_has_no_word_that_is_a_term() {
        let texts = StringArray::from(vec!["Heavy rain, and MORE rain near café #7!"]);
        let (_, templates) = RowTerms::of(&texts).unwrap();
        assert_eq!(templates.value(0), "\u{2}\u{1}, \u{1}\u{3}\u{4}=\u{1}\u{1} #\u{1}!");
    }
}
