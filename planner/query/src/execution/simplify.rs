//! Simplifies expressions by the few rules that hold with NULLs: it works out constants, and the conditions and
//! branches that they decide.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, DataFusionError, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{split_binary_owned, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Case, Expr, LogicalPlan, Operator, Volatility, binary_expr, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use datafusion::physical_expr::create_physical_expr;
use stardb_functions::function::Call;
use stardb_storage::Type;
use stardb_types::{Cause, Error, Result, batch_of};

use super::nodes;

#[derive(Debug)]
pub(super) struct Simplify;

impl OptimizerRule for Simplify {
    fn name(&self) -> &str {
        "simplify"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, node: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>, DataFusionError> {
        let names = NamePreserver::new(&node);
        let is_values = matches!(node, LogicalPlan::Values(_));
        node.map_expressions(|expr| {
            let name = (!is_values).then(|| names.save(&expr));
            Ok(rewrite(expr)?.update_data(|expr| match name {
                Some(name) => name.restore(expr),
                None => expr,
            }))
        })
    }
}

pub fn simplify(expr: Expr) -> Result<Expr> {
    Ok(rewrite(expr)?.data)
}

fn rewrite(expr: Expr) -> Result<Transformed<Expr>, DataFusionError> {
    expr.transform_up(|part| Ok(rewrite_root(part)?))
}

/// The NULL that a call or a comparison gives because an operand is the constant NULL. As in PostgreSQL, the other
/// operands are then not evaluated.
pub(crate) fn null_result(expr: &Expr) -> Option<Expr> {
    let is_null = |operand: &Expr| operand.as_literal().is_some_and(ScalarValue::is_null);
    let data_type = match (expr, Call::of(expr)) {
        (_, Some((call, operands))) if call.is_strict() && !call.returns_set() && operands.iter().any(is_null) => {
            &call.returns
        }
        (Expr::BinaryExpr(both), _)
            if opposite(both.op).is_some()
                && both.op.returns_null_on_null()
                && (is_null(&both.left) || is_null(&both.right)) =>
        {
            &Type::Bool
        }
        _ => return None,
    };
    ScalarValue::try_from(data_type.arrow()).ok().map(lit)
}

fn rewrite_root(expr: Expr) -> Result<Transformed<Expr>> {
    if let Some(null) = null_result(&expr) {
        return Ok(Transformed::yes(null));
    }
    if is_constant(&expr) {
        return match evaluate(&expr) {
            Ok(value) => Ok(Transformed::yes(lit(value))),
            Err(error) if error.cause == Cause::Cancelled => Err(error),
            // It fails again if a row comes to need it.
            Err(_) => Ok(Transformed::no(expr)),
        };
    }
    Ok(match expr {
        Expr::Not(operand) if is_negatable(&operand) => Transformed::yes(negated(*operand)),
        Expr::BinaryExpr(both) if matches!(both.op, Operator::And | Operator::Or) => connective(both),
        Expr::Case(case) if case.expr.is_none() && case.when_then_expr.iter().any(|(when, _)| is_literal(when)) => {
            decided_branches(case)
        }
        // DataFusion's aggregates count on an order having each key once.
        Expr::AggregateFunction(mut call) if call.params.order_by.len() > 1 => {
            let mut seen = std::collections::HashSet::new();
            call.params.order_by.retain(|key| seen.insert(key.expr.clone().unalias()));
            Transformed::yes(Expr::AggregateFunction(call))
        }
        // DataFusion takes `a = 1` and `1 = a` for conditions that exclude each other.
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right })
            if is_literal(&left) && matches!(*right, Expr::Column(_)) =>
        {
            Transformed::yes(rewrite_root(binary_expr(*right, Operator::Eq, *left))?.data)
        }
        // DataFusion's rules tell the two zeros apart when they combine the bounds on a column.
        Expr::BinaryExpr(both)
            if opposite(both.op).is_some() && (is_minus_zero(&both.left) || is_minus_zero(&both.right)) =>
        {
            let [left, right] = [*both.left, *both.right].map(|side| match side.as_literal() {
                Some(zero) if is_minus_zero(&side) => zero.arithmetic_negate().map(lit),
                _ => Ok(side),
            });
            Transformed::yes(binary_expr(left?, both.op, right?))
        }
        other => Transformed::no(other),
    })
}

fn is_minus_zero(expr: &Expr) -> bool {
    expr.as_literal().is_some_and(|value| [ScalarValue::from(-0.0_f32), ScalarValue::from(-0.0_f64)].contains(value))
}

fn is_literal(expr: &Expr) -> bool {
    matches!(expr, Expr::Literal(..))
}

/// Whether an expression's value follows from its operands, all of which are literals.
fn is_constant(expr: &Expr) -> bool {
    let is_pure = match expr {
        Expr::ScalarFunction(call) => call.func.signature().volatility != Volatility::Volatile,
        Expr::BinaryExpr(_) | Expr::Case(_) | Expr::Cast(_) | Expr::InList(_) | Expr::Like(_) | Expr::Not(_) => true,
        Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::IsTrue(_) | Expr::IsNotTrue(_) => true,
        Expr::IsFalse(_) | Expr::IsNotFalse(_) => true,
        _ => false,
    };
    let mut has_other_operand = false;
    if is_pure {
        _ = expr.apply_children(|operand| {
            has_other_operand |= !is_literal(operand);
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        });
    }
    is_pure && !has_other_operand
}

/// The value of an expression that names no column.
pub fn evaluate(expr: &Expr) -> Result<ScalarValue> {
    let physical = create_physical_expr(expr, &DFSchema::empty(), &ExecutionProps::new(), &Default::default())?;
    match physical.evaluate(&batch_of(Arc::new(Schema::empty()), Vec::new(), 1)?)? {
        datafusion::logical_expr::ColumnarValue::Scalar(value) => Ok(value),
        datafusion::logical_expr::ColumnarValue::Array(array) => {
            ScalarValue::try_from_array(&array, 0).map_err(Error::from)
        }
    }
}

fn opposite(operator: Operator) -> Option<Operator> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
        .then(|| operator.negate())?
}

fn is_negatable(expr: &Expr) -> bool {
    match expr {
        Expr::BinaryExpr(both) => matches!(both.op, Operator::And | Operator::Or) || opposite(both.op).is_some(),
        Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::InList(_) => true,
        _ => false,
    }
}

/// `NOT expr`, with the NOT as far in as it goes, where the indexes and joins can see the conditions.
pub(crate) fn negated(expr: Expr) -> Expr {
    match expr {
        Expr::Not(operand) => *operand,
        Expr::IsNull(operand) => Expr::IsNotNull(operand),
        Expr::IsNotNull(operand) => Expr::IsNull(operand),
        Expr::InList(list) => list.expr.in_list(list.list, !list.negated),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => negated(*left).or(negated(*right)),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => negated(*left).and(negated(*right)),
        Expr::BinaryExpr(both) if let Some(operator) = opposite(both.op) => {
            binary_expr(*both.left, operator, *both.right)
        }
        other => Expr::Not(Box::new(other)),
    }
}

fn truth(expr: &Expr) -> Option<bool> {
    if let Expr::Literal(ScalarValue::Boolean(value), _) = expr { *value } else { None }
}

fn connective(BinaryExpr { left, op, right }: BinaryExpr) -> Transformed<Expr> {
    let deciding = op == Operator::Or;
    match (truth(&left), truth(&right)) {
        (Some(value), _) | (_, Some(value)) if value == deciding => Transformed::yes(lit(deciding)),
        (Some(_), _) => Transformed::yes(*right),
        (_, Some(_)) => Transformed::yes(*left),
        _ if op == Operator::Or => factored(*left, *right),
        _ => Transformed::no(binary_expr(*left, op, *right)),
    }
}

/// Turns `a AND b OR a AND c` into `a AND (b OR c)`, so that `a` can be a join's key or go to an index. Only a
/// comparison of plain operands moves, since that cannot fail without the conditions that came before it.
fn factored(left: Expr, right: Expr) -> Transformed<Expr> {
    let is_plain = |operand: &Expr| matches!(operand, Expr::Column(_) | Expr::Literal(..));
    let is_safe = |part: &Expr| matches!(part, Expr::BinaryExpr(both) if is_plain(&both.left) && is_plain(&both.right));
    let (ours, theirs) = (split_conjunction(&left), split_conjunction(&right));
    let is_first = |part: &Expr| ours[0] == part && theirs[0] == part && !part.is_volatile();
    let is_common = |part: &&&Expr| (is_safe(part) || is_first(part)) && theirs.contains(part);
    let mut common: Vec<Expr> = ours.iter().filter(is_common).map(|part| (*part).clone()).collect();
    if common.is_empty() {
        return Transformed::no(left.or(right));
    }
    let rest = |side: Expr| {
        let mut parts = split_binary_owned(side, Operator::And);
        parts.retain(|part| !common.contains(part));
        nodes::all_of(parts)
    };
    let either = rest(left).zip(rest(right)).map(|(left, right)| left.or(right));
    common.extend(either);
    Transformed::yes(nodes::all_of(common).unwrap_or_else(|| lit(true)))
}

fn decided_branches(case: Case) -> Transformed<Expr> {
    // The ELSE carries the result's type if no branch is left.
    let Some(mut otherwise) = case.else_expr else { return Transformed::no(Expr::Case(case)) };
    let mut branches = Vec::new();
    for (when, then) in case.when_then_expr {
        if truth(&when) == Some(true) {
            otherwise = then;
            break;
        }
        if !is_literal(&when) {
            branches.push((when, then));
        }
    }
    Transformed::yes(if branches.is_empty() {
        *otherwise
    } else {
        Expr::Case(Case::new(None, branches, Some(otherwise)))
    })
}
