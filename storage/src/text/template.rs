//! What a text has besides its terms, so that a word is not kept twice.
//!
//! A template is the text with a control character in place of each word that is one of the row's terms, in small
//! letters, in capitals, or with a capital first. A single space between two such words is left out.

use arrow::array::StringArray;
use arrow::buffer::{NullBuffer, OffsetBuffer};

use super::{Dictionary, IdLists};
use crate::{Error, Result};

/// The row's next term. The [`Case`] is added.
const NEXT: u8 = 1;
/// Another term, whose distance from the next one is in the following byte.
const OTHER: u8 = 4;
/// The following byte is the text's own.
const LITERAL: u8 = 7;
/// The byte after [`OTHER`] that means no distance. Terms up to so many before and after can be named.
const REACH: usize = 64;
/// How far a word is looked for among the terms that are still to come.
const LOOK_AHEAD: usize = 8;
/// Longer words stay in the template, which bounds how much larger than it the text is.
const MAX_WORD_BYTES: usize = 64;

#[derive(Clone, Copy)]
enum Case {
    Lower,
    Title,
    Upper,
}

impl Case {
    const ALL: [Self; 3] = [Self::Lower, Self::Title, Self::Upper];

    /// How many of a term's bytes are in capitals.
    fn capitals(self, term: &[u8]) -> usize {
        match self {
            Self::Lower => 0,
            Self::Title => term.len().min(1),
            Self::Upper => term.len(),
        }
    }

    #[inline]
    fn of(word: &[u8], term: &[u8]) -> Option<Self> {
        let gives_word = |case: &Self| {
            let (capitals, rest) = term.split_at(case.capitals(term));
            capitals.iter().map(u8::to_ascii_uppercase).chain(rest.iter().copied()).eq(word.iter().copied())
        };
        Self::ALL.into_iter().filter(|_| word.len() == term.len()).find(gives_word)
    }
}

#[inline]
fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || !byte.is_ascii()
}

/// Appends the mark for a word that is a term in small letters, given how many terms before the next one it is.
#[inline]
pub(super) fn write_plain_word(behind: usize, out: &mut Vec<u8>) -> bool {
    let length = out.len() + 1 + usize::from(behind > 0);
    out.extend([if behind > 0 { OTHER } else { NEXT }, REACH.wrapping_sub(behind) as u8]);
    out.truncate(length);
    behind <= REACH
}

/// Appends the template of a text with these terms.
pub(super) fn write_template(text: &str, terms: &[u32], dictionary: &Dictionary, out: &mut Vec<u8>) {
    let mut rest = text.as_bytes();
    let mut next: usize = 0;
    let mut follows_term = false;
    while !rest.is_empty() {
        let (gap, later) = rest.split_at(rest.iter().position(is_in_word).unwrap_or(rest.len()));
        let (word, later) = later.split_at(later.iter().position(|byte| !is_in_word(byte)).unwrap_or(later.len()));
        rest = later;
        let candidates = (next..terms.len().min(next + LOOK_AHEAD)).chain((next.saturating_sub(REACH)..next).rev());
        let found = candidates
            .take_while(|_| (1..=MAX_WORD_BYTES).contains(&word.len()))
            .find_map(|position| Some((position, Case::of(word, dictionary.get(terms[position]).as_bytes())? as u8)));
        if !(follows_term && found.is_some() && gap == b" ") {
            for byte in gap {
                out.extend((*byte <= LITERAL).then_some(LITERAL));
                out.push(*byte);
            }
        }
        match found {
            Some((position, case)) if position == next => out.push(NEXT + case),
            Some((position, case)) => out.extend([OTHER + case, (REACH + position - next) as u8]),
            None => out.extend_from_slice(word),
        }
        next = found.map_or(next, |(position, _)| next.max(position + 1));
        follows_term = found.is_some();
    }
}

/// How many bytes of a short word are copied.
const COPIED_BYTES: usize = 16;

/// Writes a term at a place, and returns where it ends. What follows that may be overwritten.
#[inline]
fn write_term(id: u32, dictionary: &Dictionary, out: &mut [u8], start: usize) -> Option<usize> {
    let (bytes, length) = dictionary.bytes_from(id);
    match bytes.first_chunk::<COPIED_BYTES>().zip(out.get_mut(start..)?.first_chunk_mut()) {
        Some((chunk, place)) if length <= COPIED_BYTES => *place = *chunk,
        _ => out.get_mut(start..start + length)?.copy_from_slice(&bytes[..length]),
    }
    Some(start + length)
}

/// Writes a text from a place on, and returns its end. `None` if it is malformed, or does not fit.
#[inline]
fn write_text(
    template: &[u8],
    terms: &[u32],
    dictionary: &Dictionary,
    out: &mut [u8],
    mut end: usize,
) -> Option<usize> {
    let mut bytes = template.iter().copied();
    let mut next = 0;
    let mut follows_term = false;
    while let Some(byte) = bytes.next() {
        let (position, case) = match byte {
            NEXT => (next, Case::Lower as u8),
            _ if (NEXT..OTHER).contains(&byte) => (next, byte - NEXT),
            OTHER..LITERAL => ((next + usize::from(bytes.next()?)).checked_sub(REACH)?, byte - OTHER),
            _ => {
                *out.get_mut(end)? = if byte == LITERAL { bytes.next()? } else { byte };
                end += 1;
                follows_term = false;
                continue;
            }
        };
        *out.get_mut(end)? = b' ';
        let start = end + usize::from(follows_term);
        end = write_term(*terms.get(position)?, dictionary, out, start)?;
        if case != Case::Lower as u8 {
            let capitals = Case::ALL[usize::from(case)].capitals(&out[start..end]);
            out[start..][..capitals].make_ascii_uppercase();
        }
        next = next.max(position + 1);
        follows_term = true;
    }
    Some(end)
}

/// The texts of some templates, each with its list of terms.
pub(crate) fn texts_of<'a>(
    templates: impl Iterator<Item = Option<&'a str>>,
    nulls: Option<NullBuffer>,
    lists: &IdLists,
    dictionary: &Dictionary,
) -> Result<StringArray> {
    let mut bytes = vec![0; 6 * lists.ids.len()];
    let mut offsets = Vec::with_capacity(lists.offsets.len());
    let mut end = 0;
    offsets.push(0);
    for (template, terms) in templates.zip(lists.iter()) {
        let template = template.unwrap_or_default().as_bytes();
        // Running out of room looks like a malformed template, until there is all the room that one could need.
        end = loop {
            match write_text(template, terms, dictionary, &mut bytes, end) {
                Some(end) => break end,
                None if bytes.len() - end > template.len() * (longest_of(terms, dictionary) + 1) => {
                    return Err(Error::Malformed("the template of a text"));
                }
                None => bytes.resize(bytes.len() + bytes.len() / 2 + template.len() + COPIED_BYTES, 0),
            }
        };
        let too_long = |_| Error::Limit("the texts of one batch of rows may take at most 2 GB".to_owned());
        offsets.push(i32::try_from(end).map_err(too_long)?);
    }
    bytes.truncate(end);
    Ok(StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)?)
}

fn longest_of(terms: &[u32], dictionary: &Dictionary) -> usize {
    terms.iter().map(|id| dictionary.get(*id).len()).max().unwrap_or(0)
}
