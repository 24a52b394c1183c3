//! The project operator, and the evaluation of all operators' expressions by DataFusion. A row for which an expression
//! fails becomes a [`RowError`](crate::delta::RowError).

use std::ops::Range;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Expr;
use stardb_functions::function::Call;
use stardb_functions::scalar::order::CANONICAL;
use stardb_query::Runtime;
use stardb_query::execution::expression::{self, PhysicalExpression};
use stardb_query::execution::short_circuit;
use stardb_storage::Type;
use stardb_types::{Error, Result, batch_of};

use super::{Operator, Round};
use crate::delta::Delta;

/// Whether an expression is a column, but for conversions that are cheap and take every value.
pub(crate) fn is_widened_column(expr: &Expr) -> bool {
    let widens = |call: &Call| match (&call.types[0], &call.returns) {
        (from, _) if !call.is_cast() => call.name() == CANONICAL && from.is_float(),
        (Type::Int2, Type::Int4 | Type::Int8) | (Type::Int4, Type::Int8) | (Type::Varchar(_), Type::Text) => true,
        (Type::Int2 | Type::Int4 | Type::Int8 | Type::Float4, Type::Float8) => true,
        _ => false,
    };
    match Call::of(expr) {
        Some((call, [inner])) => widens(call) && is_widened_column(inner),
        _ => matches!(expr, Expr::Column(_)),
    }
}

/// Whether an expression may fail for some row.
pub(crate) fn can_fail(expr: &Expr) -> bool {
    let is_risky = |part: &Expr| match part {
        Expr::BinaryExpr(both) => both.op.to_string().contains('~'),
        Expr::ScalarFunction(_) => !is_widened_column(part),
        other => matches!(other, Expr::Cast(_) | Expr::Like(_)),
    };
    expr.exists(|part| Ok(is_risky(part))).unwrap_or(true)
}

pub(crate) struct Expressions {
    schema: SchemaRef,
    compiled: Vec<PhysicalExpression>,
    pub can_fail: bool,
}

impl Expressions {
    pub fn new(exprs: &[Expr], input: &[Type], runtime: &Runtime) -> Result<Self> {
        let schema = expression::numbered_schema(input)?;
        Ok(Self {
            compiled: exprs
                .iter()
                .map(|expr| PhysicalExpression::new(expr.clone(), &schema, runtime))
                .collect::<Result<_>>()?,
            can_fail: exprs.iter().any(can_fail),
            schema: schema.inner().clone(),
        })
    }

    pub fn of_condition(condition: &Expr, input: &[Type], runtime: &Runtime) -> Result<Self> {
        Self::new(&[short_circuit::guarded(condition.clone())?], input, runtime)
    }

    fn values(&self, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.compiled.iter().map(|expr| expr.evaluate(rows)).collect()
    }

    /// Evaluates expressions that cannot fail for a row.
    pub fn evaluate_all(&self, delta: &Delta) -> Result<Vec<ArrayRef>> {
        self.values(&batch_of(self.schema.clone(), delta.columns.clone(), delta.len())?)
    }

    /// Evaluates the expressions. If some rows fail, each is reported to `failed`, the values cover only the other
    /// rows, and a mask says which rows those are.
    pub fn evaluate(
        &self,
        delta: &Delta,
        failed: &mut dyn FnMut(usize, Error),
    ) -> Result<(Vec<ArrayRef>, Option<BooleanArray>)> {
        let rows = batch_of(self.schema.clone(), delta.columns.clone(), delta.len())?;
        let error = match self.values(&rows) {
            Ok(values) => return Ok((values, None)),
            Err(error) => error,
        };
        let mut is_good = vec![true; delta.len()];
        self.find_failing_rows(&rows, 0..delta.len(), error, &mut |row, error| {
            is_good[row] = false;
            failed(row, error);
        });
        let mask = BooleanArray::from(is_good);
        let values = match mask.true_count() {
            0 => Vec::new(),
            _ => self.values(&arrow::compute::filter_record_batch(&rows, &mask)?)?,
        };
        Ok((values, Some(mask)))
    }

    /// Bisects a range that fails, down to the single rows that fail.
    fn find_failing_rows(
        &self,
        rows: &RecordBatch,
        range: Range<usize>,
        error: Error,
        found: &mut impl FnMut(usize, Error),
    ) {
        if range.len() == 1 {
            return found(range.start, error);
        }
        let middle = range.start.midpoint(range.end);
        for half in [range.start..middle, middle..range.end] {
            if let Err(error) = self.values(&rows.slice(half.start, half.len())) {
                self.find_failing_rows(rows, half, error, found);
            }
        }
    }

    /// Evaluates a single condition. The result is NULL for a row that fails.
    pub fn holds(&self, delta: &Delta, failed: &mut dyn FnMut(usize, Error)) -> Result<BooleanArray> {
        let (values, good) = self.evaluate(delta, failed)?;
        let truths = values.first().and_then(|values| values.as_boolean_opt());
        if let (Some(truths), None) = (truths, &good) {
            return Ok(truths.clone());
        }
        let mut truths = truths.into_iter().flatten();
        let is_good = |row: usize| good.as_ref().is_none_or(|good| good.value(row));
        Ok((0..delta.len()).map(|row| is_good(row).then(|| truths.next().flatten()).flatten()).collect())
    }
}

pub(crate) struct Project(Expressions);

impl Project {
    pub fn new(columns: &[Expr], input: &[Type], runtime: &Runtime) -> Result<Self> {
        Expressions::new(columns, input, runtime).map(Self)
    }
}

impl Operator for Project {
    fn replayed_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn pass(&self, _: usize, rows: &Delta, round: &mut Round) -> Result<Delta> {
        Ok(match self.0.evaluate(rows, &mut |row, error| round.fail(rows, row, error))? {
            (columns, None) => rows.with_columns(columns),
            (columns, Some(good)) => Delta { columns, ..rows.with_columns(Vec::new()).filter(&good)? },
        })
    }

    fn can_fail(&self) -> bool {
        self.0.can_fail
    }
}
