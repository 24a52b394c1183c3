//! Reads rows that have nothing to do with each other, such as the messages of a source: each as a file of one row would be.
//!
//! So no row's values depend on those that arrive with it. Rows whose keys and kinds of cells are the same share a plan.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use serde_json::value::RawValue;

use super::blocks::Block;
use super::inference::Inference;
use super::json::{self, ITEM_END};
use super::names::{LATITUDES, LONGITUDES, NameKind};
use super::plan::{Existing, Plan};
use super::source::{Cell, Row, Source};
use super::survey::{Column, add_column};
use super::times::starts_with_year;
use super::tuples::Tuples;

/// A member with one of these names is meant as the time, so it is an error if it is none.
const TIME_NAMES: [&str; 6] = ["time", "timestamp", "ts", "tst", "datetime", "epoch"];
/// How deep in an object its list of rows is looked for.
const MAX_DEPTH: usize = 4;
/// A text of up to so many bytes may be a hemisphere, or a marker of NULL.
const SHORT_BYTES: usize = 5;

/// The rows of a block.
#[derive(Default)]
pub struct Runs {
    /// Each COPY statement with its tuples. There are several if rows leave different columns to their defaults.
    pub copies: Vec<(String, Tuples)>,
    pub rejected: Vec<String>,
}

/// The rows that have the same keys in the same order.
struct Layout {
    /// Each holds one cell of the latest row.
    columns: Vec<Column>,
    /// Whether each goes into a column of text.
    are_texts: Vec<bool>,
    /// By the kinds of a row's cells: its plan and the number of its run, or `None` if it only wraps a list of rows.
    plans: HashMap<Vec<u64>, Option<(Plan, usize)>>,
}

#[derive(Clone, Copy)]
pub struct SingleRows<'a> {
    pub source: &'a Source,
    /// That of the destination.
    pub name: &'a str,
    pub existing: &'a Existing,
    pub sets_aside: bool,
}

impl SingleRows<'_> {
    pub fn of(self, block: &Block) -> Result<Runs> {
        let mut reader = BlockReader {
            rows: self,
            numbers: HashMap::default(),
            layouts: Vec::new(),
            kinds: Vec::new(),
            runs: Runs::default(),
        };
        self.source.single_rows(block, &mut |row| reader.take(row, false))?;
        Ok(reader.runs)
    }

    fn layout(&self, names: &[String]) -> Layout {
        let mut columns = Vec::new();
        names.iter().for_each(|name| add_column(&mut columns, name, &self.source.choices, self.existing.time.as_ref()));
        let is_text = |own: &Column| {
            self.existing.columns.iter().any(|column| column.name == own.name && column.data_type.is_text())
        };
        Layout { are_texts: columns.iter().map(is_text).collect(), columns, plans: HashMap::default() }
    }

    /// The plan for the one row that some columns hold. There is none if it has nothing for the destination but a time.
    fn plan(&self, columns: &[Column]) -> Result<Option<Plan>> {
        let has = |name: &str| columns.iter().any(|column| column.header == name && column.filled > 0);
        if has("type") && has("features") && !self.existing.columns.iter().any(|column| column.name == "features") {
            return Ok(None);
        }
        let inference = Inference { is_one_row: true, ..Inference::new(self.source, columns) };
        let plan = Plan::matching(self.name, self.existing, &inference)?;
        let is_bare = plan.outputs.len() == usize::from(plan.time.is_some());
        if plan.outputs.is_empty() || is_bare && plan.leaves_out && self.existing.columns.len() > 1 {
            return Ok(None);
        }
        let lacks = |name: &Option<String>| {
            let is_wanted = self.existing.columns.iter().any(|column| Some(&column.name) == name.as_ref());
            is_wanted && !plan.outputs.iter().any(|output| Some(&output.name) == name.as_ref())
        };
        for Column { header, name, numbers, .. } in columns.iter().filter(|own| own.filled > 0 && !own.is_inner()) {
            let is_coordinate = name.len() > 1 && LONGITUDES.iter().chain(&LATITUDES).any(|known| known == name);
            if TIME_NAMES.contains(&name.as_str()) && lacks(&self.existing.time) {
                bail!("{header:?} is neither a date nor a count of seconds or milliseconds since 1970");
            } else if is_coordinate && numbers.iter().all(|seen| seen.count == 0) && lacks(&self.existing.location) {
                bail!("{header:?} is not a number");
            }
        }
        // Rows that arrive together would get one time, and so pass for repeats.
        ensure!(
            plan.time.is_some() || !self.existing.is_time_in_key,
            "it has no time, which the key of {} needs",
            self.name
        );
        Ok(Some(plan.with_nulls(self.existing)))
    }
}

/// Cells that each stand for all of a common kind, which spares looking closely at those.
static STAND_INS: [Cell; 7] = [
    Cell::Json("1.5"),
    Cell::Json("-1.5"),
    Cell::Json("100.5"),
    Cell::Json("-100.5"),
    Cell::Text(Cow::Borrowed("plain text")),
    Cell::Text(Cow::Borrowed("2000-01-01 12:00:00")),
    Cell::Json("1"),
];

/// The number of a cell's stand-in, if it has one. `is_text` tells whether it goes into a column of text.
fn stand_in(cell: &Cell, named: NameKind, is_text: bool) -> Option<usize> {
    let text = cell.text();
    let is_number = matches!(cell, Cell::Json(_)) && matches!(text.as_bytes(), [b'-' | b'0'..=b'9', ..]);
    if named.is_time {
        let clock = text.get(11..19).filter(|_| starts_with_year(text))?;
        (matches!(clock.as_bytes(), [_, _, b':', _, _, b':', _, _]) && clock != "00:00:00").then_some(5)
    } else if named.is_coordinate && is_number {
        let degrees = fast_float2::parse(text).ok().filter(|degrees: &f64| degrees.abs() <= 360.0)?;
        Some(2 * usize::from(degrees.abs() > 90.0) + usize::from(degrees < 0.0))
    } else if named.is_coordinate || named.is_place {
        None
    } else if is_number {
        Some(6)
    } else {
        (is_text && !matches!(cell, Cell::Json(_)) && text.trim().len() > SHORT_BYTES).then_some(4)
    }
}

impl Layout {
    /// Puts a row's cells in the columns, and gives their kinds.
    fn survey(&mut self, row: &Row, kinds: &mut Vec<u64>) {
        kinds.clear();
        for ((column, is_text), position) in self.columns.iter_mut().zip(&self.are_texts).zip(0..) {
            let cell = row.cell(position);
            match stand_in(cell, column.named, *is_text) {
                Some(number) if column.kind == u64::MAX - number as u64 => {}
                Some(number) => {
                    column.hold_only(&STAND_INS[number]);
                    column.kind = u64::MAX - number as u64;
                }
                None => column.hold_only(cell),
            }
            kinds.push(column.kind);
        }
    }
}

struct BlockReader<'a> {
    rows: SingleRows<'a>,
    /// The number of the layout for some keys.
    numbers: HashMap<Vec<String>, usize>,
    layouts: Vec<Layout>,
    /// Those of the latest row's cells.
    kinds: Vec<u64>,
    runs: Runs,
}

impl BlockReader<'_> {
    /// `is_item` tells whether the row is from the list in another.
    fn take(&mut self, row: &Row, is_item: bool) -> Result<()> {
        let SingleRows { source, name, sets_aside, .. } = self.rows;
        let (column, reason) = match self.write(row) {
            Ok(true) => return Ok(()),
            Ok(false)
                if let Some(items) =
                    longest_list(row.cells.iter().map(Cell::text).collect(), 1).filter(|_| !is_item) =>
            {
                let items = Vec::from_iter(items.iter().map(|item| item.get().as_bytes()));
                let block = Block { text: items.join(&ITEM_END), before: 0 };
                let mut take =
                    |item: &Row| self.take(&Row { number: row.number, error: item.error.clone(), ..*item }, true);
                return json::read_singly(&block, ITEM_END, &source.choices, &mut take);
            }
            Ok(false) => (None, format!("it has none of the columns of {name}, apart from any time")),
            Err(fault) => fault,
        };
        self.runs.rejected.push(super::tuples::reject(row, column, &reason, source.unit(), sets_aside)?);
        Ok(())
    }

    /// Tells whether a row has anything for the destination. An error has the column at fault, if there is one.
    fn write(&mut self, row: &Row) -> Result<bool, (Option<usize>, String)> {
        if let Some(reason) = &row.error {
            return Err((None, reason.clone()));
        }
        let number = self.numbers.get(row.names).copied().unwrap_or_else(|| {
            self.layouts.push(self.rows.layout(row.names));
            self.numbers.insert(row.names.to_vec(), self.layouts.len() - 1);
            self.layouts.len() - 1
        });
        let layout = &mut self.layouts[number];
        layout.survey(row, &mut self.kinds);
        let planned = match layout.plans.get(&self.kinds) {
            Some(planned) => planned,
            None => {
                let plan = self.rows.plan(&layout.columns).map_err(|error| (None, error.to_string()))?;
                let planned = plan.map(|plan| {
                    let run = self.runs.number_of(plan.copy(self.rows.name));
                    (plan, run)
                });
                layout.plans.entry(self.kinds.clone()).or_insert(planned)
            }
        };
        let Some((plan, run)) = planned else { return Ok(false) };
        self.runs.copies[*run].1.add(row, plan, self.rows.source.zone).map(|()| true)
    }
}

impl Runs {
    fn number_of(&mut self, copy: String) -> usize {
        self.copies.iter().position(|(known, _)| *known == copy).unwrap_or_else(|| {
            self.copies.push((copy, Tuples::default()));
            self.copies.len() - 1
        })
    }
}

/// The longest array of objects among some JSON values, or inside them.
fn longest_list<'a>(values: Vec<&'a str>, depth: usize) -> Option<Vec<&'a RawValue>> {
    let list_in = |value: &'a str| match value.as_bytes().first()? {
        b'[' => serde_json::from_str::<Vec<&RawValue>>(value)
            .ok()
            .filter(|items| items.iter().all(|item| item.get().starts_with('{'))),
        b'{' if depth < MAX_DEPTH => {
            longest_list(json::members(value).ok()?.into_iter().map(|(_, inner)| inner).collect(), depth + 1)
        }
        _ => None,
    };
    values.into_iter().filter_map(list_in).max_by_key(Vec::len)
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use rand::prelude::*;
    use stardb_storage::Type;

    use super::*;
    use crate::decode::plan::ExistingColumn;
    use crate::decode::source::{Hint, Input};
    use crate::options::Choices;

    const KEYS: [&str; 14] =
        ["time", "ts", "seen", "date", "lon", "lat", "Lat", "position", "loc", "gps", "ew", "speed", "note", "list"];
    const VALUES: &str = r#"null|""|0|7|-13.4|52.5|122.4|525000000|2020.123|1799100000|1799100000000|20270104220000|true|"1.234"|"1,5"|"1,234"
        |"W"|"NA"|"some words"|"2027-01-04T22:00:00Z"|"2026-03-01"|"01/02/2027 10:00"|"13/02/2027 10:00"|"10:30"|"73.98 W"|"52.5,13.4"
        |"-122.4,37.7"|[13.4,52.5]|[37.7,-122.4]|"POINT(13.4 52.5)"|{"lat":1,"lon":2}|{"lon":3,"lat":4,"ts":1799100001}|[{"speed":3}]|[]"#;

    /// For each line, the statement and the tuple of each of its rows. A bad one has none.
    fn decoded(lines: &[String]) -> Vec<Vec<(String, Vec<u8>)>> {
        let columns =
            [("time", Type::Timestamptz), ("loc", Type::GEOMETRY), ("speed", Type::Float8), ("note", Type::Text)];
        let columns = columns.map(|(name, data_type)| ExistingColumn {
            name: name.to_owned(),
            data_type,
            is_required: false,
            has_default: name == "note",
        });
        let existing = Existing::new(columns.into(), Some("time".to_owned()), None);
        let block = Block { text: lines.join("\n").into_bytes(), before: 0 };
        let source = Source::open(Input::Memory(block.text.clone(), 0), Hint::JsonLines, &Choices::parse_from([""]));
        let rows = SingleRows { source: &source.unwrap(), name: "s", existing: &existing, sets_aside: true };
        let mut found = vec![Vec::new(); lines.len()];
        for (copy, tuples) in rows.of(&block).unwrap().copies {
            tuples.iter().for_each(|(number, tuple)| found[number as usize - 1].push((copy.clone(), tuple.to_vec())));
        }
        found
    }

    #[test]
    fn a_row_among_others_is_read_as_it_is_alone() {
        let values = Vec::from_iter(VALUES.split('|').map(str::trim));
        let mut stored = 0;
        for seed in 0..60 {
            let mut random = StdRng::seed_from_u64(seed);
            let layouts = [2, 3, 4].map(|count| Vec::from_iter(KEYS.sample(&mut random, count)));
            let line = |number: usize| {
                let members =
                    layouts[number % 3].iter().map(|key| format!("\"{key}\":{}", values.choose(&mut random).unwrap()));
                format!("{{{}}}", Vec::from_iter(members).join(","))
            };
            let lines = Vec::from_iter((0..300).map(line));
            for (line, together) in lines.iter().zip(decoded(&lines)) {
                assert_eq!(together, decoded(std::slice::from_ref(line))[0], "{line}");
                stored += together.len();
            }
        }
        assert!(stored > 2000, "{stored}");
    }
}
