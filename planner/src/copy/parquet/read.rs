//! Reads a Parquet file's columns as those of a stream or a table.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field};
use arrow::json::writer::{EncoderOptions, make_encoder};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use stardb_storage::space::Shape;
use stardb_storage::{Column, Type};
use stardb_types::value::{Coercion, ColumnBuilder, Locale, Value, datetime, element_type};
use stardb_types::{Code, Error, Result, bail};

use super::GeoMetadata;

const BATCH_ROWS: usize = 8192;

/// A column of the file, and the one that it fills.
pub struct ParquetColumn {
    position: usize,
    /// The type that its values are read as.
    from: Type,
    /// If it holds shapes.
    srid: Option<i32>,
    pub to: Column,
}

pub struct ParquetReader {
    batches: ParquetRecordBatchReader,
    pub columns: Arc<[ParquetColumn]>,
}

/// Runs the Parquet crate, which panics on some damaged files.
fn reading<T, E: Display>(work: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it is damaged".to_owned(),
    };
    bail!(BadCopyFileFormat, "the data is not a whole Parquet file: {cause}")
}

/// The type that holds the values of a Parquet column. Those with parts are JSON.
fn type_of(data_type: &DataType) -> Result<Type> {
    Ok(match data_type {
        DataType::UInt8 | DataType::UInt32 => Type::Int8,
        DataType::UInt64 => Type::Numeric(Some((20, 0))),
        DataType::Time32(_) | DataType::Time64(_) => Type::Time,
        DataType::FixedSizeBinary(length) if *length != 16 => Type::Bytea,
        DataType::Interval(_) => return Err(Error::unsupported("Parquet's interval").hint("Write it as text.")),
        DataType::List(element) if !element.data_type().is_nested() => Type::array_of(type_of(element.data_type())?),
        nested if nested.is_nested() => Type::Json,
        other => Type::of(other).ok_or_else(|| Error::unsupported(format_args!("Parquet's type {other}")))?,
    })
}

/// For each of the file's columns that is read, its position and the column that it fills.
///
/// Names decide, and the primary shapes may have any name. The order decides if some names differ, and none is out of
/// its place.
fn pairs<'a>(
    names: &[(usize, &str)],
    primary: Option<&str>,
    columns: &[&'a Column],
    is_listed: bool,
) -> Result<Vec<(usize, &'a Column)>> {
    let named = |name: &str| {
        let same = columns.iter().position(|column| column.name == name);
        same.or_else(|| columns.iter().position(|column| column.name.eq_ignore_ascii_case(name)))
    };
    let mut matches = Vec::from_iter(names.iter().map(|(_, name)| named(name)));
    let free_shapes = Vec::from_iter((0..columns.len()).filter(|index| {
        !matches.contains(&Some(*index)) && matches!(columns[*index].data_type, Type::Geometry(..) | Type::Geography(_))
    }));
    if let ([only], Some(index)) = (free_shapes.as_slice(), names.iter().position(|(_, name)| Some(*name) == primary)) {
        matches[index].get_or_insert(*only);
    }
    let is_in_order = matches.iter().enumerate().all(|(index, found)| found.is_none_or(|found| found == index));
    if is_in_order && names.len() == columns.len() {
        return Ok(names.iter().map(|(position, _)| *position).zip(columns.iter().copied()).collect());
    }
    let missing = (0..columns.len()).find(|index| !matches.contains(&Some(*index)));
    match (missing, matches.iter().position(Option::is_none)) {
        (Some(index), _) if is_listed => {
            bail!(UndefinedColumn, "the Parquet file has no column \"{}\"", columns[index].name)
        }
        (_, Some(index)) if !is_listed => {
            let message = format!("the Parquet file's column \"{}\" has none to fill", names[index].1);
            Err(Code::UndefinedColumn.error(message).hint("List the columns that you want after the relation's name."))
        }
        _ => Ok(names
            .iter()
            .zip(matches)
            .filter_map(|((position, _), found)| Some((*position, columns[found?])))
            .collect()),
    }
}

impl ParquetReader {
    /// `is_listed` tells whether the statement has named the columns.
    pub fn open(file: Bytes, columns: &[&Column], is_listed: bool) -> Result<Self> {
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let builder = reading(|| ParquetRecordBatchReaderBuilder::try_new_with_options(file, options))?;
        let geo = GeoMetadata::of(builder.metadata())?;
        let fields = builder.schema().fields().clone();
        let names = fields.iter().map(|field| field.name().as_str()).enumerate();
        let names = Vec::from_iter(names.filter(|(_, name)| !geo.as_ref().is_some_and(|geo| geo.is_covering(name))));
        if names.is_empty() {
            bail!(BadCopyFileFormat, "the Parquet file has no columns");
        }
        let primary = geo.as_ref().map(|geo| geo.primary_column.as_str());
        let column = |(position, to): (usize, &Column)| {
            let name = fields[position].name();
            let srid = geo.as_ref().map_or(Ok(None), |geo| geo.srid(name))?;
            let from = type_of(fields[position].data_type())?;
            let srid = srid.filter(|_| from == Type::Bytea);
            let given = if srid.is_some() { &Type::GEOMETRY } else { &from };
            // Text is read as COPY reads it.
            let is_text = element_type(given).is_text() && Coercion::between(given, &to.data_type).is_some();
            if !is_text && Coercion::between(given, &to.data_type).is_none_or(|way| way == Coercion::Explicit) {
                let (wanted, to) = (&to.data_type, &to.name);
                bail!(
                    DatatypeMismatch,
                    "column \"{to}\" is of type {wanted} but the file's \"{name}\" is of type {given}"
                );
            }
            Ok(ParquetColumn { position, from, srid, to: to.clone() })
        };
        let columns = pairs(&names, primary, columns, is_listed)?.into_iter().map(column).collect::<Result<_>>()?;
        Ok(Self { batches: reading(|| builder.with_batch_size(BATCH_ROWS).build())?, columns })
    }

    /// The next rows, with an array for each of [`Self::columns`].
    pub fn next_rows(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        let Some(batch) = reading(|| self.batches.next().transpose())? else { return Ok(None) };
        let typed = self.columns.iter().map(|column| in_type(batch.column(column.position), &column.from));
        typed.collect::<Result<_>>().map(Some)
    }
}

fn in_type(array: &ArrayRef, data_type: &Type) -> Result<ArrayRef> {
    if *data_type != Type::Json {
        let options = CastOptions { safe: false, ..Default::default() };
        return Ok(cast_with_options(array, &data_type.arrow(), &options)?);
    }
    let field = Arc::new(Field::new("", array.data_type().clone(), true));
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = make_encoder(&field, array, &options)?;
    let texts = (0..array.len()).map(|row| {
        array.is_valid(row).then(|| {
            let mut text = Vec::new();
            encoder.encode(row, &mut text);
            String::from_utf8_lossy(&text).into_owned()
        })
    });
    Ok(Arc::new(StringArray::from_iter(texts)))
}

/// Refuses what Parquet's type holds and SQL's does not.
fn check(value: &Value, data_type: &Type) -> Result<()> {
    match (value, data_type) {
        (Value::Array(elements), Type::Array(element)) => elements.iter().try_for_each(|own| check(own, element))?,
        (Value::Text(text), _) => _ = Value::utf8(text.as_bytes())?,
        (Value::Int(days), Type::Date) => _ = datetime::date_to_timestamp(*days)?,
        (Value::Int(micros), Type::Time) if !(0..=datetime::DAY).contains(micros) => {
            bail!(DatetimeFieldOverflow, "time out of range")
        }
        (Value::Int(time), Type::Timestamp | Type::Timestamptz) if datetime::is_finite(*time) => {
            datetime::checked(Some(*time))?;
        }
        _ => {}
    }
    Ok(())
}

impl ParquetColumn {
    fn convert_value<'a>(&self, value: Value<'a>, locale: &Locale) -> Result<Value<'a>> {
        let to = &self.to.data_type;
        check(&value, &self.from)?;
        match (value, self.srid) {
            (Value::Bytes(wkb), Some(srid)) => Value::from(Shape { srid, ..Shape::decode(&wkb)? }.encode()).cast(
                &Type::GEOMETRY,
                to,
                Coercion::Assignment,
                locale,
            ),
            (value, _) => value.cast(&self.from, to, Coercion::Assignment, locale)?.fit(to),
        }
    }

    /// Converts values to the type of the column that they fill. An error comes with its row.
    pub fn convert(&self, values: &dyn Array, locale: &Locale) -> Result<ArrayRef, (Error, usize)> {
        let mut builder = ColumnBuilder::new(&self.to.data_type, values.len());
        for row in 0..values.len() {
            let value = self.convert_value(Value::at(values, row), locale);
            value.and_then(|value| builder.push(&value)).map_err(|error| (error, row))?;
        }
        Ok(builder.finish())
    }
}
