//! Joins on `location INSIDE shape`, or a PostGIS predicate, through an R-tree over the shapes.
//!
//! This file finds such joins in a plan, and [`exec`] runs them.

mod exec;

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
use stardb_functions::function::Call;
use stardb_functions::scalar::space;
use stardb_storage::space::Predicate;
use stardb_types::Result;

use self::exec::{JoinSpec, Keep, Side, SpatialJoinExec};

type DataFusionResult<T> = Result<T, DataFusionError>;

pub(super) fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_down_with_subqueries(|node| {
        // A shape is copied for each pair that has it, so the join leaves out the columns that a projection does not
        // use.
        let replacement = match &node {
            LogicalPlan::Projection(list) if let LogicalPlan::Join(join) = &*list.input => {
                let is_used = |column: &Column| list.expr.iter().any(|expr| expr.column_refs().contains(column));
                let input = SpatialJoin::replacing(join, is_used)?;
                input
                    .map(|input| {
                        Projection::try_new_with_schema(list.expr.clone(), Arc::new(input), list.schema.clone())
                            .map(LogicalPlan::Projection)
                    })
                    .transpose()?
            }
            LogicalPlan::Join(join) => SpatialJoin::replacing(join, |_| true)?,
            _ => None,
        };
        Ok(replacement.map_or(Transformed::no(node), Transformed::yes))
    });
    Ok(rewritten?.data)
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct SpatialJoin {
    /// The side with the locations, then the side with the shapes.
    inputs: [LogicalPlan; 2],
    location: Expr,
    shape: Expr,
    /// The condition that the index answers.
    condition: Expr,
    residual: Option<Expr>,
    keep: [Keep; 2],
    yields_pairs: bool,
    schema: DFSchemaRef,
}

impl SpatialJoin {
    fn replacing(join: &Join, is_used: impl Fn(&Column) -> bool) -> DataFusionResult<Option<LogicalPlan>> {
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
        let side_of = |expr: &Expr| {
            let columns = expr.column_refs();
            sides
                .iter()
                .position(|side| !columns.is_empty() && columns.iter().all(|column| side.schema().has_column(column)))
        };
        let mut conditions = split_conjunction(filter);
        let found = conditions.iter().enumerate().find_map(|(position, condition)| {
            let (location, shape, _) = space::predicate(condition, |a, b| {
                reads_stream(sides[side_of(a).unwrap_or(0)]) >= reads_stream(sides[side_of(b).unwrap_or(0)])
            })?;
            let probe = side_of(location)?;
            let build = side_of(shape)?;
            (probe != build).then_some((position, location, shape, [probe, build]))
        });
        let Some((position, location, shape, order)) = found else {
            return Ok(None);
        };
        let condition = conditions.remove(position).clone();
        let used = join.schema.iter().filter(|field| is_used(&Column::from(*field)));
        let fields =
            used.map(|(qualifier, field)| (qualifier.cloned(), Arc::new(field.as_ref().clone().with_nullable(true))));
        let node = Self {
            inputs: order.map(|side| sides[side].clone()),
            location: location.clone(),
            shape: shape.clone(),
            condition,
            residual: conjunction(conditions.into_iter().cloned()),
            keep: order.map(|side| keep[side]),
            yields_pairs,
            schema: Arc::new(DFSchema::new_with_metadata(fields.collect(), Default::default())?),
        };
        Ok(Some(LogicalPlan::Extension(Extension { node: Arc::new(node) })))
    }

    fn predicate(&self) -> Option<Predicate> {
        space::predicate(&self.condition, |first, _| *first == self.location).map(|(.., predicate)| predicate)
    }

    /// Where each of some columns comes from.
    fn sources(&self, columns: &[Column]) -> DataFusionResult<Vec<(Side, usize)>> {
        let source = |column: &Column| match self.inputs[0].schema().maybe_index_of_column(column) {
            Some(position) => Ok((Side::Locations, position)),
            None => Ok((Side::Shapes, self.inputs[1].schema().index_of_column(column)?)),
        };
        columns.iter().map(source).collect()
    }
}

/// Whether a plan reads a stream, which makes it the probe side of the join.
fn reads_stream(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::TableScan(scan) if crate::scan::StreamSource::of(scan).is_some())
        || plan.inputs().into_iter().any(reads_stream)
}

impl PartialOrd for SpatialJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for SpatialJoin {
    fn name(&self) -> &str {
        "SpatialJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        [&self.location, &self.shape].into_iter().chain(&self.residual).cloned().collect()
    }

    fn fmt_for_explain(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "SpatialJoin: {}", self.condition)
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> DataFusionResult<Self> {
        let mut exprs = exprs.into_iter();
        match (exprs.next(), exprs.next(), inputs.try_into()) {
            (Some(location), Some(shape), Ok(inputs)) => {
                Ok(Self { inputs, location, shape, residual: exprs.next(), ..self.clone() })
            }
            _ => Err(DataFusionError::Internal("a spatial join has two inputs and two operands".into())),
        }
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
        let Some((join, predicate)) =
            node.as_any().downcast_ref::<SpatialJoin>().and_then(|join| Some((join, join.predicate()?)))
        else {
            return Ok(None);
        };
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
        let spec = JoinSpec {
            name: Call::of(&join.condition).map_or("", |(call, _)| call.name()),
            predicate,
            location: compile(&join.location, join.inputs[0].schema())?,
            shape: compile(&join.shape, join.inputs[1].schema())?,
            residual: residual.transpose()?,
            keep: join.keep,
            yields_pairs: join.yields_pairs,
            columns: join.sources(&join.schema.columns())?,
            schema: join.schema.inner().clone(),
        };
        Ok(Some(Arc::new(SpatialJoinExec::new(Arc::new(spec), inputs[0].clone(), inputs[1].clone()))))
    }
}
