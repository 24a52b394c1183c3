//! What a load asks of its server.

use std::pin::Pin;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use futures::SinkExt;
use stardb_syntax::parse_type;
use tokio::runtime::Handle;
use tokio_postgres::{Client, CopyInSink, Row};

use crate::client::explained;
use crate::decode::line_numbers::LineNumbers;
use crate::decode::plan::{Existing, ExistingColumn};
use crate::decode::tuples::{HEADER, Tuples};

const COLUMNS: &str = "SELECT a.attname::text, format_type(a.atttypid, a.atttypmod), a.attnotnull, a.attgenerated::text = 's', \
    a.atthasdef OR a.attidentity::text <> '' \
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid JOIN pg_namespace n ON n.oid = c.relnamespace \
    WHERE c.relname = $1::text AND n.nspname = 'public' AND a.attnum > 0 ORDER BY a.attnum";
const LAYOUT: &str = "SELECT time_column, location_column FROM star.streams WHERE name = $1";

pub(super) type Sink = Pin<Box<CopyInSink<Bytes>>>;

/// The connection, for a thread that reads a file and may block.
pub(super) struct Server {
    pub client: Client,
    pub runtime: Handle,
}

impl Server {
    pub fn wait<T>(&self, request: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        self.runtime.block_on(request).map_err(explained)
    }

    pub fn run(&self, sql: &str) -> Result<()> {
        self.wait(self.client.batch_execute(sql))
    }

    /// Starts a binary COPY.
    pub fn copy(&self, sql: &str) -> Result<Sink> {
        let mut sink = Box::pin(self.wait(self.client.copy_in(sql))?);
        self.send(&mut sink, HEADER.to_vec()).map(|()| sink)
    }

    pub fn send(&self, sink: &mut Sink, tuples: Vec<u8>) -> Result<()> {
        self.wait(sink.send(tuples.into()))
    }

    /// Copies the tuples that `read` hands over, and gives how many are stored. An error names its row, counted in `unit`s.
    pub fn store(
        &self,
        sql: &str,
        unit: &str,
        read: impl FnOnce(&mut dyn FnMut(Tuples) -> Result<()>) -> Result<()>,
    ) -> Result<u64> {
        let mut sink = self.copy(sql)?;
        let mut numbers = LineNumbers::default();
        read(&mut |tuples| {
            tuples.rows.iter().for_each(|(number, _)| numbers.push(*number));
            self.send(&mut sink, tuples.bytes)
        })?;
        self.runtime.block_on(sink.as_mut().finish()).map_err(|error| {
            match error.as_db_error().and_then(|error| numbers.of_error(error.where_()?)) {
                Some(number) => anyhow!("{unit} {number}: {}", explained(error)),
                None => explained(error),
            }
        })
    }

    pub fn find(&self, name: &str) -> Result<Option<Existing>> {
        let rows = self.wait(self.client.query(COLUMNS, &[&name]))?;
        let layout = self.wait(self.client.query_opt(LAYOUT, &[&name]))?;
        let plain = rows.iter().filter(|row| !row.get::<_, bool>(3));
        let column = |row: &Row| {
            let data_type = parse_type(row.get(1))?;
            Ok(ExistingColumn { name: row.get(0), data_type, is_required: row.get(2), has_default: row.get(4) })
        };
        let columns = plain.map(column).collect::<Result<_>>()?;
        let (time, location) = layout.map_or((None, None), |row| (row.get(0), row.get(1)));
        Ok((!rows.is_empty()).then(|| Existing::new(columns, time, location)))
    }
}
