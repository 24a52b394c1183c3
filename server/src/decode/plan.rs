//! What a load will do: the stream or table that it fills, and where each column of that comes from.

use anyhow::{Result, ensure};
use stardb_storage::Type;
use stardb_syntax::quoted;

use super::inference::{ID_WORDS, Inference};
use super::names::unique;
use super::reading::{Output, Reading};
use super::survey::Column;
use crate::load_formats::{DateOrder, DecimalMark};
use crate::options::Load;

/// A column that takes values.
#[derive(Clone)]
pub struct ExistingColumn {
    pub name: String,
    pub data_type: Type,
    pub is_required: bool,
    pub has_default: bool,
}

/// A stream or table that is there already.
pub struct Existing {
    pub columns: Vec<ExistingColumn>,
    /// A stream's event time.
    pub time: Option<String>,
    pub location: Option<String>,
    /// Whether a unique key has the event time.
    pub is_time_in_key: bool,
}

impl Existing {
    pub fn new(columns: Vec<ExistingColumn>, time: Option<String>, location: Option<String>) -> Self {
        let first_shape = || columns.iter().find(|own| own.data_type.is_spatial()).map(|own| own.name.clone());
        Self { location: location.or_else(first_shape), columns, time, is_time_in_key: false }
    }

    /// Keeps only the columns that have some names, unless none are given. Gives the names of those that are left.
    pub fn narrow_to(&mut self, names: &[String]) -> Vec<String> {
        self.columns.retain(|column| names.is_empty() || names.contains(&column.name));
        if names.is_empty() { self.columns.iter().map(|column| column.name.clone()).collect() } else { names.to_vec() }
    }
}

#[derive(Default)]
pub struct Plan {
    /// The statement that creates the destination, if it is new.
    pub create: Option<String>,
    pub outputs: Vec<Output>,
    /// Which output is a stream's event time.
    pub time: Option<usize>,
    /// Whether the file has values that no column takes.
    pub leaves_out: bool,
    pub notes: Vec<String>,
}

impl Plan {
    /// `unit` is what a row's number counts.
    pub fn creating(name: &str, file: &Inference, options: &Load, unit: &str) -> Result<Self> {
        let mut plan = Self::default();
        let time = if options.table { None } else { file.event_time(&file.options.time)? };
        let mut used = time
            .iter()
            .filter(|time| !matches!(time, Reading::Parts(_)))
            .flat_map(Reading::sources)
            .collect::<Vec<_>>();
        if let Some(reading) = time {
            plan.time = Some(0);
            plan.outputs.push(Output {
                name: "time".to_owned(),
                data_type: Type::Timestamptz,
                is_required: true,
                reading,
            });
        }
        if let Some((reading, data_type)) = file.place(&mut plan.notes)? {
            used.extend(if let Reading::Shape(position, _) = reading { Some(position) } else { None });
            let name = if plan.time.is_some() { "loc" } else { "geom" }.to_owned();
            plan.outputs.push(Output { name, data_type, is_required: false, reading });
        }
        if plan.outputs.len() == usize::from(plan.time.is_some()) && !file.options.no_point {
            plan.notes.push("No columns read as a place. --lon and --lat name them, or --shape one.".to_owned());
        }
        if plan.time.is_none() && !options.table {
            plan.notes.push("No column reads as a time, so this is a table. --time names one.".to_owned());
        }
        for (position, column) in file.columns.iter().enumerate() {
            if used.contains(&position) || column.is_inner() || column.header.is_empty() && column.filled == 0 {
                continue;
            }
            let (mut data_type, reading) = file.typed(position)?;
            // Rows that are still to come may have fractions.
            if options.follow
                && data_type == Type::Int8
                && !column.has_word(&ID_WORDS)
                && !column.numbers[0].overflows[0]
            {
                data_type = Type::Float8;
            }
            let name = unique(&column.name, plan.outputs.iter().map(|output| output.name.as_str()));
            let numbers = column.numbers[0].count.max(column.numbers[1].count);
            if let Some((number, cell)) =
                column.first_odd.as_ref().filter(|_| data_type == Type::Text && 2 * numbers >= column.filled)
            {
                let others = (column.filled - numbers).checked_sub(1).filter(|others| *others > 0);
                let others =
                    others.map(|others| format!(", and {others} more cells are no numbers either")).unwrap_or_default();
                plan.notes.push(format!("{name} is text, because {unit} {number} has {cell:?}{others}."));
            }
            plan.outputs.push(Output { name, data_type, is_required: false, reading });
        }
        let columns: Vec<_> =
            plan.outputs.iter().map(|output| format!("{} {}", quoted(&output.name), output.data_type)).collect();
        let kind = if plan.time.is_some() { "STREAM" } else { "TABLE" };
        let mut create = format!("CREATE {kind} {} ({})", quoted(name), columns.join(", "));
        let texts = || plan.outputs.iter().filter(|output| output.data_type == Type::Text && plan.time.is_some());
        let wordiest = file.keywords(texts().flat_map(|output| output.reading.sources()));
        if let Some(keywords) = texts().find(|output| Some(output.reading.sources()[0]) == wordiest) {
            create += &format!(" WITH (keywords = '{}')", keywords.name.replace('\'', "''"));
            plan.notes.push(format!("Keywords are those of {}.", keywords.name));
        }
        plan.create = Some(create);
        Ok(plan)
    }

    /// A column that the file has nothing for is left to its default.
    pub fn filling(name: &str, existing: &Existing, file: &Inference) -> Result<Self> {
        let plan = Self::matching(name, existing, file)?;
        ensure!(!plan.outputs.is_empty(), "the file has none of the columns of {name}");
        Ok(plan)
    }

    /// Gives NULL to the columns that it has nothing for and that have no default, so that more plans have one statement.
    pub fn with_nulls(mut self, existing: &Existing) -> Self {
        let mut given = std::mem::take(&mut self.outputs).into_iter().peekable();
        for ExistingColumn { name, data_type, has_default, .. } in existing.columns.iter().cloned() {
            let is_null = !has_default && Some(&name) != existing.time.as_ref();
            let own = given.next_if(|output| output.name == name);
            self.outputs.extend(own.or(is_null.then_some(Output {
                name,
                data_type,
                is_required: false,
                reading: Reading::Null,
            })));
        }
        Self { time: self.outputs.iter().position(|output| Some(&output.name) == existing.time.as_ref()), ..self }
    }

    /// As [`Self::filling`], but it may have no outputs.
    pub fn matching(name: &str, existing: &Existing, file: &Inference) -> Result<Self> {
        let mut plan = Self::default();
        for ExistingColumn { name: column, data_type, is_required, .. } in existing.columns.iter().cloned() {
            let namesake =
                file.columns.iter().position(|other| other.name == column).or_else(|| file.position(&column).ok());
            let reading = if Some(&column) == existing.time.as_ref() {
                let is_dated = |column: &Column| column.clocks == 0 && (column.filled > 0 || !file.is_one_row);
                let dated = namesake.filter(|at| file.options.time.is_empty() && is_dated(&file.columns[*at]));
                let given = dated.map_or_else(|| file.options.time.clone(), |at| vec![file.columns[at].name.clone()]);
                let reading = file.event_time(&given)?;
                plan.time = reading.is_some().then_some(plan.outputs.len());
                reading
            } else if Some(&column) == existing.location.as_ref() {
                let unread = namesake.filter(|at| file.columns[*at].filled > 0 && !file.options.no_point);
                file.place(&mut plan.notes)?
                    .map(|(reading, _)| reading)
                    .or(unread.map(|at| Reading::Shape(at, file.crs)))
            } else {
                namesake.map(|position| file.reading_as(position, &data_type)).transpose()?
            };
            match reading {
                Some(reading) => plan.outputs.push(Output { name: column, data_type, is_required, reading }),
                None => plan.notes.push(format!("The file has nothing for {column}.")),
            }
        }
        let used: Vec<_> = plan.outputs.iter().flat_map(|output| output.reading.sources()).collect();
        let left = (0..)
            .zip(file.columns)
            .filter(|(position, column)| !used.contains(position) && column.filled > 0 && !column.is_inner());
        let left: Vec<_> = left.map(|(_, column)| column.name.as_str()).collect();
        plan.leaves_out = !left.is_empty();
        if plan.leaves_out {
            plan.notes.push(format!("Left out, since {name} has no such columns: {}.", left.join(", ")));
        }
        Ok(plan)
    }

    /// The statement that takes its tuples.
    pub fn copy(&self, name: &str) -> String {
        let names: Vec<_> = self.outputs.iter().map(|output| quoted(&output.name)).collect();
        format!("COPY {} ({}) FROM STDIN (FORMAT binary)", quoted(name), names.join(", "))
    }

    /// A line for each column: its name, its type and where it comes from.
    pub fn describe(&self, file: &Inference) -> Vec<[String; 3]> {
        let describe = |output: &Output| {
            let sources: Vec<_> =
                output.reading.sources().into_iter().map(|position| &file.columns[position]).collect();
            let how = match &output.reading {
                Reading::Time(_, order) | Reading::DateAndClock(_, order, _)
                    if sources[0].ambiguous_date.is_some() || sources[0].dates_only != [0, 0] =>
                {
                    if *order == DateOrder::Mdy { ", month first" } else { ", day first" }.to_owned()
                }
                Reading::Epoch(_, mark, _) => {
                    format!(", {} since 1970", sources[0].numbers[*mark as usize].epoch_unit().unwrap_or_default().1)
                }
                Reading::Number(_, DecimalMark::Comma) => ", decimal comma".to_owned(),
                Reading::Number(..) if sources[0].ambiguous_number.as_ref().is_some_and(|cell| cell.contains(',')) => {
                    ", commas between thousands".to_owned()
                }
                _ => String::new(),
            };
            let headers: Vec<_> = sources.iter().map(|column| column.header.replace(char::is_control, " ")).collect();
            [output.name.clone(), output.data_type.to_string(), format!("from {}{how}", headers.join(" and "))]
        };
        self.outputs.iter().map(describe).collect()
    }
}
