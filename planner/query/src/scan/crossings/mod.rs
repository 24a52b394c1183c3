//! The rows of `crossings`: each time that a key of a stream enters or leaves a zone, in the order of the positions.

mod rule;

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Field, Int64Type, Schema, SchemaRef, TimestampMicrosecondType};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::DefaultTableSource;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType, ident};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{StreamExt, TryStreamExt, stream};
use rayon::slice::ParallelSliceMut;
use stardb_storage::aggregate::ValueNumbering;
use stardb_storage::{Micros, Type};
use stardb_types::value::{ColumnBuilder, Value};
use stardb_types::{Error, Result, batch_of, width};

pub use self::rule::{CrossingRule, Visits, Whereabouts};
use super::{Attribute, LeafSource, StreamSource};

const COLUMNS: [&str; 5] = ["key", "time", "loc", "zone", "event"];
/// Each batch of the result comes from this many positions.
const BATCH_POSITIONS: usize = 16_384;
/// About how many positions are sorted at once. Tests meet many stretches too.
const STRETCH_POSITIONS: usize = if cfg!(debug_assertions) { 8 } else { 1 << 18 };
/// What a key's number and visits take.
const KEY_BYTES: usize = 96;

#[derive(Debug, Clone)]
pub struct CrossingsSource {
    pub positions: StreamSource,
    /// The key, the time, the place, the commit and the ordinal of each position.
    pub attributes: [Attribute; 5],
    pub rule: CrossingRule,
    pub types: [Type; 5],
    schema: SchemaRef,
}

/// A position's time and arrival, by which it is sorted, and its batch and row.
type Position = (Micros, u64, u32, u32, u32);

/// Follows the positions, of which it holds one stretch of time.
struct Replay {
    source: CrossingsSource,
    /// The scans of the later stretches.
    scans: std::vec::IntoIter<Arc<dyn ExecutionPlan>>,
    task: Arc<TaskContext>,
    batches: Vec<RecordBatch>,
    /// For each batch, the numbers of its rows' keys, and where the rows are.
    keys: Vec<Vec<(u32, Whereabouts)>>,
    numbering: ValueNumbering,
    positions: std::vec::IntoIter<Position>,
    visits: Vec<Visits>,
    memory: MemoryReservation,
}

impl CrossingsSource {
    pub fn new(positions: StreamSource, key: usize, location: usize, rule: CrossingRule) -> Self {
        let definition = positions.stream.definition.clone();
        let stored = [key, definition.indexed.time, location];
        let [key_type, time_type, place_type] = stored.map(|column| definition.columns[column].data_type.clone());
        let types = [key_type, time_type, place_type, rule.zone_type().clone(), Type::Text];
        let fields = COLUMNS.iter().zip(&types).map(|(name, data_type)| Field::new(*name, data_type.arrow(), true));
        let [key, time, place] = stored.map(Attribute::Stored);
        Self {
            positions: positions.with_arrivals(),
            attributes: [key, time, place, Attribute::Commit, Attribute::Ordinal],
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            types,
            rule,
        }
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
    }

    /// A condition on the key alone as one on the stream, since no key's events depend on another's.
    fn on_positions(&self, condition: &Expr) -> Option<Expr> {
        let definition = &self.positions.stream.definition;
        let key = &definition.columns[self.attributes[0].column(definition)].name;
        let renamed = condition.clone().transform_up(|part| match &part {
            Expr::Column(column) if column.name == COLUMNS[0] => Ok(Transformed::yes(ident(key))),
            Expr::Column(_) => Err(Error::internal("the condition has another column").into()),
            _ => Ok(Transformed::no(part)),
        });
        Some(renamed.ok()?.data)
    }

    /// Splits all time into stretches, in each of which this node has about [`STRETCH_POSITIONS`] rows.
    fn stretches(&self) -> Vec<RangeInclusive<Micros>> {
        let mut segments = Vec::from_iter(self.positions.stream.segments());
        segments.sort_by_key(|segment| *segment.span().start());
        let mut starts = vec![Micros::MIN];
        let mut rows = 0;
        for segment in segments {
            if rows >= STRETCH_POSITIONS {
                starts.push(*segment.span().start());
                rows = 0;
            }
            rows += segment.rows();
        }
        starts.dedup();
        let ends = starts.iter().skip(1).map(|next| next - 1).chain([Micros::MAX]);
        starts.iter().zip(ends).map(|(start, end)| *start..=end).collect()
    }
}

impl Replay {
    async fn read(&mut self, scan: Arc<dyn ExecutionPlan>) -> Result<()> {
        self.batches.clear();
        self.keys.clear();
        self.memory.try_resize(self.visits.len() * KEY_BYTES)?;
        let mut input = execute_stream(scan, self.task.clone())?;
        let mut positions = Vec::new();
        while let Some(batch) = input.try_next().await? {
            self.memory
                .try_grow(width::columns_bytes(batch.columns()) + 2 * batch.num_rows() * size_of::<Position>())?;
            let times = batch.column(1).as_primitive::<TimestampMicrosecondType>().values();
            let [commits, ordinals] = [3, 4].map(|column| batch.column(column).as_primitive::<Int64Type>().values());
            let placed = (0..batch.num_rows()).filter(|row| batch.column(2).is_valid(*row));
            let number = self.batches.len() as u32;
            positions
                .extend(placed.map(|row| (times[row], commits[row] as u64, ordinals[row] as u32, number, row as u32)));
            let keys = self.numbering.number(&stardb_storage::canonical_values(batch.column(0)))?;
            self.visits.resize_with(self.numbering.count(), Visits::default);
            let places = self.source.rule.locate(batch.column(2).as_binary())?;
            self.keys.push(keys.into_iter().zip(places).collect());
            self.batches.push(batch.project(&[0, 2])?);
        }
        stardb_functions::blocking(positions.len() > BATCH_POSITIONS, || positions.par_sort_unstable());
        self.positions = positions.into_iter();
        Ok(())
    }

    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        while self.positions.len() == 0 {
            let Some(scan) = self.scans.next() else { return Ok(None) };
            self.read(scan).await?;
        }
        Ok(Some((self.next_batch()?, self)))
    }

    fn next_batch(&mut self) -> Result<RecordBatch> {
        let CrossingsSource { positions: source, rule, types, schema, .. } = &self.source;
        source.context.eval.check_cancelled()?;
        let mut columns = types.each_ref().map(|data_type| ColumnBuilder::new(data_type, 0));
        let mut count = 0;
        for (time, _, _, batch, row) in self.positions.by_ref().take(BATCH_POSITIONS) {
            let (key, whereabouts) = self.keys[batch as usize][row as usize];
            let visits = &mut self.visits[key as usize];
            if rule.stays(visits, whereabouts) {
                continue;
            }
            let batch = &self.batches[batch as usize];
            rule.step(visits, time, batch.column(1).as_binary::<i64>().value(row as usize), &mut |crossing| {
                count += 1;
                let key = Value::at(batch.column(0), row as usize);
                columns
                    .iter_mut()
                    .zip([&key].into_iter().chain(&crossing))
                    .try_for_each(|(column, value)| column.push(value))
            })?;
        }
        batch_of(schema.clone(), columns.into_iter().map(ColumnBuilder::finish).collect(), count)
    }
}

#[async_trait]
impl TableProvider for CrossingsSource {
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
        let context = &self.positions.context;
        let narrows = !context.is_continuous && context.eval.settings.is_on("star.use_indexes");
        let support = |condition: &&Expr| match self.on_positions(condition) {
            Some(_) if narrows => TableProviderFilterPushDown::Inexact,
            _ => TableProviderFilterPushDown::Unsupported,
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
        let position_of = |wanted: &Attribute| self.positions.attributes.iter().position(|known| known == wanted);
        let read = Vec::from_iter(self.attributes.iter().filter_map(position_of));
        let conditions = Vec::from_iter(filters.iter().filter_map(|condition| self.on_positions(condition)));
        let mut scans = Vec::new();
        for times in self.stretches() {
            let mut filter = self.positions.filter(&[])?;
            filter.narrow_times(times);
            scans.push(self.positions.with_filter(filter, &[]).scan(state, Some(&read), &conditions, None).await?);
        }
        let kept = projection.cloned().unwrap_or_else(|| (0..COLUMNS.len()).collect());
        let schema = Arc::new(self.schema.project(&kept)?);
        let label = format!("{:?}, of {}", self.rule, self.positions.stream.definition.name);
        let rows = self.positions.max_rows(&conditions);
        let source = self.clone();
        let task = state.task_ctx();
        Ok(Arc::new(LeafSource::of_streams(
            move || label.clone(),
            schema,
            1,
            rows,
            move |_| {
                let kept = kept.clone();
                let replay = ValueNumbering::new(&source.types[0]).map(|numbering| Replay {
                    source: source.clone(),
                    scans: scans.clone().into_iter(),
                    task: task.clone(),
                    batches: Vec::new(),
                    keys: Vec::new(),
                    numbering,
                    positions: Default::default(),
                    visits: Vec::new(),
                    memory: source.positions.context.runtime.memory.reservation("Crossings"),
                });
                let batches = replay.map(|replay| stream::try_unfold(replay, Replay::next)).map_err(Error::from);
                stream::iter([batches]).try_flatten().map(move |batch| Ok(batch?.project(&kept)?)).boxed()
            },
        )))
    }
}
