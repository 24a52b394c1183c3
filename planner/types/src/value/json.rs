//! json and jsonb, both kept as text: json as it was given, jsonb in PostgreSQL's normal form.

use std::borrow::Cow;

use serde_json::value::RawValue;
use stardb_storage::space::Shape;
use stardb_storage::{Type, interrupt};

use super::{Locale, Value, cast, datetime, geometry, numeric};
use crate::{Code, Error, Result, bail};

const MAX_DEPTH: usize = 128;

/// A valid JSON text, which is taken apart one level at a time.
#[derive(Debug, Clone, Copy)]
pub struct Json<'a>(&'a str);

fn invalid(error: serde_json::Error) -> Error {
    Code::InvalidTextRepresentation.error("invalid input syntax for type json").detail(error)
}

pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The length of the value at the start of some valid JSON. Finding it takes far less than checking it again.
#[inline]
fn value_length(text: &[u8]) -> usize {
    let mut depth = 0_usize;
    let mut length = 0;
    while let Some(byte) = text.get(length) {
        match byte {
            b'"' => loop {
                let rest = text.get(length + 1..).unwrap_or_default();
                length += 1 + memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
                match text.get(length) {
                    Some(b'\\') => length += 1,
                    _ => break,
                }
            },
            b'[' | b'{' => depth += 1,
            b']' | b'}' | b',' | b':' | ..=b' ' if depth == 0 => break,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        length += 1;
    }
    length.min(text.len())
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        Ok(Self(serde_json::from_str::<&RawValue>(text).map_err(invalid)?.get()))
    }

    /// The text of a json or a jsonb value, which has been checked.
    pub fn of_value(text: &'a str) -> Self {
        Self(text.trim_ascii())
    }

    pub fn source(self) -> &'a str {
        self.0
    }

    pub fn kind(self) -> &'static str {
        match self.0.bytes().next() {
            Some(b'{') => "object",
            Some(b'[') => "array",
            Some(b'"') => "string",
            Some(b't' | b'f') => "boolean",
            Some(b'n') => "null",
            _ => "number",
        }
    }

    /// The elements of an array, or each name of an object and then its value.
    fn parts(self) -> impl Iterator<Item = Self> {
        let mut rest = self.0.get(1..).unwrap_or_default();
        std::iter::from_fn(move || {
            interrupt::tick();
            rest = &rest[rest.bytes().take_while(|byte| matches!(byte, b',' | b':' | ..=b' ')).count()..];
            let part;
            (part, rest) = rest.split_at_checked(value_length(rest.as_bytes()))?;
            (!part.is_empty()).then_some(Self(part))
        })
    }

    /// The members of an object in their order, repeats included.
    fn pairs(self) -> impl Iterator<Item = Result<(Cow<'a, str>, Self)>> {
        let mut parts = self.parts();
        std::iter::from_fn(move || {
            let (name, value) = parts.next().zip(parts.next())?;
            Some(name.text().map(|name| (name, value)))
        })
    }

    /// The text of a string.
    #[inline]
    fn text(self) -> Result<Cow<'a, str>> {
        match self.0.get(1..self.0.len() - 1) {
            Some(plain) if !plain.bytes().any(|byte| byte == b'\\') => Ok(plain.into()),
            _ => serde_json::from_str::<String>(self.0).map(Cow::Owned).map_err(invalid),
        }
    }

    pub fn members(self) -> Option<Vec<(Cow<'a, str>, Self)>> {
        self.0.starts_with('{').then(|| self.pairs().collect::<Result<_>>().ok())?
    }

    pub fn elements(self) -> Option<Vec<Self>> {
        self.0.starts_with('[').then(|| self.parts().collect())
    }

    pub fn member(self, name: &str) -> Option<Self> {
        let pairs = self.0.starts_with('{').then(|| self.pairs())?;
        pairs.flatten().filter(|(found, _)| found == name).last().map(|(_, value)| value)
    }

    /// An element, counted from the end if the index is negative.
    pub fn element(self, index: i64) -> Option<Self> {
        let elements = self.elements()?;
        let index = if index < 0 { index + elements.len() as i64 } else { index };
        elements.get(usize::try_from(index).ok()?).copied()
    }

    /// The value as SQL text: a string without its quotes, and nothing for null.
    pub fn unquoted(self) -> Result<Option<Cow<'a, str>>> {
        match self.kind() {
            "null" => Ok(None),
            "string" => match self.text()? {
                Cow::Owned(text) => Value::utf8(text.as_bytes()).map(drop).map(|()| Some(text.into())),
                plain => Ok(Some(plain)),
            },
            _ => Ok(Some(self.0.into())),
        }
    }

    /// Whether a number is written as jsonb prints it.
    fn is_plain_number(self) -> bool {
        let is_signed_zero = self.0.starts_with('-') && !self.0.bytes().any(|byte| matches!(byte, b'1'..=b'9'));
        self.0.len() <= 32 && !is_signed_zero && !self.0.bytes().any(|byte| matches!(byte, b'e' | b'E'))
    }

    fn write_normalised(self, depth: usize, out: &mut String) -> Result<()> {
        interrupt::tick();
        if depth > MAX_DEPTH {
            bail!(ProgramLimitExceeded, "a jsonb value nests deeper than {MAX_DEPTH}");
        }
        let separator = |position: usize| if position == 0 { "" } else { ", " };
        match self.kind() {
            "object" => {
                let mut members = Vec::with_capacity(8);
                self.pairs().try_for_each(|pair| pair.map(|pair| members.push(pair)))?;
                members.reverse();
                members.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
                members.dedup_by(|(a, _), (b, _)| a == b);
                out.push('{');
                for (position, (name, value)) in members.into_iter().enumerate() {
                    match name {
                        // A name is borrowed only if it has no escape.
                        Cow::Borrowed(name) => out.extend([separator(position), "\"", name, "\": "]),
                        Cow::Owned(name) => out.extend([separator(position), &quote(&name), ": "]),
                    }
                    value.write_normalised(depth + 1, out)?;
                }
                out.push('}');
            }
            "array" => {
                out.push('[');
                for (position, element) in self.parts().enumerate() {
                    out.push_str(separator(position));
                    element.write_normalised(depth + 1, out)?;
                }
                out.push(']');
            }
            "string" if self.0.contains('\\') => out.push_str(&quote(&self.unquoted()?.unwrap_or_default())),
            "number" if !self.is_plain_number() => out.push_str(&numeric::parse(self.0)?.to_plain_string()),
            _ => out.push_str(self.0),
        }
        Ok(())
    }
}

/// A JSON text as jsonb prints it.
pub fn normalised(text: &str) -> Result<String> {
    let mut out = String::with_capacity(text.len());
    Json::parse(text)?.write_normalised(0, &mut out).map(|()| out)
}

impl Value<'_> {
    /// The value as JSON, as `to_json` has it. Without a locale, instants are RFC 3339 in UTC, and a shape
    /// in longitude and latitude has no `crs`.
    pub fn to_json(&self, data_type: &Type, locale: Option<&Locale>) -> Result<String> {
        interrupt::tick();
        let text = || self.to_text(data_type, &locale.copied().unwrap_or_default());
        Ok(match (self, data_type, locale) {
            (Self::Null, ..) => "null".to_owned(),
            (Self::Bool(value), ..) => value.to_string(),
            (Self::Float(value), ..) if !value.is_finite() => quote(&text()),
            (_, Type::Json | Type::Jsonb, _) => text(),
            _ if data_type.is_number() => text(),
            (Self::Int(time), Type::Timestamptz, None) => quote(&datetime::rfc3339(*time)),
            (Self::Int(time), Type::Timestamptz, Some(locale))
                if locale.zone.offset_at(*time) % 3600 == 0 && datetime::is_finite(*time) =>
            {
                let text = text().replacen(' ', "T", 1);
                quote(&text.strip_suffix(" BC").map_or(format!("{text}:00"), |time| format!("{time}:00 BC")))
            }
            (_, Type::Timestamp | Type::Timestamptz, _) => quote(&text().replacen(' ', "T", 1)),
            (Self::Bytes(bytes), Type::Geometry(..), _) | (Self::Bytes(bytes), Type::Geography(_), None) => {
                geometry::to_geojson(
                    &Shape::decode(bytes)?,
                    None,
                    if locale.is_some() { 0 } else { stardb_storage::space::WGS84 },
                )
            }
            (Self::Array(values), Type::Record(fields), _) => {
                let members = values
                    .iter()
                    .zip(fields.iter())
                    .map(|(value, (name, field))| Ok(format!("{}:{}", quote(name), value.to_json(field, locale)?)));
                format!("{{{}}}", members.collect::<Result<Vec<_>>>()?.join(","))
            }
            (Self::Array(elements), ..) => {
                let elements = elements.iter().map(|element| element.to_json(cast::element_type(data_type), locale));
                format!("[{}]", elements.collect::<Result<Vec<_>>>()?.join(","))
            }
            _ => quote(&text()),
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use serde_json::Value as Tree;

    use super::*;

    fn random_tree(random: &mut StdRng, depth: usize) -> Tree {
        let text = |random: &mut StdRng| {
            String::from_iter(
                (0..random.random_range(0..4))
                    .map(|_| *['"', '\\', ']', '{', ',', ' ', 'é', '\n'].choose(random).unwrap()),
            )
        };
        match random.random_range(0..if depth == 0 { 3 } else { 6 }) {
            0 => random.random_range(-99..99).into(),
            1 => [Tree::Null, true.into()].choose(random).unwrap().clone(),
            2 => text(random).into(),
            3 => (0..random.random_range(0..4)).map(|_| random_tree(random, depth - 1)).collect(),
            _ => (0..random.random_range(0..4)).map(|_| (text(random), random_tree(random, depth - 1))).collect(),
        }
    }

    fn tree_of(json: Json) -> Tree {
        match (json.members(), json.elements()) {
            (Some(members), _) => members.into_iter().map(|(name, value)| (name, tree_of(value))).collect(),
            (_, Some(elements)) => elements.into_iter().map(tree_of).collect(),
            _ => serde_json::from_str(json.source()).unwrap(),
        }
    }

    #[test]
    fn a_document_has_the_parts_that_a_parser_finds() {
        let mut random = StdRng::seed_from_u64(21);
        for _ in 0..3000 {
            let tree = random_tree(&mut random, 3);
            for text in [format!("{tree}"), format!(" {tree:#}\n")] {
                assert_eq!(tree_of(Json::of_value(&text)), tree, "{text}");
            }
        }
    }
}
