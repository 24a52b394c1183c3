//! From the names of types in SQL to [`Type`]s.

use stardb_storage::space::WGS84;
use stardb_storage::{MAX_NUMERIC_DIGITS, ShapeType, Type};
use stardb_types::{Error, Result, bail, type_oid};

use super::Parser;
use crate::ast::{ArrayElemTypeDef, CharacterLength, DataType, ExactNumberInfo, TimezoneInfo};
use crate::function_name;

const MAX_VARCHAR: u64 = 10_485_760;

pub fn parse_type(name: &str) -> Result<Type> {
    let parse = || resolve_type(&Parser::new(name)?.inner.parse_data_type()?);
    parse().map_err(Error::without_position)
}

/// The type of a column. Only a cast can round a time or cut an interval to some fields.
pub(super) fn column_type(written: &DataType) -> Result<Type> {
    match written {
        DataType::Time(Some(..6), _)
        | DataType::Timestamp(Some(..6), _)
        | DataType::Interval { fields: Some(_), .. }
        | DataType::Interval { precision: Some(..6), .. } => {
            Err(Error::unsupported(format_args!("a column of type {}", written.to_string().to_lowercase())))
        }
        DataType::Array(ArrayElemTypeDef::SquareBracket(element, _)) => {
            column_type(element).and_then(|_| resolve_type(written))
        }
        // PostgreSQL cuts a longer name short, where this refuses it.
        DataType::Custom(name, _) if function_name(name) == "name" => {
            Ok(Type::Varchar(Some(super::MAX_NAME_BYTES as u32)))
        }
        _ => resolve_type(written),
    }
}

/// The fields of an interval type, as in `DAY TO SECOND`.
pub fn interval_fields(names: &str) -> Option<crate::ast::IntervalFields> {
    use crate::ast::IntervalFields::*;
    let all = [
        Year,
        Month,
        Day,
        Hour,
        Minute,
        Second,
        YearToMonth,
        DayToHour,
        DayToMinute,
        DayToSecond,
        HourToMinute,
        HourToSecond,
        MinuteToSecond,
    ];
    all.into_iter().find(|fields| fields.to_string() == names)
}

pub fn resolve_type(written: &DataType) -> Result<Type> {
    Ok(match written {
        DataType::Bool | DataType::Boolean => Type::Bool,
        DataType::Int2(None) | DataType::SmallInt(None) => Type::Int2,
        DataType::Int(None) | DataType::Int4(None) | DataType::Integer(None) => Type::Int4,
        DataType::Int8(None) | DataType::BigInt(None) => Type::Int8,
        DataType::Real | DataType::Float4 | DataType::Float(ExactNumberInfo::Precision(1..=24)) => Type::Float4,
        DataType::Float(_) | DataType::Float8 | DataType::DoublePrecision => Type::Float8,
        DataType::Numeric(digits) | DataType::Decimal(digits) | DataType::Dec(digits) => match *digits {
            ExactNumberInfo::None => Type::NUMERIC,
            ExactNumberInfo::Precision(precision) => numeric(precision, 0)?,
            ExactNumberInfo::PrecisionAndScale(precision, scale) => numeric(precision, scale)?,
        },
        DataType::Text => Type::Text,
        DataType::Varchar(length) | DataType::CharacterVarying(length) | DataType::CharVarying(length) => {
            match length {
                None => Type::Varchar(None),
                Some(CharacterLength::IntegerLength { length: length @ 1..=MAX_VARCHAR, .. }) => {
                    Type::Varchar(Some(*length as u32))
                }
                Some(_) => bail!(InvalidParameterValue, "the length of a varchar must be between 1 and {MAX_VARCHAR}"),
            }
        }
        DataType::Bytea => Type::Bytea,
        DataType::Date => Type::Date,
        DataType::Time(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => Type::Time,
        DataType::Timestamp(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => Type::Timestamp,
        DataType::Timestamp(..) => Type::Timestamptz,
        DataType::Interval { .. } => Type::Interval,
        DataType::Uuid => Type::Uuid,
        DataType::JSON => Type::Json,
        DataType::JSONB => Type::Jsonb,
        DataType::Array(ArrayElemTypeDef::SquareBracket(element, _)) => match resolve_type(element)? {
            array @ Type::Array(_) => array,
            element => Type::array_of(element),
        },
        DataType::Custom(name, modifiers) => named(&function_name(name), modifiers)?,
        other => return Err(Error::unsupported(format_args!("type {}", other.to_string().to_lowercase()))),
    })
}

fn numeric(precision: u64, scale: i64) -> Result<Type> {
    if !(1..=MAX_NUMERIC_DIGITS.into()).contains(&precision) || !(0..=precision as i64).contains(&scale) {
        return Err(Error::unsupported(format_args!("numeric({precision},{scale})"))
            .hint(format_args!("The precision is 1 to {MAX_NUMERIC_DIGITS}, and the scale 0 to the precision.")));
    }
    Ok(Type::Numeric(Some((precision as u8, scale as i8))))
}

fn named(name: &str, modifiers: &[String]) -> Result<Type> {
    if name == "geometry" || name == "geography" {
        let kind = modifiers.first().map(|written| {
            ShapeType::named(written).ok_or_else(|| Error::unsupported(format_args!("geometry type {written}")))
        });
        let Ok(srid) = modifiers.get(1).map(|srid| srid.parse::<u16>()).transpose() else {
            bail!(InvalidParameterValue, "invalid SRID {}", modifiers[1]);
        };
        return match (name, srid.map(i32::from).filter(|srid| *srid != 0)) {
            ("geometry", srid) => Ok(Type::Geometry(kind.transpose()?, srid)),
            (_, None | Some(WGS84)) => Ok(Type::Geography(kind.transpose()?)),
            (_, Some(srid)) => Err(Error::unsupported(format_args!("geography with SRID {srid}"))),
        };
    }
    if let Some(element) =
        name.strip_prefix('_').filter(|element| type_oid::TYPES.iter().any(|entry| entry.name == *element))
    {
        return named(element, modifiers).map(Type::array_of);
    }
    let name = match name {
        "box3d" => "geometry",
        "h3index" => "text",
        other => other,
    };
    match type_oid::TYPES.iter().find(|entry| entry.name == name) {
        Some(entry) if modifiers.is_empty() => Ok(entry.data_type.clone()),
        _ if [
            "serial",
            "bigserial",
            "smallserial",
            "inet",
            "money",
            "xml",
            "point",
            "timetz",
            "int2vector",
            "oidvector",
            "macaddr",
            "macaddr8",
            "cidr",
            "tsvector",
            "tsquery",
            "jsonpath",
            "record",
        ]
        .contains(&name) =>
        {
            Err(Error::unsupported(format_args!("type {name}")))
        }
        _ => bail!(UndefinedObject, "type \"{name}\" does not exist"),
    }
}
