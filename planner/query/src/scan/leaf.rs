//! The operator at every leaf of a plan. It yields the batches of an iterator or a stream.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Statistics};
use datafusion::datasource::DefaultTableSource;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::{StreamExt, TryStreamExt};
use stardb_storage::Relation;
use stardb_types::Result;

use super::table::TableRows;
use crate::scan::remote::BatchStream;

type DataFusionResult<T> = Result<T, DataFusionError>;
type Narrowed = Arc<dyn Fn(&[Expr]) -> Result<RecordBatch> + Send + Sync>;
pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// The rows that some work gives when they are first asked for, cut into batches.
pub(crate) fn in_batches(work: impl FnOnce() -> Result<RecordBatch> + Send + 'static) -> Batches {
    const BATCH_ROWS: usize = 16_384;
    let slices = |rows: RecordBatch| {
        let starts = (0..rows.num_rows()).step_by(BATCH_ROWS);
        starts.map(|start| Ok(rows.slice(start, BATCH_ROWS.min(rows.num_rows() - start)))).collect()
    };
    Box::new(std::iter::once_with(work).flat_map(move |rows| rows.map_or_else(|error| vec![Err(error)], slices)))
}

#[derive(Clone)]
pub struct LeafSource {
    /// Gives what EXPLAIN shows.
    label: Arc<dyn Fn() -> String + Send + Sync>,
    /// The rows, if they are at hand.
    pub(crate) batches: Option<Vec<RecordBatch>>,
    /// The table or the continuous query that the leaf reads.
    pub origin: Option<Relation>,
    /// Builds the rows once the scan's conditions are known, so that rows which fail them can be skipped.
    narrowed: Option<Narrowed>,
    /// The table, if its rows can be found by their keys.
    keyed: Option<TableRows>,
    properties: Arc<PlanProperties>,
    /// An estimate, by which a join picks the side to hold in memory.
    rows: usize,
    /// Starts one partition.
    open: Arc<dyn Fn(usize) -> BatchStream + Send + Sync>,
}

pub(crate) fn properties(schema: SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let partitioning = Partitioning::UnknownPartitioning(partitions);
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        partitioning,
        EmissionType::Incremental,
        Boundedness::Bounded,
    ))
}

impl LeafSource {
    pub fn new(
        label: impl Fn() -> String + Send + Sync + 'static,
        schema: SchemaRef,
        partitions: usize,
        rows: usize,
        open: impl Fn(usize) -> Batches + Send + Sync + 'static,
    ) -> Self {
        Self::of_streams(label, schema, partitions, rows, move |partition| {
            futures::stream::iter(open(partition)).boxed()
        })
    }

    /// A leaf whose batches arrive asynchronously.
    pub fn of_streams(
        label: impl Fn() -> String + Send + Sync + 'static,
        schema: SchemaRef,
        partitions: usize,
        rows: usize,
        open: impl Fn(usize) -> BatchStream + Send + Sync + 'static,
    ) -> Self {
        Self {
            label: Arc::new(label),
            batches: None,
            origin: None,
            narrowed: None,
            keyed: None,
            properties: properties(schema, partitions),
            rows,
            open: Arc::new(open),
        }
    }

    pub fn of_batches(name: impl fmt::Display, schema: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        let rows = batches.iter().map(RecordBatch::num_rows).sum();
        let label = format!("TableScan: {name}, rows={rows}");
        let kept = Some(batches.clone());
        let leaf =
            Self::new(move || label.clone(), schema, 1, rows, move |_| Box::new(batches.clone().into_iter().map(Ok)));
        Self { batches: kept, ..leaf }
    }

    pub fn of_relation(relation: &Relation, schema: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        Self { origin: Some(relation.clone()), ..Self::of_batches(relation.name(), schema, batches) }
    }

    pub(crate) fn with_label(self, label: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { label: Arc::new(label), ..self }
    }

    pub(crate) fn with_keys(self, rows: TableRows) -> Self {
        Self { keyed: Some(rows), ..self }
    }

    /// The table, if the leaf has just its rows.
    pub(crate) fn table(&self) -> Option<&Arc<stardb_storage::Table>> {
        self.keyed.as_ref().map(|rows| &rows.table)
    }

    /// The rows, if they are a table's or otherwise at hand.
    pub(crate) fn all_batches(&self) -> Option<Vec<RecordBatch>> {
        self.batches.clone().or_else(|| self.keyed.as_ref()?.batches().ok())
    }

    /// Whether several threads can each read a part of it.
    pub(crate) fn is_divided(&self) -> bool {
        self.properties.partitioning.partition_count() > 1
    }

    /// Rows among which are all that meet some conditions, if those give a key or an indexed value.
    pub(crate) fn by_key(&self, conditions: &[Expr]) -> Option<Vec<RecordBatch>> {
        self.keyed.as_ref()?.lookup(conditions).ok()?
    }

    pub fn with_pushdown(
        name: &str,
        schema: SchemaRef,
        rows: impl Fn(&[Expr]) -> Result<RecordBatch> + Send + Sync + 'static,
    ) -> Self {
        Self { narrowed: Some(Arc::new(rows)), batches: None, ..Self::of_batches(name, schema, Vec::new()) }
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
    }
}

impl fmt::Debug for LeafSource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Leaf")
    }
}

impl DisplayAs for LeafSource {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&(self.label)())
    }
}

#[async_trait]
impl TableProvider for LeafSource {
    fn schema(&self) -> SchemaRef {
        self.properties.eq_properties.schema().clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        let is_key_part = |filter: &Expr| self.keyed.as_ref().is_some_and(|rows| rows.key_part(filter).is_some());
        let support = |filter: &&Expr| match self.narrowed.is_some() || is_key_part(filter) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        columns: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        if let Some(rows) = &self.narrowed {
            let made = Self {
                label: self.label.clone(),
                ..Self::of_batches("", TableProvider::schema(self), vec![rows(filters)?])
            };
            return made.scan(session, columns, &[], None).await;
        }
        if let Some(keyed) = &self.keyed
            && let Some(rows) = keyed.lookup(filters)?
        {
            let name = format_args!("{} by key", keyed.table.definition.name).to_string();
            return Self::of_batches(name, TableProvider::schema(self), rows).scan(session, columns, &[], None).await;
        }
        let Some(columns) = columns.cloned() else {
            return Ok(Arc::new(self.clone()));
        };
        let schema = Arc::new(TableProvider::schema(self).project(&columns)?);
        let open = self.open.clone();
        let label = self.label.clone();
        Ok(Arc::new(Self::of_streams(
            move || label(),
            schema,
            self.properties.partitioning.partition_count(),
            self.rows,
            move |partition| {
                let columns = columns.clone();
                open(partition).map(move |batch| Ok(batch?.project(&columns)?)).boxed()
            },
        )))
    }
}

impl ExecutionPlan for LeafSource {
    fn name(&self) -> &str {
        "Leaf"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DataFusionResult<TreeNodeRecursion>,
    ) -> DataFusionResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> DataFusionResult<SendableRecordBatchStream> {
        let batches = (self.open)(partition).err_into();
        Ok(Box::pin(RecordBatchStreamAdapter::new(ExecutionPlan::schema(self), batches)))
    }

    fn partition_statistics(&self, _: Option<usize>) -> DataFusionResult<Arc<Statistics>> {
        Ok(Arc::new(Statistics::new_unknown(&ExecutionPlan::schema(self)).with_num_rows(Precision::Inexact(self.rows))))
    }
}
