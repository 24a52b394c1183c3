//! The views that standards define: `information_schema`, and those of the OGC that PostGIS has.

use stardb_storage::Type;
use stardb_storage::space::WGS84;
use stardb_types::type_oid;

use super::objects::{NAMESPACES, Object, columns_of, expression, identity};
use super::{Row, RowSource, SystemView, row};
use crate::PlanContext;

const WGS84_WKT: &str = r#"GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433],AUTHORITY["EPSG","4326"]]"#;

pub(super) static VIEWS: &[SystemView] = &[
    SystemView {
        schema: "information_schema",
        name: "schemata",
        columns: "catalog_name text, schema_name text, schema_owner text = star",
        rows: RowSource::Catalog(|context| {
            NAMESPACES
                .iter()
                .map(|(_, name)| row!(catalog_name: context.eval.client.identity.database.as_str(), schema_name: *name))
                .collect()
        }),
    },
    SystemView {
        schema: "information_schema",
        name: "tables",
        columns: "table_catalog text, table_schema text, table_name text, table_type text",
        rows: RowSource::Relations(tables),
    },
    SystemView {
        schema: "information_schema",
        name: "columns",
        columns: "table_catalog text, table_schema text, table_name text, column_name text, ordinal_position int4, \
                  column_default text, is_nullable text, data_type text, character_maximum_length int4, numeric_precision int4, \
                  numeric_scale int4, udt_name text, is_identity text, identity_generation text, is_generated text, generation_expression text",
        rows: RowSource::Relations(columns),
    },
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
        rows: RowSource::Catalog(reference_systems),
    },
];

fn tables(context: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let table = |object: Object| {
        let kind = if object.kind == "r" { "BASE TABLE" } else { "VIEW" };
        row!(table_catalog: context.eval.client.identity.database.as_str(), table_schema: object.schema, table_name: object.name, table_type: kind)
    };
    objects.into_iter().map(table).collect()
}

fn columns(context: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let describe = |(object, number, column): (std::rc::Rc<Object>, i64, stardb_storage::Column)| {
        let (name, prefix) = match &column.data_type {
            Type::Array(_) => ("ARRAY".to_owned(), "_"),
            Type::Varchar(_) => (Type::Varchar(None).to_string(), ""),
            other => (if other.is_spatial() { "USER-DEFINED".to_owned() } else { other.base().to_string() }, ""),
        };
        let digits = if let Type::Numeric(digits) = column.data_type { digits } else { None };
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
            numeric_precision: digits.map(|(precision, _)| i64::from(precision)),
            numeric_scale: digits.map(|(_, scale)| i64::from(scale)),
            udt_name: format!("{prefix}{}", type_oid::entry_of(&column.data_type).name),
            is_identity: if identity(&column).is_some() { "YES" } else { "NO" },
            identity_generation: identity(&column).map(|is_always| if is_always { "ALWAYS" } else { "BY DEFAULT" }),
            is_generated: if column.is_generated() { "ALWAYS" } else { "NEVER" },
            generation_expression: expression(&object, &column).filter(|_| column.is_generated()),
        }
    };
    columns_of(objects).map(describe).collect()
}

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

fn reference_systems(_: &PlanContext) -> Vec<Row> {
    let mercator = format!(
        r#"PROJCS["WGS 84 / Pseudo-Mercator",{WGS84_WKT},PROJECTION["Mercator_1SP"],PARAMETER["central_meridian",0],PARAMETER["scale_factor",1],PARAMETER["false_easting",0],PARAMETER["false_northing",0],UNIT["metre",1],AUTHORITY["EPSG","3857"]]"#
    );
    vec![
        row!(srid: WGS84, auth_srid: WGS84, srtext: WGS84_WKT, proj4text: "+proj=longlat +datum=WGS84 +no_defs"),
        row!(srid: 3857, auth_srid: 3857, srtext: mercator, proj4text: "+proj=merc +a=6378137 +b=6378137 +units=m +nadgrids=@null +no_defs"),
    ]
}
