//! What a worker is asked to do with its share of a stream, in a form that crosses the network.

use std::any::Any;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{LargeBinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use stardb_functions::EvalContext;
use stardb_functions::scalar::space;
use stardb_storage::aggregate::{Aggregation, GroupKey, Measure, Zone};
use stardb_storage::space::{CellRanges, Region};
use stardb_storage::{self as storage, CommitNumber, Filter, Micros, Segment, Stream, StreamDefinition};
use stardb_types::{Error, Result};
use tokio_util::sync::CancellationToken;

use super::StreamStats;
use crate::scan::explain::ScanFigures;
use crate::scan::{Attribute, Batches, PaneBoundaries, TimeTruncation, source as scan};
use crate::{PlanContext, Runtime};
use stardb_storage::{Condition, Expression, FirstRows, KeyProbe, RowSet};

/// Rows travel in segments of at most this many rows, and about this many bytes.
const SEGMENT_ROWS: usize = 1 << 17;
const SEGMENT_BYTES: usize = 8 << 20;

/// A region is sent as its shape. The worker prepares the shape again, unless it has the region in its cache.
#[derive(Clone)]
struct WireRegion(Arc<Region>);

impl Serialize for WireRegion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for WireRegion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (value, predicate) = Deserialize::deserialize(deserializer)?;
        space::prepared(value, predicate).map(Self).map_err(serde::de::Error::custom)
    }
}

#[derive(Clone, Serialize, Deserialize)]
enum WireKey {
    Column(usize),
    Truncation(TimeTruncation),
    Panes(PaneBoundaries),
}

/// An aggregation without its filter.
#[derive(Clone, Serialize, Deserialize)]
pub struct WireAggregation {
    zones: Option<Vec<(WireRegion, u32)>>,
    keys: Vec<WireKey>,
    measures: Vec<Measure>,
    /// A request takes these among its own expressions.
    #[serde(skip)]
    derived: Vec<Arc<dyn Expression>>,
    use_views: bool,
}

impl WireAggregation {
    pub fn of(aggregation: &Aggregation) -> Result<Self> {
        let key = |key: &GroupKey| match key {
            GroupKey::Column(column) => Some(WireKey::Column(*column)),
            GroupKey::Time(bucketing) => {
                let bucketing: &dyn Any = &**bucketing;
                bucketing
                    .downcast_ref()
                    .copied()
                    .map(WireKey::Truncation)
                    .or(bucketing.downcast_ref().copied().map(WireKey::Panes))
            }
        };
        let zone = |zone: &Zone| (WireRegion(zone.region.clone()), zone.label);
        let keys = aggregation.keys.iter().map(key).collect::<Option<_>>();
        Ok(Self {
            zones: aggregation.zones.as_ref().map(|zones| zones.iter().map(zone).collect()),
            keys: keys.ok_or_else(|| Error::internal("a cut of time cannot be sent"))?,
            measures: aggregation.measures.clone(),
            derived: aggregation.derived.clone(),
            use_views: aggregation.use_views,
        })
    }

    fn with_filter(&self, filter: Filter, derived: Vec<Arc<dyn Expression>>) -> Aggregation {
        let key = |key: &WireKey| match *key {
            WireKey::Column(column) => GroupKey::Column(column),
            WireKey::Truncation(bucketing) => GroupKey::Time(Arc::new(bucketing)),
            WireKey::Panes(boundaries) => GroupKey::Time(Arc::new(boundaries)),
        };
        let zone = |(shape, label): &(WireRegion, u32)| Zone { region: shape.0.clone(), label: *label };
        Aggregation {
            filter,
            zones: self.zones.as_ref().map(|zones| zones.iter().map(zone).collect()),
            keys: self.keys.iter().map(key).collect(),
            measures: self.measures.clone(),
            derived,
            use_views: self.use_views,
        }
    }
}

/// What a request computes. `Scan` returns rows, and the other kinds return one column of encoded values.
#[derive(Clone, Serialize, Deserialize)]
pub enum ScanKind {
    Scan {
        attributes: Vec<Attribute>,
        since: Option<CommitNumber>,
    },
    /// Gives partial states.
    Aggregate(WireAggregation),
    /// Gives what EXPLAIN shows of an aggregation at some time.
    Explain(WireAggregation, Micros),
    /// `Rows` and `First` give encoded segments.
    Rows {
        after: CommitNumber,
        up_to: CommitNumber,
    },
    First(FirstRows),
    /// Gives the [`StreamStats`] at some time.
    Stats(Micros),
    /// Gives encoded segments with those of the matching rows that are in a set.
    Listed(Arc<RowSet>),
    /// Gives those of some unique keys that a row has.
    Keys(Arc<Vec<KeyProbe>>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ScanRequest {
    pub definition: Arc<StreamDefinition>,
    pub cells: CellRanges,
    times: RangeInclusive<Micros>,
    regions: Vec<WireRegion>,
    terms: Vec<String>,
    conditions: Vec<Condition>,
    /// Those of the filter, and then an aggregation's. Only the layers above can encode them, and put them back.
    #[serde(skip)]
    pub expressions: Vec<Arc<dyn Expression>>,
    /// How many of the expressions are the filter's, and how many there are.
    expression_counts: (usize, usize),
    kind: ScanKind,
    /// Whether the request fails if rows have been deleted since its commit, rather than leave those rows out.
    pub needs_all: bool,
    /// The rows that the statement's open transaction has deleted.
    pub(super) deleted: Vec<Arc<RowSet>>,
}

impl ScanRequest {
    pub(super) fn new(definition: Arc<StreamDefinition>, filter: &Filter, mut kind: ScanKind) -> Self {
        let Filter { cells, times, regions, terms, conditions, mut expressions } = filter.clone();
        let tests = expressions.len();
        if let ScanKind::Aggregate(aggregation) | ScanKind::Explain(aggregation, _) = &mut kind {
            expressions.append(&mut aggregation.derived);
        }
        Self {
            definition,
            cells,
            times,
            regions: regions.into_iter().map(WireRegion).collect(),
            terms,
            conditions,
            expression_counts: (tests, expressions.len()),
            expressions,
            kind,
            needs_all: false,
            deleted: Vec::new(),
        }
    }

    /// Asks for all rows in some cells up to a commit. Each value is an [encoded](Segment::encode) segment.
    pub fn copy(definition: Arc<StreamDefinition>, cells: CellRanges, up_to: CommitNumber) -> Self {
        Self::new(definition, &Filter::new(cells), ScanKind::Rows { after: CommitNumber(0), up_to })
    }

    /// Asks for the matching rows of some commits, as [`Self::copy`] does.
    pub fn of_commits(
        definition: Arc<StreamDefinition>,
        filter: &Filter,
        commits: RangeInclusive<CommitNumber>,
    ) -> Self {
        let after = CommitNumber(commits.start().0.saturating_sub(1));
        Self::new(definition, filter, ScanKind::Rows { after, up_to: *commits.end() })
    }

    /// The request for a worker that has some cells, without the zones that overlap none of those cells.
    pub fn for_worker(&self, cells: CellRanges, overlaps: impl Fn(&Region) -> bool) -> Self {
        let mut share = Self { cells, ..self.clone() };
        if let ScanKind::Aggregate(aggregation) | ScanKind::Explain(aggregation, _) = &mut share.kind
            && let Some(zones) = &mut aggregation.zones
        {
            zones.retain(|(shape, _)| overlaps(&shape.0));
        }
        share
    }

    /// The filter without its expressions.
    pub fn filter(&self, cells: &CellRanges) -> Filter {
        let regions = self.regions.iter().map(|shape| shape.0.clone()).collect();
        Filter {
            times: self.times.clone(),
            regions,
            terms: self.terms.clone(),
            conditions: self.conditions.clone(),
            ..Filter::new(cells.clone())
        }
    }

    /// Whether each worker gives one value, so that nothing is lost by waiting for all of them.
    pub fn is_summary(&self) -> bool {
        matches!(self.kind, ScanKind::Aggregate(_) | ScanKind::Explain(..) | ScanKind::Stats(_) | ScanKind::Keys(_))
    }

    pub fn schema(&self) -> SchemaRef {
        let types = match &self.kind {
            ScanKind::Scan { attributes, .. } => {
                attributes.iter().map(|attribute| attribute.data_type(&self.definition)).collect()
            }
            _ => vec![DataType::LargeBinary],
        };
        let fields = types
            .into_iter()
            .enumerate()
            .map(|(position, data_type)| Field::new(format!("c{position}"), data_type, true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// Runs the request on the rows that a stream has in some cells. The work is done lazily, as the batches are read.
    pub fn run(
        &self,
        stream: &Stream,
        cells: &CellRanges,
        runtime: &Arc<Runtime>,
        cancel: CancellationToken,
    ) -> Batches {
        let mut stream = stream.clone();
        let (tests, count) = self.expression_counts;
        if self.expressions.len() != count {
            return Box::new(std::iter::once(Err(Error::internal("a scan's expressions are missing"))));
        }
        let filter = Filter { expressions: self.expressions[..tests].to_vec(), ..self.filter(cells) };
        let derived = self.expressions[tests..].to_vec();
        let schema = self.schema();
        stream.definition = self.definition.clone();
        if let Err(error) = self.deleted.iter().try_for_each(|rows| stream.delete_rows(rows, false)) {
            return Box::new(std::iter::once(Err(error.into())));
        }
        let eval = EvalContext::new(runtime.memory.clone(), Arc::default(), Arc::default(), 0);
        let context = Arc::new(PlanContext::new(runtime.clone(), EvalContext { cancel, ..eval }));
        let values: Box<dyn Iterator<Item = Result<Vec<u8>>> + Send> = match self.kind.clone() {
            ScanKind::Scan { attributes, since } => {
                return scan::rows(Arc::new(stream), filter, attributes, since, schema, context);
            }
            ScanKind::Rows { after, up_to } => {
                let segments =
                    stream.segments_for(&filter).into_iter().filter(move |segment| segment.may_be_after(after));
                Box::new(segments.flat_map(move |segment| {
                    let open = segment.open();
                    let rows = open.select(&filter).and_then(|mut rows| {
                        rows.sort_unstable();
                        open.keep_committed(&mut rows, after, up_to)?;
                        Ok(rows)
                    });
                    encoded(rows.map(|rows| vec![(segment, rows)]))
                }))
            }
            ScanKind::First(order) => Box::new(std::iter::once(()).flat_map(move |()| {
                let memory = context.runtime.memory.reservation("Window");
                encoded(stream.first_rows(&filter, &order, &scan::memory_watcher(&context, &memory)))
            })),
            ScanKind::Aggregate(aggregation) => Box::new(std::iter::once_with(move || {
                let memory = context.runtime.memory.reservation("StreamAggregate");
                Ok(storage::kernel::run_unchecked(
                    &aggregation.with_filter(filter, derived),
                    &stream,
                    &scan::memory_watcher(&context, &memory),
                )?
                .encode()?)
            })),
            ScanKind::Explain(aggregation, now) => Box::new(std::iter::once_with(move || {
                Ok(bincode::serialize(&ScanFigures::of(&aggregation.with_filter(filter, derived), &stream, now)?)?)
            })),
            ScanKind::Listed(set) => Box::new(stream.segments_for(&filter).into_iter().flat_map(move |segment| {
                let in_cells = |mut rows: Vec<u32>| {
                    let ranges = segment.open().rows_in(&filter.cells)?;
                    rows.retain(|row| ranges.iter().any(|range| range.contains(row)));
                    Ok(vec![(segment.clone(), rows)])
                };
                encoded(set.rows_of(&segment).and_then(in_cells))
            })),
            ScanKind::Keys(probes) => Box::new(std::iter::once_with(move || {
                Ok(bincode::serialize(&stream.taken_keys(probes.to_vec(), &filter.cells)?)?)
            })),
            ScanKind::Stats(now) => Box::new(std::iter::once_with(move || {
                Ok(bincode::serialize(&StreamStats::of_local_cells(&stream, &filter.cells, now)?)?)
            })),
        };
        Box::new(values.map(move |value| {
            let value = value?;
            let array =
                LargeBinaryArray::new(arrow::buffer::OffsetBuffer::from_lengths([value.len()]), value.into(), None);
            Ok(RecordBatch::try_new(schema.clone(), vec![Arc::new(array)])?)
        }))
    }
}

/// Copies the given rows of each segment, which are in ascending order, into new segments and encodes those.
fn encoded(found: storage::Result<Vec<(Arc<Segment>, Vec<u32>)>>) -> impl Iterator<Item = Result<Vec<u8>>> + Send {
    let (found, failure) = found.map_or_else(|error| (Vec::new(), Some(Err(error.into()))), |found| (found, None));
    let pieces = found.into_iter().flat_map(|(segment, rows)| {
        let open = segment.open();
        let piece_rows = (segment.rows() * SEGMENT_BYTES / segment.bytes().max(1)).clamp(1, SEGMENT_ROWS);
        (0..rows.len()).step_by(piece_rows).filter_map(move |start| {
            let piece = open.subset(&rows[start..rows.len().min(start + piece_rows)]).transpose()?;
            Some(piece.and_then(|piece| piece.encode()).map_err(Error::from))
        })
    });
    failure.into_iter().chain(pieces)
}
