//! A result that is read a number of rows at a time.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use stardb_functions::until_cancelled;
use stardb_query::PlanContext;
use stardb_types::{OutputColumn, Result, Rows};

/// The command tag that ends a result.
#[derive(Debug, Clone)]
pub enum Tag {
    /// A word, and then how many rows were sent.
    Counted(&'static str),
    Fixed(String),
}

struct Position {
    batches: BoxStream<'static, Result<RecordBatch>>,
    /// Rows that have been computed and not yet read.
    rest: Option<RecordBatch>,
    /// Whether rows have been lost to an error, after which there is no right way to go on.
    has_failed: bool,
}

/// Clones share their position.
#[derive(Clone)]
pub struct Cursor {
    pub columns: Vec<OutputColumn>,
    pub tag: Tag,
    /// Whether DECLARE asked for binary rows.
    pub is_binary: bool,
    /// The statement's context, which collects the effects of its functions.
    pub(super) context: Option<Arc<PlanContext>>,
    position: Arc<tokio::sync::Mutex<Position>>,
}

impl Cursor {
    pub(super) fn new(rows: Rows, tag: Tag, context: Option<Arc<PlanContext>>) -> Self {
        let position = Position { batches: rows.batches.fuse().boxed(), rest: None, has_failed: false };
        Self { columns: rows.columns, tag, is_binary: false, context, position: Arc::new(position.into()) }
    }

    /// Between one and `most` rows, or `None` at the end. Dropping the future loses nothing.
    pub async fn next(&self, most: usize) -> Result<Option<RecordBatch>> {
        let mut position = self.position.lock().await;
        let cancel = self.context.as_ref().map(|context| &context.eval.cancel);
        let batch = loop {
            match position.rest.take() {
                Some(batch) if batch.num_rows() > 0 => break batch,
                _ => {}
            }
            let next = match cancel {
                Some(cancel) => until_cancelled(cancel, position.batches.try_next()).await,
                None => position.batches.try_next().await,
            };
            position.rest = next?;
            if position.rest.is_none() {
                return Ok(None);
            }
        };
        let count = batch.num_rows().min(most);
        position.rest = Some(batch.slice(count, batch.num_rows() - count));
        Ok(Some(batch.slice(0, count)))
    }

    pub(super) fn has_failed(&self) -> bool {
        self.position.try_lock().is_ok_and(|position| position.has_failed)
    }

    /// Ends the cursor after an error in a statement that was reading it, since rows that were taken may not have been
    /// sent.
    pub(super) fn fail(&self) {
        if let Ok(mut position) = self.position.try_lock() {
            *position = Position { batches: futures::stream::empty().boxed(), rest: None, has_failed: true };
        }
    }

    /// A cursor over this one's next `count` rows.
    pub(super) fn fetch(&self, count: usize) -> Self {
        let batches = futures::stream::try_unfold((self.clone(), count), async |(cursor, left)| {
            let batch = if left > 0 { cursor.next(left).await? } else { None };
            Ok(batch.map(|batch| (batch.clone(), (cursor, left - batch.num_rows()))))
        });
        let rows = Rows { columns: self.columns.clone(), batches: batches.boxed() };
        Self { is_binary: self.is_binary, ..Self::new(rows, Tag::Counted("FETCH"), self.context.clone()) }
    }
}
