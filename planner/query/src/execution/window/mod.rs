//! The usual window functions, without a sort of all rows.
//!
//! Rows are dealt to their partitions by number, and only then sorted, each partition by itself.

mod calls;
mod exec;
mod frame;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{LexicographicalComparator, SortColumn, SortOptions, cast, take_arrays};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchemaRef;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{Expr, SortExpr, Window};
use stardb_storage::aggregate::ValueNumbering;
use stardb_storage::rank::ranks;
use stardb_types::value::type_of;
use stardb_types::{Result, batch_of};

use self::calls::WindowCall;
pub(super) use self::exec::{Planner, rewrite};
use self::frame::{Place, SortedRows};
use crate::PlanContext;
use crate::execution::evaluate::Evaluator;
use crate::scan::leaf::{Batches, in_batches};

/// A piece of the result has whole partitions, and ends with the one that brings it to this many rows.
const PIECE_ROWS: usize = 8192;

/// A row's place by the first key of the order, and its position in the input.
type Entry = (Place, u32);

struct WindowJob {
    input: DFSchemaRef,
    /// The positions of the keys among the input's columns.
    partition: Vec<usize>,
    order: Vec<(usize, SortOptions)>,
    calls: Vec<WindowCall>,
    schema: SchemaRef,
    context: Arc<PlanContext>,
}

/// The input, with its rows listed partition by partition.
struct DealtRows {
    rows: RecordBatch,
    entries: Vec<Entry>,
    /// The partitions of each piece, as ranges of the entries.
    pieces: Vec<Vec<Range<usize>>>,
    _memory: MemoryReservation,
}

fn dense_ranks(values: &ArrayRef) -> Result<(Vec<u32>, usize)> {
    Ok(ValueNumbering::dense_ranks(values, &type_of(values.data_type())?)?)
}

impl WindowJob {
    fn of(window: &Window, context: &Arc<PlanContext>) -> Option<Self> {
        let input = window.input.schema();
        let mut keys = None;
        let mut calls = Vec::new();
        for call in &window.window_expr {
            let Expr::WindowFunction(call) = call.clone().unalias() else { return None };
            let own = (call.params.partition_by.clone(), call.params.order_by.clone());
            (*keys.get_or_insert_with(|| own.clone()) == own).then_some(())?;
            calls.push(WindowCall::of(&call, input)?);
        }
        // DataFusion numbers rows that have no key without holding them.
        let (partition, order) = keys.filter(|(partition, order)| !(partition.is_empty() && order.is_empty()))?;
        let position = |key: &Expr| {
            let position = input.index_of_column(key.try_as_col()?).ok()?;
            let data_type = input.field(position).data_type();
            (!data_type.is_nested() && type_of(data_type).is_ok_and(|own| own.arrow() == *data_type))
                .then_some(position)
        };
        let sort_key = |SortExpr { expr, asc, nulls_first }: &SortExpr| {
            Some((position(expr)?, SortOptions { descending: !asc, nulls_first: *nulls_first }))
        };
        Some(Self {
            input: input.clone(),
            partition: partition.iter().map(position).collect::<Option<_>>()?,
            order: order.iter().map(sort_key).collect::<Option<_>>()?,
            calls,
            schema: window.schema.inner().clone(),
            context: context.clone(),
        })
    }

    /// The number of each row's partition in the order of their keys, and how many there are.
    fn partitions(&self, rows: &RecordBatch) -> Result<(Vec<u32>, usize)> {
        let mut keys = self.partition.iter().map(|position| dense_ranks(rows.column(*position)));
        let first = keys.next().unwrap_or_else(|| Ok((vec![0; rows.num_rows()], 1)))?;
        keys.try_fold(first, |(earlier, _), key| {
            let (own, count) = key?;
            let pairs =
                earlier.into_iter().zip(own).map(|(earlier, own)| i64::from(earlier) * count as i64 + i64::from(own));
            dense_ranks(&(Arc::new(Int64Array::from_iter_values(pairs)) as ArrayRef))
        })
    }

    fn deal(&self, rows: RecordBatch, memory: MemoryReservation) -> Result<DealtRows> {
        memory.try_grow(rows.num_rows() * (3 + self.calls.len()) * size_of::<Entry>())?;
        let (numbers, count) = self.partitions(&rows)?;
        let mut next = vec![0; count];
        numbers.iter().for_each(|number| next[*number as usize] += 1);
        let mut pieces = vec![Vec::<Range<usize>>::new()];
        let mut start = 0;
        for size in &mut next {
            let partition = start..start + std::mem::replace(size, start);
            start = partition.end;
            match pieces.last_mut() {
                Some(piece) if piece.first().is_none_or(|first| partition.start - first.start < PIECE_ROWS) => {
                    piece.push(partition)
                }
                _ => pieces.push(vec![partition]),
            }
        }
        let (keys, options) = match self.order.first().map(|(position, options)| (rows.column(*position), *options)) {
            Some((keys, options)) if ranks(&keys.slice(0, 0)).is_some() => (keys.clone(), options),
            // The key of a frame with a distance is an integer that has been widened.
            Some((keys, options)) if self.calls.iter().any(WindowCall::has_distance) => {
                (cast(keys, &DataType::Int64)?, options)
            }
            Some((keys, options)) => {
                let places = dense_ranks(keys)?.0.into_iter().map(i64::from).collect();
                (Arc::new(Int64Array::new(places, keys.nulls().cloned())) as ArrayRef, options)
            }
            None => (Arc::new(Int64Array::from_value(0, rows.num_rows())) as ArrayRef, SortOptions::default()),
        };
        let nulls = keys.nulls();
        let mut entries = vec![Entry::default(); rows.num_rows()];
        for (row, (number, rank)) in numbers.into_iter().zip(ranks(&keys).unwrap_or_default().iter()).enumerate() {
            let place = match nulls.is_some_and(|nulls| nulls.is_null(row)) {
                true => (if options.nulls_first { -1 } else { 1 }, 0),
                false => (0, if options.descending { !rank } else { *rank }),
            };
            entries[next[number as usize]] = (place, row as u32);
            next[number as usize] += 1;
        }
        Ok(DealtRows { rows, entries, pieces, _memory: memory })
    }

    /// Sorts a partition's ties by the later keys, and gives its rows places that tell their peers by all keys.
    fn break_ties(entries: &mut [Entry], later: &LexicographicalComparator) {
        let compare = |one: &Entry, next: &Entry| later.compare(one.1 as usize, next.1 as usize);
        let mut place = 0;
        for ties in entries.chunk_by_mut(|one, next| one.0 == next.0) {
            ties.sort_by(compare);
            for peers in ties.chunk_by_mut(|one, next| compare(one, next).is_eq()) {
                place += 1;
                peers.iter_mut().for_each(|entry| entry.0 = (0, place));
            }
        }
    }

    /// The sorted rows of some neighbouring partitions, with a column for each call.
    fn piece(&self, dealt: &DealtRows, partitions: &[Range<usize>]) -> Result<RecordBatch> {
        self.context.eval.check_cancelled()?;
        let first = partitions.first().map_or(0, |partition| partition.start);
        let mut entries = dealt.entries[first..partitions.last().map_or(0, |partition| partition.end)].to_vec();
        let partitions =
            Vec::from_iter(partitions.iter().map(|partition| partition.start - first..partition.end - first));
        if !self.order.is_empty() {
            partitions.iter().for_each(|partition| entries[partition.clone()].sort_unstable());
        }
        if let [_, later @ ..] = &self.order[..]
            && !later.is_empty()
        {
            let key = |(position, options): &(usize, SortOptions)| SortColumn {
                values: dealt.rows.column(*position).clone(),
                options: Some(*options),
            };
            let later = LexicographicalComparator::try_new(&Vec::from_iter(later.iter().map(key)))?;
            partitions.iter().for_each(|partition| Self::break_ties(&mut entries[partition.clone()], &later));
        }
        let (places, order): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let mut columns = take_arrays(dealt.rows.columns(), &UInt32Array::from(order), None)?;
        let sorted = SortedRows { places: &places, partitions: &partitions };
        let column = |column: &_| Ok(columns[self.input.index_of_column(column)?].clone());
        let operands = Evaluator { column: &column, rows: places.len(), context: &self.context };
        let calls = self.calls.iter().zip(&self.schema.fields()[columns.len()..]);
        let results = calls.map(|(call, field)| call.compute(&sorted, &operands, field.data_type()));
        let results = results.collect::<Result<Vec<_>>>()?;
        columns.extend(results);
        batch_of(self.schema.clone(), columns, places.len())
    }

    /// One of several shares of the result.
    fn share(self: Arc<Self>, dealt: Arc<DealtRows>, share: usize, shares: usize) -> Batches {
        Box::new((share..dealt.pieces.len()).step_by(shares).flat_map(move |piece| {
            let (job, dealt) = (self.clone(), dealt.clone());
            let is_long = dealt.pieces[piece].iter().any(|partition| partition.len() > PIECE_ROWS);
            in_batches(move || stardb_functions::blocking(is_long, || job.piece(&dealt, &dealt.pieces[piece])))
        }))
    }
}
