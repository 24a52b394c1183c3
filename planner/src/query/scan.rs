//! A stream as a DataFusion table, with its `date`, `hour` and `minute`.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DataFusionError;
use datafusion::datasource::DefaultTableSource;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use stardb_storage::aggregate::TimeCut;
use stardb_storage::{Filter, Micros, OpenSegment, Segment, Stream, StreamDefinition, Type};

use super::leaf::{Batches, Leaf};
use super::{batch_of, conditions};
use crate::value::datetime::{DAY, HOUR, MINUTE, SECOND};
use crate::value::{ColumnBuilder, Zone};
use crate::{Env, Result};

const BATCH_ROWS: usize = 16_384;
const CUTS: [(&str, Micros); 3] = [("date", DAY), ("hour", HOUR), ("minute", MINUTE)];

/// The names that a stream has and `SELECT *` leaves out.
pub(super) fn hidden_columns(stream: &StreamDefinition) -> impl Iterator<Item = &str> {
    let declared = stream.columns.iter().filter(|column| column.hidden).map(|column| column.name.as_str());
    declared.chain(cuts(stream).map(|(name, _)| name))
}

fn cuts(stream: &StreamDefinition) -> impl Iterator<Item = (&str, Micros)> {
    CUTS.into_iter().filter(|(name, _)| stream.columns.iter().all(|column| column.name != *name))
}

/// The event time cut to its day, hour or minute in a zone.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cut {
    pub width: Micros,
    zone: Zone,
}

impl Cut {
    pub fn new(width: Micros, zone: Zone) -> Self {
        Self { width, zone }
    }

    pub fn data_type(&self) -> Type {
        if self.width == DAY { Type::Date } else { Type::Timestamptz }
    }

    fn label(&self, time: Micros) -> i64 {
        let local = self.zone.to_local(time);
        if self.width == DAY { local.div_euclid(DAY) } else { time - local.rem_euclid(self.width) }
    }
}

impl TimeCut for Cut {
    fn cut(&self, time: Micros) -> (i64, Micros) {
        let end = time + self.width - self.zone.to_local(time).rem_euclid(self.width);
        let offset_holds = self.zone.offset_at(end - 1) == self.zone.offset_at(time);
        // Offsets change on a whole second.
        (self.label(time), if offset_holds { end } else { time + SECOND - time.rem_euclid(SECOND) })
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Attribute {
    Stored(usize),
    Cut(Cut),
}

#[derive(Debug)]
pub(super) struct StreamSource {
    pub stream: Arc<Stream>,
    pub env: Arc<Env>,
    attributes: Vec<Attribute>,
    schema: SchemaRef,
}

impl StreamSource {
    pub fn new(stream: Arc<Stream>, mentioned: &HashSet<String>, env: &Arc<Env>) -> Self {
        let columns = stream
            .definition
            .columns
            .iter()
            .enumerate()
            .filter(|(_, column)| !column.hidden || mentioned.contains(&column.name));
        let cuts = cuts(&stream.definition).filter(|(name, _)| mentioned.contains(*name)).map(|(name, width)| {
            let cut = Cut::new(width, env.locale().zone);
            (Attribute::Cut(cut), Field::new(name, cut.data_type().arrow(), true))
        });
        let (attributes, fields): (_, Vec<_>) =
            columns.map(|(position, column)| (Attribute::Stored(position), column.field())).chain(cuts).unzip();
        Self { stream, env: env.clone(), attributes, schema: Arc::new(Schema::new(fields)) }
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
    }

    /// What an expression of the scan is, if it is one of its columns.
    pub fn attribute(&self, expr: &Expr) -> Option<Attribute> {
        Some(self.attributes[self.schema.index_of(&expr.try_as_col()?.name).ok()?])
    }

    /// The filter for conditions that were pushed down, and for the stream's retention.
    pub fn filter(&self, pushed: &[Expr]) -> Result<Filter> {
        let mut filter = Filter::new(self.env.cells.clone());
        filter.narrow_times(self.stream.horizon(self.env.statement_time)..=Micros::MAX);
        for condition in pushed.iter().filter_map(|expr| conditions::recognise(expr, self)) {
            condition.narrow(&mut filter)?;
        }
        Ok(filter)
    }

    pub fn most_rows(&self, pushed: &[Expr]) -> usize {
        self.filter(pushed)
            .map_or(0, |filter| self.stream.segments_for(&filter).iter().map(|segment| segment.rows()).sum())
    }
}

/// What EXPLAIN says of a scan with a filter.
pub(super) fn describe(stream: &Stream, filter: &Filter, env: &Env) -> String {
    let segments = stream.segments_for(filter);
    let slots: HashSet<_> = segments.iter().map(|segment| stream.slot_of(segment, env.statement_time)).collect();
    format!(
        "{}, slots={}, segments={} of {}, regions={}, terms={:?}",
        stream.definition.name,
        slots.len(),
        segments.len(),
        stream.segments().count(),
        filter.regions.len(),
        filter.terms
    )
}

/// Reads some attributes of the matching rows.
struct Reader {
    filter: Filter,
    attributes: Vec<Attribute>,
    schema: SchemaRef,
    env: Arc<Env>,
}

impl Reader {
    fn batches(self: Arc<Self>, segment: &Arc<Segment>) -> Batches {
        let segment = segment.open();
        let rows = match self.env.check_cancelled().and_then(|()| Ok(segment.select(&self.filter)?)) {
            Ok(rows) => UInt32Array::from(rows),
            Err(error) => return Box::new(std::iter::once(Err(error))),
        };
        Box::new((0..rows.len()).step_by(BATCH_ROWS).map(move |start| {
            let rows = rows.slice(start, BATCH_ROWS.min(rows.len() - start));
            let columns = self
                .attributes
                .iter()
                .zip(self.schema.fields())
                .map(|(attribute, field)| read(&segment, *attribute, field, &rows));
            batch_of(self.schema.clone(), columns.collect::<Result<_>>()?, rows.len())
        }))
    }
}

fn read(segment: &OpenSegment, attribute: Attribute, field: &Field, rows: &UInt32Array) -> Result<ArrayRef> {
    match attribute {
        Attribute::Stored(column) => Ok(segment.read(column, field.data_type(), rows)?),
        Attribute::Cut(cut) => {
            let times = segment.times()?;
            ColumnBuilder::collect(
                &cut.data_type(),
                rows.values().iter().map(|row| Ok(cut.label(times[*row as usize]).into())),
            )
        }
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
        let use_indexes = self.env.settings.is_on("star.use_indexes");
        let support = |expr: &&Expr| match conditions::recognise(expr, self).filter(|_| use_indexes) {
            Some(condition) if condition.is_exact => TableProviderFilterPushDown::Exact,
            Some(_) => TableProviderFilterPushDown::Inexact,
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
        let reader = Arc::new(Reader {
            filter: self.filter(filters)?,
            attributes: columns.iter().map(|column| self.attributes[*column]).collect(),
            schema: Arc::new(self.schema.project(&columns)?),
            env: self.env.clone(),
        });
        let segments = self.stream.segments_for(&reader.filter);
        let rows = segments.iter().map(|segment| segment.rows()).sum();
        let partitions = state.config().target_partitions().min(segments.len()).max(1);
        let (stream, described) = (self.stream.clone(), reader.clone());
        let label = move || format!("StreamScan: {}", describe(&stream, &described.filter, &described.env));
        Ok(Arc::new(Leaf::new(label, reader.schema.clone(), partitions, rows, move |partition| {
            let share: Vec<_> = segments.iter().skip(partition).step_by(partitions).cloned().collect();
            let reader = reader.clone();
            Box::new(share.into_iter().flat_map(move |segment| reader.clone().batches(&segment)))
        })))
    }
}
