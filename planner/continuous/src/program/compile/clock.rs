//! Finds the conditions that compare a time with the clock, and puts each in one form that the
//! optimiser leaves alone. A query that reads the clock in any other way cannot be incremental.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, lit};
use stardb_functions::function::{Argument, Call, Dependence};
use stardb_functions::scalar::time::{CLOCK_HOLDS, INSTANT_OF, parse_instant};
use stardb_query::PlanContext;
use stardb_query::binder::Formula;
use stardb_query::execution::subquery::Subquery;
use stardb_storage::{Micros, Type};
use stardb_types::Result;
use stardb_types::value::{Interval, Locale, Value, Zone};

use super::not_incremental;

const CLOCKS: [&str; 5] =
    ["now", "current_timestamp", "transaction_timestamp", "statement_timestamp", "clock_timestamp"];

pub(super) fn rewrite(logical: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    if context.dependencies.reads_clock() {
        return not_incremental("a literal such as 'now' or 'today'");
    }
    let rewritten = logical.transform_up_with_subqueries(|mut node| {
        if matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Join(_)) {
            node = node.map_expressions(|expr| expr.transform_down(|part| Ok(normalised(part, context)?)))?.data;
        }
        let in_subquery = |part: Expr| match Subquery::of(&part) {
            Some((subquery, arguments)) => Ok(Transformed::yes(subquery.with_plan(
                rewrite(subquery.plan().clone(), context)?,
                arguments,
                context,
            )?)),
            None => Ok(Transformed::no(part)),
        };
        node = node.map_expressions(|expr| expr.transform_up(in_subquery))?.data;
        node.apply_expressions(|expr| expr.apply(|part| Ok(check(part).map(|()| TreeNodeRecursion::Continue)?)))?;
        Ok(Transformed::yes(node))
    });
    Ok(rewritten?.data)
}

/// Whether an expression is `now()` or its like.
pub(super) fn is_clock(expr: &Expr) -> bool {
    Call::of(expr).is_some_and(|(call, _)| CLOCKS.contains(&call.name()))
}

pub(super) fn reads_clock(expr: &Expr) -> bool {
    is_clock(expr) || Call::of(expr).is_some_and(|(call, _)| call.name() == INSTANT_OF)
}

pub(super) fn check(expr: &Expr) -> Result<()> {
    match Call::of(expr) {
        _ if reads_clock(expr) => not_incremental("a use of the clock other than comparing a time with it"),
        // The query is planned anew when the table changes.
        Some((call, _)) if matches!(call.name(), "region of" | "nearest of") => Ok(()),
        Some((call, _)) if call.dependence() != Dependence::Nothing => {
            not_incremental(format_args!("the function {}", call.name()))
        }
        _ => Ok(()),
    }
}

fn constant(expr: &Expr, context: &PlanContext) -> Option<Value<'static>> {
    let is_settled = !expr
        .exists(|part| Ok(Call::of(part).is_some_and(|(call, _)| call.dependence() != Dependence::Nothing)))
        .ok()?;
    Formula::of_bound(expr, &|_| None)
        .filter(|_| is_settled)?
        .evaluate(&[], context)
        .ok()
        .filter(|value| !value.is_null())
}

/// The text after AFTER or BEFORE.
fn instant_text(expr: &Expr, context: &PlanContext) -> Option<String> {
    let (_, [text]) = Call::of(expr).filter(|(call, _)| call.name() == INSTANT_OF)? else { return None };
    Some(constant(text, context)?.text().to_owned())
}

/// The length of an interval, which must not depend on when the interval starts.
fn length(interval: Interval, context: &PlanContext) -> Result<Micros> {
    let is_fixed = interval.months == 0 && (interval.days == 0 || matches!(context.eval.locale().zone, Zone::Fixed(_)));
    match Micros::try_from(interval.span()) {
        Ok(micros) if is_fixed && micros.abs() < 1 << 60 => Ok(micros),
        _ => not_incremental("an interval of months, or of days in a time zone with summer time,"),
    }
}

/// How far an expression is ahead of the clock, if it moves with it.
fn offset(expr: &Expr, context: &PlanContext) -> Result<Option<Micros>> {
    if let Some(text) =
        instant_text(expr, context).filter(|text| text.trim_ascii().to_ascii_lowercase().ends_with("ago"))
    {
        return length(Interval::parse(&text)?, context).map(Some);
    }
    let Some((call, operands)) = Call::of(expr).filter(|(call, _)| call.returns == Type::Timestamptz) else {
        return Ok(None);
    };
    let (time, shift, sign) = match (call.name(), operands) {
        (name, []) => return Ok(CLOCKS.contains(&name).then_some(0)),
        ("+", [shift, time]) if call.types[0] == Type::Interval => (time, shift, 1),
        ("+", [time, shift]) => (time, shift, 1),
        ("-", [time, shift]) => (time, shift, -1),
        _ => return Ok(None),
    };
    match (offset(time, context)?, constant(shift, context)) {
        (Some(offset), Some(Value::Interval(shift))) => Ok(offset.checked_add(sign * length(shift, context)?)),
        _ => Ok(None),
    }
}

/// A comparison as `time operator clock + offset`.
fn solved<'a>(
    left: &'a Expr,
    operator: Operator,
    right: &'a Expr,
    context: &PlanContext,
) -> Result<Option<(&'a Expr, Operator, Micros)>> {
    if let Some(offset) = offset(right, context)? {
        return Ok(Some((left, operator, offset)));
    }
    // Intervals are compared by their spans, as in `now() - time > interval '5 minutes'`.
    let inside = |expr: &'a Expr, name: &str| {
        Call::of(expr).filter(|(call, _)| call.name() == name).map(|(_, operands)| operands)
    };
    let difference = inside(left, "span of").and_then(|operands| inside(&operands[0], "-"));
    let span = inside(right, "span of").and_then(|operands| constant(&operands[0], context));
    let (Some([later, earlier]), Some(Value::Interval(span))) = (difference, span) else { return Ok(None) };
    let span = Micros::try_from(span.span()).unwrap_or(Micros::MAX).clamp(-1 << 60, 1 << 60);
    Ok(match (offset(later, context)?, offset(earlier, context)?) {
        (Some(offset), _) => operator.swap().map(|swapped| (earlier, swapped, offset - span)),
        (_, offset) => offset.map(|offset| (later, operator, offset + span)),
    })
}

fn normalised(expr: Expr, context: &Arc<PlanContext>) -> Result<Transformed<Expr>> {
    if let Some(text) = instant_text(&expr, context) {
        let at = |now: Micros| parse_instant(&text, now, &Locale { now, ..context.eval.locale() });
        if at(0)? == at(1 << 50)? {
            return Ok(Transformed::yes(lit(Value::Int(at(0)?).to_scalar(&Type::Timestamptz)?)));
        }
    }
    let (comparison, is_negated) = if let Expr::Not(inner) = &expr { (&**inner, true) } else { (&expr, false) };
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = comparison else { return Ok(Transformed::no(expr)) };
    let Some((operator, swapped)) =
        if is_negated { op.negate() } else { Some(*op) }.and_then(|op| Some((op, op.swap()?)))
    else {
        return Ok(Transformed::no(expr));
    };
    let found = solved(left, operator, right, context)?
        .map_or_else(|| solved(right, swapped, left, context), |found| Ok(Some(found)))?;
    let Some((time, operator, offset)) = found else { return Ok(Transformed::no(expr)) };
    let bounds = match operator {
        Operator::Gt => [Some(offset + 1), None],
        Operator::GtEq => [Some(offset), None],
        Operator::Lt => [None, Some(offset - 1)],
        Operator::LtEq => [None, Some(offset)],
        Operator::Eq => [Some(offset); 2],
        _ => return Ok(Transformed::no(expr)),
    };
    let arguments =
        [Type::Timestamptz, Type::Int8, Type::Int8].map(|given| Argument { data_type: Some(given), integer: None });
    let operands =
        [time.clone()].into_iter().chain(bounds.map(|bound| lit(datafusion::common::ScalarValue::Int64(bound))));
    Ok(Transformed::yes(
        stardb_query::catalog::function_registry()
            .resolve(CLOCK_HOLDS, &arguments)?
            .on(operands.collect(), &context.eval),
    ))
}
