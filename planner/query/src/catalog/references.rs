//! `regclass` and the other types that stand for an entry of the catalog. A value is an oid, which the binder turns into
//! a name where a client or a cast to text gets it.

use stardb_functions::EvalContext;
use stardb_functions::function::{Args, FunctionRegistry};
use stardb_functions::scalar::text::quote_identifier;
use stardb_syntax::{ast, function_name, normalise, parse_expression, parse_type};
use stardb_types::value::Value;
use stardb_types::{Code, Result, bail, type_oid};

use super::add_function;
use super::constraints::Constraint;
use super::objects::{NAMESPACES, Object, namespace_oid, user_name, user_oid};
use super::routines::{PSEUDO_TYPES, format_type, routine, routine_oid};

/// Each type, with the function that gives the name for a value.
const KINDS: [(&str, &str); 7] = [
    ("regclass", "regclass name"),
    ("regtype", "regtype name"),
    ("regtype[]", "regtype[] name"),
    ("regnamespace", "regnamespace name"),
    ("regproc", "regproc name"),
    ("regrole", "regrole name"),
    ("vector", "vector text"),
];

/// The function for a cast to one of these types.
pub fn reference_type(written: &ast::DataType) -> Option<&'static str> {
    let name = match written {
        ast::DataType::Regclass => "regclass".to_owned(),
        ast::DataType::Custom(name, _) => function_name(name),
        ast::DataType::Array(ast::ArrayElemTypeDef::SquareBracket(element, _)) => {
            format!("{}[]", reference_type(element)?)
        }
        _ => return None,
    };
    KINDS.iter().map(|(kind, _)| *kind).find(|kind| *kind == name && kind.starts_with("reg"))
}

pub fn shown_by(kind: &str) -> Option<&'static str> {
    KINDS.iter().find(|(known, _)| *known == kind).map(|(_, function)| *function)
}

/// The parts of a name with dots and quotes.
pub(super) fn name_parts(text: &str) -> Option<Vec<String>> {
    match parse_expression(text).ok()? {
        ast::Expr::Identifier(name) => Some(vec![normalise(&name)]),
        ast::Expr::CompoundIdentifier(names) => Some(names.iter().map(normalise).collect()),
        _ => None,
    }
}

fn find_class(text: &str, context: &EvalContext) -> Option<u32> {
    let parts = name_parts(text)?;
    let name = parts.last()?;
    let schema = parts.iter().nth_back(1);
    let is_match = |object: &Object| {
        schema
            .map_or(object.is_visible(), |schema| schema == object.schema || schema == "public" && object.is_visible())
    };
    // One that the user has no right on has an oid too, so that the user can ask about that.
    let hidden = || context.snapshot.relation(name).filter(|_| schema.is_none_or(|own| own == "public"));
    let found = Object::named(name, context).find(is_match).map(|object| object.oid);
    let found = found.or_else(|| hidden().map(|relation| super::objects::oid_of(relation.id())));
    found.or_else(|| Constraint::all(context).find(|key| key.name == *name)?.index_oid())
}

/// The oid of the relation that an argument names, or that it is.
pub(super) fn class_argument(args: &Args, position: usize) -> Result<i64> {
    match &args[position] {
        Value::Text(name) => match name.parse().ok().or_else(|| find_class(name, args.context)) {
            Some(oid) => Ok(oid.into()),
            None => bail!(UndefinedTable, "relation \"{name}\" does not exist"),
        },
        Value::Int(oid) => Ok(*oid),
        _ => bail!(DatatypeMismatch, "a relation is given by its name or its oid"),
    }
}

fn find_type(name: &str) -> Result<u32> {
    let pseudo = PSEUDO_TYPES.iter().find(|(.., own)| *own == name).map(|(oid, ..)| *oid);
    pseudo.or(name.parse().ok()).map_or_else(|| parse_type(name).map(|found| type_oid::oid(&found)), Ok)
}

fn class_name(args: &Args) -> Result<Value<'static>> {
    let oid = args[0].int();
    Ok(match Object::with_oid(oid, args.context) {
        Some(object) if object.is_visible() => quote_identifier(&object.name),
        Some(object) => format!("{}.{}", object.schema, object.name),
        None => Constraint::with_oid(oid, args.context).map_or(oid.to_string(), |key| quote_identifier(&key.name)),
    }
    .into())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    let mut add = |name: &'static str, signature: &str, body: fn(&Args) -> Result<Value<'static>>| {
        add_function(functions, name, signature, body)
    };
    for name in ["regclass", "regtype", "regnamespace", "regproc", "regrole"] {
        add(name, "oid -> oid", |args| Ok(args[0].int().into()));
    }
    add("regtype[]", "oid[] -> oid[]", |args| Ok(args[0].clone().into_owned()));
    add("plain value", "same -> same", |args| Ok(args[0].clone().into_owned()));
    add("regclass", "text -> oid", |args| class_argument(args, 0).map(Value::from));
    add("regtype", "text -> oid", |args| find_type(args[0].text()).map(Value::from));
    add("regnamespace", "text -> oid", |args| {
        let missing = || Code::InvalidSchemaName.error(format_args!("schema \"{}\" does not exist", args[0].text()));
        namespace_oid(args[0].text().trim_matches('"')).map(Value::from).ok_or_else(missing)
    });
    add("regproc", "text -> oid", |args| {
        let missing = || Code::UndefinedFunction.error(format_args!("function \"{}\" does not exist", args[0].text()));
        routine_oid(args[0].text().trim_start_matches("pg_catalog.")).map(Value::from).ok_or_else(missing)
    });
    add("regrole", "text -> oid", |args| Ok(user_oid(args[0].text(), args.context).into()));
    add("to_regclass", "text -> oid", |args| Ok(find_class(args[0].text(), args.context).into()));
    add("to_regtype", "text -> oid", |args| Ok(find_type(args[0].text()).ok().into()));
    add("to_regnamespace", "text -> oid", |args| Ok(namespace_oid(args[0].text()).into()));
    add("to_regproc", "text -> oid", |args| Ok(routine_oid(args[0].text()).into()));

    add("regclass name", "oid -> text", class_name);
    add("regtype name", "oid -> text", format_type);
    add("regtype[] name", "oid[] -> text[]", |args| {
        args[0].elements().iter().map(|oid| format_type(&Args { values: std::slice::from_ref(oid), ..*args })).collect()
    });
    add("regnamespace name", "oid -> text", |args| {
        Ok(NAMESPACES.iter().find(|(oid, _)| i64::from(*oid) == args[0].int()).map(|(_, name)| *name).into())
    });
    add("regproc name", "oid -> text", |args| Ok(routine(args[0].int()).map_or("-", |(name, _)| name).into()));
    for name in ["regrole name", "pg_get_userbyid"] {
        add(name, "oid -> text", |args| Ok(user_name(args[0].int(), args.context).to_owned().into()));
    }
    add("vector text", "same[] -> text", |args| {
        Ok(Vec::from_iter(args[0].elements().iter().map(|number| number.int().to_string())).join(" ").into())
    });
    add("parse_ident", "text, bool? -> text[]", |args| match name_parts(args[0].text()) {
        Some(parts) => Ok(parts.into_iter().collect()),
        None => bail!(InvalidParameterValue, "string is not a valid identifier: \"{}\"", args[0].text()),
    });
}
