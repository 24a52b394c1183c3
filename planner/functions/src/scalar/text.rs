//! Terms and CONTAINS, and the string functions whose DataFusion versions differ from PostgreSQL's.

use stardb_storage::interrupt;
use stardb_storage::text::{distinct_terms, for_each_term};
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use crate::function::{Args, FunctionRegistry};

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
        functions.add("||", signature, |args| Ok((args.as_text(0)? + &args.as_text(1)?).into()));
    }
    functions.add("||", "bytea, bytea -> bytea", |args| Ok([args[0].bytes(), args[1].bytes()].concat().into()));
    functions.add("concat", "any... -> text", |args| Ok(joined(&printed(args, 0), "", args)?.into())).takes_nulls();
    let with_separator = |args: &Args| {
        Ok((!args[0].is_null()).then(|| joined(&printed(args, 1), args[0].text(), args)).transpose()?.into())
    };
    functions.add("concat_ws", "text, any... -> text", with_separator).takes_nulls();
    functions.add("format", "text, any... -> text", format).takes_nulls();
    functions.add("length", "bytea -> int4", |args| Ok((args[0].bytes().len() as i64).into()));
    for name in ["length", "char_length", "character_length"] {
        functions.add(name, "text -> int4", |args| Ok((args[0].text().chars().count() as i64).into()));
    }
    for name in ["substr", "substring"] {
        functions.add(name, "text, int4, int4? -> text", |args| {
            let start = args[1].int();
            let length = args.get(2).map_or(i64::from(u32::MAX) * 2, Value::int);
            if length < 0 {
                bail!(SubstringError, "negative substring length not allowed");
            }
            let kept = args[0].text().chars().take((start + length - 1).max(0) as usize);
            Ok(kept.skip((start.max(1) - 1) as usize).collect::<String>().into())
        });
    }
    functions.add("substring", "text, text -> text", |args| {
        let found = pattern(args[1].text(), "")?.captures(args[0].text());
        Ok(found
            .and_then(|groups| groups.get(usize::from(groups.len() > 1)))
            .map(|group| group.as_str().to_owned())
            .into())
    });
    functions.add("regexp_replace", "text, text, text, text? -> text", regexp_replace);
    functions.add("regexp_split_to_array", "text, text -> text[]", |args| {
        Ok(pattern(args[1].text(), "")?.split(args[0].text()).map(str::to_owned).collect())
    });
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
    functions.add("encode", "bytea, text -> text", |args| match args[1].text() {
        "hex" => Ok(hex::encode(args[0].bytes()).into()),
        other => bail!(FeatureNotSupported, "the encoding \"{other}\" is not supported"),
    });
    functions.add("decode", "text, text -> bytea", |args| match (args[1].text(), hex::decode(args[0].text())) {
        ("hex", Ok(bytes)) => Ok(bytes.into()),
        ("hex", Err(error)) => bail!(InvalidParameterValue, "invalid hexadecimal data: {error}"),
        (other, _) => bail!(FeatureNotSupported, "the encoding \"{other}\" is not supported"),
    });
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
    let reserved =
        ["all", "and", "as", "end", "from", "group", "in", "order", "select", "table", "time", "to", "user", "where"];
    let plain = name.starts_with(|first: char| first.is_ascii_lowercase() || first == '_')
        && name.chars().all(|next| next.is_ascii_lowercase() || next.is_ascii_digit() || next == '_');
    if plain && !reserved.contains(&name) { name.to_owned() } else { stardb_syntax::quoted(name) }
}

fn quote_literal(text: &str) -> String {
    format!("{}'{}'", if text.contains('\\') { "E" } else { "" }, text.replace('\\', "\\\\").replace('\'', "''"))
}

fn format(args: &Args) -> Result<Value<'static>> {
    let Value::Text(template) = &args[0] else {
        return Ok(Value::Null);
    };
    let mut values = args
        .iter()
        .zip(args.types)
        .skip(1)
        .map(|(value, data_type)| (!value.is_null()).then(|| value.to_text(data_type, &args.locale())));
    let mut text = String::new();
    let mut characters = template.chars();
    while let Some(character) = characters.next() {
        let specifier = if character == '%' { characters.next() } else { Some('%') };
        match (specifier, specifier.filter(|specifier| *specifier != '%').map(|_| values.next())) {
            (Some('%'), _) => text.push(character),
            (Some('s'), Some(Some(value))) => text += &value.unwrap_or_default(),
            (Some('L'), Some(Some(value))) => text += &value.map_or("NULL".to_owned(), |value| quote_literal(&value)),
            (Some('I'), Some(Some(Some(value)))) => text += &quote_identifier(&value),
            (Some('I'), Some(Some(None))) => {
                bail!(NullValueNotAllowed, "null values cannot be formatted as an SQL identifier")
            }
            (Some('s' | 'L' | 'I'), _) => bail!(InvalidParameterValue, "too few arguments for format()"),
            _ => bail!(FeatureNotSupported, "format() supports only %s, %I, %L and %%"),
        }
    }
    Ok(text.into())
}

/// A compiled pattern. The last one is kept, since it is nearly always a constant.
fn pattern(source: &str, flags: &str) -> Result<regex::Regex> {
    thread_local!(static LAST: std::cell::RefCell<Option<regex::Regex>> = const { std::cell::RefCell::new(None) });
    if let Some(flag) = flags.chars().find(|flag| !"gi".contains(*flag)) {
        bail!(FeatureNotSupported, "the regular expression option \"{flag}\" is not supported");
    }
    let source = format!("(?s{}){source}", if flags.contains('i') { "i" } else { "" });
    LAST.with_borrow_mut(|last| match last {
        Some(compiled) if compiled.as_str() == source => Ok(compiled.clone()),
        _ => match regex::Regex::new(&source) {
            Ok(compiled) => Ok(last.insert(compiled).clone()),
            Err(error) => bail!(InvalidRegularExpression, "invalid regular expression: {error}"),
        },
    })
}

fn regexp_replace(args: &Args) -> Result<Value<'static>> {
    let flags = args.get(3).map_or("", Value::text);
    let expand = |groups: &regex::Captures| {
        let mut text = String::new();
        let mut characters = args[2].text().chars().peekable();
        interrupt::tick();
        while let Some(character) = characters.next() {
            interrupt::tick();
            match characters.next_if(|next| character == '\\' && matches!(next, '1'..='9' | '&' | '\\')) {
                None | Some('\\') => text.push(character),
                Some(group) => {
                    text += groups.get(group.to_digit(10).unwrap_or(0) as usize).map_or("", |group| group.as_str())
                }
            }
        }
        text
    };
    let limit = usize::from(!flags.contains('g'));
    Ok(pattern(args[1].text(), flags)?.replacen(args[0].text(), limit, expand).into_owned().into())
}
