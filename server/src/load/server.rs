//! What a load asks of its server.

use std::pin::Pin;

use anyhow::Result;
use bytes::Bytes;
use futures::SinkExt;
use stardb_syntax::parse_type;
use tokio::runtime::Handle;
use tokio_postgres::{Client, CopyInSink};

use crate::client::explained;
use crate::decode::plan::Existing;
use crate::decode::tuples::HEADER;

const COLUMNS: &str = "SELECT a.attname::text, format_type(a.atttypid, a.atttypmod), a.attnotnull, a.attgenerated::text = 's' \
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid JOIN pg_namespace n ON n.oid = c.relnamespace \
    WHERE c.relname = $1::text AND n.nspname = 'public' ORDER BY a.attnum";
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

    pub fn find(&self, name: &str) -> Result<Option<Existing>> {
        let rows = self.wait(self.client.query(COLUMNS, &[&name]))?;
        let layout = self.wait(self.client.query_opt(LAYOUT, &[&name]))?;
        let plain = rows.iter().filter(|row| !row.get::<_, bool>(3));
        let columns = plain.map(|row| Ok((row.get(0), parse_type(row.get(1))?, row.get(2)))).collect::<Result<_>>()?;
        let (time, location) = layout.map_or((None, None), |row| (row.get(0), row.get(1)));
        Ok((!rows.is_empty()).then(|| Existing::new(columns, time, location)))
    }
}
