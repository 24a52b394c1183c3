//! Evaluates an expression once, on columns that are at hand, with as little preparation as it allows.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{ColumnarValue, Expr};
use stardb_functions::function::Call;
use stardb_types::{Result, batch_of, width};

use super::expression::{PhysicalExpression, numbered};
use super::nodes;
use super::subquery::Subquery;
use crate::{PlanContext, opaque};

/// DataFusion copies a constant for each row, unless it is an argument of one of our functions.
const MAX_COPIED_BYTES: usize = 256;

/// Whether an expression can be evaluated away from its plan, at any time and any number of times.
pub(super) fn is_portable(expr: &Expr) -> bool {
    let copies_much = |part: &Expr| {
        let mut is_large = false;
        _ = part.apply_children(|operand| {
            is_large |= opaque::constant_of(operand).is_some_and(|value| width::scalar_bytes(value) > MAX_COPIED_BYTES);
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        });
        is_large && Call::of(part).is_none()
    };
    let is_bound = |part: &Expr| match part {
        Expr::ScalarFunction(_) => nodes::is_volatile_call(part) || Subquery::of(part).is_some(),
        Expr::Alias(_) | Expr::Column(_) | Expr::Literal(..) | Expr::BinaryExpr(_) | Expr::Case(_) | Expr::Cast(_) => {
            false
        }
        Expr::InList(_) | Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) => false,
        Expr::IsTrue(_) | Expr::IsNotTrue(_) | Expr::IsFalse(_) | Expr::IsNotFalse(_) => false,
        _ => true,
    };
    !nodes::is_large(expr) && !nodes::any_part(expr, |part| is_bound(part) || copies_much(part)) && !expr.is_volatile()
}

/// Some rows, whose columns are asked for by name.
pub(super) struct Evaluator<'a> {
    pub column: &'a dyn Fn(&Column) -> Result<ArrayRef>,
    pub rows: usize,
    pub context: &'a PlanContext,
}

impl Evaluator<'_> {
    pub fn array(&self, expr: &Expr) -> Result<ArrayRef> {
        match self.value(expr)? {
            ColumnarValue::Array(array) => Ok(array),
            ColumnarValue::Scalar(value) => {
                self.context.runtime.memory.check_room_for(self.rows * width::scalar_bytes(&value))?;
                Ok(value.to_array_of_size(self.rows)?)
            }
        }
    }

    fn value(&self, expr: &Expr) -> Result<ColumnarValue> {
        Ok(match (expr, Call::of(expr), opaque::constant_of(expr)) {
            (_, _, Some(value)) => value.clone().into(),
            (Expr::Column(column), ..) => (self.column)(column)?.into(),
            (Expr::Alias(alias), ..) => self.value(&alias.expr)?,
            (_, Some((call, operands)), _) => {
                let operands = operands.iter().map(|operand| self.value(operand)).collect::<Result<Vec<_>>>()?;
                call.evaluate_columns(&operands, self.rows, &self.context.eval)?.into()
            }
            _ => self.compiled(expr)?.into(),
        })
    }

    fn compiled(&self, expr: &Expr) -> Result<ArrayRef> {
        let mut arrays = Vec::new();
        let mut fields = Vec::new();
        let renamed = expr.clone().transform_up(|part| {
            let Expr::Column(column) = &part else { return Ok(Transformed::no(part)) };
            let array = (self.column)(column)?;
            fields.push(Field::new(format!("c{}", arrays.len()), array.data_type().clone(), true));
            arrays.push(array);
            Ok(Transformed::yes(numbered(arrays.len() - 1)))
        })?;
        let schema = Arc::new(Schema::new(fields));
        let compiled =
            PhysicalExpression::new(renamed.data, &DFSchema::try_from(schema.clone())?, &self.context.runtime)?;
        compiled.evaluate(&batch_of(schema, arrays, self.rows)?)
    }
}
