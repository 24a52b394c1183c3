//! SQL that the server itself runs in a user's session, and so with that user's rights.

use stardb_functions::long_work::{blocking, cancellable};
use stardb_query::Parameters;
use stardb_session::{Reply, Session};
use stardb_storage::Type;
use stardb_types::Result;
use stardb_types::value::{Cells, Value};

const BATCH_ROWS: usize = 100_000;

/// Runs one statement, and hands over each row. Gives the columns.
pub async fn query(
    session: &mut Session,
    sql: &str,
    mut take: impl FnMut(&[Value]) -> Result<()>,
) -> Result<Vec<(String, Type)>> {
    session.begin_work(sql);
    let statements = stardb_syntax::parse(sql)?;
    let Reply::Rows(cursor) = session.execute(&statements[0], Parameters::default()).await? else {
        return finish(session).await.map(|()| Vec::new());
    };
    while let Some(batch) = cursor.next(BATCH_ROWS).await? {
        let cells = Cells::of_batch(&batch);
        let mut values = vec![Value::Null; cells.len()];
        let mut take_row = |row: usize| {
            cells.iter().zip(&mut values).for_each(|(cells, value)| cells.read(row, value));
            take(&values)
        };
        let is_long = batch.get_array_memory_size() > 1 << 20;
        blocking(is_long, || cancellable(session.ending(), || (0..batch.num_rows()).try_for_each(&mut take_row)))??;
    }
    let columns = cursor.columns.iter().map(|column| (column.name.clone(), column.data_type.clone())).collect();
    drop(cursor);
    finish(session).await.map(|()| columns)
}

pub async fn run(session: &mut Session, sql: &str) -> Result<()> {
    query(session, sql, |_| Ok(())).await.map(drop)
}

/// Ends a statement, and commits unless a transaction has been begun.
pub async fn finish(session: &mut Session) -> Result<()> {
    session.finish_statement().await?;
    session.sync().await?;
    session.end_work();
    Ok(())
}
