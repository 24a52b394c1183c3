//! Sends a statement's reply: its rows, or either direction of a COPY.

use std::ops::Range;

use arrow::array::RecordBatch;
use bytes::BufMut;
use futures::FutureExt;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::copy::{CopyDone, CopyInResponse, CopyOutResponse};
use pgwire::messages::data::{FieldDescription, NoData, RowDescription};
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};
use stardb_functions::{blocking, cancellable};
use stardb_planner::copy::{CopyIn, CopyOut, ParquetWriter};
use stardb_session::{Cursor, Reply, Tag};
use stardb_storage::parallel::Helpers;
use stardb_types::value::{Cells, Value};
use stardb_types::width::{columns_bytes, has_wide_value};
use stardb_types::{Cause, Error, OutputColumn, Result, bail, type_oid};

use super::connection::Connection;
use super::wire::broken;

/// Rows that are ready wait this long for more before they are sent.
const FLUSH_DELAY: std::time::Duration = std::time::Duration::from_millis(20);

/// A cancel is looked for after at most so many rows, and whenever the buffer has been sent.
const MAX_BATCH_ROWS: usize = 8192;
/// A value of this size is written within the memory limit, since its text may be many times as large.
const WIDE_BYTES: usize = 1 << 20;
/// A batch of up to this size is written on all cores, in pieces of so many rows.
const PARALLEL_BYTES: usize = 4 << 20;
const PIECE_ROWS: usize = 512;

/// The message that ends a reply.
pub(super) enum Ending {
    Empty,
    Complete(String),
    Suspended,
}

/// Reads a list of formats that has none, one for all, or one for each.
pub(super) fn is_binary(formats: &[bool], position: usize) -> bool {
    formats.get(position).or(formats.first()).is_some_and(|format| *format)
}

fn complete(tag: &Tag, rows: usize) -> Ending {
    Ending::Complete(match tag {
        Tag::Counted(word) => format!("{word} {rows}"),
        Tag::Fixed(tag) => tag.clone(),
    })
}

impl Connection {
    pub(super) fn send_columns(&mut self, columns: Option<&[OutputColumn]>, formats: &[bool]) -> Result<()> {
        let Some(columns) = columns else {
            return self.wire.send(NoData::new());
        };
        let field = |(position, OutputColumn { name, data_type }): (usize, &OutputColumn)| {
            let oid = type_oid::oid(data_type);
            let size = type_oid::size(data_type);
            let modifier = type_oid::modifier(data_type);
            FieldDescription::new(name.clone(), 0, 0, oid, size, modifier, is_binary(formats, position).into())
        };
        self.wire.send(RowDescription::new(columns.iter().enumerate().map(field).collect()))
    }

    /// Sends all of a reply but its ending, and at most `most` rows.
    pub(super) async fn send_reply(&mut self, reply: Reply, formats: &[bool], most: usize) -> Result<Ending> {
        self.send_notices()?;
        let ending = match reply {
            Reply::Nothing => Ending::Empty,
            Reply::Done(tag) => Ending::Complete(tag),
            Reply::Rows(cursor) => self.send_rows(&cursor, formats, most).await?,
            Reply::CopyIn(copy) => Ending::Complete(self.copy_in(*copy).await?),
            Reply::CopyOut(cursor, encoder) => self.copy_out(&cursor, &encoder).await?,
        };
        self.session.finish_statement().await?;
        Ok(ending)
    }

    pub(super) fn send_ending(&mut self, ending: Ending) -> Result<()> {
        self.send_notices()?;
        match ending {
            Ending::Empty => self.wire.send(EmptyQueryResponse::new()),
            Ending::Complete(tag) => self.wire.send(CommandComplete::new(self.session.revised_tag(tag))),
            Ending::Suspended => self.wire.send(PortalSuspended::new()),
        }
    }

    fn check_cancelled(&self) -> Result<()> {
        if self.session.canceller().token().is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    async fn flush_rows_if_full(&mut self) -> Result<()> {
        if self.wire.is_full() { self.wire.flush().await.and_then(|()| self.check_cancelled()) } else { Ok(()) }
    }

    /// Sends a message for each row, whose body `write` appends. That gets some text to work in, too.
    async fn send_batch(
        &mut self,
        kind: u8,
        batch: &RecordBatch,
        write: impl Fn(usize, &mut String, &mut Vec<u8>) + Sync,
    ) -> Result<()> {
        let messages = |rows: &Range<usize>| {
            let mut text = String::new();
            let mut out = Vec::with_capacity(rows.len() * 32 * batch.num_columns());
            for row in rows.clone() {
                let start = out.len() + 1;
                out.extend([kind, 0, 0, 0, 0]);
                write(row, &mut text, &mut out);
                let Ok(length) = i32::try_from(out.len() - start) else {
                    bail!(ProgramLimitExceeded, "a row is longer than 2 GB")
                };
                out[start..start + 4].copy_from_slice(&length.to_be_bytes());
            }
            Result::<_>::Ok(out)
        };
        let count = batch.num_rows();
        let is_wide = has_wide_value(batch, WIDE_BYTES);
        if !is_wide && columns_bytes(batch.columns()) <= PARALLEL_BYTES {
            let pieces =
                Vec::from_iter((0..count).step_by(PIECE_ROWS).map(|first| first..count.min(first + PIECE_ROWS)));
            for piece in Helpers::Pool.map(&pieces, messages)? {
                self.wire.buffer().put_slice(&piece);
            }
            return self.flush_rows_if_full().await;
        }
        for row in 0..count {
            let message = if is_wide {
                let memory = self.session.memory();
                let cancel = self.session.canceller().token();
                blocking(true, || cancellable(&cancel, || memory.metered(0, || messages(&(row..row + 1))))?)?
            } else {
                messages(&(row..row + 1))?
            };
            self.wire.buffer().put_slice(&message);
            self.flush_rows_if_full().await?;
        }
        Ok(())
    }

    /// The next rows. If they are slow to come, sends the earlier ones and looks out for a hang-up.
    async fn next_batch(&mut self, cursor: &Cursor, most: usize) -> Result<Option<RecordBatch>> {
        self.check_cancelled()?;
        let mut next = std::pin::pin!(cursor.next(most.min(MAX_BATCH_ROWS)));
        if let Some(batch) = next.as_mut().now_or_never() {
            return batch;
        }
        if let Ok(batch) = tokio::time::timeout(FLUSH_DELAY, &mut next).await {
            return batch;
        }
        self.wire.flush().await?;
        tokio::select! {
            batch = next => batch,
            error = self.wire.hung_up() => Err(error),
        }
    }

    async fn send_rows(&mut self, cursor: &Cursor, formats: &[bool], most: usize) -> Result<Ending> {
        if formats.len() > 1 && formats.len() != cursor.columns.len() {
            bail!(
                ProtocolViolation,
                "bind message has {} result formats but query has {} columns",
                formats.len(),
                cursor.columns.len()
            );
        }
        let locale = self.session.locale();
        let mut sent = 0;
        while sent < most {
            let Some(batch) = self.next_batch(cursor, most - sent).await? else {
                return Ok(complete(&cursor.tag, sent));
            };
            let cells = Cells::of_batch(&batch);
            let write = |row: usize, text: &mut String, out: &mut Vec<u8>| {
                out.put_u16(cursor.columns.len() as u16);
                let mut value = Value::Null;
                for (position, (cells, column)) in cells.iter().zip(&cursor.columns).enumerate() {
                    cells.read(row, &mut value);
                    if value.is_null() || is_binary(formats, position) {
                        value.write_field(&column.data_type, out);
                    } else {
                        text.clear();
                        value.write_text(&column.data_type, &locale, text);
                        out.put_u32(text.len() as u32);
                        out.extend_from_slice(text.as_bytes());
                    }
                }
            };
            self.send_batch(b'D', &batch, write).await?;
            sent += batch.num_rows();
        }
        Ok(Ending::Suspended)
    }

    async fn copy_in(&mut self, mut copy: CopyIn) -> Result<String> {
        let format = i8::from(copy.is_binary());
        let columns = copy.column_count();
        self.wire.send(CopyInResponse::new(format, columns as i16, vec![format.into(); columns]))?;
        self.wire.flush().await?;
        let cancel = self.session.canceller().token();
        loop {
            self.wire.expect_bulk();
            let received = cancel.run_until_cancelled(self.wire.receive()).await.ok_or_else(Error::cancelled)??;
            match received.error.map_or(Ok(received.request), Err)? {
                Request::CopyData(piece) => self.session.copy_data(&mut copy, &piece.data).await?,
                Request::CopyDone(_) => return self.session.copy_done(copy).await,
                Request::CopyFail(failure) => {
                    return Err(stardb_types::Code::QueryCanceled
                        .error(format_args!("COPY from stdin failed: {}", failure.message))
                        .caused_by(Cause::Cancelled));
                }
                Request::Flush(_) | Request::Sync(_) => {}
                _ => return Err(broken("unexpected message during COPY")),
            }
        }
    }

    async fn copy_out(&mut self, cursor: &Cursor, encoder: &CopyOut) -> Result<Ending> {
        let format = i8::from(encoder.is_binary());
        let columns = encoder.columns.len();
        let parquet = encoder.parquet_writer()?;
        self.wire.send(CopyOutResponse::new(format, columns as i16, vec![format.into(); columns]))?;
        if let Some(writer) = parquet {
            return self.copy_parquet(cursor, writer).await;
        }
        // Some drivers expect a binary header in one message with the first row.
        let mut waiting = encoder.header();
        let mut sent = 0;
        if !encoder.is_binary() {
            self.send_copy_data(&mut waiting)?;
        }
        while let Some(batch) = self.next_batch(cursor, usize::MAX).await? {
            let cells = Cells::of_batch(&batch);
            let write = |row: usize, line: &mut String, out: &mut Vec<u8>| {
                out.extend_from_slice(if row == 0 { &waiting } else { &[] });
                encoder.write_row(&cells, row, line, out);
            };
            self.send_batch(b'd', &batch, write).await?;
            if batch.num_rows() > 0 {
                waiting.clear();
            }
            sent += batch.num_rows();
        }
        waiting.extend(encoder.trailer());
        self.send_copy_data(&mut waiting)?;
        self.wire.send(CopyDone::new())?;
        Ok(complete(&cursor.tag, sent))
    }

    async fn copy_parquet(&mut self, cursor: &Cursor, mut writer: ParquetWriter) -> Result<Ending> {
        let mut sent = 0;
        while let Some(batch) = self.next_batch(cursor, usize::MAX).await? {
            self.send_copy_data(&mut blocking(true, || writer.write(&batch))?)?;
            self.flush_rows_if_full().await?;
            sent += batch.num_rows();
        }
        self.send_copy_data(&mut blocking(true, || writer.finish())?)?;
        self.wire.send(CopyDone::new())?;
        Ok(complete(&cursor.tag, sent))
    }

    /// Sends some bytes as one message, if there are any, and clears them.
    fn send_copy_data(&mut self, data: &mut Vec<u8>) -> Result<()> {
        let Ok(length) = i32::try_from(data.len() + 4) else {
            bail!(ProgramLimitExceeded, "a row is longer than 2 GB")
        };
        if !data.is_empty() {
            let out = self.wire.buffer();
            out.put_u8(b'd');
            out.put_i32(length);
            out.put_slice(data);
            data.clear();
        }
        Ok(())
    }
}
