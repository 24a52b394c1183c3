//! `stardb load`: a file as people save it, into a stream or a table.
//!
//! The file is read twice, a block on each core at a time. The first reading settles how every column is spelt, so that no choice
//! rests on a sample. The second converts and checks the rows and sends them with COPY.

mod blocks;
mod delimited;
mod inference;
mod json;
mod line_numbers;
mod numbers;
mod plan;
mod reading;
mod rejects;
mod replay;
mod roles;
mod sorter;
mod source;
mod survey;
mod times;
mod tuples;

use std::io::Write;
use std::pin::Pin;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use futures::SinkExt;
use stardb_syntax::quoted;
use stardb_types::value::Zone;
use tokio::runtime::Handle;
use tokio_postgres::{Client, CopyInSink};

use self::inference::Inference;
use self::line_numbers::LineNumbers;
use self::plan::{Existing, Plan};
use self::rejects::Rejects;
use self::sorter::Sorter;
use self::source::{Format, Source};
use self::tuples::{Conversion, HEADER, Tuples};
use crate::client::{connect, explained};
use crate::options::Load;

/// How much of a replay is sorted in memory at once.
const SORTED_BYTES: usize = 128 << 20;

type Sink = Pin<Box<CopyInSink<Bytes>>>;

/// The connection, for a thread that reads a file and may block.
struct Server {
    client: Client,
    runtime: Handle,
}

impl Server {
    fn wait<T>(&self, request: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        self.runtime.block_on(request).map_err(explained)
    }

    fn run(&self, sql: &str) -> Result<()> {
        self.wait(self.client.batch_execute(sql))
    }

    /// Starts a binary COPY.
    fn copy(&self, sql: &str) -> Result<Sink> {
        let mut sink = Box::pin(self.wait(self.client.copy_in(sql))?);
        self.send(&mut sink, HEADER.to_vec()).map(|()| sink)
    }

    fn send(&self, sink: &mut Sink, tuples: Vec<u8>) -> Result<()> {
        self.wait(sink.send(tuples.into()))
    }
}

pub async fn run(options: Load) -> Result<()> {
    let server = Server { client: connect(&options.client).await?, runtime: Handle::current() };
    let work = move || load(&options, &server).with_context(|| format!("cannot load {}", options.file.display()));
    tokio::task::spawn_blocking(work).await?
}

fn destination(options: &Load) -> Result<String> {
    let file = options.file.file_name().unwrap_or_default().to_string_lossy();
    let file = file.trim_end_matches(".gz");
    let name = options
        .into
        .clone()
        .unwrap_or_else(|| survey::snake_case(file.rsplit_once('.').map_or(file, |(stem, _)| stem)));
    ensure!(!name.is_empty(), "it has no name to give the stream or table. Give --into NAME");
    Ok(name
        .strip_prefix('"')
        .and_then(|name| name.strip_suffix('"'))
        .map_or_else(|| name.to_ascii_lowercase(), str::to_owned))
}

fn load(options: &Load, server: &Server) -> Result<()> {
    let zone = Zone::parse(&options.timezone);
    let zone =
        zone.with_context(|| format!("unknown time zone {}. Give a name such as Europe/Paris", options.timezone))?;
    let name = destination(options)?;
    let source = Source::open(&options.file, options.encoding.as_deref())?;
    let existing = server.runtime.block_on(Existing::find(&server.client, &name))?;
    let times: Vec<_> =
        options.time.iter().chain(existing.iter().flat_map(|existing| &existing.time)).cloned().collect();
    let columns = survey::survey(&source, &times)?;
    let separator = if let Format::Delimited(dialect) = &source.format { Some(dialect.separator) } else { None };
    let file = Inference { columns: &columns, options, separator };
    let mut plan = match existing {
        Some(existing) => Plan::filling(&name, existing, &file)?,
        None => Plan::creating(&name, &file)?,
    };
    ensure!(plan.time.is_some() || options.replay.is_none(), "--replay needs a stream, and rows with a time");
    announce(&name, &source, &plan, &file)?;
    if let Some(time) = plan.time {
        plan.outputs.swap(0, time);
    }

    let mut rejects = Rejects::new(options.rejects.as_deref(), &options.file)?;
    let names: Vec<_> = plan.outputs.iter().map(|output| quoted(&output.name)).collect();
    let copy = format!("COPY {} ({}) FROM STDIN (FORMAT binary)", quoted(&name), names.join(", "));
    let headers = columns.iter().map(|column| column.header.clone()).collect();
    let conversion = Conversion { source: &source, headers, plan: &plan, zone, sets_aside: options.rejects.is_some() };
    let mut count = 0;
    let mut each_block = |take: &mut dyn FnMut(Tuples) -> Result<()>| {
        let take = |tuples: Tuples| {
            count += tuples.rows.len() as u64;
            rejects.add(&tuples.rejected)?;
            take(tuples)
        };
        source.read("Loading", |block| conversion.of(block), take)?;
        rejects.flush().map(|()| count)
    };
    let create = || plan.create.as_ref().map_or(Ok(()), |sql| server.run(sql));
    let stored = if let Some(speed) = options.replay {
        let mut sorter = Sorter::new(SORTED_BYTES);
        let count = each_block(&mut |tuples| {
            tuples.iter().try_for_each(|(number, tuple)| sorter.push(replay::timed(number, tuple)?))
        })?;
        create()?;
        replay::feed(sorter.sorted()?, count, speed, &copy, server)?
    } else {
        server.run("BEGIN")?;
        create()?;
        let mut sink = server.copy(&copy)?;
        let mut numbers = LineNumbers::default();
        each_block(&mut |tuples| {
            tuples.rows.iter().for_each(|(number, _)| numbers.push(*number));
            server.send(&mut sink, tuples.bytes)
        })?;
        let finished = server.runtime.block_on(sink.as_mut().finish());
        let stored = finished.map_err(|error| match numbers.of_error(&error) {
            Some(number) => anyhow!("{} {number}: {}\nNothing is loaded", source.unit(), explained(error)),
            None => explained(error),
        })?;
        server.run("COMMIT")?;
        stored
    };
    let repeats = (count > stored).then(|| format!(", passed over {} that repeat a key", count - stored));
    let set_aside =
        options.rejects.as_ref().map(|path| format!(", and set {} aside in {}", rejects.count, path.display()));
    Ok(writeln!(
        std::io::stdout(),
        "Loaded {stored} rows into {name}{}{}.",
        repeats.unwrap_or_default(),
        set_aside.unwrap_or_default()
    )?)
}

/// Prints what has been chosen.
fn announce(name: &str, source: &Source, plan: &Plan, file: &Inference) -> Result<()> {
    let format = match &source.format {
        Format::Delimited(dialect) if dialect.titles > 0 => {
            format!(
                "cells between {}, without the {} title rows above the header",
                dialect.separators(),
                dialect.titles
            )
        }
        Format::Delimited(dialect) => format!("cells between {}", dialect.separators()),
        Format::JsonLines => "JSON Lines".to_owned(),
        Format::Json => "JSON".to_owned(),
    };
    let verb = if plan.create.is_some() { "Creating" } else { "Adding to" };
    let kind = if plan.time.is_some() { "stream" } else { "table" };
    let mut out = std::io::stdout().lock();
    writeln!(out, "{verb} {kind} {name} from {format}.")?;
    writeln!(out, "{}", Table::new().load_preset(NOTHING).add_rows(plan.describe(file)).trim_fmt())?;
    writeln!(out, "Times without an offset are in {}.", file.options.timezone)?;
    Ok(plan.notes.iter().try_for_each(|note| writeln!(out, "{note}"))?)
}
