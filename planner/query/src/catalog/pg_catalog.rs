//! The tables of `pg_catalog`. The tables for features that StarDB lacks exist, but are empty.

use stardb_storage::{Relation, Type};
use stardb_types::type_oid;
use stardb_types::value::Value;

use super::constraints::{Constraint, Rule};
use super::objects::{
    BTREE, DATABASE, HEAP, NAMESPACES, OWNER, Object, columns_of, expression, identity, namespace_oid,
};
use super::{Row, RowSource, SystemView, row};
use crate::PlanContext;

const DEFAULT_COLLATION: u32 = 100;
const FIRST_FUNCTION: u32 = 14_000;

const fn view(name: &'static str, columns: &'static str, rows: fn(&PlanContext) -> Vec<Row>) -> SystemView {
    SystemView { schema: "pg_catalog", name, columns, rows: RowSource::Catalog(rows) }
}

const fn of_relations(
    name: &'static str,
    columns: &'static str,
    rows: fn(&PlanContext, Vec<Object>) -> Vec<Row>,
) -> SystemView {
    SystemView { schema: "pg_catalog", name, columns, rows: RowSource::Relations(rows) }
}

const fn empty(name: &'static str, columns: &'static str) -> SystemView {
    view(name, columns, |_| Vec::new())
}

pub(super) static VIEWS: &[SystemView] = &[
    view("pg_namespace", "oid oid, nspname text, nspowner oid = 10, nspacl text[]", |_| {
        NAMESPACES.iter().map(|(oid, name)| row!(oid: *oid, nspname: *name)).collect()
    }),
    of_relations(
        "pg_class",
        "oid oid, relname text, relnamespace oid, reltype oid = 0, reloftype oid = 0, relowner oid = 10, relam oid = 0, \
         relfilenode oid = 0, reltablespace oid = 0, relpages int4 = 0, reltuples float4 = 0, relallvisible int4 = 0, \
         reltoastrelid oid = 0, relhasindex bool = f, relisshared bool = f, relpersistence char = p, relkind char, \
         relnatts int2 = 0, relchecks int2 = 0, relhasrules bool = f, relhastriggers bool = f, relhassubclass bool = f, \
         relrowsecurity bool = f, relforcerowsecurity bool = f, relispopulated bool = t, relreplident char = d, \
         relispartition bool = f, relacl text[], reloptions text[], relpartbound text",
        classes,
    ),
    of_relations(
        "pg_attribute",
        "attrelid oid, attname text, atttypid oid, attstattarget int4 = -1, attlen int2, attnum int2, attndims int4 = 0, \
         atttypmod int4, attbyval bool = f, attalign char = i, attstorage char = p, attcompression char =, attnotnull bool, \
         atthasdef bool, atthasmissing bool = f, attidentity char, attgenerated char, attisdropped bool = f, \
         attislocal bool = t, attinhcount int4 = 0, attcollation oid, attacl text[], attoptions text[], attfdwoptions text[]",
        attributes,
    ),
    view("pg_attrdef", "oid oid = 0, adrelid oid, adnum int2, adbin text", |context| {
        columns_of(Object::stored(&context.eval))
            .filter_map(|(object, number, column)| {
                Some(row!(adrelid: object.oid, adnum: number, adbin: expression(&object, &column)?))
            })
            .collect()
    }),
    view(
        "pg_type",
        "oid oid, typname text, typnamespace oid, typowner oid = 10, typlen int2, typbyval bool = f, typtype char = b, \
         typcategory char, typispreferred bool = f, typisdefined bool = t, typdelim char, typrelid oid = 0, typelem oid = 0, \
         typarray oid = 0, typinput text, typoutput text, typreceive text, typsend text, typalign char = i, typstorage char = p, \
         typnotnull bool = f, typbasetype oid = 0, typtypmod int4 = -1, typndims int4 = 0, typcollation oid, typdefault text, \
         typacl text[]",
        types,
    ),
    view(
        "pg_index",
        "indexrelid oid, indrelid oid, indnatts int2, indnkeyatts int2, indisunique bool, indnullsnotdistinct bool = f, \
         indisprimary bool, indisexclusion bool = f, indimmediate bool = t, indisclustered bool = f, indisvalid bool = t, \
         indisready bool = t, indislive bool = t, indisreplident bool = f, indkey int2[], indcollation oid[], indclass oid[], \
         indoption int2[], indexprs text, indpred text",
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
    view(
        "pg_constraint",
        "oid oid, conname text, connamespace oid = 2200, contype char, condeferrable bool = f, condeferred bool = f, \
         convalidated bool = t, conrelid oid, contypid oid = 0, conindid oid, conparentid oid = 0, confrelid oid = 0, \
         confupdtype char =, confdeltype char =, confmatchtype char =, conislocal bool = t, connoinherit bool = t, conkey int2[], \
         confkey int2[], conbin text",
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
    view("pg_am", "oid oid, amname text, amtype char", |_| {
        vec![row!(oid: HEAP, amname: "heap", amtype: "t"), row!(oid: BTREE, amname: "btree", amtype: "i")]
    }),
    view(
        "pg_collation",
        "oid oid, collname text, collnamespace oid = 11, collprovider char = d, collcollate text = C, collctype text = C",
        |_| vec![row!(oid: DEFAULT_COLLATION, collname: "default")],
    ),
    view(
        "pg_database",
        "oid oid, datname text, datdba oid = 10, encoding int4 = 6, datlocprovider char = c, datistemplate bool = f, \
         datallowconn bool = t, datconnlimit int4 = -1, dattablespace oid = 1663, datcollate text = C, datctype text = C, \
         daticulocale text, datlocale text, daticurules text, datacl text[]",
        |context| vec![row!(oid: DATABASE, datname: context.eval.client.identity.database.as_str())],
    ),
    view(
        "pg_tablespace",
        "oid oid = 1663, spcname text = pg_default, spcowner oid = 10, spcacl text[], spcoptions text[]",
        |_| vec![Vec::new()],
    ),
    view(
        "pg_roles",
        "oid oid, rolname text, rolsuper bool = f, rolinherit bool = t, rolcreaterole bool = f, rolcreatedb bool = f, \
         rolcanlogin bool = t, rolreplication bool = f, rolconnlimit int4 = -1, rolpassword text, rolvaliduntil timestamptz, \
         rolbypassrls bool = f, rolconfig text[]",
        |context| {
            let users = (OWNER + 1..).zip(context.eval.snapshot.users().values()).map(|(oid, user)| {
                row!(oid: oid, rolname: user.name.as_str(), rolconfig: user.read_only.then(|| Value::from_iter(["default_transaction_read_only=on"])))
            });
            [row!(oid: OWNER, rolname: "star", rolsuper: true, rolcreaterole: true)].into_iter().chain(users).collect()
        },
    ),
    view(
        "pg_proc",
        "oid oid, proname text, pronamespace oid = 11, proowner oid = 10, prolang oid = 12, prokind char = f, prosecdef bool = f, \
         proretset bool = f, provolatile char = i, proparallel char = s, prorettype oid = 0, prosrc text, proacl text[]",
        |_| {
            (FIRST_FUNCTION..)
                .zip(crate::catalog::listed_functions())
                .map(|(oid, function)| row!(oid: oid, proname: function.name))
                .collect()
        },
    ),
    view(
        "pg_extension",
        "oid oid = 13100, extname text = postgis, extowner oid = 10, extnamespace oid = 2200, extversion text = 3.3.0",
        |_| vec![Vec::new()],
    ),
    view(
        "pg_settings",
        "name text, setting text, unit text, context text = user, vartype text = string, source text = default",
        |context| context.eval.settings.all().map(|(name, value, _)| row!(name: name, setting: value)).collect(),
    ),
    view(
        "pg_tables",
        "schemaname text = public, tablename text, tableowner text = star, tablespace text, hasindexes bool",
        |context| {
            Object::stored(&context.eval)
                .map(|object| row!(hasindexes: object.has_key(), tablename: object.name))
                .collect()
        },
    ),
    of_relations(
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
    empty("pg_views", "schemaname text, viewname text, viewowner text, definition text"),
    empty("pg_auth_members", "roleid oid, member oid, grantor oid, admin_option bool"),
    empty(
        "pg_depend",
        "classid oid, objid oid, objsubid int4, refclassid oid, refobjid oid, refobjsubid int4, deptype char",
    ),
    empty("pg_description", "objoid oid, classoid oid, objsubid int4, description text"),
    empty("pg_enum", "oid oid, enumtypid oid, enumsortorder float4, enumlabel text"),
    empty("pg_inherits", "inhrelid oid, inhparent oid, inhseqno int4, inhdetachpending bool"),
    empty("pg_language", "oid oid, lanname text"),
    empty("pg_opclass", "oid oid, opcmethod oid, opcname text, opcnamespace oid, opcdefault bool"),
    empty(
        "pg_policy",
        "oid oid, polname text, polrelid oid, polcmd char, polpermissive bool, polroles oid[], polqual text, polwithcheck text",
    ),
    empty("pg_publication", "oid oid, pubname text, puballtables bool"),
    empty("pg_publication_namespace", "oid oid, pnpubid oid, pnnspid oid"),
    empty("pg_publication_rel", "oid oid, prpubid oid, prrelid oid, prqual text, prattrs int2[]"),
    empty("pg_range", "rngtypid oid, rngsubtype oid, rngmultitypid oid, rngcollation oid"),
    empty("pg_rewrite", "oid oid, rulename text, ev_class oid, ev_type char, ev_enabled char"),
    empty(
        "pg_sequence",
        "seqrelid oid, seqtypid oid, seqstart int8, seqincrement int8, seqmax int8, seqmin int8, seqcache int8, seqcycle bool",
    ),
    empty(
        "pg_statistic_ext",
        "oid oid, stxrelid oid, stxname text, stxnamespace oid, stxstattarget int4, stxkeys int2[], stxkind \"char\"[]",
    ),
    empty(
        "pg_trigger",
        "oid oid, tgrelid oid, tgname text, tgfoid oid, tgenabled char, tgisinternal bool, tgconstraint oid",
    ),
];

/// The function with an oid.
pub(super) fn function(oid: i64) -> Option<&'static stardb_functions::function::Function> {
    crate::catalog::listed_functions().get(usize::try_from(oid - i64::from(FIRST_FUNCTION)).ok()?).copied()
}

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
            _ => None,
        };
        row! {
            oid: object.oid,
            relnamespace: namespace_oid(object.schema),
            relam: if object.relation.is_some() { HEAP } else { 0 },
            relkind: object.kind,
            reltuples: object.rows() as f64,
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

fn collation(data_type: &Type) -> u32 {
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
    let attribute = |(object, number, column): (std::rc::Rc<Object>, i64, stardb_storage::Column)| {
        row! {
            attrelid: object.oid,
            attname: column.name.as_str(),
            attnum: number,
            atttypid: type_oid::oid(&column.data_type),
            attlen: i64::from(type_oid::size(&column.data_type)),
            atttypmod: type_oid::modifier(&column.data_type),
            attnotnull: column.not_null,
            atthasdef: expression(&object, &column).is_some(),
            attidentity: identity(&column).map_or("", |is_always| if is_always { "a" } else { "d" }),
            attgenerated: if column.is_generated() { "s" } else { "" },
            attcollation: collation(&column.data_type),
        }
    };
    columns_of(objects).map(attribute).collect()
}

fn types(_: &PlanContext) -> Vec<Row> {
    let both = |entry: &type_oid::TypeEntry| {
        let data_type = &entry.data_type;
        let category = match data_type {
            Type::Bool => "B",
            Type::Interval => "T",
            _ if data_type.is_number() || *data_type == Type::Oid => "N",
            _ if data_type.is_text() => "S",
            _ if data_type.is_instant() => "D",
            _ => "U",
        };
        let shared = |routine: &str| {
            row! {
                typnamespace: namespace_oid(if data_type.is_spatial() { "public" } else { "pg_catalog" }),
                typdelim: ",",
                typcollation: collation(data_type),
                typinput: format!("{routine}_in"),
                typoutput: format!("{routine}_out"),
                typreceive: format!("{routine}_recv"),
                typsend: format!("{routine}_send"),
            }
        };
        let plain = row!(oid: entry.oid, typname: entry.name, typlen: i64::from(entry.size), typcategory: category, typarray: entry.array_oid);
        let array = row!(oid: entry.array_oid, typname: format!("_{}", entry.name), typlen: -1, typcategory: "A", typelem: entry.oid);
        [[plain, shared(entry.name)].concat(), [array, shared("array")].concat()]
    };
    type_oid::TYPES.iter().flat_map(both).collect()
}
