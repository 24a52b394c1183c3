//! Hands filter-and-aggregate over one stream to the storage kernel.
//!
//! That takes an aggregate whose conditions the indexes answer exactly, whose keys are columns or
//! cuts of the event time, and whose functions have mergeable states.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{Field, Int64Type, Schema, SchemaRef};
use bigdecimal::BigDecimal;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, TableScan, ident};
use stardb_storage::aggregate::{Aggregation, Groups, Key, Measure, Partial};
use stardb_storage::{Stream, Type};

use super::batch_of;
use super::leaf::Leaf;
use super::scan::{Attribute, Cut, StreamSource};
use crate::functions::Call;
use crate::functions::aggregate::Reduction;
use crate::functions::topk::TopK;
use crate::value::datetime::{HOUR, MINUTE};
use crate::value::{Coercion, ColumnBuilder, Value, type_of, unit_name};
use crate::{Env, Result, bail};

/// Less work than this is done on the connection's own thread.
const BLOCKING_ROWS: usize = 50_000;

pub(super) fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        Ok(match &node {
            LogicalPlan::Aggregate(aggregate) => {
                replace(aggregate)?.map_or_else(|| Transformed::no(node.clone()), Transformed::yes)
            }
            _ => Transformed::no(node),
        })
    });
    Ok(rewritten?.data)
}

/// The scan below some aliases and projections, and an expression in terms of its columns.
pub(super) fn trace(plan: &LogicalPlan, expr: Expr) -> Option<(&TableScan, Expr)> {
    let (input, sources): (_, Vec<Expr>) = match plan {
        LogicalPlan::TableScan(scan) if scan.fetch.is_none() => return Some((scan, expr.unalias_nested().data)),
        LogicalPlan::SubqueryAlias(alias) => {
            (&alias.input, alias.input.schema().columns().into_iter().map(Expr::Column).collect())
        }
        LogicalPlan::Projection(projection) => (&projection.input, projection.expr.clone()),
        _ => return None,
    };
    let substituted = expr.transform_up(|part| match &part {
        Expr::Column(column) => Ok(Transformed::yes(sources[plan.schema().index_of_column(column)?].clone())),
        _ => Ok(Transformed::no(part)),
    });
    trace(input, substituted.ok()?.data)
}

/// An aggregate function as the kernel computes it.
#[derive(Clone)]
struct Function {
    measure: Measure,
    /// The type of the column's values.
    input: Type,
    top_k: Option<TopK>,
}

fn replace(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let traced = |expr: &Expr| Some(trace(&aggregate.input, expr.clone())?.1);
    let recognise = || {
        let (scan, _) = trace(&aggregate.input, Expr::default())?;
        let source = StreamSource::of(scan)?;
        let keys = aggregate.group_expr.iter().map(|expr| key(&traced(expr)?, source)).collect::<Option<Vec<_>>>()?;
        let functions =
            aggregate.aggr_expr.iter().map(|expr| function(&traced(expr)?, source)).collect::<Option<Vec<_>>>()?;
        Some((scan, source, keys, functions))
    };
    let Some((scan, source, keys, functions)) = recognise() else {
        return Ok(None);
    };
    let aggregation = Aggregation {
        filter: source.filter(&scan.filters)?,
        keys,
        measures: functions.iter().map(|function| function.measure).collect(),
    };
    let fields = aggregate.schema.fields().iter().enumerate();
    let fields = fields
        .map(|(position, field)| Field::new(format!("c{position}"), field.data_type().clone(), field.is_nullable()));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let label = format!("StreamAggregate: {}", source.describe(&aggregation.filter));
    let job = Arc::new(Job {
        is_large: source.most_rows(&scan.filters) >= BLOCKING_ROWS,
        stream: source.stream.clone(),
        env: source.env.clone(),
        schema: schema.clone(),
        aggregation,
        functions,
    });
    let leaf = Leaf::new(label, schema, 1, 1000, move |_| {
        let job = job.clone();
        Box::new(std::iter::once_with(move || crate::blocking(job.is_large, || job.run())))
    });
    let columns = aggregate.schema.iter().enumerate();
    let columns = columns.map(|(position, (qualifier, field))| {
        ident(format!("c{position}")).alias_qualified(qualifier.cloned(), field.name())
    });
    Ok(Some(LogicalPlanBuilder::scan("kernel", provider_as_source(Arc::new(leaf)), None)?.project(columns)?.build()?))
}

fn key(expr: &Expr, source: &StreamSource) -> Option<Key> {
    let definition = &source.stream.definition;
    if let Some((call, [Expr::Literal(ScalarValue::Utf8(Some(unit)), _), time])) = Call::of(expr)
        && call.name() == "date_trunc"
        && matches!(source.attribute(time)?, Attribute::Stored(column) if column == definition.layout.time)
    {
        let (_, width) =
            [("hour", HOUR), ("minute", MINUTE)].into_iter().find(|(name, _)| unit_name(unit) == Some(name))?;
        return Some(Key::Time(Arc::new(Cut::new(width, source.env.locale().zone))));
    }
    match source.attribute(expr)? {
        Attribute::Cut(cut) => Some(Key::Time(Arc::new(cut))),
        // Floats have two zeros that are equal and look different.
        Attribute::Stored(column) => (!definition.columns[column].data_type.is_float()).then_some(Key::Column(column)),
    }
}

fn function(expr: &Expr, source: &StreamSource) -> Option<Function> {
    let Expr::AggregateFunction(aggregate) = expr else { return None };
    let params = &aggregate.params;
    let [operand] = params.args.as_slice() else { return None };
    if params.distinct || params.filter.is_some() {
        return None;
    }
    if aggregate.func.name() == "count" && operand.as_literal().is_some_and(|value| !value.is_null()) {
        return Some(Function { measure: Measure::Rows, input: Type::Int8, top_k: None });
    }
    let definition = &source.stream.definition;
    let reduction = Reduction::named(aggregate.func.name());
    // A sum widens its values first, which the kernel's own sum makes needless.
    let column = match (Call::of(operand), reduction) {
        (Some((call, [column])), Some(Reduction::Sum | Reduction::WideSum))
            if call.name() == "::"
                && Reduction::WideSum.types(&call.types[0]).is_ok_and(|(input, _)| input == call.returns) =>
        {
            column
        }
        _ => operand,
    };
    let Attribute::Stored(position) = source.attribute(column)? else { return None };
    let input = definition.columns[position].data_type.clone();
    let top_k = aggregate.func.inner().downcast_ref::<TopK>().cloned();
    let measure = match reduction {
        None if top_k.is_some() && Some(position) == definition.layout.keywords => Measure::Terms,
        None if aggregate.func.name() == "count" && Some(position) != definition.layout.location => {
            Measure::Count(position)
        }
        _ if !Measure::takes(&input) => return None,
        Some(Reduction::Min) => Measure::Min(position),
        Some(Reduction::Max) => Measure::Max(position),
        Some(_) if input != Type::Float4 || column != operand => Measure::Sum(position),
        _ => return None,
    };
    Some(Function { measure, input, top_k })
}

struct Job {
    aggregation: Aggregation,
    functions: Vec<Function>,
    stream: Arc<Stream>,
    schema: SchemaRef,
    is_large: bool,
    env: Arc<Env>,
}

impl Job {
    fn run(&self) -> Result<RecordBatch> {
        let Groups { keys, states } = self.aggregation.run(&self.stream, &|| self.env.cancel.is_cancelled())?;
        let types = self.schema.fields().iter().map(|field| type_of(field.data_type())).collect::<Result<Vec<_>>>()?;
        let (key_types, function_types) = types.split_at(keys.len());
        let keys =
            keys.into_iter().zip(&self.aggregation.keys).zip(key_types).map(|((array, key), data_type)| match key {
                Key::Column(_) => Ok(array),
                Key::Time(_) => ColumnBuilder::collect(
                    data_type,
                    array.as_primitive::<Int64Type>().iter().map(|label| Ok(label.into())),
                ),
            });
        let results = self.functions.iter().zip(function_types).enumerate().map(|(position, (function, data_type))| {
            ColumnBuilder::collect(
                data_type,
                states.iter().map(|group| self.finish(&group[position], function, data_type)),
            )
        });
        batch_of(self.schema.clone(), keys.chain(results).collect::<Result<Vec<ArrayRef>>>()?, states.len())
    }

    fn finish(&self, state: &Partial, function: &Function, output: &Type) -> Result<Value<'static>> {
        let exact = |digits: i128| match (&function.input, output) {
            (Type::Numeric(Some((_, scale))), _) => Ok(BigDecimal::new(digits.into(), (*scale).into()).into()),
            _ => Value::from(BigDecimal::from(digits)).cast(
                &Type::NUMERIC,
                if output.is_number() { output } else { &Type::Int8 },
                Coercion::Assignment,
                &self.env.locale(),
            ),
        };
        Ok(match state {
            Partial::Count(count) => (*count as i64).into(),
            Partial::ExactSum { count: 0, .. } | Partial::FloatSum { count: 0, .. } => Value::Null,
            Partial::ExactSum { sum, .. } => exact(*sum)?,
            Partial::FloatSum { sum, .. } => Value::Float(*sum).fit(output)?,
            Partial::ExactExtreme { value, .. } => value.map(exact).transpose()?.into(),
            Partial::FloatExtreme { value, .. } => (*value).into(),
            Partial::Terms(counts) => match &function.top_k {
                Some(top_k) => top_k.finish(counts),
                None => bail!(InternalError, "only TopK counts terms"),
            },
        })
    }
}
