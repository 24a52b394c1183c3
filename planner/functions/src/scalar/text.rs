//! Terms and CONTAINS, and the string functions whose DataFusion versions differ from PostgreSQL's.

use stardb_storage::text::{distinct_terms, for_each_term};
use stardb_storage::{Type, interrupt};
use stardb_types::value::Value;
use stardb_types::{Result, bail};
use unicode_normalization::UnicodeNormalization;

use super::text_kernels;
use crate::function::{Args, FunctionRegistry};

const MAX_NAME_BYTES: usize = 63;
/// The keywords that PostgreSQL does not take for a name everywhere.
const RESERVED: &str = "all analyse analyze and any array as asc asymmetric authorization between bigint binary bit boolean \
    both case cast char character check coalesce collate collation column concurrently constraint create cross \
    current_catalog current_date current_role current_schema current_time current_timestamp current_user dec decimal \
    default deferrable desc distinct do else end except exists extract false fetch float for foreign freeze from full \
    grant greatest group grouping having ilike in initially inner inout int integer intersect interval into is isnull \
    join lateral leading least left like limit localtime localtimestamp national natural nchar none normalize not \
    notnull null nullif numeric offset on only or order out outer overlaps overlay placing position precision primary \
    real references returning right row select session_user setof similar smallint some substring symmetric table \
    tablesample then time timestamp to trailing treat trim true union unique user using values varchar variadic verbose \
    when where window with";
const MAX_TEXT_BYTES: usize = 256 << 20;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("terms", "text -> text[]", |args| Ok(distinct_terms(args[0].text()).into_iter().collect()));
    functions.add("CONTAINS", "text, text -> bool", |args| {
        let mut missing = distinct_terms(args[1].text());
        for_each_term(args[0].text(), |term| {
            interrupt::tick();
            missing.retain(|wanted| wanted != term);
        });
        Ok(missing.is_empty().into())
    });

    for signature in ["text, text -> text", "text, any -> text", "any, text -> text"] {
        functions
            .add("||", signature, |args| Ok([args.as_text(0)?, args.as_text(1)?].concat().into()))
            .kernel(text_kernels::concatenated);
    }

    functions.add("concat", "any... -> text", |args| Ok(joined(&printed(args, 0), "", args)?.into())).takes_nulls();
    let with_separator = |args: &Args| {
        Ok((!args[0].is_null()).then(|| joined(&printed(args, 1), args[0].text(), args)).transpose()?.into())
    };
    functions.add("concat_ws", "text, any... -> text", with_separator).takes_nulls();
    functions.add("format", "text, any... -> text", format).takes_nulls();

    for name in ["length", "char_length", "character_length"] {
        functions
            .add(name, "text -> int4", |args| Ok((args[0].text().chars().count() as i64).into()))
            .kernel(text_kernels::ascii_lengths);
    }
    for name in ["substr", "substring"] {
        functions.add(name, "text, int4, int4? -> text", |args| {
            let range = substring_range(args)?;
            Ok(args[0].text().chars().take(range.end).skip(range.start).collect::<String>().into())
        });
    }
    functions.add("repeat", "text, int4 -> text", |args| {
        let times = args[1].int().max(0) as usize;
        check_size(args[0].text().len() * times, args)?;
        Ok(args[0].text().repeat(times).into())
    });
    for name in ["lpad", "rpad"] {
        functions.add(name, "text, int4, text? -> text", move |args| {
            let width = args[1].int().max(0) as usize;
            let widest_fill = args.get(2).and_then(|fill| fill.text().chars().max()).map_or(1, char::len_utf8);
            check_size(width * widest_fill, args)?;
            let text: String = args[0].text().chars().take(width).collect();
            let fill: String =
                args.get(2).map_or(" ", Value::text).chars().cycle().take(width - text.chars().count()).collect();
            Ok(if name == "lpad" { fill + &text } else { text + &fill }.into())
        });
    }
    functions.add("replace", "text, text, text -> text", |args| {
        let text = args[0].text();
        let from = args[1].text();
        let to = args[2].text();
        check_size(text.matches(from).count() * to.len(), args)?;
        Ok(if from.is_empty() { text.to_owned() } else { text.replace(from, to) }.into())
    });
    functions.add("quote_ident", "text -> text", |args| Ok(quote_identifier(args[0].text()).into()));
    functions.add("quote_literal", "any -> text", |args| Ok(quote_literal(&args.as_text(0)?).into()));
    functions
        .add("quote_nullable", "any -> text", |args| {
            Ok(if args[0].is_null() { "NULL".to_owned() } else { quote_literal(&args.as_text(0)?) }.into())
        })
        .takes_nulls();
    functions.add("^@", "text, text -> bool", |args| Ok(args[0].text().starts_with(args[1].text()).into()));
    functions.add("to_hex", "int4 -> text", |args| Ok(format!("{:x}", args[0].int() as i32).into()));
    functions.add("to_hex", "int8 -> text", |args| Ok(format!("{:x}", args[0].int()).into()));
    functions.add("chr", "int4 -> text", |args| match u32::try_from(args[0].int()).ok().and_then(char::from_u32) {
        Some('\0') => bail!(ProgramLimitExceeded, "null character not permitted"),
        Some(character) => Ok(character.to_string().into()),
        None => bail!(ProgramLimitExceeded, "requested character not valid for encoding: {}", args[0].int()),
    });
    functions.add("name", "text -> text", |args| {
        Ok(args[0].text()[..args[0].text().floor_char_boundary(MAX_NAME_BYTES)].to_owned().into())
    });
    functions.add("normalize", "text, text? -> text", |args| Ok(normalized(args)?.into()));
    functions.add("is_normalized", "text, text? -> bool", |args| Ok((normalized(args)? == args[0].text()).into()));
    functions.add("joined values", "text[], text -> text", |args| {
        let texts = Vec::from_iter(args[0].elements().iter().filter(|text| !text.is_null()).map(Value::text));
        check_size(texts.len() * args[1].text().len(), args)?;
        Ok((!texts.is_empty()).then(|| texts.join(args[1].text())).into())
    });
    // The end of a `string_agg` whose separator varies, which is planned as an array of values with their separators.
    functions
        .add("string_agg of", "any -> text", |args| {
            let pairs = args[0].elements().iter().map(Value::elements).filter(|pair| !pair[0].is_null());
            let mut parts = pairs
                .flat_map(|pair| [&pair[1], &pair[0]])
                .skip(1)
                .filter(|part| !part.is_null())
                .inspect(|_| interrupt::tick())
                .peekable();
            Ok(match parts.peek() {
                Some(Value::Bytes(_)) => parts.flat_map(Value::bytes).copied().collect::<Vec<_>>().into(),
                Some(_) => parts.map(Value::text).collect::<String>().into(),
                None => Value::Null,
            })
        })
        .returning(|types, _| match stardb_types::value::element_type(&types[0]) {
            Type::Record(fields) => fields[0].1.clone(),
            _ => Type::Text,
        });
}

fn normalized(args: &Args) -> Result<String> {
    let characters = args[0].text().chars().inspect(|_| interrupt::tick());
    Ok(match args.get(1).map_or("NFC", Value::text).to_ascii_uppercase().as_str() {
        "NFC" => characters.nfc().collect(),
        "NFD" => characters.nfd().collect(),
        "NFKC" => characters.nfkc().collect(),
        "NFKD" => characters.nfkd().collect(),
        other => bail!(InvalidParameterValue, "invalid normalization form: {other}"),
    })
}

/// The positions, from 0, that a start and an optional length mean.
pub(super) fn substring_range(args: &Args) -> Result<std::ops::Range<usize>> {
    let start = args[1].int();
    let length = args.get(2).map_or(i64::from(u32::MAX) * 2, Value::int);
    if length < 0 {
        bail!(SubstringError, "negative substring length not allowed");
    }
    Ok((start.max(1) - 1) as usize..(start + length - 1).max(0) as usize)
}

fn check_size(bytes: usize, args: &crate::function::Args) -> Result<()> {
    if bytes > MAX_TEXT_BYTES {
        bail!(ProgramLimitExceeded, "requested length too large");
    }
    args.context.memory.check_room_for(bytes)?;
    interrupt::reserve(bytes);
    Ok(())
}

pub(super) fn joined(parts: &[String], separator: &str, args: &Args) -> Result<String> {
    let bytes: usize = parts.iter().map(|part| part.len() + separator.len()).sum();
    check_size(bytes.saturating_sub(separator.len()), args)?;
    Ok(parts.join(separator))
}

/// The arguments from a position on that are not NULL, as they are printed.
fn printed(args: &Args, first: usize) -> Vec<String> {
    let given = args.iter().zip(args.types).skip(first).filter(|(value, _)| !value.is_null());
    given.map(|(value, data_type)| value.to_text(data_type, &args.locale())).collect()
}

pub fn quote_identifier(name: &str) -> String {
    let plain = name.starts_with(|first: char| first.is_ascii_lowercase() || first == '_')
        && name.chars().all(|next| next.is_ascii_lowercase() || next.is_ascii_digit() || next == '_');
    if plain && RESERVED.split(' ').all(|word| word != name) { name.to_owned() } else { stardb_syntax::quoted(name) }
}

pub fn quote_literal(text: &str) -> String {
    format!("{}'{}'", if text.contains('\\') { "E" } else { "" }, text.replace('\\', "\\\\").replace('\'', "''"))
}

/// `format`, whose specifiers are `%[position$][-][width]` and then `s`, `I` or `L`.
fn format(args: &Args) -> Result<Value<'static>> {
    let Value::Text(template) = &args[0] else { return Ok(Value::Null) };
    let mut rest = &**template;
    let mut next = 1;
    let mut text = String::new();
    // The argument that a `position$` names, or else the one after the last.
    let mut argument = |position: Option<usize>| {
        next = position.unwrap_or(next) + 1;
        match next - 1 {
            0 => bail!(InvalidParameterValue, "format specifies argument 0, but arguments are numbered from 1"),
            position if position >= args.len() => bail!(InvalidParameterValue, "too few arguments for format()"),
            position => Result::<_>::Ok(
                (!args[position].is_null()).then(|| args[position].to_text(&args.types[position], &args.locale())),
            ),
        }
    };
    while let Some((before, after)) = rest.split_once('%') {
        interrupt::tick();
        text += before;
        if let Some(after) = after.strip_prefix('%') {
            text.push('%');
            rest = after;
            continue;
        }
        rest = after;
        let position = take_number(&mut rest, "$");
        let mut is_left = rest.starts_with('-');
        rest = rest.trim_start_matches('-');
        let mut width = take_number(&mut rest, "").unwrap_or(0);
        if let Some(after) = rest.strip_prefix('*') {
            rest = after;
            let given = argument(take_number(&mut rest, "$"))?;
            let given = given
                .map_or(Ok(0), |given| Value::parse(&given, &Type::Int4, &args.locale()).map(|width| width.int()))?;
            is_left |= given < 0;
            width = given.unsigned_abs() as usize;
        }
        let value = match (rest.chars().next(), argument(position)) {
            (Some('s'), value) => value?.unwrap_or_default(),
            (Some('L'), value) => value?.map_or("NULL".to_owned(), |value| quote_literal(&value)),
            (Some('I'), Ok(None)) => bail!(NullValueNotAllowed, "null values cannot be formatted as an SQL identifier"),
            (Some('I'), value) => quote_identifier(&value?.unwrap_or_default()),
            (Some(other), _) => bail!(InvalidParameterValue, "unrecognized format() type specifier \"{other}\""),
            (None, _) => bail!(InvalidParameterValue, "unterminated format() type specifier"),
        };
        rest = &rest[1..];
        check_size(text.len() + value.len() + width, args)?;
        let padding = " ".repeat(width.saturating_sub(value.chars().count()));
        text.extend(if is_left { [value, padding] } else { [padding, value] });
    }
    Ok((text + rest).into())
}

/// Takes the digits that come next, if `suffix` follows them.
fn take_number(rest: &mut &str, suffix: &str) -> Option<usize> {
    let after = rest.trim_start_matches(|digit: char| digit.is_ascii_digit());
    let number = rest[..rest.len() - after.len()].parse::<u32>().ok()?;
    *rest = after.strip_prefix(suffix)?;
    Some(number as usize)
}
