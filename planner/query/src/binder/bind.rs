//! Settles every type in a plan by PostgreSQL's rules: chooses overloads, gives literal strings and
//! parameters the type that their place asks for, and inserts the implicit casts.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, DataFusionError, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, InList, ScalarFunction, WindowFunction};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    AggregateUDF, Between, Case, Distinct, DistinctOn, Expr, ExprSchemable, GroupingSet, Like, LogicalPlan,
    LogicalPlanBuilder, Operator, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, binary_expr, lit,
};
use stardb_functions::aggregate::{self, Additive, Conversion};
use stardb_functions::borrowed::RETURNING_AN_ARGUMENT;
use stardb_functions::function::{Argument, Call, unify};
use stardb_functions::scalar::math::SQUARABLE;
use stardb_functions::scalar::time::INSTANT_OF;
use stardb_storage::{Type, interrupt};
use stardb_types::value::{Coercion, Value, common_type, type_of};
use stardb_types::{Code, Result, bail};

use super::equality::type_with_spellings;
use super::provider::Unbound;
use super::rewrite::{ARRAY_OF, Rewritten, Slot};
use super::{apply, constants, set_operation};
use crate::PlanContext;
use crate::execution::{bounded, opaque, short_circuit};

const YEAR: i64 = 366 * stardb_types::value::datetime::DAY;

pub(super) fn comparison(name: &str) -> Option<Operator> {
    Some(match name {
        "=" => Operator::Eq,
        "<>" => Operator::NotEq,
        "<" | "BEFORE" => Operator::Lt,
        "<=" => Operator::LtEq,
        ">" | "AFTER" => Operator::Gt,
        ">=" => Operator::GtEq,
        "IS DISTINCT FROM" => Operator::IsDistinctFrom,
        "IS NOT DISTINCT FROM" => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

/// Refuses a conversion that is not allowed in this place.
pub(super) fn check_coercion(from: &Type, to: &Type, coercion: Coercion) -> Result<()> {
    match Coercion::between(from, to) {
        Some(needed) if needed <= coercion => Ok(()),
        _ if coercion == Coercion::Explicit => bail!(CannotCoerce, "cannot cast type {} to {}", from.base(), to.base()),
        _ => bail!(DatatypeMismatch, "an expression of type {} cannot be used as {}", from.base(), to.base()),
    }
}

pub(super) struct Binder<'a> {
    pub context: &'a Arc<PlanContext>,
    pub rewritten: &'a Rewritten,
}

impl Binder<'_> {
    pub fn plan(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(plan.transform_up_with_subqueries(|node| Ok(Transformed::yes(self.node(node)?)))?.data)
    }

    fn node(&self, node: LogicalPlan) -> Result<LogicalPlan> {
        let schema = merge_schema(&node.inputs());
        let scope = Scope { binder: self, schema: &schema };
        let names = NamePreserver::new(&node);
        let wanted = match &node {
            LogicalPlan::Filter(_) => Some((Type::Bool, Coercion::Implicit)),
            LogicalPlan::Limit(_) => Some((Type::Int8, Coercion::Assignment)),
            _ => None,
        };
        let is_sort = matches!(node, LogicalPlan::Sort(_));
        let is_values = matches!(node, LogicalPlan::Values(_));
        let bind = |expr: Expr| -> Result<Expr> {
            let name = names.save(&expr);
            let bound = scope.bind(expr)?;
            constants::check(&bound, self.context)?;
            Ok(match &wanted {
                Some((data_type, coercion)) => scope.coerce(bound, data_type, *coercion)?,
                None if is_sort => scope.comparable(bound)?,
                None if is_values || matches!(bound, Expr::GroupingSet(_)) => bound,
                None => name.restore(bound),
            })
        };
        let node = node.map_expressions(|expr| Ok(Transformed::yes(bind(expr)?)))?.data;
        let node = match node {
            LogicalPlan::Distinct(Distinct::On(on)) => scope.distinct_on(on)?,
            LogicalPlan::TableScan(scan) => super::series::tell_apart(scan)?,
            LogicalPlan::Values(values) => scope.values(values.values)?,
            LogicalPlan::Union(union) => set_operation::union(&union, self)?,
            LogicalPlan::Join(join) if set_operation::is_one(&join) => set_operation::intersect_or_except(&join, self)?,
            LogicalPlan::Join(join) => {
                super::series::unnest_lateral(LogicalPlan::Join(self.join_equals(join)?).recompute_schema()?)?
            }
            other => other.recompute_schema()?,
        };
        apply::guard_nulls(self.group_equals(node)?, self.context)
    }

    pub fn expression(&self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        Scope { binder: self, schema }.bind(expr)
    }

    pub fn coerce(&self, expr: Expr, schema: &DFSchema, to: &Type, coercion: Coercion) -> Result<Expr> {
        Scope { binder: self, schema }.coerce(expr, to, coercion)
    }

    pub fn resolved(&self, name: &str, operands: Vec<Expr>, schema: &DFSchema) -> Result<Expr> {
        Scope { binder: self, schema }.resolved(name, operands)
    }

    pub fn argument(&self, expr: &Expr, schema: &DFSchema) -> Result<Argument> {
        Scope { binder: self, schema }.argument(expr)
    }
}

pub(super) fn is_unknown(expr: &Expr) -> bool {
    matches!(expr, Expr::Literal(ScalarValue::Utf8(_) | ScalarValue::Null, _) | Expr::Placeholder(_))
}

/// Binds expressions over one schema.
struct Scope<'a> {
    binder: &'a Binder<'a>,
    schema: &'a DFSchema,
}

impl Scope<'_> {
    fn bind(&self, expr: Expr) -> Result<Expr> {
        // The plan's other nodes know a key of a grouping set by its name.
        let named = |keys: Vec<Expr>| -> Result<Vec<Expr>> {
            keys.into_iter()
                .map(|key| Ok(NamePreserver::new_for_projection().save(&key).restore(self.bind(key)?)))
                .collect()
        };
        Ok(match expr {
            Expr::GroupingSet(GroupingSet::Rollup(keys)) => Expr::GroupingSet(GroupingSet::Rollup(named(keys)?)),
            Expr::GroupingSet(GroupingSet::Cube(keys)) => Expr::GroupingSet(GroupingSet::Cube(named(keys)?)),
            Expr::GroupingSet(GroupingSet::GroupingSets(sets)) => {
                Expr::GroupingSet(GroupingSet::GroupingSets(sets.into_iter().map(named).collect::<Result<_>>()?))
            }
            Expr::AggregateFunction(mut call) if call.func.name() == "grouping" => {
                call.params.args = named(call.params.args)?;
                Expr::AggregateFunction(call)
            }
            other => other.transform_up(|expr| Ok::<_, DataFusionError>(Transformed::yes(self.bind_root(expr)?)))?.data,
        })
    }

    /// Binds an expression whose operands are bound.
    fn bind_root(&self, expr: Expr) -> Result<Expr> {
        interrupt::tick();
        let context = self.binder.context;
        Ok(match expr {
            Expr::Placeholder(placeholder) => {
                match self.binder.rewritten.slot(&placeholder.id).map(|slot| Rewritten::read(slot, context)) {
                    Some((value, Some(data_type))) => opaque::constant(value.to_scalar(&data_type)?),
                    _ => Expr::Placeholder(placeholder),
                }
            }
            Expr::ScalarFunction(function) => match function.func.inner().downcast_ref::<Unbound>() {
                Some(unbound) => self.call(unbound, function.args)?,
                None => self.borrowed(function)?,
            },
            // The planner casts the rows of VALUES to types of its own choice.
            Expr::Cast(cast) => *cast.expr,
            Expr::Between(Between { expr, negated, low, high }) => {
                let within = self.compare(">=", *expr.clone(), *low)?.and(self.compare("<=", *expr, *high)?);
                if negated { !within } else { within }
            }
            Expr::InList(InList { expr, list, negated }) => {
                let mut operands = self.for_comparing("=", [*expr].into_iter().chain(list).collect())?;
                operands.remove(0).in_list(operands, negated)
            }
            Expr::Case(case) => self.case(case)?,
            Expr::Not(operand) => !self.coerce(*operand, &Type::Bool, Coercion::Implicit)?,
            Expr::Like(like) => self.stoppable(Expr::Like(Like {
                expr: self.text(*like.expr)?,
                pattern: self.text(*like.pattern)?,
                ..like
            }))?,
            Expr::BinaryExpr(binary) if matches!(binary.op, Operator::And | Operator::Or) => {
                let [left, right] =
                    [binary.left, binary.right].map(|operand| self.coerce(*operand, &Type::Bool, Coercion::Implicit));
                binary_expr(left?, binary.op, right?)
            }
            Expr::BinaryExpr(binary) => {
                self.stoppable(binary_expr(*self.text(*binary.left)?, binary.op, *self.text(*binary.right)?))?
            }
            Expr::AggregateFunction(AggregateFunction { func, mut params }) => {
                let func = self.aggregate(func, &mut params.args)?;
                for operand in params.args.iter_mut().filter(|_| params.distinct) {
                    let canonical = self.binder.canonical(operand.clone(), self.schema)?;
                    params
                        .order_by
                        .iter_mut()
                        .filter(|key| key.expr == *operand)
                        .for_each(|key| key.expr = canonical.clone());
                    *operand = canonical;
                }
                for key in params.order_by.iter_mut().filter(|_| !params.distinct) {
                    key.expr = self.comparable(std::mem::take(&mut key.expr))?;
                }
                short_circuit::guard_arguments(&mut params.args, params.filter.as_deref())?;
                Expr::AggregateFunction(AggregateFunction { func, params })
            }
            Expr::WindowFunction(window) => self.window(*window)?,
            other => other,
        })
    }

    fn stoppable(&self, expr: Expr) -> Result<Expr> {
        bounded::stoppable(expr, self.schema, &self.binder.context.runtime)
    }

    fn argument(&self, expr: &Expr) -> Result<Argument> {
        Ok(Argument {
            data_type: (!is_unknown(expr)).then(|| type_of(&expr.get_type(self.schema)?)).transpose()?,
            integer: if let Expr::Literal(ScalarValue::Int32(value), _) = expr { value.map(i64::from) } else { None },
        })
    }

    fn arguments(&self, exprs: &[Expr]) -> Result<Vec<Argument>> {
        exprs.iter().map(|expr| self.argument(expr)).collect()
    }

    fn coerce(&self, expr: Expr, to: &Type, coercion: Coercion) -> Result<Expr> {
        let context = self.binder.context;
        if let Expr::Placeholder(placeholder) = &expr {
            if let Some(Slot::Parameter(index)) = self.binder.rewritten.slot(&placeholder.id) {
                context.parameters.infer(*index, to);
            }
            return Ok(lit(Value::Null.to_scalar(to)?));
        }
        let given = expr.get_type(self.schema)?;
        let from = type_of(&given)?;
        if !is_unknown(&expr) && !given.is_null() {
            check_coercion(&from, to, coercion)?;
        }
        let call = Call::cast(from, to.clone(), coercion);
        Ok(match &expr {
            // A literal that has been given the type text must not look like one without a type.
            Expr::Literal(..) if to.is_text() && coercion == Coercion::Explicit => call.on(vec![expr], &context.eval),
            _ if given == to.arrow() && (*to == to.base() || matches!(to, Type::Numeric(_))) => expr,
            Expr::Literal(scalar, _) => {
                let given = [Value::of_scalar(scalar)?];
                let value = call.evaluate(&given, &context.eval)?;
                if context.is_continuous
                    && to.is_instant()
                    && call.evaluate(&given, &context.detached(context.eval.statement_time + YEAR).eval)? != value
                {
                    context.dependencies.note_clock();
                }
                opaque::constant(value.to_scalar(to)?)
            }
            _ => call.on(vec![expr], &context.eval),
        })
    }

    fn text(&self, expr: Expr) -> Result<Box<Expr>> {
        match self.argument(&expr)?.data_type {
            Some(other) if Coercion::between(&other, &Type::Text) != Some(Coercion::Implicit) => {
                bail!(UndefinedFunction, "operator does not exist: a pattern match on {}", other.base())
            }
            _ => self.coerce(expr, &Type::Text, Coercion::Implicit).map(Box::new),
        }
    }

    fn call(&self, unbound: &Unbound, mut operands: Vec<Expr>) -> Result<Expr> {
        let name = unbound.name.as_str();
        let context = self.binder.context;
        if let Some(target) = &unbound.cast {
            let is_empty_array = |expr: &Expr| {
                Call::of(expr).is_some_and(|(call, elements)| call.name() == "array" && elements.is_empty())
            };
            let operand = operands.pop().map(|operand| if is_empty_array(&operand) { lit("{}") } else { operand });
            return self.coerce(operand.unwrap_or_default(), target, Coercion::Explicit);
        }
        match operands.as_slice() {
            [Expr::ScalarSubquery(subquery)] if name == ARRAY_OF => {
                return apply::array(subquery, self.schema, context);
            }
            [left, right] if comparison(name).is_some() => return self.compare(name, left.clone(), right.clone()),
            [_, ..] if RETURNING_AN_ARGUMENT.contains(&name) => {
                let operands = self.unified(operands, &name.to_uppercase())?;
                if name != "coalesce" && type_with_spellings(&operands[0], self.schema).is_some() {
                    return self.resolved(&format!("{name} of"), operands);
                }
                // COALESCE repeats its operands, so one within another would be repeated twice over.
                let operands = operands.into_iter().flat_map(|operand| match operand {
                    Expr::ScalarFunction(inner) if name == "coalesce" && inner.name() == name => inner.args,
                    other => vec![other],
                });
                return Ok(context.runtime.serial.scalar_functions()[name].call(operands.collect()));
            }
            _ => {}
        }
        self.resolved(name, operands)
    }

    fn resolved(&self, name: &str, operands: Vec<Expr>) -> Result<Expr> {
        let call = crate::catalog::function_registry().resolve(name, &self.arguments(&operands)?)?;
        let operands = operands
            .into_iter()
            .zip(&call.types)
            .map(|(operand, wanted)| self.coerce(operand, wanted, Coercion::Implicit));
        let operands = operands.collect::<Result<_>>()?;
        Ok(call.on(operands, &self.binder.context.eval))
    }

    /// One of DataFusion's string functions, which would take any type as text.
    fn borrowed(&self, function: ScalarFunction) -> Result<Expr> {
        let name = function.name().to_owned();
        let operands = function.args.into_iter().enumerate().map(|(position, operand)| {
            let is_number = matches!(
                (name.as_str(), position),
                ("chr" | "to_hex", 0) | ("left" | "right", 1) | ("split_part" | "regexp_count", 2) | ("overlay", 2 | 3)
            );
            let wanted = if is_number { Type::Int8 } else { Type::Text };
            self.coerce(operand, &wanted, Coercion::Implicit).map_err(|error| match error.code {
                Code::DatatypeMismatch => Code::UndefinedFunction
                    .error(format_args!("function {name} does not exist for these types"))
                    .detail(error),
                _ => error,
            })
        });
        let call = self.stoppable(function.func.call(operands.collect::<Result<_>>()?))?;
        let result = if name == "regexp_count" { Type::Int4 } else { type_of(&call.get_type(self.schema)?)? };
        self.coerce(call, &result, Coercion::Assignment)
    }

    fn unified(&self, operands: Vec<Expr>, construct: &str) -> Result<Vec<Expr>> {
        let arguments = self.arguments(&operands)?;
        let common = unify(arguments.iter().map(|argument| argument.data_type.as_ref()), construct)?;
        operands.into_iter().map(|operand| self.coerce(operand, &common, Coercion::Implicit)).collect()
    }

    fn compare(&self, name: &str, left: Expr, mut right: Expr) -> Result<Expr> {
        if matches!(name, "AFTER" | "BEFORE") {
            let is_text = !matches!(right, Expr::Placeholder(_))
                && self.argument(&right)?.data_type.is_none_or(|given| given.is_text());
            right = if is_text {
                self.resolved(INSTANT_OF, vec![right])?
            } else {
                self.coerce(right, &Type::Timestamptz, Coercion::Implicit)?
            };
        }
        match (self.for_comparing(name, vec![left, right])?.try_into(), comparison(name)) {
            (Ok::<[Expr; 2], _>([left, right]), Some(operator)) => Ok(binary_expr(left, operator, right)),
            _ => Err(stardb_types::Error::internal("a comparison has two operands")),
        }
    }

    /// Converts operands to one type, in a form that Arrow compares as PostgreSQL does.
    fn for_comparing(&self, name: &str, operands: Vec<Expr>) -> Result<Vec<Expr>> {
        let mut known = self.arguments(&operands)?.into_iter().filter_map(|argument| argument.data_type);
        let first = known.next().unwrap_or(Type::Text);
        let mut common = known.try_fold(first, |common, next| match common_type(&common, &next) {
            Some(Type::Float4) if common != next => Ok(Type::Float8),
            Some(wider) if wider != Type::Json => Ok(wider),
            _ => Err(Code::UndefinedFunction
                .error(format_args!("operator does not exist: {} {name} {}", common.base(), next.base()))
                .hint("You might need to add explicit type casts.")),
        })?;
        if matches!(common, Type::Numeric(_)) && operands.iter().any(is_unknown) {
            common = Type::NUMERIC;
        }
        operands
            .into_iter()
            .map(|operand| self.comparable(self.coerce(operand, &common, Coercion::Implicit)?))
            .collect()
    }

    fn comparable(&self, expr: Expr) -> Result<Expr> {
        match self.argument(&expr)?.data_type {
            Some(Type::Interval) => self.resolved("span of", vec![expr]),
            _ => self.binder.canonical(expr, self.schema),
        }
    }

    fn case(&self, case: Case) -> Result<Expr> {
        let (conditions, mut results): (Vec<_>, Vec<_>) =
            case.when_then_expr.into_iter().map(|(when, then)| (*when, *then)).unzip();
        let conditions = conditions.into_iter().map(|condition| match &case.expr {
            Some(operand) => self.compare("=", *operand.clone(), condition),
            None => self.coerce(condition, &Type::Bool, Coercion::Implicit),
        });
        results.push(case.else_expr.map_or(lit(ScalarValue::Null), |otherwise| *otherwise));
        let mut results = self.unified(results, "CASE")?.into_iter().map(Box::new);
        let branches = conditions.zip(results.by_ref()).map(|(condition, result)| Ok((Box::new(condition?), result)));
        let branches = branches.collect::<Result<_>>()?;
        Ok(Expr::Case(Case::new(None, branches, results.next())))
    }

    /// The aggregate for its operand's type.
    fn aggregate(&self, function: Arc<AggregateUDF>, operands: &mut [Expr]) -> Result<Arc<AggregateUDF>> {
        if ["corr", "covar_", "regr_"].iter().any(|family| function.name().starts_with(family)) {
            for operand in operands.iter_mut() {
                *operand = self.resolved(SQUARABLE, vec![std::mem::take(operand)])?;
            }
        }
        let ([operand], Some(aggregate)) = (operands, aggregate::of(&function)) else { return Ok(function) };
        let given = self.argument(operand)?.data_type;
        let written = std::mem::take(operand);
        *operand = match aggregate.conversion(given.as_ref())? {
            Conversion::None => written,
            Conversion::Cast(input, coercion) => self.coerce(written, &input, coercion)?,
            Conversion::Comparable => self.comparable(written)?,
            Conversion::Squarable => self.resolved(SQUARABLE, vec![written])?,
        };
        Ok(given.and_then(|given| aggregate.vectorized(&given)).unwrap_or(function))
    }

    fn window(&self, mut window: WindowFunction) -> Result<Expr> {
        for key in &mut window.params.partition_by {
            *key = self.binder.canonical(std::mem::take(key), self.schema)?;
        }
        let frame = &window.params.window_frame;
        let has_offset = frame.units == WindowFrameUnits::Range
            && [&frame.start_bound, &frame.end_bound]
                .iter()
                .any(|bound| !bound.is_unbounded() && **bound != WindowFrameBound::CurrentRow);
        for key in &mut window.params.order_by {
            if has_offset && type_with_spellings(&key.expr, self.schema).is_some() {
                return Err(stardb_types::Error::unsupported("a RANGE frame with an offset over intervals or jsonb"));
            }
            key.expr = self.comparable(std::mem::take(&mut key.expr))?;
        }
        let varies =
            |operand: &Expr| operand.get_type(self.schema).is_ok_and(|given| stardb_types::width::is_variable(&given));
        let has_varying_operand = window.params.args.iter().any(varies);
        match &mut window.fun {
            WindowFunctionDefinition::AggregateUDF(function) => {
                *function = self.aggregate(function.clone(), &mut window.params.args)?;
                short_circuit::guard_arguments(&mut window.params.args, window.params.filter.as_deref())?;
                let is_exact = |operand: &Expr| {
                    operand.get_type(self.schema).is_ok_and(|given| given.is_integer() || given.is_decimal())
                };
                let additive = aggregate::of(function).and_then(|aggregate| aggregate.additive());
                let is_count = additive == Some(Additive::Count);
                let retracts_exactly =
                    is_count || additive == Some(Additive::Sum) && window.params.args.iter().all(is_exact);
                let slides = !window.params.window_frame.start_bound.is_unbounded();
                if slides && !retracts_exactly || has_varying_operand && !is_count || function.name() == "array_agg" {
                    *function = aggregate::windowed(function.clone(), slides);
                    bounded::evaluate_row_by_row(&mut window.params);
                }
            }
            WindowFunctionDefinition::WindowUDF(function) => {
                if let ("lag" | "lead", [value, _, default]) = (function.name(), window.params.args.as_mut_slice()) {
                    [*value, *default] =
                        self.unified(vec![value.clone(), default.clone()], "lag")?.try_into().unwrap_or_default();
                }
                if has_varying_operand {
                    *function = bounded::checked(function.clone());
                }
            }
        }
        Ok(Expr::WindowFunction(Box::new(window)))
    }

    /// DataFusion fails on a key that ORDER BY repeats, which says nothing anyway.
    fn distinct_on(&self, on: DistinctOn) -> Result<LogicalPlan> {
        let mut seen = HashSet::new();
        let mut order = Vec::new();
        for key in on.sort_expr.into_iter().flatten().filter(|key| seen.insert(key.expr.clone().unalias())) {
            order.push(key.with_expr(self.binder.canonical(key.expr.clone(), self.schema)?));
        }
        let order = Some(order).filter(|order| !order.is_empty());
        let keys = on.on_expr.into_iter().map(|key| self.binder.canonical(key, self.schema)).collect::<Result<_>>()?;
        Ok(LogicalPlan::Distinct(Distinct::On(DistinctOn::try_new(keys, on.select_expr, order, on.input)?)))
    }

    fn values(&self, mut rows: Vec<Vec<Expr>>) -> Result<LogicalPlan> {
        for position in 0..rows.first().map_or(0, Vec::len) {
            let cells =
                self.unified(rows.iter_mut().map(|row| std::mem::take(&mut row[position])).collect(), "VALUES")?;
            rows.iter_mut().zip(cells).for_each(|(row, cell)| row[position] = cell);
        }
        Ok(LogicalPlanBuilder::values(rows)?.build()?)
    }
}
