//! json and jsonb, both kept as text: json as it was given, jsonb in PostgreSQL's normal form.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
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

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// The members of an object in their order, repeats included.
struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(Cow<'a, str>, Json<'a>)>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(8);
        while let Some((Name(name), value)) = map.next_entry::<Name, &RawValue>()? {
            interrupt::tick();
            members.push((name, Json(value.get())));
        }
        Ok(members)
    }
}

struct Elements;

impl<'a> Visitor<'a> for Elements {
    type Value = Vec<Json<'a>>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut sequence: A) -> Result<Self::Value, A::Error> {
        let mut elements = Vec::new();
        while let Some(element) = sequence.next_element::<&RawValue>()? {
            interrupt::tick();
            elements.push(Json(element.get()));
        }
        Ok(elements)
    }
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        Ok(Self(serde_json::from_str::<&RawValue>(text).map_err(invalid)?.get()))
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

    pub fn members(self) -> Option<Vec<(Cow<'a, str>, Self)>> {
        serde_json::Deserializer::from_str(self.0).deserialize_map(Members).ok()
    }

    pub fn elements(self) -> Option<Vec<Self>> {
        serde_json::Deserializer::from_str(self.0).deserialize_seq(Elements).ok()
    }

    pub fn member(self, name: &str) -> Option<Self> {
        self.members()?.into_iter().rfind(|(found, _)| found == name).map(|(_, value)| value)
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
            "string" if !self.0.contains('\\') => Ok(Some(self.0[1..self.0.len() - 1].into())),
            "string" => {
                let text: String = serde_json::from_str(self.0).map_err(invalid)?;
                Value::utf8(text.as_bytes())?;
                Ok(Some(text.into()))
            }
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
                let mut members =
                    serde_json::Deserializer::from_str(self.0).deserialize_map(Members).map_err(invalid)?;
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
                for (position, element) in self.elements().into_iter().flatten().enumerate() {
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
