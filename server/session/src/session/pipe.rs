//! The rows of a continuous query for a COPY, until the statement is cancelled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt};
use stardb_cluster::Node;
use stardb_continuous::{Audience, Program, copy_columns};
use stardb_functions::cancellable;
use stardb_query::PlanContext;
use stardb_query::results::QueryResult;
use stardb_syntax::StreamOperator;
use stardb_types::{Code, Error, Result, Rows};
use tokio::sync::mpsc;

use super::access::PlannedAccess;

/// A reader with more than this waiting is cut off.
const MAX_WAITING_BYTES: usize = 64 << 20;

fn size_of(batches: &[RecordBatch]) -> usize {
    let columns = batches.iter().flat_map(RecordBatch::columns);
    256 + columns.map(|array| 128 + array.to_data().get_slice_memory_size().unwrap_or(0)).sum::<usize>()
}

pub(super) fn rows(
    node: Arc<Node>,
    program: Arc<Program>,
    first: &QueryResult,
    context: &PlanContext,
    is_expendable: bool,
) -> Result<Rows> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let waiting = Arc::new(AtomicUsize::new(0));
    let mut sender = Some(sender);
    let sent = waiting.clone();
    let mut send = move |mut rows: Result<Vec<RecordBatch>>| {
        if sent.fetch_add(rows.as_deref().map_or(0, size_of), Ordering::Relaxed) > MAX_WAITING_BYTES {
            let message = format!("the client is more than {} MB behind", MAX_WAITING_BYTES >> 20);
            rows = Err(Code::ConfigurationLimitExceeded.error(message));
        }
        let is_last = rows.is_err();
        if let Some(open) = &sender {
            let is_closed = open.send(rows).is_err();
            if is_closed || is_last {
                sender = None;
            }
        }
    };
    if program.operator == StreamOperator::Rstream {
        send(stardb_continuous::copy_rows(first, 1, program.definition.created));
    }
    let columns = copy_columns(&program.columns);
    let planned = PlannedAccess::new(&program.definition, &context.eval.snapshot);
    let bare_query = cancellable(&context.eval.cancel, || {
        node.bare_runner()?.start_bare(program, Audience::Pipe(Box::new(send)), is_expendable)
    })??;
    let state = (receiver, waiting, context.eval.cancel.clone(), bare_query);
    let messages = futures::stream::try_unfold(state, async |(mut receiver, waiting, cancel, bare_query)| {
        let batches: Vec<_> =
            cancel.run_until_cancelled(receiver.recv()).await.flatten().ok_or_else(Error::cancelled)??;
        waiting.fetch_sub(size_of(&batches), Ordering::Relaxed);
        Ok::<_, Error>(Some((futures::stream::iter(batches).map(Ok), (receiver, waiting, cancel, bare_query))))
    });
    let allowed = messages
        .and_then(move |batches| std::future::ready(planned.check(&node.database.snapshot()).map(|()| batches)));
    Ok(Rows { columns, batches: allowed.try_flatten().boxed() })
}
