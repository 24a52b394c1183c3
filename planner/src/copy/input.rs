//! COPY FROM STDIN: takes the client's bytes in any pieces, and stores the rows in their order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Buf;
use stardb_functions::memory::ReservedMemory;
use stardb_query::PlanContext;
use stardb_query::binder::PolicyRows;
use stardb_storage::Privilege;
use stardb_storage::{Transaction, interrupt};
use stardb_syntax::{CopyFormat, Encoding};
use stardb_types::{Error, Result, bail};
use tokio::sync::oneshot;

use super::BINARY_SIGNATURE;
use super::parquet::ParquetReader;
use super::parse::{ChunkParser, ParseError, Parsed, ParsedRows, data_after_end};
use super::records::RecordSplitter;
use crate::write::Target;

/// Chunks are tiny under fuzzing, so that a fuzzer's short inputs are split too.
const CHUNK_BYTES: usize = if cfg!(fuzzing) { 32 } else { 512 << 10 };
/// A last chunk smaller than this is parsed on the connection's own thread.
const INLINE_BYTES: usize = 16 << 10;
const MAX_RECORD_BYTES: usize = 64 << 20;

pub struct CopyIn {
    parser: Arc<ChunkParser>,
    context: Arc<PlanContext>,
    /// Whether the statement names the columns.
    is_listed: bool,
    buffer: Vec<u8>,
    /// For a Parquet file. It is kept whole, since its end says how to read it.
    file_memory: Option<ReservedMemory>,
    splitter: RecordSplitter,
    is_first: bool,
    /// The chunks being parsed, oldest first.
    parsing: VecDeque<oneshot::Receiver<Result<Parsed, ParseError>>>,
    lines: usize,
    rows: usize,
    has_ended: bool,
}

impl CopyIn {
    pub(crate) fn new(
        relation: &str,
        columns: &[String],
        format: &CopyFormat,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        let target = Target::granted(relation, Privilege::Insert, context)?;
        let positions: Vec<_> = match columns {
            [] => target.implied_positions().filter(|position| !target.columns()[*position].is_generated()).collect(),
            _ => target.positions(columns)?,
        };
        // As in PostgreSQL, COPY may give the values of any identity column.
        let mut generated = positions.iter().filter(|position| target.columns()[**position].is_generated());
        generated.try_for_each(|position| target.refuse_generated(*position))?;
        let names = positions.iter().map(|position| target.columns()[*position].name.as_str());
        let parser = ChunkParser {
            rows_at_once: target.rows_at_once(&positions)?,
            force_not_null: CopyFormat::flags(&format.force_not_null, names.clone())?,
            force_null: CopyFormat::flags(&format.force_null, names)?,
            format: format.clone(),
            locale: context.eval.locale(),
            positions,
            target,
        };
        Ok(Self {
            parser: Arc::new(parser),
            context: context.clone(),
            is_listed: !columns.is_empty(),
            buffer: Vec::new(),
            file_memory: (format.encoding == Encoding::Parquet).then(|| context.eval.memory.reserve(0)).transpose()?,
            splitter: RecordSplitter::default(),
            is_first: true,
            parsing: VecDeque::new(),
            lines: 0,
            rows: 0,
            has_ended: false,
        })
    }

    pub fn column_count(&self) -> usize {
        self.parser.positions.len()
    }

    pub fn is_binary(&self) -> bool {
        self.parser.format.is_binary()
    }

    pub async fn push(&mut self, data: &[u8], transaction: &mut Transaction) -> Result<()> {
        for piece in data.chunks(CHUNK_BYTES) {
            self.context.eval.check_cancelled()?;
            self.buffer.extend_from_slice(piece);
            if let Some(memory) = &self.file_memory {
                memory.resize(self.buffer.len())?;
            } else if self.buffer.len() >= CHUNK_BYTES {
                self.cut(transaction).await?;
            }
        }
        Ok(())
    }

    /// Stores what is left, and returns how many rows were stored in all.
    pub async fn finish(mut self, transaction: &mut Transaction) -> Result<usize> {
        if self.file_memory.is_some() {
            return self.store_parquet(transaction).await;
        }
        self.skip_binary_header()?;
        let chunk = std::mem::take(&mut self.buffer);
        if chunk.len() < INLINE_BYTES && self.parsing.is_empty() {
            self.store(self.parser.parse(&chunk, self.is_first), transaction).await?;
        } else {
            self.start(chunk);
            self.store_until(0, transaction).await?;
        }
        Ok(self.rows)
    }

    async fn store_parquet(mut self, transaction: &mut Transaction) -> Result<usize> {
        let file = std::mem::take(&mut self.buffer).into();
        let mut reader = ParquetReader::open(file, &Vec::from_iter(self.parser.columns()), self.is_listed)?;
        let names = Vec::from_iter(reader.columns.iter().map(|column| column.to.name.clone()));
        self.parser = Self::new(self.parser.target.name(), &names, &self.parser.format, &self.context)?.parser;
        while let Some(arrays) = stardb_functions::blocking(true, || reader.next_rows())? {
            self.context.eval.check_cancelled()?;
            let columns = reader.columns.clone();
            self.spawn(move |parser| parser.convert(&columns, &arrays));
            self.store_until(2 * rayon::current_num_threads(), transaction).await?;
        }
        self.store_until(0, transaction).await?;
        Ok(self.rows)
    }

    fn skip_binary_header(&mut self) -> Result<()> {
        if self.is_binary() && std::mem::take(&mut self.is_first) {
            let header = self.buffer.strip_prefix(BINARY_SIGNATURE).filter(|rest| rest.starts_with(&[0; 8]));
            if header.is_none() {
                bail!(BadCopyFileFormat, "COPY file signature not recognized");
            }
            self.buffer.drain(..BINARY_SIGNATURE.len() + 8);
        }
        Ok(())
    }

    /// Hands the buffer's whole records to another thread.
    async fn cut(&mut self, transaction: &mut Transaction) -> Result<()> {
        self.skip_binary_header()?;
        let end = if self.is_binary() {
            whole_tuples(&self.buffer)
        } else {
            self.splitter.scan(&self.buffer, &self.parser.format);
            let end = self.splitter.end;
            self.splitter.take();
            end
        };
        if end > 0 {
            let mut rest = Vec::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 2);
            rest.extend_from_slice(&self.buffer[end..]);
            self.buffer.truncate(end);
            let chunk = std::mem::replace(&mut self.buffer, rest);
            self.start(chunk);
        }
        if self.buffer.len() > MAX_RECORD_BYTES {
            self.store_until(0, transaction).await?;
            let error = stardb_types::Code::ProgramLimitExceeded
                .error(format_args!("a row is longer than {} MB", MAX_RECORD_BYTES >> 20));
            return Err(self.with_line(error.hint("A quote may not be closed."), 0, ""));
        }
        self.store_until(2 * rayon::current_num_threads(), transaction).await
    }

    fn start(&mut self, chunk: Vec<u8>) {
        let is_first = std::mem::take(&mut self.is_first);
        self.spawn(move |parser| parser.parse(&chunk, is_first));
    }

    fn spawn(&mut self, parse: impl FnOnce(&ChunkParser) -> Result<Parsed, ParseError> + Send + 'static) {
        let parser = self.parser.clone();
        let (sender, receiver) = oneshot::channel();
        rayon::spawn(move || {
            if let Ok(parsed) = catch_unwind(AssertUnwindSafe(|| parse(&parser))) {
                _ = sender.send(parsed);
            }
        });
        self.parsing.push_back(receiver);
    }

    async fn store_until(&mut self, still_parsing: usize, transaction: &mut Transaction) -> Result<()> {
        while self.parsing.len() > still_parsing
            && let Some(oldest) = self.parsing.pop_front()
        {
            self.store(oldest.await.map_err(|_| Error::internal("the COPY parser stopped"))?, transaction).await?;
        }
        Ok(())
    }

    async fn store(&mut self, parsed: Result<Parsed, ParseError>, transaction: &mut Transaction) -> Result<()> {
        let parsed = parsed.map_err(|failure| self.with_line(failure.error, failure.line, &failure.context_suffix))?;
        if let Some(line) = parsed.row_lines.first().filter(|_| self.has_ended) {
            return Err(self.with_line(data_after_end(), *line, ""));
        }
        let mut stored = 0;
        match &parsed.rows {
            ParsedRows::Whole(rows) => stored += self.store_rows(rows, &parsed.row_lines, transaction).await?,
            ParsedRows::Given(columns) => {
                let most = self.parser.rows_at_once;
                for (first, lines) in (0..).step_by(most).zip(parsed.row_lines.chunks(most)) {
                    let piece: Vec<_> = columns.iter().map(|array| array.slice(first, lines.len())).collect();
                    let rows = stardb_functions::blocking(true, || self.parser.complete(&piece, lines));
                    let rows =
                        rows.map_err(|failure| self.with_line(failure.error, failure.line, &failure.context_suffix))?;
                    stored += self.store_rows(&rows, lines, transaction).await?;
                    interrupt::check();
                }
            }
        }
        self.rows += stored;
        self.lines += parsed.lines;
        self.has_ended |= parsed.is_last;
        Ok(())
    }

    async fn store_rows(&self, rows: &RecordBatch, lines: &[usize], transaction: &mut Transaction) -> Result<usize> {
        let target = &self.parser.target;
        target.check_policies(rows, &[(Privilege::Insert, PolicyRows::New)]).await?;
        let locate = |error, row: usize| self.with_line(error, lines[row], "");
        target.store(transaction, rows, target.on_repeat(), locate).map(|stored| stored.num_rows())
    }

    /// Adds the COPY's relation and line number to an error's context.
    fn with_line(&self, error: Error, line_in_chunk: usize, suffix: &str) -> Error {
        error.context(format_args!(
            "COPY {}, line {}{suffix}",
            self.parser.target.name(),
            self.lines + line_in_chunk + 1
        ))
    }
}

/// The length of the whole tuples at the start of some binary data.
fn whole_tuples(buffer: &[u8]) -> usize {
    fn after_tuple(mut rest: &[u8]) -> Option<&[u8]> {
        for _ in 0..rest.try_get_i16().ok()? {
            let length = rest.try_get_i32().ok()?.max(0);
            rest = rest.get(length as usize..)?;
        }
        Some(rest)
    }
    buffer.len() - std::iter::successors(Some(buffer), |rest| after_tuple(rest)).last().map_or(0, <[u8]>::len)
}
