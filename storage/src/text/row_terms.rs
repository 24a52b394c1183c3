//! Cuts a column of text into each row's distinct term ids.
//!
//! A block of rows is first cut into keys and then looked up in a loop of its own, so that the
//! cache misses of the lookups overlap.

use std::ops::Range;

use arrow::array::{Array, StringArray};
use rayon::prelude::*;

use super::{Interner, byte_mask, for_each_term};

/// Fewer rows are not worth a dictionary of their own.
const RUN_ROWS: usize = 8192;
const BLOCK_ROWS: usize = 256;
/// A mask covers this many bytes, and that many can always be read from the padded block.
const WINDOW: usize = 64;

pub(crate) struct RowTerms {
    pub interner: Interner,
    /// Where each row's ids start, and where the last row's end.
    pub offsets: Vec<u32>,
    pub ids: Vec<u32>,
}

impl RowTerms {
    /// Cuts a run of rows on each core.
    pub fn of(texts: &StringArray) -> Self {
        let share = texts.len().div_ceil(rayon::current_num_threads()).max(RUN_ROWS);
        if texts.len() <= share {
            return Self::of_run(texts, 0..texts.len());
        }
        let firsts = (0..texts.len()).into_par_iter().step_by(share);
        let runs = firsts.map(|first| Self::of_run(texts, first..texts.len().min(first + share)));
        runs.reduce_with(Self::followed_by).unwrap_or_else(|| Self::of_run(texts, 0..0))
    }

    fn followed_by(mut self, next: Self) -> Self {
        let new_ids = self.interner.absorb(&next.interner);
        let start = self.ids.len() as u32;
        self.offsets.extend(next.offsets[1..].iter().map(|offset| start + offset));
        self.ids.extend(next.ids.iter().map(|id| new_ids[*id as usize]));
        self
    }

    fn of_run(texts: &StringArray, rows: Range<usize>) -> Self {
        let data = texts.value_data();
        let bounds = texts.value_offsets();
        let mut interner = Interner::with_capacity(rows.len().min(1 << 16));
        let mut offsets = Vec::with_capacity(rows.len() + 1);
        let mut ids = Vec::with_capacity((bounds[rows.end] - bounds[rows.start]) as usize / 4);
        let mut lower = Vec::new();
        let mut keys = Vec::new();
        let mut ends = Vec::new();
        let mut last_row = Vec::new();
        offsets.push(0);
        for first in rows.clone().step_by(BLOCK_ROWS) {
            let block = first..rows.end.min(first + BLOCK_ROWS);
            let bytes = &data[bounds[block.start] as usize..bounds[block.end] as usize];
            let is_ascii = bytes.is_ascii();
            lower.clear();
            lower.extend(bytes.iter().map(u8::to_ascii_lowercase));
            lower.extend([0; WINDOW]);
            keys.clear();
            ends.clear();
            for row in block {
                let text = if texts.is_valid(row) { texts.value(row) } else { "" };
                let mut done = 0;
                if is_ascii || text.is_ascii() {
                    done = ascii_keys(
                        &lower[(bounds[row] - bounds[first]) as usize..],
                        text.len(),
                        &mut interner,
                        &mut keys,
                    );
                }
                if done < text.len() {
                    for_each_term(&text[done..], |term| keys.push(interner.key(term.as_bytes())));
                }
                ends.push(keys.len());
            }
            let mut read = ids.len();
            let mut kept = ids.len();
            interner.append_ids(&keys, &mut ids);
            last_row.resize(interner.len(), u32::MAX);
            let start = read;
            let all = ids.as_mut_slice();
            let last_row = last_row.as_mut_slice();
            for (row, end) in (first as u32..).zip(&ends) {
                while read < start + end {
                    let id = all[read];
                    all[kept] = id;
                    kept += usize::from(std::mem::replace(&mut last_row[id as usize], row) != row);
                    read += 1;
                }
                offsets.push(kept as u32);
            }
            ids.truncate(kept);
        }
        Self { interner, offsets, ids }
    }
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
    use crate::text::{Dictionary, distinct_terms};

    #[test]
    fn rows_have_the_terms_of_their_texts() {
        let mut random = StdRng::seed_from_u64(5);
        let pieces = ["a", "B", "42", " ", ", ", "\0", "é", "京", "longerword", &"x".repeat(63), "a b c d e f g "];
        let texts: StringArray = (0..3000)
            .map(|row| {
                let usable: Vec<_> = pieces.iter().filter(|piece| piece.is_ascii() || row > 2000).collect();
                let text = (0..random.random_range(0..20)).map(|_| **usable.choose(&mut random).unwrap());
                (row % 11 > 0).then(|| text.collect::<String>())
            })
            .collect();
        let runs = [7..1000, 1000..2500, 2500..3000].map(|rows| RowTerms::of_run(&texts, rows));
        let RowTerms { interner, offsets, ids } = runs.into_iter().reduce(RowTerms::followed_by).unwrap();
        let dictionary = interner.into_dictionary();
        assert_eq!(dictionary.iter().collect::<Dictionary>().len(), dictionary.len());
        for (row, text) in texts.iter().skip(7).enumerate() {
            let ids = &ids[offsets[row] as usize..offsets[row + 1] as usize];
            let found: Vec<_> = ids.iter().map(|id| dictionary.get(*id)).collect();
            assert_eq!(found, distinct_terms(text.unwrap_or_default()), "{text:?}");
        }
    }
}
