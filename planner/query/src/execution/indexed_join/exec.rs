//! The operator of an indexed join. It indexes one side in memory, and probes that index with the other.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{concat_batches, take};
use arrow::datatypes::SchemaRef;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, execute_stream,
};
use futures::{StreamExt, TryStreamExt, stream};
use stardb_storage::interrupt;
use stardb_types::{Error, Result, batch_of, width};
use tokio::sync::OnceCell;

use super::DataFusionResult;
use super::index::{JoinIndex, Test};
use crate::scan::{Batches, leaf};

const BATCH_ROWS: usize = 16_384;
/// A batch with more pairs than this is joined in parts.
const MAX_PAIRS: usize = 1 << 20;
/// The approximate limit on the size of one batch of joined pairs.
const BATCH_BYTES: usize = 4 << 20;
/// About what the index takes for a row, besides any shape.
const ENTRY_BYTES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Probe,
    Build,
}

/// Which rows of a side are emitted without a partner, as outer, semi and anti joins need.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Keep {
    None,
    Matched,
    Unmatched,
}

type Columns = Vec<(Side, usize)>;

#[derive(Debug)]
pub(super) struct JoinSpec {
    /// What EXPLAIN shows.
    pub label: String,
    pub test: Test,
    /// What the test is given of each side.
    pub operands: [Vec<Arc<dyn PhysicalExpr>>; 2],
    /// The rest of the join's condition, with the columns that it reads.
    pub residual: Option<(Arc<dyn PhysicalExpr>, SchemaRef, Columns)>,
    pub keep: [Keep; 2],
    pub yields_pairs: bool,
    pub columns: Columns,
    pub schema: SchemaRef,
}

#[derive(Debug)]
struct BuildSide {
    rows: RecordBatch,
    index: JoinIndex,
    matched: Vec<AtomicBool>,
    _memory: MemoryReservation,
}

/// The columns of some rows of both sides. A side without rows gives NULLs.
fn gather(schema: &SchemaRef, columns: &Columns, sides: [Option<(&RecordBatch, &[u32])>; 2]) -> Result<RecordBatch> {
    let count = sides.iter().flatten().next().map_or(0, |(_, rows)| rows.len());
    let sides = sides.map(|side| side.map(|(batch, rows)| (batch, UInt32Array::from(rows.to_vec()))));
    let arrays = columns.iter().zip(schema.fields()).map(|((side, column), field)| match &sides[*side as usize] {
        Some((batch, rows)) => Ok(take(batch.column(*column), rows, None)?),
        None => Ok(new_null_array(field.data_type(), count)),
    });
    batch_of(schema.clone(), arrays.collect::<Result<_>>()?, count)
}

impl JoinSpec {
    fn operands_of(&self, side: Side, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.operands[side as usize].iter().map(|expr| Ok(expr.evaluate(rows)?.into_array(rows.num_rows())?)).collect()
    }

    async fn build(&self, indexed: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Arc<BuildSide>> {
        let memory = MemoryConsumer::new("IndexedJoin").register(context.memory_pool());
        let schema = indexed.schema();
        let mut input = execute_stream(indexed, context)?;
        let mut batches = Vec::new();
        while let Some(batch) = input.try_next().await? {
            memory.try_grow(batch.get_array_memory_size() + ENTRY_BYTES * batch.num_rows())?;
            batches.push(batch);
        }
        let rows = concat_batches(&schema, &batches)?;
        Ok(Arc::new(BuildSide {
            index: JoinIndex::new(self.test, &self.operands_of(Side::Build, &rows)?)?,
            matched: (0..rows.num_rows()).map(|_| AtomicBool::new(false)).collect(),
            rows,
            _memory: memory,
        }))
    }

    /// The columns that are copied for each pair: for the result, and for the rest of the condition.
    fn copied_columns(&self) -> impl Iterator<Item = &(Side, usize)> {
        self.columns.iter().chain(self.residual.iter().flat_map(|(.., columns)| columns))
    }

    /// The bytes that one pair takes in the [copied columns](Self::copied_columns).
    fn pair_bytes(&self, sides: [&RecordBatch; 2], rows: [u32; 2]) -> usize {
        let bytes = |(side, column): &(Side, usize)| {
            let row = rows[*side as usize] as usize;
            width::bytes_of(sides[*side as usize].column(*column), row..row + 1)
        };
        self.copied_columns().map(bytes).sum()
    }

    /// The rows of one side that are emitted without a partner.
    fn unpaired_rows(
        &self,
        side: Side,
        batch: &RecordBatch,
        matched: impl IntoIterator<Item = bool>,
    ) -> Result<Option<RecordBatch>> {
        let wanted = match self.keep[side as usize] {
            Keep::None => return Ok(None),
            keep => keep == Keep::Matched,
        };
        let rows: Vec<u32> = (0..).zip(matched).filter(|(_, matched)| *matched == wanted).map(|(row, _)| row).collect();
        let sides = [Side::Probe, Side::Build].map(|each| (each == side).then_some((batch, rows.as_slice())));
        gather(&self.schema, &self.columns, sides).map(Some)
    }
}

/// The result for one batch of the probe side, which is computed as it is read.
struct Probe {
    spec: Arc<JoinSpec>,
    build_side: Arc<BuildSide>,
    /// The parts that are still to be joined, last first.
    parts: Vec<RecordBatch>,
    /// The part that is being joined. The next fields are its pairs, how many of those pairs have been emitted, and
    /// which of its rows have matched.
    part: Option<RecordBatch>,
    pairs: [Vec<u32>; 2],
    emitted: usize,
    matched: Vec<bool>,
}

impl Probe {
    fn new(spec: Arc<JoinSpec>, build_side: Arc<BuildSide>, batch: RecordBatch) -> Self {
        Self {
            spec,
            build_side,
            parts: vec![batch],
            part: None,
            pairs: Default::default(),
            emitted: 0,
            matched: Vec::new(),
        }
    }

    fn find_pairs(&mut self, part: RecordBatch) -> Result<()> {
        let rows = part.num_rows();
        let mut count = 0;
        let mut probing = Vec::with_capacity(rows);
        let mut indexed = Vec::with_capacity(rows);
        self.build_side.index.join(&self.spec.operands_of(Side::Probe, &part)?, |probing_row, indexed_row| {
            count += 1;
            if count <= MAX_PAIRS || rows == 1 {
                probing.push(probing_row);
                indexed.push(indexed_row);
            }
        })?;
        if count > probing.len() {
            let length = (rows * MAX_PAIRS / count / 2).max(1);
            self.parts.extend((0..rows).step_by(length).rev().map(|start| part.slice(start, length.min(rows - start))));
        } else {
            self.pairs = [probing, indexed];
            self.emitted = 0;
            self.matched = vec![false; rows];
            self.part = Some(part);
        }
        Ok(())
    }

    /// How many of the next pairs make one batch.
    fn batch_length(&self, sides: [&RecordBatch; 2]) -> usize {
        let [probing, indexed] = self.pairs.each_ref().map(|rows| &rows[self.emitted..]);
        let most = probing.len().min(BATCH_ROWS);
        let is_wide = |(side, column): &(Side, usize)| {
            width::has_value_of_size(
                &sides[*side as usize].column(*column).clone().into(),
                BATCH_BYTES / BATCH_ROWS * 4,
            )
        };
        if !self.spec.copied_columns().any(is_wide) {
            return most;
        }
        let mut bytes = 0;
        let fits = |pair: &usize| {
            let had_room = bytes < BATCH_BYTES;
            bytes += self.spec.pair_bytes(sides, [probing[*pair], indexed[*pair]]);
            had_room
        };
        (0..most).take_while(fits).count()
    }

    fn next_pairs(&mut self, part: &RecordBatch) -> Result<Option<RecordBatch>> {
        let spec = &self.spec;
        let build_side = &self.build_side;
        let taken = self.emitted..self.emitted + self.batch_length([part, &build_side.rows]);
        self.emitted = taken.end;
        let [mut probing, mut indexed] = self.pairs.each_ref().map(|rows| rows[taken.clone()].to_vec());
        if let Some((condition, schema, columns)) = &spec.residual {
            let pairs = gather(schema, columns, [Some((part, &probing)), Some((&build_side.rows, &indexed))])?;
            let holds = condition.evaluate(&pairs)?.into_array(pairs.num_rows())?;
            for rows in [&mut probing, &mut indexed] {
                let mut holds = holds.as_boolean().iter();
                rows.retain(|_| holds.next() == Some(Some(true)));
            }
        }
        if spec.keep != [Keep::None; 2] {
            probing.iter().for_each(|row| self.matched[*row as usize] = true);
            indexed.iter().for_each(|row| build_side.matched[*row as usize].store(true, Ordering::Relaxed));
        }
        let sides = [Some((part, &probing[..])), Some((&build_side.rows, &indexed[..]))];
        spec.yields_pairs.then(|| gather(&spec.schema, &spec.columns, sides)).transpose()
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            interrupt::check();
            let batch = match self.part.clone() {
                Some(part) if self.emitted < self.pairs[0].len() => self.next_pairs(&part)?,
                Some(part) => {
                    self.part = None;
                    self.spec.unpaired_rows(Side::Probe, &part, std::mem::take(&mut self.matched))?
                }
                None => match self.parts.pop() {
                    Some(part) => {
                        self.find_pairs(part)?;
                        None
                    }
                    None => return Ok(None),
                },
            };
            if batch.is_some() {
                return Ok(batch);
            }
        }
    }
}

#[derive(Debug)]
pub(super) struct IndexedJoinExec {
    spec: Arc<JoinSpec>,
    probing: Arc<dyn ExecutionPlan>,
    indexed: Arc<dyn ExecutionPlan>,
    build_side: Arc<OnceCell<Result<Arc<BuildSide>>>>,
    /// The number of partitions that have not finished. The last to finish emits the build side's unpaired rows.
    running: Arc<AtomicUsize>,
    properties: Arc<PlanProperties>,
}

impl IndexedJoinExec {
    pub fn new(spec: Arc<JoinSpec>, probing: Arc<dyn ExecutionPlan>, indexed: Arc<dyn ExecutionPlan>) -> Self {
        let partitions = probing.output_partitioning().partition_count();
        Self {
            properties: leaf::properties(spec.schema.clone(), partitions),
            running: Arc::new(AtomicUsize::new(partitions)),
            build_side: Arc::default(),
            spec,
            probing,
            indexed,
        }
    }
}

impl DisplayAs for IndexedJoinExec {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.spec.label)
    }
}

impl ExecutionPlan for IndexedJoinExec {
    fn name(&self) -> &str {
        "IndexedJoin"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.probing, &self.indexed]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DataFusionResult<TreeNodeRecursion>,
    ) -> DataFusionResult<TreeNodeRecursion> {
        let residual = self.spec.residual.iter().map(|(condition, ..)| condition);
        let mut expressions = self.spec.operands.iter().flatten().chain(residual);
        expressions.try_fold(TreeNodeRecursion::Continue, |so_far, expr| so_far.visit_sibling(|| visit(expr)))
    }

    fn with_new_children(
        self: Arc<Self>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(self.spec.clone(), inputs[0].clone(), inputs[1].clone())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> DataFusionResult<SendableRecordBatchStream> {
        let input = self.probing.execute(partition, context.clone())?;
        let spec = self.spec.clone();
        let indexed = self.indexed.clone();
        let build_side = self.build_side.clone();
        let running = self.running.clone();
        let output = stream::once(async move {
            let build_side = build_side.get_or_init(|| spec.build(indexed, context)).await.clone()?;
            // `None` marks the end of the partition's input.
            let output = input.map(Some).chain(stream::iter([None])).map(move |batch| -> Result<Batches> {
                Ok(match batch {
                    Some(batch) => {
                        let mut probe = Probe::new(spec.clone(), build_side.clone(), batch?);
                        Box::new(std::iter::from_fn(move || probe.next_batch().transpose()))
                    }
                    None if running.fetch_sub(1, Ordering::AcqRel) > 1 => Box::new(std::iter::empty()),
                    None => {
                        let matched = build_side.matched.iter().map(|matched| matched.load(Ordering::Relaxed));
                        Box::new(spec.unpaired_rows(Side::Build, &build_side.rows, matched).transpose().into_iter())
                    }
                })
            });
            Ok::<_, Error>(output.map_ok(stream::iter).try_flatten())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), output.try_flatten().map_err(DataFusionError::from))))
    }
}
