//! The operators and functions that match a pattern.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::{Type, interrupt};
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::like;
use super::order::quantified;
use super::pattern::{Pattern, compiled};
use super::preferred::Groups;
use crate::function::{Args, FunctionRegistry};

pub(super) fn register(functions: &mut FunctionRegistry) {
    let operators = [
        ["~", "~ ANY", "~ ALL"],
        ["~*", "~* ANY", "~* ALL"],
        ["!~", "!~ ANY", "!~ ALL"],
        ["!~*", "!~* ANY", "!~* ALL"],
        ["~~", "~~ ANY", "~~ ALL"],
        ["~~*", "~~* ANY", "~~* ALL"],
        ["!~~", "!~~ ANY", "!~~ ALL"],
        ["!~~*", "!~~* ANY", "!~~* ALL"],
    ];
    for [name, any, all] in operators {
        let is_wanted = !name.starts_with('!');
        let flags = if name.ends_with('*') { "i" } else { "" };
        let is_like = name.contains("~~");
        let holds = move |text: &Value, source: &Value| {
            let (text, source) = (text.text(), source.text());
            let is_match = match (is_like, flags) {
                (true, "") => like::is_like(text, source)?,
                (true, _) => like::is_like(&text.to_lowercase(), &source.to_lowercase())?,
                (false, _) => compiled(source, flags)?.is_match(text)?,
            };
            Ok(is_match == is_wanted)
        };
        let operator =
            functions.add(name, "text, text -> bool", move |args| holds(&args[0], &args[1]).map(Value::Bool));
        operator.kernel(move |columns, _| match is_like {
            true => like::match_column(columns, !flags.is_empty(), is_wanted),
            false => match_column(columns, flags, is_wanted),
        });
        for (name, settling) in [(any, true), (all, false)] {
            functions
                .add(name, "text, text[] -> bool", move |args| {
                    quantified(args, settling, |source| holds(&args[0], source))
                })
                .takes_nulls();
        }
    }
    functions.add("like_escape", "text, text -> text", |args| {
        Ok(like::with_backslashes(args[0].text(), args[1].text())?.into())
    });
    functions.add("similar_to_escape", "text, text? -> text", |args| {
        Ok(like::of_similar(args[0].text(), args.get(1).map_or("\\", Value::text))?.into())
    });
    functions.add("substring", "text, text -> text", |args| first_group(args[0].text(), args[1].text()));
    functions.add("substring", "text, text, text -> text", |args| {
        first_group(args[0].text(), &like::of_similar(args[1].text(), args[2].text())?)
    });

    functions.add("regexp_like", "text, text, text? -> bool", |args| {
        Ok(without_global(args, 2)?.is_match(args[0].text())?.into())
    });
    functions.add("regexp_match", "text, text, text? -> text[]", |args| {
        let found = without_global(args, 2)?.matches(args[0].text(), 0).next().transpose()?;
        Ok(found.map(|(_, groups)| captured(args[0].text(), &groups)).into())
    });
    let all_matches = |args: &Args| {
        let flags = args.get(2).map_or("", Value::text);
        let pattern = compiled(args[1].text(), flags)?;
        let found = pattern.matches(args[0].text(), 0).take(if flags.contains('g') { usize::MAX } else { 1 });
        found.map(|found| Ok(Value::Array(vec![captured(args[0].text(), &found?.1)]))).collect()
    };
    let wrapped =
        |_: &[Type], _: &[_]| Type::array_of(Type::Record([(String::new(), Type::array_of(Type::Text))].into()));
    functions.add("regexp_matches", "text, text, text? -> text[]", all_matches).returns_set().returning(wrapped);
    functions.add("regexp_count", "text, text, int4?, text? -> int4", |args| {
        let pattern = without_global(args, 3)?;
        Ok(pattern
            .matches(args[0].text(), start(args, 2)?)
            .try_fold(0_i64, |count, found| found.map(|_| count + 1))?
            .into())
    });
    functions.add("regexp_substr", "text, text, int4?, int4?, text?, int4? -> text", |args| {
        Ok(nth_group(args, 4)?.map(|group| args[0].text()[group].to_owned()).into())
    });
    functions.add("regexp_instr", "text, text, int4?, int4?, int4?, text?, int4? -> int4", |args| {
        let is_end = at_least(args, 4, "endoption", 0, 1)? == 1;
        let byte = nth_group(args, 5)?.map(|group| if is_end { group.end } else { group.start });
        Ok(byte.map_or(0, |byte| args[0].text()[..byte].chars().count() as i64 + 1).into())
    });
    functions.add("regexp_replace", "text, text, text, text? -> text", |args| {
        let flags = args.get(3).map_or("", Value::text);
        replace(args, flags, 0, usize::from(!flags.contains('g')))
    });
    functions.add("regexp_replace", "text, text, text, int4, int4?, text? -> text", |args| {
        let nth = if args.len() > 4 { at_least(args, 4, "n", 0, i64::MAX)? } else { 1 };
        replace(args, args.get(5).map_or("", Value::text), start(args, 3)?, nth)
    });
    functions.add("regexp_split_to_array", "text, text, text? -> text[]", split);
    functions.add("regexp_split_to_table", "text, text, text? -> text[]", split).returns_set();
}

/// Matches a column with a constant pattern.
fn match_column(columns: &[ColumnarValue], flags: &str, is_wanted: bool) -> Result<Option<ArrayRef>> {
    let [ColumnarValue::Array(texts), ColumnarValue::Scalar(source)] = columns else { return Ok(None) };
    let (Some(texts), Some(Some(source))) = (texts.as_string_opt::<i32>(), source.try_as_str()) else {
        return Ok(None);
    };
    let pattern = compiled(source, flags)?;
    let test = |text: &str| {
        interrupt::tick();
        Ok(pattern.is_match(text)? == is_wanted)
    };
    Ok(Some(Arc::new(texts.iter().map(|text| text.map(test).transpose()).collect::<Result<BooleanArray>>()?)))
}

fn without_global(args: &Args, flags: usize) -> Result<Rc<Pattern>> {
    let flags = args.get(flags).map_or("", Value::text);
    if flags.contains('g') {
        bail!(InvalidParameterValue, "this function does not support the \"global\" option");
    }
    compiled(args[1].text(), flags)
}

/// An optional number, whose default is the least that it may be.
fn at_least(args: &Args, position: usize, name: &str, least: i64, most: i64) -> Result<usize> {
    match args.get(position).map_or(least, Value::int) {
        value if (least..=most).contains(&value) => Ok(value as usize),
        value => bail!(InvalidParameterValue, "invalid value for parameter \"{name}\": {value}"),
    }
}

/// The byte of the character at which an argument says to start.
fn start(args: &Args, position: usize) -> Result<usize> {
    let text = args[0].text();
    let mut starts = text.char_indices().map(|(byte, _)| byte).chain([text.len()]);
    Ok(starts.nth(at_least(args, position, "start", 1, i64::MAX)? - 1).unwrap_or(usize::MAX))
}

/// A group of the nth match. The number of the group follows the flags.
fn nth_group(args: &Args, flags: usize) -> Result<Option<Range<usize>>> {
    let nth = at_least(args, 3, "n", 1, i64::MAX)?;
    let group = at_least(args, flags + 1, "subexpr", 0, i64::MAX)?;
    let found = without_global(args, flags)?.matches(args[0].text(), start(args, 2)?).nth(nth - 1).transpose()?;
    // A pattern without groups is its own first group.
    Ok(found
        .and_then(|(_, groups)| groups.get(if groups.len() == 1 && group == 1 { 0 } else { group }).cloned().flatten()))
}

/// The texts of a match's groups, or the whole match if it has none.
fn captured(text: &str, groups: &Groups) -> Value<'static> {
    groups[usize::from(groups.len() > 1)..]
        .iter()
        .map(|group| group.clone().map(|group| text[group].to_owned()))
        .collect()
}

fn first_group(text: &str, source: &str) -> Result<Value<'static>> {
    let found = compiled(source, "")?.matches(text, 0).next().transpose()?;
    Ok(found.map(|(_, groups)| captured(text, &groups).elements()[0].clone()).into())
}

/// Replaces the nth match, or all if that is 0.
fn replace(args: &Args, flags: &str, from: usize, nth: usize) -> Result<Value<'static>> {
    let text = args[0].text();
    let pattern = compiled(args[1].text(), flags)?;
    let mut out = String::new();
    let mut copied = 0;
    for found in pattern.matches(text, from).skip(nth.saturating_sub(1)).take(if nth == 0 { usize::MAX } else { 1 }) {
        let (whole, groups) = found?;
        out += &text[copied..whole.start];
        copied = whole.end;
        let mut characters = args[2].text().chars().peekable();
        while let Some(character) = characters.next() {
            interrupt::tick();
            match characters.next_if(|next| character == '\\' && matches!(next, '1'..='9' | '&' | '\\')) {
                None | Some('\\') => out.push(character),
                Some(group) => {
                    out += groups
                        .get(group.to_digit(10).unwrap_or(0) as usize)
                        .cloned()
                        .flatten()
                        .map_or("", |group| &text[group])
                }
            }
        }
    }
    Ok((out + &text[copied..]).into())
}

/// An empty match does not split at either end of the text, nor right after another match.
fn split(args: &Args) -> Result<Value<'static>> {
    let text = args[0].text();
    let mut parts = Vec::new();
    let mut start = 0;
    for found in without_global(args, 2)?.matches(text, 0) {
        let (whole, _) = found?;
        if whole.start < text.len() && whole.end > start {
            parts.push(text[start..whole.start].to_owned());
        }
        start = if whole.start < text.len() { whole.end } else { start };
    }
    Ok(parts.into_iter().chain([text[start..].to_owned()]).collect())
}
