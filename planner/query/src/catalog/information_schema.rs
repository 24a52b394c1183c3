//! The views of `information_schema` that describe relations, columns and constraints.

use stardb_storage::{Relation, Type};
use stardb_types::type_oid;

use super::constraints::{Constraint, Rule};
use super::objects::{NAMESPACES, Object, TEMPORARY, columns_of, expression, identity};
use super::routines::schema_of;
use super::{Row, SystemView, row};
use crate::PlanContext;

const SCHEMA: &str = "information_schema";
const KEY_COLUMNS: &str = "constraint_catalog text, constraint_schema text, constraint_name text, table_catalog text, table_schema text, \
                           table_name text, column_name text, ordinal_position int4, position_in_unique_constraint int4";

pub(super) static VIEWS: &[SystemView] = &[
    SystemView::new("schemata", "catalog_name text, schema_name text, schema_owner text = star", |context| {
        let lasting = NAMESPACES.iter().filter(|(_, name)| *name != TEMPORARY);
        lasting.map(|(_, name)| row!(catalog_name: context.eval.client.identity.database.as_str(), schema_name: *name)).collect()
    })
    .within(SCHEMA),
    SystemView::of_relations("tables", "table_catalog text, table_schema text, table_name text, table_type text, is_insertable_into text", tables).within(SCHEMA),
    SystemView::of_relations(
        "columns",
        "table_catalog text, table_schema text, table_name text, column_name text, ordinal_position int4, column_default text, \
         is_nullable text, data_type text, character_maximum_length int4, character_octet_length int4, numeric_precision int4, \
         numeric_precision_radix int4, numeric_scale int4, datetime_precision int4, collation_name text, domain_name text, \
         udt_catalog text, udt_schema text, udt_name text, is_identity text, identity_generation text, is_generated text, \
         generation_expression text, is_updatable text",
        columns,
    )
    .within(SCHEMA),
    SystemView::new("views", "table_catalog text, table_schema text = public, table_name text, view_definition text, is_updatable text = NO", |context| {
        let describe = |object: Object| match object.relation? {
            Relation::View(view) => Some(row!(table_catalog: context.eval.client.identity.database.as_str(), table_name: view.name.as_str(), view_definition: view.query.text.as_str())),
            _ => None,
        };
        Object::stored(&context.eval).filter_map(describe).collect()
    })
    .within(SCHEMA),
    SystemView::new(
        "table_constraints",
        "constraint_catalog text, constraint_schema text, constraint_name text, table_catalog text, table_schema text, table_name text, \
         constraint_type text, is_deferrable text = NO, initially_deferred text = NO",
        |context| {
            let describe = |constraint: Constraint| {
                let kind = match constraint.rule {
                    Rule::Key { is_unique: false, .. } => return None,
                    Rule::Key { is_primary: true, .. } => "PRIMARY KEY",
                    Rule::Key { .. } => "UNIQUE",
                    Rule::Check(_) => "CHECK",
                };
                Some([names_of(&constraint, context), row!(constraint_type: kind)].concat())
            };
            Constraint::all(&context.eval).filter_map(describe).collect()
        },
    )
    .within(SCHEMA),
    SystemView::new("key_column_usage", KEY_COLUMNS, key_columns).within(SCHEMA),
    SystemView::new("constraint_column_usage", KEY_COLUMNS, key_columns).within(SCHEMA),
];

fn names_of(constraint: &Constraint, context: &PlanContext) -> Row {
    let database = context.eval.client.identity.database.as_str();
    row! {
        constraint_catalog: database,
        constraint_schema: "public",
        constraint_name: constraint.name.as_str(),
        table_catalog: database,
        table_schema: "public",
        table_name: constraint.relation_name.as_str(),
    }
}

fn key_columns(context: &PlanContext) -> Vec<Row> {
    let mut rows = Vec::new();
    for object in Object::stored(&context.eval) {
        let columns = object.columns();
        for constraint in Constraint::of(&object) {
            let Rule::Key { is_unique: true, numbers, .. } = &constraint.rule else { continue };
            let keyed = numbers.iter().filter_map(|number| columns.get(usize::try_from(number - 1).ok()?));
            let describe = |(number, column): (i64, &stardb_storage::Column)| row!(column_name: column.name.as_str(), ordinal_position: number);
            rows.extend((1..).zip(keyed).map(|own| [names_of(&constraint, context), describe(own)].concat()));
        }
    }
    rows
}

fn tables(context: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let table = |object: Object| {
        row! {
            table_catalog: context.eval.client.identity.database.as_str(),
            table_schema: object.schema,
            table_type: match object.kind {
                _ if object.schema == TEMPORARY => "LOCAL TEMPORARY",
                "r" => "BASE TABLE",
                _ => "VIEW",
            },
            is_insertable_into: if object.kind == "r" { "YES" } else { "NO" },
            table_name: object.name,
        }
    };
    objects.into_iter().filter(|object| object.kind != "S").map(table).collect()
}

fn columns(context: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let describe = |(object, number, column): (std::rc::Rc<Object>, i64, stardb_storage::Column)| {
        let (name, prefix) = match &column.data_type {
            Type::Array(_) => ("ARRAY".to_owned(), "_"),
            Type::Varchar(_) => (Type::Varchar(None).to_string(), ""),
            other => (if other.is_spatial() { "USER-DEFINED".to_owned() } else { other.base().to_string() }, ""),
        };
        let digits = if let Type::Numeric(digits) = column.data_type { digits } else { None };
        let bits = match column.data_type {
            Type::Float4 => Some(f32::MANTISSA_DIGITS.into()),
            Type::Float8 => Some(f64::MANTISSA_DIGITS.into()),
            _ => column.data_type.is_integer().then(|| 8 * i64::from(type_oid::size(&column.data_type))),
        };
        row! {
                   table_catalog: context.eval.client.identity.database.as_str(),
                   table_schema: object.schema,
                   table_name: object.name.as_str(),
                   column_name: column.name.as_str(),
                   ordinal_position: number,
                   column_default: expression(&object, &column).filter(|_| !column.is_generated()),
                   is_nullable: if column.not_null { "NO" } else { "YES" },
                   data_type: name,
                   character_maximum_length: if let Type::Varchar(length) = column.data_type { length } else { None },
                   numeric_precision: bits.or(digits.map(|(precision, _)| i64::from(precision))),
        numeric_precision_radix: column.data_type.is_number().then_some(if bits.is_some() { 2 } else { 10 }),
                   numeric_scale: digits.map(|(_, scale)| i64::from(scale)).or(column.data_type.is_integer().then_some(0)),
                   udt_name: format!("{prefix}{}", type_oid::entry_of(&column.data_type).name),
                   udt_catalog: context.eval.client.identity.database.as_str(),
                   udt_schema: schema_of(&column.data_type),
                   datetime_precision: (column.data_type.is_instant() || matches!(column.data_type, Type::Time | Type::Interval)).then_some(if column.data_type == Type::Date { 0 } else { 6 }),
                   is_updatable: if object.kind == "r" { "YES" } else { "NO" },
                   is_identity: if identity(&column).is_some() { "YES" } else { "NO" },
                   identity_generation: identity(&column).map(|is_always| if is_always { "ALWAYS" } else { "BY DEFAULT" }),
                   is_generated: if column.is_generated() { "ALWAYS" } else { "NEVER" },
                   generation_expression: expression(&object, &column).filter(|_| column.is_generated()),
               }
    };
    columns_of(objects).map(describe).collect()
}
