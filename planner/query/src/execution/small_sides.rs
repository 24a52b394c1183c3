//! Runs the small side of a join first, so that a stream on its other side reads only the rows that can match.
//!
//! The side's keys become a condition of the stream's scan, which a key index may answer, and its earliest and latest
//! times become bounds. A side that sums up a stream is then replaced by its rows, which the kernel can look up.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{concat_batches, max, min};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, NullEquality, ScalarValue};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, Operator, binary_expr, lit,
};
use datafusion::physical_plan::ExecutionPlan;
use stardb_functions::long_work::block_on;
use stardb_types::{Cause, Result, batch_of};

use super::expression::{numbered, numbered_fields};
use super::nodes;
use super::run::{ComputedRows, lines_of, rows_of_optimised};
use crate::PlanContext;
use crate::scan::remote::cluster_of;
use crate::scan::{LeafSource, StreamSource, combined};

/// A side with more rows gives no keys, and with yet more no times.
const MAX_KEYS: usize = 4096;
const MAX_TIMES: usize = 1 << 16;
/// A scan of fewer rows is not worth narrowing.
const FEW_ROWS: usize = 4096;

/// A comparison of the join, with an operand of the large side on the left.
struct Link<'a> {
    large: &'a Expr,
    operator: Operator,
    small: &'a Expr,
    is_time: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Size {
    Tables,
    /// It reads streams, but only through an aggregate or a limit.
    Summary,
    Unbounded,
}

fn size_of(plan: &LogicalPlan) -> Size {
    let of_inputs = || plan.inputs().into_iter().map(size_of).max().unwrap_or(Size::Tables);
    match plan {
        LogicalPlan::TableScan(scan) if LeafSource::of(scan).is_none() => Size::Unbounded,
        LogicalPlan::Aggregate(_) => of_inputs().min(Size::Summary),
        LogicalPlan::Limit(limit) if limit.fetch.is_some() => of_inputs().min(Size::Summary),
        LogicalPlan::Sort(sort) if sort.fetch.is_some() => of_inputs().min(Size::Summary),
        _ => of_inputs(),
    }
}

/// Whether a plan gives the same rows if it runs early, or twice. The rows of a recursion's last round do not.
fn is_repeatable(plan: &LogicalPlan) -> bool {
    let is_foreign = |node: &LogicalPlan| {
        Ok(
            matches!(node, LogicalPlan::TableScan(scan) if LeafSource::of(scan).is_none() && StreamSource::of(scan).is_none()),
        )
    };
    !nodes::is_volatile(plan) && matches!(plan.exists(is_foreign), Ok(false))
}

pub(super) fn rewrite(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    let mut replaced = 0;
    let rewritten = plan.transform_down(|mut node| {
        let LogicalPlan::Join(join) = &mut node else { return Ok(Transformed::no(node)) };
        let sizes = [&join.left, &join.right].map(|side| size_of(side));
        let small = usize::from(sizes[1] < sizes[0]);
        if sizes[small] == Size::Unbounded || sizes[1 - small] == Size::Tables {
            return Ok(Transformed::no(node));
        }
        match with_small_side_first(join, small, &mut replaced, context) {
            Ok(Some(inputs)) => [join.left, join.right] = inputs.map(Arc::new),
            Err(error) if error.cause == Cause::Cancelled => return Err(error.into()),
            // Any other error comes again if the join does need those rows.
            Ok(None) | Err(_) => return Ok(Transformed::no(node)),
        }
        Ok(Transformed::yes(node))
    });
    Ok(rewritten?.data)
}

/// Whether a row of one side has no effect on a join's result unless it has a partner.
fn needs_partner(join: &Join, side: usize) -> bool {
    use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, Right, RightAnti, RightMark, RightSemi};
    let is_needed = match join.join_type {
        Inner | LeftSemi | RightSemi => true,
        Left | LeftAnti | LeftMark => side == 1,
        Right | RightAnti | RightMark => side == 0,
        JoinType::Full => false,
    };
    is_needed && !join.null_aware && join.null_equality == NullEquality::NullEqualsNothing
}

/// The comparisons by which a stream of the large side could be narrowed.
fn links<'a>(join: &'a Join, small: &LogicalPlan, large: &LogicalPlan) -> Vec<Link<'a>> {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq};
    let keys = join.on.iter().map(|(left, right)| (left, Eq, right));
    let others = join.filter.iter().flat_map(split_conjunction).filter_map(|condition| match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | Gt | GtEq | Lt | LtEq), right }) => {
            Some((&**left, *op, &**right))
        }
        _ => None,
    });
    let link = |(left, operator, right): (&'a Expr, Operator, &'a Expr)| {
        let (ours, operator, theirs) =
            if nodes::is_of(left, large) { (left, operator, right) } else { (right, operator.swap()?, left) };
        (nodes::is_of(ours, large) && nodes::is_of(theirs, small) && !theirs.is_volatile()).then_some(())?;
        let is_time = matches!(theirs.get_type(small.schema()).ok()?, DataType::Timestamp(..));
        let can_test = |source: &StreamSource, pushed: &[Expr], operand: Expr| {
            let is_large = cluster_of(&source.context.runtime).is_some() || source.max_rows(pushed) >= FEW_ROWS;
            combined::recognise(&operand.is_null(), true, source).filter(|_| is_large).map(|_| source.clone())
        };
        (is_time || operator == Eq).then(|| with_source(large, ours.clone(), &can_test))??;
        Some(Link { large: ours, operator, small: theirs, is_time })
    };
    keys.chain(others).filter_map(link).collect()
}

/// The join's two inputs, once the one at a position has run. `replaced` counts the sides that have become rows.
fn with_small_side_first(
    join: &Join,
    side: usize,
    replaced: &mut usize,
    context: &Arc<PlanContext>,
) -> Result<Option<[LogicalPlan; 2]>> {
    let inputs = [&join.left, &join.right];
    let (mut small, mut large) = (LogicalPlan::clone(inputs[side]), LogicalPlan::clone(inputs[1 - side]));
    let links = if needs_partner(join, 1 - side) { links(join, &small, &large) } else { Vec::new() };
    if links.is_empty() || !is_repeatable(&small) || nodes::is_volatile(&large) {
        return Ok(None);
    }
    let run = |plan| block_on(&tokio::runtime::Handle::current(), rows_of_optimised(plan, context));
    if size_of(&small) == Size::Summary || super::shared::may_vary(&small) {
        *replaced += 1;
        small = scan_of(run(small.clone())?, &small, format!("first_{replaced}"))?;
    }
    let most = if links.iter().any(|link| link.is_time) { MAX_TIMES } else { MAX_KEYS };
    let operands =
        links.iter().enumerate().map(|(position, link)| link.small.clone().alias(format!("operand {position}")));
    let first_rows = nodes::limit(small.clone(), None, Some(lit(most as i64 + 1)));
    let rows = run(nodes::project(first_rows, operands.collect())?)?;
    let operands = concat_batches(&rows.plan.schema(), &rows.batches)?;
    for (link, values) in links.iter().zip(operands.columns()).filter(|(_, values)| values.len() <= most) {
        for condition in implied_conditions(link, values)? {
            let narrowed = |source: &StreamSource, _: &[Expr], operand: Expr| source.with_implied(&condition(operand));
            large = with_source(&large, link.large.clone(), &narrowed).unwrap_or(large);
        }
    }
    Ok(Some(if side == 0 { [small, large] } else { [large, small] }))
}

type ConditionOn = Box<dyn Fn(Expr) -> Expr>;

/// What holds for the large side's operand in any row that has a partner among some values.
fn implied_conditions(link: &Link, values: &ArrayRef) -> Result<Vec<ConditionOn>> {
    let mut conditions = Vec::<ConditionOn>::new();
    if let (Some(times), DataType::Timestamp(_, zone)) =
        (values.as_primitive_opt::<TimestampMicrosecondType>(), values.data_type())
    {
        let bounds = [(Operator::Gt, Operator::GtEq, min(times)), (Operator::Lt, Operator::LtEq, max(times))];
        for (strict, operator, time) in bounds {
            if time.is_some() && [Operator::Eq, strict, operator].contains(&link.operator) {
                let time = lit(ScalarValue::TimestampMicrosecond(time, zone.clone()));
                conditions.push(Box::new(move |operand| binary_expr(operand, operator, time.clone())));
            }
        }
    }
    if link.operator == Operator::Eq && values.len() <= MAX_KEYS {
        let keys = (0..values.len()).map(|row| ScalarValue::try_from_array(values, row).map(lit));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        conditions.push(Box::new(move |operand| operand.in_list(keys.clone(), false)));
    }
    Ok(conditions)
}

/// A plan that has the columns of another, and some rows that it has given.
fn scan_of(rows: ComputedRows, plan: &LogicalPlan, name: String) -> Result<LogicalPlan> {
    let ComputedRows { plan: operators, batches, memory } = rows;
    let schema = numbered_fields(plan.schema());
    let renamed = |batch: &RecordBatch| batch_of(schema.clone(), batch.columns().to_vec(), batch.num_rows());
    let batches = batches.iter().map(renamed).collect::<Result<Vec<_>>>()?;
    let count: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let label = move || {
        let _held_with_the_rows = &memory;
        let lines = lines_of(&*operators as &dyn ExecutionPlan).into_iter().map(|line| format!("\n\t{line}"));
        format!("RunFirst: rows={count}{}", lines.collect::<String>())
    };
    let leaf = LeafSource::of_batches("", schema, batches).with_label(label);
    let scan = LogicalPlanBuilder::scan(name, provider_as_source(Arc::new(leaf)), None)?.build()?;
    let columns = plan.schema().columns();
    nodes::project(
        scan,
        columns.iter().enumerate().map(|(position, column)| nodes::named(numbered(position), column)).collect(),
    )
}

/// Is given a stream's scan with its conditions, and an operand in terms of its columns.
type ChangeSource<'a> = &'a dyn Fn(&StreamSource, &[Expr], Expr) -> Option<StreamSource>;

/// A plan with another source for the stream that an operand comes from, if leaving out the stream's rows with some
/// values of the operand leaves out just the plan's rows with those values.
fn with_source(plan: &LogicalPlan, operand: Expr, change: ChangeSource) -> Option<LogicalPlan> {
    let in_terms_of = |list: &[Expr]| {
        let columns = plan.schema().columns().into_iter().take(list.len());
        let values: std::collections::HashMap<_, _> = columns.zip(list.iter().cloned().map(Expr::unalias)).collect();
        let is_known = operand.column_refs().iter().all(|column| values.contains_key(column));
        is_known.then(|| nodes::substitute(operand.clone(), &values).ok())?.filter(|expr| !nodes::is_large(expr))
    };
    let mut changed = plan.clone();
    let (input, operand) = match &mut changed {
        LogicalPlan::TableScan(scan) if scan.fetch.is_none() => {
            scan.source = provider_as_source(Arc::new(change(StreamSource::of(scan)?, &scan.filters, operand)?));
            return Some(changed);
        }
        LogicalPlan::Projection(list) => (&mut list.input, in_terms_of(&list.expr)?),
        LogicalPlan::Aggregate(aggregate) => (&mut aggregate.input, in_terms_of(&aggregate.group_expr)?),
        LogicalPlan::SubqueryAlias(alias) => {
            let operand = in_terms_of(&nodes::columns(&alias.input))?;
            (&mut alias.input, operand)
        }
        LogicalPlan::Filter(filter) => (&mut filter.input, operand),
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => (&mut sort.input, operand),
        LogicalPlan::Window(window) if window.window_expr.iter().all(|call| is_partitioned_by(call, &operand)) => {
            (&mut window.input, operand)
        }
        LogicalPlan::Join(join) => {
            use JoinType::{Full, Left, Right};
            match join.join_type {
                kind if !matches!(kind, Right | Full) && nodes::is_of(&operand, &join.left) => {
                    (&mut join.left, operand)
                }
                kind if !matches!(kind, Left | Full) && nodes::is_of(&operand, &join.right) => {
                    (&mut join.right, operand)
                }
                _ => return None,
            }
        }
        _ => return None,
    };
    *input = Arc::new(with_source(input, operand, change)?);
    Some(changed)
}

fn is_partitioned_by(call: &Expr, operand: &Expr) -> bool {
    let Expr::WindowFunction(call) = call.clone().unalias() else { return false };
    operand.column_refs().into_iter().all(|column| call.params.partition_by.contains(&column.clone().into()))
}
