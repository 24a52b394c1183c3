//! An expression over numbered columns, in a form that crosses the network.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, Operator, binary_expr};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_functions::borrowed::BORROWED;
use stardb_functions::function::{Call, Dependence, Operation};
use stardb_storage::{Type, decode_array, encode_array};
use stardb_types::value::{Coercion, type_of};
use stardb_types::{Error, Result};

use super::bounded::piecewise;
use super::expression::{number_of, numbered};
use crate::catalog::function_registry;
use crate::{PlanContext, opaque};

/// Encoding and decoding recurse, so a deeper expression is not sent.
const MAX_DEPTH: usize = 48;

const OPERATORS: [Operator; 10] = {
    use Operator::{And, Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq, Or};
    [And, Or, Eq, NotEq, Lt, LtEq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom]
};

#[derive(Serialize, Deserialize)]
enum WireOperation {
    /// A function's name, and the position of its overload.
    Function(String, usize),
    Cast(Coercion),
}

#[derive(Serialize, Deserialize)]
enum Node {
    Column(usize),
    Constant(ByteBuf),
    Call {
        operation: WireOperation,
        types: Vec<Type>,
        returns: Type,
    },
    /// One of DataFusion's string functions.
    Borrowed(String),
    /// The operands are the body, and then its arguments.
    Piecewise {
        types: Vec<Type>,
        working_copies: usize,
    },
    /// A position in [`OPERATORS`].
    Operator(usize),
    Not,
    /// `IS [NOT] TRUE`, `FALSE` or, for `None`, `NULL`.
    Is {
        value: Option<bool>,
        is_negated: bool,
    },
    /// The operands are the tested value, and then the list.
    InList {
        is_negated: bool,
    },
    /// The operands are the tested value if there is one, each WHEN with its THEN, and the ELSE if there is one.
    Case {
        has_tested: bool,
        has_else: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct WireExpression {
    node: Node,
    operands: Vec<Self>,
}

fn call_node(call: &Call) -> Option<Node> {
    let operation = match call.operation {
        // Another node may be at another commit, and has no session.
        _ if call.dependence() != Dependence::Nothing => return None,
        Operation::Cast(coercion) => WireOperation::Cast(coercion),
        Operation::Function(function) => {
            let overloads = function_registry().overloads(function.name)?;
            let position = overloads.iter().position(|overload| std::ptr::eq(overload, function))?;
            WireOperation::Function(function.name.to_owned(), position)
        }
    };
    Some(Node::Call { operation, types: call.types.clone(), returns: call.returns.clone() })
}

fn parts(expr: &Expr) -> Option<(Node, Vec<&Expr>)> {
    if let Some(value) = opaque::constant_of(expr) {
        return Some((Node::Constant(encode_array(&value.to_array().ok()?).ok()?), Vec::new()));
    }
    if let Some((call, operands)) = Call::of(expr) {
        return Some((call_node(call)?, operands.iter().collect()));
    }
    let is = |value: Option<bool>, is_negated: bool| Node::Is { value, is_negated };
    Some(match expr {
        Expr::Column(_) => (Node::Column(number_of(expr)?), Vec::new()),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            (Node::Operator(OPERATORS.iter().position(|known| known == op)?), vec![left, right])
        }
        Expr::ScalarFunction(function) if let Some((body, schema, working_copies)) = piecewise::parts(expr) => {
            let exact = |given: &DataType| type_of(given).ok().filter(|own| own.arrow() == *given);
            let types = schema.fields().iter().map(|field| exact(field.data_type())).collect::<Option<_>>()?;
            (Node::Piecewise { types, working_copies }, std::iter::once(body).chain(&function.args).collect())
        }
        Expr::ScalarFunction(function) if BORROWED.contains(&function.name()) => {
            (Node::Borrowed(function.name().to_owned()), function.args.iter().collect())
        }
        Expr::Not(operand) => (Node::Not, vec![operand]),
        Expr::IsNull(operand) => (is(None, false), vec![operand]),
        Expr::IsNotNull(operand) => (is(None, true), vec![operand]),
        Expr::IsTrue(operand) => (is(Some(true), false), vec![operand]),
        Expr::IsNotTrue(operand) => (is(Some(true), true), vec![operand]),
        Expr::IsFalse(operand) => (is(Some(false), false), vec![operand]),
        Expr::IsNotFalse(operand) => (is(Some(false), true), vec![operand]),
        Expr::InList(test) => {
            (Node::InList { is_negated: test.negated }, std::iter::once(&*test.expr).chain(&test.list).collect())
        }
        Expr::Case(Case { expr, when_then_expr, else_expr }) => {
            let branches = when_then_expr.iter().flat_map(|(when, then)| [when, then]);
            let operands = expr.iter().chain(branches).chain(else_expr).map(|operand| &**operand);
            (Node::Case { has_tested: expr.is_some(), has_else: else_expr.is_some() }, operands.collect())
        }
        _ => return None,
    })
}

impl WireExpression {
    /// `None` if another node cannot evaluate the expression.
    pub fn of(expr: &Expr) -> Option<Self> {
        Self::within(expr, MAX_DEPTH)
    }

    fn within(expr: &Expr, depth: usize) -> Option<Self> {
        let (node, operands) = parts(expr)?;
        let operands = operands.into_iter().map(|operand| Self::within(operand, depth.checked_sub(1)?));
        Some(Self { node, operands: operands.collect::<Option<_>>()? })
    }

    pub fn into_expr(self, context: &PlanContext) -> Result<Expr> {
        let malformed = || Error::internal("an expression from another node is malformed");
        let operands = self.operands.into_iter().map(|operand| operand.into_expr(context));
        let mut operands = operands.collect::<Result<Vec<_>>>()?.into_iter();
        let mut next = || operands.next().ok_or_else(malformed);
        Ok(match self.node {
            Node::Column(position) => numbered(position),
            Node::Constant(bytes) => opaque::constant(ScalarValue::try_from_array(&decode_array(&bytes)?, 0)?),
            Node::Call { operation, types, returns } => {
                let operation = match operation {
                    WireOperation::Cast(coercion) => Operation::Cast(coercion),
                    WireOperation::Function(name, position) => {
                        let overloads = function_registry().overloads(&name).unwrap_or_default();
                        Operation::Function(overloads.get(position).ok_or_else(malformed)?)
                    }
                };
                Call { operation, types, returns }.on(operands.collect(), &context.eval)
            }
            Node::Borrowed(name) => {
                context.runtime.serial.scalar_functions().get(&name).ok_or_else(malformed)?.call(operands.collect())
            }
            Node::Piecewise { types, working_copies } => {
                let types = types.iter().map(Type::arrow).collect();
                piecewise::call(next()?, operands.collect(), types, working_copies, &context.runtime)?
            }
            Node::Operator(position) => binary_expr(next()?, *OPERATORS.get(position).ok_or_else(malformed)?, next()?),
            Node::Not => Expr::Not(next()?.into()),
            Node::Is { value: None, is_negated: false } => next()?.is_null(),
            Node::Is { value: None, is_negated: true } => next()?.is_not_null(),
            Node::Is { value: Some(true), is_negated: false } => next()?.is_true(),
            Node::Is { value: Some(true), is_negated: true } => next()?.is_not_true(),
            Node::Is { value: Some(false), is_negated: false } => next()?.is_false(),
            Node::Is { value: Some(false), is_negated: true } => next()?.is_not_false(),
            Node::InList { is_negated } => next()?.in_list(operands.collect(), is_negated),
            Node::Case { has_tested, has_else } => {
                let mut operands = operands.map(Box::new);
                let tested = has_tested.then(|| operands.next()).flatten();
                let otherwise = has_else.then(|| operands.next_back()).flatten();
                let branches = std::iter::from_fn(|| operands.next().zip(operands.next())).collect();
                Expr::Case(Case::new(tested, branches, otherwise))
            }
        })
    }
}
