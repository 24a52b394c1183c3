//! Window functions: their windows and frames, and the nodes that compute them.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::expr::{WindowFunction, WindowFunctionParams};
use datafusion::logical_expr::{
    self as logical, AggregateUDF, Cast, Expr, LogicalPlan, SortExpr, WindowFrame, WindowFrameBound, WindowFrameUnits,
    WindowFunctionDefinition, lit, when,
};
use stardb_functions::aggregate::{self, Additive};
use stardb_functions::scalar::gis::clusters::Clustering;
use stardb_storage::Type;
use stardb_syntax::{ast, normalise};
use stardb_types::value::{Coercion, Value, Zone};
use stardb_types::{Code, Error, Result, bail, width};

use super::aggregate::{in_type, takes_order};
use super::call::{Written, no_such_function};
use super::scope::{Clause, Computed, has};
use super::typed::{Typed, null_of};
use super::{Binder, refuse};
use crate::execution::{bounded, nodes};

pub(super) const FUNCTIONS: &[&str] = &[
    "cume_dist",
    "dense_rank",
    "first_value",
    "lag",
    "last_value",
    "lead",
    "nth_value",
    "ntile",
    "percent_rank",
    "rank",
    "row_number",
    "st_clusterdbscan",
    "st_clusterkmeans",
];
/// No partition has as many rows as this, and DataFusion can add it to a position.
const FAR: i64 = 1 << 60;

#[derive(Clone)]
pub(super) struct Window {
    partition: Vec<Expr>,
    order: Vec<SortExpr>,
    frame: WindowFrame,
}

fn whole_partition() -> WindowFrame {
    WindowFrame::new(None)
}

fn map_offset(
    bound: &ast::WindowFrameBound,
    mut offset: impl FnMut(&ast::Expr) -> Result<ScalarValue>,
) -> Result<WindowFrameBound> {
    let mut value =
        |written: &Option<Box<ast::Expr>>| written.as_deref().map_or(Ok(ScalarValue::UInt64(None)), &mut offset);
    Ok(match bound {
        ast::WindowFrameBound::CurrentRow => WindowFrameBound::CurrentRow,
        ast::WindowFrameBound::Preceding(written) => WindowFrameBound::Preceding(value(written)?),
        ast::WindowFrameBound::Following(written) => WindowFrameBound::Following(value(written)?),
    })
}

fn check_bounds(start: &ast::WindowFrameBound, end: &ast::WindowFrameBound) -> Result<()> {
    use ast::WindowFrameBound::{CurrentRow, Following, Preceding};
    match (start, end) {
        (Following(None), _) => bail!(WindowingError, "frame start cannot be UNBOUNDED FOLLOWING"),
        (_, Preceding(None)) => bail!(WindowingError, "frame end cannot be UNBOUNDED PRECEDING"),
        (CurrentRow, Preceding(_)) => {
            bail!(WindowingError, "frame starting from current row cannot have preceding rows")
        }
        (Following(_), Preceding(_) | CurrentRow) => {
            bail!(WindowingError, "frame starting from following row cannot have preceding rows")
        }
        _ => Ok(()),
    }
}

/// DataFusion refuses a frame that ends before it starts. One that is beyond every value has the same rows.
fn in_order(start: WindowFrameBound, end: WindowFrameBound) -> Result<(WindowFrameBound, WindowFrameBound)> {
    use WindowFrameBound::{Following, Preceding};
    let far = match (&start, &end) {
        (Preceding(near), Preceding(far)) | (Following(far), Following(near)) if !near.is_null() && near < far => far,
        _ => return Ok((start, end)),
    };
    let beyond = Following(match far {
        ScalarValue::UInt64(_) => ScalarValue::UInt64(Some(FAR as u64)),
        ScalarValue::Int64(_) => FAR.into(),
        ScalarValue::Decimal128(_, precision, 0) => ScalarValue::Decimal128(Some(1 << 80), *precision, 0),
        _ => return Err(Error::unsupported("a RANGE frame of this type that ends before it starts")),
    });
    Ok((beyond.clone(), beyond))
}

/// A key of 64 bits and its offsets, in a type that holds their sums.
fn widened(key: Expr, offsets: impl Iterator<Item = i128>) -> (Expr, Vec<ScalarValue>) {
    let offsets = offsets.map(|offset| ScalarValue::Decimal128(Some(offset), 38, 0));
    (Expr::Cast(Cast::new(Box::new(key), DataType::Decimal128(38, 0))), offsets.collect())
}

fn negative_offset() -> Error {
    Code::InvalidPrecedingOrFollowingSize.error("invalid preceding or following size in window function")
}

impl Binder<'_> {
    /// Takes in the WINDOW clause.
    pub(super) fn define_windows(&mut self, definitions: &[ast::NamedWindowDefinition]) -> Result<()> {
        for ast::NamedWindowDefinition(name, definition) in definitions {
            let name = normalise(name);
            let ast::NamedWindowExpr::WindowSpec(definition) = definition else { return refuse(true, &name) };
            if self.level().named_windows.iter().any(|(known, _)| *known == name) {
                bail!(WindowingError, "window \"{name}\" is already defined");
            }
            let definition = self.extended(definition)?;
            self.level().named_windows.push((name, definition));
        }
        Ok(())
    }

    fn named_window(&mut self, name: &ast::Ident) -> Result<ast::WindowSpec> {
        let name = normalise(name);
        match self.level().named_windows.iter().find(|(known, _)| *known == name) {
            Some((_, definition)) => Ok(definition.clone()),
            None => bail!(UndefinedObject, "window \"{name}\" does not exist"),
        }
    }

    /// A window with what it takes from the one that it names.
    fn extended(&mut self, window: &ast::WindowSpec) -> Result<ast::WindowSpec> {
        let ast::WindowSpec { window_name, partition_by, order_by, window_frame } = window;
        let Some(name) = window_name else { return Ok(window.clone()) };
        let mut base = self.named_window(name)?;
        if !partition_by.is_empty() {
            bail!(WindowingError, "cannot override PARTITION BY clause of window \"{name}\"");
        } else if !order_by.is_empty() && !base.order_by.is_empty() {
            bail!(WindowingError, "cannot override ORDER BY clause of window \"{name}\"");
        } else if base.window_frame.is_some() {
            bail!(WindowingError, "cannot copy window \"{name}\" because it has a frame clause");
        }
        base.order_by.extend_from_slice(order_by);
        base.window_frame.clone_from(window_frame);
        Ok(base)
    }

    pub(super) fn window(&mut self, over: &ast::WindowType) -> Result<Window> {
        match self.level().clause {
            Clause::List => {}
            Clause::Having => bail!(WindowingError, "window functions are not allowed in HAVING"),
            Clause::Function => bail!(WindowingError, "window functions are not allowed in functions in FROM"),
            Clause::Plain(clause) => bail!(WindowingError, "window functions are not allowed in {clause}"),
        }
        let ast::WindowSpec { window_name: _, partition_by, order_by, window_frame } = match over {
            ast::WindowType::NamedWindow(name) => self.named_window(name)?,
            ast::WindowType::WindowSpec(window) => self.extended(window)?,
        };
        let partition = self.exprs(&partition_by)?.into_iter().map(|key| Ok(self.equatable(key)?.expr));
        let partition = partition.collect::<Result<_>>()?;
        let mut keys = Vec::new();
        let mut order = Vec::new();
        for ast::OrderByExpr { expr, options, with_fill } in &order_by {
            refuse(with_fill.is_some(), "WITH")?;
            let key = self.expr(expr)?;
            order.push(self.sort_key(key.clone(), options)?);
            keys.push(key);
        }
        let frame = match &window_frame {
            None => WindowFrame::new((!order.is_empty()).then_some(false)),
            Some(frame) => self.frame(frame, keys, &mut order)?,
        };
        Ok(Window { partition, order, frame })
    }

    fn frame(&mut self, frame: &ast::WindowFrame, mut keys: Vec<Typed>, order: &mut [SortExpr]) -> Result<WindowFrame> {
        let ast::WindowFrame { units, start_bound, end_bound } = frame;
        let written = [start_bound, end_bound.as_ref().unwrap_or(&ast::WindowFrameBound::CurrentRow)];
        check_bounds(written[0], written[1])?;
        let mut offsets = Vec::new();
        for bound in written {
            if let ast::WindowFrameBound::Preceding(Some(offset)) | ast::WindowFrameBound::Following(Some(offset)) =
                bound
            {
                let value = self.expr(offset)?;
                if value.expr.any_column_refs() {
                    bail!(InvalidColumnReference, "argument of {units} must not contain variables");
                }
                offsets.push(value);
            }
        }
        let (units, offsets) = match units {
            ast::WindowFrameUnits::Groups if keys.is_empty() => {
                bail!(WindowingError, "GROUPS mode requires an ORDER BY clause")
            }
            ast::WindowFrameUnits::Groups => (WindowFrameUnits::Groups, self.row_offsets(offsets)?),
            ast::WindowFrameUnits::Rows => (WindowFrameUnits::Rows, self.row_offsets(offsets)?),
            ast::WindowFrameUnits::Range if offsets.is_empty() && keys.is_empty() => return Ok(whole_partition()),
            ast::WindowFrameUnits::Range if offsets.is_empty() => (WindowFrameUnits::Range, Vec::new()),
            ast::WindowFrameUnits::Range if keys.len() == 1 => {
                let (key, offsets) = self.range_offsets(keys.remove(0), offsets)?;
                order[0].expr = key;
                (WindowFrameUnits::Range, offsets)
            }
            ast::WindowFrameUnits::Range => {
                bail!(WindowingError, "RANGE with offset PRECEDING/FOLLOWING requires exactly one ORDER BY column")
            }
        };
        let mut offsets = offsets.into_iter();
        let [start, end] = written.map(|bound| map_offset(bound, |_| offsets.next().ok_or_else(negative_offset)));
        let (start, end) = in_order(start?, end?)?;
        Ok(WindowFrame::new_bounds(units, start, end))
    }

    fn offset(&self, offset: Typed, data_type: &Type) -> Result<Value<'static>> {
        match self.known_value(offset, data_type, "a frame's offset")? {
            Value::Null if self.context.parameters.is_describing() => {
                Ok(Value::parse("0", data_type, &Default::default())?.into_owned())
            }
            Value::Null => bail!(NullValueNotAllowed, "frame offset must not be null"),
            value => Ok(value),
        }
    }

    fn row_offsets(&self, offsets: Vec<Typed>) -> Result<Vec<ScalarValue>> {
        let count = |offset: Typed| match u64::try_from(self.offset(offset, &Type::Int8)?.int().min(FAR)) {
            Ok(count) => Ok(ScalarValue::UInt64(Some(count))),
            Err(_) => bail!(InvalidPrecedingOrFollowingSize, "frame offset must not be negative"),
        };
        offsets.into_iter().map(count).collect()
    }

    /// The key and the offsets of a RANGE frame, in one type that DataFusion can add without overflow.
    fn range_offsets(&self, key: Typed, offsets: Vec<Typed>) -> Result<(Expr, Vec<ScalarValue>)> {
        let key_type = key.settled_type();
        let offset_type = match &key_type {
            integer if integer.is_integer() => Type::Int8,
            float if float.is_float() => Type::Float8,
            Type::Numeric(_) => Type::NUMERIC,
            Type::Date | Type::Timestamp | Type::Timestamptz | Type::Time | Type::Interval => Type::Interval,
            other => bail!(
                FeatureNotSupported,
                "RANGE with offset PRECEDING/FOLLOWING is not supported for column type {}",
                other.base()
            ),
        };
        let mut values = Vec::new();
        for offset in offsets {
            if let Some(given) = offset
                .data_type
                .as_ref()
                .filter(|given| Coercion::between(given, &offset_type) != Some(Coercion::Implicit))
            {
                let types = format!("column type {} and offset type {}", key_type.base(), given.base());
                bail!(FeatureNotSupported, "RANGE with offset PRECEDING/FOLLOWING is not supported for {types}");
            }
            let value = self.offset(offset, &offset_type)?;
            let zero = Value::parse("0", &offset_type, &Default::default())?;
            let is_nan = matches!(value, Value::Float(value) if value.is_nan());
            if is_nan || stardb_functions::scalar::order::compare(&value, &zero).is_lt() {
                return Err(negative_offset());
            }
            values.push(value);
        }
        if offset_type == Type::Interval {
            return self.time_offsets(key, &values);
        }
        if key_type == Type::Int8 {
            return Ok(widened(key.expr, values.iter().map(|value| value.int().into())));
        } else if key_type.is_integer() {
            values.iter_mut().for_each(|value| *value = value.int().min(FAR).into());
        }
        let key = self.convert(key, &offset_type, Coercion::Implicit)?;
        let offsets = values.iter().map(|value| value.to_scalar(&offset_type)).collect::<Result<_>>()?;
        Ok((self.equatable(key)?.expr, offsets))
    }

    fn time_offsets(&self, mut key: Typed, offsets: &[Value]) -> Result<(Expr, Vec<ScalarValue>)> {
        let intervals = || offsets.iter().map(Value::interval);
        let zone = self.context.eval.locale().zone;
        let has_dates = intervals().any(|interval| interval.months != 0 || interval.days != 0);
        match key.settled_type() {
            Type::Interval => {
                let key = self.convert(self.orderable(key)?, &Type::NUMERIC, Coercion::Implicit)?.expr;
                let spans =
                    intervals().map(|interval| Value::Numeric(interval.span().into()).to_scalar(&Type::NUMERIC));
                return Ok((key, spans.collect::<Result<_>>()?));
            }
            Type::Timestamptz if has_dates && !matches!(zone, Zone::Fixed(_)) => {
                let error = Error::unsupported("a RANGE frame of days or months in a time zone with summer time");
                return Err(error.hint("Give the offset in hours, or order by the time AT TIME ZONE."));
            }
            Type::Date | Type::Timestamptz if has_dates || key.data_type == Some(Type::Date) => {
                key = self.convert(key, &Type::Timestamp, Coercion::Assignment)?;
            }
            _ => {}
        }
        let is_time = key.data_type == Some(Type::Time);
        if !is_time && intervals().any(|interval| interval.months != 0) {
            return Ok((
                self.resolved("finite time", vec![key])?.expr,
                offsets.iter().map(|offset| offset.to_scalar(&Type::Interval)).collect::<Result<_>>()?,
            ));
        }
        let micros =
            intervals().map(|interval| if is_time { interval.micros } else { interval.span().min(FAR.into()) as i64 });
        Ok(widened(Expr::Cast(Cast::new(Box::new(key.expr), DataType::Int64)), micros.map(i128::from)))
    }

    pub(super) fn window_function(&mut self, call: &Written) -> Result<Typed> {
        let name = call.name.as_str();
        let clustering = Clustering::named(name);
        let mut operands = match clustering {
            Some(clustering) => self.arguments_for(name, call.arguments, clustering.parameters())?,
            None => self.arguments(name, call.arguments)?,
        };
        let Some(over) = call.over else { bail!(WrongObjectType, "window function {name} requires an OVER clause") };
        call.refuse_aggregate_clauses()?;
        let window = self.window(over)?;
        if let Some(clustering) = clustering {
            let function = WindowFunctionDefinition::WindowUDF(clustering.function());
            let arguments = operands.into_iter().map(|operand| operand.expr).collect();
            let window = Window { frame: whole_partition(), ..window };
            return Ok(Typed::new(
                self.add_window(function, arguments, None, &window, &DataType::Int32)?.into(),
                Type::Int4,
            ));
        }
        let is_count = |operand: &Typed| matches!(operand.data_type, None | Some(Type::Int2 | Type::Int4));
        let (count, returns) = match (name, operands.as_slice()) {
            ("row_number" | "rank" | "dense_rank", []) => (None, Type::Int8),
            ("percent_rank" | "cume_dist", []) => (None, Type::Float8),
            ("ntile", [count]) if is_count(count) => (Some(operands.remove(0)), Type::Int4),
            ("first_value" | "last_value" | "lag" | "lead", [value]) => (None, value.settled_type()),
            ("nth_value", [value, count]) | ("lag" | "lead", [value, count] | [value, count, _]) if is_count(count) => {
                let returns = value.settled_type();
                (Some(operands.remove(1)), returns)
            }
            _ => return Err(no_such_function(name, &operands)),
        };
        let (mut operands, returns) = if operands.len() == 2 {
            self.unified(operands, name)?
        } else {
            (operands.into_iter().map(|operand| operand.expr).collect(), returns)
        };
        let count =
            match count.map(|count| self.known_value(count, &Type::Int4, &format!("a count in {name}"))).transpose()? {
                Some(Value::Null) => return Ok(Typed::new(null_of(&returns)?, returns)),
                Some(Value::Int(..=0)) if name == "ntile" => {
                    bail!(InvalidArgumentForNtile, "argument of ntile must be greater than zero")
                }
                Some(Value::Int(..=0)) if name == "nth_value" => {
                    bail!(InvalidArgumentForNthValue, "argument of nth_value must be greater than zero")
                }
                count => count.map(|count| lit(count.int())),
            };
        let default = (operands.len() == 2).then(|| operands.remove(1));
        let value =
            self.add_window_function(name, operands.into_iter().chain(count.clone()).collect(), &returns, &window)?;
        let Some(default) = default else { return Ok(Typed::new(value, returns)) };
        // The default may differ from row to row, so it is taken where the other row is missing.
        let other_row =
            self.add_window_function(name, [lit(true)].into_iter().chain(count).collect(), &Type::Bool, &window)?;
        Ok(Typed::new(when(other_row.is_null(), default).otherwise(value)?, returns))
    }

    fn add_window_function(
        &mut self,
        name: &str,
        arguments: Vec<Expr>,
        returns: &Type,
        window: &Window,
    ) -> Result<Expr> {
        let mut function = self.context.runtime.serial.window_functions()[name].clone();
        if width::is_variable(&returns.arrow()) {
            function = bounded::checked(function);
        }
        let is_count = matches!(name, "row_number" | "rank" | "dense_rank" | "ntile");
        let given = if is_count { DataType::UInt64 } else { returns.arrow() };
        let column = self.add_window(WindowFunctionDefinition::WindowUDF(function), arguments, None, window, &given)?;
        Ok(in_type(column.into(), &given, returns))
    }

    pub(super) fn add_window_aggregate(
        &mut self,
        mut function: Arc<AggregateUDF>,
        arguments: Vec<Expr>,
        types: &[DataType],
        filter: Option<Expr>,
        window: &Window,
        returns: &DataType,
    ) -> Result<Column> {
        let additive = aggregate::of(&function).and_then(|aggregate| aggregate.additive());
        let is_count = additive == Some(Additive::Count);
        let is_exact = types.iter().all(|given| given.is_integer() || given.is_decimal());
        let retracts_exactly = is_count || additive == Some(Additive::Sum) && is_exact;
        let slides = !window.frame.start_bound.is_unbounded();
        let has_varying_operand = types.iter().any(width::is_variable);
        let mut window = window.clone();
        if slides && !retracts_exactly || has_varying_operand && !is_count || takes_order(&function) {
            function = aggregate::windowed(function, slides);
            bounded::evaluate_row_by_row(&mut window.frame);
        }
        self.add_window(WindowFunctionDefinition::AggregateUDF(function), arguments, filter, &window, returns)
    }

    fn add_window(
        &mut self,
        function: WindowFunctionDefinition,
        arguments: Vec<Expr>,
        filter: Option<Expr>,
        window: &Window,
        returns: &DataType,
    ) -> Result<Column> {
        let name = function.name().to_owned();
        let call = window_call(function, arguments, filter, window.clone());
        let level = self.level();
        for column in call.column_refs() {
            if has(&level.windows, column) {
                bail!(WindowingError, "window function calls cannot be nested");
            } else if has(&level.sets, column) {
                bail!(FeatureNotSupported, "window function calls cannot contain set-returning function calls");
            }
        }
        if let Some(column) = level.earlier(&level.windows, &call) {
            return Ok(column);
        }
        let column = self.fresh_column(&name);
        self.level().windows.push((call, column.clone()));
        self.level().types.push((column.clone(), returns.clone()));
        Ok(column)
    }

    /// Adds a column that numbers the rows of each partition, or ranks them in an order.
    pub(super) fn numbered(
        &mut self,
        input: LogicalPlan,
        name: &str,
        partition: Vec<Expr>,
        order: Vec<SortExpr>,
    ) -> Result<(LogicalPlan, Column)> {
        let function =
            WindowFunctionDefinition::WindowUDF(self.context.runtime.serial.window_functions()[name].clone());
        let call = window_call(function, Vec::new(), None, Window { partition, order, frame: whole_partition() });
        let column = self.fresh_column(name);
        Ok((self.compute_windows(input, vec![(call, column.clone())], &[])?, column))
    }

    /// Adds a node for each window. `inherited` is the order that the rows have from a sorted subquery.
    pub(super) fn compute_windows(
        &mut self,
        mut plan: LogicalPlan,
        calls: Vec<Computed>,
        inherited: &[SortExpr],
    ) -> Result<LogicalPlan> {
        let mut nodes: Vec<(Vec<Expr>, Vec<SortExpr>, Vec<Expr>)> = Vec::new();
        // DataFusion takes a constant for no key at all, and wants the keys of a window to be there as columns.
        let mut keys: Vec<Computed> = Vec::new();
        for (call, column) in calls {
            let Expr::WindowFunction(mut call) = call else { continue };
            inherit_order(&mut call, inherited);
            let params = &mut call.params;
            for key in params.partition_by.iter_mut().chain(params.order_by.iter_mut().map(|key| &mut key.expr)) {
                if key.try_as_col().is_none() {
                    if keys.iter().all(|(known, _)| known != key) {
                        keys.push((key.clone(), self.fresh_column("key")));
                    }
                    *key = keys
                        .iter()
                        .find(|(known, _)| known == key)
                        .map(|(_, column)| column.clone().into())
                        .unwrap_or_default();
                }
            }
            let mut seen = std::collections::HashSet::new();
            params.partition_by.retain(|key| seen.insert(key.clone()));
            let (partition, order) = (params.partition_by.clone(), params.order_by.clone());
            let call = nodes::named(Expr::WindowFunction(call), &column);
            match nodes.iter_mut().find(|(known, sorted, _)| *known == partition && *sorted == order) {
                Some((_, _, calls)) => calls.push(call),
                None => nodes.push((partition, order, vec![call])),
            }
        }
        plan = nodes::extend(plan, keys.into_iter().map(|(key, column)| nodes::named(key, &column)))?;
        // The longest keys come first, since their sort may serve the shorter ones.
        nodes.sort_by_key(|(partition, order, _)| std::cmp::Reverse(partition.len() + order.len()));
        for (_, _, calls) in nodes {
            plan = LogicalPlan::Window(logical::Window::try_new(calls, Arc::new(plan))?);
        }
        Ok(plan)
    }
}

fn window_call(fun: WindowFunctionDefinition, args: Vec<Expr>, filter: Option<Expr>, window: Window) -> Expr {
    let params = WindowFunctionParams {
        args,
        partition_by: window.partition,
        order_by: window.order,
        window_frame: window.frame,
        filter: filter.map(Box::new),
        null_treatment: None,
        distinct: false,
    };
    Expr::WindowFunction(Box::new(WindowFunction { fun, params }))
}

/// Breaks the ties of a window by the order of its input, where that makes no rows peers that were none or the reverse.
fn inherit_order(call: &mut WindowFunction, inherited: &[SortExpr]) {
    let is_by_rows = call.params.window_frame.units == WindowFrameUnits::Rows;
    let depends_on_order = match (&call.fun, call.fun.name()) {
        (_, "row_number" | "lag" | "lead" | "ntile") => true,
        (_, "rank" | "dense_rank" | "percent_rank" | "cume_dist") => false,
        (WindowFunctionDefinition::AggregateUDF(function), _) => {
            is_by_rows && (takes_order(function) || call.params.window_frame != whole_partition())
        }
        _ => is_by_rows,
    };
    if depends_on_order && !inherited.is_empty() {
        if !is_by_rows {
            call.params.window_frame = whole_partition();
        }
        call.params.order_by.extend_from_slice(inherited);
    }
}
