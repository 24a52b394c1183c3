//! Finds the part of a join's condition that an index on one side can answer.

use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator};
use stardb_functions::function::Call;
use stardb_functions::scalar::space;
use stardb_storage::rank::has_ranks;
use stardb_types::value::type_of;

use super::index::Test;
use crate::execution::nodes;
use crate::scan::StreamSource;

pub(super) struct Indexed {
    /// The positions of the conditions that the index answers.
    pub answered: Vec<usize>,
    /// The positions of the probe side and of the build side among the join's inputs, and the operands of each.
    pub order: [usize; 2],
    pub operands: [Vec<Expr>; 2],
    pub test: Test,
    pub name: &'static str,
}

/// Whether a plan reads a stream, which makes it the probe side of the join.
fn reads_stream(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::TableScan(scan) if StreamSource::of(scan).is_some())
        || plan.inputs().into_iter().any(reads_stream)
}

/// A predicate of a location on one side, and a shape on the other.
pub(super) fn spatial(conditions: &[&Expr], sides: [&LogicalPlan; 2]) -> Option<Indexed> {
    let side_of = |expr: &Expr| sides.iter().position(|side| nodes::is_of(expr, side));
    conditions.iter().enumerate().find_map(|(position, condition)| {
        let (location, shape, predicate) = space::predicate(condition, |a, b| {
            reads_stream(sides[side_of(a).unwrap_or(0)]) >= reads_stream(sides[side_of(b).unwrap_or(0)])
        })?;
        let order = [side_of(location)?, side_of(shape)?];
        (order[0] != order[1]).then_some(Indexed {
            answered: vec![position],
            order,
            operands: [vec![location.clone()], vec![shape.clone()]],
            test: Test::Spatial(predicate),
            name: Call::of(condition)?.0.name(),
        })
    })
}

/// Whether an expression's only calls that can fail are sums, differences and products.
fn can_only_overflow(expr: &Expr) -> bool {
    match (expr, Call::of(expr)) {
        (Expr::BinaryExpr(BinaryExpr { left, right, .. }), _) => can_only_overflow(left) && can_only_overflow(right),
        (_, Some((call, operands))) if ["+", "-", "*"].contains(&call.name()) => operands.iter().all(can_only_overflow),
        _ => !nodes::can_fail(expr),
    }
}

/// Two comparisons that go opposite ways, as those of a value within a range do, or of two ranges that overlap.
pub(super) fn range(conditions: &[&Expr], sides: [&LogicalPlan; 2]) -> Option<Indexed> {
    let order = if reads_stream(sides[0]) >= reads_stream(sides[1]) { [0, 1] } else { [1, 0] };
    let [probe, build] = order.map(|side| sides[side]);
    let find = |operators: [Operator; 2]| {
        conditions.iter().enumerate().find_map(|(position, condition)| {
            let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
            let (own, operator, other) =
                if nodes::is_of(left, build) { (left, *op, right) } else { (right, op.swap()?, left) };
            (operators.contains(&operator) && nodes::is_of(own, build) && nodes::is_of(other, probe)).then_some(())?;
            let data_type = own.get_type(build.schema()).ok()?;
            let fits = has_ranks(&type_of(&data_type).ok()?) && other.get_type(probe.schema()).ok()? == data_type;
            (fits && !condition.is_volatile()).then(|| (position, [other, own], operator == operators[1]))
        })
    };
    let bounds = [find([Operator::Lt, Operator::LtEq])?, find([Operator::Gt, Operator::GtEq])?];
    let answered = bounds.map(|(position, ..)| position);
    // The operands are computed for all rows, so no other condition may be guarding them against an error. As in an
    // index scan of PostgreSQL's, one bound does not guard the other against an overflow.
    let is_guarded = |position: &usize| match (0..*position).all(|other| answered.contains(&other)) {
        true => *position > 0 && !can_only_overflow(conditions[*position]),
        false => nodes::can_fail(conditions[*position]),
    };
    (!answered.iter().any(is_guarded)).then(|| Indexed {
        answered: answered.to_vec(),
        order,
        operands: [0, 1].map(|side| bounds.iter().map(|(_, operands, _)| Expr::clone(operands[side])).collect()),
        test: Test::Range(bounds.map(|(.., is_closed)| is_closed)),
        name: "BETWEEN",
    })
}
