//! `pg_type` and `pg_proc`, and the functions that describe a type or a function.

use std::sync::LazyLock;

use stardb_functions::function::{Args, Function, FunctionRegistry};
use stardb_storage::Type;
use stardb_types::value::Value;
use stardb_types::{Result, type_oid};

use super::objects::namespace_oid;
use super::pg_catalog::collation;
use super::{Row, SystemView, add_function, function_registry, row};
use crate::PlanContext;

/// Above the oids of the types, and below those of the relations.
const FIRST_ROUTINE: u32 = 16_500;
/// The types that no value has, each with its oid and that of its array.
pub(super) const PSEUDO_TYPES: [(u32, u32, &str); 5] =
    [(705, 0, "unknown"), (2249, 2287, "record"), (2276, 0, "any"), (2278, 0, "void"), (2279, 0, "trigger")];
const ANY: u32 = 2276;
const ROUTINE_KINDS: [&str; 4] = ["in", "out", "recv", "send"];

pub(super) static VIEWS: &[SystemView] = &[
    SystemView::new(
        "pg_type",
        "oid oid, typname text, typnamespace oid = 11, typowner oid = 10, typlen int2 = -1, typbyval bool = f, typtype char = b, \
         typcategory char, typispreferred bool = f, typisdefined bool = t, typdelim char, typrelid oid = 0, typelem oid = 0, \
         typarray oid = 0, typinput regproc, typoutput regproc, typreceive regproc, typsend regproc, typmodin regproc = 0, \
         typmodout regproc = 0, typanalyze regproc = 0, typalign char = i, typstorage char = p, typnotnull bool = f, \
         typbasetype oid = 0, typtypmod int4 = -1, typndims int4 = 0, typcollation oid = 0, typdefaultbin text, typdefault text, \
         typacl text[]",
        types,
    ),
    SystemView::new(
        "pg_proc",
        "oid oid, proname text, pronamespace oid = 11, proowner oid = 10, prolang oid = 12, procost float4 = 1, prorows float4 = 0, \
         provariadic oid = 0, prokind char = f, prosecdef bool = f, proleakproof bool = f, proisstrict bool = t, proretset bool = f, \
         provolatile char = i, proparallel char = s, pronargs int2 = 0, pronargdefaults int2 = 0, prorettype oid = 2276, \
         proargtypes oidvector = {}, proallargtypes oid[], proargmodes \"char\"[], proargnames text[], proargdefaults text, \
         prosrc text, probin text, proconfig text[], proacl text[]",
        procedures,
    ),
];

/// The overloads that users call by name, and then the routines that PostgreSQL reads and writes each type with.
fn routines() -> &'static [(String, Option<&'static Function>)] {
    static ROUTINES: LazyLock<Vec<(String, Option<&Function>)>> = LazyLock::new(|| {
        let is_word = |name: &str| name.starts_with(char::is_lowercase) && !name.contains(' ');
        let listed = function_registry().all().filter(|function| is_word(function.name));
        let mut routines = Vec::from_iter(listed.map(|function| (function.name.to_owned(), Some(function))));
        routines.sort_by(|own, other| own.0.cmp(&other.0));
        let types =
            type_oid::TYPES.iter().map(|entry| entry.name).chain(PSEUDO_TYPES.map(|(.., name)| name)).chain(["array"]);
        routines.extend(types.flat_map(|name| ROUTINE_KINDS.map(|kind| (routine_of_type(name, kind), None))));
        routines
    });
    &ROUTINES
}

/// Drivers know a type by these names, of which the older ones have no underscore.
fn routine_of_type(name: &str, kind: &str) -> String {
    let is_old =
        ["bool", "bytea", "char", "int", "text", "name", "oid", "tid", "float", "varchar", "bpchar", "unknown"];
    let separator = if name != "interval" && is_old.iter().any(|start| name.starts_with(start)) { "" } else { "_" };
    format!("{name}{separator}{kind}")
}

pub(super) fn routine_oid(name: &str) -> Option<u32> {
    routines().iter().position(|(own, _)| own == name).map(|position| FIRST_ROUTINE + position as u32)
}

pub(super) fn routine(oid: i64) -> Option<&'static (String, Option<&'static Function>)> {
    routines().get(usize::try_from(oid - i64::from(FIRST_ROUTINE)).ok()?)
}

fn procedures(_: &PlanContext) -> Vec<Row> {
    let describe = |(oid, (name, function)): (u32, &(String, Option<&Function>))| {
        let mut row = row!(oid: oid, proname: name.as_str());
        if let Some(function) = function {
            let (parameters, returns) = function.types();
            let oid_of = |data_type: Option<&Type>| data_type.map_or(ANY, type_oid::oid);
            row.extend(row!(pronargs: parameters.len() as i64, proargtypes: Value::from_iter(parameters.into_iter().map(oid_of)), prorettype: oid_of(returns)));
        }
        row
    };
    (FIRST_ROUTINE..).zip(routines()).map(describe).collect()
}

fn types(_: &PlanContext) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut add = |oid: u32, array_oid: u32, name: &str, own: Row, shared: Row| {
        let with_routines = |routine: &str| {
            let [input, output, receive, send] = ROUTINE_KINDS.map(|kind| routine_oid(&routine_of_type(routine, kind)));
            [
                row!(typinput: input, typoutput: output, typreceive: receive, typsend: send, typdelim: ","),
                shared.clone(),
            ]
            .concat()
        };
        rows.push([row!(oid: oid, typname: name, typarray: array_oid), own, with_routines(name)].concat());
        let array = row!(oid: array_oid, typname: format!("_{name}"), typcategory: "A", typelem: oid);
        rows.extend((array_oid != 0).then(|| [array, with_routines("array")].concat()));
    };
    for entry in &type_oid::TYPES {
        let data_type = &entry.data_type;
        let category = match data_type {
            Type::Bool => "B",
            Type::Interval => "T",
            _ if data_type.is_number() || *data_type == Type::Oid => "N",
            _ if data_type.is_text() => "S",
            _ if data_type.is_instant() || *data_type == Type::Time => "D",
            _ => "U",
        };
        let shared = row!(typnamespace: namespace_oid(schema_of(data_type)), typcollation: collation(data_type));
        add(entry.oid, entry.array_oid, entry.name, row!(typlen: i64::from(entry.size), typcategory: category), shared);
    }
    for (oid, array_oid, name) in PSEUDO_TYPES {
        add(oid, array_oid, name, row!(typcategory: "P"), row!(typtype: "p"));
    }
    rows
}

pub(super) fn schema_of(data_type: &Type) -> &'static str {
    let element = stardb_types::value::element_type(data_type);
    if element.is_spatial() || *element == Type::Box2d { "public" } else { "pg_catalog" }
}

/// A type that the search path does not reach gets its schema.
pub(super) fn format_type(args: &Args) -> Result<Value<'static>> {
    let Value::Int(oid) = args[0] else { return Ok(Value::Null) };
    let modifier = if let Some(Value::Int(modifier)) = args.get(1) { *modifier as i32 } else { -1 };
    let name = |data_type: Type| match schema_of(&data_type) {
        "public" if !args.context.settings.search_path().any(|schema| schema == "public") => {
            format!("public.{data_type}")
        }
        _ => data_type.to_string(),
    };
    let real = type_oid::type_of(oid as u32).map(|data_type| name(type_oid::with_modifier(data_type, modifier)));
    let pseudo = PSEUDO_TYPES.iter().find(|(own, ..)| i64::from(*own) == oid).map(|(.., name)| *name);
    Ok(real.unwrap_or_else(|| pseudo.unwrap_or(if oid == 0 { "-" } else { "???" }).to_owned()).into())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    let signature = |args: &Args| routine(args[0].int()).and_then(|(_, function)| *function).map(Function::signature);
    for name in ["pg_get_function_arguments", "pg_get_function_identity_arguments"] {
        add_function(functions, name, "oid -> text", move |args| {
            Ok(signature(args).map(|(parameters, _)| parameters).into())
        });
    }
    add_function(functions, "pg_get_function_result", "oid -> text", move |args| {
        Ok(signature(args).map(|(_, result)| result).into())
    });
    functions.add("format_type", "oid, int4 -> text", format_type).takes_nulls();
}
