//! A prepared INSERT of one row into a stream, compiled once to a formula for each column.
//!
//! Whatever goes wrong here is left to the general path, which knows how to report it.

use std::sync::Arc;

use parking_lot::Mutex;
use stardb_query::PlanContext;
use stardb_query::binder::Formula;
use stardb_storage::{Computed, Datum, Relation, StreamDefinition, Transaction, Type};
use stardb_syntax::{ast, parse_expression, relation_name};
use stardb_types::Result;
use stardb_types::value::{Value, datetime};

use super::insert::plain_values;
use super::{Target, is_default};

/// What the last run of a prepared statement has compiled.
#[derive(Default)]
pub struct RowCache(Mutex<Option<CompiledInsert>>);

struct CompiledInsert {
    stream: Arc<StreamDefinition>,
    parameters: Vec<Type>,
    /// A formula for each column, the generated ones last. `None` if the statement is not that plain.
    formulas: Option<Vec<(usize, Formula)>>,
    /// What generated columns are evaluated in.
    generated: Vec<Option<Arc<PlanContext>>>,
}

impl RowCache {
    /// Runs the statement if it can, and says whether it has.
    pub(crate) fn insert(
        &self,
        insert: &ast::Insert,
        env: &Arc<PlanContext>,
        transaction: &mut Transaction,
    ) -> Result<bool> {
        if env.parameters.is_empty() || env.parameters.is_describing() || !env.eval.settings.is_on("star.use_indexes") {
            return Ok(false);
        }
        let mut cached = self.0.lock();
        if !cached.as_ref().is_some_and(|recipe| recipe.fits(env)) {
            *cached = CompiledInsert::new(insert, env);
        }
        let Some((recipe, row)) = cached.as_ref().and_then(|recipe| Some((recipe, recipe.row(env)?))) else {
            return Ok(false);
        };
        transaction.append_row(&recipe.stream, row)?;
        Ok(true)
    }
}

impl CompiledInsert {
    fn new(insert: &ast::Insert, env: &Arc<PlanContext>) -> Option<Self> {
        let ast::TableObject::TableName(name) = &insert.table else { return None };
        let target = Target::new(&relation_name(name).ok()?, env).ok()?;
        let Relation::Stream(stream) = &target.relation else { return None };
        let mut generated = vec![None; target.columns().len()];
        let formulas = formulas(insert, &target, env, &mut generated);
        Some(Self { stream: stream.definition.clone(), parameters: env.parameters.types(), formulas, generated })
    }

    fn fits(&self, env: &PlanContext) -> bool {
        env.parameters.have_types(&self.parameters)
            && self.generated.iter().flatten().all(|own| env.eval.snapshot.still_has(&own.eval.snapshot))
            && matches!(env.eval.snapshot.relation(&self.stream.name),
                Some(Relation::Stream(stream)) if Arc::ptr_eq(&stream.definition, &self.stream))
    }

    fn row(&self, env: &PlanContext) -> Option<Vec<Datum>> {
        let (formulas, time) = (self.formulas.as_ref()?, self.stream.indexed.time);
        let mut row = vec![Value::Null; self.stream.columns.len()];
        row[time] = env.eval.statement_time.into();
        for (position, formula) in formulas {
            row[*position] = formula.evaluate(&row, self.generated[*position].as_deref().unwrap_or(env)).ok()?;
        }
        matches!(row[time], Value::Int(time) if datetime::is_finite(time)).then_some(())?;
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
    env: &PlanContext,
    generated: &mut [Option<Arc<PlanContext>>],
) -> Option<Vec<(usize, Formula)>> {
    let [cells] = plain_values(insert.source.as_ref()?)?.rows.as_slice() else { return None };
    let names = insert.columns.iter().map(relation_name).collect::<Result<Vec<_>>>().ok()?;
    let given = match names.is_empty() {
        true => target.implied_positions().take(cells.len()).collect(),
        false => target.positions(&names).ok()?,
    };
    (given.len() == cells.len() && insert.on.is_none() && insert.returning.is_none()).then_some(())?;
    let (mut formulas, mut last) = (Vec::new(), Vec::new());
    for (position, column) in target.columns().iter().enumerate() {
        Datum::holds(&column.data_type).then_some(())?;
        let cell = given.iter().zip(cells.iter()).find(|(given, cell)| **given == position && !is_default(cell));
        let written = |expr: &ast::Expr| Some((position, Formula::of_written(expr, &column.data_type, env).ok()??));
        match (cell, &column.computed) {
            (Some(_), Some(Computed::Generated { .. })) => return None,
            (Some((_, cell)), _) => formulas.push(written(cell)?),
            (None, Some(Computed::Default(text))) => formulas.push(written(&parse_expression(text).ok()?)?),
            (None, Some(Computed::Generated { .. })) => {
                let column = target.generated(position).ok()??;
                last.push((position, column.compiled.formula.clone()?));
                generated[position] = Some(column.env.clone());
            }
            (None, None) => {}
        }
    }
    formulas.extend(last);
    Some(formulas)
}
