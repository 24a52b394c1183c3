//! LIKE and SIMILAR TO.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::compute::{ilike, like, not};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::interrupt;
use stardb_types::{Code, Result, bail};

/// Arrow compiles a longer pattern to much memory.
const MAX_COMPILED_BYTES: usize = 500;

/// Matches a column with a constant pattern.
pub(super) fn match_column(columns: &[ColumnarValue], ignores_case: bool, is_wanted: bool) -> Result<Option<ArrayRef>> {
    let [texts, ColumnarValue::Scalar(ScalarValue::Utf8(Some(pattern)))] = columns else { return Ok(None) };
    // Arrow takes a last backslash, which is an error.
    if pattern.len() > MAX_COMPILED_BYTES || pattern.ends_with('\\') {
        return Ok(None);
    }
    let ColumnarValue::Array(texts) = texts else { return Ok(None) };
    let matches = if ignores_case { ilike } else { like }(texts, &StringArray::new_scalar(pattern))?;
    Ok(Some(Arc::new(if is_wanted { matches } else { not(&matches)? })))
}

/// The longest run of ASCII letters and digits, in lower case, that some term of every text LIKE a pattern has in it.
pub fn term_fragment(pattern: &str) -> Option<String> {
    let fragments = pattern.split_inclusive(|character: char| !character.is_ascii_alphanumeric()).map(|run| {
        let fragment = run.trim_end_matches(|character: char| !character.is_ascii_alphanumeric());
        let is_closed = run[fragment.len()..].chars().all(|next| next.is_ascii() && !matches!(next, '%' | '_' | '\\'));
        // A mark may follow, and make another letter of the last one.
        if is_closed { fragment } else { &fragment[..fragment.len().saturating_sub(1)] }
    });
    fragments.max_by_key(|fragment| fragment.len()).filter(|longest| longest.len() >= 2).map(str::to_ascii_lowercase)
}

fn escape_character(escape: &str) -> Result<Option<char>> {
    if escape.chars().count() > 1 {
        return Err(Code::InvalidEscapeSequence
            .error("invalid escape string")
            .hint("Escape string must be empty or one character."));
    }
    Ok(escape.chars().next())
}

/// A LIKE pattern with some escape character as one with the backslash.
pub(super) fn with_backslashes(pattern: &str, escape: &str) -> Result<String> {
    let escape = escape_character(escape)?;
    let mut out = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            _ if Some(character) == escape => out.extend(['\\'].into_iter().chain(characters.next())),
            '\\' => out += r"\\",
            _ => out.push(character),
        }
    }
    Ok(out)
}

/// Whether a text is LIKE a pattern. After a mismatch only the last `%` need take another character.
pub(super) fn is_like(text: &str, pattern: &str) -> Result<bool> {
    let (mut text, mut pattern) = (text.chars(), pattern.chars());
    let mut retry = None;
    loop {
        interrupt::tick();
        let is_match = match pattern.next() {
            Some('%') => {
                retry = Some((text.clone(), pattern.clone()));
                continue;
            }
            wanted if text.as_str().is_empty() => return Ok(wanted.is_none()),
            Some('_') => text.next().is_some(),
            Some('\\') if pattern.as_str().is_empty() => {
                bail!(InvalidEscapeSequence, "LIKE pattern must not end with escape character")
            }
            Some('\\') => text.next() == pattern.next(),
            wanted => text.next() == wanted,
        };
        match &mut retry {
            _ if is_match => {}
            None => return Ok(false),
            Some((start, rest)) => {
                start.next();
                (text, pattern) = (start.clone(), rest.clone());
            }
        }
    }
}

/// A SIMILAR TO pattern as a regular expression. What is between two escaped double quotes is its one group.
pub(super) fn of_similar(pattern: &str, escape: &str) -> Result<String> {
    let escape = escape_character(escape)?;
    let mut out = "^(?:".to_owned();
    let mut separators = [")(", ")(?:"].into_iter();
    let mut is_in_bracket = false;
    let has_group = escape.is_some_and(|escape| pattern.contains(&format!("{escape}\"")));
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        let is_before_group = has_group && separators.len() == 2;
        match character {
            _ if Some(character) == escape => match characters.next() {
                Some('"') if !is_in_bracket => {
                    let too_many =
                        "SQL regular expression may not contain more than two escape-double-quote separators";
                    out += separators.next().ok_or_else(|| Code::InvalidEscapeSequence.error(too_many))?;
                }
                next => out.extend(next.into_iter().flat_map(|next| ['\\', next])),
            },
            '\\' => out += r"\\",
            '[' if is_in_bracket
                && let Some((class, rest)) =
                    characters.as_str().strip_prefix(':').and_then(|rest| rest.split_once(":]")) =>
            {
                out.extend(["[:", class, ":]"]);
                characters = rest.chars();
            }
            '[' | ']' => {
                is_in_bracket = character == '[' || is_in_bracket && (out.ends_with('[') || out.ends_with("[^"));
                out.push(character);
            }
            _ if is_in_bracket => out.push(character),
            // Before the group, as little as possible is passed over.
            '%' if is_before_group => out += ".*?",
            '*' | '+' | '?' | '}' if is_before_group => out.extend([character, '?']),
            '%' => out += ".*",
            '_' => out.push('.'),
            '(' => out += "(?:",
            '.' | '^' | '$' => out.extend(['\\', character]),
            _ => out.push(character),
        }
    }
    Ok(out + ")$")
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn one_value_is_like_a_pattern_where_a_column_of_it_is() {
        let mut random = StdRng::seed_from_u64(19);
        let mut made_of = |parts: &[&str]| -> String {
            (0..random.random_range(0..6)).map(|_| *parts.choose(&mut random).unwrap()).collect()
        };
        let texts = Vec::from_iter((0..60).map(|_| made_of(&["a", "b", "é", "%", "_", "\n", r"\"])));
        for _ in 0..300 {
            let pattern = made_of(&["a", "b", "é", "%", "%", "_", r"\%", r"\_", r"\\", r"\a"]);
            let column = StringArray::from(texts.clone());
            let expected = arrow::compute::like(&column, &StringArray::new_scalar(&pattern)).unwrap();
            for (text, expected) in texts.iter().zip(expected.values()) {
                assert_eq!(is_like(text, &pattern).unwrap(), expected, "{text:?} LIKE {pattern:?}");
            }
        }
    }
}
