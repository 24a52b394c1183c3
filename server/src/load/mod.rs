//! `stardb load`: a file as people save it, into a stream or a table.

mod follow;
pub mod formats;
mod rejects;
mod replay;
mod server;
mod sorter;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use comfy_table::Table;
use comfy_table::presets::NOTHING;
use encoding_rs::Encoding;
use tokio::runtime::Handle;

use self::formats::Neighbours;
use self::rejects::Rejects;
use self::server::Server;
use self::sorter::Sorter;
use crate::client::connect;
use crate::decode::inference::Inference;
use crate::decode::names::snake_case;
use crate::decode::plan::{Existing, Plan};
use crate::decode::singly::{Runs, SingleRows};
use crate::decode::source::{Format, Source};
use crate::decode::survey::survey;
use crate::decode::tuples::{BadRow, Conversion, Tuples};
use crate::options::Load;

/// How much of a replay is sorted in memory at once.
const SORTED_BYTES: usize = 128 << 20;
/// A file that is followed may give new notes without end.
const MAX_NOTES: usize = 2000;

pub async fn run(options: Load) -> Result<()> {
    let server = Server { client: connect(&options.client).await?, runtime: Handle::current() };
    let work = move || load(&options, &server).with_context(|| format!("cannot load {}", options.file.display()));
    tokio::task::spawn_blocking(work).await?
}

/// The name of the stream or table.
pub fn destination(options: &Load) -> Result<String> {
    let file = options.file.file_name().unwrap_or_default().to_string_lossy();
    let file = file.trim_end_matches(".gz");
    let name = options.into.clone().unwrap_or_else(|| snake_case(file.rsplit_once('.').map_or(file, |(stem, _)| stem)));
    ensure!(!name.is_empty(), "it has no name to give the stream or table. Give --into NAME");
    Ok(name
        .strip_prefix('"')
        .and_then(|name| name.strip_suffix('"'))
        .map_or_else(|| name.to_ascii_lowercase(), str::to_owned))
}

pub fn encoding_of(options: &Load) -> Result<Option<&'static Encoding>> {
    let known = |name: &str| Encoding::for_label(name.as_bytes()).with_context(|| format!("unknown encoding {name}"));
    options.encoding.as_deref().map(known).transpose()
}

/// How a file goes into a stream or a table, which is created unless it is `existing`.
pub fn plan_of(name: &str, existing: Option<&Existing>, file: &Inference, options: &Load, unit: &str) -> Result<Plan> {
    let Some(existing) = existing else { return Plan::creating(name, file, options, unit) };
    ensure!(!(options.table && existing.time.is_some()), "--table is given, but {name} is a stream");
    let plan = Plan::filling(name, existing, file)?;
    let lacks_time = existing.time.is_some() && plan.time.is_none() && !options.follow;
    ensure!(!lacks_time, "no column of the file holds the time that {name} needs. Give --time");
    Ok(plan)
}

/// A sentence on what a plan does. `origin` says what the text has been converted from.
pub fn summary(name: &str, plan: &Plan, source: &Source, origin: Option<String>) -> String {
    let verb = if plan.create.is_some() { "Creating" } else { "Adding to" };
    let kind = if plan.time.is_some() { "stream" } else { "table" };
    format!("{verb} {kind} {name} from {}.", origin.unwrap_or_else(|| described(&source.format)))
}

fn load(options: &Load, server: &Server) -> Result<()> {
    let encoding = encoding_of(options)?;
    let name = destination(options)?;
    let file = File::open(if options.file == Path::new("-") { Path::new("/dev/stdin") } else { &options.file })?;
    let existing = server.find(&name)?;
    let rejects = Rejects::new(options.rejects.as_deref(), &options.file)?;
    let mut loader = Loader { options, server, name, existing, rejects, notes: None, read: 0, stored: 0 };
    let outcome = match options.follow {
        true => follow::follow(file, encoding, options, |source| loader.store_more(source)),
        false => {
            let (source, origin) = formats::open(file, Neighbours::Read, encoding, options)?;
            loader.store(&source, origin)
        }
    };
    let Loader { name, rejects, notes, read, stored, .. } = loader;
    outcome.map_err(|error| {
        let kept =
            if stored == 0 { "Nothing is loaded".to_owned() } else { format!("{stored} earlier rows are loaded") };
        let advice = if error.is::<BadRow>() { ". With --rejects FILE such rows are set aside" } else { "" };
        anyhow!("{error:#}\n{kept}{advice}")
    })?;
    ensure!(notes.is_some() || options.follow, "the file has no rows");
    let repeats = (read > stored).then(|| format!(", passed over {} that repeat a key", read - stored));
    let set_aside =
        options.rejects.as_ref().map(|path| format!(", and set {} aside in {}", rejects.count, path.display()));
    Ok(writeln!(
        std::io::stdout(),
        "Loaded {stored} rows into {name}{}{}.",
        repeats.unwrap_or_default(),
        set_aside.unwrap_or_default()
    )?)
}

struct Loader<'a> {
    options: &'a Load,
    server: &'a Server,
    name: String,
    existing: Option<Existing>,
    rejects: Rejects,
    /// Those that have been printed, once there have been rows.
    notes: Option<BTreeSet<String>>,
    /// How many good rows have been read, and how many of them stored.
    read: u64,
    stored: u64,
}

impl Loader<'_> {
    /// Stores the next part of a file that is followed. Lines of JSON are read as a source's messages are, since what
    /// comes together is chance.
    fn store_more(&mut self, source: &Source) -> Result<()> {
        let Self { options, server, ref name, .. } = *self;
        let (Some(existing), Format::JsonLines(_)) = (&self.existing, &source.format) else {
            return self.store(source, None);
        };
        let rows = SingleRows { source, name, existing, sets_aside: options.rejects.is_some() };
        let mut stored = 0;
        let store = |runs: Runs| {
            self.rejects.add(&runs.rejected)?;
            for (copy, tuples) in runs.copies {
                self.read += tuples.rows.len() as u64;
                stored += server.store(&copy, source.unit(), |send| send(tuples))?;
            }
            Ok(())
        };
        server.run("BEGIN")?;
        source.read("Loading", |block| rows.of(block), store)?;
        self.rejects.flush()?;
        server.run("COMMIT")?;
        self.stored += stored;
        Ok(())
    }

    /// Stores a file, or the next part of one that is followed. `origin` says what the text has been converted from.
    fn store(&mut self, source: &Source, origin: Option<String>) -> Result<()> {
        let Self { options, server, ref name, .. } = *self;
        let time = self.existing.as_ref().and_then(|existing| existing.time.as_ref());
        let columns = survey(source, time)?;
        if columns.is_empty() {
            return Ok(());
        }
        let file = Inference::new(source, &columns);
        let mut plan = plan_of(name, self.existing.as_ref(), &file, options, source.unit())?;
        ensure!(plan.time.is_some() || options.replay.is_none(), "--replay needs a stream, and rows with a time");
        if self.notes.is_none() {
            announce(&summary(name, &plan, source, origin), &plan, &file)?;
        }
        let printed = self.notes.get_or_insert_default();
        for note in plan.notes.iter().filter(|note| printed.len() < MAX_NOTES && printed.insert(String::clone(note))) {
            writeln!(std::io::stdout(), "{note}")?;
        }
        if let Some(time) = plan.time {
            plan.outputs.swap(0, time);
        }

        let conversion = Conversion::new(source, &columns, &plan, options.rejects.is_some());
        let mut each_block = |take: &mut dyn FnMut(Tuples) -> Result<()>| {
            let take = |tuples: Tuples| {
                self.read += tuples.rows.len() as u64;
                self.rejects.add(&tuples.rejected)?;
                take(tuples)
            };
            source.read("Loading", |block| conversion.of(block), take)?;
            self.rejects.flush().map(|()| self.read)
        };
        let create = || plan.create.as_ref().map_or(Ok(()), |sql| server.run(sql));
        if let Some(speed) = options.replay {
            let mut sorter = Sorter::new(SORTED_BYTES);
            let count = each_block(&mut |tuples| {
                tuples.iter().try_for_each(|(number, tuple)| sorter.push(replay::timed(number, tuple)?))
            })?;
            create()?;
            return replay::feed(sorter.sorted()?, count, speed, &plan.copy(name), server, &mut self.stored);
        }
        server.run("BEGIN")?;
        create()?;
        let stored = server.store(&plan.copy(name), source.unit(), |send| each_block(send).map(drop))?;
        server.run("COMMIT")?;
        self.stored += stored;
        if options.follow && self.existing.is_none() {
            self.existing = server.find(name)?;
        }
        Ok(())
    }
}

fn described(format: &Format) -> String {
    match format {
        Format::Delimited(dialect) => {
            let titles =
                (dialect.titles > 0).then(|| format!(", without the {} title rows above the header", dialect.titles));
            let quotes = if dialect.has_plain_quotes { ", with quotes as they are" } else { "" };
            format!("cells between {}{quotes}{}", dialect.separators(), titles.unwrap_or_default())
        }
        Format::JsonLines(_) => "JSON Lines".to_owned(),
        Format::Json(path) if path.iter().any(|key| key != "features") => {
            format!("the items of {} in JSON", path.join("."))
        }
        Format::Json(_) => "JSON".to_owned(),
    }
}

/// Prints what has been chosen.
fn announce(summary: &str, plan: &Plan, file: &Inference) -> Result<()> {
    let mut out = std::io::stdout().lock();
    writeln!(out, "{summary}")?;
    writeln!(out, "{}", Table::new().load_preset(NOTHING).add_rows(plan.describe(file)).trim_fmt())?;
    Ok(writeln!(out, "Times without an offset are in {}.", file.options.timezone)?)
}
