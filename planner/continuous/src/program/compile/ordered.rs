//! Translates window functions over the event time, and `crossings`.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    self as logical, Cast, Expr, ExprSchemable, TableScan, WindowFrame, WindowFrameBound, WindowFrameUnits,
    WindowFunctionDefinition, when,
};
use stardb_functions::aggregate::{self, AVERAGED_SUM};
use stardb_functions::function::Call;
use stardb_query::execution::expression::number_of;
use stardb_query::scan::crossings::CrossingsSource;
use stardb_query::scan::{Attribute, TimeWindow};
use stardb_storage::Type;
use stardb_types::Result;

use super::not_incremental;
use super::translate::{Rel, Translator, mark_used, sort_options, types_of};
use crate::spec::{
    Frame, FrameFunction, FrameUnits, JoinKind, NamedRelation, Operation, OperatorPlan, Ordered, RowFunction, RowStore,
    WindowCall,
};

/// The aggregates whose folds take a row's value as it is, in and out.
const FOLDED: [&str; 11] =
    [AVERAGED_SUM, "count", "first", "last", "max", "min", "stddev_pop", "stddev_samp", "sum", "var_pop", "var_samp"];

fn frame_of(frame: &WindowFrame) -> Option<Frame> {
    let distance = |bound: &WindowFrameBound| match bound {
        WindowFrameBound::CurrentRow => Some(0),
        WindowFrameBound::Preceding(ScalarValue::UInt64(rows)) => (*rows)?.try_into().ok(),
        WindowFrameBound::Preceding(ScalarValue::Decimal128(micros, _, 0)) => (*micros)?.try_into().ok(),
        _ => None,
    };
    let start = if frame.start_bound.is_unbounded() { None } else { Some(distance(&frame.start_bound)?) };
    let end = distance(&frame.end_bound)?;
    let units = match frame.units {
        WindowFrameUnits::Rows => FrameUnits::Rows,
        WindowFrameUnits::Range if start.unwrap_or(0) > 0 || end > 0 => FrameUnits::Micros,
        WindowFrameUnits::Range | WindowFrameUnits::Groups => FrameUnits::Groups,
    };
    Some(Frame { units, start, end })
}

/// A call whose operand, if it has one, is at some column.
fn call_of(call: &WindowFunction, column: usize) -> Result<WindowCall> {
    let function = match (call.fun.name(), &call.fun, &call.params.args[..]) {
        ("row_number", ..) => return Ok(WindowCall::RowNumber),
        (name @ ("rank" | "dense_rank"), ..) => return Ok(WindowCall::Rank { is_dense: name == "dense_rank" }),
        ("lag", _, [_]) => return Ok(WindowCall::Lag { column, rows: 1 }),
        ("lag", _, [_, Expr::Literal(ScalarValue::Int64(Some(rows @ 0..)), _)]) => {
            return Ok(WindowCall::Lag { column, rows: *rows as usize });
        }
        ("first_value", ..) => FrameFunction::First,
        ("last_value", ..) => FrameFunction::Last,
        (_, WindowFunctionDefinition::AggregateUDF(function), [_])
            if aggregate::of(function).is_some_and(|own| FOLDED.contains(&own.name())) =>
        {
            FrameFunction::Aggregate(function.clone())
        }
        (name, ..) => return not_incremental(format_args!("the window function {name}")),
    };
    match frame_of(&call.params.window_frame) {
        Some(frame) => Ok(WindowCall::Framed { function, column, frame }),
        None => not_incremental("a frame with later rows or with months"),
    }
}

/// An expression without the casts that the binder puts round the key of a RANGE frame, which keep its order.
fn without_casts(expr: &Expr) -> &Expr {
    match (expr, Call::of(expr)) {
        (Expr::Cast(cast), _) => without_casts(&cast.expr),
        (_, Some((call, [time])))
            if call.is_cast() && call.types[0] == Type::Timestamptz && call.returns == Type::Timestamp =>
        {
            without_casts(time)
        }
        _ => expr,
    }
}

impl Translator<'_> {
    pub(super) fn window(&self, window: &logical::Window, used: &[bool]) -> Result<Rel> {
        let schema = window.input.schema();
        let (used, _) = used.split_at(schema.fields().len());
        let call = |expr: &Expr| match expr.clone().unalias() {
            Expr::WindowFunction(call) => Ok(*call),
            _ => not_incremental("this window function"),
        };
        let calls = window.window_expr.iter().map(call).collect::<Result<Vec<_>>>()?;
        let params = &calls[0].params;
        let unordered = || not_incremental("a window function that is not ordered by the event time, oldest first,");
        let Some(time) = params.order_by.first().filter(|time| time.asc) else { return unordered() };
        let mut needed = used.to_vec();
        mark_used(&mut needed, schema, &window.window_expr)?;
        let input = self.rel(&window.input, &needed)?;
        let mut exprs = Vec::from_iter(params.order_by.iter().map(|key| key.expr.clone()));
        if time.expr.get_type(&**schema)?.is_decimal() {
            exprs[0] = Expr::Cast(Cast::new(Box::new(time.expr.clone()), DataType::Int64));
        }
        exprs.extend_from_slice(&params.partition_by);
        for call in &calls {
            exprs.push(match (call.params.args.first().cloned(), &call.params.filter) {
                (Some(value), Some(filter)) => when(Expr::clone(filter), value).end()?,
                (Some(value), None) => value,
                (None, _) => exprs[0].clone(),
            });
        }
        let exprs = exprs.iter().map(|expr| self.positional(expr, schema, &input.columns)).collect::<Result<_>>()?;
        let (input, places) = input.only(used).with(exprs)?;
        let Some(follows_stream) = self.event_time(&input.spec, places[0]) else { return unordered() };
        let (order, rest) = places.split_at(params.order_by.len());
        let (partition, operands) = rest.split_at(params.partition_by.len());
        let calls = calls.iter().zip(operands).map(|(call, column)| call_of(call, *column)).collect::<Result<_>>()?;
        let ordered = Ordered {
            partition: partition.to_vec(),
            order: order.iter().copied().zip(params.order_by.iter().map(sort_options)).collect(),
            function: RowFunction::Windows(calls),
            follows_stream,
            is_streaming: false,
        };
        let width = input.spec.types.len();
        let types = [&input.spec.types[..], &types_of(&window.schema)?[used.len()..]].concat();
        let columns = input.columns.into_iter().chain((width..types.len()).map(Some)).collect();
        Ok(Rel { spec: OperatorPlan::new(Operation::Ordered(ordered), vec![input.spec], types), columns })
    }

    /// `None` unless a column is the event time of a stream. Otherwise whether the rows come in its order if the stream's do.
    fn event_time(&self, spec: &OperatorPlan, column: usize) -> Option<bool> {
        match &spec.operation {
            Operation::Stream { stream, attributes, .. }
            | Operation::Rows { store: RowStore { stream, .. }, attributes, .. } => {
                let time = self.context.eval.snapshot.stream(stream.id)?.definition.indexed.time;
                (attributes[column] == Attribute::Stored(time)).then_some(true)
            }
            Operation::Project(exprs) => self.event_time(&spec.inputs[0], number_of(without_casts(&exprs[column]))?),
            Operation::Filter(_) | Operation::Temporal(_) | Operation::Now(_) => {
                self.event_time(&spec.inputs[0], column)
            }
            Operation::Union => {
                spec.inputs.iter().try_fold(false, |_, input| self.event_time(input, column).map(|_| false))
            }
            Operation::Join(join) => {
                let (input, column) =
                    *join.columns.get(column).filter(|(input, _)| join.kind == JoinKind::Inner || *input == 0)?;
                self.event_time(&spec.inputs[input], column)
            }
            Operation::Ordered(_) if column < spec.inputs[0].types.len() => self.event_time(&spec.inputs[0], column),
            Operation::Ordered(Ordered { function: RowFunction::Crossings(rule), .. }) => {
                (column == spec.inputs[0].types.len()).then_some(rule.min_stay == 0)
            }
            _ => None,
        }
    }
}

pub(super) fn crossings(source: &CrossingsSource, scan: &TableScan) -> Rel {
    let definition = &source.positions.stream.definition;
    let [key, time, place, ..] = source.types.clone();
    let input = vec![key, time, place, Type::Int8, Type::Int8];
    let types = [&input[..], &source.types[1..]].concat();
    let positions = Operation::Stream {
        stream: NamedRelation { id: definition.id, name: definition.name.clone() },
        conditions: Vec::new(),
        time_window: TimeWindow::default(),
        attributes: source.attributes.to_vec(),
        sampling: None,
    };
    let ordered = Ordered {
        partition: vec![0],
        order: [1, 3, 4].map(|column| (column, SortOptions::default())).into(),
        function: RowFunction::Crossings(source.rule.clone()),
        follows_stream: true,
        is_streaming: false,
    };
    let all = [0].into_iter().chain(input.len()..types.len()).map(Some).collect::<Vec<_>>();
    let columns = scan.projection.as_ref().map_or(all.clone(), |kept| kept.iter().map(|column| all[*column]).collect());
    let inputs = vec![OperatorPlan::new(positions, Vec::new(), input)];
    Rel { spec: OperatorPlan::new(Operation::Ordered(ordered), inputs, types), columns }
}

/// Whether a plan has window functions or crossings that are not streaming.
pub(crate) fn keeps_rows_in_order(spec: &OperatorPlan) -> bool {
    spec.parts().iter().any(|part| matches!(part.operation, Operation::Ordered(Ordered { is_streaming: false, .. })))
}

/// The plan with streaming operators, if it can be streaming: each row of one stream goes through it once, in order,
/// and nothing else keeps what that leads to.
pub(super) fn streaming(spec: &OperatorPlan) -> Option<Arc<OperatorPlan>> {
    fn rewritten(spec: &OperatorPlan) -> Option<Arc<OperatorPlan>> {
        let mut operation = spec.operation.clone();
        let mut with_streams = (0..spec.inputs.len()).filter(|input| spec.inputs[*input].streams().next().is_some());
        let followed = with_streams.next().filter(|_| with_streams.next().is_none());
        match (&mut operation, followed) {
            (Operation::Stream { time_window: TimeWindow { from: None, to: None }, .. }, _) => {}
            (Operation::Filter(_) | Operation::Project(_), Some(_)) => {}
            (Operation::Join(join), Some(input)) if join.kind == JoinKind::Inner || input == 0 => {}
            (Operation::Ordered(ordered), Some(_)) if ordered.follows_stream => ordered.is_streaming = true,
            _ => return None,
        }
        let mut inputs = spec.inputs.clone();
        if let Some(input) = followed {
            inputs[input] = rewritten(&inputs[input])?;
        }
        Some(OperatorPlan::new(operation, inputs, spec.types.clone()))
    }
    rewritten(spec).filter(|spec| !keeps_rows_in_order(spec))
}
