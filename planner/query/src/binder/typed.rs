//! An expression with its type, and PostgreSQL's conversions between types.

use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Expr, lit};
use stardb_functions::function::{Argument, Call, unify};
use stardb_storage::Type;
use stardb_types::value::{Coercion, Value};
use stardb_types::{Code, Position, Result, bail};

use super::Binder;
use super::formula::{self, Formula};
use crate::opaque;

const YEAR: i64 = 366 * stardb_types::value::datetime::DAY;

#[derive(Debug, Clone)]
pub(super) struct Typed {
    pub expr: Expr,
    /// `None` for a literal string, a NULL or a parameter that takes the type which its place asks for.
    pub data_type: Option<Type>,
    /// Where a literal is written.
    pub position: Option<Position>,
}

impl Typed {
    pub fn new(expr: Expr, data_type: Type) -> Self {
        Self { expr, data_type: Some(in_plan(data_type)), position: None }
    }

    pub fn unknown(text: Option<String>) -> Self {
        Self { expr: lit(ScalarValue::Utf8(text)), data_type: None, position: None }
    }

    pub fn constant(value: &Value, data_type: Type) -> Result<Self> {
        Ok(Self::new(opaque::constant(value.to_scalar(&data_type)?), data_type))
    }

    pub fn boolean(expr: Expr) -> Self {
        Self::new(expr, Type::Bool)
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::new(lit(text.into()), Type::Text)
    }

    pub fn column(column: Column, data_type: Type) -> Self {
        Self::new(Expr::Column(column), data_type)
    }

    /// Its type where nothing asks for another.
    pub fn settled_type(&self) -> Type {
        self.data_type.clone().unwrap_or(Type::Text)
    }

    pub fn argument(&self) -> Argument {
        let integer = match self.expr {
            Expr::Literal(ScalarValue::Int32(value), _) => value.map(i64::from),
            _ => None,
        };
        Argument { data_type: self.data_type.clone(), integer }
    }
}

/// A type without what a plan does not keep track of: a declared length, or a geometry's kind and SRID.
pub(super) fn in_plan(data_type: Type) -> Type {
    match data_type {
        Type::Numeric(_) | Type::Record(_) => data_type,
        Type::Array(element) => Type::array_of(in_plan(*element)),
        other => other.base(),
    }
}

pub(super) fn null_of(data_type: &Type) -> Result<Expr> {
    Ok(lit(Value::Null.to_scalar(data_type)?))
}

/// Refuses a conversion that is not allowed in this place.
pub(super) fn check_coercion(from: &Type, to: &Type, coercion: Coercion) -> Result<()> {
    match Coercion::between(from, to) {
        Some(needed) if needed <= coercion => Ok(()),
        _ if coercion == Coercion::Explicit => bail!(CannotCoerce, "cannot cast type {} to {}", from.base(), to.base()),
        _ => bail!(DatatypeMismatch, "an expression of type {} cannot be used as {}", from.base(), to.base()),
    }
}

/// The text of a number that is written with more digits than a numeric holds.
fn digits_of_numeric(expr: &Expr) -> Option<&Expr> {
    let (call, [digits]) = Call::of(expr)? else { return None };
    (call.is_cast() && call.returns == Type::NUMERIC && call.types[0].is_text() && digits.as_literal().is_some())
        .then_some(digits)
}

impl Binder<'_> {
    pub(super) fn convert(&self, value: Typed, to: &Type, coercion: Coercion) -> Result<Typed> {
        let Typed { expr, data_type, position } = value;
        if let Some(from) = &data_type {
            check_coercion(from, to, coercion)?;
            if let Some(digits) =
                digits_of_numeric(&expr).filter(|_| to.is_float() || matches!(to, Type::Numeric(Some(_))))
            {
                return self.convert(Typed { expr: digits.clone(), data_type: None, position }, to, coercion);
            }
        } else if let Some(index) = formula::parameter_of(&expr) {
            self.context.parameters.infer(index, to);
            // From now on it is the same expression wherever it is written.
            if let typed @ Typed { data_type: Some(_), .. } = self.parameter(&format!("${}", index + 1))? {
                return self.convert(typed, to, coercion);
            }
        }
        let is_literal = data_type.is_none();
        let from = data_type.unwrap_or(Type::Text);
        let is_same = from == *to || from == Type::Text && *to == Type::Varchar(None);
        let call = Call::cast(from, to.clone(), coercion);
        let expr = match opaque::constant_of(&expr) {
            _ if is_same => expr,
            Some(scalar) => match self.converted_constant(scalar, &call, is_literal && position.is_some()) {
                // It fails again if a row comes to need it.
                Err(error) if !is_literal && error.cause == stardb_types::Cause::Other => {
                    call.on(vec![expr], &self.run_context.eval)
                }
                converted => converted.map_err(|error| error.at(|| position))?,
            },
            None => call.on(vec![expr], &self.run_context.eval),
        };
        Ok(Typed::new(expr, to.clone()))
    }

    fn converted_constant(&self, scalar: &ScalarValue, cast: &Call, is_written: bool) -> Result<Expr> {
        let as_prepared = self.context.as_prepared().filter(|_| is_written);
        let as_stored = self.frames.last().filter(|_| is_written).map(|frame| &frame.literals);
        let context = as_stored.or(as_prepared.as_ref()).unwrap_or(&self.run_context);
        let given = [Value::of_scalar(scalar)?];
        let value = cast.evaluate(&given, &context.eval)?;
        // A text such as 'now' or 'today' is read from the clock.
        let is_kept = self.run_context.is_continuous || self.keeps_parameters;
        if is_kept && cast.types[0].is_text() && cast.returns.depends_on_clock() {
            let later = context.detached(context.eval.statement_time + YEAR + 1);
            if cast.evaluate(&given, &later.eval)? != value {
                self.run_context.dependencies.note_clock();
                self.is_reusable.set(false);
            }
        }
        Ok(opaque::constant(value.to_scalar(&cast.returns)?))
    }

    pub(super) fn coerce(&self, value: Typed, to: &Type) -> Result<Expr> {
        Ok(self.convert(value, to, Coercion::Implicit)?.expr)
    }

    /// A value as the condition of a clause or the operand of AND, OR or NOT.
    pub(super) fn truth(&self, value: Typed, construct: &str) -> Result<Expr> {
        match &value.data_type {
            None | Some(Type::Bool) => self.coerce(value, &Type::Bool),
            Some(other) => {
                bail!(DatatypeMismatch, "argument of {construct} must be type boolean, not type {}", other.base())
            }
        }
    }

    /// A value for storing in a column.
    pub(super) fn assigned(&self, value: Typed, column: &stardb_storage::Column) -> Result<Typed> {
        if let Some(given) = &value.data_type
            && check_coercion(given, &column.data_type, Coercion::Assignment).is_err()
        {
            let stardb_storage::Column { name, data_type, .. } = column;
            let message =
                format!("column \"{name}\" is of type {data_type} but expression is of type {}", given.base());
            return Err(Code::DatatypeMismatch.error(message).hint("You will need to rewrite or cast the expression."));
        }
        self.convert(value, &column.data_type, Coercion::Assignment)
    }

    /// Converts values to the type that they have in common, as the branches of a CASE are.
    pub(super) fn unified(&self, values: Vec<Typed>, construct: &str) -> Result<(Vec<Expr>, Type)> {
        let common = common_type_of(&values, construct)?;
        let values = values.into_iter().map(|value| self.coerce(value, &common)).collect::<Result<_>>()?;
        Ok((values, common))
    }

    /// The call of the overload that fits some operands best.
    pub(super) fn resolved(&self, name: &str, operands: Vec<Typed>) -> Result<Typed> {
        let arguments: Vec<_> = operands.iter().map(Typed::argument).collect();
        self.called(crate::catalog::function_registry().resolve(name, &arguments)?, operands)
    }

    pub(super) fn called(&self, call: Call, operands: Vec<Typed>) -> Result<Typed> {
        let operands = operands.into_iter().zip(&call.types).map(|(operand, wanted)| self.coerce(operand, wanted));
        let operands = operands.collect::<Result<_>>()?;
        let returns = call.returns.clone();
        // As a constant, a policy's user or setting reaches the indexes, and keeps apart the plans of two users.
        let is_of_session =
            matches!(call.name(), "current_user" | "current_role" | "user" | "session_user" | "current_setting");
        let is_fixed = self.context.is_continuous || !self.frames.is_empty();
        let is_folded = is_of_session && is_fixed;
        let call = call.on(operands, if is_folded { &self.context.eval } else { &self.run_context.eval });
        if is_folded {
            return Typed::constant(&self.session_value(&call)?, returns);
        }
        Ok(Typed::new(crate::execution::simplify::null_result(&call).unwrap_or(call), returns))
    }

    fn session_value(&self, call: &Expr) -> Result<Value<'static>> {
        match Formula::of_bound(call, &|_| None) {
            Some(formula) => formula.evaluate(&[], self.context),
            None => Err(stardb_types::Error::unsupported("in a stored query, a setting whose name is not a constant")),
        }
    }

    /// The value of an expression that has to be known before the query runs. While a statement is described, a
    /// parameter has no value yet.
    pub(super) fn known_value(&self, value: Typed, to: &Type, what: &str) -> Result<Value<'static>> {
        let expr = self.convert(value, to, Coercion::Assignment)?.expr;
        if expr.as_literal().is_none() {
            self.is_reusable.set(false);
        }
        match Formula::of_bound(&expr, &|_| None) {
            Some(formula) if !expr.is_volatile() => formula.evaluate(&[], &self.run_context),
            _ => Err(stardb_types::Error::unsupported(format_args!("{what} that is not a constant"))),
        }
    }
}

pub(super) fn common_type_of<'a>(values: impl IntoIterator<Item = &'a Typed>, construct: &str) -> Result<Type> {
    let types: Vec<_> = values.into_iter().map(|value| (value.data_type.as_ref(), &value.expr)).collect();
    let common = unify(types.iter().map(|(data_type, _)| *data_type), construct)?;
    // A literal string may have more digits than the other values' type.
    let has_string = types
        .iter()
        .any(|(data_type, expr)| data_type.is_none() && !expr.as_literal().is_some_and(ScalarValue::is_null));
    Ok(if has_string { common.base() } else { common })
}
