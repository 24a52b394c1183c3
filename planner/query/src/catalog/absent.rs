//! The catalog's tables for what StarDB lacks. Tools read them, so they exist, and are empty.

use super::SystemView;

const fn empty(name: &'static str, columns: &'static str) -> SystemView {
    SystemView::new(name, columns, |_| Vec::new())
}

const fn standard(name: &'static str, columns: &'static str) -> SystemView {
    empty(name, columns).within("information_schema")
}

pub(super) static VIEWS: &[SystemView] = &[
    empty("pg_auth_members", "roleid oid, member oid, grantor oid, admin_option bool"),
    empty("pg_default_acl", "oid oid, defaclrole oid, defaclnamespace oid, defaclobjtype char, defaclacl text[]"),
    empty(
        "pg_depend",
        "classid oid, objid oid, objsubid int4, refclassid oid, refobjid oid, refobjsubid int4, deptype char",
    ),
    empty("pg_enum", "oid oid, enumtypid oid, enumsortorder float4, enumlabel text"),
    empty(
        "pg_event_trigger",
        "oid oid, evtname text, evtevent text, evtowner oid, evtfoid oid, evtenabled char, evttags text[]",
    ),
    empty(
        "pg_foreign_data_wrapper",
        "oid oid, fdwname text, fdwowner oid, fdwhandler oid, fdwvalidator oid, fdwoptions text[]",
    ),
    empty("pg_foreign_server", "oid oid, srvname text, srvowner oid, srvfdw oid, srvoptions text[]"),
    empty("pg_foreign_table", "ftrelid oid, ftserver oid, ftoptions text[]"),
    empty("pg_inherits", "inhrelid oid, inhparent oid, inhseqno int4, inhdetachpending bool"),
    empty("pg_language", "oid oid, lanname text"),
    empty("pg_opclass", "oid oid, opcmethod oid, opcname text, opcnamespace oid, opcdefault bool"),
    empty("pg_partitioned_table", "partrelid oid, partstrat char, partnatts int2, partattrs int2vector"),
    empty("pg_publication", "oid oid, pubname text, puballtables bool"),
    empty("pg_publication_namespace", "oid oid, pnpubid oid, pnnspid oid"),
    empty("pg_publication_rel", "oid oid, prpubid oid, prrelid oid, prqual text, prattrs int2[]"),
    empty("pg_range", "rngtypid oid, rngsubtype oid, rngmultitypid oid, rngcollation oid"),
    empty("pg_rewrite", "oid oid, rulename text, ev_class oid, ev_type char, ev_enabled char"),
    empty("pg_shdescription", "objoid oid, classoid oid, description text"),
    empty(
        "pg_statistic_ext",
        "oid oid, stxrelid oid, stxname text, stxnamespace oid, stxstattarget int4, stxkeys int2[], stxkind \"char\"[]",
    ),
    empty(
        "pg_stats",
        "schemaname text, tablename text, attname text, null_frac float4, avg_width int4, n_distinct float4, most_common_vals text, \
         histogram_bounds text",
    ),
    empty(
        "pg_trigger",
        "oid oid, tgrelid oid, tgname text, tgfoid oid, tgenabled char, tgisinternal bool, tgconstraint oid",
    ),
    standard(
        "parameters",
        "specific_catalog text, specific_schema text, specific_name text, ordinal_position int4, parameter_mode text, \
         parameter_name text, data_type text",
    ),
    standard(
        "referential_constraints",
        "constraint_catalog text, constraint_schema text, constraint_name text, unique_constraint_catalog text, \
         unique_constraint_schema text, unique_constraint_name text, match_option text, update_rule text, delete_rule text",
    ),
    standard(
        "routines",
        "specific_catalog text, specific_schema text, specific_name text, routine_catalog text, routine_schema text, \
         routine_name text, routine_type text, data_type text, routine_definition text",
    ),
    standard(
        "triggers",
        "trigger_schema text, trigger_name text, event_manipulation text, event_object_schema text, event_object_table text",
    ),
];
