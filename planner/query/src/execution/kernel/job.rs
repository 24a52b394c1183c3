//! Runs an aggregation in the storage kernel, and turns its states into SQL values.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{Int64Type, SchemaRef};
use stardb_functions::aggregate::{Aggregate, Types};
use stardb_storage::aggregate::{Aggregation, Groups, Measure, PartialState};
use stardb_storage::parallel::Helpers;
use stardb_storage::{Filter, Stream, Type};
use stardb_types::value::{ColumnBuilder, type_of};
use stardb_types::{Result, bail, batch_of};

use crate::PlanContext;
use crate::scan::explain::ScanFigures;
use crate::scan::remote::{self, ScanKind, StreamAccess};
use crate::scan::{IndexCondition, TimeWindow, source as scan};

/// A job over fewer rows than this, all in memory, runs without moving the thread's other tasks to another thread.
const BLOCKING_ROWS: usize = 2_000_000;

/// The same for a job with expressions, which may be slow.
const BLOCKING_EVALUATED_ROWS: usize = 20_000;

const LARGE_STATE_BYTES: usize = 256 << 10;
const GROUPS_AT_ONCE: usize = 1024;

/// Whether a search should make way for the thread's other tasks.
pub(super) fn is_long(stream: &Stream, filter: &Filter, has_expressions: bool) -> bool {
    let segments = || stream.segments().filter(|segment| filter.may_match(segment));
    let most = if has_expressions { BLOCKING_EVALUATED_ROWS } else { BLOCKING_ROWS };
    !segments().all(|segment| segment.is_in_memory())
        || segments().map(|segment| segment.rows()).sum::<usize>() >= most
            && !stream.effort(filter).is_ok_and(|rows| rows < most)
}

/// An aggregate function as the kernel computes it.
#[derive(Hash)]
pub(super) struct KernelFunction {
    pub measure: Measure,
    pub aggregate: Arc<dyn Aggregate>,
    /// The type of the column's values.
    pub input: Type,
}

/// Where the values of a key come from.
pub(super) enum OutputKey {
    /// The aggregation's next key, unchanged. `Label` is the same for a time key, whose labels become dates or times.
    Stored,
    Label,
    /// A key from the table of zones. The array is indexed by the zone's label.
    OfZone(ArrayRef),
}

/// Turns groups of states into the aggregate's rows.
pub struct KernelOutput {
    pub(super) keys: Vec<OutputKey>,
    /// Each function, and the position of its measure.
    pub(super) functions: Vec<(KernelFunction, usize)>,
    pub(super) schema: SchemaRef,
}

impl Hash for KernelOutput {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.keys.iter().for_each(|key| std::mem::discriminant(key).hash(state));
        (&self.functions, &self.schema).hash(state);
    }
}

pub struct KernelJob {
    pub aggregation: Aggregation,
    /// The conditions that make up the aggregation's filter. In a continuous query, `time_window` restricts the event
    /// times too.
    pub index_conditions: Vec<IndexCondition>,
    pub time_window: TimeWindow,
    pub output: KernelOutput,
    pub stream: Arc<Stream>,
    pub(super) context: Arc<PlanContext>,
}

impl KernelJob {
    /// The access path to the stream's rows, and the aggregation restricted to that path's cells.
    fn access(&self) -> (StreamAccess, Cow<'_, Aggregation>) {
        let access = StreamAccess::to(&self.stream, &self.aggregation.filter, &self.context);
        let mut aggregation = Cow::Borrowed(&self.aggregation);
        if access.cells != aggregation.filter.cells {
            aggregation.to_mut().filter.cells = access.cells.clone();
        }
        (access, aggregation)
    }

    /// What EXPLAIN shows.
    pub fn describe(&self) -> String {
        let (access, aggregation) = self.access();
        let now = self.context.eval.statement_time;
        let figures = stardb_functions::blocking(true, || match &access.remote {
            None => ScanFigures::of(&aggregation, &access.stream, now),
            Some(remote) => {
                let kind = ScanKind::Explain(remote::WireAggregation::of(&aggregation)?, now);
                let by_worker = remote.gather(&aggregation.filter, kind, |bytes| Ok(bincode::deserialize(bytes)?))?;
                Ok(by_worker.into_iter().fold(ScanFigures::default(), ScanFigures::merge))
            }
        });
        // An error is left out of EXPLAIN, since running the query reports it.
        let extent = figures.as_ref().ok().map(|figures| &figures.extent);
        let mut line = format!("StreamAggregate: {}", scan::describe(&access, &aggregation.filter, extent));
        if let Some(zones) = &aggregation.zones {
            line.push_str(&format!(", zones={}", zones.len()));
        }
        if let Ok(figures) = figures {
            line.push_str(&format!(", {figures}"));
        }
        line
    }

    pub fn run(&self) -> Result<RecordBatch> {
        let (access, aggregation) = self.access();
        let is_long = is_long(&access.stream, &aggregation.filter, aggregation.has_expressions());
        stardb_functions::blocking(is_long, || self.compute(&aggregation, &access.stream))
    }

    fn compute(&self, aggregation: &Aggregation, stream: &Stream) -> Result<RecordBatch> {
        let memory = self.context.runtime.memory.reservation("StreamAggregate");
        let mut groups =
            stardb_storage::kernel::run(aggregation, stream, &scan::memory_watcher(&self.context, &memory))?;
        if self.output.keys.is_empty() && groups.states.is_empty() {
            groups.states.push(self.aggregation.empty_states(&self.stream.definition));
        }
        self.output.batch(groups)
    }
}

impl KernelOutput {
    pub fn batch(&self, Groups { labels, keys, states }: Groups) -> Result<RecordBatch> {
        let types = self.schema.fields().iter().map(|field| type_of(field.data_type())).collect::<Result<Vec<_>>>()?;
        let (key_types, function_types) = types.split_at(self.keys.len());
        let labels = UInt32Array::from(labels);
        let mut stream_keys = keys.into_iter();
        let keys = self.keys.iter().zip(key_types).map(|(key, data_type)| match key {
            OutputKey::OfZone(values) => Ok(take(values, &labels, None)?),
            _ => match (key, stream_keys.next()) {
                (OutputKey::Label, Some(array)) => ColumnBuilder::collect(
                    data_type,
                    array.as_primitive::<Int64Type>().iter().map(|label| Ok(label.into())),
                ),
                (_, Some(array)) => Ok(array),
                (_, None) => bail!(InternalError, "a key is missing"),
            },
        });
        let results = self.functions.iter().zip(function_types).map(|((function, position), data_type)| {
            let KernelFunction { aggregate, measure, input } = function;
            let types = Types { input: input.clone(), output: data_type.clone() };
            let finish = |group: &Vec<PartialState>| aggregate.finish_measure(*measure, &group[*position], &types);
            // Ranking a group's terms or values is slow enough to spread the groups over all cores.
            let is_large = |group: &Vec<PartialState>| group[*position].bytes() > LARGE_STATE_BYTES;
            let has_slow_groups = measure.counts_terms() || measure.keeps_values() && states.iter().any(is_large);
            let is_slow = has_slow_groups || measure.keeps_values() && states.len() > GROUPS_AT_ONCE;
            if !is_slow {
                return ColumnBuilder::collect(data_type, states.iter().map(finish));
            }
            let pieces = Vec::from_iter(states.chunks(if has_slow_groups { 1 } else { GROUPS_AT_ONCE }));
            let results = Helpers::Pool.map(&pieces, |groups| groups.iter().map(finish).collect::<Result<Vec<_>>>())?;
            ColumnBuilder::collect(data_type, results.into_iter().flatten().map(Ok))
        });
        batch_of(self.schema.clone(), keys.chain(results).collect::<Result<Vec<ArrayRef>>>()?, states.len())
    }
}
