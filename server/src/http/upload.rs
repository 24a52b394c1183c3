//! `POST /load`: a file from the console, read as `stardb load` reads it.

use std::fs::File;
use std::io::{Seek, Write};

use anyhow::ensure;
use axum::body::Body;
use futures::StreamExt;
use serde::Serialize;
use stardb_functions::blocking;
use stardb_session::Session;
use stardb_types::{Code, Error, Result, bail};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};

use super::REQUEST_TIME;
use super::rows::flags_of;
use crate::decode::inference::Inference;
use crate::decode::survey::survey;
use crate::decode::tuples::{BadRow, Conversion, Tuples};
use crate::embedded::run;
use crate::ingest;
use crate::load::formats::{self, Neighbours};
use crate::load::{destination, encoding_of, plan_of, summary};
use crate::options::Load;

const MAX_BYTES: usize = 1 << 30;
/// The reasons of so many bad rows are reported.
const MAX_REASONS: usize = 3;
/// The loader's flags that need a command line.
const NOT_HERE: [&str; 3] = ["rejects", "replay", "follow"];

/// One file is read at a time, since that takes all cores.
static READING: Semaphore = Semaphore::const_new(1);

/// What has been chosen for a file, as far as that has come.
#[derive(Default, Serialize)]
struct Report {
    into: Option<String>,
    /// The names of the file's columns.
    headers: Vec<String>,
    summary: String,
    create: Option<String>,
    /// The name, the type and the origin of each column that is filled.
    columns: Vec<[String; 3]>,
    notes: Vec<String>,
    rows: u64,
    skipped: u64,
    reasons: Vec<String>,
    /// Why the file cannot be loaded. Then nothing is.
    problem: Option<String>,
}

struct Upload {
    options: Load,
    /// Whether the rows are only read, and not stored.
    is_preview: bool,
    skips_bad_rows: bool,
}

impl Upload {
    fn of(query: &str) -> Result<Self> {
        let mut parameters = Vec::from_iter(form_urlencoded::parse(query.as_bytes()));
        let mut take = |name: &str| parameters.extract_if(.., |(key, _)| key == name).last().map(|(_, value)| value);
        let file = take("file").unwrap_or_default();
        let is_preview = take("preview").is_some();
        let skips_bad_rows = take("skip").is_some();
        if let Some(flag) = NOT_HERE.into_iter().find(|flag| take(flag).is_some()) {
            return Err(Error::unsupported(format_args!("--{flag} for an uploaded file")));
        }
        Ok(Self { options: flags_of(parameters.into_iter(), &["--", &file])?, is_preview, skips_bad_rows })
    }

    /// Blocks its thread.
    fn read(&self, file: File, session: &mut Session, report: &mut Report) -> anyhow::Result<()> {
        let options = &self.options;
        let runtime = Handle::current();
        let name = report.into.insert(destination(options)?).clone();
        let existing = match runtime.block_on(ingest::destination(session, &name)) {
            Err(error) if error.code == Code::UndefinedTable => None,
            found => Some(found?),
        };
        let (source, origin) = formats::open(file, Neighbours::Absent, encoding_of(options)?, options)?;
        let columns = survey(&source, existing.as_ref().and_then(|existing| existing.time.as_ref()))?;
        ensure!(!columns.is_empty(), "the file has no rows");
        report.headers = columns.iter().map(|column| column.name.clone()).collect();
        let inference = Inference::new(&source, &columns);
        let plan = plan_of(&name, existing.as_ref(), &inference, options, source.unit())?;
        report.summary = summary(&name, &plan, &source, origin);
        report.columns = plan.describe(&inference);
        report.create = plan.create.clone();
        report.notes = plan.notes.clone();

        let conversion = Conversion::new(&source, &columns, &plan, self.skips_bad_rows);
        let mut each_block = |take: &mut dyn FnMut(Tuples) -> anyhow::Result<()>| {
            source.read("", |block| conversion.of(block), |tuples| take(report.count(tuples)))
        };
        if self.is_preview {
            return each_block(&mut |_| Ok(()));
        }
        runtime.block_on(run(session, "BEGIN"))?;
        plan.create.iter().try_for_each(|create| runtime.block_on(run(session, create)))?;
        let (sender, mut receiver) = mpsc::channel(2);
        let (read, stored) = std::thread::scope(|scope| {
            let reading = scope.spawn(move || each_block(&mut |tuples| Ok(sender.blocking_send(tuples)?)));
            let blocks = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
            let stored = runtime.block_on(ingest::copy(session, &plan.copy(&name), source.unit(), blocks));
            (reading.join(), stored)
        });
        report.rows = stored?;
        read.map_err(|_| Error::panicked())??;
        Ok(runtime.block_on(run(session, "COMMIT"))?)
    }
}

impl Report {
    fn count(&mut self, tuples: Tuples) -> Tuples {
        self.rows += tuples.rows.len() as u64;
        self.skipped += tuples.rejected.len() as u64;
        let reason = |line: &String| Some(line.parse::<serde_json::Value>().ok()?["_rejected"].as_str()?.to_owned());
        let room = MAX_REASONS - self.reasons.len();
        self.reasons.extend(tuples.rejected.iter().filter_map(reason).take(room));
        tuples
    }
}

/// Keeps a body in a temporary file.
async fn received(body: Body) -> Result<File> {
    let unwritable = |error: std::io::Error| Code::DiskFull.error(format_args!("cannot keep the file: {error}"));
    let mut file = tempfile::tempfile().map_err(unwritable)?;
    let mut pieces = body.into_data_stream();
    let mut length = 0;
    loop {
        let Ok(next) = tokio::time::timeout(REQUEST_TIME, pieces.next()).await else {
            bail!(ProtocolViolation, "no more of the file has come for {REQUEST_TIME:?}");
        };
        let Some(piece) = next.transpose().map_err(|error| Code::ProtocolViolation.error(error))? else {
            return file.rewind().map(|()| file).map_err(unwritable);
        };
        length += piece.len();
        if length > MAX_BYTES {
            bail!(ProgramLimitExceeded, "the console takes a file of up to {} GB. Use stardb load", MAX_BYTES >> 30);
        }
        file.write_all(&piece).map_err(unwritable)?;
    }
}

/// Gives a [`Report`] as JSON.
pub(super) async fn load(mut session: Session, query: &str, body: Body) -> Result<String> {
    // Unpacking a file takes disk and memory that no limit of a statement covers.
    if session.with_rights(|rights, _| rights.user().is_some()) {
        bail!(InsufficientPrivilege, "only an administrator may load a file in the console. Use stardb load");
    }
    let upload = Upload::of(query)?;
    let file = received(body).await?;
    let _turn = READING.acquire().await;
    let mut report = Report::default();
    if let Err(error) = blocking(true, || upload.read(file, &mut session, &mut report)) {
        let advice = if error.is::<BadRow>() { ". Such rows can be skipped" } else { "" };
        report.problem = Some(format!("{error:#}{advice}"));
    }
    serde_json::to_string(&report).map_err(Error::internal)
}
