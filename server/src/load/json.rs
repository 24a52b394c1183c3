//! JSON Lines, GeoJSON and arrays of objects, read an object at a time.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::io::BufRead;

use anyhow::{Context, Result, bail};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::blocks::{BLOCK_BYTES, Block, Emit};
use super::source::{Cell, NOT_UTF8, Row, Visit};

/// The column that a feature's shape is given as.
pub(super) const GEOMETRY: &str = "(geometry)";

/// Ends each item of a document in a block. No JSON has this byte.
pub(super) const ITEM_END: u8 = 0;

/// An object's keys, and its values as they are written.
type Members<'a> = Vec<(Cow<'a, str>, &'a str)>;
type Take<'a> = &'a mut dyn FnMut(&str) -> Result<(), ()>;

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

fn members(object: &str) -> serde_json::Result<Members<'_>> {
    let mut input = serde_json::Deserializer::from_str(object);
    let members = input.deserialize_map(ObjectVisitor)?;
    input.end().map(|()| members)
}

/// Gives a callback the items of an array, or of an object's member `features`.
struct Walk<'a>(Take<'a>);

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    /// The other members as an object, and whether items have been taken.
    type Value = (String, bool);

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = (String, bool);

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        while let Some(item) = items.next_element::<Box<RawValue>>()? {
            self.0(item.get()).map_err(|()| de::Error::custom("stopped"))?;
        }
        Ok(("{}".to_owned(), true))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        let mut is_collection = false;
        while let Some(key) = map.next_key::<serde_json::Value>()? {
            if key == "features" && !is_collection {
                is_collection = map.next_value_seed(Walk(self.0))?.1;
            } else {
                members.push(format!("{key}:{}", map.next_value::<Box<RawValue>>()?));
            }
        }
        Ok((format!("{{{}}}", members.join(",")), is_collection))
    }
}

fn has_type(members: &Members, name: &str) -> bool {
    members.iter().any(|(key, value)| key == "type" && value.trim_matches('"') == name)
}

/// Whether the first line of a sample is an object that holds one row.
pub(super) fn starts_with_a_row(sample: &[u8]) -> bool {
    let line = String::from_utf8_lossy(sample.split(|byte| *byte == b'\n').next().unwrap_or_default());
    members(&line).is_ok_and(|members| !has_type(&members, "FeatureCollection"))
}

/// Refuses a feature or a collection that says it is not in longitude and latitude on WGS 84.
fn check_crs(object: &Members) -> Result<()> {
    let Some((_, crs)) = object.iter().find(|(key, value)| key == "crs" && *value != "null") else {
        return Ok(());
    };
    match stardb_types::value::geometry::srid_of_crs(&serde_json::from_str(crs)?)? {
        stardb_storage::space::WGS84 => Ok(()),
        srid => bail!("the file's crs is EPSG:{srid}: convert it first, as with `ogr2ogr -t_srs EPSG:4326`"),
    }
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
    positions: HashMap<String, usize>,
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

    fn take(&mut self, number: u64, text: &str) -> Result<()> {
        let object = members(text);
        object.iter().filter(|object| has_type(object, "Feature")).try_for_each(check_crs)?;
        let (members, mut row_error) = match object.and_then(flattened) {
            Ok(members) => (members, None),
            Err(error) => (Vec::new(), Some(format!("it is not a JSON object: {error}"))),
        };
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
pub(super) fn read(block: &Block, end: u8, known: &[String], visit: Visit) -> Result<()> {
    let mut rows = Rows { names: known.to_vec(), positions: known.iter().cloned().zip(0..).collect(), visit };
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

/// Cuts a document into blocks of its items, and calls `on_item` after each.
pub(super) fn cut_document(mut text: impl BufRead, on_item: impl Fn(), emit: Emit) -> Result<()> {
    let mut block = Block::default();
    let mut count = 0;
    let mut add = |item: &str| {
        on_item();
        count += 1;
        block.text.extend(item.bytes().chain([ITEM_END]));
        let is_full = block.text.len() >= BLOCK_BYTES;
        if is_full { emit(std::mem::replace(&mut block, Block { text: Vec::new(), before: count })) } else { Ok(()) }
    };
    while let Some(first) = text.fill_buf()?.first() {
        if first.is_ascii_whitespace() {
            text.consume(1);
            continue;
        }
        let mut outcome = Ok(());
        let mut take = |item: &str| {
            outcome = add(item);
            outcome.as_ref().map(drop).map_err(drop)
        };
        let object = Walk(&mut take).deserialize(&mut serde_json::Deserializer::from_reader(&mut text));
        outcome?;
        let (object, is_collection) = object.context("the file is not valid JSON in UTF-8")?;
        if is_collection { check_crs(&members(&object)?) } else { add(&object) }?;
    }
    emit(block)
}
