//! JSON documents that hold many rows, read an item at a time.

use std::fmt;
use std::io::BufRead;

use anyhow::{Context, Result, ensure};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use stardb_storage::space::WGS84;

use super::blocks::{BLOCK_BYTES, Block, Emit};
use super::json::{ITEM_END, crs_of, members};
use super::names::{NameKind, snake_case};

/// How many keys may lead to the array of rows.
const MAX_DEPTH: usize = 3;

type Take<'a> = &'a mut dyn FnMut(&str) -> Result<(), ()>;

/// The keys that lead to the longest array of objects in a document, unless the document is a row itself.
pub fn path_of_rows(text: impl BufRead) -> Vec<String> {
    // Reading the document tells of any error in it.
    let found = Search(0).deserialize(&mut serde_json::Deserializer::from_reader(text)).ok().flatten();
    found.filter(|(count, _)| *count > 0).map(|(_, path)| path).unwrap_or_default()
}

/// Looks for the longest array of objects, below so many keys.
struct Search(usize);

impl<'de> DeserializeSeed<'de> for Search {
    /// Its length and its path, or `None` for a value that is neither an array nor an object.
    type Value = Option<(u64, Vec<String>)>;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search {
    type Value = Option<(u64, Vec<String>)>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut count = 0;
        while let Some(item) = items.next_element::<Box<RawValue>>()? {
            count += u64::from(item.get().starts_with('{'));
        }
        Ok(Some((count, Vec::new())))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut longest, mut is_row) = ((0, Vec::new()), false);
        while let Some(key) = map.next_key::<String>()? {
            is_row |= NameKind::of(&snake_case(&key)).is_coordinate || key == "geometry";
            if self.0 >= MAX_DEPTH {
                map.next_value::<IgnoredAny>()?;
            } else if let Some((count, path)) = map.next_value_seed(Self(self.0 + 1))?
                && count > longest.0
            {
                longest = (count, [vec![key], path].concat());
            }
        }
        Ok(Some(longest).filter(|_| !is_row))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }
}

/// Gives a callback the items of an array, or of the array that some keys lead to from an object.
struct Walk<'a>(Take<'a>, &'a [String]);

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
            if let [first, rest @ ..] = self.1
                && key == *first
                && !is_collection
            {
                is_collection = map.next_value_seed(Walk(self.0, rest))?.1;
            } else {
                members.push(format!("{key}:{}", map.next_value::<Box<RawValue>>()?));
            }
        }
        Ok((format!("{{{}}}", members.join(",")), is_collection))
    }
}

/// Cuts a document into blocks of its items, and calls `on_item` after each. Gives the SRID that it declares.
pub fn cut_document(mut text: impl BufRead, path: &[String], on_item: impl Fn(), emit: Emit) -> Result<Option<i32>> {
    let mut block = Block::default();
    let mut count = 0;
    let mut declared = Vec::new();
    let mut add = |item: &str| {
        on_item();
        count += 1;
        block.text.extend_from_slice(item.as_bytes());
        block.text.push(ITEM_END);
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
        let object = Walk(&mut take, path).deserialize(&mut serde_json::Deserializer::from_reader(&mut text));
        outcome?;
        let (object, is_collection) = object.context("the file is not valid JSON in UTF-8")?;
        match is_collection {
            true => declared.push(crs_of(&members(&object)?)?.filter(|srid| *srid != WGS84)),
            false => add(&object)?,
        }
        declared.dedup();
        ensure!(declared.len() < 2, "the file's collections are in different reference systems");
    }
    emit(block).map(|()| declared.pop().flatten())
}
