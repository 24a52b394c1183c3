//! Cuts text into terms.
//!
//! A term is a longest run of letters, digits and marks, lower-cased and in NFC. Each Han
//! character is a term of its own.

use unicode_normalization::UnicodeNormalization;
use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};
use unicode_script::{Script, UnicodeScript};
use wide::u8x16;

use super::Dictionary;

/// Calls `visit` with each term in order, repeats included.
pub fn for_each_term(text: &str, mut visit: impl FnMut(&str)) {
    if !text.is_ascii() {
        for_each_unicode_term(text, visit);
    } else if text.bytes().fold(false, |upper, byte| upper | byte.is_ascii_uppercase()) {
        for_each_ascii_term(&text.to_ascii_lowercase(), &mut visit);
    } else {
        for_each_ascii_term(text, &mut visit);
    }
}

/// The distinct terms of a text, in order of first appearance.
pub fn distinct_terms(text: &str) -> Vec<String> {
    let mut seen = Dictionary::default();
    for_each_term(text, |term| _ = seen.intern(term));
    seen.iter().map(str::to_owned).collect()
}

/// A bit for each of the first 64 bytes that passes a test, which a zero byte must fail. The test
/// is applied to all of them with vector instructions.
#[inline]
pub fn byte_mask(bytes: &[u8], test: impl Fn(u8) -> bool) -> u64 {
    let mut padded;
    let block = match bytes.first_chunk::<64>() {
        Some(block) => block,
        None => {
            padded = [0; 64];
            padded[..bytes.len()].copy_from_slice(bytes);
            &padded
        }
    };
    let mut flags = [0; 64];
    flags.iter_mut().zip(block).for_each(|(flag, byte)| *flag = u8::MAX * u8::from(test(*byte)));
    flags
        .as_chunks()
        .0
        .iter()
        .rev()
        .fold(0, |mask, flags| mask << 16 | u64::from(u8x16::from_array(*flags).to_bitmask()))
}

/// Finds the ends of terms in a bit mask, because a branch on each byte would be mispredicted at
/// every word.
fn for_each_ascii_term(text: &str, visit: &mut impl FnMut(&str)) {
    let mut start = None;
    for block in (0..text.len()).step_by(64) {
        let in_term = byte_mask(&text.as_bytes()[block..], |byte| byte.is_ascii_lowercase() | byte.is_ascii_digit());
        let mut edges = in_term ^ (in_term << 1 | u64::from(start.is_some()));
        while edges != 0 {
            let at = block + edges.trailing_zeros() as usize;
            edges &= edges - 1;
            match start.take() {
                Some(start) => visit(&text[start..at]),
                None => start = Some(at),
            }
        }
    }
    if let Some(start) = start {
        visit(&text[start..]);
    }
}

fn for_each_unicode_term(text: &str, mut visit: impl FnMut(&str)) {
    use GeneralCategoryGroup::{Letter, Mark, Number};
    let mut finish = |run: &mut String| {
        if !run.is_empty() {
            visit(&run.to_lowercase().nfc().collect::<String>());
            run.clear();
        }
    };
    let mut run = String::new();
    for character in text.nfc() {
        if !matches!(character.general_category_group(), Letter | Mark | Number) {
            finish(&mut run);
        } else if character.script() == Script::Han {
            finish(&mut run);
            run.push(character);
            finish(&mut run);
        } else {
            run.push(character);
        }
    }
    finish(&mut run);
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn cuts_folds_and_normalises() {
        for (text, terms) in [
            ("Loud Music/Party", "loud music party"),
            ("#iPhone's iphone", "iphone s"),
            ("Cafe\u{301} CAFÉ", "café"),
            ("去北京ok", "去 北 京 ok"),
            ("नमस्ते, 42_km", "नमस्ते 42 km"),
            (" ...", ""),
        ] {
            assert_eq!(distinct_terms(text).join(" "), terms);
        }
    }

    #[test]
    fn the_ascii_path_agrees_with_the_general_one() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..3000 {
            let text: String = (0..random.random_range(0..200))
                .map(|_| match random.random_bool(0.7) {
                    true => random.random_range('a'..='z'),
                    false => random.random_range('\0'..='\x7f'),
                })
                .collect();
            let mut fast = Vec::new();
            let mut naive = Vec::new();
            for_each_term(&text, |term| fast.push(term.to_owned()));
            for_each_unicode_term(&text, |term| naive.push(term.to_owned()));
            assert_eq!(fast, naive, "{text:?}");
        }
    }
}
