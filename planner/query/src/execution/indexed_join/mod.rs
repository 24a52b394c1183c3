//! Joins without equal keys, through an index on one side: an R-tree for a spatial predicate, or an interval tree for
//! a range.
//!
//! This file puts such joins in a plan. [`conditions`] recognises them, and [`exec`] runs them with an [`index`].

mod conditions;
mod exec;
mod index;

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DFSchema, DFSchemaRef, DataFusionError, JoinType};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Expr, Extension, Join, LogicalPlan, Projection, UserDefinedLogicalNode, UserDefinedLogicalNodeCore,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use stardb_types::Result;

use self::exec::{IndexedJoinExec, JoinSpec, Keep, Side};
use self::index::Test;

type DataFusionResult<T> = Result<T, DataFusionError>;

/// A plan that `spills` leaves its ranges to a nested loop, which holds less.
pub(super) fn rewrite(plan: LogicalPlan, spills: bool) -> Result<LogicalPlan> {
    let rewritten = plan.transform_down_with_subqueries(|node| {
        // A shape is copied for each pair that has it, so the join leaves out the columns that a projection does not
        // use.
        let replacement = match &node {
            LogicalPlan::Projection(list) if let LogicalPlan::Join(join) = &*list.input => {
                let is_used = |column: &Column| list.expr.iter().any(|expr| expr.column_refs().contains(column));
                let input = IndexedJoin::replacing(join, spills, is_used)?;
                input
                    .map(|input| {
                        Projection::try_new_with_schema(list.expr.clone(), Arc::new(input), list.schema.clone())
                            .map(LogicalPlan::Projection)
                    })
                    .transpose()?
            }
            LogicalPlan::Join(join) => IndexedJoin::replacing(join, spills, |_| true)?,
            _ => None,
        };
        Ok(replacement.map_or(Transformed::no(node), Transformed::yes))
    });
    Ok(rewritten?.data)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct IndexedJoin {
    /// The probe side and then the build side, and what the test is given of each.
    inputs: [LogicalPlan; 2],
    operands: [Vec<Expr>; 2],
    test: Test,
    name: &'static str,
    residual: Option<Expr>,
    keep: [Keep; 2],
    yields_pairs: bool,
    schema: DFSchemaRef,
}

impl IndexedJoin {
    fn replacing(
        join: &Join,
        spills: bool,
        is_used: impl Fn(&Column) -> bool,
    ) -> DataFusionResult<Option<LogicalPlan>> {
        let Some(filter) = join.filter.as_ref().filter(|_| join.on.is_empty()) else {
            return Ok(None);
        };
        let (yields_pairs, keep) = match join.join_type {
            JoinType::Inner => (true, [Keep::None, Keep::None]),
            JoinType::Left => (true, [Keep::Unmatched, Keep::None]),
            JoinType::Right => (true, [Keep::None, Keep::Unmatched]),
            JoinType::Full => (true, [Keep::Unmatched, Keep::Unmatched]),
            JoinType::LeftSemi => (false, [Keep::Matched, Keep::None]),
            JoinType::RightSemi => (false, [Keep::None, Keep::Matched]),
            JoinType::LeftAnti => (false, [Keep::Unmatched, Keep::None]),
            JoinType::RightAnti => (false, [Keep::None, Keep::Unmatched]),
            JoinType::LeftMark | JoinType::RightMark => return Ok(None),
        };
        let sides = [&*join.left, &*join.right];
        let all = split_conjunction(filter);
        let found = conditions::spatial(&all, sides).or_else(|| conditions::range(&all, sides).filter(|_| !spills));
        let Some(conditions::Indexed { answered, order, operands, test, name }) = found else {
            return Ok(None);
        };
        let others = (0..all.len()).filter(|position| !answered.contains(position));
        let used = join.schema.iter().filter(|field| is_used(&Column::from(*field)));
        let fields =
            used.map(|(qualifier, field)| (qualifier.cloned(), Arc::new(field.as_ref().clone().with_nullable(true))));
        let node = Self {
            inputs: order.map(|side| sides[side].clone()),
            operands,
            test,
            name,
            residual: conjunction(others.map(|position| all[position].clone())),
            keep: order.map(|side| keep[side]),
            yields_pairs,
            schema: Arc::new(DFSchema::new_with_metadata(fields.collect(), Default::default())?),
        };
        Ok(Some(LogicalPlan::Extension(Extension { node: Arc::new(node) })))
    }

    fn label(&self) -> String {
        let [probing, indexed] = self.operands.each_ref().map(|operands| {
            Vec::from_iter(operands.iter().map(|operand| operand.human_display().to_string())).join(" and ")
        });
        let (kind, index) = match self.test {
            Test::Spatial(_) => ("SpatialJoin", "R-tree"),
            Test::Range(_) => ("RangeJoin", "interval tree"),
        };
        format!("{kind}: {} with {probing} through an {index} on {indexed}", self.name)
    }

    /// Where each of some columns comes from.
    fn sources(&self, columns: &[Column]) -> DataFusionResult<Vec<(Side, usize)>> {
        let source = |column: &Column| match self.inputs[0].schema().maybe_index_of_column(column) {
            Some(position) => Ok((Side::Probe, position)),
            None => Ok((Side::Build, self.inputs[1].schema().index_of_column(column)?)),
        };
        columns.iter().map(source).collect()
    }
}

impl PartialOrd for IndexedJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for IndexedJoin {
    fn name(&self) -> &str {
        "IndexedJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.operands.iter().flatten().chain(&self.residual).cloned().collect()
    }

    fn fmt_for_explain(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.label())
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> DataFusionResult<Self> {
        let mut exprs = exprs.into_iter();
        let operands = self.operands.each_ref().map(|own| exprs.by_ref().take(own.len()).collect());
        let inputs = inputs.try_into().map_err(|_| DataFusionError::Internal("a join has two inputs".into()))?;
        Ok(Self { inputs, operands, residual: exprs.next(), ..self.clone() })
    }
}

pub(super) struct Planner;

#[async_trait]
impl ExtensionPlanner for Planner {
    async fn plan_extension(
        &self,
        planner: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        session: &dyn Session,
        context: &PhysicalPlanningContext,
    ) -> DataFusionResult<Option<Arc<dyn ExecutionPlan>>> {
        let Some(join) = node.as_any().downcast_ref::<IndexedJoin>() else { return Ok(None) };
        let compile = |expr: &Expr, schema: &DFSchema| planner.create_physical_expr(expr, schema, session, context);
        let residual = join.residual.as_ref().map(|residual| {
            let both = join.inputs[0].schema().join(join.inputs[1].schema())?;
            let used = both.iter().filter(|field| residual.column_refs().contains(&Column::from(*field)));
            let fields = used.map(|(qualifier, field)| (qualifier.cloned(), field.clone()));
            let schema = DFSchema::new_with_metadata(fields.collect(), Default::default())?;
            Ok::<_, DataFusionError>((
                compile(residual, &schema)?,
                schema.inner().clone(),
                join.sources(&schema.columns())?,
            ))
        });
        let operands = |side: usize| -> DataFusionResult<Vec<_>> {
            join.operands[side].iter().map(|operand| compile(operand, join.inputs[side].schema())).collect()
        };
        let spec = JoinSpec {
            label: join.label(),
            test: join.test,
            operands: [operands(0)?, operands(1)?],
            residual: residual.transpose()?,
            keep: join.keep,
            yields_pairs: join.yields_pairs,
            columns: join.sources(&join.schema.columns())?,
            schema: join.schema.inner().clone(),
        };
        Ok(Some(Arc::new(IndexedJoinExec::new(Arc::new(spec), inputs[0].clone(), inputs[1].clone()))))
    }
}
