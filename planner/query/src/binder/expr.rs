//! Expressions, but for calls, comparisons, literals and subqueries, which have files of their own.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::Case;
use datafusion::logical_expr::{Expr, Operator};
use stardb_functions::function::{Call, Dependence};
use stardb_storage::{Type, interrupt};
use stardb_syntax::ast::{self, AccessExpr, BinaryOperator, UnaryOperator};
use stardb_syntax::{function_name, normalise, position_of};
use stardb_types::error::excerpt;
use stardb_types::value::{Coercion, Value, unit_name};
use stardb_types::{Code, Error, Result, bail};

use super::compare::comparison;
use super::formula::Formula;
use super::literal::integer;
use super::scope::has;
use super::typed::Typed;
use super::{Binder, names};
use crate::execution::{bounded, nodes};

/// An operand of more parts than this is computed once, rather than written out wherever it is needed.
const MAX_REPEATED_PARTS: usize = 32;

/// An expression without its parentheses.
pub(super) fn unnested(expr: &ast::Expr) -> &ast::Expr {
    if let ast::Expr::Nested(inner) = expr { unnested(inner) } else { expr }
}

pub(super) fn negated(value: Typed, is_negated: bool) -> Typed {
    if is_negated { Typed::boolean(Expr::Not(Box::new(value.expr))) } else { value }
}

pub(super) fn operator_name(operator: &BinaryOperator) -> String {
    match operator {
        BinaryOperator::PGCustomBinaryOperator(parts) => parts.last().map_or("", String::as_str).replace("!=", "<>"),
        other => other.to_string(),
    }
}

impl Binder<'_> {
    /// A whole expression of a clause.
    pub(super) fn checked(&mut self, expr: &ast::Expr) -> Result<Typed> {
        let value = self.expr(expr)?;
        self.check_constants(&value.expr)?;
        Ok(value)
    }

    pub(super) fn condition(&mut self, expr: &ast::Expr, clause: &str) -> Result<Expr> {
        let value = self.checked(expr)?;
        self.truth(value, clause).map_err(|error| error.at(|| names::start(expr)))
    }

    pub(super) fn exprs<'e>(&mut self, exprs: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Vec<Typed>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    pub(super) fn expr(&mut self, expr: &ast::Expr) -> Result<Typed> {
        interrupt::tick();
        // The forms that chain come first, so that a long chain does not keep the large frame of the others on the stack.
        let bound = match expr {
            ast::Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            ast::Expr::Nested(inner) => self.expr(inner),
            _ => self.other_expr(expr),
        };
        bound.map_err(|error| error.at(|| names::position(expr)))
    }

    #[inline(never)]
    fn other_expr(&mut self, expr: &ast::Expr) -> Result<Typed> {
        use ast::Expr as E;
        match expr {
            E::Identifier(name) => self.identifier(name),
            E::CompoundIdentifier(parts) => self.compound_identifier(parts),
            E::CompoundFieldAccess { root, access_chain } => self.accesses(root, access_chain),
            E::QualifiedWildcard(name, _) => self.whole_row(&super::select::last_name(name)?),
            E::Value(literal) => self.literal(literal),
            E::TypedString(ast::TypedString { data_type, value, uses_odbc_syntax: false }) => {
                let value = self.literal(value)?;
                self.cast_value(value, data_type)
            }
            E::Cast {
                kind: ast::CastKind::Cast | ast::CastKind::DoubleColon,
                expr,
                data_type,
                array: false,
                format: None,
            } => self.cast(expr, data_type),
            E::Interval(interval) => self.interval(interval),
            E::Array(array) => self.array(array, None),
            E::Tuple(_) => self.row(expr),
            E::UnaryOp { op, expr } => self.unary(*op, expr),
            E::IsNull(operand) => self.null_test(operand, false),
            E::IsNotNull(operand) => self.null_test(operand, true),
            E::IsTrue(operand) => self.truth_test(operand, "IS TRUE", Expr::is_true),
            E::IsNotTrue(operand) => self.truth_test(operand, "IS NOT TRUE", Expr::is_not_true),
            E::IsFalse(operand) => self.truth_test(operand, "IS FALSE", Expr::is_false),
            E::IsNotFalse(operand) => self.truth_test(operand, "IS NOT FALSE", Expr::is_not_false),
            E::IsUnknown(operand) => self.truth_test(operand, "IS UNKNOWN", Expr::is_null),
            E::IsNotUnknown(operand) => self.truth_test(operand, "IS NOT UNKNOWN", Expr::is_not_null),
            E::IsDistinctFrom(left, right) => self.comparison(left, Operator::IsDistinctFrom, right),
            E::IsNotDistinctFrom(left, right) => self.comparison(left, Operator::IsNotDistinctFrom, right),
            E::IsNormalized { expr, form, negated: not } => {
                let form = Typed::text(form.map_or("NFC".to_owned(), |form| form.to_string()));
                let text = self.expr(expr)?;
                Ok(negated(self.resolved("is_normalized", vec![text, form])?, *not))
            }
            E::InList { expr, list, negated: not } => Ok(negated(self.in_list(expr, list)?, *not)),
            E::InSubquery { expr, subquery, negated: not } => {
                Ok(negated(self.any_row(expr, Operator::Eq, subquery)?, *not))
            }
            E::Between { expr, negated: not, low, high } => Ok(negated(self.between(expr, low, high)?, *not)),
            E::AnyOp { left, compare_op, right, is_some: _ } => {
                self.quantified(left, &operator_name(compare_op), right, false)
            }
            E::AllOp { left, compare_op, right } => self.quantified(left, &operator_name(compare_op), right, true),
            E::Like { negated: not, any: false, expr, pattern, escape_char } => {
                self.escaped_match(if *not { "!~~" } else { "~~" }, expr, pattern, escape_char.as_ref())
            }
            E::ILike { negated: not, any: false, expr, pattern, escape_char } => {
                self.escaped_match(if *not { "!~~*" } else { "~~*" }, expr, pattern, escape_char.as_ref())
            }
            E::SimilarTo { negated: not, expr, pattern, escape_char } => {
                let text = self.expr(expr)?;
                let mut operands = vec![self.expr(pattern)?];
                operands.extend(escape_char.as_ref().map(|escape| self.literal(escape)).transpose()?);
                let pattern = self.resolved("similar_to_escape", operands)?;
                self.resolved(if *not { "!~" } else { "~" }, vec![text, pattern])
            }
            E::AtTimeZone { timestamp, time_zone } => self.call_of("timezone", [&**time_zone, &**timestamp]),
            E::Extract { field, syntax: ast::ExtractSyntax::From, expr } => {
                let field = field.to_string().trim_matches('\'').to_ascii_lowercase();
                let has_places = field == "epoch" || unit_name(&field) == Some("second");
                let operands = vec![Typed::text(field), self.expr(expr)?];
                self.resolved(if has_places { "extract seconds" } else { "extract" }, operands)
            }
            E::Ceil { expr, field: ast::CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime) } => {
                self.call_of("ceil", [&**expr])
            }
            E::Floor { expr, field: ast::CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime) } => {
                self.call_of("floor", [&**expr])
            }
            E::Position { expr, r#in } => self.call_of("strpos", [&**r#in, &**expr]),
            E::Substring { expr, substring_from, substring_for, special: _, shorthand } => {
                let mut operands = self.exprs([&**expr].into_iter().chain(substring_from.as_deref()))?;
                operands.extend(substring_from.is_none().then(|| integer(1)));
                operands.extend(self.exprs(substring_for.as_deref())?);
                self.function(if *shorthand { "substr" } else { "substring" }, operands)
            }
            E::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(ast::TrimWhereField::Leading) => "ltrim",
                    Some(ast::TrimWhereField::Trailing) => "rtrim",
                    Some(ast::TrimWhereField::Both) | None => "btrim",
                };
                self.call_of(
                    name,
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()),
                )
            }
            E::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
                self.call_of("overlay", [&**expr, overlay_what, overlay_from].into_iter().chain(overlay_for.as_deref()))
            }
            E::Collate { expr, collation } => match function_name(collation).as_str() {
                "C" | "POSIX" | "default" | "ucs_basic" => self.expr(expr),
                other => {
                    Err(Error::unsupported(format_args!("collation \"{other}\"")).hint("Text sorts in byte order."))
                }
            },
            E::Function(function) => self.call(function),
            E::Case { case_token: _, end_token: _, operand, conditions, else_result } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            E::Exists { .. } | E::Subquery(_) => self.subquery(expr),
            other => bail!(SyntaxError, "syntax error at or near \"{}\"", excerpt(&other.to_string())),
        }
    }

    fn call_of<'e>(&mut self, name: &str, operands: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Typed> {
        let operands = self.exprs(operands)?;
        self.function(name, operands)
    }

    fn identifier(&mut self, name: &ast::Ident) -> Result<Typed> {
        match normalise(name).as_str() {
            word @ ("current_schema" | "current_role") if name.quote_style.is_none() => self.resolved(word, Vec::new()),
            "default" if name.quote_style.is_none() => bail!(SyntaxError, "DEFAULT is not allowed in this context"),
            word => self.name(word, position_of(name.span.start)),
        }
    }

    fn compound_identifier(&mut self, parts: &[ast::Ident]) -> Result<Typed> {
        let position = parts.first().and_then(|first| position_of(first.span.start));
        match parts {
            [qualifier, name] | [_, qualifier, name] | [_, _, qualifier, name] => {
                self.qualified_name(&normalise(qualifier), &normalise(name), position)
            }
            _ => bail!(SyntaxError, "improper qualified name (too many dotted names)"),
        }
    }

    /// Subscripts, and fields of records.
    pub(super) fn accesses(&mut self, root: &ast::Expr, mut chain: &[AccessExpr]) -> Result<Typed> {
        let mut parts = Vec::new();
        if let ast::Expr::Identifier(first) = root {
            parts.push(first.clone());
            while let [AccessExpr::Dot(ast::Expr::Identifier(next)), rest @ ..] = chain {
                parts.push(next.clone());
                chain = rest;
            }
        }
        let mut value = if parts.len() > 1 { self.compound_identifier(&parts)? } else { self.expr(root)? };
        let mut is_element = false;
        for access in chain {
            let is_jsonb = value.data_type == Some(Type::Jsonb);
            if is_element && !is_jsonb && matches!(access, AccessExpr::Subscript(_)) {
                return Err(Error::unsupported("an array of more than one dimension"));
            }
            is_element = matches!(access, AccessExpr::Subscript(_));
            if is_element && !is_jsonb && !matches!(value.data_type, Some(Type::Array(_))) {
                let data_type = value.settled_type().base();
                bail!(DatatypeMismatch, "cannot subscript type {data_type} because it does not support subscripting");
            }
            value = match access {
                AccessExpr::Subscript(ast::Subscript::Index { index }) if is_jsonb => {
                    let step = self.expr(index)?;
                    if step
                        .data_type
                        .as_ref()
                        .is_some_and(|given| !matches!(given, Type::Text | Type::Int2 | Type::Int4))
                    {
                        bail!(DatatypeMismatch, "subscript type {} is not supported", step.settled_type().base());
                    }
                    let step = self.convert(step, &Type::Text, Coercion::Explicit)?;
                    self.resolved("jsonb_extract_path", vec![value, step])?
                }
                AccessExpr::Subscript(ast::Subscript::Index { index }) => {
                    let mut index = self.subscript(Some(index), 0)?;
                    // The catalog's vectors count from zero.
                    if self.shown_by(&value.expr) == crate::catalog::shown_by("vector") {
                        index = self.resolved("+", vec![index, integer(1)])?;
                    }
                    self.resolved("[]", vec![value, index])?
                }
                AccessExpr::Subscript(ast::Subscript::Slice { lower_bound, upper_bound, stride: None }) => {
                    let first = self.subscript(lower_bound.as_ref(), 1)?;
                    let last = self.subscript(upper_bound.as_ref(), i32::MAX)?;
                    self.resolved("[:]", vec![value, first, last])?
                }
                AccessExpr::Dot(ast::Expr::Identifier(name)) if name.value == stardb_syntax::ALL_FIELDS => {
                    bail!(FeatureNotSupported, "row expansion via \"*\" is not supported here")
                }
                AccessExpr::Dot(ast::Expr::Identifier(name)) => {
                    let name = normalise(name);
                    match self.fields_of(&value)?.into_iter().find(|(known, _)| *known == name) {
                        Some((_, field)) => field,
                        None => bail!(UndefinedColumn, "could not identify column \"{name}\" in record data type"),
                    }
                }
                other => bail!(SyntaxError, "syntax error at or near \"{}\"", excerpt(&other.to_string())),
            };
        }
        Ok(value)
    }

    fn subscript(&mut self, given: Option<&ast::Expr>, default: i32) -> Result<Typed> {
        let Some(given) = given else { return Ok(integer(default)) };
        let index = self.expr(given)?;
        self.convert(index, &Type::Int4, Coercion::Assignment)
    }

    fn unary(&mut self, operator: UnaryOperator, operand: &ast::Expr) -> Result<Typed> {
        if let (UnaryOperator::Minus, ast::Expr::Value(literal)) = (operator, operand)
            && let ast::Value::Number(digits, _) = &literal.value
        {
            return self.number(&format!("-{digits}"));
        }
        let value = self.expr(operand)?;
        match operator {
            UnaryOperator::Not => Ok(negated(Typed::boolean(self.truth(value, "NOT")?), true)),
            UnaryOperator::Plus if value.data_type.as_ref().is_some_and(Type::is_number) => Ok(value),
            UnaryOperator::PGAbs => self.resolved("abs", vec![value]),
            UnaryOperator::PGSquareRoot | UnaryOperator::PGCubeRoot => {
                let value = self.convert(value, &Type::Float8, Coercion::Implicit)?;
                self.resolved(if operator == UnaryOperator::PGSquareRoot { "sqrt" } else { "cbrt" }, vec![value])
            }
            other => self.resolved(&other.to_string(), vec![value]),
        }
    }

    fn binary(&mut self, left: &ast::Expr, operator: &BinaryOperator, right: &ast::Expr) -> Result<Typed> {
        if matches!(operator, BinaryOperator::And | BinaryOperator::Or) {
            let (name, combine): (_, fn(Expr, Expr) -> Expr) =
                if *operator == BinaryOperator::And { ("AND", Expr::and) } else { ("OR", Expr::or) };
            let mut written = vec![right];
            let mut rest = left;
            while let ast::Expr::BinaryOp { left, op, right } = rest
                && op == operator
            {
                written.push(right);
                rest = left;
            }
            let operands = [rest].into_iter().chain(written.into_iter().rev()).map(|operand| {
                let value = self.expr(operand)?;
                self.truth(value, name).map_err(|error| error.at(|| names::start(operand)))
            });
            let operands = operands.collect::<Result<_>>()?;
            return Ok(Typed::boolean(nodes::balanced(operands, combine).unwrap_or_default()));
        }
        let name = operator_name(operator);
        if let Some(operator) = comparison(&name) {
            return self.comparison(left, operator, right);
        }
        if *operator == BinaryOperator::Overlaps {
            return self.overlaps(left, right);
        }
        let left = self.expr(left)?;
        match operator {
            BinaryOperator::Custom(_) if name.starts_with(char::is_alphabetic) => {
                self.star_operator(left, &name, right)
            }
            _ => {
                let right = self.expr(right)?;
                self.operator(&name, left, right)
            }
        }
    }

    pub(super) fn operator(&mut self, name: &str, left: Typed, right: Typed) -> Result<Typed> {
        if let Some(operator) = comparison(name) {
            return self.compare(left, operator, right);
        }
        self.resolved(name, vec![left, right])
    }

    /// INSIDE, CONTAINS, MATCHES, AFTER or BEFORE, with or without NOT.
    fn star_operator(&mut self, left: Typed, name: &str, right: &ast::Expr) -> Result<Typed> {
        let (name, is_negated) = name.strip_prefix("NOT ").map_or((name, false), |name| (name, true));
        let right = match right {
            ast::Expr::Identifier(word) if name == "INSIDE" || word.quote_style.is_some() => {
                let position = position_of(word.span.start);
                let word = normalise(word);
                match self.find_name(&word, position)? {
                    Some(column) => column,
                    None if name != "INSIDE" => Typed::unknown(Some(word)),
                    None if self.find_item(&word).is_some() => self.whole_row(&word)?,
                    None => {
                        let missing =
                            || Code::UndefinedColumn.error(format_args!("there is no column or region \"{word}\""));
                        let shape = self.region(&word).ok_or_else(|| missing().at(|| position))?;
                        Typed::constant(&shape.into(), Type::GEOMETRY)?
                    }
                }
            }
            other => self.expr(other)?,
        };
        let value = match name {
            "AFTER" | "BEFORE" => {
                let is_parameter = matches!(right.expr, Expr::Placeholder(_)) && !self.has_type(&right);
                let time = match right.data_type.as_ref().is_none_or(Type::is_text) && !is_parameter {
                    true => self.resolved(stardb_functions::scalar::time::INSTANT_OF, vec![right])?,
                    false => self.convert(right, &Type::Timestamptz, Coercion::Implicit)?,
                };
                self.compare(left, if name == "AFTER" { Operator::Gt } else { Operator::Lt }, time)?
            }
            _ => self.resolved(name, vec![left, right])?,
        };
        Ok(negated(value, is_negated))
    }

    fn has_type(&self, parameter: &Typed) -> bool {
        super::formula::parameter_of(&parameter.expr)
            .is_some_and(|index| self.context.parameters.get(index).1.is_some())
    }

    fn escaped_match(
        &mut self,
        operator: &str,
        text: &ast::Expr,
        pattern: &ast::Expr,
        escape: Option<&ast::ValueWithSpan>,
    ) -> Result<Typed> {
        let text = self.expr(text)?;
        let mut pattern = self.expr(pattern)?;
        if let Some(escape) = escape {
            let operands = vec![pattern, self.literal(escape)?];
            pattern = self.resolved("like_escape", operands)?;
        }
        self.operator(operator, text, pattern)
    }

    fn truth_test(&mut self, operand: &ast::Expr, name: &str, test: fn(Expr) -> Expr) -> Result<Typed> {
        let value = self.expr(operand)?;
        Ok(Typed::boolean(test(self.truth(value, name)?)))
    }

    /// A row is NULL if all its fields are, and NOT NULL if none is.
    fn null_test(&mut self, operand: &ast::Expr, is_negated: bool) -> Result<Typed> {
        let value = self.expr(operand)?;
        if matches!(value.data_type, Some(Type::Record(_))) {
            return self.resolved(if is_negated { "has no null field" } else { "has only null fields" }, vec![value]);
        }
        Ok(Typed::boolean(if is_negated { value.expr.is_not_null() } else { value.expr.is_null() }))
    }

    fn case(
        &mut self,
        operand: Option<&ast::Expr>,
        branches: &[ast::CaseWhen],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Typed> {
        let operand = operand.map(|operand| self.expr(operand)).transpose()?;
        let conditions = self.exprs(branches.iter().map(|branch| &branch.condition))?;
        let mut results = self.exprs(branches.iter().map(|branch| &branch.result).chain(otherwise))?;
        results.extend(otherwise.is_none().then(|| Typed::unknown(None)));
        self.refuse_sets(operand.iter().chain(&conditions).chain(&results), "CASE")?;
        // PostgreSQL looks at the ELSE first when it chooses the type.
        results.rotate_right(1);
        let (mut results, data_type) = self.unified(results, "CASE")?;
        let otherwise = Some(Box::new(results.remove(0)));
        let choose = move |conditions: Vec<Expr>| {
            let branches = conditions.into_iter().map(Box::new).zip(results.into_iter().map(Box::new));
            Typed::new(Expr::Case(Case::new(None, branches.collect(), otherwise)), data_type)
        };
        match operand {
            None => {
                Ok(choose(conditions.into_iter().map(|when| self.truth(when, "CASE/WHEN")).collect::<Result<_>>()?))
            }
            Some(operand) => {
                self.computed_once(Typed::new(operand.expr.clone(), operand.settled_type()), |binder, operand| {
                    let equals = conditions
                        .into_iter()
                        .map(|when| Ok(binder.compare(operand.clone(), Operator::Eq, when)?.expr));
                    Ok(choose(equals.collect::<Result<_>>()?))
                })
            }
        }
    }

    pub(super) fn coalesce(&mut self, operands: Vec<Typed>) -> Result<Typed> {
        self.refuse_sets(&operands, "COALESCE")?;
        let (mut operands, data_type) = self.unified(operands, "COALESCE")?;
        let mut rest = operands.pop().unwrap_or_default();
        for operand in operands.into_iter().rev() {
            let first_or_rest = |_: &mut Self, first: Typed| {
                let branch = (Box::new(first.expr.clone().is_not_null()), Box::new(first.expr));
                Ok(Typed::new(
                    Expr::Case(match rest {
                        Expr::Case(Case { expr: None, mut when_then_expr, else_expr }) => {
                            when_then_expr.insert(0, branch);
                            Case::new(None, when_then_expr, else_expr)
                        }
                        last => Case::new(None, vec![branch], Some(Box::new(last))),
                    }),
                    data_type.clone(),
                ))
            };
            rest = self.computed_once(Typed::new(operand, data_type.clone()), first_or_rest)?.expr;
        }
        Ok(Typed::new(rest, data_type))
    }

    fn refuse_sets<'e>(&mut self, operands: impl IntoIterator<Item = &'e Typed>, construct: &str) -> Result<()> {
        let sets = &self.level().sets;
        let is_set = |part: &Expr| part.try_as_col().is_some_and(|column| has(sets, column));
        if !sets.is_empty() && operands.into_iter().any(|operand| nodes::any_part(&operand.expr, is_set)) {
            let error =
                Code::FeatureNotSupported.error(format_args!("set-returning functions are not allowed in {construct}"));
            return Err(error.hint("You might be able to move the set-returning function into a LATERAL FROM item."));
        }
        Ok(())
    }

    /// An expression that uses an operand several times. The operand is written out each time if that is harmless.
    pub(super) fn computed_once(
        &mut self,
        operand: Typed,
        build: impl FnOnce(&mut Self, Typed) -> Result<Typed>,
    ) -> Result<Typed> {
        if !is_costly(&operand.expr) {
            return build(self, operand);
        }
        self.is_reusable.set(false);
        let variable = self.fresh_column("operand");
        self.level().types.push((variable.clone(), operand.settled_type().arrow()));
        let body = build(self, Typed::column(variable.clone(), operand.settled_type()))?;
        let level = &self.levels[self.levels.len() - 1];
        let type_of = |column: &datafusion::common::Column| level.type_of(column);
        let expr = bounded::with_variable(body.expr, &variable, &operand.expr, type_of, &self.context.runtime)?;
        Ok(Typed { expr, ..body })
    }

    /// The same for several operands, from some position on.
    pub(super) fn all_computed_once(
        &mut self,
        mut operands: Vec<Typed>,
        from: usize,
        build: &dyn Fn(&mut Self, Vec<Typed>) -> Result<Typed>,
    ) -> Result<Typed> {
        let Some(position) = (from..operands.len()).find(|position| is_costly(&operands[*position].expr)) else {
            return build(self, operands);
        };
        self.computed_once(operands[position].clone(), |binder, variable| {
            operands[position] = variable;
            binder.all_computed_once(operands, position + 1, build)
        })
    }

    /// Fails on a bad constant even where no row would meet it, as PostgreSQL does.
    pub(super) fn check_constants(&self, expr: &Expr) -> Result<()> {
        if self.keeps_parameters {
            return Ok(());
        }
        let is_constant = |expr: &Expr| !expr.any_column_refs();
        expr.apply(|part| {
            // A constant condition may decide that the rest is never evaluated.
            let is_guarded = match part {
                Expr::Case(case) => case.when_then_expr.iter().any(|(condition, _)| is_constant(condition)),
                Expr::BinaryExpr(both) if matches!(both.op, Operator::And | Operator::Or) => {
                    nodes::any_part(&both.left, |part| {
                        matches!(part, Expr::BinaryExpr(_) | Expr::Literal(..)) && is_deciding(part)
                    })
                }
                _ => false,
            };
            // A shape is left out, since it is costly to make twice. PostgreSQL leaves out what depends on a setting.
            let is_plain = |call: &Call| {
                let has_zone =
                    call.types.iter().chain([&call.returns]).any(|data_type| *data_type == Type::Timestamptz);
                let has_style = call.is_cast()
                    && call.types[0].is_text()
                    && (call.returns.depends_on_clock() || matches!(call.returns, Type::Interval | Type::Array(_)));
                call.dependence() == Dependence::Nothing
                    && !call.returns.is_spatial()
                    && !call.returns_set()
                    && !has_zone
                    && !has_style
            };
            if Call::of(part).is_some()
                && let Some(formula) = Formula::of_bound(part, &|_| None)
                && !nodes::any_part(part, |inner| Call::of(inner).is_some_and(|(call, _)| !is_plain(call)))
            {
                formula.evaluate(&[], &self.run_context)?;
                return Ok(TreeNodeRecursion::Jump);
            }
            if let (true, Expr::Case(case)) = (is_guarded, part) {
                self.check_constants(&case.when_then_expr[0].0)?;
            }
            Ok(if is_guarded { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
        })?;
        Ok(())
    }
}

/// Whether an operand must not be written out more than once.
fn is_costly(operand: &Expr) -> bool {
    let mut parts = 0;
    nodes::any_part(operand, |part| {
        parts += 1;
        parts > MAX_REPEATED_PARTS || nodes::is_volatile_call(part)
    })
}

/// Whether a part of a condition is a truth value that no row changes.
fn is_deciding(part: &Expr) -> bool {
    match part {
        Expr::Literal(value, _) => Value::of_scalar(value).is_ok_and(|value| matches!(value, Value::Bool(_))),
        other => !other.any_column_refs(),
    }
}
