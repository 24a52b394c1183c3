//! The end of a plan of operators, where Istream, Dstream and Rstream turn its changes into messages.
//!
//! Changes are pending until an instant publishes them. While any row has an error, nothing is published, so a query
//! that recovers sends just the difference from what it sent last.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::{SortColumn, lexsort_to_indices, take};
use arrow::datatypes::Int64Type;
use stardb_functions::accuracy::Accuracy;
use stardb_query::results::QueryResult;
use stardb_storage::{self as storage, Micros};
use stardb_syntax::StreamOperator;
use stardb_types::{Error, Result};

use super::{IncrementalPlan, Program, check_answer_size};
use crate::approximate::ErrorBound;
use crate::delta::{Bag, Delta, Packed, RowCodec, RowError, RowErrors};
use crate::graph::{Attachment, Graph, ResultChanges};
use crate::progress::CountedRows;

/// A message of an Istream or a Dstream ends with the step that brings it to this many rows.
const MESSAGE_ROWS: usize = 16_384;

/// A bag of rows, and the changes to it that are not in the progress log yet.
#[derive(Default)]
pub(crate) struct PendingChanges {
    pub rows: Bag,
    is_logged: bool,
    unlogged: (Packed, Vec<i64>),
    /// Whether the progress log has any rows of the bag, and whether it must discard them.
    has_logged: bool,
    is_cleared: bool,
}

impl PendingChanges {
    /// Starts with the rows that the progress log has. With `None` the bag is empty and is never logged.
    pub fn new(logged: Option<&CountedRows>) -> Self {
        let mut changes = Self {
            is_logged: logged.is_some(),
            has_logged: logged.is_some_and(|rows| !rows.is_empty()),
            ..Self::default()
        };
        logged.into_iter().flatten().for_each(|(row, count)| _ = changes.rows.add(row, *count));
        changes
    }

    /// An empty bag that replaces whatever the progress log has.
    pub fn cleared(is_logged: bool) -> Self {
        Self { is_logged, is_cleared: true, ..Self::default() }
    }

    pub fn add(&mut self, row: &[u8], count: i64) {
        self.rows.add(row, count);
        if self.is_logged {
            self.unlogged.0.push(row);
            self.unlogged.1.push(count);
        }
    }

    fn clear(&mut self) {
        self.rows.clear();
        self.forget_unlogged();
        self.is_cleared |= self.has_logged;
    }

    fn forget_unlogged(&mut self) {
        if self.unlogged.1.len() > 64 {
            self.unlogged = Default::default()
        } else {
            self.unlogged.0.clear()
        }
        self.unlogged.1.clear();
    }

    pub fn stop_logging(&mut self) {
        self.is_logged = false;
        self.forget_unlogged();
    }

    pub fn unlogged_bytes(&self) -> usize {
        self.unlogged.0.bytes()
    }

    /// Takes the unlogged changes, or with `whole` all rows, and says whether the log must discard its rows first.
    pub fn take_unlogged(&mut self, whole: bool) -> (bool, CountedRows) {
        let rows: CountedRows = match whole {
            true => self.rows.iter().map(|(row, count)| (row.into(), count)).collect(),
            false => self.unlogged.0.iter().map(Into::into).zip(self.unlogged.1.iter().copied()).collect(),
        };
        self.forget_unlogged();
        let is_cleared = std::mem::take(&mut self.is_cleared);
        self.has_logged = self.has_logged && !is_cleared || !rows.is_empty();
        (is_cleared, rows)
    }
}

/// How the steps of a round become instants.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Pace {
    /// Each step is an instant.
    Instants,
    /// The steps belong to one commit, at this time.
    Commit(Micros),
    /// No step is an instant, and the changes wait for the query's next one.
    Hold,
}

/// The content of a message.
pub(crate) enum MessageContent {
    Rows(Arc<QueryResult>),
    Error(Error),
    /// The result of an Rstream without listeners, which is not built.
    NoListeners,
}

/// A message that the engine has not taken from the sink yet.
enum QueuedMessage {
    /// The gained or lost rows in [`Sink::rows`], from the previous such message up to this index.
    Rows(usize),
    Whole(MessageContent),
}

pub(crate) struct Sink {
    program: Arc<Program>,
    plan: IncrementalPlan,
    pub attachment: Attachment,
    codec: RowCodec,
    max_bytes: usize,
    /// Whether a message's rows go out in an order that does not depend on that of their arrival. Crossings have their own.
    sorts_rows: bool,
    pub pending: PendingChanges,
    /// The result as it was published last, if anything needs it.
    result: Option<Bag>,
    row_errors: RowErrors,
    /// The error that was published last.
    failure: Option<Error>,
    /// How far the published result may be from the exact one.
    error_bound: Option<ErrorBound>,
    /// The step whose changes are coming in.
    open: Option<i64>,
    /// The rows of the messages that have not been taken.
    rows: Packed,
    queued: Vec<(Micros, QueuedMessage)>,
    queued_rows: usize,
    whole_bytes: usize,
    has_overflowed: bool,
    /// Whether the published result has changed since this flag was last cleared.
    pub has_changed: bool,
    pub has_listeners: bool,
}

impl Sink {
    /// A sink for a plan. The result that counts as published is the plan's result minus `pending`.
    pub fn new(
        program: Arc<Program>,
        plan: IncrementalPlan,
        pending: PendingChanges,
        max_bytes: usize,
    ) -> Result<Self> {
        Ok(Self {
            codec: RowCodec::new(&plan.spec.types)?,
            sorts_rows: program.timing.is_some() && !plan.spec.has_crossings(),
            program,
            plan,
            attachment: Attachment::default(),
            max_bytes,
            pending,
            result: None,
            row_errors: RowErrors::default(),
            failure: None,
            error_bound: None,
            open: None,
            rows: Packed::default(),
            queued: Vec::new(),
            queued_rows: 0,
            whole_bytes: 0,
            has_overflowed: false,
            has_changed: false,
            has_listeners: false,
        })
    }

    pub fn connect(&mut self, attachment: Attachment, graph: &Graph) {
        self.row_errors = graph.row_errors(&attachment);
        self.attachment = attachment;
    }

    /// Treats the plan's present error as already published.
    pub fn adopt_failure(&mut self) {
        self.failure = self.row_errors.first().cloned();
    }

    /// Has the plan's present error, if any, be published at the next instant.
    pub fn forget_failure(&mut self) {
        self.failure = None;
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn set_error_bound(&mut self, error_bound: Option<ErrorBound>) {
        self.has_changed |= self.error_bound.is_some() || error_bound.is_some();
        self.error_bound = error_bound;
    }

    pub fn accuracy(&self) -> Option<Accuracy> {
        self.error_bound.as_ref().map(|error_bound| error_bound.accuracy.clone())
    }

    pub fn bytes(&self) -> usize {
        self.pending.rows.bytes() + self.result.as_ref().map_or(0, Bag::bytes)
    }

    fn check_size(&self) -> Result<()> {
        if self.pending.rows.bytes() > self.max_bytes {
            Err(storage::Error::StateLimit(self.max_bytes).into())
        } else {
            Ok(())
        }
    }

    pub fn add_pending(&mut self, delta: &Delta, sign: i64) -> Result<()> {
        let rows = self.codec.encode(&delta.columns)?;
        delta.counts.iter().enumerate().for_each(|(row, count)| self.pending.add(rows.get(row), sign * count));
        self.check_size()
    }

    /// Adds the plan's whole present result to the pending changes, times `sign`, when one plan replaces another.
    pub fn add_present(&mut self, graph: &Graph, sign: i64) -> Result<()> {
        graph.dump(self.attachment.result(), &mut |rows| self.add_pending(&rows, sign))
    }

    /// Like [`Self::add_present`], for the part of the result that comes from some rows of the plan's sole stream.
    pub fn add_result_of(&mut self, rows: &storage::Stream, graph: &Graph, sign: i64) -> Result<()> {
        graph.dump_only(self.attachment.result(), rows, &mut |rows| self.add_pending(&rows, sign))
    }

    /// Whether the sink neither sends nor has to remember anything when a stream loses rows.
    pub fn ignores_losses(&self) -> bool {
        self.program.operator == StreamOperator::Istream && self.pending.rows.is_empty() && self.plan.spec.is_monotone()
    }

    pub fn absorb(&mut self, changes: Option<ResultChanges>, mut row_errors: Vec<RowError>, pace: Pace) -> Result<()> {
        let none = Delta::default();
        let ResultChanges { delta, rows: own, encoded } =
            changes.unwrap_or(ResultChanges { delta: &none, rows: 0..0, encoded: None });
        let rows = match encoded {
            Some(encoded) => encoded,
            None => &self.codec.encode(&delta.columns)?,
        };
        let steps = &delta.steps[..own.end];
        let mut row = own.start;
        row_errors.sort_by_key(|row_error| row_error.step);
        let mut row_errors = row_errors.into_iter().peekable();
        while let Some(step) =
            steps.get(row).copied().into_iter().chain(row_errors.peek().map(|row_error| row_error.step)).min()
        {
            match (pace, self.open) {
                (Pace::Instants, Some(open)) if open != step => self.finish(open)?,
                (Pace::Commit(time), Some(open))
                    if open != step && self.program.operator != StreamOperator::Rstream =>
                {
                    self.publish(time)?;
                    if self.rows.len() - self.queued_rows >= MESSAGE_ROWS {
                        self.end_message(time);
                    }
                }
                _ => {}
            }
            self.open = Some(step).filter(|_| !matches!(pace, Pace::Hold));
            while steps.get(row) == Some(&step) {
                self.pending.add(rows.get(row), delta.counts[row]);
                row += 1;
                if self.pending.rows.bytes() > self.max_bytes {
                    self.publish_early(pace, &delta.counts[own.clone()])?;
                }
            }
            while let Some(row_error) = row_errors.next_if(|row_error| row_error.step == step) {
                // No row leaves a streaming query, so one that fails is reported and passed over.
                match self.program.is_streaming() {
                    true => self.queued.push((step, QueuedMessage::Whole(MessageContent::Error(row_error.error)))),
                    false => self.row_errors.add(&row_error.error, row_error.count),
                }
            }
        }
        if let (Pace::Instants, Some(open)) = (pace, self.open) {
            self.finish(open)?;
        }
        self.check_size()
    }

    /// Publishes in the middle of a step, so that a query without SYNC survives a step with more changes than it may
    /// hold. The changes are skipped, with an error message, if the rest of the step could retract them.
    fn publish_early(&mut self, pace: Pace, counts: &[i64]) -> Result<()> {
        if self.program.is_periodic() || self.failure.is_some() || self.row_errors.first().is_some() {
            return Ok(());
        }
        let only_grows = || {
            let mut counts = self.pending.rows.iter().map(|(_, count)| count).chain(counts.iter().copied());
            matches!(pace, Pace::Commit(_)) && self.plan.spec.is_monotone() && counts.all(|count| count > 0)
        };
        self.has_overflowed = self.has_overflowed
            || match self.program.operator {
                StreamOperator::Rstream => false,
                StreamOperator::Istream => !(matches!(pace, Pace::Hold) || only_grows()),
                StreamOperator::Dstream => true,
            };
        // With no row error before or after, publishing ends no message, so the time is unused.
        self.publish(Micros::MIN)
    }

    /// Ends an instant.
    pub fn finish(&mut self, time: Micros) -> Result<()> {
        self.open = None;
        self.publish(time)?;
        self.end_message(time);
        if self.program.operator == StreamOperator::Rstream && self.program.period.is_none() {
            let content = match &self.failure {
                _ if !self.has_listeners => MessageContent::NoListeners,
                Some(error) => MessageContent::Error(error.clone()),
                None if self.whole_bytes > self.max_bytes => MessageContent::Error(self.overflow()),
                None => self.published_at(time).map_or_else(MessageContent::Error, MessageContent::Rows),
            };
            self.whole_bytes += self.bytes();
            self.queued.push((time, QueuedMessage::Whole(content)));
        }
        Ok(())
    }

    fn overflow(&self) -> Error {
        let message = format!("messages were skipped, because more than {} bytes of them came at once", self.max_bytes);
        stardb_types::Code::ProgramLimitExceeded.error(message)
    }

    fn publish(&mut self, time: Micros) -> Result<()> {
        let failure = self.row_errors.first().cloned();
        let operator = self.program.operator;
        if failure.as_ref().map(|error| error.code) != self.failure.as_ref().map(|error| error.code) {
            self.end_message(time);
            if let Some(error) = &failure
                && operator != StreamOperator::Rstream
            {
                self.queued.push((time, QueuedMessage::Whole(MessageContent::Error(error.clone()))));
            }
            self.failure = failure;
            self.has_changed = true;
        }
        if self.failure.is_some() || self.pending.rows.is_empty() {
            if self.failure.is_none() {
                self.pending.clear();
            }
            return Ok(());
        }
        if self.sorts_rows {
            self.pending.rows.sort();
        }
        for (row, count) in self.pending.rows.iter() {
            if let Some(result) = &mut self.result {
                result.add(row, count);
            }
            let copies = match operator {
                StreamOperator::Istream => count,
                StreamOperator::Dstream => -count,
                StreamOperator::Rstream => 0,
            };
            for _ in 0..copies {
                self.has_overflowed |= self.rows.bytes() > self.max_bytes;
                if self.has_overflowed {
                    break;
                }
                self.rows.push(row);
            }
        }
        self.pending.clear();
        self.has_changed = true;
        if let Some(Err(error)) =
            self.result.as_ref().map(|result| check_answer_size(result.total() as usize, result.bytes()))
        {
            self.result = None;
            return if operator == StreamOperator::Rstream { Err(error) } else { Ok(()) };
        }
        Ok(())
    }

    fn end_message(&mut self, time: Micros) {
        if self.rows.len() > self.queued_rows {
            self.queued_rows = self.rows.len();
            self.queued.push((time, QueuedMessage::Rows(self.queued_rows)));
        }
    }

    /// The messages since the last call, each with its instant.
    pub fn take_messages(&mut self, now: Micros) -> Result<Vec<(Micros, MessageContent)>> {
        if std::mem::take(&mut self.has_overflowed) {
            self.queued.push((now, QueuedMessage::Whole(MessageContent::Error(self.overflow()))));
        }
        if self.queued.is_empty() {
            return Ok(Vec::new());
        }
        let rows = std::mem::take(&mut self.rows);
        let mut start = 0;
        let all = self.program.batch(self.codec.decode(rows.iter())?, rows.len())?;
        self.queued_rows = 0;
        self.whole_bytes = 0;
        let content = |(time, message)| match message {
            QueuedMessage::Whole(content) => (time, content),
            QueuedMessage::Rows(end) => {
                let rows = all.slice(start, end - start);
                start = end;
                (time, MessageContent::Rows(self.program.build_result(vec![rows])))
            }
        };
        let mut messages: Vec<_> = std::mem::take(&mut self.queued).into_iter().map(content).collect();
        for (_, content) in messages.iter_mut().filter(|_| self.error_bound.is_some()) {
            if let MessageContent::Rows(answer) = content
                && let Some(answer) = Arc::get_mut(answer)
            {
                answer.accuracy = self.accuracy();
            }
        }
        Ok(messages)
    }

    /// Starts to keep the published result.
    pub fn keep_result(&mut self, graph: &Graph) -> Result<()> {
        if self.result.is_none() {
            let mut result = Bag::default();
            graph.dump(self.attachment.result(), &mut |rows| {
                result.add_delta(&rows, &self.codec)?;
                check_answer_size(result.total().max(0) as usize, result.bytes())
            })?;
            self.pending.rows.iter().for_each(|(row, count)| _ = result.add(row, -count));
            self.result = Some(result);
        }
        Ok(())
    }

    /// The published result. [`Self::keep_result`] must have been called.
    pub fn published_at(&mut self, instant: Micros) -> Result<Arc<QueryResult>> {
        let result = self.result.as_mut().ok_or_else(|| Error::internal("the result is not kept"))?;
        if self.sorts_rows {
            result.sort();
        }
        let result = self.plan.build_result(&self.program, result.copies(&self.codec)?, self.error_bound.as_ref())?;
        self.program.stamped(result, instant)
    }

    /// Whether an instant would send no row and no new error.
    pub fn is_idle(&self) -> bool {
        let is_empty =
            self.program.operator != StreamOperator::Rstream || self.result.as_ref().is_none_or(Bag::is_empty);
        is_empty && self.pending.rows.is_empty() && self.failure.is_none() && self.row_errors.first().is_none()
    }
}

impl IncrementalPlan {
    /// Builds the sorted result from rows that have the result's columns and then the sort keys.
    pub fn build_result(
        &self,
        program: &Program,
        delta: Delta,
        error_bound: Option<&ErrorBound>,
    ) -> Result<Arc<QueryResult>> {
        let rows = delta.len();
        let mut columns = delta.columns;
        let answer = |batches, groups: &[i64]| {
            let accuracy = error_bound.map(|bound| bound.of_rows(if bound.by_group.is_empty() { &[] } else { groups }));
            Arc::new(QueryResult { columns: program.columns.clone(), batches, accuracy })
        };
        if rows == 0 {
            return Ok(answer(Vec::new(), &[]));
        }
        let keys = columns.split_off(columns.len() - self.order.len()).into_iter().zip(&self.order);
        let keys: Vec<_> = keys.map(|(values, options)| SortColumn { values, options: Some(*options) }).collect();
        if !keys.is_empty() {
            let order = lexsort_to_indices(&keys, None)?;
            columns = columns.iter().map(|array| take(array, &order, None)).collect::<Result<_, _>>()?;
        }
        let groups = columns.pop_if(|_| self.has_group_ids);
        Ok(answer(
            vec![program.batch(columns, rows)?],
            groups.as_ref().map_or(&[], |groups| groups.as_primitive::<Int64Type>().values()),
        ))
    }
}

pub(crate) fn rows_of(answer: &QueryResult) -> Result<Delta> {
    Delta::merge(
        answer.batches.iter().map(|batch| Delta::of(batch.columns().to_vec(), batch.num_rows(), 0, 1)).collect(),
    )
}
