//! Comparisons of values and of rows, and the forms in which Arrow orders and groups values as PostgreSQL does.

use datafusion::logical_expr::{Expr, Operator, SortExpr, binary_expr, lit};
use stardb_functions::function::{Call, Dependence};
use stardb_functions::scalar::order::{CANONICAL, SORT_KEY};
use stardb_storage::Type;
use stardb_syntax::{ast, function_name};
use stardb_types::value::{Coercion, Value, common_type};
use stardb_types::{Code, Error, Result, bail};

use super::Binder;
use super::expr::{negated, unnested};
use super::typed::Typed;
use crate::execution::nodes;
use crate::execution::simplify::simplify;
use crate::opaque;

/// A list of at most this many values is compared with one by one, which indexes and joins can use.
const SHORT_LIST: usize = 3;

pub(super) fn comparison(name: &str) -> Option<Operator> {
    Some(match name {
        "=" => Operator::Eq,
        "<>" => Operator::NotEq,
        "<" => Operator::Lt,
        "<=" => Operator::LtEq,
        ">" => Operator::Gt,
        ">=" => Operator::GtEq,
        "IS DISTINCT FROM" => Operator::IsDistinctFrom,
        "IS NOT DISTINCT FROM" => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

fn has_part(data_type: &Type, test: fn(&Type) -> bool) -> bool {
    match data_type {
        Type::Array(element) => has_part(element, test),
        Type::Record(fields) => fields.iter().any(|(_, field)| has_part(field, test)),
        other => test(other),
    }
}

/// Whether equal values of a type can be written differently, as a day and 24 hours are. DataFusion itself takes the two
/// zeros of a float for equal when it groups and joins, but not within an array.
pub(super) fn has_spellings(data_type: &Type) -> bool {
    !data_type.is_float() && has_part(data_type, |part| matches!(part, Type::Interval | Type::Jsonb) || part.is_float())
}

fn is_comparable(data_type: &Type) -> bool {
    !has_part(data_type, |part| matches!(part, Type::Json | Type::Box2d))
}

pub(super) fn check_comparable(data_type: &Type, what: &str) -> Result<()> {
    if !is_comparable(data_type) {
        bail!(UndefinedFunction, "could not identify an {what} operator for type {}", data_type.base());
    }
    Ok(())
}

/// The type in which some values are compared.
pub(super) fn comparison_type<'a>(
    operands: impl IntoIterator<Item = &'a Typed> + Clone,
    operator: Operator,
) -> Result<Type> {
    let missing = |left: &Type, right: &Type| {
        let name = match operator {
            Operator::NotEq => "<>".to_owned(),
            Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => "=".to_owned(),
            other => other.to_string(),
        };
        Code::UndefinedFunction
            .error(format_args!("operator does not exist: {} {name} {}", left.base(), right.base()))
            .hint("You might need to add explicit type casts.")
    };
    let mut known = operands.clone().into_iter().filter_map(|operand| operand.data_type.as_ref());
    let first = known.next().cloned().unwrap_or(Type::Text);
    let common = known.try_fold(first, |common, next| match common_type(&common, next) {
        Some(Type::Float4) if common != *next => Ok(Type::Float8),
        wider => wider.ok_or_else(|| missing(&common, next)),
    })?;
    if !is_comparable(&common) {
        return Err(missing(&common, &common));
    }
    Ok(if operands.into_iter().any(|operand| operand.data_type.is_none()) { common.base() } else { common })
}

/// The values of a row constructor, as they are written.
fn row_elements(expr: &ast::Expr) -> Option<Vec<&ast::Expr>> {
    match unnested(expr) {
        ast::Expr::Tuple(elements) => Some(elements.iter().collect()),
        _ => None,
    }
}

impl Binder<'_> {
    /// A value in a form that Arrow takes for equal to another only if PostgreSQL does.
    pub(super) fn equatable(&self, value: Typed) -> Result<Typed> {
        let data_type = value.settled_type();
        check_comparable(&data_type, "equality")?;
        match has_spellings(&data_type) || data_type.is_float() {
            true => self.resolved(CANONICAL, vec![value]),
            false => Ok(Typed::new(value.expr, data_type)),
        }
    }

    /// A value in a form that Arrow orders as PostgreSQL does.
    pub(super) fn orderable(&self, value: Typed) -> Result<Typed> {
        let data_type = value.settled_type();
        check_comparable(&data_type, "ordering")?;
        match data_type {
            Type::Interval => self.resolved("span of", vec![value]),
            Type::Jsonb | Type::Array(_) | Type::Record(_) | Type::Geometry(..) | Type::Geography(_) => {
                self.resolved(SORT_KEY, vec![value])
            }
            _ => self.equatable(value),
        }
    }

    pub(super) fn sort_key(&self, value: Typed, options: &ast::OrderByOptions) -> Result<SortExpr> {
        let ast::OrderByOptions { asc, nulls_first } = options;
        let asc = asc.unwrap_or(true);
        Ok(self.orderable(value)?.expr.sort(asc, nulls_first.unwrap_or(!asc)))
    }

    /// An operand of a comparison in some type. DataFusion's operators take the two zeros of a float for equal.
    pub(super) fn compared_as(&self, value: Typed, data_type: &Type, operator: Operator) -> Result<Typed> {
        let value = self.convert(value, data_type, Coercion::Implicit)?;
        let is_ordering = matches!(operator, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq);
        if data_type.is_float() || data_type.is_spatial() && !is_ordering { Ok(value) } else { self.orderable(value) }
    }

    pub(super) fn compare(&self, left: Typed, operator: Operator, right: Typed) -> Result<Typed> {
        let common = comparison_type([&left, &right], operator)?;
        let left = self.compared_as(left, &common, operator)?.expr;
        Ok(Typed::boolean(binary_expr(left, operator, self.compared_as(right, &common, operator)?.expr)))
    }

    /// The values of a row constructor, with each `name.*` written out. Any other expression is one value.
    pub(super) fn row_values(&mut self, expr: &ast::Expr) -> Result<Vec<Typed>> {
        let Some(elements) = row_elements(expr) else { return Ok(vec![self.expr(expr)?]) };
        let mut values = Vec::new();
        for element in elements {
            match element {
                ast::Expr::QualifiedWildcard(name, _) => {
                    values.extend(self.all_of_item(&function_name(name))?.into_iter().map(|(_, value)| value));
                }
                other => values.push(self.expr(other)?),
            }
        }
        Ok(values)
    }

    pub(super) fn row(&mut self, expr: &ast::Expr) -> Result<Typed> {
        let values = self.row_values(expr)?.into_iter().zip(1..);
        self.record(values.map(|(value, number)| (format!("f{number}"), value)).collect())
    }

    pub(super) fn comparison(&mut self, left: &ast::Expr, operator: Operator, right: &ast::Expr) -> Result<Typed> {
        let (left, right) = match (row_elements(left), row_elements(right), unnested(right)) {
            (Some(_), Some(_), _) => (self.row_values(left)?, self.row_values(right)?),
            (Some(_), None, ast::Expr::Subquery(query)) => {
                let left = self.row_values(left)?;
                let row = self.single_row(query)?;
                return self.computed_once(row, |binder, row| {
                    let right = binder.fields_of(&row)?.into_iter().map(|(_, value)| value).collect();
                    binder.compare_rows(left, operator, right)
                });
            }
            _ => {
                let left = self.expr(left)?;
                let right = self.expr(right)?;
                return self.compare(left, operator, right);
            }
        };
        self.compare_rows(left, operator, right)
    }

    fn compare_rows(&mut self, mut left: Vec<Typed>, operator: Operator, mut right: Vec<Typed>) -> Result<Typed> {
        if left.len() != right.len() {
            bail!(SyntaxError, "unequal number of entries in row expressions");
        }
        let combine = match operator {
            _ if left.is_empty() => bail!(FeatureNotSupported, "cannot compare rows of zero length"),
            Operator::Eq | Operator::IsNotDistinctFrom => Expr::and,
            Operator::NotEq | Operator::IsDistinctFrom => Expr::or,
            _ if left.len() == 1 => Expr::and,
            // The first pair that is not equal decides.
            _ => {
                let strict =
                    if matches!(operator, Operator::Lt | Operator::LtEq) { Operator::Lt } else { Operator::Gt };
                let firsts = vec![left.remove(0), right.remove(0)];
                let rest = self.compare_rows(left, operator, right)?.expr;
                return self.all_computed_once(firsts, 0, &|binder, firsts| {
                    let compared = |operator: Operator| {
                        Result::<_>::Ok(binder.compare(firsts[0].clone(), operator, firsts[1].clone())?.expr)
                    };
                    Ok(Typed::boolean(compared(strict)?.or(compared(Operator::Eq)?.and(rest.clone()))))
                });
            }
        };
        let pairs = left.into_iter().zip(right).map(|(left, right)| Ok(self.compare(left, operator, right)?.expr));
        Ok(Typed::boolean(nodes::balanced(pairs.collect::<Result<_>>()?, combine).unwrap_or_default()))
    }

    pub(super) fn between(&mut self, operand: &ast::Expr, low: &ast::Expr, high: &ast::Expr) -> Result<Typed> {
        if [operand, low, high].iter().all(|row| row_elements(row).is_some()) {
            let values = self.row_values(operand)?;
            let low = self.row_values(low)?;
            let high = self.row_values(high)?;
            return self.all_computed_once(values, 0, &|binder, values| {
                let above = binder.compare_rows(values.clone(), Operator::GtEq, low.clone())?.expr;
                Ok(Typed::boolean(above.and(binder.compare_rows(values, Operator::LtEq, high.clone())?.expr)))
            });
        }
        let operand = self.expr(operand)?;
        let low = self.expr(low)?;
        let high = self.expr(high)?;
        self.computed_once(operand, |binder, operand| {
            let above = binder.compare(operand.clone(), Operator::GtEq, low)?.expr;
            Ok(Typed::boolean(above.and(binder.compare(operand, Operator::LtEq, high)?.expr)))
        })
    }

    pub(super) fn in_list(&mut self, operand: &ast::Expr, list: &[ast::Expr]) -> Result<Typed> {
        if row_elements(operand).is_some() {
            let equals = list.iter().map(|element| Ok(self.comparison(operand, Operator::Eq, element)?.expr));
            return Ok(Typed::boolean(nodes::balanced(equals.collect::<Result<_>>()?, Expr::or).unwrap_or(lit(false))));
        }
        let operand = self.expr(operand)?;
        let list = self.exprs(list)?;
        self.among(operand, list)
    }

    fn among(&mut self, operand: Typed, list: Vec<Typed>) -> Result<Typed> {
        let common = comparison_type([&operand].into_iter().chain(&list), Operator::Eq)?;
        let is_hashed = list.len() > SHORT_LIST && list.iter().all(|element| !element.expr.any_column_refs());
        let compared = |value: Typed| {
            let value = self.compared_as(value, &common, Operator::Eq)?;
            if is_hashed { self.equatable(value) } else { Ok(value) }
        };
        let list = list.into_iter().map(|element| Ok(compared(element)?.expr)).collect::<Result<Vec<_>>>()?;
        let operand = compared(operand)?;
        if is_hashed {
            return Ok(Typed::boolean(operand.expr.in_list(list, false)));
        }
        self.computed_once(operand, |_, operand| {
            let equals = list.into_iter().map(|element| operand.expr.clone().eq(element)).collect();
            Ok(Typed::boolean(nodes::balanced(equals, Expr::or).unwrap_or(lit(false))))
        })
    }

    /// `left operator ANY (right)`, or ALL.
    pub(super) fn quantified(
        &mut self,
        left: &ast::Expr,
        name: &str,
        right: &ast::Expr,
        is_all: bool,
    ) -> Result<Typed> {
        // ALL holds unless its opposite holds for any.
        let operator = comparison(name).and_then(|operator| if is_all { operator.negate() } else { Some(operator) });
        let mut right = match (right, operator) {
            (ast::Expr::Subquery(query), Some(operator)) => {
                return Ok(negated(self.any_row(left, operator, query)?, is_all));
            }
            (ast::Expr::Subquery(query), None) => self.array_of_rows(query)?,
            _ => self.expr(right)?,
        };
        let left = self.expr(left)?;
        // The values of an array that is a parameter make a list, which an index or a hash can use.
        if matches!(right.expr, Expr::Placeholder(_)) {
            self.is_reusable.set(false);
        }
        let varies = |part: &Expr| {
            Call::of(part).map_or(part.as_literal().is_none(), |(call, _)| call.dependence() != Dependence::Nothing)
        };
        if Call::of(&right.expr).is_some() && !nodes::any_part(&right.expr, varies) {
            right.expr = simplify(right.expr)?;
        }
        match (&right.data_type, opaque::constant_of(&right.expr).map(Value::of_scalar).transpose()?) {
            (Some(Type::Array(element)), Some(Value::Array(values))) if operator == Some(Operator::Eq) => {
                let list = values.iter().map(|value| Typed::constant(value, (**element).clone()));
                let list = list.collect::<Result<_>>()?;
                Ok(negated(self.among(left, list)?, is_all))
            }
            (Some(Type::Array(_)) | None, _) => {
                let call = format!("{name} {}", if is_all { "ALL" } else { "ANY" });
                if crate::catalog::function_registry().overloads(&call).is_none() {
                    return Err(Error::unsupported(call));
                }
                // The elements of a literal may have more digits than the value's type.
                let wanted = if right.data_type.is_none() { left.data_type.as_ref().map(Type::base) } else { None };
                let left = match wanted {
                    Some(wanted) => self.convert(left, &wanted, Coercion::Implicit)?,
                    None => left,
                };
                self.resolved(&call, vec![left, right])
            }
            _ => bail!(WrongObjectType, "op ANY/ALL (array) requires array on right side"),
        }
    }

    /// `(start, end or length) OVERLAPS (start, end or length)`.
    pub(super) fn overlaps(&mut self, left: &ast::Expr, right: &ast::Expr) -> Result<Typed> {
        let mut ends = Vec::new();
        for period in [left, right] {
            let values = self.row_values(period)?;
            if values.len() != 2 {
                bail!(SyntaxError, "wrong number of parameters on a side of OVERLAPS expression");
            }
            ends.extend(values);
        }
        self.all_computed_once(ends, 0, &|binder, mut ends| {
            for end in [1, 3] {
                if ends[end].data_type == Some(Type::Interval) {
                    ends[end] = binder.resolved("+", ends[end - 1..=end].to_vec())?;
                }
            }
            binder.resolved("overlaps", ends)
        })
    }
}
