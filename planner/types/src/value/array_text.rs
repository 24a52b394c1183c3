//! The text form of one-dimensional arrays: `{a,"b c",NULL}`.

use std::borrow::Cow;

use crate::error::excerpt;
use crate::{Code, Error, Result};

/// The element at the start of some text and the length of its spelling, if it needs no trimming and has no escape.
fn plain_element(text: &str) -> Option<(&str, usize)> {
    let (element, length) = match text.strip_prefix('"') {
        Some(rest) => memchr::memchr2(b'"', b'\\', rest.as_bytes())
            .filter(|end| rest.as_bytes()[*end] == b'"')
            .map(|end| (&rest[..end], end + 2))?,
        None => {
            let is_plain = |byte: &u8| byte.is_ascii_digit() || matches!(byte, b'-' | b'.');
            Some(text.bytes().take_while(is_plain).count()).filter(|end| *end > 0).map(|end| (&text[..end], end))?
        }
    };
    matches!(text.as_bytes().get(length), None | Some(b',')).then_some((element, length))
}

pub(super) fn split(text: &str) -> Result<Vec<Option<Cow<'_, str>>>> {
    let malformed =
        || Code::InvalidTextRepresentation.error(format_args!("malformed array literal: \"{}\"", excerpt(text)));
    let body = text.trim_ascii().strip_prefix('{').and_then(|body| body.strip_suffix('}')).ok_or_else(malformed)?;
    let mut elements = Vec::new();
    let mut start = if body.trim_ascii().is_empty() { usize::MAX } else { 0 };
    while let Some(rest) = body.get(start..) {
        stardb_storage::interrupt::tick();
        let (element, length) = match plain_element(rest) {
            Some((element, length)) => (Some(element.into()), length),
            None => any_element(rest, malformed)?,
        };
        elements.push(element);
        start += length + 1;
    }
    Ok(elements)
}

/// The same for any element, which may be NULL.
fn any_element(text: &str, malformed: impl Fn() -> Error) -> Result<(Option<Cow<'_, str>>, usize)> {
    let mut characters = text.char_indices().chain([(text.len(), ',')]);
    // `literal` is the length up to the last quoted or escaped character, which trimming spares.
    let mut element = String::new();
    let mut literal = None;
    let mut quoted = false;
    while let Some((position, character)) = characters.next() {
        match character {
            '\\' => {
                element.push(characters.next().ok_or_else(&malformed)?.1);
                literal = Some(element.len());
            }
            '"' => {
                quoted = !quoted;
                literal = Some(element.len());
            }
            _ if quoted => element.push(character),
            '{' => return Err(Error::unsupported("an array of more than one dimension")),
            '}' => break,
            ',' => {
                element.truncate(element.trim_ascii_end().len().max(literal.unwrap_or(0)));
                return match literal {
                    None if element.is_empty() => break,
                    None if element.eq_ignore_ascii_case("null") => Ok((None, position)),
                    _ => Ok((Some(element.into()), position)),
                };
            }
            _ if character.is_ascii_whitespace() && element.is_empty() => {}
            _ => element.push(character),
        }
    }
    Err(malformed())
}

pub(super) fn join(elements: impl Iterator<Item = Option<String>>, out: &mut String) {
    let is_special = |character: char| character.is_ascii_whitespace() || "{},\"\\".contains(character);
    out.push('{');
    for (position, element) in elements.enumerate() {
        if position > 0 {
            out.push(',');
        }
        match element {
            None => out.push_str("NULL"),
            Some(text) if text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special) => {
                out.extend(["\"", &text.replace('\\', "\\\\").replace('"', "\\\""), "\""]);
            }
            Some(text) => out.push_str(&text),
        }
    }
    out.push('}');
}

/// The text form of a record: `(a,"b c",)`.
pub(super) fn join_record(fields: impl Iterator<Item = Option<String>>, out: &mut String) {
    let is_special = |character: char| character.is_ascii_whitespace() || "(),\"\\".contains(character);
    let field = |field: Option<String>| match field {
        Some(text) if text.is_empty() || text.contains(is_special) => {
            // Each level of nesting doubles the quotes.
            stardb_storage::interrupt::reserve(2 * text.len());
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\"\""))
        }
        other => other.unwrap_or_default(),
    };
    out.extend(["(", &fields.map(field).collect::<Vec<_>>().join(","), ")"]);
}
