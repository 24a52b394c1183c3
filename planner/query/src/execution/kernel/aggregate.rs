//! Recognises an aggregate that the storage kernel can compute.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Aggregate, Expr, JoinType, TableScan};
use stardb_functions::aggregate::{self, Additive, Distinct, StoredColumn};
use stardb_functions::function::Call;
use stardb_functions::scalar::math::SQUARABLE;
use stardb_functions::scalar::space;
use stardb_storage::aggregate::{Aggregation, GroupKey, Measure};
use stardb_storage::rank::has_ranks;
use stardb_storage::{Expression, Type};
use stardb_types::value::datetime::{DAY, HOUR, MINUTE, SECOND, is_finite};
use stardb_types::value::{Interval, unit_name};

use super::derived::Derived;
use super::flatten::{Flat, is_over, scans_of, substitute};
use super::input::StreamInput;
use super::job::{KernelFunction, KernelJob, KernelOutput, OutputKey};
use super::sent;
use super::table_side::TableSide;
use super::zones::{MAX_ZONES, Zones};
use crate::PlanContext;
use crate::execution::expression::numbered_fields;
use crate::scan::remote::StreamAccess;
use crate::scan::{Attribute, IndexCondition, PaneBoundaries, StreamSource, TimeTruncation, conditions};

/// The kernel's job for an aggregate, if the kernel can compute it. An invalid region gives `None` too, and the general
/// plan then reports the error.
pub fn recognise(aggregate: &Aggregate, context: &PlanContext) -> Option<KernelJob> {
    let mut flat = Flat::default();
    let columns = flat.add(&aggregate.input, context)?;
    let flatten = |expr: &Expr| substitute(expr, aggregate.input.schema(), &columns, context);
    let (side, source) =
        flat.scans.iter().enumerate().find_map(|(side, scan)| Some((side, StreamSource::of(scan)?)))?;
    let mut input = StreamInput::new(source, side)?;
    let mut index_conditions = Vec::new();
    let mut time_window = source.time_window();
    let mut rest = Vec::new();
    if context.is_continuous {
        let exact = |expr: &Expr| conditions::recognise(expr, source).filter(|condition| condition.is_exact);
        let conditions = flat.conditions.iter().map(|expr| Some(exact(expr)?.index_condition));
        index_conditions = conditions.collect::<Option<_>>().filter(|_| flat.scans.len() == 1)?;
        time_window = IndexCondition::take_time_window(&mut index_conditions).intersect(time_window);
        index_conditions.iter().try_for_each(|condition| condition.narrow(&mut input.filter)).ok()?;
    } else {
        rest = input.narrow(flat.conditions)?;
    }
    let (own, mut others): (Vec<_>, Vec<_>) = rest.into_iter().partition(|expr| is_over(expr, side));
    input.require(&own)?;
    let keys = aggregate.group_expr.iter().map(flatten).collect::<Option<Vec<_>>>()?;
    let mut zones = None;
    let mut tables = Vec::from_iter((0..flat.scans.len()).filter(|table| *table != side));
    (!flat.one_sided.contains_key(&side)).then_some(())?;
    while !tables.is_empty() {
        // A table may be found by a column of another, which is then joined first.
        let joined = tables.iter().position(|table| {
            let scan = flat.scans[*table];
            if let Some((kind, on)) = flat.one_sided.get(table) {
                return input.join(*table, scan, on, *kind).map(|rest| others.extend(rest)).is_some();
            }
            let has_table = |expr: &Expr| scans_of(expr).any(|scan| scan == Some(*table));
            let (own, mut rest): (Vec<_>, Vec<_>) = others.iter().cloned().partition(has_table);
            match zones.is_none().then(|| joined_zones(*table, scan, &own, &keys, &input)).flatten() {
                Some(found) => zones = Some((*table, found)),
                None => match input.join(*table, scan, &own, JoinType::Inner) {
                    Some(left) => rest.extend(left),
                    None => return false,
                },
            }
            others = rest;
            true
        });
        tables.remove(joined?);
    }
    let (zone_table, zones) = zones.unzip();
    input.require(&others)?;

    let mut operands = Operands { input: &input, derived: Vec::new() };
    let functions = aggregate.aggr_expr.iter().map(|expr| operands.function(&flatten(expr)?));
    let functions = functions.collect::<Option<Vec<_>>>()?;
    let (measures, states) = shared_measures(&functions);
    let (zones, zone_keys): (_, Option<Vec<_>>) = zones.map(|read| (read.zones, read.keys)).unzip();
    let mut zone_keys = zone_keys.into_iter().flatten();
    let mut group_keys = Vec::new();
    let mut output_keys = Vec::new();
    for key in &keys {
        output_keys.push(if zone_table.is_some_and(|table| is_of(key, table)) {
            OutputKey::OfZone(zone_keys.next()?)
        } else if matches!(group_keys.push_mut(operands.key(key)?), GroupKey::Time(_)) {
            OutputKey::Label
        } else {
            OutputKey::Stored
        });
    }
    let derived = operands.derived.into_iter().map(|(_, derived)| Arc::new(derived) as Arc<dyn Expression>).collect();
    let use_views = context.eval.settings.is_on("star.use_views");
    let aggregation = Aggregation { filter: input.filter, zones, keys: group_keys, measures, derived, use_views };
    let has_stand_ins = |function: &KernelFunction| function.measure.keeps_values() && !has_ranks(&function.input);
    let has_stand_ins = functions.iter().any(has_stand_ins);
    if (aggregation.has_expressions() || has_stand_ins)
        && !StreamAccess::to(&source.stream, &aggregation.filter, context).is_local(&aggregation.filter)
        && (has_stand_ins || sent::encode(aggregation.filter.expressions.iter().chain(&aggregation.derived)).is_none())
    {
        return None;
    }
    let functions = functions.into_iter().zip(states).collect();
    Some(KernelJob {
        aggregation,
        index_conditions,
        time_window,
        output: KernelOutput { keys: output_keys, functions, schema: numbered_fields(&aggregate.schema) },
        stream: source.stream.clone(),
        context: source.context.clone(),
    })
}

fn is_of(expr: &Expr, table: usize) -> bool {
    expr.any_column_refs() && is_over(expr, table)
}

/// The zones of the table at a position among the scans, if its one condition with the others is on the location.
fn joined_zones(
    position: usize,
    table: &TableScan,
    conditions: &[Expr],
    keys: &[Expr],
    input: &StreamInput,
) -> Option<Zones> {
    let StreamInput { source, side, .. } = *input;
    let (own, across): (Vec<_>, Vec<_>) = conditions.iter().cloned().partition(|expr| is_over(expr, position));
    let [condition] = across.as_slice() else { return None };
    let (location, shape, predicate) = space::predicate(condition, |first, _| is_over(first, side))?;
    let keys = Vec::from_iter(keys.iter().filter(|key| is_of(key, position)).cloned());
    let is_plain = is_over(location, side)
        && source.attribute(location)? == Attribute::Stored(source.stream.definition.indexed.location?)
        && is_over(shape, position);
    let table = is_plain.then(|| TableSide::read(table, &own, MAX_ZONES, &source.context))??;
    Zones::read(&table, shape, predicate, &keys)
}

/// The distinct measures of some functions, and the position of each function's.
fn shared_measures(functions: &[KernelFunction]) -> (Vec<Measure>, Vec<usize>) {
    let mut measures = Vec::new();
    let states = functions.iter().map(|function| {
        // A sum's state includes a count, so a count of the same column reuses that state.
        let measure = match function.measure {
            Measure::Count(column) if functions.iter().any(|other| other.measure == Measure::Sum(column)) => {
                Measure::Sum(column)
            }
            measure => measure,
        };
        measures.iter().position(|known| *known == measure).unwrap_or_else(|| {
            measures.push(measure);
            measures.len() - 1
        })
    });
    let states = states.collect();
    (measures, states)
}

/// Gives keys and arguments their positions among the stream's columns, and the derived ones after those.
struct Operands<'a> {
    input: &'a StreamInput<'a>,
    /// Each with its expression and its filter.
    derived: Vec<((Expr, Option<Expr>), Derived)>,
}

impl Operands<'_> {
    fn attribute(&self, expr: &Expr) -> Option<Attribute> {
        self.input.source.attribute(expr).filter(|_| is_over(expr, self.input.side))
    }

    fn position(&mut self, expr: &Expr, filter: Option<&Expr>) -> Option<(usize, Type)> {
        let columns = &self.input.source.stream.definition.columns;
        if let (Some(Attribute::Stored(position)), None) = (self.attribute(expr), filter) {
            return Some((position, columns[position].data_type.clone()));
        }
        let written = (expr.clone(), filter.cloned());
        let position = self.derived.iter().position(|(known, _)| *known == written).unwrap_or(self.derived.len());
        if position == self.derived.len() {
            let filter =
                filter.map_or(Some(None), |filter| self.input.derived_truth(filter).map(Box::new).map(Some))?;
            self.derived.push((written, Derived { filter, ..self.input.derived(expr)? }));
        }
        Some((columns.len() + position, self.derived[position].1.data_type.clone()))
    }

    fn key(&mut self, expr: &Expr) -> Option<GroupKey> {
        self.time_key(expr).or_else(|| Some(GroupKey::Column(self.position(expr, None)?.0)))
    }

    fn time_key(&self, expr: &Expr) -> Option<GroupKey> {
        let source = self.input.source;
        let Some((call, [first, time, rest @ ..])) = Call::of(expr) else {
            return Some(GroupKey::Time(Arc::new(self.attribute(expr)?.truncation()?)));
        };
        let is_time = self.attribute(time)? == Attribute::Stored(source.stream.definition.indexed.time);
        match (call.name(), first.as_literal().filter(|_| is_time)?, rest) {
            ("date_trunc", ScalarValue::Utf8(Some(unit)), []) => {
                let (_, width) =
                    [("hour", HOUR), ("minute", MINUTE)].into_iter().find(|(name, _)| unit_name(unit) == Some(name))?;
                Some(GroupKey::Time(Arc::new(TimeTruncation::new(width, source.context.eval.locale().zone))))
            }
            (
                "date_bin",
                ScalarValue::IntervalMonthDayNano(Some(stride)),
                [Expr::Literal(ScalarValue::TimestampMicrosecond(Some(origin), _), _)],
            ) if stride.months == 0 && is_finite(*origin) => {
                let period = i64::try_from(Interval::from(*stride).span()).ok();
                let period = period.filter(|period| (SECOND..=366 * DAY).contains(period))?;
                Some(GroupKey::Time(Arc::new(PaneBoundaries {
                    period,
                    phases: [Some(origin.rem_euclid(period)), None],
                })))
            }
            _ => None,
        }
    }

    /// A call of an aggregate function in the kernel's form, if the kernel can compute it.
    fn function(&mut self, expr: &Expr) -> Option<KernelFunction> {
        let Expr::AggregateFunction(call) = expr else { return None };
        let [operand] = call.params.args.as_slice() else { return None };
        let aggregate = aggregate::of(&call.func)?;
        let filter = call.params.filter.as_deref();
        let operand = match operand {
            // The kernel keeps the argument from the rows that the filter leaves out by itself.
            Expr::Case(case)
                if let ([(when, then)], None, None) = (&case.when_then_expr[..], &case.expr, &case.else_expr)
                    && Some(&**when) == filter =>
            {
                then
            }
            _ => operand,
        };
        let is_count = aggregate.additive() == Some(Additive::Count);
        if call.params.distinct && aggregate.distinct() != Distinct::Redundant {
            let is_possible = is_count && !self.input.source.context.is_continuous;
            let (position, input) = is_possible.then(|| self.position(operand, filter))??;
            return Some(KernelFunction { aggregate, measure: Measure::DistinctValues(position), input });
        }
        if is_count && filter.is_none() && operand.as_literal().is_some_and(|value| !value.is_null()) {
            return Some(KernelFunction { aggregate, measure: Measure::Rows, input: Type::Int8 });
        }
        // The kernel detects overflow by itself, so the check that the binder added is dropped.
        let operand = match Call::of(operand) {
            Some((call, [inner])) if call.name() == SQUARABLE => inner,
            _ => operand,
        };
        let uncast =
            Call::of(operand).filter(|(call, _)| call.is_cast()).map(|(call, inner)| (&inner[0], Some(&call.returns)));
        let indexed = self.input.source.stream.definition.indexed;
        for (operand, cast) in uncast.into_iter().chain([(operand, None)]) {
            let known = self.derived.len();
            let (position, input) = self.position(operand, filter)?;
            let is_location = Some(position) == indexed.location;
            let is_keywords = Some(position) == indexed.keywords;
            match aggregate.measure(&StoredColumn { position, data_type: &input, cast, is_location, is_keywords }) {
                Some(measure) => return Some(KernelFunction { aggregate, measure, input }),
                None => self.derived.truncate(known),
            }
        }
        None
    }
}
