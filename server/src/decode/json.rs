//! Rows that are JSON objects or GeoJSON features.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use anyhow::{Result, bail};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::blocks::Block;
use super::names::{GEOMETRY, INNER, NameKind, snake_case};
use super::source::{Cell, NOT_UTF8, Row, Visit};
use crate::options::Choices;

/// How deep in a row's objects its time and its place are looked for.
const MAX_DEPTH: usize = 4;

/// Ends each item of a document in a block. No JSON has this byte.
pub const ITEM_END: u8 = 0;

/// An object's keys, and its values as they are written.
pub type Members<'a> = Vec<(Cow<'a, str>, &'a str)>;

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct ObjectVisitor;

impl<'de> Visitor<'de> for ObjectVisitor {
    type Value = Members<'de>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(16);
        while let Some((Text(key), value)) = map.next_entry::<Text, &RawValue>()? {
            members.push((key, value.get()));
        }
        Ok(members)
    }
}

pub fn members(object: &str) -> serde_json::Result<Members<'_>> {
    let mut input = serde_json::Deserializer::from_str(object);
    let members = input.deserialize_map(ObjectVisitor)?;
    input.end().map(|()| members)
}

/// Appends some JSON as one line. A line break in it can only be space between its values.
pub fn push_line(json: &str, lines: &mut Vec<u8>) {
    let start = lines.len();
    lines.extend_from_slice(json.as_bytes());
    memchr::memchr_iter(b'\n', json.as_bytes()).for_each(|position| lines[start + position] = b' ');
    lines.push(b'\n');
}

fn has_type(members: &Members, name: &str) -> bool {
    members.iter().any(|(key, value)| key == "type" && value.trim_matches('"') == name)
}

/// Whether the first line of a sample is an object that holds one row, and more lines follow.
pub fn starts_with_rows(sample: &[u8]) -> bool {
    let line = String::from_utf8_lossy(sample.split(|byte| *byte == b'\n').next().unwrap_or_default());
    sample.trim_ascii().len() > line.trim().len()
        && members(&line).is_ok_and(|members| !has_type(&members, "FeatureCollection"))
}

/// The SRID that a collection or a feature says it is in.
pub fn crs_of(object: &Members) -> Result<Option<i32>> {
    let crs = object.iter().find(|(key, value)| key == "crs" && *value != "null");
    crs.map(|(_, crs)| Ok(stardb_types::value::geometry::srid_of_crs(&serde_json::from_str(crs)?)?)).transpose()
}

/// A feature's properties, id and shape, or any other object as it is.
fn flattened(object: Members) -> serde_json::Result<Members> {
    if !has_type(&object, "Feature") {
        return Ok(object);
    }
    let member =
        |name: &str| object.iter().find(|(key, value)| key == name && *value != "null").map(|(_, value)| *value);
    let mut row = member("properties").map_or(Ok(Vec::new()), members)?;
    let id = if row.iter().any(|(key, _)| key == "id") { "feature_id" } else { "id" };
    row.extend(member("id").map(|value| (id.into(), value)));
    row.extend(member("geometry").map(|value| (GEOMETRY.into(), value)));
    Ok(row)
}

struct Rows<'a> {
    names: Vec<String>,
    /// Whether a row's columns are its own keys, and not those of all rows so far.
    is_single: bool,
    positions: HashMap<String, usize>,
    /// For the keys inside objects, whether they are looked at.
    wanted: HashMap<String, bool>,
    visit: Visit<'a>,
}

impl Rows<'_> {
    /// The position of a key's column. Most objects have their keys in the same order, so `expected` is tried first.
    fn position(&mut self, key: &str, expected: usize) -> usize {
        if self.names.get(expected).is_some_and(|name| name == key) {
            return expected;
        }
        self.positions.get(key).copied().unwrap_or_else(|| {
            self.positions.insert(key.to_owned(), self.names.len());
            self.names.push(key.to_owned());
            self.names.len() - 1
        })
    }

    /// Adds the members of an object inside a row that may be its time or its place.
    fn add_inner<'a>(&mut self, path: &str, object: &'a str, depth: usize, row: &mut Members<'a>) {
        let members = members(object).unwrap_or_default();
        let has = |name: &str| members.iter().any(|(key, _)| key == name);
        if has("type") && has("coordinates") {
            row.extend((depth > 1).then(|| (path.to_owned().into(), object)));
            return;
        }
        for (key, value) in members {
            let path = || format!("{path}{INNER}{key}");
            if value.starts_with('{') && depth < MAX_DEPTH {
                self.add_inner(&path(), value, depth + 1, row);
            } else if self.is_wanted(&key) {
                row.push((path().into(), value));
            }
        }
    }

    fn is_wanted(&mut self, key: &str) -> bool {
        self.wanted.get(key).copied().unwrap_or_else(|| {
            let NameKind { is_time, is_coordinate, is_place } = NameKind::of(&snake_case(key));
            *self.wanted.entry(key.to_owned()).or_insert(is_time || is_coordinate || is_place)
        })
    }

    fn take(&mut self, number: u64, text: &str) -> Result<()> {
        let object = members(text);
        if let Some(feature) = object.as_ref().ok().filter(|object| has_type(object, "Feature"))
            && let Some(srid) = crs_of(feature)?.filter(|srid| *srid != stardb_storage::space::WGS84)
        {
            bail!("a feature has its own crs, EPSG:{srid}. Convert the file, as with `ogr2ogr -t_srs EPSG:4326`");
        }
        let (mut members, mut row_error) = match object.and_then(flattened) {
            Ok(members) => (members, None),
            Err(error) => (Vec::new(), Some(format!("it is not a JSON object: {error}"))),
        };
        for position in 0..members.len() {
            if let (key, object) = &members[position]
                && object.starts_with('{')
                && key != GEOMETRY
            {
                self.add_inner(&format!("{INNER}{key}"), object, 1, &mut members);
            }
        }
        if self.is_single && !members.iter().map(|(key, _)| key).eq(&self.names) {
            self.names = members.iter().map(|(key, _)| key.to_string()).collect();
        }
        let mut cells = vec![Cell::Missing; self.names.len()];
        let mut expected = 0;
        for (key, value) in &members {
            let position = self.position(key, expected);
            expected = position + 1;
            cells.resize(self.names.len(), Cell::Missing);
            cells[position] = match value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
                None if *value == "null" => Cell::Missing,
                None => Cell::Json(value),
                Some(plain) if !plain.contains('\\') => Cell::Text(plain.into()),
                Some(_) => serde_json::from_str(value).map(Cell::Text).unwrap_or_else(|error| {
                    row_error = Some(format!("its member {key:?} is not text: {error}"));
                    Cell::Json(value)
                }),
            };
        }
        if members.is_empty() && row_error.is_some() {
            cells.push(Cell::Plain(text));
        }
        (self.visit)(&Row { number, names: &self.names, cells: &cells, error: row_error })
    }
}

/// Reads the objects of a block, each of which `end` follows. The columns start with those that are `known`.
pub fn read(block: &Block, end: u8, known: &[String], choices: &Choices, visit: Visit) -> Result<()> {
    read_rows(block, end, Some(known), choices, visit)
}

/// As [`read`], but each row has just its own keys as columns.
pub fn read_singly(block: &Block, end: u8, choices: &Choices, visit: Visit) -> Result<()> {
    read_rows(block, end, None, choices, visit)
}

fn read_rows(block: &Block, end: u8, known: Option<&[String]>, choices: &Choices, visit: Visit) -> Result<()> {
    let given = choices.time.iter().chain(&choices.lon).chain(&choices.lat).chain(&choices.shape);
    let wanted = given.filter_map(|path| Some((path.rsplit_once(INNER)?.1.to_owned(), true))).collect();
    let names = known.unwrap_or_default().to_vec();
    let positions = names.iter().cloned().zip(0..).collect();
    let mut rows = Rows { names, is_single: known.is_none(), positions, wanted, visit };
    let mut start = 0;
    for (number, end) in (block.before + 1..).zip(memchr::memchr_iter(end, &block.text).chain([block.text.len()])) {
        let Ok(line) = str::from_utf8(&block.text[start..end]) else { bail!("line {number} {NOT_UTF8}") };
        start = end + 1;
        if !line.trim().is_empty() {
            rows.take(number, line)?;
        }
    }
    Ok(())
}
