//! JSON Lines, GeoJSON and arrays of objects, read an object at a time.

use std::collections::HashMap;
use std::fmt;
use std::io::BufRead;

use anyhow::{Context, Result, bail};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::source::{Cell, NOT_UTF8, Row, Visit};

/// The column that a feature's shape is given as.
pub(super) const GEOMETRY: &str = "(geometry)";

type Members = Vec<(String, Box<RawValue>)>;
type Take<'a> = &'a mut dyn FnMut(&str) -> Result<(), ()>;

/// Reads an object's members in order. If there is a callback, it is given the items of an array, or of the member
/// `features`.
struct Walk<'a>(Option<Take<'a>>);

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    /// The members, and whether items have been taken.
    type Value = (Members, bool);

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        if self.0.is_some() { input.deserialize_any(self) } else { input.deserialize_map(self) }
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = (Members, bool);

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let take = self.0.ok_or_else(|| de::Error::custom("expected an object"))?;
        while let Some(item) = items.next_element::<Box<RawValue>>()? {
            take(item.get()).map_err(|()| de::Error::custom("stopped"))?;
        }
        Ok((Vec::new(), true))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        let mut is_collection = false;
        while let Some(key) = map.next_key::<String>()? {
            match self.0.take_if(|_| key == "features") {
                Some(take) => is_collection = map.next_value_seed(Walk(Some(take)))?.1,
                None => members.push((key, map.next_value()?)),
            }
        }
        Ok((members, is_collection))
    }
}

fn members(object: &str) -> serde_json::Result<Members> {
    let mut input = serde_json::Deserializer::from_str(object);
    let (members, _) = Walk(None).deserialize(&mut input)?;
    input.end().map(|()| members)
}

fn has_type(members: &Members, name: &str) -> bool {
    members.iter().any(|(key, value)| key == "type" && value.get().trim_matches('"') == name)
}

/// Whether the first line of a sample is an object that holds one row.
pub(super) fn starts_with_a_row(sample: &[u8]) -> bool {
    let line = String::from_utf8_lossy(sample.split(|byte| *byte == b'\n').next().unwrap_or_default());
    members(&line).is_ok_and(|members| !has_type(&members, "FeatureCollection"))
}

/// Refuses a feature or a collection that says it is not in longitude and latitude on WGS 84.
fn check_crs(object: &Members) -> Result<()> {
    let Some((_, crs)) = object.iter().find(|(key, value)| key == "crs" && value.get() != "null") else {
        return Ok(());
    };
    match stardb_types::value::geometry::srid_of_crs(&serde_json::from_str(crs.get())?)? {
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
        |name: &str| object.iter().find(|(key, value)| key == name && value.get() != "null").map(|(_, value)| value);
    let mut row = member("properties").map_or(Ok(Vec::new()), |properties| members(properties.get()))?;
    let id = if row.iter().any(|(key, _)| key == "id") { "feature_id" } else { "id" };
    row.extend(member("id").map(|value| (id.to_owned(), value.clone())));
    row.extend(member("geometry").map(|value| (GEOMETRY.to_owned(), value.clone())));
    Ok(row)
}

struct Rows<'a> {
    names: Vec<String>,
    positions: HashMap<String, usize>,
    visit: Visit<'a>,
}

impl<'a> Rows<'a> {
    fn new(visit: Visit<'a>) -> Self {
        Self { names: Vec::new(), positions: HashMap::new(), visit }
    }

    fn take(&mut self, number: u64, text: &str, object: serde_json::Result<Members>) -> Result<()> {
        object.iter().filter(|object| has_type(object, "Feature")).try_for_each(check_crs)?;
        let (members, mut row_error) = match object.and_then(flattened) {
            Ok(members) => (members, None),
            Err(error) => (Vec::new(), Some(format!("it is not a JSON object: {error}"))),
        };
        let mut cells = vec![Cell::Missing; self.names.len()];
        for (key, value) in &members {
            if !self.positions.contains_key(key) {
                self.positions.insert(key.clone(), self.names.len());
                self.names.push(key.clone());
                cells.push(Cell::Missing);
            }
            cells[self.positions[key]] = match value.get() {
                "null" => Cell::Missing,
                string if string.starts_with('"') => {
                    serde_json::from_str(string).map(Cell::Text).unwrap_or_else(|error| {
                        row_error = Some(format!("its member {key:?} is not text: {error}"));
                        Cell::Json(string)
                    })
                }
                other => Cell::Json(other),
            };
        }
        if members.is_empty() && row_error.is_some() {
            cells.push(Cell::Plain(text));
        }
        (self.visit)(&Row { number, names: &self.names, cells: &cells, error: row_error })
    }
}

pub(super) fn read_lines(text: impl BufRead, visit: Visit) -> Result<()> {
    let mut rows = Rows::new(visit);
    for (number, line) in (1..).zip(text.split(b'\n')) {
        let Ok(line) = String::from_utf8(line?) else { bail!("line {number} {NOT_UTF8}") };
        if !line.trim().is_empty() {
            rows.take(number, &line, members(&line))?;
        }
    }
    Ok(())
}

pub(super) fn read_document(mut text: impl BufRead, visit: Visit) -> Result<()> {
    let mut rows = Rows::new(visit);
    let mut number = 0;
    while let Some(first) = text.fill_buf()?.first() {
        if first.is_ascii_whitespace() {
            text.consume(1);
            continue;
        }
        let mut outcome = Ok(());
        let mut take = |item: &str| {
            number += 1;
            outcome = rows.take(number, item, members(item));
            outcome.as_ref().map(drop).map_err(drop)
        };
        let object = Walk(Some(&mut take)).deserialize(&mut serde_json::Deserializer::from_reader(&mut text));
        outcome?;
        let (object, is_collection) = object.context("the file is not valid JSON in UTF-8")?;
        if is_collection {
            check_crs(&object)?;
        } else {
            number += 1;
            rows.take(number, "", Ok(object))?;
        }
    }
    Ok(())
}
