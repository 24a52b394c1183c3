//! The functions that describe the catalog's relations, constraints and schemas, and give their sizes.

use stardb_functions::function::{Args, FunctionRegistry};
use stardb_storage::Relation;
use stardb_types::Result;
use stardb_types::value::Value;

use super::add_function;
use super::constraints::{Constraint, Rule};
use super::objects::{NAMESPACES, Object, TEMPORARY, namespace_oid};
use super::references::class_argument;

fn pretty_size(bytes: i64) -> String {
    let mut units = ["bytes", "kB", "MB", "GB", "TB"]
        .into_iter()
        .enumerate()
        .map(|(power, unit)| ((bytes as f64 / 1024_f64.powi(power as i32)).round(), unit));
    let (count, unit) = units.find(|(count, _)| count.abs() < 10_240.0).unwrap_or((bytes as f64, "bytes"));
    format!("{count} {unit}")
}

/// The schemas of the search path that exist.
fn searched_schemas(args: &Args) -> impl Iterator<Item = &'static str> {
    let existing = |named: &str| NAMESPACES.iter().map(|(_, name)| *name).find(|name| *name == named);
    args.context.settings.search_path().filter_map(existing)
}

pub fn register(functions: &mut FunctionRegistry) {
    let mut add = |name: &'static str, signature: &str, body: fn(&Args) -> Result<Value<'static>>| {
        add_function(functions, name, signature, body)
    };
    add("current_schema", "text", |args| Ok(searched_schemas(args).next().into()));
    add("current_schemas", "bool -> text[]", |args| {
        let is_implied = args[0].bool() && searched_schemas(args).all(|schema| schema != "pg_catalog");
        Ok(is_implied.then_some("pg_catalog").into_iter().chain(searched_schemas(args)).collect())
    });
    add("pg_my_temp_schema", "oid", |args| {
        let has_any = args.context.snapshot.stored_relations().any(Relation::is_temporary);
        Ok(namespace_oid(TEMPORARY).filter(|_| has_any).unwrap_or(0).into())
    });
    add("pg_table_is_visible", "oid -> bool", |args| {
        Ok(Object::with_oid(args[0].int(), args.context).is_none_or(|object| object.is_visible()).into())
    });
    for name in ["pg_type_is_visible", "pg_function_is_visible", "pg_collation_is_visible", "pg_opclass_is_visible"] {
        add(name, "oid -> bool", |_| Ok(true.into()));
    }
    for name in ["pg_relation_is_publishable", "pg_is_other_temp_schema"] {
        add(name, "oid -> bool", |_| Ok(false.into()));
    }
    add("pg_is_in_recovery", "bool", |_| Ok(false.into()));
    add("pg_encoding_to_char", "int4 -> text", |args| Ok(if args[0].int() == 6 { "UTF8" } else { "" }.into()));
    add("pg_get_expr", "text, oid, bool? -> text", |args| Ok(args[0].clone().into_owned()));
    // There are no statistics objects, partitions, triggers or rules, and databases and users have no comments.
    for (name, parameters) in [
        ("shobj_description", "oid, text"),
        ("pg_get_partkeydef", "oid"),
        ("pg_get_statisticsobjdef_columns", "oid"),
        ("pg_get_triggerdef", "oid, bool?"),
        ("pg_get_ruledef", "oid, bool?"),
    ] {
        add(name, &format!("{parameters} -> text"), |_| Ok(Value::Null));
    }
    add("pg_get_viewdef", "any, bool? -> text", |args| {
        Ok(match Object::with_oid(class_argument(args, 0)?, args.context).and_then(|object| object.relation) {
            Some(Relation::Query(query)) => query.text.clone().into(),
            Some(Relation::View(view)) => view.query.text.clone().into(),
            _ => Value::Null,
        })
    });
    add("pg_get_constraintdef", "oid, bool? -> text", |args| {
        Ok(Constraint::with_oid(args[0].int(), args.context).map(|constraint| constraint.definition()).into())
    });
    add("pg_get_indexdef", "oid, int4?, bool? -> text", |args| {
        let definition = |key: Constraint| match (args.get(1).map_or(0, Value::int), &key.rule) {
            (number @ 1.., Rule::Key { names, .. }) => names.get(number as usize - 1).cloned(),
            _ => key.index_definition(),
        };
        Ok(Constraint::with_oid(args[0].int(), args.context).and_then(definition).into())
    });
    for name in ["pg_table_size", "pg_relation_size", "pg_total_relation_size"] {
        add(name, "any -> int8", |args| {
            Ok(Object::with_oid(class_argument(args, 0)?, args.context).map(|object| object.bytes(args.context)).into())
        });
    }
    // An index is part of its relation's size.
    add("pg_indexes_size", "any -> int8", |args| class_argument(args, 0).map(|_| 0.into()));
    add("pg_database_size", "any -> int8", |args| {
        Ok(args.context.rights().sees_everything().then(|| args.context.snapshot.bytes() as i64).into())
    });
    add("pg_size_pretty", "int8 -> text", |args| Ok(pretty_size(args[0].int()).into()));
    add("pg_size_pretty", "numeric -> text", |args| {
        Ok(pretty_size(stardb_types::value::numeric::to_float(args[0].numeric()) as i64).into())
    });
}
