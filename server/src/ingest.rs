//! Stores rows in CSV or JSON that reach the server itself, read as `stardb load` reads them.

use std::pin::pin;

use futures::{Stream, StreamExt};
use indexmap::IndexMap;
use stardb_functions::long_work::blocking;
use stardb_query::Parameters;
use stardb_session::{Reply, Session};
use stardb_storage::{Computed, Privilege, Relation};
use stardb_types::{Code, Error, Result, bail};

use crate::decode::inference::Inference;
use crate::decode::line_numbers::LineNumbers;
use crate::decode::plan::{Existing, ExistingColumn, Plan};
use crate::decode::singly::{Runs, SingleRows};
use crate::decode::source::Source;
use crate::decode::survey::survey;
use crate::decode::tuples::{Conversion, HEADER, Tuples};
use crate::embedded::run;

/// A text of more bytes is read without holding up the thread's other tasks.
const LONG_BYTES: usize = 32 << 10;

/// The columns of a stream or a table that the user may insert into.
pub async fn destination(session: &mut Session, name: &str) -> Result<Existing> {
    // A statement brings a member of a cluster up to date.
    if session.with_rights(|_, snapshot| snapshot.relation(name).is_none()) {
        run(session, "SELECT FROM star.streams LIMIT 0").await?;
    }
    session.with_rights(|rights, snapshot| {
        let Some(relation @ (Relation::Stream(_) | Relation::Table(_))) = snapshot.relation(name) else {
            bail!(UndefinedTable, "there is no stream or table \"{name}\"");
        };
        rights.require(relation, Privilege::Insert)?;
        let all = relation.columns();
        let written = all
            .iter()
            .filter(|column| !column.is_dropped && !matches!(column.computed, Some(Computed::Generated { .. })));
        let columns = written.map(|column| ExistingColumn {
            name: column.name.clone(),
            data_type: column.data_type.clone(),
            is_required: column.not_null,
            has_default: column.computed.is_some() || column.hidden,
        });
        let indexed = if let Relation::Stream(stream) = relation { Some(&stream.definition.indexed) } else { None };
        let name_of = |position: usize| all[position].name.clone();
        let location = indexed.and_then(|indexed| indexed.location);
        let time = indexed.map(|indexed| indexed.time);
        let is_time_in_key = time.is_some_and(|time| relation.keys().iter().any(|key| key.columns.contains(&time)));
        Ok(Existing { is_time_in_key, ..Existing::new(columns.collect(), time.map(name_of), location.map(name_of)) })
    })
}

pub fn unreadable(error: anyhow::Error) -> Error {
    Code::BadCopyFileFormat.error(format_args!("{error:#}"))
}

/// Whether a text's rows are those of one file, or have nothing to do with each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    OfOneFile,
    Single,
}

/// Each COPY statement with the blocks of its tuples.
type Copies = IndexMap<String, Vec<Tuples>>;

fn decode_file(source: &Source, name: &str, existing: &Existing) -> anyhow::Result<Copies> {
    let columns = survey(source, existing.time.as_ref())?;
    if columns.is_empty() {
        return Ok(Copies::new());
    }
    let plan = Plan::filling(name, existing, &Inference::new(source, &columns))?;
    let conversion = Conversion::new(source, &columns, &plan, false);
    let mut blocks = Vec::new();
    let keep = |tuples: Tuples| {
        blocks.push(tuples);
        Ok(())
    };
    source.read("", |block| conversion.of(block), keep)?;
    Ok([(plan.copy(name), blocks)].into())
}

fn decode_singly(source: &Source, name: &str, existing: &Existing) -> anyhow::Result<Copies> {
    let rows = SingleRows { source, name, existing, sets_aside: false };
    let mut copies = Copies::new();
    let keep = |runs: Runs| {
        runs.copies.into_iter().for_each(|(copy, tuples)| copies.entry(copy).or_default().push(tuples));
        Ok(())
    };
    source.read("", |block| rows.of(block), keep)?;
    Ok(copies)
}

/// Writes the rows of a text in the session's transaction. Gives how many there are, without repeats of a key that are passed over.
pub async fn write(session: &mut Session, name: &str, existing: &Existing, source: &Source, rows: Rows) -> Result<u64> {
    let decode = if rows == Rows::Single { decode_singly } else { decode_file };
    let is_long = source.bytes().is_none_or(|text| text.len() > LONG_BYTES);
    let mut count = 0;
    for (sql, blocks) in blocking(is_long, || decode(source, name, existing)).map_err(unreadable)? {
        count += copy(session, &sql, source.unit(), futures::stream::iter(blocks)).await?;
    }
    Ok(count)
}

/// Runs a binary COPY of some tuples, and gives how many it has stored. An error names its row, counted in `unit`s.
pub async fn copy(session: &mut Session, sql: &str, unit: &str, blocks: impl Stream<Item = Tuples>) -> Result<u64> {
    session.begin_work(sql);
    let Reply::CopyIn(mut copy) = session.execute(&stardb_syntax::parse(sql)?[0], Parameters::default()).await? else {
        return Err(Error::internal("a COPY takes no rows"));
    };
    let mut numbers = LineNumbers::default();
    let copying = async {
        session.copy_data(&mut copy, HEADER).await?;
        let mut blocks = pin!(blocks);
        while let Some(tuples) = blocks.next().await {
            tuples.rows.iter().for_each(|(number, _)| numbers.push(*number));
            session.copy_data(&mut copy, &tuples.bytes).await?;
        }
        session.copy_done(*copy).await
    };
    let tag = copying.await.map_err(|error| {
        match error.context.as_deref().and_then(|context| numbers.of_error(context)) {
            Some(number) => error.code.error(format_args!("{unit} {number}: {}", error.message)),
            None => error,
        }
    })?;
    session.finish_statement().await?;
    Ok(tag.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or_default())
}
