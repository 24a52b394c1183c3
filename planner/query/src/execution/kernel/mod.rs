//! Hands filter-and-aggregate over one stream to the storage kernel.
//!
//! The kernel takes an aggregate whose conditions the indexes answer exactly, whose keys are columns or truncations of
//! the event time, and whose functions have mergeable states. The stream may be joined by its location with a table of
//! [`zones`], which can give keys too.

mod flatten;
mod job;
mod zones;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder};
use stardb_functions::aggregate::{self, Additive, StoredColumn};
use stardb_functions::function::Call;
use stardb_functions::scalar::math::SQUARABLE;
use stardb_functions::scalar::space;
use stardb_storage::aggregate::{Aggregation, GroupKey, Measure};
use stardb_storage::{StreamDefinition, Type};
use stardb_types::Result;
use stardb_types::value::datetime::{HOUR, MINUTE};
use stardb_types::value::unit_name;

use self::flatten::{Flat, is_over, substitute};
use self::job::{KernelFunction, OutputKey};
pub use self::job::{KernelJob, KernelOutput};
pub(crate) use self::zones::MAX_ZONES;
use self::zones::ZoneTable;
use crate::PlanContext;
use crate::scan::leaf::LeafSource;
use crate::scan::{Attribute, IndexCondition, StreamSource, TimeTruncation, conditions};

pub(super) fn rewrite(plan: LogicalPlan, context: &PlanContext) -> Result<LogicalPlan> {
    let mut jobs = 0;
    let rewritten = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Aggregate(aggregate) = &node else { return Ok(Transformed::no(node)) };
        let Some(job) = recognise(aggregate, context).map(Arc::new) else { return Ok(Transformed::no(node)) };
        let described = job.clone();
        let leaf = LeafSource::new(
            move || described.describe(),
            job.output.schema.clone(),
            1,
            1000,
            move |_| {
                let job = job.clone();
                Box::new(std::iter::once_with(move || job.run()))
            },
        );
        let columns = aggregate.schema.iter().enumerate().map(|(position, (qualifier, field))| {
            super::expression::numbered(position).alias_qualified(qualifier.cloned(), field.name())
        });
        // DataFusion compares scans by name and schema, and runs subqueries that compare equal only once.
        jobs += 1;
        let scan = LogicalPlanBuilder::scan(format!("kernel_{jobs}"), provider_as_source(Arc::new(leaf)), None)?;
        Ok(Transformed::yes(scan.project(columns)?.build()?))
    });
    Ok(rewritten?.data)
}

/// The kernel's job for an aggregate, if the kernel can compute it. An invalid region gives `None` too, and the general
/// plan then reports the error.
pub fn recognise(aggregate: &Aggregate, context: &PlanContext) -> Option<KernelJob> {
    let mut flat = Flat::default();
    let columns = flat.add(&aggregate.input, context)?;
    let flatten = |expr: &Expr| substitute(expr, aggregate.input.schema(), &columns, context);
    let (side, source) =
        flat.scans.iter().enumerate().find_map(|(side, scan)| Some((side, StreamSource::of(scan)?)))?;
    if !source.window_is_time_filter() {
        return None;
    }
    let functions =
        aggregate.aggr_expr.iter().map(|expr| function(&flatten(expr).filter(|expr| is_over(expr, side))?, source));
    let functions = functions.collect::<Option<Vec<_>>>()?;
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
    let states: Vec<_> = states.collect();
    let keys = aggregate.group_expr.iter().map(flatten).collect::<Option<Vec<_>>>()?;
    let (group_keys, table_keys): (Vec<_>, Vec<_>) = keys.iter().cloned().partition(|key| is_over(key, side));
    let group_keys: Vec<_> = group_keys.iter().map(|expr| key(expr, source)).collect::<Option<_>>()?;

    let (stream_conditions, others): (Vec<_>, Vec<_>) =
        flat.conditions.into_iter().partition(|expr| is_over(expr, side));
    let mut filter = source.filter(&[]).ok()?;
    let index_conditions = stream_conditions
        .iter()
        .map(|expr| Some(conditions::recognise(expr, source).filter(|condition| condition.is_exact)?.index_condition));
    let mut index_conditions = index_conditions.collect::<Option<Vec<_>>>()?;
    let time_window = IndexCondition::take_time_window(&mut index_conditions).intersect(source.time_window());
    index_conditions.iter().try_for_each(|condition| condition.narrow(&mut filter)).ok()?;
    let zones = match flat.scans.get(1 - side) {
        None => None,
        Some(_) if context.is_continuous => return None,
        Some(scan) => {
            let (conditions, across): (Vec<_>, Vec<_>) = others.into_iter().partition(|expr| is_over(expr, 1 - side));
            let [condition] = across.as_slice() else { return None };
            let (location, shape, predicate) = space::predicate(condition, |first, _| is_over(first, side))?;
            let Attribute::Stored(column) = source.attribute(location).filter(|_| is_over(location, side))? else {
                return None;
            };
            let is_plain = Some(column) == source.stream.definition.indexed.location
                && table_keys.iter().chain([shape]).all(|expr| is_over(expr, 1 - side));
            let table =
                ZoneTable { scan, side: 1 - side, conditions, keys: table_keys, shape: shape.clone(), predicate };
            Some(is_plain.then(|| table.read(context))?.ok()??)
        }
    };
    let (zones, by_label): (_, Option<Vec<_>>) = zones.map(|read| (read.zones, read.keys)).unzip();
    let mut by_label = by_label.into_iter().flatten();
    let fields = aggregate.schema.fields().iter().enumerate();
    let fields = fields
        .map(|(position, field)| Field::new(format!("c{position}"), field.data_type().clone(), field.is_nullable()));
    let mut stream_keys = group_keys
        .iter()
        .map(|key| if matches!(key, GroupKey::Time(_)) { OutputKey::Label } else { OutputKey::Stored });
    let output_key = |key| if is_over(key, side) { stream_keys.next() } else { by_label.next().map(OutputKey::OfZone) };
    let output = KernelOutput {
        keys: keys.iter().map(output_key).collect::<Option<_>>()?,
        functions: functions.into_iter().zip(states).collect(),
        schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
    };
    let aggregation = Aggregation {
        filter,
        zones,
        keys: group_keys,
        measures,
        use_views: context.eval.settings.is_on("star.use_views"),
    };
    Some(KernelJob {
        aggregation,
        index_conditions,
        time_window,
        output,
        stream: source.stream.clone(),
        context: source.context.clone(),
    })
}

fn key(expr: &Expr, source: &StreamSource) -> Option<GroupKey> {
    let definition = &source.stream.definition;
    if let Some((call, [Expr::Literal(ScalarValue::Utf8(Some(unit)), _), time])) = Call::of(expr)
        && call.name() == "date_trunc"
        && matches!(source.attribute(time)?, Attribute::Stored(column) if column == definition.indexed.time)
    {
        let (_, width) =
            [("hour", HOUR), ("minute", MINUTE)].into_iter().find(|(name, _)| unit_name(unit) == Some(name))?;
        return Some(GroupKey::Time(Arc::new(TimeTruncation::new(width, source.context.eval.locale().zone))));
    }
    match source.attribute(expr)? {
        Attribute::Commit | Attribute::Ordinal => None,
        Attribute::Truncated(truncation) => Some(GroupKey::Time(Arc::new(truncation))),
        // A float is not a kernel key, because 0.0 and -0.0 are equal but have different bits.
        Attribute::Stored(column) => {
            (!definition.columns[column].data_type.is_float()).then_some(GroupKey::Column(column))
        }
    }
}

/// A call of an aggregate function in the kernel's form, if the kernel can compute it.
fn function(expr: &Expr, source: &StreamSource) -> Option<KernelFunction> {
    let Expr::AggregateFunction(call) = expr else { return None };
    let [operand] = call.params.args.as_slice() else { return None };
    if call.params.distinct || call.params.filter.is_some() {
        return None;
    }
    let aggregate = aggregate::of(&call.func)?;
    if aggregate.additive() == Some(Additive::Count) && operand.as_literal().is_some_and(|value| !value.is_null()) {
        return Some(KernelFunction { aggregate, measure: Measure::Rows, input: Type::Int8 });
    }
    // The kernel detects overflow by itself, so the check that the binder added is dropped.
    let operand = match Call::of(operand) {
        Some((call, [inner])) if call.name() == SQUARABLE => inner,
        _ => operand,
    };
    let (operand, cast) = match Call::of(operand) {
        Some((call, [inner])) if call.is_cast() => (inner, Some(&call.returns)),
        _ => (operand, None),
    };
    let Attribute::Stored(position) = source.attribute(operand)? else { return None };
    let StreamDefinition { columns, indexed, .. } = &*source.stream.definition;
    let data_type = &columns[position].data_type;
    let is_location = Some(position) == indexed.location;
    let is_keywords = Some(position) == indexed.keywords;
    let measure = aggregate.measure(&StoredColumn { position, data_type, cast, is_location, is_keywords })?;
    Some(KernelFunction { aggregate, measure, input: data_type.clone() })
}
