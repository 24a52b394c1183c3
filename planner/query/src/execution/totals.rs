//! Aggregates over all rows of a small table, for a [direct](super::direct) query.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, Schema};
use datafusion::logical_expr::{Aggregate, AggregateUDF, Expr, ExprSchemable, LogicalPlan};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::Column;
use stardb_types::Result;

use super::evaluate::{Evaluator, is_portable};
use crate::PlanContext;
use crate::scan::LeafSource;

/// With more rows, or more bytes, planning is a small part of a query's time.
const MAX_ROWS: usize = 8192;
const MAX_BYTES: usize = 16 << 20;

pub(super) struct Totals<'a> {
    input: &'a LogicalPlan,
    batches: Vec<RecordBatch>,
    /// Each aggregate with its operand.
    calls: Vec<(&'a Arc<AggregateUDF>, &'a Expr)>,
}

fn call_of(expr: &Expr) -> Option<(&Arc<AggregateUDF>, &Expr)> {
    match expr {
        Expr::Alias(alias) => call_of(&alias.expr),
        Expr::AggregateFunction(call) if let [operand] = &call.params.args[..] => {
            let is_plain = !call.params.distinct && call.params.filter.is_none() && call.params.order_by.is_empty();
            let is_ours = stardb_functions::aggregate::of(&call.func).is_some();
            (is_plain && is_ours && is_portable(operand)).then_some((&call.func, operand))
        }
        _ => None,
    }
}

impl<'a> Totals<'a> {
    pub fn of(aggregate: &'a Aggregate) -> Option<Self> {
        let mut source = &*aggregate.input;
        while let LogicalPlan::SubqueryAlias(alias) = source {
            source = &alias.input;
        }
        let LogicalPlan::TableScan(scan) = source else { return None };
        let leaf = LeafSource::of(scan).filter(|_| scan.projection.is_none() && scan.filters.is_empty())?;
        let calls = aggregate.aggr_expr.iter().map(call_of).collect::<Option<Vec<_>>>()?;
        // The general plan works out once what several operands share.
        let computed = calls.iter().filter(|(_, operand)| !matches!(operand, Expr::Column(_) | Expr::Literal(..)));
        let is_small = leaf.table().is_some_and(|table| table.rows() <= MAX_ROWS && table.bytes() <= MAX_BYTES);
        if !is_small || !aggregate.group_expr.is_empty() || computed.count() > 1 {
            return None;
        }
        Some(Self { input: &aggregate.input, batches: leaf.all_batches()?, calls })
    }

    /// The one row.
    pub fn run(&self, context: &PlanContext) -> Result<Vec<ArrayRef>> {
        let schema = self.input.schema();
        let total = |&(function, operand): &(&Arc<AggregateUDF>, &Expr)| {
            let field = Field::new("operand", operand.get_type(schema)?, true);
            let builder = AggregateExprBuilder::new(function.clone(), vec![Arc::new(Column::new(field.name(), 0))]);
            let mut total =
                builder.schema(Arc::new(Schema::new(vec![field]))).alias("total").build()?.create_accumulator()?;
            for batch in &self.batches {
                let column = |column: &_| Ok(batch.column(schema.index_of_column(column)?).clone());
                total
                    .update_batch(&[Evaluator { column: &column, rows: batch.num_rows(), context }.array(operand)?])?;
            }
            Ok(total.evaluate()?.to_array()?)
        };
        self.calls.iter().map(total).collect()
    }
}
