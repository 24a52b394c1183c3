//! The functions that change a JSON document, and those that turn one into rows or print it.

use stardb_storage::{Type, interrupt};
use stardb_types::value::json::{Json, normalised, quote};
use stardb_types::value::{Locale, Value, element_type};
use stardb_types::{Result, bail};

use super::json::{document, object};
use crate::function::{Args, FunctionRegistry};

const MAX_DEPTH: usize = 128;

/// What happens at the end of a path.
#[derive(Clone, Copy)]
enum Edit<'a> {
    Set { value: &'a str, creates: bool },
    Insert { value: &'a str, is_after: bool },
    Delete,
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    let flag = |args: &Args, default: bool| args.get(3).map_or(default, Value::bool);
    functions
        .add("jsonb_set", "jsonb, text[], jsonb, bool? -> jsonb", move |args| {
            edit(args, Edit::Set { value: args[2].text(), creates: flag(args, true) })
        })
        .named(&[("jsonb_in", ""), ("path", ""), ("replacement", ""), ("create_if_missing", "true")]);
    functions
        .add("jsonb_insert", "jsonb, text[], jsonb, bool? -> jsonb", move |args| {
            edit(args, Edit::Insert { value: args[2].text(), is_after: flag(args, false) })
        })
        .named(&[("jsonb_in", ""), ("path", ""), ("replacement", ""), ("insert_after", "false")]);
    for name in ["#-", "jsonb_delete_path"] {
        functions.add(name, "jsonb, text[] -> jsonb", |args| edit(args, Edit::Delete));
    }
    for name in ["-", "jsonb_delete"] {
        functions.add(name, "jsonb, text -> jsonb", |args| without(document(args, 0)?, &args[1..]));
        functions.add(name, "jsonb, text[] -> jsonb", |args| without(document(args, 0)?, args[1].elements()));
        functions.add(name, "jsonb, int4 -> jsonb", |args| match document(args, 0)? {
            array if array.kind() == "array" => {
                Ok(edited(array, &[args[1].int().to_string().into()], 1, Edit::Delete)?.into())
            }
            other => bail!(InvalidParameterValue, "cannot delete from {} using integer index", other.kind()),
        });
    }
    functions.add("json_strip_nulls", "json -> json", |args| Ok(without_nulls(document(args, 0)?, 0)?.into()));
    functions.add("jsonb_strip_nulls", "jsonb -> jsonb", |args| {
        Ok(normalised(&without_nulls(document(args, 0)?, 0)?)?.into())
    });
    functions.add("jsonb_pretty", "jsonb -> text", |args| Ok(pretty(document(args, 0)?, 0).into()));

    let pairs = |types: &[Type], _: &[_]| pairs_of(types[0].clone());
    for (kind, each, each_text, record, recordset) in [
        ("jsonb", "jsonb_each", "jsonb_each_text", "jsonb_populate_record", "jsonb_populate_recordset"),
        ("json", "json_each", "json_each_text", "json_populate_record", "json_populate_recordset"),
    ] {
        let signature = format!("{kind} -> text[]");
        functions
            .add(each, &signature, |args| members(args, |value| Ok(Some(value.source().to_owned()))))
            .returns_set()
            .returning(pairs);
        functions
            .add(each_text, &signature, |args| members(args, |value| Ok(value.unquoted()?.map(String::from))))
            .returns_set()
            .returning(|_, _| pairs_of(Type::Text));
        let populated = |args: &Args, json: Json| match &args.types[0] {
            record @ Type::Record(_) if json.kind() == "object" => converted(json, record, &args[0], &args.locale()),
            Type::Record(_) => bail!(InvalidParameterValue, "cannot make a record of a JSON {}", json.kind()),
            _ => bail!(DatatypeMismatch, "the first argument must be a row type"),
        };
        let one = move |args: &Args| {
            if args[1].is_null() { Ok(args[0].clone().into_owned()) } else { populated(args, document(args, 1)?) }
        };
        functions.add(record, &format!("same, {kind} -> same"), one).takes_nulls();
        let many =
            move |args: &Args| match (!args[1].is_null()).then(|| document(args, 1)).transpose()?.map(Json::elements) {
                None => Ok(Value::Null),
                Some(Some(elements)) => elements.into_iter().map(|element| populated(args, element)).collect(),
                Some(None) => bail!(InvalidParameterValue, "cannot make records of a JSON value that is not an array"),
            };
        functions.add(recordset, &format!("same, {kind} -> same[]"), many).takes_nulls().returns_set();
    }
}

fn pairs_of(value: Type) -> Type {
    Type::array_of(Type::Record([("key".to_owned(), Type::Text), ("value".to_owned(), value)].into()))
}

fn members(args: &Args, text: fn(Json) -> Result<Option<String>>) -> Result<Value<'static>> {
    let Some(members) = document(args, 0)?.members() else {
        bail!(InvalidParameterValue, "cannot list the members of a JSON value that is not an object");
    };
    members.into_iter().map(|(name, value)| Ok(Value::Array(vec![name.into(), text(value)?.into()]))).collect()
}

/// A JSON value as one of some type. A record takes the fields that the object lacks from `base`.
fn converted(json: Json, to: &Type, base: &Value, locale: &Locale) -> Result<Value<'static>> {
    interrupt::tick();
    match (to, json.kind()) {
        (_, "null") => Ok(Value::Null),
        (Type::Json | Type::Jsonb, _) => Ok(Value::parse(json.source(), to, locale)?.into_owned()),
        (Type::Record(fields), "object") => {
            let members = json.members().unwrap_or_default();
            let field = |(position, (name, data_type)): (usize, &(String, Type))| {
                let base = if base.is_null() { &Value::Null } else { &base.elements()[position] };
                let member = members.iter().rfind(|(known, _)| known == name);
                member.map_or(Ok(base.clone().into_owned()), |(_, value)| converted(*value, data_type, base, locale))
            };
            fields.iter().enumerate().map(field).collect()
        }
        (Type::Array(_), "array") => {
            let elements = json.elements().unwrap_or_default().into_iter();
            let element = |element: Json| match element.kind() {
                "array" => Err(stardb_types::Error::unsupported("an array of more than one dimension")),
                _ => converted(element, element_type(to), &Value::Null, locale),
            };
            elements.map(element).collect()
        }
        (Type::Array(_), kind) if kind != "string" => bail!(InvalidTextRepresentation, "expected JSON array"),
        _ => Ok(Value::parse(&json.unquoted()?.unwrap_or_default(), to, locale)?.into_owned()),
    }
}

fn edit(args: &Args, edit: Edit) -> Result<Value<'static>> {
    let json = document(args, 0)?;
    if !matches!(json.kind(), "array" | "object") {
        bail!(
            InvalidParameterValue,
            "cannot {} path in scalar",
            if matches!(edit, Edit::Delete) { "delete" } else { "set" }
        );
    }
    Ok(normalised(&edited(json, args[1].elements(), 1, edit)?)?.into())
}

/// `step` is the number of the path's first element, for errors.
fn edited(json: Json, path: &[Value], step: usize, edit: Edit) -> Result<String> {
    interrupt::tick();
    let [first, rest @ ..] = path else { return Ok(json.source().to_owned()) };
    let Value::Text(first) = first else { bail!(NullValueNotAllowed, "path element at position {step} is null") };
    let created = match edit {
        Edit::Set { value, creates: true } | Edit::Insert { value, .. } if rest.is_empty() => Some(value.to_owned()),
        _ => None,
    };
    let changed = |old: Json| match edit {
        _ if !rest.is_empty() => edited(old, rest, step + 1, edit).map(Some),
        Edit::Set { value, .. } => Ok(Some(value.to_owned())),
        Edit::Insert { .. } => bail!(InvalidParameterValue, "cannot replace existing key"),
        Edit::Delete => Ok(None),
    };
    if let Some(members) = json.members() {
        let new = json.member(first).map_or(Ok(created), changed)?.map(|value| (first.clone(), value));
        let kept = members
            .into_iter()
            .filter(|(name, _)| name != first)
            .map(|(name, value)| (name, value.source().to_owned()));
        return Ok(object(kept.chain(new), ":"));
    }
    let Some(elements) = json.elements() else { return Ok(json.source().to_owned()) };
    let Ok(index) = first.trim_ascii_start().parse::<i32>() else {
        bail!(InvalidTextRepresentation, "path element at position {step} is not an integer: \"{first}\"");
    };
    let mut texts: Vec<_> = elements.iter().map(|element| element.source().to_owned()).collect();
    let position = if index < 0 { i64::from(index) + texts.len() as i64 } else { index.into() };
    match (usize::try_from(position).ok().filter(|position| *position < texts.len()), edit) {
        (None, _) if position < 0 => _ = texts.splice(0..0, created),
        (None, _) => texts.extend(created),
        (Some(position), Edit::Insert { value, is_after }) if rest.is_empty() => {
            texts.insert(position + usize::from(is_after), value.to_owned())
        }
        (Some(position), _) => _ = texts.splice(position..=position, changed(elements[position])?),
    }
    Ok(format!("[{}]", texts.join(", ")))
}

/// An object without some keys, or an array without some strings.
fn without(json: Json, keys: &[Value]) -> Result<Value<'static>> {
    let keys: std::collections::HashSet<_> =
        keys.iter().filter(|key| !key.is_null()).map(|key| quote(key.text())).collect();
    Ok(match (json.members(), json.elements()) {
        (Some(members), _) => {
            let kept = members.into_iter().filter(|(name, _)| !keys.contains(&quote(name)));
            object(kept.map(|(name, value)| (name, value.source().to_owned())), ": ")
        }
        (_, Some(elements)) => {
            let kept: Vec<_> =
                elements.into_iter().map(Json::source).filter(|element| !keys.contains(*element)).collect();
            format!("[{}]", kept.join(", "))
        }
        _ => bail!(InvalidParameterValue, "cannot delete from scalar"),
    }
    .into())
}

fn without_nulls(json: Json, depth: usize) -> Result<String> {
    interrupt::tick();
    if depth > MAX_DEPTH {
        bail!(ProgramLimitExceeded, "a JSON value nests deeper than {MAX_DEPTH}");
    }
    let inner = |value: Json| without_nulls(value, depth + 1);
    Ok(match json.kind() {
        "object" => {
            let kept = json.members().into_iter().flatten().filter(|(_, value)| value.kind() != "null");
            format!(
                "{{{}}}",
                kept.map(|(name, value)| Ok(format!("{}:{}", quote(&name), inner(value)?)))
                    .collect::<Result<Vec<_>>>()?
                    .join(",")
            )
        }
        "array" => {
            format!("[{}]", json.elements().into_iter().flatten().map(inner).collect::<Result<Vec<_>>>()?.join(","))
        }
        _ => json.source().to_owned(),
    })
}

fn pretty(json: Json, depth: usize) -> String {
    interrupt::tick();
    let (brackets, lines): (_, Vec<_>) = match json.kind() {
        "object" => (
            ['{', '}'],
            json.members()
                .into_iter()
                .flatten()
                .map(|(name, value)| format!("{}: {}", quote(&name), pretty(value, depth + 1)))
                .collect(),
        ),
        "array" => {
            (['[', ']'], json.elements().into_iter().flatten().map(|element| pretty(element, depth + 1)).collect())
        }
        _ => return json.source().to_owned(),
    };
    let indent = "    ".repeat(depth);
    let lines: Vec<_> = lines.iter().map(|line| format!("\n{indent}    {line}")).collect();
    format!("{}{}\n{indent}{}", brackets[0], lines.join(","), brackets[1])
}
