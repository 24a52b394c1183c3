//! Window functions that only count rows or look at a neighbour, over a stream: `lag`, `lead`, `row_number` and ranks.
//!
//! Rows are dealt to their partitions by number, and only then sorted, each partition by itself.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::{sort_to_indices, take};
use arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{Expr, SortExpr, Window};
use parking_lot::Mutex;
use stardb_storage::aggregate::ValueNumbering;
use stardb_storage::rank::{has_ranks, ranks};
use stardb_types::value::type_of;
use stardb_types::{Error, Result, batch_of};

use super::selection::Selection;
use crate::PlanContext;
use crate::execution::evaluate::{Evaluator, is_portable};
use crate::execution::expression::numbered_fields;
use crate::scan::leaf::{Batches, in_batches};

/// A piece of the result has whole partitions, and ends with the one that brings it to this many rows.
const PIECE_ROWS: usize = 8192;

enum WindowCall {
    RowNumber,
    Rank {
        is_dense: bool,
    },
    /// The value of the row that is so many places later.
    Shifted(Expr, i64),
}

/// A row's place in its partition's order, and its position in the input.
type Entry = ((i8, i64), u32);

pub(super) struct WindowJob {
    pub selection: Selection,
    input: datafusion::common::DFSchemaRef,
    partition: Option<usize>,
    order: (usize, SortExpr),
    calls: Vec<WindowCall>,
    pub schema: SchemaRef,
    context: Arc<PlanContext>,
    dealt: Mutex<Option<Result<Arc<DealtRows>>>>,
}

/// The input, with its rows listed partition by partition.
struct DealtRows {
    rows: RecordBatch,
    /// The operand of each call that has one.
    operands: Vec<Option<ArrayRef>>,
    entries: Vec<Entry>,
    /// The partitions of each piece, as ranges of the entries.
    pieces: Vec<Vec<Range<usize>>>,
    _memory: MemoryReservation,
}

impl WindowJob {
    pub fn of(window: &Window, context: &Arc<PlanContext>) -> Option<Self> {
        let input = window.input.schema();
        let position = |key: &Expr| input.index_of_column(key.try_as_col()?).ok();
        let mut keys = None;
        let mut calls = Vec::new();
        for call in &window.window_expr {
            let Expr::WindowFunction(call) = call.clone().unalias() else { return None };
            let own = (call.params.partition_by.clone(), call.params.order_by.clone());
            if *keys.get_or_insert_with(|| own.clone()) != own {
                return None;
            }
            let places = match call.params.args.get(1) {
                None => 1,
                Some(Expr::Literal(ScalarValue::Int64(places), _)) => (*places)?,
                Some(_) => return None,
            };
            calls.push(match (call.fun.name(), call.params.args.as_slice()) {
                ("row_number", []) => WindowCall::RowNumber,
                (name @ ("rank" | "dense_rank"), []) => WindowCall::Rank { is_dense: name == "dense_rank" },
                ("lag", [value] | [value, _]) if is_portable(value) => WindowCall::Shifted(value.clone(), -places),
                ("lead", [value] | [value, _]) if is_portable(value) => WindowCall::Shifted(value.clone(), places),
                _ => return None,
            });
        }
        let (partition, order) = keys?;
        let [order] = <[SortExpr; 1]>::try_from(order).ok()?;
        let partition = match partition.as_slice() {
            [] => None,
            [key] => Some(position(key).filter(|key| !input.field(*key).data_type().is_nested())?),
            _ => return None,
        };
        let ordered = position(&order.expr)?;
        has_ranks(&type_of(input.field(ordered).data_type()).ok()?).then_some(())?;
        Some(Self {
            selection: Selection::all(&window.input, context)?,
            input: input.clone(),
            partition,
            order: (ordered, order),
            calls,
            schema: numbered_fields(&window.schema),
            context: context.clone(),
            dealt: Mutex::default(),
        })
    }

    /// The number of each row's partition, and the partitions in the order of their keys.
    fn partitions(&self, rows: &RecordBatch) -> Result<(Vec<u32>, Vec<u32>)> {
        let Some(keys) = self.partition.map(|position| rows.column(position)) else {
            return Ok((vec![0; rows.num_rows()], vec![0]));
        };
        let mut numbering = ValueNumbering::new(&type_of(keys.data_type())?)?;
        let numbers = numbering.number(keys)?;
        let options = arrow::compute::SortOptions { descending: false, nulls_first: false };
        Ok((numbers, sort_to_indices(&numbering.values()?, Some(options), None)?.values().to_vec()))
    }

    fn deal(&self) -> Result<DealtRows> {
        let memory = self.context.runtime.memory.reservation("Window");
        let rows = self.selection.run(&memory)?.ok_or_else(|| Error::internal("a window has no input"))?;
        memory.try_grow(rows.num_rows() * 3 * size_of::<Entry>())?;
        let (numbers, sorted) = self.partitions(&rows)?;
        let mut next = vec![0; sorted.len()];
        numbers.iter().for_each(|number| next[*number as usize] += 1);
        let mut pieces = vec![Vec::<Range<usize>>::new()];
        let mut start = 0;
        for number in sorted {
            let partition = start..start + std::mem::replace(&mut next[number as usize], start);
            start = partition.end;
            match pieces.last_mut() {
                Some(piece) if piece.first().is_none_or(|first| partition.start - first.start < PIECE_ROWS) => {
                    piece.push(partition)
                }
                _ => pieces.push(vec![partition]),
            }
        }
        let (position, SortExpr { asc, nulls_first, .. }) = &self.order;
        let keys = rows.column(*position);
        let nulls = keys.nulls();
        let mut entries = vec![Entry::default(); rows.num_rows()];
        for (row, (number, rank)) in numbers.into_iter().zip(ranks(keys).unwrap_or_default().iter()).enumerate() {
            let place = match nulls.is_some_and(|nulls| nulls.is_null(row)) {
                true => (if *nulls_first { -1 } else { 1 }, 0),
                false => (0, if *asc { *rank } else { !rank }),
            };
            entries[next[number as usize]] = (place, row as u32);
            next[number as usize] += 1;
        }
        let column = |column: &_| Ok(rows.column(self.input.index_of_column(column)?).clone());
        let evaluator = Evaluator { column: &column, rows: rows.num_rows(), context: &self.context };
        let operand = |call: &WindowCall| match call {
            WindowCall::Shifted(value, _) => evaluator.array(value).map(Some),
            _ => Ok(None),
        };
        let operands = self.calls.iter().map(operand).collect::<Result<_>>()?;
        Ok(DealtRows { rows, operands, entries, pieces, _memory: memory })
    }

    /// The sorted rows of some neighbouring partitions, with a column for each call.
    fn piece(&self, dealt: &DealtRows, partitions: &[Range<usize>]) -> Result<RecordBatch> {
        self.context.eval.check_cancelled()?;
        let first = partitions.first().map_or(0, |partition| partition.start);
        let mut entries = dealt.entries[first..partitions.last().map_or(0, |partition| partition.end)].to_vec();
        let local = || partitions.iter().map(|partition| partition.start - first..partition.end - first);
        local().for_each(|partition| entries[partition].sort_unstable());
        let sorted = || local().map(|partition| &entries[partition]);
        let order = UInt32Array::from_iter_values(entries.iter().map(|(_, row)| *row));
        let mut columns = arrow::compute::take_arrays(dealt.rows.columns(), &order, None)?;
        for (call, operand) in self.calls.iter().zip(&dealt.operands) {
            columns.push(match (call, operand) {
                (WindowCall::Shifted(_, places), Some(values)) => {
                    let sorted = match dealt.rows.columns().iter().position(|column| Arc::ptr_eq(column, values)) {
                        Some(position) => columns[position].clone(),
                        None => take(values, &order, None)?,
                    };
                    let mut others = UInt32Array::builder(entries.len());
                    for partition in local() {
                        let shifted = |place: usize| {
                            place.checked_add_signed(*places as isize).filter(|other| partition.contains(other))
                        };
                        partition
                            .clone()
                            .for_each(|place| others.append_option(shifted(place).map(|other| other as u32)));
                    }
                    take(&sorted, &others.finish(), None)?
                }
                (WindowCall::Rank { is_dense }, _) => {
                    let mut ranks = Vec::with_capacity(entries.len());
                    for rows in sorted() {
                        let mut rank = 1;
                        for peers in rows.chunk_by(|own, next| own.0 == next.0) {
                            ranks.extend(std::iter::repeat_n(rank, peers.len()));
                            rank += if *is_dense { 1 } else { peers.len() as u64 };
                        }
                    }
                    Arc::new(UInt64Array::from(ranks))
                }
                _ => Arc::new(UInt64Array::from(Vec::from_iter(sorted().flat_map(|rows| 1..=rows.len() as u64)))),
            });
        }
        batch_of(self.schema.clone(), columns, entries.len())
    }

    /// One of several shares of the result. The first share to start reads the input for all.
    pub fn share(self: Arc<Self>, share: usize, shares: usize) -> Batches {
        let dealt = stardb_functions::blocking(true, || {
            self.dealt.lock().get_or_insert_with(|| self.deal().map(Arc::new)).clone()
        });
        match dealt {
            Err(error) => Box::new(std::iter::once(Err(error))),
            Ok(dealt) => Box::new((share..dealt.pieces.len()).step_by(shares).flat_map(move |piece| {
                let (job, dealt) = (self.clone(), dealt.clone());
                in_batches(move || job.piece(&dealt, &dealt.pieces[piece]))
            })),
        }
    }
}
