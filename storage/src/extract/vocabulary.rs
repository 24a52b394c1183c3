//! Numbers the terms of texts by a fixed list.

use foldhash::HashMap;

use crate::text::for_each_term;

/// The mark of a key that is a term's number already. No short term has it, since UTF-8 has no byte 0xFF.
const NUMBERED: u64 = 0xFF << 56;

#[derive(Debug)]
pub(super) struct Vocabulary {
    /// Terms of up to eight bytes, which are compared without a second cache miss.
    short: HashMap<u64, u32>,
    long: HashMap<Box<str>, u32>,
}

fn packed(term: &str) -> Option<u64> {
    (term.len() <= 8).then(|| term.bytes().fold(0, |key, byte| key << 8 | u64::from(byte)))
}

impl Vocabulary {
    pub fn new(terms: &[String]) -> Self {
        let numbered = || terms.iter().map(String::as_str).zip(0..);
        Self {
            short: numbered().filter_map(|(term, number)| Some((packed(term)?, number))).collect(),
            long: numbered()
                .filter(|(term, _)| packed(term).is_none())
                .map(|(term, number)| (term.into(), number))
                .collect(),
        }
    }

    /// Adds a key for each term of a text that may be known.
    pub fn append_keys(&self, text: &str, keys: &mut Vec<u64>) {
        let long = |term: &str| Some(NUMBERED | u64::from(*self.long.get(term)?));
        for_each_term(text, |term| keys.extend(packed(term).or_else(|| long(term))));
    }

    #[inline]
    pub fn number(&self, key: u64) -> Option<u32> {
        if key >= NUMBERED { Some(key as u32) } else { self.short.get(&key).copied() }
    }
}
