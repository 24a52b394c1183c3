//! What a text has besides its terms, so that a word is not kept twice.
//!
//! A template is the text with a control character in place of each word that is one of the row's terms, in small
//! letters, in capitals, or with a capital first. A single space between two such words is left out.

use arrow::array::{Array, StringArray};
use arrow::buffer::OffsetBuffer;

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

fn write_text(template: &[u8], terms: &[u32], dictionary: &Dictionary, out: &mut Vec<u8>) -> Option<()> {
    let mut bytes = template.iter().copied();
    let mut next = 0;
    let mut follows_term = false;
    while let Some(byte) = bytes.next() {
        let (position, case) = match byte {
            NEXT..OTHER => (next, byte - NEXT),
            OTHER..LITERAL => ((next + usize::from(bytes.next()?)).checked_sub(REACH)?, byte - OTHER),
            _ => {
                out.push(if byte == LITERAL { bytes.next()? } else { byte });
                follows_term = false;
                continue;
            }
        };
        if follows_term {
            out.push(b' ');
        }
        let start = out.len();
        dictionary.append(*terms.get(position)?, out);
        if case != Case::Lower as u8 {
            let capitals = Case::ALL[usize::from(case)].capitals(&out[start..]);
            out[start..][..capitals].make_ascii_uppercase();
        }
        next = next.max(position + 1);
        follows_term = true;
    }
    Some(())
}

/// The texts of some templates, each with its list of terms.
pub(crate) fn texts_of(templates: &StringArray, lists: &IdLists, dictionary: &Dictionary) -> Result<StringArray> {
    let mut bytes = Vec::with_capacity(templates.value_data().len() + 8 * lists.ids.len());
    let mut offsets = Vec::with_capacity(templates.len() + 1);
    offsets.push(0);
    for (template, terms) in templates.iter().zip(lists.iter()) {
        write_text(template.unwrap_or_default().as_bytes(), terms, dictionary, &mut bytes)
            .ok_or(Error::Malformed("the template of a text"))?;
        let too_long = |_| Error::Limit("the texts of one batch of rows may take at most 2 GB".to_owned());
        offsets.push(i32::try_from(bytes.len()).map_err(too_long)?);
    }
    Ok(StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), templates.nulls().cloned())?)
}
