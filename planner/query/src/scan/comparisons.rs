//! Recognises comparisons with constants.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

/// The operand, the operator and the constant of a binary expression, with the constant on the right.
pub fn with_constant(expr: &Expr) -> Option<(&Expr, Operator, &ScalarValue)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = expr else { return None };
    match right.as_literal() {
        Some(constant) => Some((left, *op, constant)),
        None => Some((right, op.swap()?, left.as_literal()?)),
    }
}

/// If a condition holds just when an operand equals one of some constants: that operand, and those that are not NULL.
pub fn allowed_values(condition: &Expr) -> Option<(&Expr, Vec<&ScalarValue>)> {
    let mut operands = Vec::new();
    let mut values = Vec::new();
    for part in split_binary(condition, Operator::Or) {
        if let Expr::InList(list) = part
            && !list.negated
        {
            operands.push(&*list.expr);
            values.extend(list.list.iter().map(Expr::as_literal).collect::<Option<Vec<_>>>()?);
        } else {
            let (operand, _, value) = with_constant(part).filter(|(_, operator, _)| *operator == Operator::Eq)?;
            operands.push(operand);
            values.push(value);
        }
    }
    values.retain(|value| !value.is_null());
    operands.iter().all(|operand| *operand == operands[0]).then(|| (operands[0], values))
}
