//! The tables of `pg_catalog` that describe the database, its relations and their columns.

use stardb_storage::{Relation, Type};
use stardb_types::type_oid;
use stardb_types::value::Value;

use super::constraints::{Constraint, Rule};
use super::objects::{
    BTREE, DATABASE, HEAP, NAMESPACES, Object, TEMPORARY, columns_of, expression, identity, namespace_oid, user_oid,
};
use super::{Row, SystemView, row};
use crate::PlanContext;

pub(super) const DEFAULT_COLLATION: u32 = 100;

pub(super) static VIEWS: &[SystemView] = &[
    SystemView::new("pg_namespace", "oid oid, nspname text, nspowner oid = 10, nspacl text[]", |context| {
        let has_temporary = context.eval.snapshot.stored_relations().any(Relation::is_temporary);
        NAMESPACES
            .iter()
            .filter(|(_, name)| has_temporary || *name != TEMPORARY)
            .map(|(oid, name)| row!(oid: *oid, nspname: *name))
            .collect()
    }),
    SystemView::of_relations(
        "pg_class",
        "oid oid, relname text, relnamespace oid, reltype oid = 0, reloftype oid = 0, relowner oid = 10, relam oid = 0, \
         relfilenode oid = 0, reltablespace oid = 0, relpages int4 = 0, reltuples float4 = 0, relallvisible int4 = 0, \
         reltoastrelid oid = 0, relhasindex bool = f, relisshared bool = f, relpersistence char = p, relkind char, \
         relnatts int2 = 0, relchecks int2 = 0, relhasrules bool = f, relhastriggers bool = f, relhassubclass bool = f, \
         relrowsecurity bool = f, relforcerowsecurity bool = f, relispopulated bool = t, relreplident char = d, \
         relispartition bool = f, relacl text[], reloptions text[], relpartbound text",
        classes,
    ),
    SystemView::of_relations(
        "pg_attribute",
        "attrelid oid, attname text, atttypid oid, attstattarget int4 = -1, attlen int2, attnum int2, attndims int4 = 0, \
         atttypmod int4, attbyval bool = f, attalign char = i, attstorage char = p, attcompression char =, attnotnull bool = f, \
         atthasdef bool = f, atthasmissing bool = f, attidentity char =, attgenerated char =, attisdropped bool = f, \
         attislocal bool = t, attinhcount int4 = 0, attcacheoff int4 = -1, attcollation oid, attacl text[], attoptions text[], attfdwoptions text[]",
        attributes,
    ),
    SystemView::new("pg_attrdef", "oid oid = 0, adrelid oid, adnum int2, adbin text", |context| {
        columns_of(Object::stored(&context.eval))
            .filter_map(|(object, number, column)| {
                Some(row!(adrelid: object.oid, adnum: number, adbin: expression(&object, &column)?))
            })
            .collect()
    }),
    SystemView::new(
        "pg_index",
        "indexrelid oid, indrelid oid, indnatts int2, indnkeyatts int2, indisunique bool, indnullsnotdistinct bool = f, \
         indisprimary bool, indisexclusion bool = f, indimmediate bool = t, indisclustered bool = f, indisvalid bool = t, \
         indisready bool = t, indislive bool = t, indisreplident bool = f, indkey int2vector, indcollation oidvector, indclass oidvector, \
         indoption int2vector, indcheckxmin bool = f, indexprs text, indpred text",
        |context| {
            let index = |key: Constraint| {
                let Rule::Key { is_unique, is_primary, numbers, .. } = &key.rule else { return None };
                let zeros = Value::from_iter(numbers.iter().map(|_| 0));
                Some(row! {
                    indexrelid: key.index_oid(),
                    indrelid: key.relation_oid,
                    indnatts: numbers.len() as i64,
                    indnkeyatts: numbers.len() as i64,
                    indisunique: *is_unique,
                    indisprimary: *is_primary,
                    indkey: Value::from_iter(numbers.clone()),
                    indcollation: zeros.clone(),
                    indclass: zeros.clone(),
                    indoption: zeros,
                })
            };
            Constraint::all(&context.eval).filter_map(index).collect()
        },
    ),
    SystemView::new(
        "pg_constraint",
        "oid oid, conname text, connamespace oid = 2200, contype char, condeferrable bool = f, condeferred bool = f, \
         convalidated bool = t, conrelid oid, contypid oid = 0, conindid oid, conparentid oid = 0, confrelid oid = 0, \
         confupdtype char =, confdeltype char =, confmatchtype char =, conislocal bool = t, connoinherit bool = t, conkey int2[], \
         confkey int2[], coninhcount int4 = 0, conexclop oid[], conbin text",
        |context| {
            let describe = |constraint: Constraint| {
                let (numbers, check) = match &constraint.rule {
                    Rule::Key { numbers, .. } => (Some(Value::from_iter(numbers.clone())), None),
                    Rule::Check(expression) => (None, Some(expression.as_str())),
                };
                row! {
                    oid: constraint.oid,
                    conname: constraint.name.as_str(),
                    contype: constraint.kind(),
                    conrelid: constraint.relation_oid,
                    conindid: constraint.index_oid().unwrap_or(0),
                    conkey: numbers,
                    conbin: check,
                }
            };
            let is_constraint = |own: &Constraint| !matches!(own.rule, Rule::Key { is_unique: false, .. });
            Constraint::all(&context.eval).filter(is_constraint).map(describe).collect()
        },
    ),
    SystemView::new("pg_am", "oid oid, amname text, amtype char", |_| {
        vec![row!(oid: HEAP, amname: "heap", amtype: "t"), row!(oid: BTREE, amname: "btree", amtype: "i")]
    }),
    SystemView::new(
        "pg_collation",
        "oid oid, collname text, collnamespace oid = 11, collprovider char = d, collcollate text = C, collctype text = C",
        |_| vec![row!(oid: DEFAULT_COLLATION, collname: "default")],
    ),
    SystemView::new(
        "pg_database",
        "oid oid, datname text, datdba oid = 10, encoding int4 = 6, datlocprovider char = c, datistemplate bool = f, \
         datallowconn bool = t, datconnlimit int4 = -1, dattablespace oid = 1663, datcollate text = C, datctype text = C, \
         daticulocale text, datlocale text, daticurules text, datacl text[]",
        |context| vec![row!(oid: DATABASE, datname: context.eval.client.identity.database.as_str())],
    ),
    SystemView::new(
        "pg_tablespace",
        "oid oid = 1663, spcname text = pg_default, spcowner oid = 10, spcacl text[], spcoptions text[]",
        |_| vec![Vec::new()],
    ),
    SystemView::new(
        "pg_extension",
        "oid oid = 13100, extname text = postgis, extowner oid = 10, extnamespace oid = 2200, extrelocatable bool = f, extversion text = 3.3.0, extconfig oid[], extcondition text[]",
        |_| vec![Vec::new()],
    ),
    SystemView::new(
        "pg_settings",
        "name text, setting text, unit text, context text = user, vartype text = string, source text = default",
        |context| context.eval.settings.all().map(|(name, value, _)| row!(name: name, setting: value)).collect(),
    ),
    SystemView::new(
        "pg_tables",
        "schemaname text, tablename text, tableowner text, tablespace text, hasindexes bool, hasrules bool = f, hastriggers bool = f, rowsecurity bool",
        |context| {
            Object::stored(&context.eval)
                .filter(|object| object.kind == "r")
                .map(|table| {
                    row! {
                        schemaname: table.schema,
                        tableowner: table.owner(&context.eval),
                        hasindexes: table.has_key(),
                        rowsecurity: table.properties(&context.eval).has_row_security,
                        tablename: table.name,
                    }
                })
                .collect()
        },
    ),
    SystemView::of_relations(
        "pg_matviews",
        "schemaname text = public, matviewname text, matviewowner text = star, ispopulated bool = t, definition text",
        |_, objects| {
            objects
                .iter()
                .filter_map(|object| object.relation.as_ref()?.as_query())
                .map(|query| row!(matviewname: query.name.as_str(), definition: query.text.as_str()))
                .collect()
        },
    ),
    SystemView::new("pg_views", "schemaname text, viewname text, viewowner text, definition text", |context| {
        let describe = |object: Object| match &object.relation {
            Some(Relation::View(view)) => Some(
                row!(schemaname: object.schema, viewname: view.name.as_str(), viewowner: object.owner(&context.eval), definition: view.query.text.as_str()),
            ),
            _ => None,
        };
        Object::stored(&context.eval).filter_map(describe).collect()
    }),
    SystemView::new(
        "pg_indexes",
        "schemaname text = public, tablename text, indexname text, tablespace text, indexdef text",
        |context| {
            let describe = |key: Constraint| {
                Some(row!(indexdef: key.index_definition()?, tablename: key.relation_name, indexname: key.name))
            };
            Constraint::all(&context.eval).filter_map(describe).collect()
        },
    ),
    SystemView::new(
        "pg_stat_user_tables",
        "relid oid, schemaname text, relname text, n_live_tup int8, n_dead_tup int8, last_vacuum timestamptz, last_analyze timestamptz",
        |context| {
            let describe = |table: Object| row!(relid: table.oid, schemaname: table.schema, n_live_tup: table.rows(&context.eval) as i64, relname: table.name);
            Object::stored(&context.eval).filter(|object| object.kind == "r").map(describe).collect()
        },
    ),
];

fn classes(context: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let class = |object: Object| {
        let options = match &object.relation {
            Some(Relation::Stream(stream)) => {
                let retention = stream
                    .definition
                    .retention
                    .map(|micros| format!("retention={}", stardb_types::value::Interval::of_elapsed(micros)));
                let max_size = stream.definition.max_size.map(|bytes| format!("max_size={bytes}"));
                let on_duplicate = stream.definition.ignores_duplicates.then(|| "on_duplicate=ignore".to_owned());
                let options: Vec<_> = [retention, max_size, on_duplicate].into_iter().flatten().collect();
                (!options.is_empty()).then(|| Value::from_iter(options))
            }
            Some(Relation::View(view)) => {
                view.security_invoker.map(|is_on| Value::from_iter([format!("security_invoker={is_on}")]))
            }
            _ => None,
        };
        let properties = object.properties(&context.eval);
        row! {
            relowner: user_oid(object.owner(&context.eval), &context.eval),
            relpersistence: if object.schema == TEMPORARY { "t" } else { "p" },
            relrowsecurity: properties.has_row_security,
            relforcerowsecurity: properties.forces_row_security,
            relacl: super::access::access_list(properties),
            oid: object.oid,
            relnamespace: namespace_oid(object.schema),
            relam: if matches!(object.kind, "r" | "m") { HEAP } else { 0 },
            relkind: object.kind,
            reltuples: object.rows(&context.eval) as f64,
            relhasindex: object.has_key(),
            relchecks: object.relation.as_ref().and_then(Relation::constraints).map_or(0, |own| own.checks.len() as i64),
            relnatts: object.relation.as_ref().map_or(0, |_| object.columns().len() as i64),
            reloptions: options,
            relname: object.name,
        }
    };
    let index = |key: Constraint| {
        Some(
            row!(oid: key.index_oid()?, relname: key.name, relnamespace: namespace_oid("public"), relam: BTREE, relkind: "i"),
        )
    };
    objects.into_iter().map(class).chain(Constraint::all(&context.eval).filter_map(index)).collect()
}

pub(super) fn collation(data_type: &Type) -> u32 {
    match data_type {
        Type::Array(element) => collation(element),
        other => {
            if other.is_text() {
                DEFAULT_COLLATION
            } else {
                0
            }
        }
    }
}

fn attributes(_: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let plain = |relation: u32, number: i64, name: &str, data_type: &Type| {
        row! {
            attrelid: relation,
            attname: name,
            attnum: number,
            atttypid: type_oid::oid(data_type),
            attlen: i64::from(type_oid::size(data_type)),
            atttypmod: type_oid::modifier(data_type),
            attcollation: collation(data_type),
        }
    };
    let mut rows = Vec::new();
    for table in objects.iter().filter(|object| object.kind == "r") {
        rows.push(plain(table.oid, -1, "ctid", &Type::Tid));
        let columns = table.columns();
        for key in Constraint::of(table) {
            let Rule::Key { numbers, .. } = &key.rule else { continue };
            let keyed = numbers.iter().filter_map(|number| columns.get(usize::try_from(number - 1).ok()?));
            rows.extend(
                (1..).zip(keyed).map(|(number, column)| plain(key.oid + 1, number, &column.name, &column.data_type)),
            );
        }
    }

    let attribute = |(object, number, column): (std::rc::Rc<Object>, i64, stardb_storage::Column)| {
        let own = row! {
            attnotnull: column.not_null,
            atthasdef: expression(&object, &column).is_some(),
            attidentity: identity(&column).map_or("", |is_always| if is_always { "a" } else { "d" }),
            attgenerated: if column.is_generated() { "s" } else { "" },
        };
        [plain(object.oid, number, &column.name, &column.data_type), own].concat()
    };
    rows.extend(columns_of(objects).map(attribute));
    rows
}
