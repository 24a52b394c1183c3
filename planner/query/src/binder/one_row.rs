//! A prepared statement that reads or changes one row of a table, compiled to formulas.
//!
//! Whatever fails here is left to the general plan, which reports the error.

use std::cmp::Ordering;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, FetchType, JoinType, LogicalPlan, Operator, SkipType};
use stardb_storage::rank::rank_of_float;
use stardb_storage::{Table, Type, fingerprints};
use stardb_types::value::Value;
use stardb_types::{OutputColumn, batch_of};

use super::Formula;
use crate::PlanContext;
use crate::execution::nodes;

/// A condition that two values compare in some way.
struct Comparison(Formula, Operator, Formula);

/// A plan over one row, which has the columns of the plan's scans one after another.
pub(super) struct OneRowPlan {
    conditions: Vec<Comparison>,
    outputs: Vec<Formula>,
    types: Vec<Type>,
    schema: SchemaRef,
    pub scans: usize,
    scanned_columns: usize,
}

fn order_of(left: &Value, right: &Value) -> Option<Ordering> {
    Some(match (left, right) {
        (Value::Bool(left), Value::Bool(right)) => left.cmp(right),
        (Value::Int(left), Value::Int(right)) => left.cmp(right),
        (Value::Float(left), Value::Float(right)) => rank_of_float(left + 0.0).cmp(&rank_of_float(right + 0.0)),
        (Value::Numeric(left), Value::Numeric(right)) => left.cmp(right),
        (Value::Text(left), Value::Text(right)) => left.cmp(right),
        (Value::Bytes(left), Value::Bytes(right)) => left.cmp(right),
        _ => return None,
    })
}

fn has_columns(formula: &Formula) -> bool {
    matches!(formula, Formula::Column(_))
        || matches!(formula, Formula::Call(_, operands) if operands.iter().any(has_columns))
}

/// As in PostgreSQL, a constant that fails is an error even without a row.
fn has_valid_constants(formula: &Formula, context: &PlanContext) -> bool {
    match formula {
        Formula::Call(_, operands) if has_columns(formula) => {
            operands.iter().all(|operand| has_valid_constants(operand, context))
        }
        Formula::Call(..) => formula.evaluate(&[], context).is_ok(),
        _ => true,
    }
}

impl Comparison {
    fn holds(&self, row: &[Value<'static>], context: &PlanContext) -> Option<bool> {
        let left = self.0.evaluate(row, context).ok()?;
        let right = self.2.evaluate(row, context).ok()?;
        if left.is_null() || right.is_null() {
            return Some(false);
        }
        let order = order_of(&left, &right)?;
        Some(match self.1 {
            Operator::Eq => order.is_eq(),
            Operator::NotEq => order.is_ne(),
            Operator::Lt => order.is_lt(),
            Operator::LtEq => order.is_le(),
            Operator::Gt => order.is_gt(),
            _ => order.is_ge(),
        })
    }

    /// What it says a column is equal to, whichever the row.
    fn value_of(&self, position: usize) -> Option<&Formula> {
        let is_column = |formula: &Formula| match formula {
            Formula::Call(call, operands) => {
                let widens = call.types[0].is_integer() && call.returns == Type::Int8
                    || call.types[0] == Type::Int2 && call.returns == Type::Int4
                    || call.types[0].is_text() && call.returns == Type::Text;
                call.is_cast() && widens && matches!(operands[..], [Formula::Column(own)] if own == position)
            }
            other => matches!(other, Formula::Column(own) if *own == position),
        };
        let Self(left, Operator::Eq, right) = self else { return None };
        [[left, right], [right, left]]
            .into_iter()
            .find(|[column, value]| is_column(column) && !has_columns(value))
            .map(|[_, value]| value)
    }
}

impl OneRowPlan {
    pub fn of(plan: &LogicalPlan, columns: &[OutputColumn]) -> Option<Self> {
        let mut compiled = Self {
            conditions: Vec::new(),
            outputs: Vec::new(),
            types: columns.iter().map(|column| column.data_type.clone()).collect(),
            schema: OutputColumn::schema(columns),
            scans: 0,
            scanned_columns: 0,
        };
        compiled.outputs = compiled.add(plan).filter(|_| !nodes::is_volatile(plan))?;
        Some(compiled)
    }

    /// Adds a plan's conditions, and gives its columns.
    fn add(&mut self, plan: &LogicalPlan) -> Option<Vec<Formula>> {
        let input = match (plan, &plan.inputs()[..]) {
            (LogicalPlan::TableScan(scan), _) if scan.projection.is_none() && scan.filters.is_empty() => {
                self.scans += 1;
                let first = self.scanned_columns;
                self.scanned_columns += plan.schema().fields().len();
                return Some((first..self.scanned_columns).map(Formula::Column).collect());
            }
            (LogicalPlan::Join(join), _)
                if join.join_type == JoinType::Inner && join.on.is_empty() && join.filter.is_none() =>
            {
                return Some([self.add(&join.left)?, self.add(&join.right)?].concat());
            }
            (_, [input]) => *input,
            _ => return None,
        };
        let columns = self.add(input)?;
        let column = |expr: &Expr| Some(&columns[input.schema().index_of_column(expr.try_as_col()?).ok()?]);
        // A computed column is passed on, but is not copied into further formulas.
        let position = |expr: &Expr| if let Formula::Column(position) = column(expr)? { Some(*position) } else { None };
        let formula = |expr: &Expr| {
            let expr = if let Expr::Alias(alias) = expr { &alias.expr } else { expr };
            column(expr).cloned().or_else(|| Formula::of_bound(expr, &position))
        };
        match plan {
            LogicalPlan::Projection(list) => return list.expr.iter().map(formula).collect(),
            LogicalPlan::Filter(filter) => {
                use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
                for condition in split_conjunction(&filter.predicate) {
                    self.conditions.push(match condition {
                        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right }) => {
                            Comparison(formula(left)?, *op, formula(right)?)
                        }
                        other => Comparison(formula(other)?, Eq, Formula::Constant(true.into())),
                    });
                }
            }
            LogicalPlan::Limit(limit)
                if matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
                    && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(Some(1..)))) => {}
            LogicalPlan::Sort(sort) if sort.expr.iter().all(|key| position(&key.expr).is_some()) => {}
            _ => return None,
        }
        Some(columns)
    }

    /// The result for a row, or for none.
    pub fn result(&self, row: Option<&[Value<'static>]>, context: &PlanContext) -> Option<RecordBatch> {
        let Some(row) = row else {
            let operands = self.conditions.iter().flat_map(|condition| [&condition.0, &condition.2]);
            let mut formulas = self.outputs.iter().chain(operands);
            return formulas
                .all(|formula| has_valid_constants(formula, context))
                .then(|| RecordBatch::new_empty(self.schema.clone()));
        };
        for condition in &self.conditions {
            if !condition.holds(row, context)? {
                return self.result(None, context);
            }
        }
        let array =
            |(output, data_type): (&Formula, &Type)| output.evaluate(row, context).ok()?.to_array(data_type).ok();
        let arrays = self.outputs.iter().zip(&self.types).map(array).collect::<Option<_>>()?;
        batch_of(self.schema.clone(), arrays, 1).ok()
    }

    /// The result over a table, if the conditions give all of one of its keys. The row's id follows its columns.
    pub fn by_key(&self, table: &Table, context: &PlanContext) -> Option<RecordBatch> {
        let columns = &table.definition.columns;
        let value = |position: &usize| {
            let formula = self.conditions.iter().find_map(|condition| condition.value_of(*position))?;
            formula.evaluate(&[], context).ok()?.to_array(&columns[*position].data_type).ok()
        };
        let mut keys = table.definition.constraints.keys.iter().enumerate();
        let (number, values) =
            keys.find_map(|(number, key)| Some((number, key.columns.iter().map(value).collect::<Option<Vec<_>>>()?)))?;
        let row =
            fingerprints(number, &values).ok()?[0].and_then(|key| table.locate_row(key)).map(|(id, rows, row)| {
                let values = rows.columns()[..columns.len()].iter().map(|array| Value::at(array, row).into_owned());
                Vec::from_iter(values.chain([Value::Int(id as i64)]))
            });
        self.result(row.as_deref(), context)
    }
}
