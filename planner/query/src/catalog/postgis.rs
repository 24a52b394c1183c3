//! PostGIS's views of the spatial columns and the reference systems, and its functions on them.

use stardb_functions::function::{Args, FunctionRegistry};
use stardb_functions::scalar::reference_systems;
use stardb_storage::space::WGS84;
use stardb_storage::{Relation, Type};
use stardb_types::value::Value;
use stardb_types::{Code, Result, type_oid};

use super::objects::{Object, columns_of};
use super::{Row, RowSource, SystemView, add_function, row};
use crate::PlanContext;
use crate::scan::comparisons::allowed_values;

pub(super) static VIEWS: &[SystemView] = &[
    SystemView {
        schema: "public",
        name: "geometry_columns",
        columns: "f_table_catalog text, f_table_schema text = public, f_table_name text, f_geometry_column text, \
                  coord_dimension int4, srid int4, type text",
        rows: RowSource::Relations(spatial_columns::<false>),
    },
    SystemView {
        schema: "public",
        name: "geography_columns",
        columns: "f_table_catalog text, f_table_schema text = public, f_table_name text, f_geography_column text, \
                  coord_dimension int4, srid int4, type text",
        rows: RowSource::Relations(spatial_columns::<true>),
    },
    SystemView {
        schema: "public",
        name: "spatial_ref_sys",
        columns: "srid int4, auth_name text = EPSG, auth_srid int4, srtext text, proj4text text",
        rows: RowSource::WithPushdown(systems),
    },
];

fn spatial_columns<const GEOGRAPHY: bool>(context: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let describe = |(object, _, column): (std::rc::Rc<Object>, i64, stardb_storage::Column)| {
        let (kind, srid) = match column.data_type {
            Type::Geometry(kind, srid) if !GEOGRAPHY => (kind, srid.unwrap_or(0)),
            Type::Geography(kind) if GEOGRAPHY => (kind, WGS84),
            _ => return None,
        };
        let dimensions = kind.map(|declared| declared.dimensions).unwrap_or_default();
        let kind = kind.map_or("Geometry".to_owned(), |declared| declared.to_string());
        let mut row = row!(f_table_catalog: context.eval.client.identity.database.as_str(), f_table_name: object.name.as_str(), srid: srid);
        row.push(("coord_dimension", (2 + dimensions.extra() as i64).into()));
        // For geometry, the number of dimensions stands for a Z.
        row.push((
            "type",
            if GEOGRAPHY { kind } else { kind.to_uppercase().replace("ZM", "").replace('Z', "") }.into(),
        ));
        row.push((if GEOGRAPHY { "f_geography_column" } else { "f_geometry_column" }, column.name.into()));
        object.relation.is_some().then_some(row)
    };
    columns_of(objects).filter_map(describe).collect()
}

/// There are thousands, and most scans ask for one.
fn systems(_: &PlanContext, conditions: &[datafusion::logical_expr::Expr]) -> Result<Vec<Row>> {
    let named = conditions
        .iter()
        .filter_map(allowed_values)
        .find(|(operand, _)| operand.try_as_col().is_some_and(|column| column.name.ends_with("srid")));
    let codes: Vec<i32> = match named {
        Some((_, values)) => {
            let code = |value| match Value::of_scalar(value) {
                Ok(Value::Int(code)) => i32::try_from(code).ok(),
                _ => None,
            };
            std::collections::BTreeSet::from_iter(values.into_iter().filter_map(code)).into_iter().collect()
        }
        None => (1..=u16::MAX.into()).collect(),
    };
    let describe = |code: i32| {
        reference_systems::definition(code)
            .map(|(proj, wkt)| row!(srid: code, auth_srid: code, srtext: wkt, proj4text: proj))
    };
    Ok(codes.into_iter().filter_map(describe).collect())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    let mut add = |name: &'static str, signature: &str, body: fn(&Args) -> Result<Value<'static>>| {
        add_function(functions, name, signature, body)
    };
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
}
