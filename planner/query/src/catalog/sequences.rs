//! Sequences in the catalog, and the functions on them. That of a serial or an identity column is `table_column_seq`.

use stardb_functions::function::{Args, Dependence, FunctionRegistry};
use stardb_functions::scalar::text::quote_identifier;
use stardb_functions::{Effect, EvalContext};
use stardb_storage::{Column, Identity, Relation};
use stardb_syntax::{Alteration, ColumnChange, Definition, ObjectKind};
use stardb_types::value::Value;
use stardb_types::{Code, Result, bail};

use super::objects::Object;
use super::references::name_parts;
use super::{SystemView, add_function, row};

pub(super) static VIEWS: &[SystemView] = &[SystemView::new(
    "pg_sequence",
    "seqrelid oid, seqtypid oid = 20, seqstart int8, seqincrement int8, seqmax int8 = 9223372036854775807, seqmin int8 = 1, \
     seqcache int8 = 1, seqcycle bool = f",
    |context| {
        let describe = |object: Object| match object.relation? {
            Relation::Sequence(own) => {
                Some(row!(seqrelid: object.oid, seqstart: own.values.start, seqincrement: own.values.increment))
            }
            _ => None,
        };
        Object::stored(&context.eval).filter_map(describe).collect()
    },
)];

fn name_for(relation: &Relation, column: &Column) -> String {
    format!("{}_{}_seq", relation.name(), column.name)
}

/// A sequence's values, its relation, and its column if it is no relation itself.
fn find<'a>(written: &str, context: &'a EvalContext) -> Result<(Identity, &'a Relation, Option<&'a Column>)> {
    let name = name_parts(written).and_then(|mut parts| parts.pop()).unwrap_or_default();
    if let Some(relation @ Relation::Sequence(sequence)) = context.snapshot.relation(&name) {
        return Ok((sequence.values, relation, None));
    }
    let of_column = |relation: &'a Relation| {
        let column = relation
            .columns()
            .iter()
            .find(|column| column.identity().is_some() && name_for(relation, column) == name)?;
        Some((*column.identity()?, relation, Some(column)))
    };
    let missing = || Code::UndefinedTable.error(format_args!("sequence \"{name}\" does not exist"));
    context
        .snapshot
        .stored_relations()
        .filter(|relation| name.starts_with(relation.name()))
        .find_map(of_column)
        .ok_or_else(missing)
}

fn next_value(args: &Args) -> Result<Value<'static>> {
    let (values, relation, _) = find(args[0].text(), args.context)?;
    let context = args.context;
    if context.settings.is_on("transaction_read_only") {
        bail!(ReadOnlySqlTransaction, "cannot execute nextval() in a read-only transaction");
    }
    // Whoever may add rows to a table may draw its keys.
    let owner = if let Relation::Sequence(own) = relation {
        own.owned_by.and_then(|(id, _)| context.snapshot.with_id(id))
    } else {
        None
    };
    context.rights().require(owner.unwrap_or(relation), stardb_storage::Privilege::Insert)?;
    let number = context.client.sessions()?.draw(values.sequence)?;
    match i64::try_from(i128::from(values.first) + i128::from(values.increment) * i128::from(number)) {
        Ok(value) => Ok(value.into()),
        Err(_) => {
            bail!(SequenceGeneratorLimitExceeded, "sequence \"{}\" has reached the end of its values", args[0].text())
        }
    }
}

/// Restarts the sequence when the statement ends, as part of its transaction.
fn set_value(args: &Args) -> Result<Value<'static>> {
    let (values, relation, column) = find(args[0].text(), args.context)?;
    let next =
        Some(args[1].int().saturating_add(if args.get(2).is_none_or(Value::bool) { values.increment } else { 0 }));
    let change = match column {
        Some(column) => Alteration::Column { name: column.name.clone(), change: ColumnChange::Restart(next) },
        None => Alteration::Restart(next),
    };
    let restart = Definition::Alter {
        kind: ObjectKind::Table,
        name: relation.name().to_owned(),
        if_exists: false,
        changes: vec![change],
    };
    args.context.client.request(Effect::Define(Box::new(restart)))?;
    Ok(args[1].int().into())
}

fn serial_sequence(args: &Args) -> Option<String> {
    let snapshot = &args.context.snapshot;
    let relation = snapshot.relation(name_parts(args[0].text())?.last()?)?;
    let position = relation.columns().iter().position(|column| column.name == args[1].text())?;
    let column = &relation.columns()[position];
    let is_owned =
        |other: &&Relation| matches!(other, Relation::Sequence(own) if own.owned_by == Some((relation.id(), position)));
    let named = || snapshot.stored_relations().find(is_owned).map(|sequence| sequence.name().to_owned());
    let name = column.identity().map(|_| name_for(relation, column)).or_else(named)?;
    Some(format!("public.{}", quote_identifier(&name)))
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("nextval", "text -> int8", next_value).depends_on(Dependence::Volatile);
    functions.add("setval", "text, int8, bool? -> int8", set_value).depends_on(Dependence::Volatile);
    add_function(functions, "pg_get_serial_sequence", "text, text -> text", |args| Ok(serial_sequence(args).into()));
}
