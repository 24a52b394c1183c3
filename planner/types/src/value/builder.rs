//! Builds an Arrow array from values or from their text.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryBuilder, BinaryViewBuilder, BooleanBuilder, Date32Builder, Decimal128Builder, Decimal256Builder,
    FixedSizeBinaryBuilder, Float32Builder, Float64Builder, Int16Builder, Int32Builder, Int64Builder,
    IntervalMonthDayNanoBuilder, LargeBinaryBuilder, LargeStringBuilder, ListArray, NullBufferBuilder, StringBuilder,
    StructArray, Time64MicrosecondBuilder, TimestampMicrosecondBuilder, UInt8Builder, UInt32Builder,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::Field;
use stardb_storage::Type;

use super::{Locale, Value, datetime_input, numeric};
use crate::{Result, bail};

/// Keeps the 32-bit offsets of text and bytea from overflowing.
const MAX_COLUMN_BYTES: usize = 1 << 30;

pub struct ColumnBuilder {
    data_type: Type,
    cells: TypedBuilder,
}

enum TypedBuilder {
    Bool(BooleanBuilder),
    Char(UInt8Builder),
    Oid(UInt32Builder),
    Int2(Int16Builder),
    Int4(Int32Builder),
    Int8(Int64Builder),
    Float4(Float32Builder),
    Float8(Float64Builder),
    Numeric(Decimal128Builder, u8, i8),
    FreeNumeric(Decimal256Builder),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
    Interval(IntervalMonthDayNanoBuilder),
    Text(StringBuilder),
    Jsonb(LargeStringBuilder),
    Bytea(BinaryBuilder),
    Fixed(FixedSizeBinaryBuilder),
    Geometry(LargeBinaryBuilder),
    Geography(BinaryViewBuilder),
    Array(Box<ColumnBuilder>, Vec<usize>, NullBufferBuilder),
    Time(Time64MicrosecondBuilder),
    Record(Vec<ColumnBuilder>, NullBufferBuilder),
}

impl ColumnBuilder {
    pub fn new(data_type: &Type, rows: usize) -> Self {
        let cells = match data_type {
            Type::Bool => TypedBuilder::Bool(BooleanBuilder::with_capacity(rows)),
            Type::Char => TypedBuilder::Char(UInt8Builder::with_capacity(rows)),
            Type::Oid => TypedBuilder::Oid(UInt32Builder::with_capacity(rows)),
            Type::Int2 => TypedBuilder::Int2(Int16Builder::with_capacity(rows)),
            Type::Int4 => TypedBuilder::Int4(Int32Builder::with_capacity(rows)),
            Type::Int8 => TypedBuilder::Int8(Int64Builder::with_capacity(rows)),
            Type::Float4 => TypedBuilder::Float4(Float32Builder::with_capacity(rows)),
            Type::Float8 => TypedBuilder::Float8(Float64Builder::with_capacity(rows)),
            Type::Numeric(Some((precision, scale))) => {
                let builder = Decimal128Builder::with_capacity(rows).with_data_type(data_type.arrow());
                TypedBuilder::Numeric(builder, *precision, *scale)
            }
            Type::Numeric(None) => {
                TypedBuilder::FreeNumeric(Decimal256Builder::with_capacity(rows).with_data_type(data_type.arrow()))
            }
            Type::Date => TypedBuilder::Date(Date32Builder::with_capacity(rows)),
            Type::Timestamp | Type::Timestamptz => TypedBuilder::Timestamp(
                TimestampMicrosecondBuilder::with_capacity(rows).with_data_type(data_type.arrow()),
            ),
            Type::Interval => TypedBuilder::Interval(IntervalMonthDayNanoBuilder::with_capacity(rows)),
            Type::Text | Type::Varchar(_) | Type::Json => {
                TypedBuilder::Text(StringBuilder::with_capacity(rows, 16 * rows))
            }
            Type::Jsonb => TypedBuilder::Jsonb(LargeStringBuilder::with_capacity(rows, 0)),
            Type::Bytea => TypedBuilder::Bytea(BinaryBuilder::with_capacity(rows, 0)),
            Type::Uuid => TypedBuilder::Fixed(FixedSizeBinaryBuilder::with_capacity(rows, 16)),
            Type::Tid => TypedBuilder::Fixed(FixedSizeBinaryBuilder::with_capacity(rows, 6)),
            Type::Box2d => TypedBuilder::Fixed(FixedSizeBinaryBuilder::with_capacity(rows, 32)),
            Type::Time => TypedBuilder::Time(Time64MicrosecondBuilder::with_capacity(rows)),
            Type::Record(fields) => TypedBuilder::Record(
                fields.iter().map(|(_, field)| Self::new(field, rows)).collect(),
                NullBufferBuilder::new(rows),
            ),
            Type::Geometry(..) => TypedBuilder::Geometry(LargeBinaryBuilder::with_capacity(rows, 25 * rows)),
            Type::Geography(_) => {
                TypedBuilder::Geography(BinaryViewBuilder::with_capacity(rows).with_fixed_block_size(1024))
            }
            Type::Array(element) => {
                TypedBuilder::Array(Box::new(Self::new(element, rows)), Vec::new(), NullBufferBuilder::new(rows))
            }
        };
        Self { data_type: data_type.clone(), cells }
    }

    /// Adds a value of the builder's type. A number that the type is too small for is an error.
    #[inline]
    pub fn push(&mut self, value: &Value) -> Result<()> {
        match (&mut self.cells, value) {
            (TypedBuilder::Float8(cells), Value::Float(value)) => cells.append_value(*value),
            (TypedBuilder::Int8(cells), Value::Int(value)) => cells.append_value(*value),
            (TypedBuilder::Timestamp(cells), Value::Int(value)) => cells.append_value(*value),
            _ => return self.push_any(value),
        }
        Ok(())
    }

    fn push_any(&mut self, value: &Value) -> Result<()> {
        let value = Some(value).filter(|value| !value.is_null());
        fn narrow<T: TryFrom<i64>>(value: Option<&Value>, data_type: &Type) -> Result<Option<T>> {
            value.map(|value| T::try_from(value.int()).map_err(|_| numeric::out_of_range(data_type))).transpose()
        }
        match &mut self.cells {
            TypedBuilder::Bool(cells) => cells.append_option(value.map(Value::bool)),
            TypedBuilder::Char(cells) => cells.append_option(narrow(value, &self.data_type)?),
            TypedBuilder::Oid(cells) => cells.append_option(narrow(value, &self.data_type)?),
            TypedBuilder::Int2(cells) => cells.append_option(narrow(value, &self.data_type)?),
            TypedBuilder::Int4(cells) => cells.append_option(narrow(value, &self.data_type)?),
            TypedBuilder::Int8(cells) => cells.append_option(value.map(Value::int)),
            TypedBuilder::Float4(cells) => {
                cells.append_option(value.map(|value| numeric::to_real(value.float())).transpose()?)
            }
            TypedBuilder::Float8(cells) => cells.append_option(value.map(Value::float)),
            TypedBuilder::Numeric(cells, precision, scale) => {
                cells.append_option(
                    value.map(|value| numeric::to_fixed(value.numeric(), *precision, *scale)).transpose()?,
                );
            }
            TypedBuilder::FreeNumeric(cells) => {
                cells.append_option(value.map(|value| numeric::to_free(value.numeric())).transpose()?)
            }
            TypedBuilder::Date(cells) => cells.append_option(narrow(value, &self.data_type)?),
            TypedBuilder::Timestamp(cells) => cells.append_option(value.map(Value::int)),
            TypedBuilder::Interval(cells) => {
                cells.append_option(value.map(|value| value.interval().try_into()).transpose()?)
            }
            TypedBuilder::Text(cells) => {
                check_room(cells.values_slice(), value.map_or(0, |value| value.text().len()))?;
                cells.append_option(value.map(Value::text));
            }
            TypedBuilder::Jsonb(cells) => cells.append_option(value.map(Value::text)),
            TypedBuilder::Bytea(cells) => {
                check_room(cells.values_slice(), value.map_or(0, |value| value.bytes().len()))?;
                cells.append_option(value.map(Value::bytes));
            }
            TypedBuilder::Fixed(cells) => match value {
                Some(value) => cells.append_value(value.bytes())?,
                None => cells.append_null(),
            },
            TypedBuilder::Time(cells) => cells.append_option(value.map(Value::int)),
            TypedBuilder::Record(fields, nulls) => {
                for (position, field) in fields.iter_mut().enumerate() {
                    field.push(value.map_or(&Value::Null, |value| &value.elements()[position]))?;
                }
                nulls.append(value.is_some());
            }
            TypedBuilder::Geometry(cells) => cells.append_option(value.map(Value::bytes)),
            TypedBuilder::Geography(cells) => cells.append_option(value.map(Value::bytes)),
            TypedBuilder::Array(elements, lengths, nulls) => {
                let values = value.map_or(&[][..], Value::elements);
                values.iter().try_for_each(|element| elements.push(element))?;
                lengths.push(values.len());
                nulls.append(value.is_some());
            }
        }
        Ok(())
    }

    /// Parses and adds a value. The usual spellings of the usual types skip the general parser.
    #[inline]
    pub fn push_text(&mut self, input: &str, locale: &Locale) -> Result<()> {
        let added = match (&mut self.cells, &self.data_type) {
            (TypedBuilder::Int4(cells), _) => input.parse().ok().map(|value| cells.append_value(value)),
            (TypedBuilder::Int8(cells), _) => input.parse().ok().map(|value| cells.append_value(value)),
            (TypedBuilder::Float8(cells), _) => fast_float2::parse(input)
                .ok()
                .filter(|value: &f64| value.is_normal())
                .map(|value| cells.append_value(value)),
            (TypedBuilder::Timestamp(cells), Type::Timestamptz) => {
                datetime_input::iso_timestamptz(input.as_bytes(), &locale.zone).map(|value| cells.append_value(value))
            }
            (TypedBuilder::Text(cells), Type::Text) => {
                (cells.values_slice().len() + input.len() < MAX_COLUMN_BYTES).then(|| cells.append_value(input))
            }
            _ => None,
        };
        match added {
            Some(()) => Ok(()),
            None => self.push(&Value::parse(input, &self.data_type, locale)?),
        }
    }

    pub fn finish(self) -> ArrayRef {
        match self.cells {
            TypedBuilder::Bool(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Char(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Oid(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Int2(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Int4(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Int8(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Float4(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Float8(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Numeric(mut cells, ..) => Arc::new(cells.finish()),
            TypedBuilder::FreeNumeric(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Date(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Timestamp(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Interval(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Text(mut cells) => match self.data_type.arrow() {
                arrow::datatypes::DataType::Struct(fields) => {
                    let texts: ArrayRef = Arc::new(cells.finish());
                    Arc::new(StructArray::new(fields, vec![texts.clone()], texts.nulls().cloned()))
                }
                _ => Arc::new(cells.finish()),
            },
            TypedBuilder::Jsonb(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Bytea(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Fixed(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Time(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Record(fields, mut nulls) => {
                let arrow::datatypes::DataType::Struct(names) = self.data_type.arrow() else {
                    unreachable!("a record is a struct")
                };
                Arc::new(StructArray::new(names, fields.into_iter().map(Self::finish).collect(), nulls.finish()))
            }
            TypedBuilder::Geometry(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Geography(mut cells) => Arc::new(cells.finish()),
            TypedBuilder::Array(elements, lengths, mut nulls) => {
                let field = Arc::new(Field::new_list_field(elements.data_type.arrow(), true));
                Arc::new(ListArray::new(field, OffsetBuffer::from_lengths(lengths), elements.finish(), nulls.finish()))
            }
        }
    }

    /// An array of some values.
    pub fn collect<'a>(data_type: &Type, values: impl IntoIterator<Item = Result<Value<'a>>>) -> Result<ArrayRef> {
        let values = values.into_iter();
        let mut builder = Self::new(data_type, values.size_hint().0);
        for value in values {
            builder.push(&value?)?;
        }
        Ok(builder.finish())
    }
}

fn check_room(existing: &[u8], more: usize) -> Result<()> {
    if existing.len() + more > MAX_COLUMN_BYTES {
        bail!(ProgramLimitExceeded, "a batch of rows holds more than 1 GB in one column");
    }
    Ok(())
}
