//! The text form of one-dimensional arrays: `{a,"b c",NULL}`.

use crate::error::excerpt;
use crate::{Code, Error, Result};

pub(super) fn split(text: &str) -> Result<Vec<Option<String>>> {
    let malformed =
        || Code::InvalidTextRepresentation.error(format_args!("malformed array literal: \"{}\"", excerpt(text)));
    let body = text.trim_ascii().strip_prefix('{').and_then(|body| body.strip_suffix('}')).ok_or_else(malformed)?;
    let mut elements = Vec::new();
    if body.trim_ascii().is_empty() {
        return Ok(elements);
    }
    let mut characters = body.chars().chain([',']);
    // `literal` is the length up to the last quoted or escaped character, which trimming spares.
    let mut element = String::new();
    let mut literal = None;
    let mut quoted = false;
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                element.push(characters.next().ok_or_else(malformed)?);
                literal = Some(element.len());
            }
            '"' => {
                quoted = !quoted;
                literal = Some(element.len());
            }
            _ if quoted => element.push(character),
            '{' => return Err(Error::unsupported("an array of more than one dimension")),
            '}' => return Err(malformed()),
            ',' => {
                stardb_storage::interrupt::tick();
                element.truncate(element.trim_ascii_end().len().max(literal.unwrap_or(0)));
                let element = std::mem::take(&mut element);
                elements.push(match literal.take() {
                    None if element.is_empty() => return Err(malformed()),
                    None if element.eq_ignore_ascii_case("null") => None,
                    _ => Some(element),
                });
            }
            _ if character.is_ascii_whitespace() && element.is_empty() => {}
            _ => element.push(character),
        }
    }
    if literal.is_some() { Err(malformed()) } else { Ok(elements) }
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
