//! A prepared INSERT of one row into a stream, compiled once to a formula for each column.
//!
//! On any error the statement falls back to the general path, which reports the error.

use std::sync::Arc;

use parking_lot::Mutex;
use stardb_query::PlanContext;
use stardb_query::binder::Formula;
use stardb_storage::{AccessStamp, Computed, Datum, Micros, Privilege, Relation, StreamDefinition, Transaction, Type};
use stardb_syntax::{ast, parse_expression, plain_values, relation_name};
use stardb_types::Result;
use stardb_types::value::{Value, datetime};

use super::{Target, is_default};

/// What the last run of a prepared statement has compiled.
#[derive(Default)]
pub struct InsertCache(Mutex<Option<CompiledInsert>>);

struct CompiledInsert {
    stream: Arc<StreamDefinition>,
    parameters: Arc<[Type]>,
    access: AccessStamp,
    user: Option<String>,
    /// A formula for each column, the generated ones last. `None` if the statement needs the general path.
    formulas: Option<Vec<(usize, Formula)>>,
    /// For each generated column, the context that it is evaluated in.
    generated: Vec<Option<Arc<PlanContext>>>,
}

impl InsertCache {
    /// Runs the INSERT by its compiled formulas. Returns false, having written nothing, if it needs the general path.
    pub(crate) fn insert(
        &self,
        insert: &ast::Insert,
        context: &Arc<PlanContext>,
        transaction: &mut Transaction,
    ) -> Result<bool> {
        if !context.parameters.has_values() || !context.eval.settings.is_on("star.use_indexes") {
            return Ok(false);
        }
        let mut cached = self.0.lock();
        if !cached.as_ref().is_some_and(|compiled| compiled.fits(context)) {
            *cached = CompiledInsert::new(insert, context);
        }
        let Some((compiled, row)) = cached.as_ref().and_then(|compiled| Some((compiled, compiled.row(context)?)))
        else {
            return Ok(false);
        };
        transaction.append_row(&compiled.stream, row)?;
        Ok(true)
    }
}

impl CompiledInsert {
    fn new(insert: &ast::Insert, context: &Arc<PlanContext>) -> Option<Self> {
        let ast::TableObject::TableName(name) = &insert.table else { return None };
        let target = Target::granted(&relation_name(name).ok()?, Privilege::Insert, context).ok()?;
        let Relation::Stream(stream) = &target.relation else { return None };
        let mut generated = vec![None; target.columns().len()];
        let formulas = formulas(insert, &target, context, &mut generated);
        Some(Self {
            stream: stream.definition.clone(),
            parameters: context.parameters.types(),
            access: context.eval.snapshot.access_stamp.clone(),
            user: context.eval.rights().user().map(str::to_owned),
            formulas,
            generated,
        })
    }

    fn fits(&self, context: &PlanContext) -> bool {
        context.parameters.have_types(&self.parameters)
            && self.access == context.eval.snapshot.access_stamp
            && self.user.as_deref() == context.eval.rights().user()
            && self.generated.iter().flatten().all(|own| context.eval.snapshot.still_has(&own.eval.snapshot))
            && matches!(context.eval.snapshot.relation(&self.stream.name),
                Some(Relation::Stream(stream)) if Arc::ptr_eq(&stream.definition, &self.stream))
    }

    fn row(&self, context: &PlanContext) -> Option<Vec<Datum>> {
        let formulas = self.formulas.as_ref()?;
        let time = self.stream.indexed.time;
        let mut row = vec![Value::Null; self.stream.columns.len()];
        row[time] = context.eval.statement_time.into();
        for (position, formula) in formulas {
            row[*position] = formula.evaluate(&row, self.generated[*position].as_deref().unwrap_or(context)).ok()?;
        }
        // The general path has the notice for a row that retention hides.
        let oldest = self
            .stream
            .retention
            .map_or(Micros::MIN, |retention| context.eval.statement_time.saturating_sub(retention));
        if !matches!(row[time], Value::Int(time) if datetime::is_finite(time) && time >= oldest) {
            return None;
        }
        let datum = |(value, column): (Value, &stardb_storage::Column)| match value {
            Value::Null => (!column.not_null).then_some(Datum::Null),
            Value::Bool(value) => Some(Datum::Bool(value)),
            Value::Int(value) => Some(Datum::Int(value)),
            Value::Float(value) => Some(Datum::Float(value)),
            Value::Text(text) => Some(Datum::Text(text.into_owned())),
            Value::Bytes(bytes) => Some(Datum::Bytes(bytes.into_owned())),
            _ => None,
        };
        row.into_iter().zip(&self.stream.columns).map(datum).collect()
    }
}

fn formulas(
    insert: &ast::Insert,
    target: &Target,
    context: &Arc<PlanContext>,
    generated: &mut [Option<Arc<PlanContext>>],
) -> Option<Vec<(usize, Formula)>> {
    let [cells] = plain_values(insert.source.as_ref()?)?.rows.as_slice() else { return None };
    let names = insert.columns.iter().map(relation_name).collect::<Result<Vec<_>>>().ok()?;
    let given = match names.is_empty() {
        true => target.implied_positions().take(cells.len()).collect(),
        false => target.positions(&names).ok()?,
    };
    if given.len() != cells.len()
        || target.is_filtered()
        || insert.on.is_some()
        || insert.returning.is_some()
        || !target.relation.keys().is_empty()
        || !target.relation.checks().is_empty()
    {
        return None;
    }
    let mut formulas = Vec::new();
    let mut last = Vec::new();
    for (position, column) in target.columns().iter().enumerate() {
        if !Datum::holds(&column.data_type) {
            return None;
        }
        let cell = given.iter().zip(cells.iter()).find(|(given, cell)| **given == position && !is_default(cell));
        let written = |expr: &ast::Expr| Some((position, Formula::of_written(expr, &column.data_type, context).ok()??));
        match (cell, &column.computed) {
            (Some(_), Some(Computed::Generated { .. })) | (_, Some(Computed::Identity(_))) => return None,
            (Some((_, cell)), _) => formulas.push(written(cell)?),
            (None, Some(Computed::Default(text))) => formulas.push(written(&parse_expression(text).ok()?)?),
            (None, Some(Computed::Generated { .. })) => {
                let column = target.generated(position).ok()??;
                last.push((position, column.compiled.formula.clone()?));
                generated[position] = Some(column.context.clone());
            }
            (None, None) => {}
        }
    }
    formulas.extend(last);
    Some(formulas)
}
