//! Reads just the rows of a stream that a plan needs, if those are few: the first in some order, the first of each
//! key, the nearest, or the few that match.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_empty_array};
use arrow::compute::{concat, filter};
use arrow::datatypes::{Float64Type, SchemaRef};
use datafusion::common::Column;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, SortExpr};
use stardb_functions::function::Call;
use stardb_functions::scalar::order::CANONICAL;
use stardb_storage::parallel::Helpers;
use stardb_storage::rank::has_ranks;
use stardb_storage::{Filter, FirstRows, Segment, Selected, Stream};
use stardb_types::{Error, Result, batch_of, width};

use super::flatten::{Flat, substitute};
use super::input::StreamInput;
use super::job::is_long;
use super::sent;
use crate::PlanContext;
use crate::execution::evaluate::{Evaluator, is_portable};
use crate::execution::expression::numbered_fields;
use crate::execution::nearest::Nearest;
use crate::scan::remote::StreamAccess;
use crate::scan::source::{ScanExtent, describe, memory_watcher};
use crate::scan::{Attribute, StreamSource};

/// More rows than this are left to the general plan, which streams them.
const FEW_ROWS: usize = 16_384;
/// The same for their size, and for the number of rows that are wanted in some order.
const FEW_BYTES: usize = 8 << 20;
const MAX_FIRST_ROWS: usize = 100_000;

enum Choice {
    First(FirstRows),
    Nearest(Box<Nearest>),
    /// Any so many of the matching rows, or all of them if they are few.
    Few(usize),
}

pub(crate) struct Selection {
    access: StreamAccess,
    filter: Filter,
    /// The conditions that are tested once the rows have been read.
    rechecks: Vec<Expr>,
    choice: Choice,
    outputs: Vec<Expr>,
    attributes: HashMap<String, Attribute>,
    pub schema: SchemaRef,
    context: Arc<PlanContext>,
}

/// A plan that is a filtered scan of one stream.
struct Scanned<'a> {
    plan: &'a LogicalPlan,
    input: StreamInput<'a>,
    columns: Vec<Expr>,
    rest: Vec<Expr>,
}

impl<'a> Scanned<'a> {
    fn of(plan: &'a LogicalPlan, context: &PlanContext) -> Option<Self> {
        let mut flat = Flat::default();
        let columns = flat.add(plan, context)?;
        let [scan] = flat.scans[..] else { return None };
        let mut input = StreamInput::new(StreamSource::of(scan).filter(|source| !source.context.is_continuous)?, 0)?;
        let rest = input.narrow(flat.conditions)?;
        Some(Self { plan, input, columns, rest })
    }

    fn flatten(&self, expr: &Expr) -> Option<Expr> {
        substitute(expr, self.plan.schema(), &self.columns, &self.input.source.context)
    }

    /// The stored column that a key is. Storage takes equal values for equal by itself.
    fn column(&self, key: &Expr) -> Option<usize> {
        let key = self.flatten(key)?;
        let key = match Call::of(&key) {
            Some((call, [inner])) if call.name() == CANONICAL => inner,
            _ => &key,
        };
        if let Attribute::Stored(position) = self.input.source.attribute(key)? { Some(position) } else { None }
    }

    fn first_rows(&self, partition: Vec<usize>, order: &[SortExpr], count: usize) -> Option<FirstRows> {
        let SortExpr { expr, asc, nulls_first } = order.first()?;
        let column = self.column(expr)?;
        has_ranks(&self.input.source.stream.definition.columns[column].data_type).then_some(FirstRows {
            partition,
            column,
            is_descending: !asc,
            nulls_first: *nulls_first,
            count,
            keeps_ties: order.len() > 1,
        })
    }

    fn choose(mut self, choice: Choice) -> Option<Selection> {
        let source = self.input.source;
        let rechecks = if matches!(choice, Choice::Few(_)) { std::mem::take(&mut self.rest) } else { Vec::new() };
        self.input.require(&self.rest)?;
        let access = StreamAccess::to(&source.stream, &self.input.filter, &source.context);
        let filter = Filter { cells: access.cells.clone(), ..self.input.filter };
        let can_be_sent = || {
            matches!(choice, Choice::First(_))
                && (filter.expressions.is_empty() || sent::encode(&filter.expressions).is_some())
        };
        let exprs = || self.columns.iter().chain(&rechecks);
        if !(access.is_local(&filter) || can_be_sent()) || !exprs().all(is_portable) {
            return None;
        }
        let location = if let Choice::Nearest(nearest) = &choice { Some(&nearest.key) } else { None };
        let attribute = |column: &Column| Some((column.name.clone(), source.attribute(&column.clone().into())?));
        let attributes = exprs().chain(location).flat_map(Expr::column_refs).map(attribute).collect::<Option<_>>()?;
        Some(Selection {
            access,
            filter,
            rechecks,
            choice,
            outputs: self.columns,
            attributes,
            schema: numbered_fields(self.plan.schema()),
            context: source.context.clone(),
        })
    }
}

impl Selection {
    /// Rows of a plan among which are the first `count` in some order.
    pub fn first(plan: &LogicalPlan, order: &[SortExpr], count: usize, context: &PlanContext) -> Option<Self> {
        let scanned = Scanned::of(plan, context).filter(|_| count <= MAX_FIRST_ROWS)?;
        let choice = match scanned.first_rows(Vec::new(), order, count) {
            Some(order) => Choice::First(order),
            None => {
                let key = order.first().filter(|key| key.asc && !key.nulls_first)?;
                Choice::Nearest(Box::new(Nearest::of(scanned.flatten(&key.expr)?, count, scanned.input.source)?))
            }
        };
        scanned.choose(choice)
    }

    /// For the aggregate that DISTINCT ON is planned as: its own rows and `true`, or else enough of its input's rows.
    pub fn first_of_each(aggregate: &Aggregate, context: &PlanContext) -> Option<(Self, bool)> {
        let mut order = None;
        let mut values = Vec::new();
        for call in &aggregate.aggr_expr {
            let Expr::AggregateFunction(call) = call.clone().unalias() else { return None };
            let is_plain = call.func.name() == "first_value" && call.params.filter.is_none();
            if !is_plain || *order.get_or_insert_with(|| call.params.order_by.clone()) != call.params.order_by {
                return None;
            }
            values.extend(call.params.args);
        }
        let order = order.filter(|_| !aggregate.group_expr.is_empty())?;
        let mut scanned = Scanned::of(&aggregate.input, context)?;
        let partition = aggregate.group_expr.iter().map(|key| scanned.column(key)).collect::<Option<_>>()?;
        let choice = Choice::First(scanned.first_rows(partition, &order, 1)?);
        if order.len() > 1 {
            return Some((scanned.choose(choice)?, false));
        }
        let outputs = aggregate.group_expr.iter().chain(&values).map(|expr| scanned.flatten(expr));
        scanned.columns = outputs.collect::<Option<_>>()?;
        Some((Self { schema: numbered_fields(&aggregate.schema), ..scanned.choose(choice)? }, true))
    }

    /// Rows of a plan among which are the first `count` of each partition, and with `keeps_ties` their peers.
    pub fn first_of_partitions(
        plan: &LogicalPlan,
        (partition, order): (&[Expr], &[SortExpr]),
        (count, keeps_ties): (usize, bool),
        context: &PlanContext,
    ) -> Option<Self> {
        let scanned = Scanned::of(plan, context).filter(|_| count <= MAX_FIRST_ROWS)?;
        let partition = partition.iter().map(|key| scanned.column(key)).collect::<Option<_>>()?;
        let mut first = scanned.first_rows(partition, order, count)?;
        first.keeps_ties |= keeps_ties;
        scanned.choose(Choice::First(first))
    }

    /// The rows of a plan, or any `wanted` of them. Running it gives up if they are many.
    pub fn few(plan: &LogicalPlan, wanted: Option<usize>, context: &PlanContext) -> Option<Self> {
        let scanned = Scanned::of(plan, context)?;
        let wanted = wanted.filter(|wanted| *wanted <= FEW_ROWS && scanned.rest.is_empty());
        let selection = scanned.choose(Choice::Few(wanted.unwrap_or(usize::MAX)))?;
        let Filter { terms, conditions, regions, .. } = &selection.filter;
        let is_narrowed = wanted.is_some() || !(terms.is_empty() && conditions.is_empty() && regions.is_empty());
        let surely_matching = selection.stream().segments().filter(|segment| {
            selection.filter.times.contains(segment.span().start())
                && selection.filter.times.contains(segment.span().end())
        });
        let rows: usize = surely_matching.map(|segment| segment.live_count()).sum();
        (is_narrowed || rows <= FEW_ROWS).then_some(selection)
    }

    fn stream(&self) -> &Stream {
        &self.access.stream
    }

    /// What EXPLAIN shows.
    pub fn describe(&self) -> String {
        let now = self.context.eval.statement_time;
        let extent = self.access.remote.is_none().then(|| ScanExtent::of(self.stream(), &self.filter, now));
        let choice = match &self.choice {
            Choice::First(order) if order.partition.is_empty() => format!(", first rows={}", order.count),
            Choice::First(FirstRows { count: 1, .. }) => ", first row of each key".to_owned(),
            Choice::First(order) => format!(", first rows of each key={}", order.count),
            Choice::Nearest(nearest) => format!(", nearest rows={}", nearest.count),
            Choice::Few(_) => String::new(),
        };
        format!("StreamScan: {}{choice}", describe(&self.access, &self.filter, extent.as_ref()))
    }

    /// The matching rows, or the first `wanted`. `None` if there are more than `most`.
    fn matching(&self, filter: &Filter, wanted: usize, most: usize) -> Result<Option<Selected>> {
        let helpers = if wanted == usize::MAX { self.stream().helpers(filter)? } else { Helpers::None };
        let found = AtomicUsize::new(0);
        let select = |segment: &Arc<Segment>| -> Result<_> {
            self.context.eval.check_cancelled()?;
            let left = wanted.saturating_sub(found.load(Relaxed));
            let mut rows =
                if left == 0 || found.load(Relaxed) > most { Vec::new() } else { segment.open().select(filter)? };
            rows.truncate(left);
            found.fetch_add(rows.len(), Relaxed);
            Ok((segment.clone(), rows))
        };
        let mut selected = helpers.map(&self.stream().segments_for(filter), select)?;
        selected.retain(|(_, rows)| !rows.is_empty());
        Ok((found.into_inner() <= most).then_some(selected))
    }

    fn read(&self, selected: &Selected, memory: &MemoryReservation) -> Result<ReadRows> {
        let attributes = Vec::from_iter(self.attributes.iter());
        let definition = &self.stream().definition;
        let rows = selected.iter().map(|(_, rows)| rows.len()).sum();
        let pieces = selected.iter().flat_map(|(segment, rows)| rows.chunks(FEW_ROWS).map(move |rows| (segment, rows)));
        let read = |(segment, rows): &(&Arc<Segment>, &[u32])| -> Result<Vec<ArrayRef>> {
            self.context.eval.check_cancelled()?;
            let open = segment.open();
            let arrays = attributes.iter().map(|(_, attribute)| attribute.read(definition, &open, rows));
            let arrays = arrays.collect::<Result<Vec<_>>>()?;
            // The pieces are copied into one column each, which is then sorted or filtered.
            memory.try_grow(3 * width::columns_bytes(&arrays))?;
            Ok(arrays)
        };
        let pieces =
            if rows > FEW_ROWS { Helpers::Pool } else { Helpers::None }.map(&pieces.collect::<Vec<_>>(), read)?;
        let column = |(position, (name, attribute)): (usize, &(&String, &Attribute))| {
            let arrays = Vec::from_iter(pieces.iter().map(|arrays| &*arrays[position] as &dyn Array));
            let array =
                if arrays.is_empty() { new_empty_array(&attribute.data_type(definition)) } else { concat(&arrays)? };
            Ok(((*name).clone(), array))
        };
        Ok(ReadRows { columns: attributes.iter().enumerate().map(column).collect::<Result<_>>()?, rows })
    }

    /// Searches within a growing distance, until enough rows are within it.
    fn nearest(&self, nearest: &Nearest, memory: &MemoryReservation) -> Result<Option<ReadRows>> {
        for distance in nearest.distances(self.stream(), &self.filter)? {
            let Some(selected) =
                self.matching(&nearest.filter(&self.filter, distance)?, usize::MAX, 16 * MAX_FIRST_ROWS)?
            else {
                break;
            };
            if selected.iter().map(|(_, rows)| rows.len()).sum::<usize>() < nearest.count {
                continue;
            }
            memory.free();
            let rows = self.read(&selected, memory)?;
            let distances = rows.evaluate(&nearest.key, &self.context)?;
            if distances.as_primitive::<Float64Type>().iter().flatten().filter(|own| *own <= distance).count()
                >= nearest.count
            {
                return Ok(Some(rows));
            }
        }
        Ok(None)
    }

    fn chosen(&self, memory: &MemoryReservation) -> Result<Option<ReadRows>> {
        let selected = match &self.choice {
            Choice::Nearest(nearest) => return self.nearest(nearest, memory),
            Choice::First(order) => {
                Some(self.stream().first_rows(&self.filter, order, &memory_watcher(&self.context, memory))?)
            }
            Choice::Few(wanted) => self.matching(&self.filter, *wanted, FEW_ROWS)?.filter(|selected| {
                let bytes =
                    |(segment, rows): &(Arc<Segment>, Vec<u32>)| segment.decoded_bytes() / segment.rows() * rows.len();
                selected.iter().map(bytes).sum::<usize>() <= FEW_BYTES
            }),
        };
        selected.map(|selected| self.read(&selected, memory)).transpose()
    }

    /// Whether [`Self::run`] may give up.
    pub fn is_tentative(&self) -> bool {
        matches!(self.choice, Choice::Few(_) | Choice::Nearest(_))
    }

    /// The rows, unless they are better left to the general plan. `memory` is charged for them.
    pub fn run(&self, memory: &MemoryReservation) -> Result<Option<RecordBatch>> {
        let stops_early = matches!(&self.choice, Choice::First(order) if order.partition.is_empty() && order.column == self.stream().definition.indexed.time)
            && self.filter.conditions.is_empty()
            && self.filter.expressions.is_empty();
        let is_near = matches!(self.choice, Choice::Nearest(_)) && self.filter.expressions.is_empty();
        let is_long =
            !stops_early && !is_near && is_long(self.stream(), &self.filter, !self.filter.expressions.is_empty());
        stardb_functions::blocking(is_long, || {
            let Some(mut rows) = self.chosen(memory)? else { return Ok(None) };
            for condition in &self.rechecks {
                let passed = rows.evaluate(condition, &self.context)?;
                rows.keep(passed.as_boolean_opt().ok_or_else(|| Error::internal("a condition is not boolean"))?)?;
            }
            let outputs = self.outputs.iter().map(|expr| rows.evaluate(expr, &self.context));
            batch_of(self.schema.clone(), outputs.collect::<Result<_>>()?, rows.rows).map(Some)
        })
    }
}

/// Some attributes of the chosen rows, by name.
struct ReadRows {
    columns: HashMap<String, ArrayRef>,
    rows: usize,
}

impl ReadRows {
    fn evaluate(&self, expr: &Expr, context: &PlanContext) -> Result<ArrayRef> {
        Evaluator { column: &|column| Ok(self.columns[&column.name].clone()), rows: self.rows, context }.array(expr)
    }

    fn keep(&mut self, passed: &BooleanArray) -> Result<()> {
        self.rows = passed.true_count();
        self.columns.values_mut().try_for_each(|array| filter(array, passed).map(|kept| *array = kept))?;
        Ok(())
    }
}
