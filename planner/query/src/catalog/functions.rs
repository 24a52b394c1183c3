//! The functions that clients call on the catalog, and the casts to `regclass` and the other `reg*` types.

use stardb_functions::function::{Args, Dependence, FunctionRegistry};
use stardb_functions::scalar::text::quote_identifier;
use stardb_storage::{Relation, Type};
use stardb_syntax::{ast, function_name, normalise, parse_expression, parse_type};
use stardb_types::value::Value;
use stardb_types::{Code, Result, bail, type_oid};

use super::constraints::{Constraint, Rule};
use super::objects::{NAMESPACES, Object, namespace_oid};
use super::pg_catalog;

/// The function for a cast to one of the types that stand for a catalog entry.
pub fn reference_type(written: &ast::DataType) -> Option<&'static str> {
    match written {
        ast::DataType::Regclass => Some("regclass"),
        ast::DataType::Custom(name, _) => {
            ["regclass", "regtype", "regnamespace", "regproc"].into_iter().find(|known| *known == function_name(name))
        }
        _ => None,
    }
}

fn find_class(args: &Args) -> Option<u32> {
    let parts = match parse_expression(args[0].text()).ok()? {
        ast::Expr::Identifier(name) => vec![name],
        ast::Expr::CompoundIdentifier(names) => names,
        _ => return None,
    };
    let name = normalise(parts.last()?);
    let schema = parts.iter().nth_back(1).map(normalise);
    let is_match = |object: &Object| schema.as_ref().map_or(object.is_visible(), |schema| schema == object.schema);
    Object::named(&name, args.context).find(is_match).map(|object| object.oid)
}

fn find_type(args: &Args) -> Option<u32> {
    parse_type(args[0].text()).ok().map(|data_type| type_oid::oid(&data_type))
}

fn format_type(args: &Args) -> Result<Value<'static>> {
    let Value::Int(oid) = args[0] else { return Ok(Value::Null) };
    let modifier = if let Some(Value::Int(modifier)) = args.get(1) { *modifier as i32 } else { -1 };
    let name = type_oid::type_of(oid as u32).map(|data_type| type_oid::with_modifier(data_type, modifier).to_string());
    Ok(name.unwrap_or_else(|| if oid == 0 { "-" } else { "???" }.to_owned()).into())
}

/// Whether the user has the privilege that the second argument names, which is the same for every object.
fn has_privilege(args: &Args) -> bool {
    let only_reads = ["select", "usage", "connect"].contains(&args[1].text().to_lowercase().as_str());
    only_reads
        || !args.context.snapshot.users().get(&args.context.client.identity.user).is_some_and(|user| user.read_only)
}

fn pretty_size(bytes: i64) -> String {
    let mut units = ["bytes", "kB", "MB", "GB", "TB"]
        .into_iter()
        .enumerate()
        .map(|(power, unit)| ((bytes as f64 / 1024_f64.powi(power as i32)).round(), unit));
    let (count, unit) = units.find(|(count, _)| count.abs() < 10_240.0).unwrap_or((bytes as f64, "bytes"));
    format!("{count} {unit}")
}

pub fn register(functions: &mut FunctionRegistry) {
    let mut add = |name: &'static str, signature: &str, body: fn(&Args) -> Result<Value<'static>>| {
        functions.add(name, signature, body).depends_on(Dependence::Statement);
    };
    for name in ["regclass", "regtype", "regnamespace"] {
        add(name, "oid -> oid", |args| Ok(args[0].int().into()));
    }
    add("regclass", "text -> oid", |args| match args[0].text().parse::<u32>().ok().or_else(|| find_class(args)) {
        Some(oid) => Ok(oid.into()),
        None => bail!(UndefinedTable, "relation \"{}\" does not exist", args[0].text()),
    });
    add("regtype", "text -> oid", |args| {
        Ok(args[0]
            .text()
            .parse::<u32>()
            .or_else(|_| parse_type(args[0].text()).map(|found| type_oid::oid(&found)))?
            .into())
    });
    add("regnamespace", "text -> oid", |args| match namespace_oid(args[0].text()) {
        Some(oid) => Ok(oid.into()),
        None => bail!(InvalidSchemaName, "schema \"{}\" does not exist", args[0].text()),
    });
    add("regproc", "text -> text", |args| Ok(args[0].text().trim_start_matches("pg_catalog.").to_owned().into()));
    add("to_regclass", "text -> oid", |args| Ok(find_class(args).into()));
    add("to_regtype", "text -> oid", |args| Ok(find_type(args).into()));
    add("regtype name", "oid -> text", format_type);
    add("regnamespace name", "oid -> text", |args| {
        Ok(NAMESPACES.iter().find(|(oid, _)| i64::from(*oid) == args[0].int()).map(|(_, name)| *name).into())
    });
    add("regclass name", "oid -> text", |args| {
        Ok(match Object::with_oid(args[0].int(), args.context) {
            Some(object) if object.is_visible() => quote_identifier(&object.name),
            Some(object) => format!("{}.{}", object.schema, object.name),
            None => Constraint::with_oid(args[0].int(), args.context)
                .map_or(args[0].int().to_string(), |key| quote_identifier(&key.name)),
        }
        .into())
    });

    add("pg_table_is_visible", "oid -> bool", |args| {
        Ok(Object::with_oid(args[0].int(), args.context).is_none_or(|object| object.is_visible()).into())
    });
    for name in ["pg_type_is_visible", "pg_function_is_visible", "pg_collation_is_visible", "pg_opclass_is_visible"] {
        add(name, "oid -> bool", |_| Ok(true.into()));
    }
    add("pg_relation_is_publishable", "oid -> bool", |_| Ok(false.into()));
    add("pg_is_in_recovery", "bool", |_| Ok(false.into()));
    add("pg_get_userbyid", "oid -> text", |_| Ok("star".into()));
    add("pg_encoding_to_char", "int4 -> text", |args| Ok(if args[0].int() == 6 { "UTF8" } else { "" }.into()));
    add("pg_get_expr", "text, oid, bool? -> text", |args| Ok(args[0].clone().into_owned()));
    // There are no comments, sequences, statistics objects, triggers or rules.
    for (name, parameters) in [
        ("obj_description", "oid, text?"),
        ("shobj_description", "oid, text"),
        ("col_description", "oid, int4"),
        ("pg_get_serial_sequence", "text, text"),
        ("pg_get_statisticsobjdef_columns", "oid"),
        ("pg_get_triggerdef", "oid, bool?"),
        ("pg_get_ruledef", "oid, bool?"),
    ] {
        add(name, &format!("{parameters} -> text"), |_| Ok(Value::Null));
    }
    for name in ["has_schema_privilege", "has_database_privilege"] {
        add(name, "any, text -> bool", |args| Ok(has_privilege(args).into()));
    }
    add("has_table_privilege", "oid, text -> bool", |args| {
        Ok(Object::with_oid(args[0].int(), args.context).map(|_| has_privilege(args)).into())
    });
    add("has_table_privilege", "text, text -> bool", |args| match find_class(args) {
        Some(_) => Ok(has_privilege(args).into()),
        None => bail!(UndefinedTable, "relation \"{}\" does not exist", args[0].text()),
    });
    add("pg_get_viewdef", "oid, bool? -> text", |args| {
        match Object::with_oid(args[0].int(), args.context).and_then(|object| object.relation) {
            Some(Relation::Query(query)) => Ok(query.text.clone().into()),
            _ => Ok(Value::Null),
        }
    });
    add("pg_get_constraintdef", "oid, bool? -> text", |args| {
        Ok(Constraint::with_oid(args[0].int(), args.context).map(|constraint| constraint.definition()).into())
    });
    add("pg_get_indexdef", "oid, int4?, bool? -> text", |args| {
        let Some(Constraint { name, relation_name, rule: Rule::Key { names, is_unique, .. }, .. }) =
            Constraint::with_oid(args[0].int(), args.context)
        else {
            return Ok(Value::Null);
        };
        let [name, relation] = [name, relation_name].map(|name| quote_identifier(&name));
        let unique = if is_unique { " UNIQUE" } else { "" };
        Ok(match args.get(1).map_or(0, Value::int) {
            0 => format!("CREATE{unique} INDEX {name} ON {relation} USING btree ({})", names.join(", ")).into(),
            number => usize::try_from(number - 1).ok().and_then(|position| names.into_iter().nth(position)).into(),
        })
    });
    add("pg_get_function_arguments", "oid -> text", |args| {
        Ok(pg_catalog::function(args[0].int()).map(|function| function.signature().0).into())
    });
    add("pg_get_function_result", "oid -> text", |args| {
        Ok(pg_catalog::function(args[0].int()).map(|function| function.signature().1).into())
    });
    for name in ["pg_table_size", "pg_relation_size", "pg_total_relation_size"] {
        add(name, "oid -> int8", |args| {
            Ok(Object::with_oid(args[0].int(), args.context).map(|object| object.bytes()).into())
        });
        add(name, "text -> int8", |args| {
            Ok(find_class(args)
                .and_then(|oid| Object::with_oid(oid.into(), args.context))
                .map(|object| object.bytes())
                .into())
        });
    }
    add("pg_database_size", "any -> int8", |args| Ok((args.context.snapshot.bytes() as i64).into()));
    add("pg_size_pretty", "int8 -> text", |args| Ok(pretty_size(args[0].int()).into()));
    add("pg_size_pretty", "numeric -> text", |args| {
        Ok(pretty_size(stardb_types::value::numeric::to_float(args[0].numeric()) as i64).into())
    });

    add("find_srid", "text, text, text -> int4", |args| {
        let columns = args.context.snapshot.relation(args[1].text()).map_or(&[][..], Relation::columns);
        match columns.iter().find(|column| column.name == args[2].text()).map(|column| &column.data_type) {
            Some(Type::Geometry(_, srid)) => Ok(srid.unwrap_or(0).into()),
            _ => Err(Code::UndefinedColumn.error(format_args!(
                "\"{}\" has no geometry column \"{}\"",
                args[1].text(),
                args[2].text()
            ))),
        }
    });
    add("postgis_typmod_dims", "int4 -> int4", |args| {
        Ok(u32::try_from(args[0].int())
            .ok()
            .map(|bits| 2 + stardb_storage::Dimensions::of_bits(bits).extra() as i64)
            .into())
    });
    add("postgis_typmod_srid", "int4 -> int4", |args| Ok((args[0].int().max(0) >> 8).into()));
    add("postgis_typmod_type", "int4 -> text", |args| {
        match type_oid::with_modifier(Type::GEOMETRY, args[0].int() as i32) {
            Type::Geometry(Some(declared), _) => Ok(declared.to_string().into()),
            _ => Ok("Geometry".into()),
        }
    });
    functions.add("format_type", "oid, int4 -> text", format_type).takes_nulls();
}
