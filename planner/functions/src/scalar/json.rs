//! Operators and functions on json and jsonb.

use stardb_storage::Type;
use stardb_types::value::json::{Json, normalised, quote};
use stardb_types::value::{Value, numeric};
use stardb_types::{Result, bail};

use crate::function::{Args, FunctionRegistry};

/// Writes JSON text, or gives NULL.
type Builder = fn(&Args) -> Result<Option<String>>;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for (kind, [extract_path, extract_path_text, type_of, length], [elements, element_texts, keys]) in [
        (
            "jsonb",
            ["jsonb_extract_path", "jsonb_extract_path_text", "jsonb_typeof", "jsonb_array_length"],
            ["jsonb_array_elements", "jsonb_array_elements_text", "jsonb_object_keys"],
        ),
        (
            "json",
            ["json_extract_path", "json_extract_path_text", "json_typeof", "json_array_length"],
            ["json_array_elements", "json_array_elements_text", "json_object_keys"],
        ),
    ] {
        for (as_json, as_text, path) in [
            ("->", "->>", "text"),
            ("->", "->>", "int4"),
            ("#>", "#>>", "text[]"),
            (extract_path, extract_path_text, "text..."),
        ] {
            let is_key = path == "text";
            let found = move |args: &Args| Ok(descend(args, is_key)?.map(|json| json.source().to_owned()).into());
            functions.add(as_json, &format!("{kind}, {path} -> {kind}"), found);
            let unquoted =
                move |args: &Args| Ok(descend(args, is_key)?.map(Json::unquoted).transpose()?.flatten().into());
            functions.add(as_text, &format!("{kind}, {path} -> text"), unquoted);
        }
        functions.add(type_of, &format!("{kind} -> text"), |args| Ok(document(args, 0)?.kind().into()));
        functions.add(length, &format!("{kind} -> int4"), |args| Ok((array_elements(args)?.len() as i64).into()));
        functions
            .add(elements, &format!("{kind} -> {kind}[]"), |args| {
                Ok(array_elements(args)?.into_iter().map(|element| element.source().to_owned()).collect())
            })
            .returns_set();
        functions
            .add(element_texts, &format!("{kind} -> text[]"), |args| {
                array_elements(args)?.into_iter().map(Json::unquoted).collect()
            })
            .returns_set();
        functions
            .add(keys, &format!("{kind} -> text[]"), |args| match document(args, 0)?.members() {
                Some(members) => Ok(members.into_iter().map(|(name, _)| name).collect()),
                None => bail!(InvalidParameterValue, "cannot list the keys of a JSON value that is not an object"),
            })
            .returns_set();
    }
    for (names, outer) in [(["@>", "jsonb_contains"], 0), (["<@", "jsonb_contained"], 1)] {
        for name in names {
            functions.add(name, "jsonb, jsonb -> bool", move |args| {
                Ok(contains(document(args, outer)?, document(args, 1 - outer)?, true).into())
            });
        }
    }
    // Drivers that take `?` for a parameter need the names.
    for [one, any, all] in [["?", "?|", "?&"], ["jsonb_exists", "jsonb_exists_any", "jsonb_exists_all"]] {
        functions.add(one, "jsonb, text -> bool", |args| Ok(has_key(document(args, 0)?, &args[1]).into()));
        for (name, settling) in [(any, true), (all, false)] {
            functions.add(name, "jsonb, text[] -> bool", move |args| {
                let document = document(args, 0)?;
                let mut keys = args[1].elements().iter().filter(|key| !key.is_null());
                Ok((keys.any(|key| has_key(document, key) == settling) == settling).into())
            });
        }
    }
    functions.add("||", "jsonb, jsonb -> jsonb", |args| concatenate(document(args, 0)?, document(args, 1)?));

    for (name, parameters) in [("row_to_json", "any, bool? -> json"), ("array_to_json", "same[], bool? -> json")] {
        functions.add(name, parameters, |args| {
            let text = to_json(args, 0)?;
            let json = Json::parse(&text)?;
            Ok(match (args.get(1).is_some_and(Value::bool), json.members(), json.elements()) {
                (true, Some(members), _) => format!(
                    "{{{}}}",
                    members
                        .iter()
                        .map(|(name, value)| format!("{}:{}", quote(name), value.source()))
                        .collect::<Vec<_>>()
                        .join(",\n ")
                ),
                (true, _, Some(elements)) => {
                    format!("[{}]", elements.into_iter().map(Json::source).collect::<Vec<_>>().join(",\n "))
                }
                _ => text.clone(),
            }
            .into())
        });
    }

    let builders: [(&str, &str, &str, Builder); 7] = [
        ("to_json", "to_jsonb", "any", |args| (!args[0].is_null()).then(|| to_json(args, 0)).transpose()),
        ("json_build_array", "jsonb_build_array", "any...", |args| {
            let elements = (0..args.len()).map(|position| to_json(args, position));
            Ok(Some(format!("[{}]", elements.collect::<Result<Vec<_>>>()?.join(", "))))
        }),
        ("json_build_object", "jsonb_build_object", "any...", build_object),
        ("json_object_agg of", "jsonb_object_agg of", "same[]", |args| {
            let (Value::Array(pairs), Type::Record(types)) =
                (&args[0], stardb_types::value::element_type(&args.types[0]))
            else {
                return Ok(None);
            };
            let members = pairs.iter().map(Value::elements).map(|pair| {
                Ok(format!(
                    "{} : {}",
                    quote(&key(&pair[0], &types[0].1, args)?),
                    pair[1].to_json(&types[1].1, Some(&args.locale()))?
                ))
            });
            Ok(Some(format!("{{ {} }}", members.collect::<Result<Vec<_>>>()?.join(", "))))
        }),
        ("json_object", "jsonb_object", "text[]", |args| match &args[0] {
            Value::Array(texts) if texts.len() % 2 == 1 => {
                bail!(ArraySubscriptError, "array must have even number of elements")
            }
            Value::Array(texts) => object_of_texts(texts.iter().step_by(2).zip(texts.iter().skip(1).step_by(2)), args),
            _ => Ok(None),
        }),
        ("json_object", "jsonb_object", "text[], text[]", |args| match &args[..] {
            [Value::Array(keys), Value::Array(values)] if keys.len() != values.len() => {
                bail!(ArraySubscriptError, "mismatched array dimensions")
            }
            [Value::Array(keys), Value::Array(values)] => object_of_texts(keys.iter().zip(values), args),
            _ => Ok(None),
        }),
        ("json_agg of", "jsonb_agg of", "same[]", |args| {
            let (Value::Array(elements), Type::Array(element_type)) = (&args[0], &args.types[0]) else {
                return Ok(None);
            };
            let elements = elements.iter().map(|element| element.to_json(element_type, Some(&args.locale())));
            let separator = if matches!(**element_type, Type::Record(_)) { ", \n " } else { ", " };
            Ok(Some(format!("[{}]", elements.collect::<Result<Vec<_>>>()?.join(separator))))
        }),
    ];
    for (json, jsonb, parameters, build) in builders {
        functions.add(json, &format!("{parameters} -> json"), move |args| Ok(build(args)?.into())).takes_nulls();
        let normal = move |args: &Args| Ok(build(args)?.as_deref().map(normalised).transpose()?.into());
        functions.add(jsonb, &format!("{parameters} -> jsonb"), normal).takes_nulls();
    }
}

pub(super) fn document<'a>(args: &'a Args, position: usize) -> Result<Json<'a>> {
    match args.types[position] {
        Type::Json | Type::Jsonb => Ok(Json::of_value(args[position].text())),
        _ => Json::parse(args[position].text()),
    }
}

fn to_json(args: &Args, position: usize) -> Result<String> {
    args[position].to_json(&args.types[position], Some(&args.locale()))
}

fn array_elements<'a>(args: &'a Args) -> Result<Vec<Json<'a>>> {
    match document(args, 0)?.elements() {
        Some(elements) => Ok(elements),
        None => bail!(InvalidParameterValue, "the JSON value is not an array"),
    }
}

/// Follows a key, an index, or a path whose steps may be either.
fn descend<'a>(args: &'a Args, is_key: bool) -> Result<Option<Json<'a>>> {
    let root = document(args, 0)?;
    let path = match &args[1..] {
        // A jsonb scalar is kept as an array of one.
        [Value::Int(0 | -1)] if args.types[0] == Type::Jsonb && !matches!(root.kind(), "array" | "object") => {
            return Ok(Some(root));
        }
        [Value::Int(index)] => return Ok(root.element(*index)),
        [Value::Text(key)] if is_key => return Ok(root.member(key)),
        [Value::Array(path)] => path,
        path => path,
    };
    Ok(path.iter().try_fold(root, |json, step| match step {
        Value::Text(step) => json.member(step).or_else(|| json.element(step.parse().ok()?)),
        _ => None,
    }))
}

fn contains(outer: Json, inner: Json, at_top: bool) -> bool {
    stardb_storage::interrupt::tick();
    match (outer.kind(), inner.kind()) {
        ("object", "object") => {
            let mut members = inner.members().into_iter().flatten();
            members.all(|(name, wanted)| outer.member(&name).is_some_and(|found| contains(found, wanted, false)))
        }
        ("array", kind) if kind == "array" || at_top && kind != "object" => {
            let elements = outer.elements().unwrap_or_default();
            let mut wanted = inner.elements().unwrap_or_else(|| vec![inner]).into_iter();
            wanted.all(|wanted| elements.iter().any(|found| contains(*found, wanted, false)))
        }
        ("number", "number") => numeric::parse(outer.source()).ok() == numeric::parse(inner.source()).ok(),
        _ => outer.source() == inner.source(),
    }
}

fn has_key(json: Json, key: &Value) -> bool {
    stardb_storage::interrupt::check();
    let quoted = quote(key.text());
    json.member(key.text()).is_some()
        || json.elements().unwrap_or_else(|| vec![json]).iter().any(|element| element.source() == quoted)
}

pub(super) fn object(members: impl Iterator<Item = (impl AsRef<str>, String)>, colon: &str) -> String {
    format!(
        "{{{}}}",
        members.map(|(name, value)| format!("{}{colon}{value}", quote(name.as_ref()))).collect::<Vec<_>>().join(", ")
    )
}

fn rebuilt(members: impl Iterator<Item = (impl AsRef<str>, impl ToString)>) -> Result<Value<'static>> {
    Ok(normalised(&object(members.map(|(name, value)| (name, value.to_string())), ":"))?.into())
}

fn concatenate(left: Json, right: Json) -> Result<Value<'static>> {
    if let (Some(left), Some(right)) = (left.members(), right.members()) {
        return rebuilt(left.into_iter().chain(right).map(|(name, value)| (name, value.source())));
    }
    let elements = [left, right].into_iter().flat_map(|json| json.elements().unwrap_or_else(|| vec![json]));
    Ok(format!("[{}]", elements.map(Json::source).collect::<Vec<_>>().join(", ")).into())
}

fn build_object(args: &Args) -> Result<Option<String>> {
    if !args.len().is_multiple_of(2) {
        bail!(InvalidParameterValue, "argument list must have even number of elements");
    }
    let members = (0..args.len()).step_by(2).map(|key| match args[key] {
        Value::Null => bail!(InvalidParameterValue, "argument {} cannot be null", key + 1),
        _ => Ok((self::key(&args[key], &args.types[key], args)?, to_json(args, key + 1)?)),
    });
    Ok(Some(object(members.collect::<Result<Vec<_>>>()?.into_iter(), " : ")))
}

/// A value as the key of an object's member.
fn key(value: &Value, data_type: &Type, args: &Args) -> Result<String> {
    match (value, data_type) {
        (Value::Null, _) => bail!(NullValueNotAllowed, "null value not allowed for object key"),
        (_, Type::Array(_) | Type::Record(_) | Type::Json | Type::Jsonb) => {
            bail!(InvalidParameterValue, "key value must be scalar, not array, composite, or json")
        }
        _ => Ok(Json::parse(&value.to_json(data_type, Some(&args.locale()))?)?.unquoted()?.unwrap_or_default().into()),
    }
}

fn object_of_texts<'a>(
    pairs: impl Iterator<Item = (&'a Value<'a>, &'a Value<'a>)>,
    args: &Args,
) -> Result<Option<String>> {
    let members = pairs.map(|(name, value)| Ok((key(name, &Type::Text, args)?, value.to_json(&Type::Text, None)?)));
    Ok(Some(object(members.collect::<Result<Vec<_>>>()?.into_iter(), " : ")))
}
