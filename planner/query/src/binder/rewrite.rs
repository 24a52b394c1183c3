//! Rewrites a query's expressions so that DataFusion decides none of their types.
//!
//! Numbers and parameters become typed placeholders. Casts, subscripts, EXTRACT and the like become
//! calls of our functions.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::logical_expr::AggregateUDF;
use stardb_functions::aggregate::AVERAGED_SUM;
use stardb_functions::aggregate::percentile::PERCENTILE;
use stardb_functions::aggregate::topk::Form;
use stardb_storage::Type;
use stardb_syntax::ast::{
    self, AccessExpr, BinaryOperator, Expr, FunctionArguments, UnaryOperator, VisitMut, VisitorMut,
};
use stardb_syntax::{function_name, normalise, relation_name, resolve_type};
use stardb_types::value::{Value, numeric, unit_name};
use stardb_types::{Error, Result, bail};

use super::forms::{argument_list, arguments, call, cast_to, keep_frame, quoted, string};
use super::select::Scopes;
use crate::PlanContext;

/// Marks a double-quoted word after CONTAINS, AFTER or BEFORE, which may be a string.
pub(super) const MAYBE_STRING: &str = " \"";
/// The name of the call that wraps the subquery of `ARRAY(SELECT ...)`.
pub(super) const ARRAY_OF: &str = "array of";

/// Aggregates that are a function of all their values, in order.
const COLLECTING: &[(&str, &str)] = &[
    ("json_agg", "json_agg of"),
    ("jsonb_agg", "jsonb_agg of"),
    ("st_collect", "st_collect"),
    ("st_makeline", "st_makeline"),
];
/// Functions that return a set, and those that return the same values as an array.
pub(super) const SET_RETURNING: &[(&str, &str)] = &[
    ("generate_series", "series of"),
    ("generate_subscripts", "subscripts of"),
    ("json_array_elements", "elements of"),
    ("jsonb_array_elements", "elements of"),
    ("json_array_elements_text", "element texts of"),
    ("jsonb_array_elements_text", "element texts of"),
    ("json_object_keys", "keys of"),
    ("jsonb_object_keys", "keys of"),
    ("regexp_split_to_table", "regexp_split_to_array"),
    ("string_to_table", "string_to_array"),
    ("h3_grid_disk", "h3_grid_disk of"),
    ("h3_cell_to_children", "h3_cell_to_children of"),
];

/// What a placeholder stands for.
#[derive(Debug)]
pub(super) enum Slot {
    Constant(Value<'static>, Type),
    Parameter(usize),
}

/// What the placeholders and made-up names in a rewritten query mean.
#[derive(Default)]
pub(super) struct Rewritten {
    /// `$1` is the first.
    slots: Vec<Slot>,
    numbers: HashMap<String, usize>,
    pub casts: HashMap<String, Type>,
    pub aggregates: HashMap<String, Arc<AggregateUDF>>,
    /// Every name that might be a column's. Hidden columns exist only for a query that names them.
    pub mentioned: HashSet<String>,
    /// Every name after FROM or JOIN, in order.
    pub relations: Vec<String>,
}

impl Rewritten {
    pub fn slot(&self, placeholder: &str) -> Option<&Slot> {
        self.slots.get(placeholder[1..].parse::<usize>().ok()?.checked_sub(1)?)
    }

    /// The value and type of a slot. A parameter may have no type yet.
    pub fn read(slot: &Slot, context: &PlanContext) -> (Value<'static>, Option<Type>) {
        match slot {
            Slot::Constant(value, data_type) => (value.clone(), Some(data_type.clone())),
            Slot::Parameter(index) => context.parameters.get(*index),
        }
    }

    pub fn slot_types(&self, context: &PlanContext) -> impl Iterator<Item = Option<Type>> {
        self.slots.iter().map(|slot| Self::read(slot, context).1)
    }

    /// Equal texts share a placeholder, so that GROUP BY recognises an expression.
    fn placeholder(&mut self, written: &str, slot: impl FnOnce() -> Result<Slot>) -> Result<Expr> {
        if !self.numbers.contains_key(written) {
            self.slots.push(slot()?);
            self.numbers.insert(written.to_owned(), self.slots.len());
        }
        Ok(Expr::value(ast::Value::Placeholder(format!("${}", self.numbers[written]))))
    }

    fn cast(&mut self, expr: Expr, to: Type) -> Expr {
        let name = format!("::{to}");
        self.casts.insert(name.clone(), to);
        call(&name, vec![expr])
    }
}

pub(super) fn query(query: &mut ast::Query, context: &PlanContext) -> Result<Rewritten> {
    rewrite(query, context)
}

pub(super) fn expression(expr: &mut Expr, context: &PlanContext) -> Result<Rewritten> {
    rewrite(expr, context)
}

fn rewrite(node: &mut impl VisitMut, context: &PlanContext) -> Result<Rewritten> {
    let mut rewriter = Rewriter { context, rewritten: Rewritten::default(), scopes: Scopes::default() };
    _ = ast::visit_expressions_mut(node, |expr| {
        let last = match &*expr {
            Expr::Identifier(name) => Some(name),
            Expr::CompoundIdentifier(names) => names.last(),
            _ => None,
        };
        rewriter.rewritten.mentioned.extend(last.map(normalise));
        ControlFlow::<()>::Continue(())
    });
    _ = ast::visit_relations_mut(node, |name| {
        rewriter.rewritten.relations.extend(relation_name(name).ok());
        ControlFlow::<()>::Continue(())
    });
    match node.visit(&mut rewriter) {
        ControlFlow::Continue(()) => Ok(rewriter.rewritten),
        ControlFlow::Break(error) => Err(error),
    }
}

fn number(digits: &str) -> Result<Slot> {
    if let Ok(integer) = digits.parse::<i64>() {
        return Ok(Slot::Constant(
            integer.into(),
            if i32::try_from(integer).is_ok() { Type::Int4 } else { Type::Int8 },
        ));
    }
    let value = numeric::parse(digits)?;
    Ok(match numeric::type_for(&value) {
        Some(data_type) => Slot::Constant(value.into(), data_type),
        None => Slot::Constant(Value::parse(digits, &Type::Float8, &Default::default())?.into_owned(), Type::Float8),
    })
}

struct Rewriter<'a> {
    context: &'a PlanContext,
    rewritten: Rewritten,
    scopes: Scopes,
}

fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        flow(self.scopes.enter_query(query))
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        self.scopes.leave_query(query);
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        flow(self.scopes.enter_select(select, self.context, &self.rewritten))
    }

    fn post_visit_select(&mut self, _: &mut ast::Select) -> ControlFlow<Error> {
        self.scopes.leave_select();
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut ast::TableFactor) -> ControlFlow<Error> {
        if let ast::TableFactor::Table { name, alias: alias @ None, .. } = factor
            && let [_, _, ast::ObjectNamePart::Identifier(own)] = name.0.as_slice()
        {
            // A name with a window in it is still known by its last part.
            *alias = Some(ast::TableAlias { explicit: true, name: own.clone(), columns: Vec::new(), at: None });
        }
        flow(super::series::name_columns(factor))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        flow(self.before_operands(expr))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        let taken = std::mem::replace(expr, Expr::value(ast::Value::Null));
        flow(self.after_operands(taken).map(|rewritten| *expr = rewritten))
    }
}

impl Rewriter<'_> {
    fn before_operands(&mut self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::UnaryOp { op: UnaryOperator::Minus, expr: operand } => {
                if let Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) = &**operand {
                    *expr = Expr::value(ast::Value::Number(format!("-{digits}"), false));
                }
            }
            // STAR's operators were parsed with the precedence of `||`, but bind less tightly.
            Expr::BinaryOp {
                op: BinaryOperator::StringConcat | BinaryOperator::Arrow | BinaryOperator::LongArrow,
                ..
            } => lift_star_operator(expr),
            Expr::Interval(interval) => {
                let Expr::Value(value) = &*interval.value else {
                    return Err(Error::unsupported("INTERVAL with anything but a string"));
                };
                let text = value.value.clone().into_string().unwrap_or_else(|| value.to_string());
                let text = match (&interval.leading_field, &interval.last_field) {
                    (None, None) => text,
                    (Some(unit), None) if text.trim().parse::<i64>().is_ok() => format!("{text} {unit}"),
                    _ => return Err(Error::unsupported("an INTERVAL restricted to some fields")),
                };
                *expr = cast_to(string(text), &Type::Interval);
            }
            Expr::Function(function) => {
                if let Some(ast::WindowType::WindowSpec(window)) = &mut function.over {
                    keep_frame(window);
                }
                if let Some(form) = Form::named(&function_name(&function.name)) {
                    self.scopes.top_k(function, form, self.context, &mut self.rewritten)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn after_operands(&mut self, expr: Expr) -> Result<Expr> {
        let custom =
            |left, name: &str, right| Expr::BinaryOp { left, op: BinaryOperator::Custom(name.to_owned()), right };
        Ok(match expr {
            Expr::Value(value) => self.literal(value)?,
            Expr::Identifier(name)
                if name.quote_style.is_none()
                    && matches!(normalise(&name).as_str(), "current_schema" | "current_role") =>
            {
                call(&normalise(&name), Vec::new())
            }
            Expr::TypedString(typed) => {
                let value = self.literal(typed.value)?;
                self.cast(value, &typed.data_type)?
            }
            Expr::Cast { kind: ast::CastKind::Cast | ast::CastKind::DoubleColon, expr, data_type, .. } => {
                self.cast(*expr, &data_type)?
            }
            Expr::Cast { .. } | Expr::Convert { .. } => {
                bail!(SyntaxError, "syntax error: only CAST and :: convert a value")
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => call("-", vec![*expr]),
            Expr::UnaryOp { op: UnaryOperator::BitwiseNot, expr } => call("~", vec![*expr]),
            Expr::UnaryOp { op: UnaryOperator::PGAbs, expr } => call("abs", vec![*expr]),
            Expr::UnaryOp { op: UnaryOperator::PGSquareRoot, expr } => call("sqrt", vec![*expr]),
            Expr::BinaryOp { left, op: BinaryOperator::PGCustomBinaryOperator(name), right } => {
                custom(left, name.last().map_or("", String::as_str), right)
            }
            Expr::BinaryOp { left, op: BinaryOperator::Custom(name), right } => match &*right {
                Expr::Identifier(word)
                    if word.quote_style.is_some()
                        && ["CONTAINS", "AFTER", "BEFORE"].iter().any(|word| name.ends_with(word)) =>
                {
                    custom(left, &(name + MAYBE_STRING), right)
                }
                _ => custom(left, &name, right),
            },
            Expr::AnyOp { left, compare_op, right, .. } if !matches!(*right, Expr::Subquery(_)) => {
                call(&format!("{compare_op} ANY"), vec![*left, *right])
            }
            Expr::AllOp { left, compare_op, right } if !matches!(*right, Expr::Subquery(_)) => {
                call(&format!("{compare_op} ALL"), vec![*left, *right])
            }
            Expr::SimilarTo { .. } => return Err(Error::unsupported("SIMILAR TO")),
            Expr::AtTimeZone { timestamp, time_zone } => call("timezone", vec![*time_zone, *timestamp]),
            Expr::Extract { field, expr, .. } => {
                let field = field.to_string().trim_matches('\'').to_ascii_lowercase();
                let has_places = field == "epoch" || unit_name(&field) == Some("second");
                call(if has_places { "extract seconds" } else { "extract" }, vec![string(field), *expr])
            }
            Expr::Substring { expr, substring_from, substring_for, .. } => {
                let from =
                    substring_from.map_or_else(|| self.rewritten.placeholder("1", || number("1")), |from| Ok(*from))?;
                call("substring", [*expr, from].into_iter().chain(substring_for.map(|length| *length)).collect())
            }
            Expr::Array(array) => call("array", array.elem),
            Expr::CompoundFieldAccess { root, access_chain } => self.subscripts(*root, access_chain)?,
            Expr::Collate { expr, collation } => match function_name(&collation).as_str() {
                "C" | "POSIX" | "default" | "ucs_basic" => *expr,
                other => {
                    return Err(
                        Error::unsupported(format_args!("collation \"{other}\"")).hint("Text sorts in byte order.")
                    );
                }
            },
            Expr::Function(function) => self.function(function)?,
            other => other,
        })
    }

    fn literal(&mut self, literal: ast::ValueWithSpan) -> Result<Expr> {
        match literal.value {
            ast::Value::Number(digits, false) => self.rewritten.placeholder(&digits, || number(&digits)),
            ast::Value::Number(digits, true) => Ok(Expr::value(ast::Value::Number(digits, false))),
            ast::Value::Placeholder(name) => {
                self.rewritten.placeholder(&name, || Ok(Slot::Parameter(self.context.parameters.index(&name)?)))
            }
            ast::Value::DollarQuotedString(quoted) => Ok(string(quoted.value)),
            ast::Value::EscapedStringLiteral(text)
            | ast::Value::UnicodeStringLiteral(text)
            | ast::Value::NationalStringLiteral(text) => {
                Value::utf8(text.as_bytes())?;
                Ok(string(text))
            }
            ast::Value::HexStringLiteral(_) | ast::Value::SingleQuotedByteStringLiteral(_) => {
                Err(Error::unsupported("a bit string"))
            }
            other => Ok(Expr::value(other)),
        }
    }

    fn cast(&mut self, expr: Expr, to: &ast::DataType) -> Result<Expr> {
        if let Some(name) = crate::catalog::reference_type(to) {
            return Ok(call(name, vec![expr]));
        }
        let target = resolve_type(to)?;
        // A `regclass` or the like is an oid that turns into a name.
        let inner =
            std::iter::successors(Some(&expr), |expr| if let Expr::Nested(inner) = expr { Some(inner) } else { None })
                .last();
        if let Some(Expr::Function(function)) = inner.filter(|_| target.is_text())
            && let name @ ("regclass" | "regtype" | "regnamespace" | "to_regclass" | "to_regtype") =
                function_name(&function.name).as_str()
        {
            return Ok(call(&format!("{} name", name.trim_start_matches("to_")), vec![expr]));
        }
        Ok(self.rewritten.cast(expr, target))
    }

    fn subscripts(&mut self, mut expr: Expr, chain: Vec<AccessExpr>) -> Result<Expr> {
        for access in chain {
            let mut bound = |given: Option<Expr>, default: &str| {
                given.map_or_else(|| self.rewritten.placeholder(default, || number(default)), Ok)
            };
            expr = match (expr, access) {
                (Expr::Identifier(table), AccessExpr::Dot(Expr::Identifier(column))) => {
                    self.rewritten.mentioned.insert(normalise(&column));
                    Expr::CompoundIdentifier(vec![table, column])
                }
                (array, AccessExpr::Subscript(ast::Subscript::Index { index })) => call("[]", vec![array, index]),
                (array, AccessExpr::Subscript(ast::Subscript::Slice { lower_bound, upper_bound, stride: None })) => {
                    call("[:]", vec![array, bound(lower_bound, "1")?, bound(upper_bound, "2147483647")?])
                }
                _ => return Err(Error::unsupported("a field of a composite value")),
            };
        }
        Ok(expr)
    }

    fn function(&mut self, mut function: ast::Function) -> Result<Expr> {
        let name = function_name(&function.name);
        if let FunctionArguments::Subquery(query) = function.args {
            return Ok(call(ARRAY_OF, vec![Expr::Subquery(query)]));
        }
        let count = if let FunctionArguments::List(list) = &function.args { list.args.len() } else { 0 };
        let renamed = |name: &str| Expr::Function(ast::Function { name: quoted(name).into(), ..function.clone() });
        let find =
            |names: &'static [(&str, &str)]| names.iter().find(|(known, _)| *known == name).map(|(_, other)| *other);
        Ok(match name.as_str() {
            "count" if count == 0 => {
                function.args = argument_list(vec![Expr::value(ast::Value::Boolean(true))]);
                Expr::Function(function)
            }
            PERCENTILE => super::percentile::call(function, &mut self.rewritten, self.context)?,
            "avg" => call("avg of", vec![renamed(AVERAGED_SUM), renamed("count")]),
            "region_of" | "nearest_of" | "topic_of" => match super::lookups::resolve(&name, &function, self.context)? {
                Some(found) => {
                    let typed = self
                        .rewritten
                        .placeholder(&format!("NULL {found}"), || Ok(Slot::Constant(Value::Null, found)))?;
                    call(
                        &name.replace('_', " "),
                        [typed].into_iter().chain(arguments(&function)?.into_iter().cloned()).collect(),
                    )
                }
                None => renamed(&name),
            },
            "every" => renamed("bool_and"),
            "stddev" => renamed("stddev_samp"),
            "percentile_cont" | "percentile_disc" | "mode" => {
                let (parameters, [key]) = (arguments(&function)?, function.within_group.as_slice()) else {
                    bail!(WrongObjectType, "{name} needs WITHIN GROUP (ORDER BY ...) with one key");
                };
                let mut sorted = ast::Function {
                    name: quoted("array_agg").into(),
                    args: argument_list(vec![key.expr.clone()]),
                    within_group: Vec::new(),
                    ..function.clone()
                };
                if let FunctionArguments::List(list) = &mut sorted.args {
                    list.clauses.push(ast::FunctionArgumentClause::OrderBy(vec![key.clone()]));
                }
                call(
                    &format!("{name} of"),
                    [Expr::Function(sorted)].into_iter().chain(parameters.into_iter().cloned()).collect(),
                )
            }
            "variance" => renamed("var_samp"),
            "string_agg" => self.rewritten.cast(renamed(&name), Type::Text),
            "ntile" => self.rewritten.cast(renamed(&name), Type::Int4),
            "istream" | "dstream" | "rstream" => {
                return Err(Error::unsupported(format_args!("{} here", function.name))
                    .hint("It goes round the select list of a query's outermost SELECT, once."));
            }
            "st_extent" => {
                let [shape] = arguments(&function)?[..] else {
                    bail!(UndefinedFunction, "st_extent takes one geometry")
                };
                let sides = [("min", "st_xmin"), ("min", "st_ymin"), ("max", "st_xmax"), ("max", "st_ymax")].map(
                    |(extreme, side)| {
                        let args = argument_list(vec![call(side, vec![shape.clone()])]);
                        Expr::Function(ast::Function { name: quoted(extreme).into(), args, ..function.clone() })
                    },
                );
                call("box of", sides.into())
            }
            _ if let Some(finish) = find(COLLECTING)
                && count == 1
                && !is_array(&function)? =>
            {
                call(finish, vec![renamed("array_agg")])
            }
            _ if let Some(as_array) = find(SET_RETURNING) => call("unnest", vec![renamed(as_array)]),
            _ => {
                function.name = quoted(&name).into();
                Expr::Function(function)
            }
        })
    }
}

/// Whether a call's one argument is written as an array, which makes it a plain function.
fn is_array(function: &ast::Function) -> Result<bool> {
    let makes_array =
        |inner: &ast::Function| matches!(function_name(&inner.name).as_str(), "array" | "array_agg" | ARRAY_OF);
    let spatial = function_name(&function.name).starts_with("st_");
    Ok(spatial && matches!(arguments(function)?[..], [Expr::Function(inner)] if makes_array(inner)))
}

/// Turns `(a CONTAINS b) || c` into `a CONTAINS (b || c)`.
fn lift_star_operator(expr: &mut Expr) {
    let Expr::BinaryOp { left, op, right } = expr else { return };
    if matches!(
        **left,
        Expr::BinaryOp { op: BinaryOperator::StringConcat | BinaryOperator::Arrow | BinaryOperator::LongArrow, .. }
    ) {
        lift_star_operator(left);
    }
    if let Expr::BinaryOp { left: first, op: BinaryOperator::Custom(name), right: second } = &**left
        && name.starts_with(char::is_alphabetic)
    {
        let operand = Expr::BinaryOp { left: second.clone(), op: op.clone(), right: right.clone() };
        *expr =
            Expr::BinaryOp { left: first.clone(), op: BinaryOperator::Custom(name.clone()), right: Box::new(operand) };
    }
}
