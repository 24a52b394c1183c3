//! Users, grants, policies and comments as PostgreSQL's catalog has them, and the functions that ask about a right.

use stardb_functions::function::{Args, FunctionRegistry};
use stardb_functions::{EvalContext, Rights};
use stardb_storage::{PUBLIC, Policy, Privilege, Properties, StoredSql};
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::objects::{OWNER, Object, column_number, user_name, user_oid};
use super::references::class_argument;
use super::{Row, SystemView, add_function, row};
use crate::PlanContext;

const GRANT_COLUMNS: &str = "grantor text, grantee text, table_catalog text, table_schema text, table_name text, privilege_type text, \
                             is_grantable text = NO, with_hierarchy text = NO";

pub(super) static VIEWS: &[SystemView] = &[
    SystemView::new(
        "pg_roles",
        "oid oid, rolname text, rolsuper bool = f, rolinherit bool = t, rolcreaterole bool = f, rolcreatedb bool = f, \
         rolcanlogin bool = t, rolreplication bool = f, rolconnlimit int4 = -1, rolpassword text, rolvaliduntil timestamptz, \
         rolbypassrls bool = f, rolconfig text[]",
        |context| {
            let users = context.eval.snapshot.users().values().map(|user| {
                let settings = user.read_only.then(|| Value::from_iter(["default_transaction_read_only=on"]));
                row!(oid: user_oid(&user.name, &context.eval), rolname: user.name.as_str(), rolconfig: settings)
            });
            let administrator =
                row!(oid: OWNER, rolname: "star", rolsuper: true, rolcreaterole: true, rolbypassrls: true);
            [administrator].into_iter().chain(users).collect()
        },
    ),
    SystemView::new(
        "pg_user",
        "usename text, usesysid oid, usecreatedb bool = f, usesuper bool, userepl bool = f, valuntil timestamptz",
        |context| {
            let describe =
                |name: &str| row!(usename: name, usesysid: user_oid(name, &context.eval), usesuper: name == "star");
            ["star"].into_iter().chain(context.eval.snapshot.users().keys().map(String::as_str)).map(describe).collect()
        },
    ),
    SystemView::new(
        "pg_policy",
        "oid oid = 0, polname text, polrelid oid, polcmd char, polpermissive bool, polroles oid[], polqual text, polwithcheck text",
        |context| {
            policies(context, |object, policy| {
                let oid = |user: &String| if user == PUBLIC { 0 } else { user_oid(user, &context.eval) };
                row! {
                    polname: policy.name.as_str(),
                    polrelid: object.oid,
                    polcmd: policy.command.map_or('*', Privilege::letter).to_string(),
                    polpermissive: policy.is_permissive,
                    polroles: Value::from_iter(policy.users.iter().map(oid)),
                    polqual: text_of(&policy.using),
                    polwithcheck: text_of(&policy.check),
                }
            })
        },
    ),
    SystemView::new(
        "pg_policies",
        "schemaname text = public, tablename text, policyname text, permissive text, roles text[], cmd text, qual text, with_check text",
        |context| {
            policies(context, |object, policy| {
                row! {
                    tablename: object.name.as_str(),
                    policyname: policy.name.as_str(),
                    permissive: if policy.is_permissive { "PERMISSIVE" } else { "RESTRICTIVE" },
                    roles: Value::from_iter(policy.users.iter().map(String::as_str)),
                    cmd: policy.command.map_or("ALL", Privilege::name),
                    qual: text_of(&policy.using),
                    with_check: text_of(&policy.check),
                }
            })
        },
    ),
    SystemView::of_relations(
        "pg_description",
        "objoid oid, classoid oid, objsubid int4, description text",
        |context, objects| {
            let class = Object::named("pg_class", &context.eval).last().map(|catalog| catalog.oid);
            let describe = |object: &Object| {
                let own = comments(object, &context.eval).into_iter();
                Vec::from_iter(own.map(
                    |(number, text)| row!(objoid: object.oid, classoid: class, objsubid: number, description: text),
                ))
            };
            objects.iter().flat_map(describe).collect()
        },
    ),
    SystemView::of_relations("table_privileges", GRANT_COLUMNS, grants).within("information_schema"),
    SystemView::of_relations("role_table_grants", GRANT_COLUMNS, grants).within("information_schema"),
];

fn text_of(sql: &Option<StoredSql>) -> Option<String> {
    sql.as_ref().map(|sql| format!("({})", sql.text))
}

/// A user sees the policies that are for them, since another's may name another tenant.
fn policies(context: &PlanContext, describe: impl Fn(&Object, &Policy) -> Row) -> Vec<Row> {
    let rights = context.eval.rights();
    let mut rows = Vec::new();
    for object in Object::stored(&context.eval) {
        let is_owner = object.relation.as_ref().is_some_and(|relation| rights.owns(relation));
        let is_shown = |policy: &&Policy| {
            is_owner || policy.users.iter().any(|user| user == PUBLIC || Some(user.as_str()) == rights.user())
        };
        rows.extend(
            object.properties(&context.eval).policies.iter().filter(is_shown).map(|policy| describe(&object, policy)),
        );
    }
    rows
}

/// Each with its column's number, or zero.
fn comments<'a>(object: &Object, context: &'a EvalContext) -> Vec<(i64, &'a str)> {
    let properties = object.properties(context);
    let numbered = |(position, text): (&usize, &'a String)| {
        Some((column_number(object.relation.as_ref()?, *position)?, text.as_str()))
    };
    properties
        .comment
        .iter()
        .map(|text| (0, text.as_str()))
        .chain(properties.column_comments.iter().filter_map(numbered))
        .collect()
}

pub(super) fn access_list(properties: &Properties) -> Option<Value<'static>> {
    let owner = properties.owner.as_deref().unwrap_or("star");
    let granted = properties.grants.iter().map(|(user, privileges)| {
        let letters = String::from_iter(privileges.iter().map(|privilege| privilege.letter()));
        format!("{}={letters}/{owner}", if user == PUBLIC { "" } else { user })
    });
    (!properties.grants.is_empty()).then(|| [format!("{owner}=arwdD/{owner}")].into_iter().chain(granted).collect())
}

fn grants(context: &PlanContext, objects: Vec<Object>) -> Vec<Row> {
    let mut rows = Vec::new();
    for object in objects.iter().filter(|object| object.relation.is_some()) {
        let owner = object.owner(&context.eval);
        let granted = object.properties(&context.eval).grants.iter();
        let granted = granted.flat_map(|(user, own)| own.iter().map(move |privilege| (user.as_str(), *privilege)));
        rows.extend(Privilege::ALL.map(|privilege| (owner, privilege)).into_iter().chain(granted).map(
            |(user, privilege)| {
                row! {
                    grantor: owner,
                    grantee: if user == PUBLIC { "PUBLIC" } else { user },
                    table_catalog: context.eval.client.identity.database.as_str(),
                    table_schema: object.schema,
                    table_name: object.name.as_str(),
                    privilege_type: privilege.name(),
                }
            },
        ));
    }
    rows
}

/// The rights of the user that a call names first, if it has more than `own` arguments, and where the others start.
fn asked_user<'a>(args: &'a Args, own: usize) -> (Rights<'a>, usize) {
    let name = match &args[0] {
        _ if args.len() == own => return (args.context.rights(), 0),
        Value::Int(oid) => user_name(*oid, args.context),
        other => other.text(),
    };
    let snapshot = &args.context.snapshot;
    (Rights::new(snapshot, (name == PUBLIC || snapshot.users().contains_key(name)).then_some(name)), 1)
}

/// The privileges in a call's last argument.
fn asked_words(args: &Args) -> Vec<String> {
    args[args.len() - 1]
        .text()
        .split(',')
        .map(|words| words.split_whitespace().next().unwrap_or_default().to_uppercase())
        .collect()
}

fn has_on_relation(args: &Args, own: usize) -> Result<Value<'static>> {
    let (rights, first) = asked_user(args, own);
    let oid = class_argument(args, first)?;
    let mut relations = args.context.snapshot.relations();
    let object = Object::with_oid(oid, args.context);
    let relation = match &object {
        Some(object) => object.relation.as_ref(),
        None if let Some(hidden) =
            relations.find(|relation| i64::from(super::objects::oid_of(relation.id())) == oid) =>
        {
            Some(hidden)
        }
        None => return Ok(Value::Null),
    };
    let mut has_any = false;
    for word in asked_words(args) {
        has_any |= match (Privilege::ALL.into_iter().find(|privilege| privilege.name() == word), relation) {
            (Some(privilege), Some(relation)) => rights.has(relation, privilege),
            (Some(privilege), None) => privilege == Privilege::Select,
            (None, _) if matches!(word.as_str(), "REFERENCES" | "TRIGGER") => {
                relation.is_some_and(|relation| rights.owns(relation))
            }
            (None, _) => bail!(InvalidParameterValue, "unrecognized privilege type: \"{word}\""),
        };
    }
    Ok(has_any.into())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    for user in ["", "text, ", "oid, "] {
        for (name, parameters) in [
            ("has_table_privilege", "any, text"),
            ("has_any_column_privilege", "any, text"),
            ("has_column_privilege", "any, any, text"),
        ] {
            let own = parameters.split(',').count();
            add_function(functions, name, &format!("{user}{parameters} -> bool"), move |args| {
                has_on_relation(args, own)
            });
        }
        for name in
            ["has_schema_privilege", "has_database_privilege", "has_sequence_privilege", "has_function_privilege"]
        {
            add_function(functions, name, &format!("{user}any, text -> bool"), |args| {
                Ok((asked_user(args, 2).0.may_create() || asked_words(args).iter().any(|word| word != "CREATE")).into())
            });
        }
        add_function(functions, "pg_has_role", &format!("{user}any, text -> bool"), |args| {
            let (rights, first) = asked_user(args, 2);
            let role = if let Value::Int(oid) = args[first] {
                user_name(oid, args.context).into()
            } else {
                args.as_text(first)?
            };
            Ok(rights.user().is_none_or(|user| user == role).into())
        });
    }
    add_function(functions, "row_security_active", "any -> bool", |args| {
        let relation = Object::with_oid(class_argument(args, 0)?, args.context).and_then(|object| object.relation);
        Ok(relation.is_some_and(|relation| args.context.rights().is_filtered(&relation)).into())
    });
    let comment = |args: &Args, number: i64| {
        let own = Object::with_oid(args[0].int(), args.context)
            .map(|object| comments(&object, args.context))
            .unwrap_or_default();
        Ok(own.into_iter().find(|(known, _)| *known == number).map(|(_, text)| text.to_owned()).into())
    };
    add_function(functions, "obj_description", "oid, text? -> text", move |args| comment(args, 0));
    add_function(functions, "col_description", "oid, int4 -> text", move |args| comment(args, args[1].int()));
}
