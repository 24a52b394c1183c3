//! A stream as a DataFusion table, with its `date`, `hour` and `minute`, and perhaps a window.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DataFusionError;
use datafusion::datasource::DefaultTableSource;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use stardb_storage::aggregate::TimeBucketing;
use stardb_storage::space::CellRanges;
use stardb_storage::{
    self as storage, CommitNumber, Filter, FirstRows, Micros, OpenSegment, Segment, Stream, StreamDefinition, Type,
};
use stardb_syntax::Window;
use stardb_types::value::datetime::{DAY, HOUR, MINUTE, SECOND};
use stardb_types::value::{ColumnBuilder, Zone};
use stardb_types::{Result, bail, batch_of};

use super::leaf::{Batches, LeafSource};
use super::{IndexCondition, combined, conditions};
use crate::PlanContext;
use crate::scan::TimeWindow;
use crate::scan::remote::{ScanKind, StreamAccess};
use arrow::array::Int64Array;
use stardb_storage::Arrival;

const BATCH_ROWS: usize = 16_384;
/// The row estimate for a remote stream. It is more than any table has, so that a join does not build on the stream.
const REMOTE_ROWS: usize = 1 << 30;
/// An implied condition is tested if at most one row in so many meets it.
const IMPLIED_SELECTIVITY: usize = 4;
const TRUNCATIONS: [(&str, Micros); 3] = [("date", DAY), ("hour", HOUR), ("minute", MINUTE)];

fn truncations(stream: &StreamDefinition) -> impl Iterator<Item = (&str, Micros)> {
    TRUNCATIONS.into_iter().filter(|(name, _)| stream.columns.iter().all(|column| column.name != *name))
}

/// Truncates the event time to its day, hour or minute in a time zone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TimeTruncation {
    pub width: Micros,
    zone: Zone,
}

impl TimeTruncation {
    pub fn new(width: Micros, zone: Zone) -> Self {
        Self { width, zone }
    }

    pub fn data_type(&self) -> Type {
        if self.width == DAY { Type::Date } else { Type::Timestamptz }
    }

    pub fn labels(&self, times: impl Iterator<Item = Micros>) -> Result<ArrayRef> {
        ColumnBuilder::collect(&self.data_type(), times.map(|time| Ok(self.label(time).into())))
    }

    fn label(&self, time: Micros) -> i64 {
        let local = self.zone.to_local(time);
        if self.width == DAY { local.div_euclid(DAY) } else { time - local.rem_euclid(self.width) }
    }
}

impl TimeBucketing for TimeTruncation {
    fn bucket(&self, time: Micros) -> (i64, Micros) {
        let end = time + self.width - self.zone.to_local(time).rem_euclid(self.width);
        let offset_holds = self.zone.offset_at(end - 1) == self.zone.offset_at(time);
        // Offsets change on a whole second.
        (self.label(time), if offset_holds { end } else { time + SECOND - time.rem_euclid(SECOND) })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Attribute {
    Stored(usize),
    Truncated(TimeTruncation),
    /// These two are a row's arrival, by which DELETE and UPDATE name it.
    Commit,
    Ordinal,
}

impl Attribute {
    /// The stored column that the attribute is, or is computed from.
    pub fn column(&self, stream: &StreamDefinition) -> usize {
        if let Self::Stored(column) = self { *column } else { stream.indexed.time }
    }

    pub fn truncation(&self) -> Option<TimeTruncation> {
        if let Self::Truncated(truncation) = self { Some(*truncation) } else { None }
    }

    pub fn data_type(&self, stream: &StreamDefinition) -> DataType {
        match self {
            Self::Stored(column) => stream.columns[*column].data_type.arrow(),
            Self::Truncated(truncation) => truncation.data_type().arrow(),
            Self::Commit | Self::Ordinal => DataType::Int64,
        }
    }

    pub fn read(&self, stream: &StreamDefinition, segment: &OpenSegment, rows: &[u32]) -> Result<ArrayRef> {
        let arrivals = |number: fn(Arrival) -> i64| -> Result<ArrayRef> {
            Ok(Arc::new(Int64Array::from_iter_values(segment.arrivals_of(rows)?.into_iter().map(number))))
        };
        match self {
            Self::Stored(column) => Ok(segment.read(*column, &stream.columns, rows)?),
            Self::Truncated(truncation) => truncation.labels(segment.times_of(rows)?.into_iter()),
            Self::Commit => arrivals(|arrival| arrival.commit.0 as i64),
            Self::Ordinal => arrivals(|arrival| arrival.ordinal.into()),
        }
    }
}

#[derive(Debug, Clone)]
pub struct StreamSource {
    pub stream: Arc<Stream>,
    pub context: Arc<PlanContext>,
    pub attributes: Vec<Attribute>,
    pub window: Option<Window>,
    /// The columns that the window is partitioned by.
    pub partition: Vec<usize>,
    /// A filter that a scan starts from, and the pushed conditions that it has already.
    narrower: Option<(Filter, Vec<Expr>)>,
    /// What a row must meet to have any effect on the rest of the plan.
    implied: Arc<Filter>,
    schema: SchemaRef,
}

impl StreamSource {
    pub fn new(stream: Arc<Stream>, window: Option<Window>, context: &Arc<PlanContext>) -> Result<Self> {
        let position_of = |name: &String| match stream.definition.columns.iter().position(|column| column.name == *name)
        {
            Some(position) => Ok(position),
            None => bail!(UndefinedColumn, "column \"{name}\" of stream \"{}\" does not exist", stream.definition.name),
        };
        let mut partition = match &window {
            Some(Window::Rows { partition, .. }) => partition.iter().map(position_of).collect::<Result<_>>()?,
            _ => Vec::new(),
        };
        partition.sort_unstable();
        partition.dedup();
        let columns = stream.definition.columns.iter().enumerate();
        let truncations = truncations(&stream.definition).map(|(name, width)| {
            let truncation = TimeTruncation::new(width, context.eval.locale().zone);
            (Attribute::Truncated(truncation), Field::new(name, truncation.data_type().arrow(), true))
        });
        let (attributes, fields): (_, Vec<_>) =
            columns.map(|(position, column)| (Attribute::Stored(position), column.field())).chain(truncations).unzip();
        Ok(Self {
            stream,
            context: context.clone(),
            attributes,
            window,
            partition,
            narrower: None,
            implied: Arc::new(Filter::new(CellRanges::all())),
            schema: Arc::new(Schema::new(fields)),
        })
    }

    /// The same with two more attributes, which no statement can name: the commit and the ordinal of each row.
    pub fn with_arrivals(mut self) -> Self {
        let added = ["\0commit", "\0ordinal"].map(|name| Arc::new(Field::new(name, DataType::Int64, true)));
        self.attributes.extend([Attribute::Commit, Attribute::Ordinal]);
        self.schema = Arc::new(Schema::new([self.schema.fields(), &added[..]].concat()));
        self
    }

    /// The same for a scan whose pushed conditions, and some of those above it, make up a filter.
    pub(crate) fn with_filter(&self, filter: Filter, pushed: &[Expr]) -> Self {
        Self { narrower: Some((filter, pushed.to_vec())), ..self.clone() }
    }

    /// The same with a condition that the rest of the plan implies, unless testing that would cost more than it saves.
    pub(crate) fn with_implied(&self, condition: &Expr) -> Option<Self> {
        let mut implied = Filter::clone(&self.implied);
        let known = implied.conditions.len();
        self.narrow(&mut implied, condition).ok()?;
        let largest = self.stream.segments().max_by_key(|segment| segment.rows()).map(Segment::open);
        let is_selective =
            |test| largest.as_ref().is_none_or(|sample| sample.passes_few(test, IMPLIED_SELECTIVITY).unwrap_or(false));
        let is_worthwhile = implied.conditions[known..].iter().all(is_selective);
        is_worthwhile.then(|| Self { implied: Arc::new(implied), ..self.clone() })
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
    }

    /// The attribute that an expression names, if the expression is a column of the scan.
    pub fn attribute(&self, expr: &Expr) -> Option<Attribute> {
        Some(self.attributes[self.schema.index_of(&expr.try_as_col()?.name).ok()?])
    }

    /// Whether the window, if there is one, is only a filter on each row's event time. ROWS and NOW windows are not.
    pub fn window_is_time_filter(&self) -> bool {
        !matches!(self.window, Some(Window::Rows { .. } | Window::Now))
    }

    /// The event times that the window can contain.
    pub fn time_window(&self) -> TimeWindow {
        let window = TimeWindow::of(self.window.as_ref());
        match self.window {
            // Between two instants the window is that of the earlier one.
            Some(Window::Slide { step, .. }) if !self.context.is_continuous => {
                window.earlier_by(self.context.eval.statement_time.rem_euclid(step))
            }
            _ => window,
        }
    }

    pub fn index_conditions(&self, pushed: &[Expr]) -> Vec<IndexCondition> {
        pushed.iter().filter_map(|expr| Some(conditions::recognise(expr, self)?.index_condition)).collect()
    }

    /// The filter for conditions that were pushed down, for the window's times and for the retention.
    pub fn filter(&self, pushed: &[Expr]) -> Result<Filter> {
        let mut filter = Filter::clone(&self.implied);
        if !self.context.is_continuous {
            filter.narrow_times(self.stream.horizon(self.context.eval.statement_time)..=self.context.latest_time);
            filter.narrow_times(self.time_window().at(self.context.eval.statement_time));
        }
        pushed.iter().try_for_each(|expr| self.narrow(&mut filter, expr).map(drop))?;
        Ok(filter)
    }

    /// Adds to a filter what storage can test of a condition, and returns whether that is all of it.
    pub(crate) fn narrow(&self, filter: &mut Filter, expr: &Expr) -> Result<bool> {
        if let Some(recognised) = conditions::recognise(expr, self) {
            recognised.index_condition.narrow(filter)?;
            return Ok(recognised.is_exact);
        }
        let Some(combined) = combined::recognise(expr, true, self) else { return Ok(false) };
        filter.require(combined.condition);
        Ok(combined.is_exact)
    }

    pub fn max_rows(&self, pushed: &[Expr]) -> usize {
        self.filter(pushed)
            .map_or(0, |filter| self.stream.segments_for(&filter).iter().map(|segment| segment.rows()).sum())
    }
}

/// The slots and segments that a filter's times leave.
#[derive(Default, Serialize, Deserialize)]
pub struct ScanExtent {
    slots: BTreeSet<(Micros, Micros)>,
    segments: usize,
    all_segments: usize,
    /// How many of the segments have a key index for one of its conditions.
    indexed: usize,
}

impl ScanExtent {
    pub fn of(stream: &Stream, filter: &Filter, now: Micros) -> Self {
        let segments = stream.segments_for(filter);
        let slots = segments.iter().map(|segment| stream.slot_of(segment, now)).map(|slot| (slot.start(), slot.end()));
        let indexed = segments.iter().filter(|segment| segment.has_index_for(filter)).count();
        Self { slots: slots.collect(), indexed, segments: segments.len(), all_segments: stream.segments().count() }
    }

    pub fn add(&mut self, other: Self) {
        self.slots.extend(other.slots);
        self.segments += other.segments;
        self.all_segments += other.all_segments;
        self.indexed += other.indexed;
    }
}

/// What EXPLAIN says of a scan with a filter.
pub(crate) fn describe(access: &StreamAccess, filter: &Filter, extent: Option<&ScanExtent>) -> String {
    let extent = extent.map_or(String::new(), |ScanExtent { slots, segments, all_segments, indexed }| {
        let indexed = if *indexed > 0 { format!(" with key index={indexed},") } else { String::new() };
        format!(" slots={}, segments={segments} of {all_segments},{indexed}", slots.len())
    });
    let name = &access.stream.definition.name;
    let nodes = &access.nodes;
    let mut line =
        format!("{name}, nodes={nodes:?},{extent} regions={}, terms={:?}", filter.regions.len(), filter.terms);
    for (what, count) in [("conditions", filter.conditions.len()), ("expressions", filter.expressions.len())] {
        line.extend((count > 0).then(|| format!(", {what}={count}")));
    }
    line
}

/// Reads some attributes of the matching rows.
struct Reader {
    stream: Arc<Stream>,
    filter: Filter,
    attributes: Vec<Attribute>,
    schema: SchemaRef,
    context: Arc<PlanContext>,
}

impl Reader {
    fn read(self: Arc<Self>, segment: OpenSegment, rows: Result<Vec<u32>>) -> Batches {
        let rows = match self.context.eval.check_cancelled().and(rows) {
            Ok(rows) => rows,
            Err(error) => return Box::new(std::iter::once(Err(error))),
        };
        Box::new((0..rows.len()).step_by(BATCH_ROWS).map(move |start| {
            let rows = &rows[start..rows.len().min(start + BATCH_ROWS)];
            let columns =
                self.attributes.iter().map(|attribute| attribute.read(&self.stream.definition, &segment, rows));
            batch_of(self.schema.clone(), columns.collect::<Result<_>>()?, rows.len())
        }))
    }

    /// The matching rows of a segment that were committed after some commit, if one is given.
    fn matching(self: Arc<Self>, segment: &Arc<Segment>, since: Option<CommitNumber>) -> Batches {
        let segment = segment.open();
        let rows = segment.select(&self.filter).and_then(|mut rows| {
            if let Some(since) = since {
                segment.keep_committed(&mut rows, since, CommitNumber::UNCOMMITTED)?;
            }
            Ok(rows)
        });
        self.read(segment, rows.map_err(Into::into))
    }

    fn newest(self: Arc<Self>, partition: &[usize], size: usize) -> Batches {
        let memory = self.context.runtime.memory.reservation("Window");
        match stardb_functions::blocking(true, || {
            self.stream.first_rows(
                &self.filter,
                &FirstRows::newest(&self.stream.definition, partition, size),
                &memory_watcher(&self.context, &memory),
            )
        }) {
            Ok(found) => {
                Box::new(found.into_iter().flat_map(move |(segment, rows)| self.clone().read(segment.open(), Ok(rows))))
            }
            Err(error) => Box::new(std::iter::once(Err(error.into()))),
        }
    }
}

/// Some attributes of the matching rows, or of those that were committed after some commit.
pub fn rows(
    stream: Arc<Stream>,
    filter: Filter,
    attributes: Vec<Attribute>,
    since: Option<CommitNumber>,
    schema: SchemaRef,
    context: Arc<PlanContext>,
) -> Batches {
    let mut segments = stream.segments_for(&filter);
    segments.retain(|segment| since.is_none_or(|since| segment.may_be_after(since)));
    let reader = Arc::new(Reader { stream, filter, attributes, schema, context });
    Box::new(segments.into_iter().flat_map(move |segment| reader.clone().matching(&segment, since)))
}

/// A watcher that charges storage's allocations to the query's reservation, and fails once the query is cancelled.
pub fn memory_watcher(
    context: &PlanContext,
    memory: &MemoryReservation,
) -> impl Fn(usize) -> storage::Result<()> + Sync {
    |bytes| match context.eval.cancel.is_cancelled() {
        true => Err(storage::Error::Cancelled),
        false => memory.try_grow(bytes).map_err(|_| storage::Error::QueryOutOfMemory),
    }
}

#[async_trait]
impl TableProvider for StreamSource {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>, DataFusionError> {
        let use_indexes = self.context.eval.settings.is_on("star.use_indexes");
        let is_exact = |expr: &Expr| match conditions::recognise(expr, self) {
            Some(condition) => Some(condition.is_exact),
            None => combined::recognise(expr, true, self).map(|combined| combined.is_exact),
        };
        let support = |expr: &&Expr| match use_indexes.then(|| is_exact(expr)).flatten() {
            Some(true) => TableProviderFilterPushDown::Exact,
            Some(false) => TableProviderFilterPushDown::Inexact,
            None => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
        let columns = projection.cloned().unwrap_or_else(|| (0..self.attributes.len()).collect());
        let (mut filter, known) =
            self.narrower.clone().map_or_else(|| self.filter(&[]).map(|all| (all, Vec::new())), Ok)?;
        for condition in filters.iter().filter(|condition| !known.contains(condition)) {
            self.narrow(&mut filter, condition)?;
        }
        let access = StreamAccess::to(&self.stream, &filter, &self.context);
        let reader = Arc::new(Reader {
            stream: access.stream.clone(),
            filter: Filter { cells: access.cells.clone(), ..filter },
            attributes: columns.iter().map(|column| self.attributes[*column]).collect(),
            schema: Arc::new(self.schema.project(&columns)?),
            context: self.context.clone(),
        });
        let mut segments = reader.stream.segments_for(&reader.filter);
        let mut since = None;
        let mut remote = access.remote.clone();
        if self.window == Some(Window::Now) {
            since = self.context.since;
            segments.retain(|segment| since.is_some_and(|since| segment.may_be_after(since)));
            if since.is_none() {
                remote = None;
            }
        }
        let rows = if remote.is_some() { REMOTE_ROWS } else { segments.iter().map(|segment| segment.rows()).sum() };
        let described = reader.clone();
        let label = move || {
            let Reader { stream, filter, context, .. } = &*described;
            let extent = access.remote.is_none().then(|| ScanExtent::of(stream, filter, context.eval.statement_time));
            format!("StreamScan: {}", describe(&access, filter, extent.as_ref()))
        };
        if let Some(Window::Rows { size, .. }) = self.window {
            let partition = self.partition.clone();
            let schema = reader.schema.clone();
            let rows = if partition.is_empty() { rows.min(size) } else { rows };
            let label = move || format!("{}, newest rows={size}", label());
            return Ok(Arc::new(LeafSource::new(label, schema, 1, rows, move |_| {
                reader.clone().newest(&partition, size)
            })));
        }
        if let Some(remote) = remote {
            return Ok(Arc::new(LeafSource::of_streams(label, reader.schema.clone(), 1, rows, move |_| {
                let mut attributes = reader.attributes.clone();
                let schema = reader.schema.clone();
                // A scan without columns still sends one column, which carries the number of rows.
                if attributes.is_empty() {
                    attributes.push(Attribute::Stored(reader.stream.definition.indexed.time));
                }
                let named = move |batch: RecordBatch| {
                    batch_of(schema.clone(), batch.columns()[..schema.fields().len()].to_vec(), batch.num_rows())
                };
                remote
                    .start(&reader.filter, ScanKind::Scan { attributes, since })
                    .map(move |batch| named(batch?))
                    .boxed()
            })));
        }
        let partitions = state.config().target_partitions().min(segments.len()).max(1);
        Ok(Arc::new(LeafSource::new(label, reader.schema.clone(), partitions, rows, move |partition| {
            let share: Vec<_> = segments.iter().skip(partition).step_by(partitions).cloned().collect();
            let reader = reader.clone();
            Box::new(share.into_iter().flat_map(move |segment| reader.clone().matching(&segment, since)))
        })))
    }
}
