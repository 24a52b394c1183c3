//! Runs the console's SQL in a session of its own, and reports on it in lines of JSON.
//!
//! A line has one key: `result`, `notice`, `error`, `message` for a notification, or `live` to say that notifications
//! will follow.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, Stream};
use serde_json::json;
use stardb_functions::ReservedMemory;
use stardb_query::Parameters;
use stardb_session::{Canceller, Cursor, Reply, Session};
use stardb_syntax::{self as syntax, Statement, StreamOperator};
use stardb_types::value::Value;
use stardb_types::{Error, Position, Result, bail};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

/// A result is cut after this many rows or bytes, and says so.
const MAX_ROWS: usize = 50_000;
const MAX_BYTES: usize = 64 << 20;
const WAITING_LINES: usize = 4;

/// Stops the statement when its reader goes away.
struct Reader(mpsc::Receiver<String>, Arc<Canceller>);

impl Drop for Reader {
    fn drop(&mut self) {
        self.1.cancel();
    }
}

pub(super) fn error_line(error: &Error) -> String {
    let code = error.code.sqlstate();
    let message = &error.message;
    let detail = &error.detail;
    let hint = &error.hint;
    let mut fields = json!({"code": code, "message": message, "detail": detail, "hint": hint});
    if let Some(Position::Character(number)) = error.position {
        fields["position"] = number.into();
    }
    json!({"error": fields}).to_string()
}

pub(super) fn run(
    mut session: Session,
    sql: String,
    reservations: (OwnedSemaphorePermit, ReservedMemory),
) -> impl Stream<Item = Bytes> {
    let (lines, receiver) = mpsc::channel(WAITING_LINES);
    let reader = Reader(receiver, session.canceller().clone());
    tokio::spawn(async move {
        let outcome = AssertUnwindSafe(run_statements(&mut session, &sql, &lines)).catch_unwind().await;
        if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::panicked())) {
            _ = lines.send(error_line(&session.fail(error.located_in(&sql)))).await;
        }
        drop(reservations);
    });
    futures::stream::unfold(reader, async |mut reader| Some(((reader.0.recv().await? + "\n").into(), reader)))
}

async fn run_statements(session: &mut Session, sql: &str, lines: &mpsc::Sender<String>) -> Result<()> {
    let send = async |line: String| lines.send(line).await.map_err(|_| Error::cancelled());
    let mut result = json!({"result": {"tag": ""}}).to_string();
    session.begin_work(sql);
    for statement in syntax::parse(sql)? {
        result = match session.execute(&statement, Parameters::default()).await? {
            Reply::Nothing => result,
            Reply::Done(tag) => json!({"result": {"tag": session.revised_tag(tag)}}).to_string(),
            // A Dstream's first result is the rows that have yet to leave, and the console lists those that have left.
            Reply::Rows(cursor) if is_dstream(&statement) => result_line(&cursor, "", false),
            Reply::Rows(cursor) => rows(&cursor).await?,
            Reply::CopyIn(_) | Reply::CopyOut(..) => return Err(Error::unsupported("COPY in the console")),
        };
        session.finish_statement().await?;
    }
    session.sync().await?;
    session.end_work();
    if !session.is_between_transactions() {
        bail!(ActiveSqlTransaction, "the transaction is rolled back, because each run in the console must end its own");
    }
    for notice in session.take_notices() {
        send(json!({"notice": notice.message}).to_string()).await?;
    }
    send(result).await?;
    if !session.is_listening() {
        return Ok(());
    }
    send(json!({"live": true}).to_string()).await?;
    let mailbox = session.mailbox().clone();
    loop {
        while let Some(notification) = session.next_notification()? {
            send(json!({"message": notification.payload}).to_string()).await?;
        }
        tokio::select! {
            () = mailbox.changed() => {}
            () = lines.closed() => return Ok(()),
            () = session.ending().cancelled() => return Err(Error::terminated()),
        }
    }
}

fn is_dstream(statement: &Statement) -> bool {
    matches!(statement, Statement::Query(query) if query.is_continuous() && query.operator() == StreamOperator::Dstream)
}

async fn rows(cursor: &Cursor) -> Result<String> {
    let mut rows = String::new();
    let mut count = 0;
    let mut is_cut = false;
    while !is_cut && let Some(batch) = cursor.next(MAX_ROWS).await? {
        for row in 0..batch.num_rows() {
            is_cut = count == MAX_ROWS || rows.len() > MAX_BYTES;
            if is_cut {
                break;
            }
            let cells = batch.columns().iter().zip(&cursor.columns);
            let cells = cells.map(|(array, column)| Value::at(array, row).to_json(&column.data_type, None));
            rows.extend([if count == 0 { "[" } else { ",[" }, &cells.collect::<Result<Vec<_>>>()?.join(","), "]"]);
            count += 1;
        }
    }
    Ok(result_line(cursor, &rows, is_cut))
}

fn result_line(cursor: &Cursor, rows: &str, is_cut: bool) -> String {
    let columns =
        cursor.columns.iter().map(|column| json!({"name": column.name, "type": column.data_type.base().to_string()}));
    let columns = serde_json::Value::from_iter(columns);
    format!(r#"{{"result":{{"columns":{columns},"cut":{is_cut},"rows":[{rows}]}}}}"#)
}
